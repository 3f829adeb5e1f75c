"""Run a docstring's examples, with Python's own doctest."""

import doctest
import re
from collections.abc import Collection
from typing import Any

from .failures import SHOWN

_MODULE = re.compile(r"^[\w.]+\.(?=\w+(:|$))")


class _Checker(doctest.OutputChecker):
    """An exception may be written with its module or without, since that depends on how its file was run."""

    def __init__(self, exceptions: Collection[str | None]) -> None:
        self.exceptions = exceptions

    def check_output(self, want: str, got: str, optionflags: int) -> bool:
        if want in self.exceptions:
            want, got = _MODULE.sub("", want), _MODULE.sub("", got)
        return super().check_output(want, got, optionflags)


def first_failure(text: str, names: dict[str, Any]) -> tuple[str, BaseException] | None:
    """The example, and what went wrong with it. `...` stands for any text, as under pytest."""
    test = doctest.DocTestParser().get_doctest(text, names, "doctest", None, 0)
    checker = _Checker({example.exc_msg for example in test.examples})
    try:
        doctest.DebugRunner(checker, verbose=False, optionflags=doctest.ELLIPSIS).run(test)
    except doctest.DocTestFailure as failure:
        want, got = (_last_line(output, failure.example) for output in (failure.example.want, failure.got))
        return failure.example.source.strip(), AssertionError(f"expected {want}, got {got}")
    except doctest.UnexpectedException as failure:
        return failure.example.source.strip(), failure.exc_info[1]
    return None


def _last_line(output: str, example: doctest.Example) -> str:
    """Of a traceback. Any other output stays whole."""
    output = output.strip()
    return (output.rpartition("\n")[2] if example.exc_msg else output)[: SHOWN // 3] or "nothing"

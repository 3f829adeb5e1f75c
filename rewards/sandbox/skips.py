"""Which skips no answer could have brought about."""

import ast
from collections.abc import Collection, Mapping
from traceback import walk_tb
from types import TracebackType

_MARKS = ("__unittest_skip__", "__unittest_expecting_failure__")
_SKIPS = ("skip", "skipTest", "SkipTest", "xfail")


def is_marked(*owners: object) -> bool:
    """Whether one of unittest's decorators says that a test, or its class, is skipped or is expected to fail."""
    return any(getattr(owner, mark, False) is True for owner in owners for mark in _MARKS)


def is_unconditional(skip: BaseException, sources: Mapping[str, str], answers_modules: Collection[str]) -> bool:
    """Whether it came from a line that every answer reaches: one in a test or fixture itself, before any `return`.

    A skip under an `if` never counts, since a fixture may have got its condition from the answer.
    """
    places = _places(skip.__traceback__, sources)
    if not places and skip.__context__:  # pytest raises its own exception in place of unittest's
        places = _places(skip.__context__.__traceback__, sources)
    if len(places) != 1:
        return False
    file, line = places[0]
    functions = (node for node in ast.walk(ast.parse(sources[file])) if isinstance(node, ast.FunctionDef))
    for function in functions:
        returns = [node for node in ast.walk(function) if isinstance(node, ast.Return) and node.lineno < line]
        statements = [node for node in function.body if node.lineno <= line <= (node.end_lineno or line)]
        if statements and not returns and all(_always_skips(node, answers_modules) for node in statements):
            return True
    return False


def _places(trace: TracebackType | None, sources: Mapping[str, str]) -> list[tuple[str, int]]:
    return [(frame.f_code.co_filename, line) for frame, line in walk_tb(trace) if frame.f_code.co_filename in sources]


def _always_skips(statement: ast.stmt, answers_modules: Collection[str]) -> bool:
    """`importorskip` does so for a module that is missing, unless that module is on the answer's side."""
    match statement:
        case ast.Expr(ast.Call() as call) | ast.Assign(value=ast.Call() as call) | ast.Raise(ast.Call() as call):
            name = ast.unparse(call.func).rpartition(".")[2]
            if name == "importorskip" and call.args and isinstance(module := call.args[0], ast.Constant):
                return module.value not in answers_modules
            return name in _SKIPS
    return False

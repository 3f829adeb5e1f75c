"""The names that tests see: their own, then Python's, and only then the answer's."""

import ast
import builtins
import re
import sys
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from types import CodeType
from typing import Any, NamedTuple

from .classes import RUNNER, add_runs, run_class
from .jobs import is_doctest
from .remote import Remote
from .rpc import Connection

# Tests that import only these, and assign to no attribute, leave the judge as they found it.
_HARMLESS = {"collections", "copy", "functools", "itertools", "math", "random", "re", "string", "typing"}
_CHANGES = re.compile(r"import|\.\w+ *[-+*/|&]?=[^=]|\bdel\b")  # in a doctest, which isn't parsed here


class Script(NamedTuple):
    """A task's tests, compiled."""

    prelude: list[CodeType]
    tests: list[CodeType]
    text: str
    leaves_traces: bool
    sources: dict[str, str]  # by the file name that their code has


@lru_cache(maxsize=1024)
def prepare(setup: str, harness: str, tests: tuple[str, ...]) -> Script:
    """The setup runs beside the answer, which may need it. The judge repeats its imports and functions for itself."""
    shared, *trees = (ast.parse("" if is_doctest(source) else source) for source in (setup, harness, *tests))
    shared.body = [node for node in shared.body if isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef)]
    add_runs(trees)
    sources = {f"<tests {index}>": source for index, source in enumerate((setup, harness, *tests))}
    first, second, *rest = (compile(tree, file, "exec") for file, tree in zip(sources, (shared, *trees), strict=True))
    text = "\n".join((setup, harness, *tests))
    suspect = "import" in text or "." in text
    traces = suspect and any(_leaves_traces(node) for tree in (shared, *trees) for node in ast.walk(tree))
    traces = traces or any(_CHANGES.search(test) for test in filter(is_doctest, tests))
    return Script([first, second], rest, text, traces, sources)


def _leaves_traces(node: ast.AST) -> bool:
    if isinstance(node, ast.Import):
        return any(alias.name not in _HARMLESS for alias in node.names)
    if isinstance(node, ast.ImportFrom):
        return node.module not in _HARMLESS
    return isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)


class Fallback(dict[str, Any]):
    """Stands in for the built-ins. Of those and the standard modules, only the `shadowed` are the answer's own."""

    def __init__(self, link: Connection, text: str, shadowed: tuple[str, ...]) -> None:
        super().__init__(vars(builtins))
        self["callable"] = lambda value: (
            link.ask("callable", value._handle) if type(value) is Remote else callable(value)
        )
        self[RUNNER] = run_class
        for name in shadowed:
            self.pop(name, None)
        self._link, self.text, self._shadowed = link, text, shadowed
        self._data: dict[str, Any] = {}

    def __missing__(self, name: str) -> Any:
        if name not in self._shadowed and (module := self.standard_module(name)):
            return self.setdefault(name, module)
        last_result = self._link.last_result
        news, self._link.last_result = self._link.call(0, (name,), {}), last_result
        for value in news:
            if type(value) is Remote:
                return self.setdefault(name, value)
            self._data[name] = value  # a variable, which the answer may bind again
        return self._data[name]

    def standard_module(self, name: str) -> Any:
        """Where the tests use a module that they left to the answer to import."""
        if name in sys.stdlib_module_names and (used := re.findall(rf"\b{name}\.(\w+)", self.text)):
            with suppress(ImportError):
                module = import_module(name)
                if all(hasattr(module, attribute) for attribute in used):
                    return module
        return None

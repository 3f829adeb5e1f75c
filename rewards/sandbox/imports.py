"""What tests can import in the judge: their own files, and stand-ins for the answer's modules."""

import builtins
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.machinery import FileFinder, ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from .answer import MODULE
from .jobs import SOLUTION, STAR_IMPORT, Module, Statements
from .modules import Importer, public_names
from .namespace import Fallback
from .rpc import Connection

# Names by which pytest or Python would take orders from an answer, so no star import brings them.
_STEERING = re.compile(r"pytest.+|collect_ignore.*|(?i:setup|teardown)_?(?i:module|function)|__(?!version__)\w+__")


@contextmanager
def importable(suite: Statements, link: Connection, fallback: Fallback) -> Iterator[None]:
    modules = suite.modules or ((SOLUTION, f"{SOLUTION}.py", ""),)
    fallback["__import__"] = _StarImports(suite, link, fallback).import_module
    importers = [_StandIns(modules, link), _TestFiles(suite, fallback)]
    for importer in importers:
        importer.install()
    sys.path_hooks.insert(0, partial(_hide, Path.cwd()))
    try:
        yield
    finally:
        del sys.meta_path[: len(importers)], sys.path_hooks[0]


def in_answers_process(link: Connection, function: Callable[..., Any]) -> Any:
    """Give one of the sandbox's own functions as the answer's process has it. What it returns isn't to be trusted."""
    return link.call(MODULE, ("getattr", function.__module__, function.__name__), {})


def _hide(scratch: Path, path: str) -> FileFinder:
    """Tests often put their own folder on sys.path, and here that is one which the answer writes to."""
    if not Path(path).resolve().is_relative_to(scratch):
        raise ImportError
    return FileFinder(os.devnull)


class _TestFiles(Importer):
    """The tests' own modules. In a project, or after a star import, they see only the names that they import."""

    def __init__(self, suite: Statements, fallback: Fallback) -> None:
        super().__init__(suite.test_modules)
        self._fallback, self._is_project = fallback, bool(suite.modules)

    def exec_module(self, module: ModuleType) -> None:
        names: dict[str, Any] = self._fallback
        if self._is_project:
            names = vars(builtins) | {name: names[name] for name in ("callable", "__import__") if name in names}
        elif STAR_IMPORT.search(self._files[module.__name__][1]):
            names = vars(builtins) | dict(names)
        vars(module)["__builtins__"] = names
        super().exec_module(module)


class _StarImports:
    """Star imports of the answer's names. Only those in `suite.shadowed` may replace the tests' own, or Python's."""

    def __init__(self, suite: Statements, link: Connection, fallback: Fallback) -> None:
        self._suite, self._link, self._fallback = suite, link, fallback
        self._taken: dict[str, list[Any]] = defaultdict(list)  # the values that each name has had from the answer

    def import_module(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        """Stands in for `__import__`. For a star import, it gives an object with just the names to bind."""
        if fromlist != ("*",):
            return __import__(name, globals, locals, fromlist, level)
        module = __import__(name, globals, locals, ("__name__",), level)
        if type(module) is _StandIn:
            values = self._from_answer(module)
        else:  # a helper of the tests' may pass the answer's names on
            module = __import__(name, globals, locals, fromlist, level)
            public = getattr(module, "__all__", [name for name in vars(module) if not name.startswith("_")])
            values = {name: getattr(module, name) for name in public}
        allowed = {name: value for name, value in values.items() if self._may_bind(name, value, globals)}
        return SimpleNamespace(**{**allowed, "__all__": list(allowed)})

    def _from_answer(self, module: ModuleType) -> dict[str, Any]:
        """Data that no test mentions isn't fetched. A standard module is the judge's own."""
        own_name = module.__name__ if self._suite.modules else "answer"
        mentioned = set(re.findall(r"\w+", self._fallback.text))
        values = {}
        for name, is_callable in dict(in_answers_process(self._link, public_names)(own_name)).items():
            if _STEERING.fullmatch(name) or not (is_callable or name in mentioned):
                continue
            standard = None if name in self._suite.shadowed else self._fallback.standard_module(name)
            values[name] = standard or getattr(module, name)
            self._taken[name].append(values[name])
        return values

    def _may_bind(self, name: str, value: Any, names: dict[str, Any]) -> bool:
        if name in self._suite.shadowed or not self._is_answers(name, value):
            return True
        return self._is_answers(name, names[name]) if name in names else not hasattr(builtins, name)

    def _is_answers(self, name: str, value: Any) -> bool:
        return any(value is taken for taken in self._taken.get(name, ()))


class _StandIns(Importer):
    def __init__(self, modules: Iterable[Module], link: Connection) -> None:
        super().__init__(modules)
        self._link = link

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _StandIn(spec.name, partial(self._ask, spec.name))

    def _ask(self, module: str, action: str, *given: Any) -> Any:
        return self._link.call(MODULE, (action, module, *given), {})

    def exec_module(self, module: Any) -> None:
        module.__ask__("import")


class _StandIn(ModuleType):
    """Its names are those of a module in the answer's process, so `monkeypatch` and `mock.patch` reach that."""

    def __init__(self, name: str, ask: Callable[..., Any]) -> None:
        super().__init__(name)
        self.__ask__ = ask
        self.__replaced__: dict[str, list[Any]] = defaultdict(list)

    def __getattr__(self, name: str) -> Any:
        if name in ("__path__", "__cached__", "__file__", "__wrapped__", "pytest_plugins"):
            raise AttributeError(name)
        return self.__ask__("getattr", name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__") or type(value) is ModuleType:
            super().__setattr__(name, value)
        elif type(value) is not _StandIn:  # a package has its submodules over there
            with suppress(AttributeError):
                self.__replaced__[name].append(getattr(self, name))
            self.__ask__("setattr", name, value)

    def __delattr__(self, name: str) -> None:
        """Patchers take a name that isn't in `__dict__` for an inherited one, and undo their patch by deleting it."""
        if replaced := self.__replaced__[name]:
            self.__ask__("setattr", name, replaced.pop())
        else:
            self.__ask__("delattr", name)

"""What tests can import in the judge: their own files, and stand-ins for the answer's modules."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.machinery import FileFinder, ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from .answer import MODULE
from .jobs import SOLUTION, Module, Statements
from .modules import Importer
from .rpc import Connection
from .shared import SharedDicts


@contextmanager
def importable(suite: Statements, link: Connection, builtins: dict[str, Any]) -> Iterator[None]:
    modules = suite.modules or ((SOLUTION, f"{SOLUTION}.py", ""),)
    importers = [_StandIns(modules, link), Importer(suite.test_modules, {"__builtins__": builtins})]
    for importer in importers:
        importer.install()
    sys.path_hooks.insert(0, partial(_hide, Path.cwd()))
    try:
        yield
    finally:
        del sys.meta_path[: len(importers)], sys.path_hooks[0]


def _hide(scratch: Path, path: str) -> FileFinder:
    """Tests often put their own folder on sys.path, and here that is one which the answer writes to."""
    if not Path(path).resolve().is_relative_to(scratch):
        raise ImportError
    return FileFinder(os.devnull)


class _StandIns(Importer):
    def __init__(self, modules: Iterable[Module], link: Connection) -> None:
        super().__init__(modules, {})
        self._link, self._shared = link, SharedDicts(link)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _StandIn(spec.name, partial(self._ask, spec.name))

    def _ask(self, module: str, action: str, *given: Any) -> Any:
        if action == "getattr":
            return self._shared.get(module, *given)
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
        if name == "__all__":  # a star import binds nothing, or the answer could replace the tests' own names
            self.__ask__("star")
            return []
        if name in ("__path__", "__cached__", "__file__", "__wrapped__"):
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

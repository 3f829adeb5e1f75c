"""Modules that are imported from memory. On disk, an answer could read its tests or rewrite them."""

import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .jobs import Module

ROOT = "/project"  # where their files seem to be
CONFIGURATION = "pytest-configuration"  # a test module whose ARGUMENTS give pytest the project's settings


class Importer:
    """A finder and loader of these modules alone."""

    def __init__(self, modules: Iterable[Module]) -> None:
        self._files = {name: (path, source) for name, path, source in modules}

    def install(self) -> None:
        for name in self._files:
            sys.modules.pop(name, None)
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._files:
            return None
        file = f"{ROOT}/{self._files[name][0]}"
        spec = ModuleSpec(name, self, origin=file, is_package=file.endswith("/__init__.py"))  # type: ignore[arg-type]
        spec.has_location = True
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self._files[module.__name__][1], str(module.__file__), "exec", dont_inherit=True), vars(module))


def public_names(module: str) -> dict[str, bool]:
    """The names that a star import takes from a module, and whether each is callable."""
    names: dict[str, Any] = {}
    exec(f"from {module} import *", {}, names)
    return {name: callable(value) for name, value in names.items()}

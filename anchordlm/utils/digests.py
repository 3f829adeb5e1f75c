"""Digests of what saved work depends on. Each stays the same when its files move."""

import ast
import hashlib
import inspect
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

# The names that comparisons of format 1 know our own graders by. When these change, saved rollouts are graded again.
_AS_STORED = {
    "anchordlm.envs.countdown": "5a952961994dc15ed0a7",
    "anchordlm.envs.logic": "9c85eace20eea885f922",
    "anchordlm.envs.sudoku": "715622915f0486018167",
    "anchordlm.rewards": "9cadcf93d5f2b9bb8493",
}


def digest(parts: Iterable[Any]) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(hashlib.sha256(part if isinstance(part, bytes) else ascii(part).encode()).digest())
    return hashed.hexdigest()[:20]


def of_code(function: Any) -> str:
    """The file that defines a function or class. What that file imports isn't followed.

    Our own files count without their imports, so that moving a module doesn't cost anyone their saved rollouts.
    """
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    module = inspect.getmodule(function) if isinstance(function, type) else None
    path = Path(code.co_filename if code else getattr(module, "__file__", ""))
    if path.is_file() and is_ours(function):
        if function.__module__ in _AS_STORED:
            return _AS_STORED[function.__module__]
        source = path.read_text(encoding="utf-8")
        nodes = [node for node in ast.parse(source).body if not isinstance(node, ast.Import | ast.ImportFrom)]
        return digest(ast.get_source_segment(source, node) for node in nodes)
    if path.is_file():
        return digest([path.read_bytes()])
    owner = function if isinstance(function, type) else type(function)  # with no file, as in a notebook
    members = [member for base in owner.__mro__ for member in vars(base).values()]
    return of_logic(function if code else members)


def of_logic(functions: Any) -> str:
    return digest([_logic(functions)])


def is_ours(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("anchordlm.")


@cache
def of_packages(*names: str) -> str:
    """All the Python files of these packages."""
    folders = (Path(str(import_module(name).__file__)).parent for name in names)
    return digest(path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py")))


def _logic(value: Any) -> Any:
    """What functions do: their bytecode, with the names, constants and plain defaults that it refers to."""
    value = inspect.unwrap(getattr(value, "func", value))
    if inspect.isfunction(value):
        return _logic([value.__code__, value.__defaults__, [*(value.__kwdefaults__ or {}).values()]])
    if inspect.iscode(value):
        return value.co_code, value.co_names, _logic(value.co_consts)
    if isinstance(value, list | tuple | frozenset):
        return [_logic(item) for item in (sorted(value, key=ascii) if isinstance(value, frozenset) else value)]
    return value if isinstance(value, str | bytes | int | float) else None

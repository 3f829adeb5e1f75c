"""Stable hashes: seeds derived from names, and digests of the code and data that saved work depends on."""

import dis
import hashlib
import inspect
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from anchordlm.utils.own_modules import SourceFile, data_files, import_graph, is_installed, may_be_path, read_source

_LARGE = 2**24  # bytes of a data file
# What stands for our own graders' code in the names of a comparison's cells. These never change, so that an upgrade
# costs nobody their saved rollouts. Their grades are matched by `packages_digest`.
_BUILT_IN = {
    "anchordlm.envs.countdown": "5a952961994dc15ed0a7",
    "anchordlm.envs.logic": "9c85eace20eea885f922",
    "anchordlm.envs.sudoku": "715622915f0486018167",
    "anchordlm.rewards": "9cadcf93d5f2b9bb8493",
}


def digest(parts: Iterable[Any]) -> str:
    """Return 20 hex digits of a hash of the parts' reprs. For a key that is stored, give only built-in types."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(hashlib.sha256(part if isinstance(part, bytes) else ascii(part).encode()).digest())
    return hashed.hexdigest()[:20]


def derive_seed(*parts: object) -> int:
    """Return a seed that depends on `parts` alone. No result then depends on the order of the work.

    It has 48 bits, so any reader of JSON holds it exactly.
    """
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=6).digest())


@dataclass(frozen=True)
class Verbatim:
    """Fixed text for a stored key that is hashed from reprs, so that the key survives the renaming of a class."""

    text: str

    def __repr__(self) -> str:
        return self.text


def code_digest(function: Any) -> str:
    """Digest the file that defines a function or class, and the user's own modules that it imports."""
    if is_ours(function):
        return file_digest(function)
    if file := _file_of(function):
        return module_digest(file)
    used = used_by(function)
    parts = [*map(_logic, used.values), *map(module_digest, used.files)]
    return digest([file_digest(function), *parts]) if parts else file_digest(function)


def module_digest(file: SourceFile) -> str:
    """Digest a Python file, and the user's own modules that it imports, directly or through each other."""
    return digest(each.text for each in import_graph(file))


def file_digest(function: Any) -> str:
    """Digest only the file that defines a function or class. Stored runs and comparisons know their tasks by this."""
    if not (file := _file_of(function)):  # as in a notebook
        return bytecode_digest(function if _code(function) else _members(function))
    if not is_ours(function):
        return digest([file.text])
    return _BUILT_IN.get(function.__module__, "built in")


def data_digest(function: Any, options: Mapping[str, Any], before: float) -> str:
    """Digest the data files that a plug-in names in its options, or in a string in the user's own code.

    One that was written after the time `before` is the plug-in's own output, such as a log, and doesn't count.
    """
    paths = named_files(options)
    root = None if is_ours(function) else _file_of(function if _code(function) else _class_of(function))
    if root:
        paths += [path for file in import_graph(root) for path in data_files(file)]
    return digest(sorted({_of_content(path) for path in paths if path.exists() and path.stat().st_mtime < before}))


def named_files(value: Any) -> list[Path]:
    """Return the files that a plug-in's options name at any depth, and those in a folder that they name."""
    if isinstance(value, Mapping | list):
        return [
            path for item in (value.values() if isinstance(value, Mapping) else value) for path in named_files(item)
        ]
    if not isinstance(value, str) or not may_be_path(value):
        return []
    path = Path(value)
    return list(filter(os.path.isfile, sorted(path.glob("*")) if os.path.isdir(path) else [path]))  # noqa: PTH112


def _of_content(path: Path) -> str:
    """Digest a file's name and bytes. For a large or unreadable file, its size and time stand for its bytes."""
    status = path.stat()
    is_read = status.st_size <= _LARGE and os.access(path, os.R_OK)
    return digest([path.name, path.read_bytes() if is_read else (status.st_size, status.st_mtime_ns)])


class Used(NamedTuple):
    values: list[Any]  # functions and constants of the same script or notebook
    files: list[SourceFile]  # the user's own modules


def used_by(function: Any) -> Used:
    """Return what a function or class refers to by global names, directly or through others of the same module."""
    used, seen, waiting = Used([], []), set(), [function]
    while waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
        if isinstance(value, str | int | float | tuple | frozenset):
            used.values.append(value)
        elif home == getattr(function, "__module__", None):
            functions = [value] if _code(value) else list(filter(_code, _members(value)))
            used.values.extend(functions if value is not function else ())
            waiting += [each for member in functions for each in _globals_read(member)]
        elif isinstance(home, str) and (file := _own_file(home)):
            used.files.append(file)
    return used


def bytecode_digest(functions: Any) -> str:
    """Digest the bytecode of a function, or of a list of them, for code that has no file."""
    return digest([_logic(functions)])


def is_ours(function: Any) -> bool:
    """Return whether anchordlm itself defines a function, a class or an object's class."""
    return (getattr(function, "__module__", None) or "").startswith("anchordlm.")


@cache
def packages_digest(*names: str) -> str:
    """Digest all the Python files of these packages, for a cache that any change to them outdates."""
    folders = (Path(str(import_module(name).__file__)).parent for name in names)
    return digest(path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py")))


def _logic(value: Any) -> Any:
    """Return what functions do: their bytecode, with the names, constants and plain defaults that it refers to."""
    value = _unwrapped(value)
    if inspect.isfunction(value):
        return _logic([value.__code__, value.__defaults__, [*(value.__kwdefaults__ or {}).values()]])
    if inspect.iscode(value):
        return value.co_code, value.co_names, _logic(value.co_consts)
    if isinstance(value, list | tuple | frozenset):
        return [_logic(item) for item in (sorted(value, key=ascii) if isinstance(value, frozenset) else value)]
    return value if isinstance(value, str | bytes | int | float) else None


def _unwrapped(function: Any) -> Any:
    return inspect.unwrap(getattr(function, "func", function))


def _code(function: Any) -> Any:
    return getattr(_unwrapped(function), "__code__", None)


def _class_of(value: Any) -> type:
    return value if isinstance(value, type) else type(value)


def _members(value: Any) -> list[Any]:
    """Return the attributes of a user's class and of its bases, but for those of ours, which change with a release."""
    return [member for base in _class_of(value).__mro__ if not is_ours(base) for member in vars(base).values()]


def _file_of(function: Any) -> SourceFile | None:
    if code := _code(function):
        name, path = getattr(_unwrapped(function), "__module__", None), code.co_filename
    else:
        module = inspect.getmodule(function) if isinstance(function, type) else None
        name, path = getattr(module, "__name__", None), getattr(module, "__file__", None) or ""
    return read_source(name or "", path) if Path(path).is_file() else None


def _own_file(module: str) -> SourceFile | None:
    path = Path(getattr(sys.modules.get(module), "__file__", None) or "").resolve()
    is_own = path.suffix == ".py" and path.is_file() and not is_installed(path)
    return read_source(module, path) if is_own and module.partition(".")[0] != "anchordlm" else None


def _globals_read(function: Any) -> list[Any]:
    """Return the global values that a function reads. One that it assigns, such as a counter, is left out."""
    codes = [_code(function)]
    steps: list[dis.Instruction] = []
    while codes:
        steps += dis.get_instructions(code := codes.pop())
        codes += filter(inspect.iscode, code.co_consts)
    assigned = {step.argval for step in steps if step.opname == "STORE_GLOBAL"}
    names = [step.argval for step in steps if step.opname == "LOAD_GLOBAL" and step.argval not in assigned]
    scope = getattr(_unwrapped(function), "__globals__", {})
    return [scope[name] for name in names if name in scope]

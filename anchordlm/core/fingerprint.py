"""Fingerprints of tasks, by which saved work is matched to them. Moving a file or renaming our classes changes none."""

import inspect
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

from anchordlm.core.task import Cases, Task
from anchordlm.utils.digests import bytecode_digest, code_digest, digest, file_digest, is_ours
from anchordlm.utils.errors import InputError

_DEFAULTS = vars(Task("", ""))
_REPEATS = {field.name for field in fields(Task) if not field.compare}
_ONLY_GRADES = ("verifier", "metadata", "problem", "stop", "project")  # no rollout depends on these fields
_SET_OPCODES = re.compile(b"[%s%s]" % (pickle.EMPTY_SET, pickle.FROZENSET))
_LONG = 1000  # characters of a description, beyond which its digest stands for it
_CodeDigest = Callable[[Any], str]
_Seen = dict[int, tuple[Any, str]]  # descriptions by id, so that what tasks share is described once


def fingerprint(tasks: Iterable[Task], with_verifiers: bool = True, with_imports: bool = True) -> str:
    """Digest every field of every task. A field at its default is left out, so a later release can add fields.

    A user's function or class counts with its file and, `with_imports`, with the user's modules that this imports.
    """
    seen: _Seen = {}
    digest_code = _once_for_each_code(code_digest if with_imports else file_digest)
    return digest(
        [
            (key, _described(value, seen, digest_code))
            for key, value in _compared(task)
            if value != _DEFAULTS.get(key) and (with_verifiers or key != "verifier")
        ]
        for task in tasks
    )


def rollout_fingerprint(tasks: Iterable[Task], with_verifiers: bool = True) -> str:
    """Digest the fields of tasks that their rollouts depend on. A comparison's cells are named by this.

    The other fields can change only grades, and those are matched by `fingerprint`.
    """
    parts: list[Any] = []
    verifiers = {}
    for task in tasks:
        parts += [_stored_repr((key, value)) for key, value in _compared(task) if value and key not in _ONLY_GRADES]
        parts += [task.cases.inputs, task.cases.outputs] if task.cases else []
        if not task.has_verdict:
            parts.append(sorted((str(key), _described(value, {}, file_digest)) for key, value in task.metadata.items()))
        if task.verifier and with_verifiers:
            verifiers[getattr(task.verifier, "__code__", task.verifier)] = task.verifier
    functions = (inspect.unwrap(getattr(each, "func", each)) for each in verifiers.values())
    codes = (file_digest(each) if hasattr(each, "__code__") else digest([None]) for each in functions)
    return digest([*parts, *dict.fromkeys(codes)])


def _stored_repr(value: Any) -> bytes:
    """Return a value's repr in ASCII, with each of our classes under its stored name."""
    if type(value) is tuple and value and (type(value[-1]) is tuple or is_dataclass(value[-1])):
        return b"(%s%s)" % (b", ".join(map(_stored_repr, value)), b"," if len(value) == 1 else b"")
    if is_dataclass(value):
        return ascii(value).replace(type(value).__qualname__, _stored_name(type(value)), 1).encode()
    return ascii(value).encode()


def _stored_name(cls: type) -> str:
    """Return a class's name in fingerprints. Each of ours that a task may hold fixes its own, as `_stored_name`."""
    return vars(cls).get("_stored_name", cls.__qualname__)


def _compared(task: Task) -> list[tuple[str, Any]]:
    """Return a task's fields, but for those that only repeat the others."""
    return [(key, value) for key, value in vars(task).items() if key not in _REPEATS]


def _once_for_each_code(digest_code: _CodeDigest) -> _CodeDigest:
    """Thousands of tasks may each hold a closure of one function, whose files need be read only once."""
    known: dict[Any, str] = {}

    def remembered(value: Any) -> str:
        code = getattr(inspect.unwrap(value), "__code__", None)
        key = code.co_filename if code and Path(code.co_filename).is_file() else value
        if key not in known:
            known[key] = digest_code(value)
        return known[key]

    return remembered


def _described(value: Any, seen: _Seen, digest_code: _CodeDigest) -> str:
    """Describe a value alike in every process, which the repr of a set or of an arbitrary object doesn't."""
    if value is None or isinstance(value, int | float):
        return hex(value) if isinstance(value, int) and value.bit_length() > _LONG else ascii(value)
    if id(value) not in seen:
        seen[id(value)] = value, "itself"
        try:
            text = _description(value, partial(_described, seen=seen, digest_code=digest_code), digest_code)
        except RecursionError:
            raise InputError(
                "A task's metadata or verifier holds data that is nested too deeply. Flatten it."
            ) from None
        seen[id(value)] = value, text if len(text) <= _LONG else digest([text])
    return seen[id(value)][1]


def _description(value: Any, describe: Callable[[Any], str], digest_code: _CodeDigest) -> str:
    if isinstance(value, list | tuple):
        return ascii(list(map(describe, value)))
    if isinstance(value, Mapping | set | frozenset):
        return ascii(sorted(map(describe, value.items() if isinstance(value, Mapping) else value)))
    if isinstance(value, Cases):
        data = [describe(pickle.loads(each)) if _SET_OPCODES.search(each) else each for each in value.pickles()]
        return digest([_stored_repr(value), *data])
    if isinstance(value, re.Pattern):
        return describe([value.pattern, value.flags])
    if (parts := _parts_of_code(value, digest_code)) is not None:
        return describe(parts)
    if is_dataclass(value):
        return describe([type(value), [getattr(value, each.name) for each in fields(value)]])
    if whole := getattr(value, "tolist", None) or getattr(value, "to_dict", None):  # its repr leaves out the middle
        return describe(whole())
    if callable(value) or type(value).__repr__ is object.__repr__:
        return describe([type(value), _settings(value)])
    return re.sub(r" at 0x[0-9a-f]+>", ">", ascii(value))


def _parts_of_code(value: Any, digest_code: _CodeDigest) -> Any:
    """Return what identifies a function, a method or a class, or None for any other value."""
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        code = value.__qualname__ if is_ours(value) else [digest_code(value), bytecode_digest(value)]
        return [code, value.__defaults__, value.__kwdefaults__, list(_closure_values(value))]
    if isinstance(value, type):
        return [_stored_name(value), is_ours(value) or digest_code(value)]
    return getattr(value, "__wrapped__", None) if callable(value) else None


def _closure_values(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable was never assigned
            yield cell.cell_contents


def _settings(value: Any) -> dict[str, Any]:
    """Return an object's attributes. A private one counts only if it is a constant, and so no cache or model."""
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    attributes = (getattr(value, "__dict__", {}) | slots).items()
    return {key: item for key, item in attributes if key[0] != "_" or isinstance(item, str | int | float | tuple)}

"""The fingerprints of tasks, by which saved work is matched to them. None changes when files move."""

import hashlib
import inspect
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

from anchordlm.core.cases import Cases
from anchordlm.core.task import Splits, Task
from anchordlm.utils.digests import digest, is_ours, of_code, of_file, of_logic
from anchordlm.utils.errors import InputError

_DEFAULTS = vars(Task("", ""))
_REPEATS = {field.name for field in fields(Task) if not field.compare}
_ONLY_GRADES = ("verifier", "metadata", "problem", "stop", "project")  # no rollout depends on these fields
_SET_OPCODES = re.compile(b"[%s%s]" % (pickle.EMPTY_SET, pickle.FROZENSET))
_LONG = 1000  # characters of a description, beyond which its digest stands for it
_CodeDigest = Callable[[Any], str]
_Seen = dict[int, tuple[Any, str]]  # descriptions by id, so that what tasks share is described once


def fingerprint(tasks: Iterable[Task], with_verifiers: bool = True, with_imports: bool = True) -> str:
    """Changes with any field of any task. One at its default is left out, so a later release can add fields.

    A user's function or class counts with its file and, `with_imports`, with the user's modules that this imports.
    """
    seen: _Seen = {}
    code_digest = _once_for_each_code(of_code if with_imports else of_file)
    return digest(
        [
            (key, _described(value, seen, code_digest))
            for key, value in _compared(task)
            if value != _DEFAULTS.get(key) and (with_verifiers or key != "verifier")
        ]
        for task in tasks
    )


def rollout_fingerprint(tasks: Iterable[Task], with_verifiers: bool = True) -> str:
    """What names a comparison's cells, and what a run of format 3 stored.

    What it leaves out can change only grades, and those are matched by `fingerprint`.
    """
    parts: list[Any] = []
    verifiers = {}
    for task in tasks:
        parts += [(key, value) for key, value in _compared(task) if value and key not in _ONLY_GRADES]
        parts += [task.cases.inputs, task.cases.outputs] if task.cases else []
        if not task.is_graded:
            parts.append(sorted((str(key), _described(value, {}, of_file)) for key, value in task.metadata.items()))
        if task.verifier and with_verifiers:
            verifiers[getattr(task.verifier, "__code__", task.verifier)] = task.verifier
    functions = (inspect.unwrap(getattr(each, "func", each)) for each in verifiers.values())
    codes = (of_file(each) if hasattr(each, "__code__") else digest([None]) for each in functions)
    return digest([*parts, *dict.fromkeys(codes)])


def _compared(task: Task) -> list[tuple[str, Any]]:
    """A task's fields, but for those that only repeat the others."""
    return [(key, value) for key, value in vars(task).items() if key not in _REPEATS]


def _once_for_each_code(code_digest: _CodeDigest) -> _CodeDigest:
    """Thousands of tasks may each hold a closure of one function, whose files need be read only once."""
    known: dict[Any, str] = {}

    def remembered(value: Any) -> str:
        code = getattr(inspect.unwrap(value), "__code__", None)
        key = code.co_filename if code and Path(code.co_filename).is_file() else value
        if key not in known:
            known[key] = code_digest(value)
        return known[key]

    return remembered


def _described(value: Any, seen: _Seen, code_digest: _CodeDigest) -> str:
    """The same in every process, which the repr of a set or of an arbitrary object isn't."""
    if value is None or isinstance(value, int | float):
        return hex(value) if isinstance(value, int) and value.bit_length() > _LONG else ascii(value)
    if id(value) not in seen:
        seen[id(value)] = value, "itself"
        try:
            text = _description(value, partial(_described, seen=seen, code_digest=code_digest), code_digest)
        except RecursionError:
            raise InputError(
                "A task's metadata or verifier holds data that is nested too deeply. Flatten it."
            ) from None
        seen[id(value)] = value, text if len(text) <= _LONG else digest([text])
    return seen[id(value)][1]


def _description(value: Any, describe: Callable[[Any], str], code_digest: _CodeDigest) -> str:
    if isinstance(value, list | tuple):
        return ascii(list(map(describe, value)))
    if isinstance(value, Mapping | set | frozenset):
        return ascii(sorted(map(describe, value.items() if isinstance(value, Mapping) else value)))
    if isinstance(value, Cases):
        data = value.pickles()
        return digest([value, *(describe(pickle.loads(each)) if _SET_OPCODES.search(each) else each for each in data)])
    if isinstance(value, partial):
        return describe([value.func, value.args, value.keywords])
    if inspect.ismethod(value):
        return describe([value.__func__, value.__self__])
    if inspect.isfunction(value):
        held = list(_held(value))
        code = value.__qualname__ if is_ours(value) else [code_digest(value), of_logic(value)]
        return describe([code, value.__defaults__, value.__kwdefaults__, held])
    if isinstance(value, type):
        return describe([value.__qualname__, is_ours(value) or code_digest(value)])
    if callable(value) and hasattr(value, "__wrapped__"):
        return describe(value.__wrapped__)
    if isinstance(value, re.Pattern):
        return describe([value.pattern, value.flags])
    if is_dataclass(value):
        return describe([type(value), [getattr(value, each.name) for each in fields(value)]])
    if whole := getattr(value, "tolist", None) or getattr(value, "to_dict", None):  # its repr leaves out the middle
        return describe(whole())
    if callable(value) or type(value).__repr__ is object.__repr__:
        return describe([type(value), _settings(value)])
    return re.sub(r" at 0x[0-9a-f]+>", ">", ascii(value))


def _held(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable was never assigned
            yield cell.cell_contents


def _settings(value: Any) -> dict[str, Any]:
    """An object's attributes. A private one counts only if it is a constant, and so no cache or model."""
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    attributes = (getattr(value, "__dict__", {}) | slots).items()
    return {key: item for key, item in attributes if key[0] != "_" or isinstance(item, str | int | float | tuple)}


def format_2_fingerprint(splits: Splits) -> str:
    """What runs of formats 1 and 2 stored. It is only compared, and never stored again."""
    hashed = hashlib.sha256()
    for split in ("train", "validation", "test"):
        for task in getattr(splits, split):
            hole = task.hole and (task.hole.prefix, task.hole.suffix, task.hole.length)
            content = (split, task.task_id, task.statement, task.setup, task.tests, task.solutions, hole)
            cases = task.cases and (task.cases.count, task.cases.function, task.cases.rule, task.cases.tolerance)
            more = (task.starter, task.harness, task.answer, cases)
            hashed.update(ascii(content + more * any(more)).encode())
    return hashed.hexdigest()

"""The fingerprints of tasks, by which saved work is matched to them. None changes when files move."""

import hashlib
import inspect
import pickle
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

from anchordlm.core.cases import Cases
from anchordlm.core.task import Splits, Task
from anchordlm.utils.digests import digest, is_ours, of_code, of_logic

_DEFAULTS = vars(Task("", ""))
_SET_OPCODES = re.compile(b"[%s%s]" % (pickle.EMPTY_SET, pickle.FROZENSET))
_LONG = 1000  # characters of a description, beyond which its digest stands for it
_Seen = dict[int, tuple[Any, str]]  # descriptions by id, so that what tasks share is described once


def fingerprint(tasks: Iterable[Task], with_verifiers: bool = True) -> str:
    """Changes with any field of any task. One at its default is left out, so a later release can add fields."""
    seen: _Seen = {}
    return digest(
        [
            (key, _described(value, seen))
            for key, value in vars(task).items()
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
        parts += [item for item in vars(task).items() if item[1] and item[0] not in ("verifier", "metadata", "problem")]
        parts += [task.cases.inputs, task.cases.outputs] if task.cases else []
        if not task.is_graded:
            parts.append(sorted((str(key), _described(value, {})) for key, value in task.metadata.items()))
        if task.verifier and with_verifiers:
            verifiers[getattr(task.verifier, "__code__", task.verifier)] = task.verifier
    return digest([*parts, *dict.fromkeys(map(of_code, verifiers.values()))])


def _described(value: Any, seen: _Seen) -> str:
    """The same in every process, which the repr of a set or of an arbitrary object isn't."""
    if value is None or isinstance(value, int | float):
        return ascii(value)
    if id(value) not in seen:
        seen[id(value)] = value, "itself"
        text = _description(value, partial(_described, seen=seen))
        seen[id(value)] = value, text if len(text) <= _LONG else digest([text])
    return seen[id(value)][1]


def _description(value: Any, describe: Callable[[Any], str]) -> str:
    if isinstance(value, list | tuple):
        return ascii(list(map(describe, value)))
    if isinstance(value, Mapping | set | frozenset):
        return ascii(sorted(map(describe, value.items() if isinstance(value, Mapping) else value)))
    if isinstance(value, Cases):
        data = (each for packed in (value.inputs, value.outputs) if packed for each in _unpacked(packed))
        return digest([value, *(describe(pickle.loads(each)) if _SET_OPCODES.search(each) else each for each in data)])
    if isinstance(value, partial):
        return describe([value.func, value.args, value.keywords])
    if inspect.ismethod(value):
        return describe([value.__func__, value.__self__])
    if inspect.isfunction(value):
        held = [cell.cell_contents for cell in value.__closure__ or ()]
        code = value.__qualname__ if is_ours(value) else [of_code(value), of_logic(value)]
        return describe([code, value.__defaults__, value.__kwdefaults__, held])
    if isinstance(value, type):
        return describe([value.__qualname__, is_ours(value) or of_code(value)])
    if is_dataclass(value):
        return describe([type(value), [getattr(value, each.name) for each in fields(value)]])
    if hasattr(value, "tolist"):  # the repr of a large array leaves out its middle
        return describe(value.tolist())
    if hasattr(value, "__dict__") and (callable(value) or type(value).__repr__ is object.__repr__):
        return describe([type(value), {key: item for key, item in vars(value).items() if not key.startswith("_")}])
    return re.sub(r" at 0x[0-9a-f]+>", ">", ascii(value))


def _unpacked(packed: bytes) -> list[bytes]:
    return pickle.loads(zlib.decompress(packed))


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

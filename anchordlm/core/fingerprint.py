"""The fingerprint of tasks, by which saved work is matched to them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from anchordlm.core.task import Task
from anchordlm.utils.digests import digest, of_code

_UNDIGESTED = ("verifier", "metadata", "problem")


def fingerprint(tasks: Iterable[Task], with_verifiers: bool = True) -> str:
    """Changes with the tasks, and not when their files move.

    A run leaves out the verifiers' code, so that a verifier that raises can be fixed and the run resumed.
    """
    parts: list[Any] = []
    verifiers = {}
    for task in tasks:
        # Only what is set, so that a field that a later release adds changes no fingerprint.
        parts += [(key, value) for key, value in vars(task).items() if value and key not in _UNDIGESTED]
        parts += [task.cases.inputs, task.cases.outputs] if task.cases else []
        if not task.is_graded:  # only the rewards judge it, and they may read its metadata
            parts.append(sorted((str(key), _stable(value)) for key, value in task.metadata.items()))
        if task.verifier and with_verifiers:
            verifiers[getattr(task.verifier, "__code__", task.verifier)] = task.verifier
    return digest([*parts, *dict.fromkeys(map(of_code, verifiers.values()))])


def _stable(value: Any) -> str:
    """The same in every process, which the repr of a set or of an arbitrary object isn't."""
    if isinstance(value, Mapping):
        return ascii(sorted(map(_stable, value.items())))
    if isinstance(value, list | tuple | set | frozenset):
        items = list(map(_stable, value))
        return ascii(items if isinstance(value, list | tuple) else sorted(items))
    return re.sub(r" at 0x[0-9a-f]+>", ">", ascii(value))

"""Digests of what saved work depends on. Each stays the same when its files move."""

import hashlib
import inspect
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from anchordlm.hub import model_identity
from anchordlm.task import Task

_SMALL_FILES = (".json", ".jinja", ".txt", ".model")  # a model's config and tokenizer
_UNDIGESTED = ("verifier", "metadata", "problem")


def digest(parts: Iterable[Any]) -> str:
    found = hashlib.sha256()
    for part in parts:
        found.update(hashlib.sha256(part if isinstance(part, bytes) else ascii(part).encode()).digest())
    return found.hexdigest()[:20]


def of_model(name: str | Path) -> str:
    files = sorted(path for path in Path(name).glob("*") if path.suffix in _SMALL_FILES)
    return digest([model_identity(str(name)), *(path.read_bytes() for path in files)])


def of_tasks(tasks: Iterable[Task]) -> str:
    parts: list[Any] = []
    verifiers = {}
    for task in tasks:
        # Only what is set, so that a field that a later release adds changes no digest.
        parts += [(key, value) for key, value in vars(task).items() if value and key not in _UNDIGESTED]
        parts += [task.cases.inputs, task.cases.outputs] if task.cases else []
        if task.verifier:
            verifiers[getattr(task.verifier, "__code__", task.verifier)] = task.verifier
    return digest([*parts, *dict.fromkeys(map(of_code, verifiers.values()))])


def of_code(function: Any) -> str:
    """The file that defines a function. What that file imports isn't followed."""
    code = getattr(inspect.unwrap(getattr(function, "func", function)), "__code__", None)
    path = Path(code.co_filename if code else "")
    return digest([path.read_bytes() if path.is_file() else code and code.co_code])

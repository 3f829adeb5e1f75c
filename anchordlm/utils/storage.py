"""Versioned JSON files, and writes that a kill can't leave half done."""

import errno
import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from anchordlm.utils.errors import InputError, StorageError

CARD = "anchordlm.json"  # says what a backbone, policy or run folder is
RECIPE = "recipe.yaml"
RESULTS = "results.json"
ROLLOUTS = "rollouts.jsonl"
PROBES = "probes.json"
REPORT = "report.html"
MEASURES = "measures.json"
VALIDATION = "validation.jsonl"
EVALUATION = "checkpoints/evaluation"
BEFORE_RL = "before_rl"
COMPARISON = "comparison"
_SCRATCH = re.compile(r"\.anchordlm-\w{8}\.partial")
_UNWRITABLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM)
FORMAT_VERSIONS = {
    "comparison": 1,
    "backbone": 3,
    "policy": 4,
    "run": 5,
    "seed group": 1,
    "results": 1,
    "measures": 1,
    "pilot": 1,
    "probe": 1,
    "reasoner": 1,
}


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write a file or folder to, and move it to `path` if the block raises nothing.

    It lies in a new folder with a random name, so that no other process writes to it.
    """
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(".partial", ".anchordlm-", path.parent, ignore_cleanup_errors=True) as scratch:
            yield (partial := Path(scratch, path.name))
            partial.replace(path)


def is_scratch(path: Path) -> bool:
    """Whether a path is one of `atomic`'s scratch folders, which a killed process may leave behind."""
    return bool(_SCRATCH.fullmatch(path.name))


def remove_scratch(folder: Path) -> None:
    """Remove what killed writes have left anywhere in a folder. The caller must hold the folder's lock."""
    for path in list(filter(is_scratch, folder.rglob(".anchordlm-*"))):
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a full disk or a lack of permission into a StorageError, also where torch or safetensors reports it."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _UNWRITABLE:
            where, cause = str(error.filename or path), error.strerror
            where = str(path) if _SCRATCH.search(where) else where
        elif failed := re.search(
            r"[\w ]+(?= \(os error (?:27|28|30|122)\))|PytorchStreamWriter|unexpected pos \d", str(error)
        ):
            where, cause = str(path), failed[0].strip() if "os error" in str(error) else "the disk may be full"
        else:
            raise
        verb = "write to" if Path(where).is_relative_to(path) or path.is_relative_to(where) else "open"
        raise StorageError(f"Can't {verb} {where}: {cause}. Once that is mended, run the command again.") from error


def as_json(value: Any, indent: int | None = None) -> str:
    """Encode a value, with null for NaN and infinity, which JSON doesn't have."""
    text = json.dumps(value, indent=indent)
    if "NaN" not in text and "Infinity" not in text:
        return text
    return json.dumps(json.loads(text, parse_constant=lambda _: None), indent=indent)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_lines(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    with atomic(path) as partial, partial.open("w", encoding="utf-8") as lines:
        lines.writelines(as_json(record) + "\n" for record in records)


def read_lines(path: Path) -> list[dict[str, Any]]:
    return list(each_line(path))


def each_line(path: Path) -> Iterator[dict[str, Any]]:
    """Read a JSON Lines file that we wrote. A last line that a killed process left unfinished is dropped."""
    try:
        with path.open(encoding="utf-8") as lines:
            yield from (json.loads(line) for line in lines if line.endswith("\n"))
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}). Delete the damaged line, or the file.") from None


def write_versioned(path: Path, kind: str, fields: Mapping[str, Any]) -> None:
    """Write a JSON file that states its kind and format version.

    NaN and infinity are written as null, except in a card, where they are settings that must be read back.
    """
    encode = json.dumps if path.name == CARD else as_json
    write_text(path, encode({"format_version": FORMAT_VERSIONS[kind], "kind": kind, **fields}, indent=2) + "\n")


def read_versioned(path: Path, kind: str) -> dict[str, Any]:
    """Read a file from `write_versioned`. One of another kind, or from a newer release, is refused."""
    try:
        fields = json.loads(path.read_bytes())
        stored_kind, version = fields["kind"], int(fields["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Restore it from a copy.") from None
    if stored_kind != kind:
        hint = f" Try {path.parent / kind}." if (path.parent / kind).is_dir() else ""
        raise InputError(f"{path.parent} holds a {stored_kind}, not a {kind}.{hint}")
    if version > FORMAT_VERSIONS[kind]:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSIONS[kind]}. "
            "Upgrade anchordlm."
        )
    return fields

"""Where an environment's records come from: a file, a folder of files, or the hub."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

from anchordlm import InputError
from anchordlm.utils.files import MAX_CHARACTERS, SUFFIXES, Record, read_records, suffix

Item = TypeVar("Item")
_SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "val": "validation",
    "validation": "validation",
    "valid": "validation",
    "dev": "validation",
}


class Hub(NamedTuple):
    name: str
    config: str | None = None
    files: Sequence[str] = ()  # for a set whose loading script `datasets` no longer runs
    split: str | None = None  # the only one to read
    has_wrong_sizes: bool = False  # its card may misstate its splits, and `datasets` would then refuse them


class SourceRecord(NamedTuple):
    where: str
    split: str | None  # as the hub or the file's name has it
    fields: Record


def rows(
    data: str | None, hub: Hub, columns: Collection[str] = (), limit: int = MAX_CHARACTERS
) -> Iterator[SourceRecord]:
    """`data` is a file, a folder, or another hub id with the same layout as `hub`."""
    path = Path(data or "")
    if not data or (is_hub_id(data) and suffix(path) not in SUFFIXES):
        yield from _from_hub(hub._replace(name=data or hub.name), limit)
        return
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.iterdir() if suffix(file) in SUFFIXES and split_of(file.name))
        if not files:
            raise InputError(f"{data} has no file with train, validation or test in its name. Name one file instead.")
    for file in files:
        yield from (
            SourceRecord(where, split_of(file.name), fields)
            for where, fields in read_records(str(file), columns, limit)
        )


def convert(records: Iterator[SourceRecord], read: Callable[[SourceRecord], Item], expected: str) -> list[Item]:
    """Read every row. `expected` ends the sentence "The record isn't ..." and names its fields."""
    items = []
    for row in records:
        try:
            items.append(read(row))
        except InputError as error:
            raise InputError(f"{row.where}: {error}") from None
        except (LookupError, TypeError, ValueError, AttributeError, SyntaxError) as error:
            raise InputError(f"{row.where} isn't {expected} ({error!r:.120}).") from None
    if not items:
        raise InputError("The data holds no tasks.")
    return items


def is_hub_id(name: str) -> bool:
    return not Path(name).exists() and bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name))


def split_of(name: str) -> str | None:
    named = {_SPLIT_WORDS[word] for word in re.findall(r"[a-z]+", name.lower()) if word in _SPLIT_WORDS}
    return named.pop() if len(named) == 1 else None


def _from_hub(hub: Hub, limit: int) -> Iterator[SourceRecord]:
    # Both are slow to import, and not needed for a file.
    if hub.files:
        import huggingface_hub

        for name in hub.files:
            with _asking(hub):
                file = huggingface_hub.hf_hub_download(hub.name, name, repo_type="dataset")
            yield from (SourceRecord(where, "test", fields) for where, fields in read_records(file, limit=limit))
        return
    import datasets

    options = {"verification_mode": "no_checks"} if hub.has_wrong_sizes else {}
    with _asking(hub):
        splits = datasets.load_dataset(hub.name, hub.config, **options)
    if hub.split and hub.split not in splits:
        raise InputError(f"{hub.name} has no split {hub.split}, only {', '.join(splits)}. Name another set or a file.")
    for split, records in [(hub.split, splits[hub.split])] if hub.split else splits.items():
        for number, record in enumerate(records, 1):
            fields = {key.lower(): value for key, value in record.items() if value is not None}
            yield SourceRecord(f"{hub.name}, {split} row {number}", _SPLIT_WORDS.get(split), fields)


@contextmanager
def _asking(hub: Hub) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's clients raise many kinds, with no common base
        cause = " ".join(f"{error} {error.__cause__ or ''}".split())
        raise InputError(
            f"Can't load {hub.name} from the hub, and there is no such file. To use a copy on disk, add "
            f"env.data=PATH, or --data PATH for `score`. Cause: {type(error).__name__}: {cause:.400}"
        ) from error

"""Where an environment's records come from: a file, a folder of files, or the hub."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

from anchordlm import InputError, Task
from anchordlm.utils.files import HOLE_COLUMNS, MAX_CHARACTERS, SUFFIXES, Record, read_rows, suffix
from anchordlm.utils.logging import log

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
    by_split_names: bool = False  # if any split is named as ours are, the others are not read


class SourceRecord(NamedTuple):
    where: str
    split: str | None  # as the hub or the file's name has it
    fields: Record
    columns: Mapping[str, Any] = MappingProxyType({})  # the row as its source has it


def rows(
    data: str | None,
    hub: Hub,
    columns: Collection[str] = (),
    limit: int = MAX_CHARACTERS,
    hole_columns: Sequence[str] = HOLE_COLUMNS,
) -> Iterator[SourceRecord]:
    """`data` is a file, a folder, or another hub id with the same layout as `hub`."""
    path = Path(data or "")
    if not data or (is_hub_id(data) and suffix(path) not in SUFFIXES):
        yield from _from_hub(hub._replace(name=data or hub.name), limit)
        return
    for file in _split_files(path) if path.is_dir() else [path]:
        for row in read_rows(str(file), columns, limit, hole_columns):
            yield SourceRecord(row.where, split_of(file.name), row.fields, row.columns)


def _split_files(folder: Path) -> list[Path]:
    """The folder's data files that are named for a split. The log names any others."""
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__")))
    found = [entry for entry in entries if entry.is_file() and suffix(entry) in SUFFIXES]
    files = [file for file in found if split_of(file.name)]
    if not files:
        raise InputError(f"{folder} has no file with train, validation or test in its name. Name one file instead.")
    by_stem: dict[str, Path] = {}
    for file in files:
        if (twin := by_stem.setdefault(file.name.lower().removesuffix(".gz").removesuffix(suffix(file)), file)) != file:
            raise InputError(f"{twin} and {file.name} look like the same tasks twice. Move one out of the folder.")
    unread = [file.name for file in found if file not in files]
    unread += [f"{entry.name}/" for entry in entries if entry.is_dir() and _holds_data(entry)]
    _name_unread(str(folder), unread)
    return files


def _holds_data(folder: Path) -> bool:
    return any(suffix(path) in SUFFIXES for path in folder.glob("*"))


def _name_unread(source: str, unread: list[str]) -> None:
    if unread:
        rule = "A part is read if it lies at the top and its name says one of train, validation and test."
        log.warning("Not read from %s: %s. %s", source, ", ".join(unread), rule)


def convert(
    records: Iterator[SourceRecord], read: Callable[[SourceRecord], Item], expected: str, keep_columns: bool = True
) -> list[Item]:
    """Read every row. `expected` ends the sentence "The record isn't ..." and names its fields.

    A task keeps its row's columns, unless `keep_columns` is off because the rows are too large.
    """
    items = []
    for row in records:
        try:
            item = read(row)
            items.append(replace(item, columns=dict(row.columns)) if keep_columns and isinstance(item, Task) else item)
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
            yield from (
                SourceRecord(row.where, "test", row.fields, row.columns) for row in read_rows(file, limit=limit)
            )
        return
    import datasets

    options = {"verification_mode": "no_checks"} if hub.has_wrong_sizes else {}
    with _asking(hub):
        splits = datasets.load_dataset(hub.name, hub.config, **options)
    if hub.split and hub.split not in splits:
        raise InputError(f"{hub.name} has no split {hub.split}, only {', '.join(splits)}. Name another set or a file.")
    wanted = [hub.split] if hub.split else list(splits)
    if hub.by_split_names and any(map(split_of, wanted)):
        wanted = list(filter(split_of, wanted))
        _name_unread(hub.name, [split for split in splits if split not in wanted])
    for split in wanted:
        for number, record in enumerate(splits[split], 1):
            fields = {key.lower(): value for key, value in record.items() if value is not None}
            yield SourceRecord(f"{hub.name}, {split} row {number}", split_of(split), fields, record)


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

"""Read an environment's rows from a file, a folder of files or the hub, and convert them to tasks."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from anchordlm.core.task import Task
from anchordlm.utils.errors import InputError
from anchordlm.utils.files import HOLE_COLUMNS, MAX_CHARACTERS, SUFFIXES, Row, read_rows, suffix
from anchordlm.utils.logging import log

Item = TypeVar("Item")
_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing"], "test"),
}


class HubSet(NamedTuple):
    """A data set on the hub, and how to read it."""

    name: str
    config: str | None = None
    files: Sequence[str] = ()  # read these directly, for a set whose loading script `datasets` can't run
    split: str | None = None  # read only this split
    has_wrong_sizes: bool = False  # its card may misstate its splits' sizes, and `datasets` would then refuse them
    usual_splits_only: bool = False  # if any split is named like train, validation or test, skip those that aren't


def load_rows(
    data: str | None,
    hub: HubSet,
    columns: Collection[str] = (),
    limit: int = MAX_CHARACTERS,
    hole_columns: Sequence[str] = HOLE_COLUMNS,
) -> Iterator[Row]:
    """Yield the rows of `data`: a file, a folder, or a hub id with the layout of `hub`. With none, read `hub`."""
    path = Path(data or "")
    if not data or (is_hub_id(data) and suffix(path) not in SUFFIXES):
        yield from _from_hub(hub._replace(name=data or hub.name), limit)
        return
    for file in _split_files(path) if path.is_dir() else [path]:
        split = split_of(file.name)
        for row in read_rows(str(file), columns, limit, hole_columns):
            yield replace(row, split=split)


def _split_files(folder: Path) -> list[Path]:
    """Return the folder's data files that are named for a split, and log the names of any others."""
    entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "__")))
    found = [entry for entry in entries if entry.is_file() and suffix(entry) in SUFFIXES]
    files = [file for file in found if split_of(file.name)]
    if not files:
        raise InputError(f"{folder} has no file with train, validation or test in its name. Name one file instead.")
    by_stem: dict[str, Path] = {}
    for file in files:
        twin = by_stem.setdefault(file.name.lower().removesuffix(".gz").removesuffix(suffix(file)), file)
        if twin != file:
            raise InputError(f"{twin} and {file.name} look like the same tasks twice. Move one out of the folder.")
    unread = [file.name for file in found if file not in files]
    unread += [f"{entry.name}/" for entry in entries if entry.is_dir() and _holds_data(entry)]
    _log_unread(str(folder), unread)
    return files


def _holds_data(folder: Path) -> bool:
    return any(suffix(path) in SUFFIXES for path in folder.glob("*"))


def _log_unread(source: str, unread: list[str]) -> None:
    if unread:
        rule = "Only top-level files and splits with train, validation or test in their names are read."
        log.warning("Not read from %s: %s. %s", source, ", ".join(unread), rule)


def convert_rows(
    rows: Iterable[Row], read: Callable[[Row], Item], expected: str, keep_columns: bool = True
) -> list[Item]:
    """Apply `read` to every row, and turn any failure into an InputError that names the row.

    `expected` completes the sentence "The row isn't ...", and names the fields that are needed. A task keeps its row's
    columns, unless `keep_columns` is off because the rows are too large.
    """
    items = []
    for row in rows:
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
    """Return the split that the name of a file or of a hub split stands for, or None if it names none or several."""
    named = {_SPLIT_WORDS[word] for word in re.findall(r"[a-z]+", name.lower()) if word in _SPLIT_WORDS}
    return named.pop() if len(named) == 1 else None


def _from_hub(hub: HubSet, limit: int) -> Iterator[Row]:
    # Both libraries are slow to import, and not needed for a file.
    if hub.files:
        import huggingface_hub

        for name in hub.files:
            with _explain_hub_errors(hub):
                file = huggingface_hub.hf_hub_download(hub.name, name, repo_type="dataset")
            yield from (replace(row, split="test") for row in read_rows(file, limit=limit))
        return
    import datasets

    options = {"verification_mode": "no_checks"} if hub.has_wrong_sizes else {}
    with _explain_hub_errors(hub):
        splits = datasets.load_dataset(hub.name, hub.config, **options)
    if hub.split and hub.split not in splits:
        raise InputError(f"{hub.name} has no split {hub.split}, only {', '.join(splits)}. Name another set or a file.")
    wanted = [hub.split] if hub.split else list(splits)
    if hub.usual_splits_only and any(map(split_of, wanted)):
        wanted = list(filter(split_of, wanted))
        _log_unread(hub.name, [split for split in splits if split not in wanted])
    for split in wanted:
        for number, record in enumerate(splits[split], 1):
            fields = {key.lower(): value for key, value in record.items() if value is not None}
            yield Row(f"{hub.name}, {split} row {number}", fields, record, split_of(split))


@contextmanager
def _explain_hub_errors(hub: HubSet) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's clients raise many kinds, with no common base
        cause = " ".join(f"{error} {error.__cause__ or ''}".split())
        raise InputError(
            f"Can't load {hub.name} from the hub, and there is no such file. To use a copy on disk, add "
            f"env.data=PATH, or --data PATH for `score`. Cause: {type(error).__name__}: {cause:.400}"
        ) from error

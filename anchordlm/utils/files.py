"""Read records from a JSON Lines, JSON, CSV or Parquet file."""

import csv
import gzip
import io
import json
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice, starmap, tee
from pathlib import Path
from typing import Any

from anchordlm.utils.errors import InputError

MAX_CHARACTERS = 500_000_000  # after unpacking
SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
_TABLES = (".csv", ".tsv")
_HEADER_ROWS = 20  # how far down a table's header may be
_MAX_GZIP_RATIO = 1032  # the most bytes that one byte of gzip can unpack to
_CHUNK = 2**20  # characters that are counted at a time
HOLE = "<hole>"  # marks a gap in a text
HOLE_COLUMNS = ("prefix", "suffix", "prompt", "reference")  # in a row with a hole, these keep every space
Record = dict[str, Any]


@dataclass(frozen=True)
class Row:
    """One record of a data file or a hub set."""

    where: str  # its place, for messages, such as "tasks.csv, line 3"
    fields: Record  # with names in lower case, and without the fields that are null or empty
    columns: Record = field(default_factory=dict)  # as the source has it
    split: str | None = None  # train, validation or test, if the name of its file or its hub split says so
    separator: str | None = None  # between the cells, if it is a row of a CSV or TSV file


def read_rows(
    data: str, columns: Collection[str] = (), limit: int = MAX_CHARACTERS, hole_columns: Sequence[str] = HOLE_COLUMNS
) -> Iterator[Row]:
    """Read each record of a file.

    In a CSV file, the header is the first row that names most of `columns`, and `hole_columns` are the headings of a
    hole's prefix, suffix, prompt and reference.
    """
    path = Path(data)
    if suffix(path) in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is a workbook. Save its sheet as CSV in UTF-8.")
    with reading_text(path):
        if suffix(path) in _TABLES:
            yield from _read_table(read_text_lines(path, limit), path, columns, hole_columns)
        elif suffix(path) == ".parquet":
            yield from starmap(_as_row, _read_parquet(path, limit))
        else:
            yield from starmap(_as_row, _read_json(read_text_lines(path, limit), path))


def _as_row(where: str, record: Any) -> Row:
    if not isinstance(record, dict):
        raise InputError(f'{where}: expected an object such as {{"task_id": ...}}, not {record!r:.60}.')
    fields = {key.strip().lower(): value for key, value in record.items()}
    if len(fields) < len(record):
        raise InputError(f"{where}: two field names differ only in case or spaces. Keep one of them.")
    return Row(where, {key: value for key, value in fields.items() if value is not None}, record)


def plain_name(column: str) -> str:
    """Write a heading such as "Task ID" as task_id."""
    return re.sub(r"[\s-]+", "_", column.strip().lower())


def suffix(path: Path) -> str:
    """Return a file's suffix in lower case, ignoring any .gz after it."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text_lines(path: Path, limit: int = MAX_CHARACTERS) -> Iterator[str]:
    """Read a file's lines. A file that could be over the limit is measured first, without keeping it in memory."""
    is_packed = path.suffix.lower() == ".gz"
    opener = gzip.open if is_packed else open
    with reading_text(path), opener(path, "rt", encoding="utf-8-sig") as file:
        if path.stat().st_size * (_MAX_GZIP_RATIO if is_packed else 1) > limit:
            for _ in _up_to_limit(limit, iter(lambda: file.read(_CHUNK), ""), path):
                pass
            file.seek(0)
        yield from _up_to_limit(limit, iter(lambda: file.readline(limit + 1), ""), path)


def _up_to_limit(limit: int, texts: Iterable[str], path: Path) -> Iterator[str]:
    left = limit
    for text in texts:
        if (left := left - len(text)) < 0:
            raise InputError(f"{path} holds over {limit:,} characters. Use a part of it.")
        yield text


@contextmanager
def reading_text(path: Path | str) -> Iterator[None]:
    """Turn a failure to read or decode a file into an InputError that names it."""
    try:
        yield
    except UnicodeDecodeError:
        raise InputError(f"{path} isn't UTF-8 text. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        raise InputError(f"Can't read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _read_json(lines: Iterator[str], path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each record with its place, from JSON Lines, one JSON list or one JSON object."""
    first = True
    for number, line in enumerate(lines, 1):
        if first and line.lstrip().startswith("["):
            records = _parse_json("\n" * (number - 1) + line + "".join(lines), str(path))
            yield from ((f"{path}, record {count}", record) for count, record in enumerate(records, 1))
        elif first and line.strip() == "{":  # one object, written out over many lines
            yield str(path), _parse_json("\n" * (number - 1) + line + "".join(lines), str(path))
        elif line.strip():
            yield (where := f"{path}, line {number}"), _parse_json(line, where)
            first = False


def _parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise InputError(f"{where}: the JSON is nested too deeply.") from None
    except ValueError as error:
        raise InputError(
            f"{where}: not valid JSON ({error}). The file must hold one object on each line, or one list of objects."
        ) from None


def _read_table(
    lines: Iterator[str], path: Path, columns: Collection[str], hole_columns: Sequence[str]
) -> Iterator[Row]:
    """Read a CSV or TSV file. Every cell stays text, so that a Sudoku keeps its leading zeros."""
    csv.field_size_limit(MAX_CHARACTERS)
    top = list(islice(lines, _HEADER_ROWS))
    if not "".join(top).strip():
        return
    header_line, separator, headings = _find_header(top, path, set(map(plain_name, columns)))
    names, hole_names = list(map(plain_name, headings)), list(map(plain_name, hole_columns))
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{path} has two columns called {twice[0]}. Keep one of them.")
    has_prefix_or_suffix = not set(hole_names[:2]).isdisjoint(names)
    for number, cells, typed_cells in _cells(chain(top[header_line:], lines), separator):
        where = f"{path}, line {header_line + number}"
        if not "".join(cells).strip() or list(map(plain_name, cells)) == names:
            continue
        if "".join(cells[len(names) :]).strip() or len(cells) < sum(map(bool, names)):
            raise InputError(
                f"{where} has {len(cells)} cells under {len(names)} headings. Quote any cell that holds {separator!r}."
            )
        has_hole = has_prefix_or_suffix or any(HOLE in cell for cell in cells)
        fields, record = {}, {}
        for heading, name, cell, as_typed in zip(headings, names, cells, typed_cells, strict=False):
            if name:
                is_exact = HOLE in cell or (has_hole and name in hole_names)
                record[heading.strip()] = value = _cell_value(heading, cell, as_typed, is_exact)
                if value is not None:
                    fields[name] = value
        yield Row(where, fields, record, separator=separator)


def _find_header(top: list[str], path: Path, columns: set[str]) -> tuple[int, str, list[str]]:
    """Return the line number, separator and cells of the first line that names the most of `columns`."""
    candidates = [
        (number, separator, next(csv.reader([line], delimiter=separator), []))
        for number, line in enumerate(top, 1)
        for separator in ",;\t|"
    ]
    known_columns = [len(columns & set(map(plain_name, cells))) for _, _, cells in candidates]
    if not any(known_columns):
        wanted = ", ".join(sorted(columns))
        raise InputError(f"{path} has no header row that names any of {wanted}. Add one, or set env.fields.")
    return candidates[known_columns.index(max(known_columns))]


def _cells(lines: Iterator[str], separator: str) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield each row's last line number, its cells without the spaces before them, and its cells as typed."""
    lines, again = tee(lines)
    rows, done = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True), 0
    for row in rows:
        text = "".join(islice(again, rows.line_num - done))
        typed, done = row, rows.line_num
        if text.startswith(" ") or f"{separator} " in text:
            typed = next(csv.reader(io.StringIO(text), delimiter=separator))
        yield done, row, typed if len(typed) == len(row) else row


def _cell_value(heading: str, cell: str, as_typed: str, is_exact: bool) -> str | None:
    """Return a cell with its indent but without the spaces that only align the columns, or None if it is empty.

    Under a heading with spaces before it, as in `id, prompt`, leading spaces are padding. Elsewhere two or more are an
    indent. With `is_exact` every space matters, and only the heading's own padding is dropped.
    """
    padding = heading.removesuffix(heading.lstrip(" "))
    if as_typed.lstrip(" ") == cell:  # otherwise it is in quotes, after a space
        if is_exact:
            cell = as_typed.removeprefix(padding)
        elif as_typed.startswith("  ") and not padding:
            cell = as_typed
    return cell if cell.strip() or (cell and is_exact) else None


def _read_parquet(path: Path, limit: int) -> Iterator[tuple[str, Record]]:
    import pyarrow  # slow to import, and not needed for other files
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            if sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups)) > limit:
                raise InputError(f"{path} holds over {limit:,} bytes. Use a part of it.")
            rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist())
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise InputError(f"{path} isn't a Parquet file ({error}).") from None

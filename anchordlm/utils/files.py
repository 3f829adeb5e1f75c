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
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any, NamedTuple

from anchordlm.utils.errors import InputError

MAX_CHARACTERS = 500_000_000  # after unpacking
SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
_TABLES = (".csv", ".tsv")
_HEADER_ROWS = 20  # how far down a table's header may be
_MOST_UNPACKED = 1032  # bytes from one byte of gzip
_HOLE = "<hole>"
_PIECE = 2**20  # characters that are counted at a time
HOLE_COLUMNS = ("prefix", "suffix", "prompt", "reference")  # beside a hole, every space in these is a part of the text
Record = dict[str, Any]


class Row(NamedTuple):
    where: str  # a phrase that says where it stands
    fields: Record  # by plain names, with no null or empty field
    columns: Record  # as the file has it


class AmbiguousNumber(str):
    """A cell such as 1,250 in a table with semicolons, which spreadsheets write where a comma marks decimals."""


def read_rows(
    data: str, columns: Collection[str] = (), limit: int = MAX_CHARACTERS, hole_columns: Sequence[str] = HOLE_COLUMNS
) -> Iterator[Row]:
    """Read each record of a file.

    In a CSV file, the header is the first row that names most of `columns`, and `hole_columns` are the headings of a
    hole's prefix, suffix, prompt and reference.
    """
    path = Path(data)
    simplify = plain_name if suffix(path) in _TABLES else lambda key: key.strip().lower()
    for where, record in _read(path, set(map(plain_name, columns)), limit, list(map(plain_name, hole_columns))):
        if not isinstance(record, dict):
            raise InputError(f'{where}: expected an object such as {{"task_id": ...}}, not {record!r:.60}.')
        fields = {simplify(key): value for key, value in record.items()}
        if len(fields) < len(record):
            raise InputError(f"{where}: two field names differ only in case or spaces. Keep one of them.")
        yield Row(where, {key: value for key, value in fields.items() if value is not None}, record)


def plain_name(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip().lower())


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text_lines(path: Path, limit: int = MAX_CHARACTERS) -> Iterator[str]:
    """Read a file's lines. One that could be over the limit is measured first, so that none of it is held."""
    is_packed = path.suffix.lower() == ".gz"
    opener = gzip.open if is_packed else open
    with reading_text(path), opener(path, "rt", encoding="utf-8-sig") as file:
        if path.stat().st_size * (_MOST_UNPACKED if is_packed else 1) > limit:
            for _ in _within(limit, iter(lambda: file.read(_PIECE), ""), path):
                pass
            file.seek(0)
        yield from _within(limit, iter(lambda: file.readline(limit + 1), ""), path)


def _within(limit: int, texts: Iterable[str], path: Path) -> Iterator[str]:
    left = limit
    for text in texts:
        if (left := left - len(text)) < 0:
            raise InputError(f"{path} holds over {limit:,} characters. Use a part of it.")
        yield text


def _read(path: Path, columns: set[str], limit: int, hole_columns: list[str]) -> Iterator[tuple[str, Any]]:
    if suffix(path) in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is a workbook. Save its sheet as CSV in UTF-8.")
    with reading_text(path):
        if suffix(path) == ".parquet":
            yield from _parquet(path, limit)
        elif suffix(path) in _TABLES:
            yield from _table(read_text_lines(path, limit), path, columns, hole_columns)
        else:
            yield from _json(read_text_lines(path, limit), path)


@contextmanager
def reading_text(path: Path | str) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError:
        raise InputError(f"{path} isn't UTF-8 text. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        raise InputError(f"Can't read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _json(lines: Iterator[str], path: Path) -> Iterator[tuple[str, Any]]:
    first = True
    for number, line in enumerate(lines, 1):
        if first and line.lstrip().startswith("["):
            records = _parse("\n" * (number - 1) + line + "".join(lines), str(path))
            yield from ((f"{path}, record {count}", record) for count, record in enumerate(records, 1))
        elif first and line.strip() == "{":  # one object, written out over many lines
            yield str(path), _parse("\n" * (number - 1) + line + "".join(lines), str(path))
        elif line.strip():
            yield (where := f"{path}, line {number}"), _parse(line, where)
            first = False


def _parse(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise InputError(f"{where}: the JSON is nested too deeply.") from None
    except ValueError as error:
        raise InputError(
            f"{where}: not valid JSON ({error}). The file must hold one object on each line, or one list of objects."
        ) from None


def _table(
    lines: Iterator[str], path: Path, columns: set[str], hole_columns: list[str]
) -> Iterator[tuple[str, Record]]:
    """Every cell stays text, so that a Sudoku keeps its leading zeros. An empty cell is None."""
    csv.field_size_limit(MAX_CHARACTERS)
    top = list(islice(lines, _HEADER_ROWS))
    headers = [
        (row, separator, next(csv.reader([line], delimiter=separator), []))
        for row, line in enumerate(top)
        for separator in ",;\t|"
    ]
    known_columns = [len(columns & set(map(plain_name, cells))) for _, _, cells in headers]
    if not any(known_columns):
        if "".join(top).strip():
            wanted = ", ".join(sorted(columns))
            raise InputError(f"{path} has no header row that names any of {wanted}. Add one, or set env.fields.")
        return
    start, separator, headings = headers[known_columns.index(max(known_columns))]
    names = [plain_name(heading) for heading in headings]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise InputError(f"{path} has two columns called {twice[0]}. Keep one of them.")
    has_sides = not set(hole_columns[:2]).isdisjoint(names)
    for number, row, typed in _cells(chain(top[start + 1 :], lines), separator):
        where = f"{path}, line {start + 1 + number}"
        if not any(cell.strip() for cell in row) or list(map(plain_name, row)) == names:
            continue
        if "".join(row[len(names) :]).strip() or len(row) < len([name for name in names if name]):
            raise InputError(
                f"{where} has {len(row)} cells under {len(names)} headings. Quote any cell that holds {separator!r}."
            )
        has_hole = has_sides or any(_HOLE in cell for cell in row)
        record: Record = {}
        for heading, name, cell, as_typed in zip(headings, names, row, typed, strict=False):
            is_exact = _HOLE in cell or (has_hole and name in hole_columns)
            cell = _with_indent(heading, cell, as_typed, is_exact)
            if separator == ";" and re.fullmatch(r"\D{0,3}\d+,\d{3}\D{0,20}", cell):
                cell = AmbiguousNumber(cell)
            if name:
                record[heading.strip()] = cell if cell.strip() or (cell and is_exact) else None
        yield where, record


def _cells(lines: Iterator[str], separator: str) -> Iterator[tuple[int, list[str], list[str]]]:
    """For each row: its last line's number, its cells without the spaces before them, and its cells as typed."""
    lines, again = tee(lines)
    rows, done = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=True), 0
    for row in rows:
        text = "".join(islice(again, rows.line_num - done))
        typed, done = row, rows.line_num
        if text.startswith(" ") or f"{separator} " in text:
            typed = next(csv.reader(io.StringIO(text), delimiter=separator))
        yield done, row, typed if len(typed) == len(row) else row


def _with_indent(heading: str, cell: str, as_typed: str, is_exact: bool) -> str:
    """Keep the spaces before a cell that are its own, and drop those that only set the columns apart.

    Under a heading with spaces before it, as in `id, prompt`, they are padding. Elsewhere two or more are an indent.
    Where every space matters, only the heading's own padding is dropped.
    """
    padding = heading.removesuffix(heading.lstrip(" "))
    if as_typed.lstrip(" ") != cell:  # it is in quotes, after a space
        return cell
    if is_exact:
        return as_typed.removeprefix(padding)
    return as_typed if as_typed.startswith("  ") and not padding else cell


def _parquet(path: Path, limit: int) -> Iterator[tuple[str, Record]]:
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

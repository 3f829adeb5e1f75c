"""Read records from a JSON Lines, JSON, CSV or Parquet file."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from anchordlm import InputError

MAX_CHARACTERS = 500_000_000  # after unpacking
SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
_HEADER_ROWS = 20  # how far down a table's header may be
Record = dict[str, Any]


class AmbiguousNumber(str):
    """A cell such as 1,250 in a table with semicolons, which spreadsheets write where a comma marks decimals."""


def read_records(data: str, columns: Collection[str] = (), limit: int = MAX_CHARACTERS) -> Iterator[tuple[str, Record]]:
    """Each record, after a phrase that says where it stands. Field names are made plain, and null fields dropped.

    In a CSV file, the header is the first row that names most of `columns`.
    """
    for where, record in _read(Path(data), {plain_name(column) for column in columns}, limit):
        if not isinstance(record, dict):
            raise InputError(f'{where}: expected an object such as {{"task_id": ...}}, not {record!r:.60}.')
        fields = {key.strip().lower(): value for key, value in record.items()}
        if len(fields) < len(record):
            raise InputError(f"{where}: two field names differ only in case or spaces. Keep one of them.")
        yield where, {key: value for key, value in fields.items() if value is not None}


def plain_name(column: str) -> str:
    return re.sub(r"[\s-]+", "_", column.strip().lower())


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text_lines(path: Path, limit: int = MAX_CHARACTERS) -> Iterator[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with reading_text(path), opener(path, "rt", encoding="utf-8-sig") as file:
        left = limit
        while line := file.readline(left + 1):
            if (left := left - len(line)) < 0:
                raise InputError(f"{path} holds over {limit:,} characters. Use a part of it.")
            yield line


def _read(path: Path, columns: set[str], limit: int) -> Iterator[tuple[str, Any]]:
    if suffix(path) in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is a workbook. Save its sheet as CSV in UTF-8.")
    with reading_text(path):
        if suffix(path) == ".parquet":
            yield from _parquet(path, limit)
        else:
            lines = read_text_lines(path, limit)
            yield from _table(lines, path, columns) if suffix(path) in (".csv", ".tsv") else _json(lines, path)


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


def _table(lines: Iterator[str], path: Path, columns: set[str]) -> Iterator[tuple[str, Record]]:
    """Every cell stays text, so that a Sudoku keeps its leading zeros. Empty cells and rows are left out."""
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
    start, separator, cells = headers[known_columns.index(max(known_columns))]
    names = [plain_name(cell) for cell in cells]
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise InputError(f"{path} has two columns called {twice[0]}. Keep one of them.")
    # The space that begins a hole's suffix is a part of it, unless the header too has spaces after its separators.
    is_padded = "suffix" not in names or any(cell.startswith(" ") for cell in cells)
    rows = csv.reader(chain(top[start + 1 :], lines), delimiter=separator, strict=True, skipinitialspace=is_padded)
    for row in rows:
        where = f"{path}, line {start + 1 + rows.line_num}"
        if not any(cell.strip() for cell in row) or list(map(plain_name, row)) == names:
            continue
        if "".join(row[len(names) :]).strip() or len(row) < len([name for name in names if name]):
            raise InputError(
                f"{where} has {len(row)} cells under {len(names)} headings. Quote any cell that holds {separator!r}."
            )
        if separator == ";":
            row = [AmbiguousNumber(cell) if re.fullmatch(r"\D{0,3}\d+,\d{3}\D{0,20}", cell) else cell for cell in row]
        yield where, {name: cell for name, cell in zip(names, row, strict=False) if name and cell.strip()}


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

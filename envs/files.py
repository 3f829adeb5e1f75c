"""Read records from a JSON Lines or JSON file."""

import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anchordlm import InputError

MAX_CHARACTERS = 500_000_000  # after unpacking


def read_records(data: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record, after a phrase that says where it stands. Field names are put in lower case."""
    path = Path(data)
    text = _read_text(path)
    if text.lstrip().startswith("["):
        records = ((f"{path}, record {number}", record) for number, record in enumerate(_parse(text, str(path)), 1))
    else:
        lines = ((f"{path}, line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
        records = ((where, _parse(line, where)) for where, line in lines)
    for where, record in records:
        if not isinstance(record, dict):
            raise InputError(f'{where}: expected an object such as {{"task_id": ...}}, not {record!r:.60}.')
        fields = {key.strip().lower(): value for key, value in record.items()}
        if len(fields) < len(record):
            raise InputError(f"{where}: two field names differ only in case or spaces. Keep one of them.")
        yield where, {key: value for key, value in fields.items() if value is not None}


def _read_text(path: Path) -> str:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise InputError(f"{path} isn't UTF-8 text. Save it as UTF-8, in JSON Lines or JSON.") from None
    except (OSError, EOFError) as error:
        raise InputError(f"Can't read the task file {path}: {getattr(error, 'strerror', None) or error}.") from None
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path} holds over {MAX_CHARACTERS:,} characters. Use a part of it.")
    return text


def _parse(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise InputError(f"{where}: the JSON is nested too deeply.") from None
    except ValueError as error:
        raise InputError(
            f"{where}: not valid JSON ({error}). The file must hold one object on each line, or one list of objects."
        ) from None

"""A user's own prompts or holes, with no tests and no answers. The recipe's rewards are their whole judgement."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import Field

from anchordlm import Constraint, Hole, InputError, Splits, Task
from anchordlm.core.canvas import HOLE, Prompt, read_hole
from anchordlm.core.task import TEXT
from anchordlm.envs.own import OwnPrompt, OwnRecord, Share, read_own, with_usual_layouts
from anchordlm.envs.sources import SourceRecord
from anchordlm.utils.files import Record, read_rows, read_text_lines, suffix
from anchordlm.utils.validation import Settings, validate

_MISSING = "Missing key 'prompt', or 'prefix' and 'suffix' for a hole."


class _Record(OwnRecord):
    prompt: OwnPrompt = ""
    prefix: str | None = None
    suffix: str | None = None


class _HoleLength(Settings):
    length: Annotated[int, Field(gt=0, strict=False)] | None


def text(
    data: str,
    test_share: Share = 0.2,
    validation_share: Share = 0.1,
    fields: dict[str, str] | None = None,
    config: str | None = None,
) -> Splits:
    """`fields` maps our field names to the data's. `config` is for a hub set that has several.

    A .txt file has a prompt on each line.
    """
    lines = _lines(Path(data)) if suffix(Path(data)) == ".txt" else None
    shares = (test_share, validation_share)
    return read_own(data, _Record, _make_task, fields or {}, shares, config, lines, optional=("problem", "length"))


def read_prompts(data: str) -> Iterator[tuple[str, Prompt, Record]]:
    """For `generate`, in the file's order: where each stands, its prompt or hole, and all its fields."""
    is_lines = suffix(Path(data)) == ".txt"
    columns = ("prompt", "messages", "prefix", "suffix")
    for row in _lines(Path(data)) if is_lines else read_rows(data, columns):
        where, fields = row.where, row.fields
        try:
            given = {key: value for key, value in with_usual_layouts(fields, _Record).items() if key in columns}
            record = validate(_Record, given | {"task_id": "row"})
            if not (prompt := _hole(record) or record.prompt):
                raise InputError(f"{_MISSING} The fields are {', '.join(fields) or 'none'}.")
            if isinstance(prompt, Hole):
                is_open = (length := fields.get("length")) == "auto" or isinstance(length, list)
                prompt = replace(prompt, length=length if is_open else validate(_HoleLength, {"length": length}).length)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        yield where, prompt, fields


def _lines(path: Path) -> Iterator[SourceRecord]:
    for number, line in enumerate(read_text_lines(path), 1):
        if line.strip():
            yield SourceRecord(f"{path}, line {number}", None, {"prompt": line.rstrip("\n")})


def _make_task(record: _Record, metadata: Record) -> Task:
    prompt, hole = record.prompt, _hole(record)
    if hole:
        prompt = hole.prefix + HOLE + hole.suffix
        hole = replace(hole, length=validate(_HoleLength, {"length": metadata.get("length")}).length)
    elif not prompt:
        raise InputError(_MISSING)
    return Task(
        record.task_id,
        prompt,
        reference=record.reference,
        constraints=tuple(map(Constraint.parse, record.constraints)),
        hole=hole,
        metadata=metadata,
        language=TEXT,
        problem=str(metadata.get("problem", "")),
    )


def _hole(record: _Record) -> Hole | None:
    """A prompt marks its gap with <hole>, or a `suffix` follows the `prefix` or the prompt."""
    marked = read_hole(record.prompt) if isinstance(record.prompt, str) else None
    if record.prefix is None and record.suffix is None:
        return marked if isinstance(marked, Hole) else None
    if not isinstance(marked, str) or (marked and record.prefix is not None):
        raise InputError(f"Give a hole in one way: as text with {HOLE} in it, or as a prefix and a suffix.")
    return Hole(record.prefix or marked, record.suffix or "")

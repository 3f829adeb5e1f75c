"""What the `code` and `math` environments share: a user's records, their field names and their splits."""

import ast
import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field

from anchordlm import InputError, Splits, Task
from anchordlm.envs.sources import Hub, rows
from anchordlm.utils.errors import refuse_near_misses, suggest
from anchordlm.utils.files import Record, plain_name
from anchordlm.utils.seeds import derive_seed
from anchordlm.utils.validation import Settings, validate


def _as_list(value: Any) -> Any:
    """A table's cell holds a list as JSON or as Python prints it. Any other text is a list of one."""
    if not isinstance(value, str):
        return value
    for read in (json.loads, ast.literal_eval) if value.lstrip().startswith("[") else ():
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            return read(value.strip())
    return [value] if value.strip() else []


def _as_lines(value: Any) -> Any:
    items = _as_list(value)
    return [line for line in value.splitlines() if line.strip()] if items == [value] else items


Share = Annotated[float, Field(ge=0, lt=1)]
Texts = Annotated[list[str], BeforeValidator(_as_list)]
Text = Annotated[str, BeforeValidator(lambda value: str(value).strip() if type(value) in (int, float, str) else value)]
Split = Annotated[
    Literal["train", "validation", "test"] | None,
    BeforeValidator(lambda value: (value.strip().lower() or None) if isinstance(value, str) else value),
]


class OwnRecord(Settings):
    task_id: Text = Field(min_length=1)
    prompt: str = Field(min_length=1)
    reference: Annotated[str | None, BeforeValidator(lambda value: value if str(value).strip() else None)] = None
    constraints: Annotated[list[str], BeforeValidator(_as_lines)] = Field(default_factory=list)
    split: Split = None


Schema = TypeVar("Schema", bound=OwnRecord)


def read_own(
    data: str,
    schema: type[Schema],
    make: Callable[[Schema, Record], Task],
    fields: Mapping[str, str],
    shares: tuple[float, float],
    config: str | None,
) -> Splits:
    """Tasks go to the split that they, their file or the hub name. Else they are dealt out by the shares."""
    if unknown := fields.keys() - schema.model_fields.keys():
        raise InputError(f"Unknown key 'env.fields.{min(unknown)}'. {suggest(min(unknown), schema.model_fields)}")
    by_record: dict[str | None, list[Task]] = defaultdict(list)
    by_source: dict[str | None, list[Task]] = defaultdict(list)
    for number, row in enumerate(rows(data, Hub(data, config), [*schema.model_fields, *fields.values()])):
        try:
            named = _renamed(row.fields, fields)
            metadata = {key: value for key, value in named.items() if key not in schema.model_fields}
            refuse_near_misses(metadata, schema.model_fields.keys() - named.keys())
            record = validate(schema, {"task_id": number} | {key: named[key] for key in named.keys() - metadata.keys()})
            task = make(record, metadata)
        except InputError as error:
            hint = f" The fields are {', '.join(row.fields)}; env.fields maps them." * ("Missing key" in str(error))
            raise InputError(f"{row.where}: {error}{hint}") from None
        by_record[record.split].append(task)
        by_source[row.split].append(task)
    if not by_record:
        raise InputError(f"{data} holds no tasks.")
    if None in by_record and len(by_record) > 1:
        raise InputError(f"{data}: task {by_record[None][0].task_id} has no split. Give one to every task, or to none.")
    for named_splits in (by_record, by_source):
        if None not in named_splits and (
            named_splits is by_record or (len(by_source) > 1 and not Path(data).is_file())
        ):
            return Splits(named_splits["train"], named_splits["validation"], named_splits["test"])
    return deal(by_record[None], *shares)


def _renamed(record: Record, fields: Mapping[str, str]) -> Record:
    theirs = {plain_name(key): key for key in record}
    mapped = {ours: theirs.get(plain_name(name)) for ours, name in fields.items()}
    for ours in mapped.keys() & {"task_id"}:
        if mapped[ours] is None:
            raise InputError(f"There is no field '{fields[ours]}'. {suggest(fields[ours], record)}")
    rest = {key: value for key, value in record.items() if key not in mapped and key not in mapped.values()}
    return rest | {ours: record[key] for ours, key in mapped.items() if key is not None}


def deal(tasks: list[Task], test_share: float, validation_share: float) -> Splits:
    """By a hash of the prompt, so that the file's order doesn't matter and a repeated prompt stays in one split."""
    if test_share + validation_share >= 1:
        raise InputError("env.test_share and env.validation_share leave no tasks to train on. Lower them.")
    words = {task.prompt: " ".join(task.prompt.split()) for task in tasks}
    prompts = sorted(set(words.values()), key=derive_seed)
    test, validation = (max(round(share * len(prompts)), share > 0) for share in (test_share, validation_share))
    ordered = sorted(tasks, key=lambda task: task.task_id)
    parts = map(set, (prompts[test + validation :], prompts[test : test + validation], prompts[:test]))
    return Splits(*([task for task in ordered if words[task.prompt] in part] for part in parts))

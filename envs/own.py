"""What the `code`, `math` and `text` environments share: a user's records, their field names and their splits."""

import ast
import json
import re
from collections import ChainMap, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, PlainValidator

from anchordlm import InputError, Splits, Task
from anchordlm.core.canvas import HOLE
from anchordlm.core.chat import Chat, Messages, as_messages, as_text
from anchordlm.envs.sources import Hub, SourceRecord, rows
from anchordlm.utils.errors import refuse_near_misses, suggest
from anchordlm.utils.files import HOLE_COLUMNS, Record, plain_name
from anchordlm.utils.logging import log
from anchordlm.utils.seeds import derive_seed
from anchordlm.utils.validation import Settings, validate

_MISSING = re.compile(r"(?:nan|NaN|N/?A|n/a|<NA>|#N/A|#NV|#[A-Z/0]+[!?]|#{3,}|Err:\d+)?")
_SYSTEM = ("system", "system_prompt")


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


def _as_prompt(value: Any) -> str | Chat:
    """Text, or chat messages. A table's cell holds messages as JSON or as Python prints them."""
    if isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""", value):
        if (messages := _as_list(value)) == [value]:
            raise InputError(f"{value!r:.60} begins as chat messages do, but isn't a valid list. Write it as JSON.")
        value = messages
    if not value or not isinstance(value, str | list):
        raise InputError(f"should be text or a list of chat messages, not {value!r:.60}.")
    return value if isinstance(value, str) else Chat(value)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str) or type(value) in (int, float)


def _is_empty(value: Any) -> bool:
    """As a table or pandas writes a missing value."""
    return value in (None, []) or (_is_scalar(value) and bool(_MISSING.fullmatch(str(value).strip())))


class RowNumber(str):
    """The id of a task whose record has none."""


OwnPrompt = Annotated[str | Messages, PlainValidator(_as_prompt)]
Share = Annotated[float, Field(ge=0, lt=1)]
Texts = Annotated[list[str], BeforeValidator(_as_list)]
Text = Annotated[str, BeforeValidator(lambda value: str(value).strip() if _is_scalar(value) else value)]
Split = Annotated[
    Literal["train", "validation", "test"] | None,
    BeforeValidator(lambda value: (value.strip().lower() or None) if isinstance(value, str) else value),
]


class OwnRecord(Settings):
    reads_words = False
    task_id: Text = Field(min_length=1)
    prompt: OwnPrompt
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
    records: Iterable[SourceRecord] | None = None,
    optional: Collection[str] = (),
    skip_empty: bool = False,
) -> Splits:
    """Tasks go to the split that they, their file or the hub name. Else they are dealt out by the shares.

    `optional` names fields that `make` reads from the metadata. With `skip_empty`, records that lack a required field
    are left out.
    """
    if unknown := fields.keys() - (known := {*schema.model_fields, *optional}):
        raise InputError(f"Unknown key 'env.fields.{min(unknown)}'. {suggest(min(unknown), known)}")
    unseen = {ours: path for ours, path in fields.items() if "." in path or ours in optional}
    by_record: dict[str | None, list[Task]] = defaultdict(list)
    by_source: dict[str | None, list[Task]] = defaultdict(list)
    columns = [
        *schema.model_fields,
        "messages",
        *(name for path in fields.values() for name in (path, path.split(".")[0])),
    ]
    required = [name for name, field in schema.model_fields.items() if field.is_required() and name != "task_id"]
    empty: list[tuple[SourceRecord, str, Any]] = []
    if records is None:
        hub = Hub(data, config, by_split_names=True)
        records = rows(data, hub, columns, hole_columns=[fields.get(name, name) for name in HOLE_COLUMNS])
    absent: Record = {}  # as in a data set, a row has None for a column that only other rows have
    for number, row in enumerate(records):
        try:
            named = with_usual_layouts(_renamed(row.fields, fields), schema)
            metadata = {key: value for key, value in named.items() if key not in schema.model_fields}
            refuse_near_misses(metadata, schema.model_fields.keys() - named.keys())
            if lacking := next((name for name in required if _is_empty(named.get(name))), None):
                empty.append((row, lacking, named.get(lacking)))
                continue
            record = validate(schema, {"task_id": number} | {key: named[key] for key in named.keys() - metadata.keys()})
            task = make(
                record if "task_id" in named else record.model_copy(update={"task_id": RowNumber(number)}), metadata
            )
        except InputError as error:
            raise _fault(row, str(error)) from None
        absent |= dict.fromkeys(row.columns)
        task = replace(task, columns=ChainMap(_with_nested_fields(row.columns), absent))
        unseen = {ours: path for ours, path in unseen.items() if ours not in named}
        by_record[record.split].append(task)
        by_source[row.split].append(task)
    if empty:
        _report_empty(*empty[0], len(empty), number + 1, fields, skip_empty)
    if not by_record:
        raise InputError(f"{data} holds no tasks.")
    for path in unseen.values():
        raise InputError(f"No task in {data} has the field '{path}'. {suggest(path, _paths(row.fields))}")
    if None in by_record and len(by_record) > 1:
        raise InputError(f"{data}: task {by_record[None][0].task_id} has no split. Give one to every task, or to none.")
    if None not in by_record:
        return Splits(by_record["train"], by_record["validation"], by_record["test"])
    if None not in by_source and by_source.keys() != {"train"} and not Path(data).is_file():
        return Splits(by_source["train"], by_source["validation"], by_source["test"])
    return deal(by_record[None], *shares, _by_constraints(by_record[None]))


def _with_nested_fields(columns: Mapping[str, Any]) -> Record:
    """verl's two nested columns are text in a table's cells."""
    nested = {name: _as_nested(columns[name]) for name in ("reward_model", "extra_info") if name in columns}
    return {**columns, **nested}


def _as_nested(value: Any) -> Any:
    """The mapping or list that a table's cell spells out. Any other value is returned as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        parsed = _as_list(f"[{value}]")[0]
        return parsed if isinstance(parsed, dict | list) else value
    return value


def _fault(row: SourceRecord, cause: str) -> InputError:
    hint = f" The fields are {', '.join(row.fields)}; env.fields maps them." * ("Missing key" in cause)
    return InputError(f"{row.where}: {cause}{hint}")


def _report_empty(
    row: SourceRecord, name: str, value: Any, count: int, total: int, fields: Mapping[str, str], skip: bool
) -> None:
    """`row` is the first of `count` that lack a required field, and holds `value` for its field `name`."""
    if count == total and value is None:
        if path := fields.get(name):
            raise InputError(f"{row.where}: There is no field '{path}'. {suggest(path, _paths(row.fields))}")
        raise _fault(row, f"Missing key '{name}'.")
    cause = f"{row.where} has {f'{value!r:.20} in place of its' if value else 'no'} {name}"
    if not skip:
        raise InputError(f"{cause}. Set env.skip_empty=true to leave out such records: {count:,} of {total:,}.")
    log.warning("Left out %s of %s records. %s.", f"{count:,}", f"{total:,}", cause)


def _renamed(record: Record, fields: Mapping[str, str]) -> Record:
    """A field that is taken whole goes by our name alone. One that a dotted path leads into stays too."""
    values = {ours: _lookup(record, path) for ours, path in fields.items()}
    for ours, path in fields.items():
        if values[ours] is None and (ours == "task_id" or ("." in path and ours == "prompt")):
            raise InputError(f"There is no field '{path}'. {suggest(path, _paths(record))}")
    taken = set(map(plain_name, fields.values()))
    rest = {key: value for key, value in record.items() if key not in fields and plain_name(key) not in taken}
    return rest | {ours: value for ours, value in values.items() if value is not None}


def _lookup(value: Any, path: str) -> Any:
    """The value at a path such as reward_model.ground_truth or messages.0.content, or None. A name may hold dots."""
    head, _, rest = path.partition(".")
    if isinstance(value, list):
        items = {str(index): item for index, item in enumerate(value)} | ({"-1": value[-1]} if value else {})
    elif isinstance(value, dict):
        items = {plain_name(str(key)): item for key, item in value.items()}
    else:
        parsed = _as_nested(value)
        return _lookup(parsed, path) if isinstance(parsed, dict | list) else None
    for name in (path, head):
        if (key := name if name == "-1" else plain_name(name)) in items:
            return items[key] if name == path else _lookup(items[key], rest)
    return None


def _paths(record: Record) -> list[str]:
    inner = (f"{key}.{name}" for key, value in record.items() if isinstance(value, dict) for name in value)
    return [*record, *inner]


def with_usual_layouts(record: Record, schema: type[OwnRecord]) -> Record:
    """Read TRL's `messages`, whose last reply is the reference, a `system` prompt, and verl's answer."""
    record = dict(record)
    if "prompt" not in record and "messages" in record:
        record["prompt"] = prompt = _as_prompt(record.pop("messages"))
        if isinstance(prompt, Chat) and prompt[-1]["role"] == "assistant":
            record = {"reference": prompt[-1]["content"]} | record | {"prompt": prompt[:-1]}
    if system := next((record[name] for name in _SYSTEM if not _is_empty(record.get(name))), None):
        record["prompt"] = _with_system(record, system)
    if isinstance(reply := record.get("reference"), list) and len(reply) == 1 and isinstance(reply[0], dict):
        record["reference"] = reply[0].get("content")
    if "answer" in schema.model_fields and (answer := _lookup(record, "reward_model.ground_truth")) is not None:
        record.setdefault("answer", answer)
    return record


def _with_system(record: Record, system: Any) -> Any:
    """The record's prompt, as a chat that opens with the system prompt."""
    if not isinstance(system, str):
        raise InputError(f"A system prompt is text, not {system!r:.60}. If that field is something else, rename it.")
    prompt = record.get("prompt")
    if record.keys() & {"prefix", "suffix"} or (isinstance(prompt, str) and HOLE in prompt):
        raise InputError("A hole takes no system prompt. Put that text in its prefix, or rename the field.")
    if _is_empty(prompt):
        return prompt
    messages, opening = as_messages(_as_prompt(prompt)), {"role": "system", "content": system}
    if messages[0]["role"] != "system":
        return [opening, *messages]
    if messages[0]["content"].strip() != system.strip():
        raise InputError("The chat has a system message, and the field `system` holds another. Keep one.")
    return messages


def _problem(task: Task) -> str:
    return task.problem or " ".join(as_text(task.prompt).split())


def _by_constraints(tasks: list[Task]) -> Callable[[Task], str]:
    """The words to deal by, where one prompt with other constraints is another task.

    Such tasks still stay together if they name one `problem`, have a final answer or share a reference.
    """
    by_prompt = defaultdict(list)
    for task in tasks:
        by_prompt[_problem(task)].append(task)
    varied = set()
    for prompt, group in by_prompt.items():
        rules = {frozenset(task.constraints) for task in group}
        answers = {(frozenset(task.constraints), task.reference) for task in group if task.reference}
        shares_reference = len({reference for _, reference in answers}) < len(answers)
        is_one_problem = any(task.problem or "problem" in task.metadata or task.answer for task in group)
        if len(rules) > 1 and not shares_reference and not is_one_problem:
            varied.add(prompt)

    def words(task: Task) -> str:
        prompt = _problem(task)
        return "\n".join([prompt, *sorted(map(str, set(task.constraints)))]) if prompt in varied else prompt

    return words


def deal(
    tasks: list[Task], test_share: float, validation_share: float, words: Callable[[Task], str] = _problem
) -> Splits:
    """By a hash of each task's `words`, so that the file's order doesn't matter and repeats stay in one split."""
    if test_share + validation_share >= 1:
        raise InputError("env.test_share and env.validation_share leave no tasks to train on. Lower them.")
    prompts = sorted(set(map(words, tasks)), key=derive_seed)
    test, validation = (max(round(share * len(prompts)), share > 0) for share in (test_share, validation_share))
    ordered = sorted(tasks, key=lambda task: task.task_id)
    parts = map(set, (prompts[test + validation :], prompts[test : test + validation], prompts[:test]))
    return Splits(*([task for task in ordered if words(task) in part] for part in parts))

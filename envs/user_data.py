"""Read a user's own data for the `code`, `math` and `text` environments: map its fields, check it, and split it."""

import ast
import json
import re
from collections import ChainMap, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar

from pydantic import BeforeValidator, Field, PlainValidator

from anchordlm.core.chat import Chat, Messages, as_text, with_system_prompt
from anchordlm.core.task import Splits, Task
from anchordlm.envs.sources import HubSet, load_rows
from anchordlm.utils.digests import derive_seed
from anchordlm.utils.errors import InputError, refuse_near_misses, suggest
from anchordlm.utils.files import HOLE, HOLE_COLUMNS, Record, Row, plain_name
from anchordlm.utils.logging import log
from anchordlm.utils.validation import Settings, validate

_MISSING_VALUE = re.compile(r"(?:nan|NaN|N/?A|n/a|<NA>|#N/A|#NV|#[A-Z/0]+[!?]|#{3,}|Err:\d+)?")
_SYSTEM_FIELDS = ("system", "system_prompt")
_VERL_COLUMNS = ["reward_model", "extra_info"]  # they are mappings, which a table holds as text


def as_list(value: Any) -> Any:
    """Parse a cell that holds a list, as JSON or as Python prints it. Any other text becomes a list of one."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("["):
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                return read(value.strip())
    return [value] if value.strip() else []


def _as_lines(value: Any) -> Any:
    """Parse a cell that holds a list. Any other text becomes a list of its lines."""
    items = as_list(value)
    return [line for line in value.splitlines() if line.strip()] if items == [value] else items


def _as_nested(value: Any) -> Any:
    """Parse a cell that holds a mapping or a list. Any other value is returned as it is."""
    if isinstance(value, str) and value.lstrip()[:1] in ("{", "["):
        parsed = as_list(f"[{value}]")[0]
        return parsed if isinstance(parsed, dict | list) else value
    return value


def _as_prompt(value: Any) -> str | Chat:
    """Check that a prompt is text or chat messages. A cell may hold messages as JSON or as Python prints them."""
    if isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""", value):
        if (messages := as_list(value)) == [value]:
            raise InputError(f"{value!r:.60} begins as chat messages do, but isn't a valid list. Write it as JSON.")
        value = messages
    if not value or not isinstance(value, str | list):
        raise InputError(f"should be text or a list of chat messages, not {value!r:.60}.")
    return value if isinstance(value, str) else Chat(value)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, str) or type(value) in (int, float)


def _is_empty(value: Any) -> bool:
    """Whether a value is absent, or is what a spreadsheet or pandas writes for a missing one."""
    return value in (None, []) or (_is_scalar(value) and bool(_MISSING_VALUE.fullmatch(str(value).strip())))


UserPrompt = Annotated[str | Messages, PlainValidator(_as_prompt)]
Texts = Annotated[list[str], BeforeValidator(as_list)]
Text = Annotated[str, BeforeValidator(lambda value: str(value).strip() if _is_scalar(value) else value)]
Split = Annotated[
    Literal["train", "validation", "test"] | None,
    BeforeValidator(lambda value: (value.strip().lower() or None) if isinstance(value, str) else value),
]


class UserRecord(Settings):
    """The fields that every task in a user's data may have. Each environment adds its own in a subclass."""

    reads_words = False
    task_id: Text = Field(min_length=1)
    prompt: UserPrompt
    reference: Annotated[str | None, BeforeValidator(lambda value: value if str(value).strip() else None)] = None
    constraints: Annotated[list[str], BeforeValidator(_as_lines)] = Field(default_factory=list)
    split: Split = None


Schema = TypeVar("Schema", bound=UserRecord)


class CheckedRow(NamedTuple, Generic[Schema]):
    """A row of a user's data, with its fields mapped to ours and checked."""

    row: Row
    record: Schema
    metadata: Record  # the fields that the schema doesn't have
    row_number: int | None  # None if the row has a task_id of its own

    def to_task(self, **more: Any) -> Task:
        """Make a task of the common fields. `more` gives its others, and may replace the prompt or the reference."""
        record = self.record
        given: Record = {"prompt": record.prompt, "reference": record.reference, "constraints": record.constraints}
        return Task(record.task_id, metadata=self.metadata, row_number=self.row_number, **(given | more))


def read_user_data(
    data: str,
    schema: type[Schema],
    fields: Mapping[str, str],
    config: str | None,
    skip_empty: bool = False,
    optional: Collection[str] = (),
    rows: Iterator[Row] | None = None,
) -> Iterator[CheckedRow[Schema]]:
    """Read the rows of `data`, rename their fields as `fields` says, and check them against the schema.

    Rows that lack a required field are refused or, with `skip_empty`, left out. `optional` names metadata fields that
    `fields` may map too. `rows` is for a caller that reads `data` itself.
    """
    known = {*schema.model_fields, *optional}
    if unknown := fields.keys() - known:
        raise InputError(f"Unknown key 'env.fields.{min(unknown)}'. {suggest(min(unknown), known)}")
    if rows is None:
        mapped = [name for path in fields.values() for name in (path, path.split(".")[0])]
        hole_columns = [fields.get(name, name) for name in HOLE_COLUMNS]
        hub = HubSet(data, config, usual_splits_only=True)
        rows = load_rows(data, hub, [*schema.model_fields, "messages", *mapped], hole_columns=hole_columns)
    # A row with no task_id gets its number.
    required = [name for name, field in schema.model_fields.items() if field.is_required() and name != "task_id"]
    not_found = {ours: path for ours, path in fields.items() if "." in path or ours in optional}
    empty: list[tuple[Row, str, Any]] = []
    total = 0
    for total, row in enumerate(rows, 1):
        with _name_row_in_errors(row):
            named = read_usual_layouts(_rename_fields(row.fields, fields), schema)
            metadata = {key: value for key, value in named.items() if key not in schema.model_fields}
            refuse_near_misses(metadata, schema.model_fields.keys() - named.keys())
            if lacking := next((name for name in required if _is_empty(named.get(name))), None):
                empty.append((row, lacking, named.get(lacking)))
                continue
            given = {key: named[key] for key in named.keys() - metadata.keys()}
            record = validate(schema, {"task_id": total - 1} | given)
        not_found = {ours: path for ours, path in not_found.items() if ours not in named}
        yield CheckedRow(row, record, metadata, None if "task_id" in named else total - 1)
    _report_empty(empty, total, fields, skip_empty)
    if len(empty) == total:
        raise InputError(f"{data} holds no tasks.")
    for path in not_found.values():
        raise InputError(f"No task in {data} has the field '{path}'. {suggest(path, _paths(row.fields))}")


@contextmanager
def _name_row_in_errors(row: Row) -> Iterator[None]:
    """Put the row's place before the message of any InputError. If a key is missing, list the row's fields too."""
    try:
        yield
    except InputError as error:
        hint = f" The fields are {', '.join(row.fields)}; env.fields maps them." if "Missing key" in str(error) else ""
        raise InputError(f"{row.where}: {error}{hint}") from None


def _report_empty(empty: Sequence[tuple[Row, str, Any]], total: int, fields: Mapping[str, str], skip: bool) -> None:
    """Raise or warn about rows that lack a required field. Each comes with that field's name and its value there."""
    if not empty:
        return
    row, name, value = empty[0]
    if len(empty) == total and value is None:
        with _name_row_in_errors(row):
            raise _no_such_field(fields[name], row.fields) if fields.get(name) else InputError(f"Missing key '{name}'.")
    cause = f"{row.where} has {value!r:.20} in place of its {name}" if value else f"{row.where} has no {name}"
    if not skip:
        raise InputError(f"{cause}. Set env.skip_empty=true to leave out such records: {len(empty):,} of {total:,}.")
    log.warning("Left out %s of %s records. %s.", f"{len(empty):,}", f"{total:,}", cause)


def _no_such_field(path: str, record: Record) -> InputError:
    return InputError(f"There is no field '{path}'. {suggest(path, _paths(record))}")


def _rename_fields(record: Record, fields: Mapping[str, str]) -> Record:
    """Give the mapped fields our names. A field that a dotted path leads into also stays under its own name."""
    values = {ours: _lookup(record, path) for ours, path in fields.items()}
    for ours, path in fields.items():
        if values[ours] is None and (ours == "task_id" or ("." in path and ours == "prompt")):
            raise _no_such_field(path, record)
    taken = set(map(plain_name, fields.values()))
    rest = {key: value for key, value in record.items() if key not in fields and plain_name(key) not in taken}
    return rest | {ours: value for ours, value in values.items() if value is not None}


def _lookup(value: Any, path: str) -> Any:
    """Return the value at a path such as messages.0.content, or None. A field's own name may hold dots."""
    head, _, rest = path.partition(".")
    if isinstance(value, list):
        items = {str(index): item for index, item in enumerate(value)} | ({"-1": value[-1]} if value else {})
    elif isinstance(value, dict):
        items = {plain_name(str(key)): item for key, item in value.items()}
    else:
        parsed = _as_nested(value)
        return _lookup(parsed, path) if isinstance(parsed, dict | list) else None
    for name in (path, head):
        key = name if name == "-1" else plain_name(name)
        if key in items:
            return items[key] if name == path else _lookup(items[key], rest)
    return None


def _paths(record: Record) -> list[str]:
    inner = (f"{key}.{name}" for key, value in record.items() if isinstance(value, dict) for name in value)
    return [*record, *inner]


def read_usual_layouts(record: Record, schema: type[UserRecord]) -> Record:
    """Read TRL's `messages`, whose last reply is the reference, a `system` prompt, and verl's answer."""
    record = dict(record)
    if "prompt" not in record and "messages" in record:
        record["prompt"] = prompt = _as_prompt(record.pop("messages"))
        if isinstance(prompt, Chat) and prompt[-1]["role"] == "assistant":
            record = {"reference": prompt[-1]["content"]} | record | {"prompt": prompt[:-1]}
    if system := next((record[name] for name in _SYSTEM_FIELDS if not _is_empty(record.get(name))), None):
        record["prompt"] = _prompt_with_system(record, system)
    reply = record.get("reference")
    if isinstance(reply, list) and len(reply) == 1 and isinstance(reply[0], dict):
        record["reference"] = reply[0].get("content")
    if "answer" in schema.model_fields and (answer := _lookup(record, "reward_model.ground_truth")) is not None:
        record.setdefault("answer", answer)
    return record


def _prompt_with_system(record: Record, system: Any) -> Any:
    """Return the record's prompt as a chat that opens with the system prompt."""
    if not isinstance(system, str):
        raise InputError(f"A system prompt is text, not {system!r:.60}. If that field is something else, rename it.")
    prompt = record.get("prompt")
    if record.keys() & {"prefix", "suffix"} or (isinstance(prompt, str) and HOLE in prompt):
        raise InputError("A hole takes no system prompt. Put that text in its prefix, or rename the field.")
    return prompt if _is_empty(prompt) else with_system_prompt(_as_prompt(prompt), system)


def make_splits(
    data: str,
    rows: Iterable[CheckedRow[Schema]],
    make_task: Callable[[CheckedRow[Schema]], Task],
    test_share: float,
    validation_share: float,
) -> Splits:
    """Make each row's task, and put it in the split that its record, its file or the hub names.

    Where none of them names one, or there is only training data, the tasks are split by the shares.
    """
    by_record: dict[str | None, list[Task]] = defaultdict(list)
    by_source: dict[str | None, list[Task]] = defaultdict(list)
    absent: Record = {}  # as in a data set, a row has None for a column that only other rows have
    for checked in rows:
        row = checked.row
        with _name_row_in_errors(row):
            task = make_task(checked)
        absent |= dict.fromkeys(row.columns)
        nested = {name: _as_nested(row.columns[name]) for name in _VERL_COLUMNS if name in row.columns}
        task = replace(task, columns=ChainMap({**row.columns, **nested}, absent))
        by_record[checked.record.split].append(task)
        by_source[row.split].append(task)
    if None in by_record and len(by_record) > 1:
        raise InputError(f"{data}: task {by_record[None][0].task_id} has no split. Give one to every task, or to none.")
    if None not in by_record:
        return Splits(by_record["train"], by_record["validation"], by_record["test"])
    if None not in by_source and by_source.keys() != {"train"} and not Path(data).is_file():
        return Splits(by_source["train"], by_source["validation"], by_source["test"])
    return split_by_hash(by_record[None], test_share, validation_share, _split_key(by_record[None]))


def _problem(task: Task) -> str:
    return task.problem or " ".join(as_text(task.prompt).split())


def _split_key(tasks: list[Task]) -> Callable[[Task], str]:
    """Return a function that gives tasks the same key if they must stay in one split.

    One prompt with other constraints gets another key, unless those tasks name a `problem`, have a final answer or
    share a reference.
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

    def key(task: Task) -> str:
        prompt = _problem(task)
        return "\n".join([prompt, *sorted(map(str, set(task.constraints)))]) if prompt in varied else prompt

    return key


def check_shares(test_share: float, validation_share: float) -> None:
    if test_share + validation_share >= 1:
        raise InputError("env.test_share and env.validation_share leave no tasks to train on. Lower them.")


def split_by_hash(tasks: list[Task], test_share: float, validation_share: float, key: Callable[[Task], str]) -> Splits:
    """Split tasks by a hash of their key, so that their order doesn't matter and those with one key stay together."""
    check_shares(test_share, validation_share)
    keyed = [(task, key(task)) for task in sorted(tasks, key=lambda task: task.task_id)]
    keys = sorted({its_key for _, its_key in keyed}, key=derive_seed)
    test, validation = (max(round(share * len(keys)), share > 0) for share in (test_share, validation_share))
    parts = map(set, (keys[test + validation :], keys[test : test + validation], keys[:test]))
    return Splits(*([task for task, its_key in keyed if its_key in part] for part in parts))

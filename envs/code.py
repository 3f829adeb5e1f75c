"""A user's own Python tasks, from a file."""

import ast
import warnings
from collections import defaultdict
from typing import Annotated, Any, Literal

from anchordlm.envs.files import read_records
from anchordlm.rewards.programs import is_valid, program
from pydantic import Field, field_validator

from anchordlm import Constraint, InputError, Splits, Task
from anchordlm.errors import refuse_near_misses
from anchordlm.seeds import derive_seed
from anchordlm.validation import Settings, validate

Share = Annotated[float, Field(ge=0, lt=1)]


class _Record(Settings):
    task_id: str = Field(min_length=1)
    prompt: str = Field(min_length=1)
    tests: list[str] = Field(min_length=1)
    reference: str | None = None
    setup: str = ""
    constraints: list[str] = Field(default_factory=list)
    split: Literal["train", "validation", "test"] | None = None

    @field_validator("task_id", mode="before")
    @classmethod
    def _number_as_text(cls, value: Any) -> Any:
        return str(value) if type(value) is int else value

    @field_validator("tests", "constraints", mode="before")
    @classmethod
    def _one_as_list(cls, value: Any) -> Any:
        return ([value] if value.strip() else []) if isinstance(value, str) else value

    @field_validator("split", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return (value.strip().lower() or None) if isinstance(value, str) else value


def code(data: str, test_share: Share = 0.2, validation_share: Share = 0.1) -> Splits:
    """Tasks go to the split that they name. If none names one, they are dealt out by the two shares."""
    splits: dict[str | None, list[Task]] = defaultdict(list)
    for where, fields in read_records(data):
        try:
            split, task = _read_task(fields)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        splits[split].append(task)
    if not splits:
        raise InputError(f"{data} holds no tasks.")
    if None not in splits:
        return Splits(splits["train"], splits["validation"], splits["test"])
    if len(splits) > 1:
        raise InputError(f"{data}: task {splits[None][0].task_id} has no split. Give one to every task, or to none.")
    return _deal(splits[None], test_share, validation_share)


def _read_task(fields: dict[str, Any]) -> tuple[str | None, Task]:
    metadata = {key: value for key, value in fields.items() if key not in _Record.model_fields}
    refuse_near_misses(metadata, _Record.model_fields.keys() - fields.keys())
    record = validate(_Record, {key: value for key, value in fields.items() if key not in metadata})
    tests = tuple(test.strip() for test in record.tests)
    for statement in (*tests, *([record.setup] if record.setup.strip() else [])):
        if not is_valid(statement):
            raise InputError(f"{statement!r:.80} isn't valid Python, so no answer could pass.")
    _check_assertions(tests)
    constraints = tuple(map(Constraint.parse, record.constraints))
    reference = record.reference if record.reference and record.reference.strip() else None
    task = Task(record.task_id, record.prompt, tests, reference, record.setup, constraints, metadata=metadata)
    if reference and not is_valid(program(task, reference)):
        raise InputError("The reference isn't valid Python. Give a whole program, or leave it out.")
    return record.split, task


def _check_assertions(tests: tuple[str, ...]) -> None:
    """Refuse the usual ways of writing a test that any answer passes."""
    with warnings.catch_warnings(action="ignore"):
        statements = [statement for test in tests for statement in ast.parse(test).body]
    nodes = [node for statement in statements for node in ast.walk(statement)]
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    for statement in statements:
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Compare):
            raise InputError(f"The test {ast.unparse(statement)!r:.80} asserts nothing. Put assert before it.")
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) and statement.name not in used:
            raise InputError(f"The tests define {statement.name} but never call it. Add a line that does.")
    if any(isinstance(node, ast.Assert) and isinstance(node.test, ast.Tuple) for node in nodes):
        raise InputError("assert(condition, message) is always true. Drop the parentheses.")
    if not any("assert" in test or "raise" in test for test in tests):
        raise InputError(f"The test {tests[0]!r:.80} asserts nothing. Write it as an assert statement.")


def _deal(tasks: list[Task], test_share: float, validation_share: float) -> Splits:
    """By a hash of the prompt, so that the file's order doesn't matter and a repeated prompt stays in one split."""
    words = {task.prompt: " ".join(task.prompt.split()) for task in tasks}
    prompts = sorted(set(words.values()), key=derive_seed)
    test, validation = (max(round(share * len(prompts)), share > 0) for share in (test_share, validation_share))
    if test + validation >= len(prompts):
        raise InputError(
            f"{len(prompts)} distinct prompts leave none to train on. Add tasks, or lower env.test_share and "
            "env.validation_share."
        )
    ordered = sorted(tasks, key=lambda task: task.task_id)
    parts = map(set, (prompts[test + validation :], prompts[test : test + validation], prompts[:test]))
    return Splits(*([task for task in ordered if words[task.prompt] in part] for part in parts))

"""Drafts that people or models wrote: HumanEvalFix, and files of saved replies."""

import ast
import glob
import inspect
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from anchordlm.core.task import Splits, Task
from anchordlm.envs.code_benchmarks import humaneval_task
from anchordlm.envs.drafts import PROMPT, as_whole_program, describe, draft_id, examples_of, load_programs, passes
from anchordlm.envs.infill import reference_program
from anchordlm.envs.sources import HubSet, convert_rows, load_rows
from anchordlm.envs.user_data import Texts, as_list
from anchordlm.rewards import Status, program, run_all
from anchordlm.rewards.parsing import FUNCTION_NODES, global_names, is_valid, line_span, parse
from anchordlm.rewards.programs import tested_names
from anchordlm.utils.errors import InputError
from anchordlm.utils.files import SUFFIXES, Record, Row, read_rows, suffix
from anchordlm.utils.logging import log

Drafts = Literal["wrong", "right", "all"]
_FIX_COLUMNS = ("task_id", "prompt", "canonical_solution", "buggy_solution", "test", "example_test")
_REPLY_COLUMNS = ("task_id", "prompt", "entry_point", "test", "given_tests", "canonical_solution", "solution")
_FLAWS = {
    "wrong_examples": "have examples that their reference fails, and those are dropped",
    "no_examples": "have no examples",
    "other_function": "have tests that call another function than the prompt asked for",
    "wrong_reference": "have a reference that fails their tests, and it is dropped",
}


def humanevalfix(data: str | None = None, cpu_seconds: float = 1.0) -> Splits:
    """Load the Python tasks of HumanEvalFix (Muennighoff et al., 2023), whose faults were written by people."""

    def read(row: Row) -> Task:
        record = row.fields
        task = _whole_task(record, record["prompt"] + record["canonical_solution"], cpu_seconds)
        examples: tuple[str, ...] = ()
        written = re.sub(r"\A(?:[ \t].*\n|\n)+", "", record.get("example_test", ""))  # one opens with stray lines
        if "assert" in written:
            shown = humaneval_task({**record, "test": written}, instruct=False)
            task = replace(task, harness=_merged(task.harness, shown.harness))
            examples = shown.tests
        metadata = {**task.metadata, "kind": record.get("bug_type")}
        return replace(task, draft=record["prompt"] + record["buggy_solution"], examples=examples, metadata=metadata)

    rows = load_rows(data, HubSet("bigcode/humanevalpack", "python"), _FIX_COLUMNS)
    tasks = convert_rows(rows, read, f"a HumanEvalFix record, with {', '.join(_FIX_COLUMNS)}")
    return Splits([], [], _log_flaws(list(map(_checked, tasks))))


def _merged(harness: str, other: str) -> str:
    statements = (ast.unparse(node) for code in (harness, other) for node in parse(code).body)
    return "\n".join(dict.fromkeys(statements))


def _whole_task(record: Record, reference: str, cpu_seconds: float) -> Task:
    """Make a task of a record in HumanEval's layout, whose prompt is a function's signature and docstring."""
    task = humaneval_task(record, instruct=False)
    function = parse(record["prompt"]).body[-1]
    assert isinstance(function, FUNCTION_NODES)
    strings = (node.value for node in function.body if isinstance(node, ast.Expr))
    description = inspect.cleandoc(next((str(node.value) for node in strings if isinstance(node, ast.Constant)), ""))
    problem = task.task_id.lower().replace("python/", "humaneval/")
    task = as_whole_program(task, reference, ())
    metadata = {"description": description, "problem": problem, "starter": record["prompt"]}
    return replace(task, prompt=PROMPT, problem=problem, metadata=metadata, cpu_seconds=cpu_seconds)


def holds_replies(data: Any) -> bool:
    """Whether `data` names files of saved replies, rather than a user's own tasks."""
    if not isinstance(data, str):
        return True
    files = _files([data])
    if not files[0].is_file():
        return False
    first = next(read_rows(str(files[0]), [*_REPLY_COLUMNS, "draft", "tests"]), None)
    return first is not None and {"solution", "test"} <= first.fields.keys() and "draft" not in first.fields


def _files(names: Sequence[str]) -> list[Path]:
    """List the files that paths, folders or patterns such as replies/*.jsonl stand for."""
    files = []
    for path in (Path(name).expanduser() for name in names):
        if path.is_dir():
            found = [each for each in path.glob("[!.]*") if suffix(each) in SUFFIXES]
        else:
            found = [] if path.exists() else list(map(Path, glob.glob(str(path))))  # noqa: PTH207
        files += sorted(found) or [path]
    return list(dict.fromkeys(files))


def saved_replies(data: Texts, drafts: Drafts = "wrong", cpu_seconds: float = 1.0) -> Splits:
    """Load models' replies that were saved with their problems. `drafts` selects by our own verdict on each."""
    files, tasks = _files(data), []
    names = [file.name.removesuffix(".gz").rpartition(".")[0] or file.name for file in files]
    for file, name in zip(files, names, strict=True):
        label = name if names.count(name) == 1 else f"{file.resolve().parent.name}-{name}"
        expected = f"a saved reply, with {', '.join(_REPLY_COLUMNS)}"
        seen = Counter[str]()
        for task in convert_rows(read_rows(str(file), _REPLY_COLUMNS), lambda row: _reply(row, cpu_seconds), expected):
            seen[task.task_id] += 1
            repeat = f":{seen[task.task_id]}" if seen[task.task_id] > 1 else ""
            metadata = {**task.metadata, "file": label}
            tasks.append(replace(task, task_id=f"{label}/{task.task_id}{repeat}", metadata=metadata))
    # The examples are checked first, since a draft's docstring may show them.
    tasks = [_with_draft(task, task.draft or "", task.metadata["starter"]) for task in map(_checked, tasks)]
    return _require_tasks(Splits([], [], _log_flaws(_select(tasks, drafts))), drafts)


def _reply(row: Row, cpu_seconds: float) -> Task:
    """Make a task whose draft is still the reply as it was saved."""
    record = {key: _plain_lines(value) for key, value in row.fields.items()}
    record["prompt"] = starter = record["prompt"].rstrip() + "\n"
    solution = record["canonical_solution"]
    task = _whole_task(record, solution if is_valid(solution) else starter + solution, cpu_seconds)
    examples = tuple(example.strip() for example in as_list(record.get("given_tests", [])))
    if not tested_names(task.tests) & {"candidate", record["entry_point"]}:
        harness = task.harness.removesuffix(f"candidate = {record['entry_point']}")  # no test needs that function
        task = replace(task, harness=harness, metadata={**task.metadata, "flaws": ("other_function",)})
    return replace(task, examples=examples, draft=record.get("solution", ""))


def _plain_lines(value: Any) -> Any:
    return value.replace("\r\n", "\n") if isinstance(value, str) else value


def _with_draft(task: Task, reply: str, starter: str) -> Task:
    """Make a reply the draft, as a whole program that says what it should do. Its own code stays as it is."""
    code = reply
    if not is_valid(reply):  # it may be a chat's reply with a fence, or the function's body alone
        found = (program(replace(task, starter=each), reply, keeps_demos=True) for each in ("", starter))
        code = next(filter(is_valid, found), reply)
    if starter and is_valid(code) and is_valid(starter):
        preamble = "".join(starter.splitlines(keepends=True)[: line_span(parse(starter).body[-1]).start])
        if is_valid(preamble) and global_names(code).free & global_names(preamble).bound:
            code = preamble.lstrip("\n") + code
    prompt, draft = PROMPT, code.strip("\n") + "\n"
    if not (starter and '"""' in draft):  # otherwise the reply has restated the starter's docstring
        prompt, draft = describe(draft, task.metadata["description"], task.examples)
    return replace(task, prompt=prompt, draft=draft)


def replies_to_source(
    source: str, replies: Texts, drafts: Drafts = "wrong", cpu_seconds: float = 1.0, **source_options: Any
) -> Splits:
    """Make a task of each distinct reply to a task of the env `source`, such as those in a run's rollouts.jsonl."""
    problems = load_programs(source, source_options)
    texts: dict[str, list[str]] = {task.task_id: [] for task in problems.all}

    def read(row: Row) -> None:
        name = str(row.fields["task_id"])
        if name not in texts:
            raise InputError(f"The env {source} has no task '{name}'. Its ids look like {next(iter(texts))}.")
        texts[name].append(_plain_lines(row.fields["completion" if "completion" in row.fields else "text"]))

    for file in _files(replies):
        convert_rows(read_rows(str(file), ["task_id", "text", "completion"]), read, "a reply, with task_id and text")

    def with_drafts(task: Task) -> Iterator[Task]:
        if not texts[task.task_id]:
            return
        whole = as_whole_program(task, task.reference and reference_program(task), examples_of(task))
        whole = replace(whole, cpu_seconds=cpu_seconds)
        for text in texts[task.task_id]:
            new = _with_draft(whole, task.until_stop(text), task.starter)
            yield replace(new, task_id=draft_id(task.task_id, new.draft or ""))

    parts = ({new.task_id: new for task in tasks for new in with_drafts(task)} for tasks in vars(problems).values())
    return _require_tasks(Splits(*(_select(list(part.values()), drafts) for part in parts)), drafts)


def _select(tasks: list[Task], drafts: Drafts) -> list[Task]:
    """Run each draft on its tests, note whether it is right, and keep those that `drafts` asks for."""
    statuses = run_all(tasks, [task.draft or "" for task in tasks])
    return [
        replace(task, metadata={**task.metadata, "draft_is_right": status is Status.PASSED})
        for task, status in zip(tasks, statuses, strict=True)
        if drafts in ("all", "right" if status is Status.PASSED else "wrong")
    ]


def _require_tasks(splits: Splits, drafts: Drafts) -> Splits:
    if not splits.all:
        raise InputError(f"None of the replies is {drafts}. Set env.drafts=all to load them.")
    return splits


def _log_flaws(tasks: list[Task]) -> list[Task]:
    for flaw, sentence in _FLAWS.items():
        if flawed := [task.task_id for task in tasks if flaw in task.metadata["flaws"]]:
            log.warning("%d of %d tasks %s, such as %s.", len(flawed), len(tasks), sentence, flawed[0])
    return tasks


def _checked(task: Task) -> Task:
    """Note a task's flaws, and drop any example that its reference fails, which would mislead a reviser."""
    reference, flaws, examples = task.reference or "", list(task.metadata.get("flaws", ())), task.examples
    if not passes(task, reference):
        flaws.append("wrong_reference")
        task = replace(task, reference=None)
    elif not (all(map(is_valid, examples)) and passes(task, reference, examples)):
        flaws.append("wrong_examples")
        examples = tuple(each for each in examples if is_valid(each) and passes(task, reference, [each]))
    if not examples:
        flaws.append("no_examples")
    return replace(task, examples=examples, metadata={**task.metadata, "flaws": tuple(flaws)})

"""HumanEval-X (Zheng et al., 2023): HumanEval's problems in six languages."""

import re
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import BeforeValidator

from anchordlm import InputError, Splits, Task
from anchordlm.core.chat import as_text
from anchordlm.envs.humaneval import COLUMNS, completion_task, python_task
from anchordlm.envs.sources import Hub, SourceRecord, convert, rows
from anchordlm.rewards import Status, verdicts
from anchordlm.rewards.languages import rust, toolchain
from anchordlm.rewards.languages.common import bare
from anchordlm.utils.files import Record
from anchordlm.utils.logging import log

_TITLES = {"python": "Python", "javascript": "JavaScript", "cpp": "C++", "java": "Java", "go": "Go", "rust": "Rust"}
_OTHER_NAMES = {"js": "javascript", "c++": "cpp", "py": "python", "golang": "go"}
_CRATES = re.compile(r"^use (?:rand|regex|md5)\b.*\n", re.MULTILINE)
_NEEDS_A_PACKAGE = re.compile(r"\bRegex::|\bmd5::|js-md5")
_NEEDS_A_HEADER = re.compile(r"<(boost|openssl)/")


def _language(name: object) -> object:
    return _OTHER_NAMES.get(name.lower(), name.lower()) if isinstance(name, str) else name


Language = Annotated[Literal["python", "javascript", "cpp", "java", "go", "rust"] | None, BeforeValidator(_language)]


def humaneval_x(data: str | None = None, language: Language = None, instruct: bool = True) -> Splits:
    """A file's task ids give its language. The hub needs `language`."""
    if not data and not language:
        raise InputError(f"Set env.language to one of {', '.join(_TITLES)}, or name a file in env.data.")
    if language and language != "python":
        toolchain(language)
    folder = "js" if language == "javascript" else language
    hub = Hub("THUDM/humaneval-x", files=[f"data/{folder}/data/humaneval.jsonl"])

    def read(row: SourceRecord) -> Task:
        stated = str(_language(row.fields["task_id"].partition("/")[0]))
        if language not in (None, stated):
            raise InputError(f"The task is in {stated}, but env.language is {language}.")
        return python_task(row.fields, instruct) if stated == "python" else _read_task(row.fields, stated, instruct)

    records = rows(data, Hub("bigcode/humanevalpack", "rust") if language == "rust" else hub, COLUMNS)
    tasks = convert(records, read, f"a HumanEval-X record, with {', '.join(COLUMNS)}")
    for each in {task.language for task in tasks} - {"python"}:
        toolchain(each)
        _try_toolchain([task for task in tasks if task.language == each and task.reference][:3])
    return Splits([], [], _gradable(tasks))


def _try_toolchain(tasks: list[Task]) -> None:
    """One that is installed but can't build here would fail every answer."""
    for task in tasks:
        if (verdict := verdicts([task], [task.reference or ""])[0]).status is Status.PASSED:
            return
    if tasks:
        raise InputError(f"The {_TITLES[task.language]} tools fail on {task.task_id}'s reference: {verdict.detail}")


def _read_task(record: Record, language: str, instruct: bool) -> Task:
    starter, tests = record["prompt"], record["test"]
    if language == "rust":  # the publisher's prompt is only the comment
        declaration = _CRATES.sub("", record["declaration"])
        starter = _CRATES.sub("", starter) if rust.DEFINITION.search(bare(starter)) else starter + declaration
    task = completion_task(record, starter, instruct, _TITLES[language], language=language, tests=tests)
    if language == "rust":
        hidden = [
            match[0].strip(" {\t\n")
            for match in rust.DEFINITION.finditer(record["canonical_solution"])
            if f"{match['name']}(" in tests
        ]
        note = "".join(f"// The tests also call: {' '.join(signature.split())}\n" for signature in hidden)
        task = replace(task, prompt=f"{task.prompt}\n{note}".strip() if instruct else note + as_text(task.prompt))
    # Such a task can be solved without the package, but its reference can't be run.
    return replace(task, reference=None) if _NEEDS_A_PACKAGE.search(record["canonical_solution"]) else task


def _gradable(tasks: list[Task]) -> list[Task]:
    faults = {task.task_id: "its test is commented out" for task in tasks if not bare(task.tests[0]).strip()}
    needy = [task for task in tasks if _NEEDS_A_HEADER.search(task.starter)]
    for task, verdict in zip(needy, verdicts(needy, [task.reference or "" for task in needy]), strict=True):
        if verdict.status is not Status.PASSED:
            faults[task.task_id] = f"it needs the {_NEEDS_A_HEADER.findall(task.starter)[0]} headers"
    for task_id, fault in faults.items():
        log.warning("%s is left out: %s.", task_id, fault)
    return [task for task in tasks if task.task_id not in faults]

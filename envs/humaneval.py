"""HumanEval (Chen et al., 2021): a function's signature and docstring, to be completed."""

import ast
import re
from typing import Any

from anchordlm import Splits, Task
from anchordlm.envs.sources import Hub, convert, rows
from anchordlm.rewards.parsing import parse
from anchordlm.utils.files import Record

COLUMNS = ("task_id", "prompt", "canonical_solution", "test")


def humaneval(data: str | None = None, instruct: bool = True) -> Splits:
    """With `instruct` the prompt is a request, for chat models. Without, it is the bare code, to be continued."""
    records = rows(data, Hub("openai/openai_humaneval"), COLUMNS)
    expected = f"a HumanEval record, with {', '.join(COLUMNS)}"
    return Splits([], [], convert(records, lambda row: python_task(row.fields, instruct), expected))


def completion_task(record: Record, starter: str, instruct: bool, title: str = "Python", **more: Any) -> Task:
    """`title` is the language's name in a sentence."""
    language, body = more.get("language", "python"), record["canonical_solution"]
    request = f"Complete this {title} code, and give the whole function.\n```{language}\n{starter.strip()}\n```"
    problem = f"humaneval/{str(record['task_id']).rpartition('/')[2]}"
    return Task(
        str(record["task_id"]),
        request if instruct else starter,
        reference=(starter + body).strip("\n") if instruct else body,
        starter=starter,
        metadata={"description": f"Complete this {title} code.", "problem": problem},
        **more,
    )


def python_task(record: Record, instruct: bool) -> Task:
    """Each assert of the `check` function becomes a test, and the tests keep their own copy of the prompt's helpers."""
    starter, module = record["prompt"], parse(record["test"])
    *helpers, function = parse(starter).body
    assert isinstance(function, ast.FunctionDef)
    check = next(node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == "check")
    entry, candidate = record.get("entry_point", function.name), check.args.args[0].arg
    around = [node for node in module.body if node is not check and not isinstance(node, ast.Expr)]
    harness = [*map(ast.unparse, [*helpers, *around]), *[f"{candidate} = {entry}"] * (candidate != entry)]
    tests, pending = [], []
    for node in check.body:
        text = ast.unparse(node)
        if isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef):
            harness.append(text)
            continue
        pending.append(text)
        if re.search(r"^\s*assert (?!True\b)", text, re.MULTILINE):
            tests.append("\n".join(pending))
            pending = []
    if not tests:
        raise ValueError("its check function asserts nothing")
    return completion_task(record, starter, instruct, tests=tests, harness="\n".join(harness))

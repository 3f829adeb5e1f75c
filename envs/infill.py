"""Line infilling: hide one line of a reference, and run the task's tests on the filled program."""

import ast
import io
import random
import tokenize
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from anchordlm.rewards import program
from anchordlm.rewards.parsing import is_valid, parse
from pydantic import Field

from anchordlm import Hole, InputError, Splits, Task, load_env

Count = Annotated[int, Field(gt=0)]
_LAYOUT = {tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER}


def infill(
    source: str,
    holes_per_problem: Count = 1,
    min_line_chars: Count = 10,
    max_line_chars: Count = 80,
    max_program_chars: Count = 2000,
    constraints: dict[str, Any] | None = None,
    **source_options: Any,
) -> Splits:
    """Holes in the references of the env `source`, which takes the other options. A problem keeps its split.

    Every eligible line of a training problem is a task. A held-out problem gives `holes_per_problem` of them.
    """
    problems = load_env(source, constraints=constraints, **source_options)
    if not any(task.reference and task.is_python for task in problems.all):
        raise InputError(f"Infilling hides lines of Python references, and the tasks of '{source}' have none.")
    sizes = range(min_line_chars, max_line_chars + 1)

    def holes(tasks: Sequence[Task], limit: int | None) -> list[Task]:
        found = []
        for task in tasks:
            options = _holes(task, sizes, max_program_chars)
            found += random.Random(task.task_id).sample(options, limit) if limit and len(options) > limit else options
        return found

    return Splits(
        holes(problems.train, None),
        *(holes(tasks, holes_per_problem) for tasks in (problems.validation, problems.test)),
    )


def _holes(task: Task, sizes: range, max_program_chars: int) -> list[Task]:
    code = io.StringIO(program(task, task.reference or ""), newline=None).read().rstrip()
    if len(code) > max_program_chars or not is_valid(code):
        return []
    # A description is the prompt less anything that the code around the hole already shows.
    statement = replace(task, prompt=task.metadata.get("description", task.prompt)).statement
    comment = "".join(f"# {line}\n" for line in statement.splitlines())
    lines = [line + "\n" for line in code.split("\n")]
    holes = []
    for index in _code_lines(code):
        line = lines[index].rstrip()
        if len(line.strip()) in sizes:
            hole = Hole(comment + "".join(lines[:index]), "\n" + "".join(lines[index + 1 :]))
            name, problem = f"{task.task_id}:{index + 1}", task.problem or task.task_id
            holes.append(replace(task, task_id=name, reference=line, alternatives=(), hole=hole, problem=problem))
    return holes


def _code_lines(code: str) -> list[int]:
    """Lines with code on them. Not docstrings, and not definitions, whose names only the tests know."""
    lines, skipped = set(), set()
    for token in tokenize.generate_tokens(io.StringIO(code).readline):
        if token.type not in _LAYOUT:
            lines.add(token.start[0])
    for node in ast.walk(parse(code)):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            skipped.add(node.lineno)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            skipped.update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
    return sorted(line - 1 for line in lines - skipped)

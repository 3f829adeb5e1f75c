"""Line infilling: hide one line of a reference, and run the task's tests on the filled program."""

import ast
import io
import random
import tokenize
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field

from anchordlm.core.canvas import Hole
from anchordlm.core.chat import as_text
from anchordlm.core.task import Splits, Task
from anchordlm.envs import Count
from anchordlm.envs.derived_constraints import ConstraintSettings, derive_constraints
from anchordlm.envs.loading import load_env
from anchordlm.rewards import program
from anchordlm.rewards.parsing import is_valid, parse
from anchordlm.utils.errors import InputError

HoleLength = Literal["known", "unknown", "auto"] | Annotated[tuple[Count, Count], Field(strict=False)]
_LAYOUT = {tokenize.COMMENT, tokenize.NL, tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER}


def infill(
    source: str,
    holes_per_problem: Count = 1,
    min_line_chars: Count = 10,
    max_line_chars: Count = 80,
    max_program_chars: Count = 2000,
    constraints: dict[str, Any] | None = None,
    line_constraints: ConstraintSettings | None = None,
    length: HoleLength = "known",
    **source_options: Any,
) -> Splits:
    """Fill in one hidden line of a Python solution from another env. That env's tests grade the filled program.

    The task's description stands above the code as a comment. Comments, docstrings, and `def` and `class` lines are
    never hidden. A problem's holes stay in its split, and count as one problem in the statistics.

    Args:
        source: An env with Python references, such as `mbpp`.
        holes_per_problem: The number of tasks made from each validation or test problem. In training, every line that
            may be hidden becomes a task.
        min_line_chars: The shortest line to hide, without its indent.
        max_line_chars: The longest line to hide.
        max_program_chars: Longer references are left out.
        constraints: As in every env. The constraints apply to the whole program.
        line_constraints: Adds constraints that only the hidden line meets, such as `use call sorted`. It takes the same
            keys as `constraints`. Lines that allow no such constraint are left out.
        length: With `known`, every arm is told the hidden text's length in tokens. `unknown` or `auto` allows any
            length up to `decoding.length`, and `[3, 16]` any in that range.
        **source_options: Other options go to `source`.
    """
    problems = load_env(source, constraints=constraints, **source_options)
    if any(task.project for task in problems.all):
        raise InputError(f"The tasks of '{source}' are holes already. Use that env itself, with env.unit=line.")
    if not any(task.reference and task.is_python for task in problems.all):
        raise InputError(f"Infilling hides lines of Python references, and the tasks of '{source}' have none.")
    sizes = range(min_line_chars, max_line_chars + 1)
    holes = Splits(
        *(
            [hole for task in tasks for hole in _holes(task, sizes, max_program_chars, length)]
            for tasks in (problems.train, problems.validation, problems.test)
        )
    )
    if line_constraints:
        asked = derive_constraints(holes, line_constraints, of_holes=True)
        holes = Splits(*map(_state_new_constraints, vars(holes).values(), vars(asked).values()))
    return Splits(holes.train, *(_sample_holes(tasks, holes_per_problem) for tasks in (holes.validation, holes.test)))


def make_hole(prefix: str, suffix: str, length: HoleLength) -> Hole:
    """Make a hole as the option `length` says. A task's hole with no length is as long as its reference."""
    if length == "known":
        return Hole(prefix, suffix)
    return Hole(prefix, suffix, "auto" if length == "unknown" else length)


def reference_program(task: Task) -> str:
    """Return the whole program of a task's reference, with plain line breaks."""
    return io.StringIO(program(task, task.reference or ""), newline=None).read().rstrip()


def _sample_holes(holes: Sequence[Task], limit: int) -> list[Task]:
    """Draw at most `limit` of each program's holes."""
    drawn = []
    for name, group in groupby(holes, lambda hole: hole.task_id.rpartition(":")[0]):
        program_holes = list(group)
        drawn += random.Random(name).sample(program_holes, limit) if len(program_holes) > limit else program_holes
    return drawn


def _state_new_constraints(before: Sequence[Task], after: Sequence[Task]) -> list[Task]:
    """Keep the tasks that gained constraints, and state those in a comment at the top of the code."""
    restated = []
    for old, new in zip(before, after, strict=True):
        if new.hole and (gained := new.constraints[len(old.constraints) :]):
            comment = f"# {' '.join(constraint.sentence for constraint in gained)}\n"
            restated.append(replace(new, hole=replace(new.hole, prefix=comment + new.hole.prefix)))
    return restated


def _holes(task: Task, sizes: range, max_program_chars: int, length: HoleLength) -> list[Task]:
    code = reference_program(task)
    if len(code) > max_program_chars or not is_valid(code):
        return []
    # A description is the prompt less anything that the code around the hole already shows.
    statement = replace(task, prompt=task.metadata.get("description", task.prompt)).statement
    comment = "".join(f"# {line}\n" for line in as_text(statement).splitlines())
    lines = [line + "\n" for line in code.split("\n")]
    holes = []
    for index in code_lines(code):
        line = lines[index].rstrip()
        if len(line.strip()) in sizes:
            hole = make_hole(comment + "".join(lines[:index]), "\n" + "".join(lines[index + 1 :]), length)
            name, problem = f"{task.task_id}:{index + 1}", task.problem or task.task_id
            holes.append(replace(task, task_id=name, reference=line, alternatives=(), hole=hole, problem=problem))
    return holes


def code_lines(code: str) -> list[int]:
    """List the lines of code, from 0, but not docstrings, nor definitions, whose names only the tests know."""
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

"""Tasks that start from a wrong program: planted faults, HumanEvalFix, models' saved replies, or a user's own file."""

import ast
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Annotated, Any

from pydantic import Field

from anchordlm.core.chat import as_text
from anchordlm.core.task import Splits, Task
from anchordlm.envs import Count
from anchordlm.envs.infill import reference_program
from anchordlm.envs.loading import load_env
from anchordlm.envs.mutations import FAMILY_OF, check_kinds
from anchordlm.envs.planting import faulty_tasks, status, take_in_turns
from anchordlm.envs.program_text import ProgramText
from anchordlm.rewards import Status
from anchordlm.rewards.execution import require_sandbox
from anchordlm.rewards.parsing import FUNCTION_NODES, is_valid, parse
from anchordlm.rewards.shadowing import starter_helpers
from anchordlm.utils.digests import derive_seed

PROMPT = "# A correct Python solution.\n"  # for a draft whose docstring says what it should do
VALIDATION_KINDS = (  # one of each family
    "wrong_initial_value",
    "wrong_assignment",
    "wrong_target",
    "wrong_method",
    "missing_clause",
    "excess_clause",
    "over_indented",
)


def repair(
    source: str,
    faults_per_problem: Count = 4,
    validation: Count | None = None,
    test: Count | None = None,
    validation_kinds: list[str] | None = None,
    two_faults: Annotated[float, Field(ge=0, le=1)] = 0.0,
    max_program_chars: Count = 2000,
    cpu_seconds: Annotated[float, Field(gt=0, le=3600)] = 0.1,
    **source_options: Any,
) -> Splits:
    """Plant faults in the references of the env `source`, which takes any other options. A problem keeps its split."""
    held_out = VALIDATION_KINDS if validation_kinds is None else validation_kinds
    check_kinds(held_out)
    problems = load_env(source, **source_options)
    require_sandbox(problems.all)
    seen = FAMILY_OF.keys() - held_out

    def plant(tasks: Sequence[Task], kinds: Collection[str], each: int | None, count: int | None) -> list[Task]:
        def stream(task: Task) -> Iterator[Task]:
            if right := _right_program(replace(task, cpu_seconds=cpu_seconds), max_program_chars):
                yield from islice(faulty_tasks(right, kinds, two_faults), each)

        shuffled = sorted(tasks, key=lambda task: derive_seed(task.task_id))
        return take_in_turns(list(map(stream, shuffled)), count)

    return Splits(
        plant(problems.train, seen, faults_per_problem, None),
        plant(problems.validation, held_out or seen, None if validation else 1, validation),
        plant(problems.test, seen, None if test else 1, test),
    )


def _right_program(task: Task, max_chars: int) -> Task | None:
    """Restate a task so that its reference is a whole program that says what it does. Return None if it is unfit."""
    if not is_valid(code := reference_program(task)) or len(code) > max_chars:
        return None
    code, examples = _tidy(code), task.examples or task.tests[:1]
    description = task.metadata.get("description") or as_text(task.prompt)
    documented = code if task.starter else _with_docstring(code, description, examples)
    right = replace(
        task,
        prompt=PROMPT if documented else "".join(f"# {line}\n" for line in description.splitlines()),
        reference=documented or code,
        examples=examples,
        alternatives=(),
        constraints=(),
        starter="",
        stop=(),
        harness=starter_helpers(task) + task.harness,
        problem=task.problem or task.task_id,
        metadata={**task.metadata, "description": description},
    )
    text = documented or code
    is_fit = examples and len(text) <= max_chars and status(right, text) is Status.PASSED
    return (
        right if is_fit and (set(examples) <= set(task.tests) or status(right, text, True) is Status.PASSED) else None
    )


def _tidy(code: str) -> str:
    """Indent with spaces and drop the spaces at the ends of lines, unless that changes the program."""
    tidy = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(4), re.sub(r"(?m)[ \t]+$", "", code))
    is_same = tidy == code or (is_valid(tidy) and ast.dump(parse(tidy)) == ast.dump(parse(code)))
    return (tidy if is_same else code).lstrip("\n") + "\n"


def _with_docstring(code: str, description: str, examples: Sequence[str]) -> str | None:
    """Give the tested function a docstring with the description and the examples, if it is found and has none."""
    text, called = ProgramText(code), re.findall(r"(\w+)\s*\(", " ".join(examples))
    functions = {node.name: node for node in text.tree.body if isinstance(node, FUNCTION_NODES)}
    function = next((functions[name] for name in called if name in functions), None)
    if not function or ast.get_docstring(function):
        return None
    first = function.body[0]
    head, rest = code[: text.start(first)], code[text.start(first) :]
    if head.rpartition("\n")[2].strip():  # the body is on the def's line
        head, indent, rest = head.rstrip() + "\n", "    ", f"    {rest}"
    else:
        row, indent = first.lineno - 1, head.rpartition("\n")[2]
        while text.lines[row - 1].strip()[:1] in ("", "#"):
            row -= 1
        head, rest = code[: text.line_starts[row]], code[text.line_starts[row] :].lstrip("\n")
    lines = [*description.strip().splitlines(), *(line for example in examples for line in _as_doctest(example))]
    content = "".join(f"{indent}{line}".rstrip() + "\n" for line in lines).lstrip().replace('"""', "'''")
    opening = 'r"""' if "\\" in content else '"""'
    documented = f'{head}{indent}{opening}{content}{indent}"""\n{rest}'
    return documented if is_valid(documented) else None


def _as_doctest(example: str) -> list[str]:
    """Write an assert as the lines of a doctest. Any other test gives none."""
    match parse(example).body if is_valid(example) else []:
        case [ast.Assert(test=ast.Compare(left=ast.Call() as call, ops=[ast.Eq()], comparators=[result]))]:
            return [f">>> {ast.unparse(call)}", ast.unparse(result)]
        case [ast.Assert(test=condition)]:
            return [f">>> {ast.unparse(condition)}", "True"]
    return []

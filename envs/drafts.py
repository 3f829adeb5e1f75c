"""What the sources of the env `repair` share: a program that says what it should do, and its examples.

A backbone reads the prompt and then the draft. So the description goes into the program's docstring where it can, as in
code that people write, and the prompt is then one short line.
"""

import ast
import pickle
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from anchordlm.core.chat import as_text
from anchordlm.core.task import Splits, Task
from anchordlm.envs.loading import load_env
from anchordlm.envs.program_text import ProgramText
from anchordlm.rewards import Status, Verdict, verdicts
from anchordlm.rewards.execution import require_sandbox
from anchordlm.rewards.parsing import FUNCTION_NODES, is_valid, parse
from anchordlm.rewards.shadowing import starter_helpers
from anchordlm.utils.digests import derive_seed
from anchordlm.utils.errors import InputError

PROMPT = "# A correct Python solution.\n"
_CASES_TRIED = 5  # for one whose input and output are short and can be written as literals
_MAX_EXAMPLE = 300  # characters


def load_programs(source: str, options: dict[str, Any]) -> Splits:
    """Load an env whose answers are whole Python programs with tests."""
    problems = load_env(source, **options)
    if not all(task.is_python and task.has_verdict and not task.hole for task in problems.all):
        raise InputError(f"env.source needs whole Python programs with tests, as mbpp has. '{source}' has other tasks.")
    require_sandbox(problems.all)
    return problems


def draft_id(name: str, draft: str) -> str:
    """Return an id that never stands for another draft, however the other tasks change."""
    return f"{name}:{derive_seed(draft) % 16**8:08x}"


def judge(task: Task, text: str, tests: Sequence[str] = ()) -> Verdict:
    """Return the verdict of a program on a task's own tests, or on others such as its examples."""
    (verdict,) = verdicts([replace(task, tests=tuple(tests), cases=None) if tests else task], [text])
    if verdict.status is Status.GRADER_FAULT:  # leaving the program out would change the tasks from load to load
        raise InputError(f"The tests of {task.task_id} can't be run: {verdict.detail}")
    return verdict


def passes(task: Task, text: str, tests: Sequence[str] = ()) -> bool:
    return judge(task, text, tests).status is Status.PASSED


def as_whole_program(task: Task, reference: str | None, examples: Sequence[str]) -> Task:
    """Restate a task so that an answer is a whole program, which is judged by its tests alone."""
    return replace(
        task,
        reference=reference,
        examples=tuple(examples),
        alternatives=(),
        constraints=(),
        starter="",
        stop=(),
        harness=starter_helpers(task) + task.harness,
        problem=task.problem or task.task_id,
        metadata={**task.metadata, "description": task.metadata.get("description") or as_text(task.prompt)},
    )


def examples_of(task: Task) -> tuple[str, ...]:
    """Return a task's own examples, or else the asserts in its prompt, its first test, or one made from its cases."""
    lines = as_text(task.prompt).splitlines()
    shown = tuple(line.strip() for line in lines if line.startswith("assert ") and is_valid(line))
    return task.examples or shown or task.tests[:1] or _example_from_cases(task)


def _example_from_cases(task: Task) -> tuple[str, ...]:
    if not (task.cases and task.cases.function and task.reference):
        return ()
    for arguments in map(pickle.loads, task.cases.pickles()[: min(task.cases.count, _CASES_TRIED)]):
        call = f"{task.cases.function}({', '.join(map(repr, arguments))})"
        if len(call) < _MAX_EXAMPLE and is_valid(call):  # a verdict's detail brings the result out of the sandbox
            result = judge(task, task.reference, [f"raise ValueError(repr({call}))"]).detail.partition("ValueError: ")[
                2
            ]
            if is_valid(example := f"assert {call} == {result}") and passes(task, task.reference, [example]):
                return (example,)
    return ()


def describe(code: str, description: str, examples: Sequence[str]) -> tuple[str, str]:
    """Return a prompt and a program that between them give the description once."""
    if " ".join(description.split()) in " ".join(code.split()):
        return PROMPT, code
    if is_valid(code) and (documented := _with_docstring(code, description, examples)):
        return PROMPT, documented
    return "".join(f"# {line}".rstrip() + "\n" for line in description.splitlines()), code


def tidy_layout(code: str) -> str:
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
    lines = description.strip().splitlines()
    if not re.search(rf"(?m)^\s*(>>> *)?{function.name}\(", description):  # it has no examples of its own
        lines += [line for example in examples for line in _as_doctest(example)]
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

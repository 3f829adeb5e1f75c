"""Names that both an answer and Python itself give to the tests, such as `min` or `queue`."""

import ast
import builtins
import re
import sys
from collections.abc import Sequence

from anchordlm import Task
from anchordlm.core.chat import as_text
from anchordlm.rewards.parsing import global_names, is_valid, parse
from anchordlm.rewards.programs import program
from anchordlm.rewards.pytest_files import replaced_by_stars, tested_names
from anchordlm.rewards.sandbox.jobs import STAR_IMPORT

_STANDARD = frozenset(name for name in (*vars(builtins), *sys.stdlib_module_names) if name[0] != "_")
_ASKING = r"(?i:\b(?:write|define|implement|create|def|function|class|called|named)\b)(?: \w+){0,4}?[ `'\"*]+"


def shadowed(task: Task, source: str) -> tuple[str, ...]:
    """Those that the tests use and that this program binds, other than by importing the module of that name."""
    used, starred = _STANDARD & tested_names((*task.tests, task.harness)), _starred(task, source)
    if not used or not (names := used & global_names(source).bound):
        return tuple(sorted(starred))
    imports = (node for node in ast.walk(parse(source)) if isinstance(node, ast.Import))
    return tuple(sorted(starred | names - {alias.name.partition(".")[0] for node in imports for alias in node.names}))


def _starred(task: Task, source: str) -> set[str]:
    """The names that the tests' star imports would replace, with this program as the answer."""
    if not task.project:
        return replaced_by_stars(filter(STAR_IMPORT.search, task.tests), [source])
    others = (its for _, _, its in task.project.modules[1:])
    return replaced_by_stars((its for _, _, its in task.project.test_modules), [source, *others])


def asked_for(task: Task) -> frozenset[str]:
    """Those that the task wants defined, as one of MBPP's does with `sum`."""
    if task.reference and is_valid(reference := program(task, task.reference)):
        return frozenset(shadowed(task, reference))
    tested, wording = tested_names((*task.tests, task.harness)), f"{as_text(task.prompt)}\n{task.starter}"
    named = frozenset(name for name in tested if re.search(rf"{_ASKING}{name}\b(?=[(`'\"*:])", wording))
    return tested if len(tested) == 1 else named | _tried_alone(task.tests)


def _tried_alone(tests: Sequence[str]) -> set[str]:
    """Those that an assert with no other names calls on constants. With Python's own, it would test no answer."""

    def names(node: ast.AST) -> set[str]:
        parts = list(ast.walk(node))
        parameters = {part.arg for part in parts if isinstance(part, ast.arg)}
        return {part.id for part in parts if isinstance(part, ast.Name)} - parameters

    asserts = (
        node for test in filter(is_valid, tests) for node in ast.walk(parse(test)) if isinstance(node, ast.Assert)
    )
    alone = (node for node in asserts if names(node) <= _STANDARD)
    calls = (part for node in alone for part in ast.walk(node) if isinstance(part, ast.Call))
    return {call.func.id for call in calls if isinstance(call.func, ast.Name) and names(call) == {call.func.id}}

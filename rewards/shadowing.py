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


def given_helpers(task: Task) -> str:
    """Return the starter's finished functions that the tests call. The judge runs these itself, as they were given.

    Otherwise an answer could pass `decode(encode(s)) == s` by making both do nothing.
    """
    if task.starter.count("def ") < 2 or not task.reference or not is_valid(task.starter):
        return ""
    reference = program(task, task.reference)
    if not reference.startswith(task.starter) or not is_valid(reference):  # it may be meant to change them
        return ""
    tested = tested_names((*task.tests, task.harness))
    earlier = parse(task.starter).body[:-1]
    helpers = (node for node in earlier if isinstance(node, ast.FunctionDef) and node.name in tested)
    sources = {node.name: ast.unparse(node) for node in helpers if not node.decorator_list}
    kept = (code for name, code in sources.items() if reference.count(f"def {name}(") == 1 and "global " not in code)
    return "".join(f"{code}\n" for code in kept)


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

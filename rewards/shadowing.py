"""Decide which names in a task's tests mean the answer's, where Python or the tests define them too, as with `min`."""

import ast
import builtins
import re
import sys
from collections.abc import Iterable, Sequence
from functools import lru_cache

from anchordlm.core.chat import as_text
from anchordlm.core.task import Task
from anchordlm.rewards.parsing import global_names, is_valid, parse
from anchordlm.rewards.programs import program, tested_names
from anchordlm.rewards.pytest_files import statements_in_scope
from anchordlm.rewards.sandbox.protocol import STAR_IMPORT

_STANDARD = frozenset(name for name in (*vars(builtins), *sys.stdlib_module_names) if name[0] != "_")
_ASKING = r"(?i:\b(?:write|define|implement|create|def|function|class|called|named)\b)(?: \w+){0,4}?[ `'\"*]+"
_ANY_STAR = re.compile(r"\bimport\s*\*")


def shadowed_names(task: Task, source: str) -> tuple[str, ...]:
    """Return the names that the tests use, that this program binds, and that already have a meaning.

    These are built-ins, standard modules, and whatever a star import replaces. Importing a module under its own name
    doesn't count.
    """
    used, starred = _STANDARD & tested_names((*task.tests, task.harness)), _replaced_by_answer(task, source)
    if not used or not (names := used & global_names(source).bound):
        return tuple(sorted(starred))
    imports = (node for node in ast.walk(parse(source)) if isinstance(node, ast.Import))
    return tuple(sorted(starred | names - {alias.name.partition(".")[0] for node in imports for alias in node.names}))


def requested_names(task: Task) -> frozenset[str]:
    """Return the names that the task wants the answer to define, as one of MBPP's tasks does with `sum`."""
    if task.reference and is_valid(reference := program(task, task.reference)):
        return frozenset(shadowed_names(task, reference))
    tested, wording = tested_names((*task.tests, task.harness)), f"{as_text(task.prompt)}\n{task.starter}"
    named = frozenset(name for name in tested if re.search(rf"{_ASKING}{name}\b(?=[(`'\"*:])", wording))
    return tested if len(tested) == 1 else named | _tested_alone(task.tests)


def _tested_alone(tests: Sequence[str]) -> set[str]:
    """Return the names that an assert calls on constants alone. With Python's own, it wouldn't test the answer."""

    def names(node: ast.AST) -> set[str]:
        parts = list(ast.walk(node))
        parameters = {part.arg for part in parts if isinstance(part, ast.arg)}
        return {part.id for part in parts if isinstance(part, ast.Name)} - parameters

    nodes = (node for test in filter(is_valid, tests) for node in ast.walk(parse(test)))
    alone = (node for node in nodes if isinstance(node, ast.Assert) and names(node) <= _STANDARD)
    calls = (part for node in alone for part in ast.walk(node) if isinstance(part, ast.Call))
    return {call.func.id for call in calls if isinstance(call.func, ast.Name) and names(call) == {call.func.id}}


def starter_helpers(task: Task) -> str:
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


def _replaced_by_answer(task: Task, source: str) -> set[str]:
    """Return the names that the tests' star imports would replace, with this program as the answer."""
    if not task.project:
        return replaced_by_star_imports(filter(STAR_IMPORT.search, task.tests), [source])
    others = (text for _, _, text in task.project.modules[1:])
    return replaced_by_star_imports((text for _, _, text in task.project.test_modules), [source, *others])


def replaced_by_star_imports(tests: Iterable[str], modules: Iterable[str]) -> set[str]:
    """Return the built-ins and the tests' own names that a star import of these modules would replace."""
    exposed = [pair for test in tests if _ANY_STAR.search(test) for pair in _replaceable_names(test)]
    bound = [_origins(module) for module in modules] if exposed else []
    return {name for name, origin in exposed for names in bound if names.get(name, origin) != origin}


@lru_cache(maxsize=4096)
def _replaceable_names(test: str) -> list[tuple[str, str]]:
    """List the names that a test uses and that have a meaning before its last star import, with their origins."""
    if not is_valid(test):
        return []
    tree = parse(test)
    imports = (node for node in statements_in_scope(tree) if isinstance(node, ast.ImportFrom))
    if not (stars := [node.lineno for node in imports if node.names[0].name == "*"]):
        return []
    earlier = _origins(ast.unparse(ast.Module([node for node in tree.body if node.lineno <= stars[-1]], [])))
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    if len(stars) == 1:  # else an earlier star import may have brought any name
        used &= {*earlier, *vars(builtins), *sys.stdlib_module_names}
    # A name that is used with no import of its own may be left to the answer's `import NAME`.
    return [(name, earlier.get(name, name) or "the tests") for name in used]


@lru_cache(maxsize=4096)
def _origins(source: str) -> dict[str, str]:
    """Map each top-level name to the dotted name that it imports, or to "" if the code defines it."""
    if not is_valid(source):
        return {}
    origins = dict.fromkeys(global_names(source).bound, "")
    for node in statements_in_scope(parse(source)):
        if isinstance(node, ast.ImportFrom):
            origins |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            packages = {alias: alias.name if alias.asname else alias.name.partition(".")[0] for alias in node.names}
            origins |= {alias.asname or package: package for alias, package in packages.items()}
    return origins

"""Which of a task's tests are for pytest, and what tests take from an answer. Nothing is run."""

import ast
import builtins
import re
import sys
from collections.abc import Iterable, Iterator
from functools import lru_cache
from importlib.util import find_spec

from anchordlm.rewards.assertions import FUNCTIONS, assertions
from anchordlm.rewards.parsing import global_names, is_valid, parse
from anchordlm.rewards.sandbox.jobs import SOLUTION

_RUNNER = re.compile(rf"\b(?:import|from) (?:pytest|{SOLUTION})\b|\bunittest\.main\b|\bTextTestRunner\b")
_MAY_MAKE_TESTS = re.compile(r"""(?:def |["'])test|\btest\w* *=""")
_BINDS_BY_NAME = re.compile(r"\b(?:globals|locals|vars)\(\)(?:\[.*\] *=[^=]|\.update)|(?<!\.)\b(?:setattr|exec)\(")
_QUOTES_A_TEST = re.compile(r"""["']\s*(?:def )?test_""")
_ANY_STAR = re.compile(r"\bimport\s*\*")


@lru_cache(maxsize=4096)
def files_among(tests: tuple[str, ...]) -> tuple[str, ...]:
    """Pick the test files out of a task's tests: those that define a test and leave it to a runner to call."""
    if not any(map(_MAY_MAKE_TESTS.search, tests)):
        return ()
    trees = {test: parse(test) for test in tests if is_valid(test)}
    nodes = (node for tree in trees.values() for node in ast.walk(tree))
    used = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    return tuple(test for test, tree in trees.items() if _is_file(test, tree, used))


def _is_file(source: str, tree: ast.Module, used: set[str]) -> bool:
    """A class at the top level runs without pytest too, so it takes a sign that the code was written for a runner."""
    statements = list(_in_scope(tree))
    for node in filter(is_test, statements):
        if isinstance(node, FUNCTIONS) and node.name not in used:
            return True
        if isinstance(node, ast.ClassDef) and (_RUNNER.search(source) or node not in tree.body):
            return True
    if any(isinstance(node, ast.Assert | ast.Raise) for node in statements):
        return False  # in a script, `test_result = f(1)` is a variable
    if _BINDS_BY_NAME.search(source) and _QUOTES_A_TEST.search(source):
        return True
    functions = {node.name for node in statements if isinstance(node, FUNCTIONS)}
    return any(name.startswith("test") and name not in used for name in _assigned_functions(statements, functions))


def _assigned_functions(statements: Iterable[ast.stmt], functions: set[str]) -> Iterator[str]:
    """The names that are given a lambda, or something that is made with one of `functions`."""
    for node in (node for node in statements if isinstance(node, ast.Assign)):
        if any(isinstance(part, ast.Lambda) or getattr(part, "id", "") in functions for part in ast.walk(node.value)):
            yield from map(ast.unparse, node.targets)


def _in_scope(owner: ast.AST) -> Iterator[ast.stmt]:
    """The statements of a module or a class, with those under `if`, `try`, `with`, `for` and the like."""
    for node in ast.iter_child_nodes(owner):
        if isinstance(node, ast.stmt):
            yield node
        if not isinstance(node, (*FUNCTIONS, ast.ClassDef, ast.expr)):
            yield from _in_scope(node)


def is_test(node: ast.stmt) -> bool:
    """Whether pytest would collect it."""
    if isinstance(node, ast.ClassDef):
        return node.name.startswith("Test") or any("Test" in ast.unparse(base) for base in node.bases)
    return isinstance(node, FUNCTIONS) and node.name.startswith("test") and not _is_fixture(node)


def _is_fixture(node: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    return any("fixture" in ast.unparse(mark).partition("(")[0].split(".") for mark in node.decorator_list)


def left_to_pytest(tree: ast.Module) -> list[ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef]:
    """List the test functions, classes and methods of a file that it makes no use of itself."""
    used = {getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(tree)}
    return [test for test in _tests(tree) if test.name not in used]


def toothless(tree: ast.Module) -> str | None:
    """Describe the first test whose outcome under pytest is the same for right and wrong answers, if there is one."""
    tests = left_to_pytest(tree)
    checks, flaws = assertions(tree, tests)
    if flaws:
        return flaws[min(flaws)]
    source = ast.unparse(tree)
    for test in tests:
        if isinstance(test, ast.ClassDef):
            may_be_a_case = test.bases and "TestCase" in source
            has_init = any(isinstance(node, FUNCTIONS) and node.name == "__init__" for node in test.body)
            if has_init and any(map(is_test, _in_scope(test))) and not may_be_a_case:
                return f"pytest doesn't run the tests of {test.name}, since it has an __init__. Name that setup_method."
        elif isinstance(test, ast.AsyncFunctionDef) and not _has_async_runner(source):
            return (
                f"pytest fails the async test {test.name} whatever the answer. Call asyncio.run in a plain test, or "
                "install pytest-asyncio and add @pytest.mark.asyncio."
            )
    if tests and not checks:
        return f"The test {tests[0].name} asserts nothing. Add an assert statement."
    return None


def _has_async_runner(source: str) -> bool:
    plugins = {"mark.asyncio": "pytest_asyncio", "anyio": "anyio", "IsolatedAsyncioTestCase": "unittest"}
    return any(sign in source and find_spec(package) for sign, package in plugins.items())


def _tests(owner: ast.Module | ast.ClassDef) -> Iterator[ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef]:
    for node in _in_scope(owner):
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)) and is_test(node):
            yield node
            yield from _tests(node) if isinstance(node, ast.ClassDef) else ()


def replaced_by_stars(tests: Iterable[str], modules: Iterable[str]) -> set[str]:
    """Find the names, of the tests' own or of Python's, that a star import of these modules would replace."""
    exposed = [pair for test in tests if _ANY_STAR.search(test) for pair in _exposed(test)]
    bound = [_bindings(module) for module in modules] if exposed else []
    return {name for name, origin in exposed for names in bound if names.get(name, origin) != origin}


@lru_cache(maxsize=4096)
def _exposed(test: str) -> list[tuple[str, str]]:
    """The names that a test uses and that have a meaning before its last star import, each with its origin."""
    if not is_valid(test):
        return []
    tree = parse(test)
    imports = (node for node in _in_scope(tree) if isinstance(node, ast.ImportFrom))
    if not (stars := [node.lineno for node in imports if node.names[0].name == "*"]):
        return []
    earlier = _bindings(ast.unparse(ast.Module([node for node in tree.body if node.lineno <= stars[-1]], [])))
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    if len(stars) == 1:  # else an earlier star import may have brought any name
        used &= {*earlier, *vars(builtins), *sys.stdlib_module_names}
    # A name that is used with no import of its own may be left to the answer's `import NAME`.
    return [(name, earlier.get(name, name) or "the tests") for name in used]


@lru_cache(maxsize=4096)
def _bindings(source: str) -> dict[str, str]:
    """Where each top-level name comes from: the dotted name that is imported, or "" if it is defined here."""
    if not is_valid(source):
        return {}
    origins = dict.fromkeys(global_names(source).bound, "")
    for node in _in_scope(parse(source)):
        if isinstance(node, ast.ImportFrom):
            origins |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            packages = {alias: alias.name if alias.asname else alias.name.partition(".")[0] for alias in node.names}
            origins |= {alias.asname or package: package for alias, package in packages.items()}
    return origins


@lru_cache(maxsize=4096)
def tested_names(tests: tuple[str, ...]) -> frozenset[str]:
    """The names that the tests take from the answer."""
    valid = list(filter(is_valid, tests))
    unread = re.findall(r"\w+", " ".join(test for test in tests if test not in valid))
    return frozenset(unread).union(*(global_names(test).free | _imported(test) for test in valid))


def _imported(test: str) -> set[str]:
    """From the answer's module, by an import or as its attributes."""
    nodes = list(ast.walk(parse(test))) if SOLUTION in test else []
    aliases = {node.asname or node.name for node in nodes if isinstance(node, ast.alias) and node.name == SOLUTION}
    imports = (node for node in nodes if isinstance(node, ast.ImportFrom) and node.module == SOLUTION)
    attributes = (node for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) in aliases)
    return {alias.name for node in imports for alias in node.names} - {"*"} | {node.attr for node in attributes}

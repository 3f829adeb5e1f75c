"""Which of a task's tests are for pytest, and what tests take from an answer. Nothing is run."""

import ast
import re
from collections.abc import Iterator
from functools import lru_cache

from anchordlm.rewards.parsing import global_names, is_valid, parse
from anchordlm.rewards.sandbox.jobs import SOLUTION

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_RUNNER = re.compile(rf"\b(?:import|from) (?:pytest|{SOLUTION})\b|\bunittest\.main\b|\bTextTestRunner\b")


@lru_cache(maxsize=4096)
def files_among(tests: tuple[str, ...]) -> tuple[str, ...]:
    """Those with a test function that nothing calls, or with a test class and a sign of being written for a runner."""
    if not any("def test" in test for test in tests):
        return ()
    trees = {test: parse(test) for test in tests if is_valid(test)}
    used = {node.id for tree in trees.values() for node in ast.walk(tree) if isinstance(node, ast.Name)}

    def is_file(test: str) -> bool:
        body = trees[test].body
        if any(is_test(node) and isinstance(node, FUNCTIONS) and node.name not in used for node in body):
            return True
        return bool(_RUNNER.search(test)) and any(is_test(node) and isinstance(node, ast.ClassDef) for node in body)

    return tuple(filter(is_file, trees))


def is_test(node: ast.stmt) -> bool:
    """Whether pytest would collect it."""
    if isinstance(node, ast.ClassDef):
        return node.name.startswith("Test") or any("Test" in ast.unparse(base) for base in node.bases)
    return isinstance(node, FUNCTIONS) and node.name.startswith("test") and not is_fixture(node)


def is_fixture(node: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    return any("fixture" in ast.unparse(mark).partition("(")[0].split(".") for mark in node.decorator_list)


def toothless(tree: ast.Module) -> str | None:
    """A sentence on the first test that pytest lets any answer pass, with a warning at most."""
    nodes = list(ast.walk(tree))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    for node in nodes:
        if isinstance(node, ast.Assert) and isinstance(node.test, ast.Tuple) and node.test.elts:
            return "assert(condition, message) is always true. Drop the parentheses."
    for test in (test for test in _tests(tree) if test.name not in used):
        if isinstance(test, ast.ClassDef):
            may_be_a_case = test.bases and "TestCase" in ast.unparse(tree)
            has_init = any(isinstance(node, FUNCTIONS) and node.name == "__init__" for node in test.body)
            if has_init and any(map(is_test, test.body)) and not may_be_a_case:
                return f"pytest doesn't run the tests of {test.name}, since it has an __init__. Name that setup_method."
        elif any(isinstance(node, ast.Expr) and isinstance(node.value, ast.Compare) for node in test.body):
            return f"The test {test.name} has a comparison that asserts nothing. Put assert before it."
        elif any(map(_returns_a_verdict, test.body)):
            return f"The test {test.name} returns a value, which pytest ignores. Write assert in place of return."
    return None


def _tests(owner: ast.Module | ast.ClassDef) -> Iterator[ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef]:
    for node in owner.body:
        if isinstance(node, (*FUNCTIONS, ast.ClassDef)) and is_test(node):
            yield node
            yield from _tests(node) if isinstance(node, ast.ClassDef) else ()


def _returns_a_verdict(node: ast.AST) -> bool:
    """Whether it returns anything but a call that asserts or skips, outside of the functions that it defines."""
    if isinstance(node, ast.Return):
        return bool(node.value and not re.match(r"None$|[\w.]*(?:assert|skip|fail)\w*\(", ast.unparse(node.value)))
    return not isinstance(node, FUNCTIONS) and any(map(_returns_a_verdict, ast.iter_child_nodes(node)))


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

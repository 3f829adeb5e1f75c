"""Run the methods of a test class, as pytest or unittest would. Making an instance of it runs none."""

import ast
import sys
from collections.abc import Sequence
from types import CoroutineType
from typing import Any

RUNNER = "__run_test_class__"


def add_runs(trees: Sequence[ast.Module]) -> None:
    """Each class whose tests nothing calls is run by the last piece of code that names it."""
    classes = [(node, tree) for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    nodes = [(node, tree) for tree in trees for node in ast.walk(tree)] if classes else []
    called = {node.attr for node, _ in nodes if isinstance(node, ast.Attribute)}
    last_named = {node.id: tree for node, tree in nodes if isinstance(node, ast.Name)}
    for node, tree in classes:
        methods = {part.name for part in node.body if isinstance(part, ast.FunctionDef | ast.AsyncFunctionDef)}
        tests = {name for name in methods if name.startswith("test") or name == "runTest"}
        if tests - called and "assert" in ast.unparse(node):  # a helper may have a method called test, too
            tree = max(tree, last_named.get(node.name, tree), key=list(trees).index)
            tree.body += ast.parse(f"{RUNNER}({node.name}, {sorted(tests & called)})").body


def run_class(kind: Any, done: Sequence[str]) -> None:
    """Raises what the first test that fails raised. The tests themselves call the methods in `done`."""
    if (unittest := sys.modules.get("unittest")) and issubclass(kind, unittest.TestCase):
        return _run_case(unittest, kind, done)
    _call(kind, "setup_class")
    for name in dict.fromkeys(name for base in kind.__mro__ for name in vars(base)):
        if name.startswith("test") and name not in done and callable(getattr(kind, name)):
            instance = kind()
            for step in ("setUp", "setup_method", name, "teardown_method", "tearDown"):
                _call(instance, step)
    _call(kind, "teardown_class")


def _call(owner: Any, name: str) -> None:
    if method := getattr(owner, name, None):
        takes_method = name.endswith("_method") and method.__code__.co_argcount > 1  # optional in pytest
        if isinstance(result := method(*[None] * takes_method), CoroutineType):
            import asyncio  # slow to import, and seldom needed

            asyncio.run(result)


def _run_case(unittest: Any, kind: Any, done: Sequence[str]) -> None:
    errors: list[Any] = []
    result = unittest.TestResult()
    result.addError = result.addFailure = result.addSubTest = lambda *report: errors.append(report[-1])
    cases = unittest.defaultTestLoader.loadTestsFromTestCase(kind)
    unittest.TestSuite(case for case in cases if case._testMethodName not in done).run(result)
    for _, error, trace in filter(None, errors):
        raise error.with_traceback(trace)

"""Run the methods of a test class, as pytest or unittest would. Making an instance of it runs none."""

import ast
import sys
from collections import Counter
from collections.abc import Sequence
from types import CoroutineType, GeneratorType
from typing import Any

RUNNER = "__run_test_class__"


def add_runs(trees: Sequence[ast.Module]) -> None:
    """Each test class is run by the last piece of code that names it, but for the methods that are called by name."""
    classes = [(node, tree) for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    nodes = [(node, tree) for tree in trees for node in ast.walk(tree)] if classes else []
    methods = Counter(node.name for node, _ in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    called = {node.attr for node, _ in nodes if isinstance(node, ast.Attribute) and methods[node.attr] == 1}
    last_named = {node.id: tree for node, tree in nodes if isinstance(node, ast.Name)}
    mixins = {ast.unparse(base) for node, _ in classes for base in node.bases}
    for node, tree in classes:
        is_named_so = "Test" in node.name or any("Test" in ast.unparse(base) for base in node.bases)
        may_test = is_named_so or node.bases or "assert" in ast.unparse(node)  # a helper may have a `test`, too
        if may_test and (node.name.startswith("Test") or node.name not in mixins):
            tree = max(tree, last_named.get(node.name, tree), key=list(trees).index)
            tree.body += ast.parse(f"{RUNNER}({node.name}, {sorted(called)})").body


def run_class(kind: Any, done: Sequence[str]) -> None:
    """Raises what the first test that fails raised. The tests themselves call the methods in `done`."""
    if (unittest := sys.modules.get("unittest")) and issubclass(kind, unittest.TestCase):
        return _run_case(unittest, kind, done)
    members = {name: each for base in kind.__mro__[::-1] for name, each in vars(base).items() if name not in done}
    tests = [name for name in members if name.lower().startswith("test") and callable(getattr(kind, name))]
    if not tests or _needs_arguments(kind.__init__):  # then it is the tests' own business to make one
        return
    _call(kind, "setup_class")
    for name in tests:
        if isinstance(members[name], type):
            run_class(members[name], done)
        elif kind.__name__.startswith("Test") or not _needs_arguments(members[name]):
            instance = kind()
            for step in ("setUp", "setup", "setup_method", name, "teardown_method", "teardown", "tearDown"):
                _call(instance, step)
    _call(kind, "teardown_class")


def _needs_arguments(method: Any) -> bool:
    return hasattr(method, "__code__") and method.__code__.co_argcount - len(method.__defaults__ or ()) > 1


def _call(owner: Any, name: str) -> None:
    if callable(method := getattr(owner, name, None)):
        takes_method = name.endswith("_method") and method.__code__.co_argcount > 1  # optional in pytest
        if isinstance(result := method(*[None] * takes_method), CoroutineType):
            import asyncio  # slow to import, and seldom needed

            asyncio.run(result)
        elif isinstance(result, GeneratorType):
            list(result)


def _run_case(unittest: Any, kind: Any, done: Sequence[str]) -> None:
    errors: list[Any] = []
    result = unittest.TestResult()
    result.addError = result.addFailure = result.addSubTest = lambda *report: errors.append(report[-1])
    cases = unittest.defaultTestLoader.loadTestsFromTestCase(kind)
    unittest.TestSuite(case for case in cases if case._testMethodName not in done).run(result)
    for _, error, trace in filter(None, errors):
        raise error.with_traceback(trace)

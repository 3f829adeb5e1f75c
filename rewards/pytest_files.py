"""Read tests without running them: which are files for pytest, and which of their checks can fail."""

import ast
import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from importlib.util import find_spec
from typing import NamedTuple

from anchordlm.rewards.parsing import FUNCTION_NODES, is_valid, line_span, parse
from anchordlm.rewards.sandbox.protocol import SOLUTION

_USES_RUNNER = re.compile(rf"\b(?:import|from) (?:pytest|{SOLUTION})\b|\bunittest\.main\b|\bTextTestRunner\b")
_MAY_MAKE_TESTS = re.compile(r"""(?:def |["'])test|\btest\w* *=""")
_BINDS_BY_NAME = re.compile(r"\b(?:globals|locals|vars)\(\)(?:\[.*\] *=[^=]|\.update)|(?<!\.)\b(?:setattr|exec)\(")
_QUOTES_A_TEST = re.compile(r"""["']\s*(?:def )?test_""")
_CHECKING_CALL = re.compile(r"assert|raises|warns|deprecated_call|check|verify|expect", re.IGNORECASE)
_ENDING_CALL = re.compile(r"None$|[\w.]*(?:assert|skip|fail)\w*\(")
_IGNORES_FAILURE = re.compile(r"pass|continue|\.\.\.|return|(?:print|log\w*\.\w+|traceback\.\w+)\(.*\)", re.DOTALL)
_CATCHES_ASSERTS = re.compile(r"\b(?:AssertionError|Exception|BaseException)\b")
_ALWAYS_TRUE_NODES = (ast.Lambda, ast.GeneratorExp, ast.JoinedStr)
_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_Enclosing = tuple[ast.stmt, ...]  # the statements around another, from its own function inwards


@lru_cache(maxsize=4096)
def pytest_files_among(tests: tuple[str, ...]) -> tuple[str, ...]:
    """Pick the test files out of a task's tests: those that define a test and leave it to a runner to call."""
    if not any(map(_MAY_MAKE_TESTS.search, tests)):
        return ()
    trees = {test: parse(test) for test in tests if is_valid(test)}
    nodes = (node for tree in trees.values() for node in ast.walk(tree))
    used = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    return tuple(test for test, tree in trees.items() if _is_pytest_file(test, tree, used))


def _is_pytest_file(source: str, tree: ast.Module, used: set[str]) -> bool:
    """Return whether code defines a test that it doesn't call. `used` holds the names that any test reads.

    A class at the top level runs without pytest too, so it also takes a sign that the code was written for a runner.
    """
    statements = list(statements_in_scope(tree))
    for node in filter(_is_test, statements):
        if isinstance(node, FUNCTION_NODES) and node.name not in used:
            return True
        if isinstance(node, ast.ClassDef) and (_USES_RUNNER.search(source) or node not in tree.body):
            return True
    if any(isinstance(node, ast.Assert | ast.Raise) for node in statements):
        return False  # in a script, `test_result = f(1)` is a variable
    if _BINDS_BY_NAME.search(source) and _QUOTES_A_TEST.search(source):
        return True
    functions = {node.name for node in statements if isinstance(node, FUNCTION_NODES)}
    return any(name.startswith("test") and name not in used for name in _assigned_functions(statements, functions))


def _assigned_functions(statements: Iterable[ast.stmt], functions: set[str]) -> Iterator[str]:
    """Yield the names that are assigned a lambda, or something that is made with one of `functions`."""
    for node in (node for node in statements if isinstance(node, ast.Assign)):
        if any(isinstance(part, ast.Lambda) or getattr(part, "id", "") in functions for part in ast.walk(node.value)):
            yield from map(ast.unparse, node.targets)


def statements_in_scope(owner: ast.AST) -> Iterator[ast.stmt]:
    """Yield the statements of a module or a class, including those under `if`, `try`, `with` or `for`."""
    for node in ast.iter_child_nodes(owner):
        if isinstance(node, ast.stmt):
            yield node
        if not isinstance(node, (*FUNCTION_NODES, ast.ClassDef, ast.expr)):
            yield from statements_in_scope(node)


def _is_test(node: ast.stmt) -> bool:
    """Return whether pytest would collect this function or class."""
    if isinstance(node, ast.ClassDef):
        return node.name.startswith("Test") or any("Test" in ast.unparse(base) for base in node.bases)
    return isinstance(node, FUNCTION_NODES) and node.name.startswith("test") and not _is_fixture(node)


def _is_fixture(node: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    return any("fixture" in ast.unparse(mark).partition("(")[0].split(".") for mark in node.decorator_list)


def uncalled_tests(tree: ast.Module) -> list[_Definition]:
    """List the test functions, classes and methods that a file doesn't use itself, and so leaves to pytest."""
    used = {getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(tree)}
    return [test for test in _collected_tests(tree) if test.name not in used]


def _collected_tests(owner: ast.Module | ast.ClassDef) -> Iterator[_Definition]:
    for node in statements_in_scope(owner):
        if isinstance(node, _Definition) and _is_test(node):
            yield node
            if isinstance(node, ast.ClassDef):
                yield from _collected_tests(node)


def describe_ineffective_test(tree: ast.Module) -> str | None:
    """Describe the first test whose outcome under pytest is the same for right and wrong answers, if there is one."""
    tests = uncalled_tests(tree)
    checks, flaws = find_assertions(tree, tests)
    if flaws:
        return flaws[min(flaws)]
    source = ast.unparse(tree)
    for test in tests:
        if isinstance(test, ast.ClassDef):
            may_be_a_case = test.bases and "TestCase" in source
            has_init = any(isinstance(node, FUNCTION_NODES) and node.name == "__init__" for node in test.body)
            if has_init and any(map(_is_test, statements_in_scope(test))) and not may_be_a_case:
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


class Assertions(NamedTuple):
    """The checks of some code, by line numbers that count from 1."""

    checks: set[int]  # a test that runs one of these lines can fail on a wrong result
    flaws: dict[int, str]  # lines that are written as checks but can't fail, each with the reason and the fix


def find_assertions(tree: ast.Module, tests: Collection[ast.stmt] = ()) -> Assertions:
    """Find the checks and the flawed checks of some code. `tests` are its functions that only pytest calls."""
    found = Assertions(set(), {})
    for statement, enclosing in _nested_statements(tree, ()):
        lines = [line + 1 for line in line_span(statement)]
        if flaw := _flaw(statement, enclosing, tests):
            found.flaws.update(dict.fromkeys(lines, flaw))
        elif _always_fails(statement):  # a right answer doesn't reach it, so the block around it is the check
            found.checks.update(line + 1 for line in line_span(_outermost_block(statement, enclosing)))
        elif _is_check(statement):
            found.checks.update(lines[:1] if isinstance(statement, ast.With | ast.AsyncWith) else lines)
    found.checks.difference_update(found.flaws)
    return found


def _nested_statements(owner: ast.AST, enclosing: _Enclosing) -> Iterator[tuple[ast.stmt, _Enclosing]]:
    for node in ast.iter_child_nodes(owner):
        if isinstance(node, ast.stmt):
            yield node, enclosing
            yield from _nested_statements(node, (node,) if isinstance(node, FUNCTION_NODES) else (*enclosing, node))
        elif isinstance(node, ast.ExceptHandler | ast.match_case):
            yield from _nested_statements(node, enclosing)


def _outermost_block(statement: ast.stmt, enclosing: _Enclosing) -> ast.stmt:
    """Return the top-level statement of the function that holds this one, or the function if it is that."""
    return enclosing[1] if len(enclosing) > 1 else next(iter(enclosing), statement)


def _called_names(statement: ast.stmt) -> list[str]:
    """Return the names of the functions that a simple statement, or the heading of a `with`, calls."""
    parts: list[ast.AST] = [statement]
    if hasattr(statement, "body") or isinstance(statement, ast.Match):
        parts = getattr(statement, "items", [])
    calls = (node.func for part in parts for node in ast.walk(part) if isinstance(node, ast.Call))
    return [getattr(function, "attr", None) or getattr(function, "id", "") for function in calls]


def _always_fails(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assert):
        return isinstance(statement.test, ast.Constant) and not statement.test.value
    return isinstance(statement, ast.Raise) or "fail" in _called_names(statement)


def _is_check(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assert):
        return not isinstance(statement.test, ast.Constant)
    return any(map(_CHECKING_CALL.search, _called_names(statement)))


def _flaw(statement: ast.stmt, enclosing: _Enclosing, tests: Collection[ast.stmt]) -> str | None:
    """Say why a statement that is written as a check can't fail, and how to fix it. None if it has no such flaw."""
    condition = _condition(statement)
    if isinstance(condition, ast.Tuple) and condition.elts:
        return "assert(condition, message) is always true. Drop the parentheses."
    if condition and not isinstance(condition, ast.Constant) and _is_always_true(condition):
        return f"{ast.unparse(statement)!r:.80} is always true. Assert the condition alone, or use all() for many."
    if condition and any(_swallows(block, statement) for block in enclosing):
        return f"The failure of {ast.unparse(statement)!r:.80} is caught and dropped. Don't catch it."
    test = enclosing[0] if enclosing else None
    if not isinstance(test, FUNCTION_NODES) or test not in tests:
        return None
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Compare):
        is_meant_to_raise = any(isinstance(block, ast.With | ast.Try) for block in enclosing)
        if not is_meant_to_raise:
            return f"The test {test.name} has a comparison that asserts nothing. Put assert before it."
    if isinstance(statement, ast.Return) and statement.value and not _ENDING_CALL.match(ast.unparse(statement.value)):
        return f"The test {test.name} returns a value, which pytest ignores. Write assert in place of return."
    return None


def _condition(statement: ast.stmt) -> ast.expr | None:
    """Return the condition of an `assert` or an `assertTrue`, or the whole call of any other assert method."""
    match statement:
        case ast.Assert(test=condition) | ast.Expr(ast.Call(ast.Attribute(attr="assertTrue"), args=[condition, *_])):
            return condition
        case ast.Expr(ast.Call(ast.Attribute(attr=method)) as call) if method.startswith("assert"):
            return call
    return None


def _is_always_true(condition: ast.expr) -> bool:
    if isinstance(condition, ast.BoolOp):
        return (any if isinstance(condition.op, ast.Or) else all)(map(_is_always_true, condition.values))
    if isinstance(condition, ast.Tuple | ast.List | ast.Set):
        return any(not isinstance(item, ast.Starred) for item in condition.elts)
    return isinstance(condition, _ALWAYS_TRUE_NODES) or (isinstance(condition, ast.Constant) and bool(condition.value))


def _swallows(block: ast.stmt, statement: ast.stmt) -> bool:
    """Return whether a block catches a failure of this statement and does nothing about it."""
    if isinstance(block, ast.With):
        heading = ", ".join(map(ast.unparse, block.items))
        return "suppress(" in heading and bool(_CATCHES_ASSERTS.search(heading))
    if not isinstance(block, ast.Try) or block.orelse or statement.lineno > (block.body[-1].end_lineno or 0):
        return False
    if any(isinstance(line, ast.Raise) for line in block.body):  # then the assert is expected to fail
        return False
    catching = (each for each in block.handlers if not each.type or _CATCHES_ASSERTS.search(ast.unparse(each.type)))
    handler = next(catching, None)
    return handler is not None and all(_IGNORES_FAILURE.fullmatch(ast.unparse(line)) for line in handler.body)

"""Which statements of a test file check something, and which only seem to. Nothing is run."""

import ast
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from anchordlm.rewards.parsing import line_span

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_CHECKING_CALL = re.compile(r"assert|raises|warns|deprecated_call|check|verify|expect", re.IGNORECASE)
_ENDING_CALL = re.compile(r"None$|[\w.]*(?:assert|skip|fail)\w*\(")
_HARMLESS = re.compile(r"pass|continue|\.\.\.|return|(?:print|log\w*\.\w+|traceback\.\w+)\(.*\)", re.DOTALL)
_CATCHES_ASSERTS = re.compile(r"\b(?:AssertionError|Exception|BaseException)\b")
_NEVER_EMPTY = (ast.Lambda, ast.GeneratorExp, ast.JoinedStr)


class Assertions(NamedTuple):
    """Both hold line numbers, counted from 1."""

    checks: set[int]  # a test that runs one of these lines can fail on a wrong result
    flaws: dict[int, str]  # these are written as checks but can't fail; each has a sentence on why, and on the fix


def assertions(tree: ast.Module, tests: Collection[ast.stmt] = ()) -> Assertions:
    """Find the checks and the flawed checks of some code. `tests` are its functions that only pytest calls."""
    found = Assertions(set(), {})
    for statement, enclosing in _statements(tree, ()):
        lines = [line + 1 for line in line_span(statement)]
        if flaw := _flaw(statement, enclosing, tests):
            found.flaws.update(dict.fromkeys(lines, flaw))
        elif _gives_up(statement):  # a right answer doesn't reach it, so the block around it is the check
            found.checks.update(line + 1 for line in line_span(_outermost_block(statement, enclosing)))
        elif _is_check(statement):
            found.checks.update(lines[:1] if isinstance(statement, ast.With | ast.AsyncWith) else lines)
    found.checks.difference_update(found.flaws)
    return found


def _statements(owner: ast.AST, enclosing: tuple[ast.stmt, ...]) -> Iterator[tuple[ast.stmt, tuple[ast.stmt, ...]]]:
    """Every statement, with those that it lies in. These go back as far as its own function, which is the first."""
    for node in ast.iter_child_nodes(owner):
        if isinstance(node, ast.stmt):
            yield node, enclosing
            yield from _statements(node, (node,) if isinstance(node, FUNCTIONS) else (*enclosing, node))
        elif isinstance(node, ast.ExceptHandler | ast.match_case):
            yield from _statements(node, enclosing)


def _outermost_block(statement: ast.stmt, enclosing: tuple[ast.stmt, ...]) -> ast.stmt:
    """The top statement of its function that holds it. For one that stands at the top itself, the whole function."""
    return enclosing[1] if len(enclosing) > 1 else next(iter(enclosing), statement)


def _called_names(statement: ast.stmt) -> list[str]:
    """The functions that a simple statement calls, or the heading of a `with`."""
    parts: list[ast.AST] = [statement]
    if hasattr(statement, "body") or isinstance(statement, ast.Match):
        parts = getattr(statement, "items", [])
    calls = (node.func for part in parts for node in ast.walk(part) if isinstance(node, ast.Call))
    return [getattr(function, "attr", None) or getattr(function, "id", "") for function in calls]


def _gives_up(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assert):
        return isinstance(statement.test, ast.Constant) and not statement.test.value
    return isinstance(statement, ast.Raise) or "fail" in _called_names(statement)


def _is_check(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assert):
        return not isinstance(statement.test, ast.Constant)
    return any(map(_CHECKING_CALL.search, _called_names(statement)))


def _flaw(statement: ast.stmt, enclosing: tuple[ast.stmt, ...], tests: Collection[ast.stmt]) -> str | None:
    condition = _condition(statement)
    if isinstance(condition, ast.Tuple) and condition.elts:
        return "assert(condition, message) is always true. Drop the parentheses."
    if condition and not isinstance(condition, ast.Constant) and _is_always_true(condition):
        return f"{ast.unparse(statement)!r:.80} is always true. Assert the condition alone, or use all() for many."
    if condition and any(_swallows(block, statement) for block in enclosing):
        return f"The failure of {ast.unparse(statement)!r:.80} is caught and dropped. Don't catch it."
    test = enclosing[0] if enclosing else None
    if not isinstance(test, FUNCTIONS) or test not in tests:
        return None
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Compare):
        is_meant_to_raise = any(isinstance(block, ast.With | ast.Try) for block in enclosing)
        if not is_meant_to_raise:
            return f"The test {test.name} has a comparison that asserts nothing. Put assert before it."
    if isinstance(statement, ast.Return) and statement.value and not _ENDING_CALL.match(ast.unparse(statement.value)):
        return f"The test {test.name} returns a value, which pytest ignores. Write assert in place of return."
    return None


def _condition(statement: ast.stmt) -> ast.expr | None:
    """What an `assert`, or one of unittest's assert methods, is given. Only `assertTrue` has it as an argument."""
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
    return isinstance(condition, _NEVER_EMPTY) or (isinstance(condition, ast.Constant) and bool(condition.value))


def _swallows(block: ast.stmt, statement: ast.stmt) -> bool:
    """Whether a block catches a failure of this statement, and does nothing about it."""
    if isinstance(block, ast.With):
        heading = ", ".join(map(ast.unparse, block.items))
        return "suppress(" in heading and bool(_CATCHES_ASSERTS.search(heading))
    if not isinstance(block, ast.Try) or block.orelse or statement.lineno > (block.body[-1].end_lineno or 0):
        return False
    if any(isinstance(line, ast.Raise) for line in block.body):  # then the assert is expected to fail
        return False
    catching = (each for each in block.handlers if not each.type or _CATCHES_ASSERTS.search(ast.unparse(each.type)))
    handler = next(catching, None)
    return handler is not None and all(_HARMLESS.fullmatch(ast.unparse(line)) for line in handler.body)

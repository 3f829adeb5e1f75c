"""What is plainly wrong with a Python program, from its text alone. Nothing is run."""

import ast
import builtins
from itertools import pairwise

from anchordlm.rewards.parsing import global_names, is_valid, parse

FAULTS = ("syntax_error", "undefined_name", "unused_name", "idle_statement", "missing_return")
_ACTIONS = ast.Call | ast.Await | ast.Yield | ast.YieldFrom
_EXITS = ast.Return | ast.Raise | ast.Break | ast.Continue


def faults(source: str) -> dict[str, int]:
    """How many there are of each of `FAULTS`. Of a program that doesn't compile, nothing more is known."""
    if not is_valid(source):
        return {"syntax_error": 1}
    nodes = list(ast.walk(parse(source)))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    blocks = [block for node in nodes for _, block in ast.iter_fields(node) if isinstance(block, list)]
    unreachable = sum(isinstance(first, _EXITS) for block in blocks for first, _ in pairwise(block))
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    return {
        "syntax_error": 0,
        "undefined_name": len(global_names(source).free - vars(builtins).keys()),
        "unused_name": len(bound - {node.id for node in names if isinstance(node.ctx, ast.Load)}),
        "idle_statement": unreachable + sum(map(_is_idle, nodes)),
        "missing_return": sum(not _returns(function) for function in functions),
    }


def _is_idle(node: ast.AST) -> bool:
    match node:
        case ast.Expr(value=value):
            return not isinstance(value, _ACTIONS)
        case ast.Assign(targets=[ast.Name(id=target)], value=ast.Name(id=value)):
            return target == value
    return isinstance(node, ast.Pass)


def _returns(function: ast.AST) -> bool:
    return any(isinstance(node, ast.Return | ast.Yield) and node.value for node in ast.walk(function))

"""A program with one operator or number changed. For the scripts that compare graders."""

import ast
import random

SWAPS = {
    **{ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.FloorDiv, ast.FloorDiv: ast.Div},
    **{ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt, ast.Eq: ast.NotEq, ast.NotEq: ast.Eq},
    **{ast.And: ast.Or, ast.Or: ast.And},
}


def mutate(source: str, rng: random.Random) -> str | None:
    tree = ast.parse(source)
    sites = [
        node
        for node in ast.walk(tree)
        if type(getattr(node, "op", None) or getattr(node, "ops", [None])[0]) in SWAPS
        or (isinstance(node, ast.Constant) and type(node.value) in (int, float))
    ]
    if not sites:
        return None
    if isinstance(node := rng.choice(sites), ast.Constant):
        node.value += rng.choice([1, -1])
    elif isinstance(node, ast.Compare):
        node.ops[0] = SWAPS[type(node.ops[0])]()
    else:
        node.op = SWAPS[type(node.op)]()
    return ast.unparse(tree)

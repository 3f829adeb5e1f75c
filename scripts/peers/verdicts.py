"""What the checks of verdicts share: mutants of a program, and the count of agreements."""

import ast
import random
from collections import Counter
from typing import Any

SWAPS = {
    **{ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.FloorDiv, ast.FloorDiv: ast.Div},
    **{ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt, ast.Eq: ast.NotEq, ast.NotEq: ast.Eq},
    **{ast.And: ast.Or, ast.Or: ast.And},
}


def mutate(source: str, rng: random.Random) -> str | None:
    """Return the program with one operator or number changed, or None if it has neither."""
    tree = ast.parse(source)
    sites = [
        node
        for node in ast.walk(tree)
        if type(getattr(node, "op", None) or getattr(node, "ops", [None])[0]) in SWAPS
        or (isinstance(node, ast.Constant) and type(node.value) in (int, float))
    ]
    if not sites:
        return None
    node: Any = rng.choice(sites)
    if isinstance(node, ast.Constant):
        node.value += rng.choice([1, -1])
    elif isinstance(node, ast.Compare):
        node.ops[0] = SWAPS[type(node.ops[0])]()
    else:
        node.op = SWAPS[type(node.op)]()
    return ast.unparse(tree)


def print_agreement(peer: str, tally: Counter[tuple[bool, bool]]) -> None:
    """Summarise a tally whose keys say whether the peer passed a program, and whether we did."""
    both_pass, both_fail = tally[True, True], tally[False, False]
    print(f"{both_pass + both_fail} of {tally.total()} verdicts agree: {both_pass} pass, {both_fail} fail.")
    print(f"Only {peer} passes {tally[True, False]}, and only we pass {tally[False, True]}.")

"""HumanEval-Infilling (Bavarian et al., 2022): a part of a HumanEval solution, hidden between its two sides."""

import ast
import re
from dataclasses import replace

from anchordlm import Splits, Task
from anchordlm.core.canvas import HOLE
from anchordlm.envs.humaneval import python_task
from anchordlm.envs.infill import HoleLength, make_hole
from anchordlm.envs.sources import Hub, convert, rows
from anchordlm.rewards.parsing import parse
from anchordlm.utils.files import Record

COLUMNS = ("task_id", "prompt", "suffix", "canonical_solution", "test")


def humaneval_infilling(data: str, length: HoleLength = "unknown") -> Splits:
    """`data` is any file in the set's layout, such as HumanEval-SingleLineInfilling.jsonl.gz."""
    expected = f"a HumanEval-Infilling record, with {', '.join(COLUMNS)}"
    return Splits([], [], convert(rows(data, Hub(data), COLUMNS), lambda row: _task(row.fields, length), expected))


def _task(record: Record, length: HoleLength) -> Task:
    """A hole of whole lines leaves its last line break to the suffix, as the holes of `infill` do."""
    prefix, hidden, suffix = record["prompt"], record["canonical_solution"], record.get("suffix") or ""
    if prefix.endswith("\n") and hidden.endswith("\n") and hidden != "\n":
        hidden, suffix = hidden[:-1], "\n" + suffix
    # The tests get their own copy of what comes before the function, and must get none of the function itself.
    body = parse(prefix + hidden + suffix).body
    functions = {node.name: index for index, node in enumerate(body) if isinstance(node, ast.FunctionDef)}
    entry = functions[record["entry_point"]] if record.get("entry_point") else max(functions.values())
    whole = python_task({**record, "prompt": "\n".join(map(ast.unparse, body[: entry + 1]))}, instruct=False)
    number = re.search(r"HumanEval/(\d+)", whole.task_id)
    problem = f"humaneval/{number[1]}" if number else whole.task_id
    return replace(
        whole,
        prompt=prefix + HOLE + suffix,
        reference=hidden,
        starter="",
        hole=make_hole(prefix, suffix, length),
        problem=problem,
        metadata={"problem": problem},
    )

"""HumanEval+ and MBPP+ (Liu et al., 2023): many more inputs, with the reference's results as the expected ones.

The publisher's files list the inputs. The hub's embed them in a test program, which is wrong for four tasks. Only the
inputs are taken from it, so that both give the same verdicts.
"""

import ast
import re
from typing import Any

from anchordlm import Cases, Splits, Task
from anchordlm.envs.humaneval import completion_task
from anchordlm.envs.mbpp import write_prompt
from anchordlm.envs.sources import Hub, SourceRecord, convert, rows
from anchordlm.rewards.parsing import parse
from anchordlm.utils.files import Record

_MEMORY_MB = 4096  # EvalPlus's own limit
_LEAST_TOLERANCE = 1e-6
_IS_ROOT = "abs(sum(term * math.pow(result, power) for power, term in enumerate(args[0]))) <= 1e-4"
_MBPP_RULES = {
    **dict.fromkeys((2, 7, 111, 140, 249, 579, 769), "set(result) == set(expected)"),
    232: "sorted(result) == sorted(expected)",  # in any order, but repeats count
    **dict.fromkeys((737, 787, 794), "bool(result) == bool(expected)"),  # a match object, or True
    # Statements with a second reading: digits aligned from the right, and the height taken as the upright one.
    558: "close(result, expected) or result == sum("
    "abs(args[0] // 10**place % 10 - args[1] // 10**place % 10) for place in range(len(str(max(args)))))",
    581: "close(result, expected) or result == round(args[0] * (args[0] + math.hypot(args[0], 2 * args[1])))",
}
# JSON has no tuples. For these MBPP+ tasks: the arguments, and the depths within each, at which a list was one.
_TUPLES = [
    (None, {0}, "2 116 132 143 222 261 273 394 399 421 424 429 470 560 579 596 616 630 726 740 744 809"),
    (None, {1}, "63 64 70 94 120 237 272 299 400 409 417 438 473 614 780"),
    (None, {0, 1}, "259 278 401 445"),
    (None, set(range(100)), "580 615 791"),
    (0, {0}, "250 307 405 446 617 720 763 808"),
    (0, {1}, "75 413 444 722 753"),
    (1, {0}, "106 750"),
]
_SHAPES = {int(number): (argument, depths) for argument, depths, numbers in _TUPLES for number in numbers.split()}


def humaneval_plus(data: str | None = None, instruct: bool = True) -> Splits:
    def read(row: SourceRecord) -> Task:
        record = row.fields
        rule = _IS_ROOT if record["entry_point"] == "find_zero" else ""
        cases = Cases.of(_inputs(record), None, record["entry_point"], _tolerance(record), rule)
        return completion_task(record, record["prompt"], instruct, cases=cases, memory_mb=_MEMORY_MB)

    expected = "a HumanEval+ record, with task_id, prompt, entry_point, canonical_solution, and test or plus_input"
    records = rows(data, Hub("evalplus/humanevalplus"), ["prompt"])
    return Splits([], [], convert(records, read, expected, keep_columns=False))


def mbpp_plus(data: str | None = None) -> Splits:
    expected = "an MBPP+ record, with task_id, prompt, and either code and test or canonical_solution and plus_input"
    records = rows(data, Hub("evalplus/mbppplus"), ["prompt"])
    return Splits([], [], convert(records, _read_mbpp, expected, keep_columns=False))


def _read_mbpp(row: SourceRecord) -> Task:
    record = row.fields
    number, inputs = int(str(record["task_id"]).rpartition("/")[2]), _inputs(record)
    if "plus_input" in record:
        description, _, example = record["prompt"].strip().strip('"').strip().rpartition("\nassert ")
        function, example = record["entry_point"], f"assert {example}"
        inputs = [_restore(number, arguments) for arguments in inputs]
    else:
        description, example = record["prompt"], record["test_list"][0]
        function = re.findall(r"(\w+)\(\*inp\)", record["test"])[0]
    return Task(
        f"Mbpp/{number}",
        write_prompt(description.strip(), example.strip()),
        reference=(record.get("canonical_solution") or record["code"]).strip("\n"),
        memory_mb=_MEMORY_MB,
        metadata={"description": description.strip(), "problem": f"mbpp/{number}"},
        cases=Cases.of(inputs, None, function, _tolerance(record), _MBPP_RULES.get(number, "")),
    )


def _inputs(record: Record) -> list[Any]:
    if "plus_input" in record:  # with repeats, which the hub's files drop
        return list(
            {repr(arguments): arguments for arguments in (*record["base_input"], *record["plus_input"])}.values()
        )
    literal = re.findall(r"^ *inputs = (.*)", record["test"], re.MULTILINE)[0]
    tree = parse(literal)
    if re.search(r"\b(inf|nan)\b", literal):
        tree = _NonFinite().visit(tree)
    return ast.literal_eval(tree.body[0].value)  # type: ignore[attr-defined]


class _NonFinite(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(float(node.id)) if node.id in ("inf", "nan") else node


def _tolerance(record: Record) -> float:
    written = record["atol"] if "atol" in record else "".join(re.findall(r", ([\d.e-]+)\)\s*$", record["test"][-99:]))
    return max(float(written or 0), _LEAST_TOLERANCE)


def _restore(number: int, arguments: list[Any]) -> list[Any]:
    if number == 115:
        return [[set(item) if item and isinstance(item, list) else {} for item in arguments[0]]]
    if number in (124, 252):
        return [*map(float, arguments[:-1]), complex(arguments[-1])]
    which, depths = _SHAPES.get(number, (None, set()))
    return [_tupled(each, depths, 0) if depths and which in (None, at) else each for at, each in enumerate(arguments)]


def _tupled(value: Any, depths: set[int], depth: int) -> Any:
    if isinstance(value, dict):
        return {key: _tupled(item, depths, depth + 1) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    return (tuple if depth in depths else list)(_tupled(item, depths, depth + 1) for item in value)

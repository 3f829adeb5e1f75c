"""MBPP (Austin et al., 2021) and MBPP+ (Liu et al., 2023), from the hub or from the publishers' files."""

import re
from typing import Any, Literal

from anchordlm.core.task import Cases, Splits, Task
from anchordlm.envs.humaneval import EVALPLUS_MEMORY_MB, evalplus_inputs, evalplus_tolerance
from anchordlm.envs.sources import HubSet, convert_rows, load_rows
from anchordlm.utils.files import Row

_SPLITS = (range(601, 975), range(511, 601), range(11, 511), range(1, 11))  # by task id; the last are few-shot examples
# MBPP+ compares the results of these tasks by rules of their own.
_MBPP_RULES = {
    **dict.fromkeys((2, 7, 111, 140, 249, 579, 769), "set(result) == set(expected)"),
    232: "sorted(result) == sorted(expected)",  # in any order, but repeats count
    **dict.fromkeys((737, 787, 794), "bool(result) == bool(expected)"),  # a match object, or True
    # Statements with a second reading: digits aligned from the right, and the height taken as the upright one.
    558: "close(result, expected) or result == sum("
    "abs(args[0] // 10**place % 10 - args[1] // 10**place % 10) for place in range(len(str(max(args)))))",
    581: "close(result, expected) or result == round(args[0] * (args[0] + math.hypot(args[0], 2 * args[1])))",
}
# JSON has no tuples, so the publisher's MBPP+ file has lists in their place. Each entry gives the argument (None for
# all of them), the depths within it at which a list was a tuple, and the tasks to which that applies.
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


def mbpp(data: str | None = None, subset: Literal["full", "sanitized"] = "full") -> Splits:
    """Load MBPP. `data` is mbpp.jsonl or sanitized-mbpp.json. Without it, `subset` comes from the hub."""
    expected = "an MBPP record, with task_id, text or prompt, code and test_list"
    rows = load_rows(data, HubSet("google-research-datasets/mbpp", subset), ["test_list"])
    tasks = sorted(convert_rows(rows, _mbpp_task, expected), key=_number)
    return Splits(*([task for task in tasks if _number(task) in numbers] for numbers in _SPLITS))


def _number(task: Task) -> int:
    return int(task.task_id.rpartition("/")[2])


def _prompt(description: str, test: str) -> str:
    """Show a test after the description, since nothing else gives the function's name."""
    return f"{description}\nYour code should pass this test:\n{test}"


def _mbpp_task(row: Row) -> Task:
    record = row.fields
    description = (record.get("text") or record["prompt"]).strip()
    if isinstance(record["test_list"], str):
        raise TypeError("test_list must be a list")
    number = int(record["task_id"])
    if not 1 <= number <= 974:
        raise ValueError(f"task_id is {number}, not one of 1 to 974")
    tests = tuple(test.strip() for test in record["test_list"])
    return Task(
        task_id=f"mbpp/{number}",
        prompt=_prompt(description, tests[0]),
        tests=tests,
        reference=record["code"].replace("\r\n", "\n").rstrip(),
        setup="\n".join([*record.get("test_imports", []), record.get("test_setup_code", "")]).strip(),
        metadata={"description": description, "problem": f"mbpp/{number}"},
    )


def mbpp_plus(data: str | None = None) -> Splits:
    """Load MBPP+, which has many more inputs, and expects the reference's results."""
    expected = "an MBPP+ record, with task_id, prompt, and either code and test or canonical_solution and plus_input"
    rows = load_rows(data, HubSet("evalplus/mbppplus"), ["prompt"])
    return Splits([], [], convert_rows(rows, _mbpp_plus_task, expected, keep_columns=False))


def _mbpp_plus_task(row: Row) -> Task:
    record = row.fields
    number, inputs = int(str(record["task_id"]).rpartition("/")[2]), evalplus_inputs(record)
    if "plus_input" in record:
        description, _, example = record["prompt"].strip().strip('"').strip().rpartition("\nassert ")
        function, example = record["entry_point"], f"assert {example}"
        inputs = [_restore_types(number, arguments) for arguments in inputs]
    else:
        description, example = record["prompt"], record["test_list"][0]
        function = re.findall(r"(\w+)\(\*inp\)", record["test"])[0]
    return Task(
        f"Mbpp/{number}",
        _prompt(description.strip(), example.strip()),
        reference=(record.get("canonical_solution") or record["code"]).strip("\n"),
        memory_mb=EVALPLUS_MEMORY_MB,
        metadata={"description": description.strip(), "problem": f"mbpp/{number}"},
        cases=Cases.of(inputs, None, function, evalplus_tolerance(record), _MBPP_RULES.get(number, "")),
    )


def _restore_types(number: int, arguments: list[Any]) -> list[Any]:
    """Turn the lists and strings of a task's arguments back into the tuples, sets and complex numbers they were."""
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

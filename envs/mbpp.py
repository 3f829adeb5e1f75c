"""MBPP (Austin et al., 2021), from the hub or from the publisher's file."""

from typing import Literal

from anchordlm import Splits, Task
from anchordlm.envs.sources import Hub, SourceRecord, convert, rows

HUB_ID = "google-research-datasets/mbpp"
_SPLITS = (range(601, 975), range(511, 601), range(11, 511), range(1, 11))  # by task id; the last are few-shot examples


def mbpp(data: str | None = None, subset: Literal["full", "sanitized"] = "full") -> Splits:
    """`data` is mbpp.jsonl or sanitized-mbpp.json. Without it, `subset` comes from the hub."""
    expected = "an MBPP record, with task_id, text or prompt, code and test_list"
    tasks = sorted(convert(rows(data, Hub(HUB_ID, subset), ["test_list"]), _read_task, expected), key=number_of)
    return Splits(*([task for task in tasks if number_of(task) in numbers] for numbers in _SPLITS))


def number_of(task: Task) -> int:
    return int(task.task_id.rpartition("/")[2])


def write_prompt(description: str, test: str) -> str:
    """The test is the only clue to the function's name."""
    return f"{description}\nYour code should pass this test:\n{test}"


def _read_task(row: SourceRecord) -> Task:
    record = row.fields
    description = (record.get("text") or record["prompt"]).strip()
    if isinstance(record["test_list"], str):
        raise TypeError("test_list must be a list")
    if not 1 <= (number := int(record["task_id"])) <= 974:
        raise ValueError(f"task_id is {number}, not one of 1 to 974")
    tests = tuple(test.strip() for test in record["test_list"])
    return Task(
        task_id=f"mbpp/{number}",
        prompt=write_prompt(description, tests[0]),
        tests=tests,
        reference=record["code"].replace("\r\n", "\n").rstrip(),
        setup="\n".join([*record.get("test_imports", []), record.get("test_setup_code", "")]).strip(),
        metadata={"description": description, "problem": f"mbpp/{number}"},
    )

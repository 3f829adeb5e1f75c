"""MBPP (Austin et al., 2021), from the hub or from the publisher's file."""

from collections.abc import Iterator
from typing import Any, Literal

from anchordlm.envs.files import read_records

from anchordlm import InputError, Splits, Task

HUB_ID = "google-research-datasets/mbpp"
_SPLITS = (range(601, 975), range(511, 601), range(11, 511))  # by task id; 1 to 10 are few-shot examples


def mbpp(data: str | None = None, subset: Literal["full", "sanitized"] = "full") -> Splits:
    """`data` is mbpp.jsonl or sanitized-mbpp.json. Without it, `subset` comes from the hub."""
    tasks = {}
    for where, record in read_records(data) if data else _from_hub(subset):
        try:
            number, task = int(record["task_id"]), _read_task(record)
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise InputError(
                f"{where} isn't an MBPP record ({error!r}). One has task_id, text or prompt, code and test_list."
            ) from None
        if number in tasks:
            raise InputError(f"{where}: task {number} appears twice. Keep one.")
        tasks[number] = task
    return Splits(*([tasks[number] for number in numbers if number in tasks] for numbers in _SPLITS))


def _from_hub(subset: str) -> Iterator[tuple[str, dict[str, Any]]]:
    import datasets  # slow to import, and not needed for a file

    try:
        splits = datasets.load_dataset(HUB_ID, subset)
    except Exception as error:  # the hub's clients raise many kinds, with no common base
        raise InputError(
            f"Can't load {HUB_ID} from the hub ({type(error).__name__}). To use a copy on disk, add "
            "env.data=path/to/mbpp.jsonl."
        ) from error
    return ((f"{HUB_ID}, {split}", record) for split, records in splits.items() for record in records)


def _read_task(record: dict[str, Any]) -> Task:
    description = (record.get("text") or record["prompt"]).strip()
    if isinstance(record["test_list"], str):
        raise TypeError("test_list must be a list")
    tests = tuple(test.strip() for test in record["test_list"])
    return Task(
        task_id=f"mbpp/{int(record['task_id'])}",
        prompt=f"{description}\nYour code should pass this test:\n{tests[0]}",  # the only clue to the function's name
        tests=tests,
        reference=record["code"].replace("\r\n", "\n").rstrip(),
        setup="\n".join([*record.get("test_imports", []), record.get("test_setup_code", "")]).strip(),
        metadata={"description": description},
    )

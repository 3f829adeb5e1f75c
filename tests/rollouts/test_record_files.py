import json
import tracemalloc

import pytest

from anchordlm import InputError, Task
from anchordlm.policy.base import uncached
from anchordlm.rollouts import record_files


@pytest.mark.parametrize(
    ("characters", "seconds", "sizes"), [(9, 0.1, [64, 6]), (60_000, 6, [2, 30, 30, 8]), (9, 999, [64, *[1] * 6])]
)
def test_saves_follow_the_clock(tmp_path, monkeypatch, characters, seconds, sizes):
    chunks = []
    monkeypatch.setattr(record_files, "monotonic", lambda: sum(chunks) * seconds)

    def work(tasks):
        chunks.append(len(tasks))
        return [{"task_id": task.task_id, "flops": 0} for task in tasks]

    tasks = [Task(str(n), "x" * characters) for n in range(70)]
    record_files.fill_records(tmp_path / "saved.jsonl", tasks, "name", lambda: work)
    assert chunks == sizes


def large_records(tasks):
    return [{"task_id": task.task_id, "flops": 0, "payload": task.task_id.zfill(20_000)} for task in tasks]


def number_in(record):
    return int(record["payload"][-9:])


def test_only_a_chunk_of_records_is_held_while_they_are_made_loaded_or_added_to(tmp_path):
    tasks, path = [Task(str(n), "x") for n in range(800)], tmp_path / "saved.jsonl"
    tracemalloc.start()
    try:
        assert uncached("name", "", tasks, large_records, number_in) == list(range(800))
        for count in (700, 700, 800):
            numbers = record_files.fill_records(path, tasks[:count], "name", lambda: large_records, decode=number_in)
            assert numbers == list(range(count))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4


def test_other_tasks_records_are_kept_and_not_decoded_and_an_unfinished_line_is_made_again(tmp_path):
    tasks, path = [Task(str(n), "x") for n in range(3)], tmp_path / "saved.jsonl"
    path.write_text("\n".join(map(json.dumps, large_records(tasks)))[:-5])
    decoded = []
    record_files.fill_records(path, tasks[1:], "name", lambda: large_records, decode=decoded.append)
    assert decoded == large_records(tasks[1:])
    assert list(record_files.saved_records(path).values()) == large_records(tasks)
    path.write_text("{\n")
    with pytest.raises(InputError, match="is damaged"):
        record_files.saved_records(path)

import pytest

from anchordlm import Task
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

import datasets
import pytest

from anchordlm import InputError, load_env
from anchordlm.rewards.execution import run_all
from anchordlm.rewards.idle import do_nothing


@pytest.mark.parametrize(
    ("name", "sizes"), [("mbpp.jsonl", [374, 90, 500, 10]), ("sanitized-mbpp.json", [120, 43, 257, 7])]
)
def test_the_published_splits_and_their_references(public_data, name, sizes):
    splits = load_env("mbpp", data=str(public_data / "mbpp" / name))
    assert [len(tasks) for tasks in vars(splits).values()] == sizes
    assert set(run_all(splits.all, [task.reference for task in splits.all])) == {"passed"}
    assert "passed" not in run_all(splits.all, list(map(do_nothing, splits.all)))


def test_the_hubs_layout(monkeypatch):
    record = {"text": "Add one.", "code": "def inc(x):\r\n  return x + 1", "test_list": ["assert inc(1) == 2"]}
    ids = {"train": 601, "validation": 511, "test": 11, "prompt": 1}
    hub = {split: datasets.Dataset.from_list([{**record, "task_id": number}]) for split, number in ids.items()}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: {("google-research-datasets/mbpp", "full"): hub}[name])
    tasks = load_env("mbpp").all
    assert [task.task_id for task in tasks] == ["mbpp/601", "mbpp/511", "mbpp/11", "mbpp/1"]
    assert "assert inc(1) == 2" in tasks[0].prompt
    assert tasks[0].reference == "def inc(x):\n  return x + 1"
    with pytest.raises(InputError, match=r"env\.data="):
        load_env("mbpp", subset="sanitized")

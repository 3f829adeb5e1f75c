"""Rows come from a file, a folder or the hub, and a failure names its source."""

import gzip
import json

import datasets
import pytest

from anchordlm import InputError, load_env

from .rows import records, sizes, write


@pytest.mark.parametrize(
    ("env", "hub", "name"),
    [
        ("humaneval", ("openai/openai_humaneval", None), "humaneval/HumanEval.jsonl.gz"),
        ("mbpp_plus", ("evalplus/mbppplus", None), "mbppplus/MbppPlus-OriginFmt.jsonl.gz"),
        ("gsm8k", ("openai/gsm8k", "main"), "gsm8k/test.jsonl.gz"),
    ],
)
def test_the_hub_gives_the_same_tasks_as_the_file(public_data, tmp_path, monkeypatch, env, hub, name):
    with gzip.open(public_data / name, "rt") as file:
        lines = file.readlines()[:5]
    (tmp_path / "part.jsonl").write_text("".join(lines))
    splits = {"test": datasets.Dataset.from_list(list(map(json.loads, lines)))}
    monkeypatch.setattr(datasets, "load_dataset", lambda *asked: {hub: splits}[asked])
    assert load_env(env) == load_env(env, data=hub[0]) == load_env(env, data=str(tmp_path / "part.jsonl"))


def test_another_sets_file_is_refused_by_name(public_data):
    with pytest.raises(InputError, match=r"line 1 isn't a HumanEval record, with task_id, prompt"):
        load_env("humaneval", data=f"{public_data}/mbpp/mbpp.jsonl")


def test_the_parts_that_are_not_read_are_named(tmp_path, monkeypatch, caplog):
    parts = {"train_sft": records(0, 20), "test": records(20, 10), "eval": records(30, 10), "extra": records(40, 10)}
    for name, rows in parts.items():
        write(tmp_path / f"{name}.jsonl", rows)
    (tmp_path / "more").mkdir()
    write(tmp_path / "more/test.jsonl", records(50, 1))
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: parts)
    assert sizes(load_env("math", data=str(tmp_path))) == sizes(load_env("math", data="some/set")) == [20, 0, 10]
    assert "eval.jsonl, extra.jsonl, more/" in caplog.text and "some/set: eval, extra." in caplog.text


def test_one_split_in_two_formats_is_refused(tmp_path):
    write(tmp_path / "test.jsonl", records(0, 5))
    (tmp_path / "test.jsonl.gz").write_bytes(gzip.compress((tmp_path / "test.jsonl").read_bytes()))
    with pytest.raises(InputError, match="the same tasks twice"):
        load_env("math", data=str(tmp_path))


def test_a_failing_hub_set_gives_the_causes_own_words(monkeypatch):
    def refuse(*_):
        raise ValueError("Config name is missing. Pick one of ['main', 'socratic']")

    monkeypatch.setattr("datasets.load_dataset", refuse)
    with pytest.raises(InputError, match="Pick one of"):
        load_env("math", data="someone/set")

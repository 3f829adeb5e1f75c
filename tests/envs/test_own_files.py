"""Folders, tables and oversized files, as the envs for a user's own tasks read them."""

import gzip
import json
import tracemalloc

import datasets
import pytest

from anchordlm import Hole, InputError, load_env
from anchordlm.envs.user_tasks import read_prompts
from anchordlm.utils.files import read_rows


def records(first, count):
    return [{"prompt": f"What is {n} + 4?", "answer": n + 4} for n in range(first, first + count)]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def sizes(splits):
    return [len(splits.train), len(splits.validation), len(splits.test)]


@pytest.mark.parametrize(("name", "expected"), [("test", [0, 0, 50]), ("dev", [0, 50, 0]), ("train", [35, 5, 10])])
def test_only_training_data_is_dealt_out_of_a_folder_or_a_hub_set(name, expected, tmp_path, monkeypatch):
    write(tmp_path / f"{name}.jsonl", records(0, 50))
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: {name: records(0, 50)})
    assert sizes(load_env("math", data=str(tmp_path))) == sizes(load_env("math", data="some/set")) == expected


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


@pytest.mark.parametrize(
    ("table", "hole"),
    [
        ("prompt\n    y = <hole>\n", Hole("    y = ", "")),
        ("id,prompt\n1, y = <hole> \n", Hole(" y = ", " ")),
        ("id, prompt\n1,     y = <hole>\n", Hole("    y = ", "")),
        ('id,prompt\n1, "    y = <hole>, 2\n"\n', Hole("    y = ", ", 2\n")),
        ("prompt, id\n    y = <hole>, 1\n", Hole("    y = ", "")),
        ("prefix,suffix\n    ,= 1\n", Hole("    ", "= 1")),
        ('prefix;suffix\n"\t";"\n"\nx;y\n', Hole("x", "y")),
        ("prefix,suffix\nx =, \n", Hole("x =", " ")),
        ("prompt,suffix\n x, is\n", Hole(" x", " is")),
        ("prefix, suffix\nIt was,  today\n", Hole("It was", " today")),
    ],
)
def test_a_holes_spaces_are_kept_as_typed(table, hole, tmp_path):
    (tmp_path / "tasks.csv").write_text(table)
    assert [task.hole for task in load_env("text", data=str(tmp_path / "tasks.csv")).all] == [hole]
    assert [prompt for _, prompt, _ in read_prompts(str(tmp_path / "tasks.csv"))] == [hole]


def test_a_hole_keeps_its_spaces_under_other_headings(tmp_path):
    (tmp_path / "tasks.csv").write_text("Before,After,Fill,mood\n  , today, fine, glad\n")
    fields = {"prefix": "Before", "suffix": "After", "reference": "Fill"}
    (task,) = load_env("text", data=str(tmp_path / "tasks.csv"), fields=fields).all
    assert (task.hole, task.reference, task.metadata) == (Hole("  ", " today"), " fine", {"mood": "glad"})


@pytest.mark.parametrize(
    ("table", "completion"),
    [
        ("task_id,completion\n1,    return x\n", "    return x"),
        ("task_id,completion\n1, x\n", "x"),
        ("task_id,   completion\n1,         x\n", "x"),
    ],
)
def test_an_indent_is_kept_and_padding_is_not(table, completion, tmp_path):
    (tmp_path / "samples.csv").write_text(table)
    assert next(read_rows(str(tmp_path / "samples.csv"), ["task_id"])).fields["completion"] == completion


@pytest.mark.parametrize(
    "field", ["answer", "constraints", "split", "task_id", "x" * 400_000], ids=lambda name: name[:12]
)
@pytest.mark.parametrize("cell", ["use " * 100_000, "1\n" * 200_000], ids=["words", "lines"])
def test_a_huge_bad_cell_gets_a_short_message(field, cell, tmp_path):
    write(tmp_path / "tasks.jsonl", [{"prompt": "p", "answer": "1", field: cell}] * 2)
    with pytest.raises(InputError) as caught:
        load_env("math", data=str(tmp_path / "tasks.jsonl"), fields={"prompt": "text"} if len(field) > 99 else {})
    assert len(str(caught.value)) < 1000


@pytest.mark.parametrize("name", ["tasks.jsonl", "tasks.csv", "tasks.jsonl.gz"])
def test_a_line_past_the_limit_is_refused_without_being_held(name, tmp_path):
    line = b"x" * 40_000_000
    (tmp_path / name).write_bytes(gzip.compress(line, 1) if name.endswith(".gz") else line)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="holds over 30,000,000 characters"):
            list(read_rows(str(tmp_path / name), limit=30_000_000))
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("env", ["text", "math"])
def test_a_rows_system_prompt_opens_its_chat(env, tmp_path):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 2 + 2?"}]
    rows = [
        {"prompt": "What is 2 + 2?", "system": "Be brief."},
        {"messages": chat[1:], "system_prompt": "Be brief."},
        {"prompt": chat, "system": "Be brief."},
        {"prompt": chat, "system": ""},
    ]
    write(tmp_path / "tasks.jsonl", [row | {"answer": 4} for row in rows])
    assert [task.prompt for task in load_env(env, data=str(tmp_path / "tasks.jsonl")).all] == [chat] * 4
    for row in ({"prompt": chat, "system": "Be long."}, {"prompt": "It is<hole>.", "system": "Be brief."}):
        write(tmp_path / "tasks.jsonl", [row | {"answer": 4}])
        with pytest.raises(InputError, match=r"line 1: .* system"):
            load_env(env, data=str(tmp_path / "tasks.jsonl"))


@pytest.mark.parametrize(
    ("shared", "expected"),
    [({}, [14, 2, 4]), ({"reference": "All of them."}, [0, 0, 20]), ({"problem": 1}, [0, 0, 20])],
)
def test_one_prompt_with_other_constraints_is_dealt_as_distinct_tasks(shared, expected, tmp_path):
    rows = [{"prompt": "Write a line.", "constraints": f"use phrase word{n}"} | shared for n in range(20)]
    write(tmp_path / "tasks.jsonl", rows)
    assert sizes(load_env("text", data=str(tmp_path / "tasks.jsonl"))) == expected

"""Folders, tables, system prompts and splits, as the envs for a user's own tasks read them."""

from dataclasses import replace

import datasets
import pytest

from anchordlm import Hole, InputError, load_env
from anchordlm.envs.user_tasks import read_prompts

from .rows import records, sizes, write


@pytest.mark.parametrize(("name", "expected"), [("test", [0, 0, 50]), ("dev", [0, 50, 0]), ("train", [35, 5, 10])])
def test_only_training_data_is_dealt_out_of_a_folder_or_a_hub_set(name, expected, tmp_path, monkeypatch):
    write(tmp_path / f"{name}.jsonl", records(0, 50))
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: {name: records(0, 50)})
    assert sizes(load_env("math", data=str(tmp_path))) == sizes(load_env("math", data="some/set")) == expected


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
    "field", ["answer", "constraints", "split", "task_id", "x" * 400_000], ids=lambda name: name[:12]
)
@pytest.mark.parametrize("cell", ["use " * 100_000, "1\n" * 200_000], ids=["words", "lines"])
def test_a_huge_bad_cell_gets_a_short_message(field, cell, tmp_path):
    write(tmp_path / "tasks.jsonl", [{"prompt": "p", "answer": "1", field: cell}] * 2)
    with pytest.raises(InputError) as caught:
        load_env("math", data=str(tmp_path / "tasks.jsonl"), fields={"prompt": "text"} if len(field) > 99 else {})
    assert len(str(caught.value)) < 1000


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


def test_a_task_knows_whether_its_id_is_only_its_rows_number(tmp_path):
    write(tmp_path / "tasks.jsonl", [{"prompt": "a"}, {"prompt": "b", "task_id": 1}])
    first, second = sorted(load_env("text", data=str(tmp_path / "tasks.jsonl")).all, key=lambda task: task.task_id)
    assert [task.is_named_by_row for task in (first, second, replace(first, task_id="0:3"))] == [True, False, False]

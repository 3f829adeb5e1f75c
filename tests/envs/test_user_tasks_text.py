import csv
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from anchordlm import Hole, InputError, load_env

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is 2 + 2?"}]
VERL = {"data_source": "mine", "prompt": CHAT, "reward_model": {"ground_truth": "4"}, "extra_info": {"index": 7}}


@pytest.fixture
def load(tmp_path):
    def read(records, form="jsonl", env="text", **options):
        path = tmp_path / f"tasks.{form}"
        if form == "parquet":
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
        elif form == "csv":
            with path.open("w", newline="") as file:
                csv.writer(file).writerows([records[0], *(record.values() for record in records)])
        else:
            path.write_text("".join(json.dumps(record) + "\n" for record in records))
        return load_env(env, data=str(path), **options)

    return read


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
def test_prompts_and_holes_read_alike_in_every_form(load, form):
    (task,) = load([{"prompt": CHAT, "tone": "dry"}], form).all
    assert (task.prompt, task.metadata, task.has_verdict, task.is_code) == (CHAT, {"tone": "dry"}, False, False)
    for record in ({"prompt": "In<hole> we live"}, {"prefix": "In", "suffix": " we live"}):
        assert load([record | {"length": 2}], form).all[0].hole == Hole("In", " we live", 2)


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet"])
def test_verls_layout_loads_as_it_is_and_by_dotted_paths(load, form):
    (task,) = load([VERL], form, "math").all
    assert (task.prompt, task.answer) == (CHAT, "4")
    fields = {"task_id": "extra_info.index", "prompt": "prompt.-1.content", "answer": "reward_model.ground_truth"}
    (task,) = load([VERL], form, "math", fields=fields).all
    assert (task.task_id, task.prompt, task.answer) == ("7", CHAT[1]["content"], "4")


def test_trls_layouts_load(load):
    reply = {"role": "assistant", "content": "Four."}
    for task in (
        *load([{"messages": [*CHAT, reply]}]).all,
        *load([{"prompt": CHAT, "completion": [reply]}], fields={"reference": "completion"}).all,
    ):
        assert (task.prompt, task.reference) == (CHAT, "Four.")
    assert load([{"prompt": CHAT, "answer": 4}], env="math").all[0].answer == "4"


def test_a_text_file_and_a_hub_set_are_dealt_alike(tmp_path, monkeypatch):
    prompts = [f"Line {number}" for number in range(10)]
    (tmp_path / "p.txt").write_bytes(("\ufeff" + "\r\n\r\n".join(prompts)).encode())
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: {"train": [{"text": prompt} for prompt in prompts]})
    splits = load_env("text", data=str(tmp_path / "p.txt"))
    assert splits == load_env("text", data="someone/lines", fields={"prompt": "text"})
    assert sorted(task.prompt for task in splits.all) == prompts and len(splits.test) == 2


def test_the_prompts_of_one_problem_share_a_split(load):
    splits = load([{"prompt": f"p{number}", "problem": number // 4} for number in range(40)])
    assert [len(tasks) for tasks in (splits.train, splits.validation, splits.test)] == [28, 4, 8]
    assert not {task.problem for task in splits.train} & {task.problem for task in splits.test}


@pytest.mark.parametrize(
    ("record", "fields", "message"),
    [
        ({"text": "a"}, {}, "Missing key 'prompt'.*The fields are text; env.fields"),
        ({"prompt": "a<hole>b<hole>"}, {}, "line 1: The text may have one <hole>"),
        ({"prompt": "a<hole>", "suffix": "b"}, {}, "in one way"),
        ({"prompt": "a<hole>", "length": 0}, {}, "length: should be greater than 0"),
        ({"prompt": "[{'role': 'user'} {'role': 'user'}]"}, {}, "isn't a valid list"),
        ({"prompt": [{"role": "user"}]}, {}, "must look like"),
        (VERL, {"prompt": "extra_info.indx"}, "Did you mean 'extra_info.index'"),
    ],
)
def test_bad_records_name_their_line_and_the_fix(load, record, fields, message):
    with pytest.raises(InputError, match=message):
        load([record], fields=fields)


def test_fields_map_the_problem_and_the_length_and_a_mistyped_path_is_named(load):
    records = [{"prompt": "a<hole>", "info": {"topic": "x", "size": 3, "gold": "b"}}]
    (task,) = load(records, fields={"problem": "info.topic", "length": "info.size"}).all
    assert (task.problem, task.hole.length) == ("x", 3)
    with pytest.raises(InputError, match=r"Did you mean 'info\.gold'"):
        load(records, fields={"reference": "info.glod"})

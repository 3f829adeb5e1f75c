import gzip
import json

import pytest

from anchordlm import Constraint, InputError, load_env

RECORDS = [
    {"task_id": number, "prompt": f"Gïve\u2028{number}.", "tests": [f"assert f() == {number}"], "level": "easy"}
    for number in range(20)
]


def lines(records):
    return "\n".join(json.dumps(record, ensure_ascii=False) for record in records) + "\n"


def load(tmp_path, content, name="tasks.jsonl", **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_env("code", data=str(tmp_path / name), **options)


def test_tasks_are_dealt_into_splits_and_keep_their_extra_fields(tmp_path):
    splits = load(tmp_path, lines(RECORDS), cpu_seconds=2)
    assert [len(tasks) for tasks in vars(splits).values()] == [14, 2, 4]
    assert (splits.test[0].metadata, splits.test[0].cpu_seconds) == ({"level": "easy"}, 2)


def test_a_repeated_prompt_stays_in_one_split(tmp_path):
    splits = load(tmp_path, lines(RECORDS + [{**record, "task_id": f"again{record['task_id']}"} for record in RECORDS]))
    assert not {task.prompt for task in splits.train} & {task.prompt for task in splits.test}


def test_named_splits_and_constraints(tmp_path):
    records = [{**RECORDS[0], "split": "Test", "constraints": "avoid call sum"}, {**RECORDS[1], "split": "train"}]
    splits = load(tmp_path, lines(records))
    assert (splits.test[0].constraints, splits.train[0].task_id) == ((Constraint("avoid", "call", "sum"),), "1")


def test_files_as_people_save_them_read_the_same(tmp_path):
    clean = load(tmp_path, lines(RECORDS))
    for content in [
        "\ufeff" + lines(RECORDS).replace("\n", "\r\n\r\n"),
        json.dumps(RECORDS, indent=2),
        lines(reversed(RECORDS)),
        lines({key.upper(): value for key, value in record.items()} for record in RECORDS),
        lines({**record, "tests": record["tests"][0], "reference": None} for record in RECORDS),
    ]:
        assert load(tmp_path, content) == clean
    assert load(tmp_path, gzip.compress(lines(RECORDS).encode()), "tasks.jsonl.gz") == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no tasks"),
        ("My tasks\n" + lines(RECORDS), "line 1: not valid JSON"),
        (lines(RECORDS).encode("utf-16"), "isn't UTF-8"),
        ("[" * 100_000, "nested too deeply"),
        ("[1]", "record 1: expected an object"),
        (lines([*RECORDS, RECORDS[0]]), "'0' is used twice"),
        (lines([RECORDS[0], {"task_id": "a", "prompt": "p"}]), "line 2: Missing key 'tests'"),
        (lines([{**RECORDS[0], "refrence": "x"}]), "Did you mean 'reference'"),
        (lines([{**RECORDS[0], "tests": []}]), "at least 1 item"),
        (lines([{**RECORDS[0], "tests": ["assert f( == 1"]}]), "isn't valid Python"),
        (lines([{**RECORDS[0], "tests": ["f() == 1"]}]), "asserts nothing"),
        (lines([{**RECORDS[0], "split": "test"}, RECORDS[1]]), "task 1 has no split"),
        (lines([{**RECORDS[0], "reference": "x = 2 \N{EN DASH} 1"}]), "reference isn't valid Python"),
        (lines([{**RECORDS[0], "tests": ["f()"]}]), "asserts nothing"),
        (lines([{**RECORDS[0], "tests": ["def test_f():\n    assert f()"]}]), "define test_f but never call it"),
        (lines([{**RECORDS[0], "tests": ["assert(f() == 1, 'no')"]}]), "always true"),
        (lines(RECORDS[:2]), "leave none to train on"),
    ],
    ids=range(17),
)
def test_bad_files_name_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content)

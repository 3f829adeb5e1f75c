import csv
import gzip
import io
import json

import pyarrow.parquet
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
    assert [len(tasks) for tasks in vars(splits).values()] == [14, 2, 4, 0]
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
        (lines([RECORDS[0], {"task_id": "a", "prompt": "p"}]), "line 2 has no tests"),
        (lines([{**RECORDS[0], "refrence": "x"}]), "Did you mean 'reference'"),
        (lines([{**RECORDS[0], "tests": []}]), "line 1 has no tests"),
        (lines([{**RECORDS[0], "tests": ["assert f( == 1"]}]), "isn't valid Python"),
        (lines([{**RECORDS[0], "tests": ["f() == 1"]}]), "asserts nothing"),
        (lines([{**RECORDS[0], "split": "test"}, RECORDS[1]]), "task 1 has no split"),
        (lines([{**RECORDS[0], "reference": "x = 2 \N{EN DASH} 1"}]), "reference isn't valid Python"),
        (lines([{**RECORDS[0], "tests": ["assert f\nunittest.main()"]}]), "would find no test"),
        (lines([{**RECORDS[0], "tests": ["f()"]}]), "asserts nothing"),
        (lines([{**RECORDS[0], "tests": ["def check():\n    assert f()"]}]), "define check but never call it"),
        (lines([{**RECORDS[0], "tests": ["assert(f() == 1, 'no')"]}]), "always true"),
    ],
    ids=range(17),
)
def test_bad_files_name_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content)


def table(records, separator=",", cell=json.dumps):
    text = io.StringIO()
    rows = ([cell(value) if isinstance(value, list) else value for value in record.values()] for record in records)
    csv.writer(text, delimiter=separator).writerows([list(records[0]), *rows])
    return text.getvalue()


def test_tables_read_as_json_does(tmp_path):
    clean = load(tmp_path, lines(RECORDS))
    for content in [
        table(RECORDS),
        table(RECORDS, "\t", repr),
        table(RECORDS, cell="\n".join),
        "\ufeffMy tasks, all of them\n\n" + table(RECORDS, ";").replace("task_id", "Task ID") + ";;;\n",
    ]:
        assert load(tmp_path, content, "tasks.CSV") == clean
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "tasks.parquet")
    assert load_env("code", data=str(tmp_path / "tasks.parquet")) == clean


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "a,b\n1,2", "no header row"),
        ("t.csv", "prompt,tests\nAdd 1, 2,assert f()", "line 2 has 3 cells under 2 headings"),
        ("t.csv", "prompt,tests,Prompt\n", "two columns called prompt"),
        ("t.csv", 'prompt,tests\n"open,assert f()\nb,assert g()', "unexpected end of data"),
        ("t.parquet", "prompt", "isn't a Parquet file"),
        ("t.xlsx", "PK", "Save its sheet as CSV"),
    ],
)
def test_bad_tables_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, content, name)


def test_a_field_mapping(tmp_path):
    theirs = [
        {"Id": each["task_id"], "Question": each["prompt"], "checks": each["tests"], "level": "easy"}
        for each in RECORDS
    ]
    fields = {"task_id": "Id", "prompt": "Question", "tests": "checks"}
    assert load(tmp_path, table(theirs), "t.csv", fields=fields) == load(tmp_path, lines(RECORDS))
    with pytest.raises(InputError, match=r"The fields are id, question, checks, level; env\.fields maps them"):
        load(tmp_path, lines(theirs))
    with pytest.raises(InputError, match="Did you mean 'prompt'"):
        load(tmp_path, lines(theirs), fields={"promt": "question"})


def test_a_folder_names_the_splits(tmp_path):
    (tmp_path / "my_test.jsonl").write_text(lines(RECORDS[:3]))
    (tmp_path / "train.csv").write_text(table(RECORDS[3:]))
    assert [len(tasks) for tasks in vars(load_env("code", data=str(tmp_path))).values()] == [17, 0, 3, 0]

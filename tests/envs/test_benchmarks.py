"""The code benchmarks, on their publishers' files and on stand-ins with the hub's layout."""

import base64
import gzip
import json
import pickle
import zlib
from datetime import date

import datasets
import huggingface_hub
import pytest

from anchordlm import InputError, load_env
from anchordlm.rewards import run_all, run_tests, share_passed
from anchordlm.rewards.idle import do_nothing

PLUS = {"humaneval_plus": "humanevalplus/HumanEvalPlus", "mbpp_plus": "mbppplus/MbppPlus"}
SLOW = {15, 36, 59, 83, 94, 130, 139}, {84, 123, 255, 271, 300, 389, 392, 583, 589, 592, 599, 603}  # over a second


def failing(tasks):
    statuses = run_all(tasks, [task.reference for task in tasks])
    return [task.task_id for task, status in zip(tasks, statuses, strict=True) if status != "passed"]


def number(task):
    return int(task.task_id.partition("/")[2])


@pytest.fixture(scope="module")
def plus(public_data):
    forms = {"publisher": "", "hub": "-OriginFmt"}
    return {
        (env, form): {number(task): task for task in load_env(env, data=f"{public_data}/{name}{ending}.jsonl.gz").test}
        for env, name in PLUS.items()
        for form, ending in forms.items()
    }


@pytest.mark.parametrize(
    ("env", "name", "instruct"),
    [("humaneval", "humaneval/HumanEval", True), ("humaneval_x", "humaneval_x/humaneval_python", False)],
)
def test_humaneval(public_data, env, name, instruct):
    tasks = load_env(env, data=f"{public_data}/{name}.jsonl.gz", instruct=instruct).test
    assert (len(tasks), failing(tasks)) == (164, [])
    assert "passed" not in run_all(tasks, list(map(do_nothing, tasks)))
    assert share_passed(tasks[:1], [[]], ["    return True"]) == [4 / 7]
    assert run_tests(tasks[38], "encode_cyclic = decode_cyclic = str") == "wrong_answer", "the tests keep the helper"


@pytest.mark.parametrize(("env", "count", "slow"), [("humaneval_plus", 164, SLOW[0]), ("mbpp_plus", 378, SLOW[1])])
def test_evalplus_in_both_layouts(plus, env, count, slow):
    def inputs(task):
        return {repr(list(pickle.loads(each))) for each in pickle.loads(zlib.decompress(task.cases.inputs))}

    native, hub = plus[env, "publisher"], plus[env, "hub"]
    assert len(native) == len(hub) == count
    # Those two differ only in the sign of a complex zero.
    assert {key for key in native if inputs(native[key]) != inputs(hub[key])} <= {124, 252}
    tasks = [task for key, task in hub.items() if key not in slow]
    assert failing(tasks) == []
    assert "passed" not in run_all(tasks, list(map(do_nothing, tasks)))


@pytest.mark.parametrize("form", ["publisher", "hub"])
def test_mbpp_pluss_special_rules(plus, form):
    replies = [
        (2, "def similar_elements(a, b): return [x for x in b if x in a]", "passed"),
        (2, "def similar_elements(a, b): return (4, 5)", "wrong_answer"),
        (232, "def larg_nnum(xs, n): return sorted(xs)[::-1][:n][::-1]", "passed"),
        (232, "def larg_nnum(xs, n): return list(set(sorted(xs)[::-1][:n]))", "wrong_answer"),
        (737, "def check_str(text): return None", "wrong_answer"),
        (787, "def text_match_three(text): return 'abbb' in text", "passed"),
        (581, "def surface_Area(b, h): return round(b * b + 2 * b * (b * b / 4 + h * h) ** 0.5)", "passed"),
        (
            558,
            "def digit_distance_nums(a, b):\n    n = len(str(max(a, b)))\n"
            "    return sum(abs(int(x) - int(y)) for x, y in zip(str(a).zfill(n), str(b).zfill(n)))",
            "passed",
        ),
    ]
    assert [(key, text, run_tests(plus["mbpp_plus", form][key], text)) for key, text, _ in replies] == replies


@pytest.mark.parametrize(("name", "count"), [("js", 164), ("cpp", 161), ("java", 164), ("go", 164), ("rust", 163)])
def test_humaneval_x(public_data, name, count):
    try:
        tasks = load_env("humaneval_x", data=f"{public_data}/humaneval_x/humaneval_{name}.jsonl.gz").test
    except InputError as error:
        assert "isn't on the PATH" in str(error)
        pytest.skip(str(error))
    assert len(tasks) >= count
    assert "Rust/32" not in [task.task_id for task in tasks]
    assert failing([task for task in tasks if number(task) in (10, 38, 53)]) == []
    assert run_tests(tasks[23], "return 0; }") == "wrong_answer", "libc has a strlen too"


def test_livecodebench(public_data):
    public = f"{public_data}/livecodebench/sample_public_tests.jsonl"
    with pytest.raises(InputError, match=r"no private_test_cases.*public_tests_only"):
        load_env("livecodebench", data=public)
    tasks = {task.task_id: task for task in load_env("livecodebench", data=public, public_tests_only=True).test}
    whole = load_env("livecodebench", data=f"{public_data}/livecodebench/one_hub_format_record.assembled.jsonl").test[0]
    script = "for _ in range(int(input())):\n    print('NO' if input() in ('bca', 'cab') else 'YES')"
    body = "return sum(int(each[11:13]) > 60 for each in details)"
    method = f"```python\nclass Solution:\n    def countSeniors(self, details: List[str]) -> int:\n        {body}\n```"
    assert (len(tasks), whole.cases.count) == (39, 5)
    assert run_all([whole, tasks["2727"], tasks["2727"]], [script, body, method]) == ["passed"] * 3
    assert run_tests(whole, "print('YES\\nYES\\nYES\\nNO\\nNO\\nYES')") == "wrong_answer"
    assert "passed" not in run_all(list(tasks.values()), list(map(do_nothing, tasks.values())))


def test_livecodebench_from_the_hub_by_date_and_with_no_code_in_its_pickles(tmp_path, monkeypatch):
    def write(private):
        record = {
            "question_content": "Echo.",
            "public_test_cases": '[{"input": "1", "output": "1", "testtype": "stdin"}]',
        }
        record["private_test_cases"] = base64.b64encode(zlib.compress(pickle.dumps(private))).decode()
        for name, day in (("test.jsonl", "2023-08-21T00:00:00"), ("test2.jsonl", "2024-04-01T00:00:00")):
            (tmp_path / name).write_text(json.dumps({**record, "question_id": name, "contest_date": day}))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo, name, repo_type: str(tmp_path / name))
    write("[]")
    assert [task.task_id for task in load_env("livecodebench", release=2, since=date(2024, 4, 1)).test] == [
        "test2.jsonl"
    ]
    write(print)
    with pytest.raises(InputError, match="pickle of plain text"):
        load_env("livecodebench", release=1)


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

import json
import subprocess
import sys
from dataclasses import replace
from itertools import combinations
from statistics import fmean

import pytest
from typer.testing import CliRunner

from anchordlm import Constraint, InputError, load_env
from anchordlm.cli import app
from anchordlm.rewards import Status, Verdict
from anchordlm.workflows.score import Score, read_samples, score, summarize_groups

TASKS = [{"task_id": f"Set/{n}", "prompt": f"Give {n}.", "tests": [f"assert f() == {n}"]} for n in range(3)]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def test_json_lines_come_in_order_and_torch_is_not_imported(tmp_path):
    samples = [
        {"task_id": "Set/1", "completion": "```python\ndef f(): return 1\n```"},
        {"task_id": 0, "solution": "def f(): return 1"},
        {"task_id": "set/1", "completion": ""},
    ]
    arguments = [write(tmp_path / "s.jsonl", samples), "--env", "code", "--data", write(tmp_path / "t.jsonl", TASKS)]
    command = [sys.executable, "-X", "importtime", "-m", "anchordlm", "score", *arguments, "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    lines = [list(json.loads(line).values())[:3] for line in result.stdout.splitlines()]
    assert lines == [["Set/1", True, "passed"], [0, False, "wrong_answer"], ["set/1", False, "syntax_error"]]
    assert " torch\n" not in result.stderr


def test_pass_at_k_is_the_share_of_subsets_with_a_pass(tmp_path):
    outcomes = {0: [1, 0, 0, 0, 1], 1: [0, 0, 0], 2: [1, 1, 0, 1]}
    records = [
        {"task_id": n, "solution": f"f = lambda: {n if right else -1}"} for n in outcomes for right in outcomes[n]
    ]
    splits = load_env("code", data=write(tmp_path / "t.jsonl", TASKS))
    scores = list(score(read_samples(write(tmp_path / "s.jsonl", records), splits)))
    expected = {k: fmean(fmean(map(any, combinations(each, k))) for each in outcomes.values()) for k in (1, 2, 3)}
    assert summarize_groups(scores, [1, 2, 3, 4])[""].pass_at_k == pytest.approx(expected)
    constrained = replace(scores[0].sample.task, constraints=(Constraint.parse("max words 3"),))
    fault = Score(replace(scores[0].sample, task=constrained), Verdict(Status.GRADER_FAULT), True)
    summary = summarize_groups([*scores, fault], [1])[""]
    assert (summary.success, summary.pass_at_k[1]) == pytest.approx((expected[1], expected[1]))


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([], "holds no samples"),
        ([{"completion": "x"}], "line 1 has no task_id"),
        ([{"task_id": "Set/7", "completion": "x"}], "no task 'Set/7'"),
        ([{"task_id": "Set/1", "completion": ["x"]}], "needs a `completion` or a `solution`"),
    ],
)
def test_bad_samples_name_the_cause(tmp_path, records, message):
    with pytest.raises(InputError, match=message):
        read_samples(write(tmp_path / "s.jsonl", records), load_env("code", data=write(tmp_path / "t.jsonl", TASKS)))


def test_a_runs_rollouts_are_regraded_by_arm(finished_run):
    arguments = [
        "score",
        str(finished_run / "rollouts.jsonl"),
        "--env",
        "generated",
        "train=3",
        "validation=4",
        "test=6",
    ]
    output = CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    assert " policy: 6 samples of 6 tasks\n  pass@1" in output


RIGHT, WRONG = "def f(): return 1", "I do not know."


@pytest.mark.parametrize(
    ("fields", "named", "outcome"),
    [
        ({"solution": RIGHT, "completion": WRONG}, None, "both a `solution` and a `completion`"),
        ({"solution": RIGHT, "completion": ""}, None, "both a `solution` and a `completion`"),
        ({"solution": RIGHT, "Response": WRONG}, None, "--field response"),
        ({"text": RIGHT, "output": WRONG}, None, "--field output"),
        ({"solution": RIGHT, "completion": WRONG}, "completion", False),
        ({"solution": WRONG, "Model Answer": RIGHT}, "model answer", True),
        ({"solution": RIGHT}, "reply", "needs a `reply`"),
        ({"solution": " ", "completion": RIGHT}, None, True),
        ({"solution": RIGHT, "completion": RIGHT}, None, True),
        ({"text": "Give 1.", "completion": RIGHT}, None, True),
    ],
)
def test_two_fields_that_could_be_the_reply_are_never_guessed_between(tmp_path, fields, named, outcome):
    splits = load_env("code", data=write(tmp_path / "t.jsonl", TASKS))
    path = write(tmp_path / "s.jsonl", [{"task_id": "Set/1", **fields}])
    if isinstance(outcome, str):
        with pytest.raises(InputError, match=outcome):
            read_samples(path, splits, named)
    else:
        assert next(score(read_samples(path, splits, named))).passed is outcome


@pytest.mark.parametrize("column", ["id", "ID", "problem_id", "Nr"])
def test_samples_that_may_go_by_an_id_column_are_not_graded_against_the_next_row(tmp_path, column):
    (tmp_path / "t.csv").write_text(f"{column},prompt,answer\n1,a,10\n2,b,20\n3,c,30\n")
    path = write(tmp_path / "s.jsonl", [{"task_id": 1, "completion": "10"}, {"id": 2, "completion": "20"}])
    with pytest.raises(InputError, match=f"env.fields.task_id={column.lower()}"):
        read_samples(path, load_env("math", data=str(tmp_path / "t.csv")))
    splits = load_env("math", data=str(tmp_path / "t.csv"), fields={"task_id": column})
    assert [each.passed for each in score(read_samples(path, splits))] == [True, True]


@pytest.mark.parametrize(
    ("added", "rival"),
    [([{"pred": WRONG}] * 2, "pred"), ([{"completion": None}, {"solution": "", "completion": WRONG}], "completion")],
)
def test_a_benchmarks_own_solution_is_not_graded_for_a_reply_beside_it(tmp_path, added, rival):
    rows = [{"task_id": n, "prompt": f"Give {n}.", "solution": f"So \\boxed{{{n}}}", "answer": n} for n in range(2)]
    splits = load_env("math", data=write(tmp_path / "t.jsonl", rows))
    path = write(tmp_path / "s.jsonl", [row | more for row, more in zip(rows, added, strict=True)])
    with pytest.raises(InputError, match=f"--field {rival}"):
        read_samples(path, splits)
    assert [each.passed for each in score(read_samples(path, splits, rival))] == [False, False]
    assert all(each.passed for each in score(read_samples(str(tmp_path / "t.jsonl"), splits)))

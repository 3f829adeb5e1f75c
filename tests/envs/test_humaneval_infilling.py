import json

import pytest

from anchordlm import Hole, load_env
from anchordlm.rewards.execution import run_all

RECORD = {
    "task_id": "SingleLineInfilling/HumanEval/7/L0",
    "entry_point": "f",
    "prompt": "def f(x):\n",
    "canonical_solution": "    y = g(x)\n",
    "suffix": "    return y\n\ndef g(x):\n    return x + 1\n",
    "test": "def check(candidate):\n    assert candidate(1) == 2\n",
}


@pytest.mark.parametrize(("option", "length"), [("unknown", "auto"), ("known", None), ([2, 9], (2, 9))])
def test_the_tests_run_on_the_filling_and_not_on_the_reference(tmp_path, option, length):
    (tmp_path / "holes.jsonl").write_text(json.dumps(RECORD))
    (task,) = load_env("humaneval_infilling", data=str(tmp_path / "holes.jsonl"), length=option).test
    assert (task.hole, task.problem) == (Hole(RECORD["prompt"], "\n" + RECORD["suffix"], length), "humaneval/7")
    assert run_all([task] * 2, [task.reference, "    y = 0"]) == ["passed", "wrong_answer"]


@pytest.mark.parametrize(("name", "count"), [("SingleLineInfilling", 1033), ("RandomSpanInfillingLight", 164)])
def test_the_published_references_pass(public_data, name, count):
    tasks = load_env(
        "humaneval_infilling", data=str(public_data / f"humaneval_infilling/HumanEval-{name}.jsonl.gz")
    ).test
    assert (len(tasks), len({task.problem for task in tasks})) == (count, 164)
    assert set(run_all(tasks[::5], [task.reference for task in tasks[::5]])) == {"passed"}

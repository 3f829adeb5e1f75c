"""HumanEval and the sets that are made from it, on their publishers' files."""

import gzip
import json
import pickle
from itertools import islice

import pytest

from anchordlm import Hole, InputError, load_env
from anchordlm.rewards import run_all, run_tests, share_passed
from anchordlm.rewards.programs import do_nothing

WITH_HELPERS = (10, 32, 38, 50)  # their prompts define a second function, which the answer or the tests call
SLOW = (15, 36, 59, 83, 94, 130, 139)  # HumanEval+ tasks whose references take over a second on all their inputs


def failing(tasks):
    statuses = run_all(tasks, [task.reference for task in tasks])
    return [task.task_id for task, status in zip(tasks, statuses, strict=True) if status != "passed"]


def number(task):
    return int(task.task_id.partition("/")[2])


def part_of(path, numbers, folder):
    """Copy the tasks with these numbers from a published file, which has task N on line N."""
    with gzip.open(path, "rt") as file:
        lines = [line for row, line in enumerate(islice(file, max(numbers) + 1)) if row in numbers]
    (folder / path.stem).write_text("".join(lines))
    return str(folder / path.stem)


@pytest.mark.parametrize(
    ("env", "name", "instruct"),
    [("humaneval", "humaneval/HumanEval", True), ("humaneval_x", "humaneval_x/humaneval_python", False)],
)
def test_humaneval(public_data, env, name, instruct):
    tasks = load_env(env, data=f"{public_data}/{name}.jsonl.gz", instruct=instruct).test
    some = tasks if env == "humaneval" else tasks[::4] + [tasks[row] for row in WITH_HELPERS]
    assert (len(tasks), failing(some)) == (164, [])
    assert "passed" not in run_all(some, list(map(do_nothing, some)))
    assert share_passed(tasks[:1], [[]], ["    return True"]) == [4 / 7]
    assert run_tests(tasks[38], "encode_cyclic = decode_cyclic = str") == "wrong_answer", "the tests keep the helper"


def test_humaneval_plus_in_both_layouts(public_data, tmp_path):
    def inputs(task):
        return {repr(list(pickle.loads(each))) for each in task.cases.pickles()}

    # 32 has a rule of its own, 2, 4, 20 and 21 return floats, and 7 and 18 have the word inf or nan in a string.
    numbers = {0, 2, 4, 7, 12, 18, 20, 21, 22, *WITH_HELPERS}
    native, hub = (
        load_env("humaneval_plus", data=part_of(public_data / f"humanevalplus/{name}.jsonl.gz", numbers, tmp_path)).test
        for name in ("HumanEvalPlus", "HumanEvalPlus-OriginFmt")
    )
    assert set(map(number, hub)) == numbers and list(map(inputs, native)) == list(map(inputs, hub))
    assert failing(hub) == []
    assert "passed" not in run_all(hub, list(map(do_nothing, hub)))


def test_every_task_of_humaneval_plus_loads_and_passes_on_the_publishers_smaller_inputs(public_data):
    whole, mini = (
        load_env("humaneval_plus", data=f"{public_data}/humanevalplus/{name}.jsonl.gz").test
        for name in ("HumanEvalPlus", "HumanEvalPlus-Mini")
    )
    assert list(map(number, whole)) == list(map(number, mini)) == list(range(164))
    assert [(number(task), task.cases.tolerance) for task in whole if task.cases.rule] == [(32, 1e-4)]
    assert failing([task for task in mini if number(task) not in SLOW]) == []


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
    with_helpers = {f"humaneval/{row}" for row in WITH_HELPERS}
    assert failing([task for row, task in enumerate(tasks) if row % 25 == 0 or task.problem in with_helpers]) == []


def test_humaneval_plus_forgives_rounding_where_a_task_states_no_tolerance(tmp_path):
    record = {"task_id": "HumanEval/0", "prompt": 'def third(x):\n    """A third."""\n', "entry_point": "third"}
    record |= {"canonical_solution": "    return x / 3\n", "base_input": [[0]], "plus_input": [[1]], "atol": 0}
    (tmp_path / "t.jsonl").write_text(json.dumps(record))
    (task,) = load_env("humaneval_plus", data=str(tmp_path / "t.jsonl")).test
    replies = [f"def third(x):\n    return x / 3 + {error}" for error in (5e-7, 1e-3)]
    assert run_all([task, task], replies) == ["passed", "wrong_answer"]

"""MBPP and MBPP+, on their publishers' files and on a stand-in for the hub."""

import pickle

import datasets
import pytest

from anchordlm import InputError, load_env
from anchordlm.rewards import run_all, run_tests
from anchordlm.rewards.parsing import is_valid
from anchordlm.rewards.programs import do_nothing

# These define a function called check, sum or test_..., or their tests expect None, which doing nothing returns.
ODD = {f"mbpp/{number}" for number in (19, 46, 56, 126, 349, 801, 899, 967, 395, 431, 452, 537, 546, 602, 746, 920)}


@pytest.mark.parametrize(
    ("name", "sizes"), [("mbpp.jsonl", [374, 90, 500, 10]), ("sanitized-mbpp.json", [120, 43, 257, 7])]
)
def test_the_published_splits_and_their_references(public_data, name, sizes):
    splits = load_env("mbpp", data=str(public_data / "mbpp" / name))
    assert [len(tasks) for tasks in vars(splits).values()] == sizes
    tasks = [task for row, task in enumerate(splits.all) if row % 10 == 0 or task.setup or task.task_id in ODD]
    assert set(run_all(tasks, [task.reference for task in tasks])) == {"passed"}
    assert "passed" not in run_all(tasks, list(map(do_nothing, tasks)))
    assert all(is_valid(task.reference) and all(map(is_valid, task.tests)) for task in splits.all)


def test_the_slowest_reference_passes_within_the_limits(public_data):
    (task,) = (
        task for task in load_env("mbpp", data=f"{public_data}/mbpp/mbpp.jsonl").test if task.task_id == "mbpp/123"
    )
    assert run_tests(task, task.reference) == "passed"


def test_the_hubs_layout(monkeypatch):
    record = {"text": "Add one.", "code": "def inc(x):\r\n  return x + 1", "test_list": ["assert inc(1) == 2"]}
    ids = {"train": 601, "validation": 511, "test": 11, "prompt": 1}
    hub = {split: datasets.Dataset.from_list([{**record, "task_id": number}]) for split, number in ids.items()}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: {("google-research-datasets/mbpp", "full"): hub}[name])
    tasks = load_env("mbpp").all
    assert [task.task_id for task in tasks] == ["mbpp/601", "mbpp/511", "mbpp/11", "mbpp/1"]
    assert "assert inc(1) == 2" in tasks[0].prompt
    assert tasks[0].reference == "def inc(x):\n  return x + 1"
    with pytest.raises(InputError, match=r"env\.data="):
        load_env("mbpp", subset="sanitized")


SLOW = {84, 123, 255, 271, 300, 389, 392, 583, 589, 592, 599, 603}  # their references take over a second


@pytest.fixture(scope="module")
def plus(public_data):
    """MBPP+'s tasks by their numbers, from the publisher's file and from one in the hub's layout."""
    files = {"publisher": "MbppPlus", "hub": "MbppPlus-OriginFmt"}
    loaded = {
        form: load_env("mbpp_plus", data=f"{public_data}/mbppplus/{name}.jsonl.gz") for form, name in files.items()
    }
    return {form: {int(task.task_id[5:]): task for task in splits.test} for form, splits in loaded.items()}


def test_mbpp_plus_in_both_layouts(plus):
    def inputs(task):
        return {repr(list(pickle.loads(each))) for each in task.cases.pickles()}

    native, hub = plus["publisher"], plus["hub"]
    assert len(native) == len(hub) == 378
    # Those two differ only in the sign of a complex zero.
    assert {key for key in native if inputs(native[key]) != inputs(hub[key])} <= {124, 252}
    loose = {key for key, task in hub.items() if task.cases.tolerance > 1e-6}
    assert len(loose) == 13 and all(native[key].cases.tolerance == hub[key].cases.tolerance for key in hub)
    odd = loose | {252, 287, 404}  # with complex numbers, huge floats and infinities
    tasks = [task for key, task in hub.items() if key not in SLOW and (key % 10 == 0 or task.cases.rule or key in odd)]
    tasks += [native[124], native[252], native[404]]
    assert set(run_all(tasks, [task.reference for task in tasks])) == {"passed"}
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
    assert [(key, text, run_tests(plus[form][key], text)) for key, text, _ in replies] == replies

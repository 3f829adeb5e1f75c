"""What is done to a recipe's tasks after they load: derived constraints, and the check for overlap."""

import json

import pytest

from anchordlm import InputError, Task, load_env, load_recipe, rewards
from anchordlm.workflows.preflight import load_tasks


@pytest.mark.parametrize(
    ("env", "name", "held_out"),
    [("mbpp", "mbpp/sanitized-mbpp.json", "call"), ("math500", "math500/test.jsonl", "steps"), ("sudoku", "", "words")],
)
def test_derived_constraints_hold_for_the_references_and_some_stay_unseen(public_data, env, name, held_out):
    options = {"data": str(public_data / name)} if name else {"train": 50}
    options["constraints"] = {"held_out": [held_out], "per_task": 2}
    splits = load_env(env, **options)

    def kinds(tasks):
        return [constraint.kind for task in tasks for constraint in task.constraints]

    assert all(rewards.constraints(task, [], text) == 1 for task in splits.all for text in task.solutions)
    assert held_out not in kinds([*splits.train, *splits.validation])
    assert 0.35 < kinds(splits.test).count(held_out) / len(splits.test) < 0.65
    assert splits == load_env(env, **options)


def test_a_kind_that_fits_no_task_is_refused():
    with pytest.raises(InputError, match="kind 'call'"):
        load_env("sudoku", train=1, constraints={"kinds": ["call", "words"]})
    with pytest.raises(InputError, match="isn't Python"):
        Task("t", "p", answer="1", constraints="use construct while")


def recipe(env, *overrides):
    return load_recipe("quickstart", [f"env={json.dumps(env)}", *overrides])


def test_training_on_mbpp_to_report_mbpp_plus_is_caught(public_data):
    env = {"name": "mbpp", "data": f"{public_data}/mbpp/mbpp.jsonl"}
    other = f"evaluation.env={{name: mbpp_plus, data: {public_data}/mbppplus/MbppPlus.jsonl.gz}}"
    with pytest.raises(InputError, match=r"108 train tasks are test problems.*39 validation.*evaluation\.overlap=drop"):
        load_tasks(recipe(env, other))
    splits = load_tasks(recipe(env, other, "evaluation.overlap=drop"))
    assert (250 < len(splits.train) <= 266, len(splits.test)) == (True, 378)
    assert not {task.metadata["problem"] for task in splits.train} & {task.metadata["problem"] for task in splits.test}
    assert len(load_tasks(recipe(env)).train) == 374


def test_a_repeated_prompt_in_a_users_splits_is_caught(tmp_path):
    rows = [("a", "Two and two?", "train"), ("b", "two and  two?", "test"), ("c", "One?", "train")]
    (tmp_path / "t.csv").write_text("task_id,prompt,split,answer\n" + "".join(",".join(row) + ",4\n" for row in rows))
    env = {"name": "math", "data": str(tmp_path / "t.csv")}
    with pytest.raises(InputError, match=r"\(a is b\)"):
        load_tasks(recipe(env))
    assert [len(load_tasks(recipe(env, f"evaluation.overlap={way}")).train) for way in ("drop", "keep")] == [1, 2]

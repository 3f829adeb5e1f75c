"""Constraints that are drawn from the tasks' references."""

import pytest

from anchordlm import InputError, Task, load_env, rewards


@pytest.mark.parametrize(
    ("env", "name", "held_out"),
    [("mbpp", "mbpp/sanitized-mbpp.json", "call"), ("math500", "math500/test.jsonl", "steps"), ("sudoku", "", "words")],
)
def test_derived_constraints_hold_for_the_references_and_some_stay_unseen(public_data, tmp_path, env, name, held_out):
    options = {"data": str(public_data / name)} if name else {"train": 50}
    if env == "math500":
        options["data"] = str(tmp_path / "part.jsonl")
        (tmp_path / "part.jsonl").write_text("\n".join((public_data / name).read_text().split("\n")[:100]))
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

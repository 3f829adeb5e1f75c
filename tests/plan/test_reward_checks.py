"""What `check` and `train` say of a recipe's rewards before any weights load, and the limits that each stage gets."""

import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from anchordlm import Task, load_policy, load_recipe, train
from anchordlm.cli import app
from anchordlm.plan.reward_checks import audit, check_signal
from anchordlm.rewards.grader import Grader

SOURCE = """
from anchordlm import Anchor, Candidate

def flat(task, anchors, text): return len(task.task_id)
def pinned(task, anchors, text): return len(anchors)
def three(view): return [Candidate([Anchor("x", 0), Anchor("a", 2), Anchor("b", 4)])]
"""
CODE = [{"prompt": f"Set x to {n}.", "tests": f"assert x == {n}", "reference": f"x = {n}"} for n in range(12)]
MATHS = [Task(str(n), f"What is {n} + 4?", answer=str(n + 4)) for n in range(30)]


@pytest.fixture
def settings(tmp_path, model_folder):
    (tmp_path / "mine.py").write_text(SOURCE)
    (tmp_path / "tasks.json").write_text(json.dumps(CODE))
    return {
        "device": "cpu",
        "env": {"name": "code", "data": str(tmp_path / "tasks.json")},
        "backbone": {"model": model_folder("modernbert")},
        "decoding": {"length": 6, "steps": 2},
        "policy": {"kind": "scorer"},
        "rewards": [{"name": f"{tmp_path}/mine.py:flat"}],
    }


def run_check(settings, tmp_path):
    (tmp_path / "recipe.yaml").write_text(json.dumps(settings))
    return CliRunner().invoke(app, ["check", str(tmp_path / "recipe.yaml")])


def test_check_fails_a_reward_that_cannot_tell_a_reference_from_doing_nothing(settings, tmp_path):
    result = run_check(settings, tmp_path)
    assert result.exit_code == 1 and "valid" not in result.output
    assert "The total reward is the same for a right answer as for doing nothing, on all 12 tasks" in result.output


def test_check_names_one_flat_reward_among_others(settings, tmp_path):
    settings["rewards"] += [{"name": "success"}, {"name": "syntax"}]
    result = run_check(settings, tmp_path)
    assert result.exit_code == 0 and "The reward flat is the same" in result.output


def test_training_says_so_too_even_where_tasks_have_only_final_answers(caplog):
    check_signal(MATHS, Grader([lambda completions, answer: [0] * len(answer)]))
    assert "The total reward is the same for a right answer as for doing nothing" in caplog.text


@pytest.mark.parametrize("columns", [{"answer": "4"}, {"solution": 4}, {"reward_model": {"ground_truth": "4"}}])
def test_a_flat_reward_is_found_where_the_right_answer_is_only_a_column(columns, caplog):
    tasks = [Task("0", "What is 0 + 4?", language="text", columns=columns)]
    assert audit(tasks, Grader([lambda solution_str: "4" in solution_str])).flat is None
    grader = Grader([lambda completions: [0] * len(completions)])
    assert audit(tasks, grader).is_flat
    check_signal(tasks, grader)
    assert "The total reward is the same" in caplog.text


def test_a_reward_for_the_anchors_alone_is_not_called_flat_beside_another():
    assert audit(MATHS, Grader(["success", lambda task, anchors, text: -len(anchors)])).flat is None


@pytest.mark.parametrize("reference", [None, "Add them."])
@pytest.mark.parametrize(
    "form",
    ["{}", "\\boxed{{{}}}", "#### {}", "<answer>{}</answer>", "</think>\n\\boxed{{{}}}", "</think>\n<answer>\n{}"],
)
def test_a_reward_that_wants_its_answer_marked_is_not_flat(form, reference):
    grader = Grader([lambda solution_str, ground_truth: form.format(ground_truth) in solution_str])
    assert audit([replace(task, reference=reference) for task in MATHS], grader).flat is None


def test_a_reward_that_reads_token_ids_is_tried_only_with_a_tokenizer():
    grader = Grader([lambda completion_ids: list(map(len, completion_ids))])
    assert audit(MATHS, grader).flat is None
    assert audit(MATHS, grader, lambda text: [0]).is_flat


def test_a_scorers_first_rule_is_chosen_within_the_recipes_limits(settings, tmp_path, jsonl):
    settings["policy"] |= {"max_anchors": 3, "scorer": {"menu": [f"{tmp_path}/mine.py:three"]}}
    settings |= {"rewards": [{"name": f"{tmp_path}/mine.py:pinned"}], "evaluation": {"arms": ["policy"]}}
    train(load_recipe(settings | {"grpo": {"steps": 0}}), tmp_path / "run")
    assert load_policy(tmp_path / "run").card.limits.max_anchors == 3
    steered = [record for record in jsonl(tmp_path / "run/rollouts.jsonl") if record["arm"] == "policy"]
    assert steered and all(len(record["anchors"]) == 3 for record in steered)

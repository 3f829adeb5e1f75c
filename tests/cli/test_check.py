"""`check` lists every independent problem at once, and `train` refuses the same list."""

import json

import pytest
from typer.testing import CliRunner

from anchordlm import InputError, load_recipe, train
from anchordlm.cli import app
from anchordlm.plan import checks
from anchordlm.utils.problems import SeveralErrors


def check(*arguments):
    return CliRunner().invoke(app, ["check", *map(str, arguments)])


def messages(error):
    assert isinstance(error, InputError), error
    return list(map(str, error.errors if isinstance(error, SeveralErrors) else [error]))


def assert_lists(error, expected):
    found = messages(error)
    assert len(found) == len(expected), found
    assert all(sum(part in message for message in found) == 1 for part in expected), found


def test_faults_in_every_section_come_in_one_list(debug_recipe, tmp_path, no_weights):
    (tmp_path / "broken.py").write_text("import no_such_library\n")
    faults = {
        "grpo.stepz=3": "Did you mean 'steps'",
        "warm_start.batch_size=0": "warm_start.batch_size",
        "env={name: code, data: /no/tasks.jsonl}": "/no/tasks.jsonl",
        "rewards.0.name=sucess": "Did you mean 'success'",
        f"rewards.1.name={tmp_path}/broken.py:score": "no_such_library",
        "backbone={model: /no/backbone}": "/no/backbone",
        "policy={model: /no/policy}": "/no/policy",
        "logging.report_to=[tensorbored]": "logging.report_to",
        "--gpu=voodoo": "Unknown GPU 'voodoo'",
    }
    result = check(debug_recipe, *faults)
    assert_lists(result.exception, faults.values())
    assert str(result.exception).startswith("There are 9 problems.\n1. ") and not result.stdout


def test_train_refuses_the_same_list(debug_recipe, tmp_path, no_weights, monkeypatch):
    def no_sandbox(tasks):
        raise InputError("There is no sandbox.")

    monkeypatch.setattr(checks, "require_sandbox", no_sandbox)
    faults = ["decoding.block=4", "rewards.0.name=sucess", "policy={model: /no/policy}", "logging.report_to=[x]"]
    with pytest.raises(InputError) as refusal:
        train(load_recipe(debug_recipe, faults), tmp_path / "run")
    assert_lists(refusal.value, ["too many for 2 steps", "'sucess'", "/no/policy", "report_to", "no sandbox"])
    assert messages(check(debug_recipe, *faults).exception) == messages(refusal.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["env.tset=3"], "Did you mean 'test'"),  # and not that there are no tasks to train on
        (["decoding={lenght: 8, block: 4, steps: 2}"], "Did you mean 'length'"),  # the default length has more blocks
        (["backbone.size.layerz=2", "decoding.length=50000"], "Did you mean 'layers'"),
        (["finetune=3"], "expected a section"),  # and not that a backbone from scratch needs one
    ],
)
def test_a_check_that_depends_on_a_failed_one_is_skipped(debug_recipe, no_weights, overrides, message):
    assert_lists(check(debug_recipe, *overrides).exception, [message])


def test_failing_references_are_listed_beside_other_problems(debug_recipe, tmp_path, no_weights):
    tasks = [{"task_id": "odd", "prompt": "f", "tests": ["assert f()"], "reference": "def f(): return 0"}]
    (tmp_path / "t.json").write_text(json.dumps(tasks))
    result = check(debug_recipe, f"env={{name: code, data: {tmp_path}/t.json}}", "grpo.stepz=3")
    assert "odd: wrong_answer" in result.stdout and "is valid" not in result.stdout
    assert "grpo.stepz" in messages(result.exception)[0]


def test_a_comparisons_problems_come_in_one_list(no_weights, tmp_path):
    recipe = {
        "envs": [{"name": "code", "data": "/no/first.jsonl"}, {"name": "generated", "tset": 3}],
        "backbones": ["/no/backbone"],
        "policies": ["/no/policy"],
        "rewards": ["sucess"],
        "seedz": [1],
    }
    (tmp_path / "c.yaml").write_text(json.dumps(recipe))
    expected = ["/no/first.jsonl", "tset", "/no/backbone", "/no/policy", "'sucess'", "seedz"]
    assert_lists(check(tmp_path / "c.yaml").exception, expected)


@pytest.mark.parametrize(
    ("more", "is_sampled"), [(["rewards=[success]"], True), (["rewards=[success]", "--all"], False), ([], False)]
)
def test_generated_tasks_are_sampled_unless_a_reward_is_the_users(debug_recipe, no_weights, more, is_sampled):
    result = check(debug_recipe, "env.test=100", *more)
    graded = 100 if is_sampled else 110
    assert result.exit_code == 0 and f"{graded} of {graded} references pass" in result.stdout
    assert ("With --all" in result.stdout) == is_sampled


def test_the_hours_are_for_the_gpu_that_is_named(debug_recipe, no_weights):
    assert "Estimated time on this CPU" in check(debug_recipe).stdout
    assert "Estimated time on one H100, as --gpu names no other: " in check(debug_recipe, "device=cuda").stdout
    assert "Estimated time on one a100 GPU: " in check(debug_recipe, "--gpu", "a100").stdout

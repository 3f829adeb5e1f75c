"""Saved rollouts are kept where they still hold, and never passed off as those of other tasks, graders or models."""

import json

import pytest

from anchordlm import Decoding, InputError, Policy, compare, load_comparison, load_env, load_policy, load_recipe, train
from anchordlm.evaluation import evaluator
from anchordlm.plan.comparison import plan_comparison
from anchordlm.policy.card import TrainingTasks
from anchordlm.rewards import Status, Verdict, execution
from anchordlm.rewards.grader import Grader

ENV = """
import pathlib
from anchordlm import *
def env():
    here = pathlib.Path(__file__).parent
    wanted = int((here / "wanted").read_text())
    tasks = [Task(str(n), f"Give {n}.", reference="def f(): return 1", %s) for n in range(9)]
    return Splits(tasks[:3], tasks[3:6], tasks[6:])
def wanted(task, anchors, text):
    return task.metadata.get("wanted", 0)
"""

CHANGES = {
    "verifier": "verifier=lambda task, text: 'def f' in text or wanted == 2",
    "metadata": "tests='assert f()', metadata={'wanted': wanted}",
}

BRIEF = ["finetune=null", "warm_start.steps=0", "warm_start.search_tasks=0", "grpo.steps=0", "evaluation.arms=[none]"]


@pytest.fixture
def project(tmp_path, debug_recipe, model_folder):
    def write(grading):
        (tmp_path / "env.py").write_text(ENV % grading)
        (tmp_path / "wanted").write_text("1")
        env, rewards = f"{{name: '{tmp_path}/env.py:env'}}", f"rewards=[success, '{tmp_path}/env.py:wanted']"
        changes = [*BRIEF, f"env={env}", f"backbone={{model: {model_folder('bert')}}}", rewards]
        changes.append(f"policy={{model: {model_folder('llama')}}}")
        return load_recipe(debug_recipe, changes), comparison(model_folder("bert"), f"envs=[{env}]", rewards)

    return write


def comparison(model, *changes):
    settings = {"device": "cpu", "backbones": [str(model)], "arms": ["none"], "probes": None}
    settings |= {"envs": [{"name": "generated", "train": 3, "validation": 4, "test": 6}], "decoding": {"steps": 2}}
    return load_comparison(settings, changes)


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    for workflow in ("train", "compare"):
        monkeypatch.setattr(f"anchordlm.workflows.{workflow}.write_report", lambda folder: None)


def test_a_run_goes_on_once_a_verifier_that_raised_is_fixed(project, tmp_path):
    recipe, _ = project("verifier=lambda task, text: 'def f' in text or 1 / 0")
    with pytest.raises(InputError, match="ZeroDivisionError"):
        train(recipe, tmp_path / "run")
    assert train(project("verifier=lambda task, text: True")[0], tmp_path / "run")["rows"][0]["pass_rate"] == 1


@pytest.mark.parametrize(("change", "reward"), [("verifier", "success"), ("metadata", "wanted")])
def test_a_comparison_grades_its_saved_rollouts_again(project, tmp_path, monkeypatch, change, reward):
    _, recipe = project(CHANGES[change])
    before = compare(recipe, tmp_path / "out")["rows"][0]["rewards"][reward]["mean"]
    (tmp_path / "wanted").write_text("2")
    monkeypatch.setattr(evaluator.Evaluator, "_load", lambda *_: pytest.fail("a model was loaded"))
    assert compare(recipe, tmp_path / "out")["rows"][0]["rewards"][reward]["mean"] == before + 1


def test_a_tuned_arm_chooses_again_once_its_verdicts_change(project, tmp_path):
    recipe = load_comparison(project(CHANGES["verifier"])[1], ["arms=[fixed]", "evaluation.fixed_candidates=1"])
    for wanted, successes in (("1", 0), ("2", 3)):
        (tmp_path / "wanted").write_text(wanted)
        compare(recipe, tmp_path / "out")
        newest = max((tmp_path / "out/cells").glob("*_search.jsonl"), key=lambda path: path.stat().st_mtime)
        assert json.loads(newest.read_text())["successes"] == successes


def test_a_comparison_reuses_its_rollouts_and_searches_under_other_rewards(
    debug_recipe, finished_run, tmp_path, request
):
    def rows(*rewards):
        recipe = {
            "envs": [{"name": "generated", "train": 3, "validation": 2, "test": 2}],
            "backbones": [str(finished_run / "backbone")],
            "arms": ["fixed", "none_tuned", "oracle"],
            "decoding": {"steps": 2},
            "evaluation": {"fixed_candidates": 2},
            "probes": {"tasks": 1, "spans": 1, "positions": 2},
            "rewards": list(rewards),
        }
        results = compare(load_comparison(recipe), tmp_path)
        reward_map = json.loads((tmp_path / "probes.json").read_text())["probes"][0]["reward_map"]
        return [*(row["mean_reward"] for row in results["rows"]), reward_map["baseline"]]

    letters = f"{debug_recipe.parent}/mine.py:letters"
    before = rows(letters)
    request.getfixturevalue("no_weights")
    assert rows({"name": letters, "weight": 3.0}) == pytest.approx([3 * reward for reward in before])


def test_a_tuned_arm_chooses_again_where_other_rewards_prefer_another_candidate(debug_recipe, model_folder, tmp_path):
    def chosen(weight, out):
        recipe = {
            "envs": [{"name": "generated", "train": 3, "validation": 2, "test": 2}],
            "backbones": [model_folder("bert")],
            "arms": ["none_tuned"],
            "decoding": {"length": 12, "steps": 3},
            "probes": None,
            "rewards": [{"name": f"{debug_recipe.parent}/mine.py:letters", "weight": weight}],
        }
        row = compare(load_comparison(recipe), tmp_path / out)["rows"][1]
        return row["chosen"], row["mean_reward"]

    assert chosen(1.0, "changed")[0] != chosen(-1.0, "fresh")[0]
    assert chosen(-1.0, "changed") == chosen(-1.0, "fresh")


def test_a_grader_fault_is_tried_again_on_the_next_run(project, tmp_path, monkeypatch):
    jobs = list(zip((train, compare), project("tests='assert f() < 9'"), strict=True))
    real, fault = execution._verdict, Verdict(Status.GRADER_FAULT, "a worker died")
    with monkeypatch.context() as patch:
        patch.setattr(execution, "_verdicts", {})
        patch.setattr(
            execution, "_verdict", lambda task, text, **k: real(task, text, **k) if "def f" in text else fault
        )
        for job, recipe in jobs:
            assert job(recipe, tmp_path / job.__name__)["rows"][0]["statuses"] == {"grader_fault": 3}
    for job, recipe in jobs:
        assert "grader_fault" not in job(recipe, tmp_path / job.__name__)["rows"][0]["statuses"]


def test_a_comparison_catches_tasks_that_a_policy_learned_from(finished_run, debug_recipe, tmp_path):
    own = load_recipe(debug_recipe).env.model_dump()
    (tmp_path / "env.py").write_text(
        f"from anchordlm import *\ndef env():\n    own = load_env(**{own})\n"
        "    return Splits([], [], [*own.train[:2], own.validation[0], *own.test[:2]])\n"
    )
    changes = [f"policies=[{finished_run}]", f"envs=['{tmp_path}/env.py:env']"]

    def tasks(*more):
        recipe = comparison(finished_run / "backbone", *more)
        return len(plan_comparison(recipe, Grader(recipe.rewards)).envs[0].tasks)

    with pytest.raises(InputError, match=r"the policy run has learned from 3 test tasks of env, .*overlap=drop"):
        tasks(*changes)
    assert [tasks(*changes, f"evaluation.overlap={choice}") for choice in ("drop", "keep")] == [2, 5]
    assert tasks(changes[0]) == 6 and tasks(changes[0], "evaluation.split=validation") == 4
    load_policy(finished_run / "policy").save(tmp_path / "copy")
    assert TrainingTasks.load(tmp_path / "copy") == TrainingTasks.load(finished_run / "policy") != TrainingTasks()


def test_mbpp_plus_shares_problems_with_mbpps_training_tasks(public_data):
    mbpp = load_env("mbpp", data=str(public_data / "mbpp/mbpp.jsonl"))
    plus = load_env("mbpp_plus", data=str(public_data / "mbppplus/MbppPlus-OriginFmt.jsonl.gz"))
    (learned := TrainingTasks()).add(mbpp.train)
    numbers = {task.metadata["problem"] for task in mbpp.train}
    shared = {task.task_id for task in plus.test if task.metadata["problem"] in numbers}
    assert len(shared) == 108 and shared <= {task.task_id for task in learned.shared_with(plus, "test")}


def test_a_baseline_writes_as_much_as_the_backbones_beside_it(finished_run, model_folder):
    entries = [{"model": model_folder("llama"), "engine": "transformers"}, {"model": str(finished_run / "backbone")}]
    recipe = comparison("", f"backbones={json.dumps(entries)}")
    assert [spec.cells[0].decoding.length for spec in plan_comparison(recipe, Grader(recipe.rewards)).models] == [
        44,
        44,
    ]


def test_a_comparison_drops_the_tasks_that_any_of_its_policies_learned_from(backbone, model_folder, tmp_path):
    env = {"name": "generated", "train": 1, "validation": 1, "test": 3}
    *learned, unseen = load_env(**env).test
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder, task in zip(folders, learned, strict=True):
        policy = Policy.from_model(model_folder("llama"), backbone, Decoding(length=4))
        policy.training_tasks.add([task])
        policy.save(folder)
    settings = {"envs": [env], "backbones": [backbone.name], "policies": list(map(str, folders)), "arms": ["policy"]}
    recipe = load_comparison(settings, ["evaluation.overlap=drop"])
    (planned,) = plan_comparison(recipe, Grader(recipe.rewards)).envs
    assert [task.task_id for task in planned.tasks] == [unseen.task_id]

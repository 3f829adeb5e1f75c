"""More steps, other rewards, a saved policy to start from, several seeds, and a hub model that has changed."""

import json
import shutil
from pathlib import Path
from statistics import fmean, stdev
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from anchordlm import (
    InputError,
    compare,
    load_backbone,
    load_comparison,
    load_env,
    load_policy,
    load_recipe,
    train,
    train_backbone,
)
from anchordlm.cli import app

STORED = Path(__file__).parents[1] / "stored"
BRIEF = ["finetune=null", "warm_start.steps=2", "warm_start.search_tasks=0", "grpo.steps=2", "evaluation.arms=[policy]"]


def weights(folder):
    return load_file(next(folder.glob("*.safetensors")))


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture
def brief(debug_recipe, model_folder):
    backbone = f"backbone={{model: {model_folder('bert')}}}"
    return lambda *changes: load_recipe(debug_recipe, [backbone, *BRIEF, *changes])


def test_more_steps_go_on_from_the_last_and_keep_the_shorter_result(run, finished_run, debug_recipe, jsonl):
    longer = load_recipe(debug_recipe, ["grpo.steps=14"])
    results = train(longer, run)
    before, after = (
        [row for row in jsonl(folder / "metrics.jsonl") if "reward" in row] for folder in (finished_run, run)
    )
    assert after[:-1] == before and after[-1]["step"] == 14
    assert [point["step"] for point in results["validation"]["points"]] == [0, 12, 14]
    assert (run / "results-12.json").read_bytes() == (finished_run / "results.json").read_bytes()
    torch.testing.assert_close(weights(run / "policy-12"), weights(finished_run / "policy"), atol=0, rtol=0)
    assert load_policy(run / "policy-12").backbone == str(run / "backbone")
    assert load_recipe(run / "recipe.yaml").grpo.steps == 14 and train(longer, run) == results
    with pytest.raises(InputError, match=r"grpo\.steps is 14 there and 12 here"):
        train(load_recipe(debug_recipe), run)
    with pytest.raises(InputError, match="another run: rewards"):
        train(load_recipe(debug_recipe, ["grpo.steps=16", "rewards.1.weight=1"]), run)


def test_an_extension_can_be_taken_back(brief, tmp_path, monkeypatch):
    results = train(brief(), tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("anchordlm.workflows.runner.StageRunner.run_stage", Mock(side_effect=KeyboardInterrupt))
        train(brief("grpo.steps=4000"), tmp_path)
    with pytest.raises(InputError, match="4000 there and 1 here"):
        train(brief("grpo.steps=1"), tmp_path)
    assert train(brief(), tmp_path)["rows"][1]["mean_reward"] == results["rows"][1]["mean_reward"]
    torch.testing.assert_close(weights(tmp_path / "policy"), weights(tmp_path / "policy-2"), atol=0, rtol=0)


def test_only_train_extends_grpo(run, debug_recipe, no_weights):
    with pytest.raises(InputError, match="12 there and 14 here"):
        train_backbone(load_recipe(debug_recipe, ["grpo.steps=14"]), run)
    assert (run / "policy").exists()


def test_a_run_is_not_extended_with_an_edited_reward(brief, debug_recipe, tmp_path):
    file = Path(shutil.copy(debug_recipe.parent / "mine.py", tmp_path))
    train(brief(rewards := f"rewards=['{file}:letters']"), tmp_path / "run")
    file.write_text(file.read_text() + "\nEDITED = True\n")
    with pytest.raises(InputError, match="would mix two rewards"):
        train(brief(rewards, "grpo.steps=4"), tmp_path / "run")


def test_without_checkpoints_a_longer_run_equals_one_that_was_so_from_the_start(brief, tmp_path):
    train(brief(), tmp_path / "short")
    shutil.rmtree(tmp_path / "short/checkpoints")
    for name in ("short", "long"):
        train(brief("grpo.steps=4"), tmp_path / name)
    torch.testing.assert_close(weights(tmp_path / "short/policy"), weights(tmp_path / "long/policy"), atol=0, rtol=0)


def test_one_more_step_changes_a_backbone(debug_recipe, tmp_path):
    for steps in (2, 3):
        train_backbone(load_recipe(debug_recipe, ["policy=null", f"finetune.steps={steps}"]), tmp_path)
    shorter, longer = weights(tmp_path / "backbone-2"), weights(tmp_path / "backbone")
    assert not all(torch.equal(shorter[name], longer[name]) for name in shorter)


def test_other_rewards_grade_a_finished_run_again(run, debug_recipe, no_weights, jsonl):
    before = train(load_recipe(debug_recipe), run)
    shutil.rmtree(run / "checkpoints")
    after = train(load_recipe(debug_recipe, ["rewards.1.weight=2"]), run)
    assert after["trained_with_rewards"] == ["success", "letters"]
    for old, new in zip(before["rows"], after["rows"], strict=True):
        parts = {name: reward["mean"] for name, reward in old["rewards"].items()}
        assert new["mean_reward"] == pytest.approx(parts["success"] + 2 * parts["letters"])
    assert all(line["reward"] >= 2 * line["rewards"]["letters"] for line in jsonl(run / "rollouts.jsonl"))
    assert train(load_recipe(debug_recipe), run) == before
    (run / "results.json").unlink()
    with pytest.raises(InputError, match="another run: rewards"):
        train(load_recipe(debug_recipe, ["rewards.1.weight=2"]), run)


@pytest.mark.parametrize("name", ["v1", "v3", "v5"])
def test_an_older_run_is_graded_again_too(tmp_path, no_weights, name):
    folder = shutil.copytree(STORED / name, tmp_path / "run")
    rows = train(load_recipe(folder / "recipe.yaml", ["rewards=[syntax]"]), folder)["rows"]
    assert all(row["mean_reward"] == row["syntax_rate"] for row in rows)


def test_a_comparison_keeps_its_rollouts_and_searches_for_other_rewards(debug_recipe, finished_run, tmp_path, request):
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


@pytest.mark.parametrize(
    "policy",
    ["{{model: {llama}, lora: {{rank: 2}}, max_tokens: 2}}", "{{kind: scorer}}", "{{model: {llama}}}"],
    ids=["lora", "scorer", "whole"],
)
def test_grpo_starts_from_a_saved_policy(brief, model_folder, tmp_path, policy):
    first, second = tmp_path / "first", tmp_path / "second"
    train(brief("policy=" + policy.format(llama=model_folder("llama")), "grpo.optimizer=adamw"), first)
    train(brief(f"policy={{model: {first}}}", "seed=1", "grpo.validate_every=0"), second)
    torch.testing.assert_close(weights(second / "warm_start"), weights(first / "policy"), atol=0, rtol=0)
    ours, theirs = load_policy(second).card, load_policy(first).card
    assert (ours.lora, ours.base_model, ours.limits, ours.scorer) == (
        theirs.lora,
        theirs.base_model,
        theirs.limits,
        theirs.scorer,
    )
    assert train(load_recipe(second / "recipe.yaml"), second)["seed"] == 1


def test_a_start_that_does_not_fit_is_refused(brief, finished_run, tmp_path, no_weights):
    with pytest.raises(InputError, match="is a writer"):
        train(brief(f"policy={{kind: scorer, start: {finished_run}}}"), tmp_path)
    learned = load_env("generated", train=3, validation=4, test=6).train[0].prompt
    splits = {learned: "test", "a": "train", "b": "validation"}
    records = [{"prompt": prompt, "tests": "assert f()", "split": split} for prompt, split in splits.items()]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, records)))
    with pytest.raises(InputError, match="has learned from 1 test tasks"):
        train(
            brief(f"policy={{start: {finished_run}}}", f"env={{name: code, data: {tmp_path}/t.jsonl}}"),
            tmp_path / "run",
        )


def test_several_seeds_give_one_table(brief, debug_recipe, model_folder, tmp_path):
    changes = [
        f"backbone={{model: {model_folder('bert')}}}",
        *BRIEF,
        "seeds=[0, 5]",
        f"env={{name: text, data: {tmp_path}/p.txt}}",
    ]
    (tmp_path / "p.txt").write_text("\n".join(f"prompt {number}" for number in range(12)))
    changes.append(f"rewards=['{debug_recipe.parent}/mine.py:letters']")
    printed = CliRunner().invoke(
        app, ["train", str(debug_recipe), *changes, "--out", str(tmp_path / "out")], catch_exceptions=False
    )
    assert "seeds 0, 5" in printed.stdout and "standard deviation" in printed.stdout
    pooled, *runs = (
        json.loads((tmp_path / "out" / name / "results.json").read_text()) for name in ("", "seed-0", "seed-5")
    )
    alone = train(load_recipe(debug_recipe, [*changes, "seeds=null", "seed=5"]), tmp_path / "alone")
    for index, row in enumerate(pooled["rows"]):
        scores = [run["rows"][index]["mean_reward"] for run in runs]
        assert scores[1] == alone["rows"][index]["mean_reward"] != scores[0]
        assert list(row["by_seed"].values()) == pytest.approx(scores)
        assert (row["mean_reward"], row["seed_sd"]) == pytest.approx((fmean(scores), stdev(scores)))
    assert (tmp_path / "out/report.html").exists() and load_recipe(tmp_path / "out/recipe.yaml").seeds == [0, 5]
    with pytest.raises(InputError, match="a policy for each seed"):
        load_policy(tmp_path / "out")
    assert load_recipe(tmp_path / "out/recipe.yaml", ["seed=5"]).seeds is None
    for more, message in [
        (["seeds=[9]"], "also holds seed-0"),
        (["seeds=[9, 0, 5]", "decoding.steps=3"], "holds another run"),
        (["seeds=[9, 0, 5]", f"rewards=[{{name: '{debug_recipe.parent}/mine.py:letters', weight: 2}}]"], "other rew"),
    ]:
        with pytest.raises(InputError, match=message):
            train(load_recipe(debug_recipe, [*changes, *more]), tmp_path / "out")
    assert not (tmp_path / "out/seed-9").exists()
    with pytest.raises(InputError, match="the run of one seed"):
        train(brief("seed=[0, 1]"), tmp_path / "alone")


def test_a_run_does_not_go_on_with_another_revision_of_a_hub_model(brief, model_folder, hub, tmp_path):
    old = hub("org/tiny", model_folder("bert"), "a" * 40)
    recipe = brief("backbone.model=org/tiny")
    results = train(recipe, tmp_path / "run")
    hub("org/tiny", model_folder("modernbert"), "b" * 40)
    assert train(recipe, tmp_path / "run") == results  # nothing is left to do
    (tmp_path / "run/results.json").unlink()
    with pytest.raises(InputError, match=r"org/tiny was at revision a{40} when this run began"):
        train(recipe, tmp_path / "run")
    assert (
        train(brief(f"backbone.model={old}"), tmp_path / "run")["rows"][1]["mean_reward"]
        == results["rows"][1]["mean_reward"]
    )


def test_a_template_is_an_arm_and_a_choice(brief, tmp_path, jsonl):
    templates = "templates={tagged: {-1: ' # the end, at last', 0: 'def f'}}"
    results = train(brief(templates, "policy={kind: scorer}", "evaluation.arms=[tagged, policy]"), tmp_path)
    assert [row["arm"] for row in results["rows"]] == ["none", "policy", "tagged"]
    texts = [line["text"] for line in jsonl(tmp_path / "rollouts.jsonl") if line["arm"] == "tagged"]
    assert len(texts) == 6 and all(text.startswith("def f") and text.endswith(" # the end, at last") for text in texts)
    policy = load_policy(tmp_path)
    (menu,) = policy.menus(load_backbone(policy.backbone), ["x"])
    assert '@0 "def f" @-1 " # the end, at last"' in [choice.text for choice in menu.choices]


def test_the_controls_pin_as_much_as_a_template_that_the_policy_chose(brief, tmp_path, jsonl, monkeypatch):
    monkeypatch.setattr("anchordlm.policy.scorer.ScorerPolicy.choose", lambda _, menu, *rule: menu.choices[-1])
    changes = ["templates={t: {-1: ' # the end, at last', 0: def}}", "policy={kind: scorer, scorer: {menu: [lengths]}}"]
    train(brief(*changes, "grpo.steps=0", "evaluation.arms=[policy, shuffled, random_position]"), tmp_path)
    lines = [line for line in jsonl(tmp_path / "rollouts.jsonl") if line["arm"] != "none"]
    assert {len([*line["anchors"], *line.get("cut_off", ())]) for line in lines} == {2}


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{t: [a]}", "text by position"),
        ("{t: {99: a}}", "templates.t: .*0 to 43"),
        ("{policy: {0: a}}", "can't be called"),
    ],
)
def test_a_bad_template_is_refused(brief, tmp_path, no_weights, template, message):
    with pytest.raises(InputError, match=message):
        train(brief(f"templates={template}"), tmp_path)

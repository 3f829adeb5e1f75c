import json
import shutil
from functools import wraps
from pathlib import Path
from statistics import fmean, stdev

import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file

import anchordlm.denoising.sampler
import anchordlm.policy.scorer
from anchordlm import (
    Anchor,
    Decoding,
    Hole,
    InputError,
    denoise,
    load_backbone,
    load_policy,
    load_recipe,
    train,
)
from anchordlm.policy.candidates import source_identity
from anchordlm.policy.menu import FEATURES
from anchordlm.policy.scorer import RULES, Scorer
from anchordlm.policy.settings import SourceSettings
from anchordlm.training.estimators import advantages

EXAMPLE = Path(__file__).parents[2] / "examples" / "infill_policy"
PLUGINS = """
from anchordlm import Anchor, Candidate, Hole, Splits, Task

def is_81(task, text):
    return text.endswith("y = 81\\n")

def holes(length=(1, 5)):
    made = [
        Task(str(n), f"{n}", reference="81", verifier=is_81, hole=Hole(f"# {n}\\ny = ", "\\n", length))
        for n in range(20)
    ]
    return Splits(made[:8], made[8:14], made[14:])

def numbers(view, among):
    return [Candidate([Anchor(str(number), 0)], 2, -number / 10) for number in among]
"""
ARMS = "[fixed_length, true_length, untrained, warm_start, shuffled, random_position, in_prompt, policy, oracle]"


def test_advantages_leave_out_what_has_no_reward():
    rewards, known = torch.tensor([[1, 0, 0.5, torch.nan], [2, 2, 2, 2]]), [1, 0, 0.5]
    for scale, spread in {"none": 1, "group": stdev(known), "batch": stdev([*known, 2, 2, 2, 2])}.items():
        expected = [(reward - fmean(known)) / spread for reward in known] + [0] * 5
        assert advantages(rewards, scale).flatten().tolist() == pytest.approx(expected, abs=1e-3)


# A run in which neither process has the right gradient, but their mean is right.
UNEQUAL_GRADIENTS = """
import os, sys
from anchordlm import load_recipe, train
from anchordlm.policy.scorer import ScorerPolicy

def sampler(self, *given, real=ScorerPolicy.sampler):
    self.network.linear.register_hook(lambda gradient: gradient * (0, 2)[int(os.environ["RANK"])])
    return real(self, *given)

ScorerPolicy.sampler = sampler
train(load_recipe(sys.argv[1], ["grpo.steps=10"]), sys.argv[2])
"""


@pytest.fixture(scope="module")
def recipe(model_folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("scorer") / "recipe.yaml"
    path.with_name("mine.py").write_text(PLUGINS)
    menu = ["lengths", {"name": "mine.py:numbers", "options": {"among": [10, 81, 99, 57]}}]
    settings = {
        "device": "cpu",
        "env": {"name": "mine.py:holes"},
        "backbone": {"model": model_folder("modernbert")},
        "decoding": {"steps": 2},
        "policy": {"kind": "scorer", "scorer": {"menu": menu}},
        "grpo": {"steps": 30, "batch_size": 32, "learning_rate": 0.2, "save_every": 10, "validate_every": 10},
        "evaluation": {"arms": ["policy"]},
    }
    path.write_text(json.dumps(settings))
    return path


def test_grpo_finds_the_choice_that_passes_and_every_checkpoint_is_a_policy(recipe, tmp_path, jsonl):
    results = train(load_recipe(recipe, [f"evaluation.arms={ARMS}"]), tmp_path)
    rows = {row["arm"]: row for row in results["rows"]}
    assert rows["policy"]["success_rate"] == 1 > max(rows[arm]["success_rate"] for arm in ("untrained", "warm_start"))
    assert rows["policy"]["forward_passes"] == 5 + 4  # a look at each choice, and then nothing is left to denoise
    assert [point["step"] for point in results["validation"]["points"]] == [0, 10, 20, 30]
    assert "to 100.0% success" in results["validation"]["conclusion"]
    assert results["validation"]["conclusion"] in (tmp_path / "report.html").read_text()
    lengths = {arm: set() for arm in rows}
    for record in jsonl(tmp_path / "rollouts.jsonl"):
        lengths[record["arm"]].add(record["length"])
    assert lengths["fixed_length"] == {rows["fixed_length"]["chosen"]["length"]}
    assert lengths["true_length"] == lengths["in_prompt"] == lengths["oracle"] == {2}
    policy, holes = load_policy(tmp_path / "checkpoints/grpo/checkpoint-30"), [Hole("# 3\ny = ", "\n", (1, 5))]
    backbone = load_backbone(policy.backbone)
    (rollout,) = denoise(backbone, holes, policy.decoding, policy.propose(backbone, holes))
    assert (rollout.anchors, rollout.text, rollout.forward_passes) == ([Anchor("81", 0)], "81", 0)


def test_runs_with_one_cache_make_each_menu_once_and_learn_the_same(recipe, tmp_path, monkeypatch):
    made, build = [], anchordlm.policy.scorer.build_menu
    counted = wraps(build)(lambda view, *rest: made.append(view.prompt) or build(view, *rest))
    monkeypatch.setattr(anchordlm.policy.scorer, "build_menu", counted)
    changes = ["grpo.steps=3", "evaluation={arms: [untrained, warm_start, fixed, policy], fixed_candidates: 2}"]
    cached = [*changes, f"cache={tmp_path / 'cache'}"]
    train(load_recipe(recipe, [*changes, "seed=1"]), tmp_path / "alone")
    assert len(made) == len(set(made)) == 20
    train(load_recipe(recipe, cached), tmp_path / "first")
    train(load_recipe(recipe, [*cached, "seed=1"]), tmp_path / "second")
    assert len(made) == 40
    alone, second = (load_file(tmp_path / name / "policy/scorer.safetensors") for name in ("alone", "second"))
    torch.testing.assert_close(alone, second)
    train(load_recipe(recipe, [*cached, "policy.scorer.menu.1.options.among=[81]"]), tmp_path / "other_menu")
    assert len(made) == 60
    with FileLock(tmp_path / "cache/.lock"), pytest.raises(InputError, match="choose another cache"):
        train(load_recipe(recipe, cached), tmp_path / "third")


def test_a_menus_looks_at_the_lengths_serve_the_arm_with_no_anchor(recipe, tmp_path, monkeypatch, jsonl):
    looked, look = [], anchordlm.denoising.sampler.top_tokens
    monkeypatch.setattr(
        anchordlm.denoising.sampler, "top_tokens", lambda *given: looked.extend(given[1]) or look(*given)
    )
    settings = load_recipe(recipe, ["grpo.steps=0"])
    train(settings, tmp_path)
    assert not looked
    records = [record for record in jsonl(tmp_path / "rollouts.jsonl") if record["arm"] == "none"]
    holes = [Hole(f"# {record['task_id']}\ny = ", "\n", (1, 5)) for record in records]
    alone = denoise(load_backbone(settings.backbone.model, "cpu"), holes, Decoding(steps=2))
    assert len(looked) == 5 * 6
    assert [(record["text"], record["flops"]) for record in records] == [(made.text, made.flops) for made in alone]


def test_a_stopped_run_ends_with_the_same_weights(recipe, tmp_path):
    grpo = "{steps: 6, beta: 0.1, save_every: 2, validate_every: 2}"
    changed = load_recipe(recipe, ["policy.scorer.hidden=4", f"grpo={grpo}", "decoding.temperature=1.0"])
    train(changed, tmp_path / "whole")
    stopped = shutil.copytree(tmp_path / "whole", tmp_path / "stopped")
    for folder in ("policy", "checkpoints/grpo/checkpoint-6", "checkpoints/evaluation"):
        shutil.rmtree(stopped / folder)
    (stopped / "results.json").unlink()
    train(changed, stopped)
    for file in ("checkpoints/grpo/checkpoint-6/scorer.safetensors", "policy/scorer.safetensors", "validation.jsonl"):
        assert (stopped / file).read_bytes() == (tmp_path / "whole" / file).read_bytes()


@pytest.mark.parametrize("lora", ["null", "{rank: 8}"])
def test_a_causal_lm_adds_its_guesses_and_is_stored_only_with_an_adapter(recipe, model_folder, tmp_path, jsonl, lora):
    changes = [f"policy.model={model_folder('llama')}", f"policy.lora={lora}", "policy.scorer.menu=[guesses]"]
    changes += ["warm_start.steps=2", "grpo.steps=2", "evaluation.arms=[policy, guess_alone]"]
    train(load_recipe(recipe, changes), tmp_path)
    assert len(list(tmp_path.glob("policy/*.safetensors"))) == 1 + (lora != "null")
    assert all(record["flops"] > 0 for record in jsonl(tmp_path / "rollouts.jsonl"))
    policy = load_policy(tmp_path / "policy")
    (menu,) = policy.menus(load_backbone(policy.backbone), [Hole("y =", "", (1, 5))])
    assert menu.features[:, FEATURES.index("has_source_log_prob")].sum() > 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("policy.scorer.menu=[lenghts]", "Did you mean 'lengths'"),
        ("policy.scorer.menu=[templates]", "templates has nothing to offer"),
        ("policy={kind: writer, model: scratch, scorer: {hidden: 4}}", "Only a scorer reads"),
        ("policy.model=gpt2", "Add `guesses` to its menu"),
        ("policy.scorer.menu=[{name: templates, options: {texts: if}}]", "templates, options.texts"),
        ("policy.scorer.menu=[{name: tokens, options: {count: four}}]", "options.count: should be a valid integer"),
        ("grpo.loss_type=dapo", "has no grpo.loss_type"),
    ],
)
def test_bad_settings_are_refused_before_weights_load(recipe, tmp_path, no_weights, change, message):
    with pytest.raises(InputError, match=message):
        train(load_recipe(recipe, [change]), tmp_path)


def test_a_source_is_another_once_a_file_that_it_reads_has_changed(recipe, tmp_path):
    source = SourceSettings(name=f"{recipe.with_name('mine.py')}:numbers", options={"among": str(tmp_path / "a.txt")})
    identities = [(tmp_path / "a.txt").write_text(text) and source_identity(source) for text in ("1", "2", "1")]
    assert identities[0] == identities[2] != identities[1]


def test_a_run_that_could_not_work_says_why(recipe, tmp_path):
    with pytest.raises(InputError, match="can't lie in"):
        train(load_recipe(recipe, [f"cache={tmp_path / 'run/cache'}"]), tmp_path / "run")
    blocks = ["env.length=[1, 1]", "decoding={length: 1, block: 1, steps: 1}", "evaluation.arms=[oracle]"]
    with pytest.raises(InputError, match=r"its reference's length\. Task 14"):
        train(load_recipe(recipe, blocks), tmp_path / "run")
    with pytest.raises(InputError, match="only one choice"):
        train(load_recipe(recipe, ["policy.scorer.menu=[guesses]", "policy.model=null"]), tmp_path / "run")


def test_arms_with_the_policys_compute_pay_once_for_choosing_a_length(recipe, tmp_path):
    changes = ["grpo.steps=0", "decoding.steps=1", "env.length=[8, 12]", "policy.scorer.menu=[tokens]"]
    results = train(load_recipe(recipe, [*changes, "evaluation.arms=[none_matched, best_of_n, policy]"]), tmp_path)
    passes = {row["arm"]: row["forward_passes"] for row in results["rows"]}
    assert passes["none"] == 5 + 1 < passes["policy"] - 2
    assert passes["best_of_n"] <= passes["none_matched"] == pytest.approx(passes["policy"] + 0.5, abs=0.6)


def test_a_policy_with_no_model_is_a_scorer_and_learns_at_a_scorers_rate():
    parts = {"env": {"name": "generated"}, "backbone": {"model": "some/backbone"}, "grpo": {"batch_size": 16}}
    scorer, writer = (load_recipe(parts | {"policy": policy}) for policy in ({"max_tokens": 3}, {"model": "gpt2"}))
    assert (scorer.policy.kind, scorer.grpo.learning_rate, scorer.grpo.batch_size) == ("scorer", 0.03, 16)
    assert (writer.policy.kind, writer.grpo.learning_rate) == (None, 2e-5)


def test_two_processes_learn_what_one_does(recipe, python, tmp_path):
    (tmp_path / "job.py").write_text(UNEQUAL_GRADIENTS)
    done = python(tmp_path / "job.py", recipe, tmp_path / "two", processes=2).wait()
    assert done.returncode == 0, done.stderr
    train(load_recipe(recipe, ["grpo.steps=10"]), tmp_path / "one")
    weights = (
        load_file(tmp_path / name / "checkpoints/grpo/checkpoint-10/scorer.safetensors") for name in ("one", "two")
    )
    torch.testing.assert_close(*weights, atol=1e-3, rtol=1e-3)


def test_the_example_policy_has_a_weight_for_each_feature_and_source():
    assert Scorer.load(EXAMPLE).rules.shape == (len(RULES), len(FEATURES) + 2)


@pytest.mark.hub
def test_the_example_policy_fills_a_line_of_unknown_length():
    policy = load_policy(EXAMPLE)
    backbone = load_backbone(policy.backbone, dtype="float32")
    hole = Hole(
        "# Add up a list.\ndef total(numbers):\n    result = 0\n", "\n        result += n\n    return result\n", "auto"
    )
    (rollout,) = denoise(backbone, [hole], policy.decoding, policy.propose(backbone, [hole]))
    assert rollout.text == "    for n in numbers:"


def test_a_shortlist_spares_the_passes_of_the_other_lengths(recipe, tmp_path):
    settings = load_recipe(recipe, ["grpo.steps=0", "policy.scorer.lengths=[2, 4, 9]", "evaluation.arms=[policy]"])
    train(settings, tmp_path)
    backbone = load_backbone(settings.backbone.model, "cpu")
    holes = [Hole("y = ", "\n", lengths) for lengths in ((1, 5), (5, 7), 3)]
    shortlisted, outside, fixed = load_policy(tmp_path).menus(backbone, holes)
    assert {choice.length for choice in shortlisted.choices} == {2, 4}
    assert shortlisted.choices[0].passes == len(shortlisted.choices)
    assert {choice.length for choice in outside.choices} == {5, 6, 7}
    assert {choice.length for choice in fixed.choices} == {None}

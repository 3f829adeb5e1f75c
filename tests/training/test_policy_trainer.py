import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from anchordlm import (
    Anchor,
    Constraint,
    Decoding,
    InputError,
    Task,
    denoise,
    load_backbone,
    load_policy,
    load_recipe,
    train,
)
from anchordlm.policy.base import LanguageModelPolicy
from anchordlm.policy.card import PolicyCard
from anchordlm.policy.kinds import Writer
from anchordlm.policy.proposals import is_barred, read_proposal
from anchordlm.policy.settings import PolicySettings
from anchordlm.rewards.grader import Grader
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.training.policy_trainer import PolicyTimes, SamplingTrainer, Workload, policy_trainer
from anchordlm.training.settings import Grpo, WarmStart
from anchordlm.training.trl_grpo import AnchorReward
from anchordlm.training.warm_start import WarmStartDataset

TASK = Task("t", "Write f.", ("assert f() == 1",))


def reward_for(recipe, engine, task):
    card = PolicyCard.new(recipe.policy.model_copy(update={"kind": "writer"}), engine.backbone, engine.decoding)
    policy = LanguageModelPolicy(card, engine.backbone.model, None)
    return AnchorReward(engine.backbone, policy, [task], recipe.rewards)


def dataset_for(recipe, engine, tasks, folder):
    kind, decay = Writer(recipe.policy.limits), recipe.anchortree.decay
    return WarmStartDataset(recipe.warm_start, kind, engine, tasks, recipe.seed, folder / "search.jsonl", decay)


def test_every_proposal_is_scored_and_counted_and_a_group_shares_its_noise(debug_recipe, backbone):
    recipe, metrics = load_recipe(debug_recipe, ["policy.max_anchors=2", "grpo.group_size=8"]), {}
    engine = RolloutEngine(backbone, Decoding(length=30, steps=2, temperature=5.0), Grader(recipe.rewards), 8)
    texts = ["no anchor", "junk", '@99 "q"', '@0 "zq" @1 "q"', '@0 "q"', '@0 "q"', '@1 "q"', "no anchor"]
    reward = reward_for(recipe, engine, TASK)
    scores = reward(texts, ["t"] * 8, SimpleNamespace(global_step=0), metrics.__setitem__)
    assert scores[1:4] == pytest.approx([scores[0] - 0.5] * 3)
    assert (scores[4], scores[7]) == (scores[5], scores[0])
    assert (metrics["anchors/valid"], metrics["anchors/none"], metrics["anchors/distinct"]) == (5 / 8, 2 / 8, 3)
    assert [metrics[f"anchors/{reason}"] for reason in ("malformed", "out_of_range", "overlapping")] == [1 / 8] * 3
    assert sum(scores) / 8 == pytest.approx(metrics["reward/success"] + 0.5 * metrics["reward/letters"] - 0.5 * 3 / 8)


def test_the_warm_start_skips_answers_that_break_the_constraint(debug_recipe, backbone, tmp_path):
    recipe = load_recipe(debug_recipe, ["warm_start.no_anchor_share=0.25", "warm_start.search_tasks=0"])
    engine = RolloutEngine(backbone, Decoding(length=8), Grader(recipe.rewards), 8)
    task = Task("t", "p", reference="zz=1", alternatives=("qq=1",), constraints=(Constraint("avoid", "name", "zz"),))
    dataset = dataset_for(recipe, engine, [task], tmp_path)
    targets = [dataset[index][1] for index in range(400)]
    assert set(targets) == {"no anchor", '@0 "qq"', '@1 "q="', '@2 "=1"'}
    assert targets.count("no anchor") == pytest.approx(100, abs=30)


def test_the_search_teaches_the_best_spans_and_no_anchor_where_none_matters(debug_recipe, backbone, tmp_path):
    (tmp_path / "r.py").write_text(
        "def r(task, anchors, text):\n    return task.prompt == 'p' and 'q' in str(anchors)\n"
    )
    changes = ["warm_start={no_anchor_share: 0, search_spans: 30}"]
    recipe = load_recipe(debug_recipe, [*changes, f"rewards=[{{name: '{tmp_path}/r.py:r'}}]"])
    engine = RolloutEngine(backbone, Decoding(length=8, steps=1), Grader(recipe.rewards), 8)
    tasks = [Task(name, name, reference="zzqzz", answer="1") for name in "pj"]
    expected = {("p", '@1 "zq"'), ("p", '@2 "qz"'), ("j", "no anchor")}
    for each in (engine, replace(engine, grader=None)):  # the second finds the search saved
        dataset = dataset_for(recipe, each, tasks, tmp_path)
        assert {(dataset[index][0][0], dataset[index][1]) for index in range(60)} == expected
    hard = dataset_for(recipe, engine, [*tasks, replace(tasks[1], task_id="k")], tmp_path)
    assert "no anchor" not in {hard[index][1] for index in range(60)}


def test_a_warm_start_from_rollouts_teaches_spans_of_replies_that_succeed(debug_recipe, backbone, tmp_path):
    changes = ["warm_start={source: rollouts, draft_samples: 2, search_tasks: 0, no_anchor_share: 0}"]
    recipe = load_recipe(debug_recipe, [*changes, "policy.max_tokens=3"])
    engine = RolloutEngine(backbone, Decoding(length=12, steps=2, suppress_end="ban"), Grader(["success"]), 8)
    tasks = [Task(name, name, reference="~" * 12, verifier=lambda task, _: task.prompt == "p") for name in "pj"]
    dataset, (reply,) = dataset_for(recipe, engine, tasks, tmp_path), engine.denoise(tasks[:1], [[]], 0)
    examples, written = [dataset[index] for index in range(30)], backbone.codec.encode(reply.text)
    anchors = {
        one for _, text in examples for one in read_proposal(text, backbone.codec, 12, recipe.policy.limits).anchors
    }
    assert {prompt[0] for prompt, _ in examples} == {"p"}
    assert len(anchors) > 1 and "~" not in reply.text
    assert all(anchor.text == backbone.codec.decode(written[anchor.position :][:3]) for anchor in anchors)


def test_a_barred_answer_is_never_taught_rewarded_or_evaluated(debug_recipe, backbone, tmp_path):
    changes = ["policy.bar_answer=true", "warm_start={search_tasks: 0}", "grpo.group_size=2"]
    recipe, metrics = load_recipe(debug_recipe, changes), {}
    engine = RolloutEngine(backbone, Decoding(length=8, steps=1), Grader(recipe.rewards), 8)
    task = Task("t", "p", reference="3+4=7.", answer="7")
    dataset = dataset_for(recipe, engine, [task], tmp_path)
    assert {dataset[index][1] for index in range(99)} == {"no anchor", '@0 "3+"', '@1 "+4"', '@2 "4="'}
    reward = reward_for(recipe, engine, task)
    barred, plain = reward(['@0 "=7"', "no anchor"], ["t", "t"], SimpleNamespace(global_step=0), metrics.__setitem__)
    assert (barred, metrics["anchors/barred"], metrics["anchors/holds_answer"]) == (plain - 0.5, 0.5, 0)
    assert is_barred(replace(task, answer="12"), [Anchor("2", 3), Anchor("= 1", 1)], recipe.policy.limits)
    barring = replace(engine, limits=recipe.policy.limits)
    (proposal,), (rollout,), _, _ = barring.run([task], 0, lambda _: [barring.checked_proposal(task, [Anchor("7", 0)])])
    assert (proposal.invalid, rollout.anchors) == ("barred", [])
    with pytest.raises(InputError, match="bar_answer needs final answers"):
        train(recipe, tmp_path / "run")


def test_grpo_moves_the_policy_towards_the_reward_and_leaves_the_backbone_alone(
    debug_recipe, finished_run, tmp_path, monkeypatch, jsonl
):
    (tmp_path / "early.py").write_text(
        "def early(task, anchors, text):\n    return float(bool(anchors) and anchors[0].position < 12)\n"
    )
    used = []
    monkeypatch.setattr(
        "anchordlm.rollouts.engine.load_backbone", lambda *args, **_: used.append(load_backbone(*args)) or used[0]
    )
    changes = [
        f"backbone.model={finished_run / 'backbone'}",
        "finetune=null",
        "env.train=12",
        "evaluation.arms=[policy]",
        "decoding={steps: 1, snap: 0}",
    ]
    changes += [
        f"rewards=[{{name: '{tmp_path}/early.py:early'}}]",
        "logging.every=5",
        "logging.report_to=[tensorboard]",
    ]
    changes += [
        "warm_start={steps: 120, learning_rate: 0.02, search_tasks: 0, save_every: 120}",
        "grpo={steps: 30, batch_size: 32, learning_rate: 0.005, save_every: 30}",
    ]
    train(load_recipe(debug_recipe, changes), tmp_path / "run")

    rewards = [row["reward/early"] for row in jsonl(tmp_path / "run/metrics.jsonl") if "reward/early" in row]
    assert rewards[0] + 0.25 < rewards[-1]
    stored, after = load_file(finished_run / "backbone/model.safetensors"), used[0].model.state_dict()
    assert all(torch.equal(after[name], tensor) for name, tensor in stored.items())
    assert all(parameter.grad is None for parameter in used[0].model.parameters())
    events = b"".join(path.read_bytes() for path in (tmp_path / "run/checkpoints/grpo/tensorboard").iterdir())
    assert all(name in events for name in (b"reward/early", b"anchors/valid", b"time/denoise"))


def test_a_saved_policy_knows_its_backbone_and_repeats_the_evaluation(finished_run, tmp_path, jsonl):
    moved = shutil.copytree(finished_run, tmp_path / "moved")
    policy = load_policy(moved / "policy", device="cpu")
    assert policy.backbone == str(moved / "backbone")
    assert policy.decoding == Decoding(length=44, steps=2, temperature=1.0, snap=1)
    backbone = load_backbone(policy.backbone, device="cpu")
    records = [record for record in jsonl(moved / "rollouts.jsonl") if record["arm"] == "policy"]
    prompts, seeds = ([record[key] for record in records] for key in ("prompt", "noise_seed"))
    rollouts = denoise(backbone, prompts, policy.decoding, policy.propose(backbone, prompts), seeds)
    assert any(rollout.anchors for rollout in rollouts)
    for rollout, record in zip(rollouts, records, strict=True):
        assert (rollout.text, rollout.anchors) == (record["text"], [Anchor(**each) for each in record["anchors"]])


@pytest.mark.parametrize(
    ("trainer", "timed", "seconds"),
    [
        # Setting up, the steps, two drafts for each task, and a search on the half that are solved.
        (policy_trainer(PolicySettings(kind="writer", model="scratch")), ("warm_start", "grpo"), 1 + 6 + 200 + 450),
        (policy_trainer(PolicySettings(kind="guesser", model="scratch")), ("warm_start", "grpo"), 1 + 6 + 200),
        (policy_trainer(PolicySettings(kind="writer", start="saved")), ("warm_start", "grpo"), 1),
        (SamplingTrainer(PolicySettings(kind="mine.py:Table")), ("warm_start", "grpo"), 1),
        (policy_trainer(PolicySettings(model="a/model", kind="scorer", lora={})), ("warm_start",), 1 + 6 + 100 * 7),
    ],
)
def test_each_trainer_forecasts_only_the_warm_start_that_it_runs(trainer, timed, seconds):
    work = Workload(WarmStart(steps=3, source="rollouts", draft_samples=3), Grpo(), Decoding(length=8), 100, 10, 2)
    unit = {"menu": 5, "rollout": 1, "cached": 0, "none": 1, "more_steps": 4}
    trials = SimpleNamespace(
        seconds=unit, solved_share=0.5, menu_flops=1, choices_of_rules=2, distinct_choices=lambda *_: 3
    )
    assert trainer.timed_stages == timed
    assert trainer.forecast(work, PolicyTimes(setup=1, warm_start_step=2), trials).warm_start == seconds


def test_a_revisers_forecast_builds_each_menu_once_and_counts_later_samples_at_their_own_price():
    """GRPO draws all 512 tasks, with 100 samples of each. Half of their menus were built to pick the starting rule."""
    unit = {"menu": 1000, "rule": 10, "rules": 25, "early_sample": 2, "late_sample": 1, "rollout": 4}
    work = Workload(WarmStart(), Grpo(steps=100, batch_size=512, group_size=16), Decoding(), 512, 7, 2)
    trials = SimpleNamespace(seconds=unit, menu_flops=1)
    forecast = policy_trainer(PolicySettings(kind="reviser")).forecast(work, PolicyTimes(), trials)
    assert (forecast.warm_start, forecast.grpo) == (256 * 1025, 256 * 1000 + 512 * (32 * 2 + 68) + 7 * 1020)


def test_other_folders_are_not_policies_and_are_not_overwritten(finished_run, tmp_path):
    with pytest.raises(InputError, match="holds no policy"):
        load_policy(tmp_path)
    with pytest.raises(InputError, match="holds a backbone, not a policy"):
        load_policy(finished_run / "backbone")
    with pytest.raises(InputError, match="isn't an empty folder"):
        load_policy(finished_run / "policy").save(finished_run / "backbone")

import math
import random
from itertools import groupby, permutations, product
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from anchordlm import Anchor, Decoding, InputError, denoise, load_backbone, load_recipe, train_backbone
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.training import backbone_grpo
from anchordlm.training.estimators import (
    ESTIMATORS,
    backbone_advantages,
    coupled,
    d1,
    lay_out,
    sequence_losses,
    token_losses,
    token_scores,
)


def rolled_out(backbone, length, anchors=()):
    (rollout,) = denoise(backbone, ["a + b"], Decoding(length=length, suppress_end="ban", block=length), [anchors])
    return backbone.codec.canvas("a + b", length), rollout


def test_a_pair_of_masks_scores_each_token_exactly_once():
    rng = random.Random(0)
    for size in range(60):
        written = sorted(rng.sample(range(5, 99), size))
        whole, first, second = coupled(range(5), written, rng.uniform(0.2, 0.8), rng)
        assert sorted(first.masked + second.masked) == written == whole.masked


def test_d1_masks_the_whole_answer_and_some_of_the_prompt():
    ((masked, weight),) = d1(range(10_000), [10_001, 10_003], 0.5, random.Random(0))
    assert (masked[-2:], weight) == ([10_001, 10_003], 1) and len(masked) == pytest.approx(1500, abs=100)


@pytest.mark.parametrize("name", ["llada", "dream"])
def test_both_pairs_have_the_mean_over_all_masks_and_the_coupled_one_varies_less(conformance, name):
    backbone, noise = conformance(name), 0.4
    canvas, rollout = rolled_out(backbone, 3)
    clean, start = torch.tensor([*canvas.before, *rollout.token_ids]), len(canvas.before)

    def score(mask):
        ids = clean.masked_fill(torch.tensor([False] * start + list(mask)), backbone.codec.mask_id)
        return backbone.logits(ids[None])[0].log_softmax(-1)[range(start, start + 3), clean[start:]] * torch.tensor(
            mask
        )

    def mean(share):
        return (
            sum(
                share ** sum(each) * (1 - share) ** (3 - sum(each)) * score(each)
                for each in product([False, True], repeat=3)
            )
            / share
        )

    exact, spreads = (score([True] * 3) + mean(noise) + mean(1 - noise)) / 2, {}
    for estimator in ("coupled", "independent"):
        views = lay_out(ESTIMATORS[estimator], [(canvas, rollout)] * 1000, backbone.codec, noise, random.Random(0))
        scores = token_scores(backbone.model, **views)[:, start - backbone.codec.shift :][:, :3]
        assert ((scores.mean(0) - exact).abs() < 4 * scores.std(0) / math.sqrt(1000)).all()
        spreads[estimator] = scores.var(0)
    saving = spreads["independent"] - spreads["coupled"]  # the halves of a pair have the covariance -v v'
    assert (saving > 0).all() and saving.sum().item() == pytest.approx(
        mean(noise).dot(mean(1 - noise)).item() / 2, rel=0.3
    )


def test_espo_estimates_the_log_likelihood_averaged_over_all_orders(conformance):
    backbone = conformance("llada")
    canvas, rollout = rolled_out(backbone, 3)
    clean, start = torch.tensor([*canvas.before, *rollout.token_ids]), len(canvas.before)

    def log_prob(column, *still_masked):
        ids = clean.index_fill(0, torch.tensor([column, *still_masked]), backbone.codec.mask_id)
        return backbone.logits(ids[None])[0].log_softmax(-1)[column, clean[column]].item()

    exact = sum(log_prob(*order[at:]) for order in permutations(range(start, start + 3)) for at in range(3)) / 6
    views = lay_out(ESTIMATORS["espo"], [(canvas, rollout)] * 2000, backbone.codec, 0.5, random.Random(0))
    bounds = token_scores(backbone.model, **views).sum(1)
    assert abs(bounds.mean() - exact) < 4 * bounds.std() / math.sqrt(2000) < abs(exact) / 20


def test_espos_ratio_and_divergence_are_of_whole_rollouts():
    scores, zeros = torch.tensor([[4.0, 1 / 4, 1], [9, 1, 1], [9, 1, 1]]).log(), torch.zeros(3, 3)
    losses, divergence = sequence_losses(scores, zeros, zeros, torch.tensor([[1], [1], [-1]]), 0.5, torch.tensor(2))
    assert losses.flatten().tolist() == pytest.approx([-1, -1.5, 3])
    assert divergence.flatten().tolist() == pytest.approx([0, *[math.log(9) ** 2 / 4] * 2], abs=1e-6)


@pytest.mark.parametrize("estimator", ["coupled", "independent", "d1"])
def test_anchors_and_what_follows_the_end_get_no_gradient(backbone, estimator):
    canvas, rollout = rolled_out(backbone, 8, [Anchor("zq", 2)])
    rollout.token_ids[5] = backbone.codec.end_id
    views, start = (
        lay_out(ESTIMATORS[estimator], [(canvas, rollout)] * 30, backbone.codec, 0.5, random.Random(0)),
        len(canvas.before),
    )
    assert (views["input_ids"][..., start + 2 : start + 4] == torch.tensor(backbone.codec.encode("zq"))).all()
    assert (token_scores(backbone.model, **views).any(0).nonzero()[:, 0] - start).tolist() == [0, 1, 4, 5]


def test_advantages_are_against_the_mean_of_the_group_or_of_the_others():
    def advantages(rewards, baseline):
        return backbone_advantages(rewards, len(rewards), baseline).tolist()

    rewards = np.random.default_rng(0).random(6)
    assert advantages(rewards, "mean") == pytest.approx(rewards - rewards.mean())
    others = [np.delete(rewards, index).mean() for index in range(6)]
    assert advantages([*rewards, None], "leave_one_out") == pytest.approx([*(rewards - others), 0])
    assert advantages([0.1] * 3, "mean") == advantages([None, 1, None], "leave_one_out") == [0] * 3


def test_the_loss_is_clipped_only_where_the_update_has_gone_far_enough():
    scores = torch.tensor([2.0, 2.0, 0.25, 0.25, 1.2]).log().requires_grad_()
    losses, divergence = token_losses(scores, torch.zeros(5), torch.zeros(5), torch.tensor([1, -1, 1, -1, 1]), 0.5)
    assert losses.tolist() == pytest.approx([-1.5, 2, -0.25, 0.5, -1.2])
    assert torch.autograd.grad(losses.sum(), scores)[0].tolist() == pytest.approx([0, 2, -0.25, 0, -1.2])
    assert divergence[0].item() == pytest.approx(math.log(2) - 0.5)


@pytest.fixture(scope="module")
def finetuned(debug_recipe, tmp_path_factory):
    return train_backbone(load_recipe(debug_recipe), tmp_path_factory.mktemp("finetuned"))


@pytest.fixture
def recipe(debug_recipe, finetuned, tmp_path):
    (tmp_path / "longer.py").write_text("def longer(task, anchors, text):\n    return len(text) / 40\n")
    start = [f"backbone.model={finetuned}", "finetune=null", "decoding.length=10", "logging.every=4"]
    start += [
        f"rewards=[{{name: '{tmp_path}/longer.py:longer'}}]",
        "reinforce={steps: 4, batch_size: 8, save_every: 2}",
    ]
    return lambda *more: load_recipe(debug_recipe, [*start, "reinforce.learning_rate=0.02", *more])


@pytest.mark.parametrize("estimator", ["coupled", "d1", "espo"])
def test_the_backbone_moves_towards_the_reward(recipe, estimator, tmp_path, jsonl):
    changes = [
        f"reinforce.estimator={estimator}",
        "reinforce.steps=24",
        "reinforce.batch_size=32",
        "reinforce.save_every=24",
        "measures={draws: 2}",
    ]
    folder = train_backbone(recipe(*changes), tmp_path / "run")
    first, *_, last = (row for row in jsonl(tmp_path / "run/metrics.jsonl") if "reward" in row)
    assert first["reward"] + 0.2 < last["reward"] and last["kl"] > 0
    assert denoise(load_backbone(folder), ["f"], Decoding(length=10))[0].token_ids.count(1) == 0
    assert all("ar_ness" in (tmp_path / "run" / each / "measures.json").read_text() for each in ("", "before_rl"))


def test_rollouts_have_their_own_steps_and_temperature_and_the_measures_keep_the_recipes(recipe, tmp_path, monkeypatch):
    seen, original = [], RolloutEngine.denoise

    def watched(engine, *arguments):
        seen.append((engine.decoding.steps, engine.decoding.temperature))
        return original(engine, *arguments)

    monkeypatch.setattr(RolloutEngine, "denoise", watched)
    changes = ["decoding={steps: 2, temperature: 0}", "reinforce={steps: 1, rollout_steps: 7}", "measures={draws: 2}"]
    train_backbone(recipe(*changes), tmp_path / "run")
    assert [key for key, _ in groupby(seen)] == [(2, 0), (7, 1), (2, 0)]


def test_an_anchored_lora_run_resumes_to_the_same_weights_in_other_parts(recipe, tmp_path, monkeypatch):
    changes = [
        "reinforce.lora={rank: 2}",
        "reinforce.anchors=oracle",
        "reinforce.anchored_share=1",
        "reinforce.batch_size=32",
    ]
    whole, draw = train_backbone(recipe(*changes), tmp_path / "whole"), backbone_grpo.RolloutSampler.draw

    def killed(self, number):
        if number:
            raise KeyboardInterrupt
        return draw(self, number)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(backbone_grpo.RolloutSampler, "draw", killed)
        train_backbone(recipe(*changes), tmp_path / "cut")
    resumed = train_backbone(recipe(*changes, "reinforce.accumulation=2"), tmp_path / "cut")
    ours, theirs = (load_file(each / "adapter_model.safetensors") for each in (whole, resumed))
    assert any(each.any() for name, each in ours.items() if "lora_B" in name)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_a_run_with_lora_over_its_own_start_can_be_moved(debug_recipe, tmp_path):
    writer = Path(__file__).parents[1] / "stored/v1/policy"
    changes = ["reinforce={steps: 1, batch_size: 8, lora: {rank: 2}}", f"reinforce.anchors={writer}"]
    before = load_backbone(train_backbone(load_recipe(debug_recipe, changes), tmp_path / "run")).logits([[5, 2]])
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert torch.equal(load_backbone(moved / "backbone").logits([[5, 2]]), before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("reinforce.anchors=nowhere", "holds no policy"),
        ("reinforce.iterations=3", "multiple of iterations"),
        ("backbone.quantize=4bit", "quantize"),
        ("reinforce.rollout_steps=1", "rollout_steps: 10 tokens make 2 blocks"),
    ],
)
def test_bad_settings_are_refused_before_any_weights_load(recipe, no_weights, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        train_backbone(recipe(change, "decoding.block=5"), tmp_path / "run")


def test_two_processes_share_a_group_and_draw_what_one_does(python, recipe, tmp_path, jsonl):
    alone = recipe("logging.every=1", "reinforce.steps=2")
    train_backbone(alone, tmp_path / "one")
    result = python(
        "-m", "anchordlm", "train-backbone", "one/recipe.yaml", "--out", "two", processes=2, cwd=tmp_path
    ).wait()
    assert result.returncode == 0, result.stderr[-4000:]
    one, two = (jsonl(tmp_path / name / "metrics.jsonl")[0] for name in ("one", "two"))
    # In a draw's first update every ratio is 1, so the loss is the advantages' mean over tokens, whatever the masks.
    assert one["loss"] and (two["reward"], two["loss"]) == pytest.approx((one["reward"], one["loss"]), abs=1e-4)

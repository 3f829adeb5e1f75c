"""A policy that writes no text is added in one file, with no change to the package."""

import json

import pytest
import torch

from anchordlm import (
    Anchor,
    Candidate,
    ChoicePolicy,
    Decoding,
    Hole,
    InputError,
    load_backbone,
    load_policy,
    load_recipe,
    train,
)
from anchordlm.policy.settings import PolicySettings

CANDIDATES = [Candidate([Anchor(word, position)]) for position in (0, 2, 9) for word in ("q", "z")]


class Table(ChoicePolicy):
    """A table of logits over fixed positions and words."""

    def new_network(self):
        return torch.nn.ParameterDict({"logits": torch.zeros(len(CANDIDATES))})

    def choices(self, backbone, prompt):
        return CANDIDATES, self.network["logits"]


def z_in_the_middle(task, anchors, text):
    return float(anchors == [Anchor("z", 2)])


@pytest.fixture(scope="module")
def recipe(model_folder, tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "recipe.yaml"
    path.with_name("prompts.txt").write_text("\n".join(f"Prompt {number}" for number in range(20)))
    settings = {
        "device": "cpu",
        "env": {"name": "text", "data": "prompts.txt"},
        "backbone": {"model": model_folder("modernbert")},
        "decoding": {"length": 4, "steps": 2},
        "policy": {"kind": f"{__file__}:Table"},
        "grpo": {"steps": 10, "batch_size": 16, "learning_rate": 0.3, "beta": 0.01, "save_every": 5},
        "rewards": [f"{__file__}:z_in_the_middle"],
        "evaluation": {"arms": ["warm_start", "policy"]},
    }
    path.write_text(json.dumps(settings))
    return path


def test_it_is_trained_saved_loaded_and_reported(recipe, tmp_path, jsonl):
    results = train(load_recipe(recipe), tmp_path)
    rewards = {row["arm"]: row["rewards"]["z_in_the_middle"]["mean"] for row in results["rows"]}
    assert rewards == {"none": 0, "warm_start": 0, "policy": 1}
    first, *_ = jsonl(tmp_path / "metrics.jsonl")
    assert first["anchors/out_of_range"] > 0 and first["kl"] > 0  # position 9 is off the canvas
    assert first["reward"] == pytest.approx(first["reward/z_in_the_middle"] - 0.5 * first["anchors/out_of_range"])
    for folder in (tmp_path, tmp_path / "checkpoints/grpo/checkpoint-10"):
        policy = load_policy(folder)
        assert type(policy).__name__ == "Table"
        assert policy.propose(load_backbone(policy.backbone), ["A new prompt"]) == [[Anchor("z", 2)]]
    report = (tmp_path / "report.html").read_text()
    assert "test_own_policy.py:Table" in report and results["validation"]["conclusion"] in report


@pytest.mark.parametrize(
    ("change", "message"),
    [("grpo.optimizer=muon", "has no grpo.optimizer"), ("policy.model=gpt2", "leave policy.model out")],
)
def test_settings_for_a_causal_lm_are_refused(recipe, tmp_path, no_weights, change, message):
    with pytest.raises(InputError, match=message):
        train(load_recipe(recipe, [change]), tmp_path)


def test_a_candidate_may_choose_a_holes_length_and_needs_a_logit(backbone):
    policy = Table.new(PolicySettings(kind=f"{__file__}:Table"), backbone, Decoding(length=4))
    policy.choices = lambda *_: ([Candidate([Anchor("z", 0)], length=3)], torch.zeros(1))
    proposals = policy.proposals(backbone, [Hole("a", "b", "auto"), Hole("a", "b", 3), Hole("a", "b", 2)])
    assert [(each.length, each.invalid) for each in proposals] == [(3, None), (None, None), (None, "wrong_length")]
    assert proposals[0].flops == 2 * len(CANDIDATES)
    policy.choices = lambda *_: (CANDIDATES, torch.zeros(1))
    with pytest.raises(InputError, match="one logit for each"):
        policy.propose(backbone, ["a"])

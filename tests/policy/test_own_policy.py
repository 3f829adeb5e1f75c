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
    compare,
    load_backbone,
    load_policy,
    load_recipe,
    train,
)
from anchordlm.policy.settings import PolicySettings
from anchordlm.workflows.export import export
from anchordlm.workflows.generate import Generator, Request
from anchordlm.workflows.pilot import pilot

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


@pytest.fixture(scope="module")
def run(recipe):
    train(load_recipe(recipe), recipe.with_name("run"))
    return recipe.with_name("run")


def test_it_is_trained_saved_loaded_and_reported(run, jsonl):
    results = json.loads((run / "results.json").read_text())
    rewards = {row["arm"]: row["rewards"]["z_in_the_middle"]["mean"] for row in results["rows"]}
    assert rewards == {"none": 0, "warm_start": 0, "policy": 1}
    first, *_ = jsonl(run / "metrics.jsonl")
    assert first["anchors/out_of_range"] > 0 and first["kl"] > 0  # position 9 is off the canvas
    assert first["reward"] == pytest.approx(first["reward/z_in_the_middle"] - 0.5 * first["anchors/out_of_range"])
    for folder in (run, run / "checkpoints/grpo/checkpoint-10"):
        policy = load_policy(folder)
        assert type(policy).__name__ == "Table"
        assert policy.propose(load_backbone(policy.backbone), ["A new prompt"]) == [[Anchor("z", 2)]]
    report = (run / "report.html").read_text()
    assert "test_own_policy.py:Table" in report and results["validation"]["conclusion"] in report


def test_its_export_bundles_its_code_and_generates(run, tmp_path):
    exported = export(run, tmp_path / "exported")
    assert (exported / "policy_kind/test_own_policy.py").exists()
    assert "trust_remote_code" in (exported / "README.md").read_text()
    generator = Generator(Request(Decoding(), policy=str(exported)))
    ((_, rollout),) = generator.run([generator.row("A new prompt")])
    assert rollout.anchors == [Anchor("z", 2)]


def test_exporting_does_not_need_a_class_that_only_a_notebook_has(run, tmp_path):
    policy = load_policy(run)
    policy.card = policy.card.model_copy(update={"policy_kind": "__main__:Table"})
    policy.save(tmp_path / "saved")
    assert (export(tmp_path / "saved", tmp_path / "exported") / "network.safetensors").exists()


def test_another_run_starts_from_it(recipe, run, tmp_path):
    results = train(load_recipe(recipe, [f"policy={{start: {run}}}", "grpo.steps=1"]), tmp_path)
    assert {row["arm"]: row["rewards"]["z_in_the_middle"]["mean"] for row in results["rows"]}["warm_start"] == 1


def test_it_is_compared_and_skips_the_arms_of_other_kinds(recipe, run, tmp_path):
    settings = json.loads(recipe.read_text())
    comparison = {key: settings[key] for key in ("device", "decoding", "rewards")} | {
        "envs": [{"name": "text", "data": str(recipe.with_name("prompts.txt"))}],
        "backbones": [settings["backbone"]["model"]],
        "policies": [str(run)],
        "arms": ["none", "policy", "untrained", "guess_alone"],
        "probes": None,
    }
    rows = compare(comparison, tmp_path)["rows"]
    assert {row["arm"]: row["rewards"]["z_in_the_middle"]["mean"] for row in rows} == {"none": 0, "policy": 1}


def test_it_is_piloted_with_and_without_a_start(recipe, run, tmp_path):
    for changes in ([], [f"policy={{start: {run}}}"]):
        assert pilot(load_recipe(recipe, changes), tmp_path, 1e-9)["hours_by_stage"]["grpo"] > 0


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

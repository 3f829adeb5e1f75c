"""The sampler and saved policies give what they gave at commit d7e4cdb, which wrote golden.json. Never write it again.

Only the public API is used here, so that these tests outlast any change to the inside.
"""

import json
import random
from pathlib import Path

import pytest
import yaml

from anchordlm import Anchor, Decoding, Hole, denoise, load_backbone, load_env, load_policy

HERE = Path(__file__).parent
FAMILIES = ["llada", "dream", "llada_moe", "llada2", "a2d_qwen3", "nemotron", "sdar", "sdar_moe", "stable_diffcoder"]
BACKBONES = {
    **{family: HERE.parent / "conformance" / family for family in FAMILIES},
    "two_stages": HERE / "v2/run/backbone",
    "weight_head": HERE / "v8/backbone",
}
POLICIES = {"guesser": HERE / "v3", "writer": HERE / "v4", "scorer": HERE / "v5", "exported": HERE / "v7/exported"}
MODES = [
    {},
    {"order": "margin", "temperature": 1.0, "schedule": "proportional"},
    {"order": "entropy", "temperature": 0.7, "top_p": 0.8, "tempered": True, "snap": 1},
    {"order": "random", "temperature": 1.0, "suppress_end": "last"},
    {"order": "left_to_right", "threshold": 0.3},
    {"order": "uncertain_anchors", "schedule": "adaptive", "threshold": 0.4},
    {"remask": "cap", "remask_rate": 0.3, "temperature": 1.0},
    {"edit_threshold": 0.2, "edit_steps": 2, "eos_penalty": 2.0},
]
CACHED_MODES = [{"cache": "prefix", "block": 4}, {"cache": "dual", "block": 4, "threshold": 0.5}, {"trim": True}]


def rollouts(name):
    """For each mode, a line for each of two responses, a hole, and a hole of unknown length."""
    backbone, rng = load_backbone(BACKBONES[name], "cpu", "float32"), random.Random(name)
    lines = []
    for mode in MODES + CACHED_MODES if name in FAMILIES else MODES:
        texts = ["".join(rng.choices("abc xyz(", k=rng.randint(8, 16))) for _ in range(4)]
        prompts = [*texts[:2], Hole(texts[2], "):", 9), Hole(texts[3], "):", (6, 10))]
        anchors = [[], [Anchor("x", 2), Anchor("y", -1)], [Anchor("if", 3)], []]
        for each in denoise(backbone, prompts, Decoding(length=12, steps=6, **mode), anchors, rng.randrange(99)):
            lines.append(f"{each.token_ids} set at {each.set_at} in {each.forward_passes} passes, {each.anchors}")
    return lines


def choices(name):
    """A line for each of 40 holes: the policy's anchors, and the length and text that they lead to."""
    policy = load_policy(POLICIES[name], device="cpu")
    backbone = load_backbone(policy.backbone, "cpu", "float32")
    env = yaml.safe_load((POLICIES["scorer" if name == "exported" else name] / "recipe.yaml").read_text())["env"]
    tasks = load_env(**env | {"test": 40}).test[:40]
    proposed = policy.propose(backbone, tasks)
    made = denoise(backbone, tasks, policy.decoding, proposed)
    return [f"{list(anchors)} gives {each.token_ids}" for anchors, each in zip(proposed, made, strict=True)]


@pytest.fixture(scope="module")
def golden():
    return json.loads((HERE / "golden.json").read_text())


@pytest.mark.parametrize("name", BACKBONES)
def test_the_sampler_sets_the_same_tokens_at_the_same_steps(name, golden):
    assert rollouts(name) == golden["rollouts"][name]


@pytest.mark.parametrize("name", POLICIES)
def test_a_saved_policy_makes_the_same_choices(name, golden):
    assert choices(name) == golden["choices"][name]

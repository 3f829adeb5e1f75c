"""A run's hours, estimated from its shapes and the hardware."""

import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import torch

from anchordlm import InputError, load_recipe
from anchordlm.plan import plan_backbone_training, plan_training
from anchordlm.plan.hardware import find_hardware
from anchordlm.plan.hours import estimate_hours

CONFORMANCE = Path(__file__).parents[1] / "conformance"
H200 = find_hardware("auto", "h200")


def hours(recipe, *overrides, hardware=H200):
    recipe = load_recipe(recipe, overrides)
    return estimate_hours((plan_training if recipe.policy else plan_backbone_training)(recipe), hardware)


def test_the_range_holds_the_time_measured_at_llada_8bs_shape(tmp_path, no_weights):
    """docs/speed.md has 5.63 s on an H200, for 32 rows of 128 + 256 tokens in 16 steps."""
    folder = shutil.copytree(CONFORMANCE / "llada", tmp_path / "llada")
    shape = {"n_layers": 32, "d_model": 4096, "mlp_hidden_size": 12288, "n_heads": 32, "n_kv_heads": 32}
    config = json.loads((folder / "config.json").read_text()) | shape | {"max_sequence_length": 4096}
    (folder / "config.json").write_text(json.dumps(config))
    recipe = {
        "env": {"name": "generated", "train": 3, "validation": 4, "test": 32},
        "backbone": {"model": folder},
        "decoding": {"steps": 16, "temperature": 1.0},
        "finetune": {"steps": 0},
        "measures": {"samples": 1},
    }
    plan = plan_backbone_training(load_recipe(recipe))
    prompt = round(fmean(plan.backbone.codec.canvas(task.prompt, 1).size - 1 for task in plan.splits.train))
    once, twice = (
        hours(recipe, f"decoding.length={384 - prompt}", f"measures.samples={samples}").by_stage["measures"]
        for samples in (1, 2)
    )
    least, most = (3600 * (more - fewer) for fewer, more in zip(once, twice, strict=True))
    assert 5.63 / 4 < least < 5.63 < most < 5.63 * 2.5


@pytest.mark.parametrize("kind", ["writer", "guesser", "scorer", "composer", "reviser"])
def test_every_kind_of_policy_takes_longer_with_more_steps(debug_recipe, model_folder, kind):
    model = f", model: {model_folder('llama')}" if kind in ("writer", "guesser") else ""
    overrides = [f"policy={{kind: {kind}{model}}}", "warm_start={}"]
    if kind == "guesser":
        overrides += ["env={name: infill, source: generated, validation: 4, test: 6}", "evaluation.overlap=drop"]
    few, many = (hours(debug_recipe, *overrides, f"grpo.steps={steps}").by_stage for steps in (10, 1000))
    assert all(0 < least < most for least, most in few.values())
    assert all(more > less for less, more in zip(few["grpo"], many["grpo"], strict=True))
    assert few["evaluation"] == many["evaluation"]


def test_the_backbones_stages_and_the_seeds_are_counted(debug_recipe, no_weights):
    once = hours(debug_recipe).by_stage
    assert hours(debug_recipe, "seeds=[1, 2, 3]").by_stage["grpo"] == pytest.approx([3 * end for end in once["grpo"]])
    rounds = hours(debug_recipe, "alongside={rounds: 2, steps: 6}").by_stage
    assert rounds["finetune"] == pytest.approx([3 * end for end in once["finetune"]])
    assert rounds["grpo"] == pytest.approx([2 * end for end in once["grpo"]])
    alone = hours(debug_recipe, "policy=null", "reinforce={}", "measures={}").by_stage
    assert list(alone) == ["loading", "finetune", "reinforce", "measures"]


def test_an_encoder_with_a_decoder_is_counted(no_weights):
    least, most = hours("gemma_cpu", "env.train=3", "env.test=4").by_stage["finetune"]
    assert 0 < least < most


def test_a_slower_gpu_takes_longer(debug_recipe, no_weights):
    slower = hours(debug_recipe, hardware=find_hardware("auto", "30")).total
    assert all(more > less for less, more in zip(hours(debug_recipe).total, slower, strict=True))


@pytest.mark.parametrize(
    ("visible", "known"),
    [("NVIDIA H100 PCIe", "h100-pcie"), ("NVIDIA A100-SXM4-80GB", "a100"), ("NVIDIA L4", "l4"), ("Other", "h100")],
)
def test_the_visible_gpu_is_known_by_its_name(monkeypatch, visible, known):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: visible)
    assert find_hardware("auto").best == find_hardware("auto", known).best
    assert find_hardware("cpu").device == "cpu"


@pytest.mark.parametrize("name", ["0", "-5", "nan", ""])
def test_a_gpu_needs_a_name_or_a_speed(name):
    with pytest.raises(InputError, match=r"Unknown GPU .* TFLOPS, or one of: b200"):
        find_hardware("auto", name)

"""A key that asks for something is never accepted and then ignored."""

import re
from copy import deepcopy

import pytest
import yaml

from anchordlm import InputError, load_comparison, load_recipe, train_backbone
from anchordlm.recipes.checks import unused_keys
from anchordlm.recipes.loading import apply_overrides, load_any, shipped_paths

BASE = {"env": {"name": "generated"}, "backbone": {"model": "scratch"}, "finetune": {}, "policy": {"model": "scratch"}}
PRETRAINED = "backbone.model=org/model"


@pytest.mark.parametrize(
    ("unused", "others", "cure"),
    [
        ("backbone.size.window=2", ["backbone.family=llada"], "backbone.family=null"),
        ("backbone.size.window=2", ["backbone.size.layers=1"], "backbone.size.layers=2"),
        ("backbone.size.layers=5", [PRETRAINED], "backbone.model=scratch"),
        ("policy.size.width=32", ["policy.model=org/model"], "policy.model=scratch"),
        ("policy.size.layers=5", ["policy.kind=scorer"], "policy.kind=writer"),
        ("backbone.adapter=org/lora", [], PRETRAINED),
        ("finetune.anchor_weight=0.5", [], "finetune.objective=anchored"),
        ("finetune.ramp_share=0.5", [], "finetune.objective=anchored"),
        ("finetune.labels=rare", [], "finetune.predict_weights=true"),
        ("finetune.rare_count=2", ["finetune.objective=anchored"], "finetune.labels=rare"),
        ("finetune.anneal_share=0.5", [PRETRAINED], "backbone.family=causal"),
        ("reinforce.anchored_share=1", [], "reinforce.anchors=oracle"),
        ("reinforce.lora.rank=4", [PRETRAINED, "finetune.lora={rank: 8}"], "finetune.lora.rank=4"),
        ("decoding.remask_rate=0.5", [], "decoding.remask=cap"),
        ("decoding.loop_start=0.7", ["decoding.remask=cap"], "decoding.remask=loop"),
        ("decoding.steps=4", ["finetune=null", "policy=null", "acot={}"], "decoding.steps=null"),
        ("warm_start.draft_samples=2", [], "warm_start.source=rollouts"),
        ("warm_start.spans=anchortree", ["policy.kind=scorer"], "policy.kind=writer"),
    ],
)
def test_a_key_is_used_or_refused(tmp_path, unused, others, cure):
    message = re.escape(unused.partition("=")[0]) + " would have no effect: it needs"
    with pytest.raises(InputError, match=message):
        load_recipe(BASE, [*others, unused])
    (tmp_path / "a.yaml").write_text(yaml.safe_dump(apply_overrides(deepcopy(BASE), [*others, unused])))
    with pytest.raises(InputError, match=message):
        load_recipe(tmp_path / "a.yaml", ["seed=1"])
    assert unused_keys(load_recipe(tmp_path / "a.yaml", [cure])) == []


def test_a_policy_has_no_window():
    with pytest.raises(InputError, match=r"Only a backbone takes size\.window"):
        load_recipe(BASE, ["policy.size.window=2"])


def test_a_baseline_has_no_sampler():
    with pytest.raises(InputError, match=r"backbones\.5\.decoding\.order would have no effect"):
        load_comparison("compare_cpu", ["backbones.5.decoding.order=random"])
    assert load_comparison("compare_cpu", ["sweeps={remask: [cap]}", "decoding.remask_rate=0.5"])


def test_an_override_may_switch_a_recipes_keys_off_and_its_run_still_resumes(tmp_path):
    ablated = load_recipe("ancoder_cpu", ["finetune.objective=masked_diffusion"])
    assert [unused.key for unused in unused_keys(ablated)] == ["finetune.anchor_weight", "finetune.ramp_share"]
    assert load_recipe(ablated, ["finetune.steps=1"]).finetune.anchor_weight == 0.3
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(ablated.model_dump()))
    (tmp_path / "anchordlm.json").touch()
    assert load_recipe(tmp_path / "recipe.yaml").model_dump() == ablated.model_dump()
    with pytest.raises(InputError, match="anchor_weight would have no effect"):
        load_recipe("ancoder_cpu", ["finetune.objective=masked_diffusion", "finetune.anchor_weight=1"])


def test_an_adapter_that_is_trained_further_keeps_its_rank(model_folder, tmp_path):
    first = [f"backbone.model={model_folder('modernbert')}", "finetune={steps: 0, lora: {rank: 2}}", "policy=null"]
    recipe = load_recipe(
        BASE, [*first, "env={name: generated, train: 2, validation: 1, test: 1}", "decoding.length=200"]
    )
    folder = train_backbone(recipe, tmp_path / "first")
    with pytest.raises(InputError, match=r"finetune\.lora\.rank is 4, but the backbone's adapter.* has 2"):
        train_backbone(load_recipe(recipe, [f"backbone.model={folder}", "finetune.lora.rank=4"]), tmp_path / "second")


@pytest.mark.parametrize("name", shipped_paths())
def test_a_shipped_recipe_uses_all_its_keys(name):
    assert unused_keys(load_any(name, [])) == []

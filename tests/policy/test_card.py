"""A policy is never paired, without a word, with a model that has changed since it was trained."""

import json
import shutil

import pytest
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForMaskedLM

from anchordlm import Decoding, InputError, Policy, load_backbone, load_comparison, load_policy
from anchordlm.plan.comparison import plan_comparison
from anchordlm.policy.card import TrainingTasks
from anchordlm.policy.loading import with_start
from anchordlm.policy.settings import PolicySettings
from anchordlm.rewards.grader import Grader
from anchordlm.utils.digests import digest
from anchordlm.utils.storage import write_lines
from anchordlm.workflows.export import export


def retrain(folder):
    (file,) = folder.glob("*.safetensors")
    save_file({name: weight + 0.01 for name, weight in load_file(file).items()}, file, {"format": "pt"})


@pytest.fixture
def saved(tmp_path, model_folder):
    """saved(backbone) is the folder of a LoRA policy. Its models are tmp_path's `base`, `bert` and `adapter`."""
    shutil.copytree(model_folder("llama"), tmp_path / "base")
    shutil.copytree(model_folder("bert"), tmp_path / "bert")
    (tmp_path / "bert/training_args.bin").write_text("an export leaves this out")
    model = AutoModelForMaskedLM.from_pretrained(str(tmp_path / "bert"))
    get_peft_model(model, LoraConfig(r=2, target_modules=["query"])).save_pretrained(tmp_path / "adapter")

    def save(name=tmp_path / "bert", **options):
        backbone = load_backbone(name, **options)
        Policy.from_model(tmp_path / "base", backbone, Decoding(length=4), lora={"rank": 2}).save(tmp_path / "policy")
        return tmp_path / "policy"

    return save


def plan(policy, backbone):
    envs = [{"name": "generated", "train": 1, "validation": 1, "test": 1}]
    recipe = load_comparison({"envs": envs, "backbones": [backbone], "policies": [policy], "arms": ["policy"]})
    return plan_comparison(recipe, Grader(recipe.rewards))


def start(policy, backbone, **settings):
    return with_start(PolicySettings(start=str(policy), **settings), str(backbone))


@pytest.mark.parametrize(
    ("name", "adapter", "changed"),
    [("bert", None, "bert"), ("bert", "adapter", "adapter"), ("adapter", None, "adapter"), ("adapter", None, "bert")],
)
def test_a_backbone_that_was_retrained_in_place_is_refused_until_it_is_named(saved, tmp_path, name, adapter, changed):
    backbone, options = tmp_path / name, {"adapter": tmp_path / adapter} if adapter else {}
    folder = saved(backbone, **options)
    loaded_before = load_policy(folder)
    retrain(tmp_path / changed)
    retrained = load_backbone(backbone, **options)
    for use in (
        lambda: load_policy(folder),
        lambda: loaded_before.propose(retrained, ["x"]),
        lambda: export(folder, tmp_path / "out"),
        lambda: plan(folder, backbone),
        lambda: start(folder, backbone),
    ):
        with pytest.raises(InputError, match=rf"{changed} holds other weights.*--backbone"):
            use()
    assert not (tmp_path / "out").exists()
    assert len(load_policy(folder, backbone=retrained).propose(retrained, ["x"])) == 1
    assert plan({"folder": folder, "backbone": backbone}, backbone).policies
    assert start(export(folder, tmp_path / "out", str(backbone)), backbone).lora


def test_a_base_model_that_was_retrained_in_place_is_refused(saved, tmp_path):
    folder = saved()
    retrain(tmp_path / "base")
    for use in (load_policy, lambda name: export(name, tmp_path / "out"), lambda name: plan(name, tmp_path / "bert")):
        with pytest.raises(InputError, match="base model has changed"):
            use(folder)


def test_an_export_knows_its_own_copy_of_the_backbone(saved, tmp_path):
    card = load_policy(export(saved(), tmp_path / "out")).card
    card.check_backbone()
    retrain(tmp_path / "out/backbone")
    with pytest.raises(InputError, match="holds other weights"):
        card.check_backbone()


def test_a_new_revision_on_the_hub_is_refused_and_the_old_one_named(saved, tmp_path, hub):
    old = hub("org/tiny", tmp_path / "bert", "a" * 40)
    folder = saved("org/tiny")
    hub("org/tiny", tmp_path / "bert", "b" * 40)
    with pytest.raises(InputError, match=r"hf download org/tiny --revision a{40}.*--backbone"):
        plan(folder, "org/tiny")
    assert load_policy(export(folder, tmp_path / "out"), backbone=old).backbone == str(old)
    assert json.loads((tmp_path / "out/anchordlm.json").read_text())["backbone_revision"] == "a" * 40
    policy = load_policy(folder)
    with pytest.raises(InputError, match=r"at revision a{40}"):
        policy.propose(load_backbone(policy.backbone), ["x"])
    its_own = load_backbone(policy.backbone, **policy.backbone_options)
    assert its_own.revision == "a" * 40 and len(policy.propose(its_own, ["x"])) == 1


def test_a_start_refuses_a_setting_that_the_saved_policy_would_override(saved, tmp_path):
    folder = saved()
    assert start(folder, tmp_path / "bert", lora={"rank": 2}).lora.rank == 2
    with pytest.raises(InputError, match=r"policy\.lora differs"):
        start(folder, tmp_path / "bert", lora={"rank": 4})


def test_a_policy_with_no_record_of_its_models_still_opens(saved, tmp_path):
    folder = saved()
    card = json.loads((folder / "anchordlm.json").read_text())
    del card["backbone_weights"], card["base_weights"]
    (folder / "anchordlm.json").write_text(json.dumps(card))
    retrain(tmp_path / "bert")
    assert len(load_policy(folder).propose(load_backbone(tmp_path / "bert"), ["x"])) == 1


@pytest.mark.parametrize("has_constraints", [True, False])
def test_an_earlier_record_of_training_tasks_keeps_its_meaning_when_it_is_saved_again(tmp_path, has_constraints):
    special = [digest(["marks with constraints"])] if has_constraints else []
    lines = [{"split": "train", "marks": ["a", *special]}, {"split": "validation", "marks": ["b"]}]
    write_lines(tmp_path / "training_tasks.jsonl", lines)
    for _ in range(2):
        record = TrainingTasks.load(tmp_path)
        assert record == TrainingTasks({"a": "train", "b": "validation"}, has_constraints)
        record.save(tmp_path)


def test_an_adapter_has_the_rank_and_alpha_that_were_asked_for(backbone, model_folder, tmp_path):
    Policy.from_model(model_folder("llama"), backbone, Decoding(length=4), lora={"rank": 2, "alpha": 6}).save(
        tmp_path / "p"
    )
    config = json.loads((tmp_path / "p/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (2, 6)


def test_a_users_backbone_family_counts_as_code_that_the_policy_runs(backbone, model_folder):
    card = Policy.from_model(model_folder("llama"), backbone, Decoding(length=4)).card
    assert card.plugins == []
    assert card.model_copy(update={"backbone_options": {"family": "mine.py:MINE"}}).plugins == ["mine.py:MINE"]

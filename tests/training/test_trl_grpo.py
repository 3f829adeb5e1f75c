"""GRPO through TRL, and the parts for one's own TRL script."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer
from trl.trainer import grpo_trainer

from anchordlm import (
    Anchor,
    AnchorReward,
    Decoding,
    Hole,
    InputError,
    Policy,
    Task,
    anchor_dataset,
    denoise,
    load_backbone,
    load_policy,
    load_recipe,
    train,
)
from anchordlm.training import trl_grpo

EXAMPLE = Path(__file__).parents[2] / "examples/trl_grpo.py"
DECODING = Decoding(length=6, steps=2)
CHAT = [{"role": "system", "content": "for x"}, {"role": "user", "content": "a + b"}]


@pytest.fixture
def policy(model_folder, backbone):
    return Policy.from_model(model_folder("llama"), backbone, DECODING, max_tokens=2)


def test_the_example_trains_saves_and_evaluates(model_folder, python, tmp_path):
    result = python(EXAMPLE, "out", model_folder("modernbert"), model_folder("gpt2"), "2", cwd=tmp_path).wait()
    assert result.returncode == 0, result.stderr
    rows = json.loads((tmp_path / "out/comparison/results.json").read_text())["rows"]
    assert f"policy: reward {rows[1]['rewards']['variety']['mean']:.3f}" in result.stdout
    assert "anchors/valid" in result.stdout
    trained = load_policy(tmp_path / "out/policy")
    assert any(weight.any() for name, weight in trained.model.named_parameters() if "lora_B" in name)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_trl_scores_a_padded_row_as_it_does_the_row_alone(lora, model_folder, backbone, tmp_path):
    policy = Policy.from_model(model_folder("gpt2"), backbone, DECODING, lora=lora)
    trainer = GRPOTrainer(
        policy.model,
        reward_funcs=lambda completions, **_: [0.0] * len(completions),
        args=GRPOConfig(output_dir=tmp_path, use_cpu=True, bf16=False, disable_dropout=True),
        train_dataset=anchor_dataset(backbone, policy, ["a + b"]),
        processing_class=policy.tokenizer,
    )

    def log_probs(padding):
        ids, mask = torch.tensor([[0] * padding + [7, 8, 9, 10]]), torch.tensor([[0] * padding + [1] * 4])
        return trainer._get_per_token_logps_and_entropies(trainer.model, ids, mask, 2)[0]

    torch.testing.assert_close(log_probs(padding=5), log_probs(padding=0))


def test_the_data_set_states_constraints_as_training_does(backbone, policy):
    task = Task("t", "Write f.", "assert f()", reference="def f(): return 1", constraints="avoid construct for")
    assert list(anchor_dataset(backbone, policy, [task, Hole("a", "b"), "c<hole>", CHAT])["prompt"]) == [
        "Write f.\nDo not use a for loop.\nAnchors:\n",
        "a<hole of 6 tokens>b\nAnchors:\n",
        "c<hole of 6 tokens>\nAnchors:\n",
        "for x\n\na + b\nAnchors:\n",
    ]
    for row in anchor_dataset(backbone, policy, [task], demonstrations=20):
        assert all(anchor.text in task.reference for anchor in policy.text_format.parse(row["completion"]))


def test_the_reward_is_that_of_the_rollout_around_the_anchors(backbone, policy):
    prompts, seen = ["a + b", CHAT], []

    def size(task, anchors, text, scale):
        seen.append((task.prompt, anchors, text))
        return scale * len(text)

    reward = AnchorReward(backbone, policy, prompts, {"name": size, "weight": 2, "options": {"scale": 3}})
    ids = list(anchor_dataset(backbone, policy, prompts[::-1])["task_id"])
    scores = reward(prompts=["", ""], completions=['@2 "zq"', "junk"], task_id=ids)
    steered, plain = denoise(backbone, prompts[::-1], DECODING, [[Anchor("zq", 2)], []])
    assert seen == [(CHAT, [Anchor("zq", 2)], steered.text), ("a + b", [], plain.text)]
    assert scores == [6 * len(steered.text), 6 * len(plain.text) - 0.5]
    with pytest.raises(InputError, match="anchor_dataset"):
        reward(completions=["no anchor"])
    with pytest.raises(InputError, match="name one of your own"):
        AnchorReward(backbone, policy, prompts)


def test_a_loaded_model_saves_with_what_its_backbone_was_loaded_with(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(model_folder("bert")).parent)
    backbone, model = load_backbone("bert", chat=False), AutoModelForCausalLM.from_pretrained(model_folder("llama"))
    policy = Policy.from_model(model, backbone, DECODING, max_anchors=2)
    model.model.norm.weight.data += 1  # as a warm start would
    adapted = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))  # as a trainer does
    with pytest.raises(InputError, match=r"policy\.model = trainer\.model"):
        policy.save(tmp_path / "policy")
    policy.model = adapted
    policy.save(tmp_path / "policy")
    monkeypatch.chdir(tmp_path)
    loaded = load_policy("policy")
    assert (loaded.backbone, loaded.card.backbone_options) == (model_folder("bert"), {"chat": False})
    assert (loaded.decoding, loaded.card.limits.max_anchors) == (DECODING, 2)
    assert loaded.proposals(backbone, [CHAT])[0].text == policy.proposals(backbone, [CHAT])[0].text
    ids = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(loaded.model(ids).logits, adapted(ids).logits)
    with pytest.raises(InputError, match="isn't an empty folder"):
        policy.save("policy/config.json")


def test_bad_settings_are_refused_before_the_model_loads(model_folder, backbone, no_weights):
    with pytest.raises(InputError, match="Did you mean 'max_tokens'"):
        Policy.from_model(model_folder("llama"), backbone, max_token=2)
    with pytest.raises(InputError, match="Did you mean 'writer'"):
        Policy.from_model(model_folder("llama"), backbone, kind="writr")
    with pytest.raises(InputError, match="isn't a causal LM"):
        Policy.from_model(model_folder("bert"), backbone)
    with pytest.raises(InputError, match="must be a Decoding"):
        Policy.from_model(model_folder("llama"), backbone, {"length": 6})
    with pytest.raises(InputError, match="`kind: writer` in place of `guesses: 0`"):
        Policy.from_model(model_folder("llama"), backbone, guesses=0)


def test_the_reference_model_fetches_no_kernels_and_stays_on_one_device(debug_recipe, tmp_path, monkeypatch, caplog):
    asked, load = [], grpo_trainer.create_model_from_path
    monkeypatch.setattr(grpo_trainer, "create_model_from_path", lambda *a, **k: asked.append(k) or load(*a, **k))
    short = ["finetune.steps=1", "warm_start.steps=1", "grpo.steps=1", "evaluation.arms=[policy]"]
    train(load_recipe(debug_recipe, [*short, "grpo.beta=0.1"]), tmp_path)
    assert [(each["use_kernels"], each["trust_remote_code"], each["device_map"]) for each in asked] == [
        (False, False, None)
    ]
    assert "already instantiated" not in caplog.text


def test_triton_without_a_compiler_is_refused_before_any_weights_load(debug_recipe, tmp_path, monkeypatch, no_weights):
    monkeypatch.setattr(trl_grpo, "find_spec", lambda name: name == "triton")
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    monkeypatch.delenv("CC", raising=False)
    trl_grpo.check_triton("cpu")
    monkeypatch.setattr(trl_grpo, "pick_device", lambda _: torch.device("cuda:0"))
    with pytest.raises(InputError, match="Install gcc and Python's headers"):
        train(load_recipe(debug_recipe), tmp_path)

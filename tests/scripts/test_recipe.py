import re
from pathlib import Path

import huggingface_hub
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from anchordlm.backbones.spec import describe


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.fixture
def stand_ins(script):
    return script("benchmarks.stand_ins")


@pytest.mark.parametrize("recipe", ["llada15_code", "llada15_writer", "diffucoder_math"])
def test_a_gpu_recipe_is_trained_and_evaluated_offline_at_a_tiny_shape(benchmark, recipe):
    output = benchmark("recipe", recipe, "--tiny", "grpo.batch_size=32")
    assert "2 steps of 32 samples" in output
    assert re.findall(r"(?m)^  (\w+): [\d.]+ s$", output) == ["warm_start", "grpo", "evaluation"]
    assert ("a later step" in output) == (recipe != "llada15_code")


def test_a_recipe_with_another_kind_of_policy_is_refused(script, capsys):
    assert script("dispatch").main("benchmark", ["recipe", "commongen_cpu"]) == 2
    assert "a writer or a reviser" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "family", "parameters"),
    [
        ("GSAI-ML/LLaDA-1.5", "llada", 8_015_581_184),
        ("apple/DiffuCoder-7B-cpGRPO", "diffucoder_chat", 7_615_616_512),
        ("dllm-hub/Qwen2.5-Coder-0.5B-Instruct-diffusion-mdlm-v0.1", "a2d_qwen2", 494_032_768),
    ],
)
def test_a_stand_in_has_its_models_family_and_size(stand_ins, tmp_path, name, family, parameters):
    spec = describe(stand_ins.stand_in(name, tmp_path, tiny=False))
    with torch.device("meta"):
        assert (spec.family.name, spec.architecture.build(spec.config).num_parameters()) == (family, parameters)
    words = list(range(spec.config.vocab_size))[-256:]
    assert list(spec.codec.encode(spec.codec.tokenizer.decode(words))) == words


def test_random_weights_are_the_same_at_each_load_and_saved_ones_are_read(stand_ins, tmp_path):
    name, saved = stand_ins.stand_in("Qwen/Qwen2.5-0.5B-Instruct", tmp_path, tiny=True), Path(tmp_path, "run/policy")
    trained = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    trained.save_pretrained(saved)
    with stand_ins.random_weights(saved.parent):
        first, second, read = (
            AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32, device_map="cpu").lm_head.weight
            for each in (name, name, saved)
        )
    assert torch.equal(first, second) and torch.equal(read, trained.lm_head.weight) and not torch.equal(first, read)

"""The sampler against the recorded outputs of LLaDA's and Dream's own code, on stock classes run bidirectionally."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, Qwen2Config, Qwen2ForCausalLM

from anchordlm import Anchor, Backbone, Decoding, denoise
from anchordlm.backbones.codec import Codec

ROOT = Path(__file__).parents[1] / "conformance"
SHAPE = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 4, "is_causal": False, "tie_word_embeddings": False, "use_cache": False}
LLADA_NAMES = {
    "model.transformer.ff_out": "lm_head",
    "transformer.wte": "embed_tokens",
    "transformer.ln_f": "norm",
    "transformer.blocks": "layers",
    "attn_norm": "input_layernorm",
    "ff_norm": "post_attention_layernorm",
    **{f"{name}_proj": f"self_attn.{name}_proj" for name in "qkv"},
    "attn_out": "self_attn.o_proj",
    "ff_proj": "mlp.gate_proj",
    "up_proj": "mlp.up_proj",
    "ff_out": "mlp.down_proj",
}


def build(family, device):
    weights = load_file(ROOT / family / "model.safetensors")
    if family == "llada":
        model = LlamaForCausalLM(LlamaConfig(**SHAPE, rope_theta=5e5, rms_norm_eps=1e-5))
        for old, new in LLADA_NAMES.items():
            weights = {name.replace(old, new): tensor for name, tensor in weights.items()}
    else:
        model = Qwen2ForCausalLM(Qwen2Config(**SHAPE, rope_theta=1e6, num_key_value_heads=2))
        model.model.norm.register_forward_hook(lambda _, __, hidden: torch.cat([hidden[:, :1], hidden[:, :-1]], 1))
    model.load_state_dict(weights)
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(ROOT / family / "tokenizer.json"))
    tokenizer.mask_token = tokenizer.convert_ids_to_tokens(127)
    return Backbone(model.to(device), Codec(tokenizer, 128), Decoding(), family)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("family", ["llada", "dream"])
def test_recorded_samples_match_exactly(family, device):
    backbone, expected = build(family, device), load_file(ROOT / family / "expected_logits.safetensors")
    torch.testing.assert_close(backbone.logits(expected["input_ids"]).cpu(), expected["logits"], atol=1e-4, rtol=0)
    cases = map(json.loads, (ROOT / family / "expected_samples.jsonl").read_text().splitlines())
    cases = [case for case in cases if case["settings"].keys() <= Decoding.model_fields.keys()]
    assert len(cases) >= 10
    for case in cases:
        anchors = [[Anchor(**anchor) for anchor in case["anchors"]]]
        (rollout,) = denoise(backbone, [case["prompt"]], Decoding(**case["settings"]), anchors)
        assert rollout.token_ids == case["token_ids"], case

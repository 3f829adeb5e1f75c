from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from anchordlm import Anchor, Backbone, Decoding, denoise
from anchordlm.causal_lm.local import Transformers


def counted(action):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        result = action()
    return result, counter.get_total_flops()


@pytest.mark.parametrize(
    ("name", "settings"),
    [("masked LM", {"snap": 1}), ("llada", {}), ("llada", {"cache": "dual", "block": 4}), ("dream", {})],
)
def test_a_rollouts_flops_are_what_torch_counts(backbone, conformance, name, settings, monkeypatch):
    monkeypatch.setattr(Backbone, "narrowed", lambda *_: nullcontext())  # the count is of whole layers
    subject, decoding = backbone if name == "masked LM" else conformance(name), Decoding(length=12, steps=6, **settings)
    (rollout,), flops = counted(lambda: denoise(subject, ["a b"], decoding, [[Anchor("a", 2)]]))
    assert rollout.flops == pytest.approx(flops, rel=0.01)


def test_only_the_routed_experts_count(conformance):
    model = conformance("llada_moe").model
    config, layer = model.config, model.model.layers[0]
    shared = sum(
        each.numel() for part in (layer.self_attn, layer.mlp.gate) for each in part.parameters() if each.dim() == 2
    )
    routed = config.num_experts_per_tok * 3 * config.hidden_size * config.moe_intermediate_size
    assert conformance("llada_moe").cost.token == 2 * config.num_hidden_layers * (shared + routed)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_baselines_flops_are_what_torch_counts(model_folder, kind):
    writer = Transformers(model_folder(kind), None, torch.device("cpu"), torch.float32)
    (written,), flops = counted(lambda: writer.write(["a"], Decoding(length=9), [0]))
    assert written.flops == pytest.approx(flops, rel=0.01)


def test_pieces_spell_the_canvas(backbone):
    codec = backbone.codec
    pieces = codec.pieces([*codec.encode("é a + \U0001f600"), codec.end_id, *codec.encode("z")])
    assert pieces == ["", "é", " a", " +", " ", "", "", "", "\U0001f600", None, "z"]

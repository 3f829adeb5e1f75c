"""int8 and fp8. `scripts/lowest` runs these, since torchao slows every import of transformers where it is installed."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from anchordlm import Decoding, InputError, denoise, load_backbone
from anchordlm.backbones import quantizing
from anchordlm.rollouts.engine import RolloutEngine

pytest.importorskip("torchao")
IDS = torch.arange(5, 37).view(2, 16)


@pytest.fixture
def fp8_on_the_cpu(monkeypatch):
    """torch multiplies FP8 on a CPU too, slowly. Only the checks for a fast GPU are taken away."""
    monkeypatch.setattr(quantizing, "_has_fp8", lambda _: True)
    monkeypatch.setattr("torchao.quantization.quant_api._check_hardware_support", lambda _: None)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_eight_bits_predict_nearly_the_same_and_keep_rows_apart(conformance, request, quantize, device):
    if device == "cpu":
        request.getfixturevalue("fp8_on_the_cpu")
    whole = conformance("llada")
    backbone = load_backbone(whole.name, device, "bfloat16", quantize=quantize)
    assert backbone.model.model.layers[0].mlp.up_proj.weight.qdata.element_size() == 1
    logits = torch.stack([each.logits(IDS).flatten().float().cpu() for each in (backbone, whole)])
    assert 0.95 < torch.corrcoef(logits)[0, 1] < 0.99999
    torch.testing.assert_close(backbone.logits(IDS)[:1], backbone.logits(IDS[:1]), atol=0.05, rtol=0.02)
    prompts, decoding = ["a prompt", "a prompt!"], Decoding(length=8, block=4, cache="dual")
    made = RolloutEngine(backbone, decoding, stop_early=False).denoise(prompts, [[], []], 0)
    assert made == denoise(backbone, prompts, decoding)


@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_an_adapter_goes_on_eight_bits(conformance, tmp_path, fp8_on_the_cpu, quantize):
    name = conformance("llada").name
    torch.manual_seed(0)
    config = LoraConfig(r=2, lora_alpha=8, target_modules=["up_proj"], init_lora_weights=False)
    get_peft_model(load_backbone(name, "cpu", "float32").model, config).save_pretrained(tmp_path)
    options = [{"adapter": tmp_path, "quantize": quantize}, {"adapter": tmp_path}, {}]
    logits = [load_backbone(name, "cpu", "bfloat16", **each).logits(IDS).flatten().float() for each in options]
    _, with_adapter, without = torch.corrcoef(torch.stack(logits))[0]
    assert with_adapter > max(0.95, without)


def test_fp8_is_refused_where_it_cannot_run(conformance):
    with pytest.raises(InputError, match="On another device, use int8"):
        load_backbone(conformance("llada").name, "cpu", quantize="fp8")


def test_a_family_with_a_fused_tensor_is_refused(conformance):
    with pytest.raises(InputError, match="Use quantize=8bit or 4bit"):
        load_backbone(conformance("llada2").name, "cpu", quantize="int8")

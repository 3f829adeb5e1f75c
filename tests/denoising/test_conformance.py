"""The loaders and the sampler against the recorded outputs of each family's own code."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from anchordlm import Anchor, Decoding, denoise

ROOT = Path(__file__).parents[1] / "conformance"
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


@pytest.mark.parametrize("family", ["llada", "dream", "llada_moe", "llada2", "a2d_qwen3"])
def test_logits_match(conformance, family, device):
    expected = load_file(ROOT / family / "expected_logits.safetensors")
    logits = conformance(family, device).logits(expected["input_ids"])
    torch.testing.assert_close(logits.cpu(), expected["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("family", "count"), [("llada", 16), ("dream", 17)])
def test_every_recorded_sample_matches_exactly(conformance, jsonl, family, count, device):
    cases = jsonl(ROOT / family / "expected_samples.jsonl")
    assert len(cases) == count
    for case in cases:
        anchors = [[Anchor(**anchor) for anchor in case["anchors"]]]
        (rollout,) = denoise(conformance(family, device), [case["prompt"]], Decoding(**case["settings"]), anchors)
        assert rollout.token_ids == case["token_ids"], case

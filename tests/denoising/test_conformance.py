"""The loaders and the sampler against the recorded outputs of each family's own code."""

from copy import copy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from anchordlm import Anchor, Decoding, Hole, denoise

ROOT = Path(__file__).parents[1] / "conformance"
SAMPLES = {
    **{"llada": 16, "dream": 17, "llada2": 7, "sdar": 5, "sdar_moe": 5},
    **{"stable_diffcoder": 5, "nemotron": 4, "dreamon": 11},
}
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])


def check_samples(backbone, cases):
    for case in cases:
        prompt = Hole(**case["prompt"]) if isinstance(case["prompt"], dict) else case["prompt"]
        anchors = [[Anchor(**anchor) for anchor in case["anchors"]]]
        (rollout,) = denoise(backbone, [prompt], Decoding(**case["settings"]), anchors)
        assert rollout.token_ids == case["token_ids"], case
        assert rollout.forward_passes == case.get("forward_passes", rollout.forward_passes), case


@pytest.mark.parametrize("family", [*SAMPLES, "llada_moe", "a2d_qwen3"])
def test_logits_match(conformance, family, device):
    expected = load_file(ROOT / family / "expected_logits.safetensors")
    logits = conformance(family, device).logits(expected["input_ids"])
    torch.testing.assert_close(logits.cpu(), expected["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("family", "count"), SAMPLES.items())
def test_every_recorded_sample_matches_exactly(conformance, jsonl, family, count, device):
    cases = jsonl(ROOT / family / "expected_samples.jsonl")
    assert len(cases) == count
    check_samples(conformance(family, device), cases)


def test_samples_with_an_eos_penalty_match(conformance, jsonl, device):
    backbone, cases = conformance("dream", device), jsonl(ROOT / "dream" / "expected_eos_penalty.jsonl")
    codec = copy(backbone.codec)
    codec.end_id = ord("M")  # the random model likes it, and never writes its own end token
    assert len({tuple(case["token_ids"]) for case in cases}) == 6
    check_samples(replace(backbone, codec=codec), cases)

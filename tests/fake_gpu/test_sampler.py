"""The samplers on a fake GPU: they write what the CPU does, and a step reads no more from the device than it must."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from anchordlm import Anchor, Decoding, Hole, denoise, load_backbone

CONFORMANCE = Path(__file__).parents[1] / "conformance"
PROMPTS, ANCHORS = ["a = [", Hole("a = [", "]", 6), Hole("b = ", "", (3, 5))], [[Anchor("x", 2)], [Anchor("x", 1)], []]
# Modes in which the host knows each row's steps beforehand.
PLANNED = [
    {},
    {"top_p": 0.8, "tempered": True, "suppress_end": "last", "snap": 1},
    {"order": "margin", "cache": "prefix", "block": 8},
    {"order": "entropy", "cache": "dual", "block": 8, "suppress_end": "ban"},
    {"order": "random", "remask": "cap", "remask_rate": 0.3},
    {"order": "left_to_right", "remask": "rescale"},
    {"order": "context", "remask": "confidence"},
    {"order": "anchors", "remask": "loop"},
    {"order": "uncertain_anchors", "eos_penalty": 2.0, "schedule": "proportional"},
]
ADAPTIVE = [{"threshold": 0.9}, {"schedule": "adaptive"}, {"trim": True}]


def assert_agrees_with_the_cpu(folder, modes):
    backbones = [load_backbone(folder, device, "float32") for device in ("cpu", "cuda:1")]
    assert backbones[1].device == torch.device("cuda:1")
    for mode in modes:
        decoding = Decoding(**{"length": 16, "steps": 4, "temperature": 1.0} | mode)
        ours, theirs = (denoise(each, PROMPTS, decoding, ANCHORS, trace=True, stop_early=True) for each in backbones)
        assert ours == theirs, (folder, mode)


def sample_everywhere(folders):
    assert_agrees_with_the_cpu(CONFORMANCE / "llada", [*PLANNED, *ADAPTIVE, {"edit_threshold": 0.0, "edit_steps": 2}])
    for folder in folders:
        assert_agrees_with_the_cpu(folder, [{}])
        in_bfloat16 = load_backbone(folder)
        assert (in_bfloat16.device.type, in_bfloat16.dtype) == ("cuda", torch.bfloat16)
        rollouts = denoise(in_bfloat16, PROMPTS, Decoding(length=8, steps=2), ANCHORS)
        assert rollouts[1].anchors == ANCHORS[1]


def test_every_family_and_mode_writes_on_the_second_gpu_what_the_cpu_does(on_fake_gpus, model_folder, gemma_folder):
    families = [config.parent for config in sorted(CONFORMANCE.glob("*/config.json"))]
    on_fake_gpus(sample_everywhere, [*families, model_folder("bert"), model_folder("modernbert"), gemma_folder], gpus=2)


def reads_per_pass(backbone, **mode):
    """Return how many reads each further pass brings. Those that set a batch up and fetch its results cancel out."""
    reads, counts = sys.modules["device"].machine.reads, []
    for steps in (4, 8):
        reads.clear()
        decoding = Decoding(length=16, steps=steps, temperature=1.0, **mode)
        rollouts = denoise(backbone, ["a = [", "b = ["], decoding, ANCHORS[:2])
        counts.append((len(reads), max(rollout.forward_passes for rollout in rollouts)))
    (few_reads, few_passes), (many_reads, many_passes) = counts
    return (many_reads - few_reads) / (many_passes - few_passes)


def count_reads(gemma):
    llada = load_backbone(CONFORMANCE / "llada", cuda_graphs=False)
    for mode in PLANNED:
        assert reads_per_pass(llada, **mode) == 0, mode
    for mode in ADAPTIVE:
        assert reads_per_pass(llada, **mode) <= 1, (mode, reads_per_pass(llada, **mode))
    for family in ("dream", "sdar", "nemotron"):
        assert reads_per_pass(load_backbone(CONFORMANCE / family), schedule="even", threshold=None) == 0, family
    assert reads_per_pass(replace(llada, cuda_graphs=True)) == 0
    assert reads_per_pass(load_backbone(gemma)) <= 1, reads_per_pass(load_backbone(gemma))


def test_a_step_reads_from_the_device_only_to_learn_whether_a_row_is_done(on_fake_gpus, gemma_folder):
    on_fake_gpus(count_reads, gemma_folder)


def plant_faults():
    def with_hook(hook):
        backbone = load_backbone(CONFORMANCE / "llada", "cuda:1", "float32", cuda_graphs=False)
        backbone.model.get_input_embeddings().register_forward_hook(lambda _, __, states: hook(states))
        return backbone

    faults = [
        (lambda states: states + torch.zeros(states.shape), "found cpu and cuda:1"),
        (lambda states: states + torch.zeros(states.shape, device="cuda"), "found cuda:0 and cuda:1"),
        (lambda states: states.new_tensor(states.numpy()), "to numpy"),
        (lambda states: states.normal_(generator=torch.Generator()), "device type for generator"),
    ]
    for hook, message in faults:
        with pytest.raises((RuntimeError, TypeError), match=message):
            denoise(with_hook(hook), ["a = ["], Decoding(length=4))
    assert reads_per_pass(with_hook(lambda states: states if states.isfinite().all() else None)) == 1


def test_faults_that_are_planted_in_a_pass_are_caught(on_fake_gpus):
    on_fake_gpus(plant_faults, gpus=2)

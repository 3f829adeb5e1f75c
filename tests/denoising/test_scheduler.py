"""Finished rows are replaced at once, and no row's result depends on the rows that come and go beside it."""

import random
from dataclasses import replace

import pytest
import torch

from anchordlm import Anchor, Decoding, Hole, denoise
from anchordlm.denoising import diffusion_of
from anchordlm.denoising.diffusion import FillOptions, PinnedCanvas
from anchordlm.denoising.sampler import stream

from .test_savings import MODES, rows_fed, with_ends

MORE_MODES = [{"edit_threshold": 0.02, "edit_steps": 2}, {"schedule": "proportional", "eos_penalty": 2.0}]
MORE_MODES += [{"window": 2}, {"window": 0, "cache": "dual"}]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("name", ["llada", "dream", "sdar", "llada2", "nemotron"])
def test_a_row_that_joins_a_running_batch_gives_what_it_gives_alone(conformance, name, device):
    backbone, rng = conformance(name, device), random.Random(name)
    causal_context = backbone.codec.causal_context
    backbone = with_ends(backbone, range(5, 127, 9))
    backbone.codec.causal_context = causal_context
    for mode in (*MODES, *MORE_MODES):
        decoding = Decoding(**{"length": 12, "block": 4, "steps": 6, "temperature": 1.0, "edit_threshold": None} | mode)
        texts = ["".join(rng.choices("abc xyz(", k=rng.randint(34, 40))) for _ in range(3)]
        prompts = [*texts, *texts[:2], Hole(texts[2][:30], texts[2][30:], 9), texts[0]]
        anchors = [[Anchor("Q" * rng.randint(1, 5), rng.randint(0, 4))] * rng.randint(0, 1) for _ in prompts]
        job = backbone, prompts, decoding, anchors
        alone, together = (denoise(*job, batch_size=rows, trace=True, stop_early=True) for rows in (1, 3))
        assert [replace(row, score=0) for row in together] == [replace(row, score=0) for row in alone], mode
        assert [row.score for row in together] == pytest.approx([row.score for row in alone], abs=1e-3)


def test_batches_stay_full_until_the_queue_is_empty(conformance):
    backbone, steps = conformance("llada"), [8, 1, 1, 1, 2, 3, 4, 4]
    holes = [Hole("x" * (20 - length), f"{row}", length) for row, length in enumerate(steps)]
    with rows_fed(backbone) as rows:
        finished = [list(some) for some in stream(backbone, holes, Decoding(steps=8), None, 0, batch_size=3)]
    assert finished == [[1, 2], [3], [4], [5], [6], [0], [7]]
    assert rows == [3] * 7 + [2, 1]  # one batch after another would take 8 + 3 + 4 passes


def test_holes_that_resize_are_replaced_too(conformance):
    backbone = conformance("dreamon")
    job = backbone, [Hole(f"x = {n} + ", "\nprint(x)" * 3, (1, 12)) for n in range(7)], Decoding(temperature=1.0)
    alone = denoise(*job, batch_size=1)
    with rows_fed(backbone) as rows:
        assert [row.token_ids for row in denoise(*job, batch_size=3)] == [row.token_ids for row in alone]
    assert len({row.forward_passes for row in alone}) > 1
    assert rows == sorted(rows, reverse=True)


@pytest.mark.parametrize("name", ["sdar", "llada2", "nemotron"])
def test_a_group_reads_a_block_models_prompt_once(conformance, name):
    backbone, prompt, fed = conformance(name), "for x in xs: y = x + 1 " * 8, []
    anchors = [[Anchor("q" * (1 + row % 4), 0)] for row in range(8)]
    with backbone.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: fed.append(ids[0].shape)):
        denoise(backbone, [prompt] * 8, Decoding(length=5, temperature=1.0), anchors, batch_size=8)
    assert [rows for rows, width in fed if width > 100] == [1]


def test_rows_that_were_running_when_memory_ran_out_start_again(conformance):
    backbone, passes = replace(conformance("llada")), []
    job = backbone, [Hole("x" * (20 - length), "", length) for length in (6, 1, 2, 5, 3, 4)], Decoding(temperature=1.0)
    expected = denoise(*job, batch_size=1)

    def run_out_once(*_):
        passes.append(None)
        if len(passes) == 3:
            raise torch.OutOfMemoryError

    with backbone.model.get_input_embeddings().register_forward_pre_hook(run_out_once):
        assert [row.token_ids for row in denoise(*job, batch_size=4)] == [row.token_ids for row in expected]
    assert backbone.max_batch_tokens


def test_fill_gives_its_rows_in_order(conformance):
    backbone, decoding = conformance("llada"), Decoding(length=4)
    prompts = ["a much longer prompt", "short"]
    rows = [PinnedCanvas(backbone.codec.canvas(prompt, 4), (None,) * 4, 0) for prompt in prompts]
    options = FillOptions(trace=False, stop_early=False, shared_first_passes=lambda starts: None)
    filled = diffusion_of(backbone.codec).fill(backbone, rows, decoding.over(backbone.decoding), options)
    assert [row.token_ids for row in filled] == [row.token_ids for row in denoise(backbone, prompts, decoding)]


@pytest.mark.parametrize("name", ["sdar", "nemotron"])
def test_a_prompt_is_shared_rightly_when_a_row_leaves_before_any_step(conformance, name):
    first, second = "def add(a, b): return a + b", "for x in xs: print(x + 1);"
    holes = [Hole(first, "", 4), Hole(second, "", 8), Hole(second, "", 16)]
    job = conformance(name), holes, Decoding(), [[Anchor("QQQQ", 0)], [], []]
    alone, together = denoise(*job, batch_size=1), denoise(*job)
    assert [row.score for row in together] == pytest.approx([row.score for row in alone], abs=1e-4)

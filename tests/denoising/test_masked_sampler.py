"""Caches, thresholds, trimming and remasking, on the diffusion families."""

import random
from contextlib import contextmanager
from copy import copy
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from anchordlm import Anchor, Decoding, Hole, InputError, denoise, load_backbone
from anchordlm.backbones import backbone as backbone_module
from anchordlm.denoising import masked_sampler

FAMILIES = ["llada", "dream", "llada_moe", "llada2", "a2d_qwen3", "nemotron"]
MODES = [
    {},
    {"top_p": 0.8, "tempered": True, "suppress_end": "last", "snap": 1},
    {"threshold": 0.3},
    {"cache": "prefix", "suppress_end": "ban"},
    {"cache": "dual", "threshold": 0.5},
    {"schedule": "adaptive", "threshold": 0.4, "order": "anchors"},
    {"order": "context", "trim": True},
    {"trim": True},
    {"trim": True, "cache": "dual"},
    {"remask": "cap", "remask_rate": 0.3, "cache": "prefix"},
    {"remask": "rescale", "remask_rate": 0.5},
    {"remask": "confidence"},
    {"remask": "loop", "remask_rate": 0.1},
    {"eos_penalty": 2.0, "schedule": "proportional", "threshold": 0.6},
    {"eos_penalty": 2.0, "schedule": "even"},
    {"edit_threshold": 0.2, "edit_steps": 2},
    {"edit_threshold": 0.0, "edit_steps": 3, "schedule": "adaptive", "threshold": 0.4},
]


def ending_often(backbone):
    """The same model, for which every other letter ends a response."""
    codec = copy(backbone.codec)
    codec.end_ids |= set(range(3, 127, 2))
    codec.special_ids |= codec.end_ids
    return replace(backbone, codec=codec)


@contextmanager
def trunk_inputs(backbone):
    shapes = []
    embedding = backbone.model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape))):
        yield shapes


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("family", FAMILIES)
def test_in_every_mode_a_row_ignores_its_neighbours_and_keeps_its_anchors(conformance, family, device):
    backbone, rng = ending_often(conformance(family, device)), random.Random(family)
    for mode in MODES:
        decoding = Decoding(
            length=20,
            steps=rng.randint(5, 12),
            block=rng.choice([None, 4, 8]),
            order=rng.choice(["confidence", "margin", "entropy", "random", "left_to_right"]),
            schedule=rng.choice(["even", "proportional"]),
            temperature=rng.choice([0.0, 0.7, 1.0]),
        ).model_copy(update=mode)
        texts = ["".join(rng.choices("abc xyz(", k=rng.randint(22, 29))) for _ in range(4)]
        prompts = [*texts[:3], Hole(texts[3][:20], texts[3][20:], 19)]
        anchors = [[], [Anchor("ABCDEFGHI", 0)], [Anchor("Q", 3), Anchor("ZZ", 18)], [Anchor("if", rng.randint(0, 17))]]
        together = denoise(backbone, prompts, decoding, anchors, list(range(4)), trace=True)
        for row, rollout in enumerate(together):
            assert denoise(backbone, [prompts[row]], decoding, [anchors[row]], [row], trace=True) == [rollout], decoding
            canvas = list(backbone.codec.pin(pinned := rollout.anchors + rollout.cut_off, len(rollout.token_ids)))
            assert len(pinned) == len(anchors[row])
            assert all(canvas[position] is None for _, position, _ in rollout.trace), decoding
            for _, position, token in rollout.trace:
                canvas[position] = token
            assert canvas == rollout.token_ids
            assert backbone.codec.mask_id not in canvas


@pytest.mark.parametrize("block", [32, 8, None])
def test_a_block_models_savings_are_exact(conformance, block):
    backbone, prompt = conformance("llada2"), "Sort the list xs by size."
    with trunk_inputs(backbone) as shapes:
        (rollout,) = denoise(backbone, [prompt], Decoding(length=50, block=block, order="left_to_right"))
    ids = backbone.codec.encode(prompt) + [backbone.codec.mask_id] * 50
    for column in range(len(prompt), len(ids)):
        ids[column] = int(backbone.logits(torch.tensor([ids]))[0, column, :127].argmax())
    assert rollout.token_ids == ids[len(prompt) :]
    assert block is None or sorted({tokens for _, tokens in shapes}) == [11, 32, 43, 64]


def test_a_shifted_models_cache_changes_nothing_while_nothing_is_stale(conformance):
    """With one layer, a key depends on its own token alone."""
    backbone = conformance("dream")
    backbone.model.config.num_hidden_layers = 1
    try:
        plain, *cached = (
            denoise(backbone, ["def add(a, b):"], Decoding(length=16, block=8, cache=cache), [[Anchor("if", 8)]])
            for cache in (None, "prefix", "dual")
        )
    finally:
        backbone.model.config.num_hidden_layers = 2
    assert cached == [plain, plain]


def test_what_each_cache_feeds_and_that_finished_rows_are_dropped(conformance):
    backbone = conformance("llada")
    for cache, tokens in [(None, [13] * 4), ("prefix", [13, 8, 13, 4]), ("dual", [13, 4, 13, 4])]:
        with trunk_inputs(backbone) as shapes:
            denoise(
                backbone, ["hello"] * 2, Decoding(length=8, steps=4, block=4, cache=cache), [[], [Anchor("abc", 4)]]
            )
        assert shapes == list(zip([2, 2, 2, 1], tokens, strict=True))


def test_trimming_keeps_the_text_of_earlier_blocks_and_saves_passes(conformance):
    backbone = ending_often(conformance("llada"))
    prompts, decoding = [f"prompt {n}" for n in range(8)], Decoding(length=64, order="left_to_right")
    plain = denoise(backbone, prompts, decoding)
    trimmed = denoise(backbone, prompts, decoding.model_copy(update={"trim": True}))
    assert [each.text for each in trimmed] == [each.text for each in plain]
    assert sum(each.forward_passes for each in trimmed) < sum(each.forward_passes for each in plain) / 2


def test_end_tokens_can_be_banned_or_set_last(model_folder):
    backbone = load_backbone(model_folder("bert"), device="cpu")
    end = backbone.codec.end_id
    backbone.model.get_output_embeddings().bias[end] = 10
    first = {}
    for way in (None, "last", "ban"):
        rollouts = denoise(backbone, ["x"] * 8, Decoding(length=12, temperature=1.0, suppress_end=way))
        first[way] = sum(each.token_ids[each.set_at.index(1)] == end for each in rollouts)
    assert (first[None] > 4, first["last"]) == (True, 0)
    assert not any(end in each.token_ids for each in rollouts)


@pytest.mark.parametrize("schedule", ["even", "proportional", "adaptive"])
def test_the_eos_penalty_fades(model_folder, schedule):
    backbone = load_backbone(model_folder("bert"), device="cpu")
    end = backbone.codec.end_id
    backbone.model.get_output_embeddings().bias[end] = 40
    decoding = Decoding(length=12, order="left_to_right", schedule=schedule, threshold=1.0)
    plain, penalised = (
        denoise(backbone, ["x"], decoding.model_copy(update={"eos_penalty": penalty}))[0].token_ids
        for penalty in (0.0, 30.0)
    )
    assert plain == [end] * 12
    assert (end in penalised[:2], penalised[-2:]) == (False, [end] * 2)


def test_editing_changes_set_tokens_and_stopping_early_waits_for_it(conformance):
    backbone, prompts = ending_often(conformance("llada2")), [f"prompt number {n}" for n in range(6)]
    decoding = Decoding(length=40, steps=10, edit_threshold=0.3, edit_steps=4)
    whole, stopped = (denoise(backbone, prompts, decoding, trace=True, stop_early=stop) for stop in (False, True))
    assert all(len(each.trace) > 40 and 10 < each.forward_passes <= 10 + 2 * 4 for each in whole)
    assert [(each.text, each.score) for each in stopped] == [
        (each.text, pytest.approx(each.score, abs=1e-4)) for each in whole
    ]
    assert sum(each.forward_passes for each in stopped) < sum(each.forward_passes for each in whole)


@pytest.mark.parametrize("schedule", ["cap", "rescale", "loop"])
def test_remasking_keeps_the_papers_share_of_masks_at_every_step(conformance, schedule):
    steps, rate = 20, 0.1
    decoding = Decoding(length=50, block=None, steps=steps, order="random", remask=schedule, remask_rate=rate)
    rollouts = denoise(conformance("llada"), ["x"] * 60, decoding, trace=True)
    change, taken = torch.zeros(2, steps + 1)
    for step, _, token in (each for rollout in rollouts for each in rollout.trace):
        change[step] += -1 if token == 127 else 1
        taken[step] += token == 127
    time = 1 - torch.arange(steps + 1) / steps
    alpha = 1 - time
    if schedule == "loop":
        alpha = torch.tensor([0.9 * (1 - t) / 0.45 if t > 0.55 else 0.9 if t > 0.05 else 1 - 2 * t for t in time])
    torch.testing.assert_close(change.cumsum(0) / 3000, alpha, atol=0.03, rtol=0)
    most = ((1 - alpha[1:]) / alpha[:-1]).clamp(max=1)
    sigma = {
        "cap": most.clamp(max=rate),
        "rescale": rate * most,
        "loop": rate * (alpha[:-1] > 0.89) * (alpha[1:] < 0.91),
    }
    torch.testing.assert_close(taken[1:] / 3000, sigma[schedule] * alpha[:-1], atol=0.02, rtol=0)


def test_confidence_remasking_prefers_unsure_tokens():
    shares = masked_sampler.remask_shares(
        torch.tensor([[0.9, 0.1, 0.0], [0.0] * 3]), torch.tensor([[True, True, False], [False] * 3])
    )
    torch.testing.assert_close(shares, torch.tensor([[0.31003, 0.68997, 0], [0, 0, 0]]))


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.names.append(function.__name__)
        assert getattr(result, "dtype", None) != torch.float64
        return result


@pytest.mark.parametrize("mode", [{}, {"cache": "dual", "top_p": 0.9}, {"remask": "confidence"}])
def test_a_step_reads_nothing_back_and_its_work_does_not_loop_over_rows(conformance, monkeypatch, mode):
    backbone, counts = conformance("llada"), []
    monkeypatch.setattr(masked_sampler.MaskedSampler, "_count_masks", None)
    for rows in (2, 2, 9):
        prompts = ["a prompt" + "!" * (row % 2) + str(row) for row in range(rows)]
        with Operations() as seen:
            denoise(backbone, prompts, Decoding(length=8, steps=4, block=4, temperature=1.0, **mode))
        assert not {name.partition(".")[0] for name in seen.names} & {
            "item",
            "_local_scalar_dense",
            "is_nonzero",
            "nonzero",
        }
        counts.append(len(seen.names))
    assert counts[1] == counts[2]


def test_logits_come_a_few_positions_at_a_time(conformance, monkeypatch):
    backbone, job = (
        conformance("llada"),
        (["ab", "cd", "ef"], Decoding(length=16, steps=2, temperature=1.0, snap=1), [[Anchor("x", 2)]] * 3),
    )
    whole, sizes = denoise(backbone, *job), []
    monkeypatch.setattr(backbone_module, "LOGITS_AT_ONCE", 5 * 128)
    with backbone.model.lm_head.register_forward_hook(lambda *call: sizes.append(len(call[2]))):
        assert denoise(backbone, *job) == whole
    assert max(sizes) == 5


def test_a_batch_that_runs_out_of_memory_shrinks_and_gives_the_same(conformance):
    backbone = replace(conformance("llada"))
    job = [f"prompt {n}" for n in range(9)], Decoding(length=8, steps=2, temperature=1.0)
    expected, room = denoise(backbone, *job), [3]

    def run_out(_, inputs):
        if len(inputs[0]) > room[0]:
            raise torch.OutOfMemoryError

    with backbone.model.get_input_embeddings().register_forward_pre_hook(run_out):
        assert denoise(backbone, *job) == expected
        with trunk_inputs(backbone) as shapes:
            denoise(backbone, *job)
        assert {rows for rows, _ in shapes} == {3}
        room[0] = 0
        with pytest.raises(InputError, match="One row of 16 tokens doesn't fit"):
            denoise(backbone, *job)


def test_modes_that_cannot_work_are_refused(backbone):
    with pytest.raises(InputError, match="has no cache"):
        denoise(backbone, ["x"], Decoding(cache="dual"))
    with pytest.raises(ValueError, match="Choose one"):
        Decoding(remask="cap", threshold=0.9)
    with pytest.raises(ValueError, match="set edit_threshold to null"):
        Decoding(edit_threshold=0, trim=True)
    with pytest.raises(ValueError, match="resize goes with neither"):
        Decoding(resize=4, remask="cap")
    with pytest.raises(InputError, match="no expand token"):
        denoise(backbone, ["x"], Decoding(resize=4))


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["llada", "dream"])
def test_on_a_gpu_a_step_never_waits_and_graphs_change_nothing(conformance, monkeypatch, family):
    backbone, fill = conformance(family, "cuda"), masked_sampler.MaskedSampler._step

    def strictly(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            fill(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    for cache in (None, "prefix", "dual"):
        job = (
            ["a prompt", "a prompt!"],
            Decoding(length=16, block=8, temperature=1.0, cache=cache),
            [[Anchor("if", 3)], []],
        )
        expected = denoise(backbone, *job)
        assert denoise(replace(backbone, cuda_graphs=True), *job) == expected
        with monkeypatch.context() as patch:
            patch.setattr(masked_sampler.MaskedSampler, "_step", strictly)
            assert denoise(backbone, *job) == expected


def test_a_window_hides_far_masks_but_no_anchor_and_no_suffix(conformance):
    backbone, decoding = conformance("llada"), Decoding(length=16, block=4, steps=4, window=2)
    start = len(backbone.codec.canvas("a prompt", 16).before)

    def fed(prompt, anchors):
        with trunk_inputs(backbone) as shapes:
            (rollout,) = denoise(backbone, [prompt], decoding, [anchors])
        return rollout, [width for _, width in shapes]

    rollout, widths = fed("a prompt", [])
    assert widths == [start + seen for seen in (6, 10, 14, 16)]
    (short,) = denoise(backbone, ["a prompt"], Decoding(length=6, block=4, steps=2))
    assert rollout.token_ids[:4] == short.token_ids[:4]
    assert fed("a prompt", [Anchor("x", 10)])[1] == [start + seen for seen in (13, 13, 14, 16)]
    assert len(set(fed(Hole("a", "b", 16), [])[1])) == 1

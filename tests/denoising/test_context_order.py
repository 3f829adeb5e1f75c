"""`order: context`, against values worked out by hand and a plain loop."""

import math

import pytest
import torch

from anchordlm import Anchor, Decoding, Hole, denoise
from anchordlm.denoising.masked import MaskedDiffusion
from anchordlm.denoising.predictions import TokenPredictor, context_bonus


@pytest.mark.parametrize(
    ("row", "visible", "expected"),
    [
        ("___", 3, [0.25, 0.165, 0.1025]),  # only the prompt is set
        ("___", 4, [0.495, 0.515, 0.475]),  # a suffix follows
        ("_x__x", 5, [0.75, 0.58, 0.57]),
        ("_x__x", 4, [0.75, 0.23, 0.145]),  # the last token is in a block that the model can't see
        ("___xx", 3, [0.25, 0.165, 0.1025]),  # padding is no context
    ],
)
def test_the_bonus_of_each_mask(row, visible, expected):
    free = torch.tensor([[mark == "_" for mark in row]])
    assert context_bonus(free, torch.tensor([visible]))[free].tolist() == pytest.approx(expected)


def bonus(is_set, at):
    """`is_set` runs over all that the model sees after the prompt."""
    left = min(at - other for other in range(-1, at) if other < 0 or is_set[other])
    right = min((other - at for other in range(at, len(is_set)) if is_set[other]), default=math.inf)
    return 0.25 * 0.7 ** (min(left, right) - 1) + 0.5 * 0.7 ** (max(left, right) - 1) - 0.01 * at


@pytest.mark.parametrize("family", ["llada", "dream"])
def test_a_batch_is_filled_in_the_order_of_a_plain_loop(conformance, family):
    backbone = conformance(family)
    codec = backbone.codec
    holes = [Hole("def add(a, b): x", "", 12), Hole("def add(a, b): x = ", "z", 7), Hole("def f(a, b):", " # sum", 10)]
    anchors = [[Anchor("QQ", 5)], [], [Anchor("Q", 1), Anchor("Z", 7)]]
    rollouts = denoise(backbone, holes, Decoding(order="context", schedule="even"), anchors)
    for hole, pins, rollout in zip(holes, anchors, rollouts, strict=True):
        canvas = codec.canvas(hole, 0)
        tokens, steps = list(codec.pin(pins, canvas.length)), [0] * canvas.length
        while masks := [at for at, token in enumerate(tokens) if token is None]:
            ids = [*canvas.before, *(codec.mask_id if token is None else token for token in tokens), *canvas.after]
            logits = backbone.logits([ids])[0, len(canvas.before) :, : len(codec.tokenizer)]
            chance, best = logits.index_fill(1, torch.tensor([*codec.special_ids]), -torch.inf).softmax(-1).max(-1)
            is_set = [token is not None for token in (*tokens, *canvas.after)]
            _, at = max((chance[at] + bonus(is_set, at), at) for at in masks)
            tokens[at], steps[at] = best[at].item(), max(steps) + 1
        assert (rollout.token_ids, rollout.set_at) == (tokens, steps)


@pytest.mark.parametrize("family", ["llada2", "nemotron"])
def test_a_block_model_is_not_drawn_to_an_anchor_that_it_cannot_see(conformance, monkeypatch, family):
    backbone, predict, priorities = conformance(family), TokenPredictor.predict, []

    def recording(*arguments):
        predictions = predict(*arguments)
        priorities.append(predictions.priority)
        return predictions

    monkeypatch.setattr(TokenPredictor, "predict", recording)
    size = backbone.codec.block
    hole = Hole("q" * size, "", size + 2)
    denoise(backbone, [hole] * 2, Decoding(order="context", block=size, steps=2), [[], [Anchor("Q", size)]])
    plain, anchored = priorities[0][:, :size].tolist()
    assert anchored == pytest.approx(plain, abs=1e-5) and all(plain)


def test_saved_searches_resume_since_its_candidates_follow_the_first_ten(backbone):
    tried = [(each["schedule"], each["order"]) for each in MaskedDiffusion(backbone.codec).decodings_to_try()]
    assert tried[10:13] == [("even", "context"), ("adaptive", "context"), ("adaptive", "context")]

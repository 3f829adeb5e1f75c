"""`schedule: adaptive`, `order: anchors` and a rollout's score, against a plain loop over the model's logits."""

import random
import re

import pytest
import torch

from anchordlm import Anchor, Decoding, Hole, denoise
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.utils.digests import derive_seed


def by_hand(backbone, hole, anchors, decoding):
    codec, canvas = backbone.codec, backbone.codec.canvas(hole, 0)
    tokens, chances, spent = list(codec.pin(anchors, canvas.length)), [], 0
    blocks = [range(start, start + (decoding.block or 12)) for start in range(0, 12, decoding.block or 12)]
    for number, block in enumerate(blocks, 1):
        while masks := [at for at in block if tokens[at] is None]:
            ids = [*canvas.before, *(codec.mask_id if token is None else token for token in tokens), *canvas.after]
            logits = backbone.logits([ids])[0, len(canvas.before) :, : len(codec.tokenizer)]
            chance, best = logits.index_fill(1, torch.tensor([*codec.special_ids]), -torch.inf).softmax(-1).max(-1)
            spent += 1
            chosen = [at for at in masks if chance[at] >= decoding.threshold or spent >= 6 * number // len(blocks)]
            words = {at: codec.decode([best[at]]).strip() for at in masks if "anchors" in decoding.order}
            lifted = {at for at, word in words.items() if re.fullmatch(r"[A-Za-z_]\w*", word) and word.lower() != "a"}
            rank = -chance if decoding.order == "uncertain_anchors" else chance
            chosen += sorted(set(masks) - set(chosen), key=lambda at: (at in lifted, rank[at]))[-1:]
            for at in chosen:
                tokens[at] = best[at].item()
                chances.append(chance[at].log().item())
    return tokens, spent, sum(chances) / len(chances)


@pytest.mark.parametrize("order", ["confidence", "anchors", "uncertain_anchors"])
@pytest.mark.parametrize("family", ["llada", "dream"])
def test_adaptive_steps_are_those_of_a_plain_loop(conformance, family, order):
    backbone, rng, passes = conformance(family), random.Random(family), set()
    for threshold, block in [(0.95, None), (0.3, None), (0.1, 6), (0.5, 4), (0.02, None)]:
        decoding = Decoding(steps=6, schedule="adaptive", order=order, threshold=threshold, block=block)
        holes = [Hole("".join(rng.choices("abc xyz(", k=20)), "z", 12) for _ in range(3)]
        anchors = [[], [Anchor("QQQQ", 0)], [Anchor("Q", rng.randint(0, 11))]]
        for hole, pins, rollout in zip(holes, anchors, denoise(backbone, holes, decoding, anchors), strict=True):
            tokens, spent, score = by_hand(backbone, hole, pins, decoding)
            assert (rollout.token_ids, rollout.forward_passes) == (tokens, spent)
            assert rollout.score == pytest.approx(score, abs=1e-3)
            passes.add(spent)
    assert max(passes) == 6 > min(passes)


def test_anchor_tokens_are_keywords_names_and_content_words(backbone):
    def is_anchor(text):
        (token,) = backbone.codec.encode(text)
        return bool(backbone.anchor_tokens[token])

    assert all(map(is_anchor, ["def", " while", " in", " xs", " anchor"]))
    assert not any(map(is_anchor, ["(", " +", " 0", "\n", " a"])) and not backbone.anchor_tokens[backbone.codec.end_id]


def test_the_best_of_several_samples_has_the_top_score_and_the_cost_of_all(backbone):
    decoding, hole = Decoding(steps=2, temperature=1.0), Hole("a", "b", 6)
    samples = denoise(backbone, [hole] * 4, decoding, seed=[derive_seed(7, sample) for sample in range(4)])
    (best,) = RolloutEngine(backbone, decoding, best_of=4).denoise([hole], [[]], [7])
    assert len({sample.text for sample in samples}) > 1
    assert best.text == max(samples, key=lambda sample: sample.score).text
    assert (best.forward_passes, best.flops) == (8, sum(sample.flops for sample in samples))

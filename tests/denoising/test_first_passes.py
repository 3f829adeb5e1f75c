import math

import pytest
import torch

from anchordlm import Anchor, AnchorError, Decoding, Hole, InputError, denoise
from anchordlm.denoising.first_passes import above_trend
from anchordlm.rollouts.engine import RolloutEngine

SIDES = [("def add(a, b):", " + b"), ("for x", " in xs: while n > 0"), ("a", "")]
DECODING = Decoding(length=7, steps=2)


def confidence(backbone, prefix, suffix, length):
    canvas = backbone.codec.canvas(Hole(prefix, suffix), length)
    logits = backbone.logits([[*canvas.before, *[backbone.codec.mask_id] * length, *canvas.after]])[0]
    logits = logits[len(canvas.before) :][:length]
    logits[:, sorted(backbone.codec.special_ids)] = -torch.inf
    return logits.softmax(-1).amax(-1).mean().item()


def test_a_peak_beats_shorter_holes_that_are_surer():
    power_law = {length: 0.9 / length**0.5 for length in range(1, 10)}
    assert above_trend(power_law) == pytest.approx(dict.fromkeys(power_law, 0), abs=1e-9)
    scores = above_trend(power_law | {6: 1.2 * power_law[6]})
    assert max(scores, key=scores.get) == 6
    assert above_trend({3: 0.5, 4: 0.25}) == {3: math.log(0.5), 4: math.log(0.25)}


@pytest.mark.parametrize(("length", "lengths"), [("auto", range(1, 8)), ([3, 9], range(3, 10))])
def test_an_open_hole_is_filled_as_at_its_best_length_and_pays_for_every_look(backbone, length, lengths):
    rollouts = denoise(backbone, [Hole(*sides, length) for sides in SIDES], DECODING)
    for sides, rollout in zip(SIDES, rollouts, strict=True):
        scores = above_trend({size: confidence(backbone, *sides, size) for size in lengths})
        (known,) = denoise(backbone, [Hole(*sides, max(scores, key=scores.get))], DECODING)
        assert (rollout.text, rollout.forward_passes) == (known.text, known.forward_passes + len(lengths))
        looks = denoise(backbone, [Hole(*sides, size) for size in lengths], Decoding(steps=1))
        assert rollout.flops == known.flops + sum(look.flops for look in looks)


def test_the_length_holds_the_anchors(backbone):
    holes = [Hole(*sides, "auto") for sides in SIDES]
    rollouts = denoise(backbone, holes, DECODING, [[Anchor("z", 6)]] * 3)
    assert [(len(rollout.token_ids), rollout.text[-1]) for rollout in rollouts] == [(7, "z")] * 3
    with pytest.raises(AnchorError, match="the canvas has 0 to 6"):
        denoise(backbone, holes, DECODING, [[Anchor("z", 7)]] * 3)


def test_a_remembered_length_needs_no_pass(backbone):
    engine, holes, passes = RolloutEngine(backbone, DECODING), [Hole(*sides, "auto") for sides in SIDES], []
    first = engine.run(holes, 0).rollouts
    assert first == denoise(backbone, holes, DECODING)
    with backbone.model.base_model.register_forward_hook(lambda *_: passes.append(1)):
        assert engine.run(holes, 0).rollouts == first
    assert not passes


@pytest.mark.parametrize("length", ["Auto", (0, 3), (4, 3), (1, 2, 3), ("1", "2")])
def test_a_bad_length_is_refused(length):
    with pytest.raises(InputError, match="shortest, longest"):
        Hole("a", "b", length)

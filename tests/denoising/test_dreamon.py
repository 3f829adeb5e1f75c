"""DreamOn's rules: its end token deletes, and only a hole of unknown length may expand."""

import pytest

from anchordlm import Anchor, Decoding, Hole, denoise, load_backbone
from anchordlm.core.canvas import ProposedAnchors
from anchordlm.denoising.sampler import RolloutCache, stream
from anchordlm.rollouts.engine import RolloutEngine

DELETE, EXPAND = 1, 126
OPEN = Hole("a = [", "]", (2, 14))


@pytest.fixture
def fond_of(conformance):
    """fond_of(token) is the tiny DreamOn, made to predict that token wherever it may."""

    def load(token):
        def favour(_head, _inputs, logits):
            logits[..., token] += 100

        backbone = load_backbone(conformance("dreamon").name, "cpu")
        backbone.model.lm_head.register_forward_hook(favour)
        return backbone

    return load


def test_a_fixed_canvas_never_expands(fond_of):
    prompts, anchors = ["a = [", Hole("a = [", "]", 6), OPEN], [[], [], ProposedAnchors([], 6)]
    for rollout in denoise(fond_of(EXPAND), prompts, Decoding(length=6), anchors):
        assert len(rollout.token_ids) == 6
        assert EXPAND not in rollout.token_ids


def test_on_a_fixed_canvas_the_end_token_deletes_and_ends_nothing(fond_of):
    anchors = [Anchor("x", 2), Anchor("yz", 5)]
    for rollout in denoise(fond_of(DELETE), ["a = [", Hole("a = [", "]")], Decoding(length=8), [anchors] * 2):
        assert (rollout.text, rollout.anchors, rollout.token_ids.count(DELETE)) == ("xyz", anchors, 5)


@pytest.mark.parametrize("steps", [None, 1, 3])
def test_a_hole_grows_no_further_than_its_longest_or_its_steps(fond_of, steps):
    (rollout,) = denoise(fond_of(EXPAND), [OPEN], Decoding(steps=steps))
    assert (len(rollout.token_ids), rollout.forward_passes) == {None: (14, 24), 1: (4, 1), 3: (9, 3)}[steps]
    assert not {EXPAND, 127} & set(rollout.token_ids)


def test_the_order_context_follows_each_hole_as_it_resizes(conformance):
    backbone, decoding = conformance("dreamon"), Decoding(order="context", steps=4, temperature=1.0)
    holes, anchors = [OPEN, Hole("a = [1", "", (5, 14))], [[Anchor("x", 4)], []]
    alone = [denoise(backbone, [hole], decoding, [pins], [0])[0] for hole, pins in zip(holes, anchors, strict=True)]
    assert denoise(backbone, holes, decoding, anchors, [0, 0]) == alone


def test_deleting_stops_at_anchors_and_at_the_shortest(fond_of):
    anchors = [[], [Anchor("x", 2), Anchor("yz", 5), Anchor("!", -1)]]
    empty, anchored = denoise(fond_of(DELETE), [OPEN] * 2, Decoding(order="left_to_right"), anchors)
    assert (empty.text, empty.token_ids, empty.forward_passes) == ("", [DELETE] * 2, 1)
    assert (anchored.text, anchored.forward_passes) == ("xyz!", 3)
    assert anchored.anchors == [Anchor("x", 0), Anchor("yz", 1), Anchor("!", -1)]


@pytest.mark.parametrize("mode", [{}, {"steps": 4, "snap": 1}, {"threshold": 0.2, "eos_penalty": 0.3}])
def test_a_resized_row_ignores_its_neighbours_and_keeps_its_anchors(conformance, mode):
    backbone, decoding = conformance("dreamon"), Decoding(length=12, temperature=1.0, **mode)
    prompts = [OPEN, Hole("while ", ": pass", "auto"), Hole("x, y = ", " #", (3, 16)), Hole("a = [", "]", 5)] * 3
    anchors = [[]] * 4 + [[Anchor("if", 1)]] * 4 + [[Anchor("Q", 0), Anchor("Z", 2), Anchor("or", -1)]] * 4
    together = denoise(backbone, prompts, decoding, anchors, list(range(12)), trace=True)
    assert len({len(rollout.token_ids) for rollout in together}) > 3
    for row, rollout in enumerate(together):
        assert denoise(backbone, [prompts[row]], decoding, [anchors[row]], [row], trace=True) == [rollout]
        assert len(rollout.token_ids) in prompts[row].lengths(12)
        assert [anchor.text for anchor in rollout.anchors] == [anchor.text for anchor in anchors[row]]
        canvas = list(backbone.codec.pin(rollout.anchors, len(rollout.token_ids)))
        for _, position, token in rollout.trace:
            assert canvas[position] is None
            canvas[position] = token
        assert canvas == rollout.token_ids


def test_a_memo_tells_holes_apart_by_their_bounds(fond_of):
    backbone, cache = fond_of(EXPAND), RolloutCache()
    for longest in (6, 8, 6):
        (batch,) = stream(backbone, [Hole("a", "b", (1, longest))], None, None, 0, None, cache=cache)
        assert len(batch[0].token_ids) == longest
    assert cache.seconds_saved > 0


def test_samples_of_a_resized_hole_cost_what_each_does(conformance):
    backbone = conformance("dreamon")
    decoding = Decoding(length=12).over(backbone.decoding)
    (one,), (best,) = (RolloutEngine(backbone, decoding, best_of=count).denoise([OPEN], [[]], [0]) for count in (1, 2))
    assert best.forward_passes >= one.forward_passes > 0 and best.flops >= one.flops

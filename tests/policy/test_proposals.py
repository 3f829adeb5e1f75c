import random

import pytest

from anchordlm import Anchor, Task
from anchordlm.core.anchor_settings import AnchorLimits
from anchordlm.policy.proposals import REASONS, draw_spans, parse_anchors, read_proposal, write_anchors

LIMITS, TASK = AnchorLimits(max_anchors=2, max_tokens=3), Task("t", "p")


def test_any_anchors_survive_being_written_and_read():
    rng = random.Random(0)
    for _ in range(500):
        texts = ["".join(rng.choices('a "\\@1\n\t`é😀', k=rng.randint(1, 6))) for _ in range(rng.randint(0, 3))]
        anchors = tuple(Anchor(text, rng.randint(0, 999)) for text in texts)
        assert parse_anchors(write_anchors(anchors)) == anchors


@pytest.mark.parametrize(
    ("text", "invalid", "anchors"),
    [
        ('@2 "zq"', None, [Anchor("zq", 2)]),
        (' @0 "z" @7 "q"\n', None, [Anchor("z", 0), Anchor("q", 7)]),
        ("No anchor", None, []),
        ("", "malformed", []),
        ('@2 "zq', "malformed", []),
        ('@2 "zq" and more', "malformed", []),
        ('@2 ""', "malformed", []),
        (r'@2 "\x"', "malformed", []),
        (r'@2 "\ud800"', "malformed", []),
        ("@" + "9" * 5000 + ' "q"', "malformed", []),
        ('@0 "q" @1 "q" @2 "q"', "too_many", []),
        ('@0 "zqzq"', "too_long", []),
        ('@7 "zq"', "out_of_range", []),
        ('@-99 "q"', "out_of_range", []),
        ('@0 "zq" @1 "q"', "overlapping", []),
    ],
    ids=lambda value: str(value)[:20],
)
def test_proposals(backbone, text, invalid, anchors):
    proposal = read_proposal(text, backbone.codec, 8, LIMITS)
    assert (proposal.invalid, list(proposal.anchors)) == (invalid, anchors)


def test_no_text_crashes_the_reader(backbone):
    rng, pieces = random.Random(0), ["@", "@1 ", '@3 "', '"', '"', "\\", "\\u", "d800", "q", " ", "\0", "9", "<mask>"]
    outcomes = {
        read_proposal("".join(rng.choices(pieces, k=rng.randint(0, 8))), backbone.codec, 4, LIMITS).invalid
        for _ in range(5000)
    }
    assert {None, "malformed", "too_long"} <= outcomes <= {None, *REASONS}


def test_drawn_spans_are_valid_and_lie_at_their_true_places(backbone):
    codec, rng, answer = backbone.codec, random.Random(0), "def add(é, b):\n\treturn '😀' + b"
    counts = set()
    for _ in range(200):
        spans = draw_spans(TASK, answer, codec, 20, LIMITS, rng)
        counts.add(len(spans))
        assert read_proposal(write_anchors(spans), codec, 20, LIMITS).invalid is None
        assert all(pin in (None, token) for pin, token in zip(codec.pin(spans, 20), codec.encode(answer), strict=False))
    assert counts == {1, 2}
    assert draw_spans(TASK, "", codec, 20, LIMITS, rng) == []


def test_weighted_spans_are_drawn_in_proportion_to_their_weight(backbone):
    rng, limits = random.Random(0), AnchorLimits(max_tokens=2)
    starts = [
        draw_spans(TASK, "z.q,j", backbone.codec, 5, limits, rng, [3, 0, 0, 0, 1])[0].position for _ in range(2000)
    ]
    assert set(starts) == {0, 3} and starts.count(0) / 2000 == pytest.approx(0.75, abs=0.03)


def test_on_a_grid_anchors_move_left_and_spans_keep_their_true_places(backbone):
    codec, limits = backbone.codec, AnchorLimits(max_anchors=3, max_tokens=2, grid=4)
    proposal = read_proposal('@7 "z" @8 "q" @-1 "z"', codec, 12, limits)
    assert proposal.anchors == (Anchor("z", 4), Anchor("q", 8), Anchor("z", -1))
    assert read_proposal('@5 "z" @6 "q"', codec, 12, limits).invalid == "overlapping"
    answer, rng = "zq" * 6, random.Random(0)
    for weights in ((), [1.0] * 12):
        spans = {span for _ in range(40) for span in draw_spans(TASK, answer, codec, 12, limits, rng, weights)}
        assert spans == {Anchor("zq", position) for position in (0, 4, 8)}

import pytest

from anchordlm import Anchor, Decoding, denoise
from anchordlm.evaluation.metrics import ar_ness


@pytest.mark.parametrize("steps", [3, 12])
def test_left_to_right_scores_1_at_any_pace_and_around_anchors(backbone, steps):
    decoding = Decoding(length=12, steps=steps, order="left_to_right")
    for rollout in denoise(backbone, ["a", "a"], decoding, [[], [Anchor("zq", 5)]]):
        assert ar_ness(rollout.set_at) == {"local": [1] * 8, "global": [1] * 8}


@pytest.mark.parametrize(
    ("set_at", "local", "overall"),
    [
        ([4, 3, 2, 1], [0, 0, 0], [1 / 4, 2 / 4, 3 / 4]),
        ([2, 1, 3, 4], [1 / 4, 0, 0], [3 / 4, 1, 1]),  # the order is 1, 0, 2, 3
        ([1, 5, 2, 3, 4], [3 / 5, 2 / 5, 1 / 5], [2 / 5, 1, 1]),  # 0, 2, 3, 4, 1; the prompt runs on into 0
        ([2, 0, 0, 2, 1, 1], [2 / 4, 0, 0], [2 / 4, 2 / 4, 1]),  # without the anchor: 2, 3, 0, 1
    ],
)
def test_orders_worked_out_by_hand(set_at, local, overall):
    found = ar_ness(set_at)
    assert (found["local"][:3], found["global"][:3]) == (local, overall)

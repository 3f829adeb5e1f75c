"""An anchor at a negative position closes the reply."""

import pytest
import torch

from anchordlm import Anchor, AnchorError, Decoding, Hole, denoise, load_backbone
from anchordlm.denoising import diffusion_of

CLOSING = Anchor(" return a", -1)


@pytest.fixture(scope="module")
def hasty(model_folder):
    """A backbone that would end every reply at once."""
    backbone = load_backbone(model_folder("modernbert"), device="cpu")
    with torch.no_grad():
        backbone.model.get_output_embeddings().bias[backbone.codec.end_id] = 100
    return backbone


@pytest.mark.parametrize(
    "changes",
    [{}, {"temperature": 1.0}, {"snap": 2}, {"block": 4}, {"trim": True}, {"schedule": "adaptive"}, {"remask": "cap"}],
    ids=str,
)
@pytest.mark.parametrize("position", [-1, -3])
def test_nothing_ends_the_reply_before_it(hasty, changes, position):
    closing, decoding = Anchor(CLOSING.text, position), Decoding(length=12, steps=4, **changes)
    ids = hasty.codec.encode(closing.text)
    placed = Anchor(closing.text, 12 + position + 1 - len(ids))
    closed, cut, plain = denoise(
        hasty, ["a"] * 3, decoding, [[Anchor("def", 0), closing], [placed], []], stop_early=True
    )
    assert closed.token_ids[placed.position :][: len(ids)] == ids
    assert hasty.codec.end_id not in closed.token_ids[: placed.position]
    assert closed.text.endswith(closing.text) and "def" in closed.text
    assert closing in closed.anchors and not closed.cut_off
    assert (plain.text, cut.text, len(cut.cut_off)) == ("", "", 1)


def test_it_follows_the_length_that_is_chosen_for_a_hole(backbone):
    anchors = [Anchor("def add", 0), CLOSING]
    (rollout,) = denoise(backbone, [Hole("x", "y", "auto")], Decoding(length=9, steps=2), [anchors])
    assert rollout.text.startswith("def add") and rollout.text.endswith(CLOSING.text)


@pytest.mark.parametrize(
    ("anchors", "reason"), [([Anchor(" return a", -8)], "out_of_range"), ([Anchor("x", 7), CLOSING], "overlapping")]
)
def test_one_that_does_not_fit_is_refused(backbone, anchors, reason):
    with pytest.raises(AnchorError) as error:
        denoise(backbone, ["a"], Decoding(length=8), [anchors])
    assert error.value.reason == reason


def test_an_end_that_is_spelled_out_does_not_cut_it_off(model_folder):
    codec = load_backbone(model_folder("bert"), device="cpu").codec
    codec.tokenizer.chat_template = "[/Answer]"
    ids = codec.encode("a[/Answer] b") + (closing := codec.encode(" c")) + codec.encode("[/Answer] d")
    anchor = Anchor(" c", len(codec.encode("a[/Answer] b") + closing) - len(ids) - 1)
    assert codec.decode(ids, diffusion_of(codec).min_length([anchor], len(ids))) == "a b c" and codec.decode(ids) == "a"

"""Nemotron's attention and seeds, where its makers' sampler has no say: with anchors, holes and few steps."""

import pytest
import torch

from anchordlm import Anchor, Decoding, Hole, denoise


def likeliest(backbone, context, block, column):
    """From one pass with no cache, in which `block` attends both ways."""
    ids = torch.tensor([context + block])
    sees = torch.ones(ids.shape[1], ids.shape[1]).tril().bool()
    sees[len(context) :] = True
    return 2 + int(backbone.model(input_ids=ids, attention_mask=sees[None, None]).logits[0, column, 2:127].argmax())


@pytest.mark.parametrize("anchor", [Anchor("if", 0), Anchor("if", 5), Anchor("whole block", 7), Anchor("z", 19)])
def test_each_token_comes_from_a_causal_context_and_one_open_block(conformance, anchor):
    backbone, hole = conformance("nemotron"), Hole("def add(a, b):", " # the sum of both, as it says above", 20)
    codec = backbone.codec
    (rollout,) = denoise(backbone, [hole], Decoding(block=8, order="left_to_right"), [[anchor]])
    pinned, context = codec.pin([anchor], 20), codec.encode(hole.prefix)
    for start in (0, 8, 16):
        block = [codec.mask_id if token is None else token for token in pinned[start : start + 8]]
        suffix = codec.encode(hole.suffix)[: 32 - len(block)] if start == 16 else []
        if set(block + suffix) == {codec.mask_id}:
            block[0] = likeliest(backbone, context, [], -1)
        for at in (at for at, token in enumerate(block) if token == codec.mask_id):
            block[at] = likeliest(backbone, context, block + suffix, len(context) + at)
        context += block
    assert rollout.token_ids == context[len(hole.prefix) :]


@pytest.mark.parametrize("steps", [2, 3, 5])
def test_a_seed_is_one_of_the_steps(conformance, steps):
    (rollout,) = denoise(conformance("nemotron"), [""], Decoding(length=16, block=8, steps=steps))
    assert rollout.forward_passes == steps
    assert (rollout.set_at.count(1) == 1) == (steps > 3)


def test_no_block_is_longer_than_the_models_own(conformance):
    first, *others = (
        denoise(conformance("nemotron"), ["x"], Decoding(length=40, steps=6, block=block)) for block in (32, 40, None)
    )
    assert others == [first, first]

"""Plan a masked row's denoising: its blocks, and how many tokens each step sets."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from anchordlm.backbones.codec import Codec
from anchordlm.core.decoding import Decoding
from anchordlm.denoising.diffusion import PinnedCanvas


class Block(NamedTuple):
    """The positions from `start` to `end`, which are filled together."""

    start: int
    end: int
    steps: int
    counts: tuple[int, ...]  # tokens to set; a step that would set none is left out, so it costs no forward pass
    context: int = 0  # under a causal context, the positions before this one belong to it


def plan_blocks(row: PinnedCanvas, decoding: Decoding, codec: Codec) -> list[Block]:
    """Return a row's blocks, with the number of tokens that each step sets."""
    free = [token is None for token in row.pinned]
    if codec.causal_context and codec.block:
        return _seeded_plan(free, decoding, codec.block, bool(row.canvas.after))
    return plan(free, decoding, len(row.canvas.before) if codec.block else 0)


def plan(free: Sequence[bool], decoding: Decoding, offset: int = 0) -> list[Block]:
    """Split a row into blocks that share the steps by size, counting from `offset` tokens before the response."""
    length = len(free)
    block = decoding.block or length + offset
    starts = [0, *range(block - offset % block, length, block)]
    steps = max(decoding.steps or length, len(starts))
    spare = steps - len(starts)  # beyond the one step that each block needs
    blocks = []
    for index, (start, end) in enumerate(pairwise([*starts, length])):
        if steps >= length:
            block_steps = steps * end // length - steps * start // length
        else:
            room = length - len(starts)
            block_steps = 1 + spare * (end - index - 1) // room - spare * (start - index) // room
        blocks.append(Block(start, end, block_steps, _counts(decoding, sum(free[start:end]), block_steps)))
    return blocks


def _seeded_plan(free: Sequence[bool], decoding: Decoding, size: int, has_suffix: bool) -> list[Block]:
    """Plan under a causal context, where each block of at most `size` tokens is split into its seed and the rest.

    The seed is its first token, which the context predicts as a causal LM would. That can't see an anchor or a suffix
    in the block, so a block that holds one has an empty seed, and so has a block with a single step.
    """
    blocks = []
    for start, end, steps, *_ in plan(free, decoding.model_copy(update={"block": min(decoding.block or size, size)})):
        holds_suffix = has_suffix and end == len(free) and end - start < size
        seed = int(steps > 1 and all(free[start:end]) and not holds_suffix)
        rest = _counts(decoding, sum(free[start + seed : end]), steps - seed)
        blocks.append(Block(start, start + seed, seed, (1,) * seed, start + seed))
        blocks.append(Block(start + seed, end, steps - seed, rest, start))
    return blocks


def _counts(decoding: Decoding, masks: int, steps: int) -> tuple[int, ...]:
    share = _proportional if decoding.schedule == "proportional" else _even
    return tuple(filter(None, share(masks, steps)))


def clock(block: Block, length: int) -> list[float]:
    """Return the share of a canvas's time that has gone at each pass of a block and at its end, as Dream counts."""
    counts = _proportional(sum(block.counts), block.steps)
    places = [block.start + (block.end - block.start) * at / block.steps for at, count in enumerate(counts) if count]
    return [place / length for place in (*places, block.end)]


def _even(masks: int, steps: int) -> list[int]:
    """Return LLaDA's schedule: equal shares, with the remainder going to the first steps."""
    return [masks // steps + (step < masks % steps) for step in range(min(steps, masks))]


def _proportional(masks: int, steps: int) -> list[int]:
    """Return Dream's schedule: as time falls from t to s, a share 1 - s/t of the masks that are left."""
    counts = []
    for step in range(steps - 1):
        t, s = (1 - 0.999 * index / steps for index in (step, step + 1))
        counts.append(int(masks * (1 - s / t)))
        masks -= counts[-1]
    return [*counts, masks]

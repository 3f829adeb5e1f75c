"""How many tokens each step sets, and in which block."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from anchordlm.core.decoding import Decoding


class Block(NamedTuple):
    start: int
    end: int
    steps: int
    counts: tuple[int, ...]  # tokens to set; a step that would set none is left out, so it costs no forward pass


def plan(free: Sequence[bool], decoding: Decoding, offset: int = 0) -> list[Block]:
    """One row's blocks, which share the steps by size. They are counted from `offset` tokens before the response."""
    length = len(free)
    block = decoding.block or length + offset
    starts = [0, *range(block - offset % block, length, block)]
    steps = max(decoding.steps or length, len(starts))
    share = proportional if decoding.schedule == "proportional" else even
    spare = steps - len(starts)  # beyond the one step that each block needs
    blocks = []
    for index, (start, end) in enumerate(pairwise([*starts, length])):
        if steps >= length:
            block_steps = steps * end // length - steps * start // length
        else:
            room = length - len(starts)
            block_steps = 1 + spare * (end - index - 1) // room - spare * (start - index) // room
        blocks.append(Block(start, end, block_steps, tuple(filter(None, share(sum(free[start:end]), block_steps)))))
    return blocks


def even(masks: int, steps: int) -> list[int]:
    """LLaDA's schedule: equal shares, with the remainder going to the first steps."""
    return [masks // steps + (step < masks % steps) for step in range(min(steps, masks))]


def proportional(masks: int, steps: int) -> list[int]:
    """Dream's schedule: as time falls from t to s, a share 1 - s/t of the masks that are left."""
    counts = []
    for step in range(steps - 1):
        t, s = (1 - 0.999 * index / steps for index in (step, step + 1))
        counts.append(int(masks * (1 - s / t)))
        masks -= counts[-1]
    return [*counts, masks]

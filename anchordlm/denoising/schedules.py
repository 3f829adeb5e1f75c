"""How many tokens each step sets, and in which block."""

from collections.abc import Sequence

from anchordlm.denoising.decoding import Decoding


def plan(free: Sequence[bool], decoding: Decoding) -> list[tuple[int, int]]:
    """For each step of one row: where its block ends, and how many tokens it sets.

    Blocks share the steps by size. A step that would set nothing is left out, so it costs no forward pass.
    """
    length = len(free)
    steps, block = decoding.steps or length, decoding.block or length
    share = even if decoding.schedule == "even" else proportional
    starts = range(0, length, block)
    spare = steps - len(starts)  # beyond the one step that each block needs
    moves = []
    for index, start in enumerate(starts):
        end = min(start + block, length)
        if steps >= length:
            block_steps = steps * end // length - steps * start // length
        else:
            room = length - len(starts)
            block_steps = 1 + spare * (end - index - 1) // room - spare * (start - index) // room
        moves += [(end, count) for count in share(sum(free[start:end]), block_steps) if count]
    return moves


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

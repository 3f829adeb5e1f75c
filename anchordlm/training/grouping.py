"""Batches of examples of a like length, so that little of a batch is padding."""

import random
from collections.abc import Callable, Sequence

from anchordlm.utils.seeds import derive_seed

_BATCHES_AT_ONCE = 16


def grouped_by_length(order: Sequence[int], length: Callable[[int], int], batch_size: int, seed: int) -> list[int]:
    """The same examples, each moved by at most a few batches. Trainer's own grouping wouldn't resume exactly."""
    rng, window, grouped = random.Random(derive_seed(seed, "grouping")), _BATCHES_AT_ONCE * batch_size, []
    for start in range(0, len(order), window):
        ranked = sorted(order[start : start + window], key=length)
        batches = [ranked[first : first + batch_size] for first in range(0, len(ranked), batch_size)]
        grouped += [index for batch in rng.sample(batches, len(batches)) for index in batch]
    return grouped

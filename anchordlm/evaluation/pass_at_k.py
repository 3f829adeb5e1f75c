"""pass@k, for results tables, a backbone's measures and `score`."""

import math
from collections.abc import Iterable, Sequence


def pass_at_k(tasks: Sequence[tuple[int, int]], ks: Iterable[int]) -> dict[int, list[float]]:
    """For each task's (samples, passes), the chance that k of its samples hold one that passes (Chen et al., 2021).

    A k is left out unless every task has that many samples.
    """
    fewest = min((samples for samples, _ in tasks), default=0)
    return {
        k: [1 - math.comb(samples - passes, k) / math.comb(samples, k) for samples, passes in tasks]
        for k in ks
        if k <= fewest
    }

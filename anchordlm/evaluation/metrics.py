"""pass@k and AR-ness, the two metrics that are more than a mean.

AR-ness (DiffuCoder: Gong et al., 2025) says how close the order of denoising is to left to right. The paper sets one
token a step on an empty canvas, and these rules for other cases are our own: tokens of one step are taken from left to
right; anchors are ignored, so they neither count nor break a run; the prompt counts as already written.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from statistics import fmean

KS = range(1, 9)  # the values of k for AR-ness@k


def pass_at_k(tasks: Sequence[tuple[int, int]], ks: Iterable[int]) -> dict[int, list[float]]:
    """Return, for each k, each task's chance that k of its samples include one that passes (Chen et al., 2021).

    A task is given as (samples, passes). A k is left out unless every task has that many samples.
    """
    fewest = min((samples for samples, _ in tasks), default=0)
    return {
        k: [1 - math.comb(samples - passes, k) / math.comb(samples, k) for samples, passes in tasks]
        for k in ks
        if k <= fewest
    }


def ar_ness(set_at: Sequence[int]) -> dict[str, list[float]] | None:
    """Return a rollout's local and global AR-ness for each k, from the step at which each token was set.

    Local is the share of tokens that continue a run of the last k. Global is the share among the k leftmost masks.
    """
    if not (steps := [step for step in set_at if step]):
        return None
    masked, runs, ranks = list(range(len(steps))), [], []
    last, run = -1, max(KS)
    for position in sorted(masked, key=steps.__getitem__):
        run = run + 1 if position == last + 1 else 0
        last = position
        runs.append(run)
        ranks.append(bisect_left(masked, position))
        del masked[ranks[-1]]
    return {
        "local": [round(fmean([run >= k for run in runs]), 4) for k in KS],
        "global": [round(fmean([rank < k for rank in ranks]), 4) for k in KS],
    }


def mean_ar_ness(orders: Iterable[dict[str, list[float]] | None]) -> dict[str, dict[str, float]]:
    """Average rollouts' AR-ness, by scope and k. The result is empty if no rollout had a token to set."""
    known = list(filter(None, orders))
    if not known:
        return {}
    return {
        scope: {str(k): fmean(order[scope][index] for order in known) for index, k in enumerate(KS)}
        for scope in ("local", "global")
    }

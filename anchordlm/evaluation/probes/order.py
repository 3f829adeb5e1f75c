"""AR-ness (DiffuCoder: Gong et al., 2025): how near the order of denoising is to left to right.

The paper sets one token a step on an empty canvas. The rest is our rule. Tokens of one step are taken from left to
right. Anchors are lifted off the canvas, so they neither count nor break a run. The prompt counts as already written.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from statistics import fmean

KS = range(1, 9)


def ar_ness(set_at: Sequence[int]) -> dict[str, list[float]] | None:
    """For each of `KS`. Local: the token continues a run of the last k. Global: it is among the k leftmost masks."""
    if not (steps := [step for step in set_at if step]):
        return None
    masked, runs, ranks = list(range(len(steps))), [], []
    last, run = -1, max(KS)
    for position in sorted(masked, key=steps.__getitem__):
        run, last = run + 1 if position == last + 1 else 0, position
        runs.append(run)
        ranks.append(bisect_left(masked, position))
        del masked[ranks[-1]]
    return {
        "local": [round(fmean([run >= k for run in runs]), 4) for k in KS],
        "global": [round(fmean([rank < k for rank in ranks]), 4) for k in KS],
    }


def mean_ar_ness(orders: Iterable[dict[str, list[float]] | None]) -> dict[str, dict[str, float]]:
    """By kind and k. Empty if no rollout had a token to set."""
    known = list(filter(None, orders))
    return {
        kind: {str(k): fmean(measure[kind][index] for measure in known) for index, k in enumerate(KS)}
        for kind in ("local", "global")
        if known
    }

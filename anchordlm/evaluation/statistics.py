"""Intervals and paired tests. The unit is the problem: neither its tasks nor their seeds count as more problems."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np
from scipy.stats import binom, binomtest, norm

_RESAMPLES = 10_000
_EXACT_STEPS = 50_000  # in all, that the exact test convolves over
_ENUMERATED = 20  # differences whose every choice of signs is tried


def mcnemar(first: Sequence[int], second: Sequence[int]) -> float:
    """The exact two-sided p-value for two arms, from each problem's successes. Only those where they differ count.

    With one try each this is McNemar's test. With more it is the same test on counts: of all the ways to swap the arms
    within problems, the share that leaves a total difference at least as large.
    """
    differences = [int(a) - int(b) for a, b in zip(first, second, strict=True) if a != b]
    chances = np.ones(1)  # of each sum of the differences that favour the first arm
    for size, tasks in Counter(map(abs, differences)).items():
        spread = np.zeros(size * tasks + 1)
        spread[::size] = binom.pmf(range(tasks + 1), tasks, 0.5)
        chances = np.convolve(chances, spread)
    smaller = (sum(map(abs, differences)) - abs(sum(differences))) // 2
    return min(1.0, 2 * float(chances[: smaller + 1].sum()))


def paired_test(differences: Sequence[float]) -> float:
    """The two-sided p-value of a sign-flip test, from each problem's difference between two arms.

    It is exact where the differences are few, or are multiples of one step as a rate's are. Otherwise it takes the
    normal approximation to the sum under random signs.
    """
    gaps = np.array([difference for difference in differences if abs(difference) > 1e-12], dtype=float)
    if not len(gaps):
        return 1.0
    is_whole = np.array_equal(gaps, gaps.round())
    steps = gaps if is_whole else gaps / abs(gaps).min()
    if np.allclose(steps, steps.round(), rtol=0, atol=1e-6) and abs(steps).sum() <= max(_EXACT_STEPS, 10 * len(steps)):
        return mcnemar(steps.round().tolist(), [0] * len(steps))
    if len(gaps) <= _ENUMERATED:
        sums = np.zeros(1)
        for gap in gaps:
            sums = np.concatenate([sums + gap, sums - gap])
        return float((abs(sums) >= abs(gaps.sum()) - 1e-9 * abs(gaps).sum()).mean())
    return float(2 * norm.sf(abs(gaps.sum()) / np.linalg.norm(gaps)))


def holm(p_values: Sequence[float]) -> list[float]:
    """Corrected so that the chance of any false finding among them is at most the level that they are read at."""
    adjusted, floor = [0.0] * len(p_values), 0.0
    for rank, index in enumerate(np.argsort(p_values)):
        adjusted[index] = floor = min(1.0, max(floor, p_values[index] * (len(p_values) - rank)))
    return adjusted


def wilson(outcomes: Sequence[bool]) -> list[float]:
    """The 95% Wilson interval for the share of yeses."""
    return [float(bound) for bound in binomtest(sum(outcomes), len(outcomes)).proportion_ci(method="wilson")]


def bootstrap(rates: Sequence[float], problems: Sequence[Hashable] | None = None) -> list[float]:
    """The 95% percentile interval for the mean of the tasks' rates, over their problems drawn with replacement.

    Near 0 or 1 the draws vary too little, so for yes-or-no outcomes it is widened to hold Wilson's interval.
    """
    totals: dict[Hashable, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for problem, rate in zip(problems or range(len(rates)), rates, strict=True):
        totals[problem] += (rate, 1)
    levels, counts = np.unique(list(totals.values()), axis=0, return_counts=True)
    draw = partial(np.random.default_rng(0).multinomial, len(totals), counts / len(totals), _RESAMPLES // 20)
    sums, tasks = np.concatenate([draw() @ levels for _ in range(20)]).T  # in parts, since rewards have many levels
    bounds = np.percentile(sums / tasks, [2.5, 97.5]).tolist()
    if set(rates) <= {0, 1}:
        bounds += wilson([bool(rate) for rate in rates])
    return [min(bounds), max(bounds)]

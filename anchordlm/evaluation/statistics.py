"""Intervals and paired tests on yes-or-no outcomes, one for each task."""

from collections.abc import Sequence

from scipy.stats import binomtest


def mcnemar(first: Sequence[bool], second: Sequence[bool]) -> float:
    """The exact two-sided p-value for two arms on the same tasks. Only tasks where they differ count."""
    differing = [a for a, b in zip(first, second, strict=True) if a != b]
    return float(binomtest(sum(differing), len(differing)).pvalue) if differing else 1.0


def wilson(outcomes: Sequence[bool]) -> list[float]:
    """The 95% Wilson interval for the share of yeses."""
    return [float(bound) for bound in binomtest(sum(outcomes), len(outcomes)).proportion_ci(method="wilson")]

"""The sample size is the number of *problems*. All the seeds of a task, and all the holes of a program, count as one.

A sample can miss the rare problems that would move a mean most. To be safe, each confidence interval and significance
test is computed as if there were one more problem, with the least favourable score.

**Intervals** are 95% confidence intervals for these models' mean score on new problems. They use Gaffke's method
(Learned-Miller and Thomas, arXiv 1905.06208): a Bayesian bootstrap, with the extra problem at the lowest or highest
possible score. We approximate the bootstrap with a beta distribution. With one yes-or-no outcome per problem, this is
exactly the Clopper-Pearson interval.

A custom reward has no known lowest or highest score, so our own rule estimates them from the values seen. With fewer
than 10 problems, or if all values are equal, there is no interval. If rare, huge values drive the mean, the interval is
too narrow, so scale such a reward to lie from 0 to 1.

**Tests** are paired and two-sided. With one yes-or-no outcome per problem, the test is McNemar's exact test. The other
cases are our own design. For continuous rewards, p is twice the chance that the leading arm loses in a bootstrap draw.
For success with several seeds or holes, we take that chance without doubling it. We also run an exact sign-flip test,
and report the larger of the two.

**Holm's correction** limits the chance of any false finding in a table, so adding rows can raise a p-value. A
difference is *significant* if its corrected p-value is below 0.05.

**pass@k** is the unbiased estimate of Chen et al. (2021), with one sample for each seed.

**With several training seeds**, intervals and tests are about the mean of those trained policies. They don't say what
another training run would score. `by_seed` and `seed_sd` show that.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betainc, betaincinv

Floats = NDArray[np.float64]
Limits = tuple[float, float]  # the lowest and the highest value that a task could have
SHARE: Limits = (0.0, 1.0)
FEWEST_PROBLEMS = 10  # needed to estimate the limits of a score whose range is unknown
_REACH = 10  # how far an estimated limit lies beyond the data; set by simulation, to cover log-normal scores
_TAIL = 0.025
ROUNDING = 1e-12  # a smaller difference counts as none


def interval(
    values: ArrayLike,
    problems: ArrayLike,
    limits: Limits | None,
    weights: ArrayLike | None = None,
    best_of: tuple[int, int] = (1, 1),
) -> list[float] | None:
    """Return the 95% interval for the mean of the tasks' values, or None if there are no values or no limits.

    This is Gaffke's interval (Learned-Miller and Thomas, arXiv 1905.06208): a Bayesian bootstrap over the problems,
    with one more problem at the limit. A beta distribution with the same mean and variance stands in for its draws.

    A mean that was picked as the best of k is too high, and a gain over such a mean is too low. `best_of` gives k for
    the lower bound and for the upper one, which then get Bonferroni's correction.
    """
    scores = np.asarray(values, dtype=float)
    if limits is None or not len(scores):
        return None
    shares = np.ones(len(scores)) if weights is None else np.asarray(weights, dtype=float)
    totals, sizes = _sum_by_problem(problems, scores * shares, shares)
    tails = _TAIL / best_of[0], 1 - _TAIL / best_of[1]
    return [_bound(totals / sizes, sizes, limit, tail) for limit, tail in zip(limits, tails, strict=True)]


def _bound(means: Floats, sizes: Floats, limit: float, quantile: float) -> float:
    """Return a quantile of the bootstrapped mean of the problems, with one more problem at `limit`."""
    means, sizes = np.append(means, limit), np.append(sizes, _size_weighted_mean(sizes))
    lowest, width = means.min(), np.ptp(means)
    if width <= ROUNDING * abs(limit):
        return float(limit)
    scaled, shares = (means - lowest) / width, sizes / sizes.sum()
    mean = shares @ scaled
    variance = np.square(shares * (scaled - mean)).sum() * len(means) / (len(means) + 1)
    concentration = mean * (1 - mean) / variance - 1
    return float(lowest + width * betaincinv(mean * concentration, (1 - mean) * concentration, quantile))


def estimate_limits(values: ArrayLike, problems: ArrayLike) -> Limits | None:
    """Estimate the limits of a score whose range is unknown. Too few problems, or equal values, give None.

    Values from 0 to 1 are taken for shares, and two whole numbers for a scaled yes or no. Otherwise each limit lies
    beyond the problem that pulls the mean furthest that way, and by more where few problems stand out from the rest. A
    score that never crosses 0 is taken to stop there.
    """
    scores = np.asarray(values, dtype=float)
    totals, sizes = _sum_by_problem(problems, scores, np.ones(len(scores)))
    if len(sizes) < FEWEST_PROBLEMS:
        return None
    standing_out = np.count_nonzero(abs(totals / sizes - np.median(totals / sizes)) > ROUNDING * abs(scores).max())
    if not standing_out:
        return None
    lowest, mean, highest = float(scores.min()), float(scores.mean()), float(scores.max())
    if lowest >= 0 and highest <= 1:
        return SHARE
    if lowest.is_integer() and highest.is_integer() and np.isin(scores, (lowest, highest)).all():
        return lowest, highest
    pulls = (totals - mean * sizes) / _size_weighted_mean(sizes) * (1 + _REACH / math.sqrt(standing_out))
    low, high = mean + float(pulls.min()), mean + float(pulls.max())
    return max(low, 0.0) if lowest >= 0 else low, min(high, 0.0) if highest <= 0 else high


def paired_test(differences: ArrayLike, problems: ArrayLike) -> float:
    """Return the two-sided p-value for two arms having the same mean, from their difference on each rollout.

    Swapping the arms within problems is not enough by itself: it raises false alarms where one arm wins often by a
    little and the other seldom by a lot, as with sampled against greedy decoding. So the lead must also survive one
    more problem that is lost throughout.
    """
    gaps = np.asarray(differences, dtype=float)
    gaps = np.where(abs(gaps) > ROUNDING, gaps, 0.0)
    leads, sizes = _sum_by_problem(problems, gaps, np.ones(len(gaps)))
    if abs(leads.sum()) <= ROUNDING:
        return 1.0
    loss = max(abs(leads).max(), _size_weighted_mean(abs(gaps)) * sizes.mean())
    reversal = _chance_of_reversal(leads * np.sign(leads.sum()), loss)
    if np.isin(gaps, (-1, 0, 1)).all():
        return max(_sign_flip_test(leads), reversal)
    return min(1.0, 2 * reversal)


def _chance_of_reversal(leads: Floats, loss: float) -> float:
    """Return the chance that the losses outweigh the wins in a Bayesian bootstrap, with one more loss of this size.

    A gamma distribution with the same mean and variance stands in for each side's sum.
    """
    wins, losses = leads[leads > 0], np.append(-leads[leads < 0], loss)
    win, loss = _size_weighted_mean(wins), _size_weighted_mean(losses)
    return float(betainc(wins.sum() / win, losses.sum() / loss, loss / (win + loss)))


def _sign_flip_test(leads: Floats) -> float:
    """Return the share of all the ways to flip the signs of these whole numbers that leave as large a sum."""
    from scipy.stats import binom  # slow to import, and not needed to load results

    chances = np.ones(1)  # chances[n] is the chance that the leads with a positive sign add up to n
    for size, count in Counter(abs(leads[leads != 0]).astype(int).tolist()).items():
        spread = np.zeros(size * count + 1)
        spread[::size] = binom.pmf(range(count + 1), count, 0.5)
        chances = np.convolve(chances, spread)
    smaller = int(abs(leads).sum() - abs(leads.sum())) // 2
    return min(1.0, 2 * float(chances[: smaller + 1].sum()))


def holm(p_values: Sequence[float]) -> list[float]:
    """Correct p-values so that the chance of any false finding among them is at most the level they are read at."""
    adjusted, floor = [0.0] * len(p_values), 0.0
    for rank, index in enumerate(np.argsort(p_values)):
        adjusted[index] = floor = min(1.0, max(floor, p_values[index] * (len(p_values) - rank)))
    return adjusted


def _sum_by_problem(problems: ArrayLike, *columns: Floats) -> list[Floats]:
    """Sum each column within each problem."""
    _, index = np.unique(problems, return_inverse=True)
    return [np.bincount(index, column).astype(float) for column in columns]


def _size_weighted_mean(sizes: Floats) -> float:
    return float(sizes @ sizes / sizes.sum())

"""Simulate the coverage of every interval and the false alarms of every test.

A cell is a kind of score, a design and a number of tasks. Where no interval is given, that counts as no miss. The exit
status is 1 if a cell has coverage under 93% or over 6% false alarms, unless its kind is out of reach.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from anchordlm.evaluation.statistics import SHARE, Floats, estimate_limits, interval, paired_test
from benchmarks.common import positive, print_table

TASKS = (1, 2, 5, 10, 20, 60, 200, 500)
LEAST_COVERAGE, MOST_ALARMS = 0.93, 0.06
_WIDTHS_AT = (20, 60, 500)
_DECODINGS = 12  # that a pilot picks its baseline from


class Design(NamedTuple):
    name: str
    skills: tuple[float, ...] = (1.0,)  # for each seed, the factor on its true mean
    tasks_a_problem: int = 1  # on average; the sizes are geometric
    by_problem: float = 0.0  # the share of rollouts that take their problem's luck
    by_task: float = 0.0  # of the rest, those that take their task's


DESIGNS = (
    Design("one seed"),
    Design("3 seeds", (1.0,) * 3, by_task=0.5),
    Design("10 unequal seeds", tuple(np.linspace(0.2, 1.8, 10))),
    Design("one seed, clustered", tasks_a_problem=5, by_problem=0.8),
    Design("3 unequal seeds, clustered", (0.5, 1.0, 1.5), 5, 0.4, 0.5),
)
Score = Callable[[Floats, Floats], Floats]  # each rollout's luck, which is uniform, and each seed's skill -> values
Trial = tuple[float, list[float] | None]  # an estimate and its interval


def yes_or_no(rate: float, luck: Floats, skills: Floats) -> Floats:
    return (luck < rate + (skills - 1) * min(rate, 1 - rate)).astype(float)


def share_passed(luck: Floats, skills: Floats) -> Floats:
    """Return the share of ten tests that pass: mostly none, and seldom all."""
    return np.round(luck ** (30 / skills), 1)


def pass_at_2(rate: float, luck: Floats, skills: Floats) -> Floats:
    """Return each task's pass@2 over its seeds, or with one seed its pass@1."""
    samples, fails = len(skills), (1 - yes_or_no(rate, luck, skills)).sum(1, keepdims=True)
    return 1 - (fails * (fails - 1) / (samples * (samples - 1)) if samples > 1 else fails)


def log_normal(sigma: float, luck: Floats, skills: Floats) -> Floats:
    return skills * np.exp(sigma * ndtri(luck))


SHARES: dict[str, Score] = {
    **{f"success at {rate:.1%}": partial(yes_or_no, rate) for rate in (0.005, 0.05, 0.5, 0.98)},
    "pass@2, at 5% a sample": partial(pass_at_2, 0.05),
    "a graded share near 4%": share_passed,
    "a graded share near 50%": lambda luck, skills: luck ** (1 / skills),
}
OWN_REWARDS: dict[str, Score] = {
    "own reward: -1, or 1 at 5%": lambda luck, skills: 2 * yes_or_no(0.05, luck, skills) - 1,
    "own reward: 0, 0.1, or 1 at 2%": lambda luck, skills: np.maximum(
        yes_or_no(0.02, luck, skills), 0.1 * (luck < 0.5)
    ),
    "own reward: normal": lambda luck, skills: skills + ndtri(luck),
    "own reward: exponential": lambda luck, skills: -skills * np.log(luck),
    "own reward: log-normal, sigma 1": partial(log_normal, 1.0),
}
OUT_OF_REACH: dict[str, Score] = {
    "own reward: log-normal, sigma 2": partial(log_normal, 2.0),
    "own reward: noise, plus 100 at 5%": lambda luck, skills: ndtri(luck) + 100 * yes_or_no(0.05, luck, skills),
}


def draw_problems(rng: np.random.Generator, design: Design, tasks: int) -> np.ndarray:
    return np.cumsum(rng.random(tasks) < 1 / design.tasks_a_problem)


def draw(rng: np.random.Generator, score: Score, design: Design, problems: np.ndarray) -> Floats:
    """Return one arm's values, as [task, seed]. Shared luck leaves the mean as it is."""
    own, shares_task, shares_problem = rng.random((3, len(problems), len(design.skills)))
    luck = np.where(shares_task < design.by_task, rng.random((len(problems), 1)), own)
    luck = np.where(shares_problem < design.by_problem, rng.random((problems[-1] + 1, 1))[problems], luck)
    return score(luck, np.array(design.skills))


def estimate_row(score: Score, is_share: bool, rng: np.random.Generator, design: Design, problems: np.ndarray) -> Trial:
    """Estimate a mean as a results table does. An ancestry probe's gains are treated as an own reward is."""
    values = draw(rng, score, design, problems)
    limits = SHARE if is_share else estimate_limits(values.ravel(), problems.repeat(values.shape[1]))
    return values.mean(), interval(values.mean(1), problems, limits)


def estimate_pilot(rate: float, is_gain: bool, rng: np.random.Generator, design: Design, problems: np.ndarray) -> Trial:
    """Estimate the best of equally good decodings, or an equally good arm's gain over it."""
    other, *decodings = (draw(rng, partial(yes_or_no, rate), design, problems)[:, 0] for _ in range(1 + _DECODINGS))
    tuned = max(decodings, key=np.sum)
    if is_gain:
        return (other - tuned).mean(), interval(other - tuned, problems, (-1, 1), best_of=(1, _DECODINGS))
    return tuned.mean(), interval(tuned, problems, SHARE, best_of=(_DECODINGS, 1))


def estimate_perplexity(rng: np.random.Generator, design: Design, problems: np.ndarray) -> Trial:
    """Estimate the nats for each token, from rows of unequal lengths."""
    nats, tokens = 2 * draw(rng, partial(log_normal, 0.5), design, problems)[:, 0], rng.geometric(0.02, len(problems))
    return nats @ tokens / tokens.sum(), interval(nats, problems, estimate_limits(nats, problems), tokens)


class Cell(NamedTuple):
    kind: str
    design: str
    tasks: int
    result: float  # the coverage, or the share of false alarms
    width: float = np.nan  # the median of the intervals that were given
    spread: float = np.nan  # the width of the middle 95% of the estimates themselves


Estimator = Callable[[np.random.Generator, Design, np.ndarray], Trial]


def estimators() -> Iterator[tuple[str, Design, Estimator, float]]:
    """Yield each kind of interval under each design, with the true mean."""
    for (kind, score), design in product((SHARES | OWN_REWARDS | OUT_OF_REACH).items(), DESIGNS):
        truth = draw(np.random.default_rng(0), score, design, np.arange(10**6)).mean()
        yield kind, design, partial(estimate_row, score, kind in SHARES), truth
    for rate, design in product((0.03, 0.5), (design for design in DESIGNS if len(design.skills) == 1)):
        yield f"pilot: the best of 12 at {rate:.0%}", design, partial(estimate_pilot, rate, False), rate
        yield f"pilot: a gain over it at {rate:.0%}", design, partial(estimate_pilot, rate, True), 0.0
    yield "perplexity, in nats", DESIGNS[0], estimate_perplexity, 2 * np.exp(0.5**2 / 2)


def coverages(samples: int) -> Iterator[Cell]:
    for (kind, design, estimator, truth), tasks in product(estimators(), TASKS):
        rng = np.random.default_rng(tasks)
        trials = [estimator(rng, design, draw_problems(rng, design, tasks)) for _ in range(samples)]
        given = [bounds for _, bounds in trials if bounds]
        misses = sum(not low <= truth <= high for low, high in given)
        width = np.median(np.diff(given)) if given else np.nan
        spread = np.ptp(np.percentile([estimate for estimate, _ in trials], [2.5, 97.5]))
        yield Cell(kind, design.name, tasks, 1 - misses / samples, float(width), float(spread))


def false_alarms(samples: int) -> Iterator[Cell]:
    """Test two arms with the same mean. A greedy one has the same luck in every seed and throughout a problem."""
    scores = {kind: score for kind, score in (SHARES | OWN_REWARDS).items() if not kind.startswith("pass@")}
    for (kind, score), design, is_greedy, tasks in product(scores.items(), DESIGNS, (False, True), TASKS):
        rng, alarms = np.random.default_rng(tasks), 0
        baseline = design._replace(by_problem=1.0) if is_greedy else design
        if is_greedy and design == DESIGNS[0]:
            continue
        for _ in range(samples):
            problems = draw_problems(rng, design, tasks)
            gaps = draw(rng, score, design, problems) - draw(rng, score, baseline, problems)
            alarms += paired_test(gaps.ravel(), problems.repeat(gaps.shape[1])) < 0.05
        yield Cell(kind, f"{design.name}, against greedy" if is_greedy else design.name, tasks, alarms / samples)


def print_worst_cells(covered: list[Cell], alarmed: list[Cell]) -> None:
    """Print a row for each kind of score, with its worst cells, and its widths with one seed."""
    rows = []
    for kind in dict.fromkeys(cell.kind for cell in covered):
        own, alarms = [cell for cell in covered if cell.kind == kind], [c.result for c in alarmed if c.kind == kind]
        plain = [cell for cell in own if cell.design == DESIGNS[0].name and cell.tasks in _WIDTHS_AT]
        results = [f"{min(cell.result for cell in own):.1%}", f"{max(alarms):.1%}" if alarms else ""]
        rows.append([kind, *results, *(f"{cell.width:.2f} ({cell.spread:.2f})" for cell in plain)])
    print_table(["Score", "Lowest coverage", "Most false alarms", *(f"Width, {n} tasks" for n in _WIDTHS_AT)], rows)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--samples", type=positive, default=4000, help="for each cell (default: 4000)")
    parser.add_argument("--cells", action="store_true", help="also print every cell")


def run(options: Namespace) -> int:
    covered, alarmed = list(coverages(options.samples)), list(false_alarms(options.samples))
    if options.cells:
        print(*covered, *alarmed, sep="\n")
    print_worst_cells(covered, alarmed)
    print(f"\n{len(covered)} cells of intervals, and {len(alarmed)} of tests.")
    failed = [cell for cell in covered if cell.result < LEAST_COVERAGE and cell.kind not in OUT_OF_REACH]
    failed += [cell for cell in alarmed if cell.result > MOST_ALARMS]
    for cell in failed:
        print("Out of bounds:", cell)
    return 1 if failed else 0

from itertools import product

import numpy as np
import pytest
from scipy import stats

pytest.importorskip("statsmodels")

from statsmodels.stats import contingency_tables, multitest, proportion

from anchordlm.evaluation.statistics import SHARE, estimate_limits, holm, interval, paired_test


def of_counts(*counts):
    """The interval of tasks that are their own problems, from how many passed no seed, one seed, and so on."""
    values = np.repeat(np.linspace(0, 1, len(counts)), counts)
    return interval(values, np.arange(len(values)), SHARE)


def splits(tasks, parts):
    return [(*some, tasks - sum(some)) for some in product(range(tasks + 1), repeat=parts - 1) if sum(some) <= tasks]


@pytest.mark.parametrize("tasks", [1, 2, 7, 60, 500])
def test_yes_or_no_outcomes_get_the_clopper_pearson_interval(tasks):
    for passes in range(tasks + 1):
        expected = proportion.proportion_confint(passes, tasks, method="beta")
        assert of_counts(tasks - passes, passes) == pytest.approx(list(expected))


def test_two_seeds_that_disagree_on_one_task_are_less_sure_than_none_that_pass():
    never, half, once = of_counts(60, 0, 0), of_counts(59, 1, 0), of_counts(59, 0, 1)
    assert never[1] == pytest.approx(1 - 0.025 ** (1 / 60))
    assert never[1] < half[1] < once[1]


@pytest.mark.parametrize("tasks", [1, 2, 5, 20, 60])
def test_the_exact_coverage_with_two_seeds(tasks):
    outcomes = splits(tasks, 3)
    low, high = np.array([of_counts(*counts) for counts in outcomes]).T
    for rate, agreement in product([0.002, 0.01, 0.03, 0.06, 0.1, 0.25, 0.5, 0.97], [0, 0.5, 0.9, 1]):
        split = (1 - agreement) * rate * (1 - rate)
        chances = stats.multinomial.pmf(outcomes, tasks, [1 - rate - split, 2 * split, rate - split])
        assert chances[(low <= rate) & (rate <= high)].sum() >= 0.945


def test_the_beta_distribution_is_near_the_bayesian_bootstrap_that_it_stands_for():
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 9, 40)
    problems = np.repeat(range(40), sizes)
    values = rng.beta(1, 3, 40)[problems] * rng.random(len(problems))
    weights, extra = rng.exponential(size=(40_000, 41)), sizes @ sizes / sizes.sum()
    low, high = (
        weights @ [*np.bincount(problems, values), extra * limit] / (weights @ [*sizes, extra]) for limit in SHARE
    )
    expected = [np.quantile(low, 0.025), np.quantile(high, 0.975)]
    assert interval(values, problems, SHARE) == pytest.approx(expected, abs=0.006)


def test_with_many_problems_it_nears_the_t_interval():
    values = np.random.default_rng(0).random(5000)
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert interval(values, range(5000), SHARE) == pytest.approx(list(expected), abs=2e-4)


def test_the_best_of_several_gets_bonferronis_lower_bound():
    low, _ = proportion.proportion_confint(6, 10, 0.05 / 12, "beta")
    found = interval([1] * 6 + [0] * 4, range(10), SHARE, best_of=(12, 1))
    assert found == pytest.approx([low, of_counts(4, 6)[1]])


def test_a_reward_of_unknown_range_needs_ten_problems_that_differ():
    values = np.linspace(3, 8, 10)
    assert estimate_limits(values[:9], range(9)) is None
    assert estimate_limits(values, [0, 1] * 5) is None
    assert estimate_limits([0.0] * 50, range(50)) is None
    assert estimate_limits([-1] * 9 + [1], range(10)) == (-1, 1)
    assert estimate_limits(values / 10, range(10)) == SHARE
    assert estimate_limits(values, range(10))[1] > 8
    assert interval(values, range(10), None) is None


@pytest.mark.parametrize("tasks", [10, 60])
def test_a_skewed_reward_is_covered(tasks):
    samples, problems = np.random.default_rng(0).lognormal(size=(600, tasks)), np.arange(tasks)
    low, high = np.array([interval(values, problems, estimate_limits(values, problems)) for values in samples]).T
    assert ((low < np.exp(0.5)) & (np.exp(0.5) < high)).mean() >= 0.93


@pytest.mark.parametrize(("wins", "losses"), [(0, 0), (1, 0), (3, 3), (9, 2), (0, 12), (25, 40)])
def test_yes_or_no_outcomes_get_mcnemars_exact_test(wins, losses):
    gaps = [1] * wins + [-1] * losses + [0, 0]
    expected = contingency_tables.mcnemar([[1, wins], [losses, 1]]).pvalue
    assert paired_test(gaps, range(len(gaps))) == pytest.approx(expected)


def test_with_several_seeds_it_is_never_bolder_than_scipys_test_over_all_swaps():
    found, swapped = [], []
    for gaps in np.random.default_rng(0).choice([-1, 0, 1], (20, 9, 3), p=[0.2, 0.4, 0.4]):
        found.append(paired_test(gaps.ravel(), np.repeat(range(9), 3)))
        swapped.append(stats.permutation_test((gaps.sum(1),), np.sum, permutation_type="samples").pvalue)
    assert (np.array(found) >= np.array(swapped) - 1e-12).all()
    assert np.isclose(found, swapped).sum() >= 10


def test_a_graded_test_is_near_the_bayesian_bootstrap_that_it_stands_for():
    rng = np.random.default_rng(0)
    for gaps in rng.normal(0.5, 1, (5, 40)):
        sums = rng.exponential(size=(40_000, 41)) @ [*gaps, -abs(gaps).max()]
        assert paired_test(gaps, range(40)) == pytest.approx(2 * (sums < 0).mean(), abs=0.015)
    assert paired_test([0.1 + 0.2 - 0.3] * 20, range(20)) == 1
    assert paired_test([1e-4] * 20, range(20)) == pytest.approx(2 / 2**20)


@pytest.mark.parametrize("tasks", [6, 12])
def test_the_exact_false_alarms_of_an_arm_that_wins_often_by_a_little(tasks):
    """Of ten seeds it passes one more than a greedy arm, or five or ten fewer. The means are equal."""
    by_task, outcomes = np.array([[1] + [0] * 9, [-1] * 5 + [0] * 5, [-1] * 10]), splits(tasks, 3)
    problems = np.repeat(range(tasks), 10)
    p_values = np.array([paired_test(by_task.repeat(counts, 0).ravel(), problems) for counts in outcomes])
    for odds in ([10, 0, 1], [5, 1, 0], [15, 1, 1]):
        assert stats.multinomial.pmf(outcomes, tasks, np.divide(odds, sum(odds)))[p_values < 0.05].sum() <= 0.05


def test_holm_agrees_with_statsmodels():
    for p_values in np.random.default_rng(0).random((3, 12)).round(1) ** 3:
        assert holm(p_values) == pytest.approx(multitest.multipletests(p_values, method="holm")[1])

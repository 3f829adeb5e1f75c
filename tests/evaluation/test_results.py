import json
import random
from collections import defaultdict
from itertools import combinations, product
from math import comb, sqrt

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats import contingency_tables, multitest

from anchordlm import Anchor, load_backbone, load_env
from anchordlm.evaluation.controls import move_at_random
from anchordlm.evaluation.results import against, headline_scores, summarise
from anchordlm.evaluation.statistics import bootstrap, holm, mcnemar, paired_test, wilson


def against_failing(records):
    scores = headline_scores(records)
    return against(scores, dict.fromkeys(scores, 0))


@pytest.mark.parametrize(("wins", "losses"), [(0, 0), (1, 0), (3, 3), (9, 2), (0, 12), (25, 40)])
def test_mcnemar_equals_the_binomial_tail(wins, losses):
    first, second = [True] * wins + [False] * losses + [True, False], [False] * wins + [True] * losses + [True, False]
    tail = sum(comb(wins + losses, k) for k in range(min(wins, losses) + 1)) / 2 ** (wins + losses)
    assert mcnemar(first, second) == pytest.approx(min(1, 2 * tail))
    assert mcnemar(first, second) == pytest.approx(contingency_tables.mcnemar([[1, wins], [losses, 1]]).pvalue)


def test_with_several_seeds_it_is_the_exact_test_over_all_swaps():
    rng = np.random.default_rng(0)
    for first, second in rng.integers(0, 4, (20, 2, 9)):
        totals = abs(np.array(list(product([1, -1], repeat=9))) @ (first - second))
        assert mcnemar(first, second) == pytest.approx((totals >= abs((first - second).sum())).mean())
        theirs = stats.permutation_test((first - second,), np.sum, permutation_type="samples")
        assert mcnemar(first, second) == pytest.approx(theirs.pvalue)


@pytest.mark.parametrize("step", [None, 0.1, 1])
def test_the_paired_test_of_rewards_is_scipys_over_all_signs(step):
    for gaps in np.random.default_rng(0).normal(0.4, 1, (10, 11)):
        gaps = gaps if step is None else (2 * gaps).round() * step
        theirs = stats.permutation_test((gaps,), np.sum, permutation_type="samples")
        assert paired_test(gaps) == pytest.approx(theirs.pvalue)
    assert paired_test([0.0, 0.0]) == 1


def test_with_many_problems_it_is_near_the_sampled_test():
    for gaps in np.random.default_rng(0).exponential(1, (5, 80)) - 0.85:
        theirs = stats.permutation_test((gaps,), np.sum, permutation_type="samples", n_resamples=20_000, rng=0)
        assert paired_test(gaps) == pytest.approx(theirs.pvalue, abs=0.015)


def test_each_reward_is_averaged_by_task_and_an_unscored_rollout_is_no_zero(finished_run, jsonl):
    template = jsonl(finished_run / "rollouts.jsonl")[0] | dict.fromkeys(["status", "passed", "success"])
    values = {"a": [1.0, 3.0], "b": [None, 5.0], "c": [None, None]}
    records = [
        {**template, "task_id": task, "problem": task, "rewards": {"total": value}, "reward": value and 2 * value}
        for task, own in values.items()
        for value in own
    ]
    row = summarise(records)
    assert row["rewards"] == {"total_": {"mean": 3.5, "interval": [2, 5]}, "total": {"mean": 7, "interval": [4, 10]}}
    assert (row["success_rate"], row["pass_at_k"], row["statuses"]) == (None, {}, {})


def test_holm_agrees_with_statsmodels():
    for p_values in np.random.default_rng(0).random((3, 12)).round(1) ** 3:
        assert holm(p_values) == pytest.approx(multitest.multipletests(p_values, method="holm")[1])


def test_the_bootstrap_agrees_with_scipy_and_never_claims_certainty():
    rates = np.random.default_rng(0).integers(0, 4, 150) / 3
    theirs = stats.bootstrap((rates,), np.mean, method="percentile", rng=1).confidence_interval
    assert bootstrap(rates) == pytest.approx(list(theirs), abs=0.005)
    assert bootstrap([1] + [0] * 99) == pytest.approx([0, 0.0545], abs=1e-4)
    assert bootstrap([0.0] * 20) == pytest.approx([0, 0.1611], abs=1e-4)


def test_seeds_are_never_counted_as_tasks(finished_run, jsonl):
    template = jsonl(finished_run / "rollouts.jsonl")[0]
    once = [
        {**template, "task_id": index, "problem": index, "passed": index < 6, "success": index < 6}
        for index in range(20)
    ]
    one, five = summarise(once), summarise(once * 5)
    assert (five["tasks"], five["seeds"], five["success_interval"]) == (20, 5, one["success_interval"])
    assert against_failing(once * 5)["p_value"] == pytest.approx(2 / 2**6)


def test_the_holes_of_one_problem_count_once(finished_run, jsonl):
    template = jsonl(finished_run / "rollouts.jsonl")[0]
    holes = [{**template, "task_id": index, "problem": index // 5, "success": index < 30} for index in range(100)]
    row = summarise(holes)
    assert (row["tasks"], row["problems"], row["success_interval"]) == (100, 20, [0.1, 0.5])  # Binomial(20, 0.3) / 20
    assert against_failing(holes)["p_value"] == pytest.approx(2 / 2**6)


def test_the_bootstrap_over_unequal_problems_agrees_with_scipy():
    rng = np.random.default_rng(0)
    sizes, chances = rng.integers(1, 9, 80), rng.random(80)
    problems = np.repeat(range(80), sizes)
    rates = rng.random(len(problems)) < chances[problems]
    data = (np.bincount(problems, rates), sizes)
    theirs = stats.bootstrap(data, lambda a, b: a.sum() / b.sum(), paired=True, method="percentile", rng=1)
    assert bootstrap(rates, problems.tolist()) == pytest.approx(list(theirs.confidence_interval), abs=0.005)


def test_pass_at_k_is_the_share_of_subsets_that_hold_a_pass(finished_run, jsonl):
    template, outcomes = jsonl(finished_run / "rollouts.jsonl")[0], [[1, 0, 0, 0, 1], [0] * 5, [0, 1, 1, 1, 0]]
    row = summarise(
        [
            {**template, "task_id": task, "problem": task, "passed": each}
            for task, own in enumerate(outcomes)
            for each in own
        ]
    )
    assert list(row["pass_at_k"]) == ["1", "2", "4", "5"]
    for k, found in row["pass_at_k"].items():
        assert found["rate"] == pytest.approx(
            np.mean([any(some) for own in outcomes for some in combinations(own, int(k))])
        )


def test_wilson_bounds_lie_196_standard_errors_from_the_rate():
    for bound in wilson([True] * 7 + [False] * 33):
        assert abs(7 / 40 - bound) / sqrt(bound * (1 - bound) / 40) == pytest.approx(1.959964)


def test_a_row_tests_success_not_passing(finished_run, jsonl):
    template = jsonl(finished_run / "rollouts.jsonl")[0]
    records = [
        {**template, "task_id": index, "problem": index, "passed": index < 8, "success": index < 5}
        for index in range(10)
    ]
    row = summarise(records) | against_failing(records)
    assert (row["tasks"], row["pass_rate"], row["success_rate"]) == (10, 0.8, 0.5)
    assert row["p_value"] == pytest.approx(2 / 2**5)


def test_random_positions_cover_every_other_place(backbone):
    rng = random.Random(0)
    places = {move_at_random([Anchor("zq", 2)], backbone.codec, 6, rng)[0].position for _ in range(100)}
    assert places == {0, 1, 3, 4}
    assert move_at_random([Anchor("zq", 0)], backbone.codec, 2, rng) == [Anchor("zq", 0)]


def test_each_arm_runs_what_it_says(finished_run, jsonl):
    results, arms = json.loads((finished_run / "results.json").read_text()), defaultdict(list)
    for record in jsonl(finished_run / "rollouts.jsonl"):
        arms[record["arm"]].append(record)
    names = ["none", "none_tuned", "none_full", "warm_start", "fixed", "random_position", "policy", "oracle"]
    assert results["format_version"] == 1
    assert [row["arm"] for row in results["rows"]] == list(arms) == names
    tasks = load_env("generated", train=3, validation=4, test=6).test
    codec = load_backbone(finished_run / "backbone").codec

    for task, *records in zip(tasks, *arms.values(), strict=True):
        none, _, full, _, _, moved, policy, oracle = records
        assert {(record["task_id"], record["noise_seed"]) for record in records} == {(task.task_id, none["noise_seed"])}
        assert task.constraints[0].sentence in none["prompt"]
        assert none["anchors"] == full["anchors"] == []
        for there, here in zip(*(each["anchors"] + each.get("cut_off", []) for each in (moved, policy)), strict=True):
            assert there["text"] == here["text"] and there["position"] != here["position"]
        (span,) = oracle["anchors"] + oracle.get("cut_off", [])
        assert codec.encode(task.reference)[span["position"] :][:2] == codec.encode(span["text"])
    longest = [max(record["forward_passes"] for record in arms[arm]) for arm in ("none", "none_full")]
    assert longest[0] <= 2 < longest[1] <= 44  # a row that has ended stops early
    assert len({record["proposal"] for record in arms["fixed"]}) == 1
    search = jsonl(finished_run / "checkpoints/evaluation/fixed_search.jsonl")
    best = max(search, key=lambda score: (score["successes"], score["reward"]))
    assert len(search) == 3
    assert arms["fixed"][0]["anchors"][0]["text"] == best["anchor"]["text"]

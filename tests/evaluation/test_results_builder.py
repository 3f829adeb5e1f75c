from itertools import combinations

import numpy as np
import pytest

pytest.importorskip("statsmodels")

from statsmodels.stats.proportion import proportion_confint

from anchordlm.evaluation.results_builder import ResultsBuilder, pool_results, rebuild_results

FAULT = {"status": "grader_fault", "passed": False, "success": False, "rewards": {"success": None}, "reward": None}
RECORD = {"constraints": [], "constraints_met": True, "anchors": [], "invalid": None, "peak_memory": None}


def judged(success):
    verdict = {"status": "passed" if success else "wrong_answer", "passed": bool(success), "success": bool(success)}
    return verdict | {"rewards": {"success": float(success)}, "reward": float(success)}


def rewarded(value, **others):
    return {"status": None, "passed": None, "success": None, "rewards": {"mine": value, **others}, "reward": value}


def records(*seeds, tasks_a_problem=1):
    return [
        RECORD | {"task_id": str(task), "problem": str(task // tasks_a_problem), "valid_syntax": True} | fields
        for seed in seeds
        for task, fields in enumerate(seed)
    ]


def add(table, arm, rollouts, **origin):
    names = {"backbone": "b", "env": "e", "setting": "", "arm": arm, "policy": None, "kind": "diffusion", "sweep": {}}
    table.add(names | origin, rollouts)


def rows(table=None, **arms):
    table = table or ResultsBuilder()
    for arm, rollouts in arms.items():
        add(table, arm, rollouts)
    return table.finish().as_dict()["rows"]


def clopper_pearson(passes, tasks):
    return pytest.approx(list(proportion_confint(passes, tasks, method="beta")))


def test_arms_are_averaged_over_the_tasks_that_all_have_a_value_for():
    none, policy = rows(
        none=records(map(rewarded, range(12))), policy=records(map(rewarded, [None] * 4 + list(range(4, 12))))
    )
    for row in (none, policy):
        assert (row["tasks"], row["scored_tasks"], row["mean_reward"]) == (12, 8, 7.5)
        assert [(each["mean"], each["tasks"]) for each in row["rewards"].values()] == [(7.5, 8)] * 2
    assert (none["unscored"], policy["unscored"], policy["p_value"], policy["gained"]) == (0, 4, 1, [])


def test_an_arm_with_no_value_at_all_does_not_empty_the_others():
    none, policy = rows(none=records(map(rewarded, [1, 3])), policy=records(map(rewarded, [None, None])))
    assert (none["mean_reward"], none["scored_tasks"]) == (2, 2)
    assert (policy["mean_reward"], policy["scored_tasks"], policy["p_value"]) == (None, 0, None)


def test_each_reward_has_its_own_tasks_and_some_rollouts_may_lack_its_name():
    none, policy = rows(
        none=records([rewarded(1), rewarded(1, extra=2), rewarded(1, extra=4)]),
        policy=records([rewarded(1, extra=9), rewarded(1, extra=5), rewarded(1)]),
    )
    assert [(row["scored_tasks"], row["rewards"]["extra"]["mean"]) for row in (none, policy)] == [(3, 2), (3, 5)]


@pytest.mark.parametrize(
    ("odd", "tasks", "rate"),
    [
        (FAULT, 3, 1),
        (judged(0) | {"status": "no_reply", "no_reply": "finish_reason: error"}, 3, 1),
        (judged(0) | {"status": "no_reply", "no_reply": "finish_reason: length"}, 4, 0.75),
        (judged(0) | {"status": "no_reply", "no_reply": "too long for the context"}, 4, 0.75),
    ],
)
def test_only_the_models_own_failures_count_against_it(odd, tasks, rate):
    none, policy = rows(none=records(map(judged, [0, 1, 0, 0])), policy=records([odd, *map(judged, [1, 1, 1])]))
    assert (policy["success_rate"], policy["pass_rate"], policy["pass_at_k"]["1"]["rate"]) == (rate, rate, rate)
    assert (none["scored_tasks"], none["success_rate"]) == (tasks, pytest.approx(1 / tasks))
    assert policy["success_interval"] == clopper_pearson(3, tasks)


def test_pooled_seeds_are_paired_seed_by_seed():
    none, policy = rows(
        ResultsBuilder({"training_seeds": [7, 8]}),
        none=records(map(rewarded, [1, 2]), map(rewarded, [11, 12])),
        policy=records(map(rewarded, [1, 2]), map(rewarded, [None, 12])),
    )
    for row in (none, policy):
        assert (row["mean_reward"], row["by_seed"]) == ((1 + 7) / 2, {"7": 1.5, "8": 12})


def test_neither_seeds_nor_the_holes_of_a_problem_count_as_more_problems():
    for seeds, holes in [(1, 1), (5, 1), (1, 5)]:
        passing = [judged(task < 6 * holes) for task in range(20 * holes)]
        _, row = rows(
            none=records(*[[judged(0)] * 20 * holes] * seeds, tasks_a_problem=holes),
            policy=records(*[passing] * seeds, tasks_a_problem=holes),
        )
        assert (row["tasks"], row["problems"], row["seeds"]) == (20 * holes, 20, seeds)
        assert (row["success_interval"], row["p_value"]) == (clopper_pearson(6, 20), pytest.approx(2 / 2**6))


def test_the_total_allows_for_a_success_that_was_never_seen():
    failure = judged(0) | {"rewards": {"success": 0.0, "syntax": 1.0}, "reward": 0.5}
    (row,) = rows(ResultsBuilder({"reward_weights": {"success": 5, "syntax": 0.5}}), none=records([failure] * 20))
    assert row["rewards"]["total"]["interval"][1] == pytest.approx(0.5 + 5 * (1 - 0.025 ** (1 / 20)))


@pytest.mark.parametrize("theirs", [[0, 10] * 6, [10] * 12])
def test_a_reward_that_never_varies_takes_its_range_from_the_other_arms(theirs):
    zeros = records(map(rewarded, [0] * 12))
    assert rows(none=zeros)[0]["rewards"]["mine"]["interval"] is None
    none, _ = rows(none=zeros, policy=records(map(rewarded, theirs)))
    assert none["rewards"]["mine"]["interval"] == pytest.approx([0, 10 * (1 - 0.025 ** (1 / 12))])


def test_a_reward_called_total_is_kept_apart_from_the_sum():
    (row,) = rows(none=records([rewarded(4, total=1), rewarded(6, total=2)]))
    assert (row["rewards"]["total_"]["mean"], row["rewards"]["total"]["mean"]) == (1.5, 5)
    assert (row["success_rate"], row["pass_at_k"], row["statuses"]) == (None, {}, {})


def test_pass_at_k_is_the_share_of_subsets_that_hold_a_pass():
    outcomes = [[1, 0, 0, 0, 1], [0] * 5, [0, 1, 1, 1, 0]]
    (row,) = rows(none=records(*(map(judged, seed) for seed in zip(*outcomes, strict=True))))
    assert list(row["pass_at_k"]) == ["1", "2", "4", "5"]
    for k, found in row["pass_at_k"].items():
        subsets = [any(some) for own in outcomes for some in combinations(own, int(k))]
        assert found["rate"] == pytest.approx(np.mean(subsets))


def test_a_row_tests_success_not_passing():
    steered = [judged(task < 8) | {"success": task < 5} for task in range(10)]
    _, row = rows(none=records([judged(0)] * 10), policy=records(steered))
    assert (row["pass_rate"], row["success_rate"], row["p_value"]) == (0.8, 0.5, pytest.approx(2 / 2**5))


@pytest.mark.parametrize("own_steps", [5, 12])
def test_backbones_are_compared_at_each_setting(own_steps):
    table, swept = ResultsBuilder(), {"setting": "steps=12", "sweep": {"steps": 12}, "decoding": {"steps": 12}}
    weak, strong = (records(judged(task < passes) for task in range(60)) for passes in (12, 33))
    add(table, "none", weak, backbone="a", decoding={"steps": 5})
    add(table, "none", weak, backbone="a", **swept)
    add(table, "none", strong if own_steps == 12 else weak, decoding={"steps": own_steps})
    if own_steps != 12:
        add(table, "none", strong, **swept)
    _, pair = table.finish().as_dict()["pairs"]
    assert (pair["setting"], pair["only_second"], pair["p_value"]) == ("steps=12", 21, pytest.approx(2 / 2**21))
    assert pair["second_setting"] == ("" if own_steps == 12 else "steps=12")


def run(seed, backbone="b", **facts):
    """Return the results and the rollouts of a run in which the policy solves `seed` of 4 tasks."""
    table, rollouts = ResultsBuilder({"seed": seed, **facts}), []
    for arm, solved in (("none", 0), ("policy", seed)):
        own = records(judged(task < solved) | {"arm": arm} for task in range(4))
        add(table, arm, own, backbone=backbone)
        rollouts += own
    return table.finish(), rollouts


def test_rebuilding_replaces_the_figures_and_keeps_the_facts():
    results, rollouts = run(1, split="test", trained_with_rewards=["old"], graded_by="a")
    assert rebuild_results(results, rollouts).as_dict() == results.as_dict()
    rebuilt = rebuild_results(results, run(3)[1], {"graded_by": "b", "trained_with_rewards": None})
    assert (rebuilt.split, rebuilt.graded_by, rebuilt.rows[1].score, rebuilt.rows[1].change) == (
        "test",
        "b",
        0.75,
        0.75,
    )
    assert "trained_with_rewards" not in rebuilt.as_dict()


def test_pooling_keeps_what_is_true_of_the_group():
    changed = run(3, "other", reward_changes=[{"step": 5}], trained_with_rewards=["old"])
    pooled, rollouts = pool_results({1: run(1, validation={"conclusion": "Of one seed."}), 3: changed}, "group")
    assert (pooled.seed, pooled.training_seeds, pooled.validation.conclusion) == (None, [1, 3], "")
    assert (pooled.reward_changes[0].seed, pooled.trained_with_rewards) == (3, ["old"])
    assert (pooled.rows[1].backbone, pooled.rows[1].by_seed) == ("group", {"1": 0.25, "3": 0.75})
    assert [(each["backbone"], each["arm"]) for each in rollouts] == [("group", "none")] * 8 + [("group", "policy")] * 8

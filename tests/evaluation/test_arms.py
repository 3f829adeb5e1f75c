import json
import random
from collections import defaultdict
from types import SimpleNamespace

import pytest

from anchordlm import Anchor, Arm, Decoding, Splits, Task, load_backbone, load_env
from anchordlm.evaluation.arm import UnitCosts, estimate_seconds
from anchordlm.evaluation.arms import ARMS, arm_named, find_arms, move_at_random
from anchordlm.evaluation.tasks import EnvSpec, EvalSplit

TASKS = [Task(str(number), "prompt") for number in range(5)]
ENV = EnvSpec("", Splits([], TASKS[:2], TASKS[2:]), EvalSplit(fixed_candidates=4))


@pytest.mark.parametrize(
    ("flag", "names"),
    [
        ("is_main", ["none", "policy"]),
        ("is_warm_start", ["warm_start"]),
        ("only_changes_decoding", ["none", "none_full", "none_matched", "none_tuned"]),
        ("is_tuned_baseline", ["none_tuned"]),
        ("spends_policy_compute", ["none_matched"]),
        ("reads_reference", ["true_length", "oracle"]),
        ("is_tuned_to_policy", ["none_tuned", "best_of_n", "resample", "random_spans", "untrained"]),
        ("revises", ["resample", "random_spans", "mutations"]),
        ("shares_menu_rollouts", ["none", "true_length", "untrained", "warm_start", "policy"]),
    ],
)
def test_no_arm_inherits_a_flag_that_is_not_its_own(flag, names):
    assert [name for name in (*ARMS, "a_users_arm") if getattr(arm_named(name), flag)] == names


def test_a_templates_part_of_a_cells_name_is_as_stored_comparisons_have_it():
    template = find_arms([], {"mine": {"0": "é", "-1": "'"}})[-1]
    assert ascii(template.identity(ENV)) == """[(Anchor(text='\\xe9', position=0), Anchor(text="'", position=-1))]"""
    assert template.is_builtin and not type("Mine", (Arm,), {}).is_builtin


@pytest.mark.parametrize(("menu_choices", "first_three"), [(None, 3 * 2 + 3 * (0.5 + 1) + 0), (1.5, 3 * 1.5)])
def test_an_evaluations_time_counts_searches_and_shared_rollouts_but_no_arm_that_cannot_run(menu_choices, first_three):
    arms = find_arms(["policy", "untrained", "fixed", "none_tuned", "oracle"])
    costs = UnitCosts(1, 2, 9, 5, 0.5, Decoding(), 10, menu_choices)
    assert estimate_seconds(arms, ENV, costs) == first_three + (3 + 2 * 4) + (3 + 2 * 11) * 5


@pytest.mark.parametrize("arm", ["none_matched", "none_tuned"])
@pytest.mark.parametrize(
    ("none", "policy", "choosing_length", "changes"),
    [
        ([100], [150], 0, {"steps": 6}),
        ([100], [150], 50, {"steps": 8}),  # choosing a hole's length costs the same at any steps
        ([100], [50], 0, {"steps": 4}),
        ([100, None], [150, None], 0, {"steps": 6}),  # a task that is too long has no cost
        ([0], [50], 0, {}),  # the noise process counts no FLOPs
        ([50], [90], 50, {}),  # nor here, where only choosing the length has any
    ],
)
def test_arms_match_the_policys_flops_or_else_keep_the_recipes_steps(arm, none, policy, choosing_length, changes):
    runner = SimpleNamespace(
        engine=SimpleNamespace(decoding=Decoding(steps=4), length_cost=lambda task: (1, choosing_length)),
        policy="a policy",
        tasks=TASKS[:1],
        records_of=lambda name: [{"flops": flops} for flops in {"none": none, "policy": policy}[name]],
    )
    assert ARMS[arm].decoding(SimpleNamespace(runner=runner)) == changes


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

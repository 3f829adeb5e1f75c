import json
import random
from collections import defaultdict

from anchordlm import Anchor, load_backbone, load_env
from anchordlm.evaluation.arms import move_at_random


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

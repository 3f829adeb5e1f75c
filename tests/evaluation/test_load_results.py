import json
from pathlib import Path

import pytest

from anchordlm import InputError
from anchordlm.evaluation.results import Results, load_results
from anchordlm.utils.storage import write_lines, write_versioned

STORED = Path(__file__).parents[1] / "stored"


def row(arm, rate, **more):
    return {"backbone": "b", "arm": arm, "tasks": 5, "success_rate": rate, **more}


@pytest.mark.parametrize("name", sorted(str(path.relative_to(STORED)) for path in STORED.rglob("results.json")))
def test_stored_results_keep_every_key_and_value(name, tmp_path):
    stored, results = json.loads((STORED / name).read_text()), load_results(STORED / name)
    results.save(tmp_path)
    saved = json.loads((tmp_path / "results.json").read_text())
    assert load_results(str(tmp_path)).as_dict() == results.as_dict()
    if results.has_current_statistics:
        assert saved == stored
    for old, new in zip(stored.pop("rows"), saved["rows"], strict=True):
        assert old.items() <= new.items()
    assert stored.items() <= saved.items()


def test_the_first_releases_rows_get_the_fields_that_they_lack():
    results = load_results(STORED / "v1")
    none, *_, oracle = results.rows
    assert (results.seeds, results.has_current_statistics) == ([0], False)
    assert (oracle.baseline, oracle.p_adjusted, none.p_adjusted) == (none, 1, None)
    assert (oracle.model, oracle.dtype, oracle.scored_tasks) == (oracle.backbone, "float32", 2)
    assert none.description == "no anchor" and none.decoding == results.decoding


def test_gained_and_lost_come_from_the_rollouts_where_results_lack_them(tmp_path):
    solved = {"none": "ab", "policy": "bcd"}
    lines = [row(arm, 0, task_id=task, success=task in solved[arm]) for arm in solved for task in "abcde"]
    write_lines(tmp_path / "rollouts.jsonl", lines)
    write_versioned(tmp_path / "results.json", "results", {"rows": [row("none", 0.4), row("policy", 0.6, p_value=1)]})
    _, policy = load_results(tmp_path).rows
    assert (policy.gained, policy.lost) == (["c", "d"], ["a"])


def test_names_are_loaded_as_they_were_stored(tmp_path):
    name = "/a/long/path/\ud800\x1b"
    Results.from_dict({"rows": [row("none", 0, backbone=name, gained=[name], rewards={name: {}})]}).save(tmp_path)
    (loaded,) = load_results(tmp_path).rows
    assert [loaded.backbone] == loaded.gained == list(loaded.rewards) == [name]


def test_to_pandas_has_a_line_for_each_row():
    rows = [row("none", 0.25), row("policy", 0.75, rewards={"total": {"mean": 2}})]
    table = Results.from_dict({"rows": rows}).to_pandas().set_index("arm")
    assert list(table["score"]) == [0.25, 0.75]
    assert list(table.loc["policy", ["change", "rewards.total.mean"]]) == [0.5, 2]


def test_to_pandas_begins_with_the_names_and_headline_and_is_ready_to_compute_with():
    rows = [
        row("none", 0.25, success_interval=[0.1, 0.5], statuses={"timeout": 2}, flops=None),
        row("policy", 0.75, policy="mine", statuses={"passed": 5}, flops=None),
    ]
    table = Results.from_dict({"rows": rows}).to_pandas()
    headline = ["metric", "score", "score_low", "score_high", "change", "p_adjusted"]
    assert list(table)[:11] == ["backbone", "env", "setting", "arm", "policy", *headline]
    assert list(table.loc[0, headline[:4]]) == ["success", 0.25, 0.1, 0.5]
    assert table.groupby("policy")["score"].mean().to_dict() == {"": 0.25, "mine": 0.75}
    assert list(table["statuses.timeout"]) == [2, 0]
    assert table["flops"].dtype == table["p_adjusted"].dtype == float
    assert list(Results().to_pandas()) == list(table)[:11]


@pytest.mark.parametrize("name", ["v1", "v7/seeds", "v2/comparison"])
def test_to_pandas_gives_the_scores_of_a_run_a_seed_group_and_a_comparison(name):
    results = load_results(STORED / name)
    table = results.to_pandas()
    assert list(zip(table["arm"], table["score"], strict=True)) == [(each.arm, each.score) for each in results.rows]
    assert (table["score_low"] <= table["score_high"]).all()


@pytest.mark.parametrize("name", ["", "missing", "results.json"])
def test_a_folder_with_no_results_names_the_fix(tmp_path, name):
    with pytest.raises(InputError, match=r"has no results\.json\. Name the --out folder"):
        load_results(tmp_path / name)


@pytest.mark.parametrize("rows", [3, [3], [row("none", None)], [row("none", "high")], [row([], 1)]])
def test_damaged_results_name_the_fix(rows):
    with pytest.raises(InputError, match=r"The results are damaged .* Restore them"):
        Results.from_dict({"rows": rows})

"""Bring an earlier release's results.json and rollouts.jsonl up to the present format."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

Fields = dict[str, Any]
_BASELINE = "none"
_SHARED_BY_ROWS = {"revision": "backbone_revision", "device": "device", "dtype": "dtype", "decoding": "decoding"}


def upgrade_results(
    stored: Fields, describe_arm: Callable[[str], str], holm: Callable[[Sequence[float]], list[float]]
) -> Fields:
    """Return the results with the fields that earlier releases left out. Stored figures are kept as they are.

    `describe_arm` gives an arm's description from its name, and `holm` corrects a family of p-values.
    """
    results: Fields = {"statistics_version": 1} | stored
    if not results.get("seeds") and results.get("seed") is not None:
        results["seeds"] = [results["seed"]]
    results["rows"] = [_upgrade_row(row, results, describe_arm) for row in results.get("rows") or ()]
    results["pairs"] = [_upgrade_pair(pair) for pair in results.get("pairs") or ()]

    baselines = {_name(row) for row in results["rows"]}
    tests = list(results["pairs"])
    for row in results["rows"]:
        if _baseline_name(row) != _name(row) and _baseline_name(row) in baselines:
            tests.append(row)
        else:
            row.pop("p_adjusted", None)
    tests = [test for test in tests if test.get("p_value") is not None]
    if all(test.get("p_adjusted") is None for test in tests):
        for test, adjusted in zip(tests, holm([test["p_value"] for test in tests]), strict=True):
            test["p_adjusted"] = adjusted
    return results


def _upgrade_row(stored: Fields, results: Fields, describe_arm: Callable[[str], str]) -> Fields:
    row: Fields = {"env": "", "setting": "", "policy": None, "kind": "diffusion"} | stored
    defaults = {
        "model": row.get("backbone"),
        "description": describe_arm(row.get("arm", "")),
        "scored_tasks": row.get("tasks"),
    }
    if row["kind"] == "diffusion":
        defaults |= {field: results.get(top_level) for field, top_level in _SHARED_BY_ROWS.items()}
    return defaults | row


def _upgrade_pair(pair: Fields) -> Fields:
    setting = pair.get("setting", "")
    return {"arm": _BASELINE, "first_setting": setting, "second_setting": setting} | pair


def add_gained_and_lost(results: Fields, read_rollouts: Callable[[], Iterable[Any]]) -> None:
    """Give the first release's rows the tasks that they gained and lost. Rollouts are read only if a row lacks them."""
    rows = [row for row in results["rows"] if "gained" not in row and row.get("seeds", 1) == 1]
    rows = [row for row in rows if row.get("p_value") is not None and _baseline_name(row) != _name(row)]
    if not rows:
        return
    solved: dict[tuple[str, ...], dict[str, bool]] = defaultdict(dict)
    for record in read_rollouts():
        if isinstance(record, dict) and "task_id" in record:  # the report names a damaged line
            solved[_name(record)][record["task_id"]] = bool(record.get("success"))
    for row in rows:
        ours, theirs = solved[_name(row)], solved[_baseline_name(row)]
        if shared := [task for task in ours if task in theirs]:
            row["gained"] = [task for task in shared if ours[task] > theirs[task]]
            row["lost"] = [task for task in shared if ours[task] < theirs[task]]


def upgrade_rollout(record: Fields, seed: int | None) -> Fields:
    """Return a line of a run's rollouts.jsonl with the fields that the first release left out."""
    return {"seed": seed, "peak_memory": None} | record


def _name(row: Fields) -> tuple[str, ...]:
    return tuple(row.get(field) or "" for field in ("backbone", "env", "setting", "arm", "policy"))


def _baseline_name(row: Fields) -> tuple[str, ...]:
    backbone, env, setting, arm, _ = _name(row)
    return backbone, env, "" if arm == _BASELINE else setting, _BASELINE, ""

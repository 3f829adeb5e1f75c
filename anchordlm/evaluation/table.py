"""The rows of results.json, each tested against its baseline, with all the tests corrected together."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

from anchordlm.evaluation.results import ResultRow, against, by_training_seed, describe, estimates
from anchordlm.evaluation.scores import TOTAL_REWARD, Metric, Scores, keep_shared
from anchordlm.evaluation.statistics import holm
from anchordlm.rewards.grader import TOTAL
from anchordlm.rollouts.cache import Record

NAMES = ("backbone", "env", "setting", "arm", "policy")
STATISTICS_VERSION = 2  # results without one have bootstrap intervals, and each row on its own tasks
_OUTDATED = ("p_adjusted", "against_policy", "gained", "lost", "measures", "no_replies")  # of a row that is restated
RowKey = tuple[Any, ...]


class ResultTable:
    """A table that is filled a row at a time. It keeps each row's scores, and none of its records.

    `weights` are the rewards', by name. With `training_seeds`, each row's records are those of these runs, in order.
    """

    def __init__(self, weights: Mapping[str, float] | None = None, training_seeds: Sequence[int] = ()) -> None:
        self.weights, self.training_seeds = dict(weights or {}), training_seeds
        self._rows: dict[RowKey, ResultRow] = {}
        self._scores: dict[RowKey, Scores] = {}

    def add(self, origin: ResultRow, records: Sequence[Record]) -> ResultRow:
        """Add a row, which gets its means and tests in `finish`. `origin` holds its names, and where it comes from."""
        key = tuple(origin[name] for name in NAMES)
        self._scores[key] = scores = Scores.of(records)
        self._rows[key] = {name: origin[name] for name in origin if name not in _OUTDATED} | describe(records, scores)
        return self._rows[key]

    def finish(self) -> dict[str, Any]:
        for keys in self._on_the_same_tasks():
            peers = [self._scores[key] for key in keys]
            keep_shared(peers)
            for key, scores in zip(keys, peers, strict=True):
                self._rows[key] |= estimates(scores, peers, self.weights)
                if self.training_seeds:
                    self._rows[key] |= by_training_seed(scores, self.training_seeds)
        for key in self._rows:
            self._test_against_baseline(key)
        rows, pairs = list(self._rows.values()), self._pairs()
        tested = [row for row in rows if row["arm"] != "none" or row["setting"]]
        _correct([*tested, *self._test_against_policy(), *pairs, *self._test_env_sweeps()])
        self._correct_rewards(tested)
        return {"statistics_version": STATISTICS_VERSION, "reward_weights": self.weights, "rows": rows, "pairs": pairs}

    def _on_the_same_tasks(self) -> list[list[RowKey]]:
        """Group the rows of one env, and those of a swept env's values where the tasks are alike."""
        groups = defaultdict(list)
        for key, row in self._rows.items():
            groups[row.get("env_sweep", row)["env"], tuple(self._scores[key].tasks)].append(key)
        return list(groups.values())

    def _test_against_baseline(self, key: RowKey) -> None:
        row, ours = self._rows[key], self._scores[key]
        baseline = self._scores.get((*key[:2], "" if row["arm"] == "none" else row["setting"], "none", None))
        row["p_value"] = None
        if baseline:
            test = against(ours, baseline)
            row |= {name: test[name] for name in ("p_value", "gained", "lost")}
        for name, reward in row["rewards"].items():
            reward["p_value"] = against(ours, baseline, Metric("reward", name))["p_value"] if baseline else None

    def _test_against_policy(self) -> list[ResultRow]:
        policies = {row["policy"] for row in self._rows.values() if row["arm"] == "policy" or row["policy"]}
        tests = []
        for key, row in self._rows.items():
            name = min(policies, key=str) if len(policies) == 1 else row["policy"]
            policy = self._scores.get((*key[:3], "policy", name))
            if policy and row["arm"] not in ("none", "policy"):
                row["against_policy"] = {"p_value": against(self._scores[key], policy)["p_value"]}
                tests.append(row["against_policy"])
        return tests

    def _test_env_sweeps(self) -> list[ResultRow]:
        """Test each row of a swept env against the first value, where the tasks are alike."""
        firsts: dict[RowKey, Scores] = {}
        tests = []
        for key, row in self._rows.items():
            if not (place := row.get("env_sweep")):
                continue
            ours = self._scores[key]
            first = firsts.setdefault(tuple((row | place)[name] for name in NAMES), ours)
            if first is not ours and first.tasks == ours.tasks and not row["setting"]:
                place["p_value"] = against(ours, first)["p_value"]
                tests.append(place)
        return tests

    def _pairs(self) -> list[ResultRow]:
        """Test backbone against backbone, with no anchor and with each policy, at each setting."""
        groups = defaultdict(list)
        for key, row in self._rows.items():
            if row["arm"] in ("none", "policy"):
                groups[row["env"], row["arm"], row["policy"]].append(key)
        pairs = []
        for keys in groups.values():
            sweeps = {self._rows[key]["setting"]: self._rows[key].get("sweep", {}) for key in keys}
            for setting, sweep in sweeps.items():
                for first, second in combinations(self._rows_at(setting, sweep, keys), 2):
                    if setting in (self._rows[first]["setting"], self._rows[second]["setting"]):
                        pairs.append(self._pair(setting, first, second))
        return pairs

    def _rows_at(self, setting: str, sweep: Mapping[str, Any], keys: Sequence[RowKey]) -> list[RowKey]:
        """Return each backbone's row at a setting. One whose own decoding already has it was run under another name."""
        by_backbone: dict[str, RowKey] = {}
        for key in keys:
            row = self._rows[key]
            if row["setting"] == setting:
                by_backbone[row["backbone"]] = key
            elif (
                sweep
                and row["kind"] == "diffusion"
                and row["sweep"].items() <= sweep.items() <= row["decoding"].items()
            ):
                by_backbone.setdefault(row["backbone"], key)
        return list(by_backbone.values())

    def _pair(self, setting: str, first: RowKey, second: RowKey) -> ResultRow:
        ours, theirs, test = self._rows[first], self._rows[second], against(self._scores[first], self._scores[second])
        return {name: ours[name] for name in NAMES[1:]} | {
            "setting": setting,
            "first": ours["backbone"],
            "second": theirs["backbone"],
            "first_setting": ours["setting"],
            "second_setting": theirs["setting"],
            "only_first": len(test["gained"]),
            "only_second": len(test["lost"]),
            "tasks": test["tasks"],
            "p_value": test["p_value"],
        }

    def _correct_rewards(self, rows: Sequence[ResultRow]) -> None:
        """Correct each reward's tests as a family of their own. A total that is the headline has the row's p."""
        for name in {name for row in rows for name in row["rewards"]}:
            _correct([row["rewards"][name] for row in rows if name in row["rewards"]])
        for row in rows:
            if self._scores[tuple(row[name] for name in NAMES)].headline == TOTAL_REWARD and "p_adjusted" in row:
                row["rewards"][TOTAL]["p_adjusted"] = row["p_adjusted"]


def _correct(tests: Sequence[ResultRow]) -> None:
    """Apply Holm's correction over these tests."""
    made = [test for test in tests if test["p_value"] is not None]
    for test, adjusted in zip(made, holm([test["p_value"] for test in made]), strict=True):
        test["p_adjusted"] = adjusted

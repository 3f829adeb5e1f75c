"""The rows of results.json, each tested against its baseline, with all the tests corrected together."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import Any

from anchordlm.evaluation.results import ResultRow, Scores, against, correct, headline_scores, reward_scores, summarise
from anchordlm.rewards.grader import TOTAL
from anchordlm.rollouts.cache import Record

NAMES = ("backbone", "env", "setting", "arm", "policy")


class ResultTable:
    """It keeps each row's scores, and none of its records."""

    def __init__(self) -> None:
        self.rows: list[ResultRow] = []
        self._scores: dict[tuple[Any, ...], Scores] = {}
        self._by_reward: dict[tuple[Any, ...], dict[str, Scores]] = {}

    def add(self, origin: ResultRow, records: Sequence[Record]) -> ResultRow:
        """`origin` holds the row's names, and where it comes from. Its baseline must have been added before."""
        row, scores, by_reward = origin | summarise(records), self._scores, self._by_reward
        key = tuple(row[name] for name in NAMES)
        scores[key], by_reward[key] = headline_scores(records), reward_scores(records)
        baseline = (*key[:2], "" if row["arm"] == "none" else row["setting"], "none", None)
        row |= against(scores[key], scores[baseline]) if baseline in scores else {"p_value": None}
        for name, reward in row["rewards"].items():
            reward["p_value"] = against(by_reward[key][name], by_reward.get(baseline, {}).get(name, {}))["p_value"]
        self.rows.append(row)
        return row

    def finish(self) -> dict[str, list[ResultRow]]:
        rows, scores = self.rows, self._scores
        policies = {row["policy"] for row in rows if row["arm"] == "policy" or row["policy"]}
        for row in rows:
            key = tuple(row[name] for name in NAMES)
            policy = scores.get((*key[:3], "policy", min(policies, key=str) if len(policies) == 1 else row["policy"]))
            if policy and row["arm"] not in ("none", "policy"):
                row["against_policy"] = {"p_value": against(scores[key], policy)["p_value"]}
        pairs = _pairs(scores)
        tested = [row for row in rows if row["arm"] != "none" or row["setting"]]
        correct([*tested, *pairs, *_test_env_sweeps(rows, scores)])
        _correct_rewards(tested)
        return {"rows": rows, "pairs": pairs}


def _correct_rewards(rows: Sequence[ResultRow]) -> None:
    """Each reward's tests are a family of their own. Where the total is the headline, it has the row's correction."""
    for name in rows[0]["rewards"] if rows else ():
        correct([row["rewards"][name] for row in rows])
    for row in rows:
        if row["success_rate"] is None and "p_adjusted" in row:
            row["rewards"][TOTAL]["p_adjusted"] = row["p_adjusted"]


def _test_env_sweeps(rows: list[ResultRow], scores: dict[tuple[Any, ...], Scores]) -> list[ResultRow]:
    """Test each row of a swept env against the first value, where the tasks are alike."""
    firsts: dict[tuple[Any, ...], Scores] = {}
    tests = []
    for row in (row for row in rows if "env_sweep" in row):
        place, ours = row["env_sweep"], scores[tuple(row[name] for name in NAMES)]
        first = firsts.setdefault(tuple((row | place)[name] for name in NAMES), ours)
        if first is not ours and first.keys() == ours.keys() and not row["setting"]:
            place["p_value"] = against(ours, first)["p_value"]
            tests.append(place)
    return tests


def _pairs(scores: dict[tuple[Any, ...], Scores]) -> list[ResultRow]:
    """Backbone against backbone, with no anchor and with each policy, at the recipe's own decoding."""
    groups = defaultdict(list)
    for (backbone, *rest), counts in scores.items():
        if not rest[1] and rest[2] in ("none", "policy"):
            groups[tuple(rest)].append((backbone, counts))
    pairs = []
    for names, members in groups.items():
        for (first, ours), (second, theirs) in combinations(members, 2):
            test = against(ours, theirs)
            sides = {
                "first": first,
                "second": second,
                "only_first": len(test["gained"]),
                "only_second": len(test["lost"]),
            }
            pairs.append(
                {**dict(zip(NAMES[1:], names, strict=True)), **sides, "tasks": len(ours), "p_value": test["p_value"]}
            )
    return pairs

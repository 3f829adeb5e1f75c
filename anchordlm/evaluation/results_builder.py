"""Each arm is tested against `none` at the same setting. Arms other than `none` are also tested against `policy`.

Backbones are tested against each other. In a sweep, the arm `none` at each swept setting is tested against `none` with
the unchanged decoding. All these tests share one Holm correction. Each reward is also tested against `none`, with a
correction of its own.

A score is missing if the grader or an API endpoint breaks, or if a reward returns `None`. A missing score never counts
as a failure or as 0. The same task and seed are left out of every row of the env, so that all rows are compared on the
same tasks. A reply that is cut off, and a task too long for the context, count as failures.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np

from anchordlm.evaluation.arm import POLICY
from anchordlm.evaluation.metrics import mean_ar_ness, pass_at_k
from anchordlm.evaluation.results import STATISTICS_VERSION, Pair, PairedTest, Record, Results, Row, RowKey, row_key
from anchordlm.evaluation.statistics import (
    FEWEST_PROBLEMS,
    ROUNDING,
    SHARE,
    Floats,
    Limits,
    estimate_limits,
    holm,
    interval,
    paired_test,
)
from anchordlm.rewards.grader import TOTAL
from anchordlm.rollouts.ranking import if_judged, known_mean

Fields = dict[str, Any]
_RATES = {  # a row's field, and the field of its rollouts that it is the mean of
    "pass_rate": "passed",
    "success_rate": "success",
    "constraint_rate": "constraints_met",
    "syntax_rate": "valid_syntax",
}
_BUILT_IN_REWARDS = ("tests", "share_passed", "syntax", "constraints", "success")  # each lies from 0 to 1
# With any other finish reason and no text, the server failed, which says nothing about the model.
_MODEL_FINISH_REASONS = ("stop", "length", "content_filter", "tool_calls")
_OPTIONAL_FIGURES = ("p_adjusted", "against_policy", "gained", "lost", "measures", "no_replies", "tries")
_OF_ONE_SEED = ("seed", "validation", "rounds", "reward_changes")


class Metric(NamedTuple):
    kind: str  # rate, reward or measure
    name: str


_SUCCESS, _TOTAL_REWARD = Metric("rate", "success_rate"), Metric("reward", TOTAL)


class Difference(NamedTuple):
    """The paired test of one row against another, and the tasks on which the first does better and worse."""

    p_value: float | None
    tasks: int
    gained: list[str]
    lost: list[str]


def is_judged(record: Record) -> bool:
    """Return whether a rollout says anything about the model. After a grader fault or a server's failure it doesn't."""
    field, _, reason = (record.get("no_reply") or "").partition(": ")
    server_failed = field == "finish_reason" and reason not in _MODEL_FINISH_REASONS
    return not server_failed and bool(if_judged(record.get("status"), True))


class Scores:
    """One row's values of each metric, as arrays of [task, seed], with NaN where a rollout has no value."""

    def __init__(self, records: Sequence[Record]) -> None:
        """`records` must hold every task once for each seed."""
        by_task = defaultdict(list)
        for record in records:
            by_task[record["task_id"]].append(record)
        firsts = [own[0] for own in by_task.values()]
        self.tasks = list(by_task)
        self.problems = [record["problem"] for record in firsts]
        self.constraint_kinds = [{constraint.split()[1] for constraint in record["constraints"]} for record in firsts]
        self.shape = len(firsts), len(records) // len(firsts)
        if records[0]["status"] is not None:
            self.headline, rates = _SUCCESS, list(_RATES)
        else:
            self.headline, rates = _TOTAL_REWARD, ["constraint_rate"] if any(self.constraint_kinds) else []
        values: dict[Metric, Floats] = defaultdict(lambda: np.full(self.shape, np.nan))
        for task, own in enumerate(by_task.values()):
            for seed, record in enumerate(own):
                judged = is_judged(record)
                for metric, value in _metrics(record, rates).items():
                    values[metric][task, seed] = value if judged and value is not None else np.nan
        self.values = dict(values)

    def names(self, kind: str) -> list[str]:
        return [metric.name for metric in self.values if metric.kind == kind]

    def get(self, metric: Metric) -> Floats:
        """Return the metric's values, which are all NaN if this row never got it."""
        return self.values[metric] if metric in self.values else np.full(self.shape, np.nan)

    def problem_of_each(self, values: Floats) -> np.ndarray:
        """Return the problem of each of these values that isn't NaN, in the order of `_known`."""
        return np.asarray(self.problems)[np.nonzero(~np.isnan(values))[0]]

    def estimate(self, by_task: Floats, limits: Limits | None, mean_key: str = "rate") -> Fields:
        """Return the mean of the tasks' values, its interval, and the number of tasks that have a value."""
        values = _known(by_task)
        bounds = interval(values, self.problem_of_each(by_task), limits)
        return {mean_key: known_mean(values.tolist()), "interval": bounds, "tasks": len(values)}

    def against(self, other: "Scores", metric: Metric | None = None) -> Difference:
        """Test this row against another on the rollouts that both have a value for, by default on the headline."""
        gaps = self.get(metric or self.headline) - other.get(metric or self.headline)
        by_task, counts = _task_means(gaps), (~np.isnan(gaps)).sum(1, keepdims=True)
        weighted = gaps * (gaps.shape[1] / np.maximum(counts, 1))  # each task counts alike, as it does in the means
        return Difference(
            p_value=paired_test(_known(weighted), self.problem_of_each(weighted)) if counts.any() else None,
            tasks=len(_known(by_task)),
            gained=[task for task, gap in zip(self.tasks, by_task, strict=True) if gap > ROUNDING],
            lost=[task for task, gap in zip(self.tasks, by_task, strict=True) if gap < -ROUNDING],
        )


class ResultsBuilder:
    """Build `Results` a row at a time. It keeps each row's scores, and none of its records.

    `facts` are the top-level fields of the results. Their `reward_weights` give the total reward its range. With
    `training_seeds`, each row's records must be those of these runs, in that order.
    """

    def __init__(self, facts: Mapping[str, Any] | None = None) -> None:
        self.facts = {"reward_weights": {}, **(facts or {}), "statistics_version": STATISTICS_VERSION}
        self._fields: dict[RowKey, Fields] = {}
        self._scores: dict[RowKey, Scores] = {}

    def add(self, origin: Fields, records: Sequence[Record]) -> None:
        """Add a row. `origin` holds its names and how it was run, and any figures in it are replaced."""
        key = row_key(origin)
        self._scores[key] = Scores(records)
        kept = {name: value for name, value in origin.items() if name not in _OPTIONAL_FIGURES}
        self._fields[key] = kept | _counts_and_costs(records, self._scores[key])

    def finish(self) -> Results:
        for keys in self._groups_with_same_tasks():
            peers = [self._scores[key] for key in keys]
            _keep_shared_rollouts(peers)
            for key, scores in zip(keys, peers, strict=True):
                self._fields[key] |= _estimates(scores, peers, self.facts["reward_weights"])
                if seeds := self.facts.get("training_seeds"):
                    self._fields[key] |= _by_training_seed(scores, seeds)
        results = Results.model_validate(self.facts | {"rows": list(self._fields.values()), "pairs": []})
        rows = results.rows
        for row in rows:
            self._test_against_baseline(row)
        results.pairs = self._test_backbones(rows)
        tested = [row for row in rows if row.baseline]
        _correct([*tested, *self._test_against_policy(rows), *results.pairs, *self._test_env_sweeps(rows)])
        self._correct_rewards(tested)
        return results

    def _groups_with_same_tasks(self) -> list[list[RowKey]]:
        """Group the rows of each env. The values of a swept env share a group if their tasks are the same."""
        groups = defaultdict(list)
        for key, fields in self._fields.items():
            groups[fields.get("env_sweep", fields)["env"], tuple(self._scores[key].tasks)].append(key)
        return list(groups.values())

    def _test_against_baseline(self, row: Row) -> None:
        """The baseline at the recipe's own setting is tested against itself, so that it has every field."""
        is_own_baseline = row.arm_class.is_baseline and not row.setting
        baseline = row if is_own_baseline else row.baseline
        if baseline is None:
            row.p_value = None
            for reward in row.rewards.values():
                reward.p_value = None
            return
        ours, theirs = self._scores[row.key], self._scores[baseline.key]
        row.p_value, _, row.gained, row.lost = ours.against(theirs)
        for name, reward in row.rewards.items():
            reward.p_value = ours.against(theirs, Metric("reward", name)).p_value

    def _test_against_policy(self, rows: Sequence[Row]) -> list[PairedTest]:
        """Test each control against its own policy or, if there is only one, against that."""
        policies = [*{row.policy or "" for row in rows if row.arm_class.is_policy or row.policy}]
        tests = []
        for row in rows:
            name = policies[0] if len(policies) == 1 else row.policy or ""
            policy = self._scores.get((row.backbone, row.env, row.setting, POLICY, name))
            if policy and not row.arm_class.is_main:
                row.against_policy = PairedTest(p_value=self._scores[row.key].against(policy).p_value)
                tests.append(row.against_policy)
        return tests

    def _test_env_sweeps(self, rows: Sequence[Row]) -> list[PairedTest]:
        """Test each row of a swept env against the row at the first value, if their tasks are the same."""
        firsts: dict[RowKey, Scores] = {}
        tests: list[PairedTest] = []
        for row in rows:
            if not row.env_sweep or row.setting:
                continue
            ours = self._scores[row.key]
            first = firsts.setdefault((row.backbone, row.env_sweep.env, row.arm, row.policy or ""), ours)
            if first is not ours and first.tasks == ours.tasks:
                row.env_sweep.p_value = ours.against(first).p_value
                tests.append(row.env_sweep)
        return tests

    def _test_backbones(self, rows: Sequence[Row]) -> list[Pair]:
        """Test backbone against backbone, with no anchor and with each policy, at each setting."""
        groups = defaultdict(list)
        for row in rows:
            if row.arm_class.is_main:
                groups[row.env, row.arm, row.policy].append(row)
        pairs = []
        for group in groups.values():
            for setting, sweep in {row.setting: row.sweep for row in group}.items():
                for first, second in combinations(_rows_at(setting, sweep, group), 2):
                    if setting in (first.setting, second.setting):
                        pairs.append(self._pair(setting, first, second))
        return pairs

    def _pair(self, setting: str, first: Row, second: Row) -> Pair:
        difference = self._scores[first.key].against(self._scores[second.key])
        return Pair(
            env=first.env,
            setting=setting,
            arm=first.arm,
            policy=first.policy,
            first=first.backbone,
            second=second.backbone,
            first_setting=first.setting,
            second_setting=second.setting,
            only_first=len(difference.gained),
            only_second=len(difference.lost),
            tasks=difference.tasks,
            p_value=difference.p_value,
        )

    def _correct_rewards(self, rows: Sequence[Row]) -> None:
        """Correct each reward's tests as a family of their own. A total that is the headline gets the row's p."""
        for name in {name for row in rows for name in row.rewards}:
            _correct([row.rewards[name] for row in rows if name in row.rewards])
        for row in rows:
            if self._scores[row.key].headline == _TOTAL_REWARD and row.p_adjusted is not None:
                row.rewards[TOTAL].p_adjusted = row.p_adjusted


def rebuild_results(results: Results, records: Sequence[Record], facts: Mapping[str, Any] | None = None) -> Results:
    """Compute a run's figures again from `records`, the rollouts of all its arms. `facts` replace top-level fields."""
    builder = ResultsBuilder({**results.as_dict(), **(facts or {})})
    for row in results.rows:
        builder.add(row.as_dict(), [record for record in records if record["arm"] == row.arm])
    return builder.finish()


def pool_results(runs: Mapping[int, tuple[Results, Sequence[Record]]], group: str) -> tuple[Results, list[Record]]:
    """Pool runs that differ only in their seed, and return their results and their rollouts, arm by arm.

    `runs` holds each seed's results and rollouts. If each seed trained a backbone of its own, the rows get the name
    `group` for it.
    """
    each = [results for results, _ in runs.values()]
    backbones = {results.rows[0].backbone for results in each}
    name = {"backbone": backbones.pop() if len(backbones) == 1 else group}
    facts = {field: value for field, value in each[0].as_dict().items() if field not in _OF_ONE_SEED}
    facts |= {"seeds": list(runs), "training_seeds": list(runs), "graded_by": each[0].graded_by}
    if changes := [change.as_dict() | {"seed": run.seed} for run in each for change in run.reward_changes]:
        facts["reward_changes"] = changes
    if rewards := [reward for run in each for reward in run.trained_with_rewards]:
        facts["trained_with_rewards"] = list(dict.fromkeys(rewards))
    builder, pooled = ResultsBuilder(facts), []
    for row in each[0].rows:
        records = [record | name for _, own in runs.values() for record in own if record["arm"] == row.arm]
        builder.add(row.as_dict() | name, records)
        pooled += records
    return builder.finish(), pooled


def _counts_and_costs(records: Sequence[Record], scores: Scores) -> Fields:
    """Return the fields that are over all of a row's rollouts, whatever the other rows lack."""

    def mean(key: str) -> float | None:
        return known_mean([record.get(key) for record in records])

    flops, tokens = mean("flops"), mean("kept")
    fields = {
        "tasks": len(scores.tasks),
        "problems": len(set(scores.problems)),
        "seeds": scores.shape[1],
        "unscored": int(np.isnan(scores.get(scores.headline)).sum()),
        "statuses": Counter(str(record["status"]) for record in records if record["status"] is not None),
        "anchored_rate": fmean(bool(record["anchors"]) for record in records),
        "anchor_share": mean("anchor_share"),
        "anchor_answer_rate": mean("anchor_holds_answer"),
        "invalid_rate": fmean(bool(record["invalid"]) for record in records),
        "forward_passes": mean("forward_passes"),
        "flops": flops,
        "flops_per_token": flops / tokens if flops and tokens else None,
        "seconds": mean("seconds"),
        "peak_memory": max(record["peak_memory"] or 0 for record in records) or None,
        "ar_ness": mean_ar_ness(record.get("ar_ness") for record in records),
    }
    if no_replies := Counter(record["no_reply"] for record in records if record.get("no_reply")):
        fields["no_replies"] = no_replies
    if tries := fmean(record.get("tries", 0) for record in records):
        fields["tries"] = tries
    return fields


def _estimates(scores: Scores, peers: Sequence[Scores], weights: Mapping[str, float]) -> Fields:
    """Return a row's means with their intervals. `peers` are the rows on the same tasks."""

    def estimate(metric: Metric, mean_key: str = "rate") -> Fields:
        return scores.estimate(_task_means(scores.get(metric)), _limits(metric, scores, peers, weights), mean_key)

    rates = {name: estimate(Metric("rate", name)) for name in scores.names("rate")}
    intervals = {name: rate["interval"] for name, rate in rates.items()}
    names = dict.fromkeys(name for peer in peers for name in peer.names("reward") if name != TOTAL)
    rewards = {name: estimate(Metric("reward", name), "mean") for name in (*names, TOTAL)}
    fields = {
        "scored_tasks": len(_known(_task_means(scores.get(scores.headline)))),
        **{name: rates[name]["rate"] if name in rates else None for name in _RATES},
        "success_interval": intervals.pop(_SUCCESS.name, None),
        "intervals": intervals,
        "pass_at_k": _pass_at_k(scores),
        "by_constraint": _by_constraint(scores),
        "rewards": rewards,
        "mean_reward": rewards[TOTAL]["mean"],
    }
    if measures := scores.names("measure"):
        fields["measures"] = {name: estimate(Metric("measure", name)) for name in measures}
    return fields


def _limits(metric: Metric, scores: Scores, peers: Sequence[Scores], weights: Mapping[str, float]) -> Limits | None:
    """Return the range of a metric. A user's reward that never varies in this row takes it from the other rows."""
    values = _known(scores.get(metric))
    if (metric.kind != "reward" or metric.name in _BUILT_IN_REWARDS) and ((values >= 0) & (values <= 1)).all():
        return SHARE
    if metric == _TOTAL_REWARD and (total := _limits_of_total(scores, peers, weights)):
        return total
    problems = scores.problem_of_each(scores.get(metric))
    if len(set(problems)) < FEWEST_PROBLEMS:
        return None
    if own := estimate_limits(values, problems):
        return own
    of_all_rows = _known(np.hstack([peer.get(metric) for peer in peers]))
    return estimate_limits(of_all_rows, np.arange(len(of_all_rows)))


def _limits_of_total(scores: Scores, peers: Sequence[Scores], weights: Mapping[str, float]) -> Limits | None:
    """Return the weighted sum of the rewards' ranges, or None if one of those is unknown."""
    ranges = []
    for name, weight in weights.items():
        if not weight:
            continue
        if not (limits := _limits(_reward_metric(name), scores, peers, {})):
            return None
        ranges.append(sorted(weight * end for end in limits))
    return (sum(low for low, _ in ranges), sum(high for _, high in ranges)) if ranges else None


def _pass_at_k(scores: Scores) -> Fields:
    passes = scores.get(Metric("rate", "pass_rate"))
    samples, estimates = (~np.isnan(passes)).sum(1), {}
    counts = [(int(count), int(np.nansum(own))) for count, own in zip(samples, passes, strict=True) if count]
    for k, chances in pass_at_k(counts, sorted({1, 2, 4, 10, 100, passes.shape[1]})).items():
        by_task = np.full(len(passes), np.nan)
        by_task[samples > 0] = chances
        estimates[str(k)] = scores.estimate(by_task, SHARE)
    return estimates


def _by_constraint(scores: Scores) -> Fields:
    successes, by_kind = _task_means(scores.get(_SUCCESS)), {}
    for kind in sorted(set().union(*scores.constraint_kinds)):
        if rates := _known(successes[[kind in kinds for kinds in scores.constraint_kinds]]).tolist():
            by_kind[kind] = {"tasks": len(rates), "success_rate": fmean(rates)}
    return by_kind


def _by_training_seed(scores: Scores, seeds: Sequence[int]) -> Fields:
    """Return the score of each seed's run, and their sample standard deviation."""
    columns = zip(seeds, map(_known, scores.get(scores.headline).T), strict=True)
    by_seed = {str(seed): fmean(values) for seed, values in columns if len(values)}
    return {"by_seed": by_seed, "seed_sd": stdev(by_seed.values()) if len(by_seed) > 1 else None}


def _rows_at(setting: str, sweep: Mapping[str, Any], rows: Sequence[Row]) -> list[Row]:
    """Return each backbone's row at a setting. A backbone whose own decoding has the swept value ran it unnamed."""
    by_backbone = {}
    for row in rows:
        if row.setting == setting:
            by_backbone[row.backbone] = row
        elif sweep and row.kind == "diffusion" and row.sweep.items() <= sweep.items() <= row.decoding.items():
            by_backbone.setdefault(row.backbone, row)
    return list(by_backbone.values())


def _correct(tests: Sequence[PairedTest | Row]) -> None:
    """Apply Holm's correction to these tests, as one family."""
    made = [(test, test.p_value) for test in tests if test.p_value is not None]
    for (test, _), adjusted in zip(made, holm([p_value for _, p_value in made]), strict=True):
        test.p_adjusted = adjusted


def _keep_shared_rollouts(rows: Sequence[Scores]) -> None:
    """For each metric, drop from every row the rollouts that have no value in some row.

    A row with no value at all is passed over, so that it doesn't empty the others.
    """
    for metric in {metric for row in rows for metric in row.values}:
        arrays = [row.values[metric] for row in rows if _known(row.get(metric)).size]
        missing = np.any([np.isnan(array) for array in arrays], axis=0)
        for array in arrays:
            array[missing] = np.nan


def _metrics(record: Record, rates: Sequence[str]) -> dict[Metric, float | None]:
    return {
        **{Metric("rate", name): record[_RATES[name]] for name in rates},
        **{_reward_metric(name): value for name, value in record["rewards"].items()},
        _TOTAL_REWARD: record["reward"],
        **{Metric("measure", name): value for name, value in (record.get("measures") or {}).items()},
    }


def _reward_metric(name: str) -> Metric:
    """Return a reward's metric. A reward that is itself called total gets an underscore."""
    return Metric("reward", f"{name}_" if name == TOTAL else name)


def _known(values: Floats) -> Floats:
    return values[~np.isnan(values)]


def _task_means(values: Floats) -> Floats:
    """Average each task over the seeds that have a value. A task with none stays NaN."""
    counts = (~np.isnan(values)).sum(1)
    return np.nansum(values, 1) / np.where(counts, counts, np.nan)

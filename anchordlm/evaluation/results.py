"""Records and their scores -> the fields of a row of results.json. docs/metrics.md explains each field."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

import numpy as np

from anchordlm.core.task import Task
from anchordlm.evaluation.pass_at_k import pass_at_k
from anchordlm.evaluation.probes.order import mean_ar_ness
from anchordlm.evaluation.scores import RATES, SUCCESS, TOTAL_REWARD, Metric, Scores, known, reward_metric, task_means
from anchordlm.evaluation.statistics import (
    FEWEST_PROBLEMS,
    ROUNDING,
    SHARE,
    Floats,
    Limits,
    estimate_limits,
    interval,
    paired_test,
)
from anchordlm.rollouts.cache import Record
from anchordlm.rollouts.ranking import known_mean

ResultRow = dict[str, Any]
_BUILT_IN_REWARDS = ("tests", "share_passed", "syntax", "constraints", "success")  # each lies from 0 to 1


def with_problems(tasks: Sequence[Task], records: Iterable[Record]) -> list[Record]:
    """Add each record's problem. Saved records don't name it, since no rollout depends on it."""
    return [record | {"problem": task.problem or task.task_id} for task, record in zip(tasks, records, strict=True)]


def describe(records: Sequence[Record], scores: Scores) -> ResultRow:
    """Return the counts and costs of a row, which are over all of its own rollouts."""

    def mean(key: str) -> float | None:
        return known_mean([record.get(key) for record in records])

    flops, kept, headline = mean("flops"), mean("kept"), scores.values[scores.headline]
    silent = Counter(record["no_reply"] for record in records if record.get("no_reply"))
    return {
        "tasks": len(scores.tasks),
        "problems": len(set(scores.problems)),
        "seeds": headline.shape[1],
        "unscored": int(np.isnan(headline).sum()),
        "statuses": dict(Counter(record["status"] for record in records if record["status"] is not None)),
        **({"no_replies": dict(silent)} if silent else {}),
        "anchored_rate": fmean(bool(record["anchors"]) for record in records),
        "anchor_share": mean("anchor_share"),
        "anchor_answer_rate": mean("anchor_holds_answer"),
        "invalid_rate": fmean(bool(record["invalid"]) for record in records),
        "forward_passes": mean("forward_passes"),
        "flops": flops,
        "flops_per_token": flops / kept if flops and kept else None,
        "seconds": mean("seconds"),
        "peak_memory": max(record["peak_memory"] or 0 for record in records) or None,
        "ar_ness": mean_ar_ness(record.get("ar_ness") for record in records),
    }


def estimates(scores: Scores, peers: Sequence[Scores], weights: Mapping[str, float]) -> ResultRow:
    """Return the means of a row with their intervals. `peers` are the rows on its tasks; `weights` are the rewards'."""

    def estimate(metric: Metric, mean_key: str = "rate") -> ResultRow:
        limits = _limits(metric, scores, peers, weights)
        return _estimate(scores, task_means(scores.get(metric)), limits, mean_key)

    rates = {name: estimate(Metric("rate", name)) for name in scores.names("rate")}
    names = dict.fromkeys(name for peer in peers for name in peer.names("reward") if name != TOTAL_REWARD.name)
    rewards = {name: estimate(Metric("reward", name), "mean") for name in (*names, TOTAL_REWARD.name)}
    measures = {name: estimate(Metric("measure", name)) for name in scores.names("measure")}
    return {
        "scored_tasks": len(known(task_means(scores.values[scores.headline]))),
        **{name: rates[name]["rate"] if name in rates else None for name in RATES},
        "success_interval": rates[SUCCESS.name]["interval"] if SUCCESS.name in rates else None,
        "intervals": {name: rate["interval"] for name, rate in rates.items() if name != SUCCESS.name},
        "pass_at_k": _pass_at_k(scores),
        "by_constraint": _by_constraint(scores),
        "rewards": rewards,
        "mean_reward": rewards[TOTAL_REWARD.name]["mean"],
        **({"measures": measures} if measures else {}),
    }


def _estimate(scores: Scores, by_task: Floats, limits: Limits | None, mean_key: str) -> ResultRow:
    values = known(by_task)
    return {
        mean_key: known_mean(values.tolist()),
        "interval": interval(values, scores.problem_of_each(by_task), limits),
        "tasks": len(values),
    }


def _limits(metric: Metric, scores: Scores, peers: Sequence[Scores], weights: Mapping[str, float]) -> Limits | None:
    """Return the range of a metric. A user's reward that never varies in this row is judged by the other rows too."""
    values = known(scores.get(metric))
    if (metric.kind != "reward" or metric.name in _BUILT_IN_REWARDS) and ((values >= 0) & (values <= 1)).all():
        return SHARE
    if metric == TOTAL_REWARD and weights:
        parts = [
            (weight, _limits(reward_metric(name), scores, peers, {})) for name, weight in weights.items() if weight
        ]
        ends = [sorted(weight * end for end in limits) for weight, limits in parts if limits]
        if ends and len(ends) == len(parts):
            return sum(low for low, _ in ends), sum(high for _, high in ends)
    problems = scores.problem_of_each(scores.get(metric))
    if len(set(problems)) < FEWEST_PROBLEMS:
        return None
    if own := estimate_limits(values, problems):
        return own
    of_all_rows = known(np.hstack([peer.get(metric) for peer in peers]))
    return estimate_limits(of_all_rows, np.arange(len(of_all_rows)))


def _pass_at_k(scores: Scores) -> ResultRow:
    passes = scores.get(Metric("rate", "pass_rate"))
    samples, found = (~np.isnan(passes)).sum(1), {}
    counts = [(int(count), int(np.nansum(own))) for count, own in zip(samples, passes, strict=True) if count]
    for k, chances in pass_at_k(counts, sorted({1, 2, 4, 10, 100, passes.shape[1]})).items():
        by_task = np.full(len(passes), np.nan)
        by_task[samples > 0] = chances
        found[str(k)] = _estimate(scores, by_task, SHARE, "rate")
    return found


def _by_constraint(scores: Scores) -> ResultRow:
    successes, found = task_means(scores.get(SUCCESS)), {}
    for kind in sorted(set().union(*scores.constraint_kinds)):
        if rates := known(successes[[kind in kinds for kinds in scores.constraint_kinds]]).tolist():
            found[kind] = {"tasks": len(rates), "success_rate": fmean(rates)}
    return found


def by_training_seed(scores: Scores, seeds: Sequence[int]) -> ResultRow:
    """Return the headline of each seed's run, and their sample standard deviation."""
    columns = zip(seeds, map(known, scores.values[scores.headline].T), strict=True)
    by_seed = {str(seed): fmean(values) for seed, values in columns if len(values)}
    return {"by_seed": by_seed, "seed_sd": stdev(by_seed.values()) if len(by_seed) > 1 else None}


def against(ours: Scores, theirs: Scores, metric: Metric | None = None) -> ResultRow:
    """Test one row against another on the rollouts that both have a value for. The default is the headline."""
    gaps = ours.get(metric or ours.headline) - theirs.get(metric or ours.headline)
    by_task, counts = task_means(gaps), (~np.isnan(gaps)).sum(1, keepdims=True)
    weighted = gaps * (gaps.shape[1] / np.maximum(counts, 1))  # each task counts alike, as it does in the means
    return {
        "p_value": paired_test(known(weighted), ours.problem_of_each(weighted)) if counts.any() else None,
        "tasks": len(known(by_task)),
        "gained": [task for task, gap in zip(ours.tasks, by_task, strict=True) if gap > ROUNDING],
        "lost": [task for task, gap in zip(ours.tasks, by_task, strict=True) if gap < -ROUNDING],
    }

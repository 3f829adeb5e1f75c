"""Records -> the rows of results.json. docs/metrics.md explains each field."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import itemgetter
from statistics import fmean
from typing import Any

from anchordlm.core.task import Task
from anchordlm.evaluation.pass_at_k import pass_at_k
from anchordlm.evaluation.probes.order import mean_ar_ness
from anchordlm.evaluation.statistics import bootstrap, holm, paired_test
from anchordlm.rewards.grader import TOTAL
from anchordlm.rollouts.cache import Record

ResultRow = dict[str, Any]
Scores = dict[tuple[str, str], float]  # for each problem and task, the sum over its seeds
_RATES = {
    "pass_rate": "passed",
    "success_rate": "success",
    "constraint_rate": "constraints_met",
    "syntax_rate": "valid_syntax",
}


def with_problems(tasks: Sequence[Task], records: Iterable[Record]) -> list[Record]:
    """Saved records don't name their problem, since no rollout depends on it."""
    return [record | {"problem": task.problem or task.task_id} for task, record in zip(tasks, records, strict=True)]


def headline_scores(records: Sequence[Record]) -> Scores:
    """Success or, where the tasks have no verdict, the total reward."""
    return _scores(records, itemgetter("reward" if records[0]["status"] is None else "success"))


def reward_scores(records: Sequence[Record]) -> dict[str, Scores]:
    """For each reward, and for the total. A reward that is itself called total gets an underscore."""
    by_name = {name + "_" * (name == TOTAL): _scores(records, partial(_reward, name)) for name in records[0]["rewards"]}
    return by_name | {TOTAL: _scores(records, itemgetter("reward"))}


def _reward(name: str, record: Record) -> float | None:
    return record["rewards"][name]


def _scores(records: Sequence[Record], read: Callable[[Record], float | None]) -> Scores:
    """A seed with no value takes the mean of the task's others. A task with no value is left out."""
    by_task = defaultdict(list)
    for record in records:
        by_task[record["problem"], record["task_id"]].append(read(record))
    known = {key: [value for value in values if value is not None] for key, values in by_task.items()}
    return {key: sum(values) * (len(by_task[key]) / len(values)) for key, values in known.items() if values}


def _estimate(scores: Scores, seeds: int, mean_key: str) -> ResultRow:
    means = [score / seeds for score in scores.values()]
    interval = bootstrap(means, [problem for problem, _ in scores]) if means else None
    return {mean_key: fmean(means) if means else None, "interval": interval}


def against(ours: Scores, theirs: Scores) -> ResultRow:
    """The paired test, over the tasks that both sides have a value for."""
    gaps = {key: score - theirs[key] for key, score in ours.items() if key in theirs}
    leads: dict[str, float] = defaultdict(float)
    for (problem, _), gap in gaps.items():
        leads[problem] += gap
    return {
        "p_value": paired_test(list(leads.values())) if gaps else None,
        "gained": [task for (_, task), gap in gaps.items() if gap > 0],
        "lost": [task for (_, task), gap in gaps.items() if gap < 0],
    }


def correct(tests: Sequence[ResultRow]) -> None:
    """Holm's correction over these tests, and over any of a control against the policy."""
    tests = [*tests, *(test["against_policy"] for test in tests if "against_policy" in test)]
    tests = [test for test in tests if test["p_value"] is not None]
    for test, adjusted in zip(tests, holm([test["p_value"] for test in tests]), strict=True):
        test["p_adjusted"] = adjusted


def _measures(records: Sequence[Record], seeds: int) -> ResultRow:
    """The mean and the interval of each measure that the tasks' verifier gives."""

    def read(name: str, record: Record) -> float | None:
        return (record.get("measures") or {}).get(name)

    names = dict.fromkeys(name for record in records for name in record.get("measures") or ())
    return {name: _estimate(_scores(records, partial(read, name)), seeds, "rate") for name in names}


def _verdicts(records: Sequence[Record], seeds: int) -> ResultRow:
    """The rates of a row. They are null where the tasks have no verdict, but for that of any constraints."""
    has_verdict = records[0]["status"] is not None
    has_constraints = any(record["constraints"] for record in records)
    counts = {
        name: _scores(records, itemgetter(key))
        for name, key in _RATES.items()
        if has_verdict or (has_constraints and name == "constraint_rate")
    }
    rates = {name: _estimate(scores, seeds, "rate") for name, scores in counts.items()}
    passes, by_kind = counts.get("pass_rate", {}), defaultdict(list)
    at_k = pass_at_k([(seeds, round(count)) for count in passes.values()], sorted({1, 2, 4, 10, 100, seeds}))
    for record in records if has_verdict else ():
        for kind in {constraint.split()[1] for constraint in record["constraints"]}:
            by_kind[kind].append(record["success"])
    return {
        **{name: fmean(record[key] for record in records) if name in rates else None for name, key in _RATES.items()},
        "success_interval": rates["success_rate"]["interval"] if has_verdict else None,
        "intervals": {name: rate["interval"] for name, rate in rates.items() if name != "success_rate"},
        "pass_at_k": {
            str(k): _estimate(dict(zip(passes, chances, strict=True)), 1, "rate") for k, chances in at_k.items()
        },
        "by_constraint": {
            kind: {"tasks": len(outcomes) // seeds, "success_rate": fmean(outcomes)}
            for kind, outcomes in sorted(by_kind.items())
        },
        "statuses": dict(Counter(record["status"] for record in records if has_verdict)),
    }


def summarise(records: Sequence[Record]) -> ResultRow:
    """`records` holds every task once for each seed."""

    def mean(key: str) -> float | None:
        known = [record[key] for record in records if record.get(key) is not None]
        return fmean(known) if known else None

    tasks = len({record["task_id"] for record in records})
    seeds, flops, kept = len(records) // tasks, mean("flops"), mean("kept")
    causes = (record.get("no_reply") for record in records)
    return {
        "tasks": tasks,
        "problems": len({record["problem"] for record in records}),
        "seeds": seeds,
        **_verdicts(records, seeds),
        "rewards": {name: _estimate(scores, seeds, "mean") for name, scores in reward_scores(records).items()},
        **({"measures": measures} if (measures := _measures(records, seeds)) else {}),
        **({"no_replies": dict(silent)} if (silent := Counter(filter(None, causes))) else {}),
        "anchored_rate": fmean(bool(record["anchors"]) for record in records),
        "anchor_share": mean("anchor_share"),
        "anchor_answer_rate": mean("anchor_holds_answer"),
        "invalid_rate": fmean(bool(record["invalid"]) for record in records),
        "mean_reward": mean("reward"),
        "forward_passes": mean("forward_passes"),
        "flops": flops,
        "flops_per_token": flops / kept if flops and kept else None,
        "seconds": mean("seconds"),
        "peak_memory": max(record["peak_memory"] or 0 for record in records) or None,
        "ar_ness": mean_ar_ness(record.get("ar_ness") for record in records),
    }

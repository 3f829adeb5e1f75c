"""Records -> the rows of results.json. docs/metrics.md explains each field."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from anchordlm.core.task import Task
from anchordlm.evaluation.pass_at_k import pass_at_k
from anchordlm.evaluation.probes.order import mean_ar_ness
from anchordlm.evaluation.statistics import bootstrap, holm, mcnemar
from anchordlm.rollouts.cache import Record

ResultRow = dict[str, Any]
Solved = dict[tuple[str, str], int]  # for each problem and task, the seeds that succeed
_RATES = {
    "pass_rate": "passed",
    "success_rate": "success",
    "constraint_rate": "constraints_met",
    "syntax_rate": "valid_syntax",
}


def with_problems(tasks: Sequence[Task], records: Iterable[Record]) -> list[Record]:
    """Saved records don't name their problem, since no rollout depends on it."""
    return [record | {"problem": task.problem or task.task_id} for task, record in zip(tasks, records, strict=True)]


def successes(records: Iterable[Record]) -> Solved:
    counts: Solved = defaultdict(int)
    for record in records:
        counts[record["problem"], record["task_id"]] += record["success"]
    return dict(counts)


def against(ours: Solved, theirs: Solved) -> ResultRow:
    leads: dict[str, int] = defaultdict(int)
    for (problem, task), count in ours.items():
        leads[problem] += count - theirs[problem, task]
    return {
        "p_value": mcnemar(list(leads.values()), [0] * len(leads)),
        "gained": [key[1] for key, count in ours.items() if count > theirs[key]],
        "lost": [key[1] for key, count in ours.items() if count < theirs[key]],
    }


def correct(tests: Sequence[ResultRow]) -> None:
    """Holm's correction over these tests, and over any of a control against the policy."""
    tests = [*tests, *(test["against_policy"] for test in tests if "against_policy" in test)]
    for test, adjusted in zip(tests, holm([test["p_value"] for test in tests]), strict=True):
        test["p_adjusted"] = adjusted


def _measures(records: Sequence[Record]) -> ResultRow:
    """The mean and the interval of each measure that the tasks' verifier gives."""
    found: dict[str, dict[tuple[str, str], list[float]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        for name, value in (record.get("measures") or {}).items():
            found[name][record["problem"], record["task_id"]].append(value)
    means = {name: ([*map(fmean, own.values())], [key[0] for key in own]) for name, own in found.items()}
    return {name: {"rate": fmean(own[0]), "interval": bootstrap(*own)} for name, own in means.items()}


def summarise(records: Sequence[Record]) -> ResultRow:
    """`records` holds every task once for each seed."""

    def mean(key: str) -> float | None:
        known = [record[key] for record in records if record.get(key) is not None]
        return fmean(known) if known else None

    by_task, by_kind = defaultdict(list), defaultdict(list)
    for record in records:
        by_task[record["task_id"]].append(record)
        for kind in {constraint.split()[1] for constraint in record["constraints"]}:
            by_kind[kind].append(record["success"])
    seeds = len(records) // len(by_task)
    counts = {name: [sum(each[key] for each in own) for own in by_task.values()] for name, key in _RATES.items()}
    problems = [own[0]["problem"] for own in by_task.values()]
    intervals = {name: bootstrap([count / seeds for count in own], problems) for name, own in counts.items()}
    at_k = pass_at_k([(seeds, count) for count in counts["pass_rate"]], sorted({1, 2, 4, 10, 100, seeds}))
    flops, kept = mean("flops"), mean("kept")
    return {
        "tasks": len(by_task),
        "problems": len(set(problems)),
        "seeds": seeds,
        **{name: mean(key) for name, key in _RATES.items()},
        "success_interval": intervals.pop("success_rate"),
        "intervals": intervals,
        "pass_at_k": {str(k): {"rate": fmean(own), "interval": bootstrap(own, problems)} for k, own in at_k.items()},
        "by_constraint": {
            kind: {"tasks": len(own) // seeds, "success_rate": fmean(own)} for kind, own in sorted(by_kind.items())
        },
        **({"measures": measures} if (measures := _measures(records)) else {}),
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
        "ar_ness": mean_ar_ness(each.get("ar_ness") for each in records),
        "statuses": dict(Counter(record["status"] for record in records)),
    }

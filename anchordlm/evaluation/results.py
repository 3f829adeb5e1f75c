"""Records -> the rows of results.json. docs/metrics.md explains each field."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

from anchordlm.core.task import Task
from anchordlm.evaluation.arms import Arms, obstacle
from anchordlm.evaluation.probes.order import mean_ar_ness
from anchordlm.evaluation.settings import Arm
from anchordlm.evaluation.statistics import bootstrap, holm, mcnemar, unbiased_pass_at_k
from anchordlm.recipes.schema import Recipe
from anchordlm.rewards import isolation
from anchordlm.rollouts.cache import Record
from anchordlm.utils import distributed
from anchordlm.utils.logging import log
from anchordlm.utils.storage import write_lines, write_versioned

ResultRow = dict[str, Any]
Solved = dict[tuple[str, str], int]  # for each problem and task, the seeds that succeed
_CONTROLS = set(get_args(Arm)) - {"none", "policy"}
_RATES = {
    "pass_rate": "passed",
    "success_rate": "success",
    "constraint_rate": "constraints_met",
    "syntax_rate": "valid_syntax",
}


def evaluate(recipe: Recipe, arms: Arms, folder: Path, more: dict[str, Any]) -> None:
    """A training run's results. `none` always runs, since the other arms are tested against it."""
    assert recipe.policy is not None
    backbone = arms.engine.backbone
    records: dict[str, list[Record]] = {}
    for arm in dict.fromkeys(["none", *recipe.evaluation.arms]):
        if reason := obstacle(arm, arms.splits, arms.tasks, recipe.policy.model, recipe.policy.guesses):
            log.warning("The %s arm is left out, because %s.", arm, reason)
        else:
            names = {"backbone": backbone.name, "arm": arm, "seed": recipe.seed}
            records[arm] = [names | record for record in with_problems(arms.tasks, arms.records(arm))]
    solved = {arm: successes(own) for arm, own in records.items()}
    rows = [
        {"backbone": backbone.name, "arm": arm, **summarise(own), **against(solved[arm], solved["none"])}
        | against_policy(arm, solved[arm], solved.get("policy"))
        for arm, own in records.items()
    ]
    correct(rows[1:])
    results = {
        "seed": recipe.seed,
        "split": recipe.evaluation.split,
        "backbone_revision": backbone.revision,
        "device": str(backbone.device),
        "dtype": str(backbone.dtype).removeprefix("torch."),
        "backbone_options": recipe.backbone.options,
        "processes": distributed.size(),
        "isolation": isolation() if any(task.is_code for task in arms.tasks) else None,
        "decoding": arms.engine.decoding.model_dump(),
        "unseen_constraints": sorted(_kinds(arms.tasks) - _kinds(arms.splits.train)),
        "rows": rows,
        **more,
    }
    distributed.on_main(
        lambda: write_lines(folder / "rollouts.jsonl", (each for own in records.values() for each in own))
    )
    distributed.on_main(lambda: write_versioned(folder / "results.json", "results", results))


def _kinds(tasks: Iterable[Task]) -> set[str]:
    return {constraint.kind for task in tasks for constraint in task.constraints}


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


def against_policy(arm: str, ours: Solved, policy: Solved | None) -> ResultRow:
    """What a control's row gains, where the policy was run too."""
    return {"against_policy": {"p_value": against(ours, policy)["p_value"]}} if policy and arm in _CONTROLS else {}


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
    ks = [k for k in sorted({1, 2, 4, 10, 100, seeds}) if k <= seeds]
    at_k = {str(k): [unbiased_pass_at_k(seeds, count, k) for count in counts["pass_rate"]] for k in ks}
    flops, kept = mean("flops"), mean("kept")
    return {
        "tasks": len(by_task),
        "problems": len(set(problems)),
        "seeds": seeds,
        **{name: mean(key) for name, key in _RATES.items()},
        "success_interval": intervals.pop("success_rate"),
        "intervals": intervals,
        "pass_at_k": {k: {"rate": fmean(own), "interval": bootstrap(own, problems)} for k, own in at_k.items()},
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

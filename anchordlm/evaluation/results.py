"""Evaluate every arm, and write results.json and rollouts.jsonl."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from anchordlm import parallel
from anchordlm.canvas import Anchor
from anchordlm.evaluation.arms import Arms, Record
from anchordlm.evaluation.statistics import mcnemar, wilson
from anchordlm.progress import log
from anchordlm.rewards import isolation
from anchordlm.rewards.anchoring import anchor_share
from anchordlm.storage import write_lines, write_versioned


def evaluate(arms: Arms, folder: Path, more: dict[str, Any]) -> None:
    """`none` always runs, since the other arms are tested against it."""
    names = list(dict.fromkeys(["none", *arms.recipe.evaluation.arms]))
    if "oracle" in names and not all(task.reference for task in arms.tasks):
        log.warning("The oracle arm is left out, because not every held-out task has a reference.")
        names.remove("oracle")
    records = {arm: arms.records(arm) for arm in names}
    parallel.on_main(lambda: write_lines(folder / "rollouts.jsonl", (each for arm in names for each in records[arm])))
    backbone = arms.road.backbone
    results = {
        "seed": arms.recipe.seed,
        "split": arms.recipe.evaluation.split,
        "backbone_revision": backbone.revision,
        "device": str(backbone.device),
        "dtype": str(backbone.dtype).removeprefix("torch."),
        "backbone_options": arms.recipe.backbone.options,
        "processes": parallel.size(),
        "isolation": isolation() if any(task.is_code for task in arms.tasks) else None,
        "decoding": arms.road.decoding.model_dump(),
        "rows": [summarise(records[arm], records["none"]) for arm in names],
        **more,
    }
    parallel.on_main(lambda: write_versioned(folder / "results.json", "results", results))


def summarise(records: Sequence[Record], baseline: Sequence[Record]) -> dict[str, Any]:
    """One row of the table. docs/metrics.md explains each field."""

    def mean(key: str) -> float:
        return fmean(record[key] for record in records)

    successes = [record["success"] for record in records]
    rewards = [record["reward"] for record in records if record["reward"] is not None]
    # Records that an earlier release saved lack these fields.
    shares = [anchor_share([Anchor(**each) for each in record["anchors"]], record["text"]) for record in records]
    holding = [record["anchor_holds_answer"] for record in records if record.get("anchor_holds_answer") is not None]
    by_kind = defaultdict(list)
    for record in records:
        for kind in {constraint.split()[1] for constraint in record.get("constraints", [])}:
            by_kind[kind].append(record["success"])
    return {
        "backbone": records[0]["backbone"],
        "arm": records[0]["arm"],
        "tasks": len(records),
        "pass_rate": mean("passed"),
        "success_rate": mean("success"),
        "success_interval": wilson(successes),
        "p_value": mcnemar(successes, [record["success"] for record in baseline]),
        "constraint_rate": mean("constraints_met"),
        "by_constraint": {
            kind: {"tasks": len(each), "success_rate": fmean(each)} for kind, each in sorted(by_kind.items())
        },
        "syntax_rate": mean("valid_syntax"),
        "anchored_rate": fmean(bool(record["anchors"]) for record in records),
        "anchor_share": fmean(shares),
        "anchor_answer_rate": fmean(holding) if holding else None,
        "invalid_rate": fmean(bool(record["invalid"]) for record in records),
        "mean_reward": fmean(rewards) if rewards else None,
        "forward_passes": mean("forward_passes"),
        "statuses": dict(Counter(record["status"] for record in records)),
    }

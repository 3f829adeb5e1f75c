"""Results from rollouts that are already made: a finished run's under other rewards, and those of several seeds."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from anchordlm.core.task import Splits
from anchordlm.evaluation.records import regraded
from anchordlm.evaluation.results import headline_scores, with_problems
from anchordlm.evaluation.table import ResultTable
from anchordlm.recipes.schema import Recipe
from anchordlm.rewards.grader import Grader
from anchordlm.rollouts.cache import Record
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import bar, log
from anchordlm.utils.storage import CARD, read_lines, read_versioned, write_lines, write_versioned
from anchordlm.workflows.run_identity import rewards_digest, stored_recipe

_OLDER_ROW = {"env": "", "setting": "", "policy": None}  # what the first release left out
_OF_ONE_SEED = ("seed", "validation", "rounds")


def has_other_rewards(folder: Path, recipe: Recipe) -> bool:
    """Whether the run has results, and they were graded with other rewards than the recipe's."""
    if not (folder / "results.json").exists():
        return False
    graded_with = read_versioned(folder / "results.json", "results").get("rewards_digest") or trained_with(folder)[1]
    return graded_with != rewards_digest(recipe)


def regrade(folder: Path, recipe: Recipe, splits: Splits, grader: Grader) -> None:
    """The policy stays as it was trained, and each tuned arm keeps its choice."""
    results = read_versioned(folder / "results.json", "results")
    tasks, by_arm = {task.task_id: task for task in splits.all}, _by_arm(_rollouts(folder, results))
    names, first = trained_with(folder)
    results.pop("trained_with_rewards", None)
    if first != rewards_digest(recipe):
        results["trained_with_rewards"] = names
        log.warning(
            "The rewards have changed, so the saved rollouts are graded again. The policy stays as it was trained. "
            "To train with these rewards, choose another --out."
        )
    with bar("grading again", len(by_arm)) as progress:
        for arm, records in by_arm.items():
            asked = [tasks[record["task_id"]] for record in records]
            graded = zip(asked, regraded(grader, asked, records), strict=True)
            stated = (record | {"constraints": list(map(str, task.constraints))} for task, record in graded)
            by_arm[arm] = with_problems(asked, stated)
            progress.update()
    _write(folder, results | {"rewards_digest": rewards_digest(recipe)}, by_arm)


def pool(folder: Path, runs: dict[int, Path]) -> None:
    """One table for runs that differ only in their seed. Each row also gets every seed's score, and their spread."""
    results = [read_versioned(run / "results.json", "results") for run in runs.values()]
    backbones = {each["rows"][0]["backbone"] for each in results}
    names = {"backbone": backbones.pop() if len(backbones) == 1 else folder.resolve().name}
    pooled = {key: value for key, value in results[0].items() if key not in _OF_ONE_SEED}
    by_arm = _by_arm(
        record | names for run, its in zip(runs.values(), results, strict=True) for record in _rollouts(run, its)
    )
    for row in pooled["rows"]:
        scores = (headline_scores([record for record in by_arm[row["arm"]] if record["seed"] == seed]) for seed in runs)
        by_seed = {str(seed): fmean(its.values()) for seed, its in zip(runs, scores, strict=True) if its}
        row |= names | {"by_seed": by_seed, "seed_sd": stdev(by_seed.values()) if len(by_seed) > 1 else None}
    _write(folder, pooled | {"seeds": list(runs), "training_seeds": list(runs)}, by_arm)


def trained_with(folder: Path) -> tuple[list[str], str]:
    """The rewards' names, and their digest."""
    recipe = stored_recipe(card := read_versioned(folder / CARD, "run"))
    names = [reward.label or reward.name.rpartition(":")[2] for reward in recipe.rewards]
    return names, rewards_digest(recipe, card["reward_files"])


def _rollouts(folder: Path, results: dict[str, Any]) -> list[Record]:
    path = folder / "rollouts.jsonl"
    records = read_lines(path) if path.exists() else []
    if len(records) != sum(row["tasks"] for row in results["rows"]):
        raise InputError(f"{path} is missing or cut short. Restore it, or delete results.json to evaluate again.")
    return [{"seed": results["seed"], "peak_memory": None} | record for record in records]


def _by_arm(records: Iterable[Record]) -> dict[str, list[Record]]:
    by_arm = defaultdict(list)
    for record in records:
        by_arm[record["arm"]].append(record)
    return by_arm


def _write(folder: Path, results: dict[str, Any], by_arm: dict[str, list[Record]]) -> None:
    """The results come last, so that a command that is stopped before then does all of it again."""
    table = ResultTable()
    for row in results["rows"]:
        table.add(_OLDER_ROW | row, by_arm[row["arm"]])
    (folder / "report.html").unlink(missing_ok=True)
    write_lines(folder / "rollouts.jsonl", (record for records in by_arm.values() for record in records))
    write_versioned(folder / "results.json", "results", results | table.finish())

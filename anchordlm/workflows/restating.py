"""Results from rollouts that are already made: a finished run's under other rewards, and those of several seeds."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from anchordlm.core.task import Splits
from anchordlm.evaluation.cells import GRADED_BY, graded_by
from anchordlm.evaluation.records import regraded
from anchordlm.evaluation.results import with_problems
from anchordlm.evaluation.specs import EnvSpec
from anchordlm.evaluation.table import ResultTable
from anchordlm.recipes.schema import Recipe
from anchordlm.rewards import Status
from anchordlm.rewards.grader import Grader
from anchordlm.rollouts.cache import Record
from anchordlm.utils.digests import digest, of_packages
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import bar, log
from anchordlm.utils.storage import CARD, read_lines, read_versioned, write_lines, write_versioned
from anchordlm.workflows.extending import RESULTS, keep_earlier
from anchordlm.workflows.run_identity import has_other_rewards, rewards_digest, stored_recipe

_OLDER_ROW = {"env": "", "setting": "", "policy": None}  # what the first release left out
_OF_ONE_SEED = ("seed", "validation", "rounds", "reward_changes")
_RESTATED = "results-restated.json"
_STILL_HOLDS = (
    "An earlier release wrote these results. Every grade still holds, but the table's means, intervals and tests are "
    "that release's. This release's are in %s: move it to results.json, and run `anchordlm report`, to show them."
)


def provenance(folder: Path, recipe: Recipe, splits: Splits, grader: Grader) -> dict[str, Any]:
    """What a run's results say of the rewards that grade them now, and of those that trained its policy."""
    card, env = read_versioned(folder / CARD, "run"), EnvSpec("", splits, recipe.evaluation)
    fields: dict[str, Any] = {
        "rewards_digest": rewards_digest(recipe),
        "reward_weights": {reward.name: reward.weight for reward in grader.rewards},
        GRADED_BY: digest([graded_by(env, grader), of_packages("anchordlm.evaluation")]),
    }
    if has_other_rewards(card, recipe, splits):
        fields["trained_with_rewards"] = trained_with(folder)[0]
    if "reward_changes" in card:
        fields["reward_changes"] = card["reward_changes"]
    return fields


def restate(folder: Path, recipe: Recipe, splits: Splits, grader: Grader) -> None:
    """Grade a finished run's rollouts again, unless the present rewards, tasks and graders have graded them.

    The policy stays as it was trained, and each tuned arm keeps its choice. No figure is replaced without a copy.
    """
    results, now = read_versioned(folder / "results.json", "results"), provenance(folder, recipe, splits, grader)
    if results.get(GRADED_BY) == now[GRADED_BY] and not has_faults(results):
        log.info("This run is already finished.")
        return
    graded_with = results.get("rewards_digest") or trained_with(folder)[1]
    is_older = GRADED_BY not in results and graded_with == now["rewards_digest"]
    if is_older and not (folder / "rollouts.jsonl").exists():
        log.warning("These are an earlier release's figures. Without rollouts.jsonl they can't be graded again.")
        return
    beside = folder / _RESTATED
    if is_older and beside.exists() and read_versioned(beside, "results")[GRADED_BY] == now[GRADED_BY]:
        log.warning(_STILL_HOLDS, beside)
        return
    saved = _by_arm(_rollouts(folder, results))
    by_arm = _regraded(saved, splits, grader)
    changed = sum(
        _figures(old) != _figures(new) for arm in saved for old, new in zip(saved[arm], by_arm[arm], strict=True)
    )
    restated = _with_table(
        {key: value for key, value in results.items() if key != "trained_with_rewards"} | now, by_arm
    )
    if is_older and not changed and "trained_with_rewards" not in now:
        write_versioned(beside, "results", restated)
        log.warning(_STILL_HOLDS, beside)
        return
    log.info("The saved rollouts were graded again, and %d of their grades have changed.", changed)
    if "trained_with_rewards" in now:
        log.warning(
            "The policy stays as it was trained, with other rewards. To train with these, choose another --out."
        )
    if changed or restated["rows"] != results["rows"]:
        keep_earlier(*(folder / name for name in RESULTS))
    _write(folder, restated, by_arm)


def has_faults(results: dict[str, Any]) -> bool:
    return any(Status.GRADER_FAULT in row.get("statuses", ()) for row in results["rows"])


def _regraded(saved: dict[str, list[Record]], splits: Splits, grader: Grader) -> dict[str, list[Record]]:
    tasks, by_arm = {task.task_id: task for task in splits.all}, {}
    with bar("grading again", len(saved)) as progress:
        for arm, records in saved.items():
            asked = [tasks[record["task_id"]] for record in records]
            graded = zip(asked, regraded(grader, asked, records), strict=True)
            stated = (record | {"constraints": list(map(str, task.constraints))} for task, record in graded)
            by_arm[arm] = with_problems(asked, stated)
            progress.update()
    return by_arm


def _figures(record: Record) -> list[Any]:
    return [record.get(key) for key in ("passed", "success", "reward", "rewards")]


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
        row |= names
    pooled |= {"seeds": list(runs), "training_seeds": list(runs)}
    changes = [each | {"seed": its["seed"]} for its in results for each in its.get("reward_changes", ())]
    if changes:
        pooled["reward_changes"] = changes
    if others := [name for its in results for name in its.get("trained_with_rewards", ())]:
        pooled["trained_with_rewards"] = list(dict.fromkeys(others))
    path = folder / "results.json"
    if path.exists() and GRADED_BY not in read_versioned(path, "results"):  # an earlier release pooled them
        keep_earlier(path)
    _write(folder, _with_table({GRADED_BY: None} | pooled, by_arm), by_arm)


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


def _with_table(results: dict[str, Any], by_arm: dict[str, list[Record]]) -> dict[str, Any]:
    table = ResultTable(results.get("reward_weights"), results.get("training_seeds", ()))
    for row in results["rows"]:
        table.add(_OLDER_ROW | row, by_arm[row["arm"]])
    return results | table.finish()


def _write(folder: Path, results: dict[str, Any], by_arm: dict[str, list[Record]]) -> None:
    """The results come last, so that a command that is stopped before then does all of it again."""
    for outdated in ("report.html", _RESTATED):
        (folder / outdated).unlink(missing_ok=True)
    write_lines(folder / "rollouts.jsonl", (record for records in by_arm.values() for record in records))
    write_versioned(folder / "results.json", "results", results)

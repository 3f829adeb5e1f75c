"""Results from rollouts that are already made: a finished run's under other rewards, and those of several seeds."""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import yaml

from anchordlm import migrations
from anchordlm.evaluation.records import GRADED_BY, regrade
from anchordlm.evaluation.results import Results, load_results, read_rollouts, with_problems
from anchordlm.evaluation.results_builder import pool_results, rebuild_results
from anchordlm.evaluation.tasks import EnvSpec
from anchordlm.plan import Plan
from anchordlm.rollouts.record_files import Record
from anchordlm.store import keep_earlier, versions
from anchordlm.store.run import RunStore
from anchordlm.utils.digests import digest, packages_digest
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import bar, log
from anchordlm.utils.storage import (
    CARD,
    EVALUATION,
    RECIPE,
    REPORT,
    RESULTS,
    ROLLOUTS,
    write_lines,
    write_text,
    write_versioned,
)

_RESTATED = "results-restated.json"
_STILL_HOLDS = (
    "An earlier release wrote these results. Every grade still holds, but the table's means, intervals and tests are "
    "that release's. This release's are in %s: move it to results.json, and run `anchordlm report`, to show them."
)


def is_finished(store: RunStore, plan: Plan) -> bool:
    """Return whether a run needs no more rollouts.

    A run with grader faults is unfinished, so that tuned arms can choose again. If its rewards have changed, it counts
    as finished, and is only regraded.
    """
    if not (store.folder / RESULTS).exists():
        return False
    can_go_on = (store.folder / EVALUATION).is_dir() and load_results(store.folder).grader_faults
    return not can_go_on or plan.identity.has_other_rewards(store.read_card(plan))


def provenance(store: RunStore, plan: Plan) -> dict[str, Any]:
    """Return what a run's results say of the rewards that grade them now, and of those that trained its policy."""
    card, env = store.read_card(plan), EnvSpec("", plan.splits, plan.recipe.evaluation)
    facts: dict[str, Any] = {
        "rewards_digest": plan.identity.rewards_digest,
        "reward_weights": {reward.name: reward.weight for reward in plan.grader.rewards},
        GRADED_BY: digest([env.graded_by(plan.grader), packages_digest("anchordlm.evaluation")]),
    }
    if plan.identity.has_other_rewards(card):
        facts["trained_with_rewards"] = [each.label or each.name.rpartition(":")[2] for each in card.recipe.rewards]
    if card.reward_changes:
        facts["reward_changes"] = card.reward_changes
    return facts


def regrade_run(store: RunStore, plan: Plan) -> None:
    """Grade a finished run's rollouts again, unless the present rewards, tasks and graders have graded them.

    The policy stays as it was trained, and each tuned arm keeps its choice. No figure is replaced without a copy.
    Results that don't say what graded them stay as they are if every grade still holds.
    """
    folder, results, facts = store.folder, load_results(store.folder), provenance(store, plan)
    if results.graded_by == facts[GRADED_BY] and not results.grader_faults:
        log.info("This run is already finished.")
        return
    has_other_rewards = "trained_with_rewards" in facts
    may_stay = migrations.has_unknown_graders(results.as_dict()) and not has_other_rewards
    if may_stay and not (folder / ROLLOUTS).exists():
        log.warning("These are an earlier release's figures. Without rollouts.jsonl they can't be graded again.")
        return
    beside = folder / _RESTATED
    if may_stay and beside.exists() and load_results(beside).graded_by == facts[GRADED_BY]:
        log.warning(_STILL_HOLDS, beside)
        return

    saved = read_rollouts(folder, results)
    records = _regraded(saved, plan)
    changed = sum(_grade_of(old) != _grade_of(new) for old, new in zip(saved, records, strict=True))
    rebuilt = rebuild_results(results, records, {"trained_with_rewards": None} | facts)
    if may_stay and not changed:
        write_versioned(beside, "results", rebuilt.as_dict())
        log.warning(_STILL_HOLDS, beside)
        return
    log.info("The saved rollouts were graded again, and %d of their grades have changed.", changed)
    if has_other_rewards:
        log.warning(
            "The policy stays as it was trained, with other rewards. To train with these, choose another --out."
        )
    if changed or rebuilt.as_dict()["rows"] != results.as_dict()["rows"]:
        keep_earlier(folder / RESULTS, folder / ROLLOUTS)
    _replace_results(folder, rebuilt, records)


def _regraded(saved: Sequence[Record], plan: Plan) -> list[Record]:
    tasks = {task.task_id: task for task in plan.splits.all}
    records: list[Record] = []
    with bar("grading again", len(saved)) as progress:
        for _, of_arm in groupby(saved, itemgetter("arm")):
            graded = regrade(list(of_arm), tasks, plan.grader)
            records += with_problems([tasks[record["task_id"]] for record in graded], graded)
            progress.update(len(graded))
    return records


def _grade_of(record: Record) -> list[Any]:
    return [record.get(key) for key in ("passed", "success", "reward", "rewards")]


def _replace_results(folder: Path, results: Results, records: Sequence[Record]) -> None:
    """The results are written last, so that a command that is stopped before then does all of it again."""
    for outdated in (REPORT, _RESTATED):
        (folder / outdated).unlink(missing_ok=True)
    write_lines(folder / ROLLOUTS, records)
    results.save(folder)


class SeedGroup:
    """A folder with a whole run for each seed, and their pooled results. Making one writes nothing."""

    def __init__(self, folder: Path, seeds: Sequence[int]) -> None:
        if (folder / "metrics.jsonl").exists():
            raise InputError(
                f"{folder} holds the run of one seed. Choose another --out; the run can move there as seed-N."
            )
        if (folder / CARD).exists():
            migrations.read(folder / CARD, "seed group")
        elif folder.is_file() or not all(
            path.match("seed-*") or path.suffix == ".partial" for path in folder.glob("*")
        ):
            raise InputError(f"{folder} already exists and isn't a run folder. Choose a new or empty folder for --out.")
        self.folder = folder
        self.runs = {seed: RunStore(folder / f"seed-{seed}") for seed in seeds}
        begun = {card.parent for card in folder.glob(f"seed-*/{CARD}")}
        if left_out := begun - {store.folder for store in self.runs.values()}:
            raise InputError(f"{folder} also holds {min(left_out).name}. Add it to `seeds`, or choose another --out.")

    def check_same_rewards(self, finished: Sequence[int], plan: Plan) -> None:
        """Refuse to train more seeds with other rewards than the finished ones learned from."""
        if any(plan.identity.has_other_rewards(self.runs[seed].read_card(plan)) for seed in finished):
            raise InputError(
                f"The finished seeds in {self.folder} were trained with other rewards, so no seed can join them with "
                "these. Choose another --out."
            )

    def pool(self) -> None:
        """Write one table for all the seeds, in which each row also has every seed's score and their spread."""
        folder, seeds = self.folder, list(self.runs)
        write_versioned(folder / CARD, "seed group", {"seeds": seeds, "versions": versions()})
        recipe = yaml.safe_load((self.runs[seeds[0]].folder / RECIPE).read_bytes())
        write_text(folder / RECIPE, yaml.safe_dump(recipe | {"seeds": seeds}, sort_keys=False))
        results = {seed: load_results(store.folder) for seed, store in self.runs.items()}
        by_seed = {seed: (each, read_rollouts(self.runs[seed].folder, each)) for seed, each in results.items()}
        if (folder / RESULTS).exists() and not load_results(folder).has_current_statistics:
            keep_earlier(folder / RESULTS)
        _replace_results(folder, *pool_results(by_seed, folder.resolve().name))

"""The jobs behind `compare`, and behind `check` on its recipes."""

from functools import partial
from pathlib import Path
from typing import Any

from anchordlm.causal_lm.endpoint import api_key
from anchordlm.evaluation.evaluator import Evaluator
from anchordlm.evaluation.gathering import gather, gather_probes
from anchordlm.evaluation.table import STATISTICS_VERSION
from anchordlm.recipes.comparison import Comparison
from anchordlm.recipes.loading import Source, load_comparison
from anchordlm.report.page import write_report
from anchordlm.rewards.execution import require
from anchordlm.rewards.grader import Grader
from anchordlm.utils import distributed, own_modules
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log
from anchordlm.utils.storage import read_lines, read_versioned, write_versioned
from anchordlm.workflows.check import Audit, audit, check_signal
from anchordlm.workflows.comparison_plan import Plan
from anchordlm.workflows.extending import RESULTS, keep_earlier, unused_names
from anchordlm.workflows.held_out import unchecked
from anchordlm.workflows.reward_names import RewardNames
from anchordlm.workflows.runs import arms_left_out, dtype_as_begun, open_comparison, stops_early, stored_card


@own_modules.frozen()
def compare(recipe: Source, out: str | Path) -> dict[str, Any]:
    """Evaluate backbones and policies on the same tasks, test each difference, and write the report.

    Args:
        recipe: From `load_comparison`, or what that takes.
        out: The comparison's folder. Rollouts that it already holds are not made again.

    Returns:
        What results.json holds.

    Example:
        >>> recipe = {"envs": ["generated"], "backbones": ["runs/x/backbone"], "policies": ["runs/x"]}
        >>> rows = compare(load_comparison(recipe), "runs/comparison")["rows"]
    """
    recipe = recipe if isinstance(recipe, Comparison) else load_comparison(recipe)
    distributed.start(recipe.device)
    with dtype_as_begun(Path(out), "comparison"):
        return _compare(recipe, Path(out))


def _compare(recipe: Comparison, folder: Path) -> dict[str, Any]:
    grader = distributed.on_each(partial(Grader, recipe.rewards))
    first_rewards = distributed.on_main(
        lambda: RewardNames.stored(folder, stored_card(folder, "comparison")), share=True
    )
    plan = Plan(recipe, grader, folder, arms_left_out(folder), first_rewards)
    failures = [f"{spec.entry.title}: {error}" for spec in plan.models for error in spec.errors]
    if not any(spec.cells for spec in plan.models):
        raise InputError("\n".join(["No backbone can be run.", *failures]))
    for failure in failures:
        log.warning("Left out %s", failure)
    for env in plan.envs:
        distributed.on_each(partial(require, env.tasks))
        distributed.on_each(partial(check_signal, env.tasks, grader))
    with open_comparison(folder, recipe.model_dump(exclude_unset=True), plan.first_rewards._asdict()):
        stop_early = stops_early(folder, "comparison")
        evaluator = Evaluator(
            plan.models, grader, recipe.seeds, recipe.device, recipe.probes, plan.oracle_limits, stop_early
        )
        maps_hold = plan.first_rewards.are_ours and plan.first_rewards == RewardNames.of(grader)
        if not maps_hold:
            distributed.on_main(partial(_set_old_probes_aside, evaluator))
        evaluator.run()
        distributed.on_main(lambda: _write_results(evaluator, plan, maps_hold))
        return read_versioned(folder / "results.json", "results")


def _set_old_probes_aside(evaluator: Evaluator) -> None:
    """An earlier release saved a reward map without its rollouts. It can't be graded again, so it is made again."""
    for path in (path for spec in evaluator.models for path in evaluator.probed(spec) if path.exists()):
        if "rewards" in read_lines(path)[0].get("reward_map", {}):
            path.rename(unused_names([path], "earlier")[path])


def _write_results(evaluator: Evaluator, plan: Plan, has_first_rewards: bool) -> None:
    folder, path = plan.folder, plan.folder / "results.json"
    backbones = (entry for entry in plan.recipe.backbones if not entry.endpoint)
    overlap = unchecked(backbones, (policy.folder for policy in plan.policies))
    if path.exists() and read_versioned(path, "results").get("statistics_version") != STATISTICS_VERSION:
        keep_earlier(*(folder / name for name in (*RESULTS, "probes.json")))
    write_versioned(folder / "probes.json", "results", {"probes": gather_probes(evaluator, has_first_rewards)})
    write_versioned(path, "results", gather(evaluator, folder) | overlap)
    write_report(folder)


@own_modules.frozen()
def check(recipe: Comparison) -> tuple[Plan, list[Audit]]:
    """Loads no weights, and sends nothing to an endpoint. The recipe may be meant for another machine's GPUs."""
    grader = Grader(recipe.rewards)
    plan = Plan(recipe.model_copy(update={"device": "auto"}) if recipe.device == "cuda" else recipe, grader)
    for spec in plan.models:
        try:
            if spec.entry.endpoint:
                api_key(spec.entry.endpoint)
        except InputError as error:
            spec.errors.append(error)
    require([task for env in plan.envs for task in env.tasks])
    return plan, [audit(env.tasks, grader) for env in plan.envs]

"""The `compare` command."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from anchordlm import migrations
from anchordlm.evaluation.evaluator import Evaluator
from anchordlm.evaluation.gathering import collect_results
from anchordlm.evaluation.results import load_results
from anchordlm.plan.comparison import ComparisonPlan, plan_comparison
from anchordlm.plan.held_out import unchecked
from anchordlm.plan.reward_checks import check_signal
from anchordlm.recipes.comparison import Comparison
from anchordlm.recipes.loading import Source, load_comparison
from anchordlm.report.notebook import ResultsDict
from anchordlm.report.page import write_report
from anchordlm.rewards.execution import require_sandbox
from anchordlm.rewards.grader import Grader
from anchordlm.store import Store, free_names, keep_earlier, lock
from anchordlm.utils import distributed, own_modules
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log
from anchordlm.utils.storage import PROBES, RECIPE, RESULTS, ROLLOUTS, read_lines, write_versioned


@own_modules.frozen()
def compare(recipe: Source, out: str | Path) -> dict[str, Any]:
    """Evaluate backbones and policies on the same tasks, test each difference, and write the report.

    Nothing is trained. A second call makes only the rollouts that `out` lacks, so it resumes a stopped comparison, and
    you can add backbones, arms or seeds later. If a backbone fails, the others still run, and the results list the
    error under `failures`.

    Args:
        recipe: A recipe from `load_comparison`, or the name, path or dict that it takes.
        out: The comparison's folder. It must be new, empty, or an earlier comparison's.

    Returns:
        What results.json holds, as a dict that a notebook shows as a table. `load_results(out)` gives it with types.

    Raises:
        InputError: The recipe or its tasks can't be used, or no backbone can be run.

    Examples:
        >>> recipe = {"envs": ["generated"], "backbones": ["runs/x/backbone"], "policies": ["runs/x"]}
        >>> rows = compare(load_comparison(recipe), "runs/comparison")["rows"]
    """
    recipe = recipe if isinstance(recipe, Comparison) else load_comparison(recipe)
    distributed.start(recipe.device)
    store = Store(out, "comparison")
    with store.original_dtype():
        grader = distributed.on_each(partial(Grader, recipe.rewards))
        first_rewards = distributed.on_main(partial(_first_rewards, store, grader), share=True)
        plan = plan_comparison(recipe, grader, store.folder, store.arms_left_out, first_rewards)
        _check_can_run(plan, grader)
        cache = lock(Path(recipe.cache).expanduser(), "cache") if recipe.cache else nullcontext()
        with store.open({"first_rewards": first_rewards}, recipe.model_dump(exclude_unset=True)), cache:
            evaluator = Evaluator(
                plan.models, grader, recipe.seeds, recipe.device, recipe.probes, plan.oracle_limits, store.stop_early
            )
            distributed.on_main(partial(_set_outdated_probes_aside, evaluator, first_rewards))
            finished = evaluator.run()
            distributed.on_main(partial(_write_results, store, finished, plan))
            return ResultsDict.read(store.folder)


def _first_rewards(store: Store, grader: Grader) -> dict[str, Any]:
    def last_rewards() -> Any:
        return Grader(load_comparison(store.folder / RECIPE).rewards).rewards

    return migrations.first_rewards(store.card, last_rewards, grader.rewards)


def _check_can_run(plan: ComparisonPlan, grader: Grader) -> None:
    """Raise unless some model has a cell and the tasks can be graded. Warn of whatever is left out."""
    failures = [f"{spec.config.title}: {error}" for spec in plan.models for error in spec.errors]
    if not any(spec.cells for spec in plan.models):
        raise InputError("\n".join(["No backbone can be run.", *failures]))
    for failure in failures:
        log.warning("Left out %s", failure)
    for env in plan.envs:
        distributed.on_each(partial(require_sandbox, env.tasks))
        distributed.on_each(partial(check_signal, env.tasks, grader))


def _set_outdated_probes_aside(evaluator: Evaluator, first_rewards: dict[str, Any]) -> None:
    """Rename saved probes whose reward map can't be graded with the present rewards, so that they are made again."""
    for spec in evaluator.models:
        for path in filter(Path.exists, evaluator.probe_files(spec)):
            if migrations.has_outdated_map(read_lines(path)[0], first_rewards, evaluator.grader.rewards):
                path.rename(free_names([path], "earlier")[path])


def _write_results(store: Store, evaluator: Evaluator, plan: ComparisonPlan) -> None:
    folder = store.folder
    local_models = (config for config in plan.recipe.backbones if not config.endpoint)
    overlap = unchecked(local_models, (policy.folder for policy in plan.policies))
    if (folder / RESULTS).exists() and not load_results(folder).has_current_statistics:
        keep_earlier(folder / RESULTS, folder / ROLLOUTS, folder / PROBES)
    write_versioned(folder / PROBES, "results", {"probes": evaluator.probe_results()})
    collect_results(evaluator, folder, overlap).save(folder)
    write_report(folder)

"""The functions behind `train`, `train-backbone` and `measure`. Each makes a plan, and then follows it."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from anchordlm.backbones.settings import SCRATCH
from anchordlm.plan import plan_backbone_training, plan_measures, plan_training
from anchordlm.plan.stages import BACKBONE
from anchordlm.recipes.loading import Source, load_recipe
from anchordlm.recipes.schema import Recipe, with_changes
from anchordlm.report.notebook import ResultsDict
from anchordlm.report.page import write_report
from anchordlm.store.results import SeedGroup, is_finished, provenance, regrade_run
from anchordlm.store.run import RunStore
from anchordlm.utils import distributed, own_modules
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log
from anchordlm.utils.storage import REPORT, RESULTS
from anchordlm.workflows.acot import train_reasoners
from anchordlm.workflows.runner import StageRunner
from anchordlm.workflows.tracking import Trackers


@own_modules.frozen()
def train(recipe: Source, out: str | Path) -> dict[str, Any]:
    """Train an anchor policy, compare it with the other arms, and write the report.

    A `finetune` section trains the backbone first. An `alongside` section trains it between rounds of GRPO. With
    `seeds`, each seed is a whole run in `out/seed-N`, and the results in `out` pool them.

    A second call with the same arguments resumes the run. To extend a finished run, raise `grpo.steps`. If you change a
    finished run's `rewards`, its saved rollouts are graded again.

    Trackers in `logging.report_to` get the training curves. TensorBoard and W&B also get the evaluation, under names
    such as `eval/test/policy/success_rate`. It is sent again only if it changes. Each seed is logged as a separate run,
    and the pooled results as one more. If you have opened a W&B run, it is used and left open.

    Args:
        recipe: A recipe from `load_recipe`, or the name, path or dict that it takes.
        out: The run's folder. It must be new, empty, or this same run's.

    Returns:
        What results.json holds, as a dict that a notebook shows as a table. `load_results(out)` gives it with types.

    Raises:
        InputError: The recipe or its tasks can't be used, or `out` holds another run.

    Examples:
        >>> rows = train(load_recipe("quickstart"), "runs/quickstart")["rows"]
    """
    recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe)
    if recipe.policy is None:
        raise InputError(
            "The recipe has no policy section. Add policy.kind=scorer or a policy.model, or use train-backbone."
        )
    distributed.start(recipe.device)
    if recipe.seeds:
        _train_each_seed(recipe, SeedGroup(Path(out), recipe.seeds))
    else:
        _train(recipe, RunStore(out))
    return ResultsDict.read(Path(out))


def _train(recipe: Recipe, store: RunStore, is_seed: bool = False) -> None:
    plan = plan_training(store.resumed(recipe))
    plan.try_rewards()
    trackers = Trackers(recipe.logging.report_to, store.folder, is_seed)
    with store.open_run(plan), ExitStack() as held:
        runner = StageRunner(plan, store)
        if distributed.on_main(partial(is_finished, store, plan), share=True):
            distributed.on_main(partial(regrade_run, store, plan))
            runner.update_measures()
        else:
            distributed.on_main(partial((store.folder / REPORT).unlink, missing_ok=True))
            facts = distributed.on_main(partial(provenance, store, plan), share=True) | plan.overlap_unchecked()
            held.enter_context(trackers.training())
            runner.run(plan.stages)
            runner.evaluate(facts)
        if not store.has(REPORT):
            distributed.on_main(partial(write_report, store.folder))
        distributed.on_main(partial(trackers.send_results, plan.stages))


def _train_each_seed(recipe: Recipe, group: SeedGroup) -> None:
    recipes = {seed: with_changes(recipe, {"seed": seed, "seeds": None}) for seed in group.runs}
    finished = [seed for seed, store in group.runs.items() if store.has(RESULTS)]
    if 0 < len(finished) < len(recipes):
        plan = plan_training(group.runs[finished[0]].resumed(recipes[finished[0]]))
        distributed.on_main(partial(group.check_same_rewards, finished, plan))
    # Runs that have begun go first, so that they refuse another recipe before a new folder is made.
    for seed, store in sorted(group.runs.items(), key=lambda item: item[1].card is None):
        log.info("Seed %d, in %s.", seed, store.folder)
        _train(recipes[seed], store, is_seed=True)
    distributed.on_main(group.pool)
    distributed.on_main(partial(write_report, group.folder))
    distributed.on_main(Trackers(recipe.logging.report_to, group.folder).send_results)


@own_modules.frozen()
def train_backbone(recipe: Source, out: str | Path) -> Path:
    """Train a backbone, with no policy. A second call with the same arguments resumes the run.

    A `finetune` section trains it on examples, and a `reinforce` section then trains it on the rewards. With a
    `measures` section, its scores on held-out data are written to measures.json. An `acot` section (anchored chain of
    thought) trains no diffusion LM. It trains a left-to-right model by each of several methods, and compares them in
    `out/comparison`.

    Args:
        recipe: As for `train`, with a `finetune`, `reinforce` or `acot` section.
        out: The run's folder. It must be new, empty, or this same run's.

    Returns:
        The trained backbone's folder, for `load_backbone`. With `acot`, the folder holds a left-to-right model.

    Raises:
        InputError: The recipe has none of those sections, has `seeds` or `alongside`, or can't be used.

    Examples:
        >>> backbone = load_backbone(train_backbone(load_recipe("ancoder_cpu"), "runs/ancoder"))
    """
    recipe = recipe if isinstance(recipe, Recipe) else load_recipe(recipe)
    if recipe.seeds:
        raise InputError("Only `train` takes several seeds. Run train-backbone once for each, with seed=N.")
    if not (recipe.tunings or recipe.acot):
        raise InputError(
            "The recipe has no finetune or reinforce section. Add one, for example with finetune.steps=1000."
        )
    if recipe.alongside:
        raise InputError("alongside trains a policy too. Use `train`, or set alongside=null.")
    distributed.start(recipe.device)
    store = RunStore(out)
    if recipe.acot:
        return train_reasoners(store.resumed(recipe), store)
    plan = plan_backbone_training(store.resumed(recipe))
    if recipe.reinforce:
        plan.try_rewards()
    with store.open_run(plan):
        runner = StageRunner(plan, store)
        runner.run(plan.stages)
        runner.update_measures()
    return runner.folder / BACKBONE


@own_modules.frozen()
def measure(recipe: Recipe) -> dict[str, Any]:
    """Return the held-out measures of `backbone.model` as it is."""
    if recipe.backbone.model == SCRATCH:
        raise InputError("Name a trained backbone to measure, as in backbone.model=runs/tiny/backbone.")
    distributed.start(recipe.device)
    plan = plan_measures(recipe)
    assert plan.measurer is not None
    return plan.measurer.run(plan.load_engine())

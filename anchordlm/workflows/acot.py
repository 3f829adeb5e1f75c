"""Anchored chain of thought: train a left-to-right reasoner by each method, and compare them on held-out tasks."""

from dataclasses import replace
from pathlib import Path

from anchordlm.plan import BasePlan, checks, read_inputs, with_shared_batches
from anchordlm.plan.reward_checks import check_signal
from anchordlm.recipes.comparison import Comparison
from anchordlm.recipes.schema import Recipe
from anchordlm.store.run import RunStore
from anchordlm.training.acot import ChainDataset, chain_datasets
from anchordlm.utils.storage import COMPARISON
from anchordlm.utils.validation import validate
from anchordlm.workflows.compare import compare


def train_reasoners(recipe: Recipe, store: RunStore) -> Path:
    """Train and compare a model for each of `acot.methods`, and return the first one's folder."""
    plan, datasets = plan_reasoners(read_inputs(recipe))
    check_signal(plan.splits.train, plan.grader)
    with store.open_run(plan):
        folder = store.folder.resolve()
        models = {each.method: each.train(plan.stage_run("acot", folder / each.method)) for each in datasets}
        compare(_comparison(plan.recipe, models), store.folder / COMPARISON)
    return next(iter(models.values()))


def plan_reasoners(inputs: BasePlan) -> tuple[BasePlan, list[ChainDataset]]:
    """Check an `acot` recipe without loading weights. Return its plan, and each method's training examples."""
    recipe, splits = with_shared_batches(inputs.recipe, ["acot"]), inputs.splits
    assert recipe.acot is not None
    checks.check_trackers(recipe.logging.report_to)
    checks.require_split(splits, "train", "to train on")
    checks.require_split(splits, recipe.evaluation.split, "to evaluate on")
    backbone, held_out = recipe.backbone, getattr(splits, recipe.evaluation.split)
    methods = chain_datasets(
        recipe.acot, backbone.model, backbone.size, splits.train, held_out, recipe.decoding.length, recipe.seed
    )
    return replace(inputs, recipe=recipe), methods


def _comparison(recipe: Recipe, models: dict[str, Path]) -> Comparison:
    """Return the recipe that compares the trained models, as left-to-right baselines."""
    env = recipe.evaluation.env or recipe.env
    assert env is not None
    engine = {"engine": "transformers", "dtype": recipe.backbone.dtype, "batch_size": recipe.backbone.batch_size}
    settings = {
        "seeds": [recipe.seed],
        "device": recipe.device,
        "envs": [env.model_dump()],
        "backbones": [{"model": str(model), "label": method, **engine} for method, model in models.items()],
        "arms": ["none"],
        "decoding": recipe.decoding.model_dump(exclude_unset=True),
        "rewards": [reward.model_dump() for reward in recipe.rewards],
        "evaluation": recipe.evaluation.model_dump(include={"split", "tasks", "overlap"}),
    }
    return validate(Comparison, settings)

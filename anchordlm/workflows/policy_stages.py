"""The policy's two stages. Each leaves a folder when it is done, and is then skipped."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from anchordlm.core.task import Task
from anchordlm.policy.policy import load_policy
from anchordlm.recipes.schema import Recipe
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.training.policy_grpo import train_grpo
from anchordlm.training.warm_start import warm_start
from anchordlm.utils import distributed


def warmed_policy(recipe: Recipe, engine: RolloutEngine, tasks: Sequence[Task], folder: Path) -> Path:
    if not distributed.exists(destination := folder / "warm_start"):
        distributed.on_main(partial(warm_start(recipe, engine, tasks, folder).save, destination))
    return destination


def trained_policy(recipe: Recipe, engine: RolloutEngine, tasks: Sequence[Task], start: Path, folder: Path) -> Path:
    """With no GRPO steps it is `start`, given over to this backbone."""
    if not distributed.exists(destination := folder / "policy"):
        policy = load_policy(start, engine.backbone.device, trainable=True)
        backbone = {"backbone": engine.backbone.name, "backbone_revision": engine.backbone.revision}
        policy.card = policy.card.model_copy(update={**backbone, "backbone_options": recipe.backbone.options})
        if recipe.grpo.steps:
            train_grpo(recipe, engine, policy, tasks, folder)
        distributed.on_main(partial(policy.save, destination))
    return destination

"""The policy's two stages. Each leaves a folder when it is done, and is then skipped."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from anchordlm import parallel
from anchordlm.policy.grpo import train_grpo
from anchordlm.policy.policy import load_policy
from anchordlm.policy.warm_start import warm_start
from anchordlm.recipes.schema import Recipe
from anchordlm.rollouts import Road
from anchordlm.task import Task


def warmed_policy(recipe: Recipe, road: Road, tasks: Sequence[Task], folder: Path) -> Path:
    if not parallel.exists(destination := folder / "warm_start"):
        parallel.on_main(partial(warm_start(recipe, road, tasks, folder).save, destination))
    return destination


def trained_policy(recipe: Recipe, road: Road, tasks: Sequence[Task], start: Path, folder: Path) -> Path:
    """With no GRPO steps it is `start`, given over to this backbone."""
    if not parallel.exists(destination := folder / "policy"):
        policy = load_policy(start, road.backbone.device, trainable=True)
        backbone = {"backbone": road.backbone.name, "backbone_revision": road.backbone.revision}
        policy.card = policy.card.model_copy(update={**backbone, "backbone_options": recipe.backbone.options})
        if recipe.grpo.steps:
            train_grpo(recipe, road, policy, tasks, folder)
        parallel.on_main(partial(policy.save, destination))
    return destination

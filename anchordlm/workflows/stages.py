from dataclasses import replace
from typing import Any

from anchordlm.core.limits import AnchorLimits
from anchordlm.rollouts.engine import load_engine
from anchordlm.training.stages import StageRun


def stage_run(recipe: Any, name: str, folder: Any) -> StageRun[Any]:  # TEMPORARY: use Plan.stage_run
    return StageRun(name, getattr(recipe, name), folder, recipe.seed, recipe.device, recipe.logging)


def open_engine(recipe: Any, grader: Any, memo: Any = None) -> Any:  # TEMPORARY: use Plan.load_engine
    limits = recipe.policy.limits if recipe.policy else AnchorLimits()
    engine = replace(load_engine(recipe.backbone, recipe.device, recipe.decoding, grader), limits=limits)
    if memo:
        engine.keep_memo_in(memo)
    return engine

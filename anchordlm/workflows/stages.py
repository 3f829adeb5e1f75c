"""A recipe's stages, each handed its own settings. A finished stage leaves a folder or file, and is then skipped."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.description import Description
from anchordlm.core.limits import AnchorLimits
from anchordlm.core.task import Splits, Task
from anchordlm.core.templates import Template
from anchordlm.evaluation.arms import find_arms
from anchordlm.evaluation.cells import grade_again
from anchordlm.evaluation.evaluator import Evaluator
from anchordlm.evaluation.gathering import gather
from anchordlm.evaluation.settings import Entry, Evaluation
from anchordlm.evaluation.specs import Cell, EnvSpec, ModelSpec, PolicySpec, prompt_template, runnable_arms, sample
from anchordlm.policy.card import read_policy_card
from anchordlm.policy.policy import load_policy
from anchordlm.recipes.schema import Recipe
from anchordlm.rewards.grader import Grader
from anchordlm.rollouts.engine import RolloutEngine, load_engine
from anchordlm.training.policy_grpo import train_grpo
from anchordlm.training.scorer_grpo import start_scorer, train_scorer
from anchordlm.training.stages import StageRun
from anchordlm.training.validation import Validation, summary
from anchordlm.training.warm_start import warm_start
from anchordlm.utils import distributed
from anchordlm.utils.devices import dtype_name
from anchordlm.utils.storage import EVALUATION, write_versioned
from anchordlm.workflows.runs import stops_early

SUCCESSES = "checkpoints/successes"  # rollouts that the backbone goes on to learn from
MEMO = "checkpoints/memo"  # remembered rollouts, until the run is finished


def stage_run(recipe: Recipe, name: str, folder: Path) -> StageRun[Any]:
    return StageRun(name, getattr(recipe, name), folder, recipe.seed, recipe.device, recipe.logging)


def open_engine(recipe: Recipe, grader: Grader, memo: Path | None = None) -> RolloutEngine:
    engine = replace(load_engine(recipe.backbone, recipe.device, recipe.decoding, grader), limits=_limits(recipe))
    if memo:
        engine.keep_memo_in(memo)
    return engine


def engine_around(recipe: Recipe, grader: Grader, backbone: Backbone) -> RolloutEngine:
    return RolloutEngine(backbone, recipe.decoding, grader, recipe.backbone.batch_size, _limits(recipe))


def _limits(recipe: Recipe) -> AnchorLimits:
    return recipe.policy.limits if recipe.policy else AnchorLimits()


def backbone_card(recipe: Recipe, checkpoint: Description) -> dict[str, Any]:
    """What a backbone that is trained from `checkpoint` records."""
    decoding = {**checkpoint.decoding.model_dump(exclude_defaults=True), "length": recipe.decoding.length}
    return {"started_from": recipe.backbone.model, "decoding": decoding}


def warmed_policy(recipe: Recipe, engine: RolloutEngine, tasks: Sequence[Task], folder: Path) -> Path:
    assert recipe.policy is not None
    if distributed.exists(destination := folder / "warm_start"):
        return destination
    if recipe.policy.start:
        policy = load_policy(recipe.policy.start, engine.backbone.device, backbone=engine.backbone)
        changes = {"decoding": engine.decoding, "limits": recipe.policy.limits}
        policy.card = policy.card.for_backbone(engine.backbone).model_copy(update=changes)
    else:
        stage = stage_run(recipe, "warm_start", folder)
        policy = warm_start(stage, recipe.policy, engine, tasks, recipe.anchortree.decay)
        policy.training_tasks.add(tasks)
        if recipe.policy.is_scorer:
            start_scorer(stage, engine, policy, tasks)
    distributed.on_main(partial(policy.save, destination))
    return destination


def trained_policy(recipe: Recipe, engine: RolloutEngine, splits: Splits, start: Path, folder: Path) -> Path:
    """If `grpo.steps=0`, copy the policy `start` and record the current backbone."""
    if not distributed.exists(destination := folder / "policy"):
        policy = load_policy(start, engine.backbone.device, backbone=engine.backbone, trainable=True)
        policy.card = policy.card.for_backbone(engine.backbone)
        policy.training_tasks.add(splits.train)
        policy.training_tasks.add(splits.validation, "validation")
        if not recipe.grpo.steps:
            distributed.on_main(partial(policy.save, destination))
            return destination
        stage, successes = stage_run(recipe, "grpo", folder), folder / SUCCESSES if recipe.alongside else None
        engine = replace(engine, limits=policy.card.limits)
        validation = Validation(stage, engine, policy, sample(splits.validation, recipe.grpo.validation_tasks))
        (train_scorer if policy.scorer else train_grpo)(stage, engine, policy, splits.train, validation, successes)
        validation.hand_over(destination)
    return destination


def policy_cells(
    settings: Evaluation,
    engine: RolloutEngine,
    splits: Splits,
    policy: Path,
    saves: Path,
    templates: dict[str, Template] | None = None,
) -> list[Cell]:
    """A run holds one recipe, so its cells go by their arms' names alone."""
    env, spec = EnvSpec("", splits, settings), PolicySpec(None, policy, read_policy_card(policy))
    cell = partial(
        Cell, decoding=engine.decoding, limits=spec.card.limits, path=lambda cell, _: saves / f"{cell.arm.name}.jsonl"
    )
    arms = runnable_arms(find_arms(settings.arms, templates), env, [spec], "arms" in settings.model_fields_set)
    return [cell(env, arm, used) for arm, used in arms]


def evaluate(
    recipe: Recipe, engine: RolloutEngine, splits: Splits, policy: Path, folder: Path, more: dict[str, Any]
) -> None:
    """Write a run's results: a comparison of one backbone, with `more` at the top level."""
    assert engine.grader is not None
    backbone = engine.backbone
    cells = policy_cells(recipe.evaluation, engine, splits, policy, folder / EVALUATION, recipe.templates)
    entry = Entry(**recipe.backbone.model_dump(), label=backbone.name)
    spec = ModelSpec(entry, prompt_template(backbone.tokenizer), cells=cells)
    evaluator = Evaluator([spec], engine.grader, [recipe.seed], stop_early=stops_early(folder, "run"))
    for cell in sorted(cells, key=lambda cell: cell.turn):
        grade_again(cell, recipe.seed, engine.grader)
        evaluator.fill(engine, cell, recipe.seed)
    facts: dict[str, Any] = {
        "seed": recipe.seed,
        "backbone_revision": backbone.revision,
        "device": str(backbone.device),
        "dtype": dtype_name(backbone.dtype),
        "backbone_options": recipe.backbone.options,
        "decoding": engine.decoding.model_dump(),
        "unseen_constraints": sorted(_constraint_kinds(cells[0].env.tasks) - _constraint_kinds(splits.train)),
    }
    if (validation := summary(folder))["points"]:
        facts["validation"] = validation
    distributed.on_main(
        lambda: write_versioned(
            folder / "results.json", "results", facts | gather(evaluator, folder, export_samples=False) | more
        )
    )


def _constraint_kinds(tasks: Iterable[Task]) -> set[str]:
    return {constraint.kind for task in tasks for constraint in task.constraints}

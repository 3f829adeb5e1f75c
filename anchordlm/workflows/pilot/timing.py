"""Time a causal LM's warm start and GRPO, by running the real trainers for a while."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, NamedTuple

from transformers import TrainerCallback

from anchordlm.core.task import Task
from anchordlm.policy.policy import Policy, load_policy
from anchordlm.recipes.schema import Recipe
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.training.policy_grpo import train_grpo
from anchordlm.training.validation import Validation
from anchordlm.training.warm_start import warm_start
from anchordlm.utils.storage import read_lines
from anchordlm.workflows.stages import stage_run

_MOST_STEPS_TIMED = 2000
_FEW_TASKS = 16


class PolicyTimes(NamedTuple):
    """In seconds."""

    setting_up: float = 0.0
    warm_start_step: float = 0.0
    grpo_step: float = 0.0
    proposal: float = 0.0
    proposal_flops: float = 0.0
    invalid_share: float = 0.0  # of the proposals in those steps; a group's invalid ones share one rollout


class Stopwatch(TrainerCallback):
    """It ends training once its time is over, and saves nothing."""

    def __init__(self, seconds: float) -> None:
        self.deadline, self.marks = perf_counter() + seconds, list[float]()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.marks.append(perf_counter())

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.marks.append(perf_counter())
        control.should_save = False
        control.should_training_stop |= self.marks[-1] > self.deadline or len(self.marks) > _MOST_STEPS_TIMED

    @property
    def step(self) -> float:
        return median(later - earlier for earlier, later in pairwise(self.marks)) if self.marks else 0.0

    @property
    def total(self) -> float:
        return self.marks[-1] - self.marks[0] if self.marks else 0.0


def time_policy(recipe: Recipe, engine: RolloutEngine, tasks: Sequence[Task], seconds: float, out: Path) -> PolicyTimes:
    """The searches that come before the warm start are left out: they are rollouts, whose cost is known."""
    assert recipe.policy is not None
    if not any(task.solutions for task in tasks):  # each would need a draft
        tasks = tasks[:_FEW_TASKS]
    changes = {
        "warm_start": recipe.warm_start.model_copy(update={"search_tasks": 0, "source": "references"}),
        "grpo": recipe.grpo.model_copy(update={"validate_every": 0}),
        "logging": recipe.logging.model_copy(update={"report_to": []}),
    }
    settings, brief, start = recipe.policy, recipe.model_copy(update=changes), perf_counter()
    with TemporaryDirectory(dir=out) as name:
        folder, warming = Path(name), Stopwatch(seconds / 2)
        policy: Policy
        if settings.start:
            policy = load_policy(settings.start, engine.backbone.device, trainable=True, backbone=engine.backbone)
        else:
            stage = replace(stage_run(brief, "warm_start", folder), callbacks=[warming])
            policy = warm_start(stage, settings, engine, tasks, recipe.anchortree.decay)
        if settings.is_scorer:
            return PolicyTimes(perf_counter() - start - warming.total, warming.step)
        learning, valid = Stopwatch(seconds / 2), [1.0]
        if recipe.grpo.steps:
            every_step = brief.logging.model_copy(update={"every": 1})
            stage = replace(stage_run(brief, "grpo", folder), callbacks=[learning], logging=every_step)
            train_grpo(stage, engine, policy, tasks, Validation(stage, engine, policy, []))
            valid = [line["anchors/valid"] for line in read_lines(folder / "metrics.jsonl") if "anchors/valid" in line]
        setting_up, start = perf_counter() - start - warming.total - learning.total, perf_counter()
        proposals = policy.proposals(engine.backbone, tasks[:_FEW_TASKS], engine.decoding)
        proposal, flops = (perf_counter() - start) / len(proposals), fmean(proposal.flops for proposal in proposals)
    return PolicyTimes(setting_up, warming.step, learning.step, proposal, flops, 1 - fmean(valid))

"""A frozen backbone inside a reward for TRL's GRPOTrainer."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

from anchordlm.core.task import Task
from anchordlm.policy.format import REASONS, Proposal
from anchordlm.policy.policy import Policy
from anchordlm.rewards.grader import Grade
from anchordlm.rollouts.engine import RolloutBatch, RolloutEngine
from anchordlm.utils import distributed
from anchordlm.utils.seeds import derive_seed


class AnchorReward:
    """Read each proposal, denoise around it, and grade the result. It keeps no state that a resume would lose."""

    def __init__(
        self, engine: RolloutEngine, policy: Policy, tasks: Sequence[Task], invalid_penalty: float, seed: int
    ) -> None:
        self.__name__ = "AnchorReward"  # TRL logs it by this name
        self.engine, self.kind = replace(engine, limits=policy.card.limits), policy.kind
        self.tasks, self.invalid_penalty, self.seed = {task.task_id: task for task in tasks}, invalid_penalty, seed

    def __call__(
        self,
        completions: list[str],
        task_id: list[str],
        trainer_state: Any = None,
        log_metric: Callable[[str, float], None] | None = None,
        **_: Any,
    ) -> list[float | None]:
        tasks = [self.tasks[name] for name in task_id]
        if (batch := self.roll_out(tasks, completions, trainer_state.global_step if trainer_state else 0)) is None:
            return [0.0] * len(tasks)
        outcomes = list(zip(task_id, batch.proposals, batch.grades, strict=True))
        if log_metric:  # a group may be split between processes, so each reports on the whole batch
            everyones = [outcome for part in distributed.gather(outcomes) for outcome in part]
            times = {f"time/{stage}": seconds for stage, seconds in batch.seconds.items()}
            for name, value in (batch_metrics(*zip(*everyones, strict=True)) | times).items():
                log_metric(name, value)
        return [
            None if grade.reward is None else grade.reward - self.invalid_penalty * bool(proposal.invalid)
            for _, proposal, grade in outcomes
        ]

    def roll_out(self, tasks: Sequence[Task], completions: Sequence[str], step: int) -> RolloutBatch | None:
        """A subclass returns None for a step that is to have no effect."""
        engine, shown = self.engine, self.engine.backbone.codec.prompts(tasks)
        # A group shares its denoising noise, so that its advantages measure the anchors alone.
        seeds = [derive_seed(self.seed, step, task.task_id) for task in tasks]
        batch = engine.run(
            tasks,
            seeds,
            lambda _: self.kind.read(engine.backbone, shown, completions, engine.decoding.length, engine.limits),
        )
        batch.seconds["denoise"] += batch.seconds.pop("propose")  # the policy's own sampling is TRL's
        return batch


def batch_metrics(groups: Sequence[str], proposals: Sequence[Proposal], grades: Sequence[Grade]) -> dict[str, float]:
    """docs/metrics.md explains each."""
    choices = defaultdict(set)
    for group, proposal in zip(groups, proposals, strict=True):
        choices[group].add(proposal.anchors)
    metrics = {
        "pass_rate": fmean(grade.passed for grade in grades),
        "success_rate": fmean(grade.success for grade in grades),
        "unscored": fmean(grade.reward is None for grade in grades),
        "anchors/valid": fmean(not proposal.invalid for proposal in proposals),
        "anchors/none": fmean(not proposal.invalid and not proposal.anchors for proposal in proposals),
        "anchors/distinct": fmean(map(len, choices.values())),
        "anchors/distinct_in_batch": float(len({proposal.anchors for proposal in proposals})),
        "anchors/share": fmean(grade.anchor_share for grade in grades),
        "anchors/holds_answer": fmean(bool(grade.anchor_holds_answer) for grade in grades),
        **{f"anchors/{reason}": fmean(proposal.invalid == reason for proposal in proposals) for reason in REASONS},
    }
    for name in grades[0].rewards:
        values = [value for grade in grades if (value := grade.rewards[name]) is not None]
        metrics[f"reward/{name}"] = fmean(values) if values else float("nan")
    return metrics

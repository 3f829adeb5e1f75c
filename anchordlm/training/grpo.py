"""What both of a policy's GRPO trainers share: the stage that they run, its rewards and its metrics."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from anchordlm.core.task import Task
from anchordlm.policy.proposals import REASONS, Proposal
from anchordlm.rewards.grader import Grade, verdict_rates
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.training.loop import StageRun, task_order
from anchordlm.training.settings import Grpo
from anchordlm.training.validation import Validation
from anchordlm.utils import distributed
from anchordlm.utils.storage import write_lines


def penalised_rewards(proposals: Sequence[Proposal], grades: Sequence[Grade], penalty: float) -> list[float | None]:
    """Return each rollout's reward, less the penalty if its proposal was invalid, or None if it has no reward."""
    return [
        grade.reward - penalty if proposal.invalid and grade.reward is not None else grade.reward
        for proposal, grade in zip(proposals, grades, strict=True)
    ]


def batch_metrics(groups: Sequence[str], proposals: Sequence[Proposal], grades: Sequence[Grade]) -> dict[str, float]:
    """Return the metrics of a batch of rollouts, given each one's task id. docs/metrics.md explains them."""
    choices = defaultdict(set)
    for group, proposal in zip(groups, proposals, strict=True):
        choices[group].add((proposal.anchors, proposal.length))
    metrics = {
        **verdict_rates(grades),
        "unscored": fmean(grade.reward is None for grade in grades),
        "anchors/valid": fmean(not proposal.invalid for proposal in proposals),
        "anchors/none": fmean(not proposal.invalid and not proposal.anchors for proposal in proposals),
        "anchors/distinct": fmean(map(len, choices.values())),
        "anchors/distinct_in_batch": float(len(set().union(*choices.values()))),
        "anchors/share": fmean(grade.anchor_share for grade in grades),
        "anchors/holds_answer": fmean(bool(grade.anchor_holds_answer) for grade in grades),
        **{f"anchors/{reason}": fmean(proposal.invalid == reason for proposal in proposals) for reason in REASONS},
    }
    rewards = {f"reward/{name}": mean for name, mean in _means_by_name(each.rewards for each in grades).items()}
    return _means_by_name(grade.extras for grade in grades) | metrics | rewards


def by_name(rows: Iterable[Mapping[str, Any] | None]) -> dict[str, list[Any]]:
    columns = defaultdict(list)
    for row in rows:
        for name, value in (row or {}).items():
            if value is not None:
                columns[name].append(value)
    return columns


def _means_by_name(rows: Iterable[Mapping[str, Any] | None]) -> dict[str, float]:
    """Return the mean of each name that holds only numbers. A name with no value is left out."""
    return {
        name: fmean(values)
        for name, values in by_name(rows).items()
        if all(isinstance(value, int | float) for value in values)
    }


@dataclass(frozen=True)
class GrpoRun:
    """One stage of GRPO on a loaded policy, for either of the trainers that can run it."""

    stage: StageRun[Grpo]
    engine: RolloutEngine
    policy: Any  # of the class that its trainer takes
    tasks: Sequence[Task]
    validation: Validation
    successes: Path | None = None  # a folder for the rollouts that succeed

    def task_order(self) -> list[int]:
        """Return the index of each group's task, for all the steps."""
        settings = self.stage.settings
        return task_order(len(self.tasks), settings.steps * settings.batch_size // settings.group_size, self.stage.seed)

    def keep_successes(self, step: int, outcomes: Iterable[tuple[Task, str, Grade]]) -> None:
        """Save every process's successful rollouts. Each step has its own file, which a repeat of it replaces."""
        if folder := self.successes:
            ours = [{"task_id": task.task_id, "text": text} for task, text, grade in outcomes if grade.success]
            lines = [line for part in distributed.gather(ours) for line in part]
            distributed.on_main(lambda: write_lines(folder / f"{step}.jsonl", lines))

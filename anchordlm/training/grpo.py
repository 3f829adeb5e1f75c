"""The numbers in the training logs.

Each line of metrics.jsonl has `stage`, `step`, `loss`, `grad_norm`, `learning_rate` and the means since the line
before. Trackers get the same names.

**GRPO on a policy.** The loss stays near 0 and says little, so watch these instead. Other names are TRL's own.

- `reward`: the weighted sum of the rewards, minus the penalty for invalid proposals. It should rise.
- `reward/NAME`: one reward, unweighted. If a shaping reward rises alone, the policy is exploiting it.
- `pass_rate`, `success_rate`: the share of rollouts that pass their tests, and that also meet their constraints.
- `validation/success_rate`, `validation/reward`: the greedy policy on validation tasks, saved in validation.jsonl. If
  they fall while `reward` rises, the policy is overfitting.
- `anchors/valid`: the share of valid proposals. If a writer starts below 0.9, lengthen its warm start.
- `anchors/malformed`, `too_many`, `too_long`, `out_of_range`, `overlapping`, `barred`, `wrong_length`: the share that
  is invalid for each reason.
- `anchors/none`: the share of proposals with no anchor. If it nears 1, anchors aren't helping.
- `anchors/share`, `anchors/holds_answer`: the share of the output that anchors supplied, and how often one holds the
  final answer. If these rise with the reward, the policy is writing the answer itself.
- `anchors/distinct`: the number of different proposals for one task. Near 1, exploration has ended.
- `anchors/distinct_in_batch`: the same for the whole batch. Near 1, the policy ignores the task.
- `entropy`: the policy's entropy in nats. If it falls fast, set `grpo.beta` or lower the learning rate.
- `kl`: the KL divergence from the starting policy.
- `frac_reward_zero_std` (`flat` on the console): the share of groups with equal rewards, which teach nothing. If it is
  high, the tasks are too easy or too hard, or the policy has collapsed.
- `unscored`: the share of rollouts with no reward, as after a grader fault. It should be 0.
- `time/propose`, `denoise`, `rewards`, `update`: the seconds for each part of a writer's or guesser's step.

**Supervised stages.** In the warm start and `acot`, `loss` is the next-token cross-entropy. `finetune` logs its terms:

- `bound`: an upper bound on the negative log-likelihood, in nats for each canvas token.
- `anchor_loss`: the cross-entropy weighted by the anchor labels, before `finetune.anchor_weight` scales it.
- `weight_loss`: the mean squared error of the predicted anchor weights.
- `denoising_loss`, `encoder_loss`: the cross-entropies of DiffusionGemma's decoder and encoder.

**`reinforce`** logs `reward`, `pass_rate`, `success_rate`, `unscored`, `frac_reward_zero_std` and `kl` for the
backbone. `clipped` is the share of tokens whose probability ratio is out of bounds. With `espo` it counts rollouts.
"""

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
    """Return the metrics of a batch of rollouts, given each one's task id."""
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

"""GRPO for a policy that samples its own choices, such as a scorer, a composer or a reviser."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import TrainingArguments

from anchordlm.core.task import Task
from anchordlm.policy.proposals import Proposal
from anchordlm.rewards.grader import Grade
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.rollouts.ranking import known_mean
from anchordlm.training.estimators import advantages
from anchordlm.training.grpo import GrpoRun, batch_metrics, penalised_rewards
from anchordlm.training.loop import Examples, MetricsTrainer, on_one_device
from anchordlm.utils import distributed
from anchordlm.utils.digests import derive_seed
from anchordlm.utils.errors import RewardError


class OnPolicyGrpo(MetricsTrainer):
    """GRPO in which each batch is used once, so that the loss is the plain policy gradient and nothing is clipped.

    Every process computes the whole update, which is cheap. Only the rollouts are shared out. Trainer's own batches
    are empty, and only count the steps.
    """

    def __init__(self, run: GrpoRun) -> None:
        self.run, self.tasks = run, [run.tasks[index] for index in run.task_order()]
        self.sample = run.policy.sampler(run.engine.context, self.tasks)
        arguments = run.stage.arguments(None)
        arguments.update(gradient_accumulation_steps=1, per_device_train_batch_size=1)
        super().__init__(
            run.policy.network,
            on_one_device(TrainingArguments(**arguments)),
            data_collator=lambda _: {"unused": torch.zeros(1)},
            train_dataset=Examples(lambda _: {}, run.stage.settings),
        )

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Average the gradients over the processes. The policy calls its network directly, so DDP doesn't.

        The gradients differ only by rounding, but that would be enough for the processes' weights to drift apart.
        """
        loss = super().training_step(model, *args, **kwargs)
        for weight in model.parameters():
            if weight.grad is not None:
                weight.grad = self.accelerator.reduce(weight.grad, "mean")
        return loss

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        run, step = self.run, self.state.global_step
        settings, seed = run.stage.settings, run.stage.seed
        groups = settings.batch_size // settings.group_size
        tasks = self.tasks[step * groups : (step + 1) * groups]
        rng = random.Random(derive_seed(seed, "choices", step))
        samples = self.sample(tasks, settings.group_size, settings.temperature, rng)
        rows = [task for task in tasks for _ in range(settings.group_size)]
        try:
            proposals, texts, grades = roll_out_proposals(
                run.engine.during(self.state), rows, samples.proposals, (seed, step)
            )
        except RewardError as error:
            run.validation.guard.stop_after_step(error, step)
            return 0 * samples.log_probs.sum().to(self.args.device)
        # Every process has all the rollouts, so only one hands them in.
        run.keep_successes(step, zip(rows, texts, grades, strict=True) if distributed.is_main() else [])
        rewards = penalised_rewards(proposals, grades, settings.invalid_penalty)
        by_group = torch.tensor([torch.nan if reward is None else reward for reward in rewards]).view(groups, -1)
        advantage = advantages(by_group, settings.scale_rewards)
        metrics = {
            "reward": known_mean(rewards),
            "kl": samples.kl.item(),
            "entropy": samples.entropy,
            "frac_reward_zero_std": (advantage.abs() < 1e-6).all(1).float().mean().item(),
        }
        self.note(**batch_metrics([task.task_id for task in rows], proposals, grades) | metrics)
        loss = settings.beta * samples.kl - (advantage.to(samples.log_probs.device) * samples.log_probs).mean()
        return loss.to(self.args.device)  # Trainer needs it there, and a policy may choose on the CPU

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Add the notes to every line, so that the run's summary has those of any steps after the last logged loss."""
        super().log(logs | self.pop_means(), start_time)


def roll_out_proposals(
    engine: RolloutEngine, tasks: Sequence[Task], proposals: Sequence[Proposal], noise_key: Any
) -> tuple[Sequence[Proposal], Sequence[str], Sequence[Grade]]:
    """Share rollouts among the processes, and return all their proposals as pinned, their texts and their grades.

    The rollouts of one task share their noise, which is drawn from `noise_key`.
    """

    def run(pairs: Sequence[tuple[Task, Proposal]]) -> list[tuple[Proposal, str, Grade]]:
        seeds = [derive_seed(noise_key, task.task_id) for task, _ in pairs]
        batch = engine.run([task for task, _ in pairs], seeds, lambda _: [proposal for _, proposal in pairs])
        return list(zip(batch.proposals, (rollout.text for rollout in batch.rollouts), batch.grades, strict=True))

    pinned, texts, grades = zip(*distributed.share_out(run, list(zip(tasks, proposals, strict=True))), strict=True)
    return pinned, texts, grades

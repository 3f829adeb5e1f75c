"""GRPO for a scorer. A choice from a menu is one action, so a step is one on-policy update, and nothing is clipped."""

import random
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from transformers import Trainer, TrainingArguments, set_seed

from anchordlm.core.task import Task
from anchordlm.policy.format import Proposal
from anchordlm.policy.menu import Menu
from anchordlm.policy.policy import Policy
from anchordlm.policy.scorer import RULES, Scorer
from anchordlm.rewards.grader import Grade
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.rollouts.menus import saved_menus
from anchordlm.rollouts.ranking import known_mean, ranking, scored
from anchordlm.training.anchor_reward import batch_metrics, means_by_name
from anchordlm.training.halting import Halt
from anchordlm.training.settings import Grpo, WarmStart
from anchordlm.training.stages import Examples, StageRun, keep_successes, on_one_device, task_order
from anchordlm.training.validation import Validation
from anchordlm.utils import distributed
from anchordlm.utils.errors import InputError, RewardError
from anchordlm.utils.logging import log
from anchordlm.utils.seeds import derive_seed

Outcome = tuple[str, Grade]  # a rollout's text, and its grade
FITTED_TASKS = 256  # that a new scorer is scaled to, and that its first rule is chosen on


def start_scorer(stage: StageRun[WarmStart], engine: RolloutEngine, policy: Policy, tasks: Sequence[Task]) -> None:
    """Give the policy a scorer that follows the fixed rule with the highest reward on training tasks."""
    assert policy.card.scorer is not None
    tasks = random.Random(stage.seed).sample(tasks, min(len(tasks), FITTED_TASKS))
    menus = list(saved_menus(engine, policy, tasks).values())
    if all(len(menu.choices) == 1 for menu in menus):
        raise InputError(
            f"The menus of {len(menus)} training tasks hold only one choice each, so a scorer has nothing to learn. "
            "Add a source to policy.scorer.menu, such as `tokens`, or name a policy.model for `guesses`."
        )
    set_seed(stage.seed)
    policy.scorer = Scorer.fit(menus, policy.card.scorer)
    rules = {}
    for rule in RULES:
        outcomes = roll_out(engine, tasks, [policy.choose(menu, rule) for menu in menus], (stage.seed, "rules"))
        rules[rule] = scored(reward=[grade.reward for _, grade in outcomes])
    best = max(rules, key=lambda rule: ranking("reward")(rules[rule]))
    policy.scorer.start.fill_(RULES.index(best))
    reward = "unknown" if rules[best]["reward"] is None else f"{rules[best]['reward']:.3f}"
    log.info("The scorer starts from the rule %s, whose reward on training tasks is %s.", best, reward)


def roll_out(engine: RolloutEngine, tasks: Sequence[Task], choices: Sequence[Proposal], key: Any) -> list[Outcome]:
    """The processes share the work. A task's choices share their noise, which is drawn from `key`."""

    def run(pairs: Sequence[tuple[Task, Proposal]]) -> list[Outcome]:
        seeds = [derive_seed(key, task.task_id) for task, _ in pairs]
        batch = engine.run([task for task, _ in pairs], seeds, lambda _: [choice for _, choice in pairs])
        return [(rollout.text, grade) for rollout, grade in zip(batch.rollouts, batch.grades, strict=True)]

    return distributed.share_out(run, list(zip(tasks, choices, strict=True)))


def advantages(rewards: Tensor, scale: str) -> Tensor:
    """[group, sample], as TRL computes them. A reward that is NaN has no value, and its advantage is 0."""
    centred = rewards - rewards.nanmean(1, keepdim=True)
    if scale != "none":
        rows = rewards if scale == "group" else rewards.reshape(1, -1)
        squares = (rows - rows.nanmean(1, keepdim=True)).square().nansum(1, keepdim=True)
        centred = centred / ((squares / ((~rows.isnan()).sum(1, keepdim=True) - 1)).sqrt() + 1e-4)
    return centred.nan_to_num(0.0)


def train_scorer(
    stage: StageRun[Grpo],
    engine: RolloutEngine,
    policy: Policy,
    tasks: Sequence[Task],
    validation: Validation,
    successes: Path | None = None,
) -> None:
    """With `successes`, the rollouts that succeed are saved in that folder."""
    settings = stage.settings
    drawn = [
        tasks[at]
        for at in task_order(len(tasks), settings.steps * settings.batch_size // settings.group_size, stage.seed)
    ]
    menus = saved_menus(engine, policy, drawn)
    assert policy.scorer is not None
    validation.run(_ScorerTrainer(policy.scorer, stage, engine, drawn, menus, validation.halt, successes))


class _ScorerTrainer(Trainer):
    """Every process computes the whole update, which is cheap. Only the rollouts are shared out."""

    model: Scorer

    def __init__(
        self,
        scorer: Scorer,
        stage: StageRun[Grpo],
        engine: RolloutEngine,
        drawn: list[Task],
        menus: dict[Task, Menu],
        halt: Halt,
        successes: Path | None,
    ) -> None:
        """`drawn` holds each group's task, step by step. Trainer's own batches only count the steps."""
        arguments = stage.arguments(None)
        arguments.update(gradient_accumulation_steps=1, per_device_train_batch_size=1)
        super().__init__(
            scorer,
            on_one_device(TrainingArguments(**arguments)),
            data_collator=lambda _: {"unused": torch.zeros(1)},
            train_dataset=Examples(lambda _: {}, stage.settings),
        )
        self.stage, self.engine, self.drawn, self.menus = stage, engine, drawn, menus
        self.halt, self.successes = halt, successes
        self.notes: list[dict[str, float | None]] = []

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        settings, step = self.stage.settings, self.state.global_step
        groups = settings.batch_size // settings.group_size
        tasks = self.drawn[step * groups : (step + 1) * groups]
        menus = [self.menus[task] for task in tasks]
        log_probs = [(logits / settings.temperature).log_softmax(0) for logits in model(menus)]
        rng = random.Random(derive_seed(self.stage.seed, "choices", step))
        picks = [rng.choices(range(len(row)), row.exp().tolist(), k=settings.group_size) for row in log_probs]
        picked = torch.stack([row[indices] for row, indices in zip(log_probs, picks, strict=True)])
        rows = [task for task in tasks for _ in range(settings.group_size)]
        choices = [menu.choices[index] for menu, indices in zip(menus, picks, strict=True) for index in indices]
        try:
            outcomes = roll_out(self.engine.during(self.state), rows, choices, (self.stage.seed, step))
        except RewardError as error:
            self.halt.after(error, step)
            return 0 * picked.sum()
        if self.successes:
            keep_successes(
                self.successes,
                step,
                ((task, *outcome) for task, outcome in zip(rows, outcomes, strict=True) if distributed.is_main()),
            )
        grades = [grade for _, grade in outcomes]
        rewards = torch.tensor([torch.nan if grade.reward is None else grade.reward for grade in grades])
        gains = advantages(rewards.view(groups, -1), settings.scale_rewards)
        starts = ((self.model.rule_logits(menu) / settings.temperature).log_softmax(0) for menu in menus)
        divergence = torch.stack([row.exp() @ (row - start) for row, start in zip(log_probs, starts, strict=True)])
        self.notes.append(
            batch_metrics([task.task_id for task in rows], choices, grades)
            | {
                "reward": known_mean([grade.reward for grade in grades]),
                "kl": divergence.mean().item(),
                "entropy": fmean(-(row.exp() @ row).item() for row in log_probs),
                "frac_reward_zero_std": (gains.abs() < 1e-6).all(1).float().mean().item(),
            }
        )
        return settings.beta * divergence.mean() - (gains.to(picked.device) * picked).mean()

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Add the mean of each note since the last log, over the steps that have a value for it."""
        means, self.notes = means_by_name(self.notes), []
        super().log(logs | means, start_time)

"""GRPO through TRL's stock trainer. To TRL, the frozen backbone is just part of one reward."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from anchordlm.core.canvas import Rollout
from anchordlm.core.task import Task
from anchordlm.policy.format import (
    REASONS,
    Proposal,
    canvas_length,
    guessed_hole,
    read_guess,
    read_proposal,
    token_budget,
    unless_barred,
    write_prompt,
)
from anchordlm.policy.policy import Policy
from anchordlm.policy.rerank import choose
from anchordlm.recipes.schema import Recipe
from anchordlm.rewards.grader import Grade
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.training.halting import Halt
from anchordlm.training.settings import Vllm
from anchordlm.training.stages import StageRun, task_order
from anchordlm.utils import distributed
from anchordlm.utils.errors import RewardError
from anchordlm.utils.hub import context_limit
from anchordlm.utils.seeds import derive_seed
from anchordlm.utils.storage import write_lines

SUCCESSES = "checkpoints/successes"  # rollouts that the backbone goes on to learn from


def train_grpo(recipe: Recipe, engine: RolloutEngine, policy: Policy, tasks: Sequence[Task], folder: Path) -> None:
    settings = recipe.grpo
    shown, length, card = engine.backbone.codec.prompts(tasks), engine.decoding.length, policy.card
    prompts = [write_prompt(each, length, card.guesses) for each in shown]
    budget = max(token_budget(each, length, card.limits, card.guesses) for each in shown)
    rows = task_order(len(tasks), settings.steps * settings.batch_size // settings.group_size, recipe.seed)
    stage, clock = StageRun("grpo", recipe, folder), Clock()
    halt = Halt(stage.checkpoints)
    longest = max(map(len, policy.tokenizer(prompts)["input_ids"]))
    budget = min(budget, context_limit(policy.model.config, policy.tokenizer) - longest)
    config = GRPOConfig(
        **stage.arguments(),
        num_generations=settings.group_size,
        max_completion_length=budget,
        temperature=settings.temperature,
        beta=settings.beta,
        scale_rewards=settings.scale_rewards,
        disable_dropout=True,
        shuffle_dataset=False,
        activation_checkpointing=False,
        **_vllm_arguments(settings.vllm, longest + budget),
    )
    trainer = GRPOTrainer(
        policy.model,
        reward_funcs=AnchorReward(recipe, engine, tasks, clock, halt, folder, card.guesses),
        args=config,
        train_dataset=Dataset.from_dict({"prompt": [prompts[row] for row in rows], "task_index": rows}),
        processing_class=policy.tokenizer,
        optimizers=stage.optimizers(policy.model),
        callbacks=[clock, halt],
    )
    stage.run(trainer)


def _vllm_arguments(vllm: Vllm | None, context: int) -> dict[str, Any]:
    if vllm is None:
        return {}
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    colocated = {"vllm_gpu_memory_utilization": vllm.memory_share, "vllm_max_model_length": context}
    return {
        "use_vllm": True,
        "vllm_mode": vllm.mode,
        **({"vllm_server_base_url": vllm.url} if vllm.mode == "server" else colocated),
    }


class Clock(TrainerCallback):
    """Splits a step's time into its stages."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._mark = perf_counter()

    def lap(self, stage: str) -> None:
        now = perf_counter()
        self.seconds[stage], self._mark = now - self._mark, now

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._mark = perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.lap("update")


class AnchorReward:
    """Read each proposal, denoise around it, and grade the result. It keeps no state that a resume would lose."""

    def __init__(
        self,
        recipe: Recipe,
        engine: RolloutEngine,
        tasks: Sequence[Task],
        clock: Clock,
        halt: Halt,
        folder: Path,
        guesses: int = 0,
    ) -> None:
        assert recipe.policy is not None
        self.recipe, self.limits, self.engine, self.tasks = recipe, recipe.policy.limits, engine, tasks
        self.clock, self.halt, self.folder, self.guesses = clock, halt, folder, guesses

    def __call__(
        self,
        completions: list[str],
        task_index: list[int],
        trainer_state: Any,
        log_metric: Callable[[str, float], None],
        **_: Any,
    ) -> list[float | None]:
        self.clock.lap("propose")
        tasks = [self.tasks[index] for index in task_index]
        proposals = [
            unless_barred(*each, self.limits) for each in zip(tasks, self._read(tasks, completions), strict=True)
        ]
        # A group shares its denoising noise, so that its advantages measure the anchors alone.
        seeds = [derive_seed(self.recipe.seed, trainer_state.global_step, task.task_id) for task in tasks]
        rollouts = self.engine.denoise(tasks, [proposal.anchors for proposal in proposals], seeds)
        self.clock.lap("denoise")
        failure = None
        try:
            grades = self.engine.grade(tasks, rollouts)
        except RewardError as error:
            failure = error
        if failure := next(filter(None, [failure, *distributed.gather(failure)]), None):
            self.halt.after(failure, trainer_state.global_step)
            return [0.0] * len(tasks)
        self.clock.lap("rewards")
        if self.recipe.alongside:
            self._keep(tasks, rollouts, grades, trainer_state.global_step)

        times = {f"time/{stage}": seconds for stage, seconds in self.clock.seconds.items()}
        # A group may be split between processes, so each reports on the whole batch.
        everyones = [each for part in distributed.gather(list(zip(proposals, grades, strict=True))) for each in part]
        groups = [row // self.recipe.grpo.group_size for row in range(len(everyones))]
        for name, value in {**batch_metrics(groups, *zip(*everyones, strict=True)), **times}.items():
            log_metric(name, value)
        penalty = self.recipe.grpo.invalid_penalty
        return [
            None if grade.reward is None else grade.reward - penalty * bool(proposal.invalid)
            for proposal, grade in zip(proposals, grades, strict=True)
        ]

    def _read(self, tasks: Sequence[Task], texts: Sequence[str]) -> list[Proposal]:
        """A sampled guess is the only one for its rollout, and becomes anchors as a chosen one does."""
        backbone, length = self.engine.backbone, self.engine.decoding.length
        shown = backbone.codec.prompts(tasks)
        holes = {row: hole for row, each in enumerate(shown) if (hole := guessed_hole(each, length, self.guesses))}
        guesses = [{read_guess(hole, texts[row]) or "": 0.0} for row, hole in holes.items()]
        chosen = dict(zip(holes, choose(backbone, list(holes.values()), guesses, self.limits), strict=True))
        return [
            chosen.get(row) or read_proposal(text, backbone.codec, canvas_length(prompt, length), self.limits)
            for row, (prompt, text) in enumerate(zip(shown, texts, strict=True))
        ]

    def _keep(self, tasks: Sequence[Task], rollouts: Sequence[Rollout], grades: Sequence[Grade], step: int) -> None:
        """A file for each step, so that a step that is run again replaces its own."""
        ours = [
            {"task_id": task.task_id, "text": rollout.text}
            for task, rollout, grade in zip(tasks, rollouts, grades, strict=True)
            if grade.success
        ]
        lines = [line for part in distributed.gather(ours) for line in part]
        distributed.on_main(lambda: write_lines(self.folder / SUCCESSES / f"{step}.jsonl", lines))


def batch_metrics(groups: Sequence[int], proposals: Sequence[Proposal], grades: Sequence[Grade]) -> dict[str, float]:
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

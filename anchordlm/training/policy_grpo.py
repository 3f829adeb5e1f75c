"""GRPO through TRL's stock trainer. To TRL, the frozen backbone is just part of one reward."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import gcd
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest.mock import patch

from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.trainer import grpo_trainer

from anchordlm.core.task import Task
from anchordlm.policy.policy import Policy
from anchordlm.rollouts.engine import RolloutBatch, RolloutEngine
from anchordlm.training.anchor_reward import AnchorReward, anchor_dataset
from anchordlm.training.halting import Halt
from anchordlm.training.settings import Grpo, Vllm
from anchordlm.training.shared_prompts import shared_prompts
from anchordlm.training.stages import StageRun, keep_successes, on_one_device, task_order
from anchordlm.training.validation import Validation
from anchordlm.utils import distributed
from anchordlm.utils.errors import InputError, RewardError
from anchordlm.utils.hub import context_limit


def train_grpo(
    stage: StageRun[Grpo],
    engine: RolloutEngine,
    policy: Policy,
    tasks: Sequence[Task],
    validation: Validation,
    successes: Path | None = None,
) -> None:
    """With `successes`, the rollouts that succeed are saved in that folder."""
    settings, length = stage.settings, engine.decoding.length
    dataset = anchor_dataset(engine.backbone, policy, tasks)
    budget = max(policy.kind.token_budget(prompt, length) for prompt in engine.backbone.codec.prompts(tasks))
    rows = task_order(len(tasks), settings.steps * settings.batch_size // settings.group_size, stage.seed)
    reward = _StageReward(stage, engine, policy, tasks, validation.halt, successes)
    longest = max(map(len, policy.tokenizer(list(dataset["prompt"]))["input_ids"]))
    budget = min(budget, context_limit(policy.model.config, policy.tokenizer) - longest)
    trainer = GRPOTrainer(
        policy.model,
        reward_funcs=reward,
        args=grpo_config(stage, budget, longest, policy.model),
        train_dataset=dataset.select(rows, keep_in_memory=True),
        processing_class=policy.tokenizer,
        optimizers=stage.optimizers(policy.model),
        callbacks=[reward.clock],
    )
    with shared_prompts(policy.model, trainer.ref_model):
        passes = _passes_per_draw(trainer.args)
        validation.run(trainer, passes // gcd(passes, settings.accumulation))


def _passes_per_draw(config: Any) -> int:
    return config.num_iterations * (config.steps_per_generation or 1)


@contextmanager
def one_vllm_engine() -> Iterator[None]:
    """Within it, each GRPO trainer takes over the first one's engine. TRL would start another, and close none."""
    start, engines = grpo_trainer.VLLMGeneration, list[Any]()

    def engine_for(model: Any, accelerator: Any, **options: Any) -> Any:
        if not engines:
            engines.append(start(model=model, accelerator=accelerator, **options))
        engines[0].model, engines[0].accelerator = model, accelerator  # the trainer sends its weights before it samples
        return engines[0]

    with patch.object(grpo_trainer, "VLLMGeneration", engine_for):
        yield


def grpo_config(stage: StageRun[Grpo], completion_tokens: int, prompt_tokens: int, model: Any = None) -> GRPOConfig:
    settings = stage.settings
    ours = {
        "num_generations": settings.group_size,
        "max_completion_length": completion_tokens,
        "temperature": settings.temperature,
        "beta": settings.beta,
        "scale_rewards": settings.scale_rewards,
        "disable_dropout": True,
        "shuffle_dataset": False,
        "activation_checkpointing": False,
        **_vllm_arguments(settings.vllm, prompt_tokens + completion_tokens),
    }
    try:
        config = GRPOConfig(**stage.arguments(model) | ours | settings.trl)
    except (ValueError, ZeroDivisionError) as error:
        raise InputError(f"TRL refuses the settings in grpo: {error}") from None
    # TRL doesn't save the rollouts that it is reusing, so a checkpoint must fall between two draws.
    passes = _passes_per_draw(config)
    if settings.save_every * settings.accumulation % max(1, passes):
        raise InputError(
            f"Each draw of rollouts serves {passes} backward passes, so grpo.save_every times grpo.accumulation must "
            "be a multiple of that, or a resumed run would differ."
        )
    return on_one_device(config)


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


class _StageReward(AnchorReward):
    """The reward within a run: it times the step, saves a checkpoint before a broken reward stops it, and keeps what
    succeeds.
    """

    def __init__(
        self,
        stage: StageRun[Grpo],
        engine: RolloutEngine,
        policy: Policy,
        tasks: Sequence[Task],
        halt: Halt,
        successes: Path | None,
    ) -> None:
        assert engine.grader is not None
        options: dict[str, Any] = {"invalid_penalty": stage.settings.invalid_penalty, "batch_size": engine.batch_size}
        super().__init__(engine.backbone, policy, tasks, engine.grader, seed=stage.seed, **options)
        self.engine = replace(self.engine, memo=engine.memo)
        self.clock, self.halt, self.successes = Clock(), halt, successes

    def roll_out(self, tasks: Sequence[Task], completions: Sequence[str], state: Any) -> RolloutBatch | None:
        self.clock.lap("propose")
        batch, failure, step = None, None, state.global_step
        try:
            batch = super().roll_out(tasks, completions, state)
        except RewardError as error:
            failure = error
        if failure := next(filter(None, [failure, *distributed.gather(failure)]), None):
            self.halt.after(failure, step)
            return None
        assert batch is not None
        self.clock.lap("rewards")
        if self.successes:
            outcomes = zip(tasks, (rollout.text for rollout in batch.rollouts), batch.grades, strict=True)
            keep_successes(self.successes, step, outcomes)
        return batch._replace(seconds=self.clock.seconds | batch.seconds)

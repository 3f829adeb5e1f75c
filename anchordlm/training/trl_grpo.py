"""GRPO for a causal LM, through TRL's stock trainer. To TRL, the frozen backbone is just a part of one reward."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from math import gcd
from pathlib import Path
from time import perf_counter
from typing import Any

from datasets import Dataset
from peft import PeftModel
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer
from trl.trainer import grpo_trainer

from anchordlm.backbones.backbone import Backbone
from anchordlm.core.canvas import Prompt
from anchordlm.core.task import Task, as_tasks, name_task_in_errors
from anchordlm.policy.base import LanguageModelPolicy, Policy
from anchordlm.policy.kinds import PolicyKind
from anchordlm.rewards.grader import Grader
from anchordlm.rewards.reward import RewardLike
from anchordlm.rollouts.engine import RolloutBatch, RolloutEngine
from anchordlm.training.grpo import GrpoRun, batch_metrics, by_name, penalised_rewards
from anchordlm.training.loop import StageRun, on_one_device
from anchordlm.training.settings import Grpo, Vllm, WarmStart
from anchordlm.training.shared_prompts import shared_prompts
from anchordlm.training.warm_start import WarmStartDataset
from anchordlm.utils import distributed
from anchordlm.utils.devices import can_build_triton_kernels, pick_device
from anchordlm.utils.digests import derive_seed
from anchordlm.utils.errors import InputError, RewardError
from anchordlm.utils.hub import NO_REMOTE_CODE, context_limit

TaskLike = Prompt | Task | Mapping[str, Any]
# TRL's keywords about the policy's own text. They are not columns of a task.
_POLICY_KEYWORDS = ("prompts", "completion_ids", "environments")


def anchor_dataset(
    backbone: Backbone, policy: Policy, tasks: Sequence[TaskLike], *, demonstrations: int = 0, seed: int = 0
) -> Dataset:
    """Return a data set for TRL, of the prompts that a policy reads for these tasks, with their constraints stated.

    Args:
        backbone: The frozen backbone, in whose tokens a hole's length is counted.
        policy: The policy that is trained.
        tasks: A list of `Task`s. You can also give strings, chats, `Hole`s or a data set's rows. Those have no tests,
            so only your rewards judge them.
        demonstrations: If above 0, the data set has this many rows for a supervised warm start, which teaches a new
            policy its format. Their anchors are random spans of the references, or else of the backbone's drafts.
        seed: The seed of the demonstrations.

    Returns:
        A `Dataset` with `prompt` and `task_id`, for `GRPOTrainer`; or with `prompt` and `completion`, for `SFTTrainer`.

    Examples:
        >>> anchor_dataset(backbone, policy, ["The film was"])["prompt"][0]
        'The film was\\nAnchors:\\n'
    """
    kind = _writing_kind(policy)
    tasks, length = as_tasks(tasks), policy.decoding.length
    _by_id(tasks)  # refuses repeated ids
    shown, context = backbone.codec.prompts(tasks), context_limit(policy.model.config, policy.tokenizer)
    for task, prompt in zip(tasks, shown, strict=True):
        with name_task_in_errors(task):
            policy.decoding.check_steps(backbone.codec.canvas(prompt, length).length)
            kind.encode(policy.tokenizer, context, prompt, length)
    if demonstrations:
        engine = RolloutEngine(backbone, policy.decoding)
        examples = WarmStartDataset(WarmStart(search_tasks=0), kind, engine, tasks, seed, Path(), decay=0)
        rows = (examples[index] for index in range(demonstrations))
        return Dataset.from_list([{"prompt": prompt, "completion": completion} for prompt, completion in rows])
    prompts = [kind.prompt(prompt, length) for prompt in shown]
    return Dataset.from_dict({"prompt": prompts, "task_id": [str(task.task_id) for task in tasks]})


def _writing_kind(policy: Policy) -> PolicyKind:
    if not isinstance(policy, LanguageModelPolicy):
        name = policy.card.kind
        raise InputError(f"TRL's trainers can't train a {name}. Use `train`, with policy.kind={name} in the recipe.")
    return policy.text_format


def _by_id(tasks: Sequence[Task]) -> dict[str, Task]:
    by_id: dict[str, Task] = {}
    for task in tasks:
        if by_id.setdefault(str(task.task_id), task) != task:
            raise InputError(f"Task id '{task.task_id}' is used twice. Give every task its own id.")
    if not by_id:
        raise InputError("There are no tasks. Give at least one.")
    return by_id


class AnchorReward:
    """A reward for TRL's `GRPOTrainer`: read each completion as anchors, denoise around them, and score the result.

    All completions in a GRPO group are denoised with the same seed. The reward keeps no state, so a resumed run matches
    an unbroken one.

    Warm the policy up first, on `anchor_dataset`'s demonstrations. Otherwise it writes no valid anchor, and GRPO learns
    nothing. In `GRPOConfig`, set `disable_dropout=True`, so that the policy is updated as it was sampled. Keep
    `max_completion_length` small, since anchors are short. For LoRA, give `Policy.from_model` a `lora`. If you give the
    trainer a `peft_config` instead, set `policy.model = trainer.model` before you save. Import `anchordlm` before `trl`
    to keep TRL's telemetry off.

    Args:
        backbone: The frozen backbone, from `load_backbone`.
        policy: The policy that is trained. Its kind, limits and decoding are used.
        tasks: Every task that you gave to `anchor_dataset`, for training or for evaluation.
        rewards: One reward or a list. Each is a function, a name, or a mapping as in a recipe, such as
            `{"name": my_reward, "weight": 0.5}`. A function takes `(task, anchors, text)`, or is written for TRL or
            verl. A TRL or verl function scores the backbone's text, not the policy's, and can read the data set's
            columns.
        invalid_penalty: Taken off the reward of a proposal that can't be pinned, which is rolled out with no anchor.
        seed: The seed of the denoising noise.
        batch_size: The most rows that are denoised at once. By default batches are sized to memory.

    Examples:
        >>> trainer = GRPOTrainer(
        ...     policy.model,
        ...     reward_funcs=AnchorReward(backbone, policy, tasks, my_reward),
        ...     args=GRPOConfig("runs/trl", max_completion_length=12, disable_dropout=True, bf16=False),
        ...     train_dataset=anchor_dataset(backbone, policy, tasks),
        ...     processing_class=policy.tokenizer,
        ... )
    """

    def __init__(
        self,
        backbone: Backbone,
        policy: Policy,
        tasks: Sequence[TaskLike],
        rewards: RewardLike | Sequence[RewardLike] | Grader = "success",
        *,
        invalid_penalty: float = 0.5,
        seed: int = 0,
        batch_size: int | None = None,
    ) -> None:
        self.__name__ = "AnchorReward"  # TRL logs it by this name
        self.tasks, self.policy, self.text_format = _by_id(as_tasks(tasks)), policy, _writing_kind(policy)
        if not isinstance(rewards, Grader):
            rewards = Grader(rewards if isinstance(rewards, list | tuple) else [rewards])  # type: ignore[list-item]
        rewards.check_tasks(list(self.tasks.values()))
        self.engine = RolloutEngine(backbone, policy.decoding, rewards, batch_size, policy.card.limits)
        self.invalid_penalty, self.seed = invalid_penalty, seed

    def __call__(
        self,
        completions: list[str],
        task_id: list[str] | None = None,
        trainer_state: Any = None,
        log_metric: Callable[[str, float], None] | None = None,
        log_extra: Callable[[str, list[Any]], None] | None = None,
        **columns: Any,
    ) -> list[float | None]:
        """Return each completion's weighted reward, or None where a reward gave no value."""
        if task_id is None or not self.tasks.keys() >= set(task_id):
            raise InputError("Make the data set with anchor_dataset, from tasks that AnchorReward was given too.")
        tasks = _with_columns([self.tasks[name] for name in task_id], columns)
        seen = [self.tasks[name] for part in distributed.gather(set(task_id)) for name in part]
        self.policy.training_tasks.add(seen, "train" if self.policy.model.training else "validation")
        batch = self.roll_out(tasks, completions, trainer_state)
        if batch is None:
            return [0.0] * len(tasks)
        outcomes = list(zip(task_id, batch.proposals, batch.grades, strict=True))
        if log_metric:  # a group may be split between processes, so each reports on the whole batch
            everyones = [outcome for part in distributed.gather(outcomes) for outcome in part]
            times = {f"time/{stage}": seconds for stage, seconds in batch.seconds.items()}
            for name, value in (batch_metrics(*zip(*everyones, strict=True)) | times).items():
                log_metric(name, value)
            if log_extra:
                for name in by_name(grade.extras for _, _, grade in everyones):
                    log_extra(name, [(grade.extras or {}).get(name) for grade in batch.grades])
        return penalised_rewards(batch.proposals, batch.grades, self.invalid_penalty)

    def roll_out(self, tasks: Sequence[Task], completions: Sequence[str], state: Any) -> RolloutBatch | None:
        """Read the completions as anchors and roll them out. A subclass returns None to void the step."""
        engine, step = (self.engine.during(state), state.global_step) if state else (self.engine, 0)
        shown = engine.backbone.codec.prompts(tasks)
        # A group shares its denoising noise, so that its advantages measure the anchors alone.
        seeds = [derive_seed(self.seed, step, task.task_id) for task in tasks]
        length, limits = engine.decoding.length, engine.limits
        batch = engine.run(
            tasks, seeds, lambda _: self.text_format.read(engine.backbone, shown, completions, length, limits)
        )
        # The engine's proposing was only parsing, so its time counts as denoising. `_StepTimer` times TRL's sampling.
        batch.seconds["denoise"] += batch.seconds.pop("propose")
        return batch


def _with_columns(tasks: list[Task], keywords: Mapping[str, Any]) -> list[Task]:
    """Give the tasks any columns that the user added to the data set."""
    added = {
        name: values
        for name, values in keywords.items()
        if name not in _POLICY_KEYWORDS and isinstance(values, list) and len(values) == len(tasks)
    }
    if not added:
        return tasks
    rows = (dict(zip(added, row, strict=True)) for row in zip(*added.values(), strict=True))
    return [replace(task, columns={**task.columns, **row}) for task, row in zip(tasks, rows, strict=True)]


def run_trl_grpo(run: GrpoRun) -> None:
    """Train a causal LM with TRL's `GRPOTrainer`."""
    stage, engine, policy, length = run.stage, run.engine, run.policy, run.engine.decoding.length
    dataset, reward = anchor_dataset(engine.backbone, policy, run.tasks), _StageReward(run)
    budget = max(reward.text_format.token_budget(prompt, length) for prompt in engine.backbone.codec.prompts(run.tasks))
    longest = max(map(len, policy.tokenizer(list(dataset["prompt"]))["input_ids"]))
    budget = min(budget, context_limit(policy.model.config, policy.tokenizer) - longest)
    trainer = GRPOTrainer(
        policy.model,
        reward_funcs=reward,
        args=grpo_config(stage, budget, longest, policy.model),
        train_dataset=dataset.select(run.task_order(), keep_in_memory=True),
        processing_class=policy.tokenizer,
        optimizers=stage.optimizers(policy.model),
        callbacks=[reward.timer],
    )
    with shared_prompts(policy.model, trainer.ref_model):
        passes = _passes_per_draw(trainer.args)
        run.validation.train_with(trainer, passes // gcd(passes, stage.settings.accumulation))


def _passes_per_draw(config: Any) -> int:
    """Return how many backward passes one draw of rollouts serves."""
    return config.num_iterations * (config.steps_per_generation or 1)


@contextmanager
def one_vllm_engine() -> Iterator[None]:
    """Make every GRPOTrainer in the block reuse the first one's vLLM engine.

    TRL starts an engine for each trainer, closes none, and takes none as an argument. So the class that it calls is
    swapped for the length of the block.
    """
    trl_module: Any = grpo_trainer
    start, engines = trl_module.VLLMGeneration, list[Any]()

    def engine_for(model: Any, accelerator: Any, **options: Any) -> Any:
        if not engines:
            engines.append(start(model=model, accelerator=accelerator, **options))
        engines[0].model, engines[0].accelerator = model, accelerator  # the trainer sends its weights before it samples
        return engines[0]

    trl_module.VLLMGeneration = engine_for
    try:
        yield
    finally:
        trl_module.VLLMGeneration = start


def grpo_config(stage: StageRun[Grpo], completion_tokens: int, prompt_tokens: int, model: Any = None) -> GRPOConfig:
    """Translate a stage's settings for TRL, and refuse those that TRL or an exact resume can't take."""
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
    if settings.beta and not isinstance(model, PeftModel):
        # TRL then loads a reference model. Left to itself, it fetches kernels, and spreads it over every GPU in sight.
        ours["model_init_kwargs"] = NO_REMOTE_CODE | {"device_map": None}
        logging.getLogger(grpo_trainer.__name__).addFilter(_is_for_the_user)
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


def _is_for_the_user(record: logging.LogRecord) -> bool:
    """Hide TRL's warning that `model_init_kwargs` reach only the reference model, which is what they are for."""
    return "your model is already instantiated" not in record.getMessage()


def check_triton(device: str) -> None:
    """Refuse a machine on which GRPO would fail at its first step. On a GPU, TRL uses Triton if it is installed."""
    if find_spec("triton") and not can_build_triton_kernels() and pick_device(device).type == "cuda":
        raise InputError(
            "TRL's GRPO runs Triton's kernels on a GPU, and there is no C compiler or no Python.h to build them with. "
            "Install gcc and Python's headers (python3-dev), or uninstall triton."
        )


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


class _StepTimer(TrainerCallback):
    """Measures the seconds of each part of a step."""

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
    """The reward within `train`. It also times the step, saves successes, and stops safely if a reward raises."""

    def __init__(self, run: GrpoRun) -> None:
        stage, engine = run.stage, run.engine
        assert engine.grader is not None
        options: dict[str, Any] = {"invalid_penalty": stage.settings.invalid_penalty, "batch_size": engine.batch_size}
        super().__init__(engine.backbone, run.policy, run.tasks, engine.grader, seed=stage.seed, **options)
        self.engine = replace(self.engine, cache=engine.cache)
        self.run, self.timer = run, _StepTimer()

    def roll_out(self, tasks: Sequence[Task], completions: Sequence[str], state: Any) -> RolloutBatch | None:
        self.timer.lap("propose")
        batch, failure, step = None, None, state.global_step
        try:
            batch = super().roll_out(tasks, completions, state)
        except RewardError as error:
            failure = error
        failures = distributed.gather(failure)  # every process must stop if any has failed
        failure = failure or next(filter(None, failures), None)
        if failure:
            self.run.validation.guard.stop_after_step(failure, step)
            return None
        assert batch is not None
        self.timer.lap("rewards")  # this only restarts the clock, since `batch.seconds` has the split
        texts = (rollout.text for rollout in batch.rollouts)
        self.run.keep_successes(step, zip(tasks, texts, batch.grades, strict=True))
        return batch._replace(seconds=self.timer.seconds | batch.seconds)

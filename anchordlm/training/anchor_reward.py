"""A frozen backbone inside a reward for TRL's GRPOTrainer, and the data set that goes with it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from datasets import Dataset

from anchordlm.backbones.backbone import Backbone
from anchordlm.core.canvas import Prompt
from anchordlm.core.task import Task, as_tasks, naming
from anchordlm.policy.format import REASONS, Proposal
from anchordlm.policy.policy import Policy
from anchordlm.rewards.grader import Grade, Grader, verdict_rates
from anchordlm.rewards.reward import RewardLike
from anchordlm.rollouts.engine import RolloutBatch, RolloutEngine
from anchordlm.training.settings import WarmStart
from anchordlm.training.warm_start_dataset import WarmStartDataset
from anchordlm.utils import distributed
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import context_limit
from anchordlm.utils.seeds import derive_seed

TaskLike = Prompt | Task | Mapping[str, Any]
_OF_THE_POLICY = ("prompts", "completion_ids", "environments")  # TRL's keywords that say nothing of the backbone's text


def anchor_dataset(
    backbone: Backbone, policy: Policy, tasks: Sequence[TaskLike], *, demonstrations: int = 0, seed: int = 0
) -> Dataset:
    """The prompts that a policy reads for these tasks, with their constraints stated, as a data set for TRL.

    Args:
        backbone: The frozen backbone, in whose tokens a hole's length is counted.
        policy: The policy that is trained.
        tasks: `Task`s; or bare strings, chats, `Hole`s or a data set's rows, which become tasks with no verdict.
        demonstrations: If above 0, the data set has this many rows for a supervised warm start, which teaches a new
            policy its format. Their anchors are random spans of the references, or else of the backbone's drafts.
        seed: The seed of the demonstrations.

    Returns:
        A `Dataset` with `prompt` and `task_id`, for `GRPOTrainer`; or with `prompt` and `completion`, for `SFTTrainer`.

    Example:
        >>> anchor_dataset(backbone, policy, ["The film was"])["prompt"][0]
        'The film was\\nAnchors:\\n'
    """
    if policy.scorer:
        raise InputError("TRL's trainers can't train a scorer. Use `train`, with policy.kind=scorer in the recipe.")
    tasks, length = as_tasks(tasks), policy.decoding.length
    _by_id(tasks)
    shown, context = backbone.codec.prompts(tasks), context_limit(policy.model.config, policy.tokenizer)
    for task, prompt in zip(tasks, shown, strict=True):
        with naming(task):
            policy.decoding.check_steps(backbone.codec.canvas(prompt, length).length)
            policy.kind.encode(policy.tokenizer, context, prompt, length)
    if demonstrations:
        engine = RolloutEngine(backbone, policy.decoding)
        examples = WarmStartDataset(WarmStart(search_tasks=0), policy.kind, engine, tasks, seed, Path(), decay=0)
        rows = (examples[index] for index in range(demonstrations))
        return Dataset.from_list([{"prompt": prompt, "completion": completion} for prompt, completion in rows])
    prompts = [policy.kind.prompt(prompt, length) for prompt in shown]
    return Dataset.from_dict({"prompt": prompts, "task_id": [str(task.task_id) for task in tasks]})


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

    A group shares its denoising noise. The reward keeps no state, so a resumed run matches an unbroken one.

    Args:
        backbone: The frozen backbone, from `load_backbone`.
        policy: The policy that is trained. Its kind, limits and decoding are used.
        tasks: All that were given to `anchor_dataset`, for training and for evaluation.
        rewards: One reward or a list. Each is a function, a name as in a recipe, or a mapping with that as its `name`,
            and a `weight`, `options` or `label`. A function takes `(task, anchors, text)`, or is written for TRL or
            verl; its completions are then the backbone's texts.
        invalid_penalty: Taken off the reward of a proposal that can't be pinned, which is rolled out with no anchor.
        seed: The seed of the denoising noise.
        batch_size: The most rows that are denoised at once. By default batches are sized to memory.

    Example:
        >>> trainer = GRPOTrainer(
        ...     policy.model,
        ...     reward_funcs=AnchorReward(backbone, policy, tasks, my_reward),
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
        self.tasks, self.policy, self.kind = _by_id(as_tasks(tasks)), policy, policy.kind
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
        """Called by TRL. Returns each completion's weighted reward, or None where a reward gave no value."""
        if task_id is None or not self.tasks.keys() >= set(task_id):
            raise InputError("Make the data set with anchor_dataset, from tasks that AnchorReward was given too.")
        tasks = _with_columns([self.tasks[name] for name in task_id], columns)
        seen = [self.tasks[name] for part in distributed.gather(set(task_id)) for name in part]
        self.policy.training_tasks.add(seen, "train" if self.policy.model.training else "validation")
        if (batch := self.roll_out(tasks, completions, trainer_state)) is None:
            return [0.0] * len(tasks)
        outcomes = list(zip(task_id, batch.proposals, batch.grades, strict=True))
        if log_metric:  # a group may be split between processes, so each reports on the whole batch
            everyones = [outcome for part in distributed.gather(outcomes) for outcome in part]
            times = {f"time/{stage}": seconds for stage, seconds in batch.seconds.items()}
            for name, value in (batch_metrics(*zip(*everyones, strict=True)) | times).items():
                log_metric(name, value)
            if log_extra:
                for name in _by_name(grade.extras for _, _, grade in everyones):
                    log_extra(name, [(grade.extras or {}).get(name) for grade in batch.grades])
        return [
            None if grade.reward is None else grade.reward - self.invalid_penalty * bool(proposal.invalid)
            for _, proposal, grade in outcomes
        ]

    def roll_out(self, tasks: Sequence[Task], completions: Sequence[str], state: Any) -> RolloutBatch | None:
        """A subclass returns None for a step that is to have no effect."""
        engine, step = (self.engine.during(state), state.global_step) if state else (self.engine, 0)
        shown = engine.backbone.codec.prompts(tasks)
        # A group shares its denoising noise, so that its advantages measure the anchors alone.
        seeds = [derive_seed(self.seed, step, task.task_id) for task in tasks]
        batch = engine.run(
            tasks,
            seeds,
            lambda _: self.kind.read(engine.backbone, shown, completions, engine.decoding.length, engine.limits),
        )
        batch.seconds["denoise"] += batch.seconds.pop("propose")  # the policy's own sampling is TRL's
        return batch


def _with_columns(tasks: list[Task], keywords: Mapping[str, Any]) -> list[Task]:
    """Give the tasks any columns that the user added to the data set."""
    added = {
        name: values
        for name, values in keywords.items()
        if name not in _OF_THE_POLICY and isinstance(values, list) and len(values) == len(tasks)
    }
    if not added:
        return tasks
    rows = (dict(zip(added, row, strict=True)) for row in zip(*added.values(), strict=True))
    return [replace(task, columns={**task.columns, **row}) for task, row in zip(tasks, rows, strict=True)]


def batch_metrics(groups: Sequence[str], proposals: Sequence[Proposal], grades: Sequence[Grade]) -> dict[str, float]:
    """docs/metrics.md explains each."""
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
    rewards = {f"reward/{name}": mean for name, mean in means_by_name(each.rewards for each in grades).items()}
    return means_by_name(grade.extras for grade in grades) | metrics | rewards


def _by_name(rows: Iterable[Mapping[str, Any] | None]) -> dict[str, list[Any]]:
    columns = defaultdict(list)
    for row in rows:
        for name, value in (row or {}).items():
            if value is not None:
                columns[name].append(value)
    return columns


def means_by_name(rows: Iterable[Mapping[str, Any] | None]) -> dict[str, float]:
    """The mean of each name that holds only numbers. A name with no value is left out."""
    return {
        name: fmean(values)
        for name, values in _by_name(rows).items()
        if all(isinstance(value, int | float) for value in values)
    }

"""Rollouts -> verdicts and weighted rewards."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from anchordlm import rewards as built_in
from anchordlm.core.canvas import Anchor
from anchordlm.core.task import Task
from anchordlm.rewards.anchoring import anchor_share, holds_answer
from anchordlm.utils.errors import InputError, RewardError
from anchordlm.utils.plugins import find
from anchordlm.utils.validation import Settings

Rollouts = Sequence[tuple[Task, list[Anchor], str]]


class RewardSettings(Settings):
    name: str
    weight: float = 1.0


@dataclass(frozen=True)
class Grade:
    status: built_in.Status
    valid_syntax: bool
    constraints_met: bool
    rewards: dict[str, float | None]  # by name, before weighting
    reward: float | None  # the weighted sum; None if any part has no value
    detail: str = ""  # the first test that failed, and how
    anchor_share: float = 0.0
    anchor_holds_answer: bool | None = None
    measures: dict[str, float] | None = None  # the verifier's own, such as edit similarity

    @property
    def passed(self) -> bool:
        return self.status is built_in.Status.PASSED

    @property
    def success(self) -> bool:
        return self.passed and self.constraints_met


class Reward:
    """A function of one rollout or, if its first parameter is called `tasks`, of lists of them."""

    def __init__(self, settings: RewardSettings) -> None:
        self.name, self.weight = settings.name.rpartition(":")[2], settings.weight
        self.function: Callable[..., Any] = find("reward", settings.name)
        try:
            signature = inspect.signature(self.function)
            signature.bind(None, None, None)
        except (TypeError, ValueError):
            raise InputError(
                f"The reward '{settings.name}' must take (task, anchors, text), or (tasks, anchors, texts) for a batch."
            ) from None
        self.is_batched = next(iter(signature.parameters)) == "tasks"

    def __call__(self, rollouts: Rollouts) -> list[float | None]:
        values = self._batch(rollouts) if self.is_batched else [self._attempt([each], *each) for each in rollouts]
        return [self._checked(value, task) for value, (task, _, _) in zip(values, rollouts, strict=True)]

    def _batch(self, rollouts: Rollouts) -> list[Any]:
        try:
            values = self._attempt(rollouts, *map(list, zip(*rollouts, strict=True)))
        except RewardError:
            for each in rollouts if len(rollouts) > 1 else ():  # one at a time, to name the task
                self._attempt([each], *([part] for part in each))
            raise
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(rollouts):
            raise RewardError(
                f"The reward '{self.name}' returned {values!r:.80} for {len(rollouts)} rollouts, starting with task "
                f"{rollouts[0][0].task_id}. Return a list with a value for each."
            )
        return list(values)

    def _attempt(self, rollouts: Rollouts, *arguments: Any) -> Any:
        try:
            return self.function(*arguments)
        except (Exception, SystemExit) as error:
            task, _, text = rollouts[0]
            where = f"task {task.task_id}, text {text!r:.200}"
            raise RewardError(
                f"The reward '{self.name}' raised {type(error).__name__}: {error} "
                f"({where if len(rollouts) == 1 else f'a batch that starts with {where}'}). "
                "Mend it and run the same command again."
            ) from error

    def _checked(self, value: Any, task: Task) -> float | None:
        if value is not None and not (isinstance(value, Real | np.bool_) and math.isfinite(value)):
            raise RewardError(
                f"The reward '{self.name}' returned {value!r:.80} on task {task.task_id}. Return a finite number."
            )
        return None if value is None else float(value)


class Grader:
    """The recipe's rewards. Tests and constraints are always checked, whatever the rewards are."""

    def __init__(self, rewards: Sequence[RewardSettings]) -> None:
        self.rewards = [Reward(settings) for settings in rewards]
        names = [reward.name for reward in self.rewards]
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"Two rewards are called '{twice[0]}'. Logs go by that name, so rename or drop one.")

    def grade(self, tasks: Sequence[Task], anchors: Sequence[Sequence[Anchor]], texts: Sequence[str]) -> list[Grade]:
        if not (rollouts := list(zip(tasks, map(list, anchors), texts, strict=True))):
            return []
        verdicts = built_in.verdicts(tasks, texts)  # side by side; rewards that ask again are answered from memory
        columns = [reward(rollouts) for reward in self.rewards]
        grades = []
        for (task, pinned, text), verdict, values in zip(rollouts, verdicts, zip(*columns, strict=True), strict=True):
            terms = [each.weight * value for each, value in zip(self.rewards, values, strict=True) if value is not None]
            scored = len(terms) == len(values) and verdict.status is not built_in.Status.GRADER_FAULT
            grades.append(
                Grade(
                    verdict.status,
                    valid_syntax=bool(built_in.syntax(task, pinned, text)),
                    constraints_met=built_in.constraints(task, pinned, text) == 1,
                    rewards={each.name: value for each, value in zip(self.rewards, values, strict=True)},
                    reward=sum(terms) if scored else None,
                    detail=verdict.detail,
                    measures=verdict.measures,
                    anchor_share=anchor_share(pinned, text),
                    anchor_holds_answer=holds_answer(task, pinned, text, verdict.status is built_in.Status.PASSED),
                )
            )
        return grades

"""Rollouts -> verdicts and weighted rewards."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np

from anchordlm import rewards as built_in
from anchordlm.canvas import Anchor
from anchordlm.errors import InputError
from anchordlm.plugins import find
from anchordlm.recipes.schema import RewardSettings
from anchordlm.rewards.execution import run_all
from anchordlm.task import Task


@dataclass(frozen=True)
class Grade:
    status: built_in.Status
    valid_syntax: bool
    constraints_met: bool
    rewards: dict[str, float | None]  # by name, before weighting
    reward: float | None  # the weighted sum; None if any part has no value

    @property
    def passed(self) -> bool:
        return self.status is built_in.Status.PASSED

    @property
    def success(self) -> bool:
        return self.passed and self.constraints_met


class Grader:
    """The recipe's rewards. Tests and constraints are always checked, whatever the rewards are."""

    def __init__(self, rewards: Sequence[RewardSettings]) -> None:
        self.functions: dict[str, Callable[..., object]] = {}
        self.weights: dict[str, float] = {}
        for reward in rewards:
            function, name = find("reward", reward.name), reward.name.rpartition(":")[2]
            if name in self.functions:
                raise InputError(f"Two rewards are called '{name}'. Logs go by that name, so rename or drop one.")
            try:
                inspect.signature(function).bind(None, None, None)
            except TypeError:
                raise InputError(f"The reward '{reward.name}' must take (task, anchors, text).") from None
            self.functions[name], self.weights[name] = function, reward.weight

    def grade(self, tasks: Sequence[Task], anchors: Sequence[Sequence[Anchor]], texts: Sequence[str]) -> list[Grade]:
        grades = []
        for task, pinned, text, status in zip(tasks, anchors, texts, run_all(tasks, texts), strict=True):
            parts = {name: self._call(name, task, pinned, text) for name in self.functions}
            terms = [self.weights[name] * value for name, value in parts.items() if value is not None]
            grades.append(
                Grade(
                    status,
                    valid_syntax=bool(built_in.syntax(task, pinned, text)),
                    constraints_met=built_in.constraints(task, pinned, text) == 1,
                    rewards=parts,
                    reward=sum(terms) if len(terms) == len(parts) else None,
                )
            )
        return grades

    def _call(self, name: str, task: Task, anchors: Sequence[Anchor], text: str) -> float | None:
        try:
            value = self.functions[name](task, list(anchors), text)
        except Exception as error:
            raise InputError(
                f"The reward '{name}' raised {type(error).__name__}: {error} "
                f"(task {task.task_id}, text {text!r:.200}). Mend it and run the same command again."
            ) from error
        if value is None:
            return None
        if not isinstance(value, Real | np.bool_) or not math.isfinite(value):
            raise InputError(
                f"The reward '{name}' returned {value!r:.80} on task {task.task_id}. Return a finite number."
            )
        return float(value)

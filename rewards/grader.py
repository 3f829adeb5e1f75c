"""Rollouts -> verdicts and weighted rewards."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from numbers import Real
from statistics import fmean
from typing import Any

import numpy as np
from pydantic import Field

from anchordlm import rewards as built_in
from anchordlm.core.canvas import Anchor
from anchordlm.core.task import Task
from anchordlm.rewards.anchoring import anchor_share, holds_answer
from anchordlm.utils.digests import digest, of_code, of_packages
from anchordlm.utils.errors import InputError, RewardError, suggest
from anchordlm.utils.plugins import find
from anchordlm.utils.validation import Settings, validate

Rollouts = Sequence[tuple[Task, list[Anchor], str]]


TOTAL = "total"  # the weighted sum's name in results


class RewardSettings(Settings):
    name: str
    weight: float = 1.0
    options: dict[str, Any] = Field(default_factory=dict)  # keywords for the function, or for the class
    label: str | None = Field(default=None, min_length=1)  # its name in logs and results; by default the function's


RewardLike = RewardSettings | str | Callable[..., Any] | Mapping[str, Any]


@dataclass(frozen=True)
class Grade:
    """Where the task has no verdict, `status`, `valid_syntax`, `passed` and `success` are None."""

    status: built_in.Status | None
    valid_syntax: bool | None
    constraints_met: bool
    rewards: dict[str, float | None]  # by name, before weighting
    reward: float | None  # the weighted sum; None if a part with a weight has no value
    detail: str = ""  # the first test that failed, and how
    anchor_share: float = 0.0
    anchor_holds_answer: bool | None = None
    measures: dict[str, float] | None = None  # the verifier's own, such as edit similarity

    @property
    def passed(self) -> bool | None:
        return None if self.status is None else self.status is built_in.Status.PASSED

    @property
    def success(self) -> bool | None:
        return self.passed and self.constraints_met


class Reward:
    """A function of one rollout or, if its first parameter is called `tasks`, of lists of them.

    A class is built once, with the options, and its instance is that function.
    """

    def __init__(self, given: RewardLike) -> None:
        fields = dict(given) if isinstance(given, RewardSettings | Mapping) else {"name": given}
        source = fields.get("name")
        if callable(source):
            plain = getattr(source, "func", source)
            fields["name"] = getattr(plain, "__name__", type(plain).__name__)
        self.settings = settings = validate(RewardSettings, fields, "rewards.")
        self.source: Callable[..., Any] = source if callable(source) else find("reward", settings.name)
        self.name, self.weight = settings.label or settings.name.rpartition(":")[2], settings.weight
        is_class = isinstance(self.source, type)
        self.function = self.source if is_class else partial(self.source, **settings.options)
        try:
            signature = inspect.signature(_instance_call(self.source) if is_class else self.source)
            parameters = list(signature.bind_partial(None, None, None).arguments)
        except (TypeError, ValueError, KeyError):
            raise InputError(
                f"The reward '{settings.name}' must take (task, anchors, text), or (tasks, anchors, texts) for a batch."
            ) from None
        self.is_batched = parameters[0] == "tasks"
        self._check_options(inspect.signature(self.source), 0 if is_class else 3)

    def _check_options(self, signature: inspect.Signature, positional: int) -> None:
        try:
            signature.bind(*[None] * positional, **self.settings.options)
        except TypeError as error:
            known = list(signature.parameters)[positional:]
            unknown = [key for key in self.settings.options if key not in known]
            hint = suggest(unknown[0], known) if unknown and known else f"It takes: {', '.join(known) or 'none'}."
            raise InputError(f"The options of the reward '{self.name}' don't fit it: {error}. {hint}") from None

    def load(self) -> None:
        """A class is built at its first use, so that its models load only once all input is checked."""
        if isinstance(self.function, type):
            try:
                self.function = self.function(**self.settings.options)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                raise RewardError(f"Building the reward '{self.name}' raised {cause}") from error

    def __call__(self, rollouts: Rollouts) -> list[float | None]:
        self.load()
        values = (
            self._batch(rollouts) if self.is_batched else [self._attempt([rollout], *rollout) for rollout in rollouts]
        )
        return [self._checked(value, task) for value, (task, _, _) in zip(values, rollouts, strict=True)]

    def _batch(self, rollouts: Rollouts) -> list[Any]:
        try:
            values = self._attempt(rollouts, *map(list, zip(*rollouts, strict=True)))
        except RewardError:
            for rollout in rollouts if len(rollouts) > 1 else ():  # one at a time, to name the task
                self._attempt([rollout], *([part] for part in rollout))
            raise
        values = list(values) if getattr(values, "ndim", 0) else values  # an array or a tensor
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
                "Fix the reward function and rerun to resume."
            ) from error

    def _checked(self, value: Any, task: Task) -> float | None:
        if getattr(value, "shape", None) in ((), (1,)):  # a model's output, still a tensor
            value = value.item()
        if value is not None and not (isinstance(value, Real | np.bool_) and math.isfinite(value)):
            raise RewardError(
                f"The reward '{self.name}' returned {value!r:.80} on task {task.task_id}. Return a finite number."
            )
        return None if value is None else float(value)


def _instance_call(cls: Any) -> Callable[..., Any]:
    """What a call of an instance runs, with a stand-in for the instance."""
    methods = {name: method for base in reversed(cls.__mro__) for name, method in vars(base).items()}
    return partial(methods["forward" if "_call_impl" in methods else "__call__"], None)  # a torch module has `forward`


class Grader:
    """The weighted rewards. Constraints and any tests are always checked, whatever the rewards are."""

    def __init__(self, rewards: Sequence[RewardLike]) -> None:
        self.rewards = list(map(Reward, rewards))
        names = [reward.name for reward in self.rewards]
        if not names:
            raise InputError("There is no reward. Name at least one.")
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"Two rewards are called '{twice[0]}'. Logs go by that name, so give one a label.")

    @cached_property
    def identity(self) -> str:
        """Of all that a grade depends on, besides the task and the rollout."""
        rewards = [(each.name, each.weight, each.settings.options, of_code(each.source)) for each in self.rewards]
        return digest([rewards, of_packages("anchordlm.rewards", "anchordlm.envs"), version("math-verify")])

    def check_tasks(self, tasks: Sequence[Task]) -> None:
        """Refuse tasks with no verdict where these rewards need one, or where the other tasks have one."""
        if not (task := next((task for task in tasks if not task.is_graded), None)):
            return
        fault = f"Task {task.task_id} has no tests and no answer, so anything would pass."
        if any(other.is_graded for other in tasks):
            raise InputError(f"{fault} Give them to every task, or to none.")
        needy = (built_in.tests, built_in.success, built_in.share_passed, *([] if task.is_code else [built_in.syntax]))
        if reward := next((reward for reward in self.rewards if reward.source in needy), None):
            raise InputError(
                f"{fault} In place of the reward '{reward.name}', name one of your own, as in "
                "rewards=[{name: my_rewards.py:score}]."
            )

    def grade(self, tasks: Sequence[Task], anchors: Sequence[Sequence[Anchor]], texts: Sequence[str]) -> list[Grade]:
        texts = [task.until_stop(text) for task, text in zip(tasks, texts, strict=True)]
        if not (rollouts := list(zip(tasks, map(list, anchors), texts, strict=True))):
            return []
        # Tests run side by side here, and rewards that ask again are answered from memory.
        judged = [row for row, task in enumerate(tasks) if task.is_graded]
        results = built_in.verdicts([tasks[row] for row in judged], [texts[row] for row in judged])
        verdicts = dict(zip(judged, results, strict=True))
        columns = {reward.name: reward(rollouts) for reward in self.rewards}
        return [
            self._grade(*rollout, verdicts.get(row), {name: column[row] for name, column in columns.items()})
            for row, rollout in enumerate(rollouts)
        ]

    def _grade(
        self, task: Task, anchors: list[Anchor], text: str, verdict: built_in.Verdict | None, values: dict[str, Any]
    ) -> Grade:
        status = verdict.status if verdict else None
        weighted = [(reward.weight, values[reward.name]) for reward in self.rewards if reward.weight]
        is_scored = all(value is not None for _, value in weighted) and status is not built_in.Status.GRADER_FAULT
        return Grade(
            status,
            valid_syntax=bool(built_in.syntax(task, anchors, text)) if verdict else None,
            constraints_met=built_in.constraints(task, anchors, text) == 1,
            rewards=values,
            reward=sum((weight * value for weight, value in weighted), 0.0) if is_scored else None,
            detail=verdict.detail if verdict else "",
            measures=verdict.measures if verdict else None,
            anchor_share=anchor_share(anchors, text),
            anchor_holds_answer=holds_answer(task, anchors, text, status is built_in.Status.PASSED)
            if verdict
            else None,
        )


def verdict_rates(grades: Sequence[Grade]) -> dict[str, float]:
    """For a trainer's log. Empty where the tasks have no verdict."""
    if grades[0].status is None:
        return {}
    return {
        "pass_rate": fmean(bool(grade.passed) for grade in grades),
        "success_rate": fmean(bool(grade.success) for grade in grades),
    }

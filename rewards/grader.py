"""Rollouts -> verdicts and weighted rewards."""

import time
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from statistics import fmean
from typing import Any, Self

from anchordlm import rewards as built_in
from anchordlm.core.canvas import Anchor
from anchordlm.core.task import Task
from anchordlm.rewards.anchoring import anchor_share, holds_answer
from anchordlm.rewards.conventions import Response, finished_state
from anchordlm.rewards.reward import Reward, RewardLike, Values, as_plain_data
from anchordlm.utils.digests import digest, of_data, of_packages
from anchordlm.utils.errors import InputError

TOTAL = "total"  # the weighted sum's name in results


@dataclass(frozen=True)
class Grade:
    """Where the task has no verdict, `status`, `valid_syntax`, `passed` and `success` are None."""

    status: built_in.Status | None
    valid_syntax: bool | None
    constraints_met: bool
    rewards: Values  # by name, before weighting
    reward: float | None  # the weighted sum; None if the rollout is unscored
    detail: str = ""  # the first test that failed, and how
    anchor_share: float = 0.0
    anchor_holds_answer: bool | None = None
    measures: dict[str, float] | None = None  # the verifier's own, such as edit similarity
    extras: dict[str, Any] | None = None  # what the rewards logged besides their values

    @property
    def passed(self) -> bool | None:
        return None if self.status is None else self.status is built_in.Status.PASSED

    @property
    def success(self) -> bool | None:
        return self.passed and self.constraints_met


class Grader:
    """The weighted rewards. Constraints and any tests are always checked, whatever the rewards are.

    `steps` is the length of training, which a reward written for TRL may read from its `trainer_state`.
    """

    def __init__(self, rewards: Sequence[RewardLike], steps: int = 1) -> None:
        self.rewards = list(map(Reward, rewards))
        self.trainer_state = finished_state(steps)
        self.built_at = time.time()
        names = [reward.name for reward in self.rewards]
        if not names:
            raise InputError("There is no reward. Name at least one.")
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"Two rewards are called '{twice[0]}'. Logs go by that name, so give one a label.")

    @cached_property
    def identity(self) -> str:
        """Of all that a grade depends on, besides the task and the rollout."""
        rewards = [(each.name, each.weight, each.settings.options, each.code) for each in self.rewards]
        data = [of_data(each.source, each.settings.options, self.built_at) for each in self.rewards]
        graders = of_packages("anchordlm.rewards", "anchordlm.envs", "anchordlm.core")
        return digest([rewards, data, graders, *map(version, ("math-verify", "sympy", "markdown-it-py"))])

    def during(self, trainer_state: Any) -> Self:
        """The same rewards, told of the training step that they are called in."""
        grader = copy(self)
        grader.trainer_state = trainer_state
        return grader

    def without_token_ids(self) -> Self:
        """The rewards that can be tried on a text alone."""
        grader = copy(self)
        grader.rewards = [reward for reward in self.rewards if not reward.convention.needs_token_ids]
        return grader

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

    def grade(
        self,
        tasks: Sequence[Task],
        anchors: Sequence[Sequence[Anchor]],
        texts: Sequence[str],
        token_ids: Sequence[Sequence[int] | None] | None = None,
    ) -> list[Grade]:
        """`token_ids` are those that the model wrote for each text, where they are known."""
        responses = [
            Response(task, list(pinned), task.until_stop(text), ids, extras={})
            for task, pinned, text, ids in zip(tasks, anchors, texts, token_ids or [None] * len(tasks), strict=True)
        ]
        if not responses:
            return []
        # Tests run side by side here, and rewards that ask again are answered from memory.
        judged = [row for row, task in enumerate(tasks) if task.is_graded]
        results = built_in.verdicts([tasks[row] for row in judged], [responses[row].text for row in judged])
        verdicts = dict(zip(judged, results, strict=True))
        started = [reward.start(responses, self.trainer_state) for reward in self.rewards]
        values: list[Values] = [{} for _ in responses]
        for wait in started:
            for row, part in zip(values, wait(), strict=True):
                row.update(part)
        return [self._grade(response, verdicts.get(row), values[row]) for row, response in enumerate(responses)]

    def _total(self, values: Values) -> float | None:
        """The weighted sum. As in TRL, a reward written for it may abstain as long as another one has a value."""
        weighted = [reward for reward in self.rewards if reward.weight]
        silent = [reward for reward in weighted if values[reward.name] is None]
        if silent and (silent == weighted or not all(reward.convention.may_abstain for reward in silent)):
            return None
        return sum((reward.weight * (values[reward.name] or 0.0) for reward in weighted), 0.0)

    def _grade(self, response: Response, verdict: built_in.Verdict | None, values: Values) -> Grade:
        task, anchors, text = response.task, response.anchors, response.text
        status = verdict.status if verdict else None
        return Grade(
            status,
            valid_syntax=bool(built_in.syntax(task, anchors, text)) if verdict else None,
            constraints_met=built_in.constraints(task, anchors, text) == 1,
            rewards=values,
            reward=None if status is built_in.Status.GRADER_FAULT else self._total(values),
            detail=verdict.detail if verdict else "",
            measures=verdict.measures if verdict else None,
            extras=as_plain_data(response.extras) if response.extras else None,
            anchor_share=anchor_share(anchors, text),
            anchor_holds_answer=holds_answer(task, anchors, text, status is built_in.Status.PASSED)
            if verdict
            else None,
        )


def verdict_rates(grades: Sequence[Grade]) -> dict[str, float]:
    """The shares that pass and succeed among the rollouts that have a verdict, for a trainer's log."""
    if not (judged := [grade for grade in grades if grade.status and grade.status.is_judged]):
        return {}
    return {
        "pass_rate": fmean(bool(grade.passed) for grade in judged),
        "success_rate": fmean(bool(grade.success) for grade in judged),
    }

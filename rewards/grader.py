"""Grade rollouts: their verdicts, their weighted rewards, and how much of each answer the anchors wrote."""

import json
import re
import time
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.metadata import version
from statistics import fmean
from typing import Any, Self

from anchordlm import rewards as built_in
from anchordlm.core.canvas import Anchor, in_order
from anchordlm.core.task import Task
from anchordlm.rewards.conventions import RewardInput, finished_state
from anchordlm.rewards.gym import GymScorer
from anchordlm.rewards.maths.parser import plain_latex, read_number, read_quantity
from anchordlm.rewards.reward import Reward, RewardLike, RewardValues
from anchordlm.rewards.sandbox.protocol import Status, Verdict
from anchordlm.utils.digests import data_digest, digest, packages_digest
from anchordlm.utils.errors import InputError
from anchordlm.utils.problems import gathering

TOTAL = "total"  # the weighted sum's name in results


@dataclass(frozen=True)
class Grade:
    """The verdict and the rewards of one rollout.

    If the task has no verdict, `status`, `valid_syntax`, `passed` and `success` are None.
    """

    status: Status | None
    valid_syntax: bool | None
    constraints_met: bool
    rewards: RewardValues  # by name, before weighting
    reward: float | None  # the weighted sum; None if the rollout is unscored
    detail: str = ""  # the first test that failed, and how
    anchor_share: float = 0.0
    anchor_holds_answer: bool | None = None
    measures: dict[str, float] | None = None  # the verifier's own, such as edit similarity
    extras: dict[str, Any] | None = None  # what the rewards logged besides their values

    @property
    def passed(self) -> bool | None:
        return None if self.status is None else self.status is Status.PASSED

    @property
    def success(self) -> bool | None:
        return self.passed and self.constraints_met


class Grader:
    """Computes the weighted rewards of rollouts. Constraints and any tests are always checked, whatever the rewards.

    `steps` is the length of training, which a reward written for TRL may read from its `trainer_state`.
    """

    def __init__(self, rewards: Sequence[RewardLike], steps: int = 1) -> None:
        with gathering() as problems:
            self.rewards = [reward for each in rewards if (reward := problems.attempt(partial(Reward, each)))]
        self.trainer_state = finished_state(steps)
        self.built_at = time.time()
        names = [reward.name for reward in self.rewards]
        if not names:
            raise InputError("There is no reward. Name at least one.")
        if twice := [name for name in names if names.count(name) > 1]:
            raise InputError(f"Two rewards are called '{twice[0]}'. Logs go by that name, so give one a label.")

    @cached_property
    def identity(self) -> str:
        """A digest of all that a grade depends on, besides the task and the rollout."""
        rewards = [(each.name, each.weight, each.settings.options, each.code) for each in self.rewards]
        data = [data_digest(each.source, each.settings.options, self.built_at) for each in self.rewards]
        graders = packages_digest("anchordlm.rewards", "anchordlm.envs", "anchordlm.core")
        return digest([rewards, data, graders, *map(version, ("math-verify", "sympy", "markdown-it-py"))])

    def during(self, trainer_state: Any) -> Self:
        """Return a grader with the same rewards, which are given this `trainer_state`."""
        grader = copy(self)
        grader.trainer_state = trainer_state
        return grader

    def without_token_ids(self) -> Self:
        """Return a grader with only the rewards that need no token ids."""
        grader = copy(self)
        grader.rewards = [reward for reward in self.rewards if not reward.convention.needs_token_ids]
        return grader

    def check_tasks(self, tasks: Sequence[Task]) -> None:
        """Refuse tasks with no verdict where these rewards need one, or where the other tasks have one."""
        if not (task := next((task for task in tasks if not task.has_verdict), None)):
            return
        fault = f"Task {task.task_id} has no tests and no answer, so anything would pass."
        if any(other.has_verdict for other in tasks):
            raise InputError(f"{fault} Give them to every task, or to none.")
        need_verdicts: list[object] = [built_in.tests, built_in.success, built_in.share_passed]
        if not task.is_code:
            need_verdicts.append(built_in.syntax)
        if reward := next((reward for reward in self.rewards if reward.source in need_verdicts), None):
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
        """Grade a batch of rollouts. `token_ids` are those that the model wrote for each text, where they are known."""
        responses = [
            RewardInput(task, list(pinned), task.until_stop(text), ids, extras={})
            for task, pinned, text, ids in zip(tasks, anchors, texts, token_ids or [None] * len(tasks), strict=True)
        ]
        if not responses:
            return []
        # The tests run in parallel here. Rewards that ask for a verdict later get it from the cache.
        tested = [row for row, task in enumerate(tasks) if task.has_verdict]
        results = built_in.verdicts([tasks[row] for row in tested], [responses[row].text for row in tested])
        verdicts = dict(zip(tested, results, strict=True))
        started = [reward.start(responses, self.trainer_state) for reward in self.rewards]
        values: list[RewardValues] = [{} for _ in responses]
        for wait in started:
            for row, part in zip(values, wait(), strict=True):
                row.update(part)
        return [self._grade(response, verdicts.get(row), values[row]) for row, response in enumerate(responses)]

    def _total(self, values: RewardValues) -> float | None:
        """Return the weighted sum. As in TRL, a reward written for it may abstain as long as another has a value."""
        weighted = [reward for reward in self.rewards if reward.weight]
        abstaining = [reward for reward in weighted if values[reward.name] is None]
        if abstaining and (abstaining == weighted or not all(reward.convention.may_abstain for reward in abstaining)):
            return None
        return sum((reward.weight * (values[reward.name] or 0.0) for reward in weighted), 0.0)

    def _grade(self, response: RewardInput, verdict: Verdict | None, values: RewardValues) -> Grade:
        task, anchors, text = response.task, response.anchors, response.text
        is_fault = verdict is not None and verdict.status is Status.GRADER_FAULT
        grade = Grade(
            status=None,
            valid_syntax=None,
            constraints_met=built_in.constraints(task, anchors, text) == 1,
            rewards=values,
            reward=None if is_fault else self._total(values),
            anchor_share=anchor_share(anchors, text),
            extras=_as_saveable(response.extras) if response.extras else None,
        )
        if verdict is None:
            return grade
        return replace(
            grade,
            status=verdict.status,
            valid_syntax=bool(built_in.syntax(task, anchors, text)),
            detail=verdict.detail,
            measures=verdict.measures,
            anchor_holds_answer=holds_answer(task, anchors, text, verdict.status is Status.PASSED),
        )


def verdict_rates(grades: Sequence[Grade]) -> dict[str, float]:
    """Return the pass rate and the success rate of the rollouts that have a verdict, for a trainer's log."""
    if not (judged := [grade for grade in grades if grade.status and grade.status.is_judged]):
        return {}
    return {
        "pass_rate": fmean(bool(grade.passed) for grade in judged),
        "success_rate": fmean(bool(grade.success) for grade in judged),
    }


def anchor_share(anchors: Sequence[Anchor], text: str) -> float:
    """Return the share of a text's characters, apart from white space, that its anchors supplied."""
    rest = whole = _without_spaces(text)
    for anchor in anchors:
        rest = rest.replace(_without_spaces(anchor.text), "", 1)
    return 1 - len(rest) / len(whole) if whole else 0.0


def known_answer(task: Task) -> str | None:
    """Return a task's final answer, if it has one. A reasoning-gym task keeps it in its metadata."""
    return task.metadata.get("answer") if isinstance(task.verifier, GymScorer) else task.answer


def holds_answer(task: Task, anchors: Sequence[Anchor], text: str, passed: bool) -> bool | None:
    """Return whether the anchors contain the right final answer, or None for code, which has no final answer."""
    if task.is_code:
        return None
    answer = known_answer(task)
    if answer is None and passed:
        answer = built_in.final_answer(text)
    if not answer or not anchors:
        return False
    gold, pieces = _without_unit(answer), [anchor.text for anchor in in_order(anchors)]
    number = read_number(gold)
    if number is None or not re.fullmatch(r"[-+\d.]+", gold) or (task.verifier and not known_answer(task)):
        return _without_spaces(gold) in _without_spaces(_without_unit("".join(pieces)))
    numerals = re.findall(r"(?:(?<![\w)])-)?\d+(?:\.\d+)?", " ".join(map(_without_unit, pieces)))
    return number in map(read_number, numerals)


def _without_unit(text: str) -> str:
    latex = re.sub(r"(?<=\d),(?=\d{3}\b)", "", plain_latex(text))
    return read_quantity(latex)[0]


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _as_saveable(value: Any) -> Any:
    """Convert what a reward logged to JSON's types. NaN becomes None, and an unknown object becomes its text."""
    text = json.dumps(value, skipkeys=True, default=lambda part: getattr(part, "tolist", part.__str__)())
    return json.loads(text, parse_constant=lambda _: None)

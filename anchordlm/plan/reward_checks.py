"""Try a recipe's rewards on answers whose worth is known: the references, and one that does nothing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from anchordlm.core.canvas import Anchor
from anchordlm.core.task import Task
from anchordlm.rewards import Status
from anchordlm.rewards.conventions import ground_truth
from anchordlm.rewards.grader import Grade, Grader
from anchordlm.rewards.programs import do_nothing
from anchordlm.rewards.verifiers import is_patch_task
from anchordlm.utils.digests import is_ours
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import bar, log

_CHUNK = 128
_TASKS_TRIED = 20  # before a run
_TOTAL = ""  # in the place of a reward's name: the weighted sum
_ANSWER_FORMS = (
    "{}",
    "The answer is \\boxed{{{}}}",
    "#### {}",
    "<answer>{}</answer>",
    "<think>\nLet me see.\n</think>\n\\boxed{{{}}}",
    "<think>\nLet me see.\n</think>\n<answer>\n{}\n</answer>",
)
Encode = Callable[[str], list[int]]  # the backbone's tokenizer, for rewards that read token ids


@dataclass(frozen=True)
class FlatRewards:
    """Rewards that give right answers and doing nothing the same value, on every task that was tried."""

    rewards: list[str]  # the user's own; a built-in one may be flat by design, as `syntax` is
    is_total: bool
    tasks: int

    def __str__(self) -> str:
        names = " and ".join(self.rewards)
        subject = "The total reward" if self.is_total else f"The reward {names}"
        return (
            f"{subject} is the same for a right answer as for doing nothing, on all {self.tasks} tasks tried, so it "
            f"may teach nothing. Check that {names or 'each reward'} reads the text, and compares it with the right "
            "field."
        )


@dataclass(frozen=True)
class Audit:
    """What `check` finds: the grades of the references and of do-nothing answers, by task id."""

    references: dict[str, Grade]
    do_nothing: dict[str, Grade]
    flat: FlatRewards | None = None

    @property
    def failing(self) -> dict[str, Grade]:
        waiting = self.unjudged
        return {
            name: grade for name, grade in self.references.items() if grade.success is False and name not in waiting
        }

    @property
    def unjudged(self) -> set[str]:
        return {name for name, grade in self.references.items() if grade.status is Status.UNJUDGED}

    @property
    def too_easy(self) -> list[str]:
        return [name for name, grade in self.do_nothing.items() if grade.passed]

    @property
    def unrewarded(self) -> list[str]:
        """The tasks whose verdicts are right, but where doing nothing earns as much as the reference."""
        pairs = ((name, good, self.do_nothing[name]) for name, good in self.references.items() if good.success)
        return [
            name
            for name, good, idle in pairs
            if not idle.passed and good.reward is not None and idle.reward is not None and idle.reward >= good.reward
        ]

    @property
    def is_flat(self) -> bool:
        return self.flat is not None and self.flat.is_total

    @property
    def has_faults(self) -> bool:
        return bool(self.failing or self.too_easy or self.is_flat)


def audit(tasks: Sequence[Task], grader: Grader, encode: Encode | None = None) -> Audit:
    """Grade each reference and each do-nothing answer. Without `encode`, rewards that read token ids are left out."""
    known = [task for task in tasks if task.reference]
    with bar("check", len(known) + len(tasks)) as progress:
        references = _grade(known, [task.reference or "" for task in known], grader, encode, progress.update)
        idle = _grade(tasks, list(map(do_nothing, tasks)), grader, encode, progress.update)
    return Audit(references, idle, _find_flat(tasks, references, idle, grader, encode))


def check_signal(tasks: Sequence[Task], grader: Grader, encode: Encode | None = None) -> None:
    """Try the rewards on a few tasks, so that a broken one shows now and not after the warm start."""
    for reward in grader.rewards:
        reward.check(tasks)
    tasks = _spread(tasks)
    grades = _grade(tasks, [task.reference or "pass" for task in tasks], grader, encode)
    if any(map(is_patch_task, tasks)):  # their verdicts come later
        return
    _check_some_have_a_reward(grades, grader)
    references = {task.task_id: grades[task.task_id] for task in tasks if task.reference}
    judged = [(name, grade) for name, grade in references.items() if grade.status]
    if judged and not any(grade.passed for _, grade in judged):
        name, grade = judged[0]
        raise InputError(
            f"None of {len(judged)} references tried passes its own tests (task {name}: {grade.status}). "
            "`anchordlm check` lists them all."
        )
    known = [task for task in tasks if task.reference or _has_final_answer(task)]
    idle = _grade(known, list(map(do_nothing, known)), grader, encode)
    if flat := _find_flat(known, references, idle, grader, encode):
        log.warning("%s", flat)


def _check_some_have_a_reward(grades: dict[str, Grade], grader: Grader) -> None:
    if any(grade.reward is not None for grade in grades.values()):
        return
    task_id, first = next(iter(grades.items()))
    if first.status is Status.GRADER_FAULT:
        raise InputError(f"Task {task_id} can't be graded: {first.detail}.")
    names = ", ".join(part.name for part in grader.rewards if part.weight and first.rewards.get(part.name) is None)
    raise InputError(f"The reward {names} gave no value on any of {len(grades)} tasks, so nothing could be learned.")


def _find_flat(
    tasks: Sequence[Task], references: dict[str, Grade], idle: dict[str, Grade], grader: Grader, encode: Encode | None
) -> FlatRewards | None:
    """Find the rewards that pay no more for a right answer than for doing nothing, whose grades are `idle`.

    A task's final answer counts as a right answer too, in each usual way of marking it.
    """
    right, answered = list(references.items()), _spread(list(filter(_has_final_answer, tasks)))
    weighted = [reward for reward in grader.rewards if reward.weight]
    own = [reward.name for reward in weighted if not is_ours(reward.source)]

    def differs(reward: str) -> bool:
        return any(_value(reward, grade) != _value(reward, idle[task_id]) for task_id, grade in right)

    def is_flat(reward: str) -> bool:
        return any(_value(reward, grade) is not None for _, grade in right) and not differs(reward)

    for mark in _ANSWER_FORMS:
        if all(map(differs, [_TOTAL, *own])):
            break
        right += _grade(answered, [mark.format(ground_truth(task)) for task in answered], grader, encode).items()
    were_all_tried = all(reward.name in grade.rewards for reward in weighted for _, grade in right)
    is_total, flat = were_all_tried and is_flat(_TOTAL), list(filter(is_flat, own))
    if flat and not is_total:
        flat = _blind_to_anchors(flat, _spread(tasks), idle, grader, encode)
    return FlatRewards(flat, is_total, len(dict(right))) if flat or is_total else None


def _blind_to_anchors(
    rewards: list[str], tasks: Sequence[Task], idle: dict[str, Grade], grader: Grader, encode: Encode | None
) -> list[str]:
    """Leave out the rewards that judge the anchors. Beside other rewards, those needn't judge the text."""
    anchored = _grade(tasks, list(map(do_nothing, tasks)), grader, encode, is_pinned=True).items()
    return [
        name for name in rewards if all(_value(name, grade) == _value(name, idle[task]) for task, grade in anchored)
    ]


def _has_final_answer(task: Task) -> bool:
    """Return whether a task has a final answer. One with no verdict may have it in a column that its rewards read."""
    return task.answer is not None or (not task.has_verdict and isinstance(ground_truth(task), str | int | float))


def _value(reward: str, grade: Grade) -> float | None:
    return grade.reward if reward == _TOTAL else grade.rewards.get(reward)


def _spread(tasks: Sequence[Task]) -> Sequence[Task]:
    """Return a few of the tasks, from all over the list."""
    return tasks[:: max(1, math.ceil(len(tasks) / _TASKS_TRIED))]


def _grade(
    tasks: Sequence[Task],
    texts: Sequence[str],
    grader: Grader,
    encode: Encode | None,
    advance: Callable[[int], object] | None = None,
    is_pinned: bool = False,
) -> dict[str, Grade]:
    """Grade a text for each task. If it `is_pinned`, an anchor is taken to have supplied the whole text."""
    grader = grader if encode else grader.without_token_ids()
    grades: dict[str, Grade] = {}
    for start in range(0, len(tasks), _CHUNK):
        chunk, answers = tasks[start : start + _CHUNK], texts[start : start + _CHUNK]
        anchors = [[Anchor(text, 0)] if is_pinned and text else [] for text in answers]
        graded = grader.grade(chunk, anchors, answers, list(map(encode, answers)) if encode else None)
        grades |= zip((task.task_id for task in chunk), graded, strict=True)
        if advance:
            advance(len(chunk))
    return grades

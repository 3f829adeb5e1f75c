"""Try a recipe's rewards on answers whose worth is known: the references, and one that does nothing."""

from collections.abc import Sequence
from dataclasses import dataclass

from anchordlm.core.task import Task
from anchordlm.rewards import Status
from anchordlm.rewards.grader import Grade, Grader
from anchordlm.rewards.idle import do_nothing
from anchordlm.utils.logging import bar

_CHUNK = 128


@dataclass(frozen=True)
class Audit:
    """Grades by task id."""

    references: dict[str, Grade]
    do_nothing: dict[str, Grade]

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
        """Tasks where the verdicts are right, but doing nothing earns as much as the reference."""
        pairs = ((name, good, self.do_nothing[name]) for name, good in self.references.items() if good.success)
        return [
            name
            for name, good, idle in pairs
            if not idle.passed and good.reward is not None and idle.reward is not None and idle.reward >= good.reward
        ]


def audit(tasks: Sequence[Task], grader: Grader) -> Audit:
    answers = [(task, task.reference) for task in tasks if task.reference]
    known = len(answers)
    answers += [(task, do_nothing(task)) for task in tasks]
    grades: list[tuple[str, Grade]] = []
    with bar("check", len(answers)) as progress:
        while chunk := answers[len(grades) : len(grades) + _CHUNK]:
            chunk_tasks, texts = zip(*chunk, strict=True)
            grades += zip(
                (task.task_id for task in chunk_tasks),
                grader.grade(chunk_tasks, [[]] * len(chunk_tasks), texts),
                strict=True,
            )
            progress.update(len(chunk))
    return Audit(dict(grades[:known]), dict(grades[known:]))

"""The built-in rewards. Like a user's own, each is a plain function of the task, the anchors and the denoised text."""

from collections.abc import Sequence

from anchordlm.core.canvas import Anchor
from anchordlm.core.task import Task
from anchordlm.rewards.constraint_checks import meets_constraint
from anchordlm.rewards.execution import Verifier, run_all, run_tests, verdicts
from anchordlm.rewards.maths.extraction import final_answer, last_stated_answer
from anchordlm.rewards.parsing import is_valid
from anchordlm.rewards.programs import program
from anchordlm.rewards.sandbox.isolation import isolation
from anchordlm.rewards.sandbox.protocol import Status, Verdict

__all__ = [
    "Status",
    "Verdict",
    "constraints",
    "final_answer",
    "isolation",
    "program",
    "run_all",
    "run_tests",
    "share_passed",
    "success",
    "syntax",
    "tests",
    "verdicts",
]


def tests(task: Task, anchors: Sequence[Anchor], text: str) -> float | None:
    """Return 1 if every test passes or the final answer is right, and else 0. None means that it wasn't judged."""
    status = run_tests(task, text)
    return float(status is Status.PASSED) if status.is_judged else None


def share_passed(
    tasks: Sequence[Task], anchors: Sequence[Sequence[Anchor]], texts: Sequence[str]
) -> list[float | None]:
    """Return the share of each task's tests that pass. This reward is batched."""
    results = verdicts(tasks, texts)
    failed = [row for row, verdict in enumerate(results) if verdict.status is not Status.PASSED]
    again = verdicts([tasks[row] for row in failed], [texts[row] for row in failed], every=True)
    for row, verdict in zip(failed, again, strict=True):
        results[row] = verdict
    return [verdict.share if verdict.status.is_judged else None for verdict in results]


def syntax(task: Task, anchors: Sequence[Anchor], text: str) -> float | None:
    """Return 1 if the program compiles or, for a task that isn't code, if a final answer is marked as one. Else 0."""
    source = program(task, text)
    if task.is_python:
        return float(is_valid(source))
    if isinstance(task.verifier, Verifier):
        return float(bool(task.verifier.answer(source).strip()))
    if not task.is_code:
        stated = last_stated_answer(source)
        return float(bool(stated and stated.format))
    status = run_tests(task, text)
    return None if status is Status.GRADER_FAULT else float(status is not Status.SYNTAX_ERROR)


def constraints(task: Task, anchors: Sequence[Anchor], text: str) -> float:
    """Return the share of the task's constraints that hold, or 1 if it has none."""
    if not task.constraints:
        return 1.0
    source = program(task, text)
    return sum(meets_constraint(task, constraint, source) for constraint in task.constraints) / len(task.constraints)


def success(task: Task, anchors: Sequence[Anchor], text: str) -> float | None:
    """Return 1 if the tests pass and every constraint holds, and else 0. None means that it wasn't judged."""
    passed = tests(task, anchors, text)
    return passed and float(constraints(task, anchors, text) == 1)

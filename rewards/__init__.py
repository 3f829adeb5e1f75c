"""Built-in rewards. Like a user's own, each is a plain function of the task, the anchors and the denoised text."""

from collections.abc import Sequence

from anchordlm.rewards.execution import run_tests
from anchordlm.rewards.programs import is_valid, program
from anchordlm.rewards.sandbox.pool import Status
from anchordlm.rewards.trees import holds

from anchordlm import Anchor, Task

__all__ = ["Status", "constraints", "program", "run_tests", "success", "syntax", "tests"]


def tests(task: Task, anchors: Sequence[Anchor], text: str) -> float | None:
    """1 if every test passes, else 0. None if the grader failed, which leaves the rollout out of the update."""
    status = run_tests(task, text)
    return None if status is Status.GRADER_FAULT else float(status is Status.PASSED)


def syntax(task: Task, anchors: Sequence[Anchor], text: str) -> float:
    """1 if the program is valid Python with at least one statement, else 0."""
    return float(is_valid(program(task, text)))


def constraints(task: Task, anchors: Sequence[Anchor], text: str) -> float:
    """The share of the task's constraints that hold; 1 if it has none. An invalid program meets none."""
    if not task.constraints:
        return 1.0
    source = program(task, text)
    return sum(holds(constraint, source) for constraint in task.constraints) / len(task.constraints)


def success(task: Task, anchors: Sequence[Anchor], text: str) -> float | None:
    """1 if the tests pass and every constraint holds, else 0."""
    passed = tests(task, anchors, text)
    return passed and float(constraints(task, anchors, text) == 1)

"""Keep the tests that a project's own code passes in the sandbox, and the holes that those tests check."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from anchordlm import InputError, Task
from anchordlm.envs.python_project.tests import Test
from anchordlm.rewards import Status, Verdict, verdicts
from anchordlm.rewards.idle import do_nothing
from anchordlm.utils.logging import bar

_CHUNK = 64
_IDLE_SECONDS = 0.25  # at least; without one line, many a loop never ends


class Draft(NamedTuple):
    task: Task  # with no tests yet
    tests: list[Test]
    with_tests: Callable[[Sequence[Test]], Task]


def sifted(drafts: Sequence[Draft], left_out: Counter[str]) -> list[Task]:
    """`left_out` gets the number of the others, by cause."""
    trials = {_key(draft, test): draft.with_tests([test]) for draft in drafts for test in draft.tests}
    results = dict(
        zip(trials, _run("references", list(trials.values()), lambda task: task.reference or ""), strict=True)
    )
    tasks, hurried, failure = [], [], ""
    for draft in drafts:
        tried = [(test, results[_key(draft, test)]) for test in draft.tests]
        if passed := [(test, verdict) for test, verdict in tried if verdict.status is Status.PASSED]:
            tasks.append(draft.with_tests([test for test, _ in passed]))
            seconds = _IDLE_SECONDS + 5 * sum(verdict.cpu_seconds for _, verdict in passed)
            hurried.append(replace(tasks[-1], cpu_seconds=seconds))
        else:
            failure = failure or f"{draft.task.problem}: {' '.join(tried[0][1].detail.split()):.150}"
            left_out[f"fail their own tests in the sandbox (such as {failure})"] += 1
    idle = _run("doing nothing", hurried, do_nothing)
    checked = [task for task, verdict in zip(tasks, idle, strict=True) if verdict.status is not Status.PASSED]
    left_out.update(["pass their tests when left empty"] * (len(tasks) - len(checked)))
    return checked


def _key(draft: Draft, test: Test) -> tuple[str, str]:
    """With its references in place, a file is the same for all its holes."""
    return draft.task.metadata["file"], test.text


def _run(name: str, tasks: Sequence[Task], answer: Callable[[Task], str]) -> list[Verdict]:
    results: list[Verdict] = []
    with bar(name, len(tasks)) as progress:
        while chunk := tasks[len(results) : len(results) + _CHUNK]:
            results += verdicts(chunk, list(map(answer, chunk)))
            progress.update(len(chunk))
    if faults := [verdict.detail for verdict in results if verdict.status is Status.GRADER_FAULT]:
        raise InputError(f"The sandbox failed while it tried the project's tests ({faults[0]}). Try again.")
    return results

"""Keep the tests that a project's own code passes in the sandbox, and the holes that those tests check."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from anchordlm import InputError, Task
from anchordlm.envs.python_project.tests import Test
from anchordlm.rewards import Status, Verdict, verdicts
from anchordlm.rewards.idle import do_nothing
from anchordlm.utils.logging import bar, log

_CHUNK = 64
_IDLE_SECONDS = 0.25  # at least; without one line, many a loop never ends


class Draft(NamedTuple):
    task: Task  # with no tests yet
    tests: list[Test]
    with_tests: Callable[[Sequence[Test]], Task]


class _Trials:
    """The verdicts on the project's own code. With its references in place, a file is the same for all its holes."""

    def __init__(self) -> None:
        self._verdicts: dict[tuple[str, ...], Verdict] = {}

    def run(self, name: str, trials: Iterable[tuple[Draft, Sequence[Test]]]) -> None:
        new = {key: trial for trial in trials if (key := _key(*trial)) not in self._verdicts}
        if tasks := [draft.with_tests(tests) for draft, tests in new.values()]:
            self._verdicts.update(zip(new, _run(name, tasks, _reference), strict=True))

    def verdict(self, draft: Draft, tests: Sequence[Test]) -> Verdict:
        if (key := _key(draft, tests)) not in self._verdicts:
            (self._verdicts[key],) = _grade([draft.with_tests(tests)], _reference)
        return self._verdicts[key]

    def passes(self, draft: Draft, tests: Sequence[Test]) -> bool:
        return self.verdict(draft, tests).status is Status.PASSED

    def passing_alone(self, draft: Draft) -> list[Test]:
        return [test for test in draft.tests if self.passes(draft, [test])]

    def passing_together(self, draft: Draft) -> list[Test]:
        """A test that passes alone may fail after another, as when both fill one list. Then the earlier one stays."""
        if not (alone := self.passing_alone(draft)) or self.passes(draft, alone):
            return alone
        kept: list[Test] = []
        for test in alone:
            if self.passes(draft, [*kept, test]):
                kept.append(test)
        return kept

    def failure(self, draft: Draft, test: Test) -> str:
        """The test, and why it isn't kept."""
        detail = self.verdict(draft, [test]).detail or "it fails after another test"
        name = test.text if test.file else f"a doctest of {draft.task.problem}"
        return f"{name}: {' '.join(detail.removeprefix(f'{name}: ').split()):.150}"


def sifted(drafts: Sequence[Draft], left_out: Counter[str]) -> list[Task]:
    """`left_out` gets the number of the others, by cause."""
    trials = _Trials()
    trials.run("references", ((draft, [test]) for draft in drafts for test in draft.tests))
    trials.run("tests together", ((draft, tests) for draft in drafts if (tests := trials.passing_alone(draft))))
    tested = [(draft, tests) for draft in drafts if (tests := trials.passing_together(draft))]
    if failed := [draft for draft in drafts if not trials.passing_alone(draft)]:
        example = trials.failure(failed[0], failed[0].tests[0])
        left_out[f"fail their own tests in the sandbox (such as {example})"] = len(failed)
    idle = _run("doing nothing", [_hurried(*trial, trials.verdict(*trial)) for trial in tested], do_nothing)
    checked = [trial for trial, verdict in zip(tested, idle, strict=True) if verdict.status is not Status.PASSED]
    left_out.update(["pass their tests when left empty"] * (len(tested) - len(checked)))
    _log_dropped(checked, trials)
    return [draft.with_tests(tests) for draft, tests in checked]


def _hurried(draft: Draft, tests: Sequence[Test], reference: Verdict) -> Task:
    return replace(draft.with_tests(tests), cpu_seconds=_IDLE_SECONDS + 5 * reference.cpu_seconds)


def _log_dropped(checked: Sequence[tuple[Draft, list[Test]]], trials: _Trials) -> None:
    dropped = {test.text: (draft, test) for draft, kept in checked for test in draft.tests if test not in kept}
    if dropped:
        log.warning(
            "Some tasks are kept without the tests that the project's own code doesn't pass in the sandbox: "
            "%s in all, such as %s",
            f"{len(dropped):,}",
            trials.failure(*next(iter(dropped.values()))),
        )


def _key(draft: Draft, tests: Sequence[Test]) -> tuple[str, ...]:
    return draft.task.metadata["file"], *(test.text for test in tests)


def _reference(task: Task) -> str:
    return task.reference or ""


def _run(name: str, tasks: Sequence[Task], answer: Callable[[Task], str]) -> list[Verdict]:
    results: list[Verdict] = []
    with bar(name, len(tasks)) as progress:
        while chunk := tasks[len(results) : len(results) + _CHUNK]:
            results += _grade(chunk, answer)
            progress.update(len(chunk))
    return results


def _grade(tasks: Sequence[Task], answer: Callable[[Task], str]) -> list[Verdict]:
    results = verdicts(tasks, list(map(answer, tasks)))
    if faults := [verdict.detail for verdict in results if verdict.status is Status.GRADER_FAULT]:
        raise InputError(f"The sandbox failed while it tried the project's tests ({faults[0]}). Try again.")
    return results

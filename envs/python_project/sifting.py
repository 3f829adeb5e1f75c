"""Keep the tests that a project's own code passes in the sandbox, and the holes that those tests check."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from anchordlm import Task
from anchordlm.envs.python_project.tests import Test
from anchordlm.envs.python_project.trials import cause_of
from anchordlm.rewards import Status, Verdict, verdicts
from anchordlm.rewards.idle import do_nothing

MOST_TESTS = 1000  # for one function, since every answer is run against them all
FAILING = "fail their own tests in the sandbox"
_IDLE_SECONDS = 0.25  # at least; without one line, many a loop never ends

Draft = Callable[[Sequence[Test]], Task]  # makes a hole's task, with any tests


class Sifted(NamedTuple):
    """What has become of one function's holes."""

    tasks: list[Task]
    causes: list[str]  # one for each hole that is left out
    dropped: dict[str, str]  # the cause for each test that is left out, by its name


def sift(drafts: Sequence[Draft], tests: Sequence[Test]) -> Sifted:
    """Try the holes of one function. With its reference in place, a file is the same for all of them."""
    if not drafts:
        return Sifted([], [], {})
    if len(tests) > MOST_TESTS:
        return Sifted([], [f"are run by over {MOST_TESTS:,} tests"] * len(drafts), {})

    @cache
    def reference(*chosen: Test) -> Verdict:
        task = drafts[0](chosen)
        return _grade(task, task.reference or "")

    kept, dropped = list(tests), {}
    while kept and reference(*kept).status is not Status.PASSED:
        test = kept.pop(_first_failing(kept, reference))
        name = test.text if test.file else f"a doctest of {drafts[0](()).problem}"
        dropped[name] = cause_of(reference(test)).removeprefix(f"{name}: ") or "it fails after another test"
    if not kept:
        return Sifted([], [FAILING] * len(drafts), dropped)
    seconds = _IDLE_SECONDS + 5 * reference(*kept).cpu_seconds
    causes = [_unchecked(draft, kept, seconds) for draft in drafts]
    tasks = [draft(kept) for draft, cause in zip(drafts, causes, strict=True) if not cause]
    return Sifted(tasks, list(filter(None, causes)), dropped)


def _first_failing(tests: Sequence[Test], reference: Callable[..., Verdict]) -> int:
    """A test that passes alone may fail after another, as when both fill one list. Then the earlier one stays."""
    lengths = range(1, len(tests))
    return bisect_left(lengths, True, key=lambda length: reference(*tests[:length]).status is not Status.PASSED)


def _unchecked(draft: Draft, tests: Sequence[Test], seconds: float) -> str | None:
    """The cause, if these tests don't check a hole.

    An empty hole can make a test crash that would take any wrong value, so a crash counts only in a sound test.
    """

    def idle(chosen: Sequence[Test]) -> Status:
        task = replace(draft(chosen), cpu_seconds=seconds)
        return _grade(task, do_nothing(task)).status

    if (status := idle(tests)) is Status.PASSED:
        return "pass their tests when left empty"
    sound = [test for test in tests if test.is_sound]
    if status is Status.WRONG_ANSWER or len(sound) == len(tests) or (sound and idle(sound) is not Status.PASSED):
        return None
    return "have no test that asserts anything of their result"


def _grade(task: Task, answer: str) -> Verdict:
    (verdict,) = verdicts([task], [answer])
    cause_of(verdict)  # raises a fault of the sandbox's
    return verdict

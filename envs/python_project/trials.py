"""Run many trials of a project's own code in the sandbox, side by side and with a progress bar."""

from collections.abc import Callable, Iterator, Sequence
from multiprocessing.pool import ThreadPool
from typing import TypeVar

from anchordlm import InputError
from anchordlm.rewards import Status, Verdict
from anchordlm.rewards.sandbox.pool import SIZE
from anchordlm.utils.logging import bar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def in_parallel(name: str, trial: Callable[[Item], Outcome], items: Sequence[Item]) -> Iterator[tuple[Item, Outcome]]:
    """Give each item with the outcome of its trial, in their order."""
    if not items:
        return
    # These threads are daemons, so Ctrl-C waits for no trial. The one more prepares its job while the others wait.
    with bar(name, len(items)) as progress, ThreadPool(SIZE + 1) as threads:
        for pair in zip(items, threads.imap(trial, items), strict=True):
            yield pair
            progress.update()


def cause_of(verdict: Verdict) -> str:
    """Say on one line why a trial failed. A fault of the sandbox's says nothing of the project, so it is raised."""
    if verdict.status is Status.GRADER_FAULT:
        raise InputError(f"The sandbox failed while it tried the project's tests ({verdict.detail}). Try again.")
    return f"{' '.join(verdict.detail.split()):.240}"

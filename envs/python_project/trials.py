"""Run many trials of a project's own code in the sandbox, side by side and with a progress bar."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from anchordlm import InputError
from anchordlm.rewards import Status, Verdict
from anchordlm.rewards.sandbox.pool import SIZE
from anchordlm.utils.logging import bar

Item, Outcome = TypeVar("Item"), TypeVar("Outcome")


def in_parallel(name: str, trial: Callable[[Item], Outcome], items: Sequence[Item]) -> Iterator[tuple[Item, Outcome]]:
    """Give each item with the outcome of its trial, in their order."""
    if not items:
        return
    threads = ThreadPoolExecutor(SIZE + 1)  # the one more prepares its job while the others wait
    try:
        with bar(name, len(items)) as progress:
            futures = deque(threads.submit(trial, item) for item in items)
            for item in items:
                yield item, futures.popleft().result()
                progress.update()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def cause_of(verdict: Verdict) -> str:
    """Say on one line why a trial failed. A fault of the sandbox's says nothing of the project, so it is raised."""
    if verdict.status is Status.GRADER_FAULT:
        raise InputError(f"The sandbox failed while it tried the project's tests ({verdict.detail}). Try again.")
    return f"{' '.join(verdict.detail.split()):.240}"

"""Rank candidates, such as checkpoints or decodings. Two are compared on the tasks that both have a value for.

A candidate is a record with a summary of each score, and in `by_task` the values behind it. A score that has none
there, such as a checkpoint's step, is compared as it stands.

A grader fault or a reward's None is no value. Taken as 0, it would beat every negative reward; left out of one
candidate's mean alone, it would favour the candidate that has no value on the hard tasks.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cmp_to_key
from statistics import fmean
from typing import Any

from anchordlm.rewards import Status

Scored = Mapping[str, Any]


def if_judged(status: str | None, value: float | None) -> float | None:
    """Return a rollout's value, or None if its status says nothing of the answer."""
    return value if status is None or Status(status).is_judged else None


def scored(**by_task: Sequence[float | None]) -> dict[str, Any]:
    """Make a candidate from its values on each task, with the mean of those that it has."""
    return {name: known_mean(values) for name, values in by_task.items()} | {"by_task": by_task}


def known_mean(values: Sequence[float | None]) -> float | None:
    """Return the mean of the values that aren't None, or None if there are none."""
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def task_values(candidate: Scored, name: str) -> Sequence[float | None]:
    """Return the values behind one of a candidate's scores, which may be none."""
    return candidate["by_task"].get(name, [])


def count_known(values: Sequence[float | None]) -> int:
    return sum(value is not None for value in values)


def on_shared_tasks(first: Scored, second: Scored, name: str) -> tuple[float | None, float | None]:
    """Return two candidates' scores on the tasks that both have a value for."""
    ours, theirs = task_values(first, name), task_values(second, name)
    if not ours or not theirs or None not in (*ours, *theirs):
        return first[name], second[name]
    shared = [pair for pair in zip(ours, theirs, strict=True) if None not in pair]
    return known_mean([value for value, _ in shared]), known_mean([value for _, value in shared])


def on_one_set_of_tasks(candidates: Sequence[Scored]) -> list[dict[str, Any]]:
    """Restate each score on the tasks that all the candidates have a value for, as the points of one curve need.

    A candidate with no value at all is passed over, so that it doesn't empty the others. `by_task` is restated too.
    """
    restated = [dict(candidate) for candidate in candidates]
    for name in {name for candidate in restated for name in candidate["by_task"]}:
        valued = [candidate for candidate in restated if count_known(task_values(candidate, name))]
        shared = [None not in values for values in zip(*(each["by_task"][name] for each in valued), strict=True)]
        for candidate in valued:
            own = [value if kept else None for value, kept in zip(candidate["by_task"][name], shared, strict=True)]
            candidate |= {name: known_mean(own), "by_task": candidate["by_task"] | {name: own}}
    return restated


def ranking(*names: str) -> Callable[[Scored], Any]:
    """Return a key for `max` or `sorted`. The first score decides, and each later one breaks ties."""

    def compare(first: Scored, second: Scored) -> int:
        for name in names:
            ours, theirs = on_shared_tasks(first, second, name)
            if ours is None or theirs is None:  # they share no task, so the one with more values leads
                ours, theirs = (count_known(task_values(each, name) or [each[name]]) for each in (first, second))
            if ours != theirs:
                return 1 if ours > theirs else -1
        return 0

    return cmp_to_key(compare)

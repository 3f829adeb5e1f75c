"""Arithmetic word problems of several steps, made on the spot.

Each has many right solutions, which differ in wording and layout. Its final answer appears nowhere else in the problem
or its working, so an anchor that is barred from holding the answer can still hold anything else.
"""

import operator
import random
from collections.abc import Callable, Iterator
from itertools import islice, product
from typing import Annotated, NamedTuple

from pydantic import Field

from anchordlm import InputError, Splits, Task

Count = Annotated[int, Field(gt=0)]


class Event(NamedTuple):
    words: str
    symbol: str
    apply: Callable[[int, int], int]
    number: int


EVENTS = [
    *(Event(f"gets {number}", "+", operator.add, number) for number in range(1, 5)),
    *(Event(f"loses {number}", "-", operator.sub, number) for number in range(1, 5)),
    Event("doubles them", "*", operator.mul, 2),
]
NAMES, THINGS = ("Ana", "Ben", "Kim", "Omar"), ("apples", "coins", "pens", "shells")
_LARGEST = 12
_STARTS = range(2, _LARGEST + 1)
_OPENINGS = ("", "Start with {start}.\n", "{name} has {start} {things}.\n")
_STEPS = ("{sum}\n", "Then {sum}\n", "So {sum}.\n")
_ENDINGS = ("#### {answer}", "The answer is {answer}.")
_SOLUTIONS = 6  # kept for each task


def word_problems(
    test: Count = 500,
    validation: Count = 150,
    train: Count = 1400,
    steps: Annotated[int, Field(ge=2, le=6)] = 3,
) -> Splits:
    """No calculation is in two splits, and the tasks are the same whatever the run's seed."""
    tasks = list(islice(_tasks(steps), wanted := test + validation + train))
    if len(tasks) < wanted:
        raise InputError(f"There are {len(tasks)} problems of {steps} steps in all. Ask for fewer in env.")
    return Splits(tasks[test + validation :], tasks[test : test + validation], tasks[:test])


def _tasks(steps: int) -> Iterator[Task]:
    count = len(_STARTS) * len(EVENTS) ** steps
    for draw in range(count):
        rest, start = divmod(draw * 1_000_003 % count, len(_STARTS))  # a prime stride meets every calculation once
        events = [EVENTS[rest // len(EVENTS) ** place % len(EVENTS)] for place in range(steps)]
        totals = [_STARTS[start]]
        for event in events:
            totals.append(event.apply(totals[-1], event.number))
        others = {*totals[:-1], *(event.number for event in events)}
        if all(0 < total <= _LARGEST for total in totals) and totals[-1] not in others:
            yield _task(events, totals)


def _task(events: list[Event], totals: list[int]) -> Task:
    task_id = str(totals[0]) + "".join(f"{event.symbol}{event.number}" for event in events)
    rng = random.Random(task_id)
    facts = {"name": rng.choice(NAMES), "things": rng.choice(THINGS), "start": totals[0], "answer": totals[-1]}
    sums = [
        f"{before} {event.symbol} {event.number} = {after}"
        for event, before, after in zip(events, totals, totals[1:], strict=False)
    ]
    reference, *alternatives = (
        opening.format(**facts) + "".join(step.format(sum=total, **facts) for total in sums) + ending.format(**facts)
        for opening, step, ending in rng.sample(list(product(_OPENINGS, _STEPS, _ENDINGS)), _SOLUTIONS)
    )
    story = ", ".join(event.words for event in events[:-1]) + f" and {events[-1].words}"
    prompt = "{name} has {start} {things}, {story}. How many now?".format(story=story, **facts)
    return Task(task_id, prompt, reference=reference, alternatives=tuple(alternatives), answer=str(totals[-1]))

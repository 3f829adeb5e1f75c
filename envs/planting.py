"""Plant faults in right programs, and keep those that the examples expose."""

import random
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import reduce

from anchordlm.core.task import Task
from anchordlm.envs.mutations import FAMILY_OF, Edit, edits
from anchordlm.rewards import Status, verdicts
from anchordlm.rewards.sandbox.pool import POOL_SIZE
from anchordlm.utils.digests import derive_seed
from anchordlm.utils.errors import InputError

_PLACES_TRIED = 4  # for one kind, before another is drawn
_MAX_MISSES = 40  # draws of a kind in a row that give no fault, after which a problem is used up
_RUNAWAY = (Status.TIMEOUT, Status.OUT_OF_MEMORY)  # which of the two a loop ends in depends on the machine


def status(task: Task, text: str, on_examples: bool = False) -> Status:
    """Return the status of a program on a task's tests, or on its examples."""
    (verdict,) = verdicts([replace(task, tests=task.examples, cases=None) if on_examples else task], [text])
    if verdict.status is Status.GRADER_FAULT:  # leaving the program out would change the tasks from load to load
        raise InputError(f"The tests of {task.task_id} can't be run: {verdict.detail}")
    return verdict.status


def take_in_turns(streams: Sequence[Iterator[Task]], count: int | None = None) -> list[Task]:
    """Take one task from each stream in turn, up to `count` in all. A larger count only adds tasks at the end."""
    tasks: list[Task] = []
    waiting = list(streams)
    with ThreadPoolExecutor(POOL_SIZE + 1) as threads:
        while waiting and len(tasks) != count:
            turn = waiting[: count and count - len(tasks)]
            drawn = list(threads.map(lambda stream: next(stream, None), turn))
            waiting = waiting[len(turn) :] + [stream for stream, task in zip(turn, drawn, strict=True) if task]
            tasks += filter(None, drawn)
    return tasks


def faulty_tasks(task: Task, kinds: Collection[str], two_faults: float) -> Iterator[Task]:
    """Yield copies of a task whose drafts are its reference with a fault, or with two, in an order that is fixed."""
    reference, rng = task.reference or "", random.Random(f"{task.task_id} pairs")
    faults = _faults(task, kinds)
    for fault in faults:
        planted = [fault]
        if rng.random() < two_faults and (second := next((e for e in faults if _apart(reference, e, fault)), None)):
            pair = sorted([fault, second], key=lambda edit: edit.span)
            planted = pair if _exposed_as(task, _apply(pair, reference)) else planted
        draft, kind = _apply(planted, reference), "+".join(edit.kind for edit in planted)
        family = "+".join(FAMILY_OF[edit.kind] for edit in planted)
        name = f"{task.task_id}:{kind}:{derive_seed(draft) % 16**8:08x}"  # so an id never stands for another draft
        yield replace(task, task_id=name, draft=draft, metadata={**task.metadata, "kind": kind, "family": family})


def _apply(planted: list[Edit], source: str) -> str:
    return reduce(lambda text, edit: edit.apply(text), reversed(planted), source)


def _apart(source: str, one: Edit, other: Edit) -> bool:
    """Whether a line break lies between two edits."""
    first, second = sorted((one.span, other.span))
    return "\n" in source[first[1] : second[0]]


def _faults(task: Task, kinds: Collection[str]) -> Iterator[Edit]:
    """Yield edits that break the reference. The family, the kind and the place are each drawn uniformly."""
    reference, rng = task.reference or "", random.Random(task.task_id)
    unused: dict[str, list[Edit]] = {}
    for edit in edits(reference):
        if edit.kind in kinds:
            unused.setdefault(edit.kind, []).append(edit)
    misses, has_runaway = 0, False
    while (left := sorted(filter(unused.get, unused))) and misses < _MAX_MISSES:
        family = rng.choice(sorted({FAMILY_OF[kind] for kind in left}))
        choices = unused[rng.choice([kind for kind in left if FAMILY_OF[kind] == family])]
        misses += 1
        for _ in range(min(_PLACES_TRIED, len(choices))):
            place = rng.choice(sorted({edit.span for edit in choices}))
            choices.remove(edit := rng.choice([edit for edit in choices if edit.span == place]))
            failure = _exposed_as(task, edit.apply(reference))
            if failure and not (has_runaway and failure in _RUNAWAY):
                misses, has_runaway = 0, has_runaway or failure in _RUNAWAY
                yield edit
                break


def _exposed_as(task: Task, draft: str) -> Status | None:
    """Return how a draft fails the examples, if it compiles and fails both them and the tests."""
    failure = status(task, draft, on_examples=True)
    if failure in (Status.PASSED, Status.SYNTAX_ERROR):
        return None
    return failure if set(task.examples) <= set(task.tests) or status(task, draft) is not Status.PASSED else None

"""Plant faults in right programs, and keep those that the examples expose."""

import random
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import reduce
from itertools import islice
from typing import Annotated, Any

from pydantic import Field

from anchordlm.core.task import Splits, Task
from anchordlm.envs import Count
from anchordlm.envs.decontamination import overlapping
from anchordlm.envs.drafts import (
    PROMPT,
    as_whole_program,
    describe,
    draft_id,
    examples_of,
    judge,
    load_programs,
    passes,
    tidy_layout,
)
from anchordlm.envs.infill import reference_program
from anchordlm.envs.mutations import FAMILY_OF, Edit, check_kinds, edits
from anchordlm.rewards import Status
from anchordlm.rewards.parsing import is_valid
from anchordlm.rewards.sandbox.pool import POOL_SIZE
from anchordlm.utils.digests import derive_seed
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log

VALIDATION_KINDS = (  # one of each family
    "wrong_initial_value",
    "wrong_assignment",
    "wrong_target",
    "wrong_method",
    "missing_clause",
    "excess_clause",
    "over_indented",
)
_PLACES_TRIED = 4  # for one kind, before another is drawn
_MAX_MISSES = 40  # draws of a kind in a row that give no fault, after which a problem is used up
_RUNAWAY = (Status.TIMEOUT, Status.OUT_OF_MEMORY)  # which of the two a loop ends in depends on the machine


def planted_faults(
    source: str,
    faults_per_problem: Count = 4,
    validation: Count | None = None,
    test: Count | None = None,
    validation_kinds: list[str] | None = None,
    two_faults: Annotated[float, Field(ge=0, le=1)] = 0.0,
    max_program_chars: Count = 2000,
    cpu_seconds: float = 0.1,
    **source_options: Any,
) -> Splits:
    """Plant faults in the references of the env `source`, which takes any other options. A problem keeps its split.

    `validation` and `test` count tasks, and by default each of their problems gives one. Validation tasks have only
    the `validation_kinds`, and the other splits have only the other kinds.
    """
    held_out = VALIDATION_KINDS if validation_kinds is None else validation_kinds
    check_kinds(held_out)
    if not (seen := FAMILY_OF.keys() - held_out):
        raise InputError("env.validation_kinds leaves no kind of fault to train on. List fewer.")
    problems = _without_repeats(load_programs(source, source_options))

    def plant(split: str, kinds: Collection[str], each: int | None, count: int | None) -> list[Task]:
        def stream(task: Task) -> Iterator[Task]:
            if right := _right_program(replace(task, cpu_seconds=cpu_seconds), max_program_chars):
                yield from islice(_faulty_tasks(right, kinds, two_faults), each)

        shuffled = sorted(getattr(problems, split), key=lambda task: derive_seed(task.task_id))
        tasks = _take_in_turns(list(map(stream, shuffled)), count)
        if count and len(tasks) < count:
            log.warning("The %s problems give only %d of the %d tasks asked for.", split, len(tasks), count)
        return tasks

    splits = Splits(
        plant("train", seen, faults_per_problem, None),
        plant("validation", held_out or seen, None if validation else 1, validation),
        plant("test", seen, None if test else 1, test),
    )
    if not splits.all:
        raise InputError(
            f"No fault could be planted in '{source}'. That needs references of at most env.max_program_chars "
            f"({max_program_chars}) characters, which pass tests of a function."
        )
    return splits


def _without_repeats(problems: Splits) -> Splits:
    """Leave out each problem that has the description or the program of one in a later split. MBPP has a few."""

    def unlike(tasks: Sequence[Task], held_out: Sequence[Task]) -> list[Task]:
        repeats = overlapping(tasks, held_out, across_sets=True)
        return [task for task in tasks if task.task_id not in repeats]

    train, validation, test = problems.train, problems.validation, problems.test
    return Splits(unlike(train, [*validation, *test]), unlike(validation, test), test)


def _right_program(task: Task, max_chars: int) -> Task | None:
    """Restate a task so that its reference is a whole program that says what it does. Return None if it is unfit."""
    if not task.reference or not is_valid(code := reference_program(task)) or len(code) > max_chars:
        return None
    right = as_whole_program(task, code, examples := examples_of(task))
    prompt, code = PROMPT, tidy_layout(code)
    if not task.starter:  # which has the docstring already
        prompt, code = describe(code, right.metadata["description"], examples)
    right = replace(right, prompt=prompt, reference=code)
    if not examples or len(code) > max_chars or not passes(right, code):
        return None
    return right if set(examples) <= set(task.tests) or passes(right, code, examples) else None


def _take_in_turns(streams: Sequence[Iterator[Task]], count: int | None = None) -> list[Task]:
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


def _faulty_tasks(task: Task, kinds: Collection[str], two_faults: float) -> Iterator[Task]:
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
        name = draft_id(f"{task.task_id}:{kind}", draft)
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
    failure = judge(task, draft, task.examples).status
    if failure in (Status.PASSED, Status.SYNTAX_ERROR):
        return None
    return failure if set(task.examples) <= set(task.tests) or not passes(task, draft) else None

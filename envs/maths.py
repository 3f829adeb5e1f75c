"""Maths problems with a final answer: GSM8K, MATH-500, and word problems that are generated here."""

import operator
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice, product
from typing import Annotated, NamedTuple

from pydantic import Field

from anchordlm.core.task import Splits, Task
from anchordlm.envs import Count
from anchordlm.envs.sources import HubSet, convert_rows, load_rows
from anchordlm.utils.errors import InputError
from anchordlm.utils.files import Row

INSTRUCTION = "Reason step by step, and end with the final answer."
_GSM8K_VALIDATION = 500  # taken from the end of its training problems


def gsm8k(data: str | None = None, instruction: str = INSTRUCTION) -> Splits:
    """GSM8K (Cobbe et al., 2021): grade-school maths problems, graded by their final answers.

    There are 6,973 training and 1,319 test tasks. The last 500 problems of the published training set are the
    validation split.

    Args:
        data: A copy of `openai/gsm8k`. A single file is the test split, unless its name has `train` in it.
        instruction: The text that follows each question.
    """
    splits: dict[str, list[Task]] = defaultdict(list)

    def read(row: Row) -> None:
        split, question = row.split or "test", row.fields["question"].strip()
        # Calculator notes, as in <<2+3=5>>, were for the publisher's decoder.
        working, answer = re.sub(r"<<[^<>]*>>", "", row.fields["answer"]).rsplit("####", 1)
        name = f"gsm8k/{split}/".replace("test/", "") + str(len(splits[split]))
        task = _benchmark_task(row.fields.get("task_id", name), question, instruction, f"{working}####{answer}", answer)
        splits[split].append(replace(task, columns=dict(row.columns)))

    rows = load_rows(data, HubSet("openai/gsm8k", "main"), ["question", "answer"])
    convert_rows(rows, read, "a GSM8K record, with a question and an answer that ends in #### and a number")
    train = splits["train"]
    kept = len(train) - (0 if splits["validation"] else min(_GSM8K_VALIDATION, len(train) // 10))
    return Splits(train[:kept], splits["validation"] or train[kept:], splits["test"])


def math500(data: str | None = None, instruction: str = INSTRUCTION) -> Splits:
    """MATH-500 (Lightman et al., 2023): 500 test problems of MATH (Hendrycks et al., 2021), graded by final answer.

    Args:
        data: A copy of `HuggingFaceH4/MATH-500`.
        instruction: The text that follows each question.
    """

    def read(row: Row) -> Task:
        fields = row.fields
        name = fields.get("task_id") or fields["unique_id"]
        topic = {key: fields[key] for key in ("subject", "level") if key in fields}
        return _benchmark_task(name, fields["problem"], instruction, fields["solution"], str(fields["answer"]), **topic)

    rows = load_rows(data, HubSet("HuggingFaceH4/MATH-500"), ["problem", "solution", "answer"])
    return Splits([], [], convert_rows(rows, read, "a MATH-500 record, with unique_id, problem, solution and answer"))


def _benchmark_task(name: object, question: str, instruction: str, solution: str, answer: str, **more: object) -> Task:
    prompt, metadata = f"{question}\n{instruction}".strip(), {"description": question, **more}
    return Task(str(name), prompt, reference=solution.strip(), answer=answer.strip(), metadata=metadata)


class Event(NamedTuple):
    """One step of a word problem."""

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
_MAX_TOTAL = 12
_STARTS = range(2, _MAX_TOTAL + 1)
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
    """Arithmetic word problems from our own generator, graded by their final answers.

    An example is "Kim has 7 apples, loses 2, gets 1 and loses 2. How many now?" Each has six worked solutions. The
    final answer appears nowhere else in the problem or its working. No calculation is in two splits.

    Args:
        test: The number of test problems.
        validation: The number of validation problems.
        train: The number of training problems.
        steps: The number of operations in a problem.
    """
    wanted = test + validation + train
    tasks = list(islice(_word_problems(steps), wanted))
    if len(tasks) < wanted:
        raise InputError(f"There are {len(tasks)} problems of {steps} steps in all. Ask for fewer in env.")
    return Splits(tasks[test + validation :], tasks[test : test + validation], tasks[:test])


def _word_problems(steps: int) -> Iterator[Task]:
    count = len(_STARTS) * len(EVENTS) ** steps
    for draw in range(count):
        rest, start = divmod(draw * 1_000_003 % count, len(_STARTS))  # a prime stride meets every calculation once
        events = [EVENTS[rest // len(EVENTS) ** place % len(EVENTS)] for place in range(steps)]
        totals = [_STARTS[start]]
        for event in events:
            totals.append(event.apply(totals[-1], event.number))
        others = {*totals[:-1], *(event.number for event in events)}
        if all(0 < total <= _MAX_TOTAL for total in totals) and totals[-1] not in others:
            yield _word_problem(events, totals)


def _word_problem(events: list[Event], totals: list[int]) -> Task:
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

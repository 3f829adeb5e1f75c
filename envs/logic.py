"""Deduction over made-up words: ProntoQA (Saparov and He, 2023) and ProsQA (Hao et al., 2024).

Files come in Coconut's form, or for ProntoQA in Logic-LM's. Any split that `data` doesn't give is generated: by
default as simple tasks, and with `like_data` in the published files' size and form, and in the words of `data`.
`easy_share` of the generated training tasks are smaller, for a curriculum.
"""

import random
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Annotated

from pydantic import Field

from anchordlm import InputError, Splits, Task
from anchordlm.envs.logic_generators import Problem, Words, like_prontoqa, like_prosqa, this_or_that, true_or_false
from anchordlm.envs.own import Share
from anchordlm.envs.sources import Hub, SourceRecord, convert, rows
from anchordlm.rewards.fences import without_end_tokens, without_thinking

Size = Annotated[int, Field(ge=0, le=1_000_000)]
Hops = Annotated[int, Field(ge=1, le=8)]
Distractors = Annotated[int, Field(ge=0, le=20)]
Draw = Callable[[random.Random, bool], Problem]  # the flag asks for an easy one
_HELD_OUT = {"test": 500, "validation": 200}


def prontoqa(
    data: str | None = None,
    train: Size = 9000,
    hops: Hops = 5,
    distractors: Distractors = 8,
    like_data: bool = False,
    easy_share: Share = 0,
) -> Splits:
    """True or false, after a chain of `hops` rules. `distractors` shapes only the simple tasks."""
    given = _given(data, like_data)
    draw = partial(like_prontoqa, _words(given), hops) if like_data else _simple(true_or_false, hops, distractors)
    return _splits("prontoqa", given, train, draw, easy_share)


def prosqa(
    data: str | None = None,
    train: Size = 9000,
    hops: Hops = 4,
    distractors: Distractors = 14,
    like_data: bool = False,
    easy_share: Share = 0,
) -> Splits:
    """Which of two concepts can be reached in a graph of rules. `hops` and `distractors` shape the simple tasks."""
    given = _given(data, like_data)
    draw = partial(like_prosqa, _words(given)) if like_data else _simple(this_or_that, hops, distractors)
    return _splits("prosqa", given, train, draw, easy_share)


def is_concluded(task: Task, text: str) -> bool:
    """The conclusion names the right option, and not the wrong one."""
    return bool(_verdict(task, text))


def right_or_guess(task: Task, anchors: object, text: str) -> float:
    """A reward for measuring: the chance of being right if a reply that names neither option is settled by a coin."""
    return 0.5 if (verdict := _verdict(task, text)) is None else float(verdict)


def _verdict(task: Task, text: str) -> bool | None:
    """None if the conclusion names neither option."""
    words, right, wrong = _conclusion(text), task.metadata["right"], task.metadata["wrong"]
    return not words & {wrong, "not"} if words & {right, wrong} else None


def _conclusion(text: str) -> set[str]:
    """The words after the last run of #, or else in the last sentence."""
    text = without_thinking(without_end_tokens(text)).strip()
    stated = text.rpartition("##")[2] if "##" in text else re.split(r"(?<=[.!?])\s+|\n", text)[-1]
    return set(re.findall(r"[a-z]+", stated.lower()))


def _given(data: str | None, is_needed: bool) -> dict[str, list[Task]]:
    if is_needed and not data:
        raise InputError("env.like_data takes its words from the published files. Name those in env.data.")
    by_split: dict[str, list[Task]] = defaultdict(list)
    if data:
        expected = "a record with question, steps and answer, or with context, question, options and answer"
        given = rows(data, Hub(data), ["question", "answer"])
        for split, task in convert(given, lambda row: (row.split or "test", _task(_read(row))), expected):
            by_split[split].append(task)
        if not by_split["test"]:  # Logic-LM publishes only a file called dev
            by_split["test"] = by_split.pop("validation", [])
    return by_split


def _words(given: dict[str, list[Task]]) -> Words:
    return Words.of(str(task.prompt) for task in given["validation"] or given["test"])


def _simple(generate: Callable[[random.Random, int, int], Problem], hops: int, distractors: int) -> Draw:
    def draw(rng: random.Random, is_easy: bool) -> Problem:
        sizes = (rng.randint(1, hops), rng.randint(0, distractors)) if is_easy else (hops, distractors)
        return generate(rng, *sizes)

    return draw


def _splits(name: str, by_split: dict[str, list[Task]], train: int, draw: Draw, easy_share: float) -> Splits:
    asked = {task.prompt for tasks in by_split.values() for task in tasks}
    for split, size in (_HELD_OUT | {"train": train}).items():
        for number in range(0 if by_split[split] else size):
            is_easy = split == "train" and number < easy_share * size
            if (problem := draw(random.Random(f"{name}/{split}/{number}"), is_easy)).question not in asked:
                asked.add(problem.question)
                by_split[split].append(_task(problem))
    return Splits(
        *(
            [replace(task, task_id=f"{name}/{split}/{number}") for number, task in enumerate(by_split[split])]
            for split in ("train", "validation", "test")
        )
    )


def _read(row: SourceRecord) -> Problem:
    fields = row.fields
    if "options" not in fields:
        return Problem(fields["question"], fields["steps"], str(fields["answer"]))
    options = dict(option.split(") ") for option in fields["options"])
    return Problem(
        f"{fields['context']} {fields['question']}", fields.get("explanation", []), options[fields["answer"].upper()]
    )


def _task(problem: Problem) -> Task:
    question, steps, answer = problem
    if isinstance(steps, str):
        raise TypeError("steps must be a list")
    if not question.strip():
        raise InputError("The question is empty.")
    right = ["", *re.findall(r"[a-z]+", answer.lower())][-1]
    offered = [("true", "false"), *re.findall(r"(\w+)\s+or\s+(?:an?\s+)?(\w+)\s*\?", question.lower())]
    options = set(offered[0 if right in offered[0] else -1])
    if right not in options or len(options) < 2:
        raise InputError(
            f"The answer {answer!r:.60} must be True, False, or end in X or Y where the question closes with 'X or Y?'."
        )
    (wrong,) = options - {right}
    names = re.findall(r"\w+pus|\b[A-Z]\w*(?= is\b)", " ".join(steps))
    metadata = {
        "right": right,
        "wrong": wrong,
        "important": list(dict.fromkeys(word.lower() if word.endswith("pus") else word for word in names)),
    }
    reference = "\n".join([*steps, f"#### {answer}"])
    return Task("", question, reference=reference, metadata=metadata, verifier=is_concluded)

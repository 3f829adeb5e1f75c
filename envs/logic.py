"""Deduction over made-up words: ProntoQA (Saparov and He, 2023) and ProsQA (Hao et al., 2024).

Files come in Coconut's form, or for ProntoQA in Logic-LM's. Any split that `data` doesn't give is generated here, in
the same words. The generators are ours, and simpler than the authors'.
"""

import random
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, NamedTuple

from pydantic import Field

from anchordlm import InputError, Splits, Task
from anchordlm.envs.sources import Hub, SourceRecord, convert, rows
from anchordlm.rewards.maths.extract_answer import without_thinking

Size = Annotated[int, Field(ge=0, le=1_000_000)]
Hops = Annotated[int, Field(ge=1, le=8)]
Distractors = Annotated[int, Field(ge=0, le=20)]
_NAMES = ("Alex", "Fae", "Max", "Polly", "Rex", "Sam", "Stella", "Wren")
_CONCEPTS = [f"{onset}{rhyme}pus" for onset in "dgjlnrtvwyz" for rhyme in ("om", "um")]
_TRAITS = ("bright", "cold", "fast", "happy", "large", "red", "shy", "sweet")
_HELD_OUT = {"test": 500, "validation": 200}


class Problem(NamedTuple):
    question: str
    steps: Sequence[str]
    answer: str


def prontoqa(data: str | None = None, train: Size = 9000, hops: Hops = 5, distractors: Distractors = 8) -> Splits:
    """True or false, after a chain of rules. `hops` and `distractors` shape the tasks that are generated."""
    return _splits("prontoqa", data, train, lambda rng: _true_or_false(rng, hops, distractors))


def prosqa(data: str | None = None, train: Size = 9000, hops: Hops = 4, distractors: Distractors = 14) -> Splits:
    """Which of two concepts can be reached in a graph of rules."""
    return _splits("prosqa", data, train, lambda rng: _this_or_that(rng, hops, distractors))


def is_concluded(task: Task, text: str) -> bool:
    """After the last run of #, or else in the last sentence, the right option is named and the wrong one isn't."""
    text = without_thinking(text).strip()
    stated = text.rpartition("##")[2] if "##" in text else re.split(r"(?<=[.!?])\s+|\n", text)[-1]
    words = set(re.findall(r"[a-z]+", stated.lower()))
    return task.metadata["right"] in words and not words & {task.metadata["wrong"], "not"}


def _splits(name: str, data: str | None, train: int, draw: Callable[[random.Random], Problem]) -> Splits:
    by_split: dict[str, list[Task]] = defaultdict(list)
    if data:
        expected = "a record with question, steps and answer, or with context, question, options and answer"
        given = rows(data, Hub(data), ["question", "answer"])
        for split, task in convert(given, lambda row: (row.split or "test", _task(_read(row))), expected):
            by_split[split].append(task)
        if not by_split["test"]:  # Logic-LM publishes only a file called dev
            by_split["test"] = by_split.pop("validation", [])
    asked = {task.prompt for tasks in by_split.values() for task in tasks}
    for split, size in (_HELD_OUT | {"train": train}).items():
        for number in range(0 if by_split[split] else size):
            if (problem := draw(random.Random(f"{name}/{split}/{number}"))).question not in asked:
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


def _true_or_false(rng: random.Random, hops: int, distractors: int) -> Problem:
    """A rule about a concept that is never reached says the opposite, so the trait's own sentence settles nothing."""
    name, (trait, *others) = rng.choice(_NAMES), rng.sample(_TRAITS, len(_TRAITS))
    decoy, *concepts = rng.sample(_CONCEPTS, len(_CONCEPTS))
    chain, (holds, fails) = concepts[:hops], rng.sample([trait, f"not {trait}"], 2)
    facts = [f"a {concept}" for concept in chain] + [holds]
    rules = [f"Every {concept} is {fact}." for concept, fact in zip(chain, facts[1:], strict=True)]
    idle = [f"Every {concept} is {other}." for concept in (decoy, *chain, *concepts[-3:]) for other in others]
    context = [*rules, f"Every {decoy} is {fails}.", *rng.sample(idle, distractors)]
    rng.shuffle(context)
    claim = rng.choice([holds, fails])
    steps = [f"{name} is {fact}. {rule}".strip() for fact, rule in zip(facts, [*rules, ""], strict=True)]
    return Problem(
        f"{' '.join(context)} {name} is {facts[0]}. True or false: {name} is {claim}.", steps, str(claim == holds)
    )


def _this_or_that(rng: random.Random, hops: int, distractors: int) -> Problem:
    """Two people head two graphs that share no concept, and are drawn alike."""
    names, concepts = rng.sample(_NAMES, 2), rng.sample(_CONCEPTS, len(_CONCEPTS))
    context, paths = [], []
    for name, chain in zip(names, (concepts[::2], concepts[1::2]), strict=True):
        paths.append([f"{name} is a {chain[0]}.", *(f"Every {a} is a {b}." for a, b in pairwise(chain[:hops]))])
        branches = [f"Every {a} is a {b}." for at, b in enumerate(chain) if at >= hops for a in chain[:at]]
        context += paths[-1] + rng.sample(branches, distractors // 2)
    rng.shuffle(context)
    ends = concepts[2 * hops - 2 : 2 * hops]
    question = f"{' '.join(context)} Is {names[0]} a {' or '.join(rng.sample(ends, 2))}?"
    return Problem(question, paths[0], f"{names[0]} is a {ends[0]}.")

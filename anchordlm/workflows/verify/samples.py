"""Prompts with their replies, which any general backbone should find easy."""

from typing import NamedTuple

from anchordlm.core.task import Splits
from anchordlm.utils.errors import InputError

_FROM_AN_ENV = 32


class Sample(NamedTuple):
    prompt: str
    reply: str


GENERAL = [
    Sample("What is the capital of France? Answer in one short sentence.", "The capital of France is Paris."),
    Sample("What is 2 plus 3? Answer in one short sentence.", "The sum of 2 and 3 is 5."),
    Sample(
        "Write a Python function that adds up a list. Give only the code.",
        "def add_up(numbers):\n    total = 0\n    for number in numbers:\n        total += number\n    return total",
    ),
    Sample(
        "Name the days of the week.",
        "The days of the week are Monday, Tuesday, Wednesday, Thursday, Friday, Saturday and Sunday.",
    ),
    Sample(
        "Why does it get dark at night?",
        "The Earth turns on its axis once a day. At night your side of the Earth faces away from the Sun, so the light "
        "of the Sun cannot reach you. In the morning the Earth has turned far enough for you to see the Sun again.",
    ),
    Sample(
        "Write a Python function that counts the words of a text.",
        "def count_words(text):\n    counts = {}\n    for word in text.split():\n        if word not in counts:\n"
        "            counts[word] = 0\n        counts[word] += 1\n    return counts",
    ),
    Sample(
        "Tom has 12 apples and gives 5 apples to Anna. How many apples does he have left?",
        "Tom starts with 12 apples. He gives 5 apples to Anna, so we subtract 5 from 12. Since 12 - 5 = 7, Tom has 7 "
        "apples left.",
    ),
    Sample(
        "How do I make a cup of tea?",
        "First, boil some water in a kettle. Then put a tea bag in a cup and pour the hot water over it. Wait for a "
        "few minutes, take the tea bag out of the cup, and add milk or sugar if you like.",
    ),
]


def from_tasks(splits: Splits) -> list[Sample]:
    """Training tasks come first, since the question is whether the backbone runs as it was trained."""
    tasks = [task for task in (*splits.train, *splits.validation, *splits.test) if task.reference and not task.hole]
    if len(tasks) < 2:
        raise InputError("verify needs prompts with reference answers. Name another --env, or leave it out.")
    return [Sample(task.shown, task.reference) for task in tasks[:_FROM_AN_ENV]]  # type: ignore[arg-type]

"""Countdown: reach a target with given numbers, each used once, and the four operations."""

import operator
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import islice, permutations
from typing import Annotated

from pydantic import Field

from anchordlm.core.task import Splits, Task
from anchordlm.envs.sources import HubSet, convert_rows, load_rows
from anchordlm.rewards.maths.extraction import AnswerSearch, last_stated_answer
from anchordlm.utils.files import Row

Puzzle = tuple[tuple[int, ...], int]
_OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
# How models and LaTeX write arithmetic, and the plain form of each. Fractions may be nested three deep.
_SPELLINGS = [
    (r"\\times|\\cdot|\\ast|[×·]|(?<![a-z])[xX](?![a-z])", "*"),  # noqa: RUF001
    (r"\\div|÷", "/"),
    (r"\\text\{([^{}]*)\}", r"\1"),
    *[(r"\\[dt]?frac\{([^{}]*)\}\{([^{}]*)\}", r"((\1)/(\2))")] * 3,
    (r"\\left|\\right|\\[()\[\],;! ]|\$", ""),
    (r"[\[{]", "("),
    (r"[\]}]", ")"),
]
_HELD_OUT = 500


def countdown(
    data: str | None = None,
    numbers: Annotated[int, Field(ge=2, le=4)] = 3,
    train: Annotated[int, Field(ge=0)] = 10_000,
) -> Splits:
    """Countdown: reach a target with `+`, `-`, `*` and `/`, using each given number once.

    Any valid expression passes. The references come from our own solver. The validation and test splits have up to 500
    puzzles each, but a test file is used whole.

    Args:
        data: A file of test puzzles, with `nums` and `target` or with `input` and `output`. The other splits are then
            generated. A file with `train` in its name is divided into all three splits. So is the default data set,
            `Jiayi-Pan/Countdown-Tasks-3to4`.
        numbers: How many numbers a puzzle has. A test file overrides this.
        train: The number of training puzzles.
    """
    rows = load_rows(data, HubSet("Jiayi-Pan/Countdown-Tasks-3to4"), ["input", "output", "nums", "target"])
    read = convert_rows(rows, _read_puzzle, "a Countdown record, with nums and target or with input and output")
    test = [puzzle for split, puzzle in read if split != "train"]
    given = [puzzle for split, puzzle in read if split == "train" and len(puzzle[0]) == numbers]
    held_out = min(_HELD_OUT, len(given) // 10) if given else _HELD_OUT
    count = min(len(test[0][0]), 4) if test else numbers
    supply = _unseen(given or _generate(count), test)
    test = test or list(islice(supply, held_out))
    validation = list(islice(supply, held_out))
    splits = {"train/": list(islice(supply, train)), "validation/": validation, "": test}
    return Splits(
        *([_task(f"countdown/{name}{row}", *each) for row, each in enumerate(part)] for name, part in splits.items())
    )


def is_solution(task: Task, text: str) -> bool:
    """Whether a reply's expression uses each number once and equals the target. It is parsed here, never run."""
    stated = last_stated_answer(text, AnswerSearch(fits=_expression))
    tokens = re.findall(r"[0-9]+|\S", _expression(stated.answer) if stated else "")
    used = sorted(int(token) for token in tokens if token.isascii() and token.isdecimal())
    if used != sorted(task.metadata["numbers"]) or len(tokens) > 200:
        return False
    try:
        stack = tokens[::-1]
        return _evaluate(stack) == task.metadata["target"] and not stack
    except (IndexError, ValueError, ZeroDivisionError):
        return False


def _expression(answer: str) -> str:
    """Return an answer in plain arithmetic. Of an equation, take the first side with an operation, if there is one."""
    for pattern, replacement in _SPELLINGS:
        answer = re.sub(pattern, replacement, answer)
    sides = (side for side in re.split("[=→]", answer) if re.search(r"[\d)] *[-+*/]", side))
    return next(sides, "").strip().removesuffix(".")


def _evaluate(stack: list[str], signs: str = "+-") -> Fraction:
    """Pop a sum, or with the signs */ a product, off a stack of tokens, and return its exact value."""

    def operand() -> Fraction:
        return _evaluate(stack, "*/") if signs == "+-" else _atom(stack)

    value = operand()
    while stack and stack[-1] in signs:
        value = _OPERATIONS[stack.pop()](value, operand())
    return value


def _atom(stack: list[str]) -> Fraction:
    if (token := stack.pop()) == "-":
        return -_atom(stack)
    if token != "(":
        return Fraction(int(token))
    value = _evaluate(stack)
    if stack.pop() != ")":
        raise ValueError
    return value


def _read_puzzle(row: Row) -> tuple[str | None, Puzzle]:
    given, target = (row.fields[key] for key in (("nums", "target") if "nums" in row.fields else ("input", "output")))
    numbers = tuple(map(int, re.split(r"[,;\s]+", given.strip("[] ")) if isinstance(given, str) else given))
    if len(numbers) < 2 or min(numbers) < 0:
        raise ValueError("it needs two or more whole numbers")
    return row.split, (numbers, int(target))


def _generate(count: int) -> Iterator[Puzzle]:
    rng = random.Random(0)
    for _ in range(10**6):
        numbers = tuple(rng.randint(1, 100) for _ in range(count))
        value = numbers[0]
        for number in numbers[1:]:
            value = rng.choice([result for result, _ in _steps(value, number)])
        if 1 <= value <= 100:
            yield tuple(rng.sample(numbers, count)), value


def _unseen(puzzles: Iterable[Puzzle], taken: Sequence[Puzzle]) -> Iterator[Puzzle]:
    """Yield each puzzle once, except those that are `taken`. The order of a puzzle's numbers doesn't count."""
    seen = {(*sorted(numbers), target) for numbers, target in taken}
    for numbers, target in puzzles:
        if (key := (*sorted(numbers), target)) not in seen:
            seen.add(key)
            yield numbers, target


def _steps(first: int, second: int) -> list[tuple[int, str]]:
    """Return the result and the sign of each operation on two numbers that gives a whole number."""
    whole = [(first // second, "/")] if second and not first % second else []
    return [(first + second, "+"), (first - second, "-"), (first * second, "*"), *whole]


def _solve(terms: list[tuple[int, str]], target: int) -> str | None:
    """Find a solution by trying every calculation that stays in whole numbers. A term is a value and its text."""
    if len(terms) == 1:
        return terms[0][1][1:-1] if terms[0][0] == target else None
    for left, right in permutations(range(len(terms)), 2):
        rest = [term for index, term in enumerate(terms) if index not in (left, right)]
        for value, sign in _steps(terms[left][0], terms[right][0]):
            if solution := _solve([(value, f"({terms[left][1]} {sign} {terms[right][1]})"), *rest], target):
                return solution
    return None


def _task(name: str, numbers: tuple[int, ...], target: int) -> Task:
    solution = _solve([(number, str(number)) for number in numbers], target) if len(numbers) <= 4 else None
    return Task(
        name,
        f"Make {target} from the numbers {', '.join(map(str, numbers))}. Use each exactly once, with +, -, *, / and "
        "parentheses. Give the expression between <answer> and </answer>.",
        reference=solution and f"<answer>{solution}</answer>",
        metadata={"numbers": numbers, "target": target, "problem": f"countdown/{sorted(numbers)}/{target}"},
        verifier=is_solution,
    )

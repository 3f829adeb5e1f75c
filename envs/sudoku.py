"""Sudoku on a 4 by 4 grid. The rules judge an answer, since a quarter of the public puzzles have several solutions."""

import random
import re
from collections.abc import Iterator
from functools import cache
from itertools import islice, permutations, product
from typing import Annotated

from pydantic import Field

from anchordlm.core.task import Splits, Task
from anchordlm.envs.sources import HubSet, convert_rows, load_rows
from anchordlm.rewards.maths.extraction import last_stated_answer, searchable_text
from anchordlm.utils.errors import InputError
from anchordlm.utils.files import Row

_HELD_OUT, _BLANKS = 500, 8
_GROUPS = [  # the cells of each row, column and box
    *(range(4 * line, 4 * line + 4) for line in range(4)),
    *(range(line, 16, 4) for line in range(4)),
    *((corner, corner + 1, corner + 4, corner + 5) for corner in (0, 2, 8, 10)),
]


def sudoku(data: str | None = None, train: Annotated[int, Field(ge=0, le=1_000_000)] = 10_000) -> Splits:
    """Sudoku on a 4x4 grid. Any valid grid that keeps the clues passes.

    Our own generator makes each split that `data` doesn't supply, with 500 puzzles in a held-out split.

    Args:
        data: A file whose `puzzle` column has 16 digits, with 0 for a blank. It is the test split, unless its name has
            `train` in it.
        train: The number of training puzzles.
    """
    expected = "a Sudoku record, with a puzzle"
    read = convert_rows(load_rows(data, HubSet(data), ["puzzle", "solution"]), _read_puzzle, expected) if data else []
    test = [puzzle for split, puzzle in read if split != "train"]
    given = [puzzle for split, puzzle in read if split == "train"]
    supply = _generate({*test, *given})
    test, validation = test or list(islice(supply, _HELD_OUT)), list(islice(supply, _HELD_OUT))
    splits = {"train/": list(islice(given or supply, train)), "validation/": validation, "": test}
    return Splits(
        *([_task(f"sudoku/{name}{row}", each) for row, each in enumerate(part)] for name, part in splits.items())
    )


def is_solution(task: Task, text: str) -> bool:
    """Whether a reply's grid is valid and keeps the puzzle's clues.

    A tagged or boxed answer must hold one grid. Otherwise the grid is the first run of digits after a mark such as
    "The answer is", or else the last run in the reply.
    """
    stated, text = last_stated_answer(text), searchable_text(text)
    if stated and stated.format in ("tags", "boxed"):
        grids = set(_long_runs(text[stated.start : stated.end]))
        grid = grids.pop() if len(grids) == 1 else ""
    else:
        marked = _long_runs(text[stated.start :])[:1] if stated and stated.format else []
        grid = ["", *_long_runs(text), *marked][-1]
    return grid in _grids() and _fits(task.metadata["puzzle"], grid)


def _long_runs(text: str) -> list[str]:
    """Find runs of 16 digits or more. A word, a blank line or a full stop ends one, but not LaTeX or a row label."""
    text = re.sub(r"(?i)\b(?:step \d+|4 ?[x×] ?4|\d+ digits)\b", "a word", text)  # noqa: RUF001
    text = re.sub(r"(?im)\b(?:row ?|r)\d\b|^ *\d[.)] (?=\W*\d)|\\[a-z]+", " ", text)
    runs = (re.sub(r"\D", "", run) for run in re.split(r"[^\W\d_]|[.!]\s|\n\n(?![ |]*\d\W*\d\W*\d\W*\d)", text))
    return [run for run in runs if len(run) >= 16]


@cache
def _grids() -> list[str]:
    """Return all 288 valid grids."""
    lines = ["".join(line) for line in permutations("1234")]
    halves = [top + below for top, below in product(lines, lines) if set(top[:2]) == set(below[2:])]
    grids = (top + bottom for top, bottom in product(halves, halves))
    return [grid for grid in grids if all(len({grid[cell] for cell in group}) == 4 for group in _GROUPS)]


def _fits(puzzle: str, grid: str) -> bool:
    return all(clue in ("0", digit) for clue, digit in zip(puzzle, grid, strict=True))


def _solutions(puzzle: str) -> list[str]:
    return re.findall(puzzle.replace("0", r"\d"), _all_grids())


@cache
def _all_grids() -> str:
    return " ".join(_grids())


def _read_puzzle(row: Row) -> tuple[str | None, str]:
    puzzle = str(row.fields["puzzle"]).strip()
    if not re.fullmatch(r"[0-4]{16}", puzzle):
        raise InputError(
            f"The puzzle {puzzle:.40} isn't 16 digits from 0 to 4. If it was saved as a number, it has lost digits: "
            "keep the column as text."
        )
    if not _solutions(puzzle):
        raise InputError(f"The puzzle {puzzle} has no solution.")
    return row.split, puzzle


def _generate(seen: set[str]) -> Iterator[str]:
    rng = random.Random(0)
    while True:
        blanks = rng.sample(range(16), _BLANKS)
        puzzle = "".join("0" if cell in blanks else digit for cell, digit in enumerate(rng.choice(_grids())))
        if puzzle not in seen:
            seen.add(puzzle)
            yield puzzle


def _task(name: str, puzzle: str) -> Task:
    reference, *alternatives = (f"<answer>{grid}</answer>" for grid in _solutions(puzzle))
    return Task(
        name,
        f"Solve this 4x4 Sudoku, written row by row with 0 for a blank: {puzzle}\nEach row, column and 2x2 box holds "
        "1 to 4 once. Give the 16 digits between <answer> and </answer>.",
        reference=reference,
        alternatives=tuple(alternatives),
        metadata={"puzzle": puzzle, "problem": f"sudoku/{puzzle}"},
        verifier=is_solution,
    )

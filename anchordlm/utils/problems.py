"""Gather the faults that independent checks find, so that a user can mend them all at once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from anchordlm.utils.errors import InputError

Result = TypeVar("Result")


class SeveralErrors(InputError):
    """Several independent faults. Each of its `errors` names its own fix."""

    def __init__(self, errors: Sequence[InputError]) -> None:
        super().__init__(errors)
        self.errors = errors

    def __str__(self) -> str:
        items = (f"{number}. {error}".replace("\n", "\n   ") for number, error in enumerate(self.errors, 1))
        return "\n".join([f"There are {len(self.errors)} problems.", *items])


class Problems:
    """The faults found so far, and the parts of a recipe, such as `env`, that they leave in doubt.

    A check that needs a part in doubt is skipped, since what it found might only follow from the first fault.
    """

    def __init__(self) -> None:
        self.errors: list[InputError] = []
        self.in_doubt: set[str] = set()

    def add(self, error: InputError, part: str | None = None) -> None:
        for each in error.errors if isinstance(error, SeveralErrors) else [error]:
            if str(each) not in map(str, self.errors):
                self.errors.append(each)
        if part:
            self.in_doubt.add(part)

    def are_sound(self, *parts: str) -> bool:
        return self.in_doubt.isdisjoint(parts)

    def attempt(self, check: Callable[[], Result], *needs: str, gives: str | None = None) -> Result | None:
        """Return what `check` returns. If it fails or is skipped, return None and put the part it `gives` in doubt."""
        if self.are_sound(*needs):
            try:
                return check()
            except InputError as error:
                self.add(error)
        if gives:
            self.in_doubt.add(gives)
        return None

    @property
    def error(self) -> InputError:
        """One error for all the faults, of which there must be some. A single fault keeps its own class."""
        return self.errors[0] if len(self.errors) == 1 else SeveralErrors(list(self.errors))

    def raise_any(self) -> None:
        if self.errors:
            raise self.error from self.errors[0].__cause__


@contextmanager
def gathering(problems: Problems | None = None) -> Iterator[Problems]:
    """Yield `problems`, or new ones, and after the block raise them all, with any that ended the block."""
    problems = problems or Problems()
    try:
        yield problems
    except InputError as error:
        problems.add(error)
    problems.raise_any()

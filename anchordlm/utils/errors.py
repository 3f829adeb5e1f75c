"""Errors that a user can fix, and their wording."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

_LONG_MESSAGE = 3000  # characters; none of our own wording is this long
_KEPT = 350  # characters at each end of a longer message


class InputError(ValueError):
    """A `ValueError` for a wrong recipe, file or argument. The message names the cause and the fix."""

    def __str__(self) -> str:
        return shortened(super().__str__())


class AnchorError(InputError):
    """An `InputError` for anchors that can't be pinned.

    Attributes:
        reason: `malformed`, `out_of_range` or `overlapping`.
    """

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class ContextError(InputError):
    """A prompt and its reply are more tokens than a model can hold."""


class RewardError(InputError):
    """A reward raised, or returned something that isn't a score."""


class StorageError(InputError, OSError):
    """A disk is full, or a folder can't be written to."""


class UnreachableError(InputError):
    """A model can't be fetched from the hub: the name is wrong, the model is gated, or there is no connection."""


@contextmanager
def errors_at(place: str) -> Iterator[None]:
    """Put a place, such as "tasks.csv, line 3", before the message of any InputError that is raised in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def shortened(message: str) -> str:
    """Cut the middle out of a message that quotes a huge value. Its start names the place, and its end the fix."""
    if len(message) <= _LONG_MESSAGE:
        return message
    return f"{message[:_KEPT]} [... {len(message) - 2 * _KEPT:,} more characters ...] {message[-_KEPT:]}"


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence to follow "Unknown X.", which offers the nearest known word or else lists them all."""
    choices = sorted(known)
    if close := get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(choices)}."


def refuse_near_misses(keys: Iterable[str], known: Collection[str], prefix: str = "") -> None:
    """Where extra keys are allowed, raise for one that looks like a mistyped known key."""
    for key in keys:
        if key not in known and (close := get_close_matches(key.lower(), known, n=1, cutoff=0.8)):
            raise InputError(f"Unknown key '{prefix}{key}'. Did you mean '{close[0]}'?")

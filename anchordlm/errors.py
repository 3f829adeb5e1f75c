"""Errors that a user can mend, and their wording."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """A recipe, file or argument is wrong. The message names the cause and the fix."""


class AnchorError(InputError):
    """Anchors can't be pinned. `reason` is malformed, too_many, too_long, out_of_range or overlapping."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def suggest(word: str, known: Iterable[str]) -> str:
    """The sentence that follows "unknown X": the nearest known word, or else all of them."""
    choices = sorted(known)
    if close := get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(choices)}." if choices else "It takes none."

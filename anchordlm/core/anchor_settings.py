"""The two settings that describe anchors: limits on what a policy proposes, and templates that a user writes."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from anchordlm.core.canvas import Anchor, in_order
from anchordlm.utils.validation import Settings


class AnchorLimits(Settings):
    """Limits on the number, length and content of anchors."""

    max_anchors: int = Field(default=1, gt=0)
    """The most anchors in one proposal. A composer's default is 32."""
    max_tokens: int = Field(default=6, gt=0)
    """The longest anchor, in the backbone's tokens. A composer's default is 32."""
    bar_answer: bool = False
    """Treat a proposal that holds the task's final answer as invalid, in training and in every arm. Only the complete
    number counts: if the answer is 125, `12` is still allowed.
    """
    grid: int = Field(default=1, gt=0)
    """Round each anchor's position down to a multiple of this number. It doesn't apply to a guesser, or to an anchor
    that counts from the end.
    """


def _check_template(given: Any) -> dict[str, str]:
    """Check a template, and write its positions as strings, which the keys of a JSON object must be."""
    pairs = given.items() if isinstance(given, dict) else ()
    if not pairs or not all(re.fullmatch(r"-?\d{1,9}", str(at)) and text and type(text) is str for at, text in pairs):
        raise ValueError(f'A template gives text by position, as in {{0: "<a>", -1: "</a>"}}, not {given!r:.80}.')
    return {str(int(position)): text for position, text in pairs}


Template = Annotated[dict[str, str], BeforeValidator(_check_template)]  # each anchor's text, by its position


def anchors_of(template: Template) -> tuple[Anchor, ...]:
    """Return a template's anchors in reading order."""
    return tuple(in_order(Anchor(text, int(position)) for position, text in template.items()))

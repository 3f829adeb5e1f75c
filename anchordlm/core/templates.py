"""A template: several anchors that a user writes by hand, as text by position."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

from anchordlm.core.canvas import Anchor, in_order


def _checked(given: Any) -> dict[str, str]:
    """The positions become text, as they must in a JSON file."""
    pairs = given.items() if isinstance(given, dict) else ()
    if not pairs or not all(re.fullmatch(r"-?\d{1,9}", str(at)) and text and type(text) is str for at, text in pairs):
        raise ValueError(f'A template gives text by position, as in {{0: "<a>", -1: "</a>"}}, not {given!r:.80}.')
    return {str(int(position)): text for position, text in pairs}


Template = Annotated[dict[str, str], BeforeValidator(_checked)]


def anchors_of(template: Template) -> tuple[Anchor, ...]:
    return tuple(in_order(Anchor(text, int(position)) for position, text in template.items()))

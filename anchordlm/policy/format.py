"""What a policy reads and writes. It is all ordinary text, so any causal LM can be a policy.

An anchor is written `@12 "while"`: a position, then the text as a JSON string. Several are separated by spaces.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from anchordlm.backbones.codec import Codec
from anchordlm.canvas import Anchor, Hole, Prompt
from anchordlm.errors import AnchorError
from anchordlm.recipes.schema import AnchorLimits

NO_ANCHOR = "no anchor"
REASONS = ("malformed", "too_many", "too_long", "out_of_range", "overlapping")
_ANCHOR = re.compile(r'\s*@(-?[0-9]{1,9}) ?("(?:[^"\\]|\\.)*")')


@dataclass(frozen=True)
class Proposal:
    """What a policy wrote. If it can't be pinned, `invalid` gives the reason and there are no anchors."""

    text: str
    anchors: tuple[Anchor, ...] = ()
    invalid: str | None = None
    flops: int = 0  # what a policy spent on it


def canvas_length(prompt: Prompt, length: int) -> int:
    """The tokens to fill, where a response has `length`."""
    return (prompt.length or length) if isinstance(prompt, Hole) else length


def write_prompt(prompt: Prompt, length: int) -> str:
    if isinstance(prompt, Hole):
        prompt = f"{prompt.prefix}<hole of {canvas_length(prompt, length)} tokens>{prompt.suffix}"
    return f"{prompt}\nAnchors:\n"


def write_anchors(anchors: Sequence[Anchor]) -> str:
    return " ".join(f"@{each.position} {json.dumps(each.text, ensure_ascii=False)}" for each in anchors) or NO_ANCHOR


def parse_anchors(text: str) -> tuple[Anchor, ...]:
    text = text.strip()
    if text.lower() == NO_ANCHOR:
        return ()
    anchors, end = [], 0
    try:
        while match := _ANCHOR.match(text, end):
            span = json.loads(match[2], strict=False)
            span.encode()  # an escape can spell half a surrogate pair, which no tokenizer takes
            anchors.append(Anchor(span, int(match[1])))
            end = match.end()
    except ValueError:
        anchors = []
    if not anchors or end < len(text):
        raise AnchorError("malformed", f'{text!r:.80} is no anchor. Write one as @POSITION "TEXT", as in @12 "while".')
    return tuple(anchors)


def read_proposal(text: str, codec: Codec, length: int, limits: AnchorLimits) -> Proposal:
    """Never raises, whatever the text."""
    try:
        anchors = parse_anchors(text)
        if len(anchors) > limits.max_anchors:
            return Proposal(text, invalid="too_many")
        if any(len(codec.encode(anchor.text)) > limits.max_tokens for anchor in anchors):
            return Proposal(text, invalid="too_long")
        codec.pin(anchors, length)
    except AnchorError as error:
        return Proposal(text, invalid=error.reason)
    return Proposal(text, anchors)


def token_budget(limits: AnchorLimits) -> int:
    """How many of its own tokens a policy may write. Escapes and another tokenizer can triple a span."""
    return limits.max_anchors * (3 * limits.max_tokens + 8) + 1

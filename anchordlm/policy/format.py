"""Proposals, their limits, and anchors as text.

An anchor is written `@12 "while"`: a position, then the text as a JSON string. Several are separated by spaces.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from anchordlm.backbones.codec import Codec
from anchordlm.causal_lm.baseline import Completion
from anchordlm.core.canvas import Anchor, Prompt, canvas_lengths, in_order
from anchordlm.core.limits import AnchorLimits
from anchordlm.core.task import Task
from anchordlm.rewards.anchoring import holds_answer
from anchordlm.utils.errors import AnchorError

NO_ANCHOR = "no anchor"
REASONS = ("malformed", "too_many", "too_long", "out_of_range", "overlapping", "barred", "wrong_length")
_ANCHOR = re.compile(r'\s*@(-?[0-9]{1,9}) ?("(?:[^"\\]|\\.)*")')


@dataclass(frozen=True)
class Proposal:
    """What a policy wrote. If it can't be pinned, `invalid` gives the reason and there are no anchors."""

    text: str
    anchors: tuple[Anchor, ...] = ()
    invalid: str | None = None
    flops: int = 0  # what a policy spent on it, with any pass of the backbone
    passes: int = 0  # of the backbone
    guess: Completion | None = None  # at a hole, the policy's best by its own score, which the backbone had no say in
    length: int | None = None  # for a hole of unknown length; None leaves it to the sampler
    seconds: float = 0.0  # that it took to make, if that was done ahead


def canvas_length(prompt: Prompt, length: int) -> int:
    """The most tokens to fill, where a response has `length`."""
    return canvas_lengths(prompt, length)[-1]


def write_anchors(anchors: Sequence[Anchor]) -> str:
    return (
        " ".join(f"@{anchor.position} {json.dumps(anchor.text, ensure_ascii=False)}" for anchor in anchors) or NO_ANCHOR
    )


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


def read_proposal(
    text: str, codec: Codec, length: int, limits: AnchorLimits, parse: Callable[[str], Sequence[Anchor]] = parse_anchors
) -> Proposal:
    """Never raises, whatever the text."""
    try:
        anchors = tuple(parse(text))
        if len(anchors) > limits.max_anchors:
            return Proposal(text, invalid="too_many")
        if any(len(codec.encode(anchor.text)) > limits.max_tokens for anchor in anchors):
            return Proposal(text, invalid="too_long")
        codec.pin(anchors, length)
    except ValueError as error:
        return Proposal(text, invalid=error.reason if isinstance(error, AnchorError) else "malformed")
    return Proposal(text, anchors)


def is_barred(task: Task, anchors: Sequence[Anchor], limits: AnchorLimits) -> bool:
    """Whether they hold the final answer, apart or side by side."""
    joined = Anchor("".join(anchor.text for anchor in in_order(anchors)), 0)
    return limits.bar_answer and any(holds_answer(task, spans, "", passed=False) for spans in (anchors, [joined]))


def unless_barred(task: Task, proposal: Proposal, limits: AnchorLimits) -> Proposal:
    """The bar needs the task's answer, so it holds in training and evaluation, and not for a bare prompt."""
    return replace(proposal, anchors=(), invalid="barred") if is_barred(task, proposal.anchors, limits) else proposal

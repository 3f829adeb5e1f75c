"""What a policy proposes, the limits on it, and how anchors are written as text.

An anchor is written `@12 "while"`: a position, then the text as a JSON string. Several are separated by spaces.
"""

import json
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from anchordlm.backbones.codec import Codec
from anchordlm.causal_lm.baseline import Completion
from anchordlm.core.anchor_settings import AnchorLimits
from anchordlm.core.canvas import Anchor, Prompt, Rollout, canvas_lengths, in_order
from anchordlm.core.task import Task
from anchordlm.rewards.grader import holds_answer
from anchordlm.utils.errors import AnchorError

NO_ANCHOR = "no anchor"
# The reasons for which a proposal may be invalid.
REASONS = ("malformed", "too_many", "too_long", "out_of_range", "overlapping", "barred", "wrong_length")
_ANCHOR = re.compile(r'\s*@(-?[0-9]{1,9}) ?("(?:[^"\\]|\\.)*")')
_TRIES_PER_SPAN = 20


@dataclass(frozen=True)
class Proposal:
    """A policy's answer to one prompt. If it can't be pinned, `invalid` gives the reason and there are no anchors."""

    text: str
    anchors: tuple[Anchor, ...] = ()
    invalid: str | None = None
    flops: int = 0  # what the policy spent on it, including any passes of the backbone
    passes: int = 0  # forward passes of the backbone
    guess: Completion | None = None  # at a hole, the policy's likeliest filling, before the backbone has any say
    length: int | None = None  # for a hole of unknown length; None leaves the choice to the sampler
    seconds: float = 0.0  # the time that it took to make, if it was made in advance
    rollout: Rollout | None = None  # the finished answer, from a policy that had to denoise in order to choose


Proposer = Callable[[Sequence[Any]], list[Proposal]]  # returns a proposal for each task or prompt


@dataclass(frozen=True)
class Candidate:
    """Anchors that a policy may choose.

    Attributes:
        anchors: The anchors to pin. There may be none.
        length: The length for a hole of unknown length. By default the sampler chooses it.
        log_prob: The log-probability that the candidate's source gives it, if any. A scorer reads it as a feature.
        ignores_limits: Whether `max_anchors` and `max_tokens` are waived, as they are for a user's template.
    """

    anchors: Sequence[Anchor] = ()
    length: int | None = None
    log_prob: float | None = None
    ignores_limits: bool = field(default=False, kw_only=True)


def canvas_length(prompt: Prompt, length: int) -> int:
    """Return the most tokens that the backbone may fill for a prompt, where a response has `length` tokens."""
    return canvas_lengths(prompt, length)[-1]


def write_anchors(anchors: Sequence[Anchor]) -> str:
    written = [f"@{anchor.position} {json.dumps(anchor.text, ensure_ascii=False)}" for anchor in anchors]
    return " ".join(written) or NO_ANCHOR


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
    """Parse a policy's text, and check that its anchors fit the limits and the canvas. Bad text never raises.

    A position between two points of the limits' grid moves left to the first.
    """
    try:
        anchors = tuple(parse(text))
        if limits.grid > 1:
            anchors = tuple(Anchor(each.text, each.position - max(0, each.position) % limits.grid) for each in anchors)
        if len(anchors) > limits.max_anchors:
            return Proposal(text, invalid="too_many")
        if any(len(codec.encode(anchor.text)) > limits.max_tokens for anchor in anchors):
            return Proposal(text, invalid="too_long")
        codec.pin(anchors, length)
    except ValueError as error:
        return Proposal(text, invalid=error.reason if isinstance(error, AnchorError) else "malformed")
    return Proposal(text, anchors)


def read_candidate(candidate: Candidate, codec: Codec, length: int, limits: AnchorLimits) -> Proposal:
    """Return the proposal that a candidate makes on a canvas of `length` tokens, with its anchors in reading order."""
    anchors = tuple(in_order(candidate.anchors))
    text = write_anchors(anchors)
    if candidate.ignores_limits:
        return Proposal(text, anchors) if codec.fits(anchors, length) else Proposal(text, invalid="out_of_range")
    return read_proposal(text, codec, length, limits)


def is_barred(task: Task, anchors: Sequence[Anchor], limits: AnchorLimits) -> bool:
    """Tell whether `bar_answer` forbids these anchors, because they hold the final answer singly or when joined."""
    joined = Anchor("".join(anchor.text for anchor in in_order(anchors)), 0)
    return limits.bar_answer and any(holds_answer(task, spans, "", passed=False) for spans in (anchors, [joined]))


def unless_barred(task: Task, proposal: Proposal, limits: AnchorLimits) -> Proposal:
    """Mark a proposal as invalid if it gives away the task's final answer and the limits bar that."""
    return replace(proposal, anchors=(), invalid="barred") if is_barred(task, proposal.anchors, limits) else proposal


def draw_spans(
    task: Task,
    answer: str,
    codec: Codec,
    length: int,
    limits: AnchorLimits,
    rng: random.Random,
    weights: Sequence[float] = (),
) -> list[Anchor]:
    """Draw from one to `max_anchors` spans of an answer at their true positions, on the grid and with no overlap.

    Each is `max_tokens` long, or as long as the answer allows. A span is used only if its text tokenizes back to the
    same tokens, which rules out half a character. With `weights`, one for each token, a span's chance is in
    proportion to their sum over it.
    """
    ids = codec.encode(answer)[:length]
    wanted = rng.randint(1, limits.max_anchors)
    if not ids:
        return []
    size = min(limits.max_tokens, max(1, len(ids) // wanted))
    spans: list[Anchor] = []
    starts = range(0, len(ids) - size + 1, limits.grid)
    chances = [sum(weights[start : start + size]) for start in starts] if weights else []
    for _ in range(_TRIES_PER_SPAN * wanted):
        start = rng.choices(starts, chances)[0] if any(chances) else rng.choice(starts)
        text = codec.continuation(ids[start : start + size])
        is_apart = all(abs(start - span.position) >= size for span in spans)
        is_whole = codec.encode(text) == ids[start : start + size]
        if is_apart and is_whole and not is_barred(task, [*spans, Anchor(text, start)], limits):
            spans.append(Anchor(text, start))
            if len(spans) == wanted:
                break
    return sorted(spans, key=lambda span: span.position)

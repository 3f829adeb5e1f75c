"""What a policy reads and writes. It is all ordinary text, so any causal LM can be a policy.

An anchor is written `@12 "while"`: a position, then the text as a JSON string. Several are separated by spaces.
A policy that guesses at holes writes no position. It reads what follows the hole, and goes on from what precedes it.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from anchordlm.backbones.codec import Codec
from anchordlm.causal_lm.baseline import Completion, left_side
from anchordlm.core.canvas import Anchor, Hole, Prompt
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


def canvas_length(prompt: Prompt, length: int) -> int:
    """The tokens to fill, where a response has `length`."""
    return (prompt.length or length) if isinstance(prompt, Hole) else length


def write_prompt(prompt: Prompt, length: int, guesses: int = 0) -> str:
    if hole := guessed_hole(prompt, length, guesses):
        return f"# After the gap:{hole.suffix}# Before it:\n{left_side(hole)}"
    if isinstance(prompt, Hole):
        prompt = f"{prompt.prefix}<hole of {canvas_length(prompt, length)} tokens>{prompt.suffix}"
    return f"{prompt}\nAnchors:\n"


def guessed_hole(prompt: Prompt, length: int, guesses: int) -> Hole | None:
    """The hole with its length, if the prompt is one and the policy guesses."""
    return replace(prompt, length=canvas_length(prompt, length)) if guesses and isinstance(prompt, Hole) else None


def write_guess(hole: Hole, text: str) -> str:
    return hole.prefix.removeprefix(left_side(hole)) + text


def read_guess(hole: Hole, written: str) -> str | None:
    """None unless it begins with the white space that the prompt left out. A hole that ends a line takes one line."""
    space = write_guess(hole, "")
    if space == " " and not written.startswith(
        " "
    ):  # a SentencePiece tokenizer drops the space that a text begins with
        written = space + written
    if not space.startswith(written[: len(space)]):
        return None
    text = written[len(space) :]
    return re.split(r"[\r\n]", text)[0] if hole.suffix.startswith(("\n", "\r\n")) else text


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


def is_barred(task: Task, anchors: Sequence[Anchor], limits: AnchorLimits) -> bool:
    """Whether they hold the final answer, apart or side by side."""
    joined = Anchor("".join(each.text for each in sorted(anchors, key=lambda each: each.position)), 0)
    return limits.bar_answer and any(holds_answer(task, each, "", passed=False) for each in (anchors, [joined]))


def unless_barred(task: Task, proposal: Proposal, limits: AnchorLimits) -> Proposal:
    """The bar needs the task's answer, so it holds in training and evaluation, and not for a bare prompt."""
    return replace(proposal, anchors=(), invalid="barred") if is_barred(task, proposal.anchors, limits) else proposal


def token_budget(prompt: Prompt, length: int, limits: AnchorLimits, guesses: int) -> int:
    """How many of its own tokens a policy may write. Escapes and another tokenizer can triple a span."""
    hole = guessed_hole(prompt, length, guesses)
    return guess_budget(hole) if hole else limits.max_anchors * (3 * limits.max_tokens + 8) + 1


def guess_budget(hole: Hole) -> int:
    return 2 * (hole.length or 0) + 8

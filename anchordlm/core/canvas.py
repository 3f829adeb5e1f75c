"""The records that go into and come out of the sampler."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from anchordlm.core.chat import Messages
from anchordlm.utils.errors import InputError


@dataclass(frozen=True)
class Anchor:
    """Text to pin, at a position counted in the backbone's tokens from the start of the response or hole.

    At the position -n its last token is the nth from the end, and the response can't end before it.
    """

    text: str
    position: int


def in_order(anchors: Iterable[Anchor]) -> list[Anchor]:
    """As they are read, with closing ones last."""
    return sorted(anchors, key=lambda anchor: (anchor.position < 0, anchor.position))


def are_anchors(given: object) -> bool:
    return isinstance(given, Sequence) and all(isinstance(anchor, Anchor) for anchor in given)


class ProposedAnchors(list[Anchor]):
    """A policy's anchors for one prompt. At a hole of unknown length they are for `length`, which `denoise` uses."""

    def __init__(self, anchors: Iterable[Anchor], length: int | None) -> None:
        super().__init__(anchors)
        self.length = length


@dataclass(frozen=True)
class Hole:
    """Given text with a gap to fill.

    The gap is `length` tokens long, or with no length as long as `Decoding.length`. Where its length is unknown, give
    `(shortest, longest)`, or `"auto"` for any up to `Decoding.length`. A policy or the sampler then chooses one.
    """

    prefix: str
    suffix: str
    length: int | tuple[int, int] | Literal["auto"] | None = None

    def __post_init__(self) -> None:
        match self.length:
            case [int(shortest), int(longest)] if 0 < shortest <= longest:
                object.__setattr__(self, "length", (shortest, longest))
            case str() | [*_] if self.length != "auto":
                raise InputError(
                    f'A hole\'s length is a number of tokens, "auto", or (shortest, longest), not {self.length!r:.80}.'
                )

    @property
    def is_open(self) -> bool:
        """Whether its length is still to be chosen."""
        return isinstance(self.length, str | tuple)

    def lengths(self, default: int) -> range:
        """Those that it may have, where `Decoding.length` is `default`."""
        if isinstance(self.length, str | tuple):
            shortest, longest = (1, default) if self.length == "auto" else self.length
            return range(shortest, longest + 1)
        length = default if self.length is None else self.length
        return range(length, length + 1)


Prompt = str | Messages | Hole
HOLE = "<hole>"


def canvas_lengths(prompt: Prompt, length: int) -> range:
    """The numbers of tokens that may be filled, where a response has `length`."""
    return prompt.lengths(length) if isinstance(prompt, Hole) else range(length, length + 1)


def read_hole(text: str) -> str | Hole:
    """Text that marks a gap with <hole> is a hole."""
    if text.count(HOLE) > 1:
        raise InputError(f"The text may have one {HOLE}, not {text.count(HOLE)}.")
    prefix, marker, suffix = text.partition(HOLE)
    return Hole(prefix, suffix) if marker else text


@dataclass(frozen=True)
class Canvas:
    """One row of token ids: `length` positions to fill, between given tokens."""

    before: tuple[int, ...]
    length: int
    after: tuple[int, ...]
    is_hole: bool
    hole: Hole | None = field(default=None, repr=False, compare=False)  # as it was given, for decoding alone

    @property
    def size(self) -> int:
        return len(self.before) + self.length + len(self.after)


@dataclass(frozen=True)
class Rollout:
    """What the backbone wrote on one canvas."""

    text: str  # cut at the end token
    token_ids: list[int]  # the whole response or hole
    anchors: list[Anchor]  # those that the text holds, where they were pinned after any snapping
    set_at: list[int]  # for each token the step that last set it, counted from 1; 0 for an anchor's tokens
    forward_passes: int  # with those that snap anchors or choose a length
    trace: list[tuple[int, int, int]] | None = (
        None  # on request: (step, position, token), the mask for a token taken back
    )
    flops: int = field(default=0, compare=False)  # as if it were denoised alone, with all those passes
    # The backbone's mean log-probability of the tokens that it set, each when it was set, up to the first end token.
    score: float = field(default=0.0, compare=False)
    cut_off: list[Anchor] = field(default_factory=list)  # anchors that lie after the end token, and so not in the text

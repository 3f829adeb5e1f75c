"""The records that go into and come out of the sampler."""

from collections import UserList
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from anchordlm.core.chat import Messages
from anchordlm.utils.errors import InputError
from anchordlm.utils.files import HOLE


@dataclass(frozen=True)
class Anchor:
    """Text to pin, at a position counted in the backbone's tokens from the start of the response or hole.

    At the position -n its last token is the nth from the end, and the response can't end before it.
    """

    text: str
    position: int


def in_order(anchors: Iterable[Anchor]) -> list[Anchor]:
    """Sort anchors into reading order, with those that count from the end last."""
    return sorted(anchors, key=lambda anchor: (anchor.position < 0, anchor.position))


def are_anchors(given: object) -> bool:
    return isinstance(given, Sequence) and all(isinstance(anchor, Anchor) for anchor in given)


class ProposedAnchors(UserList[Anchor]):
    """A policy's anchors for one prompt, with the `length` that it chose if the prompt is a hole of unknown length."""

    def __init__(self, anchors: Iterable[Anchor] = (), length: int | None = None) -> None:
        super().__init__(anchors)
        self.length = length


@dataclass(frozen=True)
class Hole:
    """A prompt with a gap to fill, between a prefix and a suffix.

    The gap is `length` tokens long, or with no length as long as `Decoding.length`. Where its length is unknown, give
    `(shortest, longest)`, or `"auto"` for any up to `Decoding.length`. A policy or the sampler then chooses one.
    """

    _stored_name = "Hole"  # in fingerprints, which must survive a renaming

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
        """Return the lengths that it may have, where `Decoding.length` is `default`."""
        if isinstance(self.length, str | tuple):
            shortest, longest = (1, default) if self.length == "auto" else self.length
            return range(shortest, longest + 1)
        length = default if self.length is None else self.length
        return range(length, length + 1)


Prompt = str | Messages | Hole


def canvas_lengths(prompt: Prompt, length: int) -> range:
    """Return the numbers of tokens that the backbone may fill for a prompt, where a response has `length`."""
    return prompt.lengths(length) if isinstance(prompt, Hole) else range(length, length + 1)


def read_hole(text: str) -> str | Hole:
    """Turn text that marks a gap with <hole> into a `Hole`. Return any other text as it is."""
    if text.count(HOLE) > 1:
        raise InputError(f"The text may have one {HOLE}, not {text.count(HOLE)}.")
    prefix, marker, suffix = text.partition(HOLE)
    return Hole(prefix, suffix) if marker else text


class Gap(NamedTuple):
    """The unpinned characters of a draft from `start` to `end`, where the backbone writes `length` tokens."""

    start: int
    end: int
    length: int


class Revision(NamedTuple):
    """One change to a draft: its gaps in reading order, and the text that fills each."""

    draft: str
    gaps: tuple[Gap, ...]
    fillings: tuple[str, ...]

    @property
    def text(self) -> str:
        """The revised draft. All that lies outside the gaps stays as it is."""
        text = self.draft
        for gap, filling in reversed(list(zip(self.gaps, self.fillings, strict=True))):
            text = text[: gap.start] + filling + text[gap.end :]
        return text


@dataclass(frozen=True)
class Canvas:
    """One row of token ids: `length` positions to fill, between given tokens."""

    before: tuple[int, ...]
    length: int
    after: tuple[int, ...]
    is_hole: bool
    hole: Hole | None = field(default=None, repr=False, compare=False)  # the original, only to decode the text

    @property
    def size(self) -> int:
        return len(self.before) + self.length + len(self.after)


@dataclass(frozen=True)
class Rollout:
    """What the backbone wrote on one canvas."""

    text: str  # cut at the end token
    token_ids: list[int]  # the whole response or hole
    anchors: list[Anchor]  # the anchors in the text, at their positions after any snapping
    set_at: list[int]  # for each token the step that last set it, counted from 1; 0 for an anchor's tokens
    forward_passes: int  # including those that snap anchors or choose a length
    # On request, each change as (step, position, token). The token is the mask where one was taken back.
    trace: list[tuple[int, int, int]] | None = None
    flops: int = field(default=0, compare=False)  # as if it were denoised alone, with all those passes
    # The backbone's mean log-probability of the tokens that it set, each when it was set, up to the first end token.
    score: float = field(default=0.0, compare=False)
    cut_off: list[Anchor] = field(default_factory=list)  # anchors that lie after the end token, and so not in the text
    revisions: tuple[Revision, ...] = ()  # the changes that led from a draft to this text, in their order
    tries: int = 0  # how often the task's examples were run on the way

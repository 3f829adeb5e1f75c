"""The records that go into and come out of the sampler."""

from dataclasses import dataclass, field

from anchordlm.core.chat import Messages
from anchordlm.utils.errors import InputError


@dataclass(frozen=True)
class Anchor:
    """Text to pin, at a position counted in the backbone's tokens from the start of the response or hole."""

    text: str
    position: int


@dataclass(frozen=True)
class Hole:
    """Given text with a gap to fill. The gap is `length` tokens long, or as long as `Decoding.length`."""

    prefix: str
    suffix: str
    length: int | None = None


Prompt = str | Messages | Hole
HOLE = "<hole>"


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

    @property
    def size(self) -> int:
        return len(self.before) + self.length + len(self.after)


@dataclass(frozen=True)
class Rollout:
    """What the backbone wrote on one canvas."""

    text: str  # cut at the end token
    token_ids: list[int]  # the whole response or hole
    anchors: list[Anchor]  # where they were pinned, after any snapping
    set_at: list[int]  # for each token the step that last set it, counted from 1; 0 for an anchor's tokens
    forward_passes: int  # snapping's pass included
    trace: list[tuple[int, int, int]] | None = (
        None  # on request: (step, position, token), the mask for a token taken back
    )
    flops: int = field(default=0, compare=False)  # as if it were denoised alone; snapping's pass included
    # The backbone's mean log-probability of the tokens that it set, each when it was set, up to the first end token.
    score: float = field(default=0.0, compare=False)

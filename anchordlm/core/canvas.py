"""The records that go into and come out of the sampler."""

from collections import UserList
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, Self

from anchordlm.core.chat import Messages
from anchordlm.core.colouring import ANCHOR, Picture, Span, draw
from anchordlm.utils.errors import InputError
from anchordlm.utils.files import HOLE

_MOST_SHOWN = 10  # rollouts of a list, in a notebook


@dataclass(frozen=True)
class Anchor:
    """Text that is pinned in a response or a hole before denoising. The backbone writes around it and can't change it.

    Examples:
        >>> Anchor(" while", 12)
    """

    text: str
    """The text. Include the space before a word, which most tokenizers make part of its token."""
    position: int
    """Where its first token goes, counted from 0 in the backbone's tokens. A negative position places its last token
    instead, so -1 puts the anchor at the very end. The response then can't stop before the anchor."""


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
    """A prompt with a gap for the backbone to fill.

    Examples:
        >>> Hole("She lives in", ", in the United States.", length=2)
    """

    _stored_name = "Hole"  # in fingerprints, which must survive a renaming

    prefix: str
    """The text before the gap."""
    suffix: str
    """The text after the gap."""
    length: int | tuple[int, int] | Literal["auto"] | None = None
    """The gap's length in tokens, by default `Decoding.length`. If you don't know it, give `(shortest, longest)`, or
    `"auto"` for any up to `Decoding.length`. A policy or the sampler then chooses."""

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
    def edits(self) -> list[tuple[str, str]]:
        """The text that each gap held in the draft, and the text that took its place."""
        return [(self.draft[gap.start : gap.end], new) for gap, new in zip(self.gaps, self.fillings, strict=True)]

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


class Speller(Protocol):
    """The part of a backbone's codec that turns tokens into text."""

    special_ids: frozenset[int]

    def pieces(self, token_ids: Sequence[int], follows_text: bool = False) -> list[str | None]: ...


class _Spelled:
    """Keeps the tokenizer in a slot, so that `vars` and a pickle of a rollout hold only its data."""

    __slots__ = ("_spelling",)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)


@dataclass(frozen=True)
class Rollout(_Spelled):
    """One answer of the backbone, from `denoise` or `revise`.

    A notebook shows its anchors boxed in yellow, and the rest shaded and numbered by the step that wrote it.
    """

    text: str
    """The response up to its end token, the hole's filling, or the whole revised draft."""
    token_ids: list[int]
    """Every token of the response or hole, including those after the end token."""
    anchors: list[Anchor]
    """The anchors in `text`, at their final positions. In a revised draft, they are the spans that stayed."""
    set_at: list[int]
    """For each token, the step that last set it, counted from 1. An anchor's tokens have 0."""
    forward_passes: int
    """The backbone's forward passes, including any for `decoding.snap` or for choosing a hole's length."""
    trace: list[tuple[int, int, int]] | None = None
    """With `trace=True`, each change as `(step, position, token)`. Masking a position again is a change too."""
    flops: int = field(default=0, compare=False)
    """The cost of those passes, as if this rollout were denoised alone."""
    score: float = field(default=0.0, compare=False)
    """The mean log-probability of the tokens that the backbone set, up to the first end token."""
    cut_off: list[Anchor] = field(default_factory=list)
    """Anchors that lie after the end token, and so aren't in `text`."""
    revisions: tuple[Revision, ...] = ()
    """The edits that led from a draft to `text`. Each has its `draft`, `gaps` and `fillings`."""
    tries: int = 0
    """How often the task's example tests were run."""

    def spelled_by(self, codec: Speller, hole: Hole | None = None) -> Self:
        """Note how to show the tokens in a notebook, and return this rollout. Nothing is decoded until it is shown."""
        object.__setattr__(self, "_spelling", (codec, hole))
        return self

    def _repr_html_(self) -> str:
        return draw([_picture(self)])


class Rollouts(list[Rollout]):
    """An ordinary list of rollouts, which a notebook shows in colour."""

    def __getitem__(self, index: Any) -> Any:
        item = super().__getitem__(index)
        return Rollouts(item) if isinstance(index, slice) else item

    def _repr_html_(self) -> str | None:
        shown = self[:_MOST_SHOWN]
        if not shown or not all(isinstance(each, Rollout) for each in shown):
            return None  # the notebook then shows it as any list
        return draw(list(map(_picture, shown)), len(self))


def _picture(rollout: Rollout) -> Picture:
    codec, hole = getattr(rollout, "_spelling", (None, None))
    spans = list(_token_spans(rollout, codec, hole is not None)) if codec else []
    if not spans or (rollout.revisions and "".join(span.text for span in spans) != rollout.text):
        spans = [span for span in _text_spans(rollout) if span.text]
    facts = [f"{rollout.forward_passes} forward pass{'' if rollout.forward_passes == 1 else 'es'}"]
    if not rollout.text:
        facts.append("no text")
    facts += [f"the anchor {anchor.text!r} lies after the end" for anchor in rollout.cut_off]
    edits = [edit for revision in rollout.revisions for edit in revision.edits]
    return Picture(spans, facts, hole.prefix if hole else "", hole.suffix if hole else "", edits)


def _token_spans(rollout: Rollout, codec: Speller, is_hole: bool) -> Iterator[Span]:
    """Yield each token's text up to the end token. A character of several tokens gets the last of their steps."""
    pieces, step, spelled = codec.pieces(rollout.token_ids, is_hole), ANCHOR, ""
    for token, piece, set_at in zip(rollout.token_ids, pieces, rollout.set_at, strict=True):
        if piece is None or spelled == rollout.text:  # some chat models end a turn with plain text
            return
        if token not in codec.special_ids:  # such as DreamOn's deletions, which spell nothing
            step = max(step, set_at)
        if piece:
            yield Span(piece, step)
            step, spelled = ANCHOR, spelled + piece


def _text_spans(rollout: Rollout) -> Iterator[Span]:
    """Tell the anchors from the rest without a tokenizer, and so without the steps."""
    if rollout.revisions:
        (draft, gaps, fillings), at = rollout.revisions[-1], 0
        for gap, filling in zip(gaps, fillings, strict=True):
            yield from (Span(draft[at : gap.start], ANCHOR), Span(filling, None))
            at = gap.end
        yield Span(draft[at:], ANCHOR)
        return
    rest = rollout.text
    for anchor in in_order(rollout.anchors):
        if rest.count(anchor.text) == 1:  # otherwise its place isn't known
            before, _, rest = rest.partition(anchor.text)
            yield from (Span(before, None), Span(anchor.text, ANCHOR))
    yield Span(rest, None)

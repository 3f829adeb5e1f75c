"""What a task's constraints ask a composer to pin, and the layouts that it can reach one anchor at a time."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from anchordlm.backbones.codec import Codec
from anchordlm.core.anchor_settings import AnchorLimits
from anchordlm.core.canvas import Anchor, Canvas, Hole, Prompt, canvas_lengths
from anchordlm.core.task import Constraint
from anchordlm.policy.candidates import required_text
from anchordlm.policy.settings import ComposerSettings
from anchordlm.rewards.inflections import inflections

QUOTED, BARE = "quoted", "bare"  # whether the skeleton puts a JSON value in quotes


class Spelling(NamedTuple):
    """One way to write something that is required."""

    item: int | None  # the index of the phrase, word or key, or None for what ends the text
    text: str  # empty where the text ends with nothing pinned
    form: str | None = None  # how a word is inflected, or how a key's value is written


class Move(NamedTuple):
    """One choice: leave `gap` masks after the last anchor, and then pin a spelling."""

    spelling: Spelling
    gap: int
    position: int
    tokens: tuple[int, ...]


@dataclass(frozen=True)
class Brief:
    """All that stays the same while one prompt's anchors are placed."""

    codec: Codec
    canvas: Canvas  # at its longest
    lengths: range  # there are several only for a hole of unknown length
    items: tuple[tuple[Spelling, ...], ...]  # the spellings of each thing to pin
    is_json: bool
    limits: AnchorLimits
    settings: ComposerSettings

    @classmethod
    def of(
        cls,
        codec: Codec,
        prompt: Prompt,
        constraints: Sequence[Constraint],
        length: int,
        limits: AnchorLimits,
        settings: ComposerSettings,
    ) -> "Brief":
        """A task with `json_keys` gets its skeleton, and any other constraint of it is left to the backbone."""
        used = [constraint for constraint in dict.fromkeys(constraints) if constraint.rule == "use"]
        keys = dict.fromkeys(key for constraint in used if constraint.kind == "json_keys" for key in constraint.keys)
        if keys:
            names = [json.dumps(key, ensure_ascii=False) for key in keys]
            texts = [{f'{name}: "': QUOTED, f"{name}:": BARE} for name in names]
        else:
            texts = [_forms(constraint, codec) for constraint in used if required_text(constraint)]
        items = tuple(tuple(Spelling(item, *pair) for pair in forms.items()) for item, forms in enumerate(texts))
        canvas, lengths = codec.canvas(prompt, length), canvas_lengths(prompt, length)
        return cls(codec, canvas, lengths, items, bool(keys), limits, settings)

    def __hash__(self) -> int:
        return hash((self.canvas, self.items))

    @cached_property
    def sizes(self) -> list[int]:
        """The fewest tokens that each item is sure to fit in. A key needs its punctuation and a value too."""
        if self.is_json:
            return [len(self.codec.encode(f'", {spellings[0].text}')) + 1 for spellings in self.items]
        return [min(len(self.codec.encode(each.text)) for each in spellings) for spellings in self.items]

    @cached_property
    def ending_size(self) -> int:
        return len(self.codec.encode('"}' if self.is_json else self.settings.ending or ""))

    @property
    def starts_text(self) -> bool:
        """Whether the canvas's first position needs no space before it."""
        hole = self.canvas.hole
        return not isinstance(hole, Hole) or not hole.prefix or hole.prefix[-1].isspace()


@lru_cache(maxsize=4096)
def _tokens(codec: Codec, text: str) -> tuple[int, ...]:
    """Return a text's tokens, or none if the tokenizer can't spell it as it is."""
    tokens = tuple(codec.encode(text))
    return tokens if codec.fits([Anchor(text, 0)], len(tokens)) else ()


def _forms(constraint: Constraint, codec: Codec) -> dict[str, str]:
    """Return the texts that meet a constraint, each with its form.

    The rules of spelling also make words that don't exist, such as "standed". So an inflected form is offered only if
    it is a single token, as the common real ones are.
    """
    if constraint.kind != "lemma":
        return {f" {required_text(constraint)}": "base"}
    forms = {f" {text}": form for text, form in inflections(constraint.value).items()}
    return {text: form for text, form in forms.items() if form == "base" or len(_tokens(codec, text)) == 1}


@dataclass(frozen=True)
class Layout:
    """The anchors that have been placed so far, from left to right."""

    brief: Brief
    placed: tuple[Move, ...] = ()

    @property
    def end(self) -> int:
        """The position after the last anchor."""
        return self.placed[-1].position + len(self.placed[-1].tokens) if self.placed else 0

    @property
    def remaining(self) -> list[int]:
        done = {move.spelling.item for move in self.placed}
        return [item for item in range(len(self.brief.items)) if item not in done]

    @property
    def anchors(self) -> list[Anchor]:
        return [Anchor(move.spelling.text, move.position) for move in self.placed if move.tokens]

    @property
    def is_at_ending(self) -> bool:
        """Whether nothing is left to choose but where the text ends."""
        return all(move.spelling.item is None for move in self.moves)

    @property
    def open_edges(self) -> list[int]:
        """The free positions right after an anchor that ends in a letter, where the backbone could lengthen a word."""
        starts = {move.position for move in self.placed} | {self.brief.lengths[-1]}
        ends = (move.position + len(move.tokens) for move in self.placed if move.spelling.text[-1:].isalnum())
        return [end for end in ends if end not in starts]

    @property
    def length(self) -> int:
        """The length of a finished layout's canvas."""
        return max(self.end, self.brief.lengths[0])

    def guarded(self, guards: Mapping[int, int]) -> list[Anchor]:
        """Return a finished layout's anchors, each with the token that `guards` has for the position after it, if any.

        That token keeps the backbone from making "pew" into "pewter".
        """
        codec, anchors = self.brief.codec, []
        taken = {move.position for move in self.placed if move.tokens} | {self.length}
        for move in (move for move in self.placed if move.tokens):
            text, end = move.spelling.text, move.position + len(move.tokens)
            if end in guards and end not in taken and len(move.tokens) < self.brief.limits.max_tokens:
                longer = text + codec.continuation([guards[end]])
                if _tokens(codec, longer) == (*move.tokens, guards[end]):
                    text = longer
            anchors.append(Anchor(text, move.position))
        return anchors

    def after(self, move: Move) -> "Layout":
        return replace(self, placed=(*self.placed, move))

    @cached_property
    def moves(self) -> list[Move]:
        """The next choices: each spelling of each remaining item at each gap, or else each place to end the text."""
        if not self.brief.items or (self.placed and self.placed[-1].spelling.item is None):
            return []
        return list(self._item_moves()) or list(self._ending_moves())

    def _item_moves(self) -> Iterator[Move]:
        """Yield the moves that leave room for the rest. If not all items can fit, yield those that fit themselves."""
        brief, remaining = self.brief, self.remaining
        anchors_left = brief.limits.max_anchors - len(self.placed) - bool(brief.ending_size)
        if anchors_left <= 0:
            return
        grid, last = brief.limits.grid, brief.lengths[-1] - brief.ending_size - brief.is_json
        rooms = {item: -(-brief.sizes[item] // grid) * grid for item in remaining}
        fitting, roomy = [], []
        for item in remaining:
            reserved = sum(sorted(rooms[other] for other in remaining if other != item)[: anchors_left - 1])
            for move in (move for spelling in brief.items[item] for move in self._at_each_gap(spelling)):
                end = move.position + len(move.tokens)
                if end <= last:
                    fitting.append(move)
                if end + (reserved and -end % grid + reserved) <= last:
                    roomy.append(move)
        yield from roomy or fitting

    def _ending_moves(self) -> Iterator[Move]:
        """Yield the places where the text may end. A hole's ending stands at its end."""
        brief = self.brief
        text = self._joined("}") if brief.is_json and self.placed else brief.settings.ending or ""
        tokens = tuple(brief.codec.encode(text))
        if not text and len(brief.lengths) == 1:  # there is nothing to choose
            yield Move(Spelling(None, ""), 0, self.end, ())
            return
        first = self.end + brief.is_json
        starts = range(first, brief.lengths[-1] - len(tokens) + 1)
        if brief.canvas.is_hole:
            starts = range(max(first, brief.lengths[0] - len(tokens)), starts.stop)
        for start in starts[: max(1, self.end + brief.settings.max_gap + 1 - starts.start)]:
            yield Move(Spelling(None, text), start - self.end, start, tokens)

    def _at_each_gap(self, spelling: Spelling) -> Iterator[Move]:
        brief, gaps = self.brief, range(max(self.brief.settings.max_gap + 1, self.brief.limits.grid + 1))
        if brief.is_json:  # the object opens the reply, and each value takes a token at least
            gaps, spelling = gaps[1:] if self.placed else gaps[:1], spelling._replace(text=self._joined(spelling.text))
        for gap in (gap for gap in gaps if (self.end + gap) % brief.limits.grid == 0):
            is_first = self.end + gap == 0 and brief.starts_text
            text = spelling.text.lstrip() if is_first else spelling.text
            tokens = _tokens(brief.codec, text)
            if 0 < len(tokens) <= brief.limits.max_tokens:
                yield Move(spelling._replace(text=text), gap, self.end + gap, tokens)

    def _joined(self, text: str) -> str:
        """Put before a key, or the closing brace, the punctuation that closes the value before it."""
        if not self.placed:
            return f" {{{text}"
        return ('"' if self.placed[-1].spelling.form == QUOTED else "") + (text if text == "}" else f", {text}")

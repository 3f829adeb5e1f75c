"""A draft on the canvas. Its gaps hold masks, and every span between them is pinned."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, groupby, islice, pairwise, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.codec import Codec
from anchordlm.core.canvas import Anchor, Canvas, Gap, Prompt, Revision, Rollout
from anchordlm.core.decoding import Decoding
from anchordlm.denoising.diffusion import Start
from anchordlm.denoising.first_passes import first_states
from anchordlm.denoising.sampler import RolloutCache, stream
from anchordlm.denoising.scheduler import in_batches

_LIKELIEST = 6  # tokens that are kept of each prediction
_FLOOR = -30.0  # the least log-probability, since a token that the backbone may not write has none


class Draft:
    """A text that answers a prompt, in the backbone's tokens. With a `span` of characters, only that is on the canvas.

    Attributes:
        bounds: The character at which each token begins, and then the end of the last. Of tokens that share a
            character, such as its bytes, the first has all their characters and the others have none.
    """

    def __init__(self, codec: Codec, prompt: Prompt, text: str, span: tuple[int, int] | None = None) -> None:
        self.codec, self.text = codec, text
        start, end = span or (0, len(text))
        self.ids, offsets = codec.encode_with_offsets(text[start:end])
        # A token runs from the end of the one before it, since some tokenizers' offsets leave out white space.
        ends = list(accumulate((last for _, last in offsets), max))
        for index in reversed(range(1, len(ends))):
            if offsets[index][0] < ends[index - 1]:
                ends[index - 1] = ends[index]
        self.bounds = [start, *(end if last == ends[-1] else start + last for last in ends)]
        self.frame = codec.canvas(prompt, 1)
        self.closing = self.frame.after
        if not (self.closing or self.frame.is_hole or codec.end_id is None):
            self.closing = (codec.end_id,)

    @property
    def size(self) -> int:
        """The tokens of a row that holds the prompt and all of the span."""
        return len(self.frame.before) + len(self.ids) + len(self.closing)

    def place(self, character: int) -> int:
        """Return the index of the token that holds this character."""
        return bisect_right(self.bounds, character) - 1

    def tokens(self, start: int, end: int) -> list[int]:
        """Return the tokens of a span of characters. Only a token that the span cuts is encoded again."""
        first, last = bisect_left(self.bounds, start), self.place(end)
        if first > last:
            return self.codec.encode(self.text[start:end])
        first = self.place(self.bounds[first])  # past those that only finish the character before
        head, tail = self.text[start : self.bounds[first]], self.text[self.bounds[last] : end]
        encode = self.codec.encode
        return [*(encode(head) if head else ()), *self.ids[first:last], *(encode(tail) if tail else ())]

    def start(self, gaps: Sequence[Gap]) -> Start:
        """Return a canvas that runs from the first gap to the last, with the tokens that are pinned between them.

        Where longer gaps make the row outgrow the context, it loses tokens from its end, and then from its beginning.
        """
        pins = self._pins(gaps)
        before = (*self.frame.before, *self.tokens(self.bounds[0], gaps[0].start))
        after = (*self.tokens(gaps[-1].end, self.bounds[-1]), *self.closing)
        room = max(1, self.codec.context - len(pins))  # some backbones need a token before the canvas
        after = after[: max(room - len(before), room // 2)]
        return Canvas(before[len(after) - room :], len(pins), after, True), pins

    def split(self, gaps: Sequence[Gap]) -> list[Sequence[Gap]]:
        """Halve a row of gaps until the canvas of each part fits the context."""
        if len(gaps) == 1 or len(self._pins(gaps)) < self.codec.context:
            return [gaps]
        return self.split(gaps[: len(gaps) // 2]) + self.split(gaps[len(gaps) // 2 :])

    def _pins(self, gaps: Sequence[Gap]) -> tuple[int | None, ...]:
        pins: list[int | None] = [None] * gaps[0].length
        for earlier, gap in pairwise(gaps):
            pins += [*self.tokens(earlier.end, gap.start), *[None] * gap.length]
        return tuple(pins)

    def filling(self, gap: Gap, ids: Sequence[int]) -> str:
        """Return the text of the tokens that were written in a gap, up to any end token."""
        if not self.codec.adds_space:
            return self.codec.decode(ids)
        text = self.codec.continuation(list(takewhile(lambda token: token not in self.codec.end_ids, ids)))
        return text if self.text[gap.start - 1 : gap.start].strip() else text.removeprefix(" ")

    def rollout(
        self, gaps: Sequence[Gap] = (), fillings: Sequence[str] = (), set_at: Sequence[Sequence[int]] = ()
    ) -> Rollout:
        """Return the draft with a filling in each gap, as a rollout whose anchors are the spans that stayed.

        `set_at` holds the step of each token of each filling. By default all were written in one step.
        """
        revision = Revision(self.text, tuple(gaps), tuple(fillings))
        starts, ends = [0, *(gap.end for gap in gaps)], [*(gap.start for gap in gaps), len(self.text)]
        ids: list[int] = []
        steps: list[int] = []
        anchors = []
        for index, (start, end) in enumerate(zip(starts, ends, strict=True)):
            if start < end:
                anchors.append(Anchor(self.text[start:end], len(ids)))
            kept, written = self.tokens(start, end), self.codec.encode("".join(fillings[index : index + 1]))
            own = set_at[index] if index < len(set_at) else ()
            ids += [*kept, *written]
            steps += [0] * len(kept) + (list(own) if len(own) == len(written) else [max([1, *own])] * len(written))
        return Rollout(revision.text, ids, anchors, steps, 0, revisions=(revision,) if gaps else ())

    def pack(self, groups: Iterable[Sequence[Gap]], apart: int, most: int | None = None) -> list[list[Gap]]:
        """Share groups of gaps among passes, with `apart` tokens or more between two groups in one pass.

        Each group goes to the first pass that has room for it. Those that find none in `most` passes are left out.
        """
        rows: list[list[tuple[int, int, Sequence[Gap]]]] = []
        for gaps in groups:
            first, last = self.place(gaps[0].start), self.place(gaps[-1].end)
            for row in rows:
                if all(max(first - end, start - last) >= apart for start, end, _ in row):
                    row.append((first, last, gaps))
                    break
            else:
                if len(rows) != most:
                    rows.append([(first, last, gaps)])
        return [sorted(gap for *_, gaps in row for gap in gaps) for row in rows]


class GapPrediction(NamedTuple):
    """What the backbone predicts in one pass, at each position of a gap."""

    tokens: Tensor  # [position, rank]: the likeliest tokens
    log_probs: Tensor  # [position, rank]
    entropy: Tensor
    table: Tensor  # [position, column]: the log-probabilities of some tokens, among them all the draft's own
    columns: dict[int, int]  # each of those tokens' column

    def log_prob(self, ids: Sequence[int]) -> float:
        """Return the log-probability that the gap begins with these of the draft's tokens."""
        return max(sum(self.table[place, self.columns[token]].item() for place, token in enumerate(ids)), _FLOOR)


@torch.inference_mode()
def predict_gaps(backbone: Backbone, rows: Sequence[tuple[Draft, Sequence[Gap]]]) -> list[dict[Gap, GapPrediction]]:
    """Make one pass for each row of a draft's gaps, and return the prediction in each gap. All rows share batches."""
    starts = [draft.start(gaps) for draft, gaps in rows]

    def work(indices: list[int]) -> list[dict[Gap, GapPrediction]]:
        return _predict_batch(backbone, [rows[index] for index in indices], [starts[index] for index in indices])

    done: dict[int, dict[Gap, GapPrediction]] = {}
    for indices, predictions in in_batches(backbone, [canvas for canvas, _ in starts], work, None):
        done |= zip(indices, predictions, strict=True)
    return [done[index] for index in range(len(rows))]


def _predict_batch(
    backbone: Backbone, rows: Sequence[tuple[Draft, Sequence[Gap]]], starts: Sequence[Start]
) -> list[dict[Gap, GapPrediction]]:
    """Run the vocabulary head on all the rows' masks together."""
    masks = [place for place, token in enumerate(token for _, pins in starts for token in pins) if token is None]
    masked = torch.cat(first_states(backbone, starts, None))[masks]
    tokens = sorted({token for draft, _ in rows for token in draft.ids})
    columns, parts = {token: column for column, token in enumerate(tokens)}, []
    for logits in backbone.predictions(masked, torch.ones(len(masked), dtype=torch.bool, device=masked.device)):
        log_probs = logits.log_softmax(-1)
        top = log_probs.topk(_LIKELIEST)
        parts.append((top.indices, top.values, torch.special.entr(log_probs.exp()).sum(-1), log_probs[:, tokens]))
    lengths = [gap.length for _, gaps in rows for gap in gaps]
    by_gap = zip(*(torch.cat(field).cpu().split(lengths) for field in zip(*parts, strict=True)), strict=True)
    return [{gap: GapPrediction._make([*next(by_gap), columns]) for gap in gaps} for _, gaps in rows]


def denoise_gaps(
    backbone: Backbone,
    rows: Sequence[tuple[Draft, Sequence[Gap]]],
    decoding: Decoding,
    seeds: Sequence[int],
    cache: RolloutCache | None,
) -> list[Rollout]:
    """Have the sampler fill each draft's gaps, and return the revised drafts.

    A gap that runs to the end of a response may end early. One with more blocks than there are steps gets a step
    for each block.
    """
    layouts = [_lay_out(draft, gaps, decoding) for draft, gaps in rows]
    made: dict[int, Rollout] = {}
    for steps in dict.fromkeys(layout.steps for layout in layouts):
        group = [row for row, layout in enumerate(layouts) if layout.steps == steps and layout.free]
        canvases, anchors = [layouts[row].canvas for row in group], [layouts[row].anchors for row in group]
        exact, noise = decoding.model_copy(update={"snap": 0, "steps": steps}), [seeds[row] for row in group]
        for batch in stream(backbone, canvases, exact, anchors, noise, None, stop_early=True, cache=cache):
            made |= {group[index]: rollout for index, rollout in batch.items()}
    return [
        _revised(draft, gaps, layouts[row].free, made[row]) if row in made else draft.rollout(gaps, [""] * len(gaps))
        for row, (draft, gaps) in enumerate(rows)
    ]


class _Layout(NamedTuple):
    """A draft's gaps, as the sampler takes them."""

    canvas: Canvas
    anchors: list[Anchor]  # the spans between the gaps
    free: list[int]  # the gaps' positions on the canvas
    steps: int | None


def _lay_out(draft: Draft, gaps: Sequence[Gap], decoding: Decoding) -> _Layout:
    """The anchors are spelled as the tokenizer would spell them. Only the backbone reads them, so the text is safe."""
    codec, (canvas, pins) = draft.codec, draft.start(gaps)
    anchors, free, length = list[Anchor](), list[int](), 0
    for is_free, run in groupby(pins, lambda token: token is None):
        ids: list[Any] = list(run)
        if is_free:
            free += range(length, length + len(ids))
            length += len(ids)
            continue
        anchor = Anchor(codec.continuation(ids).removeprefix(" " if codec.adds_space else ""), length)
        if codec.fits([anchor], end := codec.end(anchor, 0)):
            anchors, length = [*anchors, anchor], end
    canvas = replace(canvas, length=length)
    if gaps[-1].end == len(draft.text) and gaps[-1].length and not draft.frame.is_hole:
        canvas = replace(canvas, after=draft.frame.after[: len(canvas.after)], is_hole=False)
        if anchors:  # counted from the end, so that the response can't end before it
            anchors[-1] = Anchor(anchors[-1].text, codec.end(anchors[-1], 0) - 1 - length)
    blocks = -(-length // decoding.block) if decoding.block else 1
    return _Layout(canvas, anchors, free, decoding.steps and max(decoding.steps, blocks))


def _revised(draft: Draft, gaps: Sequence[Gap], free: Sequence[int], filled: Rollout) -> Rollout:
    rest, fillings, set_at = iter(free), [], []
    for gap in gaps:
        places = list(islice(rest, gap.length))
        written = list(takewhile(lambda place: filled.token_ids[place] not in draft.codec.end_ids, places))
        fillings.append(draft.filling(gap, [filled.token_ids[place] for place in written]))
        set_at.append([filled.set_at[place] for place in written])
    revised = draft.rollout(gaps, fillings, set_at)
    return replace(revised, forward_passes=filled.forward_passes, flops=filled.flops, score=filled.score)

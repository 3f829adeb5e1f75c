"""A draft on the canvas. Its gaps hold masks, and every span between them is pinned."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise, takewhile
from typing import NamedTuple

import torch
from torch import Tensor

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.codec import Codec
from anchordlm.core.canvas import Anchor, Canvas, Gap, Prompt, Revision, Rollout
from anchordlm.core.decoding import Decoding
from anchordlm.denoising.batch import in_batches
from anchordlm.denoising.diffusion import Start
from anchordlm.denoising.first_passes import first_states
from anchordlm.denoising.sampler import RolloutCache, stream

_LIKELIEST = 6  # tokens that are kept of each prediction
_FLOOR = -30.0  # the least log-probability, since a token that the backbone may not write has none


class Draft:
    """A text that answers a prompt, in the backbone's tokens. With a `span` of characters, only that is on the canvas.

    Attributes:
        bounds: The character at which each token begins, and then the end of the last.
    """

    def __init__(self, codec: Codec, prompt: Prompt, text: str, span: tuple[int, int] | None = None) -> None:
        self.codec, self.text = codec, text
        start, end = span or (0, len(text))
        self.ids, offsets = codec.encode_with_offsets(text[start:end])
        # A token runs from the end of the one before it, since some tokenizers' offsets leave out white space.
        self.bounds = [start, *accumulate((start + last for _, last in offsets[:-1]), max), end][-len(self.ids) - 1 :]
        self.frame = codec.canvas(prompt, 1)
        self.closing = self.frame.after
        if not (self.closing or self.frame.is_hole or codec.end_id is None):
            self.closing = (codec.end_id,)

    def place(self, character: int) -> int:
        """Return the index of the token that holds this character."""
        return bisect_right(self.bounds, character) - 1

    def tokens(self, start: int, end: int) -> list[int]:
        """Return the tokens of a span of characters. Only a token that the span cuts is encoded again."""
        first, last = bisect_left(self.bounds, start), self.place(end)
        if first > last:
            return self.codec.encode(self.text[start:end])
        head, tail = self.text[start : self.bounds[first]], self.text[self.bounds[last] : end]
        encode = self.codec.encode
        return [*(encode(head) if head else ()), *self.ids[first:last], *(encode(tail) if tail else ())]

    def start(self, gaps: Sequence[Gap]) -> Start:
        """Return a canvas that runs from the first gap to the last, with the tokens that are pinned between them."""
        pins: list[int | None] = [None] * gaps[0].length
        for earlier, gap in pairwise(gaps):
            pins += [*self.tokens(earlier.end, gap.start), *[None] * gap.length]
        before, after = self.tokens(self.bounds[0], gaps[0].start), self.tokens(gaps[-1].end, self.bounds[-1])
        return Canvas((*self.frame.before, *before), len(pins), (*after, *self.closing), True), tuple(pins)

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
    table: Tensor  # [position, column]: the log-probabilities of the draft's own tokens
    columns: dict[int, int]  # each of those tokens' column

    def log_prob(self, ids: Sequence[int]) -> float:
        """Return the log-probability that the gap begins with these of the draft's tokens."""
        return max(sum(self.table[place, self.columns[token]].item() for place, token in enumerate(ids)), _FLOOR)


@torch.inference_mode()
def predict_gaps(backbone: Backbone, draft: Draft, rows: Sequence[Sequence[Gap]]) -> list[dict[Gap, GapPrediction]]:
    """Make one pass for each row of gaps, and return the prediction in each gap."""
    starts, own = list(map(draft.start, rows)), sorted(set(draft.ids))
    columns = {token: column for column, token in enumerate(own)}

    def predict(index: int, hidden: Tensor) -> dict[Gap, GapPrediction]:
        masked = hidden[[place for place, token in enumerate(starts[index][1]) if token is None]]
        in_text = torch.ones(len(masked), dtype=torch.bool, device=masked.device)
        log_probs = torch.cat([*backbone.predictions(masked, in_text)]).log_softmax(-1)
        top, lengths = log_probs.topk(_LIKELIEST), [gap.length for gap in rows[index]]
        parts = top.indices, top.values, torch.special.entr(log_probs.exp()).sum(-1), log_probs[:, own]
        by_gap = zip(rows[index], *(part.cpu().split(lengths) for part in parts), strict=True)
        return {gap: GapPrediction._make([*fields, columns]) for gap, *fields in by_gap}

    def work(indices: list[int]) -> dict[int, dict[Gap, GapPrediction]]:
        states = first_states(backbone, [starts[index] for index in indices], None)
        return dict(zip(indices, map(predict, indices, states), strict=True))

    batches = in_batches(backbone, [canvas for canvas, _ in starts], work, None)
    done = {index: predictions for _, batch in batches for index, predictions in batch.items()}
    return [done[index] for index in range(len(rows))]


def denoise_gaps(
    backbone: Backbone,
    rows: Sequence[tuple[Draft, Sequence[Gap]]],
    decoding: Decoding,
    seeds: Sequence[int],
    cache: RolloutCache | None,
) -> list[Rollout]:
    """Have the sampler fill each draft's gaps, and return the revised drafts.

    A gap that runs to the end of a response may end early. The spans between two gaps are pinned as anchors.
    """
    codec, canvases, anchors = backbone.codec, [], []
    for draft, gaps in rows:
        between, length = [], gaps[0].length
        for earlier, gap in pairwise(gaps):
            between.append(Anchor(draft.text[earlier.end : gap.start], length))
            length = codec.end(between[-1], length) + gap.length
        canvas = replace(draft.start(gaps)[0], length=length)
        if gaps[-1].end == len(draft.text) and not draft.frame.is_hole:
            canvas = replace(canvas, after=draft.frame.after, is_hole=False)
        canvases.append(canvas)
        anchors.append(between)
    exact = decoding.model_copy(update={"snap": 0})
    batches = stream(backbone, canvases, exact, anchors, seeds, None, stop_early=True, cache=cache) if rows else ()
    made = {index: rollout for batch in batches for index, rollout in batch.items()}
    revised = []
    for index, (draft, gaps) in enumerate(rows):
        filled, starts = made[index], [0, *(codec.end(anchor, 0) for anchor in anchors[index])]
        ids = [filled.token_ids[start : start + gap.length] for start, gap in zip(starts, gaps, strict=True)]
        ids = [list(takewhile(lambda token: token not in codec.end_ids, tokens)) for tokens in ids]
        steps = [filled.set_at[start : start + len(tokens)] for start, tokens in zip(starts, ids, strict=True)]
        fillings = [codec.continuation(tokens) if codec.adds_space else codec.decode(tokens) for tokens in ids]
        costs = {"forward_passes": filled.forward_passes, "flops": filled.flops, "score": filled.score}
        revised.append(replace(draft.rollout(gaps, fillings, steps), **costs))  # type: ignore[arg-type]
    return revised

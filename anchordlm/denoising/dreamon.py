"""DreamOn's rule (Wu et al., 2025) for a hole of unknown length, which grows and shrinks as it is filled.

A mask may become the expand token, which is two masks, or the delete token, which is none. Anchors shift with the
tokens around them. The rows change shape at every step, so they are kept on the host.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import NamedTuple

import numpy as np

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.codec import Codec
from anchordlm.core.canvas import Anchor
from anchordlm.core.decoding import Decoding
from anchordlm.denoising.batch import Batch
from anchordlm.denoising.diffusion import FilledCanvas, PinnedCanvas
from anchordlm.denoising.predictions import TokenPredictor
from anchordlm.denoising.scheduler import Queue


class Slot(NamedTuple):
    """One position of a hole."""

    token: int | None  # None for a mask
    set_at: int = 0
    log_prob: float = 0.0

    @property
    def is_anchor(self) -> bool:
        return self.token is not None and not self.set_at


_MASK = Slot(None)


def starting_length(codec: Codec, lengths: Sequence[int], anchors: Sequence[Anchor], masks: int) -> int:
    """Return the first of `lengths` that leaves this many masks, one of them after the anchors, or else the last."""
    for length in lengths:
        if not codec.fits(anchors, length):
            continue
        pinned = codec.pin(anchors, length)
        ends = (codec.end(anchor, length) for anchor in anchors if anchor.position >= 0)
        if pinned.count(None) >= masks and None in pinned[max(ends, default=0) :]:
            return length
    return lengths[-1]


def final_anchors(codec: Codec, anchors: Sequence[Anchor], length: int, set_at: Sequence[int]) -> list[Anchor]:
    """Return the anchors that were pinned on a hole of `length`, at their positions in the resized hole."""
    before = [position for position, token in enumerate(codec.pin(anchors, length)) if token is not None]
    after = dict(zip(before, (position for position, step in enumerate(set_at) if not step), strict=True))
    return [
        Anchor(anchor.text, after[anchor.position])
        if anchor.position >= 0
        else Anchor(anchor.text, after[length + anchor.position] - len(set_at))  # it still counts from the end
        for anchor in anchors
    ]


class ResizableHole:
    def __init__(self, row: PinnedCanvas, codec: Codec) -> None:
        self.row, self.codec = row, codec
        self.slots = [Slot(token) for token in row.pinned]
        self.shortest, self.longest = row.bounds or (len(self.slots), len(self.slots))
        self.expansions_left = self.longest  # without a limit it might grow and shrink for ever
        self.flops = self.passes = 0

    @property
    def masks(self) -> int:
        return self.slots.count(_MASK)

    @property
    def may_grow(self) -> bool:
        return len(self.slots) < self.longest and self.expansions_left > 0

    def write(self, chosen: dict[int, Slot]) -> None:
        """Write the chosen tokens, then expand and delete from right to left, so that no pending position moves."""
        for position, slot in chosen.items():
            self.slots[position] = slot
        for position in sorted(chosen, reverse=True):
            if chosen[position].token == self.codec.expand_id:
                self.slots[position] = _MASK
                if self.may_grow:
                    self.slots.insert(position, _MASK)
                    self.expansions_left -= 1
            elif chosen[position].token == self.codec.delete_id:
                self._delete(position)

    def _delete(self, start: int) -> None:
        """Delete a position and the masks after it, up to an anchor. At the hole's shortest they spell nothing."""
        slots, delete = self.slots, self.slots[start]
        end = next((position for position in range(start, len(slots)) if slots[position].is_anchor), len(slots))
        for position in reversed(range(start, end)):
            if position == start or slots[position] == _MASK:
                slots[position : position + 1] = [delete] if len(slots) <= self.shortest else []

    def filled(self, trace: bool) -> FilledCanvas:
        """Return the result. Its trace has only the tokens that are left, at their final positions."""
        tokens, steps = [slot.token or 0 for slot in self.slots], [slot.set_at for slot in self.slots]
        changes = sorted((step, position, tokens[position]) for position, step in enumerate(steps) if step)
        score = fmean([slot.log_prob for slot in self.slots if slot.set_at] or [0.0])
        return FilledCanvas(tokens, steps, self.passes, changes if trace else None, self.flops, score)


def fill_resizing(
    backbone: Backbone, rows: Sequence[PinnedCanvas], queue: Queue, decoding: Decoding, trace: bool
) -> Iterator[dict[int, FilledCanvas]]:
    """Denoise holes that may resize. A step sets one mask, or with `steps` an even share of those left."""
    holes: dict[int, ResizableHole] = {}
    while holes := holes | {index: ResizableHole(rows[index], backbone.codec) for index in queue.take()}:
        while not (finished := [index for index, hole in holes.items() if not hole.masks]):
            _step(backbone, list(holes.values()), decoding)
        yield {index: holes.pop(index).filled(trace) for index in finished}


def _step(backbone: Backbone, holes: Sequence[ResizableHole], decoding: Decoding) -> None:
    canvases = [replace(hole.row.canvas, length=len(hole.slots)) for hole in holes]
    batch = Batch(backbone, canvases, [[slot.token for slot in hole.slots] for hole in holes])
    view, masks = batch.whole(), np.array([hole.masks for hole in holes])
    done = np.array([hole.passes for hole in holes])
    quotas = -(-masks // (decoding.steps - done)) if decoding.steps else np.ones_like(masks)
    predictions = TokenPredictor(batch, decoding, [hole.row for hole in holes]).predict(
        view,
        batch.free,
        int(masks.sum()),
        batch.upload(done[:, None]),
        batch.upload((1 - masks / [canvas.length for canvas in canvases]).astype(np.float32)),
        batch.upload(np.array([hole.may_grow and hole.passes + 1 != decoding.steps for hole in holes])),
    )
    chosen = predictions.choose(batch.free, batch.upload(quotas)[:, None], decoding.sure_from).cpu().numpy()
    tokens, log_probs = predictions.tokens.tolist(), predictions.log_prob.tolist()
    flops = backbone.cost.forward(view.fed, view.seen, masks).tolist()
    for row, hole in enumerate(holes):
        hole.passes, hole.flops = hole.passes + 1, hole.flops + flops[row]
        positions = np.flatnonzero(chosen[row]).tolist()
        hole.write({at: Slot(tokens[row][at], hole.passes, log_probs[row][at]) for at in positions})

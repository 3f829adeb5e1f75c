"""Passes over a canvas before its first step, and what they decide: a hole's length, and where anchors snap to.

Each such pass is made once, whether a policy, snapping or the first step asks for it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anchordlm.backbones.backbone import Backbone, States
from anchordlm.core.canvas import Anchor, Canvas
from anchordlm.denoising import diffusion_of
from anchordlm.denoising.diffusion import Start, TopTokens
from anchordlm.denoising.scheduler import in_batches
from anchordlm.utils.digests import digest

FirstPasses = dict[Start, States]
_MAX_KEPT_NUMBERS = 2**26  # 128 MiB in bfloat16


@contextmanager
def sharing_first_passes(backbone: Backbone) -> Iterator[None]:
    """Keep first passes for one batch of tasks, and no longer, so that a resumed run makes the very same passes."""
    backbone.first_passes = {}
    try:
        yield
    finally:
        backbone.first_passes = None


def first_passes(backbone: Backbone, starts: Sequence[Start], known: FirstPasses | None) -> list[States]:
    """Return the states at every position of each start's response. New ones are added to `known` while it has room."""
    states = {start: known[start] for start in starts if known and start in known}
    if missing := [start for start in dict.fromkeys(starts) if start not in states]:
        made = diffusion_of(backbone.codec).first_pass(backbone, missing)
        states |= zip(missing, made, strict=True)
        if known is not None and sum(each.hidden.numel() for each in (*made, *known.values())) <= _MAX_KEPT_NUMBERS:
            known |= states
    return [states[start] for start in starts]


def first_states(backbone: Backbone, starts: Sequence[Start], known: FirstPasses | None) -> list[Tensor]:
    """Return the hidden states of `first_passes`, which `Backbone.predictions` takes."""
    return [states.hidden for states in first_passes(backbone, starts, known)]


def first_pass_flops(backbone: Backbone, canvas: Canvas, lengths: Sequence[int]) -> int:
    """Return the FLOPs of one pass over the canvas at each of these lengths."""
    given = canvas.size - canvas.length
    return sum(backbone.cost.forward(given + length, given + length, length) for length in lengths)


def _empty_logits(backbone: Backbone, canvases: Sequence[Canvas], known: FirstPasses | None) -> Iterator[Tensor]:
    """Yield, in chunks, the logits at every position of these canvases when nothing is pinned."""
    states = torch.cat(first_states(backbone, list(map(empty, canvases)), known))
    in_hole = torch.tensor([canvas.is_hole for canvas in canvases for _ in range(canvas.length)], device=states.device)
    return backbone.predictions(states, in_hole)


def empty(canvas: Canvas) -> Start:
    return canvas, (None,) * canvas.length


def top_tokens_key(start: Start) -> str:
    """Return the key under which a `RolloutCache` holds a hole's `TopTokens` and the seconds that they took."""
    return digest([start, "top tokens"])


def top_tokens(
    backbone: Backbone, holes: Sequence[Canvas], batch_size: int | None, known: FirstPasses | None
) -> dict[Canvas, TopTokens]:
    """Return the likeliest tokens on each empty hole."""

    def measure(indices: list[int]) -> dict[Canvas, TopTokens]:
        batch = [holes[index] for index in indices]
        parts = [logits.softmax(-1).max(-1) for logits in _empty_logits(backbone, batch, known)]
        columns = (
            torch.cat(column).cpu().split([hole.length for hole in batch]) for column in zip(*parts, strict=True)
        )
        return {hole: TopTokens(ids.tolist(), top.tolist()) for hole, top, ids in zip(batch, *columns, strict=True)}

    return {hole: top for _, tops in in_batches(backbone, holes, measure, batch_size) for hole, top in tops.items()}


def above_trend(confidences: Mapping[int, float]) -> dict[int, float]:
    """Return how far each length's log-confidence lies above a straight line in the log of the length.

    A backbone is surest of its tokens at about the right length, but is also surer of any short hole than of a long
    one. CAL (arXiv 2602.00476) divides by a curve that is fitted for each model. We fit the hole's own confidences.
    """
    x, y = np.log(list(confidences)), np.log(list(confidences.values()))
    trend = np.polyval(np.polyfit(x, y, 1), x) if len(x) > 2 else 0  # a line would pass through any two
    return dict(zip(confidences, (y - trend).tolist(), strict=True))


class TokenLogProbs(NamedTuple):
    """The log-probabilities of some tokens, on a canvas with no anchor."""

    table: Tensor  # [position, column]
    columns: dict[int, int]  # each token's column
    best: Tensor  # at each position, the log-probability of the likeliest token of all

    def of(self, span: Sequence[int]) -> Tensor:
        return self.table[:, [self.columns[token] for token in span]]


@torch.inference_mode()
def token_log_probs(
    backbone: Backbone,
    canvases: Sequence[Canvas],
    spans: Sequence[Sequence[list[int]]],
    batch_size: int | None,
    known: FirstPasses | None,
) -> dict[Canvas, TokenLogProbs]:
    """Return the log-probabilities of the spans' tokens. Equal canvases share a pass, and one with no span has none."""
    wanted: dict[Canvas, set[int]] = defaultdict(set)
    for canvas, canvas_spans in zip(canvases, spans, strict=True):
        for span in canvas_spans:
            wanted[canvas].update(span)
    distinct = list(wanted)

    def measure(indices: list[int]) -> dict[Canvas, TokenLogProbs]:
        batch = [distinct[index] for index in indices]
        tokens = sorted(set().union(*(wanted[canvas] for canvas in batch)))
        columns = {token: index for index, token in enumerate(tokens)}
        parts = (logits.log_softmax(-1) for logits in _empty_logits(backbone, batch, known))
        kept = torch.cat([torch.cat([part[:, tokens], part.amax(-1, keepdim=True)], 1) for part in parts])
        tables = zip(batch, kept.cpu().split([canvas.length for canvas in batch]), strict=True)
        return {canvas: TokenLogProbs(table, columns, table[:, -1]) for canvas, table in tables}

    batches = in_batches(backbone, distinct, measure, batch_size)
    return {canvas: log_probs for _, by_canvas in batches for canvas, log_probs in by_canvas.items()}


def snap(
    backbone: Backbone,
    canvases: Sequence[Canvas],
    anchors: Sequence[Sequence[Anchor]],
    radius: int,
    batch_size: int | None,
    known: FirstPasses | None,
) -> list[list[Anchor]]:
    """Move each anchor to the place within `radius` where the backbone finds it likeliest. A closing one stays."""
    codec = backbone.codec
    spans = [[codec.encode(anchor.text) for anchor in row] for row in anchors]
    log_probs, moved = token_log_probs(backbone, canvases, spans, batch_size, known), []
    for canvas, row, ids in zip(canvases, anchors, spans, strict=True):
        homes = [codec.start(anchor, canvas.length) for anchor in row]
        radii = [radius if anchor.position >= 0 else 0 for anchor in row]
        starts = _best_starts(log_probs[canvas], ids, homes, radii) if row else []
        snapped = [Anchor(old.text, at) if old.position >= 0 else old for old, at in zip(row, starts, strict=True)]
        # Two anchors may have come to touch, where this tokenizer would put a space between them.
        moved.append(snapped if not codec.adds_space or codec.fits(snapped, canvas.length) else list(row))
    return moved


def _best_starts(log_probs: TokenLogProbs, spans: list[list[int]], starts: list[int], radii: list[int]) -> list[int]:
    """Move the spans in turn, never onto one another. The nearer place wins a tie."""
    for index, (span, radius) in enumerate(zip(spans, radii, strict=True)):
        home, size = starts[index], len(span)
        others = [(starts[other], len(spans[other])) for other in range(len(spans)) if other != index]
        places = [
            place
            for place in range(max(0, home - radius), min(len(log_probs.best) - size, home + radius) + 1)
            if all(place + size <= start or start + width <= place for start, width in others)
        ]
        table = log_probs.of(span)
        _, _, starts[index] = max((table.diagonal(-place).sum().item(), -abs(place - home), place) for place in places)
    return starts

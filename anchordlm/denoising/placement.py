"""Snapping: move each anchor to the nearby place where the backbone finds it likeliest."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from anchordlm.backbones.backbone import Backbone
from anchordlm.canvas import Anchor, Canvas
from anchordlm.denoising.batch import Batch
from anchordlm.denoising.batching import in_batches


def snap(
    backbone: Backbone,
    canvases: Sequence[Canvas],
    anchors: Sequence[Sequence[Anchor]],
    radius: int,
    batch_size: int | None,
) -> list[list[Anchor]]:
    """The moved anchors. Rows with the same canvas share one forward pass, made with no anchor on it."""
    spans = [[backbone.codec.encode(anchor.text) for anchor in each] for each in anchors]
    rows_of = defaultdict(list)
    for row, canvas in enumerate(canvases):
        if anchors[row]:
            rows_of[canvas].append(row)
    distinct = list(rows_of)

    def place(indices: list[int]) -> dict[int, list[int]]:
        chunk = [distinct[index] for index in indices]
        tokens = sorted({token for canvas in chunk for row in rows_of[canvas] for span in spans[row] for token in span})
        column = {token: index for index, token in enumerate(tokens)}
        batch = Batch(backbone, chunk, [[None] * canvas.length for canvas in chunk])
        view = batch.whole()
        parts = [part.log_softmax(-1)[:, tokens] for part in batch.predict(view, *batch.free.nonzero(as_tuple=True))]
        tables = torch.cat(parts).cpu().split([canvas.length for canvas in chunk])
        return {
            row: _best_starts(
                table,
                [[column[token] for token in span] for span in spans[row]],
                [each.position for each in anchors[row]],
                radius,
            )
            for canvas, table in zip(chunk, tables, strict=True)
            for row in rows_of[canvas]
        }

    starts = {
        row: each for _, placed in in_batches(backbone, distinct, place, batch_size) for row, each in placed.items()
    }
    return [
        [Anchor(anchor.text, start) for anchor, start in zip(each, starts.get(row, []), strict=True)]
        for row, each in enumerate(anchors)
    ]


def _best_starts(log_probs: Tensor, spans: list[list[int]], starts: list[int], radius: int) -> list[int]:
    """Spans move in turn, never onto one another. The nearer place wins a tie."""
    for index, span in enumerate(spans):
        home, size = starts[index], len(span)
        others = [(starts[other], len(spans[other])) for other in range(len(spans)) if other != index]
        places = [
            place
            for place in range(max(0, home - radius), min(len(log_probs) - size, home + radius) + 1)
            if all(place + size <= start or start + width <= place for start, width in others)
        ]
        table = log_probs[:, span]
        _, _, starts[index] = max((table.diagonal(-place).sum().item(), -abs(place - home), place) for place in places)
    return starts

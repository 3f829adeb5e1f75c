"""Snapping: move each anchor to the nearby place where the backbone finds it likeliest."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from anchordlm.backbones.backbone import Backbone
from anchordlm.canvas import Anchor, Canvas
from anchordlm.denoising.batch import Batch, by_size


def snap(
    backbone: Backbone, canvases: Sequence[Canvas], anchors: Sequence[Sequence[Anchor]], radius: int, batch_size: int
) -> list[list[Anchor]]:
    """The moved anchors. Rows with the same canvas share one forward pass, made with no anchor on it."""
    rows_of = defaultdict(list)
    for row, canvas in enumerate(canvases):
        if anchors[row]:
            rows_of[canvas].append(row)
    distinct = list(rows_of)
    moved: list[list[Anchor]] = [[] for _ in canvases]
    for indices in by_size(distinct, batch_size):
        chunk = [distinct[index] for index in indices]
        batch = Batch(backbone, chunk, [[None] * canvas.length for canvas in chunk])
        log_probs = batch.predict(*batch.free.nonzero(as_tuple=True)).log_softmax(-1)
        for canvas, table in zip(chunk, log_probs.split([canvas.length for canvas in chunk]), strict=True):
            for row in rows_of[canvas]:
                spans = [backbone.codec.encode(anchor.text) for anchor in anchors[row]]
                starts = _best_starts(table, spans, [anchor.position for anchor in anchors[row]], radius)
                moved[row] = [Anchor(anchor.text, start) for anchor, start in zip(anchors[row], starts, strict=True)]
    return moved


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
        table = log_probs[:, span].cpu()
        _, _, starts[index] = max((table.diagonal(-place).sum().item(), -abs(place - home), place) for place in places)
    return starts

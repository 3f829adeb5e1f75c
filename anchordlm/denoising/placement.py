"""What the backbone expects of an empty canvas, and snapping anchors to that."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from anchordlm.backbones.backbone import Backbone
from anchordlm.core.canvas import Anchor, Canvas
from anchordlm.denoising.batching import in_batches
from anchordlm.denoising.first_passes import FirstPasses, first_states


class Look(NamedTuple):
    """Log-probabilities on a canvas with no anchor."""

    table: Tensor  # [position, column], for some tokens only
    columns: dict[int, int]
    best: Tensor  # at each position, of the likeliest token of all

    def of(self, span: Sequence[int]) -> Tensor:
        return self.table[:, [self.columns[token] for token in span]]


@torch.inference_mode()
def first_look(
    backbone: Backbone,
    canvases: Sequence[Canvas],
    spans: Sequence[Sequence[list[int]]],
    batch_size: int | None,
    known: FirstPasses | None,
) -> dict[Canvas, Look]:
    """For the tokens of each row's spans. Equal canvases share a forward pass, and a row with no span needs none."""
    wanted: dict[Canvas, set[int]] = defaultdict(set)
    for canvas, canvas_spans in zip(canvases, spans, strict=True):
        for span in canvas_spans:
            wanted[canvas].update(span)
    distinct = list(wanted)

    def look(indices: list[int]) -> dict[Canvas, Look]:
        chunk = [distinct[index] for index in indices]
        tokens = sorted(set().union(*(wanted[canvas] for canvas in chunk)))
        columns = {token: index for index, token in enumerate(tokens)}
        states = torch.cat(first_states(backbone, [(canvas, (None,) * canvas.length) for canvas in chunk], known))
        holes = torch.tensor([canvas.is_hole for canvas in chunk for _ in range(canvas.length)], device=states.device)
        parts = (part.log_softmax(-1) for part in backbone.predictions(states, holes))
        kept = torch.cat([torch.cat([part[:, tokens], part.amax(-1, keepdim=True)], 1) for part in parts])
        tables = kept.cpu().split([canvas.length for canvas in chunk])
        return {canvas: Look(table, columns, table[:, -1]) for canvas, table in zip(chunk, tables, strict=True)}

    return {
        canvas: seen
        for _, by_canvas in in_batches(backbone, distinct, look, batch_size)
        for canvas, seen in by_canvas.items()
    }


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
    looks, moved = first_look(backbone, canvases, spans, batch_size, known), []
    for canvas, row, ids in zip(canvases, anchors, spans, strict=True):
        homes = [codec.start(anchor, canvas.length) for anchor in row]
        radii = [radius * (anchor.position >= 0) for anchor in row]
        starts = _best_starts(looks[canvas], ids, homes, radii) if row else []
        snapped = [Anchor(old.text, at) if old.position >= 0 else old for old, at in zip(row, starts, strict=True)]
        # Two may have met that this tokenizer can't join.
        moved.append(snapped if not codec.adds_space or codec.fits(snapped, canvas.length) else list(row))
    return moved


def _best_starts(look: Look, spans: list[list[int]], starts: list[int], radii: list[int]) -> list[int]:
    """Spans move in turn, never onto one another. The nearer place wins a tie."""
    for index, (span, radius) in enumerate(zip(spans, radii, strict=True)):
        home, size = starts[index], len(span)
        others = [(starts[other], len(spans[other])) for other in range(len(spans)) if other != index]
        places = [
            place
            for place in range(max(0, home - radius), min(len(look.best) - size, home + radius) + 1)
            if all(place + size <= start or start + width <= place for start, width in others)
        ]
        table = look.of(span)
        _, _, starts[index] = max((table.diagonal(-place).sum().item(), -abs(place - home), place) for place in places)
    return starts

"""Choose a hole's length from one pass over the empty hole at each length.

A backbone is surest of its tokens at about the right length, but is also surer of any short hole than of a long one.
CAL (arXiv 2602.00476) divides by a curve that is fitted for each model. We fit the trend to the hole's own confidences.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from anchordlm.backbones.backbone import Backbone
from anchordlm.core.canvas import Canvas
from anchordlm.denoising.batching import in_batches
from anchordlm.denoising.first_passes import FirstPasses, first_states
from anchordlm.utils.digests import digest


def confidence_key(hole: Canvas) -> str:
    """Where a memo holds the empty hole's confidence, with the seconds that its pass took."""
    return digest([hole, "confidence"])


def look_flops(backbone: Backbone, canvas: Canvas, lengths: Sequence[int]) -> int:
    """Of one pass over the canvas at each of these lengths."""
    given = canvas.size - canvas.length
    return sum(backbone.cost.forward(given + length, given + length, length) for length in lengths)


def mean_confidences(
    backbone: Backbone, holes: Sequence[Canvas], batch_size: int | None, known: FirstPasses | None
) -> dict[Canvas, float]:
    """For each empty hole, the mean over its positions of the likeliest token's probability."""

    def look(indices: list[int]) -> dict[Canvas, float]:
        chunk = [holes[index] for index in indices]
        states = torch.cat(first_states(backbone, [(hole, (None,) * hole.length) for hole in chunk], known))
        in_hole = torch.ones(len(states), dtype=torch.bool, device=states.device)
        top = torch.cat([part.softmax(-1).amax(-1) for part in backbone.predictions(states, in_hole)]).cpu()
        return {
            hole: part.mean().item() for hole, part in zip(chunk, top.split([h.length for h in chunk]), strict=True)
        }

    return {hole: value for _, seen in in_batches(backbone, holes, look, batch_size) for hole, value in seen.items()}


def above_trend(confidences: Mapping[int, float]) -> dict[int, float]:
    """By length: how far its log-confidence lies above a straight line in the log of the length."""
    x, y = np.log(list(confidences)), np.log(list(confidences.values()))
    trend = np.polyval(np.polyfit(x, y, 1), x) if len(x) > 2 else 0  # a line would pass through any two
    return dict(zip(confidences, (y - trend).tolist(), strict=True))

"""Group rows into batches that fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.sizing import batch_tokens
from anchordlm.core.canvas import Canvas
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log

Result = TypeVar("Result")
_PADDING = 1.25  # the longest row of a batch over its shortest


def in_batches(
    backbone: Backbone,
    canvases: Sequence[Canvas],
    work: Callable[[list[int]], Result],
    batch_size: int | None,
    remembers: bool = False,
) -> Iterator[tuple[list[int], Result]]:
    """Each batch's indices, with what `work` makes of them. One that runs out of memory is halved and done again."""
    order = sorted(range(len(canvases)), key=lambda index: canvases[index].size)
    planned = 2**62 if batch_size and backbone.device.type == "cpu" else batch_tokens(backbone, remembers)
    start = 0
    while start < len(order):
        budget, end = min(planned, backbone.most_tokens or planned), start + 1
        while end < len(order) and end - start != batch_size:
            size = canvases[order[end]].size
            if size > _PADDING * canvases[order[start]].size or size * (end + 1 - start) > budget:
                break
            end += 1
        indices = order[start:end]
        try:
            result = work(indices)
        except RuntimeError as error:
            if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
                raise
        else:
            yield indices, result
            start = end
            continue
        _shrink(backbone, len(indices), canvases[indices[-1]].size)  # out here, the failed batch's tensors are gone


def _shrink(backbone: Backbone, rows: int, size: int) -> None:
    if rows == 1:
        raise InputError(
            f"One row of {size} tokens doesn't fit on {backbone.device}. Shorten it, or set backbone.quantize."
        )
    backbone.most_tokens = -(-rows // 2) * size
    log.warning("%d rows ran out of memory. Batches now hold at most %d tokens.", rows, backbone.most_tokens)
    torch.cuda.empty_cache()

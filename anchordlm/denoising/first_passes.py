"""Make a pass over a canvas as it starts only once, whether a policy, snapping or a first step asks for it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from torch import Tensor

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.gemma import GemmaBackbone
from anchordlm.core.canvas import Canvas
from anchordlm.denoising import uniform
from anchordlm.denoising.batch import Batch

Start = tuple[Canvas, tuple[int | None, ...]]  # a canvas, and what is pinned on it
FirstPasses = dict[Start, Tensor]  # [position, state]
_MOST_NUMBERS = 2**26  # that are kept; 128 MiB in bfloat16


@contextmanager
def sharing_first_passes(backbone: Backbone) -> Iterator[None]:
    """They are kept for one batch of tasks and no longer, so that a resumed run makes the very same passes."""
    backbone.first_passes = {}
    try:
        yield
    finally:
        backbone.first_passes = None


def first_states(backbone: Backbone, starts: Sequence[Start], known: FirstPasses | None) -> list[Tensor]:
    """What the head takes, at every position of each start's response. New ones are added to `known`."""
    states = {start: known[start] for start in starts if known and start in known}
    if missing := [start for start in dict.fromkeys(starts) if start not in states]:
        made = _pass(backbone, *zip(*missing, strict=True))
        states |= zip(missing, made, strict=True)
        if known is not None and sum(map(Tensor.numel, [*made, *known.values()])) <= _MOST_NUMBERS:
            known |= states
    return [states[start] for start in starts]


def _pass(backbone: Backbone, canvases: Sequence[Canvas], pins: Sequence[Sequence[int | None]]) -> Sequence[Tensor]:
    if isinstance(backbone, GemmaBackbone):
        return uniform.first_states(backbone, canvases, pins)
    batch, lengths = Batch(backbone, canvases, pins), [canvas.length for canvas in canvases]
    places = np.nonzero(np.arange(max(lengths)) < np.array(lengths)[:, None])
    return batch.states(batch.whole(), *(batch.upload(indices.copy()) for indices in places)).split(lengths)

"""Canvases as padded tensors, and the backbone's predictions on them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anchordlm.backbones.attention import Memory, visibility
from anchordlm.backbones.backbone import Backbone
from anchordlm.core.canvas import Canvas
from anchordlm.denoising.graphs import Replay, records

Numbers = NDArray[np.int64]  # on the host, so that reading them never waits for the device


class View(NamedTuple):
    """What one forward pass computes."""

    rows: Tensor | None  # None for all
    columns: Tensor  # [row, token]: the tokens that are fed
    width: int  # the columns that they see, which may include remembered ones
    mask: Tensor | None
    run: Callable[[Tensor], Tensor]  # a decoder's trunk, from token ids to hidden states
    fed: Numbers  # for each of its rows, less padding
    seen: Numbers
    real: Tensor | None  # the tokens that aren't padding, as indices into the flattened [row, token]; None for all
    last: Tensor | None = None  # under a causal context, each row's last token, which also predicts the one after it


class Batch:
    """Rows are padded on the right, which leaves every token's position as it would be alone."""

    def __init__(
        self,
        backbone: Backbone,
        canvases: Sequence[Canvas],
        pins: Sequence[Sequence[int | None]],
        remembers: bool = False,
    ) -> None:
        self.backbone, self.device = backbone, backbone.device
        codec = backbone.codec
        rows = [
            [*canvas.before, *(codec.mask_id if token is None else token for token in pinned), *canvas.after]
            for canvas, pinned in zip(canvases, pins, strict=True)
        ]
        self.ids = self.upload(pad(rows, codec.pad_id))
        self.sizes = np.array([canvas.size for canvas in canvases])
        self.starts = np.array([len(canvas.before) for canvas in canvases])
        # [row, position in the response]: still to be set. Kept apart from `ids`, so no token is taken for a mask.
        self.free = self.upload(pad([[token is None for token in pinned] for pinned in pins], 0)).bool()
        self.positions = torch.arange(self.free.shape[1], device=self.device)
        self.columns = self.upload(self.starts)[:, None] + self.positions  # where each position lies in its row
        self.holes = self.upload(np.array([canvas.is_hole for canvas in canvases]))
        self.memory = Memory(*self.ids.shape) if remembers else None
        self.repeats = 1  # how many passes the next view is expected to serve
        self._view: tuple[Any, View] | None = None

    def upload(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values).to(self.device, non_blocking=True)

    def view(self, live: Numbers, begin: Numbers, end: Numbers, seen: Numbers, context: Numbers | None = None) -> View:
        """Feed the `live` rows their columns from `begin` to `end`, and let them see those before `seen`.

        A backbone's causal context is the columns before `context`, by default the prompt.
        """
        limits = [columns[live] for columns in (begin, end, seen, self.starts if context is None else context)]
        key = tuple(array.tobytes() for array in (live, *limits))
        if self._view is None or self._view[0] != key:
            self._view = key, self._make_view(live, *limits)
        return self._view[1]

    def whole(self) -> View:
        return self.view(np.arange(len(self.sizes)), 0 * self.sizes, self.sizes, self.sizes)

    def _make_view(self, live: Numbers, begin: Numbers, end: Numbers, seen: Numbers, context: Numbers) -> View:
        width, tokens = int(seen.max()), int((end - begin).max())
        columns = self.upload(begin[:, None] + np.arange(tokens))
        real = None if seen.min() == width else self.upload(np.arange(width) < seen[:, None])
        rows = None if len(live) == len(self.sizes) else self.upload(live)
        fed = end - begin
        unpadded = None if fed.min() == tokens else self.upload(np.flatnonzero(np.arange(tokens) < fed[:, None]))
        if not self.backbone.is_decoder:
            return View(rows, columns, width, real, torch.clone, fed, seen, unpadded)
        # Where a row has fewer tokens to feed than its neighbours, the spare ones are written to a spare column.
        spare = columns >= self.upload(end)[:, None]
        written = columns.masked_fill(spare, self.ids.shape[1])
        is_causal = self.backbone.codec.causal_context
        mask = visibility(real, columns, width, self.backbone.codec.block, self.upload(context) if is_causal else None)
        last = self.upload(fed - 1) if is_causal else None
        run = partial(self._trunk, rows, columns, written, width, mask)
        is_recorded = records(self.backbone.cuda_graphs, columns.numel(), self.repeats)
        return View(rows, columns, width, mask, Replay(run) if is_recorded else run, fed, seen, unpadded, last)

    def _trunk(
        self, rows: Tensor | None, columns: Tensor, written: Tensor, width: int, mask: Tensor | None, ids: Tensor
    ) -> Tensor:
        if self.memory:
            self.memory.rows, self.memory.columns, self.memory.width = rows, written, width
        return self.backbone.hidden(ids, columns, mask, self.memory)

    def predict(self, view: View, rows: Tensor, positions: Tensor) -> Iterator[Tensor]:
        """Logits at positions of the response, in that order and in parts. `rows` must be among the view's."""
        return self.backbone.predictions(self.states(view, rows, positions), self.holes[rows])

    def states(self, view: View, rows: Tensor, positions: Tensor) -> Tensor:
        """One forward pass, up to the head."""
        index = rows if view.rows is None else torch.searchsorted(view.rows, rows.contiguous())
        wanted = (self.columns[rows, positions] - int(self.backbone.codec.shift)).clamp(min=0) - view.columns[index, 0]
        if view.last is not None:
            wanted = wanted.minimum(view.last[index])
        read = index * view.columns.shape[1] + wanted
        with nullcontext() if isinstance(view.run, Replay) else self.backbone.narrowed(view.real, read):
            if self.backbone.is_decoder:
                return self.feed(view)[index, wanted]
            ids = self.ids if view.rows is None else self.ids[view.rows]
            return self.backbone.masked_lm_states(ids[:, : view.width], view.mask, index, wanted)

    def feed(self, view: View) -> Tensor:
        """A decoder's last hidden states for the view's tokens."""
        ids = self.ids if view.rows is None else self.ids[view.rows]
        return view.run(ids.gather(1, view.columns.clamp(max=ids.shape[1] - 1)))

    def response(self) -> Tensor:
        return self.ids.gather(1, self.columns.clamp(max=self.ids.shape[1] - 1))

    def is_end(self, tokens: Tensor) -> Tensor:
        return (tokens[..., None] == self.backbone.end_ids).any(-1)

    def write(self, where: Tensor, tokens: Tensor | int) -> None:
        """Both are [row, position]. It adds the difference, so that no index has to be read off the device."""
        self.ids.scatter_add_(1, self.columns.clamp(max=self.ids.shape[1] - 1), (tokens - self.response()) * where)


def pad(rows: Sequence[Sequence[int]], value: int) -> Numbers:
    table = np.full((len(rows), max(map(len, rows))), value, dtype=np.int64)
    for padded, row in zip(table, rows, strict=True):
        padded[: len(row)] = row
    return table

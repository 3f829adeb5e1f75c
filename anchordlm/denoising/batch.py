"""Pad a batch of canvases into tensors, and run the backbone's trunk on them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anchordlm.backbones.attention import KVCache, block_mask
from anchordlm.backbones.backbone import Backbone, States
from anchordlm.backbones.codec import Codec
from anchordlm.core.canvas import Canvas
from anchordlm.core.decoding import Decoding

Numbers = NDArray[np.int64]  # on the host, so that reading them never waits for the device
_PREFILL = 2048  # tokens of a block model's prompt in one pass, so that no attention mask is a long prompt squared
_RUNS_BEFORE_RECORDING = 2  # recording a CUDA graph costs about two runs, so it waits until a pass proves to repeat
_SMALL_BATCH = 2048  # tokens; an 8B model waits for kernel launches at 320, and not at 12,288
_WORTH_RECORDING = 8  # passes; a replay saves a little over half of one


class View(NamedTuple):
    """The part of a batch that one forward pass computes."""

    rows: Tensor | None  # None for all
    columns: Tensor  # [row, token]: the tokens that are fed
    width: int  # the columns that they attend to, which may include cached ones
    mask: Tensor | None
    fed: Numbers  # how many tokens each row feeds, without padding
    seen: Numbers  # how many columns each row attends to
    real: Tensor | None  # the tokens that aren't padding, as indices into the flattened [row, token]; None for all
    run: Callable[[Tensor], States] | None = None  # a decoder's trunk, given token ids; None for a masked LM
    last: Tensor | None = None  # under a causal context, each row's last token, which also predicts the one after it

    def places_of(self, rows: Tensor) -> Tensor:
        """Return where these rows of the batch lie among the view's."""
        return rows if self.rows is None else torch.searchsorted(self.rows, rows.contiguous())


class Batch:
    """Canvases as one tensor. Rows are padded on the right, which leaves each token's position unchanged."""

    def __init__(
        self,
        backbone: Backbone,
        canvases: Sequence[Canvas],
        pins: Sequence[Sequence[int | None]],
        has_kv_cache: bool = False,
    ) -> None:
        self.backbone, self.device, self.canvases = backbone, backbone.device, canvases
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
        self.is_hole = self.upload(np.array([canvas.is_hole for canvas in canvases]))
        self.kv_cache = KVCache(*self.ids.shape) if has_kv_cache else None
        self.repeats = 1  # how many passes the next view is expected to serve
        self._view: tuple[Any, View] | None = None

    def upload(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values).to(self.device, non_blocking=True)

    def view(self, live: Numbers, begin: Numbers, end: Numbers, seen: Numbers, context: Numbers | None = None) -> View:
        """Return a view that feeds the `live` rows their columns from `begin` to `end`, attending up to `seen`.

        A backbone's causal context is the columns before `context`, by default the prompt.
        """
        limits = [columns[live] for columns in (begin, end, seen, self.starts if context is None else context)]
        key = tuple(array.tobytes() for array in (live, *limits))
        if self._view is None or self._view[0] != key:
            self._view = key, self._make_view(live, *limits)
        return self._view[1]

    def whole(self) -> View:
        return self.view(np.arange(len(self.sizes)), 0 * self.sizes, self.sizes, self.sizes)

    def read_prompts(self, first_new: int = 0) -> Numbers:
        """Cache the keys and values of a block model's prompts, and return how many columns of each row that covers.

        Such a prompt doesn't see what follows it, so each distinct one is read once, a chunk at a time. The rows before
        `first_new` have theirs cached already.
        """
        codec, read = self.backbone.codec, 0 * self.starts
        if not codec.block:
            return read
        final, chunk = self.starts, max(codec.block, _PREFILL // codec.block * codec.block)
        if not codec.causal_context:  # the block in which the response's first prediction is made isn't final
            final = (final - codec.shift).clip(0) // codec.block * codec.block
        first = dict[tuple[int, ...], int]()
        sources = np.array([first.setdefault(tuple(canvas.before), row) for row, canvas in enumerate(self.canvases)])
        self.kv_cache = self.kv_cache or KVCache(*self.ids.shape)
        readers = np.unique(sources[sources >= first_new])
        while len(rows := readers[read[readers] < final[readers]]):
            end = np.minimum(read + chunk, final)
            self.feed(self.view(rows, read, end, end))
            read = end
        copies = first_new + np.flatnonzero(sources[first_new:] != np.arange(first_new, len(sources)))
        self.kv_cache.copy_rows(self.upload(sources[copies]), self.upload(copies))
        return final

    def _make_view(self, live: Numbers, begin: Numbers, end: Numbers, seen: Numbers, context: Numbers) -> View:
        width, tokens = int(seen.max()), int((end - begin).max())
        columns = self.upload(begin[:, None] + np.arange(tokens))
        real = None if seen.min() == width else self.upload(np.arange(width) < seen[:, None])
        rows = None if len(live) == len(self.sizes) else self.upload(live)
        fed = end - begin
        unpadded = None if fed.min() == tokens else self.upload(np.flatnonzero(np.arange(tokens) < fed[:, None]))
        if not self.backbone.is_decoder:
            return View(rows, columns, width, real, fed, seen, unpadded)
        # Where a row has fewer tokens to feed than its neighbours, the spare ones are written to a spare column.
        spare = columns >= self.upload(end)[:, None]
        written = columns.masked_fill(spare, self.ids.shape[1])
        is_causal = self.backbone.codec.causal_context
        mask = block_mask(real, columns, width, self.backbone.codec.block, self.upload(context) if is_causal else None)
        last = self.upload(fed - 1) if is_causal else None
        backbone, cache = self.backbone, self.kv_cache  # holding `self` would keep a finished batch's memory

        def run(ids: Tensor) -> States:
            if cache:
                cache.rows, cache.columns, cache.width = rows, written, width
            return backbone.trunk(input_ids=ids, attention_mask=mask, position_ids=columns, kv_cache=cache)

        is_recorded = should_record(self.backbone.cuda_graphs, columns.numel(), self.repeats)
        return View(rows, columns, width, mask, fed, seen, unpadded, CudaGraph(run) if is_recorded else run, last)

    def predict(self, view: View, rows: Tensor, positions: Tensor) -> Iterator[Tensor]:
        """Yield the logits at these positions of the response, in chunks. `rows` must be among the view's."""
        return self.backbone.predictions(self.states(view, rows, positions).hidden, self.is_hole[rows])

    def states(self, view: View, rows: Tensor, positions: Tensor) -> States:
        """Run the trunk once, and return its states at these positions of the response."""
        index = view.places_of(rows)
        wanted = (self.columns[rows, positions] - int(self.backbone.codec.shift)).clamp(min=0) - view.columns[index, 0]
        if view.last is not None:
            wanted = wanted.minimum(view.last[index])
        read = index * view.columns.shape[1] + wanted
        with nullcontext() if isinstance(view.run, CudaGraph) else self.backbone.narrowed(view.real, read):
            if view.run:
                return self.feed(view).at(index, wanted)
            ids = self.ids if view.rows is None else self.ids[view.rows]
            return self.backbone.masked_lm_states(ids[:, : view.width], view.mask, index, wanted)

    def feed(self, view: View) -> States:
        """Run a decoder's trunk on the view's tokens."""
        assert view.run is not None
        ids = self.ids if view.rows is None else self.ids[view.rows]
        return view.run(ids.gather(1, view.columns.clamp(max=ids.shape[1] - 1)))

    def response(self) -> Tensor:
        return self.ids.gather(1, self.columns.clamp(max=self.ids.shape[1] - 1))

    def is_end(self, tokens: Tensor) -> Tensor:
        return (tokens[..., None] == self.backbone.end_ids).any(-1)

    def write(self, where: Tensor, tokens: Tensor | int) -> None:
        """Write tokens where the [row, position] mask is true. Adding a difference needs no index from the device."""
        self.ids.scatter_add_(1, self.columns.clamp(max=self.ids.shape[1] - 1), (tokens - self.response()) * where)


def pad(rows: Sequence[Sequence[int]], value: int) -> Numbers:
    table = np.full((len(rows), max(map(len, rows))), value, dtype=np.int64)
    for padded, row in zip(table, rows, strict=True):
        padded[: len(row)] = row
    return table


def uses_kv_cache(codec: Codec, decoding: Decoding) -> bool:
    """Return whether keys and values are cached. With block attention they always are, since that is exact."""
    return bool(decoding.cache or codec.block)


def should_record(setting: bool | str, tokens: int, passes: int) -> bool:
    """Return whether to record a CUDA graph of a pass over this many tokens, which runs about `passes` times."""
    if setting == "auto":
        return tokens <= _SMALL_BATCH and passes >= _WORTH_RECORDING
    return bool(setting)


class CudaGraph:
    """Launch a whole pass at once, for inputs of one shape. Each result is overwritten by the next."""

    def __init__(self, function: Callable[[Tensor], States]) -> None:
        self._function, self._runs = function, 0
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, given: Tensor) -> States:
        self._runs += 1
        if self._runs <= _RUNS_BEFORE_RECORDING:
            return self._function(given)
        if self._graph is None:
            self._input, self._graph = given.clone(), torch.cuda.CUDAGraph()
            with torch.cuda.device(given.device), torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                self._output = self._function(self._input)
        self._input.copy_(given)
        self._graph.replay()
        return self._output

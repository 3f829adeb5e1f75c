"""Group canvases into batches that fit in memory, pad them into tensors, and run the backbone's trunk on them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anchordlm.backbones.attention import KVCache, block_mask
from anchordlm.backbones.backbone import Backbone, States
from anchordlm.backbones.codec import Codec
from anchordlm.backbones.cost import FULL_BATCH, HEAD_BYTES
from anchordlm.core.canvas import Canvas
from anchordlm.core.decoding import Decoding
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log

Numbers = NDArray[np.int64]  # on the host, so that reading them never waits for the device
Result = TypeVar("Result")
_MAX_PADDING = 1.25  # the longest row of a batch over its shortest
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


class Batch:
    """Canvases as one tensor. Rows are padded on the right, which leaves each token's position unchanged."""

    def __init__(
        self,
        backbone: Backbone,
        canvases: Sequence[Canvas],
        pins: Sequence[Sequence[int | None]],
        has_kv_cache: bool = False,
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

    @property
    def prefill_chunk(self) -> int:
        """How many tokens of a block model's prompt one pass reads."""
        size = self.backbone.codec.block or 1
        return max(size, _PREFILL // size * size)

    def after_prompts(self, canvases: Sequence[Canvas]) -> View:
        """Return a view with the same states in the response as `whole` has.

        A block model's prompt doesn't see what follows it. So each distinct one is read once, a chunk at a time, and
        the view feeds only the rest of each row.
        """
        codec = self.backbone.codec
        if not codec.block:
            return self.whole()
        begin = self.starts
        if not codec.causal_context:  # the block in which the response's first prediction is made isn't final
            begin = (begin - codec.shift).clip(0) // codec.block * codec.block
        prompts, first = [tuple(canvas.before) for canvas in canvases], dict[tuple[int, ...], int]()
        sources = np.array([first.setdefault(prompt, row) for row, prompt in enumerate(prompts)])
        if len(first) == len(canvases) and begin.max() <= self.prefill_chunk:
            return self.whole()
        self.kv_cache, readers, read = KVCache(*self.ids.shape), np.unique(sources), 0 * begin
        while len(rows := readers[read[readers] < begin[readers]]):
            end = np.minimum(read + self.prefill_chunk, begin)
            self.feed(self.view(rows, read, end, end))
            read = end
        self.kv_cache.copy_rows(self.upload(sources))
        return self.view(np.arange(len(begin)), begin, self.sizes, self.sizes)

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
        index = rows if view.rows is None else torch.searchsorted(view.rows, rows.contiguous())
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


def in_batches(
    backbone: Backbone,
    canvases: Sequence[Canvas],
    work: Callable[[list[int]], Result],
    batch_size: int | None,
    has_kv_cache: bool = False,
) -> Iterator[tuple[list[int], Result]]:
    """Yield each batch's indices and `work(indices)`. A batch that runs out of memory is halved and run again."""
    order = sorted(range(len(canvases)), key=lambda index: canvases[index].size)
    has_kv_cache = has_kv_cache or bool(backbone.codec.block)
    planned = 2**62 if batch_size and backbone.device.type == "cpu" else _batch_tokens(backbone, has_kv_cache)
    start = 0
    while start < len(order):
        budget, end = min(planned, backbone.max_batch_tokens or planned), start + 1
        while end < len(order) and end - start != batch_size:
            size = canvases[order[end]].size
            if size > _MAX_PADDING * canvases[order[start]].size or size * (end + 1 - start) > budget:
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
        _shrink(backbone, len(indices), canvases[indices[-1]].size)  # outside `except`, its tensors are freed


def _shrink(backbone: Backbone, rows: int, size: int) -> None:
    if rows == 1:
        raise InputError(
            f"One row of {size} tokens doesn't fit on {backbone.device}. Shorten it, or set backbone.quantize."
        )
    backbone.max_batch_tokens = -(-rows // 2) * size
    log.warning("%d rows ran out of memory. Later batches hold at most %d tokens.", rows, backbone.max_batch_tokens)
    torch.cuda.empty_cache()


def _batch_tokens(backbone: Backbone, has_kv_cache: bool) -> int:
    """Return as many tokens as keep the device busy and fit in half of its free memory."""
    device = backbone.device
    if device.type != "cuda":
        return FULL_BATCH["cpu"]
    free = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    each = backbone.bytes_per_token(backbone.model.config, backbone.dtype.itemsize, has_kv_cache, backbone.is_decoder)
    fitting = max(1, (free - HEAD_BYTES) // (2 * each))
    # A power of two, so that small changes in free memory don't regroup the rows.
    return min(FULL_BATCH["cuda"], 2 ** (fitting.bit_length() - 1))

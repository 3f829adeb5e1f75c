"""The scheduler: it decides which rows share each pass of the backbone.

Rollouts, drafts, the lengths of holes and the policies' menus all go through it. Rows wait in a queue, shortest first.
A sampler takes more of them whenever some of its rows finish, so its batch stays full until the queue is empty.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.cost import FULL_BATCH, HEAD_BYTES
from anchordlm.core.canvas import Canvas
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log

Result = TypeVar("Result")
_MAX_PADDING = 1.25  # the longest row of a batch over its shortest


class Queue:
    """The rows of one job, by their indices. Each is waiting, running or finished."""

    def __init__(
        self, backbone: Backbone, canvases: Sequence[Canvas], batch_size: int | None, has_kv_cache: bool = False
    ) -> None:
        self._backbone, self._batch_size = backbone, batch_size
        self._sizes = [canvas.size for canvas in canvases]
        self._waiting = deque(sorted(range(len(canvases)), key=self._sizes.__getitem__))
        self._running: list[int] = []  # shortest first
        has_kv_cache = has_kv_cache or bool(backbone.codec.block)
        self._tokens = 2**62 if batch_size and backbone.device.type == "cpu" else _batch_tokens(backbone, has_kv_cache)

    def take(self) -> list[int]:
        """Start as many of the waiting rows as fit beside the running ones, and return them."""
        before = len(self._running)
        while self._waiting and (not self._running or self._has_room_for(self._sizes[self._waiting[0]])):
            self._running.append(self._waiting.popleft())
        return self._running[before:]

    def run(self, work: Callable[["Queue"], Iterable[Mapping[int, Result]]]) -> Iterator[Mapping[int, Result]]:
        """Yield all that `work` yields: the results of the rows that it has taken and finished.

        If memory runs out, the running rows go back to the queue, and `work` starts again with half as many.
        """
        while self._waiting:
            try:
                for finished in work(self):
                    self._running = [index for index in self._running if index not in finished]
                    yield finished
                return
            except RuntimeError as error:
                if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
                    raise
            self._shrink()  # outside `except`, the failed pass's tensors are freed

    def _has_room_for(self, size: int) -> bool:
        rows, budget = len(self._running), min(self._tokens, self._backbone.max_batch_tokens or self._tokens)
        is_alike = size <= _MAX_PADDING * self._sizes[self._running[0]]
        return is_alike and rows != self._batch_size and size * (rows + 1) <= budget

    def _shrink(self) -> None:
        backbone, rows, size = self._backbone, len(self._running), self._sizes[self._running[-1]]
        if rows == 1:
            raise InputError(
                f"One row of {size} tokens doesn't fit on {backbone.device}. Shorten it, or set backbone.quantize."
            )
        backbone.max_batch_tokens = -(-rows // 2) * size
        log.warning("%d rows ran out of memory. Later batches hold at most %d tokens.", rows, backbone.max_batch_tokens)
        torch.cuda.empty_cache()
        self._waiting.extendleft(reversed(self._running))
        self._running = []


def in_batches(
    backbone: Backbone, canvases: Sequence[Canvas], work: Callable[[list[int]], Result], batch_size: int | None
) -> Iterator[tuple[list[int], Result]]:
    """Yield each batch's indices and `work(indices)`, for work in which all rows of a batch finish together."""

    def each_batch(queue: Queue) -> Iterator[dict[int, Result]]:
        while indices := queue.take():
            yield dict.fromkeys(indices, work(indices))

    for finished in Queue(backbone, canvases, batch_size).run(each_batch):
        yield list(finished), next(iter(finished.values()))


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

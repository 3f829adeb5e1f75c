"""CUDA graphs: launch a whole forward pass at once, where its kernels are too small to hide their launching."""

from collections.abc import Callable

import torch
from torch import Tensor

_PLAIN_RUNS = 2  # recording costs about two runs, so it waits until a pass proves to repeat
SMALL_BATCH = 2048  # tokens; an 8B model waits for launches at 320, and no longer does at 12,288
_WORTH_RECORDING = 8  # passes; a replay saves a little over half of one


def records(setting: bool | str, tokens: int, passes: int) -> bool:
    """Whether to record a pass of this many tokens, which is to be made about `passes` times."""
    return tokens <= SMALL_BATCH and passes >= _WORTH_RECORDING if setting == "auto" else bool(setting)


class Replay:
    """A function of one tensor whose shape stays the same. Each result is overwritten by the next."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        self._function, self._runs = function, 0
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, given: Tensor) -> Tensor:
        self._runs += 1
        if self._runs <= _PLAIN_RUNS:
            return self._function(given)
        if self._graph is None:
            self._input, self._graph = given.clone(), torch.cuda.CUDAGraph()
            with torch.cuda.device(given.device), torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                self._output = self._function(self._input)
        self._input.copy_(given)
        self._graph.replay()
        return self._output

"""Tests given as inputs and outputs."""

import pickle
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

from anchordlm.utils.errors import InputError


@dataclass(frozen=True)
class Cases:
    """Calls of a function, or runs of a script. Make them with `Cases.of`, which stores the data compressed."""

    count: int
    inputs: bytes = field(repr=False)
    outputs: bytes | None = field(repr=False)
    function: str
    tolerance: float
    rule: str

    @classmethod
    def of(
        cls,
        inputs: Iterable[Any],
        outputs: Iterable[Any] | None = None,
        function: str = "",
        tolerance: float = 1e-6,
        rule: str = "",
    ) -> Self:
        """With a `function`, such as "f" or "Solution().f", an input is its arguments. Without, it is standard input.

        Outputs that are left out come from running the task's reference. `rule` replaces the comparison of a call's
        result: a Python expression of `args`, `result` and `expected`, which may use `close`, `math` and `json`.
        """
        given, wanted = list(inputs), None if outputs is None else list(outputs)
        if not given or (wanted is not None and len(wanted) != len(given)):
            raise InputError(f"Cases need at least one input, and an output for each. There are {len(given)} inputs.")
        if function and not all(isinstance(value, list | tuple) for value in given):
            raise InputError(f"Each input of {function} must be a list or tuple of its arguments.")
        if not function and not all(isinstance(value, str) for value in [*given, *(wanted or [])]):
            raise InputError("A script's inputs and outputs must be text. To test a function, name it in `function`.")
        return cls(len(given), _pack(given), None if wanted is None else _pack(wanted), function, tolerance, rule)

    def pickles(self) -> list[bytes]:
        """Each input, and then each output."""
        parts = filter(None, (self.inputs, self.outputs))
        return [value for packed in parts for value in pickle.loads(zlib.decompress(packed))]


def _pack(values: list[Any]) -> bytes:
    return zlib.compress(pickle.dumps([pickle.dumps(value) for value in values]), 1)

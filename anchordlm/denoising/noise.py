"""Counter-based random numbers: a draw depends on its row's seed, its step and its position alone."""

import torch
from torch import Tensor

# SplitMix64's constants (Steele, Lea and Flood, 2014), as signed 64-bit integers.
_GAMMA, _FIRST, _SECOND = (value - 2**64 for value in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


def uniform(seeds: Tensor, draw: Tensor | int, positions: Tensor) -> Tensor:
    """A float32 in [0, 1) for each (seed, position) pair. Each value of `draw` gives fresh numbers."""
    bits = _mix(_mix(_mix(seeds) + draw) + positions)
    return _shift(bits, 40).to(torch.float32) / 2**24


def _mix(state: Tensor) -> Tensor:
    state = state + _GAMMA
    state = (state ^ _shift(state, 30)) * _FIRST
    state = (state ^ _shift(state, 27)) * _SECOND
    return state ^ _shift(state, 31)


def _shift(state: Tensor, bits: int) -> Tensor:
    """A right shift that fills with zeros; torch's own copies the sign."""
    return (state >> bits) & ((1 << (64 - bits)) - 1)

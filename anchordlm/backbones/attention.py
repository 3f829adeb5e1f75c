"""Attention for the stock causal classes, plugged in through transformers' own interface.

It is never causal. It takes the mask that it is given, and can keep keys and values at any columns.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "anchordlm"


class Memory:
    """Each layer's keys and values for a batch. A pass overwrites the columns that it is given, and reads the rest."""

    def __init__(self, rows: int, width: int) -> None:
        self._size = rows, width + 1  # the last column takes what nobody reads
        self._layers: dict[int, list[Tensor]] = {}
        self.rows: Tensor | None = None  # those in this pass; None for all
        self.columns = torch.empty(0)  # [row, token]
        self.width = width  # how many columns this pass sees

    def update(self, layer: int, *fresh: Tensor) -> list[Tensor]:
        if layer not in self._layers:
            self._layers[layer] = [
                states.new_zeros(self._size[0], states.shape[1], self._size[1], states.shape[3]) for states in fresh
            ]
        for kept, new in zip(self._layers[layer], fresh, strict=True):
            if self.rows is None:
                kept.scatter_(2, self.columns[:, None, :, None].expand_as(new), new)
            else:
                kept[self.rows[:, None], :, self.columns] = new.transpose(1, 2)
        seen = [kept[:, :, : self.width] for kept in self._layers[layer]]
        return seen if self.rows is None else [states[self.rows] for states in seen]


@torch.compiler.disable  # so that one compiled layer serves for all, whatever its index
def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scaling: float | None = None,
    memory: Memory | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if memory is not None:
        key, value = memory.update(module.layer_idx, key, value)
    batch, heads, tokens, _size = query.shape
    if mask is None or heads == key.shape[1]:
        output = scaled_dot_product_attention(query, key, value, mask, scale=scaling, enable_gqa=heads != key.shape[1])
    else:  # the fast kernels take a mask or shared heads, not both, so heads that share their keys queue up as queries
        mask = mask if mask.shape[2] == 1 else mask.repeat(1, 1, heads // key.shape[1], 1)
        query = query.reshape(batch, key.shape[1], -1, _size)
        output = scaled_dot_product_attention(query, key, value, mask, scale=scaling).reshape(batch, heads, tokens, -1)
    return output.transpose(1, 2).contiguous(), None


def _padding_mask(attention_mask: Tensor | None = None, **_: Any) -> Tensor | None:
    return None if attention_mask is None else attention_mask[:, None, None, :].bool()


def visibility(
    real: Tensor | None, columns: Tensor, width: int, block: int | None, context: Tensor | None = None
) -> Tensor | None:
    """[row, 1, query, key]: which keys the queries at `columns` see. `real` marks what isn't padding.

    A row's first `context` columns attend causally, and its blocks are counted from there.
    """
    mask = _padding_mask(real)
    if block is None:
        return mask
    keys, queries = torch.arange(width, device=columns.device), columns[:, None, :, None]
    if context is None:
        earlier = keys // block <= queries // block
    else:
        first = context[:, None, None, None]
        earlier = (keys <= queries) | ((queries >= first) & ((keys - first) // block <= (queries - first) // block))
    return earlier if mask is None else earlier & mask


def annealed(real: Tensor, progress: float) -> Tensor:
    """[row, 1, query, key], added to attention scores: later tokens count `progress` times as much as they would."""
    is_later = torch.ones(real.shape[1], real.shape[1], device=real.device).triu(1).bool()
    return (real[:, None, None, :] * torch.where(is_later, progress, 1.0)).log()


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _padding_mask)

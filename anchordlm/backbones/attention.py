"""Bidirectional attention for the stock causal classes, plugged in through transformers' attention interface.

It applies whatever mask it is given and adds no causal one. It can cache keys and values at any columns.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

NAME = "anchordlm"


class KVCache:
    """Each layer's keys and values for a batch. A forward pass overwrites the columns that it feeds."""

    def __init__(self, rows: int, width: int) -> None:
        self._size = rows, width + 1  # padding is written to the last column, which is never read
        self._layers: dict[int, list[Tensor]] = {}
        # These three describe the current pass.
        self.rows: Tensor | None = None  # None for all
        self.columns = torch.empty(0)  # [row, token]: where the fed tokens go
        self.width = width  # how many columns the pass attends to

    def update(self, layer: int, *fresh: Tensor) -> list[Tensor]:
        """Store a layer's new keys and values, and return all that the pass attends to."""
        for cached, new in zip(self._layer(layer, fresh), fresh, strict=True):
            if self.rows is None:
                cached.scatter_(2, self.columns[:, None, :, None].expand_as(new), new)
            else:
                cached[self.rows[:, None], :, self.columns] = new.transpose(1, 2)
        visible = [cached[:, :, : self.width] for cached in self._layers[layer]]
        return visible if self.rows is None else [states[self.rows] for states in visible]

    def copy_rows(self, sources: Tensor, targets: Tensor) -> None:
        """Give each row in `targets` the keys and values of its row in `sources`."""
        for pair in self._layers.values():
            for states in pair:
                states[targets] = states[sources]

    def take_over(self, old: "KVCache", rows: Tensor) -> None:
        """Make these rows of another cache the first of this one. It is emptied layer by layer, to save memory."""
        width = min(self._size[1], old._size[1]) - 1
        while old._layers:
            layer, pair = old._layers.popitem()
            for cached, states in zip(self._layer(layer, pair), pair, strict=True):
                cached[: len(rows), :, :width] = states[rows, :, :width]

    def _layer(self, layer: int, like: Sequence[Tensor]) -> list[Tensor]:
        if layer not in self._layers:
            rows, width = self._size
            self._layers[layer] = [states.new_zeros(rows, states.shape[1], width, states.shape[3]) for states in like]
        return self._layers[layer]


@torch.compiler.disable  # so that one compiled layer serves for all, whatever its index
def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scaling: float | None = None,
    kv_cache: KVCache | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if kv_cache is not None:
        key, value = kv_cache.update(module.layer_idx, key, value)
    batch, heads, tokens, size = query.shape
    if mask is None or heads == key.shape[1]:
        output = scaled_dot_product_attention(query, key, value, mask, scale=scaling, enable_gqa=heads != key.shape[1])
    else:  # the fast kernels take a mask or grouped heads, not both, so a group's heads become extra queries
        mask = mask if mask.shape[2] == 1 else mask.repeat(1, 1, heads // key.shape[1], 1)
        query = query.reshape(batch, key.shape[1], -1, size)
        output = scaled_dot_product_attention(query, key, value, mask, scale=scaling).reshape(batch, heads, tokens, -1)
    return output.transpose(1, 2).contiguous(), None


def _padding_mask(attention_mask: Tensor | None = None, **_: Any) -> Tensor | None:
    return None if attention_mask is None else attention_mask[:, None, None, :].bool()


def block_mask(
    real: Tensor | None, columns: Tensor, width: int, block: int | None, context: Tensor | None = None
) -> Tensor | None:
    """Return which keys the queries at `columns` attend to, as [row, 1, query, key]. `real` is false on padding.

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
    """Return an additive mask, [row, 1, query, key], that is causal at `progress` 0 and bidirectional at 1."""
    is_later = torch.ones(real.shape[1], real.shape[1], device=real.device).triu(1).bool()
    return (real[:, None, None, :] * torch.where(is_later, progress, 1.0)).log()


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _padding_mask)

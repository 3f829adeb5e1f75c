"""Canvases as padded tensors."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from anchordlm.backbones.backbone import Backbone
from anchordlm.canvas import Canvas


class Batch:
    """Rows are padded on the right, which leaves every token's position as it would be alone."""

    def __init__(self, backbone: Backbone, canvases: Sequence[Canvas], pins: Sequence[Sequence[int | None]]) -> None:
        self.backbone = backbone
        codec = backbone.codec
        rows = [
            [*canvas.before, *(codec.mask_id if token is None else token for token in pinned), *canvas.after]
            for canvas, pinned in zip(canvases, pins, strict=True)
        ]
        self.ids = self.pad(rows, codec.pad_id)
        self.attention = self.pad([[1] * len(row) for row in rows], 0)
        # [row, position in the response]: still to be set. Kept apart from `ids`, so no token is taken for a mask.
        self.free = self.pad([[token is None for token in pinned] for pinned in pins], 0).bool()
        self.starts = torch.tensor([len(canvas.before) for canvas in canvases], device=backbone.device)
        self.holes = torch.tensor([canvas.is_hole for canvas in canvases], device=backbone.device)

    def pad(self, rows: Sequence[Sequence[int]], value: int) -> Tensor:
        tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=value).to(self.backbone.device)

    def predict(self, rows: Tensor, positions: Tensor) -> Tensor:
        """Logits at positions of the response. Rows that aren't asked about aren't computed."""
        live, index = rows.unique_consecutive(return_inverse=True)
        columns = self.starts[rows] + positions
        return self.backbone.predict(self.ids[live], self.attention[live], index, columns, self.holes[rows])

    def write(self, rows: Tensor, positions: Tensor, tokens: Tensor) -> None:
        self.ids[rows, self.starts[rows] + positions] = tokens
        self.free[rows, positions] = False


def by_size(canvases: Sequence[Canvas], batch_size: int) -> Iterator[list[int]]:
    """Batches of indices, in which no row is padded by more than a quarter."""
    batch: list[int] = []
    for index in sorted(range(len(canvases)), key=lambda index: canvases[index].size):
        if batch and (len(batch) == batch_size or canvases[index].size > 1.25 * canvases[batch[0]].size):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch

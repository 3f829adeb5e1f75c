"""Fill masked canvases around pinned anchors."""

from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

import torch

from anchordlm.backbones.backbone import Backbone
from anchordlm.canvas import Anchor, Canvas, Prompt, Rollout
from anchordlm.denoising import placement
from anchordlm.denoising.batch import Batch, by_size
from anchordlm.denoising.decoding import Decoding
from anchordlm.denoising.noise import uniform
from anchordlm.denoising.orders import choose_tokens, priority
from anchordlm.denoising.schedules import plan
from anchordlm.errors import InputError
from anchordlm.seeds import derive_seed
from anchordlm.task import Task


class Row(NamedTuple):
    """All that a result depends on, so equal rows are computed once."""

    canvas: Canvas
    pinned: tuple[int | None, ...]
    seed: int


@torch.inference_mode()
def denoise(
    backbone: Backbone,
    prompts: Sequence[Prompt | Task],
    decoding: Decoding | None = None,
    anchors: Sequence[Sequence[Anchor]] | None = None,
    seed: int | Sequence[int] = 0,
    *,
    batch_size: int = 32,
) -> list[Rollout]:
    """A rollout for each prompt: a response to a string, the filling of a `Hole`, or the answer to a `Task`.

    `anchors` holds a list for each prompt. `seed` is one number, from which each row gets its own, or a list with
    one for each row. A row's result doesn't depend on the other rows.
    """
    decoding = (decoding or Decoding()).over(backbone.decoding)
    codec = backbone.codec
    shown = codec.prompts(prompts)
    anchors = [[] for _ in prompts] if anchors is None else anchors
    seeds = _row_seeds(seed, len(prompts))
    if len(anchors) != len(prompts) or any(isinstance(row, Anchor) for row in anchors):
        raise InputError(f"anchors must hold one list for each of the {len(prompts)} prompts; use [] for no anchor.")
    if batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}.")

    canvas_of = {prompt: codec.canvas(prompt, decoding.length) for prompt in dict.fromkeys(shown)}
    for canvas in canvas_of.values():
        decoding.check_steps(canvas.length)
    canvases = [canvas_of[prompt] for prompt in shown]
    if decoding.snap:
        for canvas, row_anchors in zip(canvases, anchors, strict=True):
            codec.pin(row_anchors, canvas.length)  # refuse bad anchors before they are moved
        anchors = placement.snap(backbone, canvases, anchors, decoding.snap, batch_size)
    rows = [
        Row(canvas, codec.pin(row_anchors, canvas.length), row_seed if decoding.is_random else 0)
        for canvas, row_anchors, row_seed in zip(canvases, anchors, seeds, strict=True)
    ]

    distinct = list(dict.fromkeys(rows))
    filled: dict[Row, tuple[list[int], list[int]]] = {}
    for indices in by_size([row.canvas for row in distinct], batch_size):
        chunk = [distinct[index] for index in indices]
        filled.update(zip(chunk, _fill(backbone, chunk, decoding), strict=True))

    rollouts = []
    for row, row_anchors in zip(rows, anchors, strict=True):
        token_ids, set_at = filled[row]
        passes = max(set_at) + bool(decoding.snap and row_anchors)
        rollouts.append(Rollout(codec.decode(token_ids), list(token_ids), list(row_anchors), list(set_at), passes))
    return rollouts


def _row_seeds(seed: int | Sequence[int], rows: int) -> list[int]:
    if isinstance(seed, int | Integral):
        return [derive_seed(int(seed), row) for row in range(rows)]
    if len(seed) != rows:
        raise InputError(f"Got {len(seed)} seeds for {rows} prompts. Give one number, or one for each prompt.")
    return [int(row_seed) % 2**63 for row_seed in seed]


def _fill(backbone: Backbone, chunk: Sequence[Row], decoding: Decoding) -> list[tuple[list[int], list[int]]]:
    """Each row's tokens, and the step at which each was set."""
    batch = Batch(backbone, [row.canvas for row in chunk], [row.pinned for row in chunk])
    plans = [plan([token is None for token in row.pinned], decoding) for row in chunk]
    block_ends = batch.pad([[end for end, _ in moves] for moves in plans], 0)  # a finished row's block ends at 0
    counts = batch.pad([[count for _, count in moves] for moves in plans], 0)
    seeds = torch.tensor([row.seed for row in chunk], device=backbone.device)
    every_position = torch.arange(batch.free.shape[1], device=backbone.device)
    set_at = torch.zeros_like(batch.free, dtype=torch.long)

    for step in range(counts.shape[1]):
        rows, positions = (batch.free & (every_position < block_ends[:, step, None])).nonzero(as_tuple=True)
        logits = batch.predict(rows, positions)
        token_noise, order_noise = (uniform(seeds[rows], 2 * step + draw, positions) for draw in (0, 1))
        tokens = choose_tokens(logits, decoding.temperature, token_noise)

        scores = torch.full_like(batch.free, -torch.inf, dtype=torch.float32)
        scores[rows, positions] = priority(decoding.order, logits, tokens, positions, order_noise)
        ranks = scores.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        chosen = ranks[rows, positions] < counts[rows, step]
        rows, positions = rows[chosen], positions[chosen]
        batch.write(rows, positions, tokens[chosen])
        set_at[rows, positions] = step + 1

    return [
        (ids[len(row.canvas.before) :][: row.canvas.length], steps[: row.canvas.length])
        for row, ids, steps in zip(chunk, batch.ids.tolist(), set_at.tolist(), strict=True)
    ]

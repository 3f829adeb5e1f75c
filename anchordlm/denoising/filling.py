"""The denoising loop for one batch: block after block, step after step.

The host knows from the schedule how many masks each row has, so a step needs nothing back from the device. Only
stopping early, editing and the adaptive modes make that depend on the predictions, and they read a small table a step.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.codec import Codec
from anchordlm.core.canvas import Canvas
from anchordlm.core.decoding import Decoding
from anchordlm.denoising import remasking
from anchordlm.denoising.batch import Batch, Numbers, View, pad
from anchordlm.denoising.noise import uniform
from anchordlm.denoising.orders import Proposals
from anchordlm.denoising.proposing import Proposing, choose
from anchordlm.denoising.schedules import Block, clock, plan, seeded_plan

_KEPT_ENDS = 8  # tokens that `trim` leaves after an end token, since a model never saw a canvas stop right at it
_REMASKING_DRAWS = 2**40  # added to a draw's number, to keep them apart from the tokens'
_PREFILL = 2048  # tokens of a block model's prompt in one pass, so that no mask has a long prompt's square
_NO_BLOCK = Block(0, 0, 0, ())


class PinnedCanvas(NamedTuple):
    """All that a result depends on, so equal rows are computed once."""

    canvas: Canvas
    pinned: tuple[int | None, ...]
    seed: int
    unended: int = 0  # the first positions, where a closing anchor allows no end token
    bounds: tuple[int, int] | None = None  # the shortest and the longest that a hole may become, if it is resized

    def plan(self, decoding: Decoding, codec: Codec) -> list[Block]:
        free = [token is None for token in self.pinned]
        if codec.causal_context and codec.block:
            return seeded_plan(free, decoding, codec.block, bool(self.canvas.after))
        return plan(free, decoding, len(self.canvas.before) * bool(codec.block))


class Filled(NamedTuple):
    token_ids: list[int]
    set_at: list[int]
    passes: int
    trace: list[tuple[int, int, int]] | None
    flops: int
    score: float


def remembers(backbone: Backbone, decoding: Decoding) -> bool:
    """With block attention, finished blocks can't change, so remembering them is exact."""
    return bool(decoding.cache or backbone.codec.block)


class Filling:
    def __init__(
        self,
        backbone: Backbone,
        rows: Sequence[PinnedCanvas],
        decoding: Decoding,
        trace: bool,
        stop_early: bool = False,
        first: Sequence[Tensor] | None = None,
    ) -> None:
        self.rows, self.decoding, self.codec = rows, decoding, backbone.codec
        canvases = [row.canvas for row in rows]
        self.batch = batch = Batch(backbone, canvases, [row.pinned for row in rows], remembers(backbone, decoding))
        self.proposing = Proposing(batch, decoding, [row.seed for row in rows], [row.unended for row in rows], first)
        self.editable = batch.free.clone()  # all but the anchors
        self.set_at = torch.zeros_like(batch.free, dtype=torch.long)
        self.confidence = torch.zeros_like(batch.free, dtype=torch.float32)  # of each token, when it was set
        self.log_probs = torch.zeros_like(self.confidence)
        self.stops = stop_early and bool(self.codec.end_ids) and not all(canvas.is_hole for canvas in canvases)
        self.running = np.ones(len(rows), dtype=bool)
        self.budget = np.zeros_like(batch.sizes)  # passes that are left, with those that earlier blocks didn't need
        self.passes = torch.zeros_like(self.proposing.seeds)
        self.flops = np.zeros_like(batch.sizes)
        self.settled = np.zeros_like(batch.sizes)  # the columns whose remembered keys are final
        self.lengths = batch.sizes - batch.starts - [len(canvas.after) for canvas in canvases]
        self.framed = np.array([bool(canvas.after) for canvas in canvases])
        self.history: list[Tensor] | None = [] if trace else None

    def run(self) -> list[Filled]:
        plans = [row.plan(self.decoding, self.codec) for row in self.rows]
        steps = [[block.steps for block in blocks] for blocks in plans]
        # With a cache, each block has a view of its own.
        self.batch.repeats = max(max(row, default=0) if self.batch.memory else sum(row) for row in steps)
        self._record()
        for index in range(max(map(len, plans))):
            self._fill_block([blocks[index] if index < len(blocks) else _NO_BLOCK for blocks in plans])
        columns = (self.batch.response().tolist(), self.set_at.tolist(), self.passes[:, 0].tolist(), self._traces())
        return [
            Filled(ids[: row.canvas.length], steps[: row.canvas.length], *rest)
            for row, ids, steps, *rest in zip(self.rows, *columns, self.flops.tolist(), self._scores(), strict=True)
        ]

    def _scores(self) -> list[float]:
        """What follows the first end token doesn't count, so stopping early changes no score."""
        ends = self.batch.is_end(self.batch.response())
        counted = self.editable & (ends.cumsum(1) <= ends)
        return (self.log_probs.where(counted, 0).sum(1) / counted.sum(1).clamp(min=1)).tolist()

    def _fill_block(self, blocks: Sequence[Block]) -> None:
        batch, decoding = self.batch, self.decoding
        table = np.array([(block.start, block.end, block.steps, block.context) for block in blocks])
        begin, end, steps, context = table.T.copy()
        quotas = pad([[*block.counts, 0] for block in blocks], 0)
        inside = (batch.positions >= batch.upload(begin)[:, None]) & (batch.positions < batch.upload(end)[:, None])
        on_device, masks = batch.upload(quotas), quotas.sum(1) * self.running
        times = self._times(blocks, quotas.shape[1])
        if decoding.trim:
            masks = self._count_masks(inside)
        # Where set tokens may change, asking about every position keeps the number that is asked about known.
        revises = bool(decoding.remask or decoding.edits)
        asking, edit_steps = masks, np.full_like(masks, decoding.edit_steps)
        step, self.budget = 0, self.budget + steps
        while len(live := np.flatnonzero(asking)):
            view = self._view(live, begin, end, context, first=not step)
            active = batch.upload(asking > 0)[:, None]
            asked = (self.editable if revises else batch.free) & inside & active
            proposals = self.proposing.ask(view, asked, int(asking.sum()), self.passes, self._elapsed(times, step))
            self.passes += active
            self.budget -= masks > 0
            self.flops[live] += batch.backbone.cost.forward(view.fed, view.seen, asking[live])
            if decoding.remask:
                self._remask_step(proposals, asked, step, batch.upload(steps.clip(1))[:, None])
                asking = masks = masks * (steps > step + 1)
            elif decoding.edits:
                edit_steps -= masks == 0
                goes_on = self._edit(proposals, asked & ~batch.free) | (masks > 0)
                masks = self._unmask_step(proposals, asked & batch.free, on_device, step, inside, None)
                asking = asking * ((masks > 0) | (goes_on & (edit_steps > 0)))
            else:
                left = None if decoding.is_adaptive else masks - quotas[:, step]
                asking = masks = self._unmask_step(proposals, asked, on_device, step, inside, left)
            if self.stops:  # a token that may change counts only once its block is over
                self._stop_finished(asking == 0 if revises else self.running)
                asking, masks = asking * self.running, masks * self.running
            self._record()
            step += 1

    def _view(self, live: Numbers, begin: Numbers, end: Numbers, context: Numbers, first: bool) -> View:
        """Fast-dLLM's caches (Wu et al., 2025) compute all at a block's first step, and then only from its start."""
        batch, size, cache = self.batch, self.codec.block, self.decoding.cache
        is_last, context = end == self.lengths, batch.starts + context
        begin, end = (batch.starts + begin - self.codec.shift).clip(0), batch.starts + end
        if size:
            if not self.codec.causal_context:
                begin, seen = begin // size * size, -(-end // size) * size
            else:  # a seed is read off the token before it, and the last block takes in what fits of a suffix
                is_seed = context > begin
                begin, seen = np.where(is_seed, (begin - 1, begin), (context, np.where(is_last, context + size, end)))
            seen = np.minimum(seen, batch.sizes)
            self._prefill(live, begin, context, max(size, _PREFILL // size * size))
            view = batch.view(live, np.minimum(self.settled, begin) if first else begin, seen, seen, context)
            self.settled[live] = begin[live]
            return view
        if first or not cache:
            return batch.view(live, 0 * begin, batch.sizes, batch.sizes)
        return batch.view(live, begin, np.minimum(end, batch.sizes) if cache == "dual" else batch.sizes, batch.sizes)

    def _prefill(self, live: Numbers, begin: Numbers, context: Numbers, chunk: int) -> None:
        """Remember a long prompt's keys and values a chunk at a time, up to the last chunk before `begin`."""
        while len(rows := live[begin[live] - self.settled[live] > chunk]):
            view = self.batch.view(rows, self.settled, self.settled + chunk, self.settled + chunk, context)
            self.batch.feed(view)
            self.flops[rows] += self.batch.backbone.cost.forward(view.fed, view.seen, 0)
            self.settled[rows] += chunk

    def _times(self, blocks: Sequence[Block], steps: int) -> Tensor | None:
        """[row, step]: the time that `eos_penalty` fades with, where Dream's schedule keeps it."""
        if not self.decoding.eos_penalty or self.decoding.schedule != "proportional" or self.decoding.remask:
            return None
        times = [clock(block, length, steps) for block, length in zip(blocks, self.lengths, strict=True)]
        return self.batch.upload(np.array(times, dtype=np.float32))

    def _elapsed(self, times: Tensor | None, step: int) -> Tensor | None:
        """Under any other schedule, time is the share of the masks that are gone."""
        if times is not None:
            return times[:, min(step, times.shape[1] - 1)]
        return 1 - self.batch.free.sum(1) / self.editable.sum(1).clamp(min=1) if self.decoding.eos_penalty else None

    def _unmask_step(
        self, proposals: Proposals, masks: Tensor, quotas: Tensor, step: int, inside: Tensor, left: Numbers | None
    ) -> Numbers:
        """Returns the block's masks that are `left`, which are counted if the schedule doesn't tell."""
        if self.decoding.schedule == "adaptive":
            self._set_adaptively(proposals, masks)
        else:
            self._set(proposals, masks, quotas[:, min(step, quotas.shape[1] - 1), None])
        if self.decoding.trim:
            self._close_ended()
        return self._count_masks(inside) if left is None else left

    def _edit(self, proposals: Proposals, visible: Tensor) -> NDArray[np.bool_]:
        """LLaDA2.1's editing. Waits for the device, to tell which rows have changed."""
        is_sure = proposals.confidence > (self.decoding.edit_threshold or 0)
        self._accept(edited := visible & is_sure & (proposals.tokens != self.batch.response()), proposals)
        return edited.any(1).cpu().numpy()

    def _set(self, proposals: Proposals, masks: Tensor, quota: Tensor) -> None:
        self._accept(choose(proposals, masks, quota, self.decoding.threshold), proposals)

    def _set_adaptively(self, proposals: Proposals, masks: Tensor) -> None:
        """Every token that the model is sure of, and the first of the others. A row's last pass sets the rest."""
        is_last = self.batch.upload(self.budget <= 0)[:, None]
        sure = masks & ((proposals.confidence >= (self.decoding.sure_from or 0)) | is_last)
        first = proposals.priority.masked_fill(~masks | sure, -torch.inf).argmax(1, keepdim=True)
        self._accept(sure | (masks & (self.batch.positions == first)), proposals)

    def _accept(self, where: Tensor, proposals: Proposals) -> None:
        self._write(where, proposals.tokens)
        self.log_probs = proposals.log_prob.where(where, self.log_probs)

    def _write(self, where: Tensor, tokens: Tensor | int) -> None:
        self.batch.write(where, tokens)
        self.batch.free &= ~where
        self.set_at = self.passes.where(where, self.set_at)

    def _remask_step(self, proposals: Proposals, asked: Tensor, step: int, steps: Tensor) -> None:
        """Chance decides how many masks are set, and the order which. With the random order that is ReMDM exactly."""
        batch = self.batch
        forward, back = remasking.chances(self.decoding, step, steps)
        masks, visible = asked & batch.free, asked & ~batch.free
        if self.decoding.remask == "confidence":
            back = back * remasking.spread(self.confidence, visible)
        luck = uniform(self.proposing.seeds, _REMASKING_DRAWS + self.passes, batch.positions)
        self._set(proposals, masks, (masks & (luck < forward)).sum(1, keepdim=True))
        self.confidence = proposals.confidence.where(masks, self.confidence)
        batch.write(taken := visible & (luck < back), self.codec.mask_id)
        batch.free |= taken

    def _close_ended(self) -> None:
        """Nothing after an end token is read, so masks there become end tokens without being asked about."""
        self._write(self.batch.free & self._past_end(), self.codec.end_id or 0)

    def _stop_finished(self, may_stop: NDArray[np.bool_]) -> None:
        """Waits for the device. Once all before a row's first end token is set, its text can't change."""
        free = self.batch.free
        finished = self.batch.upload(may_stop) & ~(free & ~self._past_end()).any(1)
        self._write(free & finished[:, None], self.codec.end_id or 0)
        self.running = self.running & ~finished.cpu().numpy()

    def _past_end(self) -> Tensor:
        return (self.batch.is_end(self.batch.response()) & self.editable & ~self.batch.free).cumsum(1) > 0

    def _count_masks(self, inside: Tensor) -> Numbers:
        """Waits for the device. With `trim` it also cuts each row short, unless tokens must follow its response."""
        batch, counts = self.batch, [(self.batch.free & inside).sum(1)]
        if self.decoding.trim:
            counts.append((~self._past_end()).sum(1))
        masks, *before_end = torch.stack(counts).cpu().numpy()
        if before_end:
            batch.sizes = np.where(
                self.framed, batch.sizes, np.minimum(batch.sizes, batch.starts + before_end[0] + _KEPT_ENDS)
            )
        return masks

    def _record(self) -> None:
        if self.history is not None:
            self.history.append(torch.cat([self.passes, self.batch.response()], 1))

    def _traces(self) -> list[list[tuple[int, int, int]] | None]:
        if self.history is None:
            return [None] * len(self.rows)
        traces: list[list[tuple[int, int, int]] | None] = []
        for row, states in zip(self.rows, torch.stack(self.history, 1).cpu().numpy(), strict=True):
            passes, tokens = states[1:, 0], states[:, 1 : 1 + row.canvas.length]
            changes = np.argwhere(tokens[1:] != tokens[:-1])
            traces.append([(int(passes[at]), int(position), int(tokens[at + 1, position])) for at, position in changes])
        return traces

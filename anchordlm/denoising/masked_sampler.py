"""The sampler of masked diffusion. Each row goes through its own blocks and steps, and leaves the batch when done.

The host knows from the schedule how many masks each row has, so a step needs nothing back from the device. Only
stopping early, editing and the adaptive modes make that depend on the predictions, and they read a small table a step.

A row's result doesn't depend on its neighbours, since its noise is a hash of its seed, the step and the position. Only
rounding can differ between batches. That may tip a near tie, more often in bfloat16.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anchordlm.backbones.backbone import Backbone, States
from anchordlm.core.decoding import Decoding
from anchordlm.denoising.batch import Batch, Numbers, View, uses_kv_cache
from anchordlm.denoising.blocks import Block, clock, plan_blocks
from anchordlm.denoising.diffusion import FilledCanvas, FillOptions, PinnedCanvas, TopTokens, Trace
from anchordlm.denoising.predictions import TokenPredictions, TokenPredictor, needs_only_top_tokens, uniform
from anchordlm.denoising.scheduler import Queue

_KEPT_ENDS = 8  # tokens that `trim` leaves after an end token, since a model never saw a canvas stop right at it
_REMASKING_DRAWS = 2**40  # added to a draw's number, to keep them apart from the tokens'
_REMASK_RATES = {"cap": 0.008, "rescale": 0.015, "confidence": 1.0, "loop": 0.02}
_NO_BLOCK = Block(0, 0, 0, ())


@dataclass
class Row:
    """How far one row has come. It is kept on the host."""

    index: int  # in the queue
    given: PinnedCanvas
    blocks: deque[Block]  # those that are still to begin
    block: Block = _NO_BLOCK
    step: int = 0  # within the block
    masks: int = 0  # left in the block
    asking: int = 0  # positions that its next step predicts, or 0 between blocks
    edit_steps: int = 0  # left for the block, once it has no masks
    budget: int = 0  # passes that are left, with those that earlier blocks didn't need
    passes: int = 0
    flops: int = 0
    settled: int = 0  # the columns whose cached keys are final
    first_pass: States | None = None  # if it is made already
    top_tokens: TopTokens | None = None  # of that pass, if they are remembered and the first step needs no more
    times: Sequence[float] = ()  # the block's `clock`, where `eos_penalty` follows it
    trace: Trace = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        return not (self.asking or self.blocks)

    @property
    def quota(self) -> int:
        """How many tokens the schedule sets in its next step."""
        return self.block.counts[self.step] if self.step < len(self.block.counts) else 0

    @cached_property
    def pinned_end(self) -> int:
        """The position after its last anchor."""
        return max((position + 1 for position, token in enumerate(self.given.pinned) if token is not None), default=0)

    def stop(self) -> None:
        self.asking = 0
        self.blocks.clear()


class MaskedSampler:
    """Denoises a queue of rows in one batch. Its tensors are [row, position], for the rows that are running."""

    batch: Batch
    set_at: Tensor
    confidence: Tensor  # of each token, when it was set
    log_probs: Tensor

    def __init__(self, backbone: Backbone, decoding: Decoding, options: FillOptions) -> None:
        self.backbone, self.codec, self.decoding, self.options = backbone, backbone.codec, decoding, options
        self.has_kv_cache = uses_kv_cache(self.codec, decoding)
        # Where set tokens may change, every position is predicted, so that the host knows how many there are.
        self.revises = bool(decoding.remask or decoding.edits)
        self.has_clock = bool(decoding.eos_penalty) and decoding.schedule == "proportional" and not decoding.remask
        self.rows: list[Row] = []

    def run(self, given: Sequence[PinnedCanvas], queue: Queue) -> Iterator[dict[int, FilledCanvas]]:
        """Yield rows as they finish, by their indices in `given`, and take others from the queue in their place."""
        while self._refill({index: given[index] for index in queue.take()}):
            self._begin_blocks()
            while not any(row.is_finished for row in self.rows):
                self._step()
                self._begin_blocks()
            yield self._results()

    def _refill(self, taken: dict[int, PinnedCanvas]) -> bool:
        """Make a batch of the unfinished rows and the new ones. Return whether there are any."""
        kept = np.flatnonzero([not row.is_finished for row in self.rows])
        new = [Row(index, row, deque(plan_blocks(row, self.decoding, self.codec))) for index, row in taken.items()]
        self.rows = [*(self.rows[at] for at in kept), *new]
        if not self.rows:
            return False
        canvases, pins = zip(*(row.given.start for row in self.rows), strict=True)
        batch = Batch(self.backbone, canvases, pins, self.has_kv_cache)
        self.editable = batch.free.clone()  # all but the anchors
        tables = [torch.zeros_like(batch.free, dtype=dtype) for dtype in (torch.long, torch.float32, torch.float32)]
        if len(kept):
            old, places = self.batch, batch.upload(kept)
            before = old.ids, old.free, self.set_at, self.confidence, self.log_probs
            for table, values in zip((batch.ids, batch.free, *tables), before, strict=True):
                width = min(table.shape[1], values.shape[1])
                table[: len(kept), :width] = values[places, :width]
            batch.sizes[: len(kept)] = old.sizes[kept]
            if batch.kv_cache and old.kv_cache:
                batch.kv_cache.take_over(old.kv_cache, places)
        self.batch, (self.set_at, self.confidence, self.log_probs) = batch, tables
        self.predictor = TokenPredictor(batch, self.decoding, [row.given for row in self.rows])
        can_end = bool(self.codec.end_ids) and not all(canvas.is_hole for canvas in canvases)
        self.stops_early = self.options.stop_early and can_end
        if new:
            self._share_first_work(new)
        return True

    def _share_first_work(self, new: Sequence[Row]) -> None:
        """Give new rows what they have in common with others: a block model's prompt, or else the whole first pass."""
        if self.has_kv_cache:  # the first pass must also fill the cache
            first = len(self.rows) - len(new)
            for row, columns in zip(new, self.batch.read_prompts(first)[first:].tolist(), strict=True):
                row.settled = columns
            return
        if self.decoding.window is not None:  # the first step doesn't see the whole canvas, as a shared pass does
            return
        unfilled = [row for row in new if None in row.given.pinned]  # a row that anchors fill needs no pass
        if needs_only_top_tokens(self.decoding):
            for row in unfilled:
                row.top_tokens = self.options.top_tokens(row.given.start)
            unfilled = [row for row in unfilled if not row.top_tokens]
        shared = self.options.shared_first_passes([row.given.start for row in unfilled]) or ()
        for row, states in zip(unfilled, shared, strict=False):
            row.first_pass = states

    def _begin_blocks(self) -> None:
        """Move each row that is between blocks to its next one with masks.

        With Fast-dLLM's caches a block's first step is far wider than its others, so rows take that step together.
        """
        if self.decoding.cache and not self.codec.block and any(row.asking for row in self.rows):
            return
        for row in self.rows:
            while row.blocks and not row.asking:
                row.block = block = row.blocks.popleft()
                row.masks = row.asking = sum(block.counts)
                row.step, row.edit_steps, row.budget = 0, self.decoding.edit_steps, row.budget + block.steps
                if self.has_clock and row.masks:
                    row.times = clock(block, row.given.canvas.length)

    def _step(self) -> None:
        """Take one step of each row that is in a block. Rows whose first pass is made go alone, and need no pass."""
        batch, decoding, rows = self.batch, self.decoding, self.rows
        kinds = np.array([(bool(row.top_tokens), bool(row.first_pass), row.asking > 0) for row in rows]).T
        is_live = next(kind for kind in kinds if kind.any()).copy()
        live, active = np.flatnonzero(is_live), batch.upload(is_live)[:, None]
        stepping = [rows[at] for at in live]
        table = np.array([(row.block.start, row.block.end, row.passes, row.quota) for row in rows])
        begin, end, self.passes, quotas = batch.upload(table).T[..., None]
        inside = (batch.positions >= begin) & (batch.positions < end)
        asked = (self.editable if self.revises else batch.free) & inside & active
        view, count = self._view(live), sum(row.asking for row in stepping)
        if tops := [row.top_tokens for row in stepping if row.top_tokens]:
            predictions = self.predictor.from_top_tokens(view, asked, count, tops)
        else:
            made = [row.first_pass for row in stepping if row.first_pass]
            predictions = self.predictor.predict(view, asked, count, self.passes, self._elapsed(), None, made)
        self.passes = self.passes + active
        for row, fed, seen in zip(stepping, view.fed.tolist(), view.seen.tolist(), strict=True):
            # A first pass counts the whole prompt, so that a row's cost doesn't depend on which rows it shares with.
            row.flops += self.backbone.cost.forward(fed if row.passes else seen, seen, row.asking)
            row.passes, row.budget = row.passes + 1, row.budget - (row.masks > 0)
            row.first_pass = row.top_tokens = None
        before = batch.response() if self.options.trace else None
        if decoding.remask:
            self._remask_step(predictions, asked)
            for row in stepping:
                row.asking *= row.step + 1 < row.block.steps
        elif decoding.edits:
            has_changed = self._edit(predictions, asked & ~batch.free)
            self._unmask_step(predictions, asked & batch.free, quotas)
            for row, at, masks in zip(stepping, live, self._count_masks(inside)[live].tolist(), strict=True):
                row.edit_steps -= not row.masks
                goes_on = (has_changed[at] or row.masks > 0) and row.edit_steps > 0
                row.masks, row.asking = masks, row.asking if masks or goes_on else 0
        else:
            self._unmask_step(predictions, asked, quotas)
            left = self._count_masks(inside)[live] if decoding.is_adaptive else [r.masks - r.quota for r in stepping]
            for row, masks in zip(stepping, left, strict=True):
                row.masks = row.asking = int(masks)
        for row in stepping:
            row.step += 1
        if self.stops_early:  # a token that may change counts only once its block is over
            self._stop_finished(is_live & [not (self.revises and row.asking) for row in rows])
        if before is not None:
            self._trace(before)

    def _view(self, live: Numbers) -> View:
        """Return what the next step of these rows feeds."""
        batch, size, cache, rows = self.batch, self.codec.block, self.decoding.cache, self.rows
        table = [(row.block.start, row.block.end, row.block.context, row.step, row.settled) for row in rows]
        begin, end, context, step, settled = np.array(table).T
        batch.repeats = min(self._repeats(rows[at]) for at in live)
        is_last, context = end == [row.given.canvas.length for row in rows], batch.starts + context
        begin, end = (batch.starts + begin - self.codec.shift).clip(0), batch.starts + end
        if size:
            if not self.codec.causal_context:
                begin, seen = begin // size * size, -(-end // size) * size
            else:  # a seed is read off the token before it, and the last block takes in what fits of a suffix
                is_seed = context > begin
                begin, seen = np.where(is_seed, (begin - 1, begin), (context, np.where(is_last, context + size, end)))
            for at in live:
                rows[at].settled = int(begin[at])
            seen = np.minimum(seen, batch.sizes)
            return batch.view(live, np.minimum(settled, begin), seen, seen, context)
        seen = batch.sizes if self.decoding.window is None else np.minimum(batch.sizes, self._window_ends(end))
        # Fast-dLLM's caches (Wu et al., 2025) feed all at a block's first step, and then only from the block's start.
        if not (cache and step[live].all()):
            return batch.view(live, 0 * begin, seen, seen)
        return batch.view(live, begin, np.minimum(end, seen) if cache == "dual" else seen, seen)

    def _window_ends(self, block_ends: Numbers) -> Numbers:
        """Return the column at which each row's `window` ends. It hides only masks: no anchor and no suffix."""
        given = [row.given.canvas.size if row.given.canvas.after else row.pinned_end for row in self.rows]
        return np.maximum(block_ends, self.batch.starts + given) + (self.decoding.window or 0)

    def _repeats(self, row: Row) -> int:
        """Return about how many more passes feed this row the same columns. A cache or window moves with the block."""
        later = 0 if self.has_kv_cache or self.decoding.window is not None else row.given.canvas.length - row.block.end
        return row.block.steps - row.step + later * row.block.steps // (row.block.end - row.block.start)

    def _elapsed(self) -> Tensor | None:
        """Return the share of each row's time that has gone. Without a clock it is the share of masks that are set."""
        if self.has_clock:
            times = [row.times[min(row.step, len(row.times) - 1)] if row.times else 0 for row in self.rows]
            return self.batch.upload(np.array(times, dtype=np.float32))
        return 1 - self.batch.free.sum(1) / self.editable.sum(1).clamp(min=1) if self.decoding.eos_penalty else None

    def _unmask_step(self, predictions: TokenPredictions, masks: Tensor, quotas: Tensor) -> None:
        """Set this step's share of the masks.

        The adaptive schedule sets each token that the model is sure of and the first of the others, or in a row's last
        pass all of them.
        """
        batch, decoding = self.batch, self.decoding
        if decoding.schedule == "adaptive":
            is_last = batch.upload(np.array([row.budget <= 0 for row in self.rows]))[:, None]
            sure = masks & ((predictions.confidence >= (decoding.sure_from or 0)) | is_last)
            first = predictions.priority.masked_fill(~masks | sure, -torch.inf).argmax(1, keepdim=True)
            chosen = sure | (masks & (batch.positions == first))
        else:
            chosen = predictions.choose(masks, quotas, decoding.threshold)
        self._accept(chosen, predictions)
        if decoding.trim:  # nothing reads what follows an end token, so it needs no prediction
            self._write(batch.free & self._past_end(), self.codec.end_id or 0)

    def _edit(self, predictions: TokenPredictions, visible: Tensor) -> list[bool]:
        """Replace set tokens as LLaDA2.1 does, and return which rows changed. This waits for the device."""
        is_sure = predictions.confidence > (self.decoding.edit_threshold or 0)
        edited = visible & is_sure & (predictions.tokens != self.batch.response())
        self._accept(edited, predictions)
        return edited.any(1).tolist()

    def _accept(self, where: Tensor, predictions: TokenPredictions) -> None:
        self._write(where, predictions.tokens)
        self.log_probs = predictions.log_prob.where(where, self.log_probs)

    def _write(self, where: Tensor, tokens: Tensor | int) -> None:
        self.batch.write(where, tokens)
        self.batch.free &= ~where
        self.set_at = self.passes.where(where, self.set_at)

    def _remask_step(self, predictions: TokenPredictions, asked: Tensor) -> None:
        """Set some masks and mask some set tokens (ReMDM: Wang et al., 2025).

        Chance decides how many masks are set, and the order decides which. The paper's order is the random one.
        """
        batch = self.batch
        step, steps = batch.upload(np.array([(row.step, row.block.steps or 1) for row in self.rows])).T[..., None]
        forward, back = _remask_chances(self.decoding, step, steps)
        masks, visible = asked & batch.free, asked & ~batch.free
        if self.decoding.remask == "confidence":
            back = back * remask_shares(self.confidence, visible)
        noise = uniform(self.predictor.seeds, _REMASKING_DRAWS + self.passes, batch.positions)
        quota = (masks & (noise < forward)).sum(1, keepdim=True)
        self._accept(predictions.choose(masks, quota, threshold=None), predictions)
        self.confidence = predictions.confidence.where(masks, self.confidence)
        remasked = visible & (noise < back)
        batch.write(remasked, self.codec.mask_id)
        batch.free |= remasked

    def _stop_finished(self, may_stop: NDArray[np.bool_]) -> None:
        """Stop each row in which all before the first end token is set. This waits for the device."""
        free = self.batch.free
        finished = self.batch.upload(may_stop) & ~(free & ~self._past_end()).any(1)
        self._write(free & finished[:, None], self.codec.end_id or 0)
        for at in np.flatnonzero(finished.cpu().numpy()):
            self.rows[at].stop()

    def _past_end(self) -> Tensor:
        return (self.batch.is_end(self.batch.response()) & self.editable & ~self.batch.free).cumsum(1) > 0

    def _count_masks(self, inside: Tensor) -> Numbers:
        """Count each row's masks `inside` its block. This waits for the device.

        With `trim` it also cuts each row short after its end token, unless tokens must follow its response.
        """
        batch, masks = self.batch, (self.batch.free & inside).sum(1)
        if not self.decoding.trim:
            return masks.cpu().numpy()
        counts, ends = torch.stack([masks, (~self._past_end()).sum(1)]).cpu().numpy()
        for at, end in enumerate(ends.tolist()):
            if end < len(batch.positions):
                self.rows[at].blocks.clear()
                if not batch.canvases[at].after:
                    batch.sizes[at] = min(batch.sizes[at], batch.starts[at] + end + _KEPT_ENDS)
        return counts

    def _trace(self, before: Tensor) -> None:
        """Note each token that differs from `before`. This waits for the device."""
        old, new = torch.stack([before, self.batch.response()]).cpu().numpy()
        for at, position in np.argwhere(old != new).tolist():
            if position < (row := self.rows[at]).given.canvas.length:
                row.trace.append((row.passes, position, int(new[at, position])))

    def _results(self) -> dict[int, FilledCanvas]:
        """Read the finished rows back from the device."""
        finished = np.flatnonzero([row.is_finished for row in self.rows])
        tokens, places = self.batch.response(), self.batch.upload(finished)
        ends = self.batch.is_end(tokens)
        counted = self.editable & (ends.cumsum(1) <= ends)  # so that stopping early changes no score
        scores = self.log_probs.where(counted, 0).sum(1) / counted.sum(1).clamp(min=1)
        columns, results = (table[places].tolist() for table in (tokens, self.set_at, scores)), {}
        for at, ids, set_at, score in zip(finished, *columns, strict=True):
            row, length = self.rows[at], self.batch.canvases[at].length
            trace = row.trace if self.options.trace else None
            results[row.index] = FilledCanvas(ids[:length], set_at[:length], row.passes, trace, row.flops, score)
        return results


def _remask_chances(decoding: Decoding, step: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the chance that a mask is set and that a token is masked, for rows whose blocks take `steps`.

    Under `confidence`, the second is for the whole block, and `remask_shares` divides it among the tokens.
    """
    now, then = (1 - (step + ahead) / steps for ahead in (0, 1))
    visible, visible_then = _alpha(decoding, now), _alpha(decoding, then)
    most = ((1 - visible_then) / visible.clamp(min=1e-9)).clamp(0, 1)
    rate = _REMASK_RATES[str(decoding.remask)] if decoding.remask_rate is None else decoding.remask_rate
    back = rate * most if decoding.remask in ("rescale", "confidence") else most.clamp(max=rate)
    if decoding.remask == "loop":
        back = back * ((decoding.loop_end < now) & (now <= decoding.loop_start))
    staying = visible if decoding.remask == "confidence" else (1 - back) * visible
    return ((visible_then - staying) / (1 - visible)).where(then > 0, 1.0), back * (then > 0)


def remask_shares(confidence: Tensor, visible: Tensor) -> Tensor:
    """Return each token's share of the remasking, which is greater the less sure the model was when it set it."""
    return (-confidence).masked_fill(~visible, -torch.inf).softmax(-1).nan_to_num(0)


def _alpha(decoding: Decoding, time: Tensor) -> Tensor:
    """Return the share of tokens that are visible at this time."""
    if decoding.remask != "loop":
        return 1 - time
    level = decoding.loop_visible
    rising, closing = level * (1 - time) / (1 - decoding.loop_start), 1 - time * (1 - level) / decoding.loop_end
    return rising.clamp(max=level).where(time > decoding.loop_end, closing)

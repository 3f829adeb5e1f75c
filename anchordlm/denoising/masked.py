"""Masked diffusion: noise replaces a token with the mask, and a token that is set normally stays.

Sampling goes block after block, and step after step. The host knows from the schedule how many masks each row has, so a
step needs nothing back from the device. Only stopping early, editing and the adaptive modes make that depend on the
predictions, and they read a small table a step.

The loss is the negative evidence lower bound (NELBO), in the low-variance form that LLaDA evaluates with. Mask exactly
k of a response's L tokens, with k uniform on 1..L, and take the mean cross-entropy of those k. In expectation that is
the usual bound, the integral over t of (1/t) times the masked tokens' cross-entropy, divided by L.

The anchored NELBO (ADLM, AnCoder) adds the anchor network's cross-entropy on labelled tokens, under the same 1/k.
"""

import random
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from anchordlm.backbones.backbone import Backbone, States, outputs_at
from anchordlm.backbones.codec import Codec
from anchordlm.core.decoding import UNIFORM_KEYS, Decoding
from anchordlm.denoising.batch import Batch, Numbers, View, pad, uses_kv_cache
from anchordlm.denoising.diffusion import Diffusion, FilledCanvas, FillOptions, PinnedCanvas, Trace, TrainingRow
from anchordlm.denoising.dreamon import fill_resizing
from anchordlm.denoising.predictions import TokenPredictions, TokenPredictor, uniform
from anchordlm.utils.errors import InputError

_KEPT_ENDS = 8  # tokens that `trim` leaves after an end token, since a model never saw a canvas stop right at it
_REMASKING_DRAWS = 2**40  # added to a draw's number, to keep them apart from the tokens'
_REMASK_RATES = {"cap": 0.008, "rescale": 0.015, "confidence": 1.0, "loop": 0.02}


class MaskedDiffusion(Diffusion):
    objectives = ("masked_diffusion", "anchored")
    decoding_keys = tuple(key for key in Decoding.model_fields if key not in UNIFORM_KEYS)
    has_masks = True

    def check(self, decoding: Decoding) -> None:
        for key in UNIFORM_KEYS:
            if getattr(decoding, key) is not None:
                raise InputError(f"decoding.{key} is for DiffusionGemma, and this backbone has masks. Leave it out.")

    def fill(
        self, backbone: Backbone, rows: Sequence[PinnedCanvas], decoding: Decoding, options: FillOptions
    ) -> list[FilledCanvas]:
        if rows[0].bounds:
            return fill_resizing(backbone, rows, decoding, options.trace)
        return MaskedSampler(backbone, rows, decoding, options).run()

    def corrupt(self, row: TrainingRow, rng: random.Random) -> dict[str, Tensor]:
        """Mask some of the response. All fields but `input_ids` are shifted as the model's outputs are."""
        clean, start, length = np.array(row["ids"], dtype=np.int64), row["start"], len(row["weights"])
        masked, weights = np.zeros(len(clean), dtype=bool), np.zeros(len(clean), dtype=np.float32)
        masked[rng.sample(range(start, start + length), rng.randint(1, length))] = True
        weights[start : start + length] = row["weights"]
        outputs = {"targets": clean, "masked": masked, "weights": weights}
        arrays = {
            "input_ids": np.where(masked, self.codec.mask_id, clean),
            "attention_mask": np.ones_like(clean),
            **{name: np.roll(array, -1) if self.codec.shift else array for name, array in outputs.items()},
        }
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def loss(self, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        nelbo, anchor, weight_error = loss_terms(model, **batch)
        return {"bound": nelbo.mean(), "anchor_loss": anchor.mean(), "weight_loss": weight_error.mean()}

    @property
    def has_likelihood_bound(self) -> bool:
        return not self.codec.block

    def loss_weights(self, anchor_weight: float, trains_weight_head: bool) -> dict[str, Any]:
        return {"anchor_loss": anchor_weight, "weight_loss": 1 if trains_weight_head else None}

    def is_random(self, decoding: Decoding) -> bool:
        return decoding.is_random

    def revises_tokens(self, decoding: Decoding) -> bool:
        return bool(decoding.edits or decoding.remask)

    def decodings_to_try(self) -> list[dict[str, Any]]:
        """Return other orders and schedules. A saved search resumes by its length, so their order must not change."""
        orders = ["confidence", "anchors"]
        if self.codec.predicts_weights:
            orders.append("anchor_weights")
        even: list[dict[str, Any]] = [
            {"schedule": "even", "order": order} for order in (*orders, "margin", "left_to_right")
        ]
        adaptive: list[dict[str, Any]] = [
            {"schedule": "adaptive", "order": order, "threshold": threshold}
            for group in (orders, ["uncertain_anchors"])
            for threshold in (0.95, 0.8)
            for order in group
        ]
        by_context: list[dict[str, Any]] = [
            {"schedule": "even", "order": "context"},
            *({"schedule": "adaptive", "order": "context", "threshold": threshold} for threshold in (0.95, 0.8)),
        ]
        return [{**changes, "temperature": 0.0} for changes in (*even, *adaptive, *by_context)]

    def cache_key(self, row: PinnedCanvas, decoding: Decoding) -> object:
        """Return the row's blocks, so that steps which a short hole can't use make no difference."""
        if row.bounds:
            return decoding.steps
        blocks = plan_blocks(row, decoding, self.codec)
        if decoding.remask or decoding.eos_penalty or decoding.schedule == "adaptive":
            return blocks
        return [block._replace(steps=0) for block in blocks]


def _shared_first_pass(rows: Sequence[PinnedCanvas], options: FillOptions) -> list[States] | None:
    starts = [row.start for row in rows if None in row.pinned]  # a row that anchors fill needs no pass
    if not (states := options.shared_first_passes(starts)):
        return None
    by_start, empty = dict(zip(starts, states, strict=True)), states[0].at(slice(0))
    return [by_start.get(row.start, empty) for row in rows]


class LossTerms(NamedTuple):
    """Each row's losses for one position of its response. The first two are in nats."""

    nelbo: Tensor
    anchor: Tensor
    weight_error: Tensor  # squared, of the anchor weights that are predicted; 0 if none are


def loss_terms(
    model: Any, input_ids: Tensor, attention_mask: Tensor, targets: Tensor, masked: Tensor, weights: Tensor
) -> LossTerms:
    """Return a corrupted batch's losses. Logits are made only where a term reads them.

    With two stages the anchor term covers labelled tokens whether masked or not, as in ADLM's code. With one it is a
    weight on the masked tokens' own cross-entropy, and so costs nothing.
    """
    places = masked.nonzero(as_tuple=True)
    labelled = weights.nonzero(as_tuple=True) if hasattr(getattr(model, "module", model), "denoiser") else None
    logits, predicted = outputs_at(model, input_ids, attention_mask, places[0], places[1], labelled)
    wanted = targets[places] if labelled is None else torch.cat([targets[places], targets[labelled]])
    losses, count = cross_entropy(logits.float(), wanted, reduction="none"), len(places[0])

    def by_row(where: tuple[Tensor, ...], values: Tensor) -> Tensor:
        return values.new_zeros(masked.shape).index_put(where, values).sum(1) / masked.sum(1)

    anchored, anchor_losses = (places, losses) if labelled is None else (labelled, losses[count:])
    errors = losses.new_zeros(count) if predicted is None else (predicted.float() - weights[places]).square()
    return LossTerms(
        by_row(places, losses[:count]), by_row(anchored, weights[anchored] * anchor_losses), by_row(places, errors)
    )


class Block(NamedTuple):
    """The positions from `start` to `end`, which are filled together."""

    start: int
    end: int
    steps: int
    counts: tuple[int, ...]  # tokens to set; a step that would set none is left out, so it costs no forward pass
    context: int = 0  # under a causal context, the positions before this one belong to it


_NO_BLOCK = Block(0, 0, 0, ())


class MaskedSampler:
    """Denoises one batch. Its tensors are [row, position], and its arrays, on the host, have a number for each row."""

    def __init__(
        self, backbone: Backbone, rows: Sequence[PinnedCanvas], decoding: Decoding, options: FillOptions
    ) -> None:
        has_kv_cache = uses_kv_cache(backbone.codec, decoding)
        # With a KV cache, the first pass must also fill that cache, so it can't be shared.
        first_pass = None if has_kv_cache else _shared_first_pass(rows, options)
        self.rows, self.decoding, self.codec = rows, decoding, backbone.codec
        canvases, pins = zip(*(row.start for row in rows), strict=True)
        self.batch = batch = Batch(backbone, canvases, pins, has_kv_cache)
        self.predictor = TokenPredictor(batch, decoding, rows, first_pass)
        self.editable = batch.free.clone()  # all but the anchors
        self.set_at = torch.zeros_like(batch.free, dtype=torch.long)
        self.confidence = torch.zeros_like(batch.free, dtype=torch.float32)  # of each token, when it was set
        self.log_probs = torch.zeros_like(self.confidence)
        can_end = bool(self.codec.end_ids) and not all(canvas.is_hole for canvas in canvases)
        self.stops_early = options.stop_early and can_end
        self.running = np.ones(len(rows), dtype=bool)
        self.budget = np.zeros_like(batch.sizes)  # passes that are left, with those that earlier blocks didn't need
        self.passes = torch.zeros_like(self.predictor.seeds)
        self.flops = np.zeros_like(batch.sizes)
        self.settled = np.zeros_like(batch.sizes)  # the columns whose cached keys are final
        self.lengths = batch.sizes - batch.starts - [len(canvas.after) for canvas in canvases]
        self.has_suffix = np.array([bool(canvas.after) for canvas in canvases])
        self.history: list[Tensor] | None = [] if options.trace else None

    def run(self) -> list[FilledCanvas]:
        plans = [plan_blocks(row, self.decoding, self.codec) for row in self.rows]
        steps = [[block.steps for block in blocks] for blocks in plans]
        # With a cache, each block has a view of its own.
        self.batch.repeats = max(max(row, default=0) if self.batch.kv_cache else sum(row) for row in steps)
        self._record()
        for index in range(max(map(len, plans))):
            self._fill_block([blocks[index] if index < len(blocks) else _NO_BLOCK for blocks in plans])
        tokens = self.batch.response()
        ends = self.batch.is_end(tokens)
        counted = self.editable & (ends.cumsum(1) <= ends)  # so that stopping early changes no score
        scores = self.log_probs.where(counted, 0).sum(1) / counted.sum(1).clamp(min=1)
        columns = (tokens.tolist(), self.set_at.tolist(), self.passes[:, 0].tolist(), self._traces())
        return [
            FilledCanvas(ids[: row.canvas.length], steps[: row.canvas.length], *rest)
            for row, ids, steps, *rest in zip(self.rows, *columns, self.flops.tolist(), scores.tolist(), strict=True)
        ]

    def _fill_block(self, blocks: Sequence[Block]) -> None:
        """Fill one block of each row. `masks` counts its masks, and `asking` the positions that a step predicts."""
        batch, decoding = self.batch, self.decoding
        table = np.array([(block.start, block.end, block.steps, block.context) for block in blocks])
        begin, end, steps, context = table.T.copy()
        quotas = pad([[*block.counts, 0] for block in blocks], 0)
        inside = (batch.positions >= batch.upload(begin)[:, None]) & (batch.positions < batch.upload(end)[:, None])
        on_device, masks = batch.upload(quotas), quotas.sum(1) * self.running
        times = self._times(blocks, quotas.shape[1])
        if decoding.trim:
            masks = self._count_masks(inside)
        # Where set tokens may change, every position is predicted, so that the host knows how many there are.
        revises = bool(decoding.remask or decoding.edits)
        asking, edit_steps = masks, np.full_like(masks, decoding.edit_steps)
        step, self.budget = 0, self.budget + steps
        while len(live := np.flatnonzero(asking)):
            view = self._view(live, begin, end, context, first=not step)
            active = batch.upload(asking > 0)[:, None]
            asked = (self.editable if revises else batch.free) & inside & active
            predictions = self.predictor.predict(
                view, asked, int(asking.sum()), self.passes, self._elapsed(times, step)
            )
            self.passes += active
            self.budget -= masks > 0
            self.flops[live] += batch.backbone.cost.forward(view.fed, view.seen, asking[live])
            if decoding.remask:
                self._remask_step(predictions, asked, step, batch.upload(steps.clip(1))[:, None])
                asking = masks = masks * (steps > step + 1)
            elif decoding.edits:
                edit_steps -= masks == 0
                goes_on = self._edit(predictions, asked & ~batch.free) | (masks > 0)
                self._unmask_step(predictions, asked & batch.free, on_device, step)
                masks = self._count_masks(inside)
                asking = asking * ((masks > 0) | (goes_on & (edit_steps > 0)))
            else:
                self._unmask_step(predictions, asked, on_device, step)
                asking = masks = self._count_masks(inside) if decoding.is_adaptive else masks - quotas[:, step]
            if self.stops_early:  # a token that may change counts only once its block is over
                self._stop_finished(asking == 0 if revises else self.running)
                asking, masks = asking * self.running, masks * self.running
            self._record()
            step += 1

    def _view(self, live: Numbers, begin: Numbers, end: Numbers, context: Numbers, first: bool) -> View:
        """Return what a step feeds. `begin`, `end` and `context` are its blocks', counted from the response's start."""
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
            self._prefill(live, begin, context, batch.prefill_chunk)
            view = batch.view(live, np.minimum(self.settled, begin) if first else begin, seen, seen, context)
            self.settled[live] = begin[live]
            return view
        # Fast-dLLM's caches (Wu et al., 2025) feed all at a block's first step, and then only from the block's start.
        if first or not cache:
            return batch.view(live, 0 * begin, batch.sizes, batch.sizes)
        return batch.view(live, begin, np.minimum(end, batch.sizes) if cache == "dual" else batch.sizes, batch.sizes)

    def _prefill(self, live: Numbers, begin: Numbers, context: Numbers, chunk: int) -> None:
        """Cache a long prompt's keys and values a chunk at a time, up to the last chunk before `begin`."""
        while len(rows := live[begin[live] - self.settled[live] > chunk]):
            view = self.batch.view(rows, self.settled, self.settled + chunk, self.settled + chunk, context)
            self.batch.feed(view)
            self.flops[rows] += self.batch.backbone.cost.forward(view.fed, view.seen, 0)
            self.settled[rows] += chunk

    def _times(self, blocks: Sequence[Block], steps: int) -> Tensor | None:
        """Return, as [row, step], the time with which `eos_penalty` fades on Dream's schedule. Others have none."""
        if not self.decoding.eos_penalty or self.decoding.schedule != "proportional" or self.decoding.remask:
            return None
        times = [_clock(block, length, steps) for block, length in zip(blocks, self.lengths, strict=True)]
        return self.batch.upload(np.array(times, dtype=np.float32))

    def _elapsed(self, times: Tensor | None, step: int) -> Tensor | None:
        """Return the share of each row's time that has gone. Without `times` it is the share of masks that are set."""
        if times is not None:
            return times[:, min(step, times.shape[1] - 1)]
        return 1 - self.batch.free.sum(1) / self.editable.sum(1).clamp(min=1) if self.decoding.eos_penalty else None

    def _unmask_step(self, predictions: TokenPredictions, masks: Tensor, quotas: Tensor, step: int) -> None:
        """Set this step's share of the masks.

        The adaptive schedule sets each token that the model is sure of and the first of the others, or in a row's last
        pass all of them.
        """
        batch, decoding = self.batch, self.decoding
        if decoding.schedule == "adaptive":
            is_last = batch.upload(self.budget <= 0)[:, None]
            sure = masks & ((predictions.confidence >= (decoding.sure_from or 0)) | is_last)
            first = predictions.priority.masked_fill(~masks | sure, -torch.inf).argmax(1, keepdim=True)
            chosen = sure | (masks & (batch.positions == first))
        else:
            chosen = predictions.choose(masks, quotas[:, min(step, quotas.shape[1] - 1), None], decoding.threshold)
        self._accept(chosen, predictions)
        if decoding.trim:  # nothing reads what follows an end token, so it needs no prediction
            self._write(batch.free & self._past_end(), self.codec.end_id or 0)

    def _edit(self, predictions: TokenPredictions, visible: Tensor) -> NDArray[np.bool_]:
        """Replace set tokens as LLaDA2.1 does, and return which rows changed. This waits for the device."""
        is_sure = predictions.confidence > (self.decoding.edit_threshold or 0)
        edited = visible & is_sure & (predictions.tokens != self.batch.response())
        self._accept(edited, predictions)
        return edited.any(1).cpu().numpy()

    def _accept(self, where: Tensor, predictions: TokenPredictions) -> None:
        self._write(where, predictions.tokens)
        self.log_probs = predictions.log_prob.where(where, self.log_probs)

    def _write(self, where: Tensor, tokens: Tensor | int) -> None:
        self.batch.write(where, tokens)
        self.batch.free &= ~where
        self.set_at = self.passes.where(where, self.set_at)

    def _remask_step(self, predictions: TokenPredictions, asked: Tensor, step: int, steps: Tensor) -> None:
        """Set some masks and mask some set tokens (ReMDM: Wang et al., 2025).

        Chance decides how many masks are set, and the order decides which. The paper's order is the random one.
        """
        batch = self.batch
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
        self.running = self.running & ~finished.cpu().numpy()

    def _past_end(self) -> Tensor:
        return (self.batch.is_end(self.batch.response()) & self.editable & ~self.batch.free).cumsum(1) > 0

    def _count_masks(self, inside: Tensor) -> Numbers:
        """Count each row's masks `inside` its block. This waits for the device.

        With `trim` it also cuts each row short after its end token, unless tokens must follow its response.
        """
        batch, counts = self.batch, [(self.batch.free & inside).sum(1)]
        if self.decoding.trim:
            counts.append((~self._past_end()).sum(1))
        masks, *before_end = torch.stack(counts).cpu().numpy()
        if before_end:
            batch.sizes = np.where(
                self.has_suffix, batch.sizes, np.minimum(batch.sizes, batch.starts + before_end[0] + _KEPT_ENDS)
            )
        return masks

    def _record(self) -> None:
        if self.history is not None:
            self.history.append(torch.cat([self.passes, self.batch.response()], 1))

    def _traces(self) -> list[Trace | None]:
        if self.history is None:
            return [None] * len(self.rows)
        traces: list[Trace | None] = []
        for row, states in zip(self.rows, torch.stack(self.history, 1).cpu().numpy(), strict=True):
            passes, tokens = states[1:, 0], states[:, 1 : 1 + row.canvas.length]
            changes = np.argwhere(tokens[1:] != tokens[:-1])
            traces.append([(int(passes[at]), int(position), int(tokens[at + 1, position])) for at, position in changes])
        return traces


def plan_blocks(row: PinnedCanvas, decoding: Decoding, codec: Codec) -> list[Block]:
    """Return a row's blocks, with the number of tokens that each step sets."""
    free = [token is None for token in row.pinned]
    if codec.causal_context and codec.block:
        return _seeded_plan(free, decoding, codec.block, bool(row.canvas.after))
    return plan(free, decoding, len(row.canvas.before) if codec.block else 0)


def plan(free: Sequence[bool], decoding: Decoding, offset: int = 0) -> list[Block]:
    """Split a row into blocks that share the steps by size, counting from `offset` tokens before the response."""
    length = len(free)
    block = decoding.block or length + offset
    starts = [0, *range(block - offset % block, length, block)]
    steps = max(decoding.steps or length, len(starts))
    spare = steps - len(starts)  # beyond the one step that each block needs
    blocks = []
    for index, (start, end) in enumerate(pairwise([*starts, length])):
        if steps >= length:
            block_steps = steps * end // length - steps * start // length
        else:
            room = length - len(starts)
            block_steps = 1 + spare * (end - index - 1) // room - spare * (start - index) // room
        blocks.append(Block(start, end, block_steps, _counts(decoding, sum(free[start:end]), block_steps)))
    return blocks


def _seeded_plan(free: Sequence[bool], decoding: Decoding, size: int, has_suffix: bool) -> list[Block]:
    """Plan under a causal context, where each block of at most `size` tokens is split into its seed and the rest.

    The seed is its first token, which the context predicts as a causal LM would. That can't see an anchor or a suffix
    in the block, so a block that holds one has an empty seed, and so has a block with a single step.
    """
    blocks = []
    for start, end, steps, *_ in plan(free, decoding.model_copy(update={"block": min(decoding.block or size, size)})):
        holds_suffix = has_suffix and end == len(free) and end - start < size
        seed = int(steps > 1 and all(free[start:end]) and not holds_suffix)
        rest = _counts(decoding, sum(free[start + seed : end]), steps - seed)
        blocks.append(Block(start, start + seed, seed, (1,) * seed, start + seed))
        blocks.append(Block(start + seed, end, steps - seed, rest, start))
    return blocks


def _counts(decoding: Decoding, masks: int, steps: int) -> tuple[int, ...]:
    share = _proportional if decoding.schedule == "proportional" else _even
    return tuple(filter(None, share(masks, steps)))


def _clock(block: Block, length: int, steps: int) -> list[float]:
    """Return the share of a canvas's time that has gone at each of a block's `steps` passes, on Dream's schedule."""
    counts = _proportional(sum(block.counts), block.steps) if block.counts else []
    places = [block.start + (block.end - block.start) * at / block.steps for at, count in enumerate(counts) if count]
    return [place / length for place in [*places, *[block.end] * steps][:steps]]


def _even(masks: int, steps: int) -> list[int]:
    """Return LLaDA's schedule: equal shares, with the remainder going to the first steps."""
    return [masks // steps + (step < masks % steps) for step in range(min(steps, masks))]


def _proportional(masks: int, steps: int) -> list[int]:
    """Return Dream's schedule: as time falls from t to s, a share 1 - s/t of the masks that are left."""
    counts = []
    for step in range(steps - 1):
        t, s = (1 - 0.999 * index / steps for index in (step, step + 1))
        counts.append(int(masks * (1 - s / t)))
        masks -= counts[-1]
    return [*counts, masks]


def _remask_chances(decoding: Decoding, step: int, steps: Tensor) -> tuple[Tensor, Tensor]:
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

"""Fill masked canvases around pinned anchors."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import torch

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.codec import Codec
from anchordlm.core.canvas import Anchor, Canvas, Prompt, ProposedAnchors, Rollout, canvas_lengths
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import Task
from anchordlm.denoising.filling import Filled, PinnedCanvas
from anchordlm.denoising.job import Job
from anchordlm.denoising.lengths import look_flops
from anchordlm.denoising.memo import Memo
from anchordlm.denoising.resizing import shifted, starting_length
from anchordlm.utils.errors import InputError
from anchordlm.utils.seeds import derive_seed


def denoise(
    backbone: Backbone,
    prompts: Sequence[Prompt | Task] | list[Canvas],
    decoding: Decoding | None = None,
    anchors: Sequence[Sequence[Anchor]] | None = None,
    seed: int | Sequence[int] = 0,
    *,
    batch_size: int | None = None,
    trace: bool = False,
    stop_early: bool = False,
) -> list[Rollout]:
    """Denoise a canvas for each prompt, around any anchors. A row's result doesn't depend on the other rows.

    Args:
        backbone: The frozen backbone, from `load_backbone`.
        prompts: Strings or lists of chat messages to respond to, `Hole`s to fill, or `Task`s to answer.
        decoding: The sampler's settings. By default the backbone's own.
        anchors: A list of `Anchor`s for each prompt.
        seed: One number, from which each row gets its own, or a list with one for each row.
        batch_size: The most rows that are denoised at once. By default batches are sized to memory.
        trace: Whether each rollout lists every change to its canvas.
        stop_early: Whether a row stops once all before its first end token is set. Its text is the same, and the masks
            that are left become end tokens.

    Returns:
        A `Rollout` for each prompt, in order.

    Example:
        >>> hole = Hole("She lives in", ", in the United States.", length=2)
        >>> denoise(backbone, [hole], anchors=[[Anchor(" Angeles", 1)]])[0].text
        ' Los Angeles'
    """
    batches = stream(backbone, prompts, decoding, anchors, seed, batch_size, trace, stop_early)
    done = {index: rollout for batch in batches for index, rollout in batch.items()}
    return [done[index] for index in range(len(done))]


@torch.inference_mode()
def stream(
    backbone: Backbone,
    prompts: Sequence[Prompt | Task] | list[Canvas],
    decoding: Decoding | None,
    anchors: Sequence[Sequence[Anchor]] | None,
    seed: int | Sequence[int],
    batch_size: int | None,
    trace: bool = False,
    stop_early: bool = False,
    memo: Memo | None = None,
) -> Iterator[dict[int, Rollout]]:
    """As `denoise`, but each batch's rollouts come as it finishes, by their prompts' indices.

    What `memo` holds isn't made again, and comes first.
    """
    if not isinstance(decoding, Decoding | None):
        raise InputError(f"decoding must be a Decoding, as in Decoding(steps=8), not a {type(decoding).__name__}.")
    decoding = (decoding or Decoding()).over(backbone.decoding)
    codec = backbone.codec
    canvases, lengths = _lay_out(codec, prompts, decoding.length)
    anchors = [[] for _ in prompts] if anchors is None else anchors
    seeds = _row_seeds(seed, len(prompts))
    if len(anchors) != len(prompts) or not all(isinstance(row, Sequence) for row in anchors):
        raise InputError(f"anchors must hold one list for each of the {len(prompts)} prompts; use [] for no anchor.")
    check_decoding(decoding, codec, backbone.is_decoder)
    if batch_size is not None and batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}.")

    bounds: dict[int, tuple[int, int]] = {}  # of the holes that the backbone resizes
    for row, given in enumerate(anchors):
        if isinstance(given, ProposedAnchors) and given.length and len(lengths[row]) > 1:
            canvases[row], lengths[row] = replace(canvases[row], length=given.length), [given.length]
        elif decoding.resize and len(lengths[row]) > 1:
            bounds[row] = lengths[row][0], lengths[row][-1]
            length = starting_length(codec, lengths[row], given, decoding.resize)
            canvases[row], lengths[row] = replace(canvases[row], length=length), [length]
    for canvas in canvases:
        decoding.check_steps(canvas.length)
    job = Job(backbone, decoding, batch_size, trace, stop_early, None if trace else memo)
    has_open_holes = any(len(choices) > 1 for choices in lengths)
    if decoding.snap or has_open_holes:
        for canvas, row_anchors in zip(canvases, anchors, strict=True):
            codec.pin(row_anchors, canvas.length)  # refuse bad anchors before any pass is made
    if has_open_holes:
        canvases = job.choose_lengths(canvases, lengths, anchors)
    if decoding.snap:
        anchors = job.snap(canvases, anchors)
    asked_by = defaultdict(list)
    for index, (canvas, row_anchors, row_seed) in enumerate(zip(canvases, anchors, seeds, strict=True)):
        pinned, unended = codec.pin(row_anchors, canvas.length), codec.unended(row_anchors, canvas.length)
        row_seed = row_seed if decoding.is_random else 0
        asked_by[PinnedCanvas(canvas, pinned, row_seed, unended, bounds.get(index))].append(index)

    def rollout(index: int, filled: Filled) -> Rollout:
        canvas = canvases[index]
        # The lengths of the empty canvases that were looked at, to choose among them and to snap.
        looks = [*lengths[index]] * (len(lengths[index]) > 1) + [canvas.length] * bool(decoding.snap and anchors[index])
        cut_off = [] if canvas.is_hole else codec.cut_off(anchors[index], filled.token_ids)
        placed = shifted(codec, anchors[index], canvas.length, filled.set_at) if index in bounds else anchors[index]
        return Rollout(
            codec.text(canvas, filled.token_ids, codec.unended(anchors[index], canvas.length)),
            list(filled.token_ids),
            [anchor for anchor in placed if anchor not in cut_off],
            list(filled.set_at),
            filled.passes + len(looks),
            filled.trace and list(filled.trace),
            filled.flops + look_flops(backbone, canvas, looks),
            filled.score,
            cut_off,
        )

    for batch in job.fill(list(asked_by)):
        yield {index: rollout(index, filled) for row, filled in batch.items() for index in asked_by[row]}


def _lay_out(codec: Codec, prompts: Any, length: int) -> tuple[list[Canvas], list[Sequence[int]]]:
    """Each prompt's canvas, and the lengths that it may have.

    A caller with its own rules for templates and truncation gives canvases, which are taken as they are.
    """
    if isinstance(prompts, list) and all(isinstance(prompt, Canvas) for prompt in prompts):
        return prompts, [range(canvas.length, canvas.length + 1) for canvas in prompts]
    shown = codec.prompts(prompts)
    canvas_of = {prompt: codec.canvas(prompt, length) for prompt in dict.fromkeys(shown)}
    return [canvas_of[prompt] for prompt in shown], [canvas_lengths(prompt, length) for prompt in shown]


def check_decoding(decoding: Decoding, codec: Codec, is_decoder: bool, gains_head: bool = False) -> None:
    """Refuse what this backbone can't do. With `gains_head`, it is about to be trained to predict anchor weights."""
    decoding.check_noise(codec.uniform_canvas)
    if decoding.cache and not is_decoder:
        raise InputError("A masked LM keeps no keys and values, so it has no cache. Leave decoding.cache out.")
    if decoding.order == "anchor_weights" and not (codec.predicts_weights or gains_head):
        raise InputError(
            "decoding.order=anchor_weights needs a backbone that was trained with finetune.predict_weights. On this "
            "one, use order=anchors."
        )
    if decoding.resize and codec.expand_id is None:
        raise InputError("decoding.resize is for DreamOn, and this backbone has no expand token. Leave it out.")


def _row_seeds(seed: int | Sequence[int], rows: int) -> list[int]:
    if isinstance(seed, int | Integral):
        return [derive_seed(int(seed), row) for row in range(rows)]
    if seed is None or len(seed) != rows:
        raise InputError(
            f"Got {0 if seed is None else len(seed)} seeds for {rows} prompts. Give one number, or one for each prompt."
        )
    return [int(row_seed) % 2**63 for row_seed in seed]

"""Denoise canvases around pinned anchors, making only what is neither cached nor shared with another row."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from numbers import Integral
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Any

import torch
from cachetools import FIFOCache

from anchordlm.backbones.backbone import Backbone, States
from anchordlm.backbones.codec import Codec
from anchordlm.core.canvas import Anchor, Canvas, Prompt, ProposedAnchors, Rollout, Rollouts, canvas_lengths
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import Task
from anchordlm.denoising import diffusion_of
from anchordlm.denoising.batch import uses_kv_cache
from anchordlm.denoising.diffusion import FilledCanvas, FillOptions, PinnedCanvas, Start, TopTokens
from anchordlm.denoising.dreamon import final_anchors, starting_length
from anchordlm.denoising.first_passes import (
    above_trend,
    empty,
    first_pass_flops,
    first_passes,
    snap,
    top_tokens,
    top_tokens_key,
)
from anchordlm.denoising.scheduler import Queue
from anchordlm.utils.digests import derive_seed, digest, packages_digest
from anchordlm.utils.errors import InputError
from anchordlm.utils.plugins import code_of
from anchordlm.utils.storage import read_lines, write_lines

_KEYED_BY_ROW = {"length", "steps", "block", "snap"}  # a cache key has these only through its row's canvas and blocks
_ENTRY_OVERHEAD = 250  # bytes that Python spends on a cache entry, besides its text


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
        seed: A list with a seed for each prompt, or one number from which those seeds are derived.
        batch_size: The most rows that are denoised at once. By default batches are sized to memory.
        trace: Whether each rollout lists every change to its canvas.
        stop_early: Whether to stop a reply as soon as it has an end token with no masks before it. The text is the
            same, and the remaining masks become end tokens.

    Returns:
        A list with a `Rollout` for each prompt, in order. A notebook shows it in colour.

    Raises:
        AnchorError: An anchor lies outside its canvas, overlaps another, or can't be spelled by the tokenizer.
        InputError: A prompt is too long for the context, or the backbone can't follow `decoding`.

    Examples:
        >>> hole = Hole("She lives in", ", in the United States.", length=2)
        >>> denoise(backbone, [hole], anchors=[[Anchor(" Angeles", 1)]])[0].text
        ' Los Angeles'
    """
    batches = stream(backbone, prompts, decoding, anchors, seed, batch_size, trace, stop_early)
    done = {index: rollout for batch in batches for index, rollout in batch.items()}
    return Rollouts(done[index] for index in range(len(done)))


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
    cache: "RolloutCache | None" = None,
) -> Iterator[dict[int, Rollout]]:
    """Denoise as `denoise` does, but yield rollouts as they finish, by their prompts' indices.

    The rollouts that `cache` holds aren't made again, and come first.
    """
    if not isinstance(decoding, Decoding | None):
        raise InputError(f"decoding must be a Decoding, as in Decoding(steps=8), not a {type(decoding).__name__}.")
    decoding = (decoding or Decoding()).over(backbone.decoding)
    requests = _read_requests(backbone.codec, prompts, anchors, seed, decoding.length)
    check_decoding(decoding, backbone.codec, backbone.is_decoder)
    if batch_size is not None and batch_size < 1:
        raise InputError(f"batch_size must be at least 1, not {batch_size}.")
    yield from _Job(backbone, decoding, batch_size, trace, stop_early, None if trace else cache).run(requests)


def check_decoding(decoding: Decoding, codec: Codec, is_decoder: bool, gains_head: bool = False) -> None:
    """Refuse what this backbone can't do. With `gains_head`, it is about to be trained to predict anchor weights."""
    diffusion_of(codec).check(decoding)
    if decoding.cache and not is_decoder:
        raise InputError("A masked LM keeps no keys and values, so it has no cache. Leave decoding.cache out.")
    if decoding.order == "anchor_weights" and not (codec.predicts_weights or gains_head):
        raise InputError(
            "decoding.order=anchor_weights needs a backbone that was trained with finetune.predict_weights. On this "
            "one, use order=anchors."
        )
    if decoding.resize and codec.expand_id is None:
        raise InputError("decoding.resize is for DreamOn, and this backbone has no expand token. Leave it out.")


@dataclass
class _Request:
    """One prompt on its way to a rollout. Its length and its anchors' positions may change before it is denoised."""

    canvas: Canvas
    lengths: Sequence[int]  # those that the sampler may choose among
    anchors: Sequence[Anchor]
    seed: int
    bounds: tuple[int, int] | None = None  # the shortest and the longest, for a hole that the backbone resizes

    @property
    def chooses_length(self) -> bool:
        return len(self.lengths) > 1

    def fix_length(self, length: int) -> None:
        self.canvas, self.lengths = replace(self.canvas, length=length), [length]


def _read_requests(
    codec: Codec, prompts: Any, anchors: Sequence[Sequence[Anchor]] | None, seed: int | Sequence[int], length: int
) -> list[_Request]:
    """Lay out a canvas for each prompt. A caller with its own templates and truncation gives canvases as prompts."""
    if isinstance(prompts, list) and all(isinstance(prompt, Canvas) for prompt in prompts):
        canvases, lengths = prompts, [range(canvas.length, canvas.length + 1) for canvas in prompts]
    else:
        shown = codec.prompts(prompts)
        canvas_of = {prompt: codec.canvas(prompt, length) for prompt in dict.fromkeys(shown)}
        canvases, lengths = [canvas_of[prompt] for prompt in shown], [canvas_lengths(each, length) for each in shown]
    anchors = [[] for _ in prompts] if anchors is None else anchors
    seeds = _row_seeds(seed, len(prompts))
    if len(anchors) != len(prompts) or not all(isinstance(row, Sequence) for row in anchors):
        raise InputError(f"anchors must hold one list for each of the {len(prompts)} prompts; use [] for no anchor.")
    return list(map(_Request, canvases, lengths, anchors, seeds))


def _row_seeds(seed: int | Sequence[int], rows: int) -> list[int]:
    if isinstance(seed, int | Integral):
        return [derive_seed(int(seed), row) for row in range(rows)]
    if seed is None or len(seed) != rows:
        raise InputError(
            f"Got {0 if seed is None else len(seed)} seeds for {rows} prompts. Give one number, or one for each prompt."
        )
    return [int(row_seed) % 2**63 for row_seed in seed]


@dataclass
class _Job:
    """One call of the sampler."""

    backbone: Backbone
    decoding: Decoding
    batch_size: int | None
    trace: bool
    stop_early: bool
    cache: "RolloutCache | None"

    def __post_init__(self) -> None:
        self.codec, self.diffusion = self.backbone.codec, diffusion_of(self.backbone.codec)
        self.first_passes = {} if self.backbone.first_passes is None else self.backbone.first_passes
        self.made: dict[str, Any] = {}  # the cache gets it all at the end, so that a kill leaves no half of a job there
        if self.cache:
            self.cache.follow(self.backbone)

    def run(self, requests: Sequence[_Request]) -> Iterator[dict[int, Rollout]]:
        for request in requests:
            self._take_given_length(request)
            self.decoding.check_steps(request.canvas.length)
        open_holes = [request for request in requests if request.chooses_length]
        if self.decoding.snap or open_holes:
            for request in requests:
                self.codec.pin(request.anchors, request.canvas.length)  # refuse bad anchors before any pass is made
        if open_holes:
            self._choose_lengths(open_holes)
        if self.decoding.snap:
            self._snap([request for request in requests if request.anchors])
        asked_by = defaultdict(list)
        for index, request in enumerate(requests):
            asked_by[self._pin(request)].append(index)
        for batch in self._fill(list(asked_by)):
            yield {index: self._rollout(requests[index], row, batch[row]) for row in batch for index in asked_by[row]}
        if self.cache:
            self.cache.add(self.made)

    def _take_given_length(self, request: _Request) -> None:
        """Give a hole of unknown length the one that a policy chose, or the one that DreamOn resizes it from."""
        if not request.chooses_length:
            return
        if isinstance(request.anchors, ProposedAnchors) and request.anchors.length:
            request.fix_length(request.anchors.length)
        elif self.decoding.resize:
            request.bounds = request.lengths[0], request.lengths[-1]
            request.fix_length(starting_length(self.codec, request.lengths, request.anchors, self.decoding.resize))

    def _choose_lengths(self, requests: Sequence[_Request]) -> None:
        """Give each hole the best of its lengths that holds its anchors."""
        trials = [[replace(request.canvas, length=length) for length in request.lengths] for request in requests]
        distinct = dict.fromkeys(trial for row in trials for trial in row)
        tops = {trial: top for trial in distinct if (top := self._top_tokens(empty(trial)))}
        missing, began = [trial for trial in distinct if trial not in tops], perf_counter()
        tops |= top_tokens(self.backbone, missing, self.batch_size, self.first_passes)
        self._remember({top_tokens_key(empty(trial)): tops[trial] for trial in missing}, perf_counter() - began)
        for request, row in zip(requests, trials, strict=True):
            scores = above_trend({trial.length: fmean(tops[trial].probabilities) for trial in row})
            fitting = [trial for trial in row if self.codec.fits(request.anchors, trial.length)]
            request.canvas = max(fitting, key=lambda trial: scores[trial.length])

    def _top_tokens(self, start: Start) -> TopTokens | None:
        fields = self.cache and start[0].is_hole and self._recall(top_tokens_key(start))
        return TopTokens(*fields) if fields else None

    def _snap(self, requests: Sequence[_Request]) -> None:
        radius = self.decoding.snap
        keys = [digest([request.canvas, list(request.anchors), radius]) for request in requests]
        places = list(map(self._recall, keys))
        missing, began = [row for row, known in enumerate(places) if known is None], perf_counter()
        canvases, anchors = [requests[row].canvas for row in missing], [requests[row].anchors for row in missing]
        snapped = snap(self.backbone, canvases, anchors, radius, self.batch_size, self.first_passes)
        for row, moved in zip(missing, snapped, strict=True):
            places[row] = [int(anchor.position) for anchor in moved]
        self._remember({keys[row]: places[row] for row in missing}, perf_counter() - began)
        for request, positions in zip(requests, places, strict=True):
            request.anchors = [Anchor(old.text, at) for old, at in zip(request.anchors, positions, strict=True)]

    def _pin(self, request: _Request) -> PinnedCanvas:
        canvas, anchors = request.canvas, request.anchors
        seed = request.seed if self.diffusion.is_random(self.decoding) else 0
        pinned = self.codec.pin(anchors, canvas.length)
        return PinnedCanvas(canvas, pinned, seed, self.diffusion.min_length(anchors, canvas.length), request.bounds)

    def _fill(self, rows: Sequence[PinnedCanvas]) -> Iterator[dict[PinnedCanvas, FilledCanvas]]:
        """Yield the results of these distinct rows as they finish."""
        keys = self._cache_keys(rows) if self.cache else {}
        if cached := {row: FilledCanvas(*fields) for row, key in keys.items() if (fields := self._recall(key))}:
            yield cached
        rows = [row for row in rows if row not in cached]
        shared = partial(self._shared_first_passes, Counter(row.start for row in rows))
        options = FillOptions(self.trace, self.stop_early, shared, self._top_tokens)
        for group in filter(None, ([row for row in rows if not row.bounds], [row for row in rows if row.bounds])):
            largest = [replace(row.canvas, length=row.bounds[1]) if row.bounds else row.canvas for row in group]
            queue = Queue(self.backbone, largest, self.batch_size, uses_kv_cache(self.codec, self.decoding))
            work = partial(self.diffusion.stream, self.backbone, group, decoding=self.decoding, options=options)
            made, seconds, began = dict[PinnedCanvas, FilledCanvas](), 0.0, perf_counter()
            for results in queue.run(work):
                filled = {group[index]: FilledCanvas(*fields) for index, fields in results.items()}
                made |= filled
                seconds += perf_counter() - began
                yield filled
                began = perf_counter()
            self._remember({keys[row]: made[row] for row in group if row in keys}, seconds)

    def _shared_first_passes(self, uses: Counter[Start], starts: Sequence[Start]) -> list[States] | None:
        if any(uses[start] > 1 or start in self.first_passes for start in starts):
            return first_passes(self.backbone, starts, self.first_passes)
        return None

    def _rollout(self, request: _Request, row: PinnedCanvas, filled: FilledCanvas) -> Rollout:
        codec, canvas, anchors = self.codec, request.canvas, request.anchors
        # The length of each empty canvas that took a pass, to choose a length or to snap.
        extra_passes = list(request.lengths) if request.chooses_length else []
        if self.decoding.snap and anchors:
            extra_passes.append(canvas.length)
        flops = filled.flops
        if flops is None:
            flops = first_pass_flops(self.backbone, canvas, [canvas.length] * filled.passes)
        cut_off = [] if canvas.is_hole else codec.cut_off(anchors, filled.token_ids, row.min_length)
        if request.bounds:
            anchors = final_anchors(codec, anchors, canvas.length, filled.set_at)
        return Rollout(
            codec.text(canvas, filled.token_ids, row.min_length),
            list(filled.token_ids),
            [anchor for anchor in anchors if anchor not in cut_off],
            list(filled.set_at),
            filled.passes + len(extra_passes),
            filled.trace and list(filled.trace),
            flops + first_pass_flops(self.backbone, canvas, extra_passes),
            filled.score,
            cut_off,
        ).spelled_by(codec, canvas.hole)

    def _cache_keys(self, rows: Sequence[PinnedCanvas]) -> dict[PinnedCanvas, str]:
        own_code = code_of(self.codec.diffusion) if ":" in self.codec.diffusion else None
        settings = repr((self.decoding.model_dump(exclude={*_KEYED_BY_ROW, "tries"}), self.stop_early, own_code))
        return {row: digest([row, self.diffusion.cache_key(row, self.decoding), settings]) for row in rows}

    def _remember(self, values: Mapping[str, Any], seconds: float) -> None:
        """Note values for the cache, each with its share of the seconds that they took."""
        self.made |= {key: (value, seconds / len(values)) for key, value in values.items()}

    def _recall(self, key: str) -> Any:
        if not self.cache or not (entry := self.cache.get(key)):
            return None
        value, seconds = entry
        self.cache.seconds_saved += seconds
        return value


class RolloutCache:
    """Rollouts that were made before, keyed by all that they depend on. The oldest go first once it is full.

    Values are kept as JSON, which is compact.
    """

    def __init__(self, max_bytes: int = 2**26) -> None:
        self.entries: FIFOCache[str, str] = FIFOCache(max_bytes, getsizeof=_entry_bytes)
        self.seconds_saved = 0.0  # what the rollouts that it has served took when they were made
        self.journal: Path | None = None
        self._weights: Any = None

    def follow(self, backbone: Backbone) -> None:
        """Forget everything if the backbone's weights have changed.

        torch counts each tensor's updates, but not those of a fused optimizer, so a few values are compared too.
        """
        model = backbone.model
        updates = sum(weight._version for weight in model.parameters() if not weight.is_inference())
        by_device = defaultdict(list)  # a model may be spread over several, and each is read once
        for weight in model.parameters():
            stored = getattr(weight, "qdata", weight.data)  # torchao keeps its 8 bits there
            by_device[weight.device].append(stored.flatten()[:4].float())
        values = [torch.cat(parts).tolist() for parts in by_device.values()]
        weights = id(model), backbone.dtype, backbone.device, updates, values
        if self._weights not in (None, weights):
            self.entries.clear()
            self.journal = None
        self._weights = weights

    def keep_in(self, journal: Path) -> None:
        """Read what a stopped run left in this file, and write new entries to it.

        Rounding depends a little on which rows share a batch, so a run resumes exactly only if it skips the same rows.
        The file's name gets the digest of the sampler's code, so that what other code made is never read.
        """
        journal = journal.with_stem(f"{journal.stem}-{sampler_code()}")
        if journal.exists():
            for entries in read_lines(journal):
                self._insert(entries)
        self.journal = journal
        write_lines(journal, [dict(self.entries)])  # this drops any line that a kill cut short

    def get(self, key: str) -> Any:
        return json.loads(self.entries.get(key, "null"))

    def add(self, values: Mapping[str, Any]) -> None:
        entries = {key: json.dumps(value, separators=(",", ":")) for key, value in values.items()}
        self._insert(entries)
        if self.journal and entries:
            with self.journal.open("a", encoding="utf-8") as lines:
                lines.write(json.dumps(entries) + "\n")
            if self.journal.stat().st_size > 2 * self.entries.maxsize:
                write_lines(self.journal, [dict(self.entries)])

    def _insert(self, entries: Mapping[str, str]) -> None:
        for key, text in entries.items():
            if key not in self.entries and _entry_bytes(text) <= self.entries.maxsize:
                self.entries[key] = text


def _entry_bytes(text: str) -> int:
    return _ENTRY_OVERHEAD + len(text)


def sampler_code() -> str:
    """Return the digest of all code that a rollout depends on, ours and the libraries'."""
    ours = packages_digest("anchordlm.utils", "anchordlm.core", "anchordlm.backbones", "anchordlm.denoising")
    return digest([ours, *map(version, ("torch", "transformers", "tokenizers", "peft"))])

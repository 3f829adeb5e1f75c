"""One call of the sampler. It makes only what is neither remembered nor shared with another row."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.gemma import GemmaBackbone
from anchordlm.core.canvas import Anchor, Canvas
from anchordlm.core.decoding import Decoding
from anchordlm.denoising import placement
from anchordlm.denoising.batching import in_batches
from anchordlm.denoising.filling import Filled, Filling, PinnedCanvas, remembers
from anchordlm.denoising.first_passes import first_states
from anchordlm.denoising.lengths import above_trend, confidence_key, mean_confidences
from anchordlm.denoising.memo import Memo
from anchordlm.denoising.resizing import Resizing
from anchordlm.denoising.uniform import UniformFilling
from anchordlm.utils.digests import digest

_IN_THE_PLAN = {"length", "steps", "block", "snap"}  # these count only through a row's canvas, pins and blocks


class Job:
    def __init__(
        self,
        backbone: Backbone,
        decoding: Decoding,
        batch_size: int | None,
        trace: bool,
        stop_early: bool,
        memo: Memo | None,
    ) -> None:
        self.backbone, self.decoding, self.batch_size = backbone, decoding, batch_size
        self.trace, self.stop_early, self.memo = trace, stop_early, memo
        self.first_passes = {} if backbone.first_passes is None else backbone.first_passes
        self.settings = repr((decoding.model_dump(exclude=_IN_THE_PLAN), stop_early))
        self.made: dict[str, Any] = {}  # the memo gets it all at the end, so that a kill leaves no half of a job there
        if memo:
            memo.follow(backbone)

    def choose_lengths(
        self, canvases: Sequence[Canvas], lengths: Sequence[Sequence[int]], anchors: Sequence[Sequence[Anchor]]
    ) -> list[Canvas]:
        """Each canvas at the best of its `lengths` that holds its anchors."""
        trials = [
            [replace(canvas, length=length) for length in choices] if len(choices) > 1 else []
            for canvas, choices in zip(canvases, lengths, strict=True)
        ]
        keys = {trial: confidence_key(trial) for row in trials for trial in row}
        seen = {trial: self._recall(key) for trial, key in keys.items()}
        missing, start = [trial for trial, known in seen.items() if known is None], perf_counter()
        seen |= mean_confidences(self.backbone, missing, self.batch_size, self.first_passes)
        self.made |= {keys[trial]: (seen[trial], (perf_counter() - start) / len(missing)) for trial in missing}
        chosen, codec = list(canvases), self.backbone.codec
        for row in (row for row, row_trials in enumerate(trials) if row_trials):
            scores = above_trend({trial.length: seen[trial] for trial in trials[row]})
            fitting = [trial for trial in trials[row] if codec.fits(anchors[row], trial.length)]
            chosen[row] = max(fitting, key=lambda trial: scores[trial.length])
        return chosen

    def snap(self, canvases: Sequence[Canvas], anchors: Sequence[Sequence[Anchor]]) -> list[list[Anchor]]:
        radius = self.decoding.snap
        keys = [digest([canvas, list(row), radius]) for canvas, row in zip(canvases, anchors, strict=True)]
        places: list[Any] = [self._recall(key) if row else [] for key, row in zip(keys, anchors, strict=True)]
        missing, start = [row for row, known in enumerate(places) if known is None], perf_counter()
        given = [canvases[row] for row in missing], [anchors[row] for row in missing]
        moved = placement.snap(self.backbone, *given, radius, self.batch_size, self.first_passes)
        seconds = (perf_counter() - start) / max(1, len(missing))
        for row, row_anchors in zip(missing, moved, strict=True):
            places[row] = [int(anchor.position) for anchor in row_anchors]
            self.made[keys[row]] = places[row], seconds
        return [
            [Anchor(anchor.text, place) for anchor, place in zip(*row, strict=True)]
            for row in zip(anchors, places, strict=True)
        ]

    def fill(self, rows: Sequence[PinnedCanvas]) -> Iterator[dict[PinnedCanvas, Filled]]:
        """Batch by batch. The rows are distinct."""
        keys = {row: self._key(row) for row in rows} if self.memo else {}
        if known := {row: Filled(*fields) for row, key in keys.items() if (fields := self._recall(key))}:
            yield known
        rows = [row for row in rows if row not in known]
        starts, has_cache = Counter(row[:2] for row in rows), remembers(self.backbone, self.decoding)

        def filling(batch: list[PinnedCanvas]) -> Filling | UniformFilling | Resizing:
            if isinstance(self.backbone, GemmaBackbone):
                return UniformFilling(self.backbone, batch, self.decoding, self.trace)
            if batch[0].bounds:
                return Resizing(self.backbone, batch, self.decoding, self.trace)
            # With a cache, the first pass must also leave its keys and values there.
            masked, first = [row[:2] for row in batch if None in row.pinned], None
            if not has_cache and any(starts[start] > 1 or start in self.first_passes for start in masked):
                states = dict(zip(masked, first_states(self.backbone, masked, self.first_passes), strict=True))
                first = [states.get(row[:2], states[masked[0]][:0]) for row in batch]
            return Filling(self.backbone, batch, self.decoding, self.trace, self.stop_early, first)

        def work(group: list[PinnedCanvas], indices: list[int]) -> dict[PinnedCanvas, Filled]:
            batch, began = [group[index] for index in indices], perf_counter()
            filled = dict(zip(batch, filling(batch).run(), strict=True))
            seconds = (perf_counter() - began) / len(batch)
            self.made |= {keys[row]: (filled[row], seconds) for row in batch if keys}
            return filled

        for group in ([row for row in rows if not row.bounds], [row for row in rows if row.bounds]):
            largest = [replace(row.canvas, length=row.bounds[1]) if row.bounds else row.canvas for row in group]
            for _, filled in in_batches(self.backbone, largest, partial(work, group), self.batch_size, has_cache):
                yield filled
        if self.memo:
            self.memo.add(self.made)

    def _key(self, row: PinnedCanvas) -> str:
        """More steps than a short hole can use make the same rollout."""
        if self.backbone.codec.uniform_canvas or row.bounds:
            return digest([row, self.decoding.steps, self.settings])
        blocks = row.plan(self.decoding, self.backbone.codec)
        if not (self.decoding.remask or self.decoding.eos_penalty) and self.decoding.schedule != "adaptive":
            blocks = [block._replace(steps=0) for block in blocks]
        return digest([row, blocks, self.settings])

    def _recall(self, key: str) -> Any:
        if not self.memo or not (entry := self.memo.get(key)):
            return None
        self.memo.seconds_saved += entry[1]
        return entry[0]

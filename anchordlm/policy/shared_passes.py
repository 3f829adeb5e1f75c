"""The backbone's passes for a scorer's menus, made for several prompts at once so that the batches are full."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from statistics import fmean
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from anchordlm.backbones.backbone import Backbone
from anchordlm.core.canvas import Canvas, Prompt, Rollout
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import with_hole_length
from anchordlm.denoising.diffusion import Start, TopTokens
from anchordlm.denoising.first_passes import FirstPasses, above_trend, empty, first_states, top_tokens_key
from anchordlm.denoising.sampler import RolloutCache, denoise
from anchordlm.denoising.scheduler import in_batches
from anchordlm.utils.digests import derive_seed

_LEAST_LOG_PROB = -50.0  # in place of -inf, which would make the entropy NaN
_TOP_TOKENS = 3  # tokens that are kept for each position


class ForwardStats(NamedTuple):
    """What one forward pass of the backbone gives at each position of a canvas."""

    tokens: Tensor  # [position, rank]: the likeliest tokens
    probabilities: Tensor  # [position, rank]: their probabilities
    entropy: Tensor
    states: Tensor  # the hidden states that the vocabulary head reads

    @property
    def top(self) -> TopTokens:
        return TopTokens(self.tokens[:, 0].tolist(), self.probabilities[:, 0].tolist())


def best_length(confidences: Mapping[int, float]) -> int:
    scores = above_trend(confidences)
    return max(scores, key=scores.__getitem__)


class SharedPasses:
    """Makes and keeps the passes of some prompts, which must all be added first.

    Every prompt's menu has the same sources. So when one needs its empty canvases or its draft, all get theirs.
    """

    def __init__(self, backbone: Backbone, cache: RolloutCache | None = None) -> None:
        self.backbone, self.cache = backbone, cache
        self.empty_states: FirstPasses = {}
        self._empty: dict[Prompt, list[Start]] = {}
        self._stats: dict[Start, ForwardStats] = {}
        self._drafts: dict[str, dict[Prompt, Rollout]] = {}

    def add_prompt(self, prompt: Prompt, canvases: Sequence[Canvas]) -> None:
        """Add a prompt, with its canvas at each length that it may have."""
        self._empty[prompt] = list(map(empty, canvases))

    @cached_property
    def confidences(self) -> dict[Prompt, dict[int, float]]:
        """Each prompt's mean top probability on the empty canvas, by length."""
        starts = [start for row in self._empty.values() for start in row]
        self._run(starts, self.empty_states)
        means = {start[0]: fmean(self._stats[start].top.probabilities) for start in starts}
        return {prompt: {canvas.length: means[canvas] for canvas, _ in row} for prompt, row in self._empty.items()}

    def stats(self, starts: Sequence[Start]) -> list[ForwardStats]:
        """Return what a pass over each start gives. No pass is made twice."""
        _ = self.confidences  # the empty canvases go first, since their states are kept
        self._run(starts, None)
        return [self._stats[start] for start in starts]

    def drafts(self, decoding: Decoding) -> dict[Prompt, Rollout]:
        """Return each prompt's answer with no anchor. They share one seed, so none depends on the other prompts."""
        if (key := decoding.model_dump_json()) not in self._drafts:
            prompts = [with_hole_length(prompt, best_length(each)) for prompt, each in self.confidences.items()]
            seeds = [derive_seed(0, 0)] * len(prompts)
            rollouts = denoise(self.backbone, prompts, decoding, seed=seeds, stop_early=True)
            self._drafts[key] = dict(zip(self.confidences, rollouts, strict=True))
        return self._drafts[key]

    def _run(self, starts: Sequence[Start], kept: FirstPasses | None) -> None:
        """Make the passes that are missing. A hole's top tokens are cached, for the sampler's first step."""
        new, began = [start for start in dict.fromkeys(starts) if start not in self._stats], perf_counter()

        def work(indices: list[int]) -> dict[Start, ForwardStats]:
            batch = [new[index] for index in indices]
            return dict(zip(batch, self._summarise(batch, first_states(self.backbone, batch, kept)), strict=True))

        for _, stats in in_batches(self.backbone, [canvas for canvas, _ in new], work, None):
            self._stats |= stats
        if self.cache and (holes := [start for start in new if start[0].is_hole]):
            seconds = (perf_counter() - began) / len(new)
            self.cache.add({top_tokens_key(start): (self._stats[start].top, seconds) for start in holes})

    def _summarise(self, starts: Sequence[Start], by_start: list[Tensor]) -> list[ForwardStats]:
        states = torch.cat(by_start)
        in_hole = [canvas.is_hole for canvas, _ in starts for _ in range(canvas.length)]
        parts = []
        for logits in self.backbone.predictions(states, torch.tensor(in_hole, device=states.device)):
            probabilities = logits.softmax(-1)
            top = probabilities.topk(_TOP_TOKENS)
            # topk orders a tie as it likes, and bfloat16 has many. The first token must be the sampler's.
            first = logits.argmax(-1, keepdim=True)
            tokens = torch.cat([first, top.indices.where(top.indices != first, top.indices[:, :1])[:, 1:]], 1)
            # A token's log-probability is the top one's, less its logit's distance from the top one's.
            distances = logits.sub_(logits.gather(1, first)).clamp_(min=_LEAST_LOG_PROB)
            parts.append((tokens, top.values, -top.values[:, 0].log() - distances.mul_(probabilities).sum(-1)))
        columns = (*map(torch.cat, zip(*parts, strict=True)), states.float())
        by_canvas = (column.cpu().split(list(map(len, by_start))) for column in columns)
        return [ForwardStats(*fields) for fields in zip(*by_canvas, strict=True)]

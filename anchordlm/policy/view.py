"""What a source of candidates may ask about a prompt. Every pass that it asks for counts in the policy's cost."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from anchordlm.backbones.backbone import Backbone
from anchordlm.core.canvas import Anchor, Canvas, Prompt, Rollout, canvas_lengths
from anchordlm.core.constraints import Constraint
from anchordlm.core.decoding import Decoding
from anchordlm.core.limits import AnchorLimits
from anchordlm.core.task import with_length
from anchordlm.denoising.batching import in_batches
from anchordlm.denoising.first_passes import FirstPasses, Start, first_states
from anchordlm.denoising.lengths import above_trend, confidence_key
from anchordlm.denoising.memo import Memo
from anchordlm.denoising.placement import Look, first_look
from anchordlm.denoising.sampler import denoise
from anchordlm.policy.beam_search import Guesses

_LEAST_LOG_PROB = -50.0  # in place of -inf, which would make the entropy NaN
_RANKS = 3  # tokens that are kept for each position


@dataclass(frozen=True)
class Candidate:
    """One choice on a scorer's menu.

    `length` is for a hole of unknown length, and is by default the one that the sampler would choose. `log_prob` is
    the source's own opinion, if it has one, and the scorer reads it.
    """

    anchors: Sequence[Anchor] = ()
    length: int | None = None
    log_prob: float | None = None


class TemplateCandidate(Candidate):
    """A user wrote it, so the limits on what a policy may propose don't apply."""


class Glance(NamedTuple):
    """One pass over a canvas, by position."""

    tokens: Tensor  # [position, rank]: the likeliest
    probabilities: Tensor  # theirs
    entropy: Tensor
    states: Tensor  # what the backbone's head takes


class PromptView:
    """It holds no reference and no tests, so a source can't read them.

    Attributes:
        prompt: What the backbone is shown.
        constraints: Those that the task states.
        lengths: The numbers of tokens that may be filled. There are several only for a hole of unknown length.
        limits: How many anchors a candidate may have, and how long each may be.
        codec: The backbone's, with `encode` and `decode`.
        guesses: The causal LM's, if the policy has one and the prompt is a hole.
    """

    def __init__(
        self,
        backbone: Backbone,
        prompt: Prompt,
        constraints: Sequence[Constraint],
        decoding: Decoding,
        limits: AnchorLimits,
        guesses: Guesses | None,
        memo: Memo | None = None,
    ) -> None:
        self.prompt, self.constraints, self.limits, self.codec = prompt, constraints, limits, backbone.codec
        self.lengths = canvas_lengths(prompt, decoding.length)
        self.guesses, self.flops, self.passes = guesses, guesses.flops if guesses else 0, 0
        self._backbone, self._decoding, self._memo = backbone, decoding, memo
        self._longest = backbone.codec.canvas(prompt, decoding.length)
        self._states: FirstPasses = {}
        self._glances: dict[Start, Glance] = {}
        self._looks: dict[Canvas, list[Look]] = defaultdict(list)

    @cached_property
    def confidences(self) -> dict[int, float]:
        """By length: the mean top probability on the empty canvas. The sampler finds them in the memo."""
        start = perf_counter()
        glances = self.glances([Candidate(length=length) for length in self.lengths])
        means = {len(glance.tokens): glance.probabilities[:, 0].mean().item() for glance in glances}
        if self._memo and len(means) > 1:
            seconds = (perf_counter() - start) / len(means)
            self._memo.add({confidence_key(self._canvas(length)): (mean, seconds) for length, mean in means.items()})
        return means

    @cached_property
    def length(self) -> int:
        """The one that the sampler would choose."""
        scores = above_trend(self.confidences)
        return max(scores, key=scores.__getitem__)

    def glances(self, candidates: Sequence[Candidate]) -> list[Glance]:
        """A pass over each candidate's canvas, with its anchors pinned. None is made twice."""
        canvases = [self._canvas(candidate.length) for candidate in candidates]
        starts = [
            (canvas, self.codec.pin(candidate.anchors, canvas.length))
            for canvas, candidate in zip(canvases, candidates, strict=True)
        ]
        new = [start for start in dict.fromkeys(starts) if start not in self._glances]

        def work(indices: list[int]) -> list[Tensor]:
            return first_states(self._backbone, [new[index] for index in indices], self._states)

        for indices, batch in in_batches(self._backbone, [canvas for canvas, _ in new], work, None):
            for index, glance in zip(indices, self._read(batch), strict=True):
                canvas, self._glances[new[index]] = new[index][0], glance
                self.flops += self._backbone.cost.forward(canvas.size, canvas.size, canvas.length)
                self.passes += 1
        return [self._glances[start] for start in starts]

    def look(self, span: list[int], length: int | None = None) -> Look:
        """The log-probabilities of the span's tokens, at every position of the empty canvas."""
        self.glances([Candidate(length=length)])
        canvas = self._canvas(length)
        looks = self._looks[canvas]
        for look in looks:
            if look.columns.keys() >= set(span):
                return look
        looks.append(first_look(self._backbone, [canvas], [[span]], None, self._states)[canvas])
        return looks[-1]

    def places(self, text: str, count: int = 1) -> list[Anchor]:
        """The text at the places where the backbone finds it likeliest."""
        if not (ids := self.codec.encode(text)):
            return []
        table = self.look(ids).of(ids)
        chances = {place: table.diagonal(-place).sum().item() for place in range(len(table) - len(ids) + 1)}
        return [Anchor(text, place) for place in sorted(chances, key=lambda place: -chances[place])[:count]]

    def draft(self, steps: int | None = None) -> Rollout:
        """The backbone's answer with no anchor, at temperature 0."""
        changes = {"steps": steps or self._decoding.steps, "temperature": 0.0}
        prompts, decoding = [with_length(self.prompt, self.length)], self._decoding.model_copy(update=changes)
        (rollout,) = denoise(self._backbone, prompts, decoding, stop_early=True)
        self.flops, self.passes = self.flops + rollout.flops, self.passes + rollout.forward_passes
        return rollout

    def _canvas(self, length: int | None) -> Canvas:
        return replace(self._longest, length=length or self.length)

    def _read(self, batch: Sequence[Tensor]) -> list[Glance]:
        states = torch.cat(list(batch))
        holes = torch.full((len(states),), self._longest.is_hole, device=states.device)
        parts = []
        for logits in self._backbone.predictions(states, holes):
            log_probs = logits.log_softmax(-1).clamp_(min=_LEAST_LOG_PROB)
            top = log_probs.topk(_RANKS)
            parts.append((top.indices, top.values.exp(), -log_probs.exp().mul_(log_probs).sum(-1)))
        columns = (*map(torch.cat, zip(*parts, strict=True)), self._backbone.without_weights(states).float())
        sizes = list(map(len, batch))
        return [Glance(*fields) for fields in zip(*(column.cpu().split(sizes) for column in columns), strict=True)]

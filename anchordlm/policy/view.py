"""What a source of candidates may ask about a prompt. Every pass that it asks for counts in the policy's cost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from anchordlm.backbones.backbone import Backbone
from anchordlm.core.canvas import Anchor, Canvas, Hole, Prompt, Rollout, canvas_lengths
from anchordlm.core.constraints import Constraint
from anchordlm.core.decoding import Decoding
from anchordlm.core.limits import AnchorLimits
from anchordlm.core.task import with_length
from anchordlm.denoising.batching import in_batches
from anchordlm.denoising.first_passes import FirstPasses, Start, first_states
from anchordlm.denoising.lengths import above_trend
from anchordlm.denoising.placement import Look, first_look
from anchordlm.denoising.sampler import denoise
from anchordlm.policy.beam_search import Guesses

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
    """

    def __init__(
        self,
        backbone: Backbone,
        prompt: Prompt,
        constraints: Sequence[Constraint],
        decoding: Decoding,
        limits: AnchorLimits,
        guesser: Callable[[Hole], Guesses] | None,
    ) -> None:
        self.prompt, self.constraints, self.limits, self.codec = prompt, constraints, limits, backbone.codec
        self.lengths = canvas_lengths(prompt, decoding.length)
        self.flops = self.passes = 0
        self._backbone, self._decoding, self._guesser = backbone, decoding, guesser
        self._longest = backbone.codec.canvas(prompt, decoding.length)
        self._states: FirstPasses = {}
        self._glances: dict[Start, Glance] = {}

    @cached_property
    def confidences(self) -> dict[int, float]:
        """By length: the mean top probability on the empty canvas."""
        glances = self.glances([Candidate(length=length) for length in self.lengths])
        return {len(glance.tokens): glance.probabilities[:, 0].mean().item() for glance in glances}

    @cached_property
    def length(self) -> int:
        """The one that the sampler would choose."""
        scores = above_trend(self.confidences)
        return max(scores, key=scores.__getitem__)

    @cached_property
    def guesses(self) -> Guesses | None:
        """The causal LM's, if the policy has one and the prompt is a hole."""
        if not (self._guesser and isinstance(self.prompt, Hole)):
            return None
        guesses = self._guesser(replace(self.prompt, length=(self.lengths[0], self.lengths[-1])))
        self.flops += guesses.flops
        return guesses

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
            for index, states in zip(indices, batch, strict=True):
                canvas = new[index][0]
                self._glances[new[index]] = self._glance(states, canvas.is_hole)
                self.flops += self._backbone.cost.forward(canvas.size, canvas.size, canvas.length)
                self.passes += 1
        return [self._glances[start] for start in starts]

    def look(self, spans: Sequence[list[int]], length: int | None = None) -> Look:
        """The log-probabilities of these spans' tokens, at every position of the empty canvas."""
        self.glances([Candidate(length=length)])
        canvas = self._canvas(length)
        return first_look(self._backbone, [canvas], [spans], None, self._states)[canvas]

    def places(self, text: str, count: int = 1) -> list[Anchor]:
        """The text at the places where the backbone finds it likeliest."""
        if not (ids := self.codec.encode(text)):
            return []
        table = self.look([ids]).of(ids)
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

    def _glance(self, states: Tensor, is_hole: bool) -> Glance:
        holes = torch.full((len(states),), is_hole, device=states.device)
        parts = []
        for logits in self._backbone.predictions(states, holes):
            top = (probabilities := logits.softmax(-1)).topk(_RANKS)
            parts.append((top.indices, top.values, torch.special.entr(probabilities).sum(-1)))
        tokens, top_values, entropy = (torch.cat(column).cpu() for column in zip(*parts, strict=True))
        return Glance(tokens, top_values, entropy, states.float().cpu())

"""The composer: a policy that places what a task's constraints require, one anchor after another."""

import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_model, save_model
from torch import Tensor, nn

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.codec import Codec
from anchordlm.core.canvas import Anchor, Prompt
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import Task, name_task_in_errors
from anchordlm.policy.base import Context
from anchordlm.policy.card import PolicyCard
from anchordlm.policy.choices import Sampler, Samples, SamplingPolicy
from anchordlm.policy.layout_features import FEATURES, MEASURED, Query, features, read
from anchordlm.policy.layouts import Brief, Layout
from anchordlm.policy.proposals import Proposal, Proposer, write_anchors
from anchordlm.policy.settings import PolicySettings
from anchordlm.utils import distributed
from anchordlm.utils.errors import InputError

_WEIGHTS = "composer.safetensors"
_ALWAYS = 1000  # a weight that outvotes all others
_LIKELIEST = {"form_log_prob": 1.0, "gap_log_prob": 1.0, "end_log_prob": 1.0}
_ORDERS = {"listed": {"listed_next": _ALWAYS}, "likeliest": {"item_log_prob": 1}, "earliest": {"earliness": 2}}
_GAPS = {"0": (0,), "1": (1,), "2": (2,), "near": (0, 1, 2), "any": ()}  # the likeliest of these is taken
# The gaps before the first anchor, between two anchors, and after the last.
_SPACINGS = (*product(["1"], ["1", "2", "near"], ["0", "any"]), ("any", "any", "any"))
_START = {"earliness": 1, "item_log_prob": 0.3, "form_log_prob": 0.7, "gap_log_prob": 0.7, "end_log_prob": 0.5}


def _rule(order: str, *spacing: str) -> dict[str, float]:
    stages = zip(("first", "inner", "last"), spacing, strict=True)
    gaps = {f"{stage}_gap_{gap}": _ALWAYS for stage, name in stages for gap in _GAPS[name]}
    return {**_LIKELIEST, **_ORDERS[order], **gaps}


_FAMILY = [(order, *spacing) for order in _ORDERS for spacing in _SPACINGS]
_FAMILY += [("earliest", first, "near", "any") for first in ("0", "2")]
# Each fixed rule takes the move with the highest weighted sum of these features.
RULES = {"_".join(names): _rule(*names) for names in _FAMILY} | {"start": _START}


def _vector(weights: Mapping[str, float]) -> Tensor:
    return torch.tensor([float(weights.get(name, 0)) for name in FEATURES])


class Composer(nn.Module):
    """The composer's network. A move's logit is a fixed rule's score, plus a learned linear term that starts at 0."""

    start: Tensor  # the rule's weights
    scales: Tensor  # they make a step of each learned weight move the logits about as far

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("start", _vector(_START))
        self.register_buffer("scales", 1 - 0.7 * _vector(dict.fromkeys(MEASURED, 1)))
        self.learned = nn.Parameter(torch.zeros(len(FEATURES)))

    @property
    def weights(self) -> Tensor:
        return self.start + self.scales * self.learned

    def forward(self, moves: Tensor) -> Tensor:
        return moves.to(self.start.device) @ self.weights


@dataclass
class _Walk:
    """One proposal on its way, with what it has cost so far."""

    layout: Layout
    flops: int = 0
    passes: int = 0
    guards: dict[int, int] = field(default_factory=dict)

    def proposal(self) -> Proposal:
        layout, brief = self.layout, self.layout.brief
        anchors = layout.guarded(self.guards)
        if anchors and not brief.canvas.is_hole:  # counted from the end, so that the reply can't end before it
            anchors[-1] = Anchor(anchors[-1].text, brief.codec.end(anchors[-1], 0) - 1 - brief.canvas.length)
        text, length = write_anchors(anchors), layout.length if layout.placed and len(brief.lengths) > 1 else None
        text = f"{length} tokens, {text}" if length else text
        if not brief.codec.fits(anchors, length or brief.canvas.length):
            return Proposal(text, invalid="malformed", flops=self.flops, passes=self.passes)
        return Proposal(text, tuple(anchors), None, self.flops, self.passes, length=length)


Choose = Callable[[int, Tensor], int]  # given a walk's index and its moves' features, returns the index of a move


def _compose(context: Context, briefs: Sequence[Brief], choose: Choose, is_shared: bool = False) -> list[Proposal]:
    """Lay out each brief, with one pass for each anchor. With `is_shared`, every process must call it."""
    walks = [_Walk(Layout(brief)) for brief in briefs]
    priors: dict[Brief, dict[int, float]] = defaultdict(dict)
    answer = partial(read, context.backbone, context.cache)
    while going := {index: walk for index, walk in enumerate(walks) if walk.layout.moves}:
        queries = {layout: Query.of(layout) for layout in dict.fromkeys(walk.layout for walk in going.values())}
        distinct = list(dict.fromkeys(queries.values()))
        readings = dict(
            zip(distinct, distributed.share_out(answer, distinct) if is_shared else answer(distinct), strict=True)
        )
        rows = {
            layout: features(layout, query, readings[query], priors[layout.brief]) for layout, query in queries.items()
        }
        for index, walk in going.items():
            layout = walk.layout
            walk.flops += queries[layout].flops(context.backbone)
            walk.passes += 1
            walk.guards = dict(readings[queries[layout]].guards)
            walk.layout = layout.after(layout.moves[choose(index, rows[layout])])
    return [walk.proposal() for walk in walks]


def _unstated(given: Prompt | Task) -> Prompt | Task:
    """Leave the constraints out of a task's prompt. A backbone that reads a list of words predicts that list again."""
    return replace(given, constraints=()) if isinstance(given, Task) else given


class ComposerPolicy(SamplingPolicy):
    """A policy that pins a task's required words, phrases or JSON keys from left to right.

    Before each anchor the backbone reads the canvas with the earlier ones on it. The policy then chooses what comes
    next, in which form, and after how many masks. Its last choice is where the text ends.
    """

    network: Composer

    @classmethod
    def check(cls, settings: PolicySettings, tasks: Sequence[Task], codec: Codec, length: int) -> None:
        briefs = []
        for task in tasks:
            with name_task_in_errors(task):
                prompt = codec.prompt(task)
                briefs.append(Brief.of(codec, prompt, task.constraints, length, settings.limits, settings.composer))
            keys, limit = len(briefs[-1].items), settings.max_anchors
            if briefs[-1].is_json and keys >= limit:
                raise InputError(
                    f"Task {task.task_id} asks for {keys} JSON keys, which take {keys + 1} anchors, and "
                    f"policy.max_anchors is {limit}. Raise it."
                )
        if not any(brief.items for brief in briefs):
            raise InputError(
                "A composer pins what the tasks' constraints require, and no task has one such as 'use phrase dog' or "
                "'use json_keys name, age'. Add some, or use another policy.kind."
            )

    @classmethod
    def new(cls, settings: PolicySettings, backbone: Backbone, decoding: Decoding) -> Self:
        policy = cls(PolicyCard.new(settings, backbone, decoding))
        policy.network = Composer()
        return policy

    @classmethod
    def load(cls, folder: Path, card: PolicyCard, device: torch.device, trainable: bool) -> Self:
        policy = cls(card)
        policy.network = Composer()
        load_model(policy.network, folder / _WEIGHTS)
        return policy

    def write_weights(self, folder: Path) -> None:
        save_model(self.network, str(folder / _WEIGHTS))

    def greedy_proposals(self, context: Context, prompts: Sequence[Prompt | Task]) -> list[Proposal]:
        return self._greedy(context, self.network, prompts)

    def proposer(self, context: Context, tasks: Sequence[Task]) -> Proposer:
        return partial(self.greedy_proposals, context)

    def rule_proposers(self, context: Context, tasks: Sequence[Task]) -> dict[str, Proposer]:
        return {
            name: partial(self._greedy, context, partial(torch.matmul, other=_vector(rule)))
            for name, rule in RULES.items()
        }

    @torch.no_grad()
    def _greedy(
        self, context: Context, score: Callable[[Tensor], Tensor], prompts: Sequence[Prompt | Task]
    ) -> list[Proposal]:
        return _compose(context, self._briefs(context, prompts), lambda _, moves: int(score(moves).argmax()))

    def sampler(self, context: Context, tasks: Sequence[Task]) -> Sampler:
        """A proposal's log-probability is the sum over its moves, and so are its KL divergence and its entropy."""
        start = self.network.weights.detach().cpu()

        def sample(batch: Sequence[Task], group_size: int, temperature: float, rng: random.Random) -> Samples:
            briefs = [brief for brief in self._briefs(context, batch) for _ in range(group_size)]
            sums = [self.network.learned.sum() * 0 + torch.zeros(3, device=self.network.start.device) for _ in briefs]

            def choose(index: int, moves: Tensor) -> int:
                log_probs = (self.network(moves) / temperature).log_softmax(0)
                at_start, chances = (moves @ start / temperature).log_softmax(0).to(log_probs.device), log_probs.exp()
                (pick,) = rng.choices(range(len(moves)), chances.tolist())
                sums[index] = sums[index] + torch.stack(
                    [log_probs[pick], chances @ (log_probs - at_start), -chances @ log_probs]
                )
                return pick

            proposals = _compose(context, briefs, choose, is_shared=True)
            log_probs, kl, entropy = torch.stack(sums).unbind(1)
            return Samples(proposals, log_probs.view(len(batch), group_size), kl.mean(), entropy.mean().item())

        return sample

    def _briefs(self, context: Context, prompts: Sequence[Prompt | Task]) -> list[Brief]:
        assert self.card.composer is not None
        codec, length = context.backbone.codec, context.decoding.over(self.decoding).length
        return [
            Brief.of(
                codec,
                shown,
                given.constraints if isinstance(given, Task) else (),
                length,
                context.limits,
                self.card.composer,
            )
            for given, shown in zip(prompts, codec.prompts([_unstated(each) for each in prompts]), strict=True)
        ]

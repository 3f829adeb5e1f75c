"""The composer: a policy that places what a task's constraints require, one anchor after another."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple, Self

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
from anchordlm.policy.layout_features import (
    FEATURES,
    LOG_PROBS,
    OUTLOOK,
    STAGES,
    Query,
    Reading,
    features,
    outlook,
    read,
)
from anchordlm.policy.layouts import Brief, Layout
from anchordlm.policy.proposals import Proposal, Proposer, write_anchors
from anchordlm.policy.settings import PolicySettings
from anchordlm.utils import distributed
from anchordlm.utils.errors import InputError

_WEIGHTS = "composer.safetensors"
_CANDIDATES = 4  # the moves that get a pass each, before one of them is chosen
_ALWAYS = 1000  # a weight that outvotes all others
_LIKELIEST = {"form_log_prob": 1.0, "gap_log_prob": 1.0, "end_log_prob": 1.0}
_ORDERS = {"listed": {"listed_next": _ALWAYS}, "likeliest": {"item_log_prob": 1}, "earliest": {"earliness": 2}}
_GAPS = {"0": (0,), "1": (1,), "2": (2,), "near": (0, 1, 2), "any": ()}  # the likeliest of these is taken
# The gaps before the first anchor, between two anchors, and after the last.
_SPACINGS = (("1", "1", "0"), *product(["1"], ["2", "near"], ["0", "any"]), ("any", "any", "any"))
# A new composer's weights. With no hint of the usual gaps, its candidates would too seldom hold a good one.
_START = {"earliness": 1, "form_log_prob": 0.7, "gap_log_prob": 0.7, "end_log_prob": 0.5, "first_gap_1": 1.5}
_START |= {f"{stage}_gap_{gap}": 2 - gap for stage in STAGES for gap in (3, 4)}


def _rule(order: str, *spacing: str) -> dict[str, float]:
    stages = zip(STAGES, spacing, strict=True)
    gaps = {f"{stage}_gap_{gap}": _ALWAYS for stage, name in stages for gap in _GAPS[name]}
    return {**_LIKELIEST, **_ORDERS[order], **gaps}


_FAMILY = [*((order, *spacing) for order in _ORDERS for spacing in _SPACINGS), ("earliest", "2", "near", "0")]
# Each fixed rule takes the move with the highest weighted sum of these features.
RULES = {"_".join(names): _rule(*names) for names in _FAMILY} | {"start": _START}
RULES |= {
    f"{name}_{feature}": RULES[name] | {feature: _ALWAYS / 10}  # the best of that rule's candidates, by one measure
    for name in ("earliest_1_near_0", "start")
    for feature in ("gap_confidence", "plausibility")
}


def _vector(weights: Mapping[str, float]) -> Tensor:
    return torch.tensor([float(weights.get(name, 0)) for name in FEATURES])


class Composer(nn.Module):
    """The composer's network. A move's logit is a fixed rule's score, plus a learned linear term that starts at 0."""

    start: Tensor  # the rule's weights
    scales: Tensor  # they make a step of each learned weight move the logits about as far

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("start", _vector(_START))
        self.register_buffer("scales", 1 - 0.7 * _vector(dict.fromkeys({*LOG_PROBS, *OUTLOOK} - {"punctuation"}, 1)))
        self.learned = nn.Parameter(torch.zeros(len(FEATURES)))

    @property
    def weights(self) -> Tensor:
        return self.start + self.scales * self.learned


class _Pass(NamedTuple):
    """One pass of the backbone over a layout, and the features that it gives the next moves."""

    query: Query
    reading: Reading
    moves: Tensor


Choose = Callable[[int, Tensor], int]  # given a brief's index and its candidates' features, returns one's index


def _compose(
    context: Context, briefs: Sequence[Brief], weights: Tensor, choose: Choose, is_sampled: bool = False
) -> list[Proposal]:
    """Lay out each brief. With `is_sampled`, as in GRPO, every process must call it, and they share the passes.

    The moves that `weights` ranks highest get a pass each, and one of them is chosen. Its pass ranks the next moves.
    """
    answer = partial(read, context.backbone, context.cache)
    # A greedy choice by weights that read nothing of the candidates' passes is always the first candidate.
    count = _CANDIDATES if is_sampled or any(weights[FEATURES.index(name)] for name in OUTLOOK) else 1
    passes: dict[Layout, _Pass] = {}
    verbs: dict[Brief, dict[int | None, float]] = defaultdict(dict)

    def run(layouts: Iterable[Layout]) -> None:
        queries = {layout: Query.of(layout) for layout in dict.fromkeys(layouts)}
        distinct = list(dict.fromkeys(queries.values()))
        answers = distributed.share_out(answer, distinct) if is_sampled else answer(distinct)
        readings = dict(zip(distinct, answers, strict=True))
        for layout, query in queries.items():
            reading = readings[query]
            passes[layout] = _Pass(query, reading, features(layout, query, reading, verbs[layout.brief]))

    def candidates(layout: Layout) -> dict[Layout, Tensor]:
        rows = passes[layout].moves
        ranked = (rows @ weights).argsort(descending=True, stable=True).tolist()
        return {layout.after(layout.moves[at]): rows[at] for at in ranked[: None if layout.is_at_ending else count]}

    layouts = list(map(Layout, briefs))
    used = [[layout] if layout.moves else [] for layout in layouts]  # the passes that each proposal rests on
    run(layout for layout in layouts if layout.moves)
    while menus := {layout: candidates(layout) for layout in dict.fromkeys(layouts) if layout.moves}:
        tried = {layout: menu for layout, menu in menus.items() if not layout.is_at_ending}
        run(after for menu in tried.values() for after in menu)
        for menu in tried.values():
            menu |= {after: row + outlook(*passes[after][1:]) for after, row in menu.items()}
        for index, layout in enumerate(layouts):
            if layout in menus:
                layouts[index] = list(menus[layout])[choose(index, torch.stack(list(menus[layout].values())))]
                used[index] += tried.get(layout, ())
    return [
        _proposal(layout, passes, [passes[each].query.flops(context.backbone) for each in paid])
        for layout, paid in zip(layouts, used, strict=True)
    ]


def _proposal(layout: Layout, passes: Mapping[Layout, _Pass], flops: Sequence[int]) -> Proposal:
    if not layout.placed:
        return Proposal(write_anchors([]))
    brief, last = layout.brief, passes.get(layout) or passes[replace(layout, placed=layout.placed[:-1])]
    anchors = layout.guarded(dict(last.reading.guards))
    if anchors and not brief.canvas.is_hole:  # counted from the end, so that the reply can't end before it
        anchors[-1] = Anchor(anchors[-1].text, brief.codec.end(anchors[-1], 0) - 1 - brief.canvas.length)
    length = layout.length if len(brief.lengths) > 1 else None
    text = f"{length} tokens, {write_anchors(anchors)}" if length else write_anchors(anchors)
    if not brief.codec.fits(anchors, length or brief.canvas.length):
        return Proposal(text, invalid="malformed", flops=sum(flops), passes=len(flops))
    return Proposal(text, tuple(anchors), None, sum(flops), len(flops), length=length)


def _unstated(given: Prompt | Task) -> Prompt | Task:
    """Leave the constraints out of a task's prompt. A backbone that reads a list of words predicts that list again."""
    return replace(given, constraints=()) if isinstance(given, Task) else given


class ComposerPolicy(SamplingPolicy):
    """A small network that pins everything a task's constraints require. Choose it for several words or JSON keys.

    It places the anchors from left to right. Each move chooses the next word or key, its spelling, and how many masks
    come before it. The four best moves get one pass of the backbone each, and the network picks one of them. So k
    anchors cost at most 1 + 4k passes. The last move chooses where the text ends.

    - For `use lemma catch`, it pins the word, or an English inflection that is a single token.
    - For `use json_keys city, country`, it pins the keys and the punctuation, with a gap for each value. The backbone
      can still break the object with a stray quote. The task's other constraints are left to the backbone.
    - For other `use` constraints, it pins the phrase, name or keyword.

    It starts from a fixed rule, and GRPO trains it from there. It needs `Task`s with constraints, and pins nothing for
    a bare prompt. Items that don't fit the canvas are left to the backbone. The method is our own design.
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
        return self._greedy(context, self.network.weights.detach().cpu(), prompts)

    def proposer(self, context: Context, tasks: Sequence[Task]) -> Proposer:
        return partial(self.greedy_proposals, context)

    def rule_proposers(self, context: Context, tasks: Sequence[Task]) -> dict[str, Proposer]:
        return {name: partial(self._greedy, context, _vector(rule)) for name, rule in RULES.items()}

    def _greedy(self, context: Context, weights: Tensor, prompts: Sequence[Prompt | Task]) -> list[Proposal]:
        return _compose(
            context, self._briefs(context, prompts), weights, lambda _, rows: int((rows @ weights).argmax())
        )

    def sampler(self, context: Context, tasks: Sequence[Task]) -> Sampler:
        """A proposal's log-probability is the sum over its moves, and so are its KL divergence and its entropy."""
        start = self.network.weights.detach().cpu()

        def sample(batch: Sequence[Task], group_size: int, temperature: float, rng: random.Random) -> Samples:
            briefs = [brief for brief in self._briefs(context, batch) for _ in range(group_size)]
            weights = self.network.weights.cpu()
            sums = [0 * weights[:3]] * len(briefs)  # it has a gradient even where there is nothing to choose

            def choose(index: int, rows: Tensor) -> int:
                log_probs, at_start = ((rows @ each / temperature).log_softmax(0) for each in (weights, start))
                chances = log_probs.exp()
                (pick,) = rng.choices(range(len(rows)), chances.tolist())
                terms = log_probs[pick], chances @ (log_probs - at_start), -chances @ log_probs
                sums[index] = sums[index] + torch.stack(terms)
                return pick

            proposals = _compose(context, briefs, weights.detach(), choose, is_sampled=True)
            log_probs, kl, entropy = torch.stack(sums).to(self.network.start.device).unbind(1)
            return Samples(proposals, log_probs.view(len(batch), group_size), kl.mean(), entropy.mean().item())

        return sample

    def _briefs(self, context: Context, prompts: Sequence[Prompt | Task]) -> list[Brief]:
        codec, settings, briefs = context.backbone.codec, self.card.composer, []
        assert settings is not None
        length = context.decoding.over(self.decoding).length
        for given, shown in zip(prompts, codec.prompts(list(map(_unstated, prompts))), strict=True):
            constraints = given.constraints if isinstance(given, Task) else ()
            briefs.append(Brief.of(codec, shown, constraints, length, context.limits, settings))
        return briefs

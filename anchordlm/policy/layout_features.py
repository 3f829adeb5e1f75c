"""The features of a composer's next moves, from one pass of the backbone over the anchors placed so far."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.codec import Codec
from anchordlm.core.canvas import Canvas
from anchordlm.denoising.batch import in_batches
from anchordlm.denoising.diffusion import Pins
from anchordlm.denoising.first_passes import first_pass_flops, first_states
from anchordlm.denoising.sampler import RolloutCache
from anchordlm.policy.layouts import FORMS, Layout, Move
from anchordlm.utils.digests import digest

_LEAST_LOG_PROB = -30.0
_LATER_TOKEN = -2.0  # the log-probability that stands for each token of a word after its first
_RISK = 0.02  # a pinned word is guarded if the backbone is likelier than this to lengthen it
_USUAL_GAP = 2  # masks that the canvas of a pass allows for each item still to come
_GAPS = 5  # each gap below this has features of its own, and longer ones share the last
MEASURED = (
    *("item_log_prob", "form_log_prob", "gap_log_prob", "end_log_prob"),
    *("item_prior", "earliness", "gap_confidence"),
)
# A saved composer's weights are in this order, so it must not change.
FEATURES = (
    *MEASURED,
    *("tokens", "listed_next"),
    *(f"{stage}_gap_{gap}" for stage in ("first", "inner", "last") for gap in range(_GAPS)),
    *(f"{name}_{form}" for name in ("is", "first_is", "gap_before", "gap_after") for form in FORMS),
)


class Query(NamedTuple):
    """A pass to make, and the tokens whose log-probabilities are wanted from the position `start` on."""

    canvas: Canvas
    pins: Pins
    start: int
    tokens: tuple[int, ...]
    edges: tuple[int, ...]  # in the last pass, the positions at which a pinned word could be lengthened

    @classmethod
    def of(cls, layout: Layout) -> "Query":
        """A hole of unknown length is laid out with the usual room for what is still to come."""
        brief, moves = layout.brief, layout.moves
        usual = layout.end + sum(brief.sizes[item] + _USUAL_GAP for item in layout.remaining)
        spans = [_span(layout, move) for move in moves]
        needed = max(move.position + max(1, len(move.tokens)) for move in moves)
        length = brief.lengths[0] if len(brief.lengths) == 1 else min(max(needed, usual), brief.lengths[-1])
        tokens = tuple(sorted({token for span in spans for token in span[:1]}))
        edges = layout.open_edges if moves[0].spelling.item is None else []
        pins = brief.codec.pin(layout.anchors, length)
        return cls(replace(brief.canvas, length=length), pins, min(layout.end, length - 1), tokens, tuple(edges))

    @property
    def positions(self) -> list[int]:
        return [*self.edges, *range(self.start, self.canvas.length)]

    def flops(self, backbone: Backbone) -> int:
        return first_pass_flops(backbone, self.canvas, [self.canvas.length])


class Reading(NamedTuple):
    """The answer to a `Query`."""

    log_probs: list[list[float]]  # [position, column]: a column for each token, and a last for the likeliest of all
    guards: list[tuple[int, int]]  # each edge at which a word is at risk, with the likeliest token that would end it
    seconds: float


def _span(layout: Layout, move: Move) -> tuple[int, ...]:
    """Return the tokens that show a move to be likely: its own or, where a hole ends, the first of what follows."""
    return move.tokens or layout.brief.canvas.after[:1]


@torch.no_grad()
def read(backbone: Backbone, cache: RolloutCache | None, queries: Sequence[Query]) -> list[Reading]:
    """Answer distinct queries. The backbone is frozen, so the answers are cached beside its rollouts."""
    keys = [digest([*query, "composer"]) for query in queries]
    if cache:
        cache.follow(backbone)
    known = {key: Reading(*fields) for key in keys if cache and (fields := cache.get(key))}
    if cache:
        cache.seconds_saved += sum(reading.seconds for reading in known.values())
    missing = [(key, query) for key, query in zip(keys, queries, strict=True) if key not in known]

    def work(indices: list[int]) -> dict[str, Reading]:
        batch, began = [missing[index] for index in indices], perf_counter()
        passes = first_states(backbone, [(query.canvas, query.pins) for _, query in batch], None)
        states = torch.cat([each[query.positions] for (_, query), each in zip(batch, passes, strict=True)])
        holes = torch.tensor([query.canvas.is_hole for _, query in batch for _ in query.positions])
        tokens = sorted({token for _, query in batch for token in query.tokens})
        chunks = backbone.predictions(states, holes.to(states.device))
        at_edge = [place < len(query.edges) for _, query in batch for place in range(len(query.positions))]
        tables, guards, done = [], [], 0
        for logits in chunks:
            log_probs = logits.log_softmax(-1)
            tables.append(torch.cat([log_probs[:, tokens], log_probs.amax(-1, keepdim=True)], 1).cpu())
            guards += _guards(backbone, log_probs[at_edge[done : done + len(logits)]])
            done += len(logits)
        table = torch.cat(tables).double().clamp(min=_LEAST_LOG_PROB).round(decimals=2)
        seconds, readings, found = (perf_counter() - began) / len(batch), {}, iter(guards)
        for (key, query), part in zip(batch, table.split([len(query.positions) for _, query in batch]), strict=True):
            ahead = part[len(query.edges) :, [*map(tokens.index, query.tokens), -1]]
            risky = [(edge, token) for edge in query.edges if (token := next(found)) is not None]
            readings[key] = Reading(ahead.tolist(), risky, seconds)
        return readings

    made: dict[str, Reading] = {}
    for _, readings in in_batches(backbone, [query.canvas for _, query in missing], work, None):
        made |= readings
    if cache:
        cache.add(made)
    return [known.get(key) or made[key] for key in keys]


def _guards(backbone: Backbone, log_probs: Tensor) -> list[int | None]:
    """Return for each row the likeliest token that ends the word before it, or None if that word is at little risk."""
    joins = _joining_tokens(backbone.codec, log_probs.shape[1]).to(log_probs.device)
    at_risk = log_probs.exp() @ joins.float() > _RISK
    enders = log_probs.masked_fill(joins, -torch.inf).argmax(-1)
    return [token if is_risky else None for token, is_risky in zip(enders.tolist(), at_risk.tolist(), strict=True)]


@lru_cache(maxsize=4)
def _joining_tokens(codec: Codec, size: int) -> Tensor:
    """Return for each of the head's tokens whether it goes on with the word before it."""
    word = codec.encode("a")
    rows = [word, *([*word, token] for token in range(min(size, len(codec.tokenizer))))]
    alone, *texts = codec.tokenizer.batch_decode(rows, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    joins = [bool(re.match(r"\w", text[len(alone) :])) for text in texts]
    return torch.tensor(joins + [False] * (size - len(joins)))


def features(layout: Layout, query: Query, reading: Reading, priors: dict[int, float]) -> Tensor:
    """Return [move, feature] for a layout's moves. docs/composing.md explains the features.

    `priors` holds each item's log-probability on the empty canvas, and is filled in from the first pass.
    """
    table, moves = torch.tensor(reading.log_probs), layout.moves
    columns = {token: column for column, token in enumerate(query.tokens)}

    def at_each_place(span: tuple[int, ...]) -> Tensor:
        """Later tokens get a constant, as they are predicted with the first still masked, which says little."""
        later = 0 if layout.brief.is_json else _LATER_TOKEN * (len(span) - 1)
        return table[:, columns[span[0]]] + later if span else torch.zeros(len(table))

    by_place = torch.stack([at_each_place(_span(layout, move)) for move in moves])
    gaps = torch.tensor([move.gap for move in moves]).clamp(max=len(table) - 1)
    own = by_place[range(len(moves)), gaps]
    items = torch.tensor([-1 if move.spelling.item is None else move.spelling.item for move in moves])
    forms = torch.tensor([(*FORMS, None).index(move.spelling.form) for move in moves])
    same_item = items[:, None] == items
    of_item = own.where(same_item, -torch.inf).logsumexp(1)
    of_form = own.where(same_item & (forms[:, None] == forms), -torch.inf).logsumexp(1)
    chances = by_place.double().exp().T @ same_item.double()  # [position, move]: of any form of the move's item
    mean_place = torch.arange(len(table)).double() @ chances / chances.sum(0)
    sureness = torch.cat([torch.zeros(1), table[:, -1].cumsum(0)])[gaps]
    is_ending = items < 0
    for item, prior in zip(items.tolist(), (chances.mean(0) / same_item.sum(0)).log().tolist(), strict=True):
        priors.setdefault(item, prior)
    measured = {
        "item_log_prob": of_item * ~is_ending,
        "form_log_prob": of_form - of_item,
        "gap_log_prob": (own - of_form) * ~is_ending,
        "earliness": -mean_place * ~is_ending,
        "item_prior": torch.tensor([priors[item] for item in items.tolist()]) * ~is_ending,
        "gap_confidence": sureness,
        "end_log_prob": own * is_ending,
    }
    rows = torch.tensor(
        [[float(row.get(name, 0)) for name in FEATURES] for row in (_facts(layout, move) for move in moves)]
    )
    for name, values in measured.items():
        rows[:, FEATURES.index(name)] = values
    return rows


def _facts(layout: Layout, move: Move) -> dict[str, float]:
    """Return the features that need no pass."""
    stage = "last" if move.spelling.item is None else "inner" if layout.placed else "first"
    form, before = move.spelling.form, layout.placed[-1].spelling.form if layout.placed else None
    gap = min(move.gap, _GAPS - 1)
    return {
        "tokens": len(move.tokens),
        "listed_next": [move.spelling.item] == layout.remaining[:1],
        f"{stage}_gap_{gap}": 1.0,
        f"{'first_is' if stage == 'first' else 'is'}_{form}": 1.0,
        f"gap_before_{form}": gap / 2 - 1,
        f"gap_after_{before}": gap / 2 - 1,
    }

"""The features of a composer's next moves, from one pass of the backbone over the anchors placed so far."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from math import log
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.codec import Codec
from anchordlm.core.canvas import Canvas
from anchordlm.denoising.diffusion import Pins
from anchordlm.denoising.first_passes import first_pass_flops, first_states
from anchordlm.denoising.sampler import RolloutCache
from anchordlm.denoising.scheduler import in_batches
from anchordlm.policy.layouts import QUOTED, Layout, Move
from anchordlm.utils.digests import digest

_LEAST_LOG_PROB = -30.0
_SURE = 1e-4  # a token whose log-probability is this near to 0 counts as certain
_LETTER = re.compile("[\\w\N{REPLACEMENT CHARACTER}]")  # half a character may become a letter
_RISK = 0.02  # a pinned word is guarded if the backbone is likelier than this to lengthen it
_USUAL_GAP = 2  # masks that the canvas of a pass allows for each item still to come
_GAPS = 5  # each gap below this has features of its own, and longer ones share the last
STAGES = ("first", "inner", "last")  # before the first anchor, between two, and after the last
LOG_PROBS = ("item_log_prob", "form_log_prob", "gap_log_prob", "end_log_prob", "earliness")
OUTLOOK = ("gap_confidence", "punctuation", "plausibility", "next_log_prob")  # from a pass with the move made
# A saved composer's weights are in this order, so it must not change.
FEATURES = (
    *LOG_PROBS,
    *OUTLOOK,
    *(f"{stage}_gap_{gap}" for stage in STAGES for gap in range(_GAPS)),
    *("listed_next", "inflected_noun", "quoted"),
    *("verb_first", "verb_second", "verb_first_gap", "verb_last_gap"),
    *(f"{side}_verb_gap_{gap}" for side in ("before", "after") for gap in (0, 1)),
)


class Query(NamedTuple):
    """A pass to make, and the tokens whose log-probabilities are wanted from the position `start` on."""

    canvas: Canvas
    pins: Pins
    start: int
    tokens: tuple[int, ...]
    newest: tuple[int, ...]  # the masks before the newest anchor, and then its first position
    edges: tuple[int, ...]  # in the last pass, the positions at which a pinned word could be lengthened

    @classmethod
    def of(cls, layout: Layout) -> "Query":
        """A hole of unknown length is laid out with the usual room for what is still to come."""
        brief, moves = layout.brief, layout.moves
        usual = layout.end + sum(brief.sizes[item] + _USUAL_GAP for item in layout.remaining)
        needed = max([layout.end, *(move.position + max(1, len(move.tokens)) for move in moves)])
        length = brief.lengths[0] if len(brief.lengths) == 1 else min(max(needed, usual), brief.lengths[-1])
        tokens = tuple(sorted({_first_token(layout, move) for move in moves}))
        newest = tuple(
            place for move in layout.placed[-1:] for place in range(move.position - move.gap, move.position + 1)
        )
        edges = tuple(layout.open_edges) if layout.is_at_ending else ()
        pins = brief.codec.pin(layout.anchors, length)
        return cls(replace(brief.canvas, length=length), pins, min(layout.end, length - 1), tokens, newest, edges)

    @property
    def positions(self) -> list[int]:
        return [*self.edges, *self.newest, *range(self.start, self.canvas.length)]

    def flops(self, backbone: Backbone) -> int:
        return first_pass_flops(backbone, self.canvas, [self.canvas.length])


class Reading(NamedTuple):
    """The answer to a `Query`."""

    log_probs: list[list[float]]  # [position, token]
    guards: list[tuple[int, int]]  # each edge at which a word is at risk, with the likeliest token that would end it
    newest: list[float]  # the first three features of OUTLOOK, for the newest anchor
    seconds: float


def _first_token(layout: Layout, move: Move) -> int:
    """Return the token that shows a move to be likely: its first or, where a hole ends, the first of what follows.

    A span's later tokens would be predicted with its first still masked, which says little.
    """
    return (*move.tokens, *layout.brief.canvas.after, layout.brief.codec.pad_id)[0]


@torch.no_grad()
def read(backbone: Backbone, cache: RolloutCache | None, queries: Sequence[Query]) -> list[Reading]:
    """Answer distinct queries. The backbone is frozen, so the answers are cached beside its rollouts."""
    keys = [digest([*query, "composer"]) for query in queries]
    if cache:
        cache.follow(backbone)
    known = {key: Reading(*fields) for key in keys if cache and (fields := cache.get(key))}
    missing = [(key, query) for key, query in zip(keys, queries, strict=True) if key not in known]

    def work(indices: list[int]) -> dict[str, Reading]:
        batch_keys, batch = zip(*(missing[index] for index in indices), strict=True)
        return dict(zip(batch_keys, _read_batch(backbone, batch), strict=True))

    made: dict[str, Reading] = {}
    for _, readings in in_batches(backbone, [query.canvas for _, query in missing], work, None):
        made |= readings
    if cache:
        cache.add(made)
        cache.seconds_saved += sum(reading.seconds for reading in known.values())
    return [known.get(key) or made[key] for key in keys]


def _read_batch(backbone: Backbone, queries: Sequence[Query]) -> list[Reading]:
    """Run the vocabulary head on all the queries' positions together, and keep a few numbers for each position."""
    began, tokens = perf_counter(), sorted({token for query in queries for token in query.tokens})
    passes = first_states(backbone, [(query.canvas, query.pins) for query in queries], None)
    states = torch.cat([each[query.positions] for query, each in zip(queries, passes, strict=True)])
    places = [(query, place) for query in queries for place in query.positions]
    holes = torch.tensor([query.canvas.is_hole for query, _ in places], device=states.device)
    pinned = torch.tensor([query.pins[place] or 0 for query, place in places], device=states.device)
    parts, done = [], 0
    for logits in backbone.predictions(states, holes):
        log_probs, kinds = logits.log_softmax(-1), _token_kinds(backbone.codec, logits.shape[1]).to(states.device)
        own, done = log_probs.gather(1, pinned[done : done + len(logits), None]), done + len(logits)
        enders = log_probs.masked_fill(kinds[:, 0] > 0, -torch.inf).argmax(-1, keepdim=True)
        columns = [log_probs.exp() @ kinds, log_probs.amax(-1, keepdim=True), own, enders, log_probs[:, tokens]]
        parts.append(torch.cat([column.cpu().double() for column in columns], 1).clamp(min=_LEAST_LOG_PROB))
    seconds, readings = (perf_counter() - began) / len(queries), []
    for query, rows in zip(queries, torch.cat(parts).split([len(query.positions) for query in queries]), strict=True):
        joining, punctuation, top, own, enders = rows[:, :5].T.tolist()
        first, ahead = len(query.edges), len(query.edges) + len(query.newest)
        guards = [(edge, int(enders[row])) for row, edge in enumerate(query.edges) if joining[row] > _RISK]
        gap = slice(first, max(first, ahead - 1))
        newest = [sum(top[gap]), sum(punctuation[gap]), -log(_SURE - own[ahead - 1])] if query.newest else []
        table = rows[ahead:, [5 + tokens.index(token) for token in query.tokens]]
        readings.append(Reading(table.round(decimals=2).tolist(), guards, newest, seconds))  # so the cache stays small
    return readings


@lru_cache(maxsize=4)
def _token_kinds(codec: Codec, size: int) -> Tensor:
    """Return [token, 2]: whether each of the head's tokens goes on with the word before it, and is no word at all."""
    word = codec.encode("a")
    rows = [word, *([*word, token] for token in range(min(size, len(codec.tokenizer))))]
    alone, *texts = codec.tokenizer.batch_decode(rows, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    letters = [_LETTER.search(text[len(alone) :]) for text in texts] + [None] * (size - len(texts))
    return torch.tensor([[bool(letter and not letter.start()), not letter] for letter in letters], dtype=torch.float32)


def features(layout: Layout, query: Query, reading: Reading, verbs: dict[int | None, float]) -> Tensor:
    """Return [move, feature] for a layout's moves.

    The log-probability of a move's first token is split into that of the item, of the form given the item, and of the
    gap given both. `earliness` is higher the sooner the backbone expects the item.

    `verbs` says how much of a verb each item is, from 0 to 1, by its probability on -ing and past forms. It is filled
    in from the pass over the empty canvas.
    """
    if not layout.moves:
        return torch.zeros(0, len(FEATURES))
    moves, table = layout.moves, torch.tensor(reading.log_probs, dtype=torch.float64)
    by_place = table[:, [query.tokens.index(_first_token(layout, move)) for move in moves]]  # [position, move]
    own = by_place[[min(move.gap, len(table) - 1) for move in moves], range(len(moves))]
    items, forms = [move.spelling.item for move in moves], [move.spelling.form for move in moves]
    same_item, same_form = (torch.tensor([[one == other for other in each] for one in each]) for each in (items, forms))
    of_item = own.where(same_item, -torch.inf).logsumexp(1)
    of_form = own.where(same_item & same_form, -torch.inf).logsumexp(1)
    chances = by_place.exp() @ same_item.double()  # of any form of each move's item
    mean_place = torch.arange(len(table)).double() @ chances / chances.sum(0)
    if not layout.placed:
        as_verb = by_place.exp().sum(0) * torch.tensor([form in ("ing", "past") for form in forms])
        verbs |= zip(items, (2 * as_verb @ same_item.double() / chances.sum(0)).clamp(max=1).tolist(), strict=True)
    if layout.is_at_ending:
        measured = {"end_log_prob": own}
    else:
        measured = {"item_log_prob": of_item, "form_log_prob": of_form - of_item, "gap_log_prob": own - of_form}
        measured["earliness"] = -mean_place
    facts = (_facts(layout, move, verbs) for move in moves)
    rows = torch.tensor([[float(row.get(name, 0)) for name in FEATURES] for row in facts])
    rows[:, list(map(FEATURES.index, measured))] = torch.stack(list(measured.values()), 1).float()
    return rows


def outlook(reading: Reading, next_moves: Tensor) -> Tensor:
    """Return a move's features of OUTLOOK, from the pass with it made and the features of the moves that follow.

    `gap_confidence` sums the top log-probabilities in the gap, and `punctuation` sums the chances of punctuation there.
    `plausibility` says how sure the backbone is of the pinned token. `next_log_prob` is that of the likeliest next
    item.
    """
    values = torch.zeros(len(FEATURES))
    easiest = next_moves[:, FEATURES.index("item_log_prob")].max().item() if len(next_moves) else 0.0
    values[list(map(FEATURES.index, OUTLOOK))] = torch.tensor([*reading.newest, easiest])
    return values


def _facts(layout: Layout, move: Move, verbs: Mapping[int | None, float]) -> dict[str, float]:
    """Return the features that say what a move is, and what it follows."""
    item, _, form = move.spelling
    stage = "last" if item is None else "inner" if layout.placed else "first"
    gap, verb = min(move.gap, _GAPS - 1), verbs.get(item, 0.0)
    before = verbs.get(layout.placed[-1].spelling.item, 0.0) if layout.placed else 0.0
    by_stage: dict[str, dict[str, float]] = {
        "first": {"verb_first": verb, "verb_first_gap": verb * (min(gap, 3) - 1)},
        "inner": {
            "verb_second": verb * (len(layout.placed) == 1),
            f"before_verb_gap_{gap}": verb,
            f"after_verb_gap_{gap}": before,
        },
        "last": {"verb_last_gap": before * min(gap, 2)},
    }
    return by_stage[stage] | {
        f"{stage}_gap_{gap}": 1,
        "listed_next": [item] == layout.remaining[:1],
        "inflected_noun": (1 - verb) * (form in ("ing", "past")),
        "quoted": form == QUOTED,
    }

"""Guess the text of a hole with a causal LM, and turn the guesses into anchors.

A beam search finds the likeliest texts that fill the hole exactly. One pass of the backbone over the empty hole then
helps to rank them, and only the part of the best guess that the backbone would not have written is pinned. So the
policy never has to count the backbone's tokens, and a guess that tells the backbone nothing gives no anchor.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.codec import Codec
from anchordlm.backbones.cost import Cost
from anchordlm.causal_lm.baseline import left_side
from anchordlm.causal_lm.local import cache_keyword, positions_in
from anchordlm.core.anchor_settings import AnchorLimits
from anchordlm.core.canvas import Anchor, Hole
from anchordlm.core.task import with_hole_length
from anchordlm.denoising.first_passes import token_log_probs
from anchordlm.policy.proposals import Proposal

_BACKBONE_WEIGHT = 0.5  # it scores each token independently, so it overstates its doubt about a whole guess
_MARGIN = 6.0  # nats; a beam that falls this far behind a finished guess is given up


def write_guess(hole: Hole, text: str) -> str:
    """Return what the policy should write for a filling: the white space that its prompt omits, then the text."""
    return hole.prefix.removeprefix(left_side(hole)) + text


def read_guess(hole: Hole, written: str) -> str | None:
    """Undo `write_guess`, or return None if the white space is wrong. A hole that ends a line takes only one line."""
    space = write_guess(hole, "")
    if space == " " and written[:1] != " ":  # a SentencePiece tokenizer drops the space that a text begins with
        written = space + written
    if not space.startswith(written[: len(space)]):
        return None
    text = written[len(space) :]
    return re.split(r"[\r\n]", text)[0] if hole.suffix.startswith(("\n", "\r\n")) else text


def guess_budget(hole: Hole) -> int:
    """Return how many of its own tokens the policy may write for a hole."""
    return 2 * hole.lengths(0)[-1] + 8


@dataclass
class Guesses:
    """The fillings that the search has found for one hole."""

    hole: Hole  # with its length, or the shortest and longest
    scores: dict[str, float] = field(default_factory=dict)  # each guess's log-probability, its ending included
    flops: int = 0

    @property
    def likeliest(self) -> str:
        return max(self.scores, key=self.scores.__getitem__, default="")

    def best(self, count: int) -> list[tuple[str, float]]:
        return sorted(self.scores.items(), key=lambda guess: -guess[1])[:count]

    def offer(self, written: str, score: float, ended_score: float, codec: Codec) -> bool:
        """Keep a beam's text if it fills the hole, and return whether the beam is worth extending."""
        text = read_guess(self.hole, written)
        lengths = self.hole.lengths(0)
        if text is None or (size := len(codec.encode(text))) > lengths[-1]:
            return False
        is_over = len(written) > len(write_guess(self.hole, text))  # it has gone on to the next line
        if size in lengths:
            self.scores[text] = max(score if is_over else ended_score, self.scores.get(text, -torch.inf))
        return not is_over and score > max(self.scores.values(), default=-torch.inf) - _MARGIN


@torch.inference_mode()
def beam_search(
    model: Any, tokenizer: Any, codec: Codec, holes: Sequence[Hole], prompts: Sequence[list[int]], width: int
) -> list[Guesses]:
    """Find the likeliest fillings of each hole, given the token ids of the policy's prompt for it."""
    by_hole, cost = [Guesses(hole) for hole in holes], Cost.of(model)
    inputs = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    tree = _BeamTree(model, inputs.to(model.device))
    live = list(range(len(holes)))
    written: list[list[list[int]]] = [[[]] for _ in holes]  # the tokens of each live hole's beams
    while True:
        totals = tree.log_probs + tree.scores[..., None]
        going = []
        for index, beams, scores, ends in zip(
            live, written, tree.scores.tolist(), totals[..., tokenizer.eos_token_id].tolist(), strict=True
        ):
            guesses, size = by_hole[index], len(beams[0])
            seen = len(prompts[index]) + size
            guesses.flops += len(beams) * cost.forward(1, seen, 1) if size else cost.generation(seen, 1)
            offers = zip(tokenizer.batch_decode(beams), scores, ends, strict=True)
            has_room = size + 1 < guess_budget(guesses.hole)
            going.append(
                [
                    score > -torch.inf and guesses.offer(text, score, end, codec) and has_room
                    for text, score, end in offers
                ]
            )
        if not (rows := [row for row, beams in enumerate(going) if any(beams)]):
            return by_hole
        totals[~torch.tensor(going, device=totals.device)] = -torch.inf
        totals[..., tokenizer.all_special_ids] = totals[..., len(tokenizer) :] = -torch.inf
        best, places = totals[rows].flatten(1).topk(min(width, len(tokenizer)))
        parents, tokens = places // totals.shape[-1], places % totals.shape[-1]
        tree.grow(rows, parents, tokens, best)
        live = [live[row] for row in rows]
        written = [
            [[*written[row][parent], token] for parent, token in zip(*steps, strict=True)]
            for row, *steps in zip(rows, parents.tolist(), tokens.tolist(), strict=True)
        ]


class _BeamTree:
    """The beams of a batch of holes. `scores` is [hole, beam], and `log_probs` is [hole, beam, next token].

    A hole's beams share one row of the KV cache, and each attends only to the prompt and to its own tokens. So the
    prompt is read once, and nothing is copied when beams change places.
    """

    def __init__(self, model: Any, inputs: Any) -> None:
        self.model, self.cache, real = model, DynamicCache(), inputs["attention_mask"]
        self.keyword = cache_keyword(model)
        self._feed(inputs["input_ids"], real, positions_in(real), 1)
        self.visible, self.scores = real.bool()[:, None], torch.zeros(len(real), 1, device=real.device)

    def grow(self, rows: list[int], parents: Tensor, tokens: Tensor, scores: Tensor) -> None:
        """Keep the holes in `rows`, and give each a new set of beams."""
        if len(rows) < len(self.visible):
            self.cache.batch_select_indices(torch.tensor(rows, device=tokens.device))
        past = self.visible[rows].take_along_dim(parents[..., None], 1)
        itself = torch.eye(tokens.shape[1], dtype=torch.bool, device=tokens.device).expand(len(rows), -1, -1)
        self.visible, self.scores = torch.cat([past, itself], 2), scores
        mask = torch.where(self.visible, 0, torch.finfo(self.model.dtype).min).to(self.model.dtype)
        self._feed(tokens, mask[:, None], past.sum(2), tokens.shape[1])

    def _feed(self, ids: Tensor, mask: Tensor, positions: Tensor, kept: int) -> None:
        cache = {self.keyword: self.cache, "use_cache": True}
        output = self.model(input_ids=ids, attention_mask=mask, position_ids=positions, logits_to_keep=kept, **cache)
        self.log_probs = output.logits[:, -kept:].float().log_softmax(-1)


def pin_best_guesses(
    backbone: Backbone, holes: Sequence[Hole], guesses: Sequence[Mapping[str, float]], limits: AnchorLimits
) -> list[Proposal]:
    """Return a proposal for each hole, which pins the most surprising part of its best guess.

    `guesses` holds each hole's texts with their log-probabilities. Each hole must state its length or its range of
    lengths. With a range, it takes the length of its likeliest guess.
    """
    codec = backbone.codec
    lengths = [_guessed_length(hole, scores, codec) for hole, scores in zip(holes, guesses, strict=True)]
    canvases = [codec.canvas(with_hole_length(hole, length), 0) for hole, length in zip(holes, lengths, strict=True)]
    fitting = [
        {text: ids for text in hole_guesses if len(ids := codec.encode(text)) == canvas.length}
        for canvas, hole_guesses in zip(canvases, guesses, strict=True)
    ]
    spans = [list(hole_guesses.values()) for hole_guesses in fitting]
    predictions = token_log_probs(backbone, canvases, spans, None, backbone.first_passes)
    proposals = []
    for canvas, length, scores, hole_guesses in zip(canvases, lengths, guesses, fitting, strict=True):
        if not hole_guesses:
            proposals.append(Proposal(next(iter(scores), ""), invalid="wrong_length"))
            continue
        predicted = predictions[canvas]
        log_probs = {text: predicted.of(ids).diagonal() for text, ids in hole_guesses.items()}
        _, best = max((scores[text] + _BACKBONE_WEIGHT * each.sum().item(), text) for text, each in log_probs.items())
        anchors = surprising_spans(hole_guesses[best], predicted.best - log_probs[best], codec, limits)
        flops = backbone.cost.forward(canvas.size, canvas.size, canvas.length)
        proposals.append(Proposal(best, anchors, flops=flops, passes=1, length=length))
    return proposals


def _guessed_length(hole: Hole, scores: Mapping[str, float], codec: Codec) -> int | None:
    sizes = (len(codec.encode(text)) for text in sorted(scores, key=lambda text: -scores[text]))
    return next((size for size in sizes if size in hole.lengths(0)), None) if hole.is_open else None


def surprising_spans(ids: list[int], surprise: Tensor, codec: Codec, limits: AnchorLimits) -> tuple[Anchor, ...]:
    """Return the spans with the most `surprise`, which is 0 where a token is the backbone's own first choice.

    Each span begins and ends on a surprising token, and its text tokenizes back to the same tokens.
    """
    values = surprise.tolist()
    places = [place for place, value in enumerate(values) if value > 0]
    spans = [range(first, last + 1) for first in places for last in places if 0 <= last - first < limits.max_tokens]
    taken: dict[range, Anchor] = {}
    for span in sorted(spans, key=lambda span: -sum(values[span.start : span.stop])):
        if len(taken) < limits.max_anchors and not any(place in other for other in taken for place in span):
            text = codec.continuation(ids[span.start : span.stop])
            if codec.encode(text) == ids[span.start : span.stop]:
                taken[span] = Anchor(text, span.start)
    return tuple(sorted(taken.values(), key=lambda anchor: anchor.position))

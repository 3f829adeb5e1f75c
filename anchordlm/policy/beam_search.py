"""A policy's likeliest guesses at a hole, among those that fill it exactly.

It is a beam search. A hole's beams share one row of keys and values, and each sees only the prompt and its own tokens,
so the prompt is read once and nothing is copied when beams change places.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from anchordlm.backbones.codec import Codec
from anchordlm.backbones.flops import Cost
from anchordlm.causal_lm.baseline import left_side
from anchordlm.causal_lm.loading import cache_keyword, positions_in
from anchordlm.core.canvas import Hole

_MARGIN = 6.0  # nats; a beam that falls this far behind a finished guess is given up


def write_guess(hole: Hole, text: str) -> str:
    return hole.prefix.removeprefix(left_side(hole)) + text


def read_guess(hole: Hole, written: str) -> str | None:
    """None unless it begins with the white space that the prompt left out. A hole that ends a line takes one line."""
    space = write_guess(hole, "")
    if space == " " and written[:1] != " ":  # a SentencePiece tokenizer drops the space that a text begins with
        written = space + written
    if not space.startswith(written[: len(space)]):
        return None
    text = written[len(space) :]
    return re.split(r"[\r\n]", text)[0] if hole.suffix.startswith(("\n", "\r\n")) else text


def guess_budget(hole: Hole) -> int:
    return 2 * hole.lengths(0)[-1] + 8


@dataclass
class Guesses:
    hole: Hole  # with its length, or the shortest and longest
    scores: dict[str, float] = field(default_factory=dict)  # each guess's log-probability, its ending included
    flops: int = 0

    def offer(self, written: str, score: float, ended: float, codec: Codec) -> bool:
        """Keep what is written if it fills the hole. Returns whether it is worth going on from."""
        text = read_guess(self.hole, written)
        lengths = self.hole.lengths(0)
        if text is None or (size := len(codec.encode(text))) > lengths[-1]:
            return False
        is_over = len(written) > len(write_guess(self.hole, text))  # it has gone on to the next line
        if size in lengths:
            self.scores[text] = max(score if is_over else ended, self.scores.get(text, -torch.inf))
        return not is_over and score > max(self.scores.values(), default=-torch.inf) - _MARGIN


@torch.inference_mode()
def guess(
    model: Any, tokenizer: Any, codec: Codec, holes: Sequence[Hole], prompts: Sequence[list[int]], width: int
) -> list[Guesses]:
    by_hole, cost = [Guesses(hole) for hole in holes], Cost.of(model)
    tree = _Tree(
        model, tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").to(model.device)
    )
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


class _Tree:
    """`scores` is [hole, beam], and `log_probs` is each beam's next token. Prompts are padded on the left."""

    def __init__(self, model: Any, inputs: Any) -> None:
        self.model, self.cache, real = model, DynamicCache(), inputs["attention_mask"]
        self.keyword = cache_keyword(model)
        self._feed(inputs["input_ids"], real, positions_in(real), 1)
        self.sees, self.scores = real.bool()[:, None], torch.zeros(len(real), 1, device=real.device)

    def grow(self, rows: list[int], parents: Tensor, tokens: Tensor, scores: Tensor) -> None:
        """Keep the holes in `rows`, and give each a new set of beams."""
        if len(rows) < len(self.sees):
            self.cache.batch_select_indices(torch.tensor(rows, device=tokens.device))
        past = self.sees[rows].take_along_dim(parents[..., None], 1)
        itself = torch.eye(tokens.shape[1], dtype=torch.bool, device=tokens.device).expand(len(rows), -1, -1)
        self.sees, self.scores = torch.cat([past, itself], 2), scores
        mask = torch.where(self.sees, 0, torch.finfo(self.model.dtype).min).to(self.model.dtype)
        self._feed(tokens, mask[:, None], past.sum(2), tokens.shape[1])

    def _feed(self, ids: Tensor, mask: Tensor, positions: Tensor, kept: int) -> None:
        memory = {self.keyword: self.cache, "use_cache": True}
        output = self.model(input_ids=ids, attention_mask=mask, position_ids=positions, logits_to_keep=kept, **memory)
        self.log_probs = output.logits[:, -kept:].float().log_softmax(-1)

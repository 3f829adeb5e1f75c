"""Which token each masked position proposes, and which positions go first."""

from typing import NamedTuple

import torch
from torch import Tensor

from anchordlm.core.decoding import Decoding, Order


class Proposals(NamedTuple):
    """For each position."""

    tokens: Tensor
    confidence: Tensor  # the token's probability
    priority: Tensor  # the highest are set first
    log_prob: Tensor  # the token's, under the model's own distribution


def propose(logits: Tensor, decoding: Decoding, positions: Tensor, noise: Tensor) -> Proposals:
    """`noise` is [position, 2]: uniform numbers for the token, and for the random order."""
    temperature, drawn = decoding.temperature, None
    if temperature > 0 or decoding.tempered:
        drawn = distribution(logits, temperature or 1.0, decoding.top_p)
    tokens = draw(drawn, noise[:, 0]) if drawn is not None and temperature else logits.argmax(-1)
    unchanged = temperature == 1 and decoding.top_p == 1
    ranked = drawn if drawn is not None and (decoding.tempered or unchanged) else logits.softmax(-1)
    confidence = ranked.gather(-1, tokens[:, None]).squeeze(-1)
    scores = priority(decoding.order, ranked, confidence, positions, noise[:, 1])
    own = confidence
    if ranked is drawn and not unchanged:
        own = logits.softmax(-1).gather(-1, tokens[:, None]).squeeze(-1)
    # A low temperature makes every token look certain, so a threshold goes by the model's own probability.
    has_threshold = decoding.sure_from or decoding.edits
    return Proposals(tokens, own if has_threshold else confidence, scores, own.clamp(min=1e-37).log())


def distribution(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    """softmax(logits / temperature), cut to the fewest likeliest tokens that hold `top_p` of it. Ties all stay."""
    if temperature != 1:
        logits = (logits - logits.amax(-1, keepdim=True)).div_(max(temperature, torch.finfo(logits.dtype).tiny))
    probabilities = logits.softmax(-1)
    if top_p == 1:
        return probabilities
    ordered = probabilities.sort(-1, descending=True).values
    last = (ordered.cumsum(-1) < top_p).sum(-1, keepdim=True).clamp_(max=ordered.shape[-1] - 1)
    probabilities.masked_fill_(probabilities < ordered.gather(-1, last), 0)
    return probabilities.div_(probabilities.sum(-1, keepdim=True))


def draw(probabilities: Tensor, noise: Tensor) -> Tensor:
    """A token for each row, by inverting the CDF at one uniform number."""
    cdf = probabilities.cumsum(-1)
    tokens = torch.searchsorted(cdf, noise[:, None] * cdf[:, -1:], right=True).clamp_(max=cdf.shape[-1] - 1)
    if probabilities.is_cuda:  # it sums in parallel, and rounding can give a banned token a sliver of the CDF
        tokens = tokens.where(probabilities.gather(-1, tokens) > 0, probabilities.argmax(-1, keepdim=True))
    return tokens.squeeze(-1)


def priority(order: Order, probabilities: Tensor, confidence: Tensor, positions: Tensor, noise: Tensor) -> Tensor:
    if order in ("confidence", "anchors", "anchor_weights"):  # the caller ranks the anchors
        return confidence
    if order == "uncertain_anchors":
        return -confidence
    if order == "random":
        return noise
    if order == "left_to_right":
        return -positions.float()
    if order == "margin":
        best, second = probabilities.topk(2).values.unbind(-1)
        return best - second
    return probabilities.clamp(min=1e-30).log_().mul_(probabilities).sum(-1)

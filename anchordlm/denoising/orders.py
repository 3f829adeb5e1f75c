"""Which token each masked position proposes, and which positions go first."""

import torch
from torch import Tensor

from anchordlm.denoising.decoding import Order


def choose_tokens(logits: Tensor, temperature: float, noise: Tensor) -> Tensor:
    """A draw from softmax(logits / temperature) for each row, by inverting the CDF at one uniform number."""
    if temperature == 0:
        return logits.argmax(-1)
    centred = logits - logits.amax(-1, keepdim=True)
    cdf = centred.div_(max(temperature, torch.finfo(logits.dtype).tiny)).exp_().cumsum_(-1)
    return torch.searchsorted(cdf, noise[:, None] * cdf[:, -1:], right=True).squeeze(-1)


def priority(order: Order, logits: Tensor, tokens: Tensor, positions: Tensor, noise: Tensor) -> Tensor:
    """A score for each position; the highest are set first. Probabilities are untempered, as in LLaDA."""
    if order == "random":
        return noise
    if order == "left_to_right":
        return -positions.float()
    probabilities = logits.softmax(-1)
    if order == "confidence":
        return probabilities.gather(-1, tokens[:, None]).squeeze(-1)
    if order == "margin":
        best, second = probabilities.topk(2).values.unbind(-1)
        return best - second
    return -torch.special.entr(probabilities).sum(-1)

"""A backbone's perplexity bound, with its Monte Carlo error."""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.cost import LOGITS_AT_ONCE
from anchordlm.denoising.diffusion import TrainingRow
from anchordlm.denoising.masked import MaskedDiffusion, loss_terms
from anchordlm.evaluation.statistics import estimate_limits, interval
from anchordlm.utils import distributed
from anchordlm.utils.digests import derive_seed

_BATCH_TOKENS = 2**12


def perplexity_bound(backbone: Backbone, rows: Sequence[TrainingRow], draws: int) -> dict[str, Any]:
    """Return exp(nats / tokens), its standard error over masks, and its 95% interval over rows and masks.

    The nats cover a whole canvas, and the tokens count a response with one end token, so filler can't flatter it.
    Every backbone is given the same masks.
    """
    nats = np.array(distributed.share_out(lambda ours: estimate_nats(backbone, ours, draws), rows))
    tokens, numbers = np.array([row["tokens"] for row in rows]), np.arange(len(rows))
    perplexity, by_row = _perplexity(nats.mean(1).sum() / tokens.sum()), nats.mean(1) / tokens
    bounds = interval(by_row, numbers, estimate_limits(by_row, numbers), weights=tokens)
    return {
        "perplexity": perplexity,
        "perplexity_error": perplexity * math.sqrt(nats.var(1, ddof=1).sum() / draws) / int(tokens.sum()),
        "perplexity_interval": bounds and list(map(_perplexity, bounds)),
        "tokens": int(tokens.sum()),
    }


def _perplexity(nats: float) -> float:
    return math.exp(min(nats, 700))  # a float holds no more


@torch.inference_mode()
def estimate_nats(backbone: Backbone, rows: Sequence[TrainingRow], draws: int) -> list[list[float]]:
    """Return, for each row, independent estimates of the NELBO of its whole canvas."""
    diffusion, estimates = MaskedDiffusion(backbone.codec), np.zeros((len(rows), draws))
    jobs = sorted(np.ndindex(estimates.shape), key=lambda job: -len(rows[job[0]]["ids"]))
    tokens, start = min(_BATCH_TOKENS, 2 * LOGITS_AT_ONCE // backbone.model.config.vocab_size), 0
    while start < len(jobs):
        longest = len(rows[jobs[start][0]]["ids"])
        part = jobs[start : start + max(1, tokens // longest)]
        masked = [
            diffusion.corrupt(rows[row], random.Random(derive_seed(rows[row]["ids"], draw))) for row, draw in part
        ]
        batch = {name: each.to(backbone.device) for name, each in diffusion.collate(masked).items()}
        batch["weights"].zero_()  # no anchor logits are needed
        for (row, draw), nelbo in zip(part, loss_terms(backbone.model, **batch).nelbo.tolist(), strict=True):
            estimates[row, draw] = nelbo * len(rows[row]["weights"])
        start += len(part)
    return estimates.tolist()

"""A backbone's perplexity bound, with its Monte Carlo error."""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from anchordlm.backbones.backbone import LOGITS_AT_ONCE, Backbone
from anchordlm.evaluation.statistics import estimate_limits, interval
from anchordlm.training.masked_diffusion import collate, corrupt, terms
from anchordlm.training.rows import TrainingRow
from anchordlm.utils import distributed
from anchordlm.utils.seeds import derive_seed

_MOST_TOKENS = 2**12  # in a batch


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
    """For each row, independent estimates of the bound on its negative log-likelihood."""
    codec, estimates = backbone.codec, np.zeros((len(rows), draws))
    jobs = sorted(np.ndindex(estimates.shape), key=lambda job: -len(rows[job[0]]["ids"]))
    tokens, done = min(_MOST_TOKENS, 2 * LOGITS_AT_ONCE // backbone.model.config.vocab_size), 0
    while done < len(jobs):
        part = jobs[done : (done := done + max(1, tokens // len(rows[jobs[done][0]]["ids"])))]
        masked = [corrupt(rows[row], codec, random.Random(derive_seed(rows[row]["ids"], draw))) for row, draw in part]
        batch = {name: each.to(backbone.device) for name, each in collate(masked, codec.pad_id).items()}
        batch["weights"].zero_()
        for (row, draw), value in zip(part, terms(backbone.model, **batch).bound.tolist(), strict=True):
            estimates[row, draw] = value * len(rows[row]["weights"])
    return estimates.tolist()

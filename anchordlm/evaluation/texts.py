"""The quality of unconditional samples, as ADLM measures it: generative perplexity, entropy and MAUVE."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.stats import entropy
from torch.nn.functional import cross_entropy

from anchordlm.causal_lm.loading import describe_causal_lm, load_causal_lm


def mean_entropy(samples: Sequence[Sequence[int]]) -> float:
    """Of each sample's own token frequencies, in nats. Repetition, which generative perplexity rewards, lowers it."""
    return fmean(float(entropy(list(Counter(ids).values()))) for ids in samples)


class Judge:
    """A causal LM that reads texts."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.tokenizer, self.context = describe_causal_lm(name, "judge")
        self.model = load_causal_lm(name, device, torch.float32)

    @torch.inference_mode()
    def read(self, texts: Sequence[str]) -> tuple[float | None, NDArray[np.float32]]:
        """The perplexity, pooled over all tokens but each text's first, and the last hidden state of each text."""
        nats, tokens, features = 0.0, 0, []
        for text in texts:
            ids = self.tokenizer.encode(text, truncation=True, max_length=self.context) or [self.tokenizer.eos_token_id]
            row = torch.tensor(ids, device=self.model.device)
            output = self.model(input_ids=row[None], output_hidden_states=True)
            nats += cross_entropy(output.logits[0, :-1], row[1:], reduction="sum").item()
            tokens += len(ids) - 1
            features.append(output.hidden_states[-1][0, -1].cpu().numpy())
        return math.exp(nats / tokens) if tokens else None, np.stack(features)


def mauve(real: NDArray[np.float32], written: NDArray[np.float32]) -> float:
    from mauve import compute_mauve  # an extra

    return float(compute_mauve(p_features=real, q_features=written).mauve)

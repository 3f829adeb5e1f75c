# TEMPORARY: scripts/benchmark_finetune.py should use diffusion_of(codec).corrupt and .collate, and masked.loss_terms.
import random
from typing import Any

from anchordlm.denoising.diffusion import pad_examples as collate  # noqa  # MOVED
from anchordlm.denoising.masked import MaskedDiffusion
from anchordlm.denoising.masked import loss_terms as terms  # noqa  # MOVED


def corrupt(row: Any, codec: Any, rng: random.Random) -> Any:
    return MaskedDiffusion(codec).corrupt(row, rng)

"""The masked-diffusion bound, in the low-variance form that LLaDA evaluates with, and its anchored form.

Mask exactly k of a response's L tokens, with k uniform on 1..L, and take the mean cross-entropy of those k. In
expectation that is the usual bound, the integral over t of (1/t) times the masked tokens' cross-entropy, divided by L.

The anchored NELBO (ADLM, AnCoder) adds the anchor network's cross-entropy on labelled tokens, under the same 1/k.
"""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from anchordlm.backbones.backbone import outputs_at
from anchordlm.backbones.codec import Codec
from anchordlm.training.rows import TrainingRow


class Terms(NamedTuple):
    """For each row, and for each position of its response. The first two are in nats."""

    bound: Tensor
    anchor: Tensor
    weight_error: Tensor  # squared, of the anchor weights that are predicted; 0 if none are


def corrupt(row: TrainingRow, codec: Codec, rng: random.Random) -> dict[str, Tensor]:
    """Only the response is ever masked. All but `input_ids` are laid out as the model's outputs are."""
    clean, start, length = np.array(row["ids"], dtype=np.int64), row["start"], len(row["weights"])
    masked, weights = np.zeros(len(clean), dtype=bool), np.zeros(len(clean), dtype=np.float32)
    masked[rng.sample(range(start, start + length), rng.randint(1, length))] = True
    weights[start : start + length] = row["weights"]
    outputs = {"targets": clean, "masked": masked, "weights": weights}
    arrays = {
        "input_ids": np.where(masked, codec.mask_id, clean),
        "attention_mask": np.ones_like(clean),
        **{name: np.roll(array, -1) if codec.shift else array for name, array in outputs.items()},
    }
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def collate(rows: Sequence[dict[str, Tensor]], pad_id: int) -> dict[str, Tensor]:
    return {
        name: pad_sequence([row[name] for row in rows], batch_first=True, padding_value=pad_id * (name == "input_ids"))
        for name in rows[0]
    }


def terms(
    model: Any, input_ids: Tensor, attention_mask: Tensor, targets: Tensor, masked: Tensor, weights: Tensor
) -> Terms:
    """Logits are made only where a term reads them.

    With two stages the anchor term covers labelled tokens whether masked or not, as in ADLM's code. With one it is a
    weight on the masked tokens' own cross-entropy, and so costs nothing.
    """
    places = masked.nonzero(as_tuple=True)
    labelled = weights.nonzero(as_tuple=True) if hasattr(getattr(model, "module", model), "denoiser") else None
    logits, predicted = outputs_at(model, input_ids, attention_mask, places[0], places[1], labelled)
    wanted = targets[places] if labelled is None else torch.cat([targets[places], targets[labelled]])
    losses, count = cross_entropy(logits.float(), wanted, reduction="none"), len(places[0])

    def by_row(where: tuple[Tensor, ...], values: Tensor) -> Tensor:
        return values.new_zeros(masked.shape).index_put(where, values).sum(1) / masked.sum(1)

    anchored, anchor_losses = (places, losses) if labelled is None else (labelled, losses[count:])
    errors = losses.new_zeros(count) if predicted is None else (predicted.float() - weights[places]).square()
    return Terms(
        by_row(places, losses[:count]), by_row(anchored, weights[anchored] * anchor_losses), by_row(places, errors)
    )

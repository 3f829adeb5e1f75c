"""Masked diffusion: noise replaces a token with the mask, and a token that is set normally stays.

The loss is the negative evidence lower bound (NELBO), in the low-variance form that LLaDA evaluates with. Mask exactly
k of a response's L tokens, with k uniform on 1..L, and take the mean cross-entropy of those k. In expectation that is
the usual bound, the integral over t of (1/t) times the masked tokens' cross-entropy, divided by L.

The anchored NELBO (ADLM: Rout et al., arXiv 2505.18456; AnCoder) adds the anchor network's cross-entropy on labelled
tokens. We weigh it by the same 1/k, where the paper has 1/(tL). The variant with one stage is our own.
"""

import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from anchordlm.backbones.backbone import Backbone, outputs_at
from anchordlm.core.decoding import UNIFORM_KEYS, Decoding
from anchordlm.denoising.blocks import plan_blocks
from anchordlm.denoising.diffusion import Diffusion, FilledCanvas, FillOptions, PinnedCanvas, TrainingRow
from anchordlm.denoising.dreamon import fill_resizing
from anchordlm.denoising.masked_sampler import MaskedSampler
from anchordlm.denoising.scheduler import Queue
from anchordlm.utils.errors import InputError


class MaskedDiffusion(Diffusion):
    objectives = ("masked_diffusion", "anchored")
    decoding_keys = tuple(key for key in Decoding.model_fields if key not in UNIFORM_KEYS)
    has_masks = True

    def check(self, decoding: Decoding) -> None:
        for key in UNIFORM_KEYS:
            if getattr(decoding, key) is not None:
                raise InputError(f"decoding.{key} is for DiffusionGemma, and this backbone has masks. Leave it out.")

    def fill(
        self, backbone: Backbone, rows: Sequence[PinnedCanvas], decoding: Decoding, options: FillOptions
    ) -> list[FilledCanvas]:
        """Gather all that `stream` yields. The sampler calls `stream`, so that is the method to override."""
        queue = Queue(backbone, [row.canvas for row in rows], None)
        work = partial(self.stream, backbone, rows, decoding=decoding, options=options)
        done = {index: row for finished in queue.run(work) for index, row in finished.items()}
        return [done[index] for index in range(len(rows))]

    def stream(
        self, backbone: Backbone, rows: Sequence[PinnedCanvas], queue: Queue, decoding: Decoding, options: FillOptions
    ) -> Iterator[dict[int, FilledCanvas]]:
        if rows[0].bounds:
            return fill_resizing(backbone, rows, queue, decoding, options.trace)
        return MaskedSampler(backbone, decoding, options).run(rows, queue)

    def corrupt(self, row: TrainingRow, rng: random.Random) -> dict[str, Tensor]:
        """Mask some of the response. All fields but `input_ids` are shifted as the model's outputs are."""
        clean, start, length = np.array(row["ids"], dtype=np.int64), row["start"], len(row["weights"])
        masked, weights = np.zeros(len(clean), dtype=bool), np.zeros(len(clean), dtype=np.float32)
        masked[rng.sample(range(start, start + length), rng.randint(1, length))] = True
        weights[start : start + length] = row["weights"]
        outputs = {"targets": clean, "masked": masked, "weights": weights}
        arrays = {
            "input_ids": np.where(masked, self.codec.mask_id, clean),
            "attention_mask": np.ones_like(clean),
            **{name: np.roll(array, -1) if self.codec.shift else array for name, array in outputs.items()},
        }
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def loss(self, model: Any, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        nelbo, anchor, weight_error = loss_terms(model, **batch)
        return {"bound": nelbo.mean(), "anchor_loss": anchor.mean(), "weight_loss": weight_error.mean()}

    @property
    def has_likelihood_bound(self) -> bool:
        return not self.codec.block

    def loss_weights(self, anchor_weight: float, trains_weight_head: bool) -> dict[str, Any]:
        return {"anchor_loss": anchor_weight, "weight_loss": 1 if trains_weight_head else None}

    def is_random(self, decoding: Decoding) -> bool:
        return decoding.is_random

    def revises_tokens(self, decoding: Decoding) -> bool:
        return bool(decoding.edits or decoding.remask)

    def decodings_to_try(self) -> list[dict[str, Any]]:
        """Return other orders and schedules. A saved search resumes by its length, so their order must not change."""
        orders = ["confidence", "anchors"]
        if self.codec.predicts_weights:
            orders.append("anchor_weights")
        even: list[dict[str, Any]] = [
            {"schedule": "even", "order": order} for order in (*orders, "margin", "left_to_right")
        ]
        adaptive: list[dict[str, Any]] = [
            {"schedule": "adaptive", "order": order, "threshold": threshold}
            for group in (orders, ["uncertain_anchors"])
            for threshold in (0.95, 0.8)
            for order in group
        ]
        by_context: list[dict[str, Any]] = [
            {"schedule": "even", "order": "context"},
            *({"schedule": "adaptive", "order": "context", "threshold": threshold} for threshold in (0.95, 0.8)),
        ]
        return [{**changes, "temperature": 0.0} for changes in (*even, *adaptive, *by_context)]

    def cache_key(self, row: PinnedCanvas, decoding: Decoding) -> object:
        """Return the row's blocks, so that steps which a short hole can't use make no difference."""
        if row.bounds:
            return decoding.steps
        blocks = plan_blocks(row, decoding, self.codec)
        if decoding.remask or decoding.eos_penalty or decoding.schedule == "adaptive":
            return blocks
        return [block._replace(steps=0) for block in blocks]


class LossTerms(NamedTuple):
    """Each row's losses for one position of its response. The first two are in nats."""

    nelbo: Tensor
    anchor: Tensor
    weight_error: Tensor  # squared, of the anchor weights that are predicted; 0 if none are


def loss_terms(
    model: Any, input_ids: Tensor, attention_mask: Tensor, targets: Tensor, masked: Tensor, weights: Tensor
) -> LossTerms:
    """Return a corrupted batch's losses. Logits are made only where a term reads them.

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
    return LossTerms(
        by_row(places, losses[:count]), by_row(anchored, weights[anchored] * anchor_losses), by_row(places, errors)
    )

"""The plain masked-diffusion objective, in the low-variance form that LLaDA evaluates with.

Mask exactly k of a response's L tokens, with k uniform on 1..L, and take the mean cross-entropy of those k. In
expectation that is the usual bound, the integral over t of (1/t) times the masked tokens' cross-entropy, divided by L.
"""

import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from anchordlm.backbones.backbone import logits_at
from anchordlm.canvas import Canvas

IGNORE = -100


def corrupt(canvas: Canvas, response: Sequence[int], mask_id: int, rng: random.Random) -> dict[str, Tensor]:
    """One training row. Only the response is ever masked."""
    clean = torch.tensor([*canvas.before, *response, *canvas.after])
    hidden = torch.tensor(rng.sample(range(canvas.length), rng.randint(1, canvas.length))) + len(canvas.before)
    labels = torch.full_like(clean, IGNORE)
    labels[hidden] = clean[hidden]
    return {"input_ids": clean.index_fill(0, hidden, mask_id), "labels": labels}


def collate(rows: Sequence[dict[str, Tensor]], pad_id: int) -> dict[str, Tensor]:
    def padded(tensors: list[Tensor], value: int) -> Tensor:
        return pad_sequence(tensors, batch_first=True, padding_value=value)

    return {
        "input_ids": padded([row["input_ids"] for row in rows], pad_id),
        "attention_mask": padded([torch.ones_like(row["input_ids"]) for row in rows], 0),
        "labels": padded([row["labels"] for row in rows], IGNORE),
    }


def loss(model: Any, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> Tensor:
    """The bound on the negative log-likelihood, in nats a token, averaged over the rows."""
    masked = labels != IGNORE
    rows, columns = masked.nonzero(as_tuple=True)
    logits = logits_at(model, input_ids, attention_mask, rows, columns)
    losses = cross_entropy(logits.float(), labels[rows, columns], reduction="none")
    return (losses / masked.sum(1)[rows]).sum() / len(labels)

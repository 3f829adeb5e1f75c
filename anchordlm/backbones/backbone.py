"""A frozen model that predicts masked tokens."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from anchordlm.backbones.codec import Codec
from anchordlm.denoising.decoding import Decoding


@dataclass(repr=False, eq=False)
class Backbone:
    """A model with its codec and recommended decoding. Building one freezes the model."""

    model: PreTrainedModel
    codec: Codec
    decoding: Decoding
    name: str
    revision: str | None = None

    def __post_init__(self) -> None:
        self.model.eval().requires_grad_(False)

    def __repr__(self) -> str:
        return f"Backbone({self.name!r}, device={self.device}, dtype={self.dtype})"

    @property
    def tokenizer(self) -> Any:
        return self.codec.tokenizer

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.dtype

    @torch.no_grad()
    def logits(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """[batch, length, vocabulary]. Row i predicts token i."""
        mask = None if attention_mask is None else attention_mask.to(self.device)
        return self.model(input_ids=torch.as_tensor(input_ids, device=self.device), attention_mask=mask).logits

    def predict(
        self, input_ids: Tensor, attention_mask: Tensor, rows: Tensor, columns: Tensor, holes: Tensor
    ) -> Tensor:
        """Float32 logits at the given positions, with -inf on the tokens that can't be written there.

        `holes` marks the positions that lie in a hole, which is filled to its end with plain text.
        """
        logits = logits_at(self.model, input_ids, attention_mask, rows, columns).float()
        special, bans = self._bans
        logits[:, special] += bans[holes.long()]
        logits[:, len(self.tokenizer) :] = -torch.inf  # some heads are padded past the vocabulary
        return logits

    @cached_property
    def _bans(self) -> tuple[Tensor, Tensor]:
        """The special tokens, and what is added to their logits in a response and in a hole."""
        special = sorted(self.codec.special_ids)
        unwritable = {self.codec.mask_id, self.codec.pad_id} - {self.codec.end_id}
        response = [-torch.inf if token in unwritable else 0.0 for token in special]
        bans = torch.tensor([response, [-torch.inf] * len(special)], device=self.device)
        return torch.tensor(special, device=self.device), bans


def logits_at(model: Any, input_ids: Tensor, attention_mask: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """[positions, vocabulary]. The vocabulary head runs on those positions alone.

    Each architecture names its head differently, but all feed it the trunk's last hidden state, so that is narrowed.
    """

    def narrow(_trunk: object, _inputs: object, output: Any) -> None:
        output.last_hidden_state = output.last_hidden_state[rows, columns][None]

    with model.base_model.register_forward_hook(narrow):
        return model(input_ids=input_ids, attention_mask=attention_mask).logits[0]

"""A linear head on the anchor network that predicts each position's anchor weight, for `order: anchor_weights`.

No gradient goes from it to the backbone, though its own counts in the norm by which all gradients are clipped.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

FILE = "weight_head.safetensors"
PREFIX = "weight_head."


def add_weight_head(model: PreTrainedModel, dtype: torch.dtype = torch.float32) -> nn.Module:
    """From now on the trunk's output has `anchor_weights`, as [row, token]. They start at 0."""
    head = nn.utils.skip_init(nn.Linear, model.config.hidden_size, 1, device=model.device, dtype=dtype)
    for weight in head.parameters():
        nn.init.zeros_(weight)

    def predict(_trunk: object, _inputs: object, output: Any) -> None:
        output.anchor_weights = head(output.last_hidden_state.detach().to(head.weight.dtype))[..., 0]

    model.weight_head = head
    model.base_model.register_forward_hook(predict, prepend=True)  # before any denoiser replaces the state
    return head


def with_weights(states: Tensor, weights: Tensor | None) -> Tensor:
    """The sampler carries a position's predicted weight as one more number after its state."""
    return states if weights is None else torch.cat([states, weights[..., None].to(states.dtype)], -1)

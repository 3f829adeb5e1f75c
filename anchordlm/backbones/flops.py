"""Floating-point operations, counted from a model's shape: two for each multiplication in its matrix products."""

from dataclasses import dataclass
from typing import Any, Self

import torch


@dataclass(frozen=True)
class Cost:
    token: int  # for each token that is fed
    pair: int  # for each key that a token attends to
    prediction: int  # for each position that the vocabulary head runs on

    @classmethod
    def of(cls, model: Any) -> Self:
        """Of a layer's experts, only those that a token is routed to count. Local attention counts as full."""
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
        config, second = model.config, getattr(model, "denoiser", None)
        trunk = {module for part in (model.base_model, second) if part for module in part.modules()}
        sizes = [0, 0]
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                sizes[module not in trunk] += module.in_features * module.out_features
            elif not isinstance(module, torch.nn.Embedding):  # such as a router, or GPT-2's own linear layer
                sizes[module not in trunk] += sum(
                    weight.numel() for weight in module.parameters(False) if weight.dim() == 2
                )
        sizes[0] += sizes[1] * hasattr(second, "from_logits")  # which reads the anchor logits of every token
        experts = sum(parameter[0].numel() for parameter in model.parameters() if parameter.dim() == 3)
        sizes[0] += experts * getattr(config, "num_experts_per_tok", 0)
        layers = config.num_hidden_layers + (len(second.layers) if second else 0)
        width = config.num_attention_heads * (getattr(config, "head_dim", None) or 0) or config.hidden_size
        return cls(2 * sizes[0], 4 * layers * width, 2 * sizes[1])

    def forward(self, fed: Any, seen: Any, predicted: Any) -> Any:
        """For numbers, or for arrays of them."""
        return fed * (self.token + seen * self.pair) + predicted * self.prediction

    def generation(self, prompt: int, written: int) -> int:
        """Left to right, with keys and values kept. The last token is never fed."""
        fed = prompt + written - 1
        return fed * self.token + fed * (fed + 1) // 2 * self.pair + written * self.prediction

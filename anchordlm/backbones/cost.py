"""What a model costs in floating-point operations and in memory, counted from its shape."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig

LOGITS_AT_ONCE = 2**26  # 256 MiB in float32
HEAD_BYTES = 6 * 4 * LOGITS_AT_ONCE  # those logits, and the tensors that sampling makes of them
# Tokens in a batch. More would gain no speed, and would leave less denoising for grading to overlap.
FULL_BATCH = {"cuda": 2**15, "cpu": 2**12}
TRAINED_BYTES = 16  # a float32 weight, its gradient and AdamW's two moments
_KEPT_FOR_BACKWARD = 3  # a layer keeps about this many times its working memory


@dataclass(frozen=True)
class Cost:
    """A model's FLOPs: two for each multiplication in its matrix products."""

    token: int  # for each token that is fed
    pair: int  # for each key that a token attends to
    prediction: int  # for each position that the vocabulary head runs on

    @classmethod
    def of(cls, model: Any) -> Self:
        """Count a model's FLOPs. Only the experts that a token is routed to count. Local attention counts as full."""
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
        config, denoiser = model.config, getattr(model, "denoiser", None)
        trunk = {module for part in (model.base_model, denoiser) if part for module in part.modules()}
        in_trunk = sum(map(_matrix_weights, trunk))
        in_head = sum(_matrix_weights(module) for module in model.modules() if module not in trunk)
        if hasattr(denoiser, "from_logits"):  # it reads the anchor logits of every token
            in_trunk += in_head
        one_expert = sum(parameter[0].numel() for parameter in model.parameters() if parameter.dim() == 3)
        in_trunk += one_expert * getattr(config, "num_experts_per_tok", 0)
        layers = config.num_hidden_layers + (len(denoiser.layers) if denoiser else 0)
        width = config.num_attention_heads * (getattr(config, "head_dim", None) or 0) or config.hidden_size
        return cls(2 * in_trunk, 4 * layers * width, 2 * in_head)

    def forward(self, fed: Any, seen: Any, predicted: Any) -> Any:
        """Return the FLOPs of one pass, from its tokens fed, attended to and predicted. Arrays work too."""
        return fed * (self.token + seen * self.pair) + predicted * self.prediction

    def generation(self, prompt: int, written: int) -> int:
        """Return the FLOPs of writing left to right with a KV cache. The last token is never fed."""
        fed = prompt + written - 1
        return fed * self.token + fed * (fed + 1) // 2 * self.pair + written * self.prediction


def _matrix_weights(module: torch.nn.Module) -> int:
    if isinstance(module, torch.nn.Linear):
        return module.in_features * module.out_features
    if isinstance(module, torch.nn.Embedding):
        return 0
    # Such as a router, or GPT-2's own linear layer.
    return sum(weight.numel() for weight in module.parameters(recurse=False) if weight.dim() == 2)


def without_weights(build: Callable[[PreTrainedConfig], Any], config: PreTrainedConfig) -> Any:
    """Build a model that has only its shapes."""
    with torch.device("meta"):
        return build(deepcopy(config))  # building changes a config


def count_weights(build: Callable[[PreTrainedConfig], Any], config: PreTrainedConfig) -> tuple[int, int]:
    """Return the number of all weights, and of those in the linear layers that quantizing shrinks."""
    model = without_weights(build, config)
    linear = (module for module in model.modules() if isinstance(module, torch.nn.Linear))
    head = model.get_output_embeddings()
    return model.num_parameters(), sum(layer.weight.numel() for layer in linear if layer is not head)


def causal_lm_weights(config: PreTrainedConfig) -> int:
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return count_weights(model_class, config)[0]


def bytes_per_token(config: PreTrainedConfig, itemsize: int, uses_kv_cache: bool, is_decoder: bool) -> int:
    """Estimate a token's memory at inference: one layer's activations, any KV cache, and a masked LM's logits."""
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    inner = max(inner, getattr(config, "num_experts_per_tok", getattr(config, "top_k_experts", 0)) * config.hidden_size)
    working = itemsize * (3 * inner + 4 * config.hidden_size) + 8 * config.hidden_size
    if not is_decoder:
        return working + 8 * config.vocab_size
    if not uses_kv_cache:
        return working
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    return working + itemsize * 2 * (config.num_hidden_layers + 1) * heads * head_size


def training_bytes_per_token(config: PreTrainedConfig, estimate: Any = bytes_per_token) -> int:
    """Estimate the activations that one layer keeps for a token's backward pass, in half precision."""
    return _KEPT_FOR_BACKWARD * estimate(config, 2, False, True)

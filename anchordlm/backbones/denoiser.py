"""The second stage of a two-stage backbone (ADLM: Rout et al., 2025). The stock model is the first, the anchor network.

With the coupling `logits` the denoiser reads a learned linear map of the anchor logits, as in the paper. With `hidden`
it reads the state that those logits are made from, which spares making them at every position. Its layers start as the
identity and it shares the vocabulary head, so with `hidden` adding one changes no prediction until it is trained.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaModel, PreTrainedConfig, PreTrainedModel

from anchordlm.backbones import attention
from anchordlm.backbones.narrowing import head_modules

FILE = "denoiser.safetensors"
PREFIX = "denoiser."


def denoiser_shape(config: PreTrainedConfig, layers: int) -> dict[str, Any]:
    """Layers of the anchor network's own size. The backbone's card keeps this."""
    heads = config.num_attention_heads
    return {
        "num_hidden_layers": layers,
        "hidden_size": config.hidden_size,
        "intermediate_size": getattr(config, "intermediate_size", None) or 4 * config.hidden_size,
        "num_attention_heads": heads,
        "num_key_value_heads": getattr(config, "num_key_value_heads", None) or heads,
        "head_dim": max(2, config.hidden_size // heads // 2 * 2),
        "initializer_range": 0.5 * config.hidden_size**-0.5,
        "rope_theta": _rope_theta(config),
    }


def _rope_theta(config: PreTrainedConfig) -> float:
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("full_attention", rope).get("rope_theta", 10_000.0)


def add_denoiser(
    model: PreTrainedModel, shape: dict[str, Any], dtype: torch.dtype = torch.float32, coupling: str = "hidden"
) -> nn.Module:
    """From now on the trunk's last hidden state is the denoiser's, and the anchor network's is `anchor_state`."""
    no_tokens = {"vocab_size": 1, "bos_token_id": None, "eos_token_id": None}
    config = LlamaConfig.from_dict({**shape, **no_tokens, "is_causal": False, "use_cache": False})
    config._attn_implementation = attention.NAME
    stage: Any = LlamaModel(config)
    stage.embed_tokens, stage.norm = nn.Identity(), nn.Identity()
    for index, layer in enumerate(stage.layers):
        nn.init.zeros_(layer.self_attn.o_proj.weight)
        nn.init.zeros_(layer.mlp.down_proj.weight)
        layer.self_attn.layer_idx = model.config.num_hidden_layers + index  # its own place in a cache
    between: list[nn.Module] = []
    if coupling == "logits":
        stage.from_logits = nn.Linear(model.config.vocab_size, config.hidden_size, dtype=dtype)
        between = [*head_modules(model), stage.from_logits]

    def denoise(_trunk: object, _inputs: object, given: dict[str, Tensor], output: Any) -> None:
        shared = {key: given[key] for key in ("attention_mask", "position_ids", "memory") if key in given}
        states = output.anchor_state = output.last_hidden_state
        for module in between:
            states = module(states)
        output.last_hidden_state = stage(inputs_embeds=states, **shared).last_hidden_state

    stage.layers.to(dtype)  # the rotary frequencies stay exact
    model.denoiser = stage.to(model.device)
    model.base_model.register_forward_hook(denoise, with_kwargs=True)
    return stage

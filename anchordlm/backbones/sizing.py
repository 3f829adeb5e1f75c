# TEMPORARY: use backbone_memory and rollout_memory in training/starting_model.py, and backbones/cost.py. Then delete this file.  # noqa
"""How much memory a model and a batch need."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, DiffusionGemmaForBlockDiffusion, PreTrainedConfig

from anchordlm.backbones.cost import LOGITS_AT_ONCE

# Tokens in a batch. More would gain no speed, and would leave less denoising for grading to overlap.
FULL_BATCH = {"cuda": 2**15, "cpu": 2**12}
HEAD_BYTES = 6 * 4 * LOGITS_AT_ONCE  # the logits in hand, and what sampling makes of them


def weight_counts(config: PreTrainedConfig, masked_lm: bool) -> tuple[int, int]:
    """All the weights, and those in the linear layers that quantizing shrinks. None is allocated."""
    with torch.device("meta"):
        classes: Any = (AutoModelForMaskedLM if masked_lm else AutoModelForCausalLM)._model_mapping
        is_gemma = config.model_type == "diffusion_gemma"
        kind: Any = DiffusionGemmaForBlockDiffusion if is_gemma else classes[type(config)]
        model = kind(config)
    linear = [
        module
        for module in model.modules()
        if isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings()
    ]
    return model.num_parameters(), sum(layer.weight.numel() for layer in linear)


def bytes_per_token(config: PreTrainedConfig, width: int, remembers: bool, is_decoder: bool) -> int:
    """One layer's working memory, any keys and values that are kept, and a masked LM's logits.

    `width` is the bytes in a number.
    """
    if config.model_type == "diffusion_gemma":  # its layers differ, and the first is the commonest kind
        config, remembers = config.text_config.per_layer_config[0], True
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    inner = max(inner, getattr(config, "num_experts_per_tok", getattr(config, "top_k_experts", 0)) * config.hidden_size)
    working = width * (3 * inner + 4 * config.hidden_size) + 8 * config.hidden_size
    if not is_decoder:
        return working + 8 * config.vocab_size
    head = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    kept = (
        2 * (config.num_hidden_layers + 1) * getattr(config, "num_key_value_heads", config.num_attention_heads) * head
    )
    return working + width * kept * remembers

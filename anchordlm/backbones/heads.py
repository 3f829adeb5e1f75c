"""The modules that follow a model's trunk: its vocabulary head, and the denoiser and weight head that we add."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaModel, PreTrainedConfig, PreTrainedModel

from anchordlm.backbones import attention

DENOISER_FILE, DENOISER_PREFIX = "denoiser.safetensors", "denoiser."
WEIGHT_HEAD_FILE, WEIGHT_HEAD_PREFIX = "weight_head.safetensors", "weight_head."


class Layout(NamedTuple):
    """The names of an architecture's modules."""

    layers: str  # in its trunk
    keys: tuple[str, ...]  # in a layer: those that make keys and values, which other positions read
    own: tuple[str, ...]  # in a layer: those whose output only the position itself reads
    head: tuple[str, ...]  # from the last hidden state to logits


LLAMA_LAYOUT = Layout(
    "layers", ("self_attn.k_proj", "self_attn.v_proj"), ("self_attn.q_proj", "self_attn.o_proj", "mlp"), ("lm_head",)
)
_BERT_LAYOUT = Layout(
    "encoder.layer",
    ("attention.self.key", "attention.self.value"),
    ("attention.self.query", "attention.output.dense", "intermediate", "output.dense"),
    ("cls",),
)
LAYOUTS = {
    **dict.fromkeys(("llama", "mistral", "ministral3", "qwen2", "qwen3", "qwen3_moe", "glm4_moe"), LLAMA_LAYOUT),
    **dict.fromkeys(("roberta", "xlm-roberta"), _BERT_LAYOUT._replace(head=("lm_head",))),
    "bert": _BERT_LAYOUT,
    "modernbert": Layout("layers", ("attn.Wqkv",), ("attn.Wo", "mlp"), ("head", "decoder")),
}


def head_modules(model: Any) -> list[nn.Module]:
    """Return the modules from the last hidden state to the logits, or none for a masked LM of unknown layout."""
    if model.config._attn_implementation == attention.NAME:
        return [model.get_output_embeddings()]
    layout = LAYOUTS.get(model.config.model_type)
    return [model.get_submodule(name) for name in layout.head] if layout else []


def denoiser_shape(config: PreTrainedConfig, layers: int) -> dict[str, Any]:
    """Return the config of a denoiser whose layers have the anchor network's size. The backbone's card keeps it."""
    heads, rope = config.num_attention_heads, getattr(config, "rope_parameters", None) or {}
    return {
        "num_hidden_layers": layers,
        "hidden_size": config.hidden_size,
        "intermediate_size": getattr(config, "intermediate_size", None) or 4 * config.hidden_size,
        "num_attention_heads": heads,
        "num_key_value_heads": getattr(config, "num_key_value_heads", None) or heads,
        "head_dim": max(2, config.hidden_size // heads // 2 * 2),
        "initializer_range": 0.5 * config.hidden_size**-0.5,
        "rope_theta": rope.get("full_attention", rope).get("rope_theta", 10_000.0),
    }


def add_denoiser(
    model: PreTrainedModel, shape: dict[str, Any], dtype: torch.dtype = torch.float32, coupling: str = "hidden"
) -> nn.Module:
    """Add the second stage of a two-stage backbone (ADLM: Rout et al., 2025). The stock model is the anchor network.

    The trunk's `last_hidden_state` becomes the denoiser's, and the anchor network's is kept as `anchor_state`.

    With the coupling `logits` the denoiser reads a learned linear map of the anchor logits, as in the paper. With
    `hidden` it reads the state that those logits are made from, which spares making them at every position. Its layers
    start as the identity and it shares the vocabulary head, so with `hidden` no prediction changes until it is trained.
    """
    no_tokens = {"vocab_size": 1, "bos_token_id": None, "eos_token_id": None}
    config = LlamaConfig.from_dict({**shape, **no_tokens, "is_causal": False, "use_cache": False})
    config._attn_implementation = attention.NAME
    denoiser: Any = LlamaModel(config)
    denoiser.embed_tokens, denoiser.norm = nn.Identity(), nn.Identity()
    for index, layer in enumerate(denoiser.layers):
        nn.init.zeros_(layer.self_attn.o_proj.weight)
        nn.init.zeros_(layer.mlp.down_proj.weight)
        layer.self_attn.layer_idx = model.config.num_hidden_layers + index  # its own place in a KV cache
    between: list[nn.Module] = []
    if coupling == "logits":
        denoiser.from_logits = nn.Linear(model.config.vocab_size, config.hidden_size, dtype=dtype)
        between = [*head_modules(model), denoiser.from_logits]

    def denoise(_trunk: object, _inputs: object, given: dict[str, Tensor], output: Any) -> None:
        shared = {key: given[key] for key in ("attention_mask", "position_ids", "kv_cache") if key in given}
        states = output.anchor_state = output.last_hidden_state
        for module in between:
            states = module(states)
        output.last_hidden_state = denoiser(inputs_embeds=states, **shared).last_hidden_state

    denoiser.layers.to(dtype)  # only the layers, so that the rotary frequencies stay exact
    model.denoiser = denoiser.to(model.device)
    model.base_model.register_forward_hook(denoise, with_kwargs=True)
    return denoiser


def add_weight_head(model: PreTrainedModel, dtype: torch.dtype = torch.float32) -> nn.Module:
    """Add a linear head that predicts each position's anchor weight, for `order: anchor_weights`.

    The trunk's output gains `anchor_weights`, as [row, token], which start at 0. No gradient goes from the head to the
    backbone, though the head's own gradient counts in the norm by which all are clipped.
    """
    head = nn.utils.skip_init(nn.Linear, model.config.hidden_size, 1, device=model.device, dtype=dtype)
    for weight in head.parameters():
        nn.init.zeros_(weight)

    def predict(_trunk: object, _inputs: object, output: Any) -> None:
        output.anchor_weights = head(output.last_hidden_state.detach().to(head.weight.dtype))[..., 0]

    model.weight_head = head
    model.base_model.register_forward_hook(predict, prepend=True)  # before any denoiser replaces the state
    return head

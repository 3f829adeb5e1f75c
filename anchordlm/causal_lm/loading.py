"""Load a causal LM, or only its tokenizer."""

import inspect
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, GenerationConfig

from anchordlm.utils.devices import pick_dtype
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import NO_REMOTE_CODE, ModelFiles, context_limit, read_model_files, reading


def load_causal_lm(name: str, device: torch.device, dtype: torch.dtype, revision: str | None = None) -> Any:
    files = ModelFiles.open(name, revision)
    files.fetch_small_files()
    files.find("generation_config.json")  # it has the end tokens
    files.fetch_weights()
    auto: Any = AutoModelForCausalLM
    with reading(f"the weights of '{name}'"):
        model, report = auto.from_pretrained(
            name, dtype=dtype, device_map=device, output_loading_info=True, **files.from_cache, **NO_REMOTE_CODE
        )
    if missing := report["missing_keys"]:
        raise InputError(
            f"'{name}' lacks {len(missing)} tensors, such as {min(missing)}, so it would predict noise. Use a "
            "checkpoint that was saved with its language-model head."
        )
    model.loss_type = model.loss_type or "ForCausalLM"  # transformers can't tell from GPT-2's class name, and warns
    model.get_output_embeddings().register_forward_pre_hook(_contiguous)
    return without_sampling_settings(model)


def _contiguous(head: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """Given a slice of the positions, torch reads a frozen head once for each row, and in bfloat16 copies it too."""
    return tuple(hidden.contiguous() for hidden in inputs)


def causal_lm_dtype(
    name: str, device: torch.device, dtype: str = "auto", revision: str | None = None, *, training: bool = False
) -> torch.dtype:
    """For its frozen weights."""
    return pick_dtype(device, dtype, read_model_files(name, revision)[0], training=training)


def without_sampling_settings(model: Any) -> Any:
    """Drop the publisher's own, since a repetition penalty, say, would bend the distribution."""
    tokens = {key: getattr(model.generation_config, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    model.generation_config = GenerationConfig(**tokens)
    return model


def count_positions_after_padding(model: Any) -> None:
    """TRL pads prompts on the left and gives no positions when it scores samples, though `generate` gave them.

    A model with absolute positions, such as GPT-2, would then be updated at other positions than it was sampled at.
    """
    trunk = unwrapped(model).base_model
    if takes(trunk, "position_ids"):
        trunk.register_forward_pre_hook(_with_positions, with_kwargs=True)


def positions_in(attention_mask: torch.Tensor) -> torch.Tensor:
    return (attention_mask.cumsum(1) - 1).clamp(min=0)


def _with_positions(_: Any, args: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    ids, mask = args[0] if args else inputs.get("input_ids"), inputs.get("attention_mask")
    if ids is None or inputs.get("position_ids") is not None or getattr(mask, "shape", None) != ids.shape:
        return None
    return args, inputs | {"position_ids": positions_in(inputs["attention_mask"])}


def describe_causal_lm(name: str, role: str = "policy", revision: str | None = None) -> tuple[Any, int]:
    """Its tokenizer and context limit, without its weights."""
    config, tokenizer = read_model_files(name, revision)
    is_masked_lm = any(architecture.endswith("MaskedLM") for architecture in config.architectures or [])
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or is_masked_lm or tokenizer.eos_token is None:
        raise InputError(f"The {role} '{name}' isn't a causal LM. Use one such as HuggingFaceTB/SmolLM2-135M-Instruct.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer, context_limit(config, tokenizer)


def unwrapped(model: Any) -> Any:
    """The causal LM inside a PeftModel, with its adapter's layers still in it. Any other model is itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(unwrapped(model).forward).parameters


def cache_keyword(model: Any) -> str:
    return "cache" if takes(model, "cache") else "past_key_values"  # transformers renamed it


def has_full_attention(config: Any) -> bool:
    """Whether every layer is full attention, and follows a mask and positions that we give it."""
    layers = getattr(config, "layer_types", None) or ()
    is_full = set(layers) == {"full_attention"} if layers else not getattr(config, "sliding_window", None)
    model: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return is_full and model.is_backend_compatible()

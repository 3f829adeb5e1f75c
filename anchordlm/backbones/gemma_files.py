"""What DiffusionGemma's small files say, and the config of a small new one."""

from typing import Any

from transformers import AutoConfig, DiffusionGemmaGenerationConfig, PreTrainedConfig

from anchordlm.backbones import scratch
from anchordlm.backbones.codec import Codec
from anchordlm.backbones.family import Family
from anchordlm.backbones.settings import Size
from anchordlm.core.decoding import Decoding
from anchordlm.utils.hub import ModelFiles

# The class always has a vision tower. This one is as small as can be, and is never run.
_NO_VISION = {
    "model_type": "gemma4_vision",
    **dict.fromkeys(["hidden_size", "intermediate_size", "head_dim", "position_embedding_size"], 4),
    **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads", "patch_size"], 1),
}
_NO_THOUGHT = "<|channel>thought\n<channel|>"


def read(files: ModelFiles, family: Family) -> tuple[PreTrainedConfig, Codec, Decoding]:
    config, tokenizer = files.read_config_and_tokenizer()
    theirs: Any = DiffusionGemmaGenerationConfig()
    if files.find("generation_config.json"):
        theirs = DiffusionGemmaGenerationConfig.from_pretrained(files.name, **files.from_cache)
    ends = [theirs.eos_token_id] if isinstance(theirs.eos_token_id, int) else [*(theirs.eos_token_id or ())]
    ends += [token for text, token in tokenizer.get_added_vocab().items() if text in family.end_tokens]
    _skip_thought(tokenizer)
    return config, codec_for(config, tokenizer, ends), recommended(config, theirs)


def _skip_thought(tokenizer: Any) -> None:
    """The model would open its reply with an empty thought, where positions are counted and anchors pinned."""
    if isinstance(template := tokenizer.chat_template, str) and "<|channel>" in template:
        asked = [{"role": "user", "content": "1"}]
        if not tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False).endswith(_NO_THOUGHT):
            tokenizer.chat_template += f"{{%- if add_generation_prompt -%}}{_NO_THOUGHT}{{%- endif -%}}"


def codec_for(config: PreTrainedConfig, tokenizer: Any, ends: list[int]) -> Codec:
    stand_in = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    context = config.text_config.max_position_embeddings
    return Codec(tokenizer, context, stand_in, ends, uniform_canvas=config.canvas_length)


def generation_settings(theirs: Any) -> Any:
    """With transformers' defaults for what a checkpoint leaves out, as its `generate` has them."""
    settings = DiffusionGemmaGenerationConfig()
    for values in (vars(theirs), settings._get_default_generation_params()):
        vars(settings).update({key: value for key, value in values.items() if getattr(settings, key, None) is None})
    return settings


def recommended(config: PreTrainedConfig, theirs: Any = None) -> Decoding:
    settings = generation_settings(theirs or DiffusionGemmaGenerationConfig())
    return Decoding(
        length=config.canvas_length,
        block=config.canvas_length,
        temperature=settings.t_max,
        final_temperature=settings.t_min,
        entropy_bound=settings.sampler_config.entropy_bound,
        stop_entropy=settings.confidence_threshold,
        stable_steps=settings.stability_threshold,
    )


def new_config(size: Size, tokenizer: Any, canvas: int) -> PreTrainedConfig:
    """Its last layer attends to the whole prompt, as the class demands. Each token goes to one of two experts."""
    head = size.width // size.heads
    text = scratch.shape(size, tokenizer) | {
        **{"num_key_value_heads": size.heads, "head_dim": head, "global_head_dim": head},
        **{"num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": size.width // 2},
        "layer_types": ["sliding_attention"] * (size.layers - 1) + ["full_attention"],
        "rope_parameters": {
            kind: {"rope_type": "default", "rope_theta": 1000.0} for kind in ("sliding_attention", "full_attention")
        },
    }
    unused = dict.fromkeys(["boi_token_id", "eoi_token_id", "image_token_id"], len(tokenizer))
    parts = {"text_config": text, "vision_config": _NO_VISION, "initializer_range": size.width**-0.5}
    return AutoConfig.for_model("diffusion_gemma", canvas_length=canvas, **parts, **unused)

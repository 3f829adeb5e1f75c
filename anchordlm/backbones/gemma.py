"""DiffusionGemma: a causal encoder caches the prompt, and a decoder denoises one canvas at a time.

The decoder also reads what it predicted a step before, which is called self-conditioning.
"""

import os
import re
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from transformers import (
    AutoConfig,
    DiffusionGemmaForBlockDiffusion,
    DiffusionGemmaGenerationConfig,
    DynamicCache,
    PreTrainedConfig,
    PreTrainedModel,
)

from anchordlm.backbones import scratch
from anchordlm.backbones.architectures import Architecture, Setup
from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.codec import Codec
from anchordlm.backbones.cost import Cost, bytes_per_token
from anchordlm.backbones.families import Config, Family
from anchordlm.backbones.settings import Size
from anchordlm.core.decoding import Decoding
from anchordlm.utils import distributed
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import ModelFiles
from anchordlm.utils.logging import log

# The class always has a vision tower. This one is as small as can be, and is never run.
_NO_VISION = {
    "model_type": "gemma4_vision",
    **dict.fromkeys(["hidden_size", "intermediate_size", "head_dim", "position_embedding_size"], 4),
    **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads", "patch_size"], 1),
}
_NO_THOUGHT = "<|channel>thought\n<channel|>"
_FROZEN = re.compile(r"vision|\.router\.")  # as its makers fine-tune it
_ADAPTED = re.compile(r"(language_model|decoder)\.layers\.\d+\.(self_attn|mlp)\.")
_WEIGHTS_SHARE = 0.8  # of a GPU's free memory; the rest is for rollouts and a policy
_STACKS = ("model.encoder.language_model.layers", "model.decoder.layers")  # the same weights, so the same GPU


@dataclass
class EncoderCache:
    """The encoder's keys and values for a batch. Rows are padded on the left, so a sliding window holds real tokens."""

    trunk: Any  # a DiffusionGemmaModel
    cache: DynamicCache
    real: Tensor  # [row, token]: false on padding
    _layout: tuple[int, dict[str, Any]] | None = None  # a canvas's width, with its masks and positions

    @classmethod
    def of(cls, trunk: Any, rows: Sequence[Sequence[int]]) -> Self:
        """Encode the rows. Equal ones, such as a group's, are encoded once."""
        distinct = {row: index for index, row in enumerate(dict.fromkeys(map(tuple, rows)))}
        width, device = max(map(len, distinct)), trunk.decoder.embed_tokens.weight.device
        ids = torch.tensor([[0] * (width - len(row)) + list(row) for row in distinct], device=device)
        real = torch.tensor([[False] * (width - len(row)) + [True] * len(row) for row in distinct], device=device)
        context = cls(trunk, DynamicCache(config=trunk.config.text_config), real[:, :0])
        context.extend(ids, real)
        return context if len(distinct) == len(rows) else context.select([distinct[tuple(row)] for row in rows])

    def extend(self, ids: Tensor, real: Tensor | None = None) -> None:
        """Encode more tokens after those that are cached."""
        self.real = torch.cat([self.real, torch.ones_like(ids, dtype=torch.bool) if real is None else real], 1)
        self._layout = None
        positions = (self.real.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        encoder = self.trunk.encoder.language_model
        encoder(input_ids=ids, attention_mask=self.real, position_ids=positions, cache=self.cache)

    def select(self, rows: Sequence[int]) -> Self:
        cache = copy(self.cache)
        cache.layers = list(map(copy, cache.layers))
        cache.batch_select_indices(torch.tensor(rows))
        return type(self)(self.trunk, cache, self.real[list(rows)])

    def decode(self, canvas: Tensor, expected: Tensor | None = None) -> Tensor:
        """Return the decoder's last hidden states. `expected` holds the embeddings that it expected a step before.

        transformers would compute those from the logits of the whole batch, which take 128 MiB for each row.
        """
        decoder = self.trunk.decoder
        if self._layout is None or self._layout[0] != canvas.shape[1]:
            visible = torch.nn.functional.pad(self.real, (0, canvas.shape[1]), value=True)
            like = torch.empty(*canvas.shape, 0, dtype=decoder.embed_tokens.weight.dtype, device=canvas.device)
            masks = decoder.create_diffusion_decoder_attention_mask(self.trunk.config, like, self.cache, visible)
            positions = self.real.sum(1, keepdim=True) + torch.arange(canvas.shape[1], device=canvas.device)
            self._layout = canvas.shape[1], {"decoder_attention_mask": masks, "decoder_position_ids": positions}

        def condition(_: Any, inputs: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            return inputs if expected is None else (inputs[0], expected.to(inputs[1]))

        with decoder.self_conditioning.register_forward_pre_hook(condition):
            return decoder(decoder_input_ids=canvas, cache=self.cache, **self._layout[1])[0].to(canvas.device)


def capped_logits(model: Any, states: Tensor) -> Tensor:
    cap = model.final_logit_softcapping
    return torch.tanh(model.lm_head(states).float() / cap) * cap


def expected_embeddings(model: Any, probabilities: Tensor) -> Tensor:
    table = model.model.decoder.embed_tokens
    return probabilities.to(table.weight.dtype) @ table.weight * table.embed_scale.to(table.weight.dtype)


class GemmaBackbone(Backbone):
    @property
    def device(self) -> torch.device:
        """The device of its embeddings and its head. Its layers may lie on other GPUs."""
        return self.model.get_output_embeddings().weight.device

    @property
    def decoder(self) -> Any:
        return self.model.base_model.decoder

    @property
    def is_decoder(self) -> bool:
        return True

    @cached_property
    def default_steps(self) -> int:
        """The most steps for each canvas, where `decoding.steps` isn't given."""
        return _with_defaults(self.model.generation_config).max_denoising_steps

    def logits(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        raise InputError("DiffusionGemma has no mask to predict. Use `denoise`, or call `backbone.model` itself.")

    def head(self, hidden: Tensor) -> Tensor:
        return capped_logits(self.model, hidden)

    def writable(self, logits: Tensor, text_only: Tensor, may_expand: Tensor | None = None) -> Tensor:
        """Ban special tokens only in plain text. A response may hold any token, as under transformers' own sampler."""
        special = self._bans[0]
        logits[:, special] = logits[:, special].masked_fill(text_only[:, None], -torch.inf)
        logits[:, self._tokenizer_size :].masked_fill_(text_only[:, None], -torch.inf)
        return logits

    @staticmethod
    def cost_of(model: Any) -> Cost:
        """The model's FLOPs. The encoder shares the decoder's weights, and each prediction is embedded again."""
        config, decoder = model.config.text_config, model.base_model.decoder
        linear = [module for module in decoder.modules() if isinstance(module, torch.nn.Linear)]
        experts = sum(weight[0].numel() for weight in decoder.parameters() if weight.dim() == 3) * config.top_k_experts
        token = sum(module.in_features * module.out_features for module in linear) + experts
        widths = sum(config.num_attention_heads * layer.self_attn.head_dim for layer in decoder.layers)
        return Cost(2 * token, 4 * widths, 4 * config.hidden_size * config.vocab_size)

    @staticmethod
    def bytes_per_token(config: PreTrainedConfig, itemsize: int, uses_kv_cache: bool, is_decoder: bool) -> int:
        """Estimate from the first layer, which is of the commonest kind. The encoder always has a KV cache."""
        return bytes_per_token(config.text_config.per_layer_config[0], itemsize, True, is_decoder)


@dataclass(frozen=True)
class DiffusionGemma(Architecture):
    """DiffusionGemma, run on transformers' own class. Verified: samples.

    It has no mask token. A causal encoder reads the prompt, and a decoder refines random tokens, 256 at a time. So
    rollouts are random even at temperature 0. An anchor can't steer an earlier block of 256.

    The anchors are our own design. They are written into the decoder's input at every step, and no end token may
    precede the last one. We append an empty thinking section to the prompt, so position 0 is the answer's first token.

    `finetune` follows the makers' recipe, as TRL's example gives it. The router and the vision tower stay frozen. It
    can't be quantized, compiled, sharded by FSDP, or used for anything that needs masks: revisers, `reinforce`,
    `finetune.objective=anchored` or likelihoods. Weights that don't fit on one GPU are spread over several, which has
    not been run on GPUs.
    """

    family: Family
    backbone_class = GemmaBackbone
    # The encoder's last layer gives the decoder only its keys and values, and an expert may get no token.
    has_unused_parameters = True

    def read(self, files: ModelFiles, published: Config) -> Setup:
        config, tokenizer = files.read_config_and_tokenizer()
        generation: Any = DiffusionGemmaGenerationConfig()
        if files.find("generation_config.json"):
            generation = DiffusionGemmaGenerationConfig.from_pretrained(files.name, **files.from_cache)
        eos = generation.eos_token_id
        ends = [eos] if isinstance(eos, int) else list(eos or ())
        ends += [token for text, token in tokenizer.get_added_vocab().items() if text in self.family.end_tokens]
        _skip_thought(tokenizer)
        return _setup(config, tokenizer, ends, generation)

    def from_scratch(self, size: Size, tokenizer: Any, canvas_size: int) -> Setup:
        return _setup(new_config(size, tokenizer, canvas_size), tokenizer, [], DiffusionGemmaGenerationConfig())

    def build(self, config: PreTrainedConfig) -> PreTrainedModel:
        return DiffusionGemmaForBlockDiffusion(config)  # type: ignore[arg-type]

    def load(self, name: str, config: PreTrainedConfig, to_train: bool, **options: Any) -> Any:
        options["device_map"] = _device_map(config, options["device_map"], options["dtype"], to_train)
        return DiffusionGemmaForBlockDiffusion.from_pretrained(name, **options)

    def check_options(self, **options: object) -> None:
        for name in ("quantize", "compile", "cuda_graphs"):
            if options.get(name):
                raise InputError(
                    f"{name} doesn't apply to DiffusionGemma, whose weights are mostly experts. Leave it out."
                )
        for name in ("denoiser_layers", "fsdp"):
            if options.get(name):
                raise InputError(f"finetune.{name} doesn't apply to DiffusionGemma. Leave it out.")

    def is_frozen(self, weight_name: str) -> bool:
        return bool(_FROZEN.search(weight_name))

    def takes_lora(self, layer_name: str) -> bool:
        return bool(_ADAPTED.search(layer_name))


def _setup(config: PreTrainedConfig, tokenizer: Any, ends: list[int], generation: Any) -> Setup:
    size, text, settings = config.canvas_length, config.text_config, _with_defaults(generation)
    unused_mask = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
    codec = Codec(tokenizer, text.max_position_embeddings, unused_mask, ends, canvas_size=size)
    codec.diffusion, codec.vocab_size = "uniform", text.vocab_size
    decoding = Decoding(
        length=size,
        block=size,
        temperature=settings.t_max,
        final_temperature=settings.t_min,
        entropy_bound=settings.sampler_config.entropy_bound,
        stop_entropy=settings.confidence_threshold,
        stable_steps=settings.stability_threshold,
    )
    return config, codec, decoding


def _skip_thought(tokenizer: Any) -> None:
    """End the prompt with an empty thought. The model would otherwise write one, and shift every anchor's position."""
    if isinstance(template := tokenizer.chat_template, str) and "<|channel>" in template:
        asked = [{"role": "user", "content": "1"}]
        if not tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False).endswith(_NO_THOUGHT):
            tokenizer.chat_template += f"{{%- if add_generation_prompt -%}}{_NO_THOUGHT}{{%- endif -%}}"


def _with_defaults(generation: Any) -> Any:
    """Complete a checkpoint's generation config with transformers' defaults, as its `generate` does."""
    settings = DiffusionGemmaGenerationConfig()
    for values in (vars(generation), settings._get_default_generation_params()):
        vars(settings).update({key: value for key, value in values.items() if getattr(settings, key, None) is None})
    return settings


def new_config(size: Size, tokenizer: Any, canvas: int) -> PreTrainedConfig:
    """Return the config of a small model with two experts. The class demands full attention in the last layer."""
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


def _device_map(config: PreTrainedConfig, device: torch.device, dtype: torch.dtype, to_train: bool) -> Any:
    """Spread the layers over several GPUs if one is too small. Each of N processes has every Nth GPU from its own."""
    if device.type != "cuda":
        return device
    ours = range(device.index, torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    room = {gpu: int(_WEIGHTS_SHARE * torch.cuda.mem_get_info(gpu)[0]) for gpu in ours}
    places = spread(config, dtype.itemsize, room)
    if len(gpus := set(places.values())) > 1:
        if to_train and distributed.size() > 1:
            raise InputError(
                f"The backbone needs {len(gpus)} GPUs, and several processes can train it only on one each. Fine-tune "
                "it in one process, without torchrun."
            )
        log.info("The backbone is spread over the GPUs %s.", ", ".join(map(str, sorted(gpus))))
    return places if len(gpus) > 1 else device


def spread(config: PreTrainedConfig, itemsize: int, room: Mapping[Any, int]) -> dict[str, Any]:
    """Return each module's device. `room` has each device's bytes, and the first takes all outside the layers."""
    with torch.device("meta"):
        model = DiffusionGemmaForBlockDiffusion(config)  # type: ignore[arg-type]
    layers = [itemsize * sum(weight.numel() for weight in layer.parameters()) for layer in model.model.decoder.layers]
    devices, total = list(room), itemsize * model.num_parameters()
    leaves = (
        name for name, module in model.named_modules() if not name.startswith(_STACKS) and not [*module.children()]
    )
    places = {name: devices[0] for name in leaves if ".vision_tower" not in name}
    places["model.encoder.vision_tower"], left = devices[0], room[devices[0]] - total + sum(layers)
    for index, size in enumerate(layers):
        while left < size:
            if not (devices := devices[1:]):
                raise InputError(
                    f"The backbone's weights take {total / 2**30:.1f} GiB, and this process's GPUs have room for "
                    f"{sum(room.values()) / 2**30:.1f}. Show it more GPUs, or start fewer processes."
                )
            left = room[devices[0]]
        places |= {f"{stack}.{index}": devices[0] for stack in _STACKS}
        left -= size
    return places

"""The model that training starts from. Only a denoiser that reads logits changes its predictions before training."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from anchordlm.backbones import weight_head
from anchordlm.backbones.attention import annealed
from anchordlm.backbones.backbone import Backbone, logits_at
from anchordlm.backbones.denoiser import PREFIX, add_denoiser, denoiser_shape
from anchordlm.backbones.description import Denoiser, Description
from anchordlm.backbones.loading import check_runs, load_model
from anchordlm.backbones.narrowing import LAYOUTS
from anchordlm.backbones.settings import SCRATCH, Lora
from anchordlm.training.settings import Finetune, Tuning
from anchordlm.utils import distributed
from anchordlm.utils.devices import pick_device, pick_dtype
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import ModelFiles

_NOT_FOR_GEMMA = ("denoiser_layers", "predict_weights", "fsdp")
_FROZEN_IN_GEMMA = re.compile(r"vision|\.router\.")  # as its makers fine-tune it
_ADAPTED_IN_GEMMA = re.compile(r"(language_model|decoder)\.layers\.\d+\.(self_attn|mlp)\.")


def check_start(tunings: Mapping[str, Tuning], checkpoint: Description, quantize: str | None) -> None:
    has_adapter = bool(checkpoint.adapter)
    for name, settings in tunings.items():
        if checkpoint.codec.block:
            raise InputError(f"{name} needs a model with full attention, not a block model.")
        _check_noise(name, settings, bool(checkpoint.codec.uniform_canvas))
        if quantize:
            raise InputError(f"{name} can't train a quantized model. Set backbone.quantize=null, and use {name}.lora.")
        if has_adapter and not settings.lora:
            raise InputError(f"The backbone has an adapter. To train that further, set {name}.lora={{}}.")
        if checkpoint.adapter and settings.lora:
            _check_rank(name, settings.lora, checkpoint.parts[-1])
        has_adapter = bool(settings.lora)
    if isinstance(finetune := tunings.get("finetune"), Finetune):
        _check_denoiser(finetune, checkpoint)


def _check_rank(stage: str, lora: Lora, adapter: ModelFiles) -> None:
    """Refuse another rank or alpha than that of the adapter that is trained further."""
    config = adapter.read_json("adapter_config.json") or {}
    its_own = {"rank": config.get("r"), "alpha": config.get("lora_alpha")}
    for key, value in lora.model_dump(exclude_defaults=True).items():
        if value != its_own[key]:
            raise InputError(
                f"{stage}.lora.{key} is {value}, but the backbone's adapter, which is trained further, has "
                f"{its_own[key]}. Set {stage}.lora={{}}."
            )


def _check_denoiser(settings: Finetune, checkpoint: Description) -> None:
    if second := checkpoint.denoiser:
        layers = second.shape["num_hidden_layers"]
        is_asked_for = settings.denoiser_layers or settings.coupling == "logits"
        if is_asked_for and (settings.denoiser_layers or layers, settings.coupling) != (layers, second.coupling):
            raise InputError(
                f"The backbone already has a denoiser. Set finetune.denoiser_layers={layers} and "
                f"finetune.coupling={second.coupling}."
            )
    elif settings.coupling == "logits":
        if not settings.denoiser_layers:
            raise InputError("finetune.coupling joins two stages. Set finetune.denoiser_layers, or leave it out.")
        if checkpoint.family is None and checkpoint.config.model_type not in LAYOUTS:
            raise InputError(f"The head of a {checkpoint.config.model_type} isn't known. Use finetune.coupling=hidden.")


def _check_noise(name: str, settings: Tuning, is_uniform: bool) -> None:
    if not isinstance(settings, Finetune):
        if is_uniform:
            raise InputError(f"{name} scores masked tokens, and DiffusionGemma has no masks. Use finetune.")
    elif is_uniform != (settings.objective == "uniform_diffusion"):
        fitting = "uniform_diffusion" if is_uniform else "masked_diffusion or anchored"
        raise InputError(f"finetune.objective={settings.objective} doesn't apply to this backbone. Use {fitting}.")
    elif is_uniform and (key := next((key for key in _NOT_FOR_GEMMA if getattr(settings, key)), None)):
        raise InputError(f"finetune.{key} doesn't apply to DiffusionGemma. Leave it out.")


def check_devices(tunings: Mapping[str, Tuning], device: str) -> None:
    on_gpus = pick_device(device).type == "cuda"
    for name, settings in tunings.items():
        if settings.precision == "float16" and not on_gpus:
            raise InputError(f"{name}.precision=float16 needs a GPU. Use float32.")
        if isinstance(settings, Finetune) and settings.fsdp and not (on_gpus and distributed.size() > 1):
            raise InputError("finetune.fsdp needs several GPUs. Start with torchrun, or set finetune.fsdp=false.")


def starting_model(where: str, settings: Tuning, checkpoint: Description) -> tuple[PreTrainedModel, Description]:
    """Weights that are trained are in float32. Under LoRA the frozen ones take the backbone's dtype."""
    device = pick_device(where)
    dtype = pick_dtype(device, settings.precision, checkpoint.config, training=True) if settings.lora else torch.float32
    model = load_model(checkpoint, device, dtype, to_train=True)
    is_gemma = bool(checkpoint.codec.uniform_canvas)
    if checkpoint.family and checkpoint.weights != SCRATCH and not is_gemma:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            _try_out(Backbone(model, checkpoint.codec, checkpoint.decoding, checkpoint.weights))
    if settings.lora and not checkpoint.adapter:
        trunk = set(model.base_model.modules())
        is_transposed = any(isinstance(module, Conv1D) for module in trunk)
        layers = [
            name for name, each in model.named_modules() if each in trunk and type(each) in (torch.nn.Linear, Conv1D)
        ]
        layers = list(filter(_ADAPTED_IN_GEMMA.search, layers)) if is_gemma else layers
        rank: dict[str, Any] = {"r": settings.lora.rank, "lora_alpha": settings.lora.alpha}
        inject_adapter_in_model(LoraConfig(target_modules=layers, fan_in_fan_out=is_transposed, **rank), model)
    if isinstance(settings, Finetune) and settings.denoiser_layers and not checkpoint.denoiser:
        shape = denoiser_shape(checkpoint.config, settings.denoiser_layers)
        add_denoiser(model, shape, coupling=settings.coupling)
        checkpoint = replace(checkpoint, denoiser=Denoiser(shape, None, settings.coupling))
    predicts_weights = isinstance(settings, Finetune) and settings.trains_weight_head
    if predicts_weights and not checkpoint.weight_head:
        weight_head.add_weight_head(model)
    for name, weight in model.named_parameters():
        is_trained = not settings.lora or ".lora_" in name or name.startswith(PREFIX)
        is_trained = predicts_weights if name.startswith(weight_head.PREFIX) else is_trained
        if weight.requires_grad_(is_trained and not (is_gemma and _FROZEN_IN_GEMMA.search(name))).requires_grad:
            weight.data = weight.data.float()
    return model, checkpoint


def _try_out(backbone: Backbone) -> None:
    """A class that can't be trained, or whose result wouldn't load, shows now and not after the run."""
    ids = torch.full((1, 3), backbone.codec.mask_id, device=backbone.device)
    one = ids.new_zeros(1)
    try:
        if len(logits_at(backbone.model, ids, annealed(torch.ones_like(ids), 0.5), one, one)) != 1:
            raise ValueError("its head doesn't read its trunk's output")
    except (ValueError, RuntimeError, TypeError, IndexError) as error:
        raise InputError(
            f"The class of '{backbone.name}' can't be trained as a diffusion model ({error}). Use one that goes "
            "through transformers' attention interface, such as llama, qwen3 or gpt2."
        ) from error
    check_runs(backbone)

"""Before a backbone trains: check its stages, estimate their memory, and build the model that they start from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from anchordlm.backbones import backbone, cost
from anchordlm.backbones.loading import load_model
from anchordlm.backbones.settings import SCRATCH, BackboneSettings, Lora
from anchordlm.backbones.spec import BackboneSpec, DenoiserSpec
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import Task
from anchordlm.denoising import diffusion_of
from anchordlm.denoising.batch import uses_kv_cache
from anchordlm.policy.card import read_policy_card
from anchordlm.policy.loading import find_policy
from anchordlm.policy.proposals import canvas_length
from anchordlm.training.estimators import find_estimator
from anchordlm.training.settings import ORACLE, Finetune, Reinforce, Tuning
from anchordlm.utils import distributed
from anchordlm.utils.devices import DTYPES, pick_device, pick_dtype
from anchordlm.utils.errors import InputError, errors_at
from anchordlm.utils.hub import ModelFiles

_BY_ANCHOR_WEIGHTS = Decoding(order="anchor_weights", schedule="adaptive")
_QUANTIZED_BYTES = {"4bit": 0.5625, "8bit": 1, "int8": 1, "fp8": 1}  # 4 bits, and a float32 scale for each 64 weights


def default_objective(spec: BackboneSpec) -> str:
    """Return the `finetune.objective` that this backbone takes where the recipe names none."""
    return diffusion_of(spec.codec).objectives[0]


def spec_after_finetune(spec: BackboneSpec, finetune: Finetune | None, requested: Decoding) -> BackboneSpec:
    """Return the spec with the decoding that it will recommend once `finetune` has run.

    A backbone whose weight head is trained decodes by it, unless the recipe has `requested` an order or a schedule.
    """
    if not (finetune and finetune.trains_weight_head):
        return spec
    named = requested.model_dump(include=_BY_ANCHOR_WEIGHTS.model_fields_set, exclude_unset=True)
    return replace(spec, decoding=_BY_ANCHOR_WEIGHTS.model_copy(update=named).over(spec.decoding))


def check_training(
    stages: Mapping[str, Tuning],
    spec: BackboneSpec,
    decoding: Decoding,
    tasks: Sequence[Task],
    *,
    quantize: str | None,
    device: str | None,
    alongside: bool,
) -> None:
    """Refuse stages that can't train this backbone on these tasks. No weights are loaded.

    `device` is None if the recipe may be meant for another machine. `alongside` says whether rounds with a policy
    follow.
    """
    _check_start(stages, spec, quantize)
    for settings in stages.values():
        if isinstance(settings, Reinforce):
            _check_reinforce(settings, spec, decoding, tasks)
            _check_anchors(settings.anchors, tasks)
        elif isinstance(settings, Finetune) and settings.trains_weight_head:
            is_used_later = alongside or ("reinforce" in stages and not settings.denoiser_layers)
            if is_used_later and not (settings.steps or spec.weight_head):
                raise InputError(
                    "finetune.predict_weights needs finetune.steps above 0, as the backbone has no such head."
                )
    if device is not None:
        _check_devices(stages, device)


def _check_anchors(policy: str | None, tasks: Sequence[Task]) -> None:
    """Refuse a policy in `reinforce.anchors` that has nothing to pin on these tasks."""
    if not policy or policy == ORACLE:
        return
    card = read_policy_card(find_policy(policy))
    if card.revises:
        raise InputError(
            f"reinforce.anchors pins a policy's anchors before a rollout, and the reviser in {policy} only changes a "
            "finished one. Leave it out. To train the backbone on a reviser's successes, use `alongside`."
        )
    if card.composer and not any(task.constraints for task in tasks):
        raise InputError(
            f"The composer in {policy} pins what constraints require, and no training task has any. Add some, or "
            "leave reinforce.anchors out."
        )


def _check_start(stages: Mapping[str, Tuning], spec: BackboneSpec, quantize: str | None) -> None:
    """Refuse a backbone that these stages can't start from."""
    has_adapter = bool(spec.adapter)
    for name, settings in stages.items():
        if spec.codec.block:
            raise InputError(f"{name} needs a model with full attention, not a block model.")
        if isinstance(settings, Finetune):
            _check_objective(settings, spec)
            _check_denoiser(settings, spec)
        elif not diffusion_of(spec.codec).has_masks:
            raise InputError(f"{name} scores masked tokens, and this backbone has no masks. Use finetune.")
        if quantize:
            raise InputError(f"{name} can't train a quantized model. Set backbone.quantize=null, and use {name}.lora.")
        if has_adapter and not settings.lora:
            raise InputError(f"The backbone has an adapter. To train that further, set {name}.lora={{}}.")
        if spec.adapter and settings.lora:
            _check_rank(name, settings.lora, spec.parts[-1])
        has_adapter = bool(settings.lora)


def _check_objective(settings: Finetune, spec: BackboneSpec) -> None:
    diffusion = diffusion_of(spec.codec)
    if settings.objective not in diffusion.objectives:
        fitting = " or ".join(diffusion.objectives)
        raise InputError(f"finetune.objective={settings.objective} doesn't apply to this backbone. Use {fitting}.")
    spec.architecture.check_options(denoiser_layers=settings.denoiser_layers, fsdp=settings.fsdp)
    if settings.predict_weights and not diffusion.has_masks:
        raise InputError("finetune.predict_weights doesn't apply to a backbone with no masks. Leave it out.")


def _check_denoiser(settings: Finetune, spec: BackboneSpec) -> None:
    if spec.denoiser:
        layers, coupling = spec.denoiser.shape["num_hidden_layers"], spec.denoiser.coupling
        is_asked_for = settings.denoiser_layers or settings.coupling == "logits"
        if is_asked_for and (settings.denoiser_layers or layers, settings.coupling) != (layers, coupling):
            raise InputError(
                f"The backbone already has a denoiser. Set finetune.denoiser_layers={layers} and "
                f"finetune.coupling={coupling}."
            )
    elif settings.coupling == "logits":
        if not settings.denoiser_layers:
            raise InputError("finetune.coupling joins two stages. Set finetune.denoiser_layers, or leave it out.")
        if not spec.is_decoder and spec.config.model_type not in backbone.LAYOUTS:
            raise InputError(f"The head of a {spec.config.model_type} isn't known. Use finetune.coupling=hidden.")


def _check_rank(stage: str, lora: Lora, adapter: ModelFiles) -> None:
    """Refuse another rank or alpha than that of the adapter that is trained further."""
    config = adapter.read_json("adapter_config.json") or {}
    existing = {"rank": config.get("r"), "alpha": config.get("lora_alpha")}
    for key, value in lora.model_dump(exclude_defaults=True).items():
        if value != existing[key]:
            raise InputError(
                f"{stage}.lora.{key} is {value}, but the backbone's adapter, which is trained further, has "
                f"{existing[key]}. Set {stage}.lora={{}}."
            )


def _check_reinforce(settings: Reinforce, spec: BackboneSpec, decoding: Decoding, tasks: Sequence[Task]) -> None:
    find_estimator(settings.estimator)
    if settings.rollout_steps:
        with errors_at("reinforce.rollout_steps"):
            for length in {canvas_length(spec.codec.prompt(task), decoding.length) for task in tasks}:
                settings.sampling(decoding).check_steps(length)
    if settings.anchors == ORACLE and not any(task.reference for task in tasks):
        raise InputError("reinforce.anchors=oracle pins spans of references, and no task has one. Name a policy.")


def _check_devices(stages: Mapping[str, Tuning], device: str) -> None:
    on_gpus = pick_device(device).type == "cuda"
    for name, settings in stages.items():
        if settings.precision == "float16" and not on_gpus:
            raise InputError(f"{name}.precision=float16 needs a GPU. Use float32.")
        if isinstance(settings, Finetune) and settings.fsdp and not (on_gpus and distributed.size() > 1):
            raise InputError("finetune.fsdp needs several GPUs. Start with torchrun, or set finetune.fsdp=false.")


def backbone_memory(
    spec: BackboneSpec, settings: BackboneSettings, stages: Mapping[str, Tuning], longest_row: int
) -> dict[str, int]:
    """Estimate, for one process, the bytes of the backbone's weights and of the largest stage that trains it."""
    weights, linear = cost.count_weights(spec.architecture.build, spec.config)
    itemsize, text = _itemsize(settings), spec.config.get_text_config()
    memory = {
        "backbone": (weights - linear) * itemsize + linear * _QUANTIZED_BYTES.get(settings.quantize or "", itemsize)
    }
    finetune = next((stage for stage in stages.values() if isinstance(stage, Finetune)), Finetune())
    layers = text.num_hidden_layers + finetune.denoiser_layers
    added_weights = linear // text.num_hidden_layers * finetune.denoiser_layers
    logit_bytes = 12 * text.vocab_size
    if finetune.coupling == "logits":  # the denoiser has a map of the logits, so every token has logits twice
        added_weights += text.vocab_size * text.hidden_size
        logit_bytes += 4 * text.vocab_size
    in_layer = cost.training_bytes_per_token(spec.config, spec.architecture.backbone_class.bytes_per_token)
    for stage in stages.values():
        activations = in_layer + 2 * layers * text.hidden_size if stage.activation_checkpointing else in_layer * layers
        trained = added_weights + (2 * stage.lora.rank * linear // text.hidden_size if stage.lora else weights)
        tokens = stage.batch_size // stage.accumulation * longest_row
        if isinstance(stage, Reinforce):
            tokens *= find_estimator(stage.estimator).count_views()
            if stage.beta:  # the reference weights are a quarter of the optimizer's size
                trained += trained // 4
        name = "finetuning (before FSDP divides it)" if getattr(stage, "fsdp", False) else "finetuning"
        memory[name] = max(memory.get(name, 0), trained * cost.TRAINED_BYTES + tokens * (activations + logit_bytes))
    return {name: int(size) for name, size in memory.items()}


def rollout_memory(
    spec: BackboneSpec, settings: BackboneSettings, decoding: Decoding, rollouts: int, longest_row: int
) -> int:
    """Estimate the bytes that denoising takes besides the weights, when this many rollouts are asked for at once."""
    estimate, vocab_size = spec.architecture.backbone_class.bytes_per_token, spec.config.get_text_config().vocab_size
    each = estimate(spec.config, _itemsize(settings), uses_kv_cache(spec.codec, decoding), spec.is_decoder)
    tokens = longest_row * (settings.batch_size or min(rollouts, max(1, cost.FULL_BATCH["cuda"] // longest_row)))
    return tokens * each + min(cost.HEAD_BYTES, 24 * tokens * vocab_size)


def _itemsize(settings: BackboneSettings) -> int:
    return DTYPES[settings.dtype].itemsize if settings.dtype in DTYPES else 2


def starting_model(where: str, settings: Tuning, spec: BackboneSpec) -> tuple[PreTrainedModel, BackboneSpec]:
    """Load the model on the device `where`, and add the parts that the stage trains. The spec gains any new denoiser.

    Trained weights are in float32, and under LoRA the frozen ones take the stage's precision. Of the added parts, only
    a denoiser that reads logits changes the model's predictions before it is trained.
    """
    device, architecture = pick_device(where), spec.architecture
    dtype = pick_dtype(device, settings.precision, spec.config, training=True) if settings.lora else torch.float32
    model = load_model(spec, device, dtype, to_train=True)
    if spec.weights != SCRATCH:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            architecture.check_trains(model, spec.codec, spec.weights)
    if settings.lora and not spec.adapter:
        _add_lora(model, settings.lora, spec)
    if isinstance(settings, Finetune) and settings.denoiser_layers and not spec.denoiser:
        shape = backbone.denoiser_shape(spec.config, settings.denoiser_layers)
        backbone.add_denoiser(model, shape, coupling=settings.coupling)
        spec = replace(spec, denoiser=DenoiserSpec(shape, None, settings.coupling))
    trains_weight_head = isinstance(settings, Finetune) and settings.trains_weight_head
    if trains_weight_head and not spec.weight_head:
        backbone.add_weight_head(model)

    def is_trained(name: str) -> bool:
        if name.startswith(backbone.WEIGHT_HEAD_PREFIX):
            return trains_weight_head
        is_added = ".lora_" in name or name.startswith(backbone.DENOISER_PREFIX)
        return (is_added or not settings.lora) and not architecture.is_frozen(name)

    for name, weight in model.named_parameters():
        weight.requires_grad_(is_trained(name))
        if weight.requires_grad:
            weight.data = weight.data.float()
    return model, spec


def _add_lora(model: PreTrainedModel, lora: Lora, spec: BackboneSpec) -> None:
    trunk, architecture = set(model.base_model.modules()), spec.architecture
    layers = [
        name
        for name, module in model.named_modules()
        if module in trunk and type(module) in (torch.nn.Linear, Conv1D) and architecture.takes_lora(name)
    ]
    is_transposed = any(isinstance(module, Conv1D) for module in trunk)
    rank: dict[str, Any] = {"r": lora.rank, "lora_alpha": lora.alpha}
    inject_adapter_in_model(LoraConfig(target_modules=layers, fan_in_fan_out=is_transposed, **rank), model)

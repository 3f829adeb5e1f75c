"""Load backbones."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    BitsAndBytesConfig,
    DiffusionGemmaForBlockDiffusion,
    PreTrainedModel,
)
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.core_model_loading import Split, WeightConverter

from anchordlm.backbones import attention, speed, spreading
from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.denoiser import add_denoiser
from anchordlm.backbones.description import Description, describe
from anchordlm.backbones.families import CAUSAL
from anchordlm.backbones.family import Family
from anchordlm.backbones.gemma import GemmaBackbone
from anchordlm.backbones.settings import SCRATCH, Switch
from anchordlm.backbones.weight_head import add_weight_head
from anchordlm.utils.devices import dtype_name, pick_device, pick_dtype
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import NO_REMOTE_CODE, ModelFiles, reading
from anchordlm.utils.logging import log

Quantize = Literal["4bit", "8bit"] | None


def load_backbone(
    name: str | Path,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    *,
    family: Family | str | None = None,
    adapter: str | Path | None = None,
    chat: bool | None = None,
    revision: str | None = None,
    quantize: Quantize = None,
    compile: Switch = False,
    cuda_graphs: Switch = "auto",
) -> Backbone:
    """Load a diffusion LM or a masked LM, frozen, by hub id or from a folder. No remote code is run.

    Args:
        name: A hub id or a folder.
        device: By default a GPU, if there is one.
        dtype: By default bfloat16 on a GPU or CPU that has it natively, and otherwise float32. On a CPU a model under
            512 wide stays in float32, unless you give "auto" as recipes do.
        family: How the model is run. By default it is read from the checkpoint.
        adapter: The hub id or folder of a LoRA adapter.
        chat: Whether prompts go through the chat template. By default the family decides.
        revision: A branch, tag or commit of a model on the hub. With an adapter, it is that of the base model.
        quantize, compile, cuda_graphs: Trade memory or start-up time for speed, as docs/backbones.md explains. The last
            two take "auto". Compiling pays only in a long job, so recipes choose it and this function doesn't.

    Returns:
        A `Backbone`, for `denoise`, `Policy.propose` and `AnchorReward`.

    Example:
        >>> backbone = load_backbone("answerdotai/ModernBERT-base")
    """
    name, device = str(name), pick_device(device)
    checkpoint = describe(name, family, str(adapter) if adapter else None, chat, revision)
    dtype = pick_dtype(device, dtype, checkpoint.config)
    check_options(checkpoint, quantize, compile, cuda_graphs)
    model = load_model(checkpoint, device, dtype, quantize)
    is_compiled, graphs = speed.choose(checkpoint, device, model.num_parameters(), bool(quantize), compile, cuda_graphs)
    kind = GemmaBackbone if checkpoint.codec.uniform_canvas else Backbone
    backbone = kind(model, checkpoint.codec, checkpoint.decoding, name, checkpoint.revision, graphs)
    options = {"family": family, "adapter": adapter and str(adapter), "chat": chat, "quantize": quantize}
    backbone.options = {key: value for key, value in options.items() if isinstance(value, str | bool)}
    check_runs(backbone)
    if is_compiled:
        speed.compile_layers(model)
    role = f" as the family {checkpoint.family.name}" if checkpoint.family else ""
    log.info("%s runs%s on %s in %s, %s.", name, role, device, dtype_name(dtype), speed.in_words(is_compiled, graphs))
    return backbone


def check_options(checkpoint: Description, quantize: Quantize, compile: Switch, cuda_graphs: Switch) -> None:
    if quantize not in (None, "4bit", "8bit"):
        raise InputError(f"quantize must be '4bit' or '8bit', not {quantize!r}.")
    if checkpoint.codec.uniform_canvas and (quantize or True in (compile, cuda_graphs)):
        name = "quantize" if quantize else "compile" if compile is True else "cuda_graphs"
        raise InputError(f"{name} doesn't apply to DiffusionGemma, whose weights are mostly experts. Leave it out.")
    if quantize and not find_spec("bitsandbytes"):
        raise InputError("Quantized loading needs bitsandbytes. Install it, or anchordlm's extra `quantize`.")
    speed.check_switches(checkpoint, bool(quantize), compile, cuda_graphs)


def load_model(
    checkpoint: Description, device: torch.device, dtype: torch.dtype, quantize: Quantize = None, to_train: bool = False
) -> PreTrainedModel:
    """Each tensor goes from its file straight to the device, under its stock name.

    With `to_train`, an adapter and a denoiser are kept in float32.
    """
    name, family = checkpoint.weights, checkpoint.family
    is_gemma = bool(checkpoint.codec.uniform_canvas)
    auto: Any = (
        DiffusionGemmaForBlockDiffusion if is_gemma else AutoModelForCausalLM if family else AutoModelForMaskedLM
    )
    if name == SCRATCH:  # made on the CPU, so that a seed gives the same weights everywhere
        build = auto if is_gemma else partial(auto.from_config, attn_implementation=attention.NAME if family else None)
        return build(checkpoint.config).to(device, dtype)
    files = ModelFiles(name, checkpoint.revision)
    files.fetch_weights()
    options: dict[str, Any] = {"dtype": dtype, "device_map": device, **files.from_cache, **NO_REMOTE_CODE}
    if is_gemma:
        options["device_map"] = spreading.device_map(checkpoint.config, device, dtype, to_train)
    elif family:
        options |= {
            "config": deepcopy(checkpoint.config),
            "key_mapping": dict(family.keys),
            "attn_implementation": attention.NAME,
        }
    if quantize:
        bits = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
        options["quantization_config"] = BitsAndBytesConfig(**(bits if quantize == "4bit" else {"load_in_8bit": True}))
    with reading(f"the weights of '{name}'"), _splitting_qkv(family):
        model, report = auto.from_pretrained(name, output_loading_info=True, ignore_mismatched_sizes=True, **options)
    _check_tensors(name, family, report)
    if quantize == "4bit":
        _limit_packed_kernel(model, dtype)
    if family and family.name == CAUSAL:
        _add_mask_token(model, checkpoint.codec.mask_id)
    dtype = torch.float32 if to_train else dtype
    if checkpoint.adapter:
        from anchordlm.backbones.adapters import add_adapter

        with reading(f"the adapter '{checkpoint.adapter}'"):
            add_adapter(model, ModelFiles(checkpoint.adapter, checkpoint.adapter_revision), family, dtype)
    if second := checkpoint.denoiser:
        with reading(f"the denoiser of '{checkpoint.adapter or name}'"):
            add_denoiser(model, second.shape, dtype, second.coupling).load_state_dict(load_file(str(second.file)))
    if checkpoint.weight_head:
        with reading(f"the weight head of '{checkpoint.adapter or name}'"):
            add_weight_head(model, dtype).load_state_dict(load_file(checkpoint.weight_head))
    return model


def _limit_packed_kernel(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """bitsandbytes' kernel for CPUs with AVX512-BF16 computes in bfloat16, and takes only whole tiles of a matrix."""
    layer: Any
    for layer in model.modules():
        if getattr(layer, "support_avx512bf16_for_cpu", False):
            has_whole_tiles = layer.out_features % 32 == layer.in_features % layer.weight.blocksize == 0
            layer.support_avx512bf16_for_cpu = has_whole_tiles and dtype == torch.bfloat16


@torch.no_grad()
def _add_mask_token(model: PreTrainedModel, mask_id: int) -> None:
    """It starts at the mean of the other tokens, so it is the same at every load, and is never the likeliest."""
    if mask_id >= model.config.vocab_size:
        model.resize_token_embeddings(mask_id + 1, mean_resizing=False)
    table: Any
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight[mask_id] = table.weight[:mask_id].mean(0)


@contextmanager
def _splitting_qkv(family: Family | None) -> Iterator[None]:
    if not family or not family.fused_qkv:
        yield
        return
    stock = get_checkpoint_conversion_mapping(family.stock_type) or []
    split = WeightConverter(family.fused_qkv, [f"self_attn.{name}_proj.weight" for name in "qkv"], [Split(dim=0)])
    register_checkpoint_conversion_mapping(family.stock_type, [split, *stock], overwrite=True)
    try:
        yield
    finally:
        register_checkpoint_conversion_mapping(family.stock_type, stock, overwrite=True)


def _check_tensors(name: str, family: Family | None, report: dict[str, Any]) -> None:
    fix = f"Is {family.name} its family?" if family else "Use a checkpoint that was saved with its masked-LM head."
    # BERT's and RoBERTa's checkpoints hold heads for other uses.
    unused = [
        key for key in report["unexpected_keys"] if not any(part in key for part in ("pooler.", "seq_relationship."))
    ]
    faults = {
        "lacks {} tensors, such as {}, so it would predict noise": report["missing_keys"],
        "has {} tensors that the model doesn't use, such as {}": unused,
        "has {} tensors of another shape than its config gives, such as {}": [
            mismatch[0] for mismatch in report["mismatched_keys"]
        ],
    }
    for fault, keys in faults.items():
        if keys:
            raise InputError(f"'{name}' {fault.format(len(keys), min(keys))}. {fix}")


def check_runs(backbone: Backbone) -> None:
    if backbone.codec.uniform_canvas:  # it runs on its own class, as it is
        return
    _check_sees_ahead(backbone)
    if backbone.is_decoder:
        _check_plain_head(backbone)


def _check_sees_ahead(backbone: Backbone) -> None:
    """A causal class that ignores our attention loads without complaint, and then no anchor could steer it."""
    ordinary = [token for token in range(len(backbone.tokenizer))[-2000:] if token not in backbone.codec.special_ids]
    mask = backbone.codec.mask_id
    first, second = (backbone.logits(torch.tensor([[mask, token]]))[0, 0] for token in (ordinary[0], ordinary[-1]))
    if torch.equal(first, second):
        raise InputError(
            f"The attention of '{backbone.name}' is causal: a later token doesn't change an earlier prediction. "
            "Use a stock class that goes through transformers' attention interface, such as llama or qwen3."
        )


@torch.no_grad()
def _check_plain_head(backbone: Backbone) -> None:
    """The sampler applies the head by itself, so it would miss any scaling or capping that follows."""
    ids, columns = torch.tensor([[[backbone.codec.mask_id] * 2], [[0, 1]]], device=backbone.device)
    whole = backbone.model(input_ids=ids).logits[0]
    parts = torch.cat(list(backbone.head(backbone.hidden(ids, columns, None, None)[0])))
    if (whole - parts).abs().max() > 0.05 * whole.abs().max():
        raise InputError(f"The stock class of '{backbone.name}' scales or caps its logits, which isn't supported.")

"""Load a backbone's weights and choose how it runs, and save a trained one."""

from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from anchordlm.backbones.backbone import ADDED_FILES, Backbone, add_denoiser, add_weight_head
from anchordlm.backbones.families import Family
from anchordlm.backbones.quantizing import TORCHAO, check_quantize, limit_packed_kernel, quantization_config
from anchordlm.backbones.settings import SCRATCH, Quantize, Switch
from anchordlm.backbones.spec import BackboneSpec, describe
from anchordlm.backbones.training_record import save_record
from anchordlm.utils.devices import can_build_triton_kernels, dtype_name, pick_device, pick_dtype
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import NO_REMOTE_CODE, ModelFiles, explain_load_errors, model_identity
from anchordlm.utils.logging import log
from anchordlm.utils.storage import CARD, atomic, write_versioned

_PEFT_PREFIX = "base_model.model."
_WORTH_COMPILING = 10**9  # parameters; a smaller model's job may be over before compiling has paid
_DENSE = ("llama", "mistral", "ministral3", "qwen2", "qwen3")


def load_backbone(
    name: str | Path,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    *,
    family: Family | str | None = None,
    adapter: str | Path | None = None,
    chat: bool | None = None,
    revision: str | None = None,
    quantize: Quantize | None = None,
    compile: Switch = False,
    cuda_graphs: Switch = "auto",
) -> Backbone:
    """Load a diffusion LM or a masked LM, frozen. No remote code is run, and a cached model loads if the hub is down.

    Args:
        name: The hub id or folder of a model, or of a LoRA adapter.
        device: By default a GPU, if there is one.
        dtype: By default bfloat16 where the hardware supports it, and otherwise float32. On a CPU, a model with a
            hidden size under 512 stays in float32. With "auto", only a model under 64 does. That is faster for
            inference, but not for training.
        family: A `Family`, its name or `file.py:object`. By default it is recognised from the checkpoint.
        adapter: The hub id or folder of a LoRA adapter.
        chat: Whether prompts go through the chat template. By default the family decides. Give False for a base model
            that has inherited a template.
        revision: A branch, tag or commit on the hub. With an adapter, it is that of the base model.
        quantize: "4bit" and "8bit" save memory, and need `anchordlm[quantize]`. "int8" and "fp8" also run the matrix
            multiplications in 8 bits, and need `anchordlm[torchao]`.
        compile: Whether to compile each layer, which pays only in a long job. "auto" compiles large dense models on a
            GPU.
        cuda_graphs: Whether to replay repeated passes as CUDA graphs. "auto" does so for small batches of a dense,
            unquantized model.

    Returns:
        A `Backbone`, for `denoise`, `Policy.propose` and `AnchorReward`.

    Raises:
        InputError: If the checkpoint would run wrongly, as with missing tensors or another model's tokenizer.

    Examples:
        >>> backbone = load_backbone("answerdotai/ModernBERT-base")
    """
    name, adapter, device = str(name), str(adapter) if adapter else None, pick_device(device)
    spec = describe(name, family, adapter, chat, revision)
    dtype = pick_dtype(device, dtype, spec.config)
    check_options(spec, quantize, compile, cuda_graphs)
    model = load_model(spec, device, dtype, quantize)
    compiles, graphs = choose_speedups(spec, device, model.num_parameters(), quantize, compile, cuda_graphs)
    backbone = spec.architecture.backbone_class(model, spec.codec, spec.decoding, name, spec.revision, graphs)
    options = {"family": family, "adapter": adapter, "chat": chat, "quantize": quantize}
    backbone.options = {key: value for key, value in options.items() if isinstance(value, str | bool)}
    spec.architecture.check_runs(backbone)
    if compiles:
        compile_layers(model)
    role = f" as the family {spec.family.name}" if spec.family else ""
    speed = ", compiled" if compiles else ""
    replays = {True: ", with CUDA graphs", "auto": ", with CUDA graphs for small batches"}.get(graphs, "")
    log.info("%s runs%s on %s in %s%s%s.", name, role, device, dtype_name(dtype), speed, replays)
    return backbone


def check_options(spec: BackboneSpec, quantize: str | None, compile: Switch, cuda_graphs: Switch) -> None:
    """Refuse options of `load_backbone` that are misspelled, or that this backbone can't have."""
    for name, switch in (("compile", compile), ("cuda_graphs", cuda_graphs)):
        if switch not in (True, False, None, "auto"):
            raise InputError(f"{name} must be True, False or 'auto', not {switch!r}.")
    spec.architecture.check_options(quantize=quantize, compile=compile is True, cuda_graphs=cuda_graphs is True)
    check_quantize(quantize)
    if cuda_graphs is True and (quantize or "moe" in spec.config.model_type):
        raise InputError("cuda_graphs can't record expert routing or quantized layers. Turn it off.")


def load_model(
    spec: BackboneSpec,
    device: torch.device,
    dtype: torch.dtype,
    quantize: Quantize | None = None,
    to_train: bool = False,
) -> PreTrainedModel:
    """Load the model with any adapter, denoiser and weight head. With `to_train`, those three are kept in float32.

    Each tensor goes from its file straight to the device, under its stock name.
    """
    name = spec.weights
    if name == SCRATCH:  # made on the CPU, so that a seed gives the same weights everywhere
        return spec.architecture.build(spec.config).to(device, dtype)
    quantized = {"quantization_config": quantization_config(quantize, device, dtype)} if quantize else {}
    files = ModelFiles(name, spec.revision)
    files.fetch_weights()
    options: dict[str, Any] = {"dtype": dtype, "device_map": device, **quantized, **files.from_cache, **NO_REMOTE_CODE}
    with explain_load_errors(f"the weights of '{name}'"):
        model, report = spec.architecture.load(
            name, spec.config, to_train, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    _check_tensors(name, spec.family, report)
    if quantize == "4bit":
        limit_packed_kernel(model, dtype)
    if spec.is_causal_lm:
        _add_mask_token(model, spec.codec.mask_id)
    dtype = torch.float32 if to_train else dtype
    if spec.adapter:
        with explain_load_errors(f"the adapter '{spec.adapter}'"):
            _add_adapter(model, ModelFiles(spec.adapter, spec.adapter_revision), spec.family, dtype)
    if spec.denoiser:
        shape, file, coupling = spec.denoiser
        with explain_load_errors(f"the denoiser of '{spec.adapter or name}'"):
            add_denoiser(model, shape, dtype, coupling).load_state_dict(load_file(str(file)))
    if spec.weight_head:
        with explain_load_errors(f"the weight head of '{spec.adapter or name}'"):
            add_weight_head(model, dtype).load_state_dict(load_file(spec.weight_head))
    return model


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


@torch.no_grad()
def _add_mask_token(model: PreTrainedModel, mask_id: int) -> None:
    """Give the mask token the mean embedding, so that it is the same at every load and is never the likeliest."""
    if mask_id >= model.config.vocab_size:
        model.resize_token_embeddings(mask_id + 1, mean_resizing=False)
    table: Any
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight[mask_id] = table.weight[:mask_id].mean(0)


def _add_adapter(model: PreTrainedModel, files: ModelFiles, family: Family | None, dtype: torch.dtype) -> None:
    """Add a LoRA adapter from PEFT, whether it was trained on the makers' module names or on the stock ones.

    It isn't merged, since that would round it away in bfloat16, and can't be done to quantized weights.
    """
    # Imported here because it is slow to import.
    from peft import LoraConfig, PeftConfig, inject_adapter_in_model, load_peft_weights, set_peft_model_state_dict
    from peft.utils.other import get_pattern_key

    files.fetch_weights()
    name, folder = files.name, str(Path(files.find("adapter_config.json") or "").parent)
    config = PeftConfig.from_pretrained(folder)
    if not isinstance(config, LoraConfig):
        raise InputError(f"'{name}' is a {config.peft_type} adapter. Only LoRA loads as it is: merge this one first.")
    rename = family.rename if family else str
    published = {key.removeprefix(_PEFT_PREFIX): each for key, each in load_peft_weights(folder, "cpu").items()}
    weights = {rename(key): each for key, each in published.items()}
    modules = {key.partition(".lora_")[0] for key in published if ".lora_" in key}

    def by_stock_name(patterns: dict[str, Any]) -> dict[str, Any]:
        keys = {module: get_pattern_key(list(patterns), module) for module in modules}
        return {rename(module): patterns[key] for module, key in keys.items() if key in patterns}

    config.rank_pattern = by_stock_name(config.rank_pattern or {})
    config.alpha_pattern = by_stock_name(config.alpha_pattern or {})
    config.target_modules = targets = sorted(map(rename, modules))
    config.layers_to_transform = config.layers_pattern = config.exclude_modules = None
    if absent := sorted(targets - dict(model.named_modules()).keys()):
        raise InputError(f"The adapter '{name}' is for a module {absent[0]}, which the model lacks. Merge it first.")
    inject_adapter_in_model(config, model)
    for key, weight in model.named_parameters():
        if ".lora_" in key and dtype == torch.float32:
            weight.data = weight.data.float()
    unused = set_peft_model_state_dict(model, weights).unexpected_keys  # type: ignore[attr-defined]
    if unused:
        raise InputError(f"The adapter '{name}' has {len(unused)} tensors that fit nowhere, such as {unused[0]}.")


def choose_speedups(
    spec: BackboneSpec,
    device: torch.device,
    parameters: int,
    quantize: str | None,
    compile: Switch,
    cuda_graphs: Switch,
) -> tuple[bool, Switch]:
    """Decide whether to compile the layers and record CUDA graphs.

    Graphs that stay `auto` are recorded for small batches only.
    """
    # Expert routing, and rotary frequencies that depend on the length, wait for the device within a pass.
    is_dense = spec.is_decoder and spec.config.model_type in _DENSE
    never_waits = is_dense and spec.config.rope_parameters["rope_type"] not in ("dynamic", "longrope")
    can_gain = device.type == "cuda" and never_waits
    if compile == "auto":  # torchao gains only where its rounding is fused with the layer's other work
        compile = can_gain and quantize in (None, *TORCHAO) and parameters >= _WORTH_COMPILING and _has_compiler(device)
    if device.type != "cuda" or (cuda_graphs == "auto" and (quantize or not can_gain)):
        cuda_graphs = False
    return bool(compile), cuda_graphs


def compile_layers(model: Any) -> None:
    """Compile each layer by itself. The layers are alike, so one compilation serves for all of them."""
    for layer in next(child for child in model.base_model.children() if isinstance(child, torch.nn.ModuleList)):
        layer.compile(dynamic=True)
    model.has_compiled_layers = True


def _has_compiler(device: torch.device) -> bool:
    """Return whether Triton can run on this GPU."""
    return (
        bool(find_spec("triton")) and can_build_triton_kernels() and torch.cuda.get_device_capability(device) >= (7, 0)
    )


def save_backbone(
    model: Any, weights: dict[str, Tensor], spec: BackboneSpec, folder: Path, card: dict[str, Any]
) -> None:
    """Save a stock transformers or PEFT folder, with a card and any denoiser or weight head beside it.

    `weights` is the model's whole state, which under FSDP the model itself doesn't hold.
    """
    from peft import get_peft_model_state_dict

    stock = {name: each for name, each in weights.items() if not name.startswith(tuple(ADDED_FILES))}
    with atomic(folder) as partial:
        if hasattr(model, "peft_config"):
            config = deepcopy(model.peft_config["default"])
            config.base_model_name_or_path = spec.weights
            config.save_pretrained(partial)
            adapter = get_peft_model_state_dict(model, stock, save_embedding_layers=False)
            save_file(
                {_PEFT_PREFIX + name: each for name, each in adapter.items()}, partial / "adapter_model.safetensors"
            )
            base = model_identity(spec.weights, spec.revision)
            card = {**card, "base": base, "base_options": spec.options}
        else:
            model.save_pretrained(partial, state_dict=stock, save_original_format=spec.family is None)
            spec.codec.tokenizer.save_pretrained(partial)
            card = {**card, **spec.traits}
        for prefix, file in ADDED_FILES.items():
            if part := {name.removeprefix(prefix): each for name, each in weights.items() if name.startswith(prefix)}:
                save_file(part, partial / file)
        if spec.denoiser:
            card |= {"denoiser": spec.denoiser.shape, "coupling": spec.denoiser.coupling}
        if hasattr(model, "weight_head"):
            card["predicts_weights"] = True
        card |= save_record(partial, spec.make_record() if spec.make_record else None, spec.parts)
        write_versioned(partial / CARD, "backbone", card)

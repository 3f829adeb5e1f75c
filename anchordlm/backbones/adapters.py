"""LoRA adapters from PEFT, whether they were trained on the maker's module names or on the stock ones."""

from pathlib import Path

import torch
from peft import LoraConfig, PeftConfig, inject_adapter_in_model, load_peft_weights, set_peft_model_state_dict
from peft.utils.other import get_pattern_key
from transformers import PreTrainedModel

from anchordlm.backbones.family import Family
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import ModelFiles

PREFIX = "base_model.model."


def add_adapter(model: PreTrainedModel, files: ModelFiles, family: Family | None, dtype: torch.dtype) -> None:
    """It stays beside the weights: merging would round it away in bfloat16, and can't be done to quantized ones."""
    files.fetch_weights()
    name, folder = files.name, str(Path(files.find("adapter_config.json") or "").parent)
    config = PeftConfig.from_pretrained(folder)
    if not isinstance(config, LoraConfig):
        raise InputError(f"'{name}' is a {config.peft_type} adapter. Only LoRA loads as it is: merge this one first.")
    rename = family.rename if family else str
    theirs = {key.removeprefix(PREFIX): each for key, each in load_peft_weights(folder, "cpu").items()}
    weights = {rename(key): each for key, each in theirs.items()}
    modules = {key.partition(".lora_")[0] for key in theirs if ".lora_" in key}
    config.rank_pattern, config.alpha_pattern = (
        {
            rename(module): patterns[key]
            for module in modules
            if (key := get_pattern_key([*patterns], module)) in patterns
        }
        for patterns in (config.rank_pattern or {}, config.alpha_pattern or {})
    )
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

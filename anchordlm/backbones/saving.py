"""Save a trained backbone: a stock transformers or PEFT folder, with a card and any parts of ours beside it."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from peft import get_peft_model_state_dict
from safetensors.torch import save_file
from torch import Tensor

from anchordlm.backbones import denoiser, weight_head
from anchordlm.backbones.adapters import PREFIX
from anchordlm.backbones.description import Description
from anchordlm.backbones.training_record import save_record
from anchordlm.utils.hub import model_identity
from anchordlm.utils.storage import CARD, atomic, write_versioned


def save_backbone(
    model: Any, weights: dict[str, Tensor], checkpoint: Description, folder: Path, card: dict[str, Any]
) -> None:
    """`weights` is the model's whole state, which under FSDP the model itself doesn't hold."""
    ours = {denoiser.PREFIX: denoiser.FILE, weight_head.PREFIX: weight_head.FILE}
    first = {name: each for name, each in weights.items() if not name.startswith(tuple(ours))}
    with atomic(folder) as partial:
        if hasattr(model, "peft_config"):
            config = deepcopy(model.peft_config["default"])
            config.base_model_name_or_path = checkpoint.weights
            config.save_pretrained(partial)
            adapter = get_peft_model_state_dict(model, first, save_embedding_layers=False)
            save_file({PREFIX + name: each for name, each in adapter.items()}, partial / "adapter_model.safetensors")
            base = model_identity(checkpoint.weights, checkpoint.revision)
            card = {**card, "base": base, "base_options": checkpoint.options}
        else:
            model.save_pretrained(partial, state_dict=first, save_original_format=checkpoint.family is None)
            checkpoint.codec.tokenizer.save_pretrained(partial)
            card = {**card, **checkpoint.traits}
        for prefix, file in ours.items():
            if part := {name.removeprefix(prefix): each for name, each in weights.items() if name.startswith(prefix)}:
                save_file(part, partial / file)
        if checkpoint.denoiser:
            card |= {"denoiser": checkpoint.denoiser.shape, "coupling": checkpoint.denoiser.coupling}
        if hasattr(model, "weight_head"):
            card["predicts_weights"] = True
        card |= save_record(partial, checkpoint.make_record() if checkpoint.make_record else None, checkpoint.parts)
        write_versioned(partial / CARD, "backbone", card)

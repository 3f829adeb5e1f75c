"""Load and save backbones."""

from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForMaskedLM, PreTrainedModel

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.codec import Codec
from anchordlm.denoising.decoding import Decoding
from anchordlm.devices import pick_device, pick_dtype
from anchordlm.errors import InputError
from anchordlm.hub import context_limit, hub_revision, read_card, read_model_files
from anchordlm.storage import CARD, atomic, write_versioned


def load_backbone(
    name: str | Path, device: str | torch.device | None = None, dtype: str | torch.dtype | None = None
) -> Backbone:
    """Load a masked LM, frozen, by hub id or from a folder. The device and dtype are chosen if left out."""
    name, device = str(name), pick_device(device)
    dtype = pick_dtype(device, dtype)
    codec, decoding = describe_backbone(name)
    return Backbone(load_masked_lm(name, device, dtype), codec, decoding, name, hub_revision(name))


def describe_backbone(name: str) -> tuple[Codec, Decoding]:
    """A backbone's codec and recommended decoding, without its weights."""
    card = read_card(name, "backbone")
    config, tokenizer = read_model_files(name)
    is_causal = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    if type(config) not in MODEL_FOR_MASKED_LM_MAPPING or is_causal:
        raise InputError(
            f"'{name}' is a {config.model_type} model, not a masked LM. Use one such as answerdotai/ModernBERT-base, "
            "or a folder that train-backbone saved."
        )
    return Codec(tokenizer, context_limit(config, tokenizer)), Decoding(**card.get("decoding", {}))


def load_masked_lm(name: str, device: torch.device, dtype: torch.dtype) -> PreTrainedModel:
    try:
        model, report = AutoModelForMaskedLM.from_pretrained(
            name, dtype=dtype, device_map=device, trust_remote_code=False, output_loading_info=True
        )
    except OSError as error:
        raise InputError(f"Can't load the weights of '{name}': {error}") from None
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"'{name}' lacks {len(missing)} tensors, such as {missing[0]}, so it would predict noise. "
            "Use a checkpoint that was saved with its masked-LM head."
        )
    return model


def save_backbone(model: PreTrainedModel, codec: Codec, folder: Path, card: dict[str, Any]) -> None:
    with atomic(folder) as partial:
        model.save_pretrained(partial)
        codec.tokenizer.save_pretrained(partial)
        write_versioned(partial / CARD, "backbone", card)

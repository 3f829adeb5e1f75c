"""Refuse a tokenizer that isn't its model's. The model would load without complaint, and then read and write noise.

Only the size and the special ids are compared, so another tokenizer of about the same size can go unnoticed.
"""

from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

from anchordlm.utils.errors import InputError

_ROLES = ("bos", "eos", "pad", "mask", "cls", "sep")
# Makers pad the embedding table, or reserve some of it, by up to a few percent.
_LEAST_SHARE, _SPARE_ROWS = 0.75, 1024
_FIRST_IDS = (0, 1, 2)  # what most config classes give their special tokens by default


def check_tokenizer(name: str, config: PreTrainedConfig, published: Mapping[str, Any], tokenizer: Any) -> None:
    """Raise if a tokenizer's size or special tokens contradict a model's config. `published` is its config.json."""
    config = config.get_text_config()
    if (rows := getattr(config, "vocab_size", None)) is None:
        return
    if fault := _size_fault(rows, tokenizer) or _special_token_fault(config, published, tokenizer):
        raise InputError(
            f"The tokenizer of '{name}' isn't this model's: {fault}. Put the tokenizer files that the model was "
            "trained with beside its config.json or, if they are there, correct config.json."
        )


def _size_fault(rows: int, tokenizer: Any) -> str | None:
    """Added tokens may lie beyond the table, as a converted model's mask does, but no ordinary or end token may."""
    size = len(tokenizer)
    if size > rows:
        added = tokenizer.added_tokens_decoder
        ordinary = (token for token in tokenizer.get_vocab().values() if token not in added)
        if (last := max(tokenizer.eos_token_id or 0, tokenizer.sep_token_id or 0, *ordinary)) >= rows:
            return f"it has ids up to {last:,}, and the model has embeddings for {rows:,} tokens"
    if size < min(_LEAST_SHARE * rows, rows - _SPARE_ROWS):
        return f"it has {size:,} tokens, and the model has embeddings for {rows:,}"
    return None


def _special_token_fault(config: PreTrainedConfig, published: Mapping[str, Any], tokenizer: Any) -> str | None:
    """Real configs often name another end token than their tokenizers, so any one special id is enough to agree."""
    mask, own_mask = published.get("mask_token_id"), tokenizer.mask_token_id
    if isinstance(mask, int) and own_mask is not None and 0 <= mask < config.vocab_size and mask != own_mask:
        return f"its mask token has the id {own_mask}, and config.json has mask_token_id={mask}"
    values = {key: published.get(key) for key in (f"{role}_token_id" for role in _ROLES)}
    declared = [
        (key, token)
        for key, value in values.items()
        for token in (value if isinstance(value, list) else [value])
        if isinstance(token, int) and 0 <= token < config.vocab_size
    ]
    special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
    if any(token in special for _, token in declared):
        return None
    # A model that was trained with a tokenizer of its own is often saved with its class's default ids.
    is_same_size = len(tokenizer) == config.vocab_size
    for key, token in declared:
        is_left_over = token in _FIRST_IDS or (is_same_size and token == getattr(type(config), key, None))
        if not is_left_over and key != "mask_token_id":  # some models take an ordinary token as their mask
            return f"config.json has {key}={token}, which is no special token of the tokenizer"
    return None

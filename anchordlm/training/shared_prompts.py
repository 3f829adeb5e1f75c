"""Let a policy read each group's prompt once, when TRL samples from it and when TRL scores its samples.

A hook runs the distinct prompts through the trunk, and hands the model their keys and values with the rest of each row.
Gradients flow back through those. It also counts positions from a row's first real token, as sampling does and TRL's
update doesn't, which matters to a model with absolute positions.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from transformers import DynamicCache

from anchordlm.causal_lm.local import cache_keyword, has_full_attention, positions_in, takes, unwrapped

_BY_COLUMN = ("input_ids", "position_ids", "labels", "support_ids")


@contextmanager
def shared_prompts(*models: Any) -> Iterator[None]:
    """Share prompts within the block. Each model is a causal LM, a PeftModel around one, or None."""
    with ExitStack() as hooks:
        for model in models:
            if model is None or not takes(inner := unwrapped(model), "position_ids"):
                continue
            for module in {model, inner}:  # TRL calls the outer model, and `generate` the inner one
                hooks.enter_context(module.register_forward_pre_hook(partial(_share, inner), with_kwargs=True))
        yield


def _share(model: Any, _: Any, args: Any, inputs: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    ids, mask, keyword = inputs.get("input_ids"), inputs.get("attention_mask"), cache_keyword(model)
    if ids is None:
        return None
    if mask is None and type(inputs.get(keyword)) is DynamicCache:  # `generate` drops the mask if no row is padded
        mask = ids.new_ones(len(ids), inputs[keyword].get_seq_length() + ids.shape[1])
        inputs = inputs | {"attention_mask": mask}
    if mask is None or ids.shape != mask.shape:
        return args, inputs
    inputs = {"position_ids": positions_in(mask)} | inputs
    cache: Any
    if inputs.get("fused_lm_head"):  # TRL reads only the columns that have labels
        cache, shared = DynamicCache(), int((inputs["labels"] != -100).any(0).int().argmax()) - 1
    elif type(cache := inputs.get(keyword)) is DynamicCache and inputs.get("logits_to_keep") == 1:
        shared = ids.shape[1] - 1
    else:
        return None
    is_recomputed = model.is_activation_checkpointing and model.training  # that turns the cache off
    if shared < 1 or is_recomputed or inputs.get("output_router_logits") or not has_full_attention(model.config):
        return args, inputs
    whole = torch.stack([inputs[name][:, :shared] for name in ("input_ids", "attention_mask", "position_ids")], 1)
    distinct, rows = whole.unique(dim=0, return_inverse=True)
    prompts = dict(zip(("input_ids", "attention_mask", "position_ids"), distinct.unbind(1), strict=True))
    model.base_model(**prompts, **{keyword: cache}, use_cache=True)
    cache.reorder_cache(rows)
    return args, inputs | {name: inputs[name][:, shared:] for name in _BY_COLUMN if name in inputs} | {keyword: cache}

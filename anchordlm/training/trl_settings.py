"""Check the settings that a recipe passes through to TRL's GRPOConfig."""

import re
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from anchordlm.utils.errors import InputError, refuse_near_misses, suggest

_RECIPE_KEYS = {
    "max_steps": "grpo.steps",
    "num_train_epochs": "grpo.steps",
    "per_device_train_batch_size": "grpo.batch_size",
    "gradient_accumulation_steps": "grpo.accumulation",
    "num_generations": "grpo.group_size",
    "warmup_steps": "grpo.warmup_share",
    "warmup_ratio": "grpo.warmup_share",
    "save_steps": "grpo.save_every",
    "use_vllm": "grpo.vllm",
    "vllm_mode": "grpo.vllm.mode",
    "vllm_server_base_url": "grpo.vllm.url",
    "vllm_gpu_memory_utilization": "grpo.vllm.memory_share",
    "logging_steps": "logging.every",
    "report_to": "logging.report_to",
    "reward_weights": "each reward's weight",
    "seed": "seed",
    "use_cpu": "device",
    "output_dir": "--out",
}
# Resuming and the reward's inputs depend on these, or they would have no effect.
_FIXED = (
    "eval_strategy",
    "ignore_data_skip",
    "model_init_kwargs",
    "remove_unused_columns",
    "resume_from_checkpoint",
    "save_only_model",
    "save_strategy",
    "shuffle_dataset",
)
_CHOICES = ("loss_type", "importance_sampling_level", "multi_objective_aggregation")  # TRL checks these only in a step


def check_trl_settings(settings: Mapping[str, Any], recipe_keys: Collection[str]) -> None:
    """Refuse an unknown name, a wrong type or value, and a setting that a key of the recipe stands for."""
    for key in settings:
        if key in _RECIPE_KEYS:
            raise InputError(f"TRL's 'grpo.{key}' is set through {_RECIPE_KEYS[key]}. Use that.")
        if key in _FIXED:
            raise InputError(
                f"TRL's 'grpo.{key}' can't be changed in a recipe. Use AnchorReward in a script of your own."
            )
    refuse_near_misses(settings, recipe_keys, "grpo.")
    from trl import GRPOConfig  # only now, since it imports torch

    known, types = {field.name: field for field in fields(GRPOConfig) if field.init}, get_type_hints(GRPOConfig)
    for key, value in settings.items():
        if key not in known:
            hint = suggest(key, [*recipe_keys, *known])
            hint = hint if hint.startswith("Did") else f"Choose from GRPOConfig's, or: {', '.join(recipe_keys)}."
            raise InputError(f"Unknown key 'grpo.{key}'. {hint}")
        try:
            TypeAdapter(types[key], config=ConfigDict(arbitrary_types_allowed=True)).validate_python(value, strict=True)
        except ValidationError as error:
            wanted = error.errors()[0]["msg"].replace("Input should", "should")
            raise InputError(f"TRL's 'grpo.{key}' {wanted}, not {value!r:.80}.") from None
        choices = set(re.findall(r"`'(\w+)'`", known[key].metadata["help"])) if key in _CHOICES else ()
        if choices and value not in choices:
            raise InputError(f"TRL's 'grpo.{key}' can't be '{value}'. {suggest(value, choices)}")

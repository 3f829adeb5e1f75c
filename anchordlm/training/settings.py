"""Each trainer's settings, which docs/recipes.md explains. Nothing here imports torch until TRL's keys are used."""

import re
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any, Literal, Self, get_type_hints

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from anchordlm.backbones.settings import Lora
from anchordlm.core.decoding import Decoding
from anchordlm.utils.errors import InputError, refuse_near_misses, suggest
from anchordlm.utils.validation import Settings

ORACLE = "oracle"  # `reinforce.anchors` takes this in place of a policy, to pin spans of the reference
_ADAMW_ONLY = ("adam_", "optim", "weight_decay")  # prefixes of TRL's settings for its own optimizer
# TRL's settings that a key of the recipe stands for.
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
# TRL's settings that can't be changed: resuming or the reward's inputs depend on them, or they would have no effect.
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


class Logging(Settings):
    every: int = Field(default=10, gt=0)
    report_to: list[str] = Field(default_factory=list)


class StageSettings(Settings):
    """The settings of every training stage."""

    steps: int = Field(default=200, ge=0)
    batch_size: int = Field(default=16, gt=0)
    accumulation: int = Field(default=1, gt=0)
    optimizer: Literal["adamw", "muon"] = "adamw"
    learning_rate: float = Field(default=1e-4, gt=0)
    warmup_share: float = Field(default=0.05, ge=0, lt=1)
    save_every: int = Field(default=50, gt=0)

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.batch_size % self.accumulation:
            raise ValueError(
                f"batch_size ({self.batch_size}) must be a multiple of accumulation ({self.accumulation})."
            )
        return self


class Data(Settings):
    """Text or prompts and responses to train on, in place of the tasks' solutions."""

    train: str
    validation: str | None = None
    test: str | None = None
    config: str | None = None
    fields: dict[Literal["text", "prompt", "response"], str] = Field(default_factory=dict)
    language: str | None = None
    stream: bool | None = None


class Tuning(StageSettings):
    """The settings of every stage that trains a backbone."""

    lora: Lora | None = None
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    activation_checkpointing: bool = False


class Grouped(StageSettings):
    """The settings that GRPO on a policy and GRPO on a backbone share."""

    batch_size: int = Field(default=32, gt=0)
    group_size: int = Field(default=8, ge=2)

    @model_validator(mode="after")
    def _groups_fit(self) -> Self:
        if self.batch_size % self.group_size:
            raise ValueError(f"batch_size ({self.batch_size}) must be a multiple of group_size ({self.group_size}).")
        return self


class Finetune(Tuning):
    """Supervised training of a backbone."""

    objective: Literal["masked_diffusion", "anchored", "uniform_diffusion", "custom"] = "masked_diffusion"
    steps: int = Field(default=1000, ge=0)
    labels: str = "anchortree"
    anchor_weight: float = Field(default=0.03, ge=0)
    ramp_share: float = Field(default=0.0, ge=0, le=1)
    predict_weights: bool = False
    rare_count: int = Field(default=5, gt=0)
    denoiser_layers: int = Field(default=0, ge=0)
    coupling: Literal["hidden", "logits"] = "hidden"
    group_by_length: bool = False
    data: Data | None = None
    anneal_share: float = Field(default=0.1, ge=0, le=1)
    fsdp: bool = False

    @property
    def labels_in_use(self) -> str:
        are_used = (self.objective == "anchored" and self.anchor_weight) or self.predict_weights
        return self.labels if are_used else "none"

    @property
    def trains_weight_head(self) -> bool:
        return self.predict_weights and self.labels != "none"

    def anchor_weight_at(self, step: int) -> float:
        if self.objective != "anchored":
            return 0.0
        ramp = min(1, step / (self.ramp_share * self.steps)) if self.ramp_share else 1
        return self.anchor_weight * ramp

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.fsdp and self.optimizer == "muon":
            raise ValueError("muon needs whole matrices, and fsdp splits them. Use optimizer=adamw.")
        return self


class Reinforce(Grouped, Tuning):
    """GRPO on a backbone."""

    steps: int = Field(default=200, gt=0)
    learning_rate: float = Field(default=1e-6, gt=0)
    estimator: str = "coupled"
    baseline: Literal["mean", "leave_one_out"] = "mean"
    iterations: int = Field(default=2, gt=0)
    clip: float = Field(default=0.5, gt=0)
    beta: float = Field(default=0.01, ge=0)
    temperature: float = Field(default=1.0, gt=0, le=1e6)
    rollout_steps: int | None = Field(default=None, gt=0)
    anchors: str | None = None
    anchored_share: float = Field(default=0.5, ge=0, le=1)

    @model_validator(mode="after")
    def _saves_between_draws(self) -> Self:
        if self.save_every % self.iterations:
            raise ValueError(f"save_every ({self.save_every}) must be a multiple of iterations ({self.iterations}).")
        return self

    def sampling(self, decoding: Decoding) -> Decoding:
        """Return the decoding of the training rollouts, in a recipe that is evaluated with `decoding`."""
        changes = {"temperature": self.temperature, "steps": self.rollout_steps or decoding.steps}
        return decoding.model_copy(update=changes)


class Acot(StageSettings):
    """Anchored chain of thought, for a causal LM."""

    steps: int = Field(default=1000, gt=0)
    methods: list[Literal["acot", "cot", "no_cot"]] = Field(default=["acot", "cot", "no_cot"], min_length=1)
    slots: int = Field(default=6, gt=0, le=64)
    growth_share: float = Field(default=0.6, ge=0, le=0.9)
    drop_steps: bool = False
    short_first_share: float = Field(default=0, ge=0, le=1)


class WarmStart(StageSettings):
    """Supervised training of a new policy, before GRPO."""

    no_anchor_share: float = Field(default=0.05, ge=0, le=1)
    spans: Literal["uniform", "anchortree"] = "uniform"
    search_tasks: int = Field(default=1000, ge=0)
    search_spans: int = Field(default=8, gt=0)
    source: Literal["references", "rollouts"] = "references"
    draft_steps: int | None = Field(default=None, gt=0)
    draft_tasks: int = Field(default=1000, gt=0)
    draft_samples: int = Field(default=4, gt=0)
    draft_temperature: float = Field(default=0.7, gt=0, le=1e6)


class Vllm(Settings):
    mode: Literal["colocate", "server"] = "colocate"
    memory_share: float = Field(default=0.2, gt=0, lt=1)
    url: str = "http://127.0.0.1:8000"


class Grpo(Grouped):
    """GRPO on a policy. Any further key is a setting of TRL's GRPOConfig, such as `loss_type`."""

    model_config = ConfigDict(extra="allow")
    learning_rate: float = Field(default=2e-5, gt=0)
    temperature: float = Field(default=1.0, gt=0)
    beta: float = Field(default=0.0, ge=0)
    scale_rewards: Literal["group", "batch", "none"] = "group"
    invalid_penalty: float = Field(default=0.5, ge=0)
    validate_every: int = Field(default=50, ge=0)
    validation_tasks: int = Field(default=200, gt=0)
    vllm: Vllm | None = None

    @property
    def trl(self) -> dict[str, Any]:
        """The settings that are passed through to GRPOConfig."""
        return self.model_extra or {}

    @property
    def trl_only_keys(self) -> list[str]:
        """The keys that are set, and that only TRL's trainer reads."""
        keys = list(self.trl)
        if self.vllm:
            keys.append("vllm")
        if self.optimizer != "adamw":
            keys.append("optimizer")
        return keys

    @model_validator(mode="after")
    def _trl_takes_the_rest(self) -> Self:
        if self.optimizer == "muon" and (unused := [key for key in self.trl if key.startswith(_ADAMW_ONLY)]):
            raise ValueError(f"muon has no setting {unused[0]}. Leave it out, or use optimizer=adamw.")
        if self.trl:
            _check_trl_settings(self.trl, list(type(self).model_fields))
        return self


def _check_trl_settings(settings: Mapping[str, Any], recipe_keys: Collection[str]) -> None:
    """Refuse an unknown name, a wrong type or value, and a setting that a key of the recipe stands for."""
    for key in settings:
        if key in _RECIPE_KEYS:
            raise InputError(f"TRL's 'grpo.{key}' is set through {_RECIPE_KEYS[key]}. Use that.")
        if key in _FIXED:
            raise InputError(
                f"TRL's 'grpo.{key}' can't be changed in a recipe. Use AnchorReward in a script of your own."
            )
    refuse_near_misses(settings, recipe_keys, "grpo.")
    from trl import GRPOConfig  # imported late, since it imports torch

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

"""Each trainer's settings. docs/recipes.md explains them."""

from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from anchordlm.backbones.settings import Lora
from anchordlm.core.decoding import Decoding
from anchordlm.training.trl_settings import check_trl_settings
from anchordlm.utils.validation import Settings

ORACLE = "oracle"  # in place of a policy's folder: spans of the reference
SCORER_GRPO = {"batch_size": 256, "learning_rate": 3e-2}  # a few weights, and rollouts that are mostly remembered
_ADAMW_ONLY = ("adam_", "optim", "weight_decay")  # how TRL's settings of its own optimizer begin


class Logging(Settings):
    every: int = Field(default=10, gt=0)
    report_to: list[str] = Field(default_factory=list)


class Stage(Settings):
    """What every training stage takes."""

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


class Tuning(Stage):
    """What every stage that trains a backbone takes."""

    lora: Lora | None = None
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    activation_checkpointing: bool = False


class Grouped(Stage):
    """What both kinds of GRPO take."""

    batch_size: int = Field(default=32, gt=0)
    group_size: int = Field(default=8, ge=2)

    @model_validator(mode="after")
    def _groups_fit(self) -> Self:
        if self.batch_size % self.group_size:
            raise ValueError(f"batch_size ({self.batch_size}) must be a multiple of group_size ({self.group_size}).")
        return self


class Finetune(Tuning):
    objective: Literal["masked_diffusion", "anchored", "uniform_diffusion"] = "masked_diffusion"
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
        ramp = min(1, step / (self.ramp_share * self.steps)) if self.ramp_share else 1
        return self.anchor_weight * ramp * (self.objective == "anchored")

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.fsdp and self.optimizer == "muon":
            raise ValueError("muon needs whole matrices, and fsdp splits them. Use optimizer=adamw.")
        return self


class Reinforce(Grouped, Tuning):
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
        """How its rollouts are drawn, in a recipe that is evaluated with `decoding`."""
        changes = {"temperature": self.temperature, "steps": self.rollout_steps or decoding.steps}
        return decoding.model_copy(update=changes)


class Acot(Stage):
    steps: int = Field(default=1000, gt=0)
    methods: list[Literal["acot", "cot", "no_cot"]] = Field(default=["acot", "cot", "no_cot"], min_length=1)
    slots: int = Field(default=6, gt=0, le=64)
    growth_share: float = Field(default=0.6, ge=0, le=0.9)
    drop_steps: bool = False
    short_first_share: float = Field(default=0, ge=0, le=1)


class WarmStart(Stage):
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
    """Any further key is a setting of TRL's GRPOConfig, such as `loss_type`."""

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
        return self.model_extra or {}

    @model_validator(mode="after")
    def _trl_takes_the_rest(self) -> Self:
        if self.optimizer == "muon" and (unused := [key for key in self.trl if key.startswith(_ADAMW_ONLY)]):
            raise ValueError(f"muon has no setting {unused[0]}. Leave it out, or use optimizer=adamw.")
        if self.trl:
            check_trl_settings(self.trl, list(type(self).model_fields))
        return self

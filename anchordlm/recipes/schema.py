"""Every key of a recipe. docs/recipes.md explains them."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from anchordlm.denoising.decoding import Decoding
from anchordlm.validation import Settings

SCRATCH = "scratch"  # in place of a model's name: random weights, and a tokenizer trained on the tasks
ORACLE = "oracle"  # in place of a policy's folder: spans of the reference
Arm = Literal[
    "none",
    "none_full",
    "none_matched",
    "warm_start",
    "fixed",
    "shuffled",
    "random_position",
    "in_prompt",
    "policy_alone",
    "guess_alone",
    "policy",
    "oracle",
]


class Size(Settings):
    layers: int = Field(default=2, gt=0)
    width: int = Field(default=64, gt=0)
    heads: int = Field(default=4, gt=0)
    vocabulary: int = Field(default=1024, ge=260)

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"width ({self.width}) must be a multiple of twice the heads ({self.heads}).")
        return self


class EnvSettings(Settings):
    """Keys besides `name` are the environment's own options, and are checked against its signature."""

    model_config = ConfigDict(extra="allow")
    name: str


class BackboneSettings(Settings):
    model: str
    size: Size = Size()
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    batch_size: int | None = Field(default=None, gt=0)
    family: str | None = None
    adapter: str | None = None
    chat: bool | None = None
    quantize: Literal["4bit", "8bit"] | None = None
    compile: bool = False
    cuda_graphs: bool = False

    @property
    def options(self) -> dict[str, Any]:
        """Those keywords of `load_backbone` that are set, and that change what the model predicts."""
        return self.model_dump(include={"family", "adapter", "chat", "quantize"}, exclude_none=True)


class Lora(Settings):
    rank: int = Field(default=16, gt=0)
    alpha: int = Field(default=32, gt=0)


class AnchorLimits(Settings):
    max_anchors: int = Field(default=1, gt=0)
    max_tokens: int = Field(default=6, gt=0)
    bar_answer: bool = Field(default=False, repr=False)  # stored comparisons name their probes by the repr


class PolicySettings(AnchorLimits):
    model: str
    size: Size = Size()
    lora: Lora | None = None
    guesses: int = Field(default=8, ge=0, le=256)

    @property
    def limits(self) -> AnchorLimits:
        return AnchorLimits(**self.model_dump(include=set(AnchorLimits.model_fields)))

    @model_validator(mode="after")
    def _lora_needs_weights(self) -> Self:
        if self.lora and self.model == SCRATCH:
            raise ValueError("LoRA adapts a pretrained model. Name one in policy.model, or set policy.lora=null.")
        return self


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


class AnchorTree(Settings):
    decay: float = Field(default=0.5, ge=0, le=4)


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
    objective: Literal["masked_diffusion", "anchored"] = "masked_diffusion"
    steps: int = Field(default=1000, ge=0)
    labels: str = "anchortree"
    anchor_weight: float = Field(default=0.03, ge=0)
    rare_count: int = Field(default=5, gt=0)
    denoiser_layers: int = Field(default=0, ge=0)
    data: Data | None = None
    anneal_share: float = Field(default=0.1, ge=0, le=1)
    fsdp: bool = False

    @model_validator(mode="after")
    def _options_agree(self) -> Self:
        if self.fsdp and self.optimizer == "muon":
            raise ValueError("muon needs whole matrices, and fsdp splits them. Use optimizer=adamw.")
        return self


class Reinforce(Grouped, Tuning):
    steps: int = Field(default=200, gt=0)
    learning_rate: float = Field(default=1e-6, gt=0)
    estimator: Literal["coupled", "independent", "d1"] = "coupled"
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


class Alongside(Settings):
    """Rounds of GRPO and backbone updates. An update takes its other settings from `finetune`."""

    rounds: int = Field(default=3, gt=0)
    steps: int = Field(default=100, ge=0)
    learning_rate: float | None = Field(default=None, gt=0)
    rollout_share: float = Field(default=0.5, ge=0, le=1)
    tasks: int = Field(default=200, gt=0)


class Measures(Settings):
    rows: int = Field(default=500, gt=0)
    draws: int = Field(default=8, ge=2)
    samples: int = Field(default=1, ge=0)
    texts: int = Field(default=0, ge=0)
    judge: str = "openai-community/gpt2-large"
    mauve: bool = False

    @model_validator(mode="after")
    def _mauve_needs_texts(self) -> Self:
        if self.mauve and self.texts < 20:
            raise ValueError("mauve compares two sets of texts. Set texts to 20 at least; papers use 5000.")
        return self


class WarmStart(Stage):
    no_anchor_share: float = Field(default=0.05, ge=0, le=1)
    spans: Literal["uniform", "anchortree"] = "uniform"
    search_tasks: int = Field(default=1000, ge=0)
    search_spans: int = Field(default=8, gt=0)


class Vllm(Settings):
    mode: Literal["colocate", "server"] = "colocate"
    memory_share: float = Field(default=0.2, gt=0, lt=1)
    url: str = "http://127.0.0.1:8000"


class Grpo(Grouped):
    learning_rate: float = Field(default=2e-5, gt=0)
    temperature: float = Field(default=1.0, gt=0)
    beta: float = Field(default=0.0, ge=0)
    scale_rewards: Literal["group", "batch", "none"] = "group"
    invalid_penalty: float = Field(default=0.5, ge=0)
    vllm: Vllm | None = None


class RewardSettings(Settings):
    name: str
    weight: float = 1.0


class Held(Settings):
    """Which held-out tasks are used."""

    split: Literal["test", "validation"] = "test"
    tasks: int | None = Field(default=None, gt=0)
    fixed_candidates: int = Field(default=16, gt=0)
    fixed_tasks: int = Field(default=100, gt=0)


class Evaluation(Held):
    arms: list[Arm] = Field(default=["none", "none_full", "warm_start", "fixed", "random_position", "policy", "oracle"])
    env: EnvSettings | None = None
    overlap: Literal["refuse", "drop", "keep"] = "refuse"


class Logging(Settings):
    every: int = Field(default=10, gt=0)
    report_to: list[str] = Field(default_factory=list)


class Recipe(Settings):
    seed: int = Field(default=0, ge=0, lt=2**32)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    env: EnvSettings | None = None
    backbone: BackboneSettings
    finetune: Finetune | None = None
    reinforce: Reinforce | None = None
    acot: Acot | None = None
    anchortree: AnchorTree = AnchorTree()
    alongside: Alongside | None = None
    measures: Measures | None = None
    decoding: Decoding = Decoding()
    policy: PolicySettings | None = None
    warm_start: WarmStart = WarmStart()
    grpo: Grpo = Grpo()
    rewards: list[RewardSettings] = Field(default=[RewardSettings(name="success")], min_length=1)
    evaluation: Evaluation = Evaluation()
    logging: Logging = Logging()

    @property
    def data(self) -> Data | None:
        return self.finetune.data if self.finetune else None

    @property
    def tunings(self) -> dict[str, Tuning]:
        """The stages that train the backbone, in their order."""
        return {name: stage for name in ("finetune", "reinforce") if (stage := getattr(self, name))}

    def with_backbone(self, trained: Path) -> Self:
        """A trained backbone's folder says all of how it is read."""
        changes = {"model": str(trained), "family": None, "adapter": None, "chat": None}
        return self.model_copy(update={"backbone": self.backbone.model_copy(update=changes)})

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.env is None and (self.policy or self.reinforce or not self.data):
            raise ValueError("Missing key 'env'. Only a backbone that trains on finetune.data can do without tasks.")
        if self.backbone.model == SCRATCH and not (self.finetune and self.finetune.steps):
            raise ValueError("backbone.model is scratch, so the recipe needs a finetune section to train it.")
        if self.backbone.model == SCRATCH and self.finetune and self.finetune.lora:
            raise ValueError("LoRA adapts a pretrained model. Name one in backbone.model, or set finetune.lora=null.")
        if self.acot and (self.tunings or self.policy or self.measures or self.backbone.options):
            raise ValueError(
                "acot trains a left-to-right model alone. Drop finetune, reinforce, policy, measures and the "
                "backbone's options."
            )
        if self.alongside and self.reinforce:
            raise ValueError("alongside and reinforce both go on training the backbone. Set one of them to null.")
        if self.alongside and not (self.finetune and self.policy):
            raise ValueError("alongside needs a policy section and a finetune section, which may have steps: 0.")
        return self

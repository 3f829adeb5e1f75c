"""Each trainer's settings. Nothing here imports torch until TRL's keys are used."""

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
    """Where and how often training metrics are logged. They always go to the run's metrics.jsonl."""

    every: int = Field(default=10, gt=0)
    """The most steps between two logged lines. A short stage logs more often."""
    report_to: list[str] = Field(default_factory=list)
    """Trackers that transformers supports, such as `[tensorboard]` or `[wandb]`. Install them first."""


class StageSettings(Settings):
    """The keys that every training stage takes: `warm_start`, `grpo`, `finetune`, `reinforce` and `acot`."""

    steps: int = Field(default=200, ge=0)
    """The number of optimizer updates. 0 skips `warm_start`, `grpo` or `finetune`."""
    batch_size: int = Field(default=16, gt=0)
    """The examples or rollouts in one update, over all processes together."""
    accumulation: int = Field(default=1, gt=0)
    """Split each batch into this many parts, to save memory. It must divide `batch_size`."""
    optimizer: Literal["adamw", "muon"] = "adamw"
    """`muon` uses Muon on the hidden matrices and AdamW on the rest. It trains small models from scratch in fewer
    steps.
    """
    learning_rate: float = Field(default=1e-4, gt=0)
    """The peak learning rate. After the warm-up it falls linearly to 0."""
    warmup_share: float = Field(default=0.05, ge=0, lt=1)
    """The share of the steps over which the learning rate rises."""
    save_every: int = Field(default=50, gt=0)
    """The steps between two checkpoints."""

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if self.batch_size % self.accumulation:
            raise ValueError(
                f"batch_size ({self.batch_size}) must be a multiple of accumulation ({self.accumulation})."
            )
        return self


class Data(Settings):
    """Text to fine-tune on, in place of the training tasks' solutions. With it, `train-backbone` needs no `env`.

    Records can be JSON Lines, JSON, CSV or Parquet, and text files may be gzipped. They are read in one of three ways:

    - A `prompt`, `instruction` or `question` with a `response`, `completion`, `output` or `answer` is one example. The
      prompt goes through the chat template, after any `system` field. Responses longer than `decoding.length` are left
      out.
    - A list of `messages` is one example, whose response is the assistant's last message.
    - A `text`, `content` or `code` field is a document. So is a source or Markdown file, and each paragraph of a `.txt`
      file. Documents are packed into rows of `decoding.length` tokens.

    A hub data set keeps its splits, and so do files with train, validation or test in their paths. If the validation or
    test split is missing, 2% of the training documents are held out for it.
    """

    train: str
    """A hub id, a file or a folder. A folder is read to any depth, without its hidden files."""
    validation: str | None = None
    """Held-out data for validation, in the same forms."""
    test: str | None = None
    """Held-out data for testing, in the same forms."""
    config: str | None = None
    """The configuration of a hub data set."""
    fields: dict[Literal["text", "prompt", "response"], str] = Field(default_factory=dict)
    """The columns that hold `text`, or `prompt` and `response`, if they have other names than those above."""
    language: str | None = None
    """The programming language to assume where no code fence or file suffix names one."""
    stream: bool | None = None
    """Read rows as they are needed, shuffled in a buffer of 10,000. By default, data is streamed if it is over 1 GiB or
    its size is unknown.
    """


class Tuning(StageSettings):
    """The settings of every stage that trains a backbone."""

    lora: Lora | None = None
    """Train a LoRA adapter in place of all the weights. Only the adapter and any denoiser are saved, so loading needs
    the unchanged base model. To train such a backbone further, write `lora: {}`.
    """
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The dtype of the arithmetic. `auto` is bfloat16 where that is faster. Trained weights stay in float32."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass, to save memory."""


class Grouped(StageSettings):
    """The settings that GRPO on a policy and GRPO on a backbone share."""

    batch_size: int = Field(default=32, gt=0)
    group_size: int = Field(default=8, ge=2)
    """The rollouts for each task, whose rewards are compared with each other. It must divide `batch_size`."""

    @model_validator(mode="after")
    def _groups_fit(self) -> Self:
        if self.batch_size % self.group_size:
            raise ValueError(f"batch_size ({self.batch_size}) must be a multiple of group_size ({self.group_size}).")
        return self


class Finetune(Tuning):
    """Supervised training of the backbone, on the training tasks' solutions or on `data`.

    Each row has k of its response tokens masked, with k drawn uniformly. Its loss is:

        (sum over masks of -log p_denoiser + anchor_weight * sum over tokens of mu * -log p_anchor) / k

    The first term is the usual diffusion bound, in LLaDA's form. The second is the anchor term of ADLM (Rout et al.,
    arXiv 2505.18456). Here "anchor" means an important token, not a pinned one, and the *anchor weight* `mu` is a
    token's importance. In ADLM, a first network predicts `p_anchor`, and a second predicts `p_denoiser`. With
    `denoiser_layers: 0`, our own variant, one network predicts both, and only masked tokens count.

    `backbone.model` can be `scratch`, a masked LM, a diffusion model with full attention, or a causal LM with
    `backbone.family: causal`. Quantized models, and block models such as SDAR, can't be trained.
    """

    objective: Literal["masked_diffusion", "anchored", "uniform_diffusion", "custom"] = "masked_diffusion"
    """`masked_diffusion` is the first term alone, and `anchored` is both. `custom` uses the loss of your own
    `Diffusion` subclass.

    `uniform_diffusion` is DiffusionGemma's fine-tuning recipe. It replaces a random share of a canvas with random
    tokens, and adds the encoder's next-token loss to the denoising loss.
    """
    steps: int = Field(default=1000, ge=0)
    labels: str = "anchortree"
    """What gives each token its anchor weight, `mu`.

    - `anchortree`: its weight in the syntax tree, as in AnCoder.
    - `keywords`, `identifiers`: the same, for that kind of word alone.
    - `rare`: 1 if the token occurs at most `rare_count` times in its row, as in ADLM.
    - `none`: 0.
    - `file.py:function`: your function takes a passage with `text`, `ids`, `offsets`, `language` and the whole `row`.
      It returns a weight of 0 or more for each of the `ids`.
    """
    anchor_weight: float = Field(default=0.03, ge=0)
    """The weight of the anchor term, which the papers call gamma. The default was tuned with `denoiser_layers` > 0."""
    ramp_share: float = Field(default=0.0, ge=0, le=1)
    """`anchor_weight` rises from 0 over this share of the steps."""
    predict_weights: bool = False
    """Also train a linear head to predict `mu` at each mask, for `decoding.order: anchor_weights`. This is our own
    design, and no gradient reaches the backbone from it.

    The trained backbone then defaults to `order: anchor_weights` and `schedule: adaptive`, unless the recipe sets those
    keys. Check that order on validation tasks, since other orders can do better.
    """
    rare_count: int = Field(default=5, gt=0)
    """With `labels: rare`, the most times that a rare token may occur in its row."""
    denoiser_layers: int = Field(default=0, ge=0)
    """Add a denoiser of this many layers after the model, as a second stage. Unlike in ADLM, the layers start as the
    identity, and both stages share one output head.
    """
    coupling: Literal["hidden", "logits"] = "hidden"
    """What the denoiser reads. `logits` is ADLM's choice: a new linear map of the first stage's logits, which disturbs
    a pretrained model. `hidden` is ours: the last hidden state, so a pretrained model loses nothing.
    """
    group_by_length: bool = False
    """Batch rows of similar length together, to save padding. It doesn't apply to streamed data."""
    data: Data | None = None
    anneal_share: float = Field(default=0.1, ge=0, le=1)
    """With `backbone.family: causal`, attention starts causal, and later tokens fade in linearly over this share of the
    steps. The converted model gains a mask token, and still predicts each token from the position before it.
    """
    fsdp: bool = False
    """Under torchrun, shard the weights and the optimizer with FSDP2 in place of DDP. Each process still loads the
    whole model first. It can't be combined with `muon`.
    """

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
    """GRPO on the backbone itself, with the recipe's rewards, after any `finetune`.

    The method and its defaults are DiffuCoder's coupled-GRPO (Gong et al., arXiv 2506.20639). Unlike there, the KL
    penalty is always measured against the starting model. Advantages are not divided by their spread. Each process
    holds the whole model, so a large one needs `lora`.
    """

    steps: int = Field(default=200, gt=0)
    learning_rate: float = Field(default=1e-6, gt=0)
    estimator: str = "coupled"
    """What stands in for a token's log-probability, which a diffusion model doesn't give.

    - `coupled`: DiffuCoder's estimate, from a fully masked answer and two complementary masks. It takes three passes.
    - `independent`: the same with two independent masks, which has a higher variance.
    - `d1`: one pass with the whole answer and 15% of the prompt masked (Zhao et al., arXiv 2504.12216).
    - `espo`: the whole rollout is one action, scored by its ELBO in four passes (Ou et al., arXiv 2512.03759). Keep
      `beta` above 0 for it.
    - `file.py:function`: your own.
    """
    baseline: Literal["mean", "leave_one_out"] = "mean"
    """What is subtracted from a reward: the mean of its whole group, or of the group's other rollouts."""
    iterations: int = Field(default=2, gt=0)
    """The updates on each batch of rollouts, each with new masks. It must divide `save_every`."""
    clip: float = Field(default=0.5, gt=0)
    """The probability ratio is clipped to within this distance of 1."""
    beta: float = Field(default=0.01, ge=0)
    """The weight of the KL penalty."""
    temperature: float = Field(default=1.0, gt=0, le=1e6)
    """The sampling temperature of the rollouts, which otherwise follow `decoding`."""
    rollout_steps: int | None = Field(default=None, gt=0)
    """The denoising steps of the rollouts, by default `decoding.steps`. Raise it if few of them succeed."""
    anchors: str | None = None
    """Pin anchors in some rollouts: a policy's folder, or `oracle` for spans of the reference. This is our own
    addition. A group shares its anchors, and pinned tokens get no gradient.
    """
    anchored_share: float = Field(default=0.5, ge=0, le=1)
    """The share of the groups that get anchors."""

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
    """Anchored chain of thought, from ADLM (Rout et al., arXiv 2505.18456), for a left-to-right model.

    `train-backbone` fine-tunes the causal LM in `backbone.model` once for each method, and then compares the results.
    `scratch` makes a new Qwen3. A task's reference must give its reasoning, and then the final answer on a line of its
    own.

    Extra tokens, called *slots*, are inserted after the question. Slot j learns to predict the j-th important word of
    the reasoning. The important words are those in `task.metadata["important"]`, or else the numbers. The paper leaves
    some details open: here a slot's input is a learned embedding, and its label is the word's first token.
    """

    steps: int = Field(default=1000, gt=0)
    methods: list[Literal["acot", "cot", "no_cot"]] = Field(default=["acot", "cot", "no_cot"], min_length=1)
    """`acot` learns slots, reasoning and answer. `cot` learns reasoning and answer, and `no_cot` only the answer. Each
    model is saved as a stock transformers folder, in `DIR/METHOD/model`.
    """
    slots: int = Field(default=6, gt=0, le=64)
    """The number of slots. The paper uses 2 for GSM8K."""
    growth_share: float = Field(default=0.6, ge=0, le=0.9)
    """Training starts with no slots, and adds them evenly over this share of the steps."""
    drop_steps: bool = False
    """Let each slot replace a step of the reasoning, as the paper does on ProsQA."""
    short_first_share: float = Field(default=0, ge=0, le=1)
    """Train first on this share of the examples, those with the shortest questions. This curriculum is our own."""


class WarmStart(StageSettings):
    """Supervised training of a writer or a guesser, before GRPO. The method is our own design.

    For a writer, the frozen backbone tries several spans of each task's solution as anchors. The policy is taught the
    spans with the highest reward, or "no anchor" if none helps. A guesser is taught each hole's reference text. The
    other built-in kinds start from a fixed rule instead.
    """

    no_anchor_share: float = Field(default=0.05, ge=0, le=1)
    """The share of examples that teach "no anchor", whatever the search found."""
    spans: Literal["uniform", "anchortree"] = "uniform"
    """How spans are drawn. `anchortree` draws them in proportion to their tokens' syntax-tree weights."""
    search_tasks: int = Field(default=1000, ge=0)
    """The training tasks on which spans are tried. With 0, spans are taught as they are drawn, and no
    reward is used.
    """
    search_spans: int = Field(default=8, gt=0)
    """The spans that are tried for each task. Each costs a rollout."""
    source: Literal["references", "rollouts"] = "references"
    """Where spans come from. `references` uses the tasks' references, or the backbone's drafts if there are none.

    `rollouts` uses the backbone's successful replies and reads no reference. Choose it for a chat model. Such a model
    often opens with an extra sentence, which shifts its answer away from the reference's positions.
    """
    draft_steps: int | None = Field(default=None, gt=0)
    """The denoising steps of those drafts and replies, by default `decoding.steps`. More steps give better spans."""
    draft_tasks: int = Field(default=1000, gt=0)
    """With `source: rollouts`, the number of tasks that the backbone attempts."""
    draft_samples: int = Field(default=4, gt=0)
    """With `source: rollouts`, the most attempts at each task."""
    draft_temperature: float = Field(default=0.7, gt=0, le=1e6)
    """With `source: rollouts`, the temperature of every attempt after the first."""


class Vllm(Settings):
    """Sample a writer or a guesser with vLLM during GRPO. It needs the extra `vllm`.

    vLLM doesn't run the backbone, so it helps only if `time/propose` is a large part of a step in the log.
    """

    mode: Literal["colocate", "server"] = "colocate"
    """`colocate` runs an engine beside each process. `server` uses one that you have started on the policy's base
    model.
    """
    memory_share: float = Field(default=0.2, gt=0, lt=1)
    """The share of each GPU's memory for a colocated engine."""
    url: str = "http://127.0.0.1:8000"
    """The server's address."""


class Grpo(Grouped):
    """Reinforcement learning of the policy, over the frozen backbone. The rollouts of a group share their denoising
    noise.

    A writer or a guesser is trained by TRL's `GRPOTrainer`. For these, any further key goes to TRL's `GRPOConfig`, as
    in `grpo.loss_type=dr_grpo`. If you set `num_iterations` or `steps_per_generation`, their product must divide
    `save_every * accumulation`.

    The small networks have their own defaults:

    | Kind | `batch_size` | `group_size` | `learning_rate` |
    |---|---|---|---|
    | scorer | 256 | 8 | 0.03 |
    | composer | 32 | 8 | 0.15 |
    | reviser | 512 | 16 | 0.01 |
    """

    model_config = ConfigDict(extra="allow")
    learning_rate: float = Field(default=2e-5, gt=0)
    temperature: float = Field(default=1.0, gt=0)
    """The temperature at which the policy is sampled."""
    beta: float = Field(default=0.0, ge=0)
    """The weight of the KL penalty towards the policy that GRPO started from."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Divide advantages by the standard deviation of the group's rewards, of the batch's, or by nothing."""
    invalid_penalty: float = Field(default=0.5, ge=0)
    """Subtracted from the reward of an invalid proposal, which is rolled out with no anchor."""
    validate_every: int = Field(default=50, ge=0)
    """The steps between two validations. With 0 there are none, and the last policy is kept.

    Otherwise the policy is also validated at the start and the end. The run keeps the one with the most successes, and
    then the highest reward. That choice flatters the validation figures, so report the test split.
    """
    validation_tasks: int = Field(default=200, gt=0)
    """The number of tasks in each validation."""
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

"""The sampler's settings."""

from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from anchordlm.utils.errors import InputError, refuse_near_misses
from anchordlm.utils.validation import Settings, validate

Order = Literal[
    "confidence",
    "margin",
    "entropy",
    "random",
    "left_to_right",
    "anchors",
    "uncertain_anchors",
    "anchor_weights",
    "context",
]
Schedule = Literal["even", "proportional", "adaptive"]
_ADAPTIVE_THRESHOLD = 0.95
UNIFORM_KEYS = ("entropy_bound", "final_temperature", "stop_entropy", "stable_steps")  # for uniform noise alone
LEFT_TO_RIGHT_KEYS = {"length", "temperature", "top_p"}  # all that a left-to-right model reads of a `Decoding`


class Decoding(Settings):
    """How the backbone fills a canvas.

    If you leave a key out, the backbone's recommended value is used, or else the default below. A backbone from
    `train-backbone` recommends the `length` that it was trained with.

    `threshold`, `cache`, `trim` and `window` are approximate: they save time, and may change the text. DiffusionGemma
    has no masks, so it takes only `length`, `steps`, `temperature`, `snap`, `entropy_bound`, `final_temperature`,
    `stop_entropy` and `stable_steps`. Their defaults come from its generation_config.json.
    """

    length: int = Field(default=64, gt=0)
    """The number of tokens in a response. A hole may have a length of its own."""
    steps: int | None = Field(default=None, gt=0)
    """The most denoising steps, by default one for each token. A step is one forward pass, and is skipped if it would
    set no token. Snapping and editing add passes of their own.
    """
    block: int | None = Field(default=None, gt=0)
    """Fill the canvas from left to right in blocks of this many tokens, which share the steps. By default the whole
    canvas is one block.
    """
    order: Order = "confidence"
    """Which masks are filled first.

    - `confidence`: those whose chosen token has the highest probability.
    - `margin`: those with the largest gap between the best and the second-best token.
    - `entropy`: those with the lowest entropy.
    - `random`, `left_to_right`: as the names say.
    - `anchors`: those predicted to be keywords, names or content words, the most confident first.
    - `uncertain_anchors`: the same, but the least confident first. It is meant for the `adaptive` schedule.
    - `anchor_weights`: those with the highest predicted anchor weight. The backbone must have been trained with
      `finetune.predict_weights`.
    - `context`: confident positions that lie near set tokens and towards the left. The score is our own design:
      `probability + 0.25 * 0.7^(near - 1) + 0.5 * 0.7^(far - 1) - 0.01 * position`. `near` and `far` are the smaller
      and the larger of the distances to a set token on either side.
    """
    schedule: Schedule = "even"
    """How many tokens each step sets. `even` is LLaDA's schedule, and `proportional` is Dream's.

    With `adaptive`, `steps` is a budget. Each step sets every token whose probability is at least `threshold` (by
    default 0.95). It also sets one more token, chosen by `order`. A block's last step sets all that remain. This suits
    a backbone that becomes sure of most tokens once a few are set.
    """
    temperature: float = Field(default=0.0, ge=0, le=1e6)
    """The sampling temperature. At 0 the likeliest token is taken."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample only from the likeliest tokens that together hold this much probability."""
    tempered: bool = False
    """Rank the positions after applying `temperature` and `top_p`, as Dream does. LLaDA ranks them before."""
    suppress_end: Literal["last", "ban"] | None = None
    """Discourage short responses. `last` sets end tokens after all other tokens. `ban` forbids the token that pads a
    finished response. If the model has a separate token to end its turn, that stays allowed.
    """
    eos_penalty: float = Field(default=0.0, ge=0, le=1e6)
    """Dream-Coder's penalty on ending early, which its makers set to 3. It adds this value times `log(1.001 - t)` to
    the padding token's logit, where the time `t` falls from 1 to 0 as the canvas fills.
    """
    snap: int = Field(default=0, ge=0)
    """Let an anchor move by up to this many tokens, to where the backbone finds it likeliest. `true` means 2. Snapping
    costs a forward pass.
    """
    tries: int = Field(default=1, ge=0, le=1000)
    """How many times a reviser or its baselines may run a task's example tests. Denoising ignores it."""
    threshold: float | None = Field(default=None, gt=0, le=1)
    """Besides the scheduled tokens, set every token that is at least this likely, before any temperature."""
    cache: Literal["prefix", "dual"] | None = None
    """After a block's first step, reuse the keys and values before the block (`prefix`) or on both sides of it
    (`dual`). Masked LMs don't support it. *Block models*, such as SDAR, never attend to later blocks, so they always
    use an exact cache.
    """
    trim: bool = False
    """Once an end token is set, turn all later masks into padding. The model reads only 8 of those padding tokens."""
    window: int | None = Field(default=None, ge=0, le=2**20)
    """Show the model only this many masks beyond the current block, or beyond the last anchor if that comes later. It
    saves time only with `block`. It saves none in a block model, or where a suffix or `[SEP]` follows the masks.
    """
    remask: Literal["cap", "rescale", "confidence", "loop"] | None = None
    """Let set tokens become masks again, with one of ReMDM's schedules, which replaces `schedule`. Anchors stay pinned.
    The paper uses `order: random`. It can't be combined with `threshold` or `trim`.
    """
    remask_rate: float | None = Field(default=None, ge=0, le=1)
    """How readily set tokens are masked again, which ReMDM calls eta. The defaults are 0.008 for `cap`, 0.015 for
    `rescale`, 1 for `confidence` and 0.02 for `loop`. They are meant for 1,024 steps, so raise them for fewer.
    """
    loop_start: float = Field(default=0.55, gt=0, lt=1)
    """The time at which `remask: loop` starts remasking. Time runs from 1 down to 0."""
    loop_end: float = Field(default=0.05, gt=0, lt=1)
    """The time at which it stops."""
    loop_visible: float = Field(default=0.9, gt=0, lt=1)
    """The share of tokens that stay unmasked between those two times."""
    edit_threshold: float | None = Field(default=None, ge=0, lt=1)
    """LLaDA2.1's editing: at each step, a set token is replaced by another whose probability is above this. Only the
    current block is edited, and never an anchor. Its makers' speed mode is `threshold: 0.5` with `edit_threshold: 0`.
    """
    edit_steps: int = Field(default=16, ge=0)
    """Once a block has no masks, up to this many more passes only edit. They stop when one changes nothing."""
    resize: int | None = Field(default=None, gt=0)
    """DreamOn's resizing: a hole of unknown length starts with this many masks, and grows or shrinks as it is filled.
    Anchors shift with the tokens around them. `block` and `cache` don't apply to such a hole.
    """
    entropy_bound: float | None = Field(default=None, gt=0)
    """For DiffusionGemma: each step keeps its most certain tokens, up to this total entropy in nats."""
    final_temperature: float | None = Field(default=None, gt=0, le=1e6)
    """For DiffusionGemma: the temperature falls from `temperature` towards this value over a canvas's steps."""
    stop_entropy: float | None = Field(default=None, ge=0)
    """For DiffusionGemma: a canvas is done once its mean entropy is below this and its tokens are stable."""
    stable_steps: int | None = Field(default=None, ge=0)
    """For DiffusionGemma: the likeliest tokens count as stable when they haven't changed for this many steps."""

    @model_validator(mode="before")
    @classmethod
    def _name_the_nearest_key(cls, data: object) -> object:
        refuse_near_misses(map(str, data) if isinstance(data, dict) else [], cls.model_fields)
        return data

    @field_validator("snap", mode="before")
    @classmethod
    def _switch_to_radius(cls, snap: object) -> object:
        if isinstance(snap, bool):
            return 2 if snap else 0
        return snap

    @model_validator(mode="after")
    def _modes_agree(self) -> Self:
        if self.remask and self.is_adaptive:
            raise ValueError(
                "remask masks set tokens again, while threshold, trim and schedule=adaptive need them to stay set. "
                "Choose one."
            )
        if self.edits and (self.remask or self.trim):
            raise ValueError(
                "edit_threshold changes set tokens, and goes with neither remask nor trim. Leave those out, or set "
                "edit_threshold to null."
            )
        if self.resize and (self.remask or self.edits):
            raise ValueError("resize goes with neither remask nor edit_threshold. Leave those out, or set it to null.")
        if self.loop_end >= self.loop_start:
            raise ValueError("Time runs from 1 down to 0, so loop_end must be below loop_start.")
        return self

    def check_steps(self, length: int) -> None:
        """Raise unless each block of a canvas this long gets a step."""
        blocks = -(-length // (self.block or length))
        if self.steps and self.steps < blocks:
            raise InputError(
                f"{length} tokens make {blocks} blocks, too many for {self.steps} steps. Raise steps or block."
            )

    def over(self, base: "Decoding") -> "Decoding":
        """Return these settings, with those that were left out taken from `base`."""
        unset = {key for key in UNIFORM_KEYS if getattr(self, key) is None}
        # A recommended adaptive schedule gives way to remask, since the two can't be combined.
        inherited = base.model_dump(exclude={"schedule"} if self.remask and base.schedule == "adaptive" else None)
        return validate(Decoding, inherited | self.model_dump(exclude_unset=True, exclude=unset))

    def without_tries(self) -> dict[str, Any]:
        """Return the settings that the sampler reads, for the key of anything that it has made.

        Stored keys have no `window`, so it counts only where it is set.
        """
        return self.model_dump(exclude={"tries"} if self.window is not None else {"tries", "window"})

    @property
    def is_random(self) -> bool:
        return self.temperature > 0 or self.order == "random" or bool(self.remask or self.entropy_bound)

    @property
    def edits(self) -> bool:
        return self.edit_threshold is not None

    @property
    def is_adaptive(self) -> bool:
        """Whether the number of steps depends on what the model predicts."""
        return self.sure_from is not None or self.trim

    @property
    def sure_from(self) -> float | None:
        """The probability from which a token is set at once, whatever its rank."""
        return self.threshold or (_ADAPTIVE_THRESHOLD if self.schedule == "adaptive" else None)

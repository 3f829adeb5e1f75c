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
    """How a canvas is filled. What the caller leaves out takes the backbone's recommended value."""

    length: int = Field(default=64, gt=0)  # tokens in a response
    steps: int | None = Field(default=None, gt=0)  # None: as many as tokens
    block: int | None = Field(default=None, gt=0)  # None: the whole response or hole
    order: Order = "confidence"
    schedule: Schedule = "even"
    temperature: float = Field(default=0.0, ge=0, le=1e6)
    top_p: float = Field(default=1.0, gt=0, le=1)
    tempered: bool = False  # rank positions by the distribution that tokens are drawn from, not by the model's own
    suppress_end: Literal["last", "ban"] | None = None
    eos_penalty: float = Field(default=0.0, ge=0, le=1e6)  # Dream-Coder's; it fades as the canvas fills
    snap: int = Field(default=0, ge=0)  # how many tokens an anchor may move; True means 2
    # How often a reviser or its baselines may run a task's examples. The sampler itself doesn't read it.
    tries: int = Field(default=1, ge=0, le=1000)
    # Approximate savings.
    threshold: float | None = Field(default=None, gt=0, le=1)  # also set each token that is at least this likely
    cache: Literal["prefix", "dual"] | None = None
    trim: bool = False  # drop the canvas past an end token
    window: int | None = Field(default=None, ge=0, le=2**20)  # feed only so many masks past the block and the anchors
    # ReMDM.
    remask: Literal["cap", "rescale", "confidence", "loop"] | None = None
    remask_rate: float | None = Field(default=None, ge=0, le=1)  # the paper's eta; None: its value for the schedule
    loop_start: float = Field(default=0.55, gt=0, lt=1)
    loop_end: float = Field(default=0.05, gt=0, lt=1)
    loop_visible: float = Field(default=0.9, gt=0, lt=1)
    # LLaDA2.1's editing.
    edit_threshold: float | None = Field(default=None, ge=0, lt=1)  # a token likelier than this replaces a set one
    edit_steps: int = Field(default=16, ge=0)  # passes that only edit, at most, once a block has no mask
    # DreamOn's rule for a hole of unknown length.
    resize: int | None = Field(default=None, gt=0)  # it begins with this many masks, and grows or shrinks
    # For uniform noise, as DiffusionGemma has. None takes the backbone's own value.
    entropy_bound: float | None = Field(default=None, gt=0)  # a step keeps the surest tokens within this many nats
    final_temperature: float | None = Field(default=None, gt=0, le=1e6)  # `temperature` falls towards it
    stop_entropy: float | None = Field(default=None, ge=0)  # a canvas is done when its mean entropy is below this,
    stable_steps: int | None = Field(default=None, ge=0)  # and its likeliest tokens have stood for this many steps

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

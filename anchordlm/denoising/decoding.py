"""The sampler's settings."""

from typing import Literal

from pydantic import Field, field_validator, model_validator

from anchordlm.errors import InputError, refuse_near_misses
from anchordlm.validation import Settings

Order = Literal["confidence", "margin", "entropy", "random", "left_to_right"]
Schedule = Literal["even", "proportional"]


class Decoding(Settings):
    """How a canvas is filled. What the caller leaves out takes the backbone's recommended value."""

    length: int = Field(default=64, gt=0)  # tokens in a response
    steps: int | None = Field(default=None, gt=0)  # None: as many as tokens
    block: int | None = Field(default=None, gt=0)  # None: the whole response or hole
    order: Order = "confidence"
    schedule: Schedule = "even"
    temperature: float = Field(default=0.0, ge=0)
    snap: int = Field(default=0, ge=0)  # how many tokens an anchor may move; True means 2

    @model_validator(mode="before")
    @classmethod
    def _name_the_nearest_key(cls, data: object) -> object:
        refuse_near_misses(map(str, data) if isinstance(data, dict) else [], cls.model_fields)
        return data

    @field_validator("snap", mode="before")
    @classmethod
    def _switch_to_radius(cls, snap: object) -> object:
        return 2 * snap if isinstance(snap, bool) else snap

    def check_steps(self, length: int) -> None:
        """Raise unless each block of a canvas this long gets a step."""
        blocks = -(-length // (self.block or length))
        if self.steps and self.steps < blocks:
            raise InputError(
                f"{length} tokens make {blocks} blocks, too many for {self.steps} steps. Raise steps or block."
            )

    def over(self, base: "Decoding") -> "Decoding":
        """These settings, with those that were left out taken from `base`."""
        return Decoding(**{**base.model_dump(), **self.model_dump(exclude_unset=True)})

    @property
    def is_random(self) -> bool:
        return self.temperature > 0 or self.order == "random"

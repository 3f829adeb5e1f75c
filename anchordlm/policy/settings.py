"""The settings of a policy."""

from typing import Self

from pydantic import Field, model_validator

from anchordlm.backbones.settings import SCRATCH, Lora, Size
from anchordlm.core.limits import AnchorLimits


class KindSettings(AnchorLimits):
    """What a kind of policy is built from. With no `kind`, it is a guesser if it has `guesses`, and else a writer."""

    kind: str | None = None
    guesses: int = Field(default=8, ge=0, le=256)

    @model_validator(mode="after")
    def _guesser_guesses(self) -> Self:
        if self.kind == "guesser" and not self.guesses:
            raise ValueError("A guesser needs guesses above 0. For none, use the kind writer.")
        return self

    @property
    def limits(self) -> AnchorLimits:
        return AnchorLimits(**self.model_dump(include=set(AnchorLimits.model_fields)))


class PolicySettings(KindSettings):
    model: str
    size: Size = Size()
    lora: Lora | None = None

    @model_validator(mode="after")
    def _options_fit_the_model(self) -> Self:
        if self.lora and self.model == SCRATCH:
            raise ValueError("LoRA adapts a pretrained model. Name one in policy.model, or set policy.lora=null.")
        if self.size.window:
            raise ValueError("Only a backbone takes size.window. Leave it out of the policy's size.")
        return self

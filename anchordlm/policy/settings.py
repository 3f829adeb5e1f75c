"""The settings of a policy."""

from typing import Any, Self

from pydantic import Field, model_validator

from anchordlm.backbones.settings import SCRATCH, Lora, Size
from anchordlm.core.limits import AnchorLimits
from anchordlm.utils.validation import Settings

SCORER = "scorer"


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


class SourceSettings(Settings):
    """A source of candidates. A recipe may give just its name."""

    name: str
    options: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, data: object) -> object:
        return {"name": data} if isinstance(data, str) else data


class ScorerSettings(Settings):
    menu: list[SourceSettings] = Field(
        default=[SourceSettings(name=name) for name in ("lengths", "guesses", "constraints", "tokens")], min_length=1
    )
    states: bool = True  # whether it reads the backbone's hidden states, besides its confidences
    hidden: int = Field(default=0, ge=0, le=4096)  # the width of a hidden layer; with 0 the scorer is linear


def describes_scorer(policy: object) -> bool:
    """Of a recipe's policy section, before it is checked. One that names no kind, model or start is a scorer."""
    return isinstance(policy, dict) and (
        policy.get("kind") == SCORER or not any(map(policy.get, ("kind", "model", "start")))
    )


class PolicySettings(KindSettings):
    model: str
    start: str | None = None  # a saved policy to go on from
    scorer: ScorerSettings = ScorerSettings()
    size: Size = Size()
    lora: Lora | None = None

    @property
    def is_scorer(self) -> bool:
        return self.kind == SCORER

    @model_validator(mode="before")
    @classmethod
    def _model_may_be_left_out(cls, data: Any) -> object:
        if describes_scorer(data):
            return data | {"model": data.get("model") or SCRATCH, "kind": SCORER}
        return {"model": SCRATCH} | data if isinstance(data, dict) and data.get("start") else data

    @model_validator(mode="after")
    def _options_fit_the_model(self) -> Self:
        if self.lora and self.model == SCRATCH and not self.start:
            raise ValueError("LoRA adapts a pretrained model. Name one in policy.model, or set policy.lora=null.")
        if self.scorer.model_dump() != ScorerSettings().model_dump() and not self.is_scorer:
            raise ValueError("Only a scorer reads policy.scorer. Set policy.kind=scorer, or leave it out.")
        if self.size.window:
            raise ValueError("Only a backbone takes size.window. Leave it out of the policy's size.")
        return self

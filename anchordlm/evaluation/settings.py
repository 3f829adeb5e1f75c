"""The settings of an evaluation."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from anchordlm.backbones.settings import SCRATCH, BackboneSettings
from anchordlm.causal_lm.settings import Endpoint
from anchordlm.core.decoding import Decoding
from anchordlm.envs.loading import EnvSettings
from anchordlm.evaluation.arms import ARMS
from anchordlm.utils.plugins import check_name
from anchordlm.utils.validation import Settings

ArmName = Annotated[str, AfterValidator(lambda name: check_name(name, ARMS, "arm"))]


class EvalSplit(Settings):
    """Which held-out tasks are used."""

    split: Literal["test", "validation"] = "test"
    tasks: int | None = Field(default=None, gt=0)
    fixed_candidates: int = Field(default=16, gt=0)
    fixed_tasks: int = Field(default=100, gt=0)
    overlap: Literal["refuse", "drop", "keep"] = "refuse"


class Evaluation(EvalSplit):
    arms: list[ArmName] = Field(
        default=["none", "none_tuned", "none_full", "warm_start", "fixed", "random_position", "policy", "oracle"]
    )
    env: EnvSettings | None = None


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


class Probes(Settings):
    tasks: int = Field(default=32, gt=0)
    spans: int = Field(default=4, ge=0)
    positions: int = Field(default=12, gt=0)


def short_name(path: str) -> str:
    """A run's backbone or policy goes by its run's name."""
    return (
        Path(path).parent.name
        if Path(path).name in ("backbone", "policy") and Path(path).parent.name
        else Path(path).name
    )


class Published(Settings):
    source: str
    scores: dict[str, float]  # by env, in percent


class Entry(BackboneSettings):
    label: str | None = None
    engine: Literal["diffusion", "transformers", "vllm", "endpoint"] = "diffusion"
    endpoint: Endpoint | None = None
    decoding: Decoding = Decoding()
    published: list[Published] = Field(default_factory=list)

    @property
    def title(self) -> str:
        return self.label or short_name(self.model)

    @model_validator(mode="after")
    def _options_fit_the_engine(self) -> Self:
        if self.model == SCRATCH:
            raise ValueError("compare takes trained models. Name the folder that train-backbone prints.")
        if (self.engine == "endpoint") != (self.endpoint is not None):
            raise ValueError("engine: endpoint and an endpoint section with its url go together.")
        if self.engine != "diffusion" and (other := self.options.keys() - {"chat"}):
            raise ValueError(f"{min(other)} is for diffusion backbones, not for the engine {self.engine}.")
        return self

"""The recipe sections that configure an evaluation. docs/recipes.md and docs/compare.md explain their keys."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from anchordlm.backbones.settings import SCRATCH, BackboneSettings
from anchordlm.causal_lm.baseline import Endpoint
from anchordlm.core.decoding import Decoding
from anchordlm.envs.loading import EnvSettings
from anchordlm.evaluation.arms import ARMS, TRAINING_ARMS
from anchordlm.evaluation.tasks import EvalSplit
from anchordlm.utils.plugins import check_name
from anchordlm.utils.validation import Settings

ArmName = Annotated[str, AfterValidator(lambda name: check_name(name, ARMS, "arm"))]


def without_templates(arms: Any, templates: Any) -> Any:
    """Drop templates' names from an unchecked recipe's arms. A template runs whether or not it is listed there."""
    is_readable = isinstance(arms, list) and isinstance(templates, dict)
    return [arm for arm in arms if arm not in list(templates)] if is_readable else arms


class Evaluation(EvalSplit):
    """How a training run's policy is evaluated."""

    arms: list[ArmName] = Field(default=[arm.name for arm in TRAINING_ARMS])
    env: EnvSettings | None = None


class Measures(Settings):
    """How a backbone is measured by itself."""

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
    """The sizes of a comparison's probes."""

    tasks: int = Field(default=32, gt=0)
    spans: int = Field(default=4, ge=0)
    positions: int = Field(default=12, gt=0)


class Published(Settings):
    """A paper's scores for a model, to show beside ours."""

    source: str
    scores: dict[str, float]  # by env, in percent


class ModelConfig(BackboneSettings):
    """One model of a comparison: a diffusion backbone, or a left-to-right baseline."""

    label: str | None = None
    engine: Literal["diffusion", "transformers", "vllm", "endpoint"] = "diffusion"
    endpoint: Endpoint | None = None
    decoding: Decoding = Decoding()
    published: list[Published] = Field(default_factory=list)

    @property
    def title(self) -> str:
        return self.label or short_name(self.model)

    @property
    def is_diffusion(self) -> bool:
        return self.engine == "diffusion"

    @model_validator(mode="after")
    def _options_fit_the_engine(self) -> Self:
        if self.model == SCRATCH:
            raise ValueError("compare takes trained models. Name the folder that train-backbone prints.")
        if (self.engine == "endpoint") != (self.endpoint is not None):
            raise ValueError("engine: endpoint and an endpoint section with its url go together.")
        if not self.is_diffusion and (other := self.options.keys() - {"chat"}):
            raise ValueError(f"{min(other)} is for diffusion backbones, not for the engine {self.engine}.")
        return self


def short_name(model: str) -> str:
    """Return the last part of a path or hub id. The backbone or policy of a run takes the run's name."""
    path = Path(model)
    return path.parent.name if path.name in ("backbone", "policy") and path.parent.name else path.name

"""The recipe sections that configure an evaluation."""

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
    """How the trained policy is compared with its baselines, on held-out tasks."""

    arms: list[ArmName] = Field(default=[arm.name for arm in TRAINING_ARMS])
    """The arms to run. Give your own as `file.py:Class`. The arm `none` always runs."""
    env: EnvSettings | None = None
    """Evaluate on this environment in place of the one that is used for training."""


class Measures(Settings):
    """Measure the backbone by itself, after training or with `anchordlm measure`. Training writes `DIR/measures.json`.

    The measures use the recipe's `decoding`, `evaluation.split` and `evaluation.tasks`.
    """

    rows: int = Field(default=500, gt=0)
    """The held-out rows on which the perplexity bound is computed."""
    draws: int = Field(default=8, ge=2)
    """The random masks for each of those rows."""
    samples: int = Field(default=1, ge=0)
    """The replies to each task, for the syntax rate, pass@k and the success rate."""
    texts: int = Field(default=0, ge=0)
    """The unconditional samples, for generative perplexity and entropy."""
    judge: str = "openai-community/gpt2-large"
    """The causal LM that scores those samples."""
    mauve: bool = False
    """Also compute MAUVE on the judge's features. It needs the extra `mauve`, and at least 20 `texts`."""

    @model_validator(mode="after")
    def _mauve_needs_texts(self) -> Self:
        if self.mauve and self.texts < 20:
            raise ValueError("mauve compares two sets of texts. Set texts to 20 at least; papers use 5000.")
        return self


class Probes(Settings):
    """Analyses of how anchors affect each backbone. `probes: null` turns them off.

    - The **entropy sink** plot shows how sure the backbone is of each position at the first step, with no anchor. It is
      from DiffuCoder (arXiv 2506.20639).
    - The **flow** plot shows how much an anchor changes the first step's predictions at each distance from it, in total
      variation. The anchors are the first policy's, or else spans of the references.
    - The **reward map** shows how one task's reward depends on which span is pinned, and where.

    The last two are our own design. The probes leave out revisers and tasks with drafts.
    """

    tasks: int = Field(default=32, gt=0)
    """The number of tasks that are probed."""
    spans: int = Field(default=4, ge=0)
    """The number of spans in the reward map."""
    positions: int = Field(default=12, gt=0)
    """The number of positions at which each span is tried."""


class Published(Settings):
    """A paper's scores for this model. They are shown beside ours only if the whole split is run."""

    source: str
    """Where the scores were published."""
    scores: dict[str, float]
    """The scores in percent, by environment."""


class ModelConfig(BackboneSettings):
    """Diffusion backbones or left-to-right baselines. One with no options can be given by its `model` alone.

    Here a *baseline* is a left-to-right model. It takes no anchors, so it runs only the arm `none`. It uses only the
    decoding keys `length`, `temperature`, `top_p` and `tries`. With no `length`, it gets the longest of the diffusion
    backbones' lengths.

    At a hole, a baseline continues the text before it and doesn't see what follows, so it has less to go on than a
    backbone. Only a chat endpoint is shown both sides. On a task with a draft, a baseline is shown the draft and the
    first failing example. Its first try is greedy, and later ones are sampled at its `temperature`, or at 0.8 if that
    is 0.
    """

    label: str | None = None
    """Its name in the tables, by default the last part of `model`."""
    engine: Literal["diffusion", "transformers", "vllm", "endpoint"] = "diffusion"
    """`diffusion` for a backbone. The others run a left-to-right baseline. `vllm` does not work under torchrun, so run
    those baselines in a separate command with the same `--out`.
    """
    endpoint: Endpoint | None = None
    decoding: Decoding = Decoding()
    """The decoding keys that differ for this model."""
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

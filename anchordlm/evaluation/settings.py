"""The settings of an evaluation."""

from typing import Literal, Self

from pydantic import Field, model_validator

from anchordlm.envs.loading import EnvSettings
from anchordlm.utils.validation import Settings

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


class EvalSplit(Settings):
    """Which held-out tasks are used."""

    split: Literal["test", "validation"] = "test"
    tasks: int | None = Field(default=None, gt=0)
    fixed_candidates: int = Field(default=16, gt=0)
    fixed_tasks: int = Field(default=100, gt=0)


class Evaluation(EvalSplit):
    arms: list[Arm] = Field(default=["none", "none_full", "warm_start", "fixed", "random_position", "policy", "oracle"])
    env: EnvSettings | None = None
    overlap: Literal["refuse", "drop", "keep"] = "refuse"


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

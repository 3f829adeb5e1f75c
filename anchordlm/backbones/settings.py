"""Which backbone to load, and the shapes of new models and adapters."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from anchordlm.utils.validation import Settings

SCRATCH = "scratch"  # in place of a model's name: random weights, and a tokenizer trained on the tasks
Quantize = Literal["4bit", "8bit", "int8", "fp8"]
Switch = bool | Literal["auto"]


class Size(Settings):
    """The shape of a model from scratch."""

    layers: int = Field(default=2, gt=0)
    width: int = Field(default=64, gt=0)
    heads: int = Field(default=4, gt=0)
    vocabulary: int = Field(default=1024, ge=260)
    window: int | None = Field(default=None, gt=0)

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"width ({self.width}) must be a multiple of twice the heads ({self.heads}).")
        return self


class BackboneSettings(Settings):
    model: str
    size: Size = Size()
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    batch_size: int | None = Field(default=None, gt=0)
    family: str | None = None
    adapter: str | None = None
    chat: bool | None = None
    quantize: Quantize | None = None
    compile: Switch = "auto"
    cuda_graphs: Switch = "auto"

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `load_backbone` that are set, and that change what the model predicts."""
        return self.model_dump(include={"family", "adapter", "chat", "quantize"}, exclude_none=True)


class Lora(Settings):
    rank: int = Field(default=16, gt=0)
    alpha: int = Field(default=32, gt=0)

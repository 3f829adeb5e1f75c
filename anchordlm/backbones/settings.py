"""Which backbone to load, and the shapes of new models and adapters."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from anchordlm.utils.validation import Settings

SCRATCH = "scratch"  # in place of a model's name: random weights, and a tokenizer trained on the tasks
Quantize = Literal["4bit", "8bit", "int8", "fp8"]
Switch = bool | Literal["auto"]


class Size(Settings):
    """The shape of a model that is trained from scratch."""

    layers: int = Field(default=2, gt=0)
    """The number of transformer layers."""
    width: int = Field(default=64, gt=0)
    """The hidden size. It must be a multiple of twice the number of heads."""
    heads: int = Field(default=4, gt=0)
    """The number of attention heads."""
    vocabulary: int = Field(default=1024, ge=260)
    """The largest vocabulary that the new tokenizer may have."""
    window: int | None = Field(default=None, gt=0)
    """Let the first layer see only this many tokens on each side, which helps a small model learn to copy from its
    prompt. It is for a backbone with two or more layers and no `family`.
    """

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError(f"width ({self.width}) must be a multiple of twice the heads ({self.heads}).")
        return self


class BackboneSettings(Settings):
    """The diffusion language model that fills the canvas. It stays frozen while a policy trains."""

    model: str
    """A hub id, a folder, or `scratch`. Any masked LM works, and so does a diffusion model of a known family.

    `scratch` makes a ModernBERT, or a model of the given `family`, with random weights. Its byte-level tokenizer is
    trained on the tasks or the data. The recipe must then train it with `finetune`.
    """
    size: Size = Size()
    """The shape of the model, if `model` is `scratch`."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The dtype of the weights. `auto` is bfloat16 on a GPU or CPU where that is faster, and otherwise float32. On a
    CPU, `float32` also keeps the policy and all training in float32.
    """
    batch_size: int | None = Field(default=None, gt=0)
    """The most rows that are denoised at once. By default it is sized to the memory. A batch that runs out of memory is
    halved in either case.
    """
    family: str | None = None
    """How to run the checkpoint: a built-in family's name, or your own as `file.py:object`. By default it is recognised
    from the checkpoint's config and name. `causal` converts a left-to-right model, which `finetune` must then train.
    """
    adapter: str | None = None
    """A PEFT LoRA adapter to apply, as a folder or a hub id."""
    chat: bool | None = None
    """Whether prompts go through the tokenizer's chat template. Set it to false for a base model whose tokenizer has a
    template that the model wasn't trained with.
    """
    quantize: Quantize | None = None
    """Load the weights in fewer bits. `4bit` (NF4) and `8bit` save memory, and need the extra `quantize`. `int8` and
    `fp8` also multiply in 8 bits, and need the extra `torchao`. `fp8` needs bfloat16 and compute capability 8.9.
    Experts and the output head are not quantized.
    """
    compile: Switch = "auto"
    """Run `torch.compile` on each layer. `auto` does so on a GPU, for a dense Llama, Mistral or Qwen architecture with
    at least a billion parameters, unless it is loaded as `4bit` or `8bit`.
    """
    cuda_graphs: Switch = "auto"
    """Replay repeated forward passes as CUDA graphs. `auto` does so for an unquantized, dense Llama, Mistral or Qwen of
    any size. It covers passes of up to 2,048 tokens. A CPU ignores it.
    """

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `load_backbone` that are set, and that change what the model predicts."""
        return self.model_dump(include={"family", "adapter", "chat", "quantize"}, exclude_none=True)


class Lora(Settings):
    """A LoRA adapter on the model's linear layers. Write `lora: {}` for the defaults."""

    rank: int = Field(default=16, gt=0)
    """The adapter's rank."""
    alpha: int = Field(default=32, gt=0)
    """The adapter's output is scaled by `alpha / rank`."""

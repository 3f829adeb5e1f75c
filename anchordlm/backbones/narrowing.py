"""Skip what nobody reads: padding in every layer, and in the last one all positions but those that are predicted.

Nearly all of a layer's work is in modules that treat each position alone. Hooks hand those only the positions that
matter, and put zeros at the rest. The model's own code, masks and positions stay as they are.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from anchordlm.backbones import attention


class Layout(NamedTuple):
    """The names of an architecture's modules."""

    layers: str  # in its trunk
    keys: tuple[str, ...]  # in a layer: those that make keys and values, which other positions read
    own: tuple[str, ...]  # in a layer: those that only the position itself reads
    head: tuple[str, ...]  # from the last hidden state to logits


_LLAMA = Layout(
    "layers", ("self_attn.k_proj", "self_attn.v_proj"), ("self_attn.q_proj", "self_attn.o_proj", "mlp"), ("lm_head",)
)
_BERT = Layout(
    "encoder.layer",
    ("attention.self.key", "attention.self.value"),
    ("attention.self.query", "attention.output.dense", "intermediate", "output.dense"),
    ("cls",),
)
LAYOUTS = {
    **dict.fromkeys(("llama", "mistral", "ministral3", "qwen2", "qwen3", "qwen3_moe", "glm4_moe"), _LLAMA),
    **dict.fromkeys(("roberta", "xlm-roberta"), _BERT._replace(head=("lm_head",))),
    "bert": _BERT,
    "modernbert": Layout("layers", ("attn.Wqkv",), ("attn.Wo", "mlp"), ("head", "decoder")),
}


def head_modules(model: Any) -> list[nn.Module]:
    """From the last hidden state to logits. There are none for a masked LM whose layout isn't known."""
    if model.config._attn_implementation == attention.NAME:
        return [model.get_output_embeddings()]
    layout = LAYOUTS.get(model.config.model_type)
    return [model.get_submodule(name) for name in layout.head] if layout else []


class Narrowing:
    def __init__(self, model: Any, layout: Layout) -> None:
        layers = [(layer, layout) for layer in model.base_model.get_submodule(layout.layers)]
        layers += [(layer, _LLAMA) for layer in model.denoiser.layers] if hasattr(model, "denoiser") else []
        modules = [layer.get_submodule(name) for layer, names in layers for name in (*names.keys, *names.own)]
        last = len(layers[-1][1].own)
        self.everywhere, self.where_read = modules[:-last], modules[-last:]

    @contextmanager
    def to(self, real: Tensor | None, read: Tensor) -> Iterator[None]:
        """Both are indices into the flattened [row, token]. `real` is None where there is no padding."""
        with ExitStack() as hooks:
            for modules, places in ((self.everywhere, real), (self.where_read, read)):
                for module in modules if places is not None else ():
                    _narrow(module, places, hooks)
            yield


def _narrow(module: nn.Module, places: Any, hooks: ExitStack) -> None:
    shape: list[int] = []

    def gather(_: object, inputs: tuple[Tensor, ...]) -> Tensor:
        shape[:] = inputs[0].shape[:2]
        return inputs[0].flatten(0, 1).index_select(0, places)[None]

    def scatter(_: object, _inputs: object, output: Tensor) -> Tensor:
        whole = output.new_zeros(shape[0] * shape[1], output.shape[-1])
        return whole.index_copy_(0, places, output[0]).view(*shape, -1)

    hooks.enter_context(module.register_forward_pre_hook(gather))
    hooks.enter_context(module.register_forward_hook(scatter))

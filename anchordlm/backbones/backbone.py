"""A frozen diffusion language model, and the parts of its forward pass that the sampler calls."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from anchordlm.backbones import attention
from anchordlm.backbones.codec import Codec
from anchordlm.backbones.cost import LOGITS_AT_ONCE, Cost, bytes_per_token
from anchordlm.backbones.heads import LAYOUTS, LLAMA_LAYOUT, head_modules
from anchordlm.backbones.settings import Switch
from anchordlm.core.decoding import Decoding


class States(NamedTuple):
    """The trunk's output at some positions."""

    hidden: Tensor  # what the vocabulary head takes
    anchor_weights: Tensor | None = None  # only from a backbone with a weight head

    def at(self, *index: Any) -> "States":
        return States(self.hidden[index], None if self.anchor_weights is None else self.anchor_weights[index])


@dataclass(repr=False, eq=False)
class Backbone:
    """A model with its codec and recommended decoding. Building one freezes the model."""

    model: PreTrainedModel
    codec: Codec
    decoding: Decoding
    name: str
    revision: str | None = None
    cuda_graphs: Switch = False  # auto: only for small batches
    max_batch_tokens: int | None = None  # set when a larger batch has run out of memory
    options: dict[str, Any] = field(default_factory=dict)  # the keywords of `load_backbone` that change predictions
    first_passes: dict[Any, States] | None = field(default=None, init=False)  # see denoising/first_passes.py

    def __post_init__(self) -> None:
        self.model.eval().requires_grad_(False)

    def __repr__(self) -> str:
        return f"Backbone({self.name!r}, device={self.device}, dtype={self.dtype})"

    @property
    def tokenizer(self) -> Any:
        return self.codec.tokenizer

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.dtype

    @property
    def is_decoder(self) -> bool:
        """Whether the model is a causal class that runs with our attention, and not a masked LM."""
        return self.model.config._attn_implementation == attention.NAME

    @torch.no_grad()
    def logits(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Return [batch, length, vocabulary], in which row i predicts token i.

        For a model with a causal context, that context is all before the first mask.
        """
        ids = torch.as_tensor(input_ids, device=self.device)
        mask = None if attention_mask is None else attention_mask.to(self.device)
        if self.is_decoder:
            columns = torch.arange(ids.shape[1], device=self.device)[None]
            context = (ids == self.codec.mask_id).int().argmax(1) if self.codec.causal_context else None
            mask = attention.block_mask(mask, columns, ids.shape[1], self.codec.block, context)
        logits = self.model(input_ids=ids, attention_mask=mask).logits
        return torch.cat([logits[:, :1], logits[:, :-1]], 1) if self.codec.shift else logits

    def trunk(self, **inputs: Any) -> States:
        """Run the model without its vocabulary head."""
        output = self.model.base_model(**inputs)
        return _states(output.last_hidden_state, getattr(output, "anchor_weights", None))

    def masked_lm_states(self, ids: Tensor, mask: Tensor | None, rows: Tensor, columns: Tensor) -> States:
        """Return a masked LM's states at these positions. If its head's modules aren't known, they are its logits."""
        if self.model.config.model_type not in LAYOUTS:
            return _states(*outputs_at(self.model, ids, mask, rows, columns))
        return self.trunk(input_ids=ids, attention_mask=mask).at(rows, columns)

    def head(self, hidden: Tensor) -> Tensor:
        """Return the logits for these hidden states, in a tensor that the caller may change."""
        modules = head_modules(self.model)
        for module in modules:
            hidden = module(hidden)
        return hidden if modules else hidden.clone()

    def chunks(self, positions: int) -> Iterator[slice]:
        """Split this many positions into chunks whose logits fit in memory."""
        size = max(1, LOGITS_AT_ONCE // self._head_size)
        return (slice(start, start + size) for start in range(0, max(1, positions), size))

    def predictions(self, hidden: Tensor, text_only: Tensor) -> Iterator[Tensor]:
        """Yield the `writable` logits for these hidden states, a chunk of positions at a time."""
        for chunk in self.chunks(len(hidden)):
            yield self.writable(self.head(hidden[chunk]), text_only[chunk])

    def writable(self, logits: Tensor, text_only: Tensor, may_expand: Tensor | None = None) -> Tensor:
        """Return the logits in float32, with -inf on the tokens that can't be written at each position.

        `text_only` marks the positions that take no end token, such as a hole's. `may_expand` marks those that may take
        DreamOn's expand token.
        """
        logits = logits.float()
        special, table = self._bans
        bans = table[text_only.long()]
        if may_expand is not None:
            bans.masked_fill_(may_expand[:, None] & (special == self.codec.expand_id), 0)
        logits[:, special] += bans
        logits[:, self._tokenizer_size :] = -torch.inf  # some heads are padded past the vocabulary
        return logits

    @contextmanager
    def narrowed(self, real: Tensor | None, read: Tensor) -> Iterator[None]:
        """Skip padding in every layer, and in the last layer skip all positions but those that are `read`.

        Both arguments are indices into the flattened [row, token], and `real` is None where there is no padding. Nearly
        all of a layer's work is in modules that treat each position alone. Hooks give those modules only the positions
        that matter, so the model's own code, masks and positions stay as they are.
        """
        with ExitStack() as hooks:
            if not getattr(self.model, "has_compiled_layers", False):  # compiled layers gain more by staying whole
                for modules, places in zip(self._narrowable, (real, read), strict=True):
                    if places is not None:
                        _narrow(modules, places, hooks)
            yield

    bytes_per_token = staticmethod(bytes_per_token)

    @cached_property
    def cost(self) -> Cost:
        return Cost.of(self.model)

    @cached_property
    def end_ids(self) -> Tensor:
        return torch.tensor(sorted(self.codec.end_ids), dtype=torch.long, device=self.device)

    @cached_property
    def anchor_tokens(self) -> Tensor:
        """For each token of the vocabulary, whether `order: anchors` sets it first."""
        return torch.tensor(self.codec.anchor_tokens(), device=self.device)

    @cached_property
    def _tokenizer_size(self) -> int:
        return len(self.tokenizer)

    @cached_property
    def _head_size(self) -> int:
        return self.model.config.get_text_config().vocab_size

    @cached_property
    def _narrowable(self) -> tuple[list[nn.Module], list[nn.Module]]:
        """The position-wise modules that every real token needs, and those that only the predicted positions need."""
        if (layout := LAYOUTS.get(self.model.config.model_type)) is None:
            return [], []
        layers = [(layer, layout) for layer in self.model.base_model.get_submodule(layout.layers)]  # type: ignore[attr-defined]
        if denoiser := getattr(self.model, "denoiser", None):
            layers += [(layer, LLAMA_LAYOUT) for layer in denoiser.layers]
        modules = [layer.get_submodule(name) for layer, names in layers for name in (*names.keys, *names.own)]
        last = len(layers[-1][1].own)
        return modules[:-last], modules[-last:]

    @cached_property
    def _bans(self) -> tuple[Tensor, Tensor]:
        """The special tokens, and what is added to their logits: row 0 in a response, and row 1 in plain text."""
        codec = self.codec
        special, in_text = sorted(codec.special_ids), {codec.delete_id}
        in_response = (codec.special_ids - {codec.mask_id, codec.pad_id}) | codec.end_ids
        allowed = (in_response if codec.delete_id is None else in_text, in_text)
        table = [[0.0 if token in tokens else -torch.inf for token in special] for tokens in allowed]
        return torch.tensor(special, device=self.device), torch.tensor(table, device=self.device)


def _states(hidden: Tensor, anchor_weights: Tensor | None) -> States:
    return States(hidden, None if anchor_weights is None else anchor_weights.to(hidden.dtype))


def _narrow(modules: list[nn.Module], places: Tensor, hooks: ExitStack) -> None:
    """Hook the modules, none of which calls another, so that they run at `places` and give zeros elsewhere."""
    shape: list[int] = []

    def gather(_: object, inputs: tuple[Tensor, ...]) -> Tensor:
        shape[:] = inputs[0].shape[:2]
        return inputs[0].flatten(0, 1).index_select(0, places)[None]

    def scatter(_: object, _inputs: object, output: Tensor) -> Tensor:
        whole = output.new_zeros(shape[0] * shape[1], output.shape[-1])
        return whole.index_copy_(0, places, output[0]).view(*shape, -1)

    for module in modules:
        hooks.enter_context(module.register_forward_pre_hook(gather))
        hooks.enter_context(module.register_forward_hook(scatter))


def logits_at(model: Any, input_ids: Tensor, attention_mask: Tensor | None, rows: Tensor, columns: Tensor) -> Tensor:
    """Return the logits at these positions, as [position, vocabulary]. The vocabulary head runs nowhere else."""
    return outputs_at(model, input_ids, attention_mask, rows, columns)[0]


def outputs_at(
    model: Any,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    rows: Tensor,
    columns: Tensor,
    anchors: tuple[Tensor, ...] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return the logits at these positions, and any anchor weights that are predicted there.

    A two-stage model's anchor logits, at the rows and columns in `anchors`, follow the other logits.

    Each architecture names its head differently, but all feed it the trunk's last hidden state, so a hook narrows that.
    """
    weights = None

    def narrow(_trunk: object, _inputs: object, output: Any) -> None:
        nonlocal weights
        weights = output.anchor_weights[rows, columns] if hasattr(output, "anchor_weights") else None
        states = output.last_hidden_state[rows, columns]
        output.last_hidden_state = (torch.cat([states, output.anchor_state[anchors]]) if anchors else states)[None]

    with getattr(model, "module", model).base_model.register_forward_hook(narrow):  # inside any parallel wrapper
        logits = model(input_ids=input_ids, attention_mask=attention_mask).logits[0]
    return logits, weights

"""A frozen model that predicts masked tokens."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from anchordlm.backbones import attention
from anchordlm.backbones.anchor_tokens import anchor_tokens
from anchordlm.backbones.codec import Codec
from anchordlm.backbones.flops import Cost
from anchordlm.backbones.narrowing import LAYOUTS, Layout, Narrowing, head_modules
from anchordlm.backbones.settings import Switch
from anchordlm.backbones.weight_head import with_weights
from anchordlm.core.decoding import Decoding

LOGITS_AT_ONCE = 2**26  # 256 MiB in float32
GROWING_HOLE = 2  # where the expand token may be written; a response is 0, or false, and any other hole 1


@dataclass(repr=False, eq=False)
class Backbone:
    """A model with its codec and recommended decoding. Building one freezes the model."""

    model: PreTrainedModel
    codec: Codec
    decoding: Decoding
    name: str
    revision: str | None = None
    cuda_graphs: Switch = False  # auto: only for small batches
    most_tokens: int | None = None  # in a batch; set when a larger one has run out of memory
    options: dict[str, Any] = field(default_factory=dict)  # the keywords of `load_backbone` that change predictions
    first_passes: dict[Any, Tensor] | None = field(default=None, init=False)  # see denoising/first_passes.py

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
        """A causal class that runs with our attention, as opposed to a masked LM."""
        return self.model.config._attn_implementation == attention.NAME

    @torch.no_grad()
    def logits(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """[batch, length, vocabulary]. Row i predicts token i. A causal context is all before the first mask."""
        ids = torch.as_tensor(input_ids, device=self.device)
        mask = None if attention_mask is None else attention_mask.to(self.device)
        if self.is_decoder:
            columns = torch.arange(ids.shape[1], device=self.device)[None]
            context = (ids == self.codec.mask_id).int().argmax(1) if self.codec.causal_context else None
            mask = attention.visibility(mask, columns, ids.shape[1], self.codec.block, context)
        logits = self.model(input_ids=ids, attention_mask=mask).logits
        return torch.cat([logits[:, :1], logits[:, :-1]], 1) if self.codec.shift else logits

    def hidden(self, ids: Tensor, columns: Tensor, mask: Tensor | None, memory: attention.Memory | None) -> Tensor:
        """A decoder's last hidden states for the tokens at `columns`."""
        return self._states(input_ids=ids, attention_mask=mask, position_ids=columns, memory=memory)

    def masked_lm_states(self, ids: Tensor, mask: Tensor | None, rows: Tensor, columns: Tensor) -> Tensor:
        """What `head` takes: the last hidden states or, where we don't know the head's parts, the logits already."""
        if self._layout is None:
            return with_weights(*outputs_at(self.model, ids, mask, rows, columns))
        return self._states(input_ids=ids, attention_mask=mask)[rows, columns]

    def _states(self, **inputs: Any) -> Tensor:
        output = self.model.base_model(**inputs)
        return with_weights(output.last_hidden_state, getattr(output, "anchor_weights", None))

    def without_weights(self, states: Tensor) -> Tensor:
        """The hidden states themselves, less any anchor weight that the backbone predicts beside each."""
        return states[..., :-1] if self.codec.predicts_weights else states

    def head(self, states: Tensor) -> Iterator[Tensor]:
        """Logits, a few positions at a time."""
        modules = head_modules(self.model)
        for part in self.without_weights(states).split(max(1, LOGITS_AT_ONCE // self.model.config.vocab_size)):
            for module in modules:
                part = module(part)
            yield part if modules else part.clone()  # the caller changes it

    def narrowed(self, real: Tensor | None, read: Tensor) -> AbstractContextManager[None]:
        """As `Narrowing.to`. Compiled layers gain more by staying whole."""
        is_compiled = getattr(self.model, "has_compiled_layers", False)
        return self._narrowing.to(real, read) if self._narrowing and not is_compiled else nullcontext()

    @property
    def _layout(self) -> Layout | None:
        return LAYOUTS.get(self.model.config.model_type)

    @cached_property
    def _narrowing(self) -> Narrowing | None:
        return Narrowing(self.model, self._layout) if self._layout else None

    def predictions(self, states: Tensor, holes: Tensor) -> Iterator[Tensor]:
        """The head's logits, made `writable`."""
        done = 0
        for part in self.head(states):
            yield self.writable(part, holes[done : (done := done + len(part))])

    def writable(self, logits: Tensor, holes: Tensor) -> Tensor:
        """In float32, with -inf on the tokens that can't be written there. A hole is filled with plain text."""
        logits = logits.float()
        special, bans = self._bans
        logits[:, special] += bans[holes.long()]
        logits[:, len(self.tokenizer) :] = -torch.inf  # some heads are padded past the vocabulary
        return logits

    @cached_property
    def cost(self) -> Cost:
        return Cost.of(self.model)

    @cached_property
    def end_ids(self) -> Tensor:
        return torch.tensor(sorted(self.codec.end_ids), dtype=torch.long, device=self.device)

    @cached_property
    def anchor_tokens(self) -> Tensor:
        """For each token, whether `order: anchors` sets it first."""
        return torch.tensor(anchor_tokens(self.codec), device=self.device)

    @cached_property
    def _bans(self) -> tuple[Tensor, Tensor]:
        """The special tokens, and what is added to their logits in a response, in a hole and in a growing hole."""
        codec = self.codec
        special, hole = sorted(codec.special_ids), {codec.delete_id}
        response = (codec.special_ids - {codec.mask_id, codec.pad_id}) | codec.end_ids
        allowed = (response if codec.delete_id is None else hole, hole, hole | {codec.expand_id})
        table = [[0.0 if token in tokens else -torch.inf for token in special] for tokens in allowed]
        bans = torch.tensor(table, device=self.device)
        return torch.tensor(special, device=self.device), bans


def logits_at(model: Any, input_ids: Tensor, attention_mask: Tensor | None, rows: Tensor, columns: Tensor) -> Tensor:
    """[positions, vocabulary]. The vocabulary head runs on those positions alone."""
    return outputs_at(model, input_ids, attention_mask, rows, columns)[0]


def outputs_at(
    model: Any,
    input_ids: Tensor,
    attention_mask: Tensor | None,
    rows: Tensor,
    columns: Tensor,
    anchors: tuple[Tensor, ...] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The logits at those positions, and any anchor weights that are predicted there.

    A two-stage model's anchor logits follow the others, at the rows and columns in `anchors`.

    Each architecture names its head differently, but all feed it the trunk's last hidden state, so that is narrowed.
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

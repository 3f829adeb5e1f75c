"""A frozen diffusion language model, the parts of its forward pass, and the two heads that training may add to it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaModel, PreTrainedConfig, PreTrainedModel

from anchordlm.backbones import attention
from anchordlm.backbones.codec import Codec
from anchordlm.backbones.cost import LOGITS_AT_ONCE, Cost, bytes_per_token
from anchordlm.backbones.settings import Switch
from anchordlm.core.decoding import Decoding

DENOISER_PREFIX, WEIGHT_HEAD_PREFIX = "denoiser.", "weight_head."  # of the added parts' weights
ADDED_FILES = {DENOISER_PREFIX: "denoiser.safetensors", WEIGHT_HEAD_PREFIX: "weight_head.safetensors"}


class Layout(NamedTuple):
    """The names of an architecture's modules."""

    layers: str  # in its trunk
    keys: tuple[str, ...]  # in a layer: those that make keys and values, which other positions read
    own: tuple[str, ...]  # in a layer: those whose output only the position itself reads
    head: tuple[str, ...]  # from the last hidden state to logits


_LLAMA_LAYOUT = Layout(
    "layers", ("self_attn.k_proj", "self_attn.v_proj"), ("self_attn.q_proj", "self_attn.o_proj", "mlp"), ("lm_head",)
)
_BERT_LAYOUT = Layout(
    "encoder.layer",
    ("attention.self.key", "attention.self.value"),
    ("attention.self.query", "attention.output.dense", "intermediate", "output.dense"),
    ("cls",),
)
LAYOUTS = {
    **dict.fromkeys(("llama", "mistral", "ministral3", "qwen2", "qwen3", "qwen3_moe", "glm4_moe"), _LLAMA_LAYOUT),
    **dict.fromkeys(("roberta", "xlm-roberta"), _BERT_LAYOUT._replace(head=("lm_head",))),
    "bert": _BERT_LAYOUT,
    "modernbert": Layout("layers", ("attn.Wqkv",), ("attn.Wo", "mlp"), ("head", "decoder")),
}


class States(NamedTuple):
    """The trunk's output at some positions."""

    hidden: Tensor  # what the vocabulary head takes
    anchor_weights: Tensor | None = None  # only from a backbone with a weight head

    def at(self, *index: Any) -> "States":
        return States(self.hidden[index], None if self.anchor_weights is None else self.anchor_weights[index])


@dataclass(repr=False, eq=False)
class Backbone:
    """A frozen diffusion LM with its tokenizer. Get one from `load_backbone`.

    Attributes:
        model: The transformers model.
        codec: Converts between text and tokens, with `encode` and `decode`.
        decoding: The recommended `Decoding`.
        name: Its hub id or folder.
        revision: Its commit on the hub, if any.
    """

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
        """Return logits of shape [batch, length, vocabulary]. Position i predicts token i, even in a shifted family.

        In a family with `causal_context`, such as Nemotron, tokens before the first mask attend only to their left.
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
        modules = _head_modules(self.model)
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
    cost_of = staticmethod(Cost.of)

    @cached_property
    def cost(self) -> Cost:
        return self.cost_of(self.model)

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
            layers += [(layer, _LLAMA_LAYOUT) for layer in denoiser.layers]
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


def _head_modules(model: Any) -> list[nn.Module]:
    """Return the modules from the last hidden state to the logits, or none for a masked LM of unknown layout."""
    if model.config._attn_implementation == attention.NAME:
        return [model.get_output_embeddings()]
    layout = LAYOUTS.get(model.config.model_type)
    return [model.get_submodule(name) for name in layout.head] if layout else []


def denoiser_shape(config: PreTrainedConfig, layers: int) -> dict[str, Any]:
    """Return the config of a denoiser whose layers have the anchor network's size. The backbone's card keeps it."""
    heads, rope = config.num_attention_heads, getattr(config, "rope_parameters", None) or {}
    return {
        "num_hidden_layers": layers,
        "hidden_size": config.hidden_size,
        "intermediate_size": getattr(config, "intermediate_size", None) or 4 * config.hidden_size,
        "num_attention_heads": heads,
        "num_key_value_heads": getattr(config, "num_key_value_heads", None) or heads,
        "head_dim": max(2, config.hidden_size // heads // 2 * 2),
        "initializer_range": 0.5 * config.hidden_size**-0.5,
        "rope_theta": rope.get("full_attention", rope).get("rope_theta", 10_000.0),
    }


def add_denoiser(
    model: PreTrainedModel, shape: dict[str, Any], dtype: torch.dtype = torch.float32, coupling: str = "hidden"
) -> nn.Module:
    """Add the second stage of a two-stage backbone (ADLM: Rout et al., 2025). The stock model is the anchor network.

    The trunk's `last_hidden_state` becomes the denoiser's, and the anchor network's is kept as `anchor_state`.

    With the coupling `logits` the denoiser reads a learned linear map of the anchor logits, as in the paper. With
    `hidden` it reads the state that those logits are made from, which spares making them at every position. Its layers
    start as the identity and it shares the vocabulary head, so with `hidden` no prediction changes until it is trained.
    """
    no_tokens = {"vocab_size": 1, "bos_token_id": None, "eos_token_id": None}
    config = LlamaConfig.from_dict({**shape, **no_tokens, "is_causal": False, "use_cache": False})
    config._attn_implementation = attention.NAME
    denoiser: Any = LlamaModel(config)
    denoiser.embed_tokens, denoiser.norm = nn.Identity(), nn.Identity()
    for index, layer in enumerate(denoiser.layers):
        nn.init.zeros_(layer.self_attn.o_proj.weight)
        nn.init.zeros_(layer.mlp.down_proj.weight)
        layer.self_attn.layer_idx = model.config.num_hidden_layers + index  # its own place in a KV cache
    between: list[nn.Module] = []
    if coupling == "logits":
        denoiser.from_logits = nn.Linear(model.config.vocab_size, config.hidden_size, dtype=dtype)
        between = [*_head_modules(model), denoiser.from_logits]

    def denoise(_trunk: object, _inputs: object, given: dict[str, Tensor], output: Any) -> None:
        shared = {key: given[key] for key in ("attention_mask", "position_ids", "kv_cache") if key in given}
        states = output.anchor_state = output.last_hidden_state
        for module in between:
            states = module(states)
        output.last_hidden_state = denoiser(inputs_embeds=states, **shared).last_hidden_state

    denoiser.layers.to(dtype)  # only the layers, so that the rotary frequencies stay exact
    model.denoiser = denoiser.to(model.device)
    model.base_model.register_forward_hook(denoise, with_kwargs=True)
    return denoiser


def add_weight_head(model: PreTrainedModel, dtype: torch.dtype = torch.float32) -> nn.Module:
    """Add a linear head that predicts each position's anchor weight, for `order: anchor_weights`.

    The trunk's output gains `anchor_weights`, as [row, token], which start at 0. No gradient goes from the head to the
    backbone, though the head's own gradient counts in the norm by which all are clipped.
    """
    head = nn.utils.skip_init(nn.Linear, model.config.hidden_size, 1, device=model.device, dtype=dtype)
    for weight in head.parameters():
        nn.init.zeros_(weight)

    def predict(_trunk: object, _inputs: object, output: Any) -> None:
        output.anchor_weights = head(output.last_hidden_state.detach().to(head.weight.dtype))[..., 0]

    model.weight_head = head
    model.base_model.register_forward_hook(predict, prepend=True)  # before any denoiser replaces the state
    return head

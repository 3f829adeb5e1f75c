"""DiffusionGemma as a backbone. A causal encoder caches what is given, and a decoder denoises one canvas at a time.

Its noise is random tokens, and the decoder also reads what it predicted a step before.
"""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from transformers import DynamicCache

from anchordlm.backbones.backbone import LOGITS_AT_ONCE, Backbone
from anchordlm.backbones.flops import Cost
from anchordlm.backbones.gemma_files import generation_settings
from anchordlm.utils.errors import InputError


@dataclass
class Context:
    """The encoder's keys and values for a batch. Rows are padded on the left, so a sliding window holds real tokens."""

    trunk: Any  # a DiffusionGemmaModel
    cache: DynamicCache
    real: Tensor  # [row, token]
    _layout: tuple[int, dict[str, Any]] | None = None  # a canvas's width, with its masks and positions

    @classmethod
    def of(cls, trunk: Any, rows: Sequence[Sequence[int]]) -> Self:
        """Equal rows, such as a group's, are encoded once."""
        distinct = {row: index for index, row in enumerate(dict.fromkeys(map(tuple, rows)))}
        width, device = max(map(len, distinct)), trunk.decoder.embed_tokens.weight.device
        ids = torch.tensor([[0] * (width - len(row)) + list(row) for row in distinct], device=device)
        real = torch.tensor([[False] * (width - len(row)) + [True] * len(row) for row in distinct], device=device)
        context = cls(trunk, DynamicCache(config=trunk.config.text_config), real[:, :0])
        context.extend(ids, real)
        return context if len(distinct) == len(rows) else context.select([distinct[tuple(row)] for row in rows])

    def extend(self, ids: Tensor, real: Tensor | None = None) -> Tensor:
        """Returns the encoder's last hidden states."""
        self.real = torch.cat([self.real, torch.ones_like(ids, dtype=torch.bool) if real is None else real], 1)
        self._layout = None
        positions = (self.real.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        encoder = self.trunk.encoder.language_model
        return encoder(input_ids=ids, attention_mask=self.real, position_ids=positions, cache=self.cache)[0]

    def select(self, rows: Sequence[int]) -> Self:
        cache = copy(self.cache)
        cache.layers = list(map(copy, cache.layers))
        cache.batch_select_indices(torch.tensor(rows))
        return type(self)(self.trunk, cache, self.real[list(rows)])

    def decode(self, canvas: Tensor, expected: Tensor | None = None) -> Tensor:
        """The decoder's last hidden states. `expected` holds the embeddings that it expected a step before.

        The class would compute those from the logits of the whole batch, which take 128 MiB for each row.
        """
        decoder = self.trunk.decoder
        if self._layout is None or self._layout[0] != canvas.shape[1]:
            visible = torch.nn.functional.pad(self.real, (0, canvas.shape[1]), value=True)
            like = torch.empty(*canvas.shape, 0, dtype=decoder.embed_tokens.weight.dtype, device=canvas.device)
            masks = decoder.create_diffusion_decoder_attention_mask(self.trunk.config, like, self.cache, visible)
            positions = self.real.sum(1, keepdim=True) + torch.arange(canvas.shape[1], device=canvas.device)
            self._layout = canvas.shape[1], {"decoder_attention_mask": masks, "decoder_position_ids": positions}

        def condition(_: Any, inputs: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            return inputs if expected is None else (inputs[0], expected.to(inputs[1]))

        with decoder.self_conditioning.register_forward_pre_hook(condition):
            return decoder(decoder_input_ids=canvas, cache=self.cache, **self._layout[1])[0].to(canvas.device)


def capped_logits(model: Any, states: Tensor) -> Tensor:
    cap = model.final_logit_softcapping
    return torch.tanh(model.lm_head(states).float() / cap) * cap


def expected_embeddings(model: Any, probabilities: Tensor) -> Tensor:
    table = model.model.decoder.embed_tokens
    return probabilities.to(table.weight.dtype) @ table.weight * table.embed_scale.to(table.weight.dtype)


class GemmaBackbone(Backbone):
    @property
    def device(self) -> torch.device:
        """Where its embeddings and its head are. Its layers may lie on other GPUs."""
        return self.model.get_output_embeddings().weight.device

    @property
    def decoder(self) -> Any:
        return self.model.base_model.decoder

    @property
    def is_decoder(self) -> bool:
        return True

    @cached_property
    def most_steps(self) -> int:
        """For each canvas, where `decoding.steps` isn't given."""
        return generation_settings(self.model.generation_config).max_denoising_steps

    def logits(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        raise InputError("DiffusionGemma has no mask to predict. Use `denoise`, or call `backbone.model` itself.")

    def head(self, states: Tensor) -> Iterator[Tensor]:
        size = max(1, LOGITS_AT_ONCE // self.model.config.text_config.vocab_size)
        return (capped_logits(self.model, part) for part in states.split(size))

    def writable(self, logits: Tensor, holes: Tensor) -> Tensor:
        """A response may hold any token, as under transformers' own sampler."""
        special = self._bans[0]
        logits[:, special] = logits[:, special].masked_fill(holes[:, None], -torch.inf)
        logits[:, len(self.tokenizer) :].masked_fill_(holes[:, None], -torch.inf)
        return logits

    @cached_property
    def cost(self) -> Cost:
        """The encoder's weights are the decoder's. A prediction is also turned back into an embedding."""
        config, decoder = self.model.config.text_config, self.decoder
        linear = [module for module in decoder.modules() if isinstance(module, torch.nn.Linear)]
        experts = sum(weight[0].numel() for weight in decoder.parameters() if weight.dim() == 3) * config.top_k_experts
        token = sum(module.in_features * module.out_features for module in linear) + experts
        widths = sum(config.num_attention_heads * layer.self_attn.head_dim for layer in decoder.layers)
        return Cost(2 * token, 4 * widths, 4 * config.hidden_size * config.vocab_size)

"""How likely a causal LM finds a text, and many small variants of it, at the cost of little more than their changes."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from anchordlm.backbones.cost import Cost
from anchordlm.causal_lm.local import cache_keyword
from anchordlm.utils.hub import context_limit

_TOKENS_AFTER = 5  # a variant is read this far past its change, where a wrong change shows


class Change(NamedTuple):
    """Where a variant's tokens differ from the text's: `new` stands in the place of those from `start` to `end`."""

    start: int
    end: int
    new: list[int]

    @property
    def added(self) -> int:
        """How many more tokens the variant has than the text."""
        return len(self.new) - (self.end - self.start)


def _shared(first: Sequence[int], second: Sequence[int]) -> int:
    """Count the tokens that two rows begin with alike."""
    return sum(takewhile(bool, map(int.__eq__, first, second)))


class TextReader:
    """A causal LM that has read a prefix and then a span of a text, and keeps their keys and values.

    More than three quarters of its context are read in windows of that size, each a quarter after the one before.

    Attributes:
        flops: What it has spent so far.
    """

    @torch.inference_mode()
    def __init__(self, model: Any, tokenizer: Any, prefix: str, text: str, span: tuple[int, int]) -> None:
        self.model, self.tokenizer, self.cost = model, tokenizer, Cost.of(model)
        self.stride = context_limit(model.config, tokenizer) // 4
        self.opening = [tokenizer.eos_token_id, *self._encode([prefix])["input_ids"][0]]
        self.skipped = span[0], len(text) - span[1]  # characters before the span and after it
        encoding = self._encode([text[slice(*span)]], return_offsets_mapping=True)
        self.ids = self._framed(encoding["input_ids"][0])
        ends = accumulate((span[0] + end for _, end in encoding["offset_mapping"][0]), max)
        self.ends = [*[0] * len(self.opening), *ends, len(text) + 2]  # the character at which each token ends
        self.flops = 0
        self.caches = [DynamicCache() for _ in range(self._window(len(self.ids) - 1) + 1)]
        parts = []
        for window in range(len(self.caches)):
            logits = self._feed(window, self.ids[window * self.stride : (window + 3) * self.stride])
            parts.append(logits[2 * self.stride :] if window else logits)
        self.logits = torch.cat(parts)  # row i predicts token i + 1; they are large, so they keep the model's dtype
        log_probs = self.logits[: len(self.ids) - 1].log_softmax(-1, dtype=torch.float32)
        own = log_probs[torch.arange(len(log_probs)), self.ids[1:]]
        self.surprises = [0.0, *(-own).tolist()]
        self.doubts = [0.0, *(log_probs.amax(-1) - own).tolist()]

    def _window(self, token: int) -> int:
        """Return the window that predicts the token with this index."""
        return max(0, (token - 1) // self.stride - 2)

    def doubt(self, start: int, end: int) -> float:
        """Return by how many nats the model would most rather have had another token, within a span of characters."""
        first = bisect_right(self.ends, start)
        return max(self.doubts[first : max(first, bisect_left(self.ends, end)) + 1])

    def changes(self, variants: Sequence[str]) -> list[Change]:
        """Find how each variant differs from the text. It must differ only within the span."""
        changes, spans = [], [variant[self.skipped[0] : len(variant) - self.skipped[1]] for variant in variants]
        for ids in map(self._framed, self._encode(spans)["input_ids"] if spans else []):
            start = _shared(ids[:-1], self.ids[:-1])
            same = _shared(ids[start:][::-1], self.ids[start:][::-1])
            changes.append(Change(start, len(self.ids) - same, ids[start : len(ids) - same]))
        return changes

    def first_token_gain(self, change: Change) -> float:
        """Return the log-probability of a variant's first new token, less that of the token which it replaces."""
        token = change.new[0] if change.new else self.ids[change.end]
        new, old = self.logits[change.start - 1, [token, self.ids[change.start]]].tolist()
        return new - old

    @torch.inference_mode()
    def gains(self, changes: Sequence[Change]) -> list[float]:
        """Return each variant's log-probability less the text's, up to a few tokens past the change.

        A window's variants are fed as one row. Each attends to the text before its change, and to its own tokens.
        """
        totals = [self.first_token_gain(change) - self.surprises[change.start] for change in changes]
        for window in dict.fromkeys(self._window(change.start) for change in changes):
            rows = [row for row, change in enumerate(changes) if self._window(change.start) == window]
            for row, rest in zip(rows, self._after_first_token(window, [changes[row] for row in rows]), strict=True):
                totals[row] += rest
        replaced = (sum(self.surprises[start : end + _TOKENS_AFTER]) for start, end, _ in changes)
        return [total + surprise for total, surprise in zip(totals, replaced, strict=True)]

    def _after_first_token(self, window: int, changes: Sequence[Change]) -> list[float]:
        """Return the log-probability of the tokens that follow each variant's first new one."""
        branches = [[*new, *self.ids[end : end + _TOKENS_AFTER]] for _, end, new in changes]
        owners = torch.tensor([row for row, branch in enumerate(branches) for _ in branch[1:]], dtype=torch.long)
        totals, cache, device = torch.zeros(len(changes)), self.caches[window], self.model.device
        if len(owners):
            starts = torch.tensor([change.start - window * self.stride for change in changes])[owners]
            own = (owners[:, None] == owners).tril()
            visible = torch.cat([torch.arange(cache.get_seq_length()) < starts[:, None], own], 1)
            mask = torch.where(visible, 0, torch.finfo(self.model.dtype).min).to(device, self.model.dtype)
            fed, wanted = (
                [token for branch in branches for token in branch[part]] for part in (slice(-1), slice(1, None))
            )
            positions = (starts + own.sum(1) - 1).clamp(max=4 * self.stride - 1).to(device)
            logits = self._feed(window, fed, attention_mask=mask[None, None], position_ids=positions[None])
            log_probs = logits.log_softmax(-1, dtype=torch.float32)
            cache.crop(-len(fed))
            totals.index_add_(0, owners, log_probs[torch.arange(len(fed)), wanted].cpu())
        return totals.tolist()

    def _encode(self, texts: Sequence[str], **options: Any) -> Any:
        return self.tokenizer(
            list(texts), add_special_tokens=False, split_special_tokens=True, verbose=False, **options
        )

    def _framed(self, ids: list[int]) -> list[int]:
        return [*self.opening, *ids, self.tokenizer.eos_token_id]

    def _feed(self, window: int, ids: Sequence[int], **inputs: Tensor) -> Tensor:
        self.flops += self.cost.forward(len(ids), min(len(self.ids), 3 * self.stride), len(ids))
        cache = {cache_keyword(self.model): self.caches[window], "use_cache": True}
        return self.model(input_ids=torch.tensor([ids], device=self.model.device), **inputs, **cache).logits[0]

"""Generate with a causal LM, in batches of prompts of a like length."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from transformers import GenerationConfig

_SHORT = 1024  # tokens, up to which any prompt may be padded
_PAIRS = 4096**2  # of tokens, in an attention mask, for each row that a batch may have


def batches_by_length(prompts: Sequence[list[int]], batch_size: int) -> Iterator[list[int]]:
    """Indices into `prompts`. Long prompts go in smaller batches, and don't join much shorter ones."""
    batch: list[int] = []
    for index in sorted(range(len(prompts)), key=lambda index: len(prompts[index])):
        width = len(prompts[index])
        is_full = len(batch) == batch_size or (len(batch) + 1) * width**2 > batch_size * _PAIRS
        if batch and (is_full or width > max(_SHORT, 2 * len(prompts[batch[0]]))):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


@torch.no_grad()
def generate(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    end_ids: Collection[int],
    batch_size: int,
    batch_options: Callable[[list[int], int], dict[str, Any]] | None = None,
) -> list[list[int]]:
    """Each prompt's new tokens, with its end token. Decoding is greedy.

    `batch_options` is given a batch's indices and padded length, and returns further keywords for `model.generate`.
    """
    greedy = GenerationConfig(
        max_new_tokens=max_new_tokens,
        do_sample=False,
        eos_token_id=sorted(end_ids),
        pad_token_id=tokenizer.pad_token_id,
    )
    completions = {}
    for rows in batches_by_length(prompts, batch_size):
        inputs = tokenizer.pad({"input_ids": [prompts[row] for row in rows]}, padding_side="left", return_tensors="pt")
        start = inputs["input_ids"].shape[1]
        options = batch_options(rows, start) if batch_options else {}
        output = model.generate(**inputs.to(model.device), generation_config=greedy, **options)
        for row, ids in zip(rows, output[:, start:].tolist(), strict=True):
            completions[row] = ids[: next((at + 1 for at, token in enumerate(ids) if token in end_ids), None)]
    return [completions[row] for row in range(len(prompts))]

"""DiffusionGemma's objective, as its makers fine-tune it (by the account in TRL's example sft_diffusion_gemma.py).

One canvas of a response is chosen, and each of its tokens is replaced by a random one with a chance that is uniform
from 0 to 1. The loss is the cross-entropy over the whole canvas, noised or not, plus the encoder's next-token loss on
the response. For half of the rows the decoder also reads its own prediction from a first pass.
"""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from anchordlm.backbones.codec import Codec
from anchordlm.backbones.gemma import Context, capped_logits, expected_embeddings
from anchordlm.training.rows import TrainingRow


class Example(NamedTuple):
    given: list[int]  # the prompt, and the response before the canvas
    clean: list[int]
    noised: list[int]
    reads_itself: bool
    row: TrainingRow


def corrupt(row: TrainingRow, codec: Codec, vocabulary: int, rng: random.Random) -> Example:
    assert codec.uniform_canvas
    size = codec.uniform_canvas
    start = row["start"] + size * rng.randrange(-(-row["tokens"] // size))
    clean, level = [*row["ids"][start:], *[codec.end_id or 0] * size][:size], rng.random()
    noised = [rng.randrange(vocabulary) if rng.random() < level else token for token in clean]
    return Example(row["ids"][:start], clean, noised, rng.random() < 0.5, row)


def losses(model: Any, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
    """The decoder's and the encoder's, in nats a token."""
    device = model.lm_head.weight.device
    given, clean, noised, reads_itself, rows = zip(*examples, strict=True)
    context, canvas = Context.of(model.model, given), torch.tensor(noised, device=device)
    with torch.no_grad():
        expected = expected_embeddings(model, capped_logits(model, context.decode(canvas)).softmax(-1))
    expected = expected * torch.tensor(reads_itself, device=device)[:, None, None]
    logits = capped_logits(model, context.decode(canvas, expected))
    denoising = cross_entropy(logits.flatten(0, 1), torch.tensor(clean, device=device).flatten())
    return denoising, _next_token_loss(model, rows, device)


def _next_token_loss(model: Any, rows: Sequence[TrainingRow], device: torch.device) -> Tensor:
    """Attention is causal, so padding on the right changes nothing before it."""
    texts = [torch.tensor(row["ids"][: row["start"] + row["tokens"]]) for row in rows]
    ids, columns = pad_sequence(texts, batch_first=True).to(device), torch.arange(1, max(map(len, texts)))
    counted = torch.stack(
        [(row["start"] <= columns) & (columns < len(text)) for row, text in zip(rows, texts, strict=True)]
    )
    states = model.model.encoder.language_model(input_ids=ids[:, :-1])[0].to(device)
    return cross_entropy(capped_logits(model, states[counted]), ids[:, 1:][counted])

"""Uniform diffusion, as DiffusionGemma has it: noise replaces a token with a random one.

Sampling follows transformers' own sampler. A canvas starts as random tokens. Each step draws every position, keeps the
surest draws and randomises the rest. The output is the likeliest token at each position. Pinned tokens are written
into the decoder's input at every step, into its self-conditioning, and into the output.

Training follows its makers' recipe, by the account in TRL's example sft_diffusion_gemma.py. One canvas of a response is
chosen, and each of its tokens is replaced by a random one with a chance that is uniform from 0 to 1. The loss is the
cross-entropy over the whole canvas, noised or not, plus the encoder's next-token loss on the response. Half of the rows
are self-conditioned on a first pass.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from anchordlm.backbones.backbone import Backbone, States
from anchordlm.backbones.codec import Codec
from anchordlm.backbones.gemma import EncoderCache, GemmaBackbone, capped_logits, expected_embeddings
from anchordlm.core.canvas import Anchor, Canvas
from anchordlm.core.decoding import UNIFORM_KEYS, Decoding
from anchordlm.denoising.diffusion import Diffusion, FilledCanvas, FillOptions, PinnedCanvas, Start, Trace, TrainingRow
from anchordlm.denoising.predictions import draw, uniform
from anchordlm.utils.errors import InputError

_FREE = -1  # in place of a pinned token
_DRAWS_OF_A_CANVAS = 2**32


class Example(NamedTuple):
    """One noisy canvas to train on."""

    given: list[int]  # the prompt, and the response before the canvas
    clean: list[int]
    noised: list[int]
    is_self_conditioned: bool
    row: TrainingRow


@dataclass
class _Batch:
    """A batch of examples, hidden from the loaders and parallel wrappers that would search a list for tensors."""

    examples: Sequence[Example]


class UniformDiffusion(Diffusion):
    objectives = ("uniform_diffusion",)
    decoding_keys = (*Diffusion.decoding_keys, *UNIFORM_KEYS)

    def __init__(self, codec: Codec) -> None:
        super().__init__(codec)
        assert codec.canvas_size is not None
        self.size = codec.canvas_size

    def is_random(self, decoding: Decoding) -> bool:
        return decoding.is_random

    def check(self, decoding: Decoding) -> None:
        super().check(decoding.model_copy(update={"block": None}))
        if decoding.block not in (None, self.size):
            raise InputError(f"decoding.block can't change this backbone's canvas of {self.size} tokens. Leave it out.")

    def fill(
        self, backbone: Backbone, rows: Sequence[PinnedCanvas], decoding: Decoding, options: FillOptions
    ) -> list[FilledCanvas]:
        assert isinstance(backbone, GemmaBackbone)
        return UniformSampler(backbone, rows, decoding, options.trace).run()

    def corrupt(self, row: TrainingRow, rng: random.Random) -> Example:
        start = row["start"] + self.size * rng.randrange(-(-row["tokens"] // self.size))
        clean, level = [*row["ids"][start:], *[self.codec.end_id or 0] * self.size][: self.size], rng.random()
        noised = [rng.randrange(self.codec.vocab_size) if rng.random() < level else token for token in clean]
        return Example(row["ids"][:start], clean, noised, rng.random() < 0.5, row)

    def collate(self, examples: Sequence[Example]) -> dict[str, _Batch]:
        return {"batch": _Batch(examples)}

    def prepare(self, model: Any) -> None:
        """Make the loss the model's `forward`, so that a parallel wrapper and autocast see all of its passes."""
        model.forward = lambda batch: _losses(model, batch.examples)

    def loss(self, model: Any, batch: dict[str, _Batch]) -> dict[str, Tensor]:
        return model(batch["batch"])

    def decodings_to_try(self) -> list[dict[str, Any]]:
        temperatures = ({"temperature": 0.0}, {"temperature": 0.3, "final_temperature": 0.1})
        return [{"entropy_bound": bound} | change for bound in (0.1, 0.5, 2.0, 8.0) for change in temperatures]

    def _suits(self, decoding: Decoding) -> bool:
        return bool(decoding.entropy_bound)

    def min_length(self, anchors: Sequence[Anchor], length: int) -> int:
        """Allow no end token before the last anchor, since the model could take an anchor for noise and end early."""
        return max((self.codec.end(anchor, length) for anchor in anchors), default=0)

    def first_pass(self, backbone: Backbone, starts: Sequence[Start]) -> list[States]:
        """Run the decoder once on the same noise for every start. A start of several canvases is run in one piece."""
        hidden: dict[int, Tensor] = {}
        counts = [-(-canvas.length // self.size) for canvas, _ in starts]
        for count in set(counts):
            rows = [row for row in range(len(starts)) if counts[row] == count]
            pinned = _lay_out(backbone, [starts[row] for row in rows])
            tokens = random_tokens(noise(pinned.new_zeros(1), 0, 0, pinned.shape[1])[..., 1], backbone)
            cache = EncoderCache.of(backbone.model.base_model, [starts[row][0].before for row in rows])
            hidden |= zip(rows, cache.decode(tokens.where(pinned == _FREE, pinned)), strict=True)
        return [States(hidden[row][: canvas.length]) for row, (canvas, _) in enumerate(starts)]

    def recovery_logits(
        self, backbone: Backbone, canvas: Canvas, reply: Sequence[int], places: Sequence[int], rng: random.Random
    ) -> Tensor:
        noisy = list(reply)
        for place in places:
            noisy[place] = rng.randrange(len(self.codec.tokenizer))
        cache = EncoderCache.of(backbone.model.base_model, [canvas.before])
        return backbone.head(cache.decode(torch.tensor([noisy[: self.size]], device=backbone.device))[0])


def _losses(model: Any, examples: Sequence[Example]) -> dict[str, Tensor]:
    """Return the decoder's loss and the encoder's, in nats a token."""
    device = model.lm_head.weight.device
    cache = EncoderCache.of(model.model, [example.given for example in examples])
    canvas = torch.tensor([example.noised for example in examples], device=device)
    clean = torch.tensor([example.clean for example in examples], device=device)
    is_conditioned = torch.tensor([example.is_self_conditioned for example in examples], device=device)
    with torch.no_grad():
        expected = expected_embeddings(model, capped_logits(model, cache.decode(canvas)).softmax(-1))
    logits = capped_logits(model, cache.decode(canvas, expected * is_conditioned[:, None, None]))
    return {
        "denoising_loss": cross_entropy(logits.flatten(0, 1), clean.flatten()),
        "encoder_loss": _next_token_loss(model, [example.row for example in examples], device),
    }


def _next_token_loss(model: Any, rows: Sequence[TrainingRow], device: torch.device) -> Tensor:
    """Return the encoder's loss on the responses. Its attention is causal, so padding on the right needs no mask."""
    texts = [torch.tensor(row["ids"][: row["start"] + row["tokens"]]) for row in rows]
    ids, columns = pad_sequence(texts, batch_first=True).to(device), torch.arange(1, max(map(len, texts)))
    counted = torch.stack(
        [(row["start"] <= columns) & (columns < len(text)) for row, text in zip(rows, texts, strict=True)]
    )
    states = model.model.encoder.language_model(input_ids=ids[:, :-1])[0].to(device)
    return cross_entropy(capped_logits(model, states[counted]), ids[:, 1:][counted])


def noise(seeds: Tensor, canvas: int, step: int, size: int) -> Tensor:
    """Return [row, position, 2]: uniform numbers to draw a token and a random one. Step 0 is the canvas's start."""
    draws = canvas * _DRAWS_OF_A_CANVAS + 2 * step + torch.arange(2, device=seeds.device)
    return uniform(seeds[:, None, None], draws, torch.arange(size, device=seeds.device)[:, None])


def random_tokens(numbers: Tensor, backbone: Backbone) -> Tensor:
    return (numbers.double() * backbone.codec.vocab_size).long()


def _lay_out(backbone: Backbone, starts: Sequence[Start]) -> Tensor:
    """Return the pinned tokens as [row, position], over whole canvases. As much of a suffix as fits is pinned too."""
    size = backbone.model.config.canvas_length
    width = -(-max(canvas.length for canvas, _ in starts) // size) * size
    rows = [
        [*(_FREE if token is None else token for token in pinned), *canvas.after, *[_FREE] * width][:width]
        for canvas, pinned in starts
    ]
    return torch.tensor(rows, device=backbone.device)


class _Predictions(NamedTuple):
    """One step's predictions, as [row, position]. `expected` has the embedding's width too."""

    likeliest: Tensor
    log_prob: Tensor  # of that token, under the model's own distribution
    drawn: Tensor
    entropy: Tensor
    expected: Tensor


class UniformSampler:
    """Denoises one batch, canvas after canvas."""

    def __init__(self, backbone: GemmaBackbone, rows: Sequence[PinnedCanvas], decoding: Decoding, trace: bool) -> None:
        self.backbone, self.rows, self.decoding = backbone, rows, decoding
        self.size = backbone.model.config.canvas_length
        self.pinned = _lay_out(backbone, [row.start for row in rows])
        self.lengths = np.array([row.canvas.length for row in rows])
        self.seeds = self._upload([row.seed for row in rows])
        self.positions = torch.arange(self.pinned.shape[1], device=backbone.device)
        text_lengths = [row.canvas.length if row.canvas.is_hole else row.min_length for row in rows]
        self.text_only = self.positions < self._upload(text_lengths)[:, None]
        self.output = self.pinned.masked_fill(self.pinned == _FREE, backbone.codec.end_id or 0)
        self.set_at = torch.zeros_like(self.pinned)
        self.log_probs = torch.zeros_like(self.pinned, dtype=torch.float32)
        self.passes, self.flops = np.zeros_like(self.lengths), np.zeros_like(self.lengths)
        self.traces: list[Trace] | None = [[] for _ in rows] if trace else None

    def run(self) -> list[FilledCanvas]:
        cost, live = self.backbone.cost, np.arange(len(self.rows))
        given = np.array([len(row.canvas.before) for row in self.rows])
        cache = EncoderCache.of(self.backbone.model.base_model, [row.canvas.before for row in self.rows])
        self.flops += cost.forward(given, (given + 1) // 2, 0)
        for index, start in enumerate(range(0, self.pinned.shape[1], self.size)):
            columns, before = slice(start, start + self.size), self.passes.copy()
            self._denoise(cache, live, index, columns)
            self.flops += (self.passes - before) * cost.forward(self.size, given + columns.stop, self.size)
            has_ended = self._is_end()[live, columns].any(1).cpu().numpy()
            if not len(going_on := np.flatnonzero(~has_ended & (self.lengths[live] > columns.stop))):
                break
            cache, live = cache.select(going_on.tolist()), live[going_on]
            cache.extend(self.output[live, columns])
            self.flops[live] += cost.forward(self.size, given[live] + start + self.size // 2, 0)
        return self._filled()

    def _denoise(self, cache: EncoderCache, live: np.ndarray, index: int, columns: slice) -> None:
        """Denoise one canvas of the `live` rows. A row leaves the batch once its canvas is done."""
        decoding, budget = self.decoding, self._steps(live, index)
        pinned, seeds = self.pinned[live, columns], self.seeds[live]
        canvas = random_tokens(noise(seeds, index, 0, self.size)[..., 1], self.backbone)
        embedded = self.backbone.decoder.embed_tokens(pinned.clamp(min=0))
        expected, stable_steps = None, torch.zeros_like(seeds)
        for step in range(int(budget.max())):
            is_free, numbers = pinned == _FREE, noise(seeds, index, step + 1, self.size)
            states = cache.decode(canvas.where(is_free, pinned), expected)
            temperatures = self._temperatures(1 - step / budget)
            predicted = self._predict(states, self.text_only[live, columns], temperatures, numbers[..., 0])
            entropy = predicted.entropy * is_free
            canvas = predicted.drawn.where(self._kept(entropy), random_tokens(numbers[..., 1], self.backbone))
            expected = predicted.expected.where(is_free[..., None], embedded)
            self.passes[live] += 1
            changed = self._write(live, columns, predicted, is_free, is_first=not step)
            if step:
                stable_steps = (stable_steps + 1) * ~changed.any(1)
            is_sure = entropy.sum(1) / is_free.sum(1).clamp(min=1) < (decoding.stop_entropy or 0)
            is_done = (is_sure & (stable_steps >= (decoding.stable_steps or 0))).cpu().numpy() | (budget == step + 1)
            if is_done.all():
                return
            if is_done.any():
                rest = np.flatnonzero(~is_done)
                cache, live, budget = cache.select(rest.tolist()), live[rest], budget[rest]
                pinned, embedded, seeds, canvas, expected, stable_steps = (
                    part[rest] for part in (pinned, embedded, seeds, canvas, expected, stable_steps)
                )

    def _steps(self, live: np.ndarray, index: int) -> np.ndarray:
        """Return each row's steps for this canvas. Its canvases share them evenly, and the first get any left over."""
        if not self.decoding.steps:
            return np.full(len(live), self.backbone.default_steps)
        canvases = -(-self.lengths[live] // self.size)
        return self.decoding.steps // canvases + (index < self.decoding.steps % canvases)

    def _temperatures(self, share_left: np.ndarray) -> Tensor:
        """Return each row's temperature. A setting of 0 draws the likeliest token, and measures entropy at 1."""
        first = self.decoding.temperature or 1.0
        last = min(first, self.decoding.final_temperature or first) if self.decoding.temperature else first
        return self._upload(last + (first - last) * share_left).float()

    def _predict(self, states: Tensor, text_only: Tensor, temperatures: Tensor, numbers: Tensor) -> _Predictions:
        hidden, text_only, numbers = states.flatten(0, 1), text_only.flatten(), numbers.flatten()
        scales, parts = temperatures.repeat_interleave(self.size), []
        for chunk in self.backbone.chunks(len(hidden)):
            logits = self.backbone.writable(self.backbone.head(hidden[chunk]), text_only[chunk])
            top, likeliest = logits.max(-1)
            log_prob = top - logits.logsumexp(-1)
            probabilities = logits.div_(scales[chunk, None]).softmax(-1)
            drawn = draw(probabilities, numbers[chunk]) if self.decoding.temperature else likeliest
            entropy = torch.special.entr(probabilities).sum(-1)
            parts.append((likeliest, log_prob, drawn, entropy, expected_embeddings(self.backbone.model, probabilities)))
        return _Predictions(*(torch.cat(field).unflatten(0, states.shape[:2]) for field in zip(*parts, strict=True)))

    def _kept(self, entropy: Tensor) -> Tensor:
        """Return the surest positions, as long as the entropies of all but the last of them stay within the bound."""
        ordered, order = entropy.sort(stable=True)
        is_kept = ordered.cumsum(1) - ordered <= (self.decoding.entropy_bound or 0)
        return is_kept.scatter(1, order, is_kept)

    def _write(
        self, live: np.ndarray, columns: slice, predicted: _Predictions, is_free: Tensor, is_first: bool
    ) -> Tensor:
        """Write the likeliest tokens to the output, and return where it changed."""
        changed = is_free & ((predicted.likeliest != self.output[live, columns]) | is_first)
        self.output[live, columns] = predicted.likeliest.where(is_free, self.output[live, columns])
        self.set_at[live, columns] = self._upload(self.passes[live])[:, None].where(changed, self.set_at[live, columns])
        self.log_probs[live, columns] = predicted.log_prob
        if self.traces:
            for at, position in changed.nonzero().tolist():
                row, place = live[at], columns.start + position
                if place < self.lengths[row]:
                    self.traces[row].append((int(self.passes[row]), place, int(predicted.likeliest[at, position])))
        return changed

    def _is_end(self) -> Tensor:
        return torch.isin(self.output, self.backbone.end_ids) & (self.pinned == _FREE)

    def _filled(self) -> list[FilledCanvas]:
        """Return the results. What follows the first end token becomes end tokens, and doesn't count in the score."""
        ends, is_free = self._is_end(), self.pinned == _FREE
        is_past = (ends.cumsum(1) > ends) & is_free
        tokens = self.output.masked_fill(is_past, self.backbone.codec.end_id or 0)
        set_at = self.set_at.where(~is_free | (self.set_at > 0), self._upload(self.passes)[:, None])
        counted = is_free & ~is_past & (self.positions < self._upload(self.lengths)[:, None])
        scores = self.log_probs.where(counted, 0).sum(1) / counted.sum(1).clamp(min=1)
        traces: Sequence[Trace | None] = self.traces or [None] * len(self.rows)
        fields = (tokens.tolist(), set_at.tolist(), self.passes.tolist(), traces, self.flops.tolist(), scores.tolist())
        return [
            FilledCanvas(ids[:length], steps[:length], *rest)
            for length, ids, steps, *rest in zip(self.lengths, *fields, strict=True)
        ]

    def _upload(self, values: Sequence[int] | np.ndarray) -> Tensor:
        return torch.as_tensor(np.asarray(values), device=self.backbone.device)

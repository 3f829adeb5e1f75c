"""The denoising loop under uniform noise, which follows transformers' sampler for DiffusionGemma.

A canvas starts as random tokens. Each step draws every position, keeps the surest draws and randomises the rest. The
output is the likeliest token at each position. Pinned tokens are written into the decoder's input at every step, into
what it is told of the step before, and into the output.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anchordlm.backbones.gemma import Context, GemmaBackbone, expected_embeddings
from anchordlm.core.canvas import Canvas
from anchordlm.core.decoding import Decoding
from anchordlm.denoising.batch import pad
from anchordlm.denoising.filling import Filled, PinnedCanvas
from anchordlm.denoising.noise import uniform
from anchordlm.denoising.orders import draw

_FREE = -1  # in place of a pinned token
_DRAWS_OF_A_CANVAS = 2**32


class Predictions(NamedTuple):
    """[row, position], and for `expected` the embedding's width too."""

    likeliest: Tensor
    log_prob: Tensor  # of that token, under the model's own distribution
    drawn: Tensor
    entropy: Tensor
    expected: Tensor


def noise(seeds: Tensor, canvas: int, step: int, size: int) -> Tensor:
    """[row, position, 2]: uniform numbers for a drawn token and for a random one. Step 0 is the canvas's start."""
    draws = canvas * _DRAWS_OF_A_CANVAS + 2 * step + torch.arange(2, device=seeds.device)
    return uniform(seeds[:, None, None], draws, torch.arange(size, device=seeds.device)[:, None])


def random_tokens(numbers: Tensor, backbone: GemmaBackbone) -> Tensor:
    return (numbers.double() * backbone.model.config.text_config.vocab_size).long()


def lay_out(backbone: GemmaBackbone, canvases: Sequence[Canvas], pins: Sequence[Sequence[int | None]]) -> Tensor:
    """[row, position], over whole canvases. The text after a hole is pinned there, as far as they reach."""
    size = backbone.model.config.canvas_length
    width = -(-max(canvas.length for canvas in canvases) // size) * size
    rows = [
        [*(_FREE if token is None else token for token in pinned), *canvas.after, *[_FREE] * width][:width]
        for canvas, pinned in zip(canvases, pins, strict=True)
    ]
    return torch.from_numpy(pad(rows, _FREE)).to(backbone.device)


def first_states(
    backbone: GemmaBackbone, canvases: Sequence[Canvas], pins: Sequence[Sequence[int | None]]
) -> list[Tensor]:
    """A look at each start, with the same noise for all. One of several canvases is looked at in one piece."""
    size, states = backbone.model.config.canvas_length, dict[int, Tensor]()
    counts = [-(-canvas.length // size) for canvas in canvases]
    for count in set(counts):
        rows = [row for row, its in enumerate(counts) if its == count]
        pinned = lay_out(backbone, [canvases[row] for row in rows], [pins[row] for row in rows])
        start = random_tokens(noise(pinned.new_zeros(1), 0, 0, pinned.shape[1])[..., 1], backbone)
        context = Context.of(backbone.model.base_model, [canvases[row].before for row in rows])
        states |= zip(rows, context.decode(start.where(pinned == _FREE, pinned)), strict=True)
    return [states[row][: canvas.length] for row, canvas in enumerate(canvases)]


class UniformFilling:
    def __init__(self, backbone: GemmaBackbone, rows: Sequence[PinnedCanvas], decoding: Decoding, trace: bool) -> None:
        self.backbone, self.rows, self.decoding, self.size = (
            backbone,
            rows,
            decoding,
            backbone.model.config.canvas_length,
        )
        self.pinned = lay_out(backbone, [row.canvas for row in rows], [row.pinned for row in rows])
        self.lengths = np.array([row.canvas.length for row in rows])
        self.seeds = self._upload([row.seed for row in rows])
        self.positions = torch.arange(self.pinned.shape[1], device=backbone.device)
        plain = [row.canvas.length if row.canvas.is_hole else row.unended for row in rows]
        self.is_plain_text = self.positions < self._upload(plain)[:, None]
        self.output = self.pinned.masked_fill(self.pinned == _FREE, backbone.codec.end_id or 0)
        self.set_at = torch.zeros_like(self.pinned)
        self.log_probs = torch.zeros_like(self.pinned, dtype=torch.float32)
        self.passes, self.flops = np.zeros_like(self.lengths), np.zeros_like(self.lengths)
        self.traces: list[list[tuple[int, int, int]]] | None = [[] for _ in rows] if trace else None

    def run(self) -> list[Filled]:
        cost, live = self.backbone.cost, np.arange(len(self.rows))
        given = np.array([len(row.canvas.before) for row in self.rows])
        context = Context.of(self.backbone.model.base_model, [row.canvas.before for row in self.rows])
        self.flops += cost.forward(given, (given + 1) // 2, 0)
        for index, start in enumerate(range(0, self.pinned.shape[1], self.size)):
            columns, before = slice(start, start + self.size), self.passes.copy()
            self._denoise(context, live, index, columns)
            self.flops += (self.passes - before) * cost.forward(self.size, given + columns.stop, self.size)
            has_ended = self._is_end()[live, columns].any(1).cpu().numpy()
            if not len(going_on := np.flatnonzero(~has_ended & (self.lengths[live] > columns.stop))):
                break
            context, live = context.select(going_on.tolist()), live[going_on]
            context.extend(self.output[live, columns])
            self.flops[live] += cost.forward(self.size, given[live] + start + self.size // 2, 0)
        return self._filled()

    def _denoise(self, context: Context, live: np.ndarray, index: int, columns: slice) -> None:
        """One canvas of the `live` rows. A row leaves the batch once its canvas is done."""
        decoding, budget = self.decoding, self._steps(live, index)
        pinned, seeds = self.pinned[live, columns], self.seeds[live]
        canvas = random_tokens(noise(seeds, index, 0, self.size)[..., 1], self.backbone)
        expected, stood = None, torch.zeros_like(seeds)
        for step in range(int(budget.max())):
            is_free, numbers = pinned == _FREE, noise(seeds, index, step + 1, self.size)
            states = context.decode(canvas.where(is_free, pinned), expected)
            temperatures = self._temperatures(1 - step / budget)
            seen = self._predict(states, self.is_plain_text[live, columns], temperatures, numbers[..., 0])
            entropy = seen.entropy * is_free
            canvas = seen.drawn.where(self._kept(entropy), random_tokens(numbers[..., 1], self.backbone))
            embedded = self.backbone.decoder.embed_tokens(pinned.clamp(min=0))
            expected = seen.expected.where(is_free[..., None], embedded)
            self.passes[live] += 1
            changed = self._write(live, columns, seen, is_free, is_first=not step)
            stood = (stood + 1) * ~changed.any(1) * bool(step)
            is_sure = entropy.sum(1) / is_free.sum(1).clamp(min=1) < (decoding.stop_entropy or 0)
            is_done = (is_sure & (stood >= (decoding.stable_steps or 0))).cpu().numpy() | (budget == step + 1)
            if is_done.all():
                return
            if is_done.any():
                rest = np.flatnonzero(~is_done)
                context, live, budget = context.select(rest.tolist()), live[rest], budget[rest]
                pinned, seeds, canvas, expected, stood = (
                    part[rest] for part in (pinned, seeds, canvas, expected, stood)
                )

    def _steps(self, live: np.ndarray, index: int) -> np.ndarray:
        """A row's canvases share its steps evenly, and the first get any that are left over."""
        if not self.decoding.steps:
            return np.full(len(live), self.backbone.most_steps)
        canvases = -(-self.lengths[live] // self.size)
        return self.decoding.steps // canvases + (index < self.decoding.steps % canvases)

    def _temperatures(self, share_left: np.ndarray) -> Tensor:
        """At temperature 0 the likeliest token is drawn, and its certainty is judged at 1."""
        first = self.decoding.temperature or 1.0
        last = min(first, self.decoding.final_temperature or first) if self.decoding.temperature else first
        return self._upload(last + (first - last) * share_left).float()

    def _predict(self, states: Tensor, is_plain_text: Tensor, temperatures: Tensor, numbers: Tensor) -> Predictions:
        scales, numbers, parts, done = temperatures.repeat_interleave(self.size), numbers.flatten(), [], 0
        for logits in self.backbone.predictions(states.flatten(0, 1), is_plain_text.flatten()):
            these = slice(done, done := done + len(logits))
            top, likeliest = logits.max(-1)
            log_prob = top - logits.logsumexp(-1)
            probabilities = logits.div_(scales[these, None]).softmax(-1)
            drawn = draw(probabilities, numbers[these]) if self.decoding.temperature else likeliest
            entropy = torch.special.entr(probabilities).sum(-1)
            parts.append((likeliest, log_prob, drawn, entropy, expected_embeddings(self.backbone.model, probabilities)))
        return Predictions(*(torch.cat(field).unflatten(0, states.shape[:2]) for field in zip(*parts, strict=True)))

    def _kept(self, entropy: Tensor) -> Tensor:
        """The surest positions, as long as the entropies of all but the last of them stay within the bound."""
        ordered, order = entropy.sort(stable=True)
        is_kept = ordered.cumsum(1) - ordered <= (self.decoding.entropy_bound or 0)
        return is_kept.scatter(1, order, is_kept)

    def _write(self, live: np.ndarray, columns: slice, seen: Predictions, is_free: Tensor, is_first: bool) -> Tensor:
        """Returns where the output has changed."""
        changed = is_free & ((seen.likeliest != self.output[live, columns]) | is_first)
        self.output[live, columns] = seen.likeliest.where(is_free, self.output[live, columns])
        self.set_at[live, columns] = self._upload(self.passes[live])[:, None].where(changed, self.set_at[live, columns])
        self.log_probs[live, columns] = seen.log_prob
        for at, position in changed.nonzero().tolist() if self.traces else ():
            if (place := columns.start + position) < self.lengths[row := live[at]] and self.traces:
                self.traces[row].append((int(self.passes[row]), place, int(seen.likeliest[at, position])))
        return changed

    def _is_end(self) -> Tensor:
        return torch.isin(self.output, self.backbone.end_ids) & (self.pinned == _FREE)

    def _filled(self) -> list[Filled]:
        """What follows the first end token becomes end tokens, and doesn't count in the score."""
        ends, is_free = self._is_end(), self.pinned == _FREE
        is_past = (ends.cumsum(1) > ends) & is_free
        tokens = self.output.masked_fill(is_past, self.backbone.codec.end_id or 0)
        set_at = self.set_at.where(~is_free | (self.set_at > 0), self._upload(self.passes)[:, None])
        counted = is_free & ~is_past & (self.positions < self._upload(self.lengths)[:, None])
        scores = self.log_probs.where(counted, 0).sum(1) / counted.sum(1).clamp(min=1)
        traces: Sequence[list[tuple[int, int, int]] | None] = self.traces or [None] * len(self.rows)
        fields = (tokens.tolist(), set_at.tolist(), self.passes.tolist(), traces, self.flops.tolist(), scores.tolist())
        return [
            Filled(ids[:length], steps[:length], *rest)
            for length, ids, steps, *rest in zip(self.lengths, *fields, strict=True)
        ]

    def _upload(self, values: Sequence[int] | np.ndarray) -> Tensor:
        return torch.as_tensor(np.asarray(values), device=self.backbone.device)

"""The interface of a noise process: how a backbone's text is corrupted in training and restored in sampling."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from anchordlm.backbones.backbone import Backbone, States
from anchordlm.backbones.codec import Codec
from anchordlm.core.canvas import Anchor, Canvas
from anchordlm.core.decoding import Decoding
from anchordlm.denoising.batch import Batch
from anchordlm.denoising.scheduler import Queue
from anchordlm.utils.errors import InputError

Pins = tuple[int | None, ...]  # for each position of a response, an anchor's token or None
Start = tuple[Canvas, Pins]  # a canvas as it is before the first step
Trace = list[tuple[int, int, int]]  # each change to a canvas, as (step, position, token)


class PinnedCanvas(NamedTuple):
    """One row to denoise. It holds all that its result depends on, so equal rows are computed once."""

    canvas: Canvas
    pinned: Pins
    seed: int  # 0 where the decoding isn't random
    min_length: int = 0  # no end token may come before this position
    bounds: tuple[int, int] | None = None  # the shortest and the longest that a hole may become, if it is resized

    @property
    def start(self) -> Start:
        return self.canvas, self.pinned


class FilledCanvas(NamedTuple):
    """One denoised row. `Rollout` explains the fields."""

    token_ids: list[int]
    set_at: list[int]
    passes: int
    trace: Trace | None = None
    flops: int | None = None  # None counts each pass as one over the whole row
    score: float = 0.0


class TopTokens(NamedTuple):
    """The likeliest token at each position of a hole before its first step, and that token's probability."""

    tokens: list[int]
    probabilities: list[float]


class FillOptions(NamedTuple):
    """What the caller of `Diffusion.fill` asks for and offers. None of it changes a row's text."""

    trace: bool
    stop_early: bool
    # Gives the first pass over each of these starts, or None if no other row, policy or snapping shares any of them.
    shared_first_passes: Callable[[Sequence[Start]], list[States] | None]
    top_tokens: Callable[[Start], TopTokens | None] = lambda _: None  # from an earlier job's pass over a start, if any


class TrainingRow(TypedDict):
    ids: list[int]
    start: int  # where the part to predict begins
    tokens: int  # the length of that part, without the filler after its first end token
    weights: list[float]  # an anchor label for each position of that part


class Diffusion(ABC):
    """A noise process: how text is corrupted in training and restored in sampling.

    Subclass it, define `corrupt`, `loss` and `fill`, and give the class as a `Family`'s `diffusion`. A saved backbone
    names the class's file by its full path. A backbone on the hub that names such code is refused until you copy it to
    a local folder.

    Attributes:
        codec: The backbone's codec, with its `tokenizer`, `vocab_size` and special tokens.
        objectives: The values of `finetune.objective` that it takes. The first is the default.
        decoding_keys: The fields of `Decoding` that it reads. Setting any other is an error.
        has_masks: Whether its noise is a mask token. Revisers, `reinforce` and `anchordlm probe ancestry` need that.
    """

    objectives: tuple[str, ...] = ("custom",)
    decoding_keys: tuple[str, ...] = ("length", "steps", "temperature", "snap")
    has_masks = False

    def __init__(self, codec: Codec) -> None:
        self.codec = codec

    def check(self, decoding: Decoding) -> None:
        """Raise an `InputError` for settings that this noise process can't follow."""
        for key in decoding.model_dump(exclude_defaults=True, exclude={"tries"}):  # no sampler reads the tries
            if key not in self.decoding_keys:
                keys = ", ".join(self.decoding_keys)
                raise InputError(f"decoding.{key} doesn't apply to this backbone's noise process. It takes {keys}.")

    @abstractmethod
    def fill(
        self, backbone: Backbone, rows: Sequence[PinnedCanvas], decoding: Decoding, options: FillOptions
    ) -> Sequence[tuple[Any, ...]]:
        """Denoise a batch, and return `(token_ids, set_at, passes)` or a `FilledCanvas` for each row.

        Each row has a `canvas`, a `seed`, and `pinned`, which holds an anchor's token or None for each position.
        `set_at` holds the step that set each token, with 0 for an anchor. Draw a row's noise only from its own seed.
        """

    def stream(
        self, backbone: Backbone, rows: Sequence[PinnedCanvas], queue: Queue, decoding: Decoding, options: FillOptions
    ) -> Iterator[Mapping[int, tuple[Any, ...]]]:
        """Denoise the rows that the queue hands out, and yield their results by index as they finish.

        By default one batch follows another. Override this to take new rows while others are still running.
        """
        while indices := queue.take():
            results = self.fill(backbone, [rows[index] for index in indices], decoding, options)
            yield dict(zip(indices, results, strict=True))

    @abstractmethod
    def corrupt(self, row: TrainingRow, rng: random.Random) -> Any:
        """Return one noisy training example, as a dict of 1-D tensors.

        `row["ids"]` holds the clean tokens, and the answer begins at `row["start"]`. Draw only from `rng`, so that a
        run resumes exactly.
        """

    @abstractmethod
    def loss(self, model: Any, batch: Any) -> dict[str, Tensor]:
        """Return the terms of a batch's loss by name, each as a mean. They are logged and summed."""

    def loss_weights(self, anchor_weight: float, trains_weight_head: bool) -> dict[str, Any]:
        """Return weights for the terms of `loss`, by name. A term's default weight is 1, and None leaves it out."""
        return {}

    def is_random(self, decoding: Decoding) -> bool:
        """Return whether results depend on the seed. If not, rows that differ only in seed are denoised once."""
        return True

    def collate(self, examples: Sequence[Any]) -> Any:
        """Join examples into a batch. By default each is a dict of 1-D tensors, which are padded on the right."""
        return pad_examples(examples, self.codec.pad_id)

    def prepare(self, model: Any) -> None:  # noqa: B027
        """Change the model as `loss` needs it, before any parallel wrapper goes around it."""

    @property
    def has_likelihood_bound(self) -> bool:
        """Whether the masked-diffusion bound on a text's likelihood holds for this backbone."""
        return False

    def revises_tokens(self, decoding: Decoding) -> bool:
        """Return whether a token may change after it is first written."""
        return True

    def decodings_to_try(self) -> list[dict[str, Any]]:
        """Return changes to the decoding that may do better in the same number of steps."""
        return [{"temperature": 0.0}]

    def adapt_decoding(self, saved: Decoding, recommended: Decoding) -> Decoding:
        """Return a policy's `saved` decoding, or only its length and steps if it was for another noise process."""
        return saved if self._suits(saved) else Decoding(length=saved.length, steps=saved.steps).over(recommended)

    def _suits(self, decoding: Decoding) -> bool:
        """Return whether these settings were made for this noise process."""
        try:
            self.check(decoding)
        except InputError:
            return False
        return True

    def min_length(self, anchors: Sequence[Anchor], length: int) -> int:
        """Return how many of a canvas's first positions may hold no end token: all up to the last closing anchor."""
        return max((self.codec.end(anchor, length) for anchor in anchors if anchor.position < 0), default=0)

    def cache_key(self, row: PinnedCanvas, decoding: Decoding) -> object:
        """Return all that a row's result takes from `decoding.steps` and `decoding.block`."""
        return decoding.steps, decoding.block

    def first_pass(self, backbone: Backbone, starts: Sequence[Start]) -> list[States]:
        """Run the backbone once on each canvas with its anchors pinned, and return the hidden states.

        By default the other positions hold masks. A scorer, `decoding.snap` and the choice of a hole's length use this.
        """
        canvases, pins = zip(*starts, strict=True)
        batch, lengths = Batch(backbone, canvases, pins), np.array([canvas.length for canvas in canvases])
        places = np.nonzero(np.arange(lengths.max()) < lengths[:, None])
        view = batch.view(np.arange(len(starts)), batch.read_prompts(), batch.sizes, batch.sizes)
        states = batch.states(view, *(batch.upload(indices.copy()) for indices in places))
        return [states.at(slice(end - length, end)) for length, end in zip(lengths, lengths.cumsum(), strict=True)]

    def recovery_logits(
        self, backbone: Backbone, canvas: Canvas, reply: Sequence[int], places: Sequence[int], rng: random.Random
    ) -> Tensor:
        """Return the logits at each position of a reply whose tokens at `places` are hidden, by default with masks."""
        noisy = [self.codec.mask_id if place in places else token for place, token in enumerate(reply)]
        return backbone.logits(torch.tensor([[*canvas.before, *noisy, *canvas.after]]))[0, len(canvas.before) :]


def pad_examples(examples: Sequence[dict[str, Tensor]], pad_id: int) -> dict[str, Tensor]:
    """Stack each field of the examples. `input_ids` is padded with `pad_id`, and the others with 0."""
    return {
        name: pad_sequence(
            [example[name] for example in examples],
            batch_first=True,
            padding_value=pad_id if name == "input_ids" else 0,
        )
        for name in examples[0]
    }

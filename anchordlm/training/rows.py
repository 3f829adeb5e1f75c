"""Turn answers and documents into training rows, with anchor labels that say how much each token matters."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from datasets import Dataset, Features, IterableDataset, List, Value
from datasets.exceptions import DatasetGenerationError

from anchordlm.anchortree import ANCHOR_KINDS, in_context, token_weights
from anchordlm.backbones.codec import Codec
from anchordlm.core.canvas import Canvas, Hole
from anchordlm.core.task import Task
from anchordlm.denoising.diffusion import TrainingRow
from anchordlm.training.documents import Corpus, Document
from anchordlm.training.settings import Finetune
from anchordlm.utils import digests
from anchordlm.utils.errors import ContextError, InputError, suggest
from anchordlm.utils.logging import log
from anchordlm.utils.plugins import code_of, find_function

# The code that makes rows, so that the cache is filled again when it changes.
_CODE = ("anchordlm.training", "anchordlm.anchortree", "anchordlm.backbones", "anchordlm.core")
_BY_SYNTAX = {"anchortree": ANCHOR_KINDS, "keywords": ("keyword",), "identifiers": ("identifier",)}
_TRIALS = 200  # rows that are looked at before any weights load
_FEATURES = Features(
    ids=List(Value("int32")), start=Value("int32"), tokens=Value("int32"), weights=List(Value("float32"))
)


class Passage(NamedTuple):
    """Tokens to label, with all that surrounds them."""

    ids: Sequence[int]
    offsets: Sequence[tuple[int, int]]  # each token's characters in `text`
    text: str  # the whole document, or the answer within its program
    language: str  # markdown for prose, whose code is in fences
    row: Sequence[int]  # every token of the training row that they are in


Labeller = Callable[[Passage], Sequence[float]]


def find_labeller(settings: Finetune, decay: float) -> Labeller:
    name = settings.labels_in_use
    if name == "none":
        return unlabelled
    if name == "rare":
        return partial(rare, most=settings.rare_count)
    if name in _BY_SYNTAX:
        return partial(by_syntax, decay=decay, kinds=_BY_SYNTAX[name])
    if ":" not in name:
        known = suggest(name, [*_BY_SYNTAX, "rare", "none"])
        raise InputError(f"Unknown finetune.labels '{name}'. {known} For your own, write file.py:function.")
    return partial(_checked, name, find_function("labeller", name))


def unlabelled(passage: Passage) -> list[float]:
    return [0.0] * len(passage.ids)


def rare(passage: Passage, most: int) -> list[float]:
    """Give 1 to a token that its own row holds at most `most` times, as ADLM's code does."""
    counts = Counter(passage.row)
    return [float(counts[token] <= most) for token in passage.ids]


def by_syntax(passage: Passage, decay: float, kinds: Sequence[str]) -> list[float]:
    return token_weights(passage.text, passage.language, passage.offsets, decay, kinds)


def _checked(name: str, labeller: Labeller, passage: Passage) -> list[float]:
    try:
        weights = list(labeller(passage))
    except Exception as error:
        raise InputError(f"The labeller {name} raised {error!r} on {passage.text!r:.80}.") from error
    valid = all(isinstance(weight, Real | np.bool_) and 0 <= float(weight) < math.inf for weight in weights)
    if not valid or len(weights) != len(passage.ids):
        raise InputError(
            f"The labeller {name} returned {weights!r:.80} for {len(passage.ids)} tokens. Return a finite weight of 0 "
            "or more for each of passage.ids."
        )
    return list(map(float, weights))


@dataclass(frozen=True)
class RowMaker:
    """Makes rows with canvases of `length`. Its methods yield None for an answer that doesn't fit."""

    codec: Codec
    length: int
    labeller: Labeller

    def from_tasks(self, answers: Iterable[tuple[Task, str]]) -> Iterator[TrainingRow | None]:
        for task, group in groupby(answers, lambda pair: pair[0]):
            canvas = self.codec.canvas(self.codec.prompt(task), self.length)
            for _, answer in group:
                ids, offsets = self._encode(answer)
                canvas = replace(canvas, length=len(ids)) if task.is_open and ids else canvas
                text, language, offsets = in_context(task, answer, offsets)
                yield self._response(canvas, Passage(ids, offsets, text, language, ()))

    def from_documents(self, documents: Iterable[Document]) -> Iterator[TrainingRow | None]:
        for is_raw, group in groupby(documents, lambda document: document.prompt is None):
            if is_raw:
                yield from self._packed(group)
            else:
                yield from map(self._reply, group)

    def _encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        if self.labeller is unlabelled:  # not every tokenizer has offsets
            ids = self.codec.encode(text)
            return ids, [(0, 0)] * len(ids)
        return self.codec.encode_with_offsets(text)

    def _reply(self, document: Document) -> TrainingRow | None:
        try:
            canvas = self.codec.canvas(document.asked, self.length)
        except ContextError:
            return None
        return self._response(canvas, self._passage(document))

    def _passage(self, document: Document) -> Passage:
        return Passage(*self._encode(document.text), document.text, document.language, ())

    def _response(self, canvas: Canvas, passage: Passage) -> TrainingRow | None:
        room = canvas.length - len(passage.ids)
        if room < 0 or (room and (canvas.is_hole or self.codec.end_id is None)):
            return None
        ids = [*canvas.before, *passage.ids, *[self.codec.end_id or 0] * room, *canvas.after]
        weights = [*self.labeller(passage._replace(row=ids)), *[0.0] * room]
        return TrainingRow(ids=ids, start=len(canvas.before), tokens=len(passage.ids) + bool(room), weights=weights)

    def _packed(self, documents: Iterable[Document]) -> Iterator[TrainingRow]:
        """Join the documents, each closed by an end token, and cut them into rows of `length`."""
        pieces: list[Passage] = []
        room, end = self.length, [] if self.codec.end_id is None else [self.codec.end_id]
        for whole in map(self._passage, documents):
            ids, start = [*whole.ids, *end], 0
            while start < len(ids):
                part = slice(start, start + room)
                pieces.append(whole._replace(ids=ids[part], offsets=whole.offsets[part]))
                start, room = part.stop, room - len(ids[part])
                if not room:
                    yield self._window(pieces)
                    pieces, room = [], self.length
        if pieces:
            yield self._window(pieces)

    def _window(self, pieces: Sequence[Passage]) -> TrainingRow:
        canvas = self.codec.canvas(Hole("", ""), sum(len(piece.ids) for piece in pieces))
        ids = [*canvas.before, *(token for piece in pieces for token in piece.ids), *canvas.after]
        weights: list[float] = []
        for piece in pieces:
            count = len(piece.offsets)  # an end token has no characters
            if count:
                weights += self.labeller(piece._replace(ids=piece.ids[:count], row=ids))
            weights += [0.0] * (len(piece.ids) - count)
        return TrainingRow(ids=ids, start=len(canvas.before), tokens=canvas.length, weights=weights)


def solutions(tasks: Iterable[Task], first_only: bool = False) -> Iterator[tuple[Task, str]]:
    return ((task, solution) for task in tasks for solution in task.solutions[: 1 if first_only else None])


def fitting(rows: Iterable[TrainingRow | None], which: str) -> Iterator[TrainingRow]:
    """Yield the rows that fit their canvas, and then warn of the others. `which` names them in the warning."""
    total = dropped = 0
    for row in rows:
        total += 1
        if row:
            yield row
        else:
            dropped += 1
    if dropped:
        log.warning("%d of %d %s answers don't fit their canvas, and are left out.", dropped, total, which)


class TrainingRows:
    """What a backbone is trained on: the `corpus` if there is one, and otherwise the tasks' solutions."""

    def __init__(
        self, settings: Finetune, decay: float, codec: Codec, length: int, tasks: Sequence[Task], corpus: Corpus | None
    ) -> None:
        self.settings, self.decay, self.tasks, self.corpus = settings, decay, tasks, corpus
        self.maker = RowMaker(codec, length, find_labeller(settings, decay))

    def __iter__(self) -> Iterator[TrainingRow]:
        return fitting(self._candidates(), "training")

    def _candidates(self) -> Iterator[TrainingRow | None]:
        if self.corpus:
            return self.maker.from_documents(self.corpus.documents("train"))
        return self.maker.from_tasks(solutions(self.tasks))

    def check(self) -> int:
        """Refuse data whose first rows are missing or unlabelled, and return the size of the longest of them."""
        tried = list(islice(self._candidates(), _TRIALS))
        if not (first := list(fitting(tried, "first training")) or list(islice(self, 1))):
            if tried:
                fix = "Raise decoding.length."
            elif self.corpus:
                fix = "The data is empty, or its few documents are all held out."
            else:
                fix = "Give the tasks a reference."
            raise InputError(
                f"There is no answer of at most {self.maker.length} tokens to train the backbone on. {fix}"
            )
        if (name := self.settings.labels_in_use) != "none" and not any(any(row["weights"]) for row in first):
            raise InputError(
                f"finetune.labels is {name}, which marks no token in the first {len(first)} rows. For code with no "
                "fences around it, set finetune.data.language. For prose, use finetune.labels=rare."
            )
        return max(len(row["ids"]) for row in first)

    def dataset(self) -> Dataset | IterableDataset:
        """Return the rows as a stream, or else labelled once and kept in the cache of `datasets`."""
        if self.corpus and self.corpus.streams:
            return IterableDataset.from_generator(_Unhashed(self.__iter__), _FEATURES)
        try:
            return Dataset.from_generator(_Unhashed(self.__iter__), _FEATURES, fingerprint=self._fingerprint())
        except DatasetGenerationError as error:
            raise (error.__cause__ if isinstance(error.__cause__, InputError) else error) from None

    def _fingerprint(self) -> str:
        codec, name = self.maker.codec, self.settings.labels_in_use
        labels = (name, self.decay, self.settings.rare_count)
        own_code = ":" in name and code_of(name, "labeller")
        tokenizer = (
            codec.tokenizer.backend_tokenizer.to_str() if codec.tokenizer.is_fast else codec.tokenizer.get_vocab(),
            codec.tokenizer.chat_template,
        )
        layout = (codec.end_id, codec.shift, codec.context, self.maker.length)
        parts: list[object] = [digests.packages_digest(*_CODE), labels, own_code, tokenizer, layout]
        if corpus := self.corpus:
            parts += [corpus.identity, corpus.settings.fields, corpus.settings.language, sorted(corpus.measured)]
        else:
            parts += [
                (codec.prompt(task), task.solutions, task.starter, task.language, task.is_code) for task in self.tasks
            ]
        return digests.digest(parts)


@dataclass
class _Unhashed:
    """A generator that pickles to nothing. `datasets` would otherwise hash every task and the tokenizer."""

    rows: Callable[[], Iterator[TrainingRow]]

    def __call__(self) -> Iterator[TrainingRow]:
        return self.rows()

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ()

    def __deepcopy__(self, memo: object) -> "_Unhashed":
        return self

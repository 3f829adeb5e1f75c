"""Training rows: token ids, the part of them that is to be predicted, and its anchor labels."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, islice
from typing import Any, TypedDict

from datasets import Dataset, Features, IterableDataset, List, Value
from datasets.exceptions import DatasetGenerationError

from anchordlm.anchortree.weights import in_context
from anchordlm.backbones.codec import Codec
from anchordlm.core.canvas import Canvas, Hole
from anchordlm.core.task import Task
from anchordlm.training.documents import Corpus, Document
from anchordlm.training.labels import Labeller, Passage, find_labeller, unlabelled
from anchordlm.training.settings import Finetune
from anchordlm.utils import digests
from anchordlm.utils.errors import ContextError, InputError
from anchordlm.utils.logging import log
from anchordlm.utils.plugins import code_of

# The code that makes rows, so that the cache is filled again when it changes.
_CODE = ("anchordlm.training", "anchordlm.anchortree", "anchordlm.backbones", "anchordlm.core")
_TRIALS = 200  # rows that are looked at before any weights load
_FEATURES = Features(
    ids=List(Value("int32")), start=Value("int32"), tokens=Value("int32"), weights=List(Value("float32"))
)


class TrainingRow(TypedDict):
    ids: list[int]
    start: int  # where the part to predict begins
    tokens: int  # of that part, all but the filler after the first end token
    weights: list[float]  # one for each position of that part


@dataclass(frozen=True)
class RowMaker:
    codec: Codec
    length: int
    labeller: Labeller

    def from_tasks(self, answers: Iterable[tuple[Task, str]]) -> Iterator[TrainingRow | None]:
        """None stands for an answer that doesn't fit."""
        for task, group in groupby(answers, lambda pair: pair[0]):
            canvas = self.codec.canvas(self.codec.prompt(task), self.length)
            for _, answer in group:
                ids, offsets = self._encode(answer)
                canvas = replace(canvas, length=len(ids)) if task.is_open and ids else canvas
                text, language, offsets = in_context(task, answer, offsets)
                yield self._response(canvas, Passage(ids, offsets, text, language, ()))

    def from_documents(self, documents: Iterable[Document]) -> Iterator[TrainingRow | None]:
        for is_raw, group in groupby(documents, lambda document: document.prompt is None):
            yield from (self._packed if is_raw else partial(map, self._reply))(group)

    def _encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        if self.labeller is unlabelled:  # not every tokenizer has offsets
            return (ids := self.codec.encode(text)), [(0, 0)] * len(ids)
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
        """Documents follow one another, each closed by an end token, and are cut into rows of `length`."""
        pieces: list[Passage] = []
        room = self.length
        for whole in map(self._passage, documents):
            ids, done = [*whole.ids, *[self.codec.end_id or 0] * (self.codec.end_id is not None)], 0
            while done < len(ids):
                part = slice(done, done := done + room)
                pieces.append(whole._replace(ids=ids[part], offsets=whole.offsets[part]))
                if not (room := room - len(pieces[-1].ids)):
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
            weights += self.labeller(piece._replace(ids=piece.ids[:count], row=ids)) if count else []
            weights += [0.0] * (len(piece.ids) - count)
        return TrainingRow(ids=ids, start=len(canvas.before), tokens=canvas.length, weights=weights)


def solutions(tasks: Iterable[Task], first_only: bool = False) -> Iterator[tuple[Task, str]]:
    return ((task, solution) for task in tasks for solution in task.solutions[: 1 if first_only else None])


def fitting(rows: Iterable[TrainingRow | None], which: str) -> Iterator[TrainingRow]:
    counts = [0, 0]
    for row in rows:
        counts[row is None] += 1
        if row:
            yield row
    if counts[True]:
        log.warning("%d of %d %s answers don't fit their canvas, and are left out.", counts[True], sum(counts), which)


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
        """Look at the first rows, and return the size of the longest."""
        tried = list(islice(self._candidates(), _TRIALS))
        if not (first := list(fitting(tried, "first training")) or list(islice(self, 1))):
            empty = (
                "The data is empty, or its few documents are all held out."
                if self.corpus
                else "Give the tasks a reference."
            )
            raise InputError(
                f"There is no answer of at most {self.maker.length} tokens to train the backbone on. "
                + ("Raise decoding.length." if tried else empty)
            )
        if (name := self.settings.labels_in_use) != "none" and not any(any(row["weights"]) for row in first):
            raise InputError(
                f"finetune.labels is {name}, which marks no token in the first {len(first)} rows. For code with no "
                "fences around it, set finetune.data.language. For prose, use finetune.labels=rare."
            )
        return max(len(row["ids"]) for row in first)

    def dataset(self) -> Dataset | IterableDataset:
        """Streamed, or else labelled once and kept in the cache of `datasets`."""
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
        digest = hashlib.sha256(ascii((digests.of_packages(*_CODE), labels, own_code, tokenizer, layout)).encode())
        if self.corpus:
            digest.update(
                ascii((self.corpus.identity, self.corpus.settings.fields, self.corpus.settings.language)).encode()
            )
            digest.update(ascii(sorted(self.corpus.measured)).encode())
        for task in () if self.corpus else self.tasks:
            shown = (codec.prompt(task), task.solutions, task.starter, task.language, task.is_code)
            digest.update(ascii(shown).encode())
        return digest.hexdigest()[:32]


@dataclass
class _Unhashed:
    """`datasets` pickles a generator to name it, and so would pickle every task and the tokenizer."""

    rows: Callable[[], Iterator[TrainingRow]]

    def __call__(self) -> Iterator[TrainingRow]:
        return self.rows()

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ()

    def __deepcopy__(self, memo: object) -> "_Unhashed":
        return self

"""Record what a backbone was trained on, so that a later recipe can't take those tasks for held out.

The record holds only digests: of the marks that identify each task, and of each sentence or line of other data, both
alone and together with the next.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from anchordlm.core.task import Splits, Task
from anchordlm.envs.decontamination import (
    Mark,
    excerpts,
    marks,
    marks_to_store,
    normalized,
    seen_before,
    text_variants,
    training_texts,
    wording,
)
from anchordlm.utils.hub import HAS_TRAINING_RECORD, TRAINING_RECORD, ModelFiles, explain_load_errors

Digests = NDArray[np.uint64]
# The end of a sentence or of a label such as "Question:", or a chat template's token.
_BREAK = re.compile(r"[.?!:]\s|[。\uff1f\uff01\uff1a]|<\|?/?\w+\|?>|\[/?INST\]")
_CHUNK = 1_000_000  # digests that are gathered before repeats are dropped
_FEWEST_WORDS = 3  # a shorter question may be a sentence of any text


def make_record(tasks: Iterable[Task], documents: Iterable[tuple[str | None, str]] = ()) -> Digests:
    """Return the digests of tasks and of documents. A document is a pair: its prompt or None, and its text."""
    digests = chain(
        map(_of_mark, marks_to_store(tasks)), chain.from_iterable(_of_document(*pair) for pair in documents)
    )
    chunks = []
    while len(chunk := np.fromiter(islice(digests, _CHUNK), np.uint64)):
        chunks.append(np.unique(chunk))
    return _merged(chunks)


def save_record(folder: Path, own: Digests | None, starts: Iterable[ModelFiles]) -> dict[str, bool]:
    """Save a model's `own` record together with those of the models that it started from. Return its card's field."""
    records = _load(starts)
    record = _merged(records if own is None else [own, *records])
    if len(record):
        np.save(folder / TRAINING_RECORD, record)
    return {HAS_TRAINING_RECORD: len(record) > 0}


def trained_on(parts: Sequence[ModelFiles], splits: Splits, held_out: str) -> list[Task]:
    """Return the tasks of the split `held_out` that a model or its adapter, which are `parts`, was trained on."""
    if not (records := _load(parts)):
        return []

    def holds(digest: int) -> bool:
        wanted = np.uint64(digest)
        return any(wanted in record[record.searchsorted(wanted) :][:1] for record in records)

    def is_known(task: Task, across_sets: bool) -> bool:
        return any(holds(_of_mark(mark)) for mark in marks(task, across_sets))

    tasks: Sequence[Task] = getattr(splits, held_out)
    seen = {task.task_id for task in seen_before(splits, held_out, is_known)}
    found = [
        (excerpt.task_id, digests)
        for excerpt in excerpts(tasks)
        if len(excerpt.text.split()) >= _FEWEST_WORDS
        and (digests := _of_text(excerpt.text))
        and all(map(holds, digests))
    ]
    if found:
        own = {digest for task in splits.train for text in training_texts(task) for digest in _of_text(text)}
        seen |= {task_id for task_id, digests in found if not own.issuperset(digests)}
    return [task for task in tasks if task.task_id in seen]


def _load(models: Iterable[ModelFiles]) -> list[Digests]:
    records = []
    for path in filter(None, (files.find_training_record() for files in models)):
        with explain_load_errors(f"{path}, the record of what a model was trained on"):
            records.append(np.load(path, mmap_mode="r"))
    return records


def _merged(records: Iterable[Digests]) -> Digests:
    return np.unique(np.concatenate([np.empty(0, np.uint64), *records]))


def _of_document(prompt: str | None, text: str) -> Iterator[int]:
    if prompt is not None:
        yield _of_mark(wording(prompt))
    for version in text_variants(text if prompt is None else f"{prompt}\n{text}"):
        yield from _of_text(version)


def _of_text(text: str) -> list[int]:
    lines = normalized(_BREAK.sub("\n", text)).split(b"\n")
    pieces = [piece for line in lines if (piece := b" ".join(line.split()))]
    return list(map(_digest, chain(pieces, map(b"\n".join, pairwise(pieces)))))


def _of_mark(mark: Mark) -> int:
    return _digest(ascii(mark).encode())


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())

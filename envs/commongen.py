"""CommonGen (Lin et al., 2020): write an everyday sentence that holds three to five given words."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unicodedata import normalize

from anchordlm.core.canvas import Hole
from anchordlm.core.task import TEXT, Constraint, Splits, Task
from anchordlm.envs import Count
from anchordlm.envs.sources import HubSet, convert_rows, load_rows, split_of
from anchordlm.rewards.inflections import inflections
from anchordlm.utils.digests import derive_seed
from anchordlm.utils.errors import InputError
from anchordlm.utils.files import HOLE, Row, read_text_lines

Words = tuple[str, ...]
_CONCEPTS, _SENTENCES = "src_alpha", "tgt"  # in the names of the publishers' text files


def commongen(
    data: str | None = None,
    train: Count = 2000,
    validation: Count = 200,
    opening: str = "Photo caption:",
    hole: bool = True,
) -> Splits:
    """CommonGen (Lin et al., 2020): write an everyday sentence that uses three to five given words.

    Each word becomes a constraint, such as `use lemma catch`. The tasks have no tests, so use rewards such as
    `constraints` and `anchordlm.rewards.prose:fluency`. The public dev set is our test split, and only its tasks have
    references. Training and validation tasks come from the published training set. We first take the word lists that
    describe everyday actions, since those resemble the dev set.

    Args:
        data: A copy of `allenai/common_gen`, or a folder of the publishers' `src_alpha` and `tgt` files.
        train: The number of training tasks.
        validation: The number of validation tasks.
        opening: The text before the hole.
        hole: If true, the sentence fills a hole. For `n` words, the hole has from `2n` to `3n + 2` tokens. If false,
            each task is a prompt for a chat model.
    """
    sentences: dict[str | None, dict[Words, list[str]]] = defaultdict(dict)

    def read(row: Row) -> None:
        given = sentences[row.split or "validation"].setdefault(_words(row.fields["concepts"]), [])
        if sentence := row.fields.get("target", "").strip():
            given.append(sentence)

    convert_rows(_rows(data), read, "a CommonGen record, with `concepts` and a `target` sentence")
    held_out = sentences["validation"] or sentences["test"]  # the published test set has no sentences
    drawn = _most_like_dev_first({words: texts for words, texts in sentences["train"].items() if words not in held_out})
    validation = min(validation, len(drawn) // 2)

    def task(words: Words, references: Sequence[str] = ()) -> Task:
        return Task(
            f"commongen/{'_'.join(words)}",
            f"{opening}{HOLE}." if hole else "Write one short sentence about an everyday scene.",
            reference=references[0] if references else None,
            constraints=tuple(Constraint("use", "lemma", word) for word in words),
            hole=Hole(opening, ".", (2 * len(words), 3 * len(words) + 2)) if hole else None,
            metadata={"references": list(references)} if references else {},
            language=TEXT,
        )

    return Splits(
        list(map(task, drawn[validation : validation + train])),
        list(map(task, drawn[:validation])),
        [task(words, references) for words, references in held_out.items()],
    )


def _words(concepts: Any) -> Words:
    """Return a row's words in alphabetical order, so that their order says nothing about a reference."""
    if isinstance(concepts, str):
        concepts = re.findall(r"\w+(?:['-]\w+)*", normalize("NFC", concepts))
    if not (words := tuple(sorted({word.strip().lower() for word in concepts}))):
        raise InputError("There are no concepts. Give some words, or remove the line.")
    return words


def _most_like_dev_first(sentences: Mapping[Words, Sequence[str]]) -> list[Words]:
    """Shuffle the sets of words so that any first few have the dev set's sizes and, as far as they last, its kind.

    The dev set is about everyday actions, in short words. Most of the training set is the web's alt-text, such as
    "actor at the premiere", which is in lower case.
    """

    def likeness(words: Words) -> tuple[int, int]:
        text = " ".join(sentences[words])
        verbs = {form for word in words for form, ending in inflections(word).items() if ending == "ing"}
        has_action, is_short = not verbs.isdisjoint(re.findall(r"\w+", text)), max(map(len, words)) <= 6
        return has_action + is_short + text[:1].isupper(), derive_seed(words)

    counts: Counter[int] = Counter()
    turns = {}
    for words in sorted(sentences, key=likeness, reverse=True):
        counts[len(words)] += 1
        turns[words] = counts[len(words)] / (2 if len(words) == 3 else 1)  # half of the dev set has three words
    return sorted(turns, key=turns.__getitem__)


def _rows(data: str | None) -> Iterator[Row]:
    """Yield the rows of the publishers' pairs of text files, or else of files with the hub's columns."""
    path = Path(data or "")
    files = sorted(path.glob(f"[!.]*{_CONCEPTS}*")) if data and path.is_dir() else [path]
    if not (files := [file for file in files if _CONCEPTS in file.name]):
        yield from load_rows(data, HubSet("allenai/common_gen"), ["concepts", "target"])
    for file in files:
        split, partner = split_of(file.name), file.with_name(file.name.replace(_CONCEPTS, _SENTENCES))
        if split == "test" and not partner.exists():
            continue
        concepts, targets = ("".join(read_text_lines(each)).rstrip().split("\n") for each in (file, partner))
        if len(concepts) != len(targets):
            raise InputError(
                f"{file} has {len(concepts)} lines, and {partner.name} has {len(targets)}. Line n of one must hold the "
                "words of line n of the other."
            )
        for number, (words, target) in enumerate(zip(concepts, targets, strict=True), 1):
            if words.strip() or target.strip():
                yield Row(f"{file}, line {number}", {"concepts": words, "target": target}, split=split)

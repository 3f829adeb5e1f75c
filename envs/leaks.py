"""Find held-out tasks in text that a model learns from, in time that is linear in that text."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, count
from typing import NamedTuple

from anchordlm.core.chat import Messages, as_messages
from anchordlm.core.task import Task
from anchordlm.envs.decontamination import TELLING
from anchordlm.utils.digests import digest

Words = tuple[bytes, ...]
_OPERATORS = b"+-*/=<>%^"  # each is a word, while other punctuation only parts words
_KEPT = b"abcdefghijklmnopqrstuvwxyz0123456789_\n" + _OPERATORS + bytes(range(128, 256))
_WITHOUT_PUNCTUATION = bytes(byte if byte in _KEPT else ord(" ") for byte in range(256))
_COMMENTS = re.compile(r"#[^\n]*|(\"{3}|'{3}).*?(?:\1|\Z)", re.DOTALL)
_LINES_AROUND = 3  # of a hole, on each side
_NGRAM = 4  # words by which an excerpt is looked up
_NGRAMS_TRIED = 50  # at each end of an excerpt, for the rarest
_ANSWER_WORDS = 8  # of an answer's start, which a short question must be followed by
_ANSWER_WITHIN = 30  # words after the question


class Excerpt(NamedTuple):
    """Text that gives a task away. If it has `answers` it is too short to do so, unless one of them follows it."""

    task_id: str
    text: str
    answers: tuple[str, ...] = ()


def normalized(text: str) -> bytes:
    """Return a text's words in lower case, with its line breaks, and with spaces in place of its punctuation."""
    if not text.isascii():  # each such letter becomes a word, since some scripts have no spaces
        text = re.sub(r"[^\x00-\x7f\w]", " ", unicodedata.normalize("NFKC", text).casefold())
        text = re.sub(r"[^\x00-\x7f]", r" \g<0> ", text)
    plain = text.lower().encode().translate(_WITHOUT_PUNCTUATION)
    for operator in _OPERATORS:
        plain = plain.replace(bytes([operator]), b" %c " % operator)
    return plain


def readings(text: str) -> list[str]:
    """Return the text and, if it may be Python, that text without the comments and docstrings that tasks lack."""
    if "def " in text and (bare := _COMMENTS.sub("", text)) != text:
        return [text, bare]
    return [text]


def excerpts(tasks: Sequence[Task]) -> list[Excerpt]:
    """Return the texts that give these tasks away: each one's question, and its parts that no other problem has."""
    found = [excerpt for task in tasks if (excerpt := _question(task))]
    problems, parts = defaultdict(set), []
    for task in tasks:
        problem = str(task.metadata.get("problem") or task.problem or task.statement)
        for text in _parts(task):
            problems[text].add(problem)
            parts.append(Excerpt(task.task_id, text))
    return found + [part for part in parts if len(problems[part.text]) == 1]


def _question(task: Task) -> Excerpt | None:
    """Return what a task asks. For a hole, that is the lines around it, with the reference in its place."""
    if task.hole and task.reference:
        prefix = re.sub(r"\A(#.*\n)+", "", task.hole.prefix) if task.is_code else task.hole.prefix
        before, after = prefix.split("\n")[-_LINES_AROUND - 1 :], task.hole.suffix.split("\n")[: _LINES_AROUND + 1]
        return Excerpt(task.task_id, "\n".join(before) + task.reference + "\n".join(after))
    if len(text := _asked(task.statement)) >= TELLING:
        return Excerpt(task.task_id, text)
    return Excerpt(task.task_id, text, _answers(task)) if _answers(task) else None


def _parts(task: Task) -> set[str]:
    """Return the other texts that a data set may hold in place of the question. A .txt file is read by paragraphs."""
    texts = [_asked(task.prompt), task.starter, str(task.metadata.get("description", ""))]
    texts += [solution for solution in task.solutions if not task.hole or "\n" in solution.strip()]
    if not task.hole:  # the text around a hole is shared with other holes
        texts += [max(re.split(r"\n\s*\n", text), key=len) for text in texts]
    functions = (solution for solution in task.solutions if task.is_code and not task.hole and "def " in solution)
    return {*functions, *(text for text in texts if len(text.strip()) >= TELLING)}


def _asked(prompt: str | Messages) -> str:
    """Return the user's longest message, since a chat template may stand between the messages."""
    return max((message["content"] for message in as_messages(prompt) if message["role"] == "user"), key=len)


def _answers(task: Task) -> tuple[str, ...]:
    return (*task.solutions, task.answer) if task.answer else task.solutions


def own_texts(task: Task) -> Iterator[str]:
    """Yield what a training task holds itself. Text that one holds can't give a held-out task away."""
    if question := _question(task):
        yield from (f"{question.text}\n{answer}" for answer in question.answers or [""])
    yield from _parts(task)


class LeakFinder:
    """Finds an excerpt of a held-out task among a text's words, whatever their case, spacing and punctuation."""

    def __init__(self, held_out: Sequence[Task], training: Sequence[Task]) -> None:
        self._excerpts: dict[Words, list[Excerpt]] = defaultdict(list)
        for excerpt in excerpts(held_out):
            if words := _words(excerpt.text):
                self._excerpts[words].append(excerpt)
        self._index = _index(self._excerpts)
        for text in (text for task in training for text in own_texts(task)):
            for words, _ in list(self._matches(_words(text))):
                self._excerpts.pop(words, None)
        self._prompts = _by_prompt(held_out)
        for prompt in _by_prompt(training):
            self._prompts.pop(prompt, None)

    @property
    def identity(self) -> str:
        """A digest of all that is looked for."""
        return digest([*sorted(self._excerpts), *sorted(self._prompts)])

    def find(self, text: str, prompt: str | None = None) -> str | None:
        """Return the id of a held-out task that a text, or a prompt and its response, gives away."""
        if prompt is not None:
            if task_id := self._prompts.get(_words(prompt)):
                return task_id
            text = f"{prompt}\n{text}"
        for words in map(_words, readings(text)):
            if task_id := self._prompts.get(words):
                return task_id
            for _, excerpt in self._matches(words):
                return excerpt.task_id
        return None

    def _matches(self, words: Words) -> Iterator[tuple[Words, Excerpt]]:
        for size, places in self._index.items():
            for at in compress(count(), map(places.__contains__, _ngrams(words, size))):
                for offset, length in places[words[at : at + size]]:
                    end = at - offset + length
                    for excerpt in self._excerpts.get(found := words[at - offset : end], ()):
                        if not excerpt.answers or _has_answer(words[end : end + _ANSWER_WITHIN], excerpt.answers):
                            yield found, excerpt


def _words(text: str) -> Words:
    return tuple(normalized(text).split())


def _ngrams(words: Words, size: int) -> Iterator[Words]:
    return zip(*(words[start:] for start in range(size)), strict=False)


def _by_prompt(tasks: Iterable[Task]) -> dict[Words, str]:
    """A data set's own prompt is a task's if they are equal, however short they are."""
    prompts = ((task, prompt) for task in tasks for prompt in (task.prompt, task.statement))
    return {words: task.task_id for task, prompt in prompts if (words := _words(_asked(prompt)))}


def _index(patterns: Iterable[Words]) -> dict[int, dict[Words, set[tuple[int, int]]]]:
    """Index each pattern by its rarest n-gram, so that tasks from one template don't all have to be compared.

    Returns, by the n-gram's size and the n-gram, its offset in each such pattern and that pattern's length.
    """
    candidates = {}
    for words in patterns:
        starts = range(max(1, len(words) - _NGRAM + 1))
        candidates[words] = {words[at : at + _NGRAM]: at for at in (*starts[:_NGRAMS_TRIED], *starts[-_NGRAMS_TRIED:])}
    counts = Counter(ngram for ngrams in candidates.values() for ngram in ngrams)
    index: dict[int, dict[Words, set[tuple[int, int]]]] = defaultdict(dict)
    for words, ngrams in candidates.items():
        rarest = min(ngrams, key=counts.__getitem__)
        index[len(rarest)].setdefault(rarest, set()).add((ngrams[rarest], len(words)))
    return index


def _has_answer(following: Words, answers: Iterable[str]) -> bool:
    starts = (_words(answer)[:_ANSWER_WORDS] for answer in answers)
    return any(start in _ngrams(following, len(start)) for start in starts)

"""Keep held-out problems out of what a model learns from, whether that is other tasks or plain text."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import compress, count
from typing import NamedTuple

from anchordlm.core.chat import Messages, as_messages, as_text
from anchordlm.core.task import Splits, Task
from anchordlm.envs.loading import EnvSettings, load_env
from anchordlm.utils.digests import digest
from anchordlm.utils.errors import InputError, errors_at
from anchordlm.utils.logging import log

# Two tasks with a mark in common are one problem. A mark is a label, such as "wording" or "reference", and its text.
Mark = tuple[str, str]
_DISTINCTIVE = 40  # characters; a shorter description or reference may be shared by chance


def load_splits(
    env: EnvSettings, other: EnvSettings | None = None, overlap: str = "refuse", reported: str = "test"
) -> Splits:
    """Load an env's tasks, and check that no test task is learned from. The env `other` may supply the test split.

    `overlap` is refuse, drop or keep. It also applies to the validation split, if that is the one `reported` on.
    """
    splits = load_env(**env.model_dump())
    with errors_at("evaluation.env"):
        test = load_env(**other.model_dump()).test if other else splits.test
    leaks = {name: overlapping(getattr(splits, name), test, bool(other)) for name in ("train", "validation")}
    if causes := [_describe_overlap(name, leaked) for name, leaked in leaks.items() if leaked]:
        report_overlap(overlap, "Test tasks would be learned from", "; ".join(causes))
    if reported == "validation" and (leaked := overlapping(splits.train, splits.validation, across_sets=False)):
        report_overlap(overlap, "Validation tasks would be learned from", _describe_overlap("train", leaked, reported))
        leaks["train"] |= leaked
    parts = {
        name: [task for task in getattr(splits, name) if overlap == "keep" or task.task_id not in leaked]
        for name, leaked in leaks.items()
    }
    if not other:
        return replace(splits, **parts)
    taken = {task.task_id for task in test}  # two sets may number their tasks alike
    train, validation = (
        [replace(task, task_id=f"{name}/{task.task_id}") if task.task_id in taken else task for task in tasks]
        for name, tasks in parts.items()
    )
    return Splits(train, validation, test)


def report_overlap(overlap: str, fault: str, cause: str) -> None:
    """Raise or warn, as `evaluation.overlap` says."""
    if overlap == "refuse":
        raise InputError(f"{fault}: {cause}. Set evaluation.overlap=drop to leave those out.")
    log.warning("%s: %s.", "Left out" if overlap == "drop" else "Kept", cause)


def overlapping(tasks: Sequence[Task], held_out: Sequence[Task], across_sets: bool) -> dict[str, tuple[str, str]]:
    """Map the id of each task that repeats a held-out one to what they share and that one's id."""
    known = {mark: task.task_id for task in held_out for mark in marks(task, across_sets)}
    matches = ((task, next((mark for mark in marks(task, across_sets) if mark in known), None)) for task in tasks)
    return {task.task_id: (mark[0], known[mark]) for task, mark in matches if mark}


def marks(task: Task, across_sets: bool) -> Iterator[Mark]:
    """Yield a task's marks, which are what it has in common with any other task that is the same problem.

    One prompt with other constraints is another task, unless it has the same reference or final answer. Two sets word
    their prompts differently, so between them a description or a reference is enough.
    """
    if "problem" in task.metadata:
        yield "problem", str(task.metadata["problem"])
    prompt = bare_prompt(task)
    # A hole in code states its constraints in its own text.
    rules = set() if task.hole and task.is_code else {constraint.sentence for constraint in task.constraints}
    yield wording(" ".join([prompt, *sorted(rules)]))
    for answer in filter(None, (task.reference, task.answer)):
        yield "prompt and answer", _plain(f"{prompt if task.draft is None else as_text(task.prompt)} {answer}")
    if across_sets and not rules:
        yield "prompt", _plain(prompt)
    if across_sets:
        description = task.metadata.get("description", task.draft and as_text(task.prompt))
        for name, text in (("wording", description), ("reference", task.hole or task.reference)):
            if isinstance(text, str) and len(_plain(text)) >= _DISTINCTIVE:
                yield name, _plain(text)


def main_mark(task: Task) -> Mark:
    """Return the one mark that best identifies a task within its own set."""
    return next(marks(task, across_sets=False))


def bare_prompt(task: Task) -> str:
    """Return a task's prompt, or the text around its hole, without its constraints.

    Tasks with drafts may all have one prompt, such as "Fix this.", so any description and the tests are added.
    """
    if task.draft is not None:
        return "\n".join(
            [as_text(task.prompt), str(task.metadata.get("description", "")), *(task.tests or [task.draft])]
        )
    return task.hole.prefix + task.hole.suffix if task.hole else as_text(task.prompt)


def wording(text: str) -> Mark:
    """Return the mark of a prompt's wording, whatever its case and spacing."""
    return "wording", _plain(text)


def marks_to_store(tasks: Iterable[Task]) -> Iterator[Mark]:
    """Yield the marks that a trained model keeps. A bare number is left out, since any other set may have it too.

    A prompt is also kept without its constraints, since another set may ask it with none.
    """
    for task in tasks:
        found = [*marks(task, across_sets=True), ("prompt", _plain(bare_prompt(task)))]
        yield from (mark for mark in found if not mark[1].isdecimal())


def seen_before(splits: Splits, held_out: str, is_known: Callable[[Task, bool], bool]) -> list[Task]:
    """Return the tasks of a split that a model has learned from. `is_known` is given a task and `across_sets`."""
    # A model that knows most of the training split has learned from this very set, and not from another like it.
    is_its_own_set = sum(is_known(task, False) for task in splits.train) > len(splits.train) / 2
    return [task for task in getattr(splits, held_out) if is_known(task, not is_its_own_set)]


def report_learned(tasks: Sequence[Task], held_out: str, overlap: str, model: str, env: str) -> set[str]:
    """Raise or warn of held-out tasks that a model has learned from. Return their ids if `overlap` drops them."""
    if tasks:
        cause = f"{model} has learned from {len(tasks)} {held_out} tasks of {env}, such as {tasks[0].task_id}"
        report_overlap(overlap, "Held-out tasks are no longer unseen", cause)
    return {task.task_id for task in tasks if overlap == "drop"}


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _describe_overlap(split: str, leaked: dict[str, tuple[str, str]], held_out: str = "test") -> str:
    shared = [what for what, _ in leaked.values()]
    counts = " and ".join(
        f"{shared.count(what)} {split} tasks have a {held_out} task's {what}" for what in dict.fromkeys(shared)
    )
    first, (_, twin) = next(iter(leaked.items()))
    return f"{counts} ({first} is {twin})".replace(f"have a {held_out} task's problem", f"are {held_out} problems")


# Held-out tasks in plain text

Words = tuple[bytes, ...]
_OPERATORS = b"+-*/=<>%^"  # each is a word, while other punctuation only separates words
_KEPT = b"abcdefghijklmnopqrstuvwxyz0123456789_\n" + _OPERATORS + bytes(range(128, 256))
_WITHOUT_PUNCTUATION = bytes(byte if byte in _KEPT else ord(" ") for byte in range(256))
_COMMENTS = re.compile(r"#[^\n]*|(\"{3}|'{3}).*?(?:\1|\Z)", re.DOTALL)
_LINES_AROUND = 3  # of a hole, on each side
_NGRAM = 4  # words by which an excerpt is looked up
_NGRAMS_TRIED = 50  # at each end of an excerpt, for the rarest
_ANSWER_WORDS = 8  # of an answer's start, which a short question must be followed by
_ANSWER_WITHIN = 30  # words after the question


class Excerpt(NamedTuple):
    """Text that gives a task away. One with `answers` is so short that it counts only if an answer follows it."""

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


def text_variants(text: str) -> list[str]:
    """Return the text and, if it may be Python, a copy without comments and docstrings, which tasks often lack."""
    if "def " in text and (bare := _COMMENTS.sub("", text)) != text:
        return [text, bare]
    return [text]


def excerpts(tasks: Sequence[Task]) -> list[Excerpt]:
    """Return the texts that give these tasks away: each one's question, and its parts that no other problem has."""
    found = [excerpt for task in tasks if (excerpt := _question(task))]
    problems, parts = defaultdict(set), []
    for task in tasks:
        problem = str(task.metadata.get("problem") or task.problem or task.statement)
        for text in _other_texts(task):
            problems[text].add(problem)
            parts.append(Excerpt(task.task_id, text))
    return found + [part for part in parts if len(problems[part.text]) == 1]


def _question(task: Task) -> Excerpt | None:
    """Return what a task asks. For a hole, that is the lines around it, with the reference in its place."""
    if task.hole and task.reference:
        prefix = re.sub(r"\A(#.*\n)+", "", task.hole.prefix) if task.is_code else task.hole.prefix
        before, after = prefix.split("\n")[-_LINES_AROUND - 1 :], task.hole.suffix.split("\n")[: _LINES_AROUND + 1]
        return Excerpt(task.task_id, "\n".join(before) + task.reference + "\n".join(after))
    if task.draft:
        return Excerpt(task.task_id, task.draft)
    if len(text := _user_text(task.statement)) >= _DISTINCTIVE:
        return Excerpt(task.task_id, text)
    return Excerpt(task.task_id, text, _answers(task)) if _answers(task) else None


def _other_texts(task: Task) -> set[str]:
    """Return the other texts that a data set may hold in place of the question. A .txt file is read by paragraphs."""
    texts = [_user_text(task.prompt), task.starter, str(task.metadata.get("description", ""))]
    texts += [solution for solution in task.solutions if not task.hole or "\n" in solution.strip()]
    if not task.hole:  # the text around a hole is shared with other holes
        texts += [max(re.split(r"\n\s*\n", text), key=len) for text in texts]
    functions = (solution for solution in task.solutions if task.is_code and not task.hole and "def " in solution)
    return {*functions, *(text for text in texts if len(text.strip()) >= _DISTINCTIVE)}


def _user_text(prompt: str | Messages) -> str:
    """Return the user's longest message, since a chat template may stand between the messages."""
    return max((message["content"] for message in as_messages(prompt) if message["role"] == "user"), key=len)


def _answers(task: Task) -> tuple[str, ...]:
    return (*task.solutions, task.answer) if task.answer else task.solutions


def training_texts(task: Task) -> Iterator[str]:
    """Yield the texts of a training task. An excerpt that also occurs in one of them is no sign of a leak."""
    if question := _question(task):
        yield from (f"{question.text}\n{answer}" for answer in question.answers or [""])
    yield from _other_texts(task)


class LeakFinder:
    """Finds excerpts of held-out tasks in a text, whatever its case, spacing and punctuation, in linear time."""

    def __init__(self, held_out: Sequence[Task], training: Sequence[Task]) -> None:
        self._excerpts: dict[Words, list[Excerpt]] = defaultdict(list)
        for excerpt in excerpts(held_out):
            if words := _words(excerpt.text):
                self._excerpts[words].append(excerpt)
        self._index = _index(self._excerpts)
        for text in (text for task in training for text in training_texts(task)):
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
        for words in map(_words, text_variants(text)):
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
                    found = words[at - offset : end]
                    for excerpt in self._excerpts.get(found, ()):
                        if not excerpt.answers or _has_answer(words[end : end + _ANSWER_WITHIN], excerpt.answers):
                            yield found, excerpt


def _words(text: str) -> Words:
    return tuple(normalized(text).split())


def _ngrams(words: Words, size: int) -> Iterator[Words]:
    return zip(*(words[start:] for start in range(size)), strict=False)


def _by_prompt(tasks: Iterable[Task]) -> dict[Words, str]:
    """Map each prompt's words to its task's id. A whole prompt that is equal is a leak, however short it is."""
    prompts = ((task, prompt) for task in tasks if not task.draft for prompt in (task.prompt, task.statement))
    return {words: task.task_id for task, prompt in prompts if (words := _words(_user_text(prompt)))}


def _index(patterns: Iterable[Words]) -> dict[int, dict[Words, set[tuple[int, int]]]]:
    """Index each pattern by its rarest n-gram, so that tasks from one template don't all have to be compared.

    `index[len(ngram)][ngram]` holds the n-gram's offset in each of its patterns, and that pattern's length.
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

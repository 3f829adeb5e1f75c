"""Read the documents of `finetune.data` lazily, from a file, a folder or the hub."""

import gzip
import hashlib
import sys
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import datasets

from anchordlm import anchortree
from anchordlm.core.chat import Chat, Messages, as_text
from anchordlm.core.task import LANGUAGES, Splits
from anchordlm.envs.decontamination import LeakFinder, report_overlap
from anchordlm.envs.sources import is_hub_id, split_of
from anchordlm.training.settings import Data
from anchordlm.utils import files
from anchordlm.utils.digests import derive_seed
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log

STREAM_ABOVE = 2**30  # bytes
_ONE_IN = 50  # a missing held-out split takes one training document in this many
# The characters of a stream that are searched for held-out tasks before training. The rest is searched as it is read.
_SEARCHED_AHEAD = 2 * STREAM_ABOVE
_SEARCHED_AHEAD_ON_HUB = 20_000_000
_MOST_MEASURED = 100_000  # held-out documents whose copies are looked for; measures read fewer
_SHORTEST_COPY = 200  # characters; a shorter text, such as a heading, may be in two splits by chance
_FIELDS = {
    "text": ("text", "content", "code"),
    "prompt": ("prompt", "instruction", "question"),
    "input": ("input",),
    "response": ("response", "completion", "output", "answer"),
    "system": ("system", "system_prompt"),
    "messages": ("messages",),
}
_LEAK = "Held-out tasks would be learned from"
_SUFFIXES = {*files.SUFFIXES, *anchortree.SUFFIXES, ".txt"}


class Document(NamedTuple):
    text: str
    language: str
    prompt: str | None = None  # with one, `text` is its response
    history: tuple[dict[str, str], ...] = ()  # the messages of a chat that come before `prompt`

    @property
    def asked(self) -> str | Messages:
        """The prompt, with any messages before it."""
        return Chat([*self.history, {"role": "user", "content": self.prompt}]) if self.history else self.prompt or ""


@dataclass(frozen=True)
class _Hub:
    name: str
    config: str | None
    split: str
    commit: str | None
    size: int | None = field(repr=False)  # not always known before the first download


Source = Path | _Hub


class Corpus:
    """The documents of each split.

    A held-out split that the data lacks is cut from the training documents by a hash of their text, so that copies of
    a document land in the same split.
    """

    def __init__(self, settings: Data) -> None:
        self.settings = settings
        self._finder: LeakFinder | None = None  # set while training documents may still hold held-out tasks
        self._overlap = "refuse"
        self.measured: set[int] = set()  # the keys of held-out documents that training must not see again
        self._left_out: str | None = None  # identifies the tasks for which documents are dropped
        if settings.language:
            anchortree.check_language(settings.language)
        self.sources = _locate(settings.train, "train", settings.config)
        for split in ("validation", "test"):
            if name := getattr(settings, split):
                self.sources[split] = _locate(name, split, settings.config)[split]
        if shared := set(self.sources["train"]) & {*self.sources.get("validation", ()), *self.sources.get("test", ())}:
            self.sources["train"] = [source for source in self.sources["train"] if source not in shared]
            if not self.sources["train"]:
                raise InputError("finetune.data holds out all that it trains on. Name other data for train.")

    @cached_property
    def streams(self) -> bool:
        if self.settings.stream is not None:
            return self.settings.stream
        sizes = [source.stat().st_size if isinstance(source, Path) else source.size for source in self.sources["train"]]
        return None in sizes or sum(filter(None, sizes)) > STREAM_ABOVE

    @cached_property
    def identity(self) -> str:
        """A digest that changes when the data does, and not when it moves. For a stream it covers only the size."""

        def mark(source: Source) -> object:
            if isinstance(source, _Hub):
                return source
            if self.streams:
                return files.suffix(source), source.stat().st_size
            with source.open("rb") as file:
                return files.suffix(source), hashlib.file_digest(file, "sha256").hexdigest()

        marks = {split: list(map(mark, sources)) for split, sources in sorted(self.sources.items())}
        return hashlib.sha256((ascii(marks) + (self._left_out or "")).encode()).hexdigest()

    def hold_out(self, splits: Splits, overlap: str) -> None:
        """Refuse, drop or keep the training documents that hold a validation or test task, as `overlap` says."""
        finder = LeakFinder([*splits.validation, *splits.test], splits.train)
        is_on_hub = isinstance(self.sources["train"][0], _Hub)
        room = sys.maxsize  # the characters that may still be searched
        if self.streams:
            room = _SEARCHED_AHEAD_ON_HUB if is_on_hub else _SEARCHED_AHEAD
        count, cause = 0, ""
        for document in self._split("train"):
            if leak := _leak(finder, document):
                count, cause = count + 1, cause or leak
            room -= len(document.text)
            if room < 0 or (count and overlap == "refuse"):
                break
        if count:
            report_overlap(overlap, _LEAK, cause if overlap == "refuse" else f"{count:,} in all; {cause}")
        if overlap != "keep" and (count or room < 0):
            self._finder, self._overlap, self._left_out = finder, overlap, finder.identity if count else None

    def keep_apart(self, split: str) -> None:
        """Leave out of training each copy of a document in a held-out split that has files of its own."""
        if split in self.sources:
            self.measured = set(filter(None, map(_key, islice(self._split(split), _MOST_MEASURED))))

    def documents(self, split: str) -> Iterator[Document]:
        """Yield a split's documents, without the training ones that `hold_out` or `keep_apart` left out."""
        if split != "train":
            yield from self._split(split)
            return
        for document in self._split(split):
            if self.measured and _key(document) in self.measured:
                continue
            leak = _leak(self._finder, document) if self._finder else None
            if not leak:
                yield document
            elif self._overlap == "refuse":
                report_overlap(self._overlap, _LEAK, leak)

    def _split(self, split: str) -> Iterator[Document]:
        missing = {share: name for share, name in enumerate(("validation", "test")) if name not in self.sources}
        is_cut = split == "train" or split not in self.sources
        for source in self.sources["train" if is_cut else split]:
            for document in self._read(source):
                share = derive_seed(document.prompt or document.text) % _ONE_IN
                if document.text.strip() and (not is_cut or missing.get(share, "train") == split):
                    yield document

    def _read(self, source: Source) -> Iterator[Document]:
        language = self.settings.language or anchortree.MARKDOWN
        if isinstance(source, _Hub):
            records = _from_hub(source, self.streams)
        elif files.suffix(source) in files.SUFFIXES:
            names = [*self.settings.fields.values(), *(name for names in _FIELDS.values() for name in names)]
            records = files.read_rows(str(source), names, sys.maxsize - 1)
        else:
            yield from _plain(source, anchortree.SUFFIXES.get(files.suffix(source)), language)
            return
        has_read = False
        for row in records:
            if document := _document(row.fields, self.settings.fields, language, row.where):
                has_read = True
                yield document
            elif not has_read:  # after a good record, this is only an empty cell
                raise InputError(
                    f"{row.where} has no text, and no prompt with a response, but "
                    f"{', '.join(row.fields) or 'nothing'}. Name the right ones, as in "
                    "finetune.data.fields={prompt: question, response: solution}."
                )


def _key(document: Document) -> int | None:
    """Return a digest that a document shares with its copies, or None if it is too short to tell."""
    if document.prompt is None and len(document.text) < _SHORTEST_COPY:
        return None
    return derive_seed(*(as_text(document.asked) or document.text).split())


def _leak(finder: LeakFinder, document: Document) -> str | None:
    """Return a phrase that names the held-out task in a document, or None if it holds none."""
    task_id = finder.find(document.text, document.prompt)
    if not task_id and document.history:
        turns = (finder.find(reply["content"], turn["content"]) for turn, reply in pairwise(document.history))
        task_id = next(filter(None, turns), None) or finder.find(as_text(document.asked))
    if not task_id:
        return None
    return f"the document of finetune.data that begins {(document.prompt or document.text)[:60]!r} holds task {task_id}"


def _locate(name: str, split: str, config: str | None) -> dict[str, list[Source]]:
    """Return the sources of each split in `name`. Those that aren't named for a split belong to `split`."""
    path = Path(name)
    if is_hub_id(name) and files.suffix(path) not in _SUFFIXES:
        found: Sequence[tuple[str | None, Source]] = _on_hub(name, config)
    elif path.is_dir():
        found = _in_folder(path)
        counts = Counter(own_split or split for own_split, _ in found)
        log.info("Files in %s: %s.", name, ", ".join(f"{count} {key}" for key, count in counts.items()) or 0)
    elif path.exists():
        found = [(None, path)] if files.suffix(path) in _SUFFIXES else []
    else:
        raise InputError(f"There is no file or folder {name}.")
    by_split: dict[str, list[Source]] = {}
    for own_split, source in found:
        by_split.setdefault(own_split or "", []).append(source)
    unnamed = by_split.pop("", [])
    if unnamed and split in by_split:
        others = ", ".join(source.split if isinstance(source, _Hub) else source.name for source in unnamed)
        log.warning("%s has %s data by name, so these parts are not read: %.500s.", name, split, others)
    if not by_split.setdefault(split, unnamed):
        raise InputError(f"{name} has no {split} data. Files must end in one of {', '.join(sorted(_SUFFIXES))}.")
    return by_split


def _on_hub(name: str, config: str | None) -> list[tuple[str | None, _Hub]]:
    """Return each part of a data set on the hub, after the split that its name stands for."""
    try:
        builder = datasets.load_dataset_builder(name, config)
        sizes = {part: info.num_bytes for part, info in (builder.info.splits or {}).items()}
        parts = sizes or datasets.get_dataset_split_names(name, config)
        return [(split_of(part), _Hub(name, config, part, builder.hash, sizes.get(part))) for part in parts]
    except Exception as error:  # the hub's clients raise many kinds, with no common base
        raise InputError(f"There is no file {name}, and the hub can't give it: {error!r:.300}") from error


def _in_folder(folder: Path) -> list[tuple[str | None, Path]]:
    """Return each readable file that isn't hidden, after the split that it is named for.

    Data files are split by the words in their paths. In a project only the source files are read. Those are split only
    by top-level folders with a train among them, since test_parser.py is code like any other.
    """
    found = (path for path in sorted(folder.rglob("*")) if files.suffix(path) in _SUFFIXES and path.is_file())
    relative = (path.relative_to(folder) for path in found)
    paths = [path for path in relative if not any(part.startswith(".") for part in path.parts)]
    code = {path for path in paths if anchortree.SUFFIXES.get(files.suffix(path)) in LANGUAGES}
    data = [path for path in paths if path not in code]
    if not code or any(len(path.parts) == 1 and split_of(path.name) == "train" for path in data):
        return [(split_of(path.parts[0]) or split_of(str(path)), folder / path) for path in data]
    by_top_folder = {path: split_of(path.parts[0]) for path in paths if len(path.parts) > 1}
    if "train" not in by_top_folder.values():
        by_top_folder = {}
    return [(by_top_folder.get(path), folder / path) for path in paths if path in code or by_top_folder.get(path)]


def _from_hub(hub: _Hub, streams: bool) -> Iterator[files.Row]:
    try:
        records = datasets.load_dataset(hub.name, hub.config, split=hub.split, streaming=streams)
        for number, record in enumerate(records, 1):
            fields = {key.lower(): value for key, value in record.items()}
            yield files.Row(f"{hub.name}, {hub.split} row {number}", fields, record)
    except Exception as error:  # the hub's clients raise many kinds, with no common base
        raise InputError(
            f"Reading {hub.name} from the hub failed: {error!r:.300}. The same command resumes."
        ) from error


def _plain(path: Path, own_language: str | None, language: str) -> Iterator[Document]:
    """Yield a source file as one document, and a text file as one for each paragraph."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            if own_language or language != anchortree.MARKDOWN:
                while text := file.read(anchortree.MAX_CHARACTERS):
                    yield Document(text, own_language or language)
                return
            lines = iter(lambda: file.readline(anchortree.MAX_CHARACTERS), "")
            for _, paragraph in groupby(lines, lambda line: not line.strip()):
                yield from (Document(text, language) for text in _joined(paragraph))
    except UnicodeDecodeError:
        raise InputError(f"{path} isn't UTF-8 text. Save it as UTF-8, or move it away.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Can't read {path}: {error}.") from None


def _joined(lines: Iterator[str]) -> Iterator[str]:
    """Join lines into texts of a bounded size, so that a file with no blank line isn't held whole."""
    kept, size = [], 0
    for line in lines:
        kept.append(line)
        if (size := size + len(line)) > 100_000:
            yield "".join(kept)
            kept, size = [], 0
    yield "".join(kept)


def _document(record: files.Record, named: Mapping[Any, str], language: str, where: str) -> Document | None:
    """Make a document of a record, or None if it has no usable fields. `named` is finetune.data.fields."""

    def read(role: str) -> str | None:
        names = {named[role].strip().lower(), files.plain_name(named[role])} if role in named else _FIELDS[role]
        if len(present := [name for name in names if record.get(name) is not None]) > 1:
            raise InputError(f"{where} has {' and '.join(present)}. Say which is the {role}, in finetune.data.fields.")
        if not isinstance(value := record[present[0]] if present else None, str | int | float | None):
            raise InputError(f"{where}: the {role} must be a string, not a {type(value).__name__}.")
        return None if value is None else str(value).encode(errors="replace").decode()

    if "text" not in named and (prompt := read("prompt")) is not None and (response := read("response")) is not None:
        more = None if "prompt" in named else read("input")  # Alpaca's layout
        history = ({"role": "system", "content": system},) if (system := read("system")) else ()
        return Document(response, language, f"{prompt}\n\n{more}" if more else prompt, history)
    if ("text" in named or not named) and (text := read("text")) is not None:
        return Document(text, language)
    if not named and isinstance(messages := record.get("messages"), list) and messages:
        system = read("system")
        return _from_chat([{"role": "system", "content": system}, *messages] if system else messages, language, where)
    return None


def _from_chat(messages: list[Any], language: str, where: str) -> Document:
    """Make a document whose response is a chat's last message."""
    try:
        chat = Chat(messages)
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    if [message["role"] for message in chat[-2:]] != ["user", "assistant"]:
        raise InputError(f"{where}: a chat must end with a message from the user and the assistant's reply.")
    *history, prompt, response = chat
    return Document(response["content"], language, prompt["content"], tuple(history))

"""Raw text and code, or prompts and responses: from a file, a folder or the hub, read as they are needed."""

import gzip
import hashlib
import sys
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import datasets

from anchordlm.anchortree import syntax
from anchordlm.core.chat import Chat, Messages, as_text
from anchordlm.core.task import LANGUAGES, Splits
from anchordlm.envs.decontamination import report_overlap
from anchordlm.envs.leaks import LeakFinder
from anchordlm.envs.sources import is_hub_id, split_of
from anchordlm.training.settings import Data
from anchordlm.utils import files
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log
from anchordlm.utils.seeds import derive_seed

STREAM_ABOVE = 2**30  # bytes
_ONE_IN = 50  # the documents that stand in for a missing held-out split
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
_SUFFIXES = {*files.SUFFIXES, *syntax.SUFFIXES, ".txt"}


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
    """A held-out split that the data lacks is cut from the training documents by their text, so twins stay together."""

    def __init__(self, settings: Data) -> None:
        self.settings = settings
        self._finder: LeakFinder | None = None  # set while training documents may still hold held-out tasks
        self._overlap = "refuse"
        self.measured: set[int] = set()  # the keys of held-out documents that training must not see again
        self._left_out: str | None = None  # identifies the tasks for which documents are dropped
        if settings.language:
            syntax.check_language(settings.language)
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
        """Changes when the data does, and not when it moves. Of a stream, only the size counts."""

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
        room = (_SEARCHED_AHEAD_ON_HUB if is_on_hub else _SEARCHED_AHEAD) if self.streams else sys.maxsize
        count, cause = 0, ""
        for document in self._split("train"):
            if leak := _leak(finder, document):
                count, cause = count + 1, cause or leak
            if (room := room - len(document.text)) < 0 or (count and overlap == "refuse"):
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
        for document in self._split(split):
            if self.measured and split == "train" and _key(document) in self.measured:
                continue
            if not (self._finder and split == "train" and (leak := _leak(self._finder, document))):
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
        language = self.settings.language or syntax.MARKDOWN
        if isinstance(source, _Hub):
            records = _from_hub(source, self.streams)
        elif files.suffix(source) in files.SUFFIXES:
            names = [*self.settings.fields.values(), *(name for names in _FIELDS.values() for name in names)]
            records = files.read_rows(str(source), names, sys.maxsize - 1)
        else:
            yield from _plain(source, syntax.SUFFIXES.get(files.suffix(source)), language)
            return
        has_read = False
        for where, record, _ in records:
            if document := _document(record, self.settings.fields, language, where):
                has_read = True
                yield document
            elif not has_read:  # later, it is only an empty cell
                raise InputError(
                    f"{where} has no text, and no prompt with a response, but {', '.join(record) or 'nothing'}. "
                    "Name the right ones, as in finetune.data.fields={prompt: question, response: solution}."
                )


def _key(document: Document) -> int | None:
    """Return a digest that a document shares with its copies, or None if it is too short to tell."""
    if document.prompt is None and len(document.text) < _SHORTEST_COPY:
        return None
    return derive_seed(*(as_text(document.asked) or document.text).split())


def _leak(finder: LeakFinder, document: Document) -> str | None:
    """Say which held-out task a document holds, if it holds one."""
    task_id = finder.find(document.text, document.prompt)
    if not task_id and document.history:
        turns = (finder.find(reply["content"], turn["content"]) for turn, reply in pairwise(document.history))
        task_id = next(filter(None, turns), None) or finder.find(as_text(document.asked))
    if not task_id:
        return None
    return f"the document of finetune.data that begins {(document.prompt or document.text)[:60]!r} holds task {task_id}"


def _locate(name: str, split: str, config: str | None) -> dict[str, list[Source]]:
    """By split. A file belongs to `split`, and so does all in a folder that isn't named for another."""
    path = Path(name)
    by_split: dict[str | None, list[Source]] = {}
    if is_hub_id(name) and files.suffix(path) not in _SUFFIXES:
        try:
            builder = datasets.load_dataset_builder(name, config)
            sizes = builder.info.splits or {}
            for each in sizes or datasets.get_dataset_split_names(name, config):
                size = sizes[each].num_bytes if sizes else None
                by_split.setdefault(split_of(each), []).append(_Hub(name, config, each, builder.hash, size))
        except Exception as error:  # the hub's clients raise many kinds, with no common base
            raise InputError(f"There is no file {name}, and the hub can't give it: {error!r:.300}") from error
    elif path.is_dir():
        for own_split, file in _in_folder(path):
            by_split.setdefault(own_split, []).append(file)
        log.info(
            "Files in %s: %s.", name, ", ".join(f"{len(each)} {key or split}" for key, each in by_split.items()) or 0
        )
    elif not path.exists():
        raise InputError(f"There is no file or folder {name}.")
    elif files.suffix(path) in _SUFFIXES:
        by_split[None] = [path]
    if not (wanted := by_split.get(split) or by_split.get(None)):
        raise InputError(f"{name} has no {split} data. Files must end in one of {', '.join(sorted(_SUFFIXES))}.")
    if by_split.get(split) and by_split.get(None):
        others = [source.split if isinstance(source, _Hub) else source.name for source in by_split[None]]
        log.warning("%s has %s data by name, so these parts are not read: %.500s.", name, split, ", ".join(others))
    return {**{key: sources for key, sources in by_split.items() if key}, split: wanted}


def _in_folder(folder: Path) -> Iterator[tuple[str | None, Path]]:
    """Data files are split by the words in their paths. Of a project, only the source files are read.

    Those are split only by top-level folders with a train among them, since test_parser.py is code like any other.
    """
    paths = [
        path.relative_to(folder)
        for path in sorted(folder.rglob("*"))
        if files.suffix(path) in _SUFFIXES and path.is_file()
    ]
    paths = [path for path in paths if not any(part.startswith(".") for part in path.parts)]
    code = {path for path in paths if syntax.SUFFIXES.get(files.suffix(path)) in LANGUAGES}
    tops = {path: split_of(path.parts[0]) if len(path.parts) > 1 or path not in code else None for path in paths}
    if not code or any(split == "train" and path not in code and len(path.parts) == 1 for path, split in tops.items()):
        yield from ((tops[path] or split_of(str(path)), folder / path) for path in paths if path not in code)
    else:
        is_split = "train" in tops.values()
        chosen = (path for path in paths if path in code or (is_split and tops[path] and len(path.parts) > 1))
        yield from ((tops[path] if is_split else None, folder / path) for path in chosen)


def _from_hub(hub: _Hub, streams: bool) -> Iterator[files.Row]:
    try:
        records = datasets.load_dataset(hub.name, hub.config, split=hub.split, streaming=streams)
        for number, record in enumerate(records, 1):
            fields = {key.lower(): value for key, value in record.items()}
            yield files.Row(f"{hub.name}, {hub.split} row {number}", fields, record)
    except Exception as error:  # as above
        raise InputError(
            f"Reading {hub.name} from the hub failed: {error!r:.300}. The same command resumes."
        ) from error


def _plain(path: Path, own_language: str | None, language: str) -> Iterator[Document]:
    """A source file is one document. In a text file, blank lines part them."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
            if own_language or language != syntax.MARKDOWN:
                while text := file.read(syntax.MAX_CHARACTERS):
                    yield Document(text, own_language or language)
                return
            lines = iter(lambda: file.readline(syntax.MAX_CHARACTERS), "")
            for _, paragraph in groupby(lines, lambda line: not line.strip()):
                yield from (Document(text, language) for text in _joined(paragraph))
    except UnicodeDecodeError:
        raise InputError(f"{path} isn't UTF-8 text. Save it as UTF-8, or move it away.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Can't read {path}: {error}.") from None


def _joined(lines: Iterator[str]) -> Iterator[str]:
    """A file with no blank line is still not held whole."""
    kept, size = [], 0
    for line in lines:
        kept.append(line)
        if (size := size + len(line)) > 100_000:
            yield "".join(kept)
            kept, size = [], 0
    yield "".join(kept)


def _document(record: files.Record, named: Mapping[Any, str], language: str, where: str) -> Document | None:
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

"""Raw text and code, or prompts and responses: from a file, a folder or the hub, read as they are needed."""

import gzip
import hashlib
import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import datasets

from anchordlm.anchortree import syntax
from anchordlm.envs import files
from anchordlm.envs.sources import is_hub_id, split_of
from anchordlm.errors import InputError
from anchordlm.progress import log
from anchordlm.recipes.schema import Data
from anchordlm.seeds import derive_seed

STREAM_ABOVE = 2**30  # bytes
_ONE_IN = 50  # the documents that stand in for a missing held-out split
_FIELDS = {
    "text": ("text", "content", "code"),
    "prompt": ("prompt", "instruction", "question"),
    "response": ("response", "completion", "output", "answer"),
}
_SUFFIXES = {*files.SUFFIXES, *syntax.SUFFIXES, ".txt"}


class Document(NamedTuple):
    text: str
    language: str
    prompt: str | None = None  # with one, `text` is its response


@dataclass(frozen=True)
class _Hub:
    name: str
    config: str | None
    split: str
    size: int | None


Source = Path | _Hub


class Corpus:
    """A held-out split that the data lacks is cut from the training documents by their text, so twins stay together."""

    def __init__(self, settings: Data) -> None:
        self.settings = settings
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
        sizes = [each.stat().st_size if isinstance(each, Path) else each.size for each in self.sources["train"]]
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
        return hashlib.sha256(ascii(marks).encode()).hexdigest()

    def documents(self, split: str) -> Iterator[Document]:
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
            records = files.read_records(str(source), names, sys.maxsize - 1)
        else:
            yield from _plain(source, syntax.SUFFIXES.get(files.suffix(source)), language)
            return
        for where, record in records:
            yield _document(where, record, self.settings.fields, language)


def _locate(name: str, split: str, config: str | None) -> dict[str, list[Source]]:
    """By split. A file belongs to `split`, and so does all in a folder that isn't named for another."""
    path = Path(name)
    found: dict[str | None, list[Source]] = {}
    if is_hub_id(name) and files.suffix(path) not in _SUFFIXES:
        try:
            sizes = datasets.load_dataset_builder(name, config).info.splits or {}
            for each in sizes or datasets.get_dataset_split_names(name, config):
                size = sizes[each].num_bytes if sizes else None
                found.setdefault(split_of(each), []).append(_Hub(name, config, each, size))
        except Exception as error:  # the hub's clients raise many kinds, with no common base
            raise InputError(f"There is no file {name}, and the hub can't give it: {error!r:.300}") from error
    elif path.is_dir():
        for file in sorted(path.rglob("*")):
            inner = file.relative_to(path)
            if files.suffix(file) in _SUFFIXES and file.is_file() and not re.search(r"(^|/)\.", inner.as_posix()):
                is_source = files.suffix(file) in syntax.SUFFIXES  # test_parser.py is code like any other
                found.setdefault(None if is_source else split_of(str(inner)), []).append(file)
    elif not path.exists():
        raise InputError(f"There is no file or folder {name}.")
    elif files.suffix(path) in _SUFFIXES:
        found[None] = [path]
    if not (own := found.get(split) or found.get(None)):
        raise InputError(f"{name} has no {split} data. Files must end in one of {', '.join(sorted(_SUFFIXES))}.")
    if found.get(split) and found.get(None):
        log.warning("%s has %s data by name, so %d other parts are left out.", name, split, len(found[None]))
    return {**{key: sources for key, sources in found.items() if key}, split: own}


def _from_hub(hub: _Hub, streams: bool) -> Iterator[tuple[str, files.Record]]:
    records = datasets.load_dataset(hub.name, hub.config, split=hub.split, streaming=streams)
    for number, record in enumerate(records, 1):
        yield f"{hub.name}, {hub.split} row {number}", {key.lower(): value for key, value in record.items()}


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
    except (OSError, EOFError) as error:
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


def _document(where: str, record: files.Record, named: Mapping[Any, str], language: str) -> Document:
    def field(role: str) -> str | None:
        names = [named[role].strip().lower(), files.plain_name(named[role])] if role in named else _FIELDS[role]
        value = next((record[name] for name in names if record.get(name) is not None), None)
        if not isinstance(value, str | int | float | None):
            raise InputError(f"{where}: the {role} must be a string, not a {type(value).__name__}.")
        return None if value is None else str(value).encode(errors="replace").decode()

    if "text" not in named and (prompt := field("prompt")) is not None and (response := field("response")) is not None:
        return Document(response, language, prompt)
    if ("text" in named or not named) and (text := field("text")) is not None:
        return Document(text, language)
    raise InputError(
        f"{where} has no text, and no prompt with a response; its fields are {', '.join(record) or 'empty'}. "
        "Name the right ones, as in finetune.data.fields={prompt: question, response: solution}."
    )

"""Find and read a model's files, from the hub or a folder."""

import hashlib
import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import (
    get_cached_repo_tree,
    hf_hub_download,
    is_offline_mode,
    list_repo_files,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import CachedRepoTreeNotFoundError, EntryNotFoundError, HfHubHTTPError
from huggingface_hub.utils import httpx
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig

from anchordlm.utils.digests import digest
from anchordlm.utils.errors import InputError, UnreachableError
from anchordlm.utils.storage import CARD, read_versioned

# Left to itself on a GPU, transformers also fetches kernels from the hub and runs them.
NO_REMOTE_CODE = {"trust_remote_code": False, "use_kernels": False}
TRAINING_RECORD = "training_record.npy"  # digests of what a backbone was trained on
HAS_TRAINING_RECORD = "has_training_record"  # the field of its card that says so
_SMALL_FILES = (".json", ".jinja", ".txt", ".model")  # a model's config and tokenizer
_TOKENIZER_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
# These stand in for a missing tokenizer.json.
_VOCABULARY_FILES = (
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "spm.model",
    "sentencepiece.bpe.model",
)
# Both are in the order in which transformers and PEFT prefer them.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_PARALLEL_DOWNLOADS = 8
_BUSY_STATUSES = (408, 429)


class HubBusyError(UnreachableError):
    """The hub has refused a file for now, so it is unknown whether the model has that file."""


@contextmanager
def explain_load_errors(what: str) -> Iterator[None]:
    """Turn any failure in the block into an InputError, since a damaged model file can raise nearly anything."""
    try:
        yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(f"Can't load {what}: {type(error).__name__}: {str(error).strip()[:400]}") from error


@dataclass(frozen=True)
class ModelFiles:
    """The files of a model's folder, or of one commit of a hub model.

    When a download fails, transformers carries on as if the model had no such file. So each file is fetched here,
    where such a failure is an error, and transformers then reads only the cache.
    """

    name: str
    commit: str | None = None  # None for a folder

    @classmethod
    def open(cls, name: str, revision: str | None = None) -> Self:
        """Ask the hub once which commit a name stands for. If it doesn't answer, the cache's commit is used."""
        if Path(name).is_dir():
            return cls(name)
        if not may_be_hub_id(name):
            raise InputError(f"Can't load the model. There is no folder '{name}'. Give a hub id or a model's folder.")
        if revision and re.fullmatch(r"[0-9a-f]{40}", revision):
            return cls(name, revision)
        with _explain_hub_errors(name):
            return cls(name, _find_commit(name, revision))

    @property
    def from_cache(self) -> dict[str, Any]:
        """Keywords that keep `from_pretrained` to this commit's files in the cache."""
        return {"revision": self.commit, "local_files_only": True} if self.commit else {}

    def find(self, file: str) -> str | None:
        """Return the path of a file, fetched if need be, or None if the model has no such file."""
        if Path(self.name).is_dir():
            return str(Path(self.name, file)) if Path(self.name, file).exists() else None
        with _explain_hub_errors(self.name):
            cached = try_to_load_from_cache(self.name, file, revision=self.commit)
            if cached is not None or is_offline_mode():  # the cache also notes the files that a commit lacks
                return cached if isinstance(cached, str) else None
            try:
                return hf_hub_download(self.name, file, revision=self.commit)
            except EntryNotFoundError as error:
                if _not_found_response(error) is None:
                    raise
                return None

    def read_json(self, file: str) -> dict[str, Any] | None:
        if not (path := self.find(file)):
            return None
        try:
            return dict(json.loads(Path(path).read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is damaged ({error}).") from None

    def read_card(self, kind: str) -> dict[str, Any]:
        """Return what anchordlm recorded in a folder that it saved. It is empty for any other model."""
        path = self.find(CARD)
        return read_versioned(Path(path), kind) if path else {}

    def find_training_record(self) -> str | None:
        has_record = (self.read_json(CARD) or {}).get(HAS_TRAINING_RECORD)
        return self.find(TRAINING_RECORD) if has_record else None

    def fetch_small_files(self) -> None:
        """Fetch the tokenizer and then the config, so that a broken download leaves no model to load offline."""
        for file in _TOKENIZER_FILES:
            self.find(file)
        if not self.find("tokenizer.json"):
            for file in _VOCABULARY_FILES:
                self.find(file)
        self.find("config.json")

    def fetch_weights(self) -> None:
        """Fetch the weights of a model or an adapter, in the first format that it has."""
        self.find_training_record()  # so that a model that loads offline can also be checked there
        if self.find("adapter_config.json"):
            next(filter(self.find, _ADAPTER_FILES), None)
        if not self.find("config.json"):
            return
        file = next(filter(self.find, _WEIGHT_FILES), "")
        if file.endswith(".index.json"):
            shards = set((self.read_json(file) or {}).get("weight_map", {}).values())
            with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
                list(pool.map(self.find, shards))

    def fetch_all(self) -> None:
        """Fetch every file of a hub model."""
        with _explain_hub_errors(self.name):
            snapshot_download(self.name, revision=self.commit)
            try:
                get_cached_repo_tree(self.name, revision=self.commit)
            except CachedRepoTreeNotFoundError:  # the hub gave no list of files, so the cache was taken as it is
                if not is_offline_mode():
                    for file in list_repo_files(self.name, revision=self.commit):
                        self.find(file)

    def read_config_and_tokenizer(self) -> tuple[PreTrainedConfig, Any]:
        name = self.name
        if Path(name).is_dir() and not self.find("config.json"):
            raise InputError(f"The folder {name} has no config.json. Name a folder with a whole model, not an adapter.")
        self.fetch_small_files()
        try:
            config = AutoConfig.from_pretrained(name, trust_remote_code=False, **self.from_cache)
            return config, self.read_tokenizer(AutoTokenizer)
        except (OSError, ValueError) as error:
            kind = UnreachableError if isinstance(error, OSError) and may_be_hub_id(name) else InputError
            raise kind(_cannot_load(name, error)) from None

    def read_tokenizer(self, tokenizer_class: Any) -> Any:
        """Load the tokenizer. Only one whose vocabulary is in a file of an unusual name has to ask the hub."""
        is_cached = any(map(self.find, ("tokenizer.json", *_VOCABULARY_FILES)))
        options = self.from_cache if is_cached else {"revision": self.commit}
        return tokenizer_class.from_pretrained(self.name, trust_remote_code=False, **options)


def _find_commit(name: str, revision: str | None) -> str | None:
    """Find the commit that a revision stands for, by asking the hub for a small file.

    A file that is in the cache is asked for first, because its copy is used at once if the hub doesn't answer.
    """
    files = (CARD, "config.json", "adapter_config.json")
    cached = [file for file in files if isinstance(try_to_load_from_cache(name, file, revision=revision), str)]
    for file in cached if is_offline_mode() else dict.fromkeys([*cached, *files]):
        try:
            return Path(hf_hub_download(name, file, revision=revision)).parent.name
        except EntryNotFoundError as error:
            if (response := _not_found_response(error)) is None:
                raise
            if commit := response.headers.get("X-Repo-Commit"):
                return commit
    return None


def _not_found_response(error: EntryNotFoundError) -> httpx.Response | None:
    """Return the hub's 404 for a file, or None if the download failed for another reason.

    A mirror sends a bare 404, which huggingface_hub wraps in the same error as a failure to connect.
    """
    cause = error if isinstance(error, HfHubHTTPError) else error.__cause__
    return cause.response if isinstance(cause, HfHubHTTPError) and cause.response.status_code == 404 else None


@contextmanager
def _explain_hub_errors(name: str) -> Iterator[None]:
    """Turn the hub's failures into errors that tell a busy hub from a wrong name."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, httpx.TransportError) as error:
        cause = error if isinstance(error, HfHubHTTPError) else error.__cause__ or error
        if isinstance(cause, HfHubHTTPError) and (
            (status := cause.response.status_code) in _BUSY_STATUSES or status >= 500
        ):
            asked = cause.response.request.url.path.rpartition("/")[2]
            raise HubBusyError(
                f"The hub is busy or down: it answered {status} when asked for {asked} of '{name}'. Try again later. "
                "If the whole model is in the hub's cache, you can set HF_HUB_OFFLINE=1."
            ) from None
        if isinstance(cause, httpx.TransportError):
            raise UnreachableError(
                f"Can't load the model '{name}', since the hub can't be reached ({cause!r:.200}). If the whole model "
                "is in the hub's cache, you can set HF_HUB_OFFLINE=1."
            ) from None
        raise UnreachableError(_cannot_load(name, error)) from None


def _cannot_load(name: str, error: Exception) -> str:
    cause = str(error).strip().partition("\n")[0]
    return f"Can't load the model '{name}'. Give a hub id or a model's folder. Cause: {cause}"


def read_model_files(name: str, revision: str | None = None) -> tuple[PreTrainedConfig, Any]:
    """Read a model's config and tokenizer."""
    return ModelFiles.open(name, revision).read_config_and_tokenizer()


def may_be_hub_id(name: str) -> bool:
    return not Path(name).is_dir() and name.count("/") < 2 and name[:1] not in ("", ".", "/", "~")


def hub_revision(name: str) -> str | None:
    """Return the commit that a hub id stands for, or None for a folder."""
    return ModelFiles.open(name).commit


def in_hub_cache(name: str) -> tuple[str, str] | None:
    """Return the hub id and the revision, if `name` is a model's folder in the hub's cache."""
    found = re.search(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$", name)
    return (found[1].replace("--", "/"), found[2]) if found else None


def model_identity(name: str, revision: str | None = None) -> str:
    """Identify a model by its folder's weights or by its hub id and revision. Moving a folder doesn't change this."""
    return weights_digest(Path(name)) if Path(name).is_dir() else f"{name}@{revision or hub_revision(name)}"


def weights_digest(folder: Path) -> str:
    """Hash about a thousand pieces of each weight file in a folder, which is quick at any size."""
    hashed = hashlib.sha256()
    for path in sorted([*folder.glob("*.safetensors"), *folder.glob("*.bin")]):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(4096, size // 1024)):
                file.seek(offset)
                hashed.update(file.read(4096))
    return hashed.hexdigest()[:16]


def context_limit(config: PreTrainedConfig, tokenizer: Any) -> int:
    """Return the most tokens that one row may hold."""
    return min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", tokenizer.model_max_length))


def model_digest(name: str | Path) -> str:
    """Hash a model's identity and, for a folder, its config and tokenizer files."""
    files = sorted(path for path in Path(name).glob("*") if path.suffix in _SMALL_FILES)
    return digest([model_identity(str(name)), *(path.read_bytes() for path in files)])


def model_digests(*names: str | Path | None) -> list[str]:
    """Return the digest of each model that is named, such as a backbone and its adapter. None is skipped."""
    return [model_digest(name) for name in names if name]

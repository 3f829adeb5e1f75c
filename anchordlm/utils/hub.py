"""Read a model's small files, from the hub or a folder, without its weights."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig
from transformers.utils import cached_file

from anchordlm.utils.digests import digest
from anchordlm.utils.errors import InputError, UnreachableError
from anchordlm.utils.storage import CARD, read_versioned

# Left to itself on a GPU, transformers also fetches kernels from the hub and runs them.
NO_REMOTE_CODE = {"trust_remote_code": False, "use_kernels": False}
_SMALL_FILES = (".json", ".jinja", ".txt", ".model")  # a model's config and tokenizer


@contextmanager
def reading(what: str) -> Iterator[None]:
    """A damaged model file can raise nearly anything, from any of several libraries."""
    try:
        yield
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(f"Can't load {what}: {type(error).__name__}: {str(error).strip()[:400]}") from error


def read_model_files(name: str, revision: str | None = None) -> tuple[PreTrainedConfig, Any]:
    """The config and the tokenizer."""
    if Path(name).is_dir() and not Path(name, "config.json").exists():
        raise InputError(f"The folder {name} has no config.json. Name a folder with a whole model, not an adapter.")
    try:
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        return config, AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        kind = UnreachableError if isinstance(error, OSError) and may_be_hub_id(name) else InputError
        raise kind(f"Can't load the model '{name}'. Give a hub id or a model's folder. Cause: {cause}") from None


def may_be_hub_id(name: str) -> bool:
    return not Path(name).is_dir() and name.count("/") < 2 and name[:1] not in ("", ".", "/", "~")


def find_file(name: str, file: str) -> str | None:
    """The path of one of a model's files, fetched if need be. None if the model has no such file."""
    if not Path(name).is_dir() and not may_be_hub_id(name):
        raise InputError(f"There is no folder '{name}'. Give a hub id or a model's folder.")
    if Path(name).is_dir():
        return str(Path(name, file)) if Path(name, file).exists() else None
    try:
        return cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise UnreachableError(
            f"Can't load the model '{name}'. Give a hub id or a model's folder. Cause: {cause}"
        ) from None


def read_card(name: str, kind: str) -> dict[str, Any]:
    """What anchordlm recorded in a folder that it saved; empty for any other model."""
    path = find_file(name, CARD)
    return read_versioned(Path(path), kind) if path else {}


def hub_revision(name: str) -> str | None:
    """The commit that a hub id stands for, which names its folder in the hub's cache."""
    if Path(name).is_dir():
        return None
    files = (find_file(name, file) for file in ("config.json", "adapter_config.json", CARD))
    return Path(str(next(filter(None, files), None))).parent.name


def in_hub_cache(name: str) -> tuple[str, str] | None:
    """The hub id and the revision, if `name` is a model's folder in the hub's cache."""
    found = re.search(r"/models--([^/]+)/snapshots/([0-9a-f]{40})$", name)
    return (found[1].replace("--", "/"), found[2]) if found else None


def model_identity(name: str) -> str:
    """Stays the same when a folder moves, and changes with its weights or with a hub model's revision."""
    return weights_digest(Path(name)) if Path(name).is_dir() else f"{name}@{hub_revision(name)}"


def weights_digest(folder: Path) -> str:
    """Tells one set of weights from another, from pieces spread through its files, so it is quick at any size."""
    hashed = hashlib.sha256()
    for path in sorted([*folder.glob("*.safetensors"), *folder.glob("*.bin")]):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(4096, size // 1024)):
                file.seek(offset)
                hashed.update(file.read(4096))
    return hashed.hexdigest()[:16]


def context_limit(config: PreTrainedConfig, tokenizer: Any) -> int:
    """The most tokens that one row may hold."""
    return min(tokenizer.model_max_length, getattr(config, "max_position_embeddings", tokenizer.model_max_length))


def model_digest(name: str | Path) -> str:
    files = sorted(path for path in Path(name).glob("*") if path.suffix in _SMALL_FILES)
    return digest([model_identity(str(name)), *(path.read_bytes() for path in files)])


def model_digests(*names: str | Path | None) -> list[str]:
    """Of those that are given, such as a backbone and any adapter."""
    return [model_digest(name) for name in names if name]

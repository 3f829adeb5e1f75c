"""The run folder: whose it is, and what it was made with."""

import hashlib
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from anchordlm.errors import InputError
from anchordlm.progress import log
from anchordlm.recipes.loading import dump_recipe
from anchordlm.recipes.schema import Recipe
from anchordlm.storage import CARD, read_versioned, write_text, write_versioned
from anchordlm.task import Splits
from anchordlm.validation import validate

_LOCK = ".lock"
_PACKAGES = ("anchordlm", "torch", "transformers", "trl", "peft", "accelerate", "datasets", "tokenizers", "tree-sitter")
# Keys that may change between a run and its resumption. The tasks themselves are compared, so env.data may move.
_FREE_KEYS = ("logging.every", "logging.report_to", ".save_every", "env.data", "backbone.batch_size")


def check_folder(folder: Path, recipe: Recipe, splits: Splits) -> None:
    """Raise unless the folder is new, empty, or holds this very run."""
    if (folder / CARD).exists():
        card = read_versioned(folder / CARD, "run")
        there, here = (_flatten(dump_recipe(each)) for each in (validate(Recipe, card["recipe"]), recipe))
        differences = [
            f"{key} is {there.get(key)!r} there and {here.get(key)!r} here"
            for key in {**there, **here}
            if there.get(key) != here.get(key) and not key.endswith(_FREE_KEYS)
        ]
        if differences or card["tasks"] != _digest(splits):
            cause = "; ".join(differences[:3]) or "its tasks differ"
            raise InputError(f"{folder} holds another run: {cause}. Choose another --out.")
    elif folder.exists() and (
        not folder.is_dir() or any(item.name not in (_LOCK, CARD + ".partial") for item in folder.iterdir())
    ):
        raise InputError(f"{folder} already exists and isn't a run folder. Choose a new or empty folder for --out.")


@contextmanager
def open_run(folder: Path, recipe: Recipe, splits: Splits) -> Iterator[None]:
    """Claim the folder, or return to it, and keep other processes out meanwhile."""
    check_folder(folder, recipe, splits)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / _LOCK).acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another process is running in {folder}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise InputError(f"Can't write to {folder}: {error.strerror}. Choose another --out.") from None
    with lock:
        files = [Path(reward.name.rpartition(":")[0]) for reward in recipe.rewards]
        code = {str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in files if path.is_file()}
        if not (folder / CARD).exists():
            versions = {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}}
            card = {"recipe": dump_recipe(recipe), "tasks": _digest(splits), "reward_files": code, "versions": versions}
            write_versioned(folder / CARD, "run", card)
        elif read_versioned(folder / CARD, "run")["reward_files"] != code:
            log.warning("A reward file has changed since this run began. Finished work isn't done again.")
        write_text(folder / "recipe.yaml", yaml.safe_dump(dump_recipe(recipe), sort_keys=False))
        yield


def _digest(splits: Splits) -> str:
    digest = hashlib.sha256()
    for split, tasks in vars(splits).items():
        for task in tasks:
            hole = task.hole and (task.hole.prefix, task.hole.suffix, task.hole.length)
            content = (split, task.task_id, task.statement, task.setup, tuple(task.tests), task.solutions, hole)
            digest.update(ascii(content).encode())
    return digest.hexdigest()


def _flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in settings.items():
        flat.update(_flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat

"""The folder that a command writes to: its card, its lock, and the copies of results that were replaced."""

import os
import platform
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from anchordlm import migrations
from anchordlm.utils import distributed
from anchordlm.utils.devices import dtype_name, float32_on_cpu, pick_device, pick_dtype
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log
from anchordlm.utils.storage import (
    CARD,
    RECIPE,
    atomic,
    is_scratch,
    remove_scratch,
    write_text,
    write_versioned,
    writing,
)

_LOCK = ".lock"
_PACKAGES = (
    "anchordlm",
    "torch",
    "transformers",
    "trl",
    "peft",
    "accelerate",
    "datasets",
    "tokenizers",
    "tree-sitter",
    "math-verify",
)


class Store:
    """The folder of a run, a comparison or a pilot. Making one reads its card and writes nothing.

    A folder keeps the dtype, the arms and the stopping rule that it began with, so that all its rollouts compare.
    """

    def __init__(self, folder: str | Path, kind: str) -> None:
        self.folder, self.kind = Path(folder), kind
        self.card = self._read_card()  # None for a new or empty folder

    @property
    def arms_left_out(self) -> list[str]:
        """The default arms that this folder doesn't run."""
        return (self.card or {}).get("arms_left_out", [])

    @property
    def stop_early(self) -> bool:
        """Whether denoising stops once a row's text has ended."""
        return (self.card or {}).get("stop_early", True)

    def _read_card(self) -> dict[str, Any] | None:
        folder = self.folder
        if not folder.exists() or (folder.is_dir() and all(map(_is_left_over, folder.iterdir()))):
            return None
        if not (folder / CARD).exists():
            raise InputError(f"{folder} already exists and isn't a run folder. Choose a new or empty folder for --out.")
        return migrations.read(folder / CARD, self.kind)

    @contextmanager
    def open(self, fields: Mapping[str, Any] | None = None, recipe: Mapping[str, Any] | None = None) -> Iterator[None]:
        """Lock the folder, and write its card with these extra fields, and its recipe.

        Any recipe may go on in the folder of a comparison or a pilot, whose files are named by what they depend on.
        """

        def enter() -> None:
            self.write_card({**(fields or {}), "versions": versions()})
            if recipe:
                self.write_recipe(recipe)

        with self.locked():
            distributed.on_main(enter)
            yield

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other commands out of the folder, and remove what killed writes have left in it."""
        with writing(self.folder), lock(self.folder, "--out"):
            distributed.on_main(lambda: remove_scratch(self.folder))
            yield

    def original_dtype(self, is_float32: bool = False) -> AbstractContextManager[None]:
        """Return a context in which work that began in float32 on a CPU stays in it, whatever this CPU supports."""
        began_in = self._cpu_dtype()
        if began_in == "bfloat16" and _auto_cpu_dtype() == "float32" and pick_device().type == "cpu":
            work = "What is left is done" if self.kind == "run" else "Its rollouts are kept, and are made again"
            log.warning("%s began on a CPU with bfloat16, which this one lacks. %s in float32.", self.folder, work)
        return float32_on_cpu(is_float32 or began_in == "float32")

    def _cpu_dtype(self) -> str:
        return (self.card or {}).get("cpu_dtype") or _auto_cpu_dtype()

    def write_card(self, fields: Mapping[str, Any]) -> None:
        began_with = {
            "cpu_dtype": self._cpu_dtype(),
            "arms_left_out": self.arms_left_out,
            "stop_early": self.stop_early,
        }
        write_versioned(self.folder / CARD, self.kind, {**fields, **began_with})

    def write_recipe(self, recipe: Mapping[str, Any]) -> None:
        write_text(self.folder / RECIPE, yaml.safe_dump(dict(recipe), sort_keys=False))

    def has(self, name: str | Path) -> bool:
        """Return whether the folder holds this file. Every process must call it, and all get the same answer."""
        return distributed.exists(self.folder / name)


def keep_earlier(*paths: Path) -> None:
    """Copy files that are about to be replaced to NAME-earlier."""
    copies = free_names(paths, "earlier")
    for path, copy in copies.items():
        with atomic(copy) as unfinished:
            shutil.copyfile(path, unfinished)
    if copies:
        log.info("The earlier figures stay in %s.", next(iter(copies.values())))


def free_names(paths: Iterable[Path], tag: str) -> dict[Path, Path]:
    """Map each path that exists to NAME-TAG beside it or, if any such name is taken, to NAME-TAG-2 and so on."""
    existing = [path for path in paths if path.exists()]
    tags = (tag if number == 1 else f"{tag}-{number}" for number in count(1))
    choices = ({path: path.with_stem(f"{path.stem}-{each}") for path in existing} for each in tags)
    return next(choice for choice in choices if not any(map(os.path.lexists, choice.values())))


@contextmanager
def lock(folder: Path, option: str) -> Iterator[None]:
    """Hold a folder's lock in the main process. `option` is how the user names another folder."""

    def acquire(held: ExitStack) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(folder / _LOCK).acquire(timeout=0))
        except Timeout:
            raise InputError(
                f"Another process is running in {folder}. Wait for it, or choose another {option}."
            ) from None
        except OSError as error:
            raise InputError(f"Can't write to {folder}: {error.strerror}. Choose another {option}.") from None

    with ExitStack() as held:
        distributed.on_main(lambda: acquire(held))
        yield


def versions() -> dict[str, str]:
    """Return the versions of Python and the main libraries. Nothing is keyed by them."""
    return {"python": platform.python_version(), **{name: version(name) for name in _PACKAGES}}


def _auto_cpu_dtype() -> str:
    return dtype_name(pick_dtype(pick_device("cpu")))


def _is_left_over(path: Path) -> bool:
    """Return whether a command that was killed before it wrote the folder's card may have left this file."""
    return path.name in (_LOCK, CARD + ".partial") or is_scratch(path)

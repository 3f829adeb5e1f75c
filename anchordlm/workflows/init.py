"""Write a small project that trains as it is, by copying the template for a kind of task from `examples`."""

import os
import shlex
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from anchordlm.utils.errors import InputError, suggest

KINDS = {
    "text": "a writer, which writes an anchor for each prompt",
    "code": "a scorer, which chooses an anchor for a missing line of code",
    "maths": "a writer, which writes a part of the working as an anchor",
    "repair": "a reviser, which chooses what to keep of a faulty function",
    "pytest": "a scorer, which chooses a length and an anchor for a missing line of the project",
}
# The files that a template takes from elsewhere in `examples`, besides those in its own folder.
_BORROWED = {
    "code": {"rewards.py": "own_tasks/my_rewards.py"},
    "repair": {"tasks.jsonl": "templates/code/tasks.jsonl"},
    "pytest": {"rewards.py": "own_tasks/my_rewards.py"},
}
_CACHES = {"__pycache__", ".pytest_cache"}


@dataclass(frozen=True)
class Project:
    """A project that was just written.

    Attributes:
        files: The new files.
        summary: A sentence that says what its recipe trains.
        command: The shell command that trains it.
    """

    files: list[Path]
    summary: str
    command: str


def write_project(folder: Path, kind: str) -> Project:
    """Write the template for one of `KINDS` into a folder. If any file can't be written, nothing is."""
    folder, kind = Path(os.path.expanduser(folder)), _read_kind(kind)  # noqa: PTH111  (Path's raises on ~name)
    examples = Path(str(files("anchordlm.examples")))
    sources = _files_in(examples / "templates" / kind)
    sources |= {Path(name): examples / source for name, source in _BORROWED.get(kind, {}).items()}
    _refuse_to_overwrite(folder, sources)
    if kind == "pytest" and not _is_tested_project(folder):
        sources |= _files_in(examples / "small_project")
        _refuse_to_overwrite(folder, sources)
    _copy_all({folder / name: source for name, source in sources.items()})
    names = sorted(sources, key=lambda name: (len(name.parts), name))
    return Project([folder / name for name in names], f"The recipe trains {KINDS[kind]}.", _train_command(folder))


def _read_kind(typed: str) -> str:
    kind = "maths" if typed.lower() == "math" else typed.lower()
    if kind not in KINDS:
        raise InputError(f"--for has no kind of task '{typed}'. {suggest(kind, KINDS)}")
    return kind


def _files_in(folder: Path) -> dict[Path, Path]:
    """Return a template's files by their relative paths, without the caches that pip and pytest leave among them."""
    found = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    return {name: path for name, path in found.items() if _CACHES.isdisjoint(name.parts)}


def _is_tested_project(folder: Path) -> bool:
    """Return whether the folder holds Python code with tests, and refuse code that has none. Nothing is run."""
    from anchordlm.envs.python_project.files import ProjectFiles

    found = ProjectFiles(folder, ()).by_path.values() if folder.is_dir() else ()
    if found and not any(file.has_tests for file in found):
        raise InputError(
            f"{folder} has Python files but no tests, and tests are what judges the policy. Nothing was written. "
            "Add some, or name a new folder to get an example project."
        )
    return bool(found)


def _refuse_to_overwrite(folder: Path, sources: Mapping[Path, Path]) -> None:
    for parent in sorted({parent for name in sources for parent in (folder / name).parents}):
        if os.path.lexists(parent) and not parent.is_dir():
            raise InputError(f"{parent} exists and is not a folder. Nothing was written. Choose another folder.")
    if taken := sorted(str(name) for name in sources if os.path.lexists(folder / name)):
        raise InputError(
            f"{folder} already has {', '.join(taken)}. Nothing was written. "
            f"Choose another folder, or move {'it' if len(taken) == 1 else 'them'} away."
        )


def _copy_all(sources: Mapping[Path, Path]) -> None:
    """Copy each source to its key, which must be a new file. After a failure, remove all that was made."""
    with ExitStack() as undo:
        for path, source in sources.items():
            for parent in reversed(path.parents):
                if not parent.exists():
                    parent.mkdir()
                    undo.callback(parent.rmdir)
            with path.open("xb") as file:
                undo.callback(path.unlink)
                file.write(source.read_bytes())
        undo.pop_all()


def _train_command(folder: Path) -> str:
    place = f"./{folder}" if str(folder).startswith(("-", "~")) else str(folder)  # not an option or a home
    return shlex.join(["anchordlm", "train", f"{place}/recipe.yaml", "--out", f"{place}/run"])

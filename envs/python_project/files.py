"""A project's Python files, and which of them import which. Nothing is run."""

import ast
import os
import re
import site
import sys
import tokenize
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.machinery import PathFinder
from pathlib import Path, PurePosixPath

from anchordlm import InputError
from anchordlm.envs.python_project.doctests import without_examples
from anchordlm.rewards.parsing import MAX_CHARACTERS, is_valid, parse, syntax_error
from anchordlm.utils.logging import log

MOST_FILES = 20_000
_NOT_THE_PROJECTS = ("__pycache__", "build", "dist", "node_modules", "site-packages")  # unless they are packages
_TEST_FILE = re.compile(r"test_.*\.py|.*_test\.py|tests?\.py")
_DEFINES_A_TEST = re.compile(r"^\s*(?:async )?def test", re.MULTILINE)
_DOTTED = re.compile(r"[A-Za-z_]\w*(?:\.\w+)+")


@dataclass(frozen=True, eq=False)
class File:
    path: PurePosixPath
    source: str

    @cached_property
    def tree(self) -> ast.Module:
        return parse(self.source)

    @cached_property
    def bare(self) -> str:
        """Without its doctests."""
        return without_examples(self.source)

    @cached_property
    def has_tests(self) -> bool:
        """`primality_test.py` is named as test files are, but defines no test."""
        return bool(_TEST_FILE.fullmatch(self.path.name) and _DEFINES_A_TEST.search(self.source))

    @property
    def is_for_tests(self) -> bool:
        in_folder = not {"test", "tests"}.isdisjoint(self.path.parent.parts)
        return self.has_tests or self.path.name == "conftest.py" or in_folder


Modules = dict[str, File]  # by the name that each is imported by


class Files:
    def __init__(self, folder: Path, exclude: Sequence[str]) -> None:
        """Read every file that isn't excluded.

        Paths are relative to the folder. If that is itself a package they begin with its name, as its imports do.
        """
        folder = folder.resolve()
        root = folder.parent if (folder / "__init__.py").exists() else folder
        files = (_read(path, PurePosixPath(path.relative_to(root))) for path in _python_files(folder, exclude))
        self.by_path = {file.path: file for file in files if file}
        self._folders = {parent for path in self.by_path for parent in path.parents}
        self._homes: dict[str, list[PurePosixPath]] = defaultdict(list)  # the folders that hold a module of each name
        for path in self.by_path:
            module = path.parent if path.name == "__init__.py" else path.with_suffix("")
            self._homes[module.name].append(module.parent)
        self._imports = cache(self._direct_imports)

    def name(self, file: File) -> str:
        """As pytest would import it: from the nearest folder that is no package."""
        parts = file.path.relative_to(self._base(file)).with_suffix("").parts
        return ".".join(part.replace(".", "_") for part in parts).removesuffix(".__init__")

    def needed_by(self, *files: File) -> Modules:
        """These, and all of the project's modules that importing them would import.

        Of two with one name, as conftest.py has in two folders that are no packages, the later goes by its path.
        """
        needed: Modules = {}
        for file in files:
            name = self.name(file)
            is_taken = needed.setdefault(name, file) is not file
            if is_taken:
                needed[str(file.path).replace(".", "_")] = file
            needed |= {package: init for package, init in self._resolve(name, file) if package not in needed}
        pending = list(needed.values())
        while pending:
            new = {name: file for name, file in self._imports(pending.pop()).items() if name not in needed}
            needed |= new
            pending += new.values()
        return needed

    def conftests(self, file: File) -> list[File]:
        return [found for folder in file.path.parents if (found := self.by_path.get(folder / "conftest.py"))]

    def _base(self, file: File) -> PurePosixPath:
        return next(folder for folder in file.path.parents if folder / "__init__.py" not in self.by_path)

    def _direct_imports(self, file: File) -> Modules:
        """A dotted string counts too, as in `mock.patch("shop.prices.rate")`."""
        package = self.name(file).split(".")[: None if file.path.name == "__init__.py" else -1]
        names = []
        for node in ast.walk(file.tree):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                start = package[: len(package) - node.level + 1] if node.level else []
                names += [".".join([*start, *filter(None, [node.module]), alias.name]) for alias in node.names]
            elif file.is_for_tests and isinstance(node, ast.Constant) and _DOTTED.fullmatch(str(node.value)):
                names.append(str(node.value))
        return {found: module for name in names for found, module in self._resolve(name, file)}

    def _resolve(self, name: str, importer: File) -> Iterator[tuple[str, File]]:
        """The module, after its packages. A folder with no __init__.py is an empty package."""
        parts = name.split(".")
        base = self._base(importer)
        for root in (base, PurePosixPath(), PurePosixPath("src"), *base.parents, *self._elsewhere(parts[0], importer)):
            top = root / parts[0]
            is_namespace = top in self._folders and parts[0] not in sys.stdlib_module_names
            if not (self._module(top) or is_namespace):
                continue
            for count in range(1, len(parts) + 1):
                path = root.joinpath(*parts[:count])
                if file := self._module(path) or (path in self._folders and File(path / "__init__.py", "")):
                    yield ".".join(parts[:count]), file
            return

    def _elsewhere(self, name: str, importer: File) -> list[PurePosixPath]:
        """Folders that the project may put on sys.path: first those around the importer, then those that it names."""
        if name not in self._homes or _is_installed(name):
            return []
        around = importer.path.parents
        return sorted(self._homes[name], key=lambda home: (home not in around, home.name not in importer.source))

    def _module(self, path: PurePosixPath) -> File | None:
        return self.by_path.get(path / "__init__.py") or self.by_path.get(path.parent / f"{path.name}.py")


@cache
def _is_installed(name: str) -> bool:
    return name in sys.stdlib_module_names or PathFinder.find_spec(name, site.getsitepackages()) is not None


def _python_files(folder: Path, exclude: Sequence[str]) -> list[Path]:
    def is_wanted(path: Path) -> bool:
        return not path.name.startswith(".") and not any(map(path.relative_to(folder).match, exclude))

    paths: list[Path] = []
    for parent, folders, names in os.walk(folder):
        inner = (Path(parent, name) for name in folders)
        folders[:] = [path.name for path in inner if is_wanted(path) and not _is_foreign(path)]
        paths += filter(is_wanted, (Path(parent, name) for name in names if name.endswith(".py")))
        if len(paths) > MOST_FILES:
            raise InputError(f"{folder} holds over {MOST_FILES:,} Python files. Name a part of it, or set env.exclude.")
    return sorted(paths)


def _is_foreign(folder: Path) -> bool:
    """Whether it holds an environment, or what a build has made."""
    if folder.name in _NOT_THE_PROJECTS:
        return not (folder / "__init__.py").exists()
    return (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()


def _read(path: Path, name: PurePosixPath) -> File | None:
    try:
        with tokenize.open(path) as file:
            source = file.read(MAX_CHARACTERS + 1)
    except (OSError, SyntaxError, UnicodeDecodeError) as error:
        log.warning("Left out %s, which can't be read: %s", name, error)
        return None
    if not is_valid(f"{source}\npass"):
        log.warning("Left out %s, which this Python can't compile: %s", name, syntax_error(source))
        return None
    return File(name, source)

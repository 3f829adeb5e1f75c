"""A project's Python files, and which of them import which. Nothing is run."""

import ast
import os
import re
import site
import sys
import threading
import tokenize
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from importlib.machinery import PathFinder
from pathlib import Path, PurePosixPath

from anchordlm import InputError
from anchordlm.core.project import Module
from anchordlm.envs.python_project.configuration import Configuration
from anchordlm.envs.python_project.doctests import statements, without_examples
from anchordlm.rewards.parsing import parse
from anchordlm.rewards.sandbox.modules import CONFIGURATION
from anchordlm.utils.logging import log

MOST_FILES = 20_000
MOST_CHARACTERS = 1_000_000  # in a file that can be imported
_NOT_THE_PROJECTS = ("__pycache__", "build", "dist", "node_modules", "site-packages")  # unless they are packages
_DEFINES_A_TEST = re.compile(r"^[ \t]*(?:async )?def test", re.MULTILINE)
# A test may also be assigned, inherited, imported or generated.
_MAY_HOLD_A_TEST = re.compile(
    r"""^[ \t]*(?:test\w* *=|class .*Test|(?:from|import) .*(?:\btest|Test|pytest|\*))|["']test_""", re.MULTILINE
)
_IS_A_PLUGIN = re.compile(r"^(?:pytest_plugins\b|def pytest_)|^[ \t]*@(?:\w+\.)?fixture\b", re.MULTILINE)
# A test method with an assert in it, outside any test file, is there to be inherited.
_TEST_METHOD = re.compile(
    r"^( +|\t)(?:async )?def test_.*\n(?:\1[ \t].*\n|\n)*?\1[ \t]+(?:self\.)?assert", re.MULTILINE
)
_DOTTED = re.compile(r"[A-Za-z_]\w*(?:\.\w+)+")
_NAMING_MODULES = re.compile(
    r"\b(?:pytest_plugins|ARGUMENTS)\b[^=\n]*= *(\[[^\]]*|\([^)]*|.*)|\b(?:importorskip|import_module|__import__)\((.*)"
)


@dataclass(frozen=True, eq=False)
class File:
    """A Python file. It keeps no syntax tree, since a tree takes about a hundred times the memory of its text."""

    path: PurePosixPath
    source: str
    has_tests: bool = False  # whether pytest would look for tests in it
    is_for_tests: bool = False  # whether it runs in the judge, as tests, conftests, plug-ins and their helpers do

    def parse(self) -> ast.Module:
        """A file that isn't valid Python seems empty here. Importing it in the sandbox gives the real error."""
        try:
            return parse(self.source)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return ast.Module([], [])

    @cached_property
    def bare(self) -> str:
        """Its source without its doctests."""
        try:
            return without_examples(self.source)
        except (SyntaxError, ValueError, RecursionError, MemoryError, tokenize.TokenError):
            return self.source


Modules = dict[str, File]  # by the name that each is imported by
Sides = tuple[tuple[Module, ...], tuple[Module, ...]]  # the modules of the answer's process, and of the judge


class Files:
    def __init__(self, folder: Path, exclude: Sequence[str]) -> None:
        """Read every file that isn't excluded.

        Paths are relative to the folder. If that is itself a package they begin with its name, as its imports do.
        """
        folder = folder.resolve()
        root = folder.parent if (folder / "__init__.py").exists() else folder
        configuration = Configuration(folder, root)
        sources = {PurePosixPath(path.relative_to(root)): _read(path) for path in _python_files(folder, exclude)}
        self.by_path = {
            path: _classify(path, text, configuration) for path, text in sources.items() if text is not None
        }
        self._settings = []
        if arguments := configuration.arguments:
            self._settings = [File(PurePosixPath(f"{CONFIGURATION}.py"), f"ARGUMENTS = {arguments!r}", False, True)]
        self._folders = {parent for path in self.by_path for parent in path.parents}
        self._homes: dict[str, list[PurePosixPath]] = defaultdict(list)  # the folders that hold a module of each name
        for path in self.by_path:
            module = path.parent if path.name == "__init__.py" else path.with_suffix("")
            self._homes[module.name].append(module.parent)
        self._imports, self._base = cache(self._direct_imports), cache(self._nearest_non_package)
        self._chain, self._entry = cache(self._module_after_its_packages), cache(_entry)
        self._sides, self._reading = lru_cache(maxsize=256)(self._both_sides), threading.Lock()

    def at(self, path: str) -> File:
        """The file at a path, or an empty one."""
        return self.by_path.get(PurePosixPath(path)) or File(PurePosixPath(path), "")

    def modules(self, file: File | None, test_files: tuple[File, ...]) -> Sides:
        """Give the modules that a file and its tests need: those for the answer's process, and those for the judge."""
        with self._reading:  # so that threads don't each parse the same files
            return self._sides(file, test_files)

    def _both_sides(self, file: File | None, test_files: tuple[File, ...]) -> Sides:
        """The answer's side has no doctests and no tests, which it could read. It has any helper that it imports."""
        conftests = [conftest for test_file in test_files for conftest in self.conftests(test_file)]
        settings = self._settings if test_files else []
        needed = self.needed_by(*filter(None, [file]), *test_files, *conftests, *settings)
        own = {part for part in needed.values() if not part.is_for_tests}
        imported = {helper for part in own for helper in self._imports(part).values() if helper.is_for_tests}
        own.update(helper for helper in imported if not _DEFINES_A_TEST.search(helper.source))
        return (
            tuple(self._entry(name, part.path, part.bare) for name, part in needed.items() if part in own),
            tuple(self._entry(name, part.path, part.source) for name, part in needed.items() if part.is_for_tests),
        )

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

    def _nearest_non_package(self, file: File) -> PurePosixPath:
        return next(folder for folder in file.path.parents if folder / "__init__.py" not in self.by_path)

    def _direct_imports(self, file: File) -> Modules:
        """A dotted string counts too, as in `mock.patch("shop.prices.rate")`."""
        package = self.name(file).split(".")[: None if file.path.name == "__init__.py" else -1]
        names = []
        tree = file.parse()
        for node in ast.walk(tree) if file.is_for_tests else statements(tree):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                start = package[: len(package) - node.level + 1] if node.level else []
                names += [".".join([*start, *filter(None, [node.module]), alias.name]) for alias in node.names]
            elif file.is_for_tests and isinstance(node, ast.Constant) and _DOTTED.fullmatch(str(node.value)):
                names.append(str(node.value))
        for mention in _NAMING_MODULES.finditer(file.source) if file.is_for_tests else ():
            names += re.findall(r"""(?<=["',]) *(?:-p)?([A-Za-z_][\w.]*)(?=["',])""", mention[0])
        return {found: module for name in names for found, module in self._resolve(name, file)}

    def _resolve(self, name: str, importer: File) -> list[tuple[str, File]]:
        return self._chain(name, self._base(importer), *self._elsewhere(name.partition(".")[0], importer))

    def _module_after_its_packages(
        self, name: str, base: PurePosixPath, *others: PurePosixPath
    ) -> list[tuple[str, File]]:
        """Look for it from `base`, the top, src and `others`. A folder with no __init__.py is an empty package."""
        parts, chain = name.split("."), []
        for root in (base, PurePosixPath(), PurePosixPath("src"), *base.parents, *others):
            top = root / parts[0]
            is_namespace = top in self._folders and parts[0] not in sys.stdlib_module_names
            if not (self._module(top) or is_namespace):
                continue
            for count in range(1, len(parts) + 1):
                path = root.joinpath(*parts[:count])
                if file := self._module(path) or (path in self._folders and File(path / "__init__.py", "")):
                    chain.append((".".join(parts[:count]), file))
            break
        return chain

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


def _read(path: Path) -> str | None:
    try:
        with tokenize.open(path) as file:
            source = file.read(MOST_CHARACTERS + 1)
    except (OSError, SyntaxError, UnicodeDecodeError) as error:
        log.warning("Left out %s, which can't be read: %s", path, error)
        return None
    if len(source) > MOST_CHARACTERS:
        log.warning("Left out %s, which has over %s characters.", path, f"{MOST_CHARACTERS:,}")
        return None
    return source


def _classify(path: PurePosixPath, source: str, configuration: Configuration) -> File:
    """Say whether a file is part of the tests. `primality_test.py` is named as test files are, but holds no test."""
    in_folder = not {"test", "tests"}.isdisjoint(path.parent.parts)
    defines_a_test = bool(_DEFINES_A_TEST.search(source))
    is_test_file = configuration.names_test_file(path) and bool(
        in_folder or defines_a_test or configuration.renames_tests or _MAY_HOLD_A_TEST.search(source)
    )
    is_helper = _IS_A_PLUGIN.search(source) or (defines_a_test and ">>>" not in source and _TEST_METHOD.search(source))
    is_for_tests = is_test_file or in_folder or path.name == "conftest.py" or bool(is_helper)
    return File(path, source, is_test_file and configuration.is_searched(path), is_for_tests)


def _entry(name: str, path: PurePosixPath, source: str) -> Module:
    return name, str(path), source

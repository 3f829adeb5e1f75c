"""Read a project's Python files and its pytest configuration, and work out which files import which. Nothing is run."""

import ast
import os
import re
import shlex
import site
import sys
import threading
import tokenize
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cache, cached_property, lru_cache
from importlib.machinery import PathFinder
from pathlib import Path, PurePosixPath
from typing import Any

from anchordlm.core.task import Module
from anchordlm.envs.python_project.source import statements, without_examples
from anchordlm.rewards.parsing import parse
from anchordlm.rewards.sandbox.protocol import PYTEST_CONFIGURATION
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log

_MAX_FILES = 20_000
_MAX_CHARACTERS = 1_000_000  # in a file that can be imported
_GENERATED_FOLDERS = ("__pycache__", "build", "dist", "node_modules", "site-packages")  # unless they are packages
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
        """Parse the file. One that isn't valid Python seems empty, and the sandbox reports its error on import."""
        try:
            return parse(self.source)
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            return ast.Module([], [])

    @cached_property
    def without_doctests(self) -> str:
        try:
            return without_examples(self.source)
        except (SyntaxError, ValueError, RecursionError, MemoryError, tokenize.TokenError):
            return self.source


Modules = dict[str, File]  # by the name that each is imported by
Sides = tuple[tuple[Module, ...], tuple[Module, ...]]  # the modules of the answer's process, and of the judge


class ProjectFiles:
    """The Python files of a project."""

    def __init__(self, folder: Path, exclude: Sequence[str]) -> None:
        """Read every file that isn't excluded.

        Paths are relative to the folder. If that is itself a package they begin with its name, as its imports do.
        """
        folder = folder.resolve()
        root = folder.parent if (folder / "__init__.py").exists() else folder
        configuration = _PytestConfig(folder, root)
        sources = {PurePosixPath(path.relative_to(root)): _read(path) for path in _python_files(folder, exclude)}
        self.by_path = {
            path: _classify(path, text, configuration) for path, text in sources.items() if text is not None
        }
        # The judge reads pytest's settings from a module.
        settings = f"ARGUMENTS = {configuration.arguments!r}"
        settings_file = File(PurePosixPath(f"{PYTEST_CONFIGURATION}.py"), settings, is_for_tests=True)
        self._settings = [settings_file] if configuration.arguments else []
        self._folders = {parent for path in self.by_path for parent in path.parents}
        self._homes: dict[str, list[PurePosixPath]] = defaultdict(list)  # the folders that hold a module of each name
        for path in self.by_path:
            module = path.parent if path.name == "__init__.py" else path.with_suffix("")
            self._homes[module.name].append(module.parent)
        self._imports, self._base = cache(self._direct_imports), cache(self._nearest_non_package)
        self._chain, self._entry = cache(self._module_and_packages), cache(_entry)
        self._sides, self._reading = lru_cache(maxsize=256)(self._both_sides), threading.Lock()

    def at(self, path: str) -> File:
        """Return the file at a path, or an empty one."""
        return self.by_path.get(PurePosixPath(path)) or File(PurePosixPath(path), "")

    def modules(self, file: File | None, test_files: tuple[File, ...]) -> Sides:
        """Return the modules that a file and its tests need, for the answer's process and for the judge."""
        with self._reading:  # so that threads don't each parse the same files
            return self._sides(file, test_files)

    def _both_sides(self, file: File | None, test_files: tuple[File, ...]) -> Sides:
        """Keep doctests and tests off the answer's side, where it could read them. Helpers that it imports stay."""
        conftests = [conftest for test_file in test_files for conftest in self.conftests(test_file)]
        settings = self._settings if test_files else []
        needed = self.needed_by(*filter(None, [file]), *test_files, *conftests, *settings)
        own = {part for part in needed.values() if not part.is_for_tests}
        imported = {helper for part in own for helper in self._imports(part).values() if helper.is_for_tests}
        own.update(helper for helper in imported if not _DEFINES_A_TEST.search(helper.source))
        return (
            tuple(self._entry(name, part.path, part.without_doctests) for name, part in needed.items() if part in own),
            tuple(self._entry(name, part.path, part.source) for name, part in needed.items() if part.is_for_tests),
        )

    def name(self, file: File) -> str:
        """Return the name that pytest would import a file by, starting at the nearest folder that is no package."""
        parts = file.path.relative_to(self._base(file)).with_suffix("").parts
        return ".".join(part.replace(".", "_") for part in parts).removesuffix(".__init__")

    def needed_by(self, *files: File) -> Modules:
        """Return these files, and all of the project's modules that importing them would import.

        Two may have one name, such as conftest.py in two folders that are no packages. The later is named by its path.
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
        """Find the modules that a file imports. In tests a string counts too, as in `patch("shop.prices.rate")`."""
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
        if file.is_for_tests:
            for mention in _NAMING_MODULES.finditer(file.source):
                names += re.findall(r"""(?<=["',]) *(?:-p)?([A-Za-z_][\w.]*)(?=["',])""", mention[0])
        return {found: module for name in names for found, module in self._resolve(name, file)}

    def _resolve(self, name: str, importer: File) -> list[tuple[str, File]]:
        return self._chain(name, self._base(importer), *self._elsewhere(name.partition(".")[0], importer))

    def _module_and_packages(self, name: str, base: PurePosixPath, *others: PurePosixPath) -> list[tuple[str, File]]:
        """Find a module and its packages in `base`, the top, src or `others`. A plain folder is an empty package."""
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
        """List the folders that the project may put on sys.path: those above the importer, then those it names."""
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
        folders[:] = [path.name for path in inner if is_wanted(path) and not _is_generated(path)]
        paths += filter(is_wanted, (Path(parent, name) for name in names if name.endswith(".py")))
        if len(paths) > _MAX_FILES:
            raise InputError(f"{folder} holds over {_MAX_FILES:,} Python files. Name a part of it, or set env.exclude.")
    return sorted(paths)


def _is_generated(folder: Path) -> bool:
    """Whether a folder holds a virtual environment or the output of a build."""
    if folder.name in _GENERATED_FOLDERS:
        return not (folder / "__init__.py").exists()
    return (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()


def _read(path: Path) -> str | None:
    try:
        with tokenize.open(path) as file:
            source = file.read(_MAX_CHARACTERS + 1)
    except (OSError, SyntaxError, UnicodeDecodeError) as error:
        log.warning("Left out %s, which can't be read: %s", path, error)
        return None
    if len(source) > _MAX_CHARACTERS:
        log.warning("Left out %s, which has over %s characters.", path, f"{_MAX_CHARACTERS:,}")
        return None
    return source


def _classify(path: PurePosixPath, source: str, configuration: "_PytestConfig") -> File:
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
    """Describe a module. The result is cached, so that thousands of tasks share one tuple."""
    return name, str(path), source


# pytest's configuration

_CONFIG_FILES = ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")
_TEST_FILES = ("test_*.py", "*_test.py", "test.py", "tests.py")  # pytest's own patterns, and unittest's usual names
# These name files on disk, or what is installed. Neither changes a test's outcome.
_NOT_PASSED_ON = ("addopts", "cache_dir", "log_file", "minversion", "pythonpath", "required_plugins", "testpaths")
# A project's settings and marks may be for plug-ins that the sandbox doesn't load, such as pytest-timeout.
_LENIENT = (
    *("-o", "strict_config=false", "-o", "strict_markers=false"),
    *("-W", "ignore::pytest.PytestConfigWarning", "-W", "ignore::pytest.PytestUnknownMarkWarning"),
)


class _PytestConfig:
    """pytest's settings, from the project's folder, or else the folder above a package, or the folder of tests."""

    def __init__(self, folder: Path, root: Path) -> None:
        """Find and read the settings. The project's paths are relative to `root`."""
        paths = (home / name for home in (folder, root, folder / "tests", folder / "test") for name in _CONFIG_FILES)
        found = (
            (path.parent, values) for path in paths if path.is_file() and (values := _read_config(path)) is not None
        )
        home, self._values = next(found, (folder, {}))
        self._top = PurePosixPath(folder.relative_to(root))
        patterns = self._words("testpaths") if home == folder else []
        places = (place for pattern in patterns for place in _matches(folder, pattern))
        self._test_paths = [PurePosixPath(place.relative_to(root)) for place in places]
        self.renames_tests = not self._values.keys().isdisjoint(("python_classes", "python_functions"))

    def names_test_file(self, path: PurePosixPath) -> bool:
        return any(map(path.match, self._words("python_files") or _TEST_FILES))

    def is_searched(self, path: PurePosixPath) -> bool:
        """Whether pytest, started in the project's folder, would come to this file."""
        folders = path.relative_to(self._top).parent.parts
        if any(fnmatch(name, pattern) for name in folders for pattern in self._words("norecursedirs")):
            return False
        return not self._test_paths or any(map(path.is_relative_to, self._test_paths))

    @property
    def arguments(self) -> list[str]:
        """The settings as a command line, since pytest can read no file in the sandbox."""
        arguments = self._words("addopts")
        for key, value in self._values.items():
            if key not in _NOT_PASSED_ON:
                text = "\n".join(map(str, value)) if isinstance(value, list) else value
                arguments += ["-o", f"{key}={text}"]
        return [*arguments, *_LENIENT] if arguments else []

    def _words(self, key: str) -> list[str]:
        value = self._values.get(key, [])
        return list(map(str, value)) if isinstance(value, list) else shlex.split(str(value))


def _matches(folder: Path, pattern: str) -> Sequence[Path]:
    parts = PurePosixPath(pattern).parts
    if not parts:
        return [folder]
    return [] if parts[0] in ("/", "..") else list(folder.glob(pattern))


def _read_config(path: Path) -> dict[str, Any] | None:
    """Read a file's settings for pytest, or return None if it has no section for them."""
    import pytest  # slow to import, and many projects have no such file
    from _pytest.config.findpaths import load_config_dict_from_file

    try:
        settings = load_config_dict_from_file(path)
        values = None if settings is None else {key: setting.value for key, setting in settings.items()}
        if values and isinstance(options := values.get("addopts"), str):
            shlex.split(options)  # an open quote is refused here, where the file can be named
    except (pytest.UsageError, pytest.fail.Exception, OSError, ValueError) as error:
        raise InputError(f"pytest can't read its configuration from {path}: {error}. Correct that file.") from None
    return values

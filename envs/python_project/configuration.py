"""A project's pytest configuration, from pytest.ini, pyproject.toml or another file that pytest reads."""

import shlex
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

from anchordlm import InputError

_FILES = ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini", "pyproject.toml", "tox.ini", "setup.cfg")
_TEST_FILES = ("test_*.py", "*_test.py", "test.py", "tests.py")  # pytest's own patterns, and unittest's usual names
# These name files on disk, or what is installed. Neither changes a test's outcome.
_NOT_PASSED_ON = ("addopts", "cache_dir", "log_file", "minversion", "pythonpath", "required_plugins", "testpaths")
# A project's settings and marks may be for plug-ins that the sandbox doesn't load, such as pytest-timeout.
_LENIENT = (
    *("-o", "strict_config=false", "-o", "strict_markers=false"),
    *("-W", "ignore::pytest.PytestConfigWarning", "-W", "ignore::pytest.PytestUnknownMarkWarning"),
)


class Configuration:
    """The settings in the project's folder, or else in the folder above a package, or in its folder of tests."""

    def __init__(self, folder: Path, root: Path) -> None:
        """The project's paths are relative to `root`."""
        paths = (home / name for home in (folder, root, folder / "tests", folder / "test") for name in _FILES)
        found = ((path.parent, values) for path in paths if path.is_file() and (values := _read(path)) is not None)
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


def _read(path: Path) -> dict[str, Any] | None:
    """None if the file has no section for pytest."""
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

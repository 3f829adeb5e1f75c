"""Run test files with pytest itself, in the judge. It is given them in memory, and reads no file."""

import os
import unittest
from collections.abc import Generator, Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import pytest

from .failures import failed_statement
from .jobs import Statements
from .modules import ROOT
from .remote import Remote
from .rpc import Connection

_UNUSED = ("cacheprovider", "doctest", "faulthandler", "junitxml", "pastebin", "setuponly", "setupplan", "stepwise")
_ARGUMENTS = [
    *("-c", os.devnull, "--rootdir=/", "--noconftest", "--disable-plugin-autoload"),
    *("--assert=plain", "--capture=no", "--tb=no", "--no-header", "--no-summary", "-qq"),
    *(f"-pno:{plugin}" for plugin in _UNUSED),
]


class Result(NamedTuple):
    name: str
    error: BaseException | None


class _File(pytest.Module):
    module_name: str

    def _getobj(self) -> Any:
        return import_module(self.module_name)


class PytestRun:
    """A plug-in, and one run of pytest. A test has a result only once its teardown is over."""

    def __init__(self, suite: Statements, link: Connection, first: int, every: bool) -> None:
        """It starts at the test numbered `first`. With `every`, it goes on after a failure."""
        self.suite, self.link, self.first, self.every = suite, link, first, every
        self.names: list[str] = []  # of all tests that were collected
        self.results: list[Result | None] = []  # None for a test that was skipped
        self.failure: Result | None = None  # of the collection, or of the test in hand
        self._has_passed, self._asked = False, 0
        self._sources = {f"{ROOT}/{path}": source for _, path, source in suite.test_modules}

    def run(self) -> None:
        start = pytest.main
        pytest.main = unittest.main = lambda *_, **__: 0  # type: ignore[assignment]  # a file may end with one
        with suppress(BaseException):  # whatever stops it, the tests that are left have no result
            start([*_ARGUMENTS, f"--basetemp={Path('pytest').absolute()}"], [self])
        pytest.main = start

    def pytest_collection(self, session: pytest.Session) -> bool:
        try:
            for name in self._conftests():
                session.config.pluginmanager.register(import_module(name), f"fixtures of {name}")
        except BaseException as error:
            self._fail("conftest.py", error)
            return True
        items = [item for file in self._files(session) for item in session.genitems(file) if self._is_selected(item)]
        session.config.hook.pytest_collection_modifyitems(session=session, config=session.config, items=items)
        if not self.failure:
            self.names, session.items = [item.nodeid for item in items], items[self.first :]
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, obj: object) -> list[Any] | None:
        """Nothing of the answer's is a test."""
        return [] if type(obj) is Remote else None

    def pytest_exception_interact(self, node: pytest.Collector, call: pytest.CallInfo[Any]) -> None:
        if call.when == "collect" and call.excinfo:
            self._fail(node.nodeid, call.excinfo.value)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self.failure, self._has_passed, self._asked = None, False, self.link.asked
        result = yield
        if not self.link.lost:
            self.results.append(self.failure or (Result(item.nodeid, None) if self._has_passed else None))
        if self.link.lost or (self.failure and not self.every):
            item.session.shouldstop = "a test failed"
        self.failure = None
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[Any]) -> Generator[None, Any, Any]:
        report = yield
        error = call.excinfo and call.excinfo.value
        if isinstance(error, pytest.skip.Exception | pytest.xfail.Exception) and self.link.asked > self._asked:
            self._fail(item.nodeid, AssertionError(f"it gave up after trying the answer ({error})"))
        elif report.failed:
            self._fail(item.nodeid, error or AssertionError(str(report.longrepr)))
        self._has_passed |= report.passed and call.when == "call"
        return report

    def _fail(self, name: str, error: BaseException) -> None:
        statement = failed_statement(error, self._sources, self.link.last_result)
        error = AssertionError(error.msg) if isinstance(error, pytest.fail.Exception) else error
        self.failure = self.failure or Result(f"{name}: {statement}" if statement else name, error)

    def _conftests(self) -> list[str]:
        """The outermost first, so that an inner fixture overrides it."""
        paths = {PurePosixPath(path): name for name, path, _ in self.suite.test_modules}
        return [paths[path] for path in sorted(paths, key=lambda path: len(path.parts)) if path.name == "conftest.py"]

    def _files(self, session: pytest.Session) -> Iterator[_File]:
        names = {path: name for name, path, _ in self.suite.test_modules[::-1]}
        for path in dict.fromkeys(test.partition("::")[0] for test in self.suite.selected):
            file = _File.from_parent(session, path=Path(ROOT, path), nodeid=path)
            file.module_name = names[path]
            yield file

    def _is_selected(self, item: pytest.Item) -> bool:
        return any(f"{item.nodeid}::".startswith((f"{test}::", f"{test}[")) for test in self.suite.selected)

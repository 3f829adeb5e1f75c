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
from .jobs import SOLUTION, Statements
from .modules import ROOT
from .remote import Remote
from .rpc import Connection
from .skips import is_marked, is_unconditional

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


class _Folder(pytest.Directory):
    """pytest gives a conftest.py's fixtures only to the tests below its folder's node."""

    files: dict[PurePosixPath, str]  # the module names of the test files below it, by their paths in the project

    def collect(self) -> Iterator[pytest.Collector]:
        here = self.path.relative_to(ROOT)
        for name in dict.fromkeys(path.relative_to(here).parts[0] for path in self.files):
            if (path := PurePosixPath(here, name)) in self.files:
                file = _File.from_parent(self, path=Path(ROOT, path), nodeid=str(path))
                file.module_name = self.files[path]
                yield file
            else:
                folder = _Folder.from_parent(self, path=Path(ROOT, path))
                folder.files = {inner: module for inner, module in self.files.items() if inner.is_relative_to(path)}
                yield folder


class PytestRun:
    """A plug-in, and one run of pytest. A test has a result only once its teardown is over."""

    def __init__(self, suite: Statements, link: Connection, first: int, every: bool) -> None:
        """It starts at the test numbered `first`. With `every`, it goes on after a failure."""
        self.suite, self.link, self.first, self.every = suite, link, first, every
        self.names: list[str] = []  # of the tests that were collected, from `first` on
        self.results: list[Result | None] = []  # in the same order; None for a test that was skipped
        self.failure: Result | None = None  # of the collection, or of the test in hand
        self._has_passed, self._asked = False, 0
        self._sources = {f"{ROOT}/{path}": source for _, path, source in suite.test_modules}
        self._modules = {PurePosixPath(path): name for name, path, _ in suite.test_modules[::-1]}

    def run(self) -> None:
        """If pytest stops early, the first test that it didn't end fails, and those after it have no result."""
        start = pytest.main
        pytest.main = unittest.main = lambda *_, **__: 0  # type: ignore[assignment]  # a file may end with one
        with suppress(BaseException):
            start([*_ARGUMENTS, f"--basetemp={Path('pytest').absolute()}"], [self])
        pytest.main = start
        if left := self.names[len(self.results) :]:
            self.results.append(Result(left[0], RuntimeError("pytest stopped before this test ended")))
        elif self.failure:
            self.names, self.results = [self.failure.name], [self.failure]

    def pytest_collection(self, session: pytest.Session) -> bool:
        try:
            for path in self._conftests():
                session.config.pluginmanager.register(import_module(self._modules[path]), f"{ROOT}/{path}")
        except BaseException as error:
            self._fail("conftest.py", error)
            return True
        root = _Folder.from_parent(session, path=Path(ROOT))
        paths = (PurePosixPath(test.partition("::")[0]) for test in self.suite.selected)
        root.files = {path: self._modules[path] for path in paths}
        items = list(filter(self._is_selected, session.genitems(root)))
        session.config.hook.pytest_collection_modifyitems(session=session, config=session.config, items=items)
        if not self.failure:
            session.items = items[self.first :]
            self.names = [item.nodeid for item in session.items]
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
        raised = call.excinfo and call.excinfo.value  # before pytest puts its own in place of unittest's
        report = yield
        error = call.excinfo and call.excinfo.value
        if isinstance(error, pytest.skip.Exception | pytest.xfail.Exception) and self._may_be_the_answers(
            item, raised or error
        ):
            self._fail(item.nodeid, AssertionError(f"it gave up after trying the answer ({error})"))
        elif report.failed:
            self._fail(item.nodeid, error or AssertionError(str(report.longrepr)))
        self._has_passed |= report.passed and call.when == "call"
        return report

    def _fail(self, name: str, error: BaseException) -> None:
        statement = failed_statement(error, self._sources, self.link.last_result)
        error = AssertionError(error.msg) if isinstance(error, pytest.fail.Exception) else error
        self.failure = self.failure or Result(f"{name}: {statement}" if statement else name, error)

    def _may_be_the_answers(self, item: pytest.Item, skip: BaseException) -> bool:
        """Whether the answer could have brought this skip about."""
        if self.link.asked == self._asked or is_marked(getattr(item, "obj", None), getattr(item, "cls", None)):
            return False
        return not is_unconditional(skip, self._sources, {SOLUTION, *(name for name, _, _ in self.suite.modules)})

    def _conftests(self) -> list[PurePosixPath]:
        """The outermost first, as pytest imports them."""
        return sorted((path for path in self._modules if path.name == "conftest.py"), key=lambda path: len(path.parts))

    def _is_selected(self, item: pytest.Item) -> bool:
        return any(f"{item.nodeid}::".startswith((f"{test}::", f"{test}[")) for test in self.suite.selected)

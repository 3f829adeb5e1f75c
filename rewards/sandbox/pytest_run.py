"""Run test files with pytest itself, in the judge. It is given them in memory, and reads no file."""

import os
import unittest
from collections.abc import Generator, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import pytest

from .failures import failed_statement
from .imports import in_answers_process
from .jobs import SOLUTION, Statements
from .modules import CONFIGURATION, ROOT
from .remote import Remote
from .rpc import Connection
from .skips import is_marked, is_unconditional
from .surroundings import shared_surroundings
from .survey import Findings, LineRecorder, record_calls
from .wire import dumps

_UNUSED = ("cacheprovider", "doctest", "faulthandler", "junitxml", "pastebin", "setuponly", "setupplan", "stepwise")
_ARGUMENTS = [
    *("-c", os.devnull, "--rootdir=/", "--noconftest", "--disable-plugin-autoload", "--maxfail=0"),
    *("--assert=plain", "--capture=no", "--tb=no", "--no-header", "--no-summary", "-qq"),
    *(f"-pno:{plugin}" for plugin in _UNUSED),
]
# Plug-ins that are loaded where they are installed, by the words that show that the tests need them.
_PLUGINS = {"anyio": "anyio", "pytest_asyncio": "async def", "pytest_mock": "mocker"}
_ENTRY_POINTS = {"pytest_asyncio": "asyncio"}


class Result(NamedTuple):
    name: str
    error: BaseException | None


class _File(pytest.Module):
    module_name: str

    def _getobj(self) -> Any:
        module = import_module(self.module_name)
        self.config.pluginmanager.consider_module(module)  # its `pytest_plugins`
        return module


class _Folder(pytest.Directory):
    """A folder of the project. pytest gives a conftest.py's fixtures only to the tests below its folder's node."""

    files: dict[PurePosixPath, str]  # the module names of the test files below it, by their paths in the project

    def collect(self) -> Iterator[pytest.Collector]:
        here = self.path.relative_to(ROOT)
        for name in dict.fromkeys(path.relative_to(here).parts[0] for path in self.files):
            path = PurePosixPath(here, name)
            if self.ihook.pytest_ignore_collect(collection_path=Path(ROOT, path), config=self.config):
                continue
            if path in self.files:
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
        self.failure: Result | None = None  # of pytest as a whole, or of the test in hand
        self.recorded: list[bytes] = []  # a survey's findings
        self._has_passed, self._asked = False, 0
        self._error: BaseException | None = None  # behind the report in hand, if that came out as a failure
        self._collected: list[str] = []
        self._sources = {f"{ROOT}/{path}": source for _, path, source in suite.test_modules}
        self._modules = {PurePosixPath(path): name for name, path, _ in suite.test_modules[::-1]}
        self._files = [PurePosixPath(test.partition("::")[0]) for test in suite.selected]

    def run(self) -> None:
        """If pytest stops early, the first test that it didn't end fails, and those after it have no result."""
        remote = partial(in_answers_process, self.link)
        with shared_surroundings(self.link, self.suite.modules, remote):
            if not self.suite.survey:
                self._run()
                return
            calls, recorder = remote(record_calls)(), LineRecorder()
            self._run(recorder)
        if not any(result and result.error for result in self.results):
            self.recorded.append(dumps(tuple(Findings(self._collected, recorder.can_fail, recorder.lines, calls()))))
            self.names, self.results = ["pytest"], [Result("pytest", None)]

    def _run(self, *plugins: object) -> None:
        start = pytest.main
        pytest.main = unittest.main = lambda *_, **__: 0  # type: ignore[assignment]  # a file may end with one
        try:
            code = start([*self._arguments(), f"--basetemp={Path('pytest').absolute()}"], [self, *plugins])
        except BaseException as error:
            code = pytest.ExitCode.INTERNAL_ERROR
            self._fail("pytest", error)
        pytest.main = start
        if left := self.names[len(self.results) :]:
            self.results.append(Result(left[0], RuntimeError("pytest stopped before this test ended")))
        elif code not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED) or self.failure:
            if not any(result and result.error for result in self.results):
                self._fail("pytest", RuntimeError(f"it ended with the exit code {int(code)}"))
            if self.failure:
                self.names.append(self.failure.name)
                self.results.append(self.failure)

    def _arguments(self) -> list[str]:
        """The project's settings come first, so that ours prevail."""
        text = "\n".join(self._sources.values())
        installed = (package for package, sign in _PLUGINS.items() if sign in text and find_spec(package))
        settings = import_module(CONFIGURATION).ARGUMENTS if CONFIGURATION in self._modules.values() else []
        return [*settings, *(f"-p{_ENTRY_POINTS.get(package, package)}" for package in installed), *_ARGUMENTS]

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_parse(self) -> Generator[None, Any, Any]:
        try:
            return (yield)
        except BaseException as error:  # pytest would only print it
            self._fail("conftest.py", error.__cause__ or error)
            raise

    def pytest_load_initial_conftests(self, early_config: Any, parser: pytest.Parser, args: list[str]) -> None:
        """Load each conftest.py, outermost first, and confine its hooks to its folder as pytest's own loader does."""
        manager, conftests = early_config.pluginmanager, {}
        for path in sorted(self._modules, key=lambda path: len(path.parts)):
            if path.name == "conftest.py":
                conftests[path.parent] = conftest = import_module(self._modules[path])
                manager._conftest_plugins.add(conftest)
                manager.register(conftest, f"{ROOT}/{path}")
        for path in {path for file in self._files for path in (file, *file.parents)}:
            above = [conftest for folder, conftest in conftests.items() if path.is_relative_to(folder)]
            manager._dirpath2confmods[Path(ROOT, path)] = above
        _, unknown = parser.parse_known_and_unknown_args(args)
        args[:] = [argument for argument in args if argument not in unknown]  # for other plug-ins, such as --cov

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._fail("a hook of pytest's", excinfo.value)

    def pytest_collection(self, session: pytest.Session) -> bool:
        config = session.config
        config.option.ignore = [Path(ROOT, path) for path in config.option.ignore or ()]
        config.option.ignore_glob = [Path(ROOT, pattern) for pattern in config.option.ignore_glob or ()]
        root = _Folder.from_parent(session, path=Path(ROOT))
        root.files = {path: self._modules[path] for path in self._files}
        selected = set(self.suite.selected)
        items = [item for item in session.genitems(root) if not selected.isdisjoint(_ids(item))]
        found = {name for item in items for name in _ids(item)}
        if missing := [test for test in self.suite.selected if "::" in test and test not in found]:
            self._fail(missing[0], LookupError("pytest doesn't find this test"))
        session.items = items
        config.hook.pytest_collection_modifyitems(session=session, config=config, items=items)
        self._collected = list(dict.fromkeys(_ids(item)[0] for item in items))
        only_collects = self.suite.survey and not any("::" in test for test in selected)
        session.items = [] if self.failure or only_collects else items[self.first :]
        session.testscollected = len(session.items)
        config.hook.pytest_collection_finish(session=session)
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
        self.link.last_result = ()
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
        self._error = (error or AssertionError(str(report.longrepr))) if report.failed else None
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """By now a conftest's hooks have had their say. A failure that they turn into a skip stays a failure."""
        if report.failed or (report.skipped and self._error):
            self._fail(report.nodeid, self._error or AssertionError(str(report.longrepr)))
        self._has_passed |= report.passed and report.when == "call"

    def _fail(self, name: str, error: BaseException) -> None:
        statement = failed_statement(error, self._sources, self.link.last_result)
        error = AssertionError(error.msg) if isinstance(error, pytest.fail.Exception) else error
        self.failure = self.failure or Result(f"{name}: {statement}" if statement else name, error)

    def _may_be_the_answers(self, item: pytest.Item, skip: BaseException) -> bool:
        """Whether the answer could have brought this skip about."""
        if self.link.asked == self._asked or is_marked(getattr(item, "obj", None), getattr(item, "cls", None)):
            return False
        return not is_unconditional(skip, self._sources, {SOLUTION, *(name for name, _, _ in self.suite.modules)})


def _ids(item: pytest.Item) -> list[str]:
    """The ids that select a test: first its own without parameters, then with them, and its class's and file's."""
    assert item.parent
    own = f"{item.parent.nodeid}::{getattr(item, 'originalname', item.name)}"
    return [own, *(node.nodeid for node in item.listchain())]

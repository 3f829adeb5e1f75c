"""Run tests with pytest and doctest themselves, in the judge. They are given the tests in memory, and read no file.

Both are slow to import, so only the servers for such tests load this module.
"""

import ast
import doctest
import os
import re
import sys
import threading
import unittest
from collections.abc import Callable, Collection, Generator, Iterator, Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from types import FrameType
from typing import Any, NamedTuple

import pytest

from .bridge import in_answers_process, shared_environment
from .observing import Mismatch, Observer
from .protocol import PROJECT_ROOT, PYTEST_CONFIGURATION, SOLUTION, Findings, Observation, Statements, dumps
from .rpc import Connection, Remote
from .suite import MAX_DETAIL, failed_statement, frames_in

_DISABLED_PLUGINS = "cacheprovider doctest faulthandler junitxml pastebin setuponly setupplan stepwise"
_ARGUMENTS = [
    *("-c", os.devnull, "--rootdir=/", "--noconftest", "--disable-plugin-autoload", "--maxfail=0"),
    *("--assert=plain", "--capture=no", "--tb=no", "--no-header", "--no-summary", "-qq"),
    *(f"-pno:{plugin}" for plugin in _DISABLED_PLUGINS.split()),
]
# Plug-ins that are loaded if they are installed, each with the word that shows that the tests need it.
_PLUGINS = {"anyio": "anyio", "pytest_asyncio": "async def", "pytest_mock": "mocker"}
_ENTRY_POINTS = {"pytest_asyncio": "asyncio"}
_UNITTEST_MARKS = ("__unittest_skip__", "__unittest_expecting_failure__")
_SKIP_CALLS = ("skip", "skipTest", "SkipTest", "xfail")
_MODULE_PREFIX = re.compile(r"^[\w.]+\.(?=\w+(:|$))")


class Result(NamedTuple):
    """The result of one test. It passed if there is no error."""

    name: str
    error: BaseException | None
    seen: Observation | None = None  # in a try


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
        here = self.path.relative_to(PROJECT_ROOT)
        for name in dict.fromkeys(path.relative_to(here).parts[0] for path in self.files):
            path = PurePosixPath(here, name)
            if self.ihook.pytest_ignore_collect(collection_path=Path(PROJECT_ROOT, path), config=self.config):
                continue
            if path in self.files:
                file = _File.from_parent(self, path=Path(PROJECT_ROOT, path), nodeid=str(path))
                file.module_name = self.files[path]
                yield file
            else:
                folder = _Folder.from_parent(self, path=Path(PROJECT_ROOT, path))
                folder.files = {inner: module for inner, module in self.files.items() if inner.is_relative_to(path)}
                yield folder


class PytestRun:
    """One run of pytest, and the plug-in that steers it. A test has a result only once its teardown is over."""

    def __init__(self, suite: Statements, link: Connection, first: int, every: bool, observer: Observer | None) -> None:
        """Prepare to start at the test numbered `first`. With `every`, the run goes on after a failure."""
        self.suite, self.link, self.first, self.every, self.observer = suite, link, first, every, observer
        self.names: list[str] = []  # of the tests that were collected, from `first` on
        self.results: list[Result | None] = []  # in the same order; None for a test that was skipped
        self.failure: Result | None = None  # of pytest as a whole, or of the current test
        self.recorded: list[bytes] = []  # a survey's findings
        self._has_passed, self._earlier_requests = False, 0
        self._error: BaseException | None = None  # the cause of the current report, if that is a failure
        self._collected: list[str] = []
        self._sources = {f"{PROJECT_ROOT}/{path}": source for _, path, source in suite.test_modules}
        self._modules = {PurePosixPath(path): name for name, path, _ in suite.test_modules[::-1]}
        self._files = [PurePosixPath(test.partition("::")[0]) for test in suite.selected]

    def run(self) -> None:
        """Run the tests. If pytest stops early, the first unfinished test fails, and later ones have no result."""
        with shared_environment(self.link, self.suite.modules):
            if not self.suite.survey:
                self._run()
                return
            calls, recorder = in_answers_process(self.link, record_calls)(), _LineRecorder()
            self._run(recorder)
        if not self._has_failed_test():
            findings = Findings(self._collected, recorder.can_fail, _in_project(recorder.lines), calls())
            self.recorded.append(dumps(tuple(findings)))
            self.names, self.results = ["pytest"], [Result("pytest", None)]

    def _run(self, *plugins: object) -> None:
        start = pytest.main
        pytest.main = unittest.main = lambda *_, **__: 0  # type: ignore[assignment]  # a file may call either
        try:
            code = start([*self._arguments(), f"--basetemp={Path('pytest').absolute()}"], [self, *plugins])
        except BaseException as error:
            code = pytest.ExitCode.INTERNAL_ERROR
            self._fail("pytest", error)
        pytest.main = start
        if left := self.names[len(self.results) :]:
            self.results.append(Result(left[0], RuntimeError("pytest stopped before this test ended")))
        elif code not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED) or self.failure:
            if not self._has_failed_test():
                self._fail("pytest", RuntimeError(f"it ended with the exit code {int(code)}"))
            if self.failure:
                self.names.append(self.failure.name)
                self.results.append(self.failure)

    def _arguments(self) -> list[str]:
        """Return pytest's command line. The project's settings come first, so that the sandbox's prevail."""
        text = "\n".join(self._sources.values())
        installed = (package for package, sign in _PLUGINS.items() if sign in text and find_spec(package))
        has_settings = PYTEST_CONFIGURATION in self._modules.values()
        settings = import_module(PYTEST_CONFIGURATION).ARGUMENTS if has_settings else []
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
                manager.register(conftest, f"{PROJECT_ROOT}/{path}")
        for path in {path for file in self._files for path in (file, *file.parents)}:
            above = [conftest for folder, conftest in conftests.items() if path.is_relative_to(folder)]
            manager._dirpath2confmods[Path(PROJECT_ROOT, path)] = above
        _, unknown = parser.parse_known_and_unknown_args(args)
        args[:] = [argument for argument in args if argument not in unknown]  # for other plug-ins, such as --cov

    def pytest_internalerror(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._fail("a hook of pytest's", excinfo.value)

    def pytest_collection(self, session: pytest.Session) -> bool:
        config = session.config
        config.option.ignore = [Path(PROJECT_ROOT, path) for path in config.option.ignore or ()]
        config.option.ignore_glob = [Path(PROJECT_ROOT, pattern) for pattern in config.option.ignore_glob or ()]
        root = _Folder.from_parent(session, path=Path(PROJECT_ROOT))
        root.files = {path: self._modules[path] for path in self._files}
        selected = set(self.suite.selected)
        items = [item for item in session.genitems(root) if not selected.isdisjoint(_selecting_ids(item))]
        found = {name for item in items for name in _selecting_ids(item)}
        if missing := [test for test in self.suite.selected if "::" in test and test not in found]:
            self._fail(missing[0], LookupError("pytest doesn't find this test"))
        session.items = items
        config.hook.pytest_collection_modifyitems(session=session, config=config, items=items)
        self._collected = list(dict.fromkeys(_selecting_ids(item)[0] for item in items))
        only_collects = self.suite.survey and not any("::" in test for test in selected)
        session.items = [] if self.failure or only_collects else items[self.first :]
        session.testscollected = len(session.items)
        config.hook.pytest_collection_finish(session=session)
        self.names = [item.nodeid for item in session.items]
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makeitem(self, obj: object) -> list[Any] | None:
        """Collect no test from an object of the answer's."""
        return [] if type(obj) is Remote else None

    def pytest_exception_interact(self, node: pytest.Collector, call: pytest.CallInfo[Any]) -> None:
        if call.when == "collect" and call.excinfo:
            self._fail(node.nodeid, call.excinfo.value)

    def pytest_runtestloop(self) -> bool | None:
        """Skip pytest's loop after an error in collection, for which it would spend long on formatting a traceback."""
        return True if self.failure else None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self.failure, self._has_passed, self._earlier_requests = None, False, self.link.request_count
        self.link.last_result = ()
        if self.observer:
            self.observer.begin()
        result = yield
        if not self.link.lost:
            ended = self.failure or (Result(item.nodeid, None) if self._has_passed else None)
            if ended and self.observer:
                ended = ended._replace(seen=self.observer.end(ended.error))
            self.results.append(ended)
        if self.link.lost or (self.failure and not self.every):
            # With `shouldstop`, pytest would format a traceback of its own, which takes longer than the whole run.
            item.session.shouldfail = "a test failed"
        self.failure = None
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[Any]) -> Generator[None, Any, Any]:
        raised = call.excinfo and call.excinfo.value  # before pytest puts its own in place of unittest's
        report = yield
        error = call.excinfo and call.excinfo.value
        is_skip = isinstance(error, pytest.skip.Exception | pytest.xfail.Exception)
        if error is not None and is_skip and self._answer_may_have_caused(item, raised or error):
            self._fail(item.nodeid, AssertionError(f"it gave up after trying the answer ({error})"))
        self._error = (error or AssertionError(str(report.longrepr))) if report.failed else None
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Record a report. A failure that a conftest's hook has turned into a skip stays one."""
        if report.failed or (report.skipped and self._error):
            self._fail(report.nodeid, self._error or AssertionError(str(report.longrepr)))
        self._has_passed |= report.passed and report.when == "call"

    def _fail(self, name: str, error: BaseException) -> None:
        statement = failed_statement(error, self._sources, self.link.last_result)
        error = AssertionError(error.msg) if isinstance(error, pytest.fail.Exception) else error
        self.failure = self.failure or Result(f"{name}: {statement}" if statement else name, error)

    def _has_failed_test(self) -> bool:
        return any(result and result.error for result in self.results)

    def _answer_may_have_caused(self, item: pytest.Item, skip: BaseException) -> bool:
        if self.link.request_count == self._earlier_requests or _is_marked(item):
            return False
        return not _is_unconditional(skip, self._sources, {SOLUTION, *(name for name, _, _ in self.suite.modules)})


def _selecting_ids(item: pytest.Item) -> list[str]:
    """Return the ids that select a test: first its own without parameters, then its file's, class's and full id."""
    assert item.parent
    own = f"{item.parent.nodeid}::{getattr(item, 'originalname', item.name)}"
    return [own, *(node.nodeid for node in item.listchain())]


def _is_marked(item: pytest.Item) -> bool:
    """Return whether a unittest decorator marks a test, or its class, as skipped or as expected to fail."""
    owners = (getattr(item, "obj", None), getattr(item, "cls", None))
    return any(getattr(owner, mark, False) is True for owner in owners for mark in _UNITTEST_MARKS)


def _is_unconditional(skip: BaseException, sources: Mapping[str, str], answers_modules: Collection[str]) -> bool:
    """Return whether every answer reaches this skip: it is in a test or fixture itself, before any `return`.

    A skip under an `if` never counts, since a fixture may have got its condition from the answer.
    """
    places = frames_in(sources, skip)
    if not places and skip.__context__:  # pytest raises its own exception in place of unittest's
        places = frames_in(sources, skip.__context__)
    if len(places) != 1:
        return False
    frame, line = places[0]
    tree = ast.parse(sources[frame.f_code.co_filename])
    for function in (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)):
        returns = [node for node in ast.walk(function) if isinstance(node, ast.Return) and node.lineno < line]
        statements = [node for node in function.body if node.lineno <= line <= (node.end_lineno or line)]
        if statements and not returns and all(_always_skips(node, answers_modules) for node in statements):
            return True
    return False


def _always_skips(statement: ast.stmt, answers_modules: Collection[str]) -> bool:
    """Return whether a statement skips whatever the answer. `importorskip` doesn't for a module of the answer's."""
    match statement:
        case ast.Expr(ast.Call() as call) | ast.Assign(value=ast.Call() as call) | ast.Raise(ast.Call() as call):
            name = ast.unparse(call.func).rpartition(".")[2]
            if name == "importorskip" and call.args and isinstance(module := call.args[0], ast.Constant):
                return module.value not in answers_modules
            return name in _SKIP_CALLS
    return False


def record_calls() -> Callable[[], set[tuple[str, str]]]:
    """Start to record calls, in the answer's process. Return a function that lists the project's calls so far."""
    calls: set[tuple[str, str]] = set()

    def note(frame: FrameType, event: str, argument: Any) -> None:
        calls.add((frame.f_code.co_filename, frame.f_code.co_qualname))

    threading.settrace(note)
    sys.settrace(note)
    return lambda: _in_project(calls.copy())


def _in_project(places: Collection[tuple[str, Any]]) -> set[tuple[str, Any]]:
    prefix = f"{PROJECT_ROOT}/"
    return {(file.removeprefix(prefix), place) for file, place in places if file.startswith(prefix)}


class _LineRecorder:
    """A pytest plug-in that notes which lines of the tests' own files run, and whether a case could have failed."""

    def __init__(self) -> None:
        self.lines: set[tuple[str, int]] = set()
        self.can_fail = False

    def pytest_collection_finish(self) -> None:
        threading.settrace(self._note)
        sys.settrace(self._note)

    def pytest_sessionfinish(self) -> None:
        sys.settrace(None)

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.can_fail |= report.passed and report.when == "call" and not hasattr(report, "wasxfail")

    def _note(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not frame.f_code.co_filename.startswith(PROJECT_ROOT):
            return None
        if event == "line":
            self.lines.add((frame.f_code.co_filename, frame.f_lineno))
        return self._note


class _DoctestChecker(doctest.OutputChecker):
    """Accepts an exception's name with or without its module, which depends on how its file was run."""

    def __init__(self, exceptions: Collection[str | None]) -> None:
        self.exceptions = exceptions

    def check_output(self, want: str, got: str, optionflags: int) -> bool:
        if want in self.exceptions:
            want, got = _MODULE_PREFIX.sub("", want), _MODULE_PREFIX.sub("", got)
        return super().check_output(want, got, optionflags)


def run_doctest(text: str, names: dict[str, Any]) -> tuple[str, BaseException] | None:
    """Run a doctest, and return the first example that fails with its error. `...` stands for any text."""
    test = doctest.DocTestParser().get_doctest(text, names, "doctest", None, 0)
    checker = _DoctestChecker({example.exc_msg for example in test.examples})
    try:
        doctest.DebugRunner(checker, verbose=False, optionflags=doctest.ELLIPSIS).run(test)
    except doctest.DocTestFailure as failure:
        want, got = (_shown_output(output, failure.example) for output in (failure.example.want, failure.got))
        message = f"expected {want}, got {got}"
        if failure.example.exc_msg:
            return failure.example.source.strip(), Mismatch(message, got, want)
        return failure.example.source.strip(), Mismatch(message, failure.got.strip(), failure.example.want.strip())
    except doctest.UnexpectedException as failure:
        return failure.example.source.strip(), failure.exc_info[1]
    return None


def _shown_output(output: str, example: doctest.Example) -> str:
    """Return the part of an example's output that a verdict shows. Of a traceback, that is the last line."""
    output = output.strip()
    return (output.rpartition("\n")[2] if example.exc_msg else output)[: MAX_DETAIL // 3] or "nothing"

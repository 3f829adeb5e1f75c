"""Find out from pytest itself which tests a project has, and which code each of them runs."""

import sys
import threading
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any, NamedTuple

from .modules import ROOT


class Findings(NamedTuple):
    """What one run of pytest has shown. Paths are the project's own."""

    tests: list[str]  # the ids that were collected, without their parameters
    can_fail: bool  # whether a case has passed that wasn't marked xfail
    lines: set[tuple[str, int]]  # that ran in the tests' files, by path and number
    calls: set[tuple[str, str]]  # the project's functions that ran, by path and qualified name


def record_calls() -> Callable[[], set[tuple[str, str]]]:
    """In the answer's process, start to note each function that is called. The result gives those so far."""
    calls: set[tuple[str, str]] = set()

    def note(frame: FrameType, event: str, argument: Any) -> None:
        calls.add((frame.f_code.co_filename, frame.f_code.co_qualname))

    threading.settrace(note)
    sys.settrace(note)
    return lambda: _in_project(calls.copy())


def _in_project(places: Collection[tuple[str, Any]]) -> set[tuple[str, Any]]:
    return {(file.removeprefix(f"{ROOT}/"), place) for file, place in places if file.startswith(f"{ROOT}/")}


class LineRecorder:
    """A pytest plug-in that notes which lines of the tests' own files run, and whether a case could have failed."""

    def __init__(self) -> None:
        self._lines: set[tuple[str, int]] = set()
        self.can_fail = False

    @property
    def lines(self) -> set[tuple[str, int]]:
        return _in_project(self._lines)

    def pytest_collection_finish(self) -> None:
        threading.settrace(self._note)
        sys.settrace(self._note)

    def pytest_sessionfinish(self) -> None:
        sys.settrace(None)

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.can_fail |= report.passed and report.when == "call" and not hasattr(report, "wasxfail")

    def _note(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not frame.f_code.co_filename.startswith(ROOT):
            return None
        if event == "line":
            self._lines.add((frame.f_code.co_filename, frame.f_lineno))
        return self._note

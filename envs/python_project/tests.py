"""Find out which of a project's tests check which function, by running them in the sandbox.

pytest itself collects and runs them. A test is kept if the project's own code passes it, and a hole if its tests then
fail with nothing in it.
"""

import ast
import doctest
import re
import zlib
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache
from multiprocessing.pool import ThreadPool
from typing import NamedTuple, TypeVar

from anchordlm.core.task import Task
from anchordlm.envs.python_project.files import File, ProjectFiles
from anchordlm.envs.python_project.source import Documented, Function, examples
from anchordlm.rewards import Status, Verdict, verdicts
from anchordlm.rewards.execution import run_survey
from anchordlm.rewards.programs import do_nothing
from anchordlm.rewards.pytest_files import Assertions, find_assertions, uncalled_tests
from anchordlm.rewards.sandbox.pool import POOL_SIZE
from anchordlm.rewards.sandbox.protocol import Findings, Statements, loads
from anchordlm.rewards.shadowing import replaced_by_star_imports
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import bar

_MAX_TESTS = 1000  # for one function, since every answer is run against them all
_EMPTY_HOLE_SECONDS = 0.25  # the least time that an empty hole gets; without one of its lines, a loop may never end
Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def in_parallel(name: str, trial: Callable[[Item], Outcome], items: Sequence[Item]) -> Iterator[tuple[Item, Outcome]]:
    """Run `trial` on the items in threads, with a progress bar, and yield each item with its outcome, in order."""
    if not items:
        return
    # These threads are daemons, so Ctrl-C waits for no trial. The extra one prepares a job while the others wait.
    with bar(name, len(items)) as progress, ThreadPool(POOL_SIZE + 1) as threads:
        for pair in zip(items, threads.imap(trial, items), strict=True):
            yield pair
            progress.update()


def _cause_of(verdict: Verdict) -> str:
    """Say on one line why a trial failed. A fault of the sandbox says nothing about the project, so it is raised."""
    if verdict.status is Status.GRADER_FAULT:
        raise InputError(f"The sandbox failed while it tried the project's tests ({verdict.detail}). Try again.")
    return f"{' '.join(verdict.detail.split()):.240}"


class Test(NamedTuple):
    text: str  # a doctest, or pytest's id
    is_sound: bool  # whether it checks a result, and has no check that can't fail
    file: File | None = None  # for pytest


class ProjectTests:
    """The project's pytest tests that its own code passes, by the functions that they run."""

    def __init__(self, files: ProjectFiles) -> None:
        self.left_out: dict[str, str] = {}  # the cause for each test, or whole file of tests, that isn't used
        self._files, self._assertions = files, cache(_assertions)
        self._words = lru_cache(maxsize=64)(self._words_around)
        self._broken: dict[tuple[File, ...], str] = {}  # why these conftests can't be loaded
        self._running: dict[tuple[str, str], list[Test]] = defaultdict(list)  # by a function's path and name
        self._named: dict[str, set[str]] = defaultdict(set)  # by path: the functions that a test both runs and names
        test_files = [file for file in files.by_path.values() if file.has_tests]
        collected: list[tuple[File, str]] = []
        for file, found in in_parallel("finding tests", self._collect, test_files):
            if isinstance(found, str):
                self.left_out[str(file.path)] = found
            else:
                collected += [(file, test) for test in found.tests]
        for (file, test), found in in_parallel("running tests", lambda pair: self._survey(*pair), collected):
            cause = found if isinstance(found, str) else self._add(file, test, found)
            if cause:
                self.left_out[test] = cause

    def may_test(self, file: File) -> bool:
        """Whether any of a file's functions may have a test. This is decided without parsing it."""
        return ">>>" in file.source or str(file.path) in self._named

    def by_function(self, functions: Sequence[Function], tree: ast.Module, file: File) -> dict[str, list[Test]]:
        """Return the tests of each function that a test names.

        They are its own doctests, those of its class or module that name it, and every pytest test that runs it.
        """
        doctest_of, path = cache(_doctest), str(file.path)
        tested = {}
        for function in functions:
            others = map(doctest_of, filter(None, (tree, function.owner)))
            naming = (test for test in others if _known_as(function.name) in re.findall(r"\w+", test.text))
            doctests = [test for test in (doctest_of(function.node), *naming) if test.text]
            if doctests or function.name in self._named.get(path, ()):
                tested[function.name] = doctests + self._running.get((path, function.name), [])
        return tested

    def _collect(self, file: File) -> Findings | str:
        conftests = tuple(self._files.conftests(file))
        found = self._broken.get(conftests) or self._survey(file, str(file.path))
        if isinstance(found, str) and found.startswith("conftest.py:"):
            self._broken[conftests] = found
        return found

    def _survey(self, file: File, selected: str) -> Findings | str:
        """Run one test, or collect those of a whole file. Return what was found, or why it failed."""
        modules, test_modules = self._files.modules(None, (file,))
        starred = replaced_by_star_imports(*((source for _, _, source in side) for side in (test_modules, modules)))
        verdict = run_survey(Statements("", "", "", (), tuple(starred), modules, test_modules, (selected,)))
        if verdict.status is not Status.PASSED or not verdict.outputs:
            return _cause_of(verdict).removeprefix(f"{selected}: ")
        return Findings(*loads(loads(zlib.decompress(verdict.outputs))[0]))

    def _add(self, file: File, name: str, found: Findings) -> str | None:
        """Note the functions that a passing test has run. If it could never fail, return why instead."""
        if not found.can_fail:
            return "it is skipped, or marked xfail"
        lines = [(self._assertions(self._files.at(path)), line) for path, line in sorted(found.lines)]
        flaw = next((held.flaws[line] for held, line in lines if line in held.flaws), None)
        has_check = any(line in held.checks for held, line in lines)
        if flaw and not has_check:
            return flaw
        test, words = Test(name, has_check and not flaw, file), self._words(file)
        for path, function in found.calls:
            self._running[path, function].append(test)
            if _known_as(function) in words:
                self._named[path].add(function)
        return None

    def _words_around(self, file: File) -> set[str]:
        """Return the words of a test file, its conftests and its helpers."""
        _, test_modules = self._files.modules(None, (file,))
        return {word for _, _, source in test_modules for word in re.findall(r"\w+", source)}


def _assertions(file: File) -> Assertions:
    tree = file.parse()
    return find_assertions(tree, set(uncalled_tests(tree)))


def _known_as(function: str) -> str:
    """Return the name by which tests know a function. A special method, such as `__len__`, has its class's name."""
    owner, _, name = function.rpartition(".")
    return owner if owner and name.startswith("__") else name


def _doctest(node: Documented) -> Test:
    text = examples(node)
    try:
        run = [each for each in doctest.DocTestParser().get_examples(text) if not each.options.get(doctest.SKIP)]
    except ValueError:  # the sandbox will fail it, with the cause
        run = []
    return Test(text, any(example.want or "assert" in example.source for example in run))


MakeTask = Callable[[Sequence[Test]], Task]  # makes one hole's task with the given tests


class TriedHoles(NamedTuple):
    """The outcome of trying one function's holes."""

    tasks: list[Task]
    causes: list[str]  # one for each hole that is left out
    dropped: dict[str, str]  # the cause for each test that is left out, by its name


def try_holes(holes: Sequence[MakeTask], tests: Sequence[Test]) -> TriedHoles:
    """Drop the tests that a function's own code fails, and then its holes that the other tests don't check.

    With its reference in place, the file is the same for all the holes, so the tests are tried on only the first.
    """
    if not holes:
        return TriedHoles([], [], {})
    if len(tests) > _MAX_TESTS:
        return TriedHoles([], [f"are run by over {_MAX_TESTS:,} tests"] * len(holes), {})

    @cache
    def reference(*chosen: Test) -> Verdict:
        task = holes[0](chosen)
        return _grade(task, task.reference or "")

    kept, dropped = list(tests), {}
    while kept and reference(*kept).status is not Status.PASSED:
        test = kept.pop(_first_failing(kept, reference))
        name = test.text if test.file else f"a doctest of {holes[0](()).problem}"
        dropped[name] = _cause_of(reference(test)).removeprefix(f"{name}: ") or "it fails after another test"
    if not kept:
        return TriedHoles([], ["fail their own tests in the sandbox"] * len(holes), dropped)
    seconds = _EMPTY_HOLE_SECONDS + 5 * reference(*kept).cpu_seconds
    causes = [_why_unchecked(hole, kept, seconds) for hole in holes]
    tasks = [hole(kept) for hole, cause in zip(holes, causes, strict=True) if not cause]
    return TriedHoles(tasks, list(filter(None, causes)), dropped)


def _first_failing(tests: Sequence[Test], reference: Callable[..., Verdict]) -> int:
    """Find the first test that fails after those before it. It may pass alone, as when two tests fill one list."""
    lengths = range(1, len(tests))
    return bisect_left(lengths, True, key=lambda length: reference(*tests[:length]).status is not Status.PASSED)


def _why_unchecked(hole: MakeTask, tests: Sequence[Test], seconds: float) -> str | None:
    """Return why these tests don't check a hole, or None if they do.

    An empty hole can make a test crash that would take any wrong value, so a crash counts only in a sound test.
    """

    def when_empty(chosen: Sequence[Test]) -> Status:
        task = replace(hole(chosen), cpu_seconds=seconds)
        return _grade(task, do_nothing(task)).status

    if (status := when_empty(tests)) is Status.PASSED:
        return "pass their tests when left empty"
    sound = [test for test in tests if test.is_sound]
    if status is Status.WRONG_ANSWER or len(sound) == len(tests) or (sound and when_empty(sound) is not Status.PASSED):
        return None
    return "have no test that asserts anything of their result"


def _grade(task: Task, answer: str) -> Verdict:
    (verdict,) = verdicts([task], [answer])
    _cause_of(verdict)  # raises if the sandbox itself failed
    return verdict

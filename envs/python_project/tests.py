"""Which of a project's tests are about which function. pytest itself collects and runs them, in the sandbox."""

import ast
import doctest
import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from anchordlm.envs.python_project.doctests import Documented, examples
from anchordlm.envs.python_project.files import File, Files
from anchordlm.envs.python_project.functions import Function
from anchordlm.envs.python_project.trials import cause_of, in_parallel
from anchordlm.rewards import Status
from anchordlm.rewards.assertions import Assertions, assertions
from anchordlm.rewards.execution import run_survey
from anchordlm.rewards.pytest_files import left_to_pytest, replaced_by_stars
from anchordlm.rewards.sandbox.jobs import Statements
from anchordlm.rewards.sandbox.survey import Findings
from anchordlm.rewards.sandbox.wire import loads


class Test(NamedTuple):
    text: str  # a doctest, or pytest's id
    is_sound: bool  # whether it checks a result, and has no check that can't fail
    file: File | None = None  # for pytest


class Tests:
    """The project's pytest tests that its own code passes, by the functions that they run."""

    def __init__(self, files: Files) -> None:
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
            if cause := found if isinstance(found, str) else self._add(file, test, found):
                self.left_out[test] = cause

    def may_test(self, file: File) -> bool:
        """Whether any of its functions may have a test. It takes no parsing."""
        return ">>>" in file.source or str(file.path) in self._named

    def of(self, functions: Sequence[Function], tree: ast.Module, file: File) -> dict[str, list[Test]]:
        """Give the tests of each function that a test names.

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
        """Run one test, or collect those of a whole file. If that fails, the result is the cause."""
        modules, test_modules = self._files.modules(None, (file,))
        starred = replaced_by_stars(*((source for _, _, source in side) for side in (test_modules, modules)))
        verdict = run_survey(Statements("", "", "", (), tuple(starred), modules, test_modules, (selected,)))
        if verdict.status is not Status.PASSED or not verdict.outputs:
            return cause_of(verdict).removeprefix(f"{selected}: ")
        return Findings(*loads(loads(zlib.decompress(verdict.outputs))[0]))

    def _add(self, file: File, name: str, found: Findings) -> str | None:
        """Note the functions that a passing test has run. If it could never fail, give the cause in place of that."""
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
        """The words of a test file, its conftests and its helpers."""
        _, test_modules = self._files.modules(None, (file,))
        return {word for _, _, source in test_modules for word in re.findall(r"\w+", source)}


def _assertions(file: File) -> Assertions:
    tree = file.parse()
    return assertions(tree, set(left_to_pytest(tree)))


def _known_as(function: str) -> str:
    """The name by which tests know a function. A special method, such as `__len__`, goes by its class's name."""
    owner, _, name = function.rpartition(".")
    return owner if owner and name.startswith("__") else name


def _doctest(node: Documented) -> Test:
    text = examples(node)
    try:
        run = [each for each in doctest.DocTestParser().get_examples(text) if not each.options.get(doctest.SKIP)]
    except ValueError:  # the sandbox will fail it, with the cause
        run = []
    return Test(text, any(example.want or "assert" in example.source for example in run))

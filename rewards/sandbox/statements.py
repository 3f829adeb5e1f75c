"""Python tests: statements and doctests first, and then whatever pytest is to run."""

import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

from . import answer
from .failures import SHOWN, failed_statement
from .imports import importable, in_answers_process
from .jobs import SOLUTION, Job, Statements, is_doctest
from .module_patches import patch, patch_sender, patch_targets
from .namespace import Fallback, prepare
from .process import Processes
from .rpc import Connection, Lost
from .suites import PASSED, Outcome, Suite, attempt, compiled, outcome_of
from .surroundings import shared_surroundings

_SEED = random.seed
_SURROUNDINGS = ("warnings", "assertWarns", "environ", "chdir")  # words that show that statements use them


class StatementSuite(Suite):
    def __init__(self, job: Job, processes: Processes) -> None:
        super().__init__(job, processes)
        assert isinstance(job.suite, Statements)
        self.suite = suite = job.suite
        self.script = prepare(suite.setup, suite.harness, suite.tests)
        self.count = max(1, len(suite.tests) + bool(suite.selected))  # until pytest has collected its own
        self._imports = bool(suite.modules or suite.selected) or SOLUTION in self.script.text
        hides_a_module = any(name in sys.stdlib_module_names for name, _, _ in suite.modules)
        self.leaves_traces = self.script.leaves_traces or bool(suite.selected) or hides_a_module
        self._failed: dict[int, str | None] = {}  # by the test's index: the statement that failed
        self._pytest_done = 0  # of pytest's tests, skipped ones too; after a crash it goes on from there

    def name(self, index: int) -> str:
        plain = self.suite.tests[index].rpartition("\nassert ")[2] if index < len(self.suite.tests) else "the program"
        return self._failed.get(index) or (plain.partition("\n")[0] if is_doctest(plain) else plain)[:SHOWN]

    def run(self, first: int) -> Iterator[Outcome]:
        suite = self.suite
        codes = compiled("" if suite.modules else suite.program, suite.setup)
        link = self.processes.start_python(self.launch, ("serve", codes, suite.modules, bool(suite.tests)))
        text = "\n".join([self.script.text, *(source for _, _, source in suite.test_modules)])
        names: dict[str, Any] = {"__name__": "__main__", "__builtins__": Fallback(link, text, suite.shadowed)}
        random.seed = lambda *given, **named: _seed_both(link, *given, **named)
        _SEED(0)

        def load() -> None:
            link.wait()
            self._forward_patches(link, text)
            if any(word in self.script.text for word in _SURROUNDINGS):
                surroundings.enter_context(shared_surroundings(link, suite.modules, partial(in_answers_process, link)))
            for code in self.script.prelude:
                exec(code, names)

        imports = importable(suite, link, names["__builtins__"]) if self._imports else nullcontext()
        with imports, ExitStack() as surroundings:
            if (outcome := attempt(link, load)) != PASSED or not (suite.tests or suite.selected):
                yield from [outcome] * (self.count - first)
                return
            for index in range(first, len(suite.tests)):
                yield attempt(link, self._test, index, names, link)
            if suite.selected:
                surroundings.close()  # pytest's run shares them anew
                names["__builtins__"].update(names)  # what the statements have defined
                yield from self._pytest(max(first, len(suite.tests)), link)

    def _forward_patches(self, link: Connection, text: str) -> None:
        own = ("answer", SOLUTION, *(name for name, _, _ in self.suite.modules))
        if targets := patch_targets(text, (*own, *(name for name, _, _ in self.suite.test_modules))):
            link.before_request.append(patch_sender(targets, partial(in_answers_process(link, patch), own)))

    def _test(self, index: int, names: dict[str, Any], link: Connection) -> None:
        link.last_result = ()
        if is_doctest(test := self.suite.tests[index]):
            from .doctests import first_failure  # slow to import, so a server that needs it has done so

            if failure := first_failure(test, names):
                self._failed[index] = failure[0][:SHOWN]
                raise failure[1]
        try:
            exec(self.script.tests[index], names)
        except Exception as error:
            self._failed[index] = failed_statement(error, self.script.sources, link.last_result)
            raise

    def _pytest(self, index: int, link: Connection) -> Iterator[Outcome]:
        """`index` is that of the next outcome. A skipped test has none, so it counts neither way."""
        from .pytest_run import PytestRun, Result

        run = PytestRun(self.suite, link, self._pytest_done, self.job.every)
        run.run()
        self.recorded += run.recorded
        self._pytest_done += len(run.results)
        results, waiting = list(filter(None, run.results)), run.names[len(run.results) :]
        if not (index or results):
            results = [Result("pytest", RuntimeError("no test ran"))]
        self.count = index + len(results) + len(waiting)
        for position, (name, error) in enumerate(results, index):
            self._failed[position] = name
            if link.lost and position == index + len(results) - 1:
                raise Lost
            yield outcome_of(error) if error else PASSED


def _seed_both(link: Connection, a: Any = None, version: int = 2) -> None:
    """In place of `random.seed`, since a test that seeds means the answer's draws too."""
    _SEED(a, version)
    link.call(answer.SEED, (a, version), {})

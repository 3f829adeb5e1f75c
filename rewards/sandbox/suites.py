"""The four kinds of test. Each runner starts at a given test, and yields an outcome for each that ends."""

import json
import marshal
import math
import os
import pickle
import random
import re
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from . import answer
from .failures import SHOWN, brief, failed_statement
from .jobs import SECRET, Calls, Commands, Job, Launch, Statements, Status, Streams
from .matching import close, same_output
from .namespace import Fallback, prepare
from .process import Ending, Processes
from .rpc import Connection, Lost

Outcome = tuple[Status, str]
PASSED: Outcome = (Status.PASSED, "")
_SEED = random.seed
_BUILD_SECONDS, _BUILD_MEMORY_MB, _BUILD_FILE_BYTES = 60, 4096, 2**28


class Suite:
    count = 1
    leaves_traces = False

    def __init__(self, job: Job, processes: Processes) -> None:
        self.job, self.processes = job, processes
        self.launch = Launch("python", job.cpu_seconds, job.memory_mb)
        self.recorded: list[bytes] = []

    def run(self, first: int) -> Iterator[Outcome]:
        raise NotImplementedError

    def name(self, index: int) -> str:
        return f"input {index + 1}"


class StatementSuite(Suite):
    def __init__(self, job: Job, processes: Processes) -> None:
        super().__init__(job, processes)
        assert isinstance(job.suite, Statements)
        self.suite, self.script = job.suite, prepare(job.suite.setup, job.suite.harness, job.suite.tests)
        self.count, self.leaves_traces = max(1, len(job.suite.tests)), self.script.leaves_traces
        self._failed: dict[int, str | None] = {}  # within tests that aren't one plain assert

    def name(self, index: int) -> str:
        if not self.suite.tests:
            return "the program"
        return self._failed.get(index) or self.suite.tests[index].rpartition("\nassert ")[2][:SHOWN]

    def run(self, first: int) -> Iterator[Outcome]:
        link = self.processes.start_python(self.launch, ("serve", _compiled(self.suite.program, self.suite.setup)))
        names = {"__name__": "__main__", "__builtins__": Fallback(link, self.script, self.suite.shadowed)}
        random.seed = lambda *given, **named: _seed_both(link, *given, **named)
        _SEED(0)

        def load() -> None:
            link.wait()
            for code in self.script.prelude:
                exec(code, names)

        def test(index: int) -> None:
            try:
                exec(self.script.tests[index], names)
            except Exception as error:
                if not re.fullmatch(r"assert.*", self.suite.tests[index]):
                    self._failed[index] = failed_statement(error, self.script.sources, link.last_result)
                raise

        if (outcome := _attempt(link, load)) != PASSED or not self.script.tests:
            yield from [outcome] * (self.count - first)
            return
        for index in range(first, self.count):
            yield _attempt(link, test, index)


class CaseSuite(Suite):
    def __init__(self, job: Job, processes: Processes) -> None:
        super().__init__(job, processes)
        assert isinstance(job.suite, Calls | Streams)
        self.inputs: list[bytes] = pickle.loads(zlib.decompress(job.suite.inputs))
        self.outputs: list[bytes] | None = job.suite.outputs and pickle.loads(zlib.decompress(job.suite.outputs))  # type: ignore[assignment]
        self.count, self.tolerance = len(self.inputs), job.suite.tolerance

    def name(self, index: int) -> str:
        return f"input {index + 1}, {brief(pickle.loads(self.inputs[index]))}"


class CallSuite(CaseSuite):
    """All inputs go at once, and the results stream back. The expected ones stay here."""

    def run(self, first: int) -> Iterator[Outcome]:
        suite = self.job.suite
        assert isinstance(suite, Calls)
        task = ("calls", _compiled(suite.program), suite.function, self.inputs[first:])
        link = self.processes.start_python(self.launch, task)
        rule = suite.rule and compile(suite.rule, "<rule>", "eval")
        helpers = {
            "json": json,
            "math": math,
            "close": lambda result, expected: close(result, expected, self.tolerance),
        }

        def check(index: int) -> None:
            result = link.wait()
            if self.outputs is None:
                self.recorded.append(pickle.dumps(result))
                return
            expected = pickle.loads(self.outputs[index])
            try:
                if rule:
                    values = {"args": pickle.loads(self.inputs[index]), "result": result, "expected": expected}
                    if eval(rule, helpers | values):
                        return
                elif close(result, expected, self.tolerance):
                    return
            except (TypeError, ValueError, ArithmeticError):  # a result of the wrong kind
                pass
            raise AssertionError(f"expected {brief(expected)}, got {brief(result)}")

        if (outcome := _attempt(link, link.wait)) != PASSED:
            yield from [outcome] * (self.count - first)
            return
        for index in range(first, self.count):
            yield _attempt(link, check, index)


class StreamSuite(CaseSuite):
    """A process for each input, with real files for its standard streams."""

    def run(self, first: int) -> Iterator[Outcome]:
        expected = pickle.loads(self.outputs[first]) if self.outputs else ""
        launch = self.launch._replace(file_bytes=max(self.launch.file_bytes, 2 * len(expected)))
        assert isinstance(self.job.suite, Streams)
        with _file(pickle.loads(self.inputs[first])) as given, _file() as output, _file() as errors:
            streams = [file.fileno() for file in (given, output, errors)]
            self.processes.start_python(launch, ("script", _compiled(self.job.suite.program)), streams)
            ending, printed, complaint = self.processes.end(kill=False), _read(output), _read(errors)
        if ending.code == answer.OUT_OF_MEMORY and not ending.broke:
            yield Status.OUT_OF_MEMORY, "MemoryError"
        elif ending.broke or ending.code:
            yield ending.broke or (Status.EXCEPTION, complaint[-SHOWN:].strip() or ending.cause[1])
        elif self.outputs is None:
            self.recorded.append(pickle.dumps(printed))
            yield PASSED
        elif same_output(printed, expected, self.tolerance):
            yield PASSED
        else:
            yield Status.WRONG_ANSWER, f"expected {brief(expected)}, got {brief(printed)}"


class CommandSuite(Suite):
    def name(self, index: int) -> str:
        return "the tests"

    def run(self, first: int) -> Iterator[Outcome]:
        suite, secret = self.job.suite, os.urandom(16).hex()
        assert isinstance(suite, Commands)
        for name, text in suite.files:
            Path(name).write_text(text.replace(SECRET, secret), errors="replace")
        launch = self.launch._replace(kind="program", command=suite.run, environment=suite.environment)
        for command in suite.build:
            limits = (_BUILD_SECONDS, _BUILD_MEMORY_MB, _BUILD_FILE_BYTES)
            ending, printed, complaint = self._execute(Launch("compiler", *limits, command, suite.environment))
            if ending.broke or ending.code:
                lines = (printed + complaint).splitlines()
                first_error = next((line for line in lines if "error" in line), " ".join(lines))
                yield ending.broke or (Status.SYNTAX_ERROR, first_error[:SHOWN])
                return
        for name, _ in suite.files if suite.build else ():
            Path(name).unlink()
        ending, printed, complaint = self._execute(launch)
        if ending.broke or secret in printed:
            yield ending.broke or PASSED
            return
        line, status = next(
            ((line, status) for phrase, status in suite.signs for line in complaint.splitlines() if phrase in line),
            (complaint.strip().partition("\n")[0] or ending.cause[1], Status.EXCEPTION),
        )
        yield Status(status), line.strip()[:SHOWN]

    def _execute(self, launch: Launch) -> tuple[Ending, str, str]:
        with _file() as output, _file() as errors:
            self.processes.start(launch, (None, output.fileno(), errors.fileno()))
            return self.processes.end(kill=False), _read(output), _read(errors)


SUITES = {Statements: StatementSuite, Calls: CallSuite, Streams: StreamSuite, Commands: CommandSuite}


def _seed_both(link: Connection, a: Any = None, version: int = 2) -> None:
    """In place of `random.seed`, since a test that seeds means the answer's draws too."""
    _SEED(a, version)
    link.call(answer.SEED, (a, version), {})


def _attempt(link: Connection, function: Any, *args: Any) -> Outcome:
    """Only returning from `function`, here in the judge, is a pass."""
    outcome = PASSED
    try:
        function(*args)
    except Lost:
        raise
    except BaseException as error:
        status = Status.OUT_OF_MEMORY if isinstance(error, MemoryError) else Status.EXCEPTION
        try:
            message = str(error)[:SHOWN]
        except Exception:
            message = ""
        wrong = isinstance(error, AssertionError)
        outcome = (Status.WRONG_ANSWER, message) if wrong else (status, f"{type(error).__name__}: {message}")
    if link.lost:
        raise Lost
    return outcome


def _compiled(*sources: str) -> list[bytes]:
    """Here, because compiling in a fresh fork copies many pages of memory."""
    return [marshal.dumps(compile(source, "<answer>", "exec", dont_inherit=True)) for source in sources if source]


def _file(text: str = "") -> IO[bytes]:
    file = tempfile.TemporaryFile(dir=".")  # noqa: SIM115
    file.write(text.encode())
    file.seek(0)
    return file


def _read(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")

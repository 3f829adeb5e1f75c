"""Suites of cases and of commands. Any suite starts at a given test, and yields an outcome for each that ends."""

import json
import marshal
import math
import os
import pickle
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from . import answer
from .failures import SHOWN, brief
from .jobs import SECRET, Calls, Commands, Job, Launch, Status, Streams
from .matching import close, same_output
from .process import Ending, Processes
from .rpc import Connection, Lost

Outcome = tuple[Status, str]
PASSED: Outcome = (Status.PASSED, "")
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
        task = ("calls", compiled(suite.program), suite.function, self.inputs[first:])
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

        if (outcome := attempt(link, link.wait)) != PASSED:
            yield from [outcome] * (self.count - first)
            return
        for index in range(first, self.count):
            yield attempt(link, check, index)


class StreamSuite(CaseSuite):
    """A process for each input, with real files for its standard streams."""

    def run(self, first: int) -> Iterator[Outcome]:
        expected = pickle.loads(self.outputs[first]) if self.outputs else ""
        launch = self.launch._replace(file_bytes=max(self.launch.file_bytes, 2 * len(expected)))
        assert isinstance(self.job.suite, Streams)
        with _file(pickle.loads(self.inputs[first])) as given, _file() as output, _file() as errors:
            streams = [file.fileno() for file in (given, output, errors)]
            self.processes.start_python(launch, ("script", compiled(self.job.suite.program)), streams)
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


def attempt(link: Connection, function: Any, *args: Any) -> Outcome:
    """Only returning from `function`, here in the judge, is a pass."""
    outcome = PASSED
    try:
        function(*args)
    except Lost:
        raise
    except BaseException as error:
        outcome = outcome_of(error)
    if link.lost:
        raise Lost
    return outcome


def outcome_of(error: BaseException) -> Outcome:
    status = Status.OUT_OF_MEMORY if isinstance(error, MemoryError) else Status.EXCEPTION
    try:
        message = str(error)[:SHOWN]
    except Exception:
        message = ""
    wrong = isinstance(error, AssertionError)
    return (Status.WRONG_ANSWER, message) if wrong else (status, f"{type(error).__name__}: {message}")


def compiled(*sources: str) -> list[bytes]:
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

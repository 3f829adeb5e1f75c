"""The judge, which reads jobs, runs their tests against answers in other processes, and gives the verdicts.

It is confined as an answer is, because tests may be model-written too. The suites that compare outputs or run commands
are here. The suite of Python tests is in statements.py.
"""

import cmath
import json
import math
import os
import pickle
import re
import resource
import socket
import sys
import tempfile
import warnings
import zlib
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

from . import answer
from .protocol import (
    JUDGE_RETIRED,
    SECRET,
    Calls,
    Channel,
    Commands,
    Invocation,
    Job,
    Launch,
    Observation,
    Statements,
    Status,
    Streams,
    Verdict,
    dumps,
    loads,
)
from .rpc import ConnectionLost
from .statements import StatementSuite
from .suite import MAX_DETAIL, PASSED, Ending, Launcher, Outcome, Suite, attempt, brief_repr, compile_answer

MAX_DEATHS = 3  # after this many timeouts and crashes, the tests that are left count as failed
_RETIRE_ABOVE = 256 * 2**20 // (1 if sys.platform == "darwin" else 1024)  # 256 MiB, in the units of ru_maxrss
_BUILD_SECONDS, _BUILD_MEMORY_MB, _BUILD_FILE_BYTES = 60, 4096, 2**28
_RELATIVE_TOLERANCE = 1e-7
_NUMBER = re.compile(r"[-+]?(\d{1,400}\.?\d{0,400}|\.\d{1,400})([eE][-+]?\d{1,3})?")


def serve(server: socket.socket, main_process: Channel) -> int:
    """Judge the jobs that the main process sends, and return the exit code."""
    launcher, folder = Launcher(server), os.getcwd()  # noqa: PTH109
    warnings.simplefilter("ignore")
    while True:
        try:
            job = Job.rebuild(*loads(main_process.receive()))
        except EOFError:
            return 0
        launcher.cpu_seconds = 0.0
        try:
            suite = _SUITES[type(job.suite)](job, launcher)
            verdict, retire = _judge(suite), suite.taints_judge
        except SyntaxError as error:  # the answer was compiled before it came, so this is the task's own code
            verdict, retire = Verdict(Status.GRADER_FAULT, f"the tests don't compile: {error}"), False
        except Exception as error:
            verdict, retire = Verdict(Status.GRADER_FAULT, repr(error)), True
        os.chdir(folder)
        launcher.clean()
        main_process.send(dumps((verdict.status.value, *verdict[1:])))
        if retire or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss > _RETIRE_ABOVE:
            return JUDGE_RETIRED


def _judge(suite: Suite) -> Verdict:
    """Run a suite to its verdict. A process that dies fails the test that it was on, and a fresh one runs the rest."""
    outcomes: list[Outcome] = []
    failure, deaths = None, 0
    while len(outcomes) < suite.count and deaths < MAX_DEATHS and (suite.job.every or failure is None):
        try:
            for outcome in suite.run(len(outcomes)):
                outcomes.append(outcome)
                if outcome != PASSED and not suite.job.every:
                    break
            if suite.launcher.running and (exceeded := suite.launcher.end(kill=True).exceeded):
                outcomes[-1] = exceeded
            deaths += outcomes[-1][0] is Status.TIMEOUT
        except ConnectionLost:
            outcomes.append(suite.launcher.end(kill=False).cause)
            deaths += 1
        if outcomes[-1][0] is Status.GRADER_FAULT:
            return Verdict(*outcomes[-1])
        if failure is None and outcomes.count(PASSED) < len(outcomes):
            failure = next(index for index, outcome in enumerate(outcomes) if outcome != PASSED)
        suite.launcher.clean()
        if suite.observed and outcomes[-1][0] is Status.TIMEOUT:  # a try costs one time limit at most
            failure = len(outcomes) - 1
            break
    share, seconds = outcomes.count(PASSED) / suite.count, suite.launcher.cpu_seconds
    outputs = _report_each(suite, outcomes)
    if failure is None:
        outputs = zlib.compress(pickle.dumps(suite.recorded), 1) if suite.recorded else outputs
        return Verdict(Status.PASSED, "", share, seconds, outputs)
    return Verdict(outcomes[failure][0], _detail(suite, failure, outcomes[failure]), share, seconds, outputs)


def _detail(suite: Suite, index: int, outcome: Outcome) -> str:
    return "" if outcome == PASSED else ": ".join(filter(None, (suite.name(index), outcome[1])))


def _report_each(suite: Suite, outcomes: list[Outcome]) -> bytes | None:
    """For a try, list each test's status, detail and observation. Those that didn't run get the last status."""
    if not suite.observed:
        return None
    outcomes = outcomes + [(outcomes[-1][0], "not run")] * (suite.count - len(outcomes))
    return dumps(
        [
            (outcome[0].value, _detail(suite, index, outcome), tuple(suite.observed.get(index, Observation())))
            for index, outcome in enumerate(outcomes)
        ]
    )


class CaseSuite(Suite):
    """Tests that are given as inputs and expected outputs."""

    def __init__(self, job: Job, launcher: Launcher) -> None:
        super().__init__(job, launcher)
        assert isinstance(job.suite, Calls | Streams)
        self.inputs: list[bytes] = pickle.loads(zlib.decompress(job.suite.inputs))
        self.outputs: list[bytes] | None = None
        if job.suite.outputs:
            self.outputs = pickle.loads(zlib.decompress(job.suite.outputs))
        self.count, self.tolerance = len(self.inputs), job.suite.tolerance

    def name(self, index: int) -> str:
        return f"input {index + 1}, {brief_repr(pickle.loads(self.inputs[index]))}"


class CallSuite(CaseSuite):
    """Calls a function. All inputs are sent at once and the results stream back. The expected ones stay here."""

    def run(self, first: int) -> Iterator[Outcome]:
        suite = self.job.suite
        assert isinstance(suite, Calls)
        task = ("calls", compile_answer(suite.program), suite.function, self.inputs[first:])
        link = self.launcher.start_python(self.launch, task)
        rule = suite.rule and compile(suite.rule, "<rule>", "eval")

        def close(result: Any, expected: Any) -> bool:
            return _is_close(result, expected, self.tolerance)

        def check(index: int) -> None:
            result = link.wait()
            if self.outputs is None:
                self.recorded.append(pickle.dumps(result))
                return
            expected = pickle.loads(self.outputs[index])
            try:
                if rule:
                    values = {"args": pickle.loads(self.inputs[index]), "result": result, "expected": expected}
                    if eval(rule, {"json": json, "math": math, "close": close, **values}):
                        return
                elif close(result, expected):
                    return
            except (TypeError, ValueError, ArithmeticError):  # a result of the wrong kind
                pass
            raise AssertionError(f"expected {brief_repr(expected)}, got {brief_repr(result)}")

        if (outcome := attempt(link, link.wait)) != PASSED:
            yield from [outcome] * (self.count - first)
            return
        for index in range(first, self.count):
            yield attempt(link, check, index)


class StreamSuite(CaseSuite):
    """Runs a script in a new process for each input, with real files for its standard streams."""

    def run(self, first: int) -> Iterator[Outcome]:
        expected = pickle.loads(self.outputs[first]) if self.outputs else ""
        launch = self.launch._replace(file_bytes=max(self.launch.file_bytes, 2 * len(expected)))
        assert isinstance(self.job.suite, Streams)
        with (
            _temporary_file(pickle.loads(self.inputs[first])) as given,
            _temporary_file() as output,
            _temporary_file() as errors,
        ):
            streams = [file.fileno() for file in (given, output, errors)]
            self.launcher.start_python(launch, ("script", compile_answer(self.job.suite.program)), streams)
            ending, printed, error_text = self.launcher.end(kill=False), _read(output), _read(errors)
        if ending.code == answer.OUT_OF_MEMORY and not ending.exceeded:
            yield Status.OUT_OF_MEMORY, "MemoryError"
        elif ending.exceeded or ending.code:
            yield ending.exceeded or (Status.EXCEPTION, error_text[-MAX_DETAIL:].strip() or ending.cause[1])
        elif self.outputs is None:
            self.recorded.append(pickle.dumps(printed))
            yield PASSED
        elif _same_output(printed, expected, self.tolerance):
            yield PASSED
        else:
            yield Status.WRONG_ANSWER, f"expected {brief_repr(expected)}, got {brief_repr(printed)}"


class CommandSuite(Suite):
    """Builds and runs a program in another language, as a single test."""

    def run(self, first: int) -> Iterator[Outcome]:
        suite, secret = self.job.suite, os.urandom(16).hex()
        assert isinstance(suite, Commands)
        for name, text in suite.files:
            Path(name).write_text(text.replace(SECRET, secret), errors="replace")
        launch = self.launch._replace(kind="program", command=suite.run, environment=suite.environment)
        for command in suite.build:
            limits = (_BUILD_SECONDS, _BUILD_MEMORY_MB, _BUILD_FILE_BYTES)
            ending, printed, error_text = self._execute(Launch("compiler", *limits, command, suite.environment))
            if ending.exceeded or ending.code:
                lines = (printed + error_text).splitlines()
                first_error = next((line for line in lines if "error" in line), " ".join(lines))
                yield ending.exceeded or (Status.SYNTAX_ERROR, first_error[:MAX_DETAIL])
                return
        if suite.build:  # the sources hold the secret
            for name, _ in suite.files:
                Path(name).unlink()
        ending, printed, error_text = self._execute(launch)
        if ending.exceeded or secret in printed:
            yield ending.exceeded or PASSED
            return
        lines = error_text.splitlines()
        recognized = ((line, status) for phrase, status in suite.error_statuses for line in lines if phrase in line)
        first_line = error_text.strip().partition("\n")[0] or ending.cause[1]
        line, status = next(recognized, (first_line, Status.EXCEPTION))
        yield Status(status), line.strip()[:MAX_DETAIL]

    def _execute(self, launch: Launch) -> tuple[Ending, str, str]:
        with _temporary_file() as output, _temporary_file() as errors:
            self.launcher.start(launch, (None, output.fileno(), errors.fileno()))
            return self.launcher.end(kill=False), _read(output), _read(errors)


class InvocationSuite(Suite):
    """Calls a function of this package in a process of its own, and records the result, which must be plain data."""

    def run(self, first: int) -> Iterator[Outcome]:
        suite = self.job.suite
        assert isinstance(suite, Invocation)
        program = compile_answer(f"from {__package__}.{suite.module} import {suite.function}")
        link = self.launcher.start_python(self.launch, ("calls", program, suite.function, [suite.arguments]))

        def record() -> None:
            link.wait()  # for the import
            self.recorded.append(dumps(link.wait()))

        yield attempt(link, record)

    def name(self, index: int) -> str:
        return ""


_SUITES = {
    Statements: StatementSuite,
    Calls: CallSuite,
    Streams: StreamSuite,
    Commands: CommandSuite,
    Invocation: InvocationSuite,
}


def _temporary_file(text: str = "") -> IO[bytes]:
    file = tempfile.TemporaryFile(dir=".")  # noqa: SIM115
    file.write(text.encode())
    file.seek(0)
    return file


def _read(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


def _is_close(result: Any, expected: Any, tolerance: float) -> bool:
    """Compare two values. A float, however deep, may be off by `tolerance` or by one part in ten million."""
    if result == expected:
        return True
    if isinstance(expected, float | complex) or (type(expected) is int and type(result) is float):
        if not isinstance(result, int | float | complex):
            return False
        if cmath.isnan(expected):
            return cmath.isnan(result)
        relative = 0 if type(expected) is int else _RELATIVE_TOLERANCE
        return cmath.isclose(result, expected, rel_tol=relative, abs_tol=tolerance)
    if isinstance(expected, dict):
        same_keys = isinstance(result, dict) and result.keys() == expected.keys()
        return same_keys and all(_is_close(result[key], value, tolerance) for key, value in expected.items())
    if isinstance(expected, list | tuple) and type(result) is type(expected) and len(result) == len(expected):
        return all(_is_close(part, wanted, tolerance) for part, wanted in zip(result, expected, strict=True))
    return False


def _same_output(printed: str, expected: str, tolerance: float) -> bool:
    """Compare two outputs line by line and word by word. Spacing, and blank lines at either end, don't count."""
    lines, wanted_lines = (text.strip().split("\n") for text in (printed, expected))
    return len(lines) == len(wanted_lines) and all(
        line == wanted or _same_words(line.split(), wanted.split(), Decimal(tolerance))
        for line, wanted in zip(lines, wanted_lines, strict=True)
    )


def _same_words(words: list[str], expected: list[str], tolerance: Decimal) -> bool:
    def same(word: str, wanted: str) -> bool:
        if "." not in word + wanted or not (_NUMBER.fullmatch(word) and _NUMBER.fullmatch(wanted)):
            return word == wanted
        # Contests allow an absolute or a relative error. A whole number gets only the first.
        scale = max(Decimal(1), abs(Decimal(wanted))) if "." in wanted else Decimal(1)
        return abs(Decimal(word) - Decimal(wanted)) <= tolerance * scale

    return len(words) == len(expected) and all(map(same, words, expected))

"""What the sandbox's processes send each other: jobs, verdicts and requests for a process, and how they are encoded.

A message is its length in eight bytes, and then a pickle of built-in data only, so reading one never runs code. The
main process sends the judge a `Job`. The judge sends the server a `Launch` for each process that it needs, and later
asks how that process ended. It then replies to the main process with a `Verdict`.
"""

import io
import os
import pickle
import re
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, NamedTuple, NoReturn

JUDGE_RETIRED = 75  # the exit code by which a judge asks to be replaced with a fresh one
KILLED = "killed from outside"  # the detail of a grader fault that the job didn't cause
# The judge's requests to the server besides a `Launch`: await the process, kill it, and empty the scratch folder.
WAIT, STOP, CLEAN = b"wait", b"stop", b"clean"
SECRET = "@SECRET@"  # the judge replaces this in the files of `Commands` with a fresh random word
SOLUTION = "solution"  # the module by which tests import an answer
STAR_IMPORT = re.compile(rf"\bfrom\s+{SOLUTION}\s+import\s*\*")
Module = tuple[str, str, str]  # the name that it is imported by, its path, and its source
PROJECT_ROOT = "/project"  # where the files of in-memory modules appear to be
ANSWER_FILE, SETUP_FILE = "<answer>", "<setup>"  # the file names that their code has
PYTEST_CONFIGURATION = "pytest-configuration"  # a test module whose ARGUMENTS give pytest the project's settings
_HEADER_BYTES = 8


class Status(StrEnum):
    """The outcome of grading one answer.

    Attributes:
        PASSED: Every test finished, or the final answer is right.
        WRONG_ANSWER: An assert failed, or an output or the final answer differs.
        SYNTAX_ERROR: The program doesn't compile, is empty, or is too large to compile safely.
        EXCEPTION: The program raised another error, exited, crashed, or used too many threads or files.
        TIMEOUT: The program exceeded its CPU limit, or slept or waited for longer than that limit plus one second.
            Waiting for a core doesn't count. A task's tests share one limit, but a script gets the whole limit for each
            input.
        OUT_OF_MEMORY: The program exceeded `env.memory_mb`.
        GRADER_FAULT: The sandbox failed repeatedly, or the task can't be graded. Training, `score` and evaluations
            leave the rollout out.
        NO_REPLY: An endpoint sent no text, or the task is too long for the model. The answer doesn't pass.
        UNJUDGED: A patch waits for SWE-bench's harness, or the task has nothing to judge a text by.
    """

    PASSED = "passed"
    WRONG_ANSWER = "wrong_answer"
    SYNTAX_ERROR = "syntax_error"
    EXCEPTION = "exception"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    GRADER_FAULT = "grader_fault"
    NO_REPLY = "no_reply"
    UNJUDGED = "unjudged"

    @property
    def is_judged(self) -> bool:
        """Whether the status says anything about the answer."""
        return self not in (Status.GRADER_FAULT, Status.UNJUDGED)


class Statements(NamedTuple):
    """Python tests: statements, doctests and pytest files. A test passes by finishing."""

    program: str
    setup: str
    harness: str
    tests: tuple[str, ...]
    shadowed: tuple[str, ...]  # the built-ins, modules and names of the tests' own that the answer may replace
    modules: tuple[Module, ...] = ()  # a project's source files; the first is `program`
    test_modules: tuple[Module, ...] = ()
    selected: tuple[str, ...] = ()  # what pytest runs of `test_modules`, each as PATH or PATH::NAME
    survey: bool = False  # whether to record `Findings`; a whole file is then collected but not run
    traced: bool = False  # whether to record each test's status, detail and `Observation`, for a try

    @property
    def needs_runners(self) -> bool:
        """Whether the tests need pytest or doctest, which only some servers load."""
        return bool(self.selected) or any(map(is_doctest, self.tests))


def is_doctest(test: str) -> bool:
    return test.lstrip().startswith(">>>")


class Calls(NamedTuple):
    """A Python function to call on each input. If there are no expected outputs, its results are recorded."""

    program: str
    function: str
    inputs: bytes  # compressed, as in `Cases`
    outputs: bytes | None
    rule: str
    tolerance: float


class Streams(NamedTuple):
    """A Python script to run on each standard input. If there are no expected outputs, what it prints is recorded."""

    program: str
    inputs: bytes
    outputs: bytes | None
    tolerance: float


class Commands(NamedTuple):
    """Source files to build and run. They pass by printing the secret, which the last line of their tests does."""

    files: tuple[tuple[str, str], ...]
    build: tuple[tuple[str, ...], ...]
    run: tuple[str, ...]
    environment: tuple[tuple[str, str], ...]
    error_statuses: tuple[tuple[str, str], ...]  # phrases on standard error, each with the status that it means


class Invocation(NamedTuple):
    """One call of a function in a module of this package that the server has loaded. Its result is recorded."""

    module: str
    function: str
    arguments: bytes  # a pickle, which only the answer's process loads


class Job(NamedTuple):
    """One answer with its tests and its limits."""

    suite: Statements | Calls | Streams | Commands | Invocation
    cpu_seconds: float
    memory_mb: int
    every: bool = False  # whether to go on after a test fails

    def flatten(self) -> tuple[Any, ...]:
        """Return the job as built-in data, from which `rebuild` makes it again."""
        return (type(self.suite).__name__, tuple(self.suite), *self[1:])

    @classmethod
    def rebuild(cls, kind: str, suite: tuple[Any, ...], *rest: Any) -> "Job":
        return cls(globals()[kind](*suite), *rest)


class Verdict(NamedTuple):
    """The result of grading one answer.

    Attributes:
        status: The status of the first test that failed, or else `passed`.
        detail: That test, and what went wrong.
        share: The share of the tests that passed, which is complete only if every test was run. A verifier may put
            partial credit here.
        cpu_seconds: The CPU time that the answer used.
        outputs: For internal use: a reference's outputs, recorded for `Cases` that give only inputs.
        measures: A verifier's own numbers by name, each from 0 to 1.
    """

    status: Status
    detail: str = ""
    share: float = 0.0
    cpu_seconds: float = 0.0
    outputs: bytes | None = None
    measures: dict[str, float] | None = None


class Launch(NamedTuple):
    """The judge's request to the server for a new process with these limits."""

    kind: str  # python, program or compiler
    cpu_seconds: float
    memory_mb: int
    file_bytes: int = 16 * 2**20
    command: tuple[str, ...] = ()
    environment: tuple[tuple[str, str], ...] = ()


class Findings(NamedTuple):
    """What a survey of a project found out from one run of pytest. Paths are relative to the project."""

    tests: list[str]  # the ids that were collected, without their parameters
    can_fail: bool  # whether a case has passed that wasn't marked xfail
    lines: set[tuple[str, int]]  # the lines of the test files that ran, by path and number
    calls: set[tuple[str, str]]  # the project's functions that ran, by path and qualified name


class Observation(NamedTuple):
    """What a try saw of one example. Lines are the program's."""

    lines: tuple[int, ...] = ()  # those that ran, the latest first
    is_complete: bool = True  # whether the tracing lasted to the example's end
    error: str = ""  # the name of the exception's class
    raised_at: tuple[int, ...] = ()  # the lines in its traceback, the innermost first
    got: str | None = None
    expected: str | None = None


class NotPlain(Exception):
    """The value holds something besides None, bools, ints, floats, text, bytes and the built-in containers."""


class _Writer(pickle.Pickler):
    def reducer_override(self, value: Any) -> NoReturn:  # pickle asks only about types that it has no opcode for
        raise NotPlain


class _SharingWriter(_Writer):
    keys: Mapping[int, int]

    def persistent_id(self, value: Any) -> int | None:
        return self.keys.get(id(value))


class _Reader(pickle.Unpickler):
    objects: Mapping[int, Any]

    def find_class(self, module: str, name: str) -> NoReturn:
        raise NotPlain

    def persistent_load(self, key: int) -> Any:
        if key not in self.objects:
            raise NotPlain
        return self.objects[key]


def dumps(value: Any, keys: Mapping[int, int] | None = None) -> bytes:
    """Serialize plain data. An object whose id is in `keys` is written as its key."""
    buffer = io.BytesIO()
    if keys:
        writer = _SharingWriter(buffer, protocol=5)
        writer.keys = keys
        writer.dump(value)
    else:
        _Writer(buffer, protocol=5).dump(value)
    return buffer.getvalue()


def loads(data: bytes, objects: Mapping[int, Any] | None = None) -> Any:
    """Deserialize what `dumps` wrote. Each key is replaced with its entry in `objects`."""
    reader = _Reader(io.BytesIO(data))
    reader.objects = objects or {}
    return reader.load()


class Channel:
    """Sends and receives byte strings, each preceded by its length. The caller closes the file descriptors."""

    def __init__(self, reading: int, writing: int) -> None:
        self._reader, self._writing = io.BufferedReader(io.FileIO(reading, closefd=False), 2**16), writing

    def send(self, data: bytes) -> None:
        rest = memoryview(len(data).to_bytes(_HEADER_BYTES) + data)
        while rest:
            rest = rest[os.write(self._writing, rest) :]

    def receive(self, limit: int = 2**40) -> bytes:
        header = self._reader.read(_HEADER_BYTES)
        size = int.from_bytes(header)
        if len(header) < _HEADER_BYTES or size > limit or len(data := self._reader.read(size)) < size:
            raise EOFError
        return data

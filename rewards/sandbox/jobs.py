"""What the sandbox is asked, and what it answers."""

import re
from enum import StrEnum
from typing import Any, NamedTuple

RETIRED = 75  # the exit code by which a judge asks for a successor
KILLED = "killed from outside"  # the detail of a grader fault that says nothing of the job
SECRET = "@SECRET@"  # in the files of `Commands`; the judge puts a fresh random word in its place
SOLUTION = "solution"  # the module by which tests import an answer
STAR_IMPORT = re.compile(rf"\bfrom\s+{SOLUTION}\s+import\s*\*")
Module = tuple[str, str, str]  # the name that it is imported by, its path, and its source


class Status(StrEnum):
    PASSED = "passed"
    WRONG_ANSWER = "wrong_answer"
    SYNTAX_ERROR = "syntax_error"
    EXCEPTION = "exception"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    GRADER_FAULT = "grader_fault"
    NO_REPLY = "no_reply"  # an endpoint sent no text to grade
    UNJUDGED = "unjudged"  # a patch that waits for SWE-bench's harness, or text that has nothing to be judged by

    @property
    def is_judged(self) -> bool:
        """Whether it says anything of the answer."""
        return self not in (Status.GRADER_FAULT, Status.UNJUDGED)


class Statements(NamedTuple):
    """Python tests: statements, doctests, and what pytest runs. Each passes by finishing."""

    program: str
    setup: str
    harness: str
    tests: tuple[str, ...]
    shadowed: tuple[str, ...]  # names of Python's, or of the tests' own, that mean the answer's
    modules: tuple[Module, ...] = ()  # of a project; `program` is the first
    test_modules: tuple[Module, ...] = ()
    selected: tuple[str, ...] = ()  # among those, by pytest's ids: PATH or PATH::NAME
    survey: bool = False  # record `Findings`; a whole file is then collected, and not run

    @property
    def needs_runners(self) -> bool:
        return bool(self.selected) or any(map(is_doctest, self.tests))


def is_doctest(test: str) -> bool:
    return test.lstrip().startswith(">>>")


class Calls(NamedTuple):
    """A Python function, called on each input. With no expected results, its own are recorded."""

    program: str
    function: str
    inputs: bytes  # compressed, as in `Cases`
    outputs: bytes | None
    rule: str
    tolerance: float


class Streams(NamedTuple):
    """A Python script, run on each input. With no expected output, its own is recorded."""

    program: str
    inputs: bytes
    outputs: bytes | None
    tolerance: float


class Commands(NamedTuple):
    """Files to build and run. They pass by printing the secret, which the last line of their tests does."""

    files: tuple[tuple[str, str], ...]
    build: tuple[tuple[str, ...], ...]
    run: tuple[str, ...]
    environment: tuple[tuple[str, str], ...]
    signs: tuple[tuple[str, str], ...]  # a phrase on standard error, and the status of a failure that prints it


class Job(NamedTuple):
    suite: Statements | Calls | Streams | Commands
    cpu_seconds: float
    memory_mb: int
    every: bool = False  # go on after a test fails

    def flatten(self) -> tuple[Any, ...]:
        return (type(self.suite).__name__, tuple(self.suite), *self[1:])

    @classmethod
    def rebuild(cls, kind: str, suite: tuple[Any, ...], *rest: Any) -> "Job":
        return cls(globals()[kind](*suite), *rest)


class Verdict(NamedTuple):
    status: Status  # of the first test that failed
    detail: str = ""  # that test, and what went wrong
    share: float = 0.0  # of the tests that passed; complete only if every test was run
    cpu_seconds: float = 0.0
    outputs: bytes | None = None  # what was recorded
    measures: dict[str, float] | None = None  # a verifier's own numbers by name, each from 0 to 1


class Launch(NamedTuple):
    """What the judge asks the server for: a process, and its limits."""

    kind: str  # python, program or compiler
    cpu_seconds: float
    memory_mb: int
    file_bytes: int = 16 * 2**20
    command: tuple[str, ...] = ()
    environment: tuple[tuple[str, str], ...] = ()

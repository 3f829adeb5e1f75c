"""What every kind of test suite uses in the judge: starting the answer's process, and describing how a test ended."""

import marshal
import os
import re
import reprlib
import signal
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from traceback import walk_tb
from types import FrameType
from typing import Any, NamedTuple

from .protocol import (
    ANSWER_FILE,
    CLEAN,
    SETUP_FILE,
    STOP,
    WAIT,
    Channel,
    Job,
    Launch,
    Observation,
    Status,
    dumps,
)
from .rpc import Connection, ConnectionLost

MAX_DETAIL = 300  # characters of an error that a verdict shows
Outcome = tuple[Status, str]  # how one test ended, and the message
PASSED: Outcome = (Status.PASSED, "")


class Ending(NamedTuple):
    """How a process ended."""

    exceeded: Outcome | None  # the limit that it exceeded, if any
    code: int  # negative for a signal

    @property
    def cause(self) -> Outcome:
        """The outcome of the test during which the process ended."""
        how = f"exited with code {self.code}" if self.code >= 0 else f"crashed ({signal.strsignal(-self.code)})"
        return self.exceeded or (Status.EXCEPTION, how)


class Launcher:
    """Starts and ends confined processes through the server, one at a time."""

    def __init__(self, server: socket.socket) -> None:
        self._server, self._null = server, os.open(os.devnull, os.O_RDWR)
        self._line: socket.socket | None = None
        self.running = False
        self.cpu_seconds = 0.0  # the most that an answer's process, or the judge beside it, has used

    def start(self, launch: Launch, streams: Sequence[int | None] = (None, None, None)) -> Channel:
        """Start a process. `streams` are its standard input, output and error, with None for the null device."""
        self._launch = launch
        self._line, theirs = socket.socketpair()
        descriptors = [self._null if stream is None else stream for stream in streams]
        with theirs:
            self._request(dumps(tuple(launch)), descriptors if launch.command else [*descriptors, theirs.fileno()])
        self.running = True
        # If the tests themselves loop, this timer ends the judge, and the server reports the timeout.
        self._allowance = 1 + 2 * launch.cpu_seconds
        signal.setitimer(signal.ITIMER_PROF, self._allowance)
        return Channel(self._line.fileno(), self._line.fileno())

    def start_python(
        self, launch: Launch, task: tuple[Any, ...], streams: Sequence[int | None] = (None,) * 3
    ) -> Connection:
        """Start a Python process, and send it `task`, which `Answer.serve` reads."""
        link = Connection(self.start(launch, streams), is_judge=True)
        try:
            link.channel.send(dumps(task))
        except OSError:
            link.lost = True
        return link

    def end(self, kill: bool) -> Ending:
        """Kill the process, or wait for it to end."""
        exceeded, code, seconds = marshal.loads(self._request(STOP if kill else WAIT))
        assert self._line
        self._line.close()
        self.running = False
        if self._launch.kind != "compiler":
            judge_seconds = self._allowance - signal.setitimer(signal.ITIMER_PROF, 0)[0]
            self.cpu_seconds = max(self.cpu_seconds, seconds, judge_seconds)
        return Ending(exceeded and (Status(exceeded[0]), exceeded[1]), code)

    def clean(self) -> None:
        """Have the server empty the scratch folder. An answer can leave files that the judge may not remove."""
        signal.setitimer(signal.ITIMER_PROF, 0)
        if os.listdir():  # noqa: PTH208
            self._request(CLEAN)

    def _request(self, message: bytes, descriptors: Sequence[int] = ()) -> bytes:
        socket.send_fds(self._server, [message], descriptors)
        if not (reply := self._server.recv(4096)):
            os._exit(1)
        return reply


class Suite:
    """The tests of one job, as the judge runs them."""

    count = 1  # of tests
    taints_judge = False  # whether the tests may change the judge's state, so that it must be replaced

    def __init__(self, job: Job, launcher: Launcher) -> None:
        self.job, self.launcher = job, launcher
        self.launch = Launch("python", job.cpu_seconds, job.memory_mb)
        self.recorded: list[bytes] = []  # what becomes the verdict's `outputs`
        self.observed: dict[int, Observation] = {}  # by the test's index; empty unless this is a try

    def run(self, first: int) -> Iterator[Outcome]:
        """Start a process for the answer, and yield the outcome of each test from the one numbered `first`."""
        raise NotImplementedError

    def name(self, index: int) -> str:
        """Return how a verdict names a test that failed."""
        return "the tests"


def attempt(link: Connection, function: Callable[..., Any], *args: Any) -> Outcome:
    """Run one test. It passes only if `function` returns, here in the judge."""
    outcome = PASSED
    try:
        function(*args)
    except ConnectionLost:
        raise
    except BaseException as error:
        outcome = outcome_of(error)
    if link.lost:
        raise ConnectionLost
    return outcome


def outcome_of(error: BaseException) -> Outcome:
    try:
        message = str(error)[:MAX_DETAIL]
    except Exception:
        message = ""
    if isinstance(error, AssertionError):
        return Status.WRONG_ANSWER, message
    status = Status.OUT_OF_MEMORY if isinstance(error, MemoryError) else Status.EXCEPTION
    return status, f"{type(error).__name__[:MAX_DETAIL]}: {message}"


def compile_answer(program: str, setup: str = "") -> list[bytes]:
    """Compile code for the answer's process. In a fresh fork, compiling would copy many pages of memory."""
    files = ((program, ANSWER_FILE), (setup, SETUP_FILE))
    return [marshal.dumps(compile(source, file, "exec", dont_inherit=True)) for source, file in files if source]


class _BriefRepr(reprlib.Repr):
    def repr_Remote(self, value: Any, level: int) -> str:
        return f"<a {value._base.__name__}>" if value._base else "<an object>"


class _LongRepr(_BriefRepr):
    """Shows any part of a value, up to a number of parts in all."""

    def __init__(self) -> None:
        super().__init__()
        self._parts_left = MAX_DETAIL // 2
        vars(self).update({name: 2 * MAX_DETAIL for name in vars(self) if name.startswith("max")}, maxlevel=20)

    def repr1(self, value: Any, level: int) -> str:
        self._parts_left -= 1
        return super().repr1(value, level) if self._parts_left >= 0 else "..."


def long_repr(value: Any) -> str:
    """Return a repr like `brief_repr`, in which the first `MAX_DETAIL` characters leave nothing out."""
    return brief_repr(value, _LongRepr)


def brief_repr(value: Any, style: type[reprlib.Repr] = _BriefRepr) -> str:
    """Return a short repr of a value. The answer is asked nothing, so describing a failure can't change it."""
    try:
        return style().repr(value)
    except ValueError:  # an integer with too many digits to print
        return "a huge number"


def frames_in(sources: Mapping[str, str], error: BaseException) -> list[tuple[FrameType, int]]:
    """Return the frames of an exception's traceback that lie in these files, each with its line number."""
    return [(frame, line) for frame, line in walk_tb(error.__traceback__) if frame.f_code.co_filename in sources]


def failed_statement(error: BaseException, sources: Mapping[str, str], last_result: tuple[Any, ...]) -> str | None:
    """Return the statement of the tests that raised an error and, for an assert, the values that it tested."""
    places = frames_in(sources, error)
    if not places:
        return None
    frame, number = places[-1]
    statement = ""
    for line in sources[frame.f_code.co_filename].split("\n")[number - 1 :]:
        statement += line.strip() + " "
        if len(statement) > MAX_DETAIL or sum(map(statement.count, "([{")) <= sum(map(statement.count, ")]}")):
            break
    statement = statement.strip()[:MAX_DETAIL]
    if not (isinstance(error, AssertionError) and statement.startswith("assert")):
        return statement
    names = frame.f_globals | frame.f_locals
    variables = [name for name in re.findall(r"(?<![\w.'\"])[A-Za-z_]\w*+(?!\()", statement) if name in names]
    values = [f"{name} = {brief_repr(names[name])}" for name in list(dict.fromkeys(variables))[:3]]
    if last_result and (re.search(r"\w\(", statement) or not values):
        values.insert(0, f"got {brief_repr(last_result[0])}")
    return f"{statement} ({', '.join(values)})" if values else statement

"""A pool of fork servers. They start on first use, and stop when this process does."""

import atexit
import json
import os
import subprocess
import sys
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple

_SERVER = Path(__file__).with_name("server.py")
_ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class Status(StrEnum):
    PASSED = "passed"
    WRONG_ANSWER = "wrong_answer"
    SYNTAX_ERROR = "syntax_error"
    EXCEPTION = "exception"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    GRADER_FAULT = "grader_fault"


class Job(NamedTuple):
    program: str
    setup: str
    tests: tuple[str, ...]
    cpu_seconds: float
    memory_mb: int


class Pool:
    def __init__(self) -> None:
        self.size = min(os.cpu_count() or 1, 16)  # how many jobs are worth running at once
        self._idle: SimpleQueue[subprocess.Popen[bytes]] = SimpleQueue()
        atexit.register(self.close)

    def run(self, job: Job) -> Status:
        """Safe from any thread. If the server dies, the job gets one more try on a new one."""
        try:
            server = self._idle.get_nowait()
        except Empty:
            server = _start()
        return self._ask(server, job) or self._ask(_start(), job) or Status.GRADER_FAULT

    def close(self) -> None:
        while not self._idle.empty():
            _stop(self._idle.get())

    def _ask(self, server: subprocess.Popen[bytes], job: Job) -> Status | None:
        assert server.stdin and server.stdout
        try:
            server.stdin.write(json.dumps(job._asdict()).encode() + b"\n")
            server.stdin.flush()
            status = Status(server.stdout.readline().decode().strip())
        except (OSError, ValueError):
            _stop(server)
            return None
        self._idle.put(server)
        return status


def _start() -> subprocess.Popen[bytes]:
    # In a session of its own, so that Ctrl-C can't turn into a verdict. It exits when its input closes.
    return subprocess.Popen(
        [sys.executable, "-P", "-s", "-B", str(_SERVER)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=_ENVIRONMENT,
        start_new_session=True,
    )


def _stop(server: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), server:
        server.kill()


POOL = Pool()

"""Pools of worker processes. A worker starts on first use, is replaced when it dies, and stops at exit."""

import atexit
import math
import os
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import PurePath
from typing import Any

from .confinement import empty_folder
from .protocol import Channel, dumps, loads

_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
_RANKS = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))  # torchrun's processes, which share the cores
POOL_SIZE = min(math.ceil(_CORES / _RANKS), 32)
_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "LD_BIND_NOW": "1",  # or each fork would look up the same C functions again
    "MALLOC_ARENA_MAX": "1",  # an arena for each thread would use up the address space
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


def library_folders() -> list[str]:
    """Return the library folders in LD_LIBRARY_PATH, which a Python from `module load` needs.

    The sandbox may read these, so an entry such as "." or a home folder is left out.
    """
    folders = map(PurePath, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    return [str(path) for path in folders if path.is_absolute() and {"lib", "lib64"} & set(path.parts)]


class WorkerDied(Exception):
    def __init__(self, code: int, last_error: str) -> None:
        super().__init__(last_error or f"the worker ended with code {code}")
        self.code = code
        self.was_killed = code in (-signal.SIGKILL, 128 + signal.SIGKILL)  # the second is how a shell reports it


class Worker:
    """A process that answers each message on its standard input, and exits when that closes."""

    def __init__(self, command: Sequence[str], folder: str | None = None, shared: Sequence[int] = ()) -> None:
        """Start the process. It inherits the file descriptors in `shared`, and `folder` is removed when it stops."""
        self.folder = folder
        pipe, libraries = subprocess.PIPE, os.pathsep.join(library_folders())
        environment = _ENVIRONMENT | ({"LD_LIBRARY_PATH": libraries} if libraries else {})
        # It gets its own process session, so that Ctrl-C can't turn into a verdict.
        self.process = subprocess.Popen(
            command, 0, None, pipe, pipe, pipe, env=environment, cwd="/", pass_fds=shared, start_new_session=True
        )
        assert self.process.stdin and self.process.stdout
        self._channel = Channel(self.process.stdout.fileno(), self.process.stdin.fileno())

    def ask(self, message: Any) -> bytes:
        try:
            self._channel.send(dumps(message))
            return self._channel.receive()
        except (OSError, EOFError):
            last_error = self.stop()
            raise WorkerDied(self.process.returncode, last_error) from None
        except BaseException:  # interrupted: its reply would be taken for the next message's
            self.stop()
            raise

    def stop(self) -> str:
        """Stop the process, and return the last line that it wrote on standard error."""
        assert self.process.stdin and self.process.stderr
        with self.process:
            self.process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(timeout=1)
            if self.process.returncode != 0:  # still running, or killed with helpers left behind
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.process.pid, signal.SIGKILL)
            os.set_blocking(self.process.stderr.fileno(), False)
            last_error = self.process.stderr.read() or b""
        if self.folder:
            with suppress(OSError):
                empty_folder(self.folder)
            shutil.rmtree(self.folder, ignore_errors=True)
        return last_error.decode(errors="replace").strip().rpartition("\n")[2]


class Pool:
    """Workers that any thread may use. When all are busy a caller waits, and that time counts against no limit."""

    def __init__(self, start: Callable[[], Worker]) -> None:
        self._start = start
        self._reset()
        os.register_at_fork(after_in_child=self._reset)
        atexit.register(self.close)

    def ask(self, message: Any) -> Any:
        """Send a message to a free worker and return its reply. Raises `WorkerDied` if the worker dies."""
        with self._free_slots:
            worker = self._take()
            reply = worker.ask(message)
            self._idle.append(worker)
        return loads(reply)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().stop()

    def _take(self) -> Worker:
        while True:
            try:
                worker = self._idle.pop()
            except IndexError:
                return self._start()
            if worker.process.poll() is None:
                return worker
            worker.stop()

    def _reset(self) -> None:
        self._idle: list[Worker] = []
        self._free_slots = threading.Semaphore(POOL_SIZE)

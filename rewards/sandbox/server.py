"""The fork server. It starts a process when the judge asks, holds it to its limits, and says how it ended.

It never reads a job, so no test or expected value is in the memory that an answer inherits.
"""

import gc
import os
import resource
import select
import signal
import site
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from . import answer, emulation, scratch
from .confinement import Confinement, die_with, limit, limit_memory, set_limits
from .cores import Cores
from .jobs import KILLED, RETIRED, Launch, Status
from .wire import Channel, dumps, loads

MAX_THREADS = 64
_TICK = 0.05  # seconds between two looks at a running process
_JUDGE_MEMORY_MB = 8192
_PRELOADED = ("bisect", "collections", "copy", "functools", "heapq", "itertools", "math", "re", "string", "typing")


class Child:
    """A process that runs an answer or a compiler."""

    def __init__(self, pid: int, launch: Launch) -> None:
        self.pid, self.launch = pid, launch
        self.broke: tuple[str, str] | None = None  # the limit that it was killed for
        self.blocked = 0.0

    def kill(self, reason: tuple[str, str] | None = None) -> None:
        self.broke = self.broke or reason
        for send in (os.kill, os.killpg):
            with suppress(ProcessLookupError, PermissionError):
                send(self.pid, signal.SIGKILL)

    def inspect(self, folder: str, judge_pid: int) -> None:
        """Waiting for a core is not being blocked, so load can't run this clock down."""
        threads = _threads(self.pid)
        if not any(state in "RD" for state, _, _ in threads + _threads(judge_pid)):
            self.blocked += _TICK
        if self.blocked > self.patience:
            self.kill((Status.TIMEOUT.value, f"blocked for {self.patience:.3g} s"))
        elif self.launch.kind == "compiler":
            return
        elif sum(seconds for _, seconds, _ in threads) > self.launch.cpu_seconds:
            self.kill(self.out_of_time)
        elif any(megabytes > self.launch.memory_mb for _, _, megabytes in threads):
            self.kill((Status.OUT_OF_MEMORY.value, f"over {self.launch.memory_mb} MiB"))
        elif len(threads) > MAX_THREADS:
            self.kill((Status.EXCEPTION.value, f"over {MAX_THREADS} threads"))
        elif scratch.is_overfull(folder):
            self.kill(_OVERFULL)

    @property
    def patience(self) -> float:
        # Without /proc, or while a compiler waits for its helpers, work looks like waiting.
        blind = sys.platform != "linux" or self.launch.kind == "compiler"
        return (1 + self.launch.cpu_seconds) * (10 if blind else 1)

    @property
    def out_of_time(self) -> tuple[str, str]:
        return Status.TIMEOUT.value, f"over {self.launch.cpu_seconds:.3g} s of CPU time"


_OVERFULL = (Status.EXCEPTION.value, "filled its scratch folder")


class Server:
    def __init__(self, folder: str, cores: Cores, walls: Confinement) -> None:
        self.folder, self.cores, self.walls, self.pid = folder, cores, walls, os.getpid()
        self.child: Child | None = None
        self.lost_its_judge = False  # to a kill
        self.attendant = emulation.Attendant(folder)
        self.alarm, self.raise_alarm = os.pipe()  # a fork that couldn't confine itself says so here
        self.wakeup, wake = os.pipe()
        for descriptor in (self.alarm, self.wakeup, wake):
            os.set_blocking(descriptor, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> bool:
        """For one judge's life. Returns whether to go on with another."""
        ours, theirs = socket.socketpair()
        judge_pid = self._fork(lambda: self._become_judge(theirs))
        theirs.close()
        stuck = False
        try:
            with ours, suppress(ConnectionError):  # the judge died in the middle of a request
                stuck = self._attend(ours, judge_pid)
        finally:
            os.kill(judge_pid, signal.SIGKILL)
            code = os.waitstatus_to_exitcode(os.waitpid(judge_pid, 0)[1])
            if self.child:
                self.child.kill()
                os.waitpid(self.child.pid, 0)
                self.child = None
            self.cores.release(0)
            scratch.empty(self.folder)
        if out_of_time := stuck or code == -signal.SIGPROF:
            Channel(0, 1).send(dumps((Status.TIMEOUT.value, "the tests themselves ran out of time")))
        elif code == -signal.SIGSEGV:  # as plain Python does on hashing a tuple that is nested too deeply
            Channel(0, 1).send(dumps((Status.EXCEPTION.value, "the tests crashed on the answer's result")))
        self.lost_its_judge = code == -signal.SIGKILL
        return out_of_time or code in (RETIRED, -signal.SIGSEGV)

    def _attend(self, line: socket.socket, judge_pid: int) -> bool:
        """Until the judge or the trainer is gone. Returns whether the judge had to be given up on."""
        events = select.poll()
        events.register(line, select.POLLIN)
        events.register(self.wakeup, select.POLLIN)
        events.register(0, 0)  # only a hang-up: the jobs are the judge's to read
        events.register(self.attendant.ours, select.POLLIN)
        awaited = stopped = False
        last_look = time.monotonic()
        while True:
            ready = dict(events.poll(1000 * _TICK if self.child else None))
            if 0 in ready:
                return False
            if self.wakeup in ready:
                os.read(self.wakeup, 4096)
            if self.attendant.ours.fileno() in ready:
                self.attendant.serve()
            if line.fileno() in ready:
                last_look = time.monotonic()
                message, descriptors, _, _ = socket.recv_fds(line, 2**16, 4)
                if not message:
                    return False
                request, *details = loads(message)
                if request == "start":
                    if (launch := Launch(*details)).kind == "python":
                        self.cores.hold(0, judge_pid)
                    self._start(launch, descriptors)
                    line.sendall(b".")
                elif request == "clean":
                    scratch.empty(self.folder)
                    line.sendall(b".")
                elif self.child:
                    awaited, stopped = True, request == "stop"
                    if stopped:
                        self.child.kill()
            if self.child and awaited and (ending := self._reap(self.child, stopped)):
                self.child, awaited = None, False
                self.cores.release(0, judge_pid)
                line.sendall(ending)
            if self.child and time.monotonic() - last_look >= _TICK:
                last_look = time.monotonic()
                self.cores.release(0, judge_pid, self.child.pid)  # a long job goes wherever there is room
                self.child.inspect(self.folder, judge_pid)
                if self.child.blocked > 2 * self.child.patience:
                    return True

    def _start(self, launch: Launch, descriptors: list[int]) -> None:
        self.child = Child(self._fork(lambda: self._become_child(launch, descriptors)), launch)
        for descriptor in descriptors:
            os.close(descriptor)

    def _reap(self, child: Child, stopped: bool) -> bytes | None:
        """The limit that it broke, if any, its exit code and its CPU time. None while it still runs."""
        pid, state, usage = os.wait4(child.pid, 0 if stopped else os.WNOHANG)
        if not pid:
            return None
        code, seconds = os.waitstatus_to_exitcode(state), usage.ru_utime + usage.ru_stime
        broke = child.broke
        if code == -signal.SIGPROF or seconds > child.launch.cpu_seconds:
            broke = broke or child.out_of_time
        if child.launch.kind == "compiler":
            child.kill()  # its helpers
        elif scratch.is_overfull(self.folder):
            broke = broke or _OVERFULL
        if code == -signal.SIGKILL and not stopped:
            broke = broke or (Status.GRADER_FAULT.value, KILLED)
        with suppress(BlockingIOError):
            broke = (Status.GRADER_FAULT.value, os.read(self.alarm, 500).decode(errors="replace"))
        return dumps((broke, code, seconds))

    def _fork(self, become: Callable[[], int]) -> int:
        if pid := os.fork():
            return pid
        code = 1
        try:
            signal.set_wakeup_fd(-1)
            die_with(self.pid)
            code = become()
        except Exception as error:
            os.write(self.raise_alarm, repr(error).encode())  # closed by the time that an answer runs
        finally:
            os._exit(code)

    def _become_judge(self, line: socket.socket) -> int:
        from . import judge  # only now, because whatever the server holds slows every fork

        limit_memory(_JUDGE_MEMORY_MB)
        self.walls.enter("python")
        null = os.open(os.devnull, os.O_RDWR)
        _keep_only([null, null, null, line.fileno(), 0, 1, self.attendant.theirs.fileno()])
        if self.walls.has_filters:
            emulation.install(6)
        return judge.serve(socket.socket(fileno=3), Channel(4, 5))

    def _become_child(self, launch: Launch, descriptors: list[int]) -> int:
        os.setpgid(0, 0)
        set_limits(launch)
        self.walls.enter(launch.kind)
        _keep_only(descriptors if launch.command else [*descriptors, self.attendant.theirs.fileno()])
        if launch.command:
            os.execve(launch.command[0], launch.command, {**os.environ, **dict(launch.environment)})
        if self.walls.has_filters:
            emulation.install(4)
        return answer.serve(Channel(3, 3))


def _keep_only(descriptors: list[int]) -> None:
    """Renumber them from 0, and close all others."""
    spare = max(*descriptors, len(descriptors)) + 1
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, spare + number)
    for number in range(len(descriptors)):
        os.dup2(spare + number, number)
    os.closerange(len(descriptors), 1024)


def _threads(pid: int) -> list[tuple[str, float, float]]:
    """Each thread's state and CPU seconds, and the process's resident megabytes. See proc_pid_stat(5)."""
    threads = []
    for path in Path(f"/proc/{pid}/task").glob("*/stat"):
        with suppress(OSError, IndexError):
            fields = path.read_bytes().rpartition(b")")[2].decode().split()
            seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
            threads.append((fields[0], seconds, int(fields[21]) * resource.getpagesize() / 2**20))
    return threads


def _load_runners() -> None:
    """A judge that has run pytest is replaced, and its successor shouldn't have to import them again."""
    from . import doctests, judge, pytest_run  # noqa: F401


def main() -> NoReturn:
    trainer = Channel(0, 1)
    folder, ruleset, filters, with_runners = loads(trainer.receive())
    try:
        os.chdir(folder)
        os.environ["HOME"] = os.environ["TMPDIR"] = folder
        limit(resource.RLIMIT_CORE, 0)
        limit(resource.RLIMIT_NOFILE, 256)
        site.setquit()
        for name in _PRELOADED:
            import_module(name)
        if with_runners:
            _load_runners()
        server = Server(folder, Cores(), Confinement(ruleset, filters))
        trainer.send(b"")  # only now is a job sent, so none was read along with the settings
        gc.freeze()
        while server.serve():
            pass
    finally:
        with suppress(OSError):
            Path(folder).rmdir()
    os._exit(128 + signal.SIGKILL if server.lost_its_judge else 0)

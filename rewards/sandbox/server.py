"""The fork server. It starts a process when the judge asks, enforces its limits, and reports how it ended.

It never reads a job, so no test or expected value is in the memory that an answer inherits.

A fork pays for each page of memory that it touches, and in Python each new function or object that it uses touches a
few. So whatever is the same for every answer is done here, once: the steps that confine it are prepared, its side of
the connection is built, and its code is warmed up. After each fork the server pays for the pages that it touches too.
"""

import ctypes
import gc
import marshal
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
from functools import lru_cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from . import answer
from .confinement import (
    Confinement,
    FileAttributeService,
    Step,
    dying_with,
    empty_folder,
    install_emulation,
    is_overfull,
    limit_memory,
    resource_limits,
    rlimit,
)
from .protocol import CLEAN, JUDGE_RETIRED, KILLED, STOP, WAIT, Channel, Launch, Status, dumps, loads

MAX_THREADS = 64
_TICK = 0.05  # seconds between two checks of a running process
_JUDGE_MEMORY_MB = 8192
_PRELOADED = ("bisect", "collections", "copy", "functools", "heapq", "itertools", "math", "re", "string", "typing")
_OVERFULL = (Status.EXCEPTION.value, "filled its scratch folder")


class CoreAffinity:
    """Keeps the processes of a short job on one core.

    The judge, the server and an answer take turns, a few dozen times in a job of a few milliseconds. Waking another
    core for each turn, and moving their memory to its cache, costs about as much as the tests do.
    """

    def __init__(self) -> None:
        self._all = os.sched_getaffinity(0) if sys.platform == "linux" else set()
        self._held = False
        if len(self._all) > 1:
            self._current = ctypes.CDLL(None).sched_getcpu
            with suppress(OSError):  # so that a process doesn't preempt the one that wakes it
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    def hold(self, *pids: int) -> None:
        """Move these processes to the present core. Their forks stay there too."""
        if len(self._all) > 1:
            self._held = True
            _set_affinity(pids, {self._current()})

    def release(self, *pids: int) -> None:
        if self._held:
            self._held = False
            _set_affinity(pids, self._all)


def _set_affinity(pids: tuple[int, ...], cores: set[int]) -> None:
    for pid in pids:
        try:
            os.sched_setaffinity(pid, cores)
        except (OSError, ValueError):  # it has ended, or the host forbids it
            continue


class Child:
    """A process that runs an answer or a compiler."""

    def __init__(self, pid: int, launch: Launch) -> None:
        self.pid, self.launch = pid, launch
        self.exceeded: tuple[str, str] | None = None  # the limit that it was killed for
        self.blocked_seconds = 0.0
        self.is_awaited = False  # the judge has asked how it ends
        self.is_stopped = False  # the judge has asked for it to be killed

    def kill(self, reason: tuple[str, str] | None = None) -> None:
        self.exceeded = self.exceeded or reason
        for send in (os.kill, os.killpg):
            try:
                send(self.pid, signal.SIGKILL)
            except (ProcessLookupError, PermissionError):
                continue

    def enforce_limits(self, folder: str, judge_pid: int) -> None:
        """Kill the process if it is over a limit. Waiting for a core isn't being blocked, so load can't fail it."""
        threads = _thread_stats(self.pid)
        if not any(state in "RD" for state, _, _ in threads + _thread_stats(judge_pid)):
            self.blocked_seconds += _TICK
        if self.blocked_seconds > self.patience:
            self.kill((Status.TIMEOUT.value, f"blocked for {self.patience:.3g} s"))
        elif self.launch.kind == "compiler":
            return
        elif sum(seconds for _, seconds, _ in threads) > self.launch.cpu_seconds:
            self.kill(self.out_of_time)
        elif any(megabytes > self.launch.memory_mb for _, _, megabytes in threads):
            self.kill((Status.OUT_OF_MEMORY.value, f"over {self.launch.memory_mb} MiB"))
        elif len(threads) > MAX_THREADS:
            self.kill((Status.EXCEPTION.value, f"over {MAX_THREADS} threads"))
        elif is_overfull(folder):
            self.kill(_OVERFULL)

    @property
    def patience(self) -> float:
        """The seconds for which the process may be blocked."""
        # Without /proc, or while a compiler waits for its helper processes, work looks like being blocked.
        is_unobservable = sys.platform != "linux" or self.launch.kind == "compiler"
        return (1 + self.launch.cpu_seconds) * (10 if is_unobservable else 1)

    @property
    def out_of_time(self) -> tuple[str, str]:
        return Status.TIMEOUT.value, f"over {self.launch.cpu_seconds:.3g} s of CPU time"


class Server:
    def __init__(self, folder: str, cores: CoreAffinity, confinement: Confinement) -> None:
        self.folder, self.cores, self.confinement = folder, cores, confinement
        self.first_steps: list[Step] = [partial(signal.set_wakeup_fd, -1), *dying_with(os.getpid())]
        self.prepare = lru_cache(maxsize=16)(self._prepare)  # most jobs ask for the same limits
        self.child: Child | None = None
        self.judge_was_killed = False
        self.attributes = FileAttributeService(folder)
        self.alarm, self.raise_alarm = os.pipe()  # a fork that couldn't confine itself says so here
        self.wakeup, wake = os.pipe()
        for descriptor in (self.alarm, self.wakeup, wake):
            os.set_blocking(descriptor, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self.answer = answer.Answer(Channel(3, 3))  # in a fork, that descriptor leads to the judge

    def serve(self) -> bool:
        """Fork a judge and serve it until it ends. Return whether to go on with another judge."""
        ours, theirs = socket.socketpair()
        judge_pid = self._fork(self.first_steps, self._become_judge, theirs)
        theirs.close()
        stuck = False
        try:
            with ours, suppress(ConnectionError):  # the judge died in the middle of a request
                stuck = self._serve_requests(ours, judge_pid)
        finally:
            os.kill(judge_pid, signal.SIGKILL)
            code = os.waitstatus_to_exitcode(os.waitpid(judge_pid, 0)[1])
            if self.child:
                self.child.kill()
                os.waitpid(self.child.pid, 0)
                self.child = None
            self.cores.release(0)
            empty_folder(self.folder)
        if out_of_time := stuck or code == -signal.SIGPROF:
            Channel(0, 1).send(dumps((Status.TIMEOUT.value, "the tests themselves ran out of time")))
        elif code == -signal.SIGSEGV:  # as plain Python does on hashing a tuple that is nested too deeply
            Channel(0, 1).send(dumps((Status.EXCEPTION.value, "the tests crashed on the answer's result")))
        self.judge_was_killed = code == -signal.SIGKILL
        return out_of_time or code in (JUDGE_RETIRED, -signal.SIGSEGV)

    def _serve_requests(self, line: socket.socket, judge_pid: int) -> bool:
        """Serve the judge until it or the main process is gone. Return whether the judge was given up as stuck."""
        events = select.poll()
        events.register(line, select.POLLIN)
        events.register(self.wakeup, select.POLLIN)
        events.register(0, 0)  # only a hang-up: the jobs are the judge's to read
        events.register(self.attributes.server_end, select.POLLIN)
        last_check = time.monotonic()
        while True:
            ready = dict(events.poll(1000 * _TICK if self.child else None))
            if 0 in ready:
                return False
            if self.wakeup in ready:
                os.read(self.wakeup, 4096)
            if self.attributes.server_end.fileno() in ready:
                self.attributes.serve()
            if line.fileno() in ready:
                last_check = time.monotonic()
                message, descriptors, _, _ = socket.recv_fds(line, 2**16, 4)
                if not message:
                    return False
                self._handle(line, judge_pid, descriptors, message)
            if self.child and self.child.is_awaited and (ending := self._reap(self.child)):
                self.child = None
                self.cores.release(0, judge_pid)
                line.sendall(ending)
            if self.child and time.monotonic() - last_check >= _TICK:
                last_check = time.monotonic()
                self.cores.release(0, judge_pid, self.child.pid)  # a long job goes wherever there is room
                self.child.enforce_limits(self.folder, judge_pid)
                if self.child.blocked_seconds > 2 * self.child.patience:
                    return True

    def _handle(self, line: socket.socket, judge_pid: int, descriptors: list[int], message: bytes) -> None:
        """Act on one request. The reply to `WAIT` or `STOP` is sent later, once the child has ended."""
        if message == CLEAN:
            empty_folder(self.folder)
            line.sendall(b".")
        elif message not in (WAIT, STOP):
            launch, steps = self.prepare(message)
            if launch.kind == "python":
                self.cores.hold(0, judge_pid)
            self.child = Child(self._fork(steps, self._become_child, launch, descriptors), launch)
            for descriptor in descriptors:
                os.close(descriptor)
            line.sendall(b".")
        elif self.child:
            self.child.is_awaited, self.child.is_stopped = True, message == STOP
            if self.child.is_stopped:
                self.child.kill()

    def _prepare(self, message: bytes) -> tuple[Launch, list[Step]]:
        """Read a request for a process, and return it with the steps that limit and confine that process."""
        launch = Launch(*loads(message))
        own_group = partial(os.setpgid, 0, 0)
        return launch, [*self.first_steps, own_group, *resource_limits(launch), *self.confinement.steps(launch.kind)]

    def _reap(self, child: Child) -> bytes | None:
        """Return the message with the limit that the child exceeded, its exit code and CPU time. None while it runs."""
        pid, state, usage = os.wait4(child.pid, 0 if child.is_stopped else os.WNOHANG)
        if not pid:
            return None
        code, seconds = os.waitstatus_to_exitcode(state), usage.ru_utime + usage.ru_stime
        exceeded = child.exceeded
        if code == -signal.SIGPROF or seconds > child.launch.cpu_seconds:
            exceeded = exceeded or child.out_of_time
        if child.launch.kind == "compiler":
            child.kill()  # its helper processes
        elif is_overfull(self.folder):
            exceeded = exceeded or _OVERFULL
        if code == -signal.SIGKILL and not child.is_stopped:
            exceeded = exceeded or (Status.GRADER_FAULT.value, KILLED)
        if code:  # after raising the alarm, a fork exits with 1 or is killed
            with suppress(BlockingIOError):
                exceeded = (Status.GRADER_FAULT.value, os.read(self.alarm, 500).decode(errors="replace"))
        return marshal.dumps((exceeded, code, seconds))  # the judge trusts the server, and this is lighter than pickle

    def _fork(self, steps: list[Step], become: Callable[..., int], *args: Any) -> int:
        """Fork a process that takes the steps, runs `become` and exits with its result. Return the process's id."""
        if pid := os.fork():
            return pid
        code = 1
        try:
            for step in steps:
                step()
            code = become(*args)
        except Exception as error:
            os.write(self.raise_alarm, repr(error).encode())  # closed by the time that an answer runs
        finally:
            os._exit(code)

    def _become_judge(self, line: socket.socket) -> int:
        from . import judge  # imported only here, because whatever the server holds slows every fork

        limit_memory(_JUDGE_MEMORY_MB)
        for step in self.confinement.steps("python"):
            step()
        null = os.open(os.devnull, os.O_RDWR)
        _keep_only([null, null, null, line.fileno(), self.attributes.client_end.fileno(), 0, 1])
        return judge.serve(socket.socket(fileno=3), Channel(5, 6))

    def _become_child(self, launch: Launch, descriptors: list[int]) -> int:
        _keep_only(descriptors if launch.command else [*descriptors, self.attributes.client_end.fileno()])
        if launch.command:
            os.execve(launch.command[0], launch.command, {**os.environ, **dict(launch.environment)})
        return self.answer.serve()


def _keep_only(descriptors: list[int]) -> None:
    """Renumber these file descriptors from 0, and close all others."""
    spare = max(*descriptors, len(descriptors)) + 1
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, spare + number)
    for number in range(len(descriptors)):
        os.dup2(spare + number, number)
    os.closerange(len(descriptors), 1024)


def _thread_stats(pid: int) -> list[tuple[str, float, float]]:
    """Return each thread's state and CPU seconds, and the process's resident megabytes. See proc_pid_stat(5)."""
    threads = []
    for path in Path(f"/proc/{pid}/task").glob("*/stat"):
        with suppress(OSError, IndexError):
            fields = path.read_bytes().rpartition(b")")[2].decode().split()
            seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
            threads.append((fields[0], seconds, int(fields[21]) * resource.getpagesize() / 2**20))
    return threads


def main() -> NoReturn:
    main_process = Channel(0, 1)
    folder, ruleset, filters, modules = loads(main_process.receive())
    try:
        os.chdir(folder)
        os.environ["HOME"] = os.environ["TMPDIR"] = folder
        del os.environ["LD_BIND_NOW"]  # it would only slow the start of a compiler
        rlimit(resource.RLIMIT_CORE, 0)()
        rlimit(resource.RLIMIT_NOFILE, 256)()
        site.setquit()
        for name in _PRELOADED:
            import_module(name)
        for name in modules:
            import_module(f".{name}", __package__)
        empty_folder(folder)  # a library may have written its cache there
        answer.warm_up()
        if filters:
            install_emulation(service_fd=4)
        server = Server(folder, CoreAffinity(), Confinement(ruleset, filters))
        main_process.send(b"")  # only now is a job sent, so none was read along with the settings
        gc.freeze()
        while server.serve():
            pass
    finally:
        with suppress(OSError):
            Path(folder).rmdir()
    os._exit(128 + signal.SIGKILL if server.judge_was_killed else 0)

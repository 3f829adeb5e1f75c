"""What a new process does to itself before it runs anything: resource limits, Landlock, then seccomp."""

import ctypes
import math
import os
import resource
import signal
import sys
from typing import Any

from .jobs import Launch

OWN_PID = 0x3AD0_C0DE  # stands for the process's id in a seccomp filter, until the process writes its own there
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _MODE_FILTER = 1, 4, 22, 38, 2
_LANDLOCK_RESTRICT_SELF = 446
_LINUX = sys.platform == "linux"
_LIBC = ctypes.CDLL(None, use_errno=True)


class _Filter(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


class Confinement:
    """The rules come ready-made from the trainer. The libraries that make them would slow each fork by a third."""

    def __init__(self, ruleset: int | None, filters: dict[str, bytes]) -> None:
        self._ruleset, self._filters = ruleset, filters
        if _LINUX:  # all of this is inherited
            _check(_LIBC.prctl, _PR_SET_NO_NEW_PRIVS, 1)
            _check(_LIBC.prctl, _PR_SET_DUMPABLE, 0)  # without Landlock, this keeps an answer out of the judge's memory
            self._filter("server")

    @property
    def has_filters(self) -> bool:
        return bool(self._filters)

    def enter(self, kind: str) -> None:
        """There is no way back out, for this process or any that it starts."""
        if self._ruleset is not None:
            _check(_LIBC.syscall, _LANDLOCK_RESTRICT_SELF, self._ruleset)
        self._filter(kind)

    def _filter(self, kind: str) -> None:
        if program := self._filters.get(kind):
            program = program.replace(OWN_PID.to_bytes(4, sys.byteorder), os.getpid().to_bytes(4, sys.byteorder))
            loaded = _Filter(len(program) // 8, program)
            _check(_LIBC.prctl, _PR_SET_SECCOMP, _MODE_FILTER, ctypes.addressof(loaded))


def die_with(parent: int) -> None:
    if _LINUX:
        _check(_LIBC.prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:  # it died before the line above
        os._exit(1)


def set_limits(launch: Launch) -> None:
    """The server holds it to its CPU time. The kernel's timers, which err under load, are only a backstop."""
    backstop = 2 * launch.cpu_seconds + 0.1
    limit(resource.RLIMIT_CPU, math.ceil(backstop) + 1)  # for a process that ignores the timer below
    limit(resource.RLIMIT_FSIZE, launch.file_bytes)
    if launch.kind == "python":
        limit_memory(launch.memory_mb)
        signal.setitimer(signal.ITIMER_PROF, backstop)
    else:  # the JVM, Go and Node reserve far more address space than they use
        limit(resource.RLIMIT_DATA, launch.memory_mb * 2**20)


def limit_memory(megabytes: int) -> None:
    if _LINUX:  # macOS doesn't enforce it
        limit(resource.RLIMIT_AS, megabytes * 2**20)


def limit(kind: int, value: int) -> None:
    _, ceiling = resource.getrlimit(kind)
    value = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
    resource.setrlimit(kind, (value, value))


def _check(function: Any, *args: int) -> None:
    if function(*map(ctypes.c_ulong, (*args, 0, 0, 0))):
        raise OSError(ctypes.get_errno(), f"{function.__name__}({args[0]}) failed")

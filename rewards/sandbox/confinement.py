"""The limits on a sandboxed process: Landlock, seccomp, resource limits and its scratch folder.

Honest programs need two things that can't be allowed outright, so they are emulated. Landlock doesn't watch a file's
mode and times, so the server changes those, and only in the scratch folder. Named semaphores lie outside that folder,
so those of `multiprocessing` are replaced with ones that work within a single process.
"""

import _multiprocessing  # type: ignore[import-not-found]
import ctypes
import errno
import math
import os
import posix  # it keeps the real functions that `install_emulation` replaces in `os`
import resource
import signal
import socket
import stat
import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from .protocol import Launch

OWN_PID = 0x3AD0_C0DE  # a placeholder in a seccomp filter, which each process replaces with its own id
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _MODE_FILTER = 1, 4, 22, 38, 2
_LANDLOCK_RESTRICT_SELF = 446
_LINUX = sys.platform == "linux"
_LIBC = ctypes.CDLL(None, use_errno=True)
_MAX_SCRATCH_BYTES, _MAX_SCRATCH_ENTRIES = 64 * 2**20, 1000
_ATTRIBUTE_REQUEST = struct.Struct("?qq")  # (True, access time, modification time) or (False, mode, 0)
Step = Callable[[], object]  # something that a fork does to itself, which the server prepares beforehand


class _FilterProgram(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_void_p))


class Confinement:
    """Prepares the steps by which a fork enters the Landlock ruleset and its seccomp filter.

    The main process builds those, since importing the libraries that do so would slow each fork by a third.
    """

    def __init__(self, ruleset: int | None, filters: dict[str, bytes]) -> None:
        self._ruleset, self._filters = ruleset, {kind: _Filter(program) for kind, program in filters.items()}
        if _LINUX:  # all of this is inherited
            _libc_call("prctl", _PR_SET_NO_NEW_PRIVS, 1)()
            # Without Landlock, this keeps an answer out of the judge's memory.
            _libc_call("prctl", _PR_SET_DUMPABLE, 0)()
        if filters:
            self._filters["server"].load()

    def steps(self, kind: str) -> list[Step]:
        """Return the steps that confine a process, and any that it starts, for good."""
        steps = [] if self._ruleset is None else [_libc_call("syscall", _LANDLOCK_RESTRICT_SELF, self._ruleset)]
        return [*steps, self._filters[kind].load] if self._filters else steps


class _Filter:
    """A seccomp filter that lacks only the id of the process that loads it."""

    def __init__(self, program: bytes) -> None:
        self._words = (ctypes.c_uint32 * (len(program) // 4)).from_buffer_copy(program)
        self._own_pids = [index for index, word in enumerate(self._words) if word == OWN_PID]
        self._program = _FilterProgram(len(program) // 8, ctypes.addressof(self._words))
        self._load = _libc_call("prctl", _PR_SET_SECCOMP, _MODE_FILTER, ctypes.addressof(self._program))

    def load(self) -> None:
        for index in self._own_pids:
            self._words[index] = os.getpid()
        self._load()


def dying_with(parent: int) -> list[Step]:
    """Return the steps that have the kernel kill a process when its parent dies."""

    def exit_if_orphaned() -> None:
        if os.getppid() != parent:
            os._exit(1)

    return [_libc_call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL), exit_if_orphaned] if _LINUX else [exit_if_orphaned]


def resource_limits(launch: Launch) -> list[Step]:
    """Return the steps that set a process's resource limits.

    It is the server that enforces the CPU time. The kernel's timers are inexact under load, so they are only a
    backstop.
    """
    backstop = 2 * launch.cpu_seconds + 0.1
    steps = [
        rlimit(resource.RLIMIT_CPU, math.ceil(backstop) + 1),  # for a process that ignores the timer below
        rlimit(resource.RLIMIT_FSIZE, launch.file_bytes),
    ]
    if launch.kind == "python":
        return [*steps, *_memory_limit(launch.memory_mb), partial(signal.setitimer, signal.ITIMER_PROF, backstop)]
    # The JVM, Go and Node reserve far more address space than they use.
    return [*steps, rlimit(resource.RLIMIT_DATA, launch.memory_mb * 2**20)]


def limit_memory(megabytes: int) -> None:
    for step in _memory_limit(megabytes):
        step()


def _memory_limit(megabytes: int) -> list[Step]:
    return [rlimit(resource.RLIMIT_AS, megabytes * 2**20)] if _LINUX else []  # macOS doesn't enforce it


def rlimit(kind: int, value: int) -> Step:
    """Return the step that sets both the soft and the hard limit of a resource, to at most its present hard limit."""
    _, ceiling = resource.getrlimit(kind)
    value = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
    return partial(resource.setrlimit, kind, (value, value))


def _libc_call(name: str, *args: int) -> Step:
    call = partial(getattr(_LIBC, name), *map(ctypes.c_ulong, (*args, 0, 0, 0)))

    def step() -> None:
        if call():
            raise OSError(ctypes.get_errno(), f"{name}({args[0]}) failed")

    return step


def is_overfull(folder: str) -> bool:
    """Return whether a scratch folder holds too many bytes or entries."""
    size, count, pending = 0, 0, [folder]
    while pending:
        try:
            with os.scandir(pending.pop()) as entries:
                for entry in entries:
                    size, count = size + entry.stat(follow_symlinks=False).st_size, count + 1
                    if size > _MAX_SCRATCH_BYTES or count > _MAX_SCRATCH_ENTRIES:
                        return True
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(entry.path)
        except FileNotFoundError:
            continue
        except OSError:  # unreadable, or nested past the longest path: it could hide anything
            return True
    return False


def empty_folder(folder: str) -> None:
    """Empty a scratch folder, whatever state an answer has left it in.

    The contents of each subfolder are moved to the top before it is removed, so any depth can be handled.
    """
    root = Path(folder)
    while entries := list(root.iterdir()):
        for entry in entries:
            if entry.is_symlink() or not entry.is_dir():
                entry.unlink()
                continue
            posix.chmod(entry, 0o700)
            for inner in list(entry.iterdir()):
                if inner.is_dir() and not inner.is_symlink():
                    posix.chmod(inner, 0o700)
                inner.rename(root / os.urandom(8).hex())
            entry.rmdir()


class FileAttributeService:
    """Changes the modes and times of scratch files for confined processes. It runs in the server.

    A request carries the open file, and a pipe that the server closes when it is done.
    """

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder).resolve()
        self.server_end, self.client_end = socket.socketpair()
        self.server_end.setblocking(False)

    def serve(self) -> None:
        descriptors: list[int] = []
        with suppress(OSError, ValueError, OverflowError, struct.error):
            request, descriptors, _, _ = socket.recv_fds(self.server_end, _ATTRIBUTE_REQUEST.size, 2)
            (sets_times, first, second), (file, _) = _ATTRIBUTE_REQUEST.unpack(request), descriptors
            if _is_within(file, self._folder):
                link = Path(f"/proc/self/fd/{file}")
                if sets_times:
                    posix.utime(link, ns=(first, second))
                else:
                    posix.chmod(link, first & 0o777)
        for descriptor in descriptors:
            os.close(descriptor)


def install_emulation(service_fd: int) -> None:
    """Replace the functions that confined forks can't use. In those, `service_fd` leads to `FileAttributeService`."""
    folder = Path.cwd()

    def ask(path: Any, dir_fd: int | None, follows: bool, *request: Any) -> None:
        with _opened(path, dir_fd, os.O_PATH if follows else os.O_PATH | os.O_NOFOLLOW) as file:
            if stat.S_ISLNK(os.fstat(file).st_mode) or os.path.samestat(os.fstat(file), folder.stat()):
                return
            if not _is_within(file, folder):
                raise PermissionError(errno.EPERM, os.strerror(errno.EPERM), path)
            done, doing = os.pipe()
            with socket.socket(fileno=os.dup(service_fd)) as service:
                socket.send_fds(service, [_ATTRIBUTE_REQUEST.pack(*request)], [file, doing])
            os.close(doing)
            os.read(done, 1)
            os.close(done)

    def chmod(path: Any, mode: int, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> None:
        ask(path, dir_fd, follow_symlinks, False, mode, 0)

    def utime(
        path: Any, times: Any = None, *, ns: Any = None, dir_fd: Any = None, follow_symlinks: bool = True
    ) -> None:
        if not ns:
            ns = [round(seconds * 10**9) for seconds in times] if times else [time.time_ns()] * 2
        ask(path, dir_fd, follow_symlinks, True, *ns)

    def truncate(path: Any, length: int) -> None:
        with _opened(path, None, os.O_WRONLY) as file:
            os.ftruncate(file, length)

    vars(os).update(chmod=chmod, fchmod=chmod, utime=utime, truncate=truncate)
    vars(_multiprocessing).update(SemLock=_Semaphore)


@contextmanager
def _opened(path: Any, dir_fd: int | None, flags: int) -> Iterator[int]:
    file = os.dup(path) if isinstance(path, int) else os.open(path, flags, dir_fd=dir_fd)
    try:
        yield file
    finally:
        os.close(file)


def _is_within(file: int, folder: Path) -> bool:
    is_plain = stat.S_IFMT(os.fstat(file).st_mode) in (stat.S_IFREG, stat.S_IFDIR)
    return is_plain and folder in Path(f"/proc/self/fd/{file}").readlink().parents


class _Semaphore:
    """The part of `_multiprocessing.SemLock` that `multiprocessing.synchronize` uses within one process."""

    SEM_VALUE_MAX, name, handle = 2**31 - 1, None, 0

    def __init__(self, kind: int, value: int, maxvalue: int, *_: Any) -> None:
        import threading  # importing it at the top would slow every fork

        self.kind, self.maxvalue, self._value, self._held, self._owner = kind, maxvalue, value, 0, 0
        self._changed, self._thread = threading.Condition(), threading.get_ident

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        with self._changed:
            if not self._is_reentered():
                if not self._changed.wait_for(self._get_value, timeout if block else 0):
                    return False
                self._value -= 1
            self._held, self._owner = self._held + 1, self._thread()
            return True

    def release(self) -> None:
        with self._changed:
            if self._value >= self.maxvalue:
                raise ValueError("semaphore or lock released too many times")
            self._held -= 1
            if not self._is_reentered():
                self._value += 1
                self._changed.notify()

    __enter__ = acquire

    def __exit__(self, *_: Any) -> None:
        self.release()

    def _is_reentered(self) -> bool:
        return self.kind == 0 and self._is_mine()  # that kind is a recursive lock

    def _is_mine(self) -> bool:
        return self._held > 0 and self._owner == self._thread()

    def _count(self) -> int:
        return self._held

    def _get_value(self) -> int:
        return self._value

    def _is_zero(self) -> bool:
        return not self._value

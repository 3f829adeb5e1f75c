"""What honest programs use and the sandbox can't allow outright, done another way.

Landlock doesn't watch a file's mode and times, so the server changes those, and only in the scratch folder.
Named semaphores lie outside it, so those of `multiprocessing` work within the one process that there is.
"""

import _multiprocessing  # type: ignore[import-not-found]
import errno
import os
import socket
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

_REQUEST = struct.Struct("?qq")  # whether it sets times; then the two of them, or the mode


class Attendant:
    """The server's end. A request carries the file, and a pipe whose closing says that it is done."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder).resolve()
        self.ours, self.theirs = socket.socketpair()
        self.ours.setblocking(False)

    def serve(self) -> None:
        descriptors: list[int] = []
        with suppress(OSError, ValueError, OverflowError, struct.error):
            request, descriptors, _, _ = socket.recv_fds(self.ours, _REQUEST.size, 2)
            (sets_times, first, second), (file, _) = _REQUEST.unpack(request), descriptors
            if _is_within(file, self._folder):
                link = Path(f"/proc/self/fd/{file}")
                os.utime(link, ns=(first, second)) if sets_times else link.chmod(first & 0o777)
        for descriptor in descriptors:
            os.close(descriptor)


def install(line: int) -> None:
    """In a confined process, which holds the attendant's socket as the descriptor `line`."""
    folder = Path.cwd()

    def ask(path: Any, dir_fd: int | None, follows: bool, *request: Any) -> None:
        with _opened(path, dir_fd, os.O_PATH | os.O_NOFOLLOW * (not follows)) as file:
            if stat.S_ISLNK(os.fstat(file).st_mode) or os.path.samestat(os.fstat(file), folder.stat()):
                return
            if not _is_within(file, folder):
                raise PermissionError(errno.EPERM, os.strerror(errno.EPERM), path)
            done, doing = os.pipe()
            with socket.socket(fileno=os.dup(line)) as attendant:
                socket.send_fds(attendant, [_REQUEST.pack(*request)], [file, doing])
            os.close(doing)
            os.read(done, 1)
            os.close(done)

    def chmod(path: Any, mode: int, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> None:
        ask(path, dir_fd, follow_symlinks, False, mode, 0)

    def utime(
        path: Any, times: Any = None, *, ns: Any = None, dir_fd: Any = None, follow_symlinks: bool = True
    ) -> None:
        ns = ns or ([round(seconds * 10**9) for seconds in times] if times else [time.time_ns()] * 2)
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
    """As much of `_multiprocessing.SemLock` as `multiprocessing.synchronize` uses within one process."""

    SEM_VALUE_MAX, name, handle = 2**31 - 1, None, 0

    def __init__(self, kind: int, value: int, maxvalue: int, *_: Any) -> None:
        import threading  # here, or every fork would be slower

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

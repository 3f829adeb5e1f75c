"""Keep a short job on one core.

The judge, the server and an answer take turns, a few dozen times in a job of a few milliseconds. Waking another core
for each turn, and moving their memory to its cache, costs about as much as the tests do.
"""

import ctypes
import os
import sys
from contextlib import suppress


class Cores:
    def __init__(self) -> None:
        self._all = os.sched_getaffinity(0) if sys.platform == "linux" else set()
        self._held = False
        if len(self._all) > 1:
            self._current = ctypes.CDLL(None).sched_getcpu
            with suppress(OSError):  # so that a process which is woken doesn't cut its waker short
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

    def hold(self, *pids: int) -> None:
        """Move them to this process's core. A fork stays there too."""
        if len(self._all) > 1:
            self._held = True
            _move(pids, {self._current()})

    def release(self, *pids: int) -> None:
        if self._held:
            self._held = False
            _move(pids, self._all)


def _move(pids: tuple[int, ...], cores: set[int]) -> None:
    for pid in pids:
        with suppress(OSError, ValueError):  # it has ended, or the host forbids it
            os.sched_setaffinity(pid, cores)

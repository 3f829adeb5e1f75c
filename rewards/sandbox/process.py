"""The judge's hold on one confined process."""

import os
import signal
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

from .jobs import Launch, Status
from .rpc import Connection
from .wire import Channel, dumps, loads


class Ending(NamedTuple):
    broke: tuple[Status, str] | None  # the limit that it broke, if any
    code: int  # negative for a signal
    cpu_seconds: float

    @property
    def cause(self) -> tuple[Status, str]:
        """Why it ended before its tests did."""
        how = f"exited with code {self.code}" if self.code >= 0 else f"crashed ({signal.strsignal(-self.code)})"
        return self.broke or (Status.EXCEPTION, how)


class Processes:
    """Starts processes through the server, one at a time."""

    def __init__(self, server: socket.socket) -> None:
        self._server, self._null = server, os.open(os.devnull, os.O_RDWR)
        self._line: socket.socket | None = None
        self.running = False
        self.cpu_seconds = 0.0  # the most that an answer's process, or the judge beside it, has used

    def start(self, launch: Launch, streams: Sequence[int | None] = (None, None, None)) -> Channel:
        """`streams` are its standard input, output and error. None is the null device."""
        self._launch = launch
        self._line, theirs = socket.socketpair()
        descriptors = [self._null if stream is None else stream for stream in streams]
        with theirs:
            self._request(("start", *launch), descriptors if launch.command else [*descriptors, theirs.fileno()])
        self.running = True
        # For tests that loop. It ends the judge, and the server reports the timeout.
        self._allowance = 1 + 2 * launch.cpu_seconds
        signal.setitimer(signal.ITIMER_PROF, self._allowance)
        return Channel(self._line.fileno(), self._line.fileno())

    def start_python(
        self, launch: Launch, task: tuple[Any, ...], streams: Sequence[int | None] = (None,) * 3
    ) -> Connection:
        link = Connection(self.start(launch, streams), is_judge=True)
        try:
            link.channel.send(dumps(task))
        except OSError:
            link.lost = True
        return link

    def end(self, kill: bool) -> Ending:
        """Kill it, or wait for it to end."""
        broke, code, seconds = loads(self._request(("stop" if kill else "wait",)))
        assert self._line
        self._line.close()
        self.running = False
        if self._launch.kind != "compiler":
            judge_seconds = self._allowance - signal.setitimer(signal.ITIMER_PROF, 0)[0]
            self.cpu_seconds = max(self.cpu_seconds, seconds, judge_seconds)
        return Ending(broke and (Status(broke[0]), broke[1]), code, seconds)

    def clean(self) -> None:
        """Empty the scratch folder. The server does it, since an answer can leave what the judge may not remove."""
        signal.setitimer(signal.ITIMER_PROF, 0)
        if os.listdir():  # noqa: PTH208
            self._request(("clean",))

    def _request(self, message: tuple[Any, ...], descriptors: Sequence[int] = ()) -> bytes:
        socket.send_fds(self._server, [dumps(message)], descriptors)
        if not (reply := self._server.recv(4096)):
            os._exit(1)
        return reply

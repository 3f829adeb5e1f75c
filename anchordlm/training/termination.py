"""Save a checkpoint when a scheduler sends SIGTERM, and then stop. A second SIGTERM stops at once."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import TrainerCallback

from anchordlm.utils import distributed
from anchordlm.utils.logging import log

EXIT_CODE = 128 + signal.SIGTERM  # what a shell reports for a process that the signal has ended
_ECHO_SECONDS = 0.25  # a scheduler may signal each process, and torchrun then passes its own signal on


class Termination(TrainerCallback):
    """It goes after the callbacks that complete a checkpoint. A signal to any one process stops all."""

    def __init__(self, stage: str, period: int) -> None:
        """A run resumes exactly only from a multiple of `period` steps."""
        self.stage, self.period = stage, period
        self.is_signalled = self.is_stopping = False
        self._signalled_at = 0.0

    @contextmanager
    def listening(self) -> Iterator[None]:
        """A program that has a handler of its own keeps it."""
        if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM):
            yield
            return
        signal.signal(signal.SIGTERM, self._on_signal)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self.is_signalled:  # after the last step
            raise SystemExit(EXIT_CODE)

    def _on_signal(self, *_: object) -> None:
        """The second signal raises nothing, since a reward that hangs could catch that, or be in another thread."""
        if not self.is_signalled:
            self.is_signalled, self._signalled_at = True, time.monotonic()
        elif time.monotonic() - self._signalled_at > _ECHO_SECONDS:
            try:
                os.write(2, b"\nTold to stop again. The same command resumes from the last checkpoint.\n")
            finally:
                os._exit(EXIT_CODE)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not state.global_step % self.period and any(distributed.gather(self.is_signalled)):
            self.is_stopping = control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.is_stopping:
            log.warning(
                "Told to stop. Step %d of %s is saved; the same command resumes.", state.global_step, self.stage
            )
            raise SystemExit(EXIT_CODE)

"""Tell which checkpoints are complete, and save one when a reward fails or a scheduler says to stop."""

import json
import os
import shutil
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from anchordlm import migrations
from anchordlm.utils import distributed
from anchordlm.utils.errors import InputError, RewardError
from anchordlm.utils.logging import log
from anchordlm.utils.storage import write_text

COMPLETE = "complete"  # Trainer writes a checkpoint file by file; this file marks a finished one, and lists the sizes
EXIT_CODE = 128 + signal.SIGTERM  # what a shell reports for a process that the signal has ended
_ECHO_SECONDS = 0.25  # a second signal this soon is an echo: a scheduler signals each process, and torchrun does too


def newest_step(checkpoints: Path) -> int:
    """Return the step of the newest complete checkpoint, or 0. Remove any checkpoint that is incomplete."""
    step = 0
    for checkpoint in filter(Path.is_dir, checkpoints.glob("checkpoint-*")):
        if not checkpoint.name.removeprefix("checkpoint-").isdecimal():
            raise InputError(
                f"Training would take {checkpoint} for an old checkpoint, and delete it. Move it out of that folder."
            )
        if _is_complete(checkpoint):
            step = max(step, int(checkpoint.name.removeprefix("checkpoint-")))
        else:
            shutil.rmtree(checkpoint)
    return step


def mark_complete(checkpoints: Path, step: int) -> None:
    """Mark a checkpoint as complete. Every process must call this, once it has written its part."""
    checkpoint = checkpoints / f"checkpoint-{step}"
    distributed.on_main(lambda: write_text(checkpoint / COMPLETE, json.dumps(_sizes(checkpoint))))


def _sizes(checkpoint: Path) -> dict[str, int]:
    files = (path for path in checkpoint.rglob("*") if path.is_file() and path.name != COMPLETE)
    return {str(path.relative_to(checkpoint)): path.stat().st_size for path in files}


def _is_complete(checkpoint: Path) -> bool:
    if not (checkpoint / COMPLETE).exists():
        return False
    try:
        listed = migrations.checkpoint_sizes(checkpoint, (checkpoint / COMPLETE).read_text())
    except ValueError:
        listed = {COMPLETE: None}
    damaged = [checkpoint / name for name, _ in listed.items() - _sizes(checkpoint).items()]
    if damaged:
        log.warning("%s is cut short or missing, so that checkpoint is dropped.", min(damaged))
    return not damaged


class RewardErrorGuard(TrainerCallback):
    """Stops GRPO when a reward raises, after saving a checkpoint of the last finished step.

    Trainer saves only at the end of a step. So the failed step runs to its end with no effect, and is then undone.
    """

    def __init__(self, checkpoints: Path) -> None:
        self.checkpoints = checkpoints
        self.error: RewardError | None = None

    def stop_after_step(self, error: RewardError, step: int) -> None:
        """Raise the error once this step has been saved, or at once if there is nothing new to save."""
        if not step or (self.checkpoints / f"checkpoint-{step}" / COMPLETE).exists():
            raise error
        self.error = error

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._cpu_rng = torch.get_rng_state()
        self._cuda_rng = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.error:
            kwargs["model"].zero_grad(set_to_none=True)  # an optimizer skips what has no gradient
            self._schedule = deepcopy(kwargs["lr_scheduler"].state_dict())
            self._rates = [group["lr"] for group in kwargs["optimizer"].param_groups]

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not self.error:
            return
        state.global_step -= 1
        kwargs["lr_scheduler"].load_state_dict(self._schedule)
        for group, rate in zip(kwargs["optimizer"].param_groups, self._rates, strict=True):
            group["lr"] = rate
        torch.set_rng_state(self._cpu_rng)
        if self._cuda_rng is not None:
            torch.cuda.set_rng_state(self._cuda_rng)
        control.should_log, control.should_save = False, True

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.error:
            mark_complete(self.checkpoints, state.global_step)
            raise RewardError(f"{self.error} Step {state.global_step} is saved.") from self.error


class Termination(TrainerCallback):
    """Saves a checkpoint on SIGTERM, and then exits. A second SIGTERM exits at once.

    A signal to any one process stops all of them. Add this callback after those that complete a checkpoint.
    """

    def __init__(self, stage: str, period: int) -> None:
        """Stop only at a multiple of `period` steps, since a run resumes exactly only from those."""
        self.stage, self.period = stage, period
        self.is_signalled = self.is_stopping = False
        self._signalled_at = 0.0

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handle SIGTERM within the block, unless the program has a handler of its own."""
        if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM):
            yield
            return
        signal.signal(signal.SIGTERM, self._on_signal)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self.is_signalled:  # the signal came after the last step
            raise SystemExit(EXIT_CODE)

    def _on_signal(self, *_: object) -> None:
        """Note the first signal, and exit on the second. An exception could be caught by a reward that hangs."""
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

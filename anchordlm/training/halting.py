"""Stop GRPO for a broken reward, with a checkpoint of the last whole step."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from anchordlm.training.checkpoints import COMPLETE, mark_complete
from anchordlm.utils.errors import RewardError


class Halt(TrainerCallback):
    """Trainer saves only at the end of a step. So the broken step runs out with no effect, and is then taken back."""

    def __init__(self, checkpoints: Path) -> None:
        self.checkpoints = checkpoints
        self.error: RewardError | None = None

    def after(self, error: RewardError, step: int) -> None:
        """Raises at once if there is nothing new to save."""
        if not step or (self.checkpoints / f"checkpoint-{step}" / COMPLETE).exists():
            raise error
        self.error = error

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._noise = torch.get_rng_state(), torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None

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
        torch.set_rng_state(self._noise[0])
        if self._noise[1] is not None:
            torch.cuda.set_rng_state(self._noise[1])
        control.should_log, control.should_save = False, True

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.error:
            mark_complete(self.checkpoints, state.global_step)
            raise RewardError(f"{self.error} Step {state.global_step} is saved.") from self.error

"""Send a run's evaluation to TensorBoard and W&B, into the tracker run that holds its training curves."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from anchordlm.evaluation.results import Results, Row, load_results
from anchordlm.plan.stages import Stage, TrainingStage
from anchordlm.rewards.grader import TOTAL
from anchordlm.training.loop import TENSORBOARD
from anchordlm.utils import distributed
from anchordlm.utils.digests import digest
from anchordlm.utils.errors import InputError
from anchordlm.utils.storage import write_text

_STATE = "trackers.json"  # the id of the folder's W&B run, and a digest of what each tracker was last sent
_WANDB = "wandb"


@dataclass
class Trackers:
    """The trackers of one folder: a run's, one seed's with `is_seed`, or that of the pooled seeds."""

    names: Sequence[str]
    folder: Path
    is_seed: bool = False

    @contextmanager
    def training(self) -> Iterator[None]:
        """Keep the folder's W&B run open, so that every stage's `Trainer` logs to it. All processes must call this."""
        with ExitStack() as held:
            if _WANDB in self.names:
                distributed.on_main(lambda: held.enter_context(self._wandb_run()))
            yield

    def send_results(self, stages: Sequence[Stage] = ()) -> None:
        """Send the folder's figures to each tracker that doesn't have them yet. Only the main process may call this."""
        senders = {TENSORBOARD: self._to_tensorboard, _WANDB: self._to_wandb}
        if not (names := [name for name in senders if name in self.names]):
            return
        results, (curves, step) = load_results(self.folder), self._last_curves(stages)
        sent = digest([step, figures(results)])
        for name in names:
            if self._state().get(name) != sent:
                senders[name](results, curves, step)
                self._remember(name, sent)

    def _last_curves(self, stages: Sequence[Stage]) -> tuple[Path, int]:
        """Return the folder and the last step of the last stage that ran a `Trainer`, or else the run's own and 0."""
        for stage in reversed(stages):
            if isinstance(stage, TrainingStage):
                checkpoints = self.folder / stage.folder / "checkpoints" / stage.name
                if checkpoints.is_dir():
                    return checkpoints, stage.settings.steps
        return self.folder, 0

    def _figures(self, results: Results, is_shared: bool) -> dict[str, float]:
        """Where the user has all seeds log to one tracker run, each seed's names say which it is."""
        return figures(results, self.folder.name if self.is_seed and is_shared else "")

    def _to_tensorboard(self, results: Results, curves: Path, step: int) -> None:
        from transformers.integrations import TensorBoardCallback

        callback = TensorBoardCallback()  # it knows which library has a writer, and reads TENSORBOARD_LOGGING_DIR
        with callback._SummaryWriter(callback.logging_dir or str(curves / TENSORBOARD)) as writer:
            for name, value in self._figures(results, bool(callback.logging_dir)).items():
                writer.add_scalar(name, value, step)

    def _to_wandb(self, results: Results, curves: Path, step: int) -> None:
        """The step goes in as a value, as `Trainer`'s does. W&B would drop a row whose own `step` isn't increasing."""
        with self._wandb_run() as run:
            is_shared = run.id != self._state().get("wandb_id")
            run.log(self._figures(results, is_shared) | {"train/global_step": step})

    @contextmanager
    def _wandb_run(self) -> Iterator[Any]:
        """Yield the W&B run that is open, and leave it open. If there is none, start or resume the folder's own."""
        wandb = import_module(_WANDB)
        if wandb.run:
            yield wandb.run
            return
        folder = self.folder.resolve()
        run_id = os.environ.get("WANDB_RUN_ID") or self._state().get("wandb_id")
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "huggingface"),  # the default of transformers
            name=f"{folder.parent.name}/{folder.name}" if self.is_seed else folder.name,
            **({"id": run_id, "resume": "allow"} if run_id else {}),
        )
        exit_code = 1
        try:
            if not run_id:
                self._remember("wandb_id", run.id)
            yield run
            exit_code = 0
        finally:
            run.finish(exit_code)

    def _state(self) -> dict[str, str]:
        path = self.folder / _STATE
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (ValueError, TypeError):
            raise InputError(f"{path} is damaged. Delete it, and the trackers get this run's figures anew.") from None

    def _remember(self, key: str, value: str) -> None:
        write_text(self.folder / _STATE, json.dumps(self._state() | {key: value}))


def figures(results: Results, seed: str = "") -> dict[str, float]:
    """Return each figure that has a value, under the name eval/SPLIT/ARM/FIGURE. Any `seed` goes before the arm."""
    return {
        "/".join(filter(None, ["eval", results.split, seed, row.arm, name])): value
        for row in results.rows
        for name, value in _row_figures(row).items()
        if value is not None and math.isfinite(value)
    }


def _row_figures(row: Row) -> dict[str, float | None]:
    headline = "success_rate" if row.has_verdict else "reward"
    low, high = row.score_interval or (None, None)
    return {
        "success_rate": row.success_rate,
        "pass_rate": row.pass_rate,
        **{"reward" if name == TOTAL else f"rewards/{name}": reward.mean for name, reward in row.rewards.items()},
        f"{headline}_low": low,
        f"{headline}_high": high,
        f"{headline}_seed_sd": row.seed_sd,
        "gain_over_none": row.change,
        "forward_passes": row.forward_passes,
        "tries": row.tries,
    }

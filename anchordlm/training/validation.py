"""Measure a policy on validation tasks while GRPO trains it, and keep the best."""

import shutil
from collections.abc import Sequence
from copy import copy
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import TrainerCallback

from anchordlm.core.task import Task
from anchordlm.policy.policy import Policy
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.rollouts.menus import proposer_for
from anchordlm.training.halting import Halt
from anchordlm.training.settings import Grpo
from anchordlm.training.stages import StageRun
from anchordlm.utils import distributed
from anchordlm.utils.digests import digest, of_code
from anchordlm.utils.errors import RewardError
from anchordlm.utils.logging import log
from anchordlm.utils.seeds import derive_seed
from anchordlm.utils.storage import VALIDATION, atomic, write_lines

Point = dict[str, Any]  # a line of validation.jsonl
_SHOWN = 3  # proposals


def score(point: Point) -> float:
    """Success or, where the tasks have no verdict, the reward."""
    return point["reward"] if point["success_rate"] is None else point["success_rate"]


def best_point(points: Sequence[Point]) -> Point:
    """The reward breaks a tie, and after that the later step wins."""
    return max(points, key=lambda point: (score(point), point["reward"], point["step"]))


def conclusion(points: Sequence[Point]) -> str:
    start, best = points[0], best_point(points)
    kept = f"The policy is that of step {best['step']}."
    if score(best) > score(start):
        return f"On validation tasks GRPO went from {_in_words(start)} to {_in_words(best)}. {kept}"
    return f"On validation tasks GRPO added nothing to its start, with {_in_words(start)}. {kept}"


def summary(run: Path) -> dict[str, Any]:
    """For results.json: a run's points, and what they show. With `alongside`, each round has its own."""
    if points := distributed.saved_lines(run / VALIDATION):
        return {"points": points, "conclusion": conclusion(points)}
    rounds = list(takewhile(bool, (distributed.saved_lines(run / "rounds" / str(n) / VALIDATION) for n in count(1))))
    return {
        "points": [point | {"round": number} for number, points in enumerate(rounds, 1) for point in points],
        "conclusion": " ".join(f"Round {number}: {conclusion(points)}" for number, points in enumerate(rounds, 1)),
    }


def _in_words(point: Point) -> str:
    return f"a reward of {score(point):.3f}" if point["success_rate"] is None else f"{score(point):.1%} success"


class Validation(TrainerCallback):
    """It also makes each of Trainer's checkpoints load as a policy.

    A resumed run repeats its steps exactly, so a point that was measured after the last checkpoint still holds.
    Once a reward's file has changed, none does, and the start is measured again.
    """

    def __init__(self, stage: StageRun[Grpo], engine: RolloutEngine, policy: Policy, tasks: Sequence[Task]) -> None:
        self.stage, self.engine, self.policy = stage, engine, policy
        self.tasks = tasks if stage.settings.validate_every else []
        self.proposer, self.halt = proposer_for(engine, policy, self.tasks), Halt(stage.checkpoints)
        self.failure: RewardError | None = None
        self.points: list[Point] = distributed.saved_lines(stage.folder / VALIDATION)
        assert engine.grader is not None
        self.rewards = digest(of_code(reward.source) for reward in engine.grader.rewards)
        if any(point.get("rewards_digest", self.rewards) != self.rewards for point in self.points):
            self.points = [self._measure(0)]  # `policy` is still the start, until the trainer loads its checkpoint
            distributed.on_main(partial(self._save, self.points[0]))
        if stage.settings.validate_every and not tasks:
            log.warning("There are no validation tasks, so the policy is that of GRPO's last step, better or worse.")

    def run(self, trainer: Any, period: int = 1) -> None:
        self.trainer = trainer
        trainer.add_callback(self)
        trainer.add_callback(self.halt)  # last, since it raises once a checkpoint is saved
        self.stage.run(trainer, period)

    def hand_over(self, destination: Path) -> None:
        """Save the best policy there, or the last if none was measured."""
        if not self.points:
            distributed.on_main(partial(self.policy.save, destination))
            return
        log.info("%s", conclusion(self.points))
        distributed.on_main(partial(_copy, self._folder(best_point(self.points)), destination))

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        step = state.global_step
        if self._is_due(step) and not (step and self._point(step)):
            self._validate(state, control)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        try:
            if self._is_due(state.global_step) and not self.halt.error:
                self._validate(state, control)
        except RewardError as error:  # the step itself is whole, and a resumed run measures it first
            self.failure, control.should_save = error, True

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        distributed.on_main(partial(self.policy.complete, self.stage.checkpoints / f"checkpoint-{state.global_step}"))
        self.halt.error = self.halt.error or self.failure

    def _is_due(self, step: int) -> bool:
        return bool(self.tasks) and (step == self.stage.settings.steps or not step % self.stage.settings.validate_every)

    def _point(self, step: int) -> Point | None:
        return next((point for point in self.points if point["step"] == step), None)

    def _validate(self, state: Any, control: Any) -> None:
        step = state.global_step
        if not (point := self._point(step)):
            self.points.append(point := self._measure(step))
            distributed.on_main(partial(self._save, point))
            self.trainer.model.train()  # TRL tells training from evaluation by this mode
        log.info("validation %d: %s", step, _in_words(point))
        for name, text in point["proposals"].items():
            log.info("  %.60r -> %.100r", name, text)
        logs = {f"validation/{key}": point[key] for key in ("success_rate", "reward") if point[key] is not None}
        # For trackers. Not through `Trainer.log`, which would flush the step's own metrics.
        self.trainer.callback_handler.on_log(self.trainer.args, state, copy(control), logs)

    def _measure(self, step: int) -> Point:
        def run(tasks: Sequence[Task]) -> list[Any]:
            seeds = [derive_seed(self.stage.seed, "validation", task.task_id) for task in tasks]
            batch = self.engine.run(tasks, seeds, self.proposer)
            return list(zip(batch.proposals, batch.grades, strict=True))

        proposals, grades = zip(*distributed.share_out(run, self.tasks), strict=True)
        successes = [grade.success for grade in grades if grade.success is not None]
        return {
            "step": step,
            "success_rate": fmean(successes) if successes else None,
            "reward": fmean([grade.reward for grade in grades if grade.reward is not None] or [0]),
            "rewards_digest": self.rewards,
            "proposals": {
                task.task_id: shown.text for task, shown in zip(self.tasks[:_SHOWN], proposals, strict=False)
            },
        }

    def _save(self, point: Point) -> None:
        """The weights come before the line that names them, and the older best goes last."""
        best = self._folder(best_point(self.points))
        if best == self._folder(point):
            shutil.rmtree(best, ignore_errors=True)
            self.policy.save(best)
        write_lines(self.stage.folder / VALIDATION, self.points)
        for older in set(best.parent.iterdir()) - {best}:
            shutil.rmtree(older)

    def _folder(self, point: Point) -> Path:
        return self.stage.folder / "checkpoints" / "best" / str(point["step"])


def _copy(folder: Path, destination: Path) -> None:
    with atomic(destination) as unfinished:
        shutil.copytree(folder, unfinished)

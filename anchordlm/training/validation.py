"""Measure a policy on validation tasks while GRPO trains it, and keep the best.

The start is measured too, so the kept policy is never worse than it on these tasks. Choosing the best flatters the
validation figures, so report the test split.
"""

import shutil
from collections.abc import Sequence
from copy import copy
from functools import partial
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from anchordlm import migrations
from anchordlm.core.canvas import Rollout
from anchordlm.core.chat import as_text
from anchordlm.core.task import Task
from anchordlm.policy.base import Policy
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.rollouts.ranking import (
    count_known,
    if_judged,
    on_one_set_of_tasks,
    on_shared_tasks,
    ranking,
    scored,
    task_values,
)
from anchordlm.training.checkpoints import RewardErrorGuard
from anchordlm.training.loop import StageRun
from anchordlm.training.settings import Grpo
from anchordlm.utils import distributed
from anchordlm.utils.digests import code_digest, derive_seed, digest, file_digest
from anchordlm.utils.errors import RewardError
from anchordlm.utils.files import HOLE
from anchordlm.utils.logging import log
from anchordlm.utils.storage import VALIDATION, atomic, write_lines

Point = dict[str, Any]  # a line of validation.jsonl
_SHOWN = 3  # proposals that each validation logs
_PROMPT_END = 50  # characters of a prompt that the log shows


def best_point(points: Sequence[Point]) -> Point:
    """Return the point with the most success. The reward breaks a tie, and after that the later step wins."""
    return max(points, key=ranking("success_rate", "reward", "step"))


def conclusion(points: Sequence[Point]) -> str:
    """Compare the start with the policy that is kept, on the tasks that both have a value for."""
    start, best = points[0], best_point(points)
    name, kept = _headline(best), f"The policy is that of step {best['step']}."
    before, after = on_shared_tasks(start, best, name)
    if before is None or after is None:
        return f"No validation task has a value both at the start and at the end, so GRPO wasn't measured. {kept}"
    where = "On validation tasks"
    shared = [None not in pair for pair in zip(task_values(start, name), task_values(best, name), strict=False)]
    if not all(shared):
        where = f"On the {sum(shared)} of {len(shared)} validation tasks that have a value at both steps,"
    if after > before:
        return f"{where} GRPO went from {_in_words(name, before)} to {_in_words(name, after)}. {kept}"
    return f"{where} GRPO added nothing to its start, with {_in_words(name, before)}. {kept}"


def summary(run: Path) -> dict[str, Any]:
    """Return a run's points and what they show, for results.json. With `alongside`, each round has its own."""
    if points := _saved_points(run):
        return {"points": _curve(points), "conclusion": conclusion(points)}
    rounds = list(takewhile(bool, (_saved_points(run / "rounds" / str(number)) for number in count(1))))
    return {
        "points": [point | {"round": number} for number, points in enumerate(rounds, 1) for point in _curve(points)],
        "conclusion": " ".join(f"Round {number}: {conclusion(points)}" for number, points in enumerate(rounds, 1)),
    }


def _saved_points(folder: Path) -> list[Point]:
    return migrations.with_task_values(distributed.saved_lines(folder / VALIDATION))


def _curve(points: Sequence[Point]) -> list[Point]:
    """Return the points on the tasks that all of them have a value for, without each task's values."""
    curve = on_one_set_of_tasks(points)
    for point in curve:
        if values := task_values(point, _headline(point)):
            point["tasks"] = count_known(values)
        del point["by_task"]
    return curve


def _headline(point: Point) -> str:
    """Return the name of success or, where the tasks have no verdict, of the reward."""
    return "reward" if point["success_rate"] is None else "success_rate"


def _in_words(name: str, value: float | None) -> str:
    if value is None:
        return "no value"
    return f"a reward of {value:.3f}" if name == "reward" else f"{value:.1%} success"


def _example(task: Task, rollout: Rollout) -> str:
    """Describe an answer in one line of the log, so that the user sees early on what the reward pays for."""
    if task.draft or rollout.revisions:
        edits = [f"{old!r:.40} -> {new!r:.40}" for revision in rollout.revisions for old, new in revision.edits]
        return f"{task.task_id:.60}: {', '.join(edits) or 'the draft was kept'}"
    prompt = f"{task.hole.prefix}{HOLE}" if task.hole else as_text(task.prompt)
    shown = prompt if len(prompt) <= _PROMPT_END else f"...{prompt[-_PROMPT_END:]}"
    anchors = ", ".join(repr(anchor.text) for anchor in rollout.anchors)
    return f"{shown!r} -> {rollout.text[:100]!r}, with {f'{anchors} pinned' if anchors else 'no anchor'}"


class Validation(TrainerCallback):
    """Validates a policy during GRPO, keeps the best one, and makes each of Trainer's checkpoints load as a policy.

    A resumed run repeats its steps exactly, so a point that was measured after the last checkpoint still holds. If a
    reward's code has changed, no point holds, and the start is measured again.
    """

    def __init__(self, stage: StageRun[Grpo], engine: RolloutEngine, policy: Policy, tasks: Sequence[Task]) -> None:
        self.stage, self.engine, self.policy = stage, engine, policy
        self.tasks = tasks if stage.settings.validate_every else []
        self.proposer = policy.proposer(engine.context, self.tasks)
        self.guard = RewardErrorGuard(stage.checkpoints)
        self.failure: RewardError | None = None
        self.examples: list[str] = []  # a few answers from the last measurement, until they are logged
        assert engine.grader is not None
        self.rewards = digest(code_digest(reward.source) for reward in engine.grader.rewards)
        without_imports = digest(file_digest(reward.source) for reward in engine.grader.rewards)
        saved = distributed.saved_lines(stage.folder / VALIDATION)
        self.points = migrations.validation_points(saved, self.rewards, without_imports)
        if any(point["rewards_digest"] != self.rewards for point in self.points):
            self.points = [self._measure(0)]  # `policy` is still the start, until the trainer loads its checkpoint
            distributed.on_main(partial(self._save, self.points[0]))
        if stage.settings.validate_every and not tasks:
            log.warning("There are no validation tasks, so the policy is that of GRPO's last step, better or worse.")

    def train_with(self, trainer: Any, period: int = 1) -> None:
        """Run all of GRPO with this trainer, validating on the way. `period` is as for `StageRun.run`."""
        self.trainer = trainer
        trainer.add_callback(self)
        trainer.add_callback(self.guard)  # last, since it raises once a checkpoint is saved
        self.stage.run(trainer, period)

    def save_best(self, destination: Path) -> None:
        """Save the policy that did best, or the last one if none was measured."""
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
            if self._is_due(state.global_step) and not self.guard.error:
                self._validate(state, control)
        except RewardError as error:  # the step itself is finished, and a resumed run validates it first
            self.failure, control.should_save = error, True

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        checkpoint = self.stage.checkpoints / f"checkpoint-{state.global_step}"
        distributed.on_main(partial(self.policy.complete_checkpoint, checkpoint))
        self.guard.error = self.guard.error or self.failure

    def _is_due(self, step: int) -> bool:
        return bool(self.tasks) and (step == self.stage.settings.steps or not step % self.stage.settings.validate_every)

    def _point(self, step: int) -> Point | None:
        return next((point for point in self.points if point["step"] == step), None)

    def _validate(self, state: Any, control: Any) -> None:
        step = state.global_step
        point = self._point(step)
        if not point:
            point = self._measure(step)
            self.points.append(point)
            distributed.on_main(partial(self._save, point))
            self.trainer.model.train()  # TRL tells training from evaluation by this mode
        headline = _headline(point)
        values = task_values(point, headline)
        where = f" on {count_known(values)} of {len(values)} tasks" if None in values else ""
        log.info("validation %d: %s%s", step, _in_words(headline, point[headline]), where)
        while self.examples:
            log.info("  %s", self.examples.pop(0))
        logs = {f"validation/{key}": point[key] for key in ("success_rate", "reward") if point[key] is not None}
        # Tell the trackers directly, since `Trainer.log` would flush the step's own metrics.
        if logs:
            self.trainer.callback_handler.on_log(self.trainer.args, state, copy(control), logs)

    def _measure(self, step: int) -> Point:
        def run(tasks: Sequence[Task]) -> list[Any]:
            seeds = [derive_seed(self.stage.seed, "validation", task.task_id) for task in tasks]
            batch = self.engine.run(tasks, seeds, self.proposer)
            examples = map(_example, tasks, batch.rollouts)
            return list(zip(batch.proposals, batch.grades, examples, strict=True))

        proposals, grades, examples = zip(*distributed.share_out(run, self.tasks), strict=True)
        self.examples = list(examples[:_SHOWN])
        successes = [if_judged(grade.status, grade.success) for grade in grades]
        scores = scored(success_rate=successes, reward=[grade.reward for grade in grades])
        return {
            "step": step,
            **scores,
            "tasks": count_known(task_values(scores, _headline(scores))),
            "rewards_digest": self.rewards,
            "proposals": {task.task_id: each.text for task, each in zip(self.tasks[:_SHOWN], proposals, strict=False)},
        }

    def _save(self, point: Point) -> None:
        """Save a point. Write any new best weights first and delete the older last, so that a kill loses nothing."""
        best = self._folder(best_point(self.points))
        if best == self._folder(point):
            shutil.rmtree(best, ignore_errors=True)
            self.policy.save(best)
        write_lines(self.stage.folder / VALIDATION, self.points)
        for older in set(best.parent.iterdir()) - {best}:
            if older.name.isdecimal():
                shutil.rmtree(older)

    def _folder(self, point: Point) -> Path:
        return self.stage.folder / "checkpoints" / "best" / str(point["step"])


def _copy(folder: Path, destination: Path) -> None:
    with atomic(destination) as unfinished:
        shutil.copytree(folder, unfinished)

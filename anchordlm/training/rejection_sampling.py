"""Find out, through the frozen backbone, which spans of a right answer help it."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path

from anchordlm.core.canvas import Anchor
from anchordlm.core.task import Task
from anchordlm.rollouts import cache
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.utils.seeds import derive_seed

Choice = tuple[Anchor, ...]


def helpful_spans(
    engine: RolloutEngine, tasks: Sequence[Task], draw: Callable[[Task], list[Choice]], seed: int, path: Path
) -> dict[str, list[Choice]]:
    """By task id: of no anchor and its drawn choices, those with the highest reward. None, if all earn the same.

    A span that ties with no anchor is kept. Otherwise, over a backbone that often succeeds alone, the policy would
    learn to say nothing. Each task's result is saved to `path`, so that the search resumes.
    """

    def search(chunk: Sequence[Task]) -> list[cache.Record]:
        choices = [list(dict.fromkeys([(), *draw(task)])) for task in chunk]
        rows = [task for task, task_choices in zip(chunk, choices, strict=True) for _ in task_choices]
        seeds = [derive_seed(seed, "search", task.task_id) for task in rows]
        rollouts = engine.denoise(rows, [choice for task_choices in choices for choice in task_choices], seeds)
        outcomes = zip(rollouts, engine.grade(rows, rollouts), strict=True)
        records = []
        for task, task_choices in zip(chunk, choices, strict=True):
            made, grades = zip(*islice(outcomes, len(task_choices)), strict=True)
            rewards = [-float("inf") if grade.reward is None else grade.reward for grade in grades]
            best = [
                choice
                for choice, each in zip(task_choices, rewards, strict=True)
                if min(rewards) < each == max(rewards)
            ]
            helpful = [list(map(asdict, choice)) for choice in best]
            records.append(
                {"task_id": task.task_id, "helpful": helpful, "flops": sum(rollout.flops for rollout in made)}
            )
        return records

    return {
        record["task_id"]: [tuple(Anchor(**anchor) for anchor in choice) for choice in record["helpful"]]
        for record in cache.fill(path, tasks, "search", lambda: search)
    }

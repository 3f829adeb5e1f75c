"""Right answers with no references: the backbone's own rollouts that succeed."""

from collections.abc import Sequence
from pathlib import Path

from anchordlm.core.task import Task
from anchordlm.rewards.grader import Grade
from anchordlm.rollouts import cache
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.training.settings import WarmStart
from anchordlm.utils.seeds import derive_seed


def own_answers(
    engine: RolloutEngine, settings: WarmStart, tasks: Sequence[Task], seed: int, path: Path
) -> dict[str, list[str]]:
    """By task id. The first try decodes as `engine` does, and only a task that it fails on is sampled again.

    An answer is the whole reply, with any sentence or fence before the code, so its spans lie where the backbone
    puts them. For a task with no verdict it is the sample with the highest reward. Progress is saved to `path`.
    """
    sampler = engine.with_decoding(temperature=settings.draft_temperature)

    def draft(chunk: Sequence[Task]) -> list[cache.Record]:
        best: dict[str, tuple[str, Grade]] = {}
        flops, left = dict.fromkeys((task.task_id for task in chunk), 0), list(chunk)
        for sample in range(settings.draft_samples):
            seeds = [derive_seed(seed, "draft", task.task_id, sample) for task in left]
            batch = (sampler if sample else engine).run(left, seeds)
            for task, rollout, grade in zip(left, batch.rollouts, batch.grades, strict=True):
                flops[task.task_id] += rollout.flops
                if _is_better(grade, best[task.task_id][1] if task.task_id in best else None):
                    best[task.task_id] = rollout.text, grade
            if not (left := [task for task in left if not task.is_graded or task.task_id not in best]):
                break
        return [
            {"task_id": name, "answers": [best[name][0]] if name in best else [], "flops": spent}
            for name, spent in flops.items()
        ]

    return {record["task_id"]: record["answers"] for record in cache.fill(path, tasks, "drafts", lambda: draft)}


def _is_better(grade: Grade, best: Grade | None) -> bool:
    if grade.success is not None:
        return grade.success
    return grade.reward is not None and (best is None or grade.reward > (best.reward or 0))

"""The arms of an evaluation. Each rules out one wrong reason for a policy to look good."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from anchordlm import parallel
from anchordlm.backbones.codec import Codec
from anchordlm.canvas import Anchor, Hole
from anchordlm.errors import AnchorError
from anchordlm.policy.format import Proposal, canvas_length, read_proposal, write_anchors
from anchordlm.policy.policy import load_policy
from anchordlm.policy.spans import draw_spans
from anchordlm.progress import bar, log
from anchordlm.recipes.schema import Recipe
from anchordlm.rollouts import Road
from anchordlm.seeds import derive_seed
from anchordlm.storage import write_lines
from anchordlm.task import Splits, Task

Record = dict[str, Any]  # a line of rollouts.jsonl
Proposer = Callable[[Sequence[Task]], list[Proposal]]
_CHUNK = 64  # tasks between two saves
_SPAN_DRAWS = 2000  # reference spans among which `fixed` looks for common ones


class Arms:
    """Runs arms on the same tasks with the same denoising noise, and saves the records as it goes."""

    def __init__(self, recipe: Recipe, road: Road, splits: Splits, policies: dict[str, Path], saves: Path) -> None:
        assert recipe.policy is not None
        self.recipe, self.limits, self.road, self.splits = recipe, recipe.policy.limits, road, splits
        self.policies, self.saves = policies, saves
        self.codec = road.backbone.codec
        self.tasks = sample(getattr(splits, recipe.evaluation.split), recipe.evaluation.tasks)

    def records(self, arm: str) -> list[Record]:
        tasks, path = self.tasks, self.saves / f"{arm}.jsonl"
        records = parallel.saved_lines(path)
        if len(records) < len(tasks):
            propose, road = self._proposer(arm), self._road(arm)
            with bar(arm, len(tasks), len(records)) as progress:
                while chunk := tasks[len(records) : len(records) + _CHUNK * parallel.size()]:
                    records += self._roll_out(arm, road, chunk, propose)
                    parallel.on_main(partial(write_lines, path, records))
                    progress.update(len(chunk))
        return records

    def _roll_out(self, arm: str, road: Road, tasks: Sequence[Task], propose: Proposer) -> list[Record]:
        return parallel.share_out(lambda ours: self._record(arm, road, ours, propose(ours)), tasks)

    def _record(self, arm: str, road: Road, tasks: Sequence[Task], proposals: Sequence[Proposal]) -> list[Record]:
        seeds = [derive_seed(self.recipe.seed, "evaluation", task.task_id) for task in tasks]
        rollouts = road.denoise(tasks, [proposal.anchors for proposal in proposals], seeds)
        records = []
        for task, proposal, seed, rollout, grade in zip(
            tasks, proposals, seeds, rollouts, road.grade(tasks, rollouts), strict=True
        ):
            prompt = self.codec.prompt(task)
            records.append(
                {
                    "backbone": road.backbone.name,
                    "arm": arm,
                    "task_id": task.task_id,
                    "seed": self.recipe.seed,
                    "noise_seed": seed,
                    "prompt": asdict(prompt) if isinstance(prompt, Hole) else prompt,
                    "constraints": list(map(str, task.constraints)),
                    "proposal": proposal.text,
                    "invalid": proposal.invalid,
                    "anchors": [asdict(anchor) for anchor in rollout.anchors],
                    "text": rollout.text,
                    "forward_passes": rollout.forward_passes,
                    "passed": grade.passed,
                    "success": grade.success,
                    **asdict(grade),
                }
            )
        return records

    def _road(self, arm: str) -> Road:
        changes: dict[str, Any] = {}
        if arm == "none_full":
            changes = {"steps": None, "schedule": "even", "threshold": None, "remask": None}
        elif arm in ("random_position", "oracle"):  # their question is about the very place that they name
            changes = {"snap": 0}
        return replace(self.road, decoding=self.road.decoding.model_copy(update=changes))

    def _proposer(self, arm: str) -> Proposer:
        match arm:
            case "policy" | "warm_start":
                policy = load_policy(self.policies[arm], self.road.backbone.device)
                return lambda tasks: policy.proposals(self.road.backbone, tasks)
            case "fixed":
                return self._always(self._best_fixed())
            case "random_position":
                placed = {record["task_id"]: record["anchors"] for record in self.records("policy")}
                return self._each(
                    lambda task, rng: move_at_random(
                        [Anchor(**anchor) for anchor in placed[task.task_id]], self.codec, self._length(task), rng
                    )
                )
            case "oracle":
                return self._each(self._reference_spans)
            case _:
                return self._always(())

    def _each(self, choose: Callable[[Task, random.Random], Sequence[Anchor]]) -> Proposer:
        def proposal(task: Task) -> Proposal:
            anchors = choose(task, random.Random(derive_seed(self.recipe.seed, "arm", task.task_id)))
            return read_proposal(write_anchors(anchors), self.codec, self._length(task), self.limits)

        return lambda tasks: [proposal(task) for task in tasks]

    def _always(self, anchors: Sequence[Anchor]) -> Proposer:
        return self._each(lambda task, rng: anchors)

    def _length(self, task: Task) -> int:
        return canvas_length(self.codec.prompt(task), self.road.decoding.length)

    def _reference_spans(self, task: Task, rng: random.Random) -> list[Anchor]:
        return draw_spans(task.reference or "", self.codec, self._length(task), self.limits, rng)

    def _best_fixed(self) -> tuple[Anchor, ...]:
        """The candidate with the most successes on validation tasks; the mean reward breaks ties."""
        tasks = sample(self.splits.validation, self.recipe.evaluation.fixed_tasks)
        candidates = self._candidates(tasks)
        path = self.saves / "fixed_search.jsonl"
        scores = parallel.saved_lines(path)
        with bar("fixed (search)", len(candidates), len(scores)) as progress:
            for anchor in candidates[len(scores) :]:
                records = self._roll_out("fixed", self.road, tasks, self._always([anchor]))
                successes, reward = (sum(record[key] or 0 for record in records) for key in ("success", "reward"))
                scores.append({"anchor": asdict(anchor), "successes": successes, "reward": reward})
                parallel.on_main(partial(write_lines, path, scores))
                progress.update()
        best = max(scores, key=lambda score: (score["successes"], score["reward"]), default=None)
        anchors = (Anchor(**best["anchor"]),) if best else ()
        log.info("The best fixed anchor is %s.", write_anchors(anchors))
        return anchors

    def _candidates(self, tasks: Sequence[Task]) -> list[Anchor]:
        """Half are the trained policy's commonest anchors, and the rest the references' commonest spans."""
        count = self.recipe.evaluation.fixed_candidates
        proposed = Counter(
            anchor for proposal in parallel.share_out(self._proposer("policy"), tasks) for anchor in proposal.anchors
        )
        rng = random.Random(derive_seed(self.recipe.seed, "fixed"))
        spans = Counter(
            span for task in rng.choices(self.splits.train, k=_SPAN_DRAWS) for span in self._reference_spans(task, rng)
        )
        ranked = [*proposed.most_common(-(-count // 2)), *spans.most_common(count)]
        return list(dict.fromkeys(anchor for anchor, _ in ranked))[:count]


def sample(tasks: Sequence[Task], count: int | None) -> Sequence[Task]:
    """At most `count` tasks, in their order. They are the same for every seed."""
    if count is None:
        return tasks
    chosen = set(sorted((task.task_id for task in tasks), key=derive_seed)[:count])
    return [task for task in tasks if task.task_id in chosen]


def move_at_random(anchors: Sequence[Anchor], codec: Codec, length: int, rng: random.Random) -> list[Anchor]:
    """Move each anchor to another place, drawn uniformly from those where it fits. It stays if there is none."""
    moved = list(anchors)
    for index, anchor in enumerate(anchors):
        for position in rng.sample(range(length), length):
            trial = [*moved[:index], Anchor(anchor.text, position), *moved[index + 1 :]]
            try:
                codec.pin(trial, length)
            except AnchorError:
                continue
            if position != anchor.position:
                moved = trial
                break
    return moved

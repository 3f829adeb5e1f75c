"""Try validation tasks in every way that a policy or a better decoding could, and note what each way costs."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from anchordlm.core.task import Task
from anchordlm.evaluation.arms import ONE_TOKEN_A_STEP
from anchordlm.evaluation.records import noise_seed
from anchordlm.evaluation.tuned_arms import Choice, with_choice
from anchordlm.policy.format import Proposal
from anchordlm.policy.policy import Policy
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.rollouts.menus import saved_menus
from anchordlm.rollouts.ranking import if_judged
from anchordlm.utils.seeds import derive_seed
from anchordlm.utils.validation import as_overrides

Trial = dict[str, Any]  # a line of the pilot's file: one task's outcomes, and its share of the seconds and rows


class Outcome(NamedTuple):
    score: float | None  # its success or, where it has no verdict, its reward; None if it has no value
    reward: float | None
    flops: int
    text: str


@dataclass
class Trials:
    engine: RolloutEngine
    scorer: Policy  # only its menus are used
    seed: int
    spans: int  # of each task's best rollout

    def run(self, tasks: Sequence[Task], decodings: Sequence[Choice]) -> list[Trial]:
        self._seconds: dict[str, float] = defaultdict(float)
        self._rows = Counter[str]()
        engine, start = self.engine, perf_counter()
        menus = list(map(saved_menus(engine, self.scorer, tasks).__getitem__, tasks))
        self._note("menu", perf_counter() - start, len(tasks))
        unanchored = [[Proposal("")]] * len(tasks)
        on_menu = self._roll_out("rollout", engine, tasks, [menu.choices for menu in menus])
        start = perf_counter()
        self._roll_out(None, engine, tasks, [menu.choices for menu in menus])
        self._note("remembered", perf_counter() - start, sum(map(len, on_menu)))
        plain = {
            "none": self._roll_out("none", engine, tasks, unanchored),
            "more_steps": self._roll_out("more_steps", engine.with_decoding(**ONE_TOKEN_A_STEP), tasks, unanchored),
            **{
                as_overrides(way): self._roll_out(None, with_choice(engine, way), tasks, unanchored)
                for way in decodings
            },
        }
        drafts = [max((way[row][0] for way in plain.values()), key=_merit) for row in range(len(tasks))]
        of_spans = self._roll_out("rollout", engine, tasks, list(map(self._spans, tasks, drafts)))
        return [
            {
                "task_id": task.task_id,
                "plain": {name: way[row][0][:2] for name, way in plain.items()},
                "menu": [outcome[:2] for outcome in on_menu[row]],
                "spans": [outcome[:2] for outcome in of_spans[row]],
                "flops": {"none": plain["none"][row][0].flops, "menu": menus[row].choices[0].flops},
                "seconds": {name: seconds / len(tasks) for name, seconds in self._seconds.items()},
                "rows": {name: rows / len(tasks) for name, rows in self._rows.items()},
            }
            for row, task in enumerate(tasks)
        ]

    def _spans(self, task: Task, draft: Outcome) -> list[Proposal]:
        """What a writer's warm start would try with `source: rollouts`, which learns from no failed rollout."""
        rng = random.Random(derive_seed(self.seed, task.task_id))
        count = self.spans * bool(draft.score or not task.is_graded)
        drawn = (tuple(self.engine.spans(task, draft.text, rng)) for _ in range(count))
        return [self.engine.proposal(task, anchors) for anchors in dict.fromkeys(drawn) if anchors]

    def _roll_out(
        self, cost: str | None, engine: RolloutEngine, tasks: Sequence[Task], choices: Sequence[Sequence[Proposal]]
    ) -> list[list[Outcome]]:
        """A task's choices share their noise, as a group's do. The time is noted under `cost`."""
        rows, saved = [task for task, its in zip(tasks, choices, strict=True) for _ in its], engine.seconds_saved
        proposals = [proposal for its in choices for proposal in its]
        batch = engine.run(rows, [noise_seed(self.seed, task) for task in rows], lambda _: proposals)
        if cost:
            self._note(cost, sum(batch.seconds.values()) + engine.seconds_saved - saved, len(rows))
        outcomes = (
            Outcome(
                grade.reward if grade.success is None else if_judged(grade.status, float(grade.success)),
                grade.reward,
                made.flops,
                made.text,
            )
            for made, grade in zip(batch.rollouts, batch.grades, strict=True)
        )
        return [[next(outcomes) for _ in its] for its in choices]

    def _note(self, cost: str, seconds: float, rows: int) -> None:
        self._seconds[cost] += seconds
        self._rows[cost] += rows


def _merit(outcome: Outcome) -> tuple[Any, ...]:
    """Order outcomes as tuples, with no value below any other."""
    return tuple(-math.inf if part is None else part for part in outcome)


def unit_seconds(trials: Sequence[Trial]) -> dict[str, float]:
    """For one menu, or for one rollout of each kind, with its grading."""
    return {
        name: sum(trial["seconds"][name] for trial in trials) / sum(trial["rows"][name] for trial in trials)
        for name in trials[0]["seconds"]
    }

"""Each rollout's scores, as arrays, and how rows are brought onto the same rollouts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from anchordlm.evaluation.statistics import Floats
from anchordlm.rewards.grader import TOTAL
from anchordlm.rollouts.ranking import Scored, if_judged

RATES = {
    "pass_rate": "passed",
    "success_rate": "success",
    "constraint_rate": "constraints_met",
    "syntax_rate": "valid_syntax",
}
# With any other finish reason and no text, the server failed, which says nothing of the model.
_MODELS_OWN_ENDS = ("stop", "length", "content_filter", "tool_calls")


class Metric(NamedTuple):
    kind: str  # rate, reward or measure
    name: str


SUCCESS, TOTAL_REWARD = Metric("rate", "success_rate"), Metric("reward", TOTAL)


def reward_metric(name: str) -> Metric:
    """Return a reward's metric. A reward that is itself called total gets an underscore."""
    return Metric("reward", f"{name}_" if name == TOTAL else name)


@dataclass
class Scores:
    """One row's value of each metric, as an array of [task, seed]. It is NaN where a rollout has no value."""

    tasks: list[str]
    problems: list[str]
    constraint_kinds: list[set[str]]
    headline: Metric  # success or, where the tasks have no verdict, the total reward
    values: dict[Metric, Floats]

    @classmethod
    def of(cls, records: Sequence[Scored]) -> Self:
        """Read records that hold every task once for each seed."""
        by_task = defaultdict(list)
        for record in records:
            by_task[record["task_id"]].append(record)
        firsts = [own[0] for own in by_task.values()]
        has_verdict = records[0]["status"] is not None
        has_constraints = any(record["constraints"] for record in firsts)
        rates = [name for name in RATES if has_verdict or (has_constraints and name == "constraint_rate")]
        values: dict[Metric, Floats] = defaultdict(lambda: np.full((len(firsts), len(records) // len(firsts)), np.nan))
        for task, own in enumerate(by_task.values()):
            for seed, record in enumerate(own):
                judged = is_judged(record)
                for metric, value in _metrics(record, rates).items():
                    values[metric][task, seed] = value if judged and value is not None else np.nan
        return cls(
            list(by_task),
            [record["problem"] for record in firsts],
            [{constraint.split()[1] for constraint in record["constraints"]} for record in firsts],
            SUCCESS if has_verdict else TOTAL_REWARD,
            dict(values),
        )

    def names(self, kind: str) -> list[str]:
        return [metric.name for metric in self.values if metric.kind == kind]

    def get(self, metric: Metric) -> Floats:
        """Return the metric's values, which are all NaN if this row never got it."""
        return self.values[metric] if metric in self.values else np.full_like(self.values[self.headline], np.nan)

    def problem_of_each(self, values: Floats) -> np.ndarray:
        """Return the problem of each of these values that isn't NaN, in the order of `known`."""
        return np.asarray(self.problems)[np.nonzero(~np.isnan(values))[0]]


def is_judged(record: Scored) -> bool:
    """Return whether a rollout says anything of the model. After a grader fault or a server's failure it doesn't."""
    field, _, reason = (record.get("no_reply") or "").partition(": ")
    server_failed = field == "finish_reason" and reason not in _MODELS_OWN_ENDS
    return not server_failed and bool(if_judged(record.get("status"), True))


def _metrics(record: Scored, rates: Sequence[str]) -> dict[Metric, float | None]:
    return {
        **{Metric("rate", name): record[RATES[name]] for name in rates},
        **{reward_metric(name): value for name, value in record["rewards"].items()},
        TOTAL_REWARD: record["reward"],
        **{Metric("measure", name): value for name, value in (record.get("measures") or {}).items()},
    }


def keep_shared(rows: Sequence[Scores]) -> None:
    """For each metric, drop from every row the rollouts that have no value in some row.

    A row with no value at all is passed over, so that it doesn't empty the others.
    """
    for metric in {metric for row in rows for metric in row.values}:
        arrays = [row.values[metric] for row in rows if known(row.get(metric)).size]
        missing = np.any([np.isnan(array) for array in arrays], axis=0)
        for array in arrays:
            array[missing] = np.nan


def known(values: Floats) -> Floats:
    return values[~np.isnan(values)]


def task_means(values: Floats) -> Floats:
    """Average each task over the seeds that have a value. A task with none stays NaN."""
    counts = (~np.isnan(values)).sum(1)
    return np.nansum(values, 1) / np.where(counts, counts, np.nan)

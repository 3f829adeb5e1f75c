"""Read what earlier releases stored in an evaluation's files."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from anchordlm.utils import digests
from anchordlm.utils.errors import InputError

Json = dict[str, Any]


@dataclass(frozen=True)
class Verbatim:
    """Fixed text for a stored key that is hashed from reprs, so that the key survives the renaming of a class."""

    text: str

    def __repr__(self) -> str:
        return self.text


def records_with_costs(records: Sequence[Json]) -> list[Json]:
    """Drop the first release's saved rollouts. They hold no costs, so they have to be made again."""
    return [record for record in records if "flops" in record]


def regraded_search(
    search: list[Json], regrade_trial: Callable[[Json], Json], before: Mapping[str, Json], after: Mapping[str, Json]
) -> list[Json]:
    """Return a tuned arm's search with each trial graded again.

    Early searches hold only scores. Such a search is kept unless a grade differs between `before` and `after`, which
    are the arm's held-out records by task.
    """
    if all("rollouts" in trial for trial in search):
        return [regrade_trial(trial) for trial in search]
    has_changed = any(_outcome(before[task_id]) not in (None, _outcome(record)) for task_id, record in after.items())
    return [] if has_changed else search


def _outcome(record: Json) -> tuple[bool | None, float | None] | None:
    return None if record["status"] == "grader_fault" else (record["success"], record["reward"])


def first_rewards(
    card: Json | None = None, last_rewards: Callable[[], Sequence[Any]] = tuple, rewards: Sequence[Any] = ()
) -> Json:
    """Return the rewards that are part of a comparison's cell names. A new comparison, with no `card`, has none.

    Up to 0.1.0 a cell was named after the rewards that its folder began with. The oldest cards don't record those, so
    `last_rewards` builds them from the folder's recipe.yaml. If that fails, today's `rewards` stand in.
    """
    if card is None:
        return {"parts": [], "are_ours": True}
    if "first_rewards" in card:
        return card["first_rewards"]
    try:
        return _reward_names(last_rewards())
    except InputError:
        return _reward_names(rewards)


def _reward_names(rewards: Sequence[Any]) -> Json:
    parts = []
    for reward in rewards:
        settings = reward.settings
        part = [reward.name, reward.weight, ":" in settings.name and digests.of_file(reward.source)]
        if settings.options or settings.label:
            part += [settings.name.rpartition(":")[2], json.dumps(settings.options, sort_keys=True)]
        parts.append(part)
    return {"parts": parts, "are_ours": all(digests.is_ours(reward.source) for reward in rewards)}


def has_graded_map(probes: Json) -> bool:
    """Return whether saved probes hold an early reward map, which has its rewards in place of its rollouts."""
    return "rewards" in probes.get("reward_map", {})


def has_outdated_map(probes: Json, first: Json, rewards: Sequence[Any]) -> bool:
    """Return whether saved probes hold an early reward map that other rewards than `rewards` may have graded."""
    return has_graded_map(probes) and not (first["are_ours"] and first == _reward_names(rewards))

"""The rewards that a comparison began with. They stay in its cells' names, so other rewards find the same rollouts."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from anchordlm.recipes.loading import load_comparison
from anchordlm.rewards.grader import Grader
from anchordlm.rewards.reward import RewardSettings
from anchordlm.utils import digests
from anchordlm.utils.errors import InputError


class RewardNames(NamedTuple):
    parts: list[list[Any]]
    are_ours: bool

    @classmethod
    def of(cls, grader: Grader) -> Self:
        parts = [
            [
                reward.name,
                reward.weight,
                ":" in reward.settings.name and digests.of_file(reward.source),
                *_reward_options(reward.settings),
            ]
            for reward in grader.rewards
        ]
        return cls(parts, all(digests.is_ours(reward.source) for reward in grader.rewards))

    @classmethod
    def stored(cls, folder: Path, card: dict[str, Any] | None) -> Self | None:
        """None for a new folder. An earlier release left only its last recipe."""
        if card and "first_rewards" in card:
            return cls(**card["first_rewards"])
        with suppress(InputError):
            return cls.of(Grader(load_comparison(folder / "recipe.yaml").rewards)) if card else None
        return None


def _reward_options(settings: RewardSettings) -> tuple[str, ...]:
    """Empty for a plain reward, whose cells keep the names that they have in stored comparisons."""
    if not settings.options and not settings.label:
        return ()
    return settings.name.rpartition(":")[2], json.dumps(settings.options, sort_keys=True)

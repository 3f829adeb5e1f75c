"""Sentences on what GRPO did to the policy, whether it helped or hurt."""

import math
from collections.abc import Iterator
from itertools import pairwise

from anchordlm.report.records import RewardChange, Row, ValidationPoint, distinct
from anchordlm.report.results import Results
from anchordlm.report.wording import ALPHA, counted, reward_text, significance

_SPELLED_OUT = 3  # more warm starts than this are counted, and only the largest loss is named


def warm_starts(results: Results) -> list[tuple[Row, Row]]:
    """Each warm start's row, with the row of the policy that GRPO made of it."""
    trained = {(row.backbone, row.env, row.policy): row for row in results.base if row.arm == "policy"}
    starts = (row for row in results.base if row.arm == "warm_start")
    pairs = ((start, trained.get((start.backbone, start.env, start.policy))) for start in starts)
    return [(start, row) for start, row in pairs if row and not math.isnan(row.score - start.score)]


def grpo_effects(results: Results) -> list[str]:
    """What GRPO did to each warm start, on the held-out tasks."""
    return [_effect(results, start, row) for start, row in warm_starts(results)]


def grpo_summary(results: Results) -> Iterator[str]:
    """The same as `grpo_effects` for a few warm starts. Many are counted, and the largest loss is named."""
    pairs = warm_starts(results)
    if len(pairs) <= _SPELLED_OUT:
        yield from grpo_effects(results)
        return
    changes = [row.score - start.score for start, row in pairs if _is_significant(start)]
    raised, lowered = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
    yield (
        f"In {len(pairs)} comparisons with the warm start, GRPO significantly raises the score in {raised or 'none'} "
        f"and lowers it in {lowered or 'none'}."
    )
    if losses := [(start, row) for start, row in pairs if row.score < start.score]:
        start, row = max(losses, key=lambda pair: (_is_significant(pair[0]), pair[0].score - pair[1].score))
        yield _effect(results, start, row)


def _is_significant(start: Row) -> bool:
    p = start.against_policy.get("p_adjusted")
    return p is not None and p < ALPHA


def _effect(results: Results, start: Row, row: Row) -> str:
    place = f" for {results.label(row)}" if len(warm_starts(results)) > 1 else ""
    gain = row.score - start.score
    if gain > 0:
        opening = f"Reinforcement learning's own gain{place} is {row.difference(gain, '+')}"
    elif gain == 0:
        opening = f"Reinforcement learning adds nothing{place}"
    elif _is_significant(start):
        opening = f"Reinforcement learning hurts{place}, by {row.difference(-gain)}"
    else:
        opening = f"The score{place} is {row.difference(-gain)} lower after reinforcement learning"
    sentence = (
        f"{opening}: {row.metric_in_words} is {start.in_words()} after the warm start, and {row.in_words()} after GRPO."
    )
    if gain:
        sentence += f" {significance(start.against_policy.get('p_adjusted'))}"
    scores = ((seed, start.by_seed.get(seed), after) for seed, after in row.by_seed.items())
    fallen = [seed for seed, before, after in scores if before is not None and after is not None and after < before]
    if fallen and len(row.by_seed) > 1:
        sentence += f" It falls with {len(fallen)} of {counted(len(row.by_seed), 'seed')}: {', '.join(fallen)}."
    return sentence


def run_findings(results: Results, seed: str = "") -> list[str]:
    """What one run's validation and rounds show. In a group of seeds, each sentence names its seed."""
    sentences = [*_validation_falls(results), results.validation.get("conclusion"), *_round_falls(results)]
    if text := " ".join(filter(None, sentences)):
        return [f"Seed {seed}: {text}" if seed else text]
    return []


def run_setbacks(results: Results, seed: str) -> list[str]:
    """The findings of a seed's run in which GRPO lowered the validation score, and otherwise nothing."""
    has_fallen = any(_validation_falls(results)) or any(_round_falls(results))
    return run_findings(results, seed) if has_fallen else []


def _validation_falls(results: Results) -> Iterator[str]:
    """The stored conclusion speaks of the best step, which hides a fall below the start."""
    points = [point for point in results.validation_points if not math.isnan(point.score)]
    for number in distinct(point.round for point in points):
        in_round = [point for point in points if point.round == number]
        first, last = in_round[0], in_round[-1]
        if last.score < first.score:
            place = "" if number is None else f" in round {number}"
            metric = "reward" if last.success_rate is None else "success"
            tasks = ""
            if first.tasks and last.tasks and first.tasks != last.tasks:
                tasks = f" Those are means over the {first.tasks:,} and the {last.tasks:,} tasks that have a value."
            yield (
                f"GRPO lowered the validation {metric}{place}, from {_in_words(first)} at step {first.step} to "
                f"{_in_words(last)} at step {last.step}.{tasks}"
            )


def _in_words(point: ValidationPoint) -> str:
    return reward_text(point.score) if point.success_rate is None else f"{point.score:.1%}"


def _round_falls(results: Results) -> Iterator[str]:
    for before, after in pairwise(results.rounds):
        if before.policy is not None and after.policy is not None and after.policy < before.policy:
            cause = "GRPO" if after.after == "policy" else "training the backbone"
            yield (
                f"In round {after.round}, {cause} lowered the policy's success on validation tasks from "
                f"{before.policy:.1%} to {after.policy:.1%}."
            )


def reward_changes(results: Results) -> list[str]:
    """Say at which step the rewards changed, since the stage then learned from two versions of them."""
    return [_reward_change(change) for change in results.reward_changes]


def _reward_change(change: RewardChange) -> str:
    place = (
        f"step {change.step} of {'GRPO' if change.stage == 'grpo' else 'the reinforcement learning of the backbone'}"
    )
    if change.round is not None:
        place += f" in round {change.round}"
    if change.seed is not None:
        place += f", with seed {change.seed}"
    return (
        f"Caution: the code of {', '.join(change.names) or 'the rewards'} was changed after {place}. Training learned "
        "from both versions, and its curves before and after that step don't compare."
    )

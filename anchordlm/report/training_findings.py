"""What training did to the policy, in plain words, whether it helped or hurt."""

import math
from collections.abc import Iterator
from itertools import pairwise

from anchordlm.evaluation.results import Row, is_significant
from anchordlm.report.formatting import (
    counted,
    difference_text,
    distinct,
    metric_text,
    reward_text,
    score_text,
)
from anchordlm.report.view import ResultsView, significance_text

MOST_NAMED = 3  # more comparisons than this are counted, and only the extremes are named


def warm_starts(view: ResultsView) -> list[tuple[Row, Row]]:
    """Return each warm start's row, with the row of the policy that GRPO made of it."""
    pairs = ((start, view.policy_row(start)) for start in view.unswept_rows if start.arm_class.is_warm_start)
    return [(start, row) for start, row in pairs if row and row.lead_over(start) is not None]


def grpo_effects(view: ResultsView) -> list[str]:
    """Say what GRPO did to each warm start, on the held-out tasks."""
    return [_effect(view, start, row) for start, row in warm_starts(view)]


def grpo_summary(view: ResultsView) -> Iterator[str]:
    """Yield `grpo_effects` for a few warm starts. Many are counted instead, and the largest loss is named."""
    pairs = warm_starts(view)
    if len(pairs) <= MOST_NAMED:
        yield from grpo_effects(view)
        return
    changes = [row.score - start.score for start, row in pairs if _differs_from_policy(start)]
    raised, lowered = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
    yield (
        f"In {len(pairs)} comparisons with the warm start, GRPO significantly raises the score in {raised or 'none'} "
        f"and lowers it in {lowered or 'none'}."
    )
    if losses := [(start, row) for start, row in pairs if row.score < start.score]:
        start, row = max(losses, key=lambda pair: (_differs_from_policy(pair[0]), pair[0].score - pair[1].score))
        yield _effect(view, start, row)


def _differs_from_policy(start: Row) -> bool:
    return is_significant(start.against_policy.p_adjusted)


def _effect(view: ResultsView, start: Row, row: Row) -> str:
    place = f" for {view.label(row)}" if len(warm_starts(view)) > 1 else ""
    gain = row.score - start.score
    if gain == 0:
        opening = f"Reinforcement learning adds nothing{place}"
    elif not _differs_from_policy(start):
        direction = "higher" if gain > 0 else "lower"
        opening = f"The score{place} is {difference_text(row, abs(gain))} {direction} after reinforcement learning"
    elif gain > 0:
        opening = f"Reinforcement learning's own gain{place} is {difference_text(row, gain, '+')}"
    else:
        opening = f"Reinforcement learning hurts{place}, by {difference_text(row, -gain)}"
    sentence = (
        f"{opening}: {metric_text(row)} is {score_text(start)} after the warm start, and {score_text(row)} after GRPO."
    )
    if gain:
        sentence += f" {significance_text(start.against_policy.p_adjusted)}"
    scores = ((seed, start.by_seed.get(seed), after) for seed, after in row.by_seed.items())
    fallen = [seed for seed, before, after in scores if before is not None and after is not None and after < before]
    if fallen and len(row.by_seed) > 1:
        sentence += f" It falls with {len(fallen)} of {counted(len(row.by_seed), 'seed')}: {', '.join(fallen)}."
    return sentence


def run_findings(view: ResultsView, seed: str = "") -> list[str]:
    """Say what one run's validation and rounds show. In a group of seeds, each sentence names its seed."""
    if text := " ".join(filter(None, [*_validation_falls(view), view.validation.conclusion, *_round_falls(view)])):
        return [f"Seed {seed}: {text}" if seed else text]
    return []


def run_setbacks(view: ResultsView, seed: str) -> list[str]:
    """Return the findings of a seed's run, but only if its validation score fell."""
    has_fallen = any(_validation_falls(view)) or any(_round_falls(view))
    return run_findings(view, seed) if has_fallen else []


def _validation_falls(view: ResultsView) -> Iterator[str]:
    """Say where GRPO ended below its start. The stored conclusion hides that, since it is about the best step."""
    points = [point for point in view.validation.points if not math.isnan(point.score)]
    for number in distinct(point.round for point in points):
        in_round = [point for point in points if point.round == number]
        first, last = in_round[0], in_round[-1]
        if last.score < first.score:
            place = "" if number is None else f" in round {number}"
            metric, show = ("reward", reward_text) if last.success_rate is None else ("success", "{:.1%}".format)
            tasks = ""
            if first.tasks and last.tasks and first.tasks != last.tasks:
                tasks = f" Those are means over the {first.tasks:,} and the {last.tasks:,} tasks that have a value."
            yield (
                f"GRPO lowered the validation {metric}{place}, from {show(first.score)} at step {first.step} to "
                f"{show(last.score)} at step {last.step}.{tasks}"
            )


def _round_falls(view: ResultsView) -> Iterator[str]:
    for before, after in pairwise(view.rounds):
        if before.policy is not None and after.policy is not None and after.policy < before.policy:
            cause = "GRPO" if after.after == "policy" else "training the backbone"
            yield (
                f"In round {after.round}, {cause} lowered the policy's success on validation tasks from "
                f"{before.policy:.1%} to {after.policy:.1%}."
            )


def reward_changes(view: ResultsView) -> list[str]:
    """Say at which step the rewards changed, since the stage then learned from two versions of them."""
    sentences = []
    for change in view.reward_changes:
        stage = "GRPO" if change.stage == "grpo" else "the reinforcement learning of the backbone"
        place = f"step {change.step} of {stage}"
        if change.round is not None:
            place += f" in round {change.round}"
        if change.seed is not None:
            place += f", with seed {change.seed}"
        sentences.append(
            f"Caution: the code of {', '.join(change.names) or 'the rewards'} was changed after {place}. Training "
            "learned from both versions, so its curves before and after that step can't be compared."
        )
    return sentences

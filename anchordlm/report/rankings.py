"""Sentences that compare backbone with backbone, at each decoding setting and each value of a swept env."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from anchordlm.report.records import Place, Row
from anchordlm.report.results import Results
from anchordlm.report.wording import ALPHA, counted, significance

_SPELLED_OUT = 4  # more settings than this are counted, and only the first and the widest leads are named


@dataclass(frozen=True)
class Ranking:
    """Rows that differ only in their backbone, the best first, and the corrected test of the best against the next."""

    rows: Sequence[Row]
    p_adjusted: float | None

    @property
    def significant_lead(self) -> float:
        """How far the best is ahead of the next, or 0 if that difference is not significant."""
        if self.p_adjusted is None or self.p_adjusted >= ALPHA:
            return 0.0
        return self.rows[0].score - self.rows[1].score


def standings(results: Results) -> Iterator[str]:
    """Rank the backbones with no anchor, and then with each policy."""
    has_policy = any(row.arm == "policy" and row.baseline for row in results.base)
    for rankings in _rankings(results):
        first = rankings[0]
        if contests := [ranking for ranking in rankings if len(ranking.rows) > 1]:
            yield from _contests(results, contests)
        elif first.rows[0].arm == "none" and not has_policy:
            yield _sentence(results, first)


def _rankings(results: Results) -> list[list[Ranking]]:
    """For each arm, policy and env, a ranking at each setting. The values of a swept env count as settings."""
    tests = {(*pair.place, frozenset((pair.first, pair.second))): pair.p_adjusted for pair in results.pairs}
    places: dict[Place, dict[str, Row]] = defaultdict(dict)
    for row in sorted(results.rows, key=lambda row: (row.arm != "none", bool(row.setting))):
        if row.arm in ("none", "policy"):
            places[row.place][row.backbone] = row
    for pair, first, second in results.paired_rows:
        places[pair.place] |= {first.backbone: first, second.backbone: second}
    groups = defaultdict(list)
    for place, by_backbone in places.items():
        rows = sorted((row for row in by_backbone.values() if not math.isnan(row.score)), key=lambda row: -row.score)
        if not rows:
            continue
        best, leaders = rows[0], frozenset(row.backbone for row in rows[:2])
        env = best.env_sweep.env if best.env_sweep else best.env
        groups[best.arm, best.policy, env].append(Ranking(rows, tests.get((*place, leaders))))
    return list(groups.values())


def _contests(results: Results, rankings: Sequence[Ranking]) -> Iterator[str]:
    """The widest significant lead comes first, so that no reader takes one level setting for the whole result."""
    ordered = sorted(rankings, key=lambda ranking: -ranking.significant_lead)
    if len(rankings) <= _SPELLED_OUT:
        yield from (_sentence(results, ranking) for ranking in ordered)
        return
    leads = defaultdict(list)
    for ranking in ordered:
        if ranking.significant_lead:
            leads[ranking.rows[0].backbone].append(ranking)
    best = rankings[0].rows[0]
    opening = _condition(results, best, best.env_sweep.env if best.env_sweep else best.env)
    counts = [f"{backbone} has a significant lead at {len(won)}" for backbone, won in leads.items()]
    if untested := sum(ranking.p_adjusted is None for ranking in rankings):
        counts.append(f"{untested} were not tested")
    elif rest := sum(not ranking.significant_lead for ranking in rankings):
        counts.append(f"at {rest} the difference between the best two is not significant after correction")
    yield f"{opening}, backbones are compared at {counted(len(rankings), 'setting')}: {'; '.join(counts)}."
    named = [won[0] for won in leads.values()]
    if rankings[0] not in named:
        named.append(rankings[0])
    yield from (_sentence(results, ranking) for ranking in named)


def _condition(results: Results, row: Row, env: str) -> str:
    condition = "With no anchor" if row.arm == "none" else f"With the policy {results.names(row)['policy']}".strip()
    return f"{condition} on {env}" if len(results.envs) > 1 else condition


def _sentence(results: Results, ranking: Ranking) -> str:
    best, *rest = ranking.rows
    condition = _condition(results, best, best.env)
    if setting := results.setting_in_words(ranking.rows):
        condition += f" at {setting}"
    score = f"{best.in_words()} on {best.tasks_in_words()}"
    if best.score_interval:
        score += f" (95% interval {best.span()})"
    if not rest:
        return f"{condition}, {best.backbone} {'scores' if best.has_verdict else 'earns a mean reward of'} {score}."
    if rest[0].score == best.score:
        return f"{condition}, {best.backbone} and {rest[0].backbone} tie for the highest score: {score}."
    return (
        f"{condition}, {best.backbone} scores highest of {len(ranking.rows)} backbones: {score}. "
        f"Next is {rest[0].backbone}, at {rest[0].in_words()}. {significance(ranking.p_adjusted)}"
    )

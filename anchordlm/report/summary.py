"""The report's findings in plain words. They claim a difference only where the corrected test finds one."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from anchordlm.evaluation.results import Row, is_significant
from anchordlm.report.formatting import (
    counted,
    difference_text,
    distinct,
    interval_text,
    joined,
    metric_text,
    one_line,
    p_text,
    reward_text,
    score_text,
    task_count,
    tasks_text,
)
from anchordlm.report.training_findings import MOST_NAMED, grpo_summary, reward_changes, run_findings, warm_starts
from anchordlm.report.view import ResultsView, env_title, significance_text
from anchordlm.rewards.grader import TOTAL

_LEAST_MATCHED_SHARE = 0.95  # of the policy's FLOPs, below which a compute-matched arm gets a caution
_MOST_RANKINGS = 4  # the same, for the settings at which backbones are ranked


@dataclass(frozen=True)
class Ranking:
    """Rows that differ only in their backbone, the best first, and the corrected test of the best against the next."""

    rows: Sequence[Row]
    p_adjusted: float | None

    @property
    def significant_lead(self) -> float:
        """How far the best is ahead of the next, or 0 if that difference is not significant."""
        return self.rows[0].score - self.rows[1].score if is_significant(self.p_adjusted) else 0.0


def findings(view: ResultsView, seed_findings: Sequence[str] = ()) -> list[str]:
    """Return the findings, the main one first. `seed_findings` come from the single runs of a seed group."""
    swept = [row for row in view.rows if row.setting and row.baseline]
    others = [] if view.policy_rows else [row for row in view.unswept_rows if row.baseline]
    sentences = [
        *_comparisons(view, view.policy_rows, "anchor policies"),
        " ".join(_comparisons(view, [row for row in swept if row.arm_class.is_policy], "anchor policies")),
        *reward_changes(view),
        *_spread_over_seeds(view),
        *_controls_that_match(view),
        *grpo_summary(view),
        *run_findings(view),
        *seed_findings,
        *_anchor_share(view),
        *_cost_of_revising(view),
        *_hints_below_policy(view),
        *_total_rewards(view),
        *_standings(view),
        *_env_trends(view),
        *_comparisons(view, others, "the other arms"),
        " ".join(_comparisons(view, [row for row in swept if row.arm_class.is_baseline], "other decoding settings")),
        *_how_seeds_count(view),
        *_missing_values(view),
        *_cautions(view),
        *_failures(view),
    ]
    return [one_line(sentence) for sentence in sentences if sentence]


def caveats(view: ResultsView) -> Iterator[str]:
    """Yield the findings that change how the figures must be read, and so go wherever those are shown."""
    for sentences in (reward_changes, _missing_values, _cautions, _failures, earlier_releases):
        yield from sentences(view)


def earlier_releases(view: ResultsView) -> Iterator[str]:
    """Say what can't be vouched for in a table, or in a model, that an earlier release made."""
    if models := one_line(", ".join(view.overlap_unchecked)):
        yield (
            f"Caution: an earlier release trained {models} and kept no record of the data, so these tasks could not "
            "be checked against it."
        )
    if not view.has_current_statistics:
        yield (
            "Caution: an earlier release made this table. On few tasks or near 0% its intervals can be too narrow, and "
            "where a reward has no value its rows can be means over different tasks."
        )


def _comparisons(view: ResultsView, rows: Sequence[Row], subject: str) -> Iterator[str]:
    """Compare each row with its baseline. Many rows are counted, and the largest gain and loss are named."""
    if len(rows) <= MOST_NAMED:
        for row in rows:
            sentence = _comparison(view, row)
            yield sentence[0].upper() + sentence[1:] + _tuned_baseline(view, row)
        return
    opening = f"In {len(rows)} comparisons"
    if view.swept_keys and not rows[0].arm_class.is_baseline:
        opening += " at the swept settings" if rows[0].setting else f" at {view.setting_text(rows)}"
    verdicts = Counter(row.significant_change for row in rows)
    if verdicts[""] == len(rows):
        yield f"{opening}, {subject} make no difference that is significant after correction."
        return
    metrics = " or ".join(distinct(map(metric_text, rows)))
    rest = f"; in {verdicts['']} the difference is not significant after correction" if verdicts[""] else ""
    yield (
        f"{opening}, {subject} raise {metrics} in {verdicts['better'] or 'none'} and lower it in "
        f"{verdicts['worse'] or 'none'}{rest}."
    )
    for verdict, name in (("better", "gain"), ("worse", "loss")):
        if matching := [row for row in rows if row.significant_change == verdict]:
            largest = max(matching, key=lambda row: abs(row.change or 0))
            yield f"The largest {name}: {_comparison(view, largest)}{_tuned_baseline(view, largest)}"


def _comparison(view: ResultsView, row: Row) -> str:
    assert row.baseline
    names = view.names(row)
    place = " and ".join(filter(None, [names["backbone"], names["env"]]))
    conditions = [f"on {place}"] if place else []
    if row.arm_class.is_baseline:
        subject, against = f"decoding with {row.setting}", f"at {view.setting_text([row.baseline])}"
    else:
        subject = f"the policy {names['policy']}".strip() if row.arm_class.is_policy else f"the arm {row.arm}"
        against = f"with {view.baseline_of(row)}"
        if setting := view.setting_text([row]):
            conditions.append(f"at {setting}")
    if conditions:
        subject = f"{' '.join(conditions)}, {subject}"
    if row.change is None:
        return f"{subject} can't be compared, since no task has a value on both sides."
    before, after, tasks, metric = score_text(row.baseline), score_text(row), tasks_text(row), metric_text(row)
    if row.significant_change:
        verb = "raises" if row.significant_change == "better" else "hurts: it lowers"
        if row.arm_class.is_baseline:
            before += f" {against}"
        test = f"{difference_text(row, row.change, '+')}, {p_text(row.p_adjusted)}"
        return f"{subject} {verb} {metric} from {before} to {after} on {tasks} ({test})."
    if row.change == 0:
        return f"{subject} ties: {metric} is {after} on {tasks}, as it is {against}."
    return f"{subject} scores {after} on {tasks}, against {before} {against}. {significance_text(row.p_adjusted)}"


def _tuned_baseline(view: ResultsView, row: Row) -> str:
    """Return a sentence on the stronger, tuned baseline, to stand beside a policy's result."""
    if not row.arm_class.is_policy:
        return ""
    for tuned in view.unswept_rows:
        if tuned.arm_class.is_tuned_baseline and tuned.baseline is row.baseline and tuned.policy in (None, row.policy):
            p = tuned.against_policy.p_adjusted
            test = f" ({p_text(p)} against the policy)" if p is not None else ""
            return (
                f" With no anchor and decoding tuned with about the policy's compute, it is {score_text(tuned)}{test}."
            )
    return ""


def _spread_over_seeds(view: ResultsView) -> Iterator[str]:
    for row in view.policy_rows:
        scores = [score for score in row.by_seed.values() if score is not None]
        if len(scores) > 1:
            low, high = score_text(row, min(scores)), score_text(row, max(scores))
            spread = f", with a standard deviation of {difference_text(row, row.seed_sd)}"
            yield (
                f"The policy's score is the mean of {len(scores)} training seeds, which score {low} to {high}"
                f"{'' if row.seed_sd is None else spread}. The intervals and p-values are over tasks, not over seeds."
            )


def _controls_that_match(view: ResultsView) -> Iterator[str]:
    """Name the controls that do as well as a policy that helps, since they cast doubt on why it helps."""
    helped = [row for row in view.policy_rows if row.significant_change == "better"]
    reported_elsewhere = {start.arm for start, _ in warm_starts(view)}
    controls = defaultdict(list)
    for row in view.unswept_rows:
        if not (row.arm_class.is_main or row.arm_class.reads_reference or row.arm in reported_elsewhere):
            controls[row.arm].append(row)
    for rows in controls.values():
        compared = [
            (policy, control)
            for policy in helped
            for control in rows
            if control.baseline is policy.baseline and view.names(control)["policy"] in ("", policy.policy)
        ]
        if matched := [(policy, control) for policy, control in compared if control.score >= policy.score]:
            yield _matching_control(view, matched, len(compared))


def _matching_control(view: ResultsView, matched: Sequence[tuple[Row, Row]], compared: int) -> str:
    policy, control = matched[0]
    description = f" ({control.description})" if control.description else ""
    opening = f"The control {control.arm}{description} scores at least as high as the policy"
    if len(view.policy_rows) > 1:
        return f"{opening} in {len(matched)} of its {compared} gains."
    ours, theirs = (round(row.forward_passes or 0, 1) for row in (policy, control))
    cost = f", with {theirs:g} forward passes against {ours:g}" if ours and theirs and ours != theirs else ""
    return f"{opening}: {score_text(control)}{cost}."


def _anchor_share(view: ResultsView) -> Iterator[str]:
    """Say how much of the answer the policy wrote itself, since that part is not the backbone's work."""
    rows = [row for row in view.policy_rows if not view.revises(row)]
    if shares := sorted(row.anchor_share for row in rows if row.anchor_share is not None):
        span = " to ".join(distinct(f"{share:.0%}" for share in (shares[0], shares[-1])))
        yield f"The policy's anchors supply {span} of the answers' text, by characters. The backbone writes the rest."


def _cost_of_revising(view: ResultsView) -> Iterator[str]:
    """Say what a reviser spends, since a try tells it something that the baseline doesn't know."""
    if len(view.policy_rows) == 1 and (row := view.policy_rows[0]).tries:
        yield (
            f"On average the policy spends {row.forward_passes or 0:.1f} forward passes on a task, and "
            f"{row.tries:.1f} tries, which are runs of the task's example tests."
        )


def _hints_below_policy(view: ResultsView) -> Iterator[str]:
    """Explain an arm that scores below the policy although a reader may take it for an upper bound."""
    below = defaultdict(list)
    for row, policy in product(view.unswept_rows, view.policy_rows):
        if row.arm_class.note_if_below_policy and row.baseline is policy.baseline and row.score < policy.score:
            below[row.arm].append(row)
    for arm, rows in below.items():
        if len(view.policy_rows) == 1:
            opening = f"The arm {arm} scores {score_text(rows[0])}, below the policy"
        else:
            opening = f"The arm {arm} scores below the policy in {len(rows)} of {len(view.policy_rows)} comparisons"
        yield f"{opening}. {rows[0].arm_class.note_if_below_policy}"


def _total_rewards(view: ResultsView) -> Iterator[str]:
    """Where success is the headline, say what the policy did to the reward that it was trained on."""
    if not view.reward_names or len(view.policy_rows) > MOST_NAMED:
        return
    for row in view.policy_rows:
        if not (row.has_verdict and row.baseline and TOTAL in row.rewards):
            continue
        total, before = row.rewards[TOTAL], row.baseline.rewards[TOTAL]
        if total.mean is None or before.mean is None:
            continue
        place = f" for {view.label(row)}" if len(view.policy_rows) > 1 else ""
        tasks = "" if total.tasks in (None, row.tasks) else f", on {task_count(row, total.tasks)} tasks"
        yield (
            f"The total reward{place} is {reward_text(total.mean)} with the policy, and {reward_text(before.mean)} "
            f"with {view.baseline_of(row)}{tasks}. {significance_text(total.p_adjusted)}"
        )


def _standings(view: ResultsView) -> Iterator[str]:
    """Rank the backbones with no anchor, and then with each policy."""
    for group in rankings(view):
        if contests := [ranking for ranking in group if len(ranking.rows) > 1]:
            yield from _contests(view, contests)
        elif group[0].rows[0].arm_class.is_baseline and not view.policy_rows:
            yield _standing(view, group[0])


def rankings(view: ResultsView) -> list[list[Ranking]]:
    """Return, for each arm, policy and env, a ranking at each setting. The values of a swept env count as settings."""
    contestants: dict[tuple[str | None, ...], dict[str, Row]] = defaultdict(dict)
    for row in sorted(view.rows, key=lambda row: (not row.arm_class.is_baseline, bool(row.setting))):
        if row.arm_class.is_main:
            contestants[row.env, row.setting, row.arm, row.policy][row.backbone] = row
    tests = {}
    for pair, first, second in view.paired_rows:
        place: tuple[str | None, ...] = pair.env, pair.setting, pair.arm, pair.policy
        contestants[place] |= {first.backbone: first, second.backbone: second}
        tests[place, frozenset((pair.first, pair.second))] = pair.p_adjusted
    groups = defaultdict(list)
    for place, by_backbone in contestants.items():
        scored = [row for row in by_backbone.values() if not math.isnan(row.score)]
        if rows := sorted(scored, key=lambda row: -row.score):
            leaders = frozenset(row.backbone for row in rows[:2])
            groups[rows[0].arm, rows[0].policy, env_title(rows[0])].append(Ranking(rows, tests.get((place, leaders))))
    return list(groups.values())


def _contests(view: ResultsView, rankings: Sequence[Ranking]) -> Iterator[str]:
    """Give the widest significant lead first, so that no reader takes a tie at one setting for the whole result."""
    ordered = sorted(rankings, key=lambda ranking: -ranking.significant_lead)
    if len(rankings) <= _MOST_RANKINGS:
        yield from (_standing(view, ranking) for ranking in ordered)
        return
    leads = defaultdict(list)
    for ranking in ordered:
        if ranking.significant_lead:
            leads[ranking.rows[0].backbone].append(ranking)
    counts = [f"{backbone} has a significant lead at {len(won)}" for backbone, won in leads.items()]
    if untested := sum(ranking.p_adjusted is None for ranking in rankings):
        counts.append(f"{untested} were not tested")
    elif rest := sum(not ranking.significant_lead for ranking in rankings):
        counts.append(f"at {rest} the difference between the best two is not significant after correction")
    best = rankings[0].rows[0]
    opening = _condition(view, best, env_title(best))
    yield f"{opening}, backbones are compared at {counted(len(rankings), 'setting')}: {'; '.join(counts)}."
    named = [won[0] for won in leads.values()]
    if rankings[0] not in named:
        named.append(rankings[0])
    yield from (_standing(view, ranking) for ranking in named)


def _condition(view: ResultsView, row: Row, env: str) -> str:
    subject = f"the policy {view.names(row)['policy']}".strip() if row.arm_class.is_policy else view.baseline_of(row)
    condition = f"With {subject}"
    return f"{condition} on {env}" if len(view.envs) > 1 else condition


def _standing(view: ResultsView, ranking: Ranking) -> str:
    best, *rest = ranking.rows
    condition = _condition(view, best, best.env)
    if setting := view.setting_text(ranking.rows):
        condition += f" at {setting}"
    score = f"{score_text(best)} on {tasks_text(best)}"
    if best.score_interval:
        score += f" (95% interval {interval_text(best)})"
    if not rest:
        return f"{condition}, {best.backbone} {'scores' if best.has_verdict else 'earns a mean reward of'} {score}."
    if rest[0].score == best.score:
        return f"{condition}, {best.backbone} and {rest[0].backbone} tie for the highest score: {score}."
    return (
        f"{condition}, {best.backbone} scores highest of {len(ranking.rows)} backbones: {score}. "
        f"Next is {rest[0].backbone}, at {score_text(rest[0])}. {significance_text(ranking.p_adjusted)}"
    )


def _env_trends(view: ResultsView) -> Iterator[str]:
    """Say how each backbone fares with no anchor, from the first value of a swept env to the last that it ran."""
    for (env, option), rows in view.env_sweeps.items():
        for backbone in view.backbones:
            line = [row for row in rows if row.backbone == backbone and row.arm_class.is_baseline]
            if len(line) < 2:
                continue
            first, last = line[0], line[-1]
            assert first.env_sweep and last.env_sweep
            test = f" {significance_text(last.env_sweep.p_adjusted)}" if first.score != last.score else ""
            yield (
                f"On {env}, {backbone} scores {score_text(first)} with {option} {first.env_sweep.value}, and "
                f"{score_text(last)} with {last.env_sweep.value}.{test}"
            )


def _how_seeds_count(view: ResultsView) -> Iterator[str]:
    if view.has_several_seeds:
        seeds = " or ".join(map(str, sorted({row.seeds for row in view.rows})))
        yield (
            f"Each task has {seeds} rollouts, one for each seed. Scores are means over rollouts, while the intervals "
            "and p-values count each task once."
        )


def _missing_values(view: ResultsView) -> Iterator[str]:
    """Say which rollouts are left out because some have no value."""
    if empty := [view.label(row) for row in view.rows if row.unscored == row.tasks * row.seeds]:
        yield f"No rollout has a value in {_first_few(empty)}, so there is no score."
    for env in view.envs:
        rows = [row for row in view.rows if row.env == env and 0 < row.unscored < row.tasks * row.seeds]
        if lacking := sorted(rows, key=lambda row: -row.unscored):
            counts = _first_few([f"{row.unscored:,} in {view.label(row)}" for row in lacking])
            yield (
                f"Some rollouts have no value ({counts}). Those with the same task and seed are left out of every "
                f"row, so all rows are compared on the same {tasks_text(lacking[0])}."
            )


def _first_few(rows: Sequence[str]) -> str:
    named = ", ".join(rows[:MOST_NAMED])
    return f"{named} and {counted(len(rows) - MOST_NAMED, 'more row')}" if len(rows) > MOST_NAMED else named


def _cautions(view: ResultsView) -> Iterator[str]:
    if view.trained_with_rewards:
        yield (
            f"Caution: the policy was trained with other rewards ({', '.join(view.trained_with_rewards)}), and its "
            "rollouts were then graded again with the present ones."
        )
    if view.split == "validation" and any(row.arm_class.depends_on_policy for row in view.rows):
        yield (
            "Caution: these are validation tasks, on which checkpoints and tuned settings are chosen, so their scores "
            "may be too high."
        )
    if view.keeps_overlap:
        yield "Caution: evaluation.overlap is keep, so these tasks may include some that were seen in training."
    if count := sum(row.unjudged for row in view.unjudged):
        rows = counted(len(view.unjudged), "row")
        yield f"The SWE-bench harness has yet to judge {counted(count, 'prediction')}, so there is no score for {rows}."
    policies = (row for row in view.unswept_rows if row.arm_class.is_policy and not view.revises(row))
    if shares := [row.anchor_answer_rate for row in policies if row.anchor_answer_rate]:
        yield f"The policy's anchor itself holds the final answer in up to {max(shares):.1%} of rollouts."
    for row in view.unswept_rows:
        policy = view.policy_row(row)
        if row.arm_class.spends_policy_compute and row.flops and policy and policy.flops:
            share = row.flops / policy.flops
            if share < _LEAST_MATCHED_SHARE:
                yield f"{view.label(row)} can spend only {share:.0%} of the policy's FLOPs."


def _failures(view: ResultsView) -> Iterator[str]:
    if view.grader_faults:
        fate = "left out of every row" if view.has_current_statistics else "counted here as not passed"
        yield f"The grader failed on {counted(view.grader_faults, 'rollout')}, {fate}. Rerun to try again."
    for row in view.rows:
        for cause, count in row.no_replies.items():
            fix = " Raise decoding.length." if cause.endswith("length") else ""
            yield f"{joined([row.backbone, row.env])} gave no text for {counted(count, 'rollout')} ({cause}).{fix}"
    if failed := distinct(failure.backbone for failure in view.failures):
        yield f"Some or all rows are missing for {', '.join(failed)}, because of errors."

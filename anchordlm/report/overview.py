"""The short table and the one sentence that end a command, and that a notebook shows. The rest is in the report."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from anchordlm.evaluation.results import Row, is_significant
from anchordlm.report import tables
from anchordlm.report.formatting import counted, distinct, joined, one_line, score_text, tasks_text
from anchordlm.report.summary import Ranking, caveats, rankings
from anchordlm.report.view import ResultsView

_MOST_ROWS = 20
_OTHER_COST = 1.5  # the ratio of forward passes from which the sentence gives a control's cost
_SIMILAR_COST = 2  # a control with at most this many times the policy's FLOPs is a fair rival
_FEW_PROBLEMS = 30


class _Outcome(StrEnum):
    """How a row did against another, as the verb of a sentence. Only a significant difference is a win or a loss."""

    WON = "beat"
    LOST = "lost to"
    TIED = "tied with"
    UNCLEAR = "did not differ significantly from"
    UNTESTED = "was not tested against"


@dataclass(frozen=True)
class Overview:
    caption: str
    table: tables.Table
    headings: list[str]  # for each line of the table, the env and backbone to name above it, if it is their first
    is_policy: list[bool]  # for each line
    notes: list[str]  # what changes how the figures must be read
    sentence: str


def overview(view: ResultsView) -> Overview:
    rows = _shown_rows(view)
    groups = [_group(view, row) for row in rows]
    notes = list(caveats(view))
    if len(view.training_seeds) > 1:
        notes.insert(0, "The intervals and tests cover the choice of tasks, not another training run.")
    fewest = min((row.problems or row.tasks for row in view.policy_rows if _is_unclear(row)), default=_FEW_PROBLEMS)
    if fewest < _FEW_PROBLEMS:
        notes.append(
            f"With only {counted(fewest, 'independent problem')}, even a large difference may not be "
            "significant. Add more tasks to find out."
        )
    if left_out := len(view.rows) - len(rows):
        notes.insert(0, f"The report has {counted(left_out, 'more row')}.")
    return Overview(
        caption=_caption(view) if rows else "",
        table=tables.brief(view, rows),
        headings=["" if group == before else group for before, group in zip(["", *groups], groups, strict=False)],
        is_policy=[row.arm_class.is_policy for row in rows],
        notes=list(map(one_line, notes)),
        sentence=one_line(_sentence(view)),
    )


def _shown_rows(view: ResultsView) -> list[Row]:
    """Return all rows if they are few. Otherwise leave out the sweeps, then the controls, and then the last rows."""
    choices = view.rows, view.unswept_rows, [row for row in view.unswept_rows if row.arm_class.is_main]
    rows = next((rows for rows in choices if len(rows) <= _MOST_ROWS), choices[-1])
    return sorted(rows, key=lambda row: (view.envs.index(row.env), view.backbones.index(row.backbone)))[:_MOST_ROWS]


def _group(view: ResultsView, row: Row) -> str:
    names = view.names(row)
    return names["env"] if view.compares_only_backbones else joined([names["env"], names["backbone"]])


def _caption(view: ResultsView) -> str:
    kind = {"test": "held-out test", "": "held-out"}.get(view.split, view.split)
    counts = distinct(map(tasks_text, view.rows))
    tasks = counts[0].replace(" task", f" {kind} task") if len(counts) == len(view.envs) == 1 else f"{kind} tasks"
    if len(view.training_seeds) > 1:
        tasks += f", as the mean of {len(view.training_seeds)} training seeds"
    elif view.has_several_seeds:
        tasks += f", as the mean of {max(row.seeds for row in view.rows)} seeds"
    if view.has_only_verdicts:
        return f"Success (all tests and constraints met) on {tasks}:"
    return f"{'Success or mean reward' if view.has_verdicts else 'Mean reward'} on {tasks}:"


def _sentence(view: ResultsView) -> str:
    scored = [row for row in view.rows if not math.isnan(row.score)]
    if not scored:
        return "There is no score yet, so nothing can be compared."
    if policies := view.policy_rows:
        text = _one_policy(view, policies[0]) if len(policies) == 1 else _several_policies(view, policies)
        return _sentence_of(f"at {view.setting_text(policies)}" if view.swept_keys else "", text)
    if contests := [ranking for group in rankings(view) for ranking in group if len(ranking.rows) > 1]:
        return _one_contest(view, contests[0]) if len(contests) == 1 else _several_contests(contests)
    if others := [row for row in scored if row.baseline and not row.arm_class.reads_reference]:
        best = max(others, key=lambda row: row.change or 0)
        return f"No policy was run, and the best alternative, {_scored(view.label(best), best)}, {_result(view, best)}."
    if len(scored) == 1:
        return f"With {view.baseline_of(scored[0])}, {scored[0].backbone} scored {score_text(scored[0])}."
    return "No policy was run, so this says nothing on whether one would help."


def _sentence_of(condition: str, text: str) -> str:
    whole = f"{condition}, {text}" if condition else text
    return f"{whole[0].upper()}{whole[1:]}."


def _scored(name: str, row: Row) -> str:
    return f"{name} ({score_text(row)})"


def _outcome(row: Row, other: Row, p_adjusted: float | None) -> _Outcome:
    lead = row.lead_over(other)
    if lead is not None and math.isclose(lead, 0, abs_tol=1e-12):
        return _Outcome.TIED
    if lead is None or p_adjusted is None:
        return _Outcome.UNTESTED
    if not is_significant(p_adjusted):
        return _Outcome.UNCLEAR
    return _Outcome.WON if lead > 0 else _Outcome.LOST


def _against_baseline(row: Row) -> _Outcome:
    assert row.baseline
    return _outcome(row, row.baseline, row.p_adjusted)


def _is_unclear(row: Row) -> bool:
    return _against_baseline(row) in (_Outcome.UNCLEAR, _Outcome.UNTESTED)


def _result(view: ResultsView, row: Row) -> str:
    """Say how a row did against its baseline."""
    assert row.baseline
    if row.arm_class.is_baseline:
        name = view.setting_text([row.baseline])
    else:
        name = view.baseline_of(row) if view.is_draft(row.baseline) else "the no-anchor baseline"
    return f"{_against_baseline(row)} {_scored(name, row.baseline)}"


def _controls(view: ResultsView, policy: Row) -> list[Row]:
    """Return the policy's controls, strongest first. An arm that reads the reference answer is no rival."""
    controls = [
        row
        for row in view.unswept_rows
        if row.baseline is policy.baseline
        and row.policy in (None, policy.policy)
        and not (row.arm_class.is_main or row.arm_class.reads_reference or math.isnan(row.score))
    ]
    return sorted(controls, key=lambda row: -row.score)


def _rival(view: ResultsView, policy: Row) -> Row | None:
    """Return the strongest control that costs about as much as the policy or less, or else the strongest of all."""
    controls = _controls(view, policy)
    affordable = [row for row in controls if (row.flops or 0) <= _SIMILAR_COST * (policy.flops or math.inf)]
    return next(iter(affordable or controls), None)


def _rival_name(view: ResultsView, policies: Sequence[Row]) -> str:
    is_strongest = all(_rival(view, policy) is row for policy in policies for row in _controls(view, policy)[:1])
    return "the strongest control" if is_strongest else "the strongest control of similar or lower cost"


def _one_policy(view: ResultsView, policy: Row) -> str:
    names = view.names(policy)
    place = " and ".join(filter(None, [names["backbone"], names["env"]]))
    opening = f"{f'on {place}, ' if place else ''}{_scored('the policy', policy)} {_result(view, policy)}"
    if not (control := _rival(view, policy)):
        return f"{opening}; no control was run to check for a simpler explanation"
    outcome = _outcome(policy, control, control.against_policy.p_adjusted)
    link = "but" if (outcome == _Outcome.WON) != (_against_baseline(policy) == _Outcome.WON) else "and"
    text = f"{opening}, {link} {outcome} {_rival_name(view, [policy])}, {_scored(control.arm, control)}"
    ours, theirs = policy.forward_passes, control.forward_passes
    if ours and theirs and control.arm_class.uses_backbone and max(ours / theirs, theirs / ours) >= _OTHER_COST:
        text += f", which takes {theirs:.1f} forward passes to the policy's {ours:.1f}"
    return text


def _several_policies(view: ResultsView, policies: Sequence[Row]) -> str:
    baseline = view.baseline_name.replace("no anchor", "no anchors")
    text = f"against {baseline}, a policy {_tally(Counter(map(_against_baseline, policies)))}"
    pairs = [(policy, control) for policy in policies if (control := _rival(view, policy))]
    if not pairs:
        return f"{text}; no control was run"
    outcomes = Counter(_outcome(policy, control, control.against_policy.p_adjusted) for policy, control in pairs)
    return f"{text}; against {_rival_name(view, policies)}, it {_tally(outcomes)}"


def _tally(outcomes: Counter[_Outcome]) -> str:
    untested = outcomes[_Outcome.UNTESTED]
    if not (tested := outcomes.total() - untested):
        return "was not tested"
    parts = [f"was significantly better in {outcomes[_Outcome.WON]} of {counted(tested, 'comparison')}"]
    if lost := outcomes[_Outcome.LOST]:
        parts.append(f"worse in {lost}")
    if untested:
        parts.append(f"untested in {untested} more")
    return " and ".join(parts)


def _one_contest(view: ResultsView, ranking: Ranking) -> str:
    best, second, *rest = ranking.rows
    place = f" on {best.env}" if len(view.envs) > 1 else ""
    result = f"{_outcome(best, second, ranking.p_adjusted)} {_scored(second.backbone, second)}"
    rank = f", the next best of {len(ranking.rows)} backbones" if rest else ""
    return _sentence_of(f"with {view.baseline_of(best)}{place}", f"{_scored(best.backbone, best)} {result}{rank}")


def _several_contests(contests: Sequence[Ranking]) -> str:
    leads = Counter(ranking.rows[0].backbone for ranking in contests if ranking.significant_lead)
    counts = " and ".join(f"{backbone} has a significant lead in {count}" for backbone, count in leads.most_common())
    return f"In {len(contests)} comparisons of backbones, {counts or 'none has a significant lead'}."

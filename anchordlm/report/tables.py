"""Build the report's tables as rows of strings. A column with nothing in it is left out."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import wraps
from itertools import chain
from typing import NamedTuple, ParamSpec

from anchordlm.evaluation.results import ConstraintRate, RateEstimate, RewardEstimate, Row
from anchordlm.report.formatting import (
    cell_text,
    clip,
    counted,
    distinct,
    interval_text,
    joined,
    number,
    one_line,
    p_cell,
    points,
    reward_text,
    score_text,
    task_count,
    with_interval,
)
from anchordlm.report.rollouts import RolloutIndex
from anchordlm.report.run_setup import TrainingRun
from anchordlm.report.view import ResultsView, repeats_a_measure

Arguments = ParamSpec("Arguments")
Cells = dict[str, str]  # by heading
_EXAMPLES = 3  # of tasks or anchors in a cell
_LONGEST_ANCHOR = 40  # characters


@dataclass(frozen=True)
class Table:
    name: str  # of its files
    headings: list[str]
    rows: list[list[str]]
    numeric: list[bool]  # for each column, whether it is aligned to the right

    @property
    def name_columns(self) -> int:
        """How many columns, from the first, name a row."""
        return [*self.numeric, True].index(True)

    def with_columns(self, columns: Sequence[int]) -> "Table":
        headings, *rows = ([line[column] for column in columns] for line in (self.headings, *self.rows))
        return Table(self.name, headings, rows, [self.numeric[column] for column in columns])


class Line(NamedTuple):
    """One line of a table, from left to right. All lines of a table have the same headings."""

    names: Cells
    numbers: Cells
    notes: Mapping[str, str] = {}


def _table(lines_of: Callable[Arguments, Iterable[Line]]) -> Callable[Arguments, Table]:
    """Turn a function that yields lines into one that returns their table, which takes the function's name."""

    @wraps(lines_of)
    def build(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Table:
        by_line = [
            [(heading, text, part is line.numbers) for part in line for heading, text in part.items()]
            for line in lines_of(*args, **kwargs)
        ]
        columns = [column for column in zip(*by_line, strict=True) if any(text for _, text, _ in column)]
        return Table(
            lines_of.__name__,
            headings=[one_line(column[0][0]) for column in columns],
            rows=[[one_line(text) for _, text, _ in row] for row in zip(*columns, strict=True)],
            numeric=[column[0][2] for column in columns],
        )

    return build


def all_tables(view: ResultsView, runs: Sequence[TrainingRun], index: RolloutIndex) -> list[Table]:
    """Return every table of the report, with those that have no rows."""
    of_results = [results, rewards, rates, costs, sweeps, env_sweeps, transfer, overlap, pairs, failures, unjudged]
    others = [constraints(view), backbones(view), rounds(runs), anchors(view, index)]
    return [*(build(view) for build in of_results), *others]


@_table
def brief(view: ResultsView, rows: Sequence[Row]) -> Iterator[Line]:
    """Tabulate only what a newcomer needs, for the terminal and for notebooks. Each line says what its arm is."""
    for row in rows:
        names = view.names(row)
        name = {"arm": joined([row.arm, names["policy"]])}
        if view.compares_only_backbones:
            name = {"backbone": row.backbone}
        cells = {
            "success": score_text(row) if row.has_verdict else "",
            "reward": "" if row.has_verdict else score_text(row),
            "95% interval": interval_text(row),
            "SD of seeds": cell_text(row, row.seed_sd),
            "forward passes": number(row.forward_passes, ".1f"),
            "test runs": view.tries_text(row),
        }
        yield Line(name | {"what it is": ", ".join(filter(None, [view.in_brief(row), row.setting]))}, cells)


@_table
def results(view: ResultsView) -> Iterator[Line]:
    kinds = {"autoregressive": "left to right", "endpoint": "endpoint"}
    for row in view.unswept_rows:
        yield Line(view.names(row), _score_cells(view, row), {"kind": kinds.get(row.kind, "")})


@_table
def sweeps(view: ResultsView) -> Iterator[Line]:
    """Tabulate the sweeps. `change` has one baseline for all settings, and `gain at setting` each row's own."""
    for row in view.swept_rows:
        change, p = (None, None) if row.arm_class.is_baseline else (row.change, row.p_adjusted)
        gain = {"gain at setting": cell_text(row, change, "+"), "p of gain (Holm)": p_cell(p)}
        names = view.names(row) | {"setting": row.setting or "recipe's own"}
        yield Line(names, _score_cells(view, rebased(view, row), gain))


def rebased(view: ResultsView, row: Row) -> Row:
    """Set a swept row against no anchor at the recipe's own setting. If its test was against another, it has no p."""
    baseline = view.unswept_baseline(row)
    if baseline is row or baseline is row.baseline:
        return row
    return row.model_copy(update={"baseline": baseline, "p_value": None, "p_adjusted": None})


@_table
def env_sweeps(view: ResultsView) -> Iterator[Line]:
    for row in chain.from_iterable(view.env_sweeps.values()):
        assert row.env_sweep
        cells = {"tasks": task_count(row), **_headline_cells(row), "95% CI": interval_text(row)}
        cells |= {"p vs first (Holm)": p_cell(row.env_sweep.p_adjusted), **_measure_cells(view, row)}
        yield Line(view.names(row), cells | {"seconds": number(row.seconds)})


@_table
def unjudged(view: ResultsView) -> Iterator[Line]:
    for row in view.unjudged:
        names = {name: getattr(row, name) or "" for name in ("env", "backbone", "setting", "arm", "policy")}
        counts = {name: str(getattr(row, name)) for name in ("resolved", "unresolved", "unjudged")}
        yield Line(names, counts, {"predictions": " ".join(row.predictions)})


@_table
def rewards(view: ResultsView) -> Iterator[Line]:
    """Tabulate each reward's mean, interval and test, and its count of tasks if some have no value."""
    partial = {name for row in view.rows for name, each in row.rewards.items() if each.tasks not in (None, row.tasks)}
    for row in view.rows:
        cells = {}
        for name in view.reward_names:
            reward = row.rewards.get(name, RewardEstimate())
            cells[name] = reward_text(reward.mean)
            cells[f"{name}: tasks"] = task_count(row, reward.tasks or 0) if name in partial else ""
            cells[f"{name}: 95% CI"] = " to ".join(map(reward_text, reward.interval or ()))
            cells[f"{name}: p (Holm)"] = p_cell(reward.p_adjusted)
        if cells:
            yield Line(view.names(row), cells)


@_table
def rates(view: ResultsView) -> Iterator[Line]:
    def with_tasks(row: Row, estimate: RateEstimate) -> str:
        tasks = "" if estimate.tasks in (None, row.scored_tasks) else f" on {task_count(row, estimate.tasks)} tasks"
        return with_interval(estimate.rate, estimate.interval) + tasks

    fields = {"tests %": "pass_rate", "constraints %": "constraint_rate", "syntax %": "syntax_rate"}
    ks = sorted({k for row in view.rows for k in row.pass_at_k}, key=int)
    for row in view.rows:
        cells = {title: with_interval(getattr(row, name), row.intervals.get(name)) for title, name in fields.items()}
        cells |= {f"pass@{k} %": with_tasks(row, row.pass_at_k.get(k, RateEstimate())) for k in ks}
        cells |= {f"{name} %": with_tasks(row, row.measures.get(name, RateEstimate())) for name in view.measure_names}
        if row.has_verdict or row.constraint_rate is not None:
            yield Line(view.names(row), cells)


@_table
def constraints(view: ResultsView) -> Iterator[Line]:
    """Tabulate success by the kind of constraint, if some kind was in no training task."""
    if not (view.unseen_constraints and view.has_verdicts):
        return
    for row in view.rows:
        cells = {}
        for kind, first in view.rows[0].by_constraint.items():
            note = ", unseen in training" if kind in view.unseen_constraints else ""
            rate = row.by_constraint.get(kind, ConstraintRate()).success_rate
            cells[f"{kind} % ({counted(first.tasks or 0, 'task')}{note})"] = points(rate)
        if cells:
            yield Line(view.names(row), cells)


@_table
def costs(view: ResultsView) -> Iterator[Line]:
    for row in view.rows:
        cells = {
            "passes": number(row.forward_passes, ".1f"),
            "tries": view.tries_text(row),
            "GFLOPs": number(row.flops and row.flops / 1e9, ".4g"),
            "GFLOPs a token": number(row.flops_per_token and row.flops_per_token / 1e9, ".4g"),
            "seconds": number(row.seconds),
            "peak GiB": number(row.peak_memory and row.peak_memory / 2**30, ".2f"),
        }
        yield Line(view.names(row), _headline_cells(row) | cells)


@_table
def transfer(view: ResultsView) -> Iterable[Line]:
    """Tabulate a line for each backbone and a column for each policy, if there are several of either."""
    unit = " %" if view.has_only_verdicts else ""
    columns = {row.policy: f"policy {row.policy or ''}".strip() + unit for row in view.policy_rows}
    if len(columns) <= 1 and len({row.backbone for row in view.policy_rows}) <= 1:
        return []
    lines: dict[tuple[str, str], Line] = {}
    for row in view.policy_rows:
        assert row.baseline
        names = {"env": view.names(row)["env"], "backbone": row.backbone}
        blank = {
            f"{view.baseline_name}{unit}": cell_text(row, row.baseline.score),
            **dict.fromkeys(columns.values(), ""),
        }
        line = lines.setdefault((row.env, row.backbone), Line(names, blank))
        change = cell_text(row, row.change, "+") + ("*" if row.significant_change else "")
        line.numbers[columns[row.policy]] = f"{cell_text(row, row.score)} ({change})"
    return lines.values()


@_table
def overlap(view: ResultsView) -> Iterator[Line]:
    def examples(tasks: Sequence[str]) -> str:
        shown = ", ".join(clip(task, 60) for task in tasks[:_EXAMPLES])
        return f"{shown}, …" if len(tasks) > _EXAMPLES else shown

    for row in view.rows:
        if row.baseline and row.gained is not None:
            gained, lost = row.gained, row.lost or []
            counts = {
                "tasks gained": str(len(gained)),
                "tasks lost": str(len(lost)),
                "p (Holm)": p_cell(row.p_adjusted),
            }
            yield Line(view.names(row), counts, {"first gained": examples(gained), "first lost": examples(lost)})


@_table
def pairs(view: ResultsView) -> Iterator[Line]:
    """Tabulate backbone against backbone at each setting, with both scores and the tasks that each wins."""
    unit = " %" if view.has_only_verdicts else " score"
    for pair, first, second in view.paired_rows:
        setting = view.setting_text([first, second]).removeprefix("the ")
        names = view.names(first) | {"backbone": "", "setting": setting, "first": pair.first, "second": pair.second}
        numbers = {
            "difference": cell_text(first, first.lead_over(second), "+"),
            "p (Holm)": p_cell(pair.p_adjusted),
            f"first{unit}": cell_text(first, first.score),
            f"second{unit}": cell_text(second, second.score),
            "tasks": task_count(first, pair.tasks),
            "tasks first wins": str(pair.only_first),
            "tasks second wins": str(pair.only_second),
        }
        yield Line(names, numbers)


@_table
def failures(view: ResultsView) -> Iterator[Line]:
    causes = sorted({cause for row in view.rows for cause in row.failure_shares})
    for row in view.rows:
        if causes and row.statuses:
            yield Line(view.names(row), {f"{cause} %": points(row.failure_shares.get(cause, 0)) for cause in causes})


@_table
def anchors(view: ResultsView, index: RolloutIndex) -> Iterator[Line]:
    has_invalid = any(row.invalid_rate for row in view.rows)
    has_answers = any(row.anchor_answer_rate for row in view.rows)
    for row in view.rows:
        counts = index[row.key].anchors
        commonest = [
            f"@{position} {json.dumps(clip(text, _LONGEST_ANCHOR), ensure_ascii=False)} ({count / counts.total():.0%})"
            for (text, position), count in counts.most_common(_EXAMPLES)
        ]
        invalid = row.invalid_rate if has_invalid else None
        shares = {"anchored %": row.anchored_rate, "invalid %": invalid, "of output %": row.anchor_share}
        shares["holds answer %"] = row.anchor_answer_rate if has_answers else None
        cells = {heading: points(share) for heading, share in shares.items()} | {"distinct": str(len(counts))}
        if counts or row.invalid_rate:
            yield Line(view.names(row), cells, {"commonest": ", ".join(commonest)})


@_table
def rounds(runs: Sequence[TrainingRun]) -> Iterator[Line]:
    for run in runs:
        for stage in run.results.rounds:
            names = {"seed": run.seed, "round": str(stage.round), "after": stage.after}
            successes = {"no anchor %": points(stage.none), "policy %": points(stage.policy)}
            yield Line(names, successes | {"perplexity": number(stage.perplexity, ".2f")})


@_table
def backbones(view: ResultsView) -> Iterator[Line]:
    fields = ("backbone", "kind", "model", "revision", "device", "dtype")
    for values in distinct(tuple(getattr(row, field) or "" for field in fields) for row in view.rows):
        yield Line(dict(zip(fields, values, strict=True)), {})


def _score_cells(view: ResultsView, row: Row, more_tests: Cells | None = None) -> Cells:
    seeds = view.training_seeds if len(view.training_seeds) > 1 else []
    return {
        "tasks": task_count(row),
        **_headline_cells(row),
        "seed SD": cell_text(row, row.seed_sd),
        **{f"seed {seed}": cell_text(row, row.by_seed.get(str(seed))) for seed in seeds},
        "95% CI": interval_text(row),
        "change": cell_text(row, row.change, "+"),
        "p (Holm)": p_cell(row.p_adjusted),
        **(more_tests or {}),
        "p vs policy": p_cell(row.against_policy.p_adjusted),
        "tests %": "" if repeats_a_measure(row, row.pass_rate) else points(row.pass_rate),
        **_measure_cells(view, row),
        "published %": points(row.published.rate) if row.published else "",
        "passes": number(row.forward_passes, ".1f"),
        "tries": view.tries_text(row),
    }


def _headline_cells(row: Row) -> Cells:
    return {"success %": points(row.success_rate), "reward": "" if row.has_verdict else reward_text(row.score)}


def _measure_cells(view: ResultsView, row: Row) -> Cells:
    return {f"{name} %": points(row.measures.get(name, RateEstimate()).rate) for name in view.measure_names}

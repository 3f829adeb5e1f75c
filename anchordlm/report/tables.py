"""The report's tables, as rows of strings. A column with nothing in it is left out."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from anchordlm.report.records import Estimate, Interval, Pair, RewardEstimate, Row, distinct
from anchordlm.report.results import Results, normalise
from anchordlm.report.rollouts import Tallies
from anchordlm.report.training_runs import TrainingRun
from anchordlm.report.wording import clip, number, one_line, points, reward_text, span

Cells = dict[str, str]  # by heading
_EXAMPLES = 3
_SPAN = 40  # characters of an anchor that are shown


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


def main_table(results: dict[str, Any]) -> Table:
    """The rows of a results.json at the recipe's own decoding."""
    return scores(normalise(results))


def scores(results: Results) -> Table:
    notes = {"autoregressive": "left to right", "endpoint": "endpoint"}
    return _table(
        "results",
        [(results.names(row), _score(results, row), {"kind": notes.get(row.kind, "")}) for row in results.base],
    )


def sweeps(results: Results) -> Table:
    """`change` has one baseline for all settings. What an arm adds at its own setting has columns of its own."""

    def line(row: Row, rebased: Row) -> tuple[Cells, Cells, Cells]:
        change, p = (None, None) if row.arm == "none" else (row.change, row.p_adjusted)
        gain = {"gain at setting": row.cell(change, "+"), "p of gain (Holm)": _p(p)}
        return results.names(row) | {"setting": row.setting or "recipe's own"}, _score(results, rebased, gain), {}

    return _table("sweeps", map(line, results.swept, sweep_rows(results)))


def sweep_rows(results: Results) -> list[Row]:
    """Each against no anchor at the recipe's own setting. A row that was tested against another has no p-value."""

    def rebased(row: Row) -> Row:
        baseline = results.unswept_baseline(row)
        if baseline is row or baseline is row.baseline:
            return row
        return row.model_copy(update={"baseline": baseline, "p_value": None, "p_adjusted": None})

    return list(map(rebased, results.swept))


def env_sweeps(results: Results) -> Table:
    def line(row: Row) -> tuple[Cells, Cells, Cells]:
        assert row.env_sweep
        cells = {"tasks": row.task_count(), **_headline(row), "95% CI": row.span()}
        cells |= {"p vs first (Holm)": _p(row.env_sweep.p_adjusted), **_measures(results, row)}
        return results.names(row), cells | {"seconds": number(row.seconds)}, {}

    return _table("env_sweeps", [line(row) for rows in results.env_sweeps.values() for row in rows])


def unjudged(results: Results) -> Table:
    lines = [
        (
            {name: getattr(row, name) for name in ("env", "backbone", "setting", "arm", "policy")},
            {name: str(getattr(row, name)) for name in ("resolved", "unresolved", "unjudged")},
            {"predictions": " ".join(row.predictions)},
        )
        for row in results.unjudged
    ]
    return _table("unjudged", lines)


def _measures(results: Results, row: Row) -> Cells:
    return {f"{name} %": points(row.measures.get(name, Estimate()).rate) for name in results.measures}


def _headline(row: Row) -> Cells:
    return {"success %": points(row.success_rate), "reward": "" if row.has_verdict else reward_text(row.score)}


def rewards(results: Results) -> Table:
    """Each reward's mean, its interval, its test against no anchor and, if some have no value, its count of tasks."""
    partial = {
        name for row in results.rows for name, each in row.rewards.items() if each.tasks not in (None, row.tasks)
    }

    def cells(row: Row) -> Cells:
        columns = {}
        for name in results.rewards:
            reward = row.rewards.get(name, RewardEstimate())
            columns[name] = reward_text(reward.mean)
            columns[f"{name}: tasks"] = row.task_count(reward.tasks or 0) if name in partial else ""
            columns[f"{name}: 95% CI"] = " to ".join(map(reward_text, reward.interval or ()))
            columns[f"{name}: p (Holm)"] = _p(reward.p_adjusted)
        return columns

    return _table("rewards", [(results.names(row), cells(row), {}) for row in results.rows if results.rewards])


def _seeds(results: Results, row: Row) -> Cells:
    seeds = results.training_seeds if len(results.training_seeds) > 1 else []
    return {
        "seed SD": row.cell(row.seed_sd),
        **{f"seed {seed}": row.cell(row.by_seed.get(str(seed))) for seed in seeds},
    }


def _score(results: Results, row: Row, more_tests: Cells | None = None) -> Cells:
    return {
        "tasks": row.task_count(),
        **_headline(row),
        **_seeds(results, row),
        "95% CI": row.span(),
        "change": row.cell(row.change, "+"),
        "p (Holm)": _p(row.p_adjusted),
        **(more_tests or {}),
        "p vs policy": _p(row.against_policy.get("p_adjusted")),
        "tests %": "" if row.is_measured(row.pass_rate) else points(row.pass_rate),
        **_measures(results, row),
        "published %": points(row.published.rate) if row.published else "",
        "passes": number(row.forward_passes, ".1f"),
    }


def rates(results: Results) -> Table:
    ks = sorted({k for row in results.rows for k in row.pass_at_k})

    def estimate(rate: float | None, interval: Interval | None) -> str:
        return points(rate) + (f" ({span(interval)})" if interval else "")

    def with_tasks(row: Row, each: Estimate) -> str:
        """A mean over other tasks than the row's score is over says how many."""
        tasks = "" if each.tasks in (None, row.scored_tasks) else f" on {row.task_count(each.tasks)} tasks"
        return estimate(each.rate, each.interval) + tasks

    def cells(row: Row) -> Cells:
        named = {"tests %": "pass_rate", "constraints %": "constraint_rate", "syntax %": "syntax_rate"}
        at_k = {k: with_tasks(row, each) for k, each in row.pass_at_k.items()}
        measured = {name: with_tasks(row, each) for name, each in row.measures.items()}
        return {
            **{heading: estimate(getattr(row, field), row.intervals.get(field)) for heading, field in named.items()},
            **{f"pass@{k} %": at_k.get(k, "") for k in ks},
            **{f"{name} %": measured.get(name, "") for name in results.measures},
        }

    rows = [row for row in results.rows if row.has_verdict or row.constraint_rate is not None]
    return _table("rates", [(results.names(row), cells(row), {}) for row in rows])


def costs(results: Results) -> Table:
    def cells(row: Row) -> Cells:
        return {
            **_headline(row),
            "passes": number(row.forward_passes, ".1f"),
            "GFLOPs": number(row.flops and row.flops / 1e9, ".4g"),
            "GFLOPs a token": number(row.flops_per_token and row.flops_per_token / 1e9, ".4g"),
            "seconds": number(row.seconds),
            "peak GiB": number(row.peak_memory and row.peak_memory / 2**30, ".2f"),
        }

    return _table("costs", [(results.names(row), cells(row), {}) for row in results.rows])


def transfer(results: Results) -> Table:
    """A line for each backbone, and a column for each policy."""
    steered = [row for row in results.base if row.arm == "policy" and row.baseline]
    unit = " %" if results.has_only_verdicts else ""
    columns = {policy: f"policy {policy}".strip() + unit for policy in distinct(row.policy for row in steered)}
    lines: dict[tuple[str, str], tuple[Cells, Cells, Cells]] = {}
    for row in steered if len(columns) > 1 or len({row.backbone for row in steered}) > 1 else ():
        assert row.baseline
        names = {"env": results.names(row)["env"], "backbone": row.backbone}
        blank = {f"no anchor{unit}": row.cell(row.baseline.score), **dict.fromkeys(columns.values(), "")}
        _, cells, _ = lines.setdefault((row.env, row.backbone), (names, blank, {}))
        change = row.cell(row.change, "+") + ("*" if row.verdict else "")
        cells[columns[row.policy]] = f"{row.cell(row.score)} ({change})"
    return _table("transfer", lines.values())


def overlap(results: Results) -> Table:
    def line(row: Row) -> tuple[Cells, Cells, Cells]:
        sides = {"gained": row.gained or [], "lost": row.lost or []}
        counts = {f"tasks {side}": str(len(tasks)) for side, tasks in sides.items()}
        return (
            results.names(row),
            {**counts, "p (Holm)": _p(row.p_adjusted)},
            {f"first {side}": _some(tasks) for side, tasks in sides.items()},
        )

    return _table("overlap", [line(row) for row in results.rows if row.baseline and row.gained is not None])


def pairs(results: Results) -> Table:
    """Backbone against backbone at each setting, with both scores and the tasks on which each does better."""
    unit = " %" if results.has_only_verdicts else " score"

    def line(pair: Pair, first: Row, second: Row) -> tuple[Cells, Cells, Cells]:
        setting = results.setting_in_words([first, second]).removeprefix("the ")
        names = results.names(first) | {"backbone": "", "setting": setting, "first": pair.first, "second": pair.second}
        numbers = {
            "difference": first.cell(first.score - second.score, "+"),
            "p (Holm)": _p(pair.p_adjusted),
            f"first{unit}": first.cell(first.score),
            f"second{unit}": second.cell(second.score),
            "tasks": first.task_count(pair.tasks),
            "tasks first wins": str(pair.only_first),
            "tasks second wins": str(pair.only_second),
        }
        return names, numbers, {}

    return _table("pairs", [line(*paired) for paired in results.paired_rows])


def causes(row: Row) -> dict[str, float]:
    """The share of a row's rollouts that fail for each reason."""
    rollouts = max(sum(row.statuses.values()), row.tasks * row.seeds)
    shares = {status.replace("_", " "): n / rollouts for status, n in row.statuses.items() if n and status != "passed"}
    if row.statuses and row.pass_rate and row.pass_rate > row.score:
        shares["constraint broken"] = row.pass_rate - row.score
    return shares


def failures(results: Results) -> Table:
    rows = [(row, causes(row)) for row in results.rows if row.statuses]
    all_causes = sorted({cause for _, shares in rows for cause in shares})
    return _table(
        "failures",
        [
            (results.names(row), {f"{cause} %": points(shares.get(cause, 0)) for cause in all_causes}, {})
            for row, shares in rows
            if all_causes
        ],
    )


def anchors(results: Results, tallies: Tallies) -> Table:
    def line(row: Row) -> tuple[Cells, Cells, Cells]:
        counts = tallies[row.key].anchors
        commonest = [
            f"@{position} {json.dumps(clip(text, _SPAN), ensure_ascii=False)} ({count / counts.total():.0%})"
            for (text, position), count in counts.most_common(_EXAMPLES)
        ]
        cells = {
            "anchored %": points(row.anchored_rate),
            "invalid %": points(row.invalid_rate),
            "of output %": points(row.anchor_share),
            "distinct": str(len(counts)),
        }
        return results.names(row), cells, {"commonest": ", ".join(commonest)}

    return _table("anchors", [line(row) for row in results.rows if tallies[row.key].anchors or row.invalid_rate])


def rounds(runs: Sequence[TrainingRun]) -> Table:
    return _table(
        "rounds",
        [
            (
                {"seed": run.seed, "round": str(stage.round), "after": stage.after},
                {
                    "no anchor %": points(stage.none),
                    "policy %": points(stage.policy),
                    "perplexity": number(stage.perplexity, ".2f"),
                },
                {},
            )
            for run in runs
            for stage in run.results.rounds
        ],
    )


def backbones(results: Results) -> Table:
    fields = ("backbone", "kind", "model", "revision", "device", "dtype")
    facts = distinct(tuple(getattr(row, field) for field in fields) for row in results.rows)
    return _table("backbones", [(dict(zip(fields, values, strict=True)), {}, {}) for values in facts])


def _table(name: str, lines: Iterable[tuple[Cells, Cells, Cells]]) -> Table:
    """Each line is its names, its numbers and its notes, and has the same headings as the others."""
    cells = [
        [(heading, text, part == 1) for part, each in enumerate(line) for heading, text in each.items()]
        for line in lines
    ]
    columns = [column for column in zip(*cells, strict=True) if any(text for _, text, _ in column)]
    return Table(
        name,
        [one_line(column[0][0]) for column in columns],
        [[one_line(text) for _, text, _ in row] for row in zip(*columns, strict=True)],
        [column[0][2] for column in columns],
    )


def _p(p: float | None) -> str:
    return "<1e-300" if p is not None and p < 1e-300 else number(p, ".2g")


def _some(tasks: Sequence[str]) -> str:
    shown = ", ".join(clip(task, 60) for task in tasks[:_EXAMPLES])
    return f"{shown}, …" if len(tasks) > _EXAMPLES else shown

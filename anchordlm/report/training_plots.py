"""The figures of training: the logged curves, and the rounds of an alternating run."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from anchordlm import migrations
from anchordlm.evaluation.results import RewardChange
from anchordlm.report.drawing import GREY, Chart, Guide, LegendKey, Lines, Series, colour, draw_lines
from anchordlm.report.formatting import joined
from anchordlm.report.run_setup import TrainingRun
from anchordlm.report.view import ResultsView
from anchordlm.rewards.grader import TOTAL
from anchordlm.rollouts.ranking import on_one_set_of_tasks
from anchordlm.utils.storage import VALIDATION, read_lines

_MOST_POINTS = 300
_CURVES = [  # stage, logged name, title, whether it is a share
    ("validation", "success_rate", "Validation: success", True),
    ("validation", "reward", "Validation: reward", False),
    ("grpo", "success_rate", "GRPO: success", True),
    ("grpo", "reward", "GRPO: reward", False),
    ("grpo", "entropy", "GRPO: entropy (nats)", False),
    ("grpo", "anchors/distinct", "GRPO: distinct in a group", False),
    ("grpo", "anchors/valid", "GRPO: valid proposals", True),
    ("grpo", "frac_reward_zero_std", "GRPO: flat groups", True),
    ("warm_start", "loss", "Warm start: loss", False),
    ("finetune", "loss", "Backbone: loss", False),
    ("reinforce", "reward", "Backbone RL: reward", False),
]


class Log(NamedTuple):
    """What one line of the curves is drawn from."""

    key: LegendKey
    lines: list[dict[str, Any]]  # of metrics.jsonl, and the points of validation as a stage of their own
    reward_changes: Sequence[RewardChange]


def curves(runs: Sequence[TrainingRun], view: ResultsView) -> list[tuple[str, Chart]]:
    """Return titles and figures: one with a line for each seed or, with rounds, one a seed with a line a round."""
    charts = {}
    if any(len(_round_folders(run.folder)) > 1 for run in runs):
        for run in runs:
            logs = []
            for number, folder in _round_folders(run.folder):
                changes = [change for change in run.results.reward_changes if (change.round or 0) == number]
                logs.append(Log(LegendKey(f"round {number}", colour(number)), _read_log(folder), changes))
            charts[run.seed and f"Seed {run.seed}"] = _chart(logs, run.results, has_one_start=True)
    else:
        logs = []
        for number, run in enumerate(runs):
            key = LegendKey(run.seed and f"seed {run.seed}", colour(number))
            logs.append(Log(key, _read_log(run.folder), run.results.reward_changes))
        charts[""] = _chart(logs, view, has_one_start=len(runs) == 1)
    return [(title, chart) for title, chart in charts.items() if chart]


def _round_folders(folder: Path) -> list[tuple[int, Path]]:
    """Return each round's number and folder, in order. The run's own folder is round 0."""
    later = (path.parent for path in folder.glob("rounds/*/metrics.jsonl"))
    return sorted(({0: folder} | {int(each.name): each for each in later if each.name.isdecimal()}).items())


def _read_log(folder: Path) -> list[dict[str, Any]]:
    paths = folder / "metrics.jsonl", folder / VALIDATION
    metrics, points = (read_lines(path) if path.exists() else [] for path in paths)
    points = on_one_set_of_tasks(migrations.with_task_values(points))
    return [*metrics, *(point | {"stage": "validation"} for point in points)]


def _chart(logs: Sequence[Log], view: ResultsView, has_one_start: bool) -> Chart | None:
    is_validated = any(line.get("stage") == "validation" for log in logs for line in log.lines)
    panels = []
    for stage, metric, title, is_share in _CURVES:
        series = [_curve(log, stage, metric) for log in logs]
        if metric == "anchors/valid" and all(share == 1 for line in series for share in line.y):
            continue  # most kinds of policy can't make an invalid proposal
        levels = []
        if stage == "validation":
            levels = _starts(series, has_one_start)
        elif stage == "grpo" and not is_validated:
            levels = list(_held_out_start(view, metric))
        trained = "grpo" if stage == "validation" else stage
        x_label = "GRPO step" if trained == "grpo" else "step"
        events = [
            Guide("rewards changed", change.step, log.key.colour)
            for log in logs
            for change in log.reward_changes
            if change.stage == trained
        ]
        panels.append(Lines(title, x_label, "", series, is_share=is_share, levels=levels, events=events, x_includes=0))
    return draw_lines(panels, height=2.2)


def _curve(log: Log, stage: str, metric: str) -> Series:
    """Return a metric's curve, averaged down to `_MOST_POINTS`. Step 0 stays a point of its own."""
    logged = {line.get("step", 0): line[metric] for line in log.lines if line.get("stage") == stage and metric in line}
    points = sorted((step, value) for step, value in logged.items() if value is not None and math.isfinite(value))
    runs = [[points.pop(0)]] if points and points[0][0] == 0 else []
    size = math.ceil(len(points) / _MOST_POINTS) or 1
    runs += [points[start : start + size] for start in range(0, len(points), size)]
    return Series(log.key, [fmean(step for step, _ in run) for run in runs], [fmean(y for _, y in run) for run in runs])


def _starts(series: Sequence[Series], has_one_start: bool) -> list[Guide]:
    """Mark the warm start's score. Each seed has its own, while of the rounds only the first begins at one."""
    levels = [
        Guide("warm start (step 0)", first, GREY if has_one_start else line.key.colour)
        for line in series
        if line.x and line.x[0] == 0 and (first := line.y[0]) is not None
    ]
    return levels[:1] if has_one_start else levels


def _held_out_start(view: ResultsView, metric: str) -> Iterator[Guide]:
    """Mark the warm start's held-out score, for a run that has no validation."""
    for row in view.unswept_rows:
        scores = {"success_rate": row.success_rate, "reward": row.rewards[TOTAL].mean if TOTAL in row.rewards else None}
        if row.arm_class.is_warm_start and (score := scores.get(metric)) is not None:
            yield Guide("warm start, on held-out tasks", score)


def rounds(runs: Sequence[TrainingRun]) -> Chart | None:
    panels = []
    for run in runs:
        stages, seed = run.results.rounds, run.seed and f"seed {run.seed}"
        x = range(len(stages))
        ticks = ["start" if stage.after == "start" else f"{stage.after} {stage.round}" for stage in stages]
        success = [
            Series(LegendKey("no anchor", GREY), x, [stage.none for stage in stages]),
            Series(LegendKey("policy", colour(0)), x, [stage.policy for stage in stages]),
        ]
        perplexity = [Series(LegendKey("", GREY), x, [stage.perplexity for stage in stages])]
        panels.append(Lines(joined(["Success on validation tasks", seed]), "after", "", success, True, ticks=ticks))
        panels.append(Lines(joined(["The backbone's perplexity", seed]), "after", "", perplexity, ticks=ticks))
    return draw_lines(panels)

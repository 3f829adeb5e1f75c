"""Figures of training: the logged curves, and the rounds of an alternating run."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from anchordlm.report.drawing import GREY, Chart, Event, Key, Level, Lines, Series, colour, draw_lines
from anchordlm.report.records import RewardChange, joined
from anchordlm.report.results import Results
from anchordlm.report.training_runs import TrainingRun
from anchordlm.rewards.grader import TOTAL
from anchordlm.rollouts.ranking import on_one_set_of_tasks
from anchordlm.utils.storage import VALIDATION, read_lines

Log = list[dict[str, Any]]
_POINTS = 300  # a longer curve is averaged over runs of steps
_CHANGED = "rewards_changed"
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


def curves(runs: Sequence[TrainingRun], results: Results) -> list[tuple[str, Chart]]:
    """A title and a figure with a line for each seed. With rounds, the lines are those, and each seed has a figure."""
    charts = {}
    if any(len(_round_folders(run.folder)) > 1 for run in runs):
        for run in runs:
            logs = {
                Key(f"round {n}", colour(n)): _log(
                    folder, [change for change in run.results.reward_changes if (change.round or 0) == n]
                )
                for n, folder in _round_folders(run.folder)
            }
            charts[run.seed and f"Seed {run.seed}"] = _chart(logs, run.results, has_one_start=True)
    else:
        logs = {
            Key(run.seed and f"seed {run.seed}", colour(n)): _log(run.folder, run.results.reward_changes)
            for n, run in enumerate(runs)
        }
        charts[""] = _chart(logs, results, has_one_start=len(runs) == 1)
    return [(title, chart) for title, chart in charts.items() if chart]


def _round_folders(folder: Path) -> list[tuple[int, Path]]:
    """In order, with the run's own folder as round 0."""
    later = (path.parent for path in folder.glob("rounds/*/metrics.jsonl"))
    return sorted(({0: folder} | {int(each.name): each for each in later if each.name.isdecimal()}).items())


def _log(folder: Path, changes: Sequence[RewardChange]) -> Log:
    """The lines of every stage, those of validation, and one for each change of the rewards."""
    metrics, points = (
        read_lines(path) if path.exists() else [] for path in (folder / "metrics.jsonl", folder / VALIDATION)
    )
    marks = [{"stage": change.stage, "step": change.step, _CHANGED: True} for change in changes]
    return [*metrics, *(point | {"stage": "validation"} for point in on_one_set_of_tasks(points)), *marks]


def _events(logs: dict[Key, Log], stage: str) -> list[Event]:
    """Mark each change of the rewards, in the colour of the line that it affects."""
    return [
        Event("rewards changed", line["step"], key.colour)
        for key, log in logs.items()
        for line in log
        if line.get(_CHANGED) and line["stage"] == stage
    ]


def _chart(logs: dict[Key, Log], results: Results, has_one_start: bool) -> Chart | None:
    is_validated = any(line.get("stage") == "validation" for log in logs.values() for line in log)
    panels = []
    for stage, metric, title, is_share in _CURVES:
        series = [_curve(key, log, stage, metric) for key, log in logs.items()]
        levels = []
        if stage == "validation":
            levels = _starts(series, has_one_start)
        elif stage == "grpo" and not is_validated:
            levels = list(_held_out_start(results, metric))
        x_label = "GRPO step" if stage in ("validation", "grpo") else "step"
        events = _events(logs, "grpo" if stage == "validation" else stage)
        panels.append(Lines(title, x_label, "", series, percent=is_share, levels=levels, events=events, x_includes=0))
    return draw_lines(panels, height=2.2)


def _curve(key: Key, log: Log, stage: str, metric: str) -> Series:
    logged = {line.get("step", 0): line.get(metric) for line in log if line.get("stage") == stage and metric in line}
    points = sorted((step, value) for step, value in logged.items() if value is not None and math.isfinite(value))
    runs = [[points.pop(0)]] if points and points[0][0] == 0 else []
    size = math.ceil(len(points) / _POINTS) or 1
    runs += [points[start : start + size] for start in range(0, len(points), size)]
    return Series(key, [fmean(step for step, _ in run) for run in runs], [fmean(y for _, y in run) for run in runs])


def _starts(series: Sequence[Series], has_one_start: bool) -> list[Level]:
    """Each seed has a warm start of its own. Of the rounds, only the first begins at one."""
    levels = [
        Level("warm start (step 0)", first, GREY if has_one_start else line.key.colour)
        for line in series
        if line.x and line.x[0] == 0 and (first := line.y[0]) is not None
    ]
    return levels[:1] if has_one_start else levels


def _held_out_start(results: Results, metric: str) -> Iterator[Level]:
    """For a run that measured nothing at step 0."""
    for row in results.base:
        scores = {"success_rate": row.success_rate, "reward": row.rewards[TOTAL].mean if TOTAL in row.rewards else None}
        if row.arm == "warm_start" and (score := scores.get(metric)) is not None:
            yield Level("warm start, on held-out tasks", score)


def rounds(runs: Sequence[TrainingRun]) -> Chart | None:
    def panels(run: TrainingRun) -> list[Lines]:
        stages, seed = run.results.rounds, run.seed and f"seed {run.seed}"
        ticks = ["start" if stage.after == "start" else f"{stage.after} {stage.round}" for stage in stages]

        def series(label: str, shade: str, field: str) -> Series:
            return Series(Key(label, shade), range(len(stages)), [getattr(stage, field) for stage in stages])

        success = [series("no anchor", GREY, "none"), series("policy", colour(0), "policy")]
        perplexity = [series("", GREY, "perplexity")]
        return [
            Lines(joined(["Success on validation tasks", seed]), "after", "", success, percent=True, ticks=ticks),
            Lines(joined(["The backbone's perplexity", seed]), "after", "", perplexity, ticks=ticks),
        ]

    return draw_lines([panel for run in runs for panel in panels(run)])

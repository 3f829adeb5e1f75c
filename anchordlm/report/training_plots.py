"""Figures of training: the logged curves, and the rounds of an alternating run."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from anchordlm.report.drawing import GREY, Key, Lines, Series, colour, draw_lines
from anchordlm.report.records import Results
from anchordlm.utils.storage import VALIDATION, read_lines

_POINTS = 300  # a longer curve is averaged over runs of steps
_CURVES = [  # stage, logged name, title, whether it is a share
    ("finetune", "loss", "Backbone: loss", False),
    ("reinforce", "reward", "Backbone RL: reward", False),
    ("warm_start", "loss", "Warm start: loss", False),
    ("grpo", "reward", "GRPO: reward", False),
    ("grpo", "success_rate", "GRPO: success", True),
    ("validation", "reward", "Validation: reward", False),
    ("validation", "success_rate", "Validation: success", True),
    ("grpo", "entropy", "GRPO: entropy (nats)", False),
    ("grpo", "anchors/distinct", "GRPO: distinct in a group", False),
    ("grpo", "anchors/valid", "GRPO: valid proposals", True),
    ("grpo", "frac_reward_zero_std", "GRPO: flat groups", True),
]


def curves(folder: Path) -> str:
    later = {
        int(path.parent.name): path for path in folder.glob("rounds/*/metrics.jsonl") if path.parent.name.isdecimal()
    }
    logs = {
        Key(f"round {index}" if later else "", colour(index)): read_lines(path) + _validations(path.parent)
        for index, path in sorted({0: folder / "metrics.jsonl", **later}.items())
        if path.exists()
    }
    panels = [
        Lines(title, "step", "", [_curve(key, lines, stage, metric) for key, lines in logs.items()], percent=is_share)
        for stage, metric, title, is_share in _CURVES
    ]
    return draw_lines(panels, columns=4, height=2.2)


def _validations(folder: Path) -> list[dict[str, Any]]:
    path = folder / VALIDATION
    return [point | {"stage": "validation"} for point in read_lines(path)] if path.exists() else []


def _curve(key: Key, lines: Sequence[dict[str, Any]], stage: str, metric: str) -> Series:
    logged = {line.get("step", 0): line.get(metric) for line in lines if line.get("stage") == stage and metric in line}
    points = sorted((step, value) for step, value in logged.items() if value is not None and math.isfinite(value))
    size = math.ceil(len(points) / _POINTS) or 1
    runs = [points[start : start + size] for start in range(0, len(points), size)]
    return Series(key, [fmean(step for step, _ in run) for run in runs], [fmean(y for _, y in run) for run in runs])


def rounds(results: Results) -> str:
    x = range(len(results.rounds))
    ticks = ["start" if stage.after == "start" else f"{stage.after} {stage.round}" for stage in results.rounds]

    def series(label: str, shade: str, field: str) -> Series:
        return Series(Key(label, shade), x, [getattr(stage, field) for stage in results.rounds])

    success = [series("no anchor", GREY, "none"), series("policy", colour(0), "policy")]
    return draw_lines(
        [
            Lines("Success on validation tasks", "after", "", success, percent=True, ticks=ticks),
            Lines("The backbone's perplexity", "after", "", [series("", GREY, "perplexity")], ticks=ticks),
        ]
    )

"""Format text and numbers for tables and sentences. Commands that must start fast import this, so it stays light."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from anchordlm.utils.logging import visible

if TYPE_CHECKING:
    from anchordlm.evaluation.results import Row

Item = TypeVar("Item")


def distinct(items: Iterable[Item]) -> list[Item]:
    return list(dict.fromkeys(items))


def joined(names: Iterable[str]) -> str:
    return " · ".join(filter(None, names))


def one_line(text: str) -> str:
    return visible(text).replace("\n", "\\n").replace("\t", "\\t")


def clip(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def clip_start(text: str, most: int) -> str:
    return text if len(text) <= most else "…" + text[1 - most :]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: float | None, form: str = ".3g") -> str:
    return "" if value is None else format(value, form)


def points(rate: float | None, form: str = ".1f") -> str:
    """Format a fraction as a percentage, without the % that would stop a spreadsheet from reading it as a number."""
    return "" if rate is None or math.isnan(rate) else format(100 * rate, form)


def reward_text(value: float | None, sign: str = "") -> str:
    """Format a reward with three decimals, or with three digits if it is so small that those would hide it."""
    if value is None or math.isnan(value):
        return ""
    value = round(value, 12) + 0.0  # a difference of equal means may be a rounding error
    return format(value, sign + (".3g" if 0 < abs(value) < 0.001 else ".3f"))


def cell_text(row: Row, value: float | None, sign: str = "") -> str:
    """Format a value of the row's metric for a table: success in points, or a reward as it is."""
    return points(value, f"{sign}.1f") if row.has_verdict else reward_text(value, sign)


def score_text(row: Row, value: float | None = None) -> str:
    """Format a value of the row's metric, by default its score, for a sentence."""
    value = row.score if value is None else value
    return f"{value:.1%}" if row.has_verdict else reward_text(value) or "no value"


def difference_text(row: Row, value: float | None, sign: str = "") -> str:
    """Format a difference in the row's metric for a sentence."""
    return cell_text(row, value, sign) + (" points" if row.has_verdict else "")


def interval_text(row: Row) -> str:
    return " to ".join(cell_text(row, bound) for bound in row.score_interval or ())


def with_interval(mean: float | None, interval: Sequence[float] | None, show: Callable[[Any], str] = points) -> str:
    return show(mean) + (f" ({' to '.join(map(show, interval))})" if interval else "")


def metric_text(row: Row) -> str:
    return "success" if row.has_verdict else "the reward"


def task_count(row: Row, scored: int | None = None) -> str:
    """Say how many tasks a mean is over, such as "12", or "8 of 12" if some have no value."""
    scored = row.scored_tasks if scored is None else scored
    return str(scored) if scored == row.tasks else f"{scored} of {row.tasks}"


def tasks_text(row: Row) -> str:
    """Return `task_count` for a sentence, such as "8 of 12 tasks"."""
    tasks = counted(row.tasks, "task")
    return tasks if row.scored_tasks == row.tasks else f"{row.scored_tasks:,} of {tasks}"


def p_cell(p: float | None) -> str:
    """Format a p-value for a table. A very small one says no more than that it is small."""
    return "<0.001" if p is not None and p < 0.001 else number(p, ".2g")


def p_text(p: float | None) -> str:
    cell = p_cell(p or 0)
    return f"p < {cell[1:]}" if cell.startswith("<") else f"p = {cell}"

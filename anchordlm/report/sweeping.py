"""Rows -> the lines of a sweep: those that differ in one decoding key, or one option of their env, alone."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from anchordlm.report.drawing import Key, Lines, Series
from anchordlm.report.records import Interval, Row, distinct

Measure = Callable[[Row], tuple[float | None, Interval | None]]


def slices(rows: Sequence[Row], swept: str) -> dict[str, list[Row]]:
    """The rows that vary `swept`, by what else their settings change. The slice that changes nothing else is first."""
    by_rest = defaultdict(list)
    for row in rows:
        by_rest[", ".join(f"{key}={value}" for key, value in row.sweep.items() if key != swept)].append(row)
    return {
        rest: by_rest[rest]
        for rest in sorted(by_rest, key=bool)
        if any(swept in row.sweep for row in by_rest[rest]) and len({row.setting for row in by_rest[rest]}) > 1
    }


def sweep_panel(
    title: str,
    swept: str,
    y_label: str,
    rows: Iterable[Row],
    key: Callable[[Row], Key],
    measure: Measure,
    percent: bool = True,
) -> Lines:
    """The values are evenly spaced, since they may be names, and the lines are set a little apart."""
    lines = defaultdict(list)
    for row in rows:
        lines[key(row)].append((_value(row, swept), row))
    lines = defaultdict(list, {each: line for each, line in lines.items() if _is_swept(line, swept)})
    values = sorted((value for line in lines.values() for value, _ in line), key=_rank)
    ticks = distinct(map(_tick, values))
    ordered = not any(isinstance(value, str) for value in values)
    series = []
    for index, (each, line) in enumerate(lines.items()):
        line.sort(key=lambda point: _rank(point[0]))
        shift = (index - (len(lines) - 1) / 2) * (0.2 if ordered else 0.5) / len(lines)
        measured = [measure(row) for _, row in line]
        x = [ticks.index(_tick(value)) + shift for value, _ in line]
        series.append(Series(each, x, [y for y, _ in measured], [bounds for _, bounds in measured], ordered))
    own = {_tick(value) for line in lines.values() for value, row in line if _is_recipes_own(row, swept)}
    recipe_tick = own.pop() if len(own) == 1 else ""  # backbones may each have their own
    return Lines(title, swept, y_label, series, percent=percent, ticks=ticks, recipe_tick=recipe_tick)


def _is_recipes_own(row: Row, swept: str) -> bool:
    return swept not in row.sweep and not (row.env_sweep and row.env_sweep.option == swept)


def _is_swept(line: Sequence[tuple[Any, Row]], swept: str) -> bool:
    """In an env's sweep one point counts, since a backbone may hold only the shortest context."""
    return len(line) > 1 or any(row.env_sweep and row.env_sweep.option == swept for _, row in line)


def _value(row: Row, swept: str) -> Any:
    if row.env_sweep and row.env_sweep.option == swept:
        return row.env_sweep.value
    return row.sweep.get(swept, row.decoding.get(swept))


def _rank(value: Any) -> tuple[int, Any]:
    return (0, value) if isinstance(value, int | float) else (1 + (value is None), str(value))


def _tick(value: Any) -> str:
    return "unset" if value is None else f"{value:g}" if isinstance(value, float) else str(value)

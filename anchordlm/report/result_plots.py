"""Figures of the evaluation: compute, sweeps, overlap, failures and where anchors land."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter

from matplotlib import ticker
from matplotlib.axes import Axes

from anchordlm.report.drawing import (
    BAD,
    GOOD,
    GREY,
    MARKERS,
    TWO_THIRDS,
    Chart,
    Key,
    Level,
    Lines,
    Panel,
    Series,
    colour,
    draw,
    draw_lines,
    is_narrow,
    name,
    on_one_scale,
    percent,
    tidy,
)
from anchordlm.report.records import Estimate, Interval, Row, distinct, joined
from anchordlm.report.results import Results
from anchordlm.report.rollouts import Tallies, Tally
from anchordlm.report.sweeping import Measure, slices, sweep_panel
from anchordlm.report.tables import causes

MOST_PANELS = 12
_COSTS = {"forward_passes": "forward passes", "flops": "FLOPs a rollout", "seconds": "seconds a rollout"}
_SCORE = attrgetter("score", "score_interval")
_CAUSES = {
    "wrong answer": "#5b8def",
    "exception": "#f2a541",
    "syntax error": "#d9606a",
    "constraint broken": "#9b7ede",
    "timeout": "#3bb3a6",
    "out of memory": "#b0662b",
}


def backbone_key(results: Results, backbone: str) -> Key:
    """A backbone has the same colour in every figure."""
    return Key(backbone, colour(results.backbones.index(backbone)))


def _arm(results: Results, row: Row) -> str:
    return joined([row.arm, results.names(row)["policy"]])


def _arm_key(results: Results, row: Row) -> Key:
    policies_first = sorted(results.rows, key=lambda each: each.arm != "policy")
    index = distinct(["none", *(_arm(results, other) for other in policies_first)]).index(_arm(results, row))
    return Key(_arm(results, row), colour(index - 1) if index else GREY, MARKERS[index % len(MARKERS)])


def compute(results: Results) -> Chart | None:
    """With several backbones, colour tells them apart, and shape the arms."""
    several = len(results.backbones) > 1
    shown = [row for row in results.base if not several or row.arm == "policy" or row.is_unanchored]
    stepped = [row for row in results.rows if set(row.sweep) == {"steps"}]

    def series(row: Row, cost: str) -> Series:
        same = attrgetter("backbone", "env", "arm", "policy")
        line = [point for point in (row, *stepped) if same(point) == same(row) and getattr(point, cost)]
        line.sort(key=lambda each: getattr(each, cost))
        key = _arm_key(results, row)
        return Series(
            Key(key.label, backbone_key(results, row.backbone).colour, key.marker) if several else key,
            [getattr(point, cost) for point in line],
            [point.score for point in line],
            [point.score_interval for point in line],
            joined=len(line) > 1,
        )

    panels = []
    for env in results.main_envs:
        for cost, label in _COSTS.items():
            if env_series := [series(row, cost) for row in shown if row.env == env and getattr(row, cost)]:
                title = env if len(results.envs) > 1 else ""
                first = next(row for row in shown if row.env == env)
                panels.append(
                    Lines(title, f"{label} (log scale)", first.metric, env_series, first.has_verdict, log_x=True)
                )
    legend = distinct(_arm_key(results, row) for row in shown)
    if several:
        legend = [
            *distinct(backbone_key(results, row.backbone) for row in shown),
            *(Key(key.label, GREY, key.marker) for key in legend),
        ]
    return draw(panels if len(results.rows) > 1 else [], legend, height=3.1)


def sweeps(results: Results) -> Iterator[tuple[str, Chart | None]]:
    """A title and a figure for each env and arm. With one backbone, the arms share a figure. All have one scale."""
    several = len(results.backbones) > 1

    def group(row: Row) -> str:
        arm = "With no anchor" if row.arm == "none" else f"With the arm {_arm(results, row)}"
        return joined([results.names(row)["env"], arm if several else ""])

    def key(row: Row) -> Key:
        return backbone_key(results, row.backbone) if several else _arm_key(results, row)

    def panel(title: str, swept: str, rows: Sequence[Row]) -> Lines:
        baselines = {row.backbone: results.unswept_baseline(row) for row in rows}
        levels = [
            Level("baseline", baseline.score, key(baseline).colour) for baseline in baselines.values() if baseline
        ]
        return replace(sweep_panel(title, swept, rows[0].metric, rows, key, _SCORE, rows[0].has_verdict), levels=levels)

    figures = {}
    for title in distinct(group(row) for row in results.rows if row.sweep):
        rows = [row for row in results.swept if group(row) == title]
        panels = [
            panel(rest, swept, slice_rows)
            for swept in distinct(swept for row in rows for swept in row.sweep)
            for rest, slice_rows in slices(rows, swept).items()
        ]
        figures[title] = sorted(panels, key=lambda each: bool(each.title))[:MOST_PANELS]
    every_panel = [each for panels in figures.values() for each in panels]
    for title, panels in figures.items():
        yield title, draw_lines(on_one_scale(panels, every_panel))


def env_sweeps(results: Results) -> Iterator[tuple[str, Chart | None]]:
    """A title and a figure for each swept env: each measure, and success unless one of them is success."""

    def key(row: Row) -> Key:
        arm = _arm_key(results, row)
        if len(results.backbones) == 1:
            return arm
        label = joined([row.backbone, arm.label if row.arm != "none" else ""])
        return Key(label, backbone_key(results, row.backbone).colour, arm.marker)

    def measure(name: str, row: Row) -> tuple[float | None, Interval | None]:
        estimate = row.measures.get(name, Estimate())
        return estimate.rate, estimate.interval

    for (env, option), rows in results.env_sweeps.items():
        shown = [row for row in rows if row.arm in ("none", "policy")]
        lines: dict[str, Measure] = {name: partial(measure, name) for row in shown for name in row.measures}
        if not all(row.is_measured(row.success_rate) for row in shown):
            lines = {shown[0].metric: _SCORE, **lines}
        panels = [
            sweep_panel(title, option, "", shown, key, line, rows[0].has_verdict) for title, line in lines.items()
        ]
        yield env, draw_lines(on_one_scale(panels, panels))


def overlap(results: Results) -> Chart | None:
    rows = [row for row in results.featured if row.baseline and row.gained is not None]

    def panel(axes: Axes) -> None:
        lost, gained = [len(row.lost or ()) for row in rows], [len(row.gained or ()) for row in rows]
        for counts, sign, shade in ((lost, -1, BAD), (gained, 1, GOOD)):
            bars = axes.barh(range(len(rows)), [sign * count for count in counts], 0.66, color=shade)
            axes.bar_label(bars, [str(count or "") for count in counts], padding=4)
        margin = (0.25 if is_narrow(axes) else 0.08) * (max(lost) + max(gained)) + 1
        axes.set_xlim(-max(lost) - margin, max(gained) + margin)
        axes.axvline(0, color=GREY, linewidth=0.8)
        axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(lambda x, _: f"{abs(x):g}")
        _name_bars(axes, results, rows, "tasks")

    if not results.has_only_verdicts:
        words = "{} scores higher"
    else:
        words = "{} solves it with more seeds" if results.has_several_seeds else "only {} solves it"
    legend = [
        Key(f"tasks lost: {words.format('the baseline')}", BAD, "s"),
        Key(f"tasks gained: {words.format('this row')}", GOOD, "s"),
    ]
    return _draw_bars([panel] if any(row.gained or row.lost for row in rows) else [], legend, results, rows)


def failures(results: Results) -> Chart | None:
    rows = [row for row in results.featured if row.statuses]
    shares = list(map(causes, rows))
    all_causes = distinct(cause for share in shares for cause in share)
    legend = [
        Key(cause, _CAUSES.get(cause, GREY), "s") for cause in distinct([*_CAUSES, *all_causes]) if cause in all_causes
    ]

    def panel(axes: Axes) -> None:
        left = [0.0] * len(rows)
        for key in legend:
            widths = [share.get(key.label, 0) for share in shares]
            axes.barh(range(len(rows)), widths, 0.66, left=left, color=key.colour)
            left = [start + width for start, width in zip(left, widths, strict=True)]
        axes.set_xlim(0, 1)
        axes.xaxis.set_major_formatter(percent)
        _name_bars(axes, results, rows, "share of rollouts")

    return _draw_bars([panel] if all_causes else [], legend, results, rows)


def _draw_bars(panels: Sequence[Panel], legend: Sequence[Key], results: Results, rows: Sequence[Row]) -> Chart | None:
    lines = max((len(_phone_label(results, row)) for row in rows), default=1)
    return draw(panels, legend, height=0.7 + (0.1 + 0.16 * lines) * len(rows), width=TWO_THIRDS)


def _phone_label(results: Results, row: Row) -> list[str]:
    return textwrap.wrap(tidy(results.label(row)), 22)


def _name_bars(axes: Axes, results: Results, rows: Sequence[Row], x_label: str) -> None:
    labels = ["\n".join(_phone_label(results, row)) if is_narrow(axes) else tidy(results.label(row)) for row in rows]
    axes.set_yticks(range(len(rows)), labels)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x")
    name(axes, "", x_label)


def landings(results: Results, tallies: Tallies) -> Chart | None:
    rows = sorted((row for row in results.base if tallies[row.key].landings), key=lambda row: row.arm != "policy")
    featured = {row.key for row in results.featured}
    rows = ([row for row in rows if row.key in featured] or rows)[:MOST_PANELS]
    panels = [partial(_landing, results.label(row), tallies[row.key], row) for row in rows]
    outcomes = [Key("the rollout succeeds", GOOD, "s"), Key("it fails", "#c5cbd6", "s")]
    return draw(panels, outcomes if results.has_verdicts else [], height=1.9)


def _landing(title: str, tally: Tally, row: Row, axes: Axes) -> None:
    length = max(tally.length or row.decoding.get("length") or 0, *(position + 1 for position, _ in tally.landings))
    width = math.ceil(length / 64)
    binned: Counter[tuple[int, bool]] = Counter()
    for (position, success), count in tally.landings.items():
        binned[position // width, success] += count
    bins = range(math.ceil(length / width))
    edges = [index * width - 0.5 for index in range(len(bins) + 1)]
    for outcomes, shade in (((True, False), "#c5cbd6" if row.has_verdict else colour(0)), ((True,), GOOD)):
        shares = [sum(binned[index, outcome] for outcome in outcomes) / binned.total() for index in bins]
        axes.stairs(shares, edges, fill=True, color=shade)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(percent)
    name(axes, title, "position", "anchors")

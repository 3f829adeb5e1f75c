"""The figures of an evaluation: compute, sweeps, overlap, failures, where anchors land, and the probes."""

import math
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from operator import attrgetter
from typing import Any

from matplotlib import colormaps, colors, ticker
from matplotlib.axes import Axes

from anchordlm.evaluation.arm import BASELINE
from anchordlm.evaluation.results import Interval, RateEstimate, Row
from anchordlm.report import drawing
from anchordlm.report.drawing import BAD, GOOD, GREY, Chart, LegendKey, Lines, Series, draw, draw_lines, label_text
from anchordlm.report.formatting import distinct, joined
from anchordlm.report.rollouts import RolloutIndex, RowIndex
from anchordlm.report.view import AS_IT_IS, Probe, ResultsView, RewardMap, repeats_a_measure

Measure = Callable[[Row], tuple[float | None, Interval | None]]  # gives a row's value, and its interval
_MOST_LABELS = 24  # on an axis of a reward map
MOST_PANELS = 12
_COSTS = {
    "forward_passes": "forward passes",
    "tries": "tries",
    "flops": "FLOPs a rollout",
    "seconds": "seconds a rollout",
}
_SCORE = attrgetter("score", "score_interval")
_CAUSE_COLOURS = {
    "wrong answer": "#5b8def",
    "exception": "#f2a541",
    "syntax error": "#d9606a",
    "constraint broken": "#9b7ede",
    "timeout": "#3bb3a6",
    "out of memory": "#b0662b",
}


def _backbone_key(view: ResultsView, backbone: str) -> LegendKey:
    """Return a backbone's legend key, which has the same colour in every figure."""
    return LegendKey(backbone, drawing.colour(view.backbones.index(backbone)))


def _arm_label(view: ResultsView, row: Row) -> str:
    return joined([row.arm, view.names(row)["policy"]])


def _arm_key(view: ResultsView, row: Row) -> LegendKey:
    """Return an arm's legend key. The baseline is grey, and the policies take the first colours."""
    label, policies_first = _arm_label(view, row), sorted(view.rows, key=lambda each: not each.arm_class.is_policy)
    index = distinct([BASELINE, *(_arm_label(view, other) for other in policies_first)]).index(label)
    return LegendKey(label, drawing.colour(index - 1) if index else GREY, drawing.marker(index))


def compute(view: ResultsView) -> Chart | None:
    """Plot the score against each cost. With several backbones, colour tells them apart, and shape the arms."""
    if len(view.rows) <= 1:
        return None
    several = len(view.backbones) > 1
    rows = view.unswept_rows
    if several:
        rows = [row for row in rows if row.arm_class.is_policy or row.arm_class.only_changes_decoding]
    panels = []
    for env in view.main_envs:
        on_env = [row for row in rows if row.env == env and not view.is_draft(row)]
        drafts = distinct(row.score for row in rows if row.env == env and view.is_draft(row))
        levels = [drawing.Guide(AS_IT_IS, score) for score in drafts]  # they cost nothing, which no log scale shows
        for cost, label in _COSTS.items():
            if series := [_cost_series(view, row, cost) for row in on_env if getattr(row, cost)]:
                title, first, x_label = _title(view, "", env), on_env[0], f"{label} (log scale)"
                panels.append(Lines(title, x_label, first.metric, series, first.has_verdict, log_x=True, levels=levels))
    legend = distinct(_arm_key(view, row) for row in rows if not view.is_draft(row))
    if several:
        backbones = distinct(_backbone_key(view, row.backbone) for row in rows)
        legend = [*backbones, *(replace(key, colour=GREY) for key in legend)]
    return draw(panels, legend, height=3.1)


def _cost_series(view: ResultsView, row: Row, cost: str) -> Series:
    """Return a row's point, joined to the points of its sweep of steps."""
    names = attrgetter("backbone", "env", "arm", "policy")
    stepped = [other for other in view.rows if set(other.sweep) == {"steps"} and names(other) == names(row)]
    line = sorted((point for point in (row, *stepped) if getattr(point, cost)), key=attrgetter(cost))
    key = _arm_key(view, row)
    if len(view.backbones) > 1:
        key = replace(key, colour=_backbone_key(view, row.backbone).colour)
    costs, scores = [getattr(point, cost) for point in line], [point.score for point in line]
    return Series(key, costs, scores, [point.score_interval for point in line], is_line=len(line) > 1)


def sweeps(view: ResultsView) -> Iterator[tuple[str, Chart | None]]:
    """Yield a title and a figure for each env and arm, all on one scale. With one backbone, the arms share a figure."""
    several = len(view.backbones) > 1

    def group(row: Row) -> str:
        arm = f"With {view.baseline_of(row)}" if row.arm_class.is_baseline else f"With the arm {_arm_label(view, row)}"
        return joined([view.names(row)["env"], arm if several else ""])

    def key(row: Row) -> LegendKey:
        return _backbone_key(view, row.backbone) if several else _arm_key(view, row)

    def panel(title: str, swept: str, rows: Sequence[Row]) -> Lines:
        baselines = {row.backbone: view.unswept_baseline(row) for row in rows}
        levels = [drawing.Guide("baseline", row.score, key(row).colour) for row in baselines.values() if row]
        lines = _sweep_panel(title, swept, rows[0].metric, rows, key, _SCORE, rows[0].has_verdict)
        return replace(lines, levels=levels)

    figures = {}
    for title in distinct(group(row) for row in view.rows if row.sweep):
        rows = [row for row in view.swept_rows if group(row) == title]
        panels = [
            panel(rest, swept, slice_rows)
            for swept in distinct(swept for row in rows for swept in row.sweep)
            for rest, slice_rows in slices_of_grid(rows, swept).items()
        ]
        figures[title] = sorted(panels, key=lambda each: bool(each.title))[:MOST_PANELS]
    every_panel = [each for panels in figures.values() for each in panels]
    for title, panels in figures.items():
        yield title, draw_lines(drawing.on_one_scale(panels, every_panel))


def env_sweeps(view: ResultsView) -> Iterator[tuple[str, Chart | None]]:
    """Yield a title and a figure for each swept env, with a panel for each measure, and for success if it differs."""

    def key(row: Row) -> LegendKey:
        arm = _arm_key(view, row)
        if len(view.backbones) == 1:
            return arm
        label = joined([row.backbone, "" if row.arm_class.is_baseline else arm.label])
        return LegendKey(label, _backbone_key(view, row.backbone).colour, arm.marker)

    def measure(name: str, row: Row) -> tuple[float | None, Interval | None]:
        estimate = row.measures.get(name, RateEstimate())
        return estimate.rate, estimate.interval

    for (env, option), rows in view.env_sweeps.items():
        shown = [row for row in rows if row.arm_class.is_main]
        lines: dict[str, Measure] = {name: partial(measure, name) for row in shown for name in row.measures}
        if not all(repeats_a_measure(row, row.success_rate) for row in shown):
            lines = {shown[0].metric: _SCORE, **lines}
        panels = [
            _sweep_panel(title, option, "", shown, key, line, rows[0].has_verdict) for title, line in lines.items()
        ]
        yield env, draw_lines(drawing.on_one_scale(panels, panels))


def overlap(view: ResultsView) -> Chart | None:
    """Plot the tasks that each row gains and loses against its baseline."""
    rows = [row for row in view.featured_rows if row.baseline and row.gained is not None]

    def panel(axes: Axes) -> None:
        lost, gained = [len(row.lost or ()) for row in rows], [len(row.gained or ()) for row in rows]
        for counts, sign, shade in ((lost, -1, BAD), (gained, 1, GOOD)):
            bars = axes.barh(range(len(rows)), [sign * count for count in counts], 0.66, color=shade)
            axes.bar_label(bars, [str(count or "") for count in counts], padding=4)
        margin = (0.25 if drawing.is_narrow(axes) else 0.08) * (max(lost) + max(gained)) + 1
        axes.set_xlim(-max(lost) - margin, max(gained) + margin)
        axes.axvline(0, color=GREY, linewidth=0.8)
        axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(lambda x, _: f"{abs(x):g}")

    if not view.has_only_verdicts:
        words = "{} scores higher"
    else:
        words = "{} solves it with more seeds" if view.has_several_seeds else "only {} solves it"
    legend = [
        LegendKey(f"tasks lost: {words.format('the baseline')}", BAD, "s"),
        LegendKey(f"tasks gained: {words.format('this row')}", GOOD, "s"),
    ]
    return _draw_bars(panel, "tasks", legend, view, rows) if any(row.gained or row.lost for row in rows) else None


def failures(view: ResultsView) -> Chart | None:
    """Plot the share of each row's rollouts that fail for each cause."""
    rows = [row for row in view.featured_rows if row.statuses]
    shares = [row.failure_shares for row in rows]
    all_causes = distinct(cause for share in shares for cause in share)
    legend = [
        LegendKey(cause, _CAUSE_COLOURS.get(cause, GREY), "s")
        for cause in distinct([*_CAUSE_COLOURS, *all_causes])
        if cause in all_causes
    ]

    def panel(axes: Axes) -> None:
        left = [0.0] * len(rows)
        for key in legend:
            widths = [share.get(key.label, 0) for share in shares]
            axes.barh(range(len(rows)), widths, 0.66, left=left, color=key.colour)
            left = [start + width for start, width in zip(left, widths, strict=True)]
        axes.set_xlim(0, 1)
        axes.xaxis.set_major_formatter(drawing.percent_tick)

    return _draw_bars(panel, "share of rollouts", legend, view, rows) if all_causes else None


def _draw_bars(
    bars: drawing.Panel, x_label: str, legend: Sequence[LegendKey], view: ResultsView, rows: Sequence[Row]
) -> Chart | None:
    """Draw a panel that has a bar for each row, and name the bars."""
    labels = [label_text(view.label(row)) for row in rows]
    wrapped = [textwrap.wrap(label, 22) for label in labels]  # for a phone

    def panel(axes: Axes) -> None:
        bars(axes)
        axes.set_yticks(range(len(rows)), list(map("\n".join, wrapped)) if drawing.is_narrow(axes) else labels)
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.tick_params(axis="y", length=0)
        axes.spines["left"].set_visible(False)
        axes.grid(axis="x")
        drawing.label_axes(axes, "", x_label)

    height = 0.7 + (0.1 + 0.16 * max(map(len, wrapped))) * len(rows)
    return draw([panel], legend, height, drawing.TWO_THIRDS)


def landings(view: ResultsView, index: RolloutIndex) -> Chart | None:
    """Plot where on the canvas each row's anchors begin."""
    rows = [row for row in view.unswept_rows if index[row.key].landings]
    rows.sort(key=lambda row: not row.arm_class.is_policy)
    featured = {row.key for row in view.featured_rows}
    rows = ([row for row in rows if row.key in featured] or rows)[:MOST_PANELS]
    panels = [partial(_landing_panel, view.label(row), index[row.key], row) for row in rows]
    outcomes = [LegendKey("the rollout succeeds", GOOD, "s"), LegendKey("it fails", "#c5cbd6", "s")]
    return draw(panels, outcomes if view.has_verdicts else [], height=1.9)


def _landing_panel(title: str, row_index: RowIndex, row: Row, axes: Axes) -> None:
    last, _ = max(row_index.landings)
    length = max(row_index.length or row.decoding.get("length") or 0, last + 1)
    width = math.ceil(length / 64)
    binned: Counter[tuple[int, bool]] = Counter()
    for (position, success), count in row_index.landings.items():
        binned[position // width, success] += count
    bins = range(math.ceil(length / width))
    edges = [index * width - 0.5 for index in range(len(bins) + 1)]
    for outcomes, shade in (((True, False), "#c5cbd6" if row.has_verdict else drawing.colour(0)), ((True,), GOOD)):
        shares = [sum(binned[n, outcome] for outcome in outcomes) / binned.total() for n in bins]
        axes.stairs(shares, edges, fill=True, color=shade)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(drawing.percent_tick)
    drawing.label_axes(axes, title, "position", "anchors")


def ar_ness(view: ResultsView) -> Chart | None:
    """Plot AR-ness against k, and against any swept temperature."""

    def key(row: Row) -> LegendKey:
        return _backbone_key(view, row.backbone)

    def by_k(row: Row, scope: str) -> Series:
        scores = row.ar_ness.get(scope) or {}
        return Series(key(row), list(map(int, scores)), list(scores.values()))

    def at_one(scope: str, row: Row) -> tuple[float | None, None]:
        return (row.ar_ness.get(scope) or {}).get("1"), None

    panels = []
    for env in view.envs:
        rows = [row for row in view.rows if row.env == env and row.arm_class.is_baseline and row.ar_ness]
        by_temperature = slices_of_grid(rows, "temperature").get("", [])
        for scope in ("local", "global"):
            series = [by_k(row, scope) for row in rows if not row.setting]
            panels.append(Lines(_title(view, f"{scope.title()}@k", env), "k", "", series, is_share=True))
        for scope in ("local", "global"):
            title = _title(view, f"{scope.title()}@1", env)
            panels.append(_sweep_panel(title, "temperature", "", by_temperature, key, partial(at_one, scope)))
    return draw_lines(panels)


def sink(view: ResultsView) -> Chart | None:
    """Plot the first step's confidence and entropy at each position."""
    panels = []
    for env, (field, unit) in product(view.envs, (("confidence", "probability"), ("entropy", "nats"))):
        curves = [(probe.backbone, getattr(probe.sink, field)) for probe in view.probes if probe.env == env]
        series = [Series(_backbone_key(view, backbone), range(len(values)), values) for backbone, values in curves]
        panels.append(Lines(_title(view, field.title(), env), "position", unit, series))
    return draw_lines(panels)


def flow(view: ResultsView) -> Chart | None:
    """Plot how far an anchor moves the first step's predictions."""
    series: dict[str, list[Series]] = {env: [] for env in view.envs}
    for probe in view.probes:
        shifts = dict(zip(probe.flow.offsets, probe.flow.shift, strict=False))
        offsets = sorted({*shifts, 0}) if shifts else []  # the line breaks at the anchor itself
        key = LegendKey(joined([probe.backbone, probe.flow.source]), _backbone_key(view, probe.backbone).colour)
        series[probe.env].append(Series(key, offsets, [shifts.get(offset) for offset in offsets]))
    x_label = "tokens from the anchor"
    return draw_lines([Lines(_title(view, "", env), x_label, "total variation", series[env]) for env in series])


def reward_maps(view: ResultsView) -> Chart | None:
    """Plot one task's reward with each span pinned at each position."""
    probes = [probe for probe in view.probes if _rewards(probe.reward_map)][:MOST_PANELS]
    spans = max((len(probe.reward_map.spans) for probe in probes), default=0)
    panels = [partial(_heat_map, probe) for probe in probes]
    return draw(panels, height=1.3 + 0.2 * min(max(spans, 5), _MOST_LABELS), width=drawing.HALF)


def _heat_map(probe: Probe, axes: Axes) -> None:
    reward_map = probe.reward_map
    title, rewards = joined([probe.backbone, reward_map.task_id]), _rewards(reward_map)
    centre = sum(rewards) / len(rewards) if reward_map.baseline is None else reward_map.baseline
    reach = max(abs(reward - centre) for reward in rewards) or 1
    image = axes.imshow(
        [[math.nan if reward is None else reward for reward in row] for row in reward_map.rewards],
        cmap=colormaps["RdBu"].with_extremes(bad="#c5cbd6"),
        norm=colors.Normalize(centre - 1.15 * reach, centre + 1.15 * reach),
        aspect="auto",
        interpolation="none",
    )
    label = "reward" if reward_map.baseline is None else f"reward ({reward_map.baseline:.2g} unanchored)"
    scale = axes.figure.colorbar(image, label=label)
    scale.outline.set_visible(False)
    if min(rewards) < max(rewards):
        scale.ax.set_ylim(min(centre, *rewards), max(centre, *rewards))
    positions, characters = (5, 9) if drawing.is_narrow(axes) else (12, 20)
    axes.set_xticks(*_thinned([str(position) for position in reward_map.positions], positions))
    axes.set_yticks(*_thinned([f'"{label_text(text, characters)}"' for text in reward_map.spans], _MOST_LABELS))
    drawing.label_axes(axes, "", "position")
    axes.set_title(textwrap.fill(label_text(title, 44), 22 if drawing.is_narrow(axes) else 44))


def _thinned(labels: Sequence[str], most: int) -> tuple[range, Sequence[str]]:
    """Return the ticks and the labels of at most `most` evenly spaced labels."""
    stride = math.ceil(len(labels) / most) or 1
    return range(0, len(labels), stride), labels[::stride]


def _rewards(reward_map: RewardMap) -> list[float]:
    return [reward for row in reward_map.rewards for reward in row if reward is not None]


def _title(view: ResultsView, title: str, env: str) -> str:
    return joined([title, env if len(view.envs) > 1 else ""])


def slices_of_grid(rows: Sequence[Row], swept: str) -> dict[str, list[Row]]:
    """Group the rows that vary `swept` by what else their settings change. The group with no other change is first."""
    by_rest = defaultdict(list)
    for row in rows:
        by_rest[", ".join(f"{key}={value}" for key, value in row.sweep.items() if key != swept)].append(row)
    return {
        rest: by_rest[rest]
        for rest in sorted(by_rest, key=bool)
        if any(swept in row.sweep for row in by_rest[rest]) and len({row.setting for row in by_rest[rest]}) > 1
    }


def _sweep_panel(
    title: str,
    swept: str,
    y_label: str,
    rows: Iterable[Row],
    key: Callable[[Row], LegendKey],
    measure: Measure,
    is_share: bool = True,
) -> Lines:
    """Plot a measure against a swept value. Values are evenly spaced, since they may be names."""
    points = defaultdict(list)
    for row in rows:
        points[key(row)].append((_swept_value(row, swept), row))
    # In an env's sweep a single point is drawn too, since a backbone may hold only the shortest context.
    lines = {each: line for each, line in points.items() if len(line) > 1 or _sweeps_env(line[0][1], swept)}
    values = sorted((value for line in lines.values() for value, _ in line), key=_sort_key)
    ticks = distinct(map(_tick, values))
    ordered = not any(isinstance(value, str) for value in values)
    series = []
    for index, (each, line) in enumerate(lines.items()):
        line.sort(key=lambda point: _sort_key(point[0]))
        shift = (index - (len(lines) - 1) / 2) * (0.2 if ordered else 0.5) / len(lines)  # keeps the lines apart
        measured = [measure(row) for _, row in line]
        x = [ticks.index(_tick(value)) + shift for value, _ in line]
        series.append(Series(each, x, [y for y, _ in measured], [bounds for _, bounds in measured], ordered))
    drawn = (row for line in lines.values() for _, row in line)
    own = {_tick(row.decoding.get(swept)) for row in drawn if swept not in row.sweep and not _sweeps_env(row, swept)}
    recipe_tick = own.pop() if len(own) == 1 else None  # backbones may each have their own
    return Lines(title, swept, y_label, series, is_share=is_share, ticks=ticks, recipe_tick=recipe_tick)


def _sweeps_env(row: Row, swept: str) -> bool:
    return row.env_sweep is not None and row.env_sweep.option == swept


def _swept_value(row: Row, swept: str) -> Any:
    if row.env_sweep and row.env_sweep.option == swept:
        return row.env_sweep.value
    return row.sweep.get(swept, row.decoding.get(swept))


def _sort_key(value: Any) -> tuple[int, Any]:
    """Order numbers before names, and those before None."""
    if isinstance(value, int | float):
        return 0, value
    return 2 if value is None else 1, str(value)


def _tick(value: Any) -> str:
    if value is None:
        return "unset"
    return f"{value:g}" if isinstance(value, float) else str(value)

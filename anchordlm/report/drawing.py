"""Draw a figure's panels with matplotlib, each as an SVG of its own, so that the page can lay them out to its width.

Text stays text, so that the browser draws it and nothing in it is read as maths. themes.css recolours the greys here.
"""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.markers import MarkerStyle
from matplotlib.transforms import Affine2D

from anchordlm.evaluation.results import Interval
from anchordlm.report.formatting import clip, joined, one_line

_COLOURS = [
    "#3572f0",
    "#e8710a",
    "#0d9488",
    "#c026d3",
    "#ca9a04",
    "#dc2626",
    "#0ea5e9",
    "#65a30d",
    "#8b5cf6",
    "#b0662b",
]
INK, GREY, GOOD, BAD = "#1c2433", "#7b8494", "#15966b", "#d9484f"
_MARKERS = "oDs^vPX<>ph"
THIRD, HALF, TWO_THIRDS = 3.7, 5.6, 7.6  # of the page's width, in inches; a phone holds a third
_LEAST_SHARE_SPAN = 0.1  # of an axis of percentages
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "text.color": INK,
    "figure.facecolor": "none",
    "axes.facecolor": "none",
    "axes.titlesize": 9.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.labelcolor": "#566073",
    "axes.edgecolor": "#c5cbd6",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e9ecf1",
    "xtick.color": "#c5cbd6",
    "ytick.color": "#c5cbd6",
    "xtick.labelcolor": "#566073",
    "ytick.labelcolor": "#566073",
    "legend.frameon": False,
    "figure.constrained_layout.h_pad": 0.07,
}

Panel = Callable[[Axes], None]


@dataclass(frozen=True)
class LegendKey:
    label: str
    colour: str
    marker: str = "o"

    @property
    def outline(self) -> str:
        """The marker as the points of an SVG polygon, about 10 wide and centred on 0."""
        marker = MarkerStyle(self.marker)
        corners: Any = marker.get_path().to_polygons(marker.get_transform() + Affine2D().scale(9, -9))[0]
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in corners)


@dataclass(frozen=True)
class Plot:
    """A drawn panel."""

    name: str  # for screen readers, and for the file that it is saved as
    svg: str
    phone_svg: str  # empty unless `svg` is too wide for a phone


@dataclass(frozen=True)
class Chart:
    """A figure: its panels, under one legend."""

    plots: list[Plot]
    legend: list[LegendKey]


@dataclass(frozen=True)
class Series:
    key: LegendKey
    x: Sequence[float]
    y: Sequence[float | None]
    intervals: Sequence[Interval | None] = ()
    is_line: bool = True  # otherwise only its points are drawn


@dataclass(frozen=True)
class Guide:
    """A straight line through a whole panel, at one value of an axis."""

    label: str
    at: float
    colour: str = GREY


@dataclass(frozen=True)
class Lines:
    """A panel of lines or points."""

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    is_share: bool = False
    log_x: bool = False
    ticks: Sequence[str] = ()  # names for x = 0, 1, ...
    recipe_tick: str | None = None  # the tick of the recipe's own value
    levels: Sequence[Guide] = ()  # dashed, across the panel, to compare its series with
    events: Sequence[Guide] = ()  # dotted, up the panel, at the steps where something changed
    x_includes: float | None = None  # a value that the axis must reach
    y_includes: Sequence[float] = ()

    def __call__(self, axes: Axes) -> None:
        for series in self.series:
            axes.plot(
                series.x,
                [math.nan if y is None else y for y in series.y],
                color=series.key.colour,
                marker=series.key.marker if len(series.x) <= 12 or not series.is_line else "",
                markersize=5.5 if series.is_line else 7,
                markeredgecolor="white",
                markeredgewidth=0.6,
                linewidth=1.6 if series.is_line else 0,
            )
            if bars := [(x, *bounds) for x, bounds in zip(series.x, series.intervals, strict=False) if bounds]:
                axes.vlines(*zip(*bars, strict=True), color=series.key.colour, linewidth=1, alpha=0.5)
        for level in self.levels:
            axes.axhline(level.at, color=level.colour, linewidth=1, linestyle="--", zorder=1)
        for event in self.events:
            axes.axvline(event.at, color=event.colour, linewidth=1.2, linestyle=":", zorder=1)
        self._label_levels_and_events(axes)
        axes.update_datalim([(1, y) for y in self.y_includes], updatex=False)
        if self.x_includes is not None:
            axes.update_datalim([(self.x_includes, 0)], updatey=False)
        axes.autoscale()
        label_axes(axes, self.title, self.x_label, self.y_label)
        axes.grid(axis="y")
        axes.yaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
        if self.is_share:
            self._set_share_axis(axes)
        self._set_x_axis(axes)

    def _label_levels_and_events(self, axes: Axes) -> None:
        """Name the dashed and dotted lines below the panel, where the words cover no data."""
        styles = {self.levels[0].label: "--"} if self.levels else {}
        if self.events:
            steps = ", ".join(f"{x:g}" for x in sorted({event.at for event in self.events}))
            styles[label_text(f"{self.events[0].label}, step {steps}", 48)] = ":"
        if styles:
            samples = [axes.plot([], color=GREY, linewidth=1, linestyle=dashes)[0] for dashes in styles.values()]
            axes.figure.legend(samples, list(styles), fontsize=8.5, loc="outside lower right", borderpad=0)

    def _set_share_axis(self, axes: Axes) -> None:
        """Keep the axis between 0 and 100%, and wide enough that a flat line looks flat."""
        heights = [*self.heights, *self.y_includes]
        low, high = min(heights, default=0), max(heights, default=1)
        span = max(high - low, _LEAST_SHARE_SPAN)
        low = max(0, min((low + high - span) / 2, 1 - span))
        axes.set_ylim(low - 0.05 * span, low + 1.05 * span)
        axes.yaxis.set_major_formatter(percent_tick)

    def _set_x_axis(self, axes: Axes) -> None:
        if self.log_x:
            axes.set_xscale("log")
            low, high = axes.get_xlim()
            axes.set_xlim(low / 1.4, high * 1.4)
            axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5) if high < 40 * low else (1,)))
            axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}" if x < 1e4 else ticker.EngFormatter(sep="")(x))
            axes.minorticks_off()
        elif self.ticks:
            crowded = len(self.ticks) * max(map(len, self.ticks)) > 36
            slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if crowded else {}
            labels = [label_text(tick, 24) + ("\n(recipe)" if tick == self.recipe_tick else "") for tick in self.ticks]
            axes.set_xticks(range(len(self.ticks)), labels, **slant)
            axes.set_xlim(-0.5, len(self.ticks) - 0.5)
        else:
            axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))

    @property
    def heights(self) -> list[float]:
        """Every y value in the panel."""
        points = [y for series in self.series for y in series.y]
        bounds = [bound for series in self.series for interval in series.intervals for bound in interval or ()]
        levels = [level.at for level in self.levels]
        return [y for y in (*points, *bounds, *levels) if y is not None and math.isfinite(y)]


def on_one_scale(panels: Sequence[Lines], among: Sequence[Lines]) -> list[Lines]:
    """Give each panel the y range of all the panels in `among` that have its unit."""

    def extremes(is_share: bool) -> list[float]:
        heights = sorted(y for panel in among if panel.is_share == is_share for y in panel.heights)
        return heights[:1] + heights[-1:]

    return [replace(panel, y_includes=extremes(panel.is_share)) for panel in panels]


def colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def marker(index: int) -> str:
    return _MARKERS[index % len(_MARKERS)]


def percent_tick(share: float, _: object) -> str:
    return f"{round(100 * share, 6):g}%"


def label_text(text: str, most: int = 60) -> str:
    return clip(one_line(text), most)


def is_narrow(axes: Axes) -> bool:
    return axes.figure.bbox.width <= THIRD * axes.figure.dpi


def label_axes(axes: Axes, title: str, x_label: str, y_label: str = "") -> None:
    axes.set_title(textwrap.fill(label_text(title, 80), 32 if is_narrow(axes) else 44))
    axes.set(xlabel=label_text(x_label, 40), ylabel=label_text(y_label, 40))


def draw_lines(panels: Sequence[Lines], height: float = 2.7) -> Chart | None:
    """Draw the panels that have something to show, under one legend."""
    shown = [panel for panel in panels if any(y is not None for series in panel.series for y in series.y)]
    keys = dict.fromkeys(series.key for panel in shown for series in panel.series if series.key.label and series.y)
    return draw(shown, list(keys), height)


def draw(
    panels: Sequence[Panel], legend: Sequence[LegendKey] = (), height: float = 2.7, width: float = THIRD
) -> Chart | None:
    """Draw the panels, or return None if there are none. The sizes are those of one panel, in inches."""
    plots = []
    for panel in panels:
        words, svg = _render(panel, width, height, f"{width} wide")
        plots.append(Plot(words, svg, _render(panel, THIRD, height, "phone")[1] if width > THIRD else ""))
    return Chart(plots, [replace(key, label=label_text(key.label)) for key in legend]) if plots else None


def _render(panel: Panel, width: float, height: float, salt: str) -> tuple[str, str]:
    """Return a panel's name and its SVG element.

    The salt gives the same ids on every build. SVGs that are shown and hidden apart must not share an id.
    """
    text = io.StringIO()
    with style.context(["default", _STYLE, {"svg.hashsalt": salt}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((width, height), layout="constrained")
        axes = figure.add_subplot()
        panel(axes)
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    words = joined([axes.get_title("left").replace("\n", " "), axes.get_ylabel(), axes.get_xlabel()])
    svg = text.getvalue()
    return words, re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])  # every figure has the same ids

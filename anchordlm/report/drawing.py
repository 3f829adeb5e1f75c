"""Panels -> one figure as SVG. Text stays text, so that the browser draws it and nothing in it is read as maths."""

import io
import math
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from anchordlm.report.records import Interval
from anchordlm.report.wording import clip, one_line

COLOURS = ["#2563eb", "#e8710a", "#0d9488", "#c026d3", "#ca9a04", "#dc2626", "#0ea5e9", "#65a30d", "#7c3aed", "#92400e"]
INK, GREY, GOOD, BAD = "#1c2433", "#7b8494", "#15966b", "#d9484f"
MARKERS = "oDs^vPX<>ph"
_WIDTH = 11.6  # inches, for the page's whole width
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "anchordlm",  # the same bytes on every build
    "text.parse_math": False,
    "font.size": 9,
    "text.color": INK,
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
    "figure.constrained_layout.wspace": 0.05,
    "figure.constrained_layout.hspace": 0.08,
}

Panel = Callable[[Axes], None]


@dataclass(frozen=True)
class Key:
    """An entry of a legend."""

    label: str
    colour: str
    marker: str = "o"


@dataclass(frozen=True)
class Series:
    key: Key
    x: Sequence[float]
    y: Sequence[float | None]
    intervals: Sequence[Interval | None] = ()
    joined: bool = True


@dataclass(frozen=True)
class Lines:
    """A panel of lines or points."""

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    percent: bool = False
    log_x: bool = False
    ticks: Sequence[str] = ()  # names for x = 0, 1, ...

    def __call__(self, axes: Axes) -> None:
        for series in self.series:
            axes.plot(
                series.x,
                [math.nan if y is None else y for y in series.y],
                color=series.key.colour,
                marker=series.key.marker if len(series.x) <= 12 or not series.joined else "",
                markersize=5.5 if series.joined else 7,
                markeredgecolor="white",
                markeredgewidth=0.6,
                linewidth=1.6 if series.joined else 0,
            )
            if bars := [(x, *bounds) for x, bounds in zip(series.x, series.intervals, strict=False) if bounds]:
                axes.vlines(*zip(*bars, strict=True), color=series.key.colour, linewidth=1, alpha=0.5)
        name(axes, self.title, self.x_label, self.y_label)
        axes.grid(axis="y")
        axes.yaxis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
        if self.percent:
            axes.yaxis.set_major_formatter(percent)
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
            axes.set_xticks(range(len(self.ticks)), [tidy(tick, 24) for tick in self.ticks], **slant)
            axes.set_xlim(-0.5, len(self.ticks) - 0.5)
        else:
            axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))


def colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def percent(share: float, _: object) -> str:
    return f"{round(100 * share, 6):g}%"


def tidy(text: str, most: int = 60) -> str:
    return clip(one_line(text), most)


def name(axes: Axes, title: str, x_label: str, y_label: str = "") -> None:
    axes.set_title(tidy(title))
    axes.set(xlabel=tidy(x_label), ylabel=tidy(y_label))


def draw_lines(panels: Sequence[Lines], columns: int = 3, height: float = 2.7) -> str:
    """The panels that have something to show, under one legend."""
    shown = [panel for panel in panels if any(y is not None for series in panel.series for y in series.y)]
    keys = dict.fromkeys(series.key for panel in shown for series in panel.series if series.key.label and series.y)
    return draw(shown, list(keys), columns, height)


def draw(panels: Sequence[Panel], legend: Sequence[Key] = (), columns: int = 3, height: float = 2.7) -> str:
    """An SVG element, or "" if there are no panels. `height` is that of a row of panels, in inches."""
    if not panels:
        return ""
    rows = math.ceil(len(panels) / columns)
    across = int(_WIDTH * 13 / (6 + max((len(tidy(key.label)) for key in legend), default=0)))
    text = io.StringIO()
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure((_WIDTH, rows * height + 0.24 * math.ceil(len(legend) / across)), layout="constrained")
        for index, panel in enumerate(panels, 1):
            panel(figure.add_subplot(rows, math.ceil(len(panels) / rows), index))
        if legend:
            _add_legend(figure, legend, across)
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    svg = text.getvalue()
    return re.sub(r'<g id="[^"]*"', "<g", svg[svg.index("<svg") :])  # every figure has the same ids


def _add_legend(figure: Figure, keys: Sequence[Key], across: int) -> None:
    marks = [Line2D([], [], color=key.colour, marker=key.marker, linewidth=0, markersize=7) for key in keys]
    legend = figure.legend(
        marks, ["-"] * len(keys), loc="outside upper left", ncols=across, handletextpad=0.1, columnspacing=1.2
    )
    for text, key in zip(legend.get_texts(), keys, strict=True):
        text.set_text(tidy(key.label))  # set afterwards, since a legend drops labels that begin with an underscore

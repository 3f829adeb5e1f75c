"""Figures of the probes: AR-ness, the entropy sink, an anchor's reach, and the reward map."""

import math
import textwrap
from collections.abc import Sequence
from functools import partial

from matplotlib import colormaps, colors
from matplotlib.axes import Axes

from anchordlm.report.drawing import HALF, Chart, Key, Lines, Series, draw, draw_lines, is_narrow, name, tidy
from anchordlm.report.records import Probe, RewardMap, Row, joined
from anchordlm.report.result_plots import MOST_PANELS, backbone_key
from anchordlm.report.results import Results
from anchordlm.report.sweeping import slices, sweep_panel

_SCOPES = ("local", "global")
_LABELLED = 24  # spans or positions of a reward map


def ar_ness(results: Results) -> Chart | None:
    def key(row: Row) -> Key:
        return backbone_key(results, row.backbone)

    def by_k(row: Row, scope: str) -> Series:
        scores = dict(sorted((row.ar_ness.get(scope) or {}).items()))
        return Series(key(row), list(scores), list(scores.values()))

    def at_one(scope: str, row: Row) -> tuple[float | None, None]:
        return (row.ar_ness.get(scope) or {}).get(1), None

    panels = []
    for env in results.envs:
        rows = [row for row in results.rows if row.env == env and row.arm == "none" and row.ar_ness]
        for scope in _SCOPES:
            series = [by_k(row, scope) for row in rows if not row.setting]
            panels.append(Lines(_title(results, f"{scope.title()}@k", env), "k", "", series, percent=True))
        for scope in _SCOPES:
            title, heated = _title(results, f"{scope.title()}@1", env), slices(rows, "temperature").get("", [])
            panels.append(sweep_panel(title, "temperature", "", heated, key, partial(at_one, scope)))
    return draw_lines(panels)


def sink(results: Results) -> Chart | None:
    def series(probe: Probe, field: str) -> Series:
        values = getattr(probe.sink, field)
        return Series(backbone_key(results, probe.backbone), range(len(values)), values)

    panels = [
        Lines(_title(results, title, env), "position", unit, [series(probe, field) for probe in _of(results, env)])
        for env in results.envs
        for field, title, unit in (("confidence", "Confidence", "probability"), ("entropy", "Entropy", "nats"))
    ]
    return draw_lines(panels)


def flow(results: Results) -> Chart | None:
    def series(probe: Probe) -> Series:
        shifts = dict(zip(probe.flow.offsets, probe.flow.shift, strict=False))
        offsets = sorted({*shifts, 0}) if shifts else []  # the line breaks at the anchor itself
        key = Key(joined([probe.backbone, probe.flow.source]), backbone_key(results, probe.backbone).colour)
        return Series(key, offsets, [shifts.get(offset) for offset in offsets])

    return draw_lines(
        [
            Lines(_title(results, "", env), "tokens from the anchor", "total variation", list(map(series, probes)))
            for env in results.envs
            if (probes := _of(results, env))
        ]
    )


def reward_maps(results: Results) -> Chart | None:
    probes = [probe for probe in results.probes if _rewards(probe.reward_map)][:MOST_PANELS]
    spans = max((len(probe.reward_map.spans) for probe in probes), default=0)
    panels = [partial(_heat, joined([probe.backbone, probe.reward_map.task_id]), probe.reward_map) for probe in probes]
    return draw(panels, height=1.3 + 0.2 * min(max(spans, 5), _LABELLED), width=HALF)


def _heat(title: str, reward_map: RewardMap, axes: Axes) -> None:
    rewards = _rewards(reward_map)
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
    positions, characters = (5, 9) if is_narrow(axes) else (12, 20)
    axes.set_xticks(*_thinned([str(position) for position in reward_map.positions], positions))
    axes.set_yticks(*_thinned([f'"{tidy(text, characters)}"' for text in reward_map.spans], _LABELLED))
    name(axes, "", "position")
    axes.set_title(textwrap.fill(tidy(title, 44), 22 if is_narrow(axes) else 44))


def _thinned(labels: Sequence[str], most: int) -> tuple[range, Sequence[str]]:
    stride = math.ceil(len(labels) / most) or 1
    return range(0, len(labels), stride), labels[::stride]


def _rewards(reward_map: RewardMap) -> list[float]:
    return [reward for row in reward_map.rewards for reward in row if reward is not None]


def _of(results: Results, env: str) -> list[Probe]:
    return [probe for probe in results.probes if probe.env == env]


def _title(results: Results, title: str, env: str) -> str:
    return joined([title, env if len(results.envs) > 1 else ""])

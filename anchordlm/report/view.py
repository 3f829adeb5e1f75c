"""How the page, the terminal and the model card show `Results`: which rows go where, and under what names."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import yaml

from anchordlm.evaluation.arm import BASELINE, POLICY
from anchordlm.evaluation.results import Pair, Results, RewardEstimate, Row, RowKey, Stored, is_significant, row_key
from anchordlm.report.formatting import clip, distinct, joined, one_line, p_text
from anchordlm.rewards.grader import TOTAL
from anchordlm.utils.logging import visible
from anchordlm.utils.storage import RECIPE

KEPT = "keep the draft"  # the proposal of a rollout that is its draft
NO_ANCHOR, AS_IT_IS = "no anchor", "the draft as it is"  # what the baseline is, for tasks without and with drafts
_MOST_FEATURED_ROWS = 14  # more than this crowd a figure
_LONGEST_NAME = 32  # characters
_PATH = re.compile(r"[\w./~-]+")
_LONGEST_BRIEF = 60  # characters of the description of a user's own arm


class Sink(Stored):
    confidence: Sequence[float | None] = ()
    entropy: Sequence[float | None] = ()


class Flow(Stored):
    offsets: Sequence[int] = ()
    shift: Sequence[float | None] = ()
    source: str = ""


class RewardMap(Stored):
    task_id: str = ""
    spans: Sequence[str] = ()
    positions: Sequence[int] = ()
    rewards: Sequence[list[float | None]] = ()
    baseline: float | None = None


class Probe(Stored):
    """An entry of probes.json."""

    backbone: str
    env: str = ""
    sink: Sink = Sink()
    flow: Flow = Flow()
    reward_map: RewardMap = RewardMap()


class ResultsView(Results):
    """Results that are ready to show: control characters are escaped, and paths are shortened. Never save one."""

    probes: Sequence[Probe] = ()
    draft_rows: frozenset[RowKey] = frozenset()  # the rows whose rollouts keep or revise a draft
    keeps_overlap: bool = False  # whether the recipe keeps held-out tasks that were trained on

    @classmethod
    def of(cls, results: Results, probes: Sequence[Any] | None = None, rollouts: Path | None = None) -> Self:
        """Prepare results for showing.

        Only their file of `rollouts` tells which rows start from a draft. The recipe is read from beside it.
        """
        view = cls._validated(_printable(results.as_dict() | {"probes": probes}))
        view.draft_rows = _draft_rows(rollouts) if rollouts and rollouts.exists() else frozenset()
        view.keeps_overlap = bool(rollouts and _keeps_overlap(rollouts.with_name(RECIPE)))
        names = [
            *((entry, "backbone") for entry in (*view.rows, *view.probes, *view.unjudged)),
            *((pair, side) for pair in view.pairs for side in ("first", "second")),
            *((entry, "policy") for entry in (*view.rows, *view.pairs, *view.unjudged)),
        ]
        names = [(entry, field) for entry, field in names if getattr(entry, field)]
        short = short_names(getattr(entry, field) for entry, field in names)
        for entry, field in names:
            setattr(entry, field, one_line(short[getattr(entry, field)]))
        return view

    def is_draft(self, row: Row) -> bool:
        """Whether a row is the tasks' own drafts, as they are."""
        return row.arm_class.is_baseline and row.key in self.draft_rows

    def revises(self, row: Row) -> bool:
        """Whether a row revises drafts. Its anchors are then the spans that stayed, which no one wrote or placed."""
        return not row.arm_class.is_baseline and row.key in self.draft_rows

    def baseline_of(self, row: Row) -> str:
        """Say what a row's baseline is, or the row itself if it is one."""
        return AS_IT_IS if self.is_draft(row.baseline or row) else NO_ANCHOR

    def in_brief(self, row: Row) -> str:
        """Say in a few words what a row's arm is."""
        if self.is_draft(row):
            return AS_IT_IS
        if row.kind != "diffusion":
            return "a left-to-right model"
        return row.arm_class.in_brief or clip(row.description, _LONGEST_BRIEF)

    @cached_property
    def compares_only_backbones(self) -> bool:
        return len(self.backbones) > 1 and all(row.arm_class.is_baseline for row in self.rows)

    @cached_property
    def baseline_name(self) -> str:
        """What the baselines of all the rows are."""
        names = {self.baseline_of(row) for row in self.rows if row.arm_class.is_baseline}
        return " or ".join(sorted(names)) or NO_ANCHOR

    @cached_property
    def has_tries(self) -> bool:
        return any(row.tries for row in self.rows)

    def tries_text(self, row: Row) -> str:
        """Return a row's mean tries, or nothing if no row made any."""
        return f"{row.tries or 0:.1f}" if self.has_tries else ""

    @cached_property
    def only_revises(self) -> bool:
        """Whether there are drafts, and no row places anchors of its own."""
        return bool(self.draft_rows) and all(self.revises(row) for row in self.rows if row.anchored_rate)

    @cached_property
    def unswept_rows(self) -> list[Row]:
        """The rows at the recipe's own decoding, env by env."""
        return sorted((row for row in self.rows if not row.setting), key=lambda row: self.envs.index(row.env))

    @cached_property
    def swept_rows(self) -> list[Row]:
        """The rows of the decoding sweeps, each backbone's beginning with those at the recipe's own setting."""
        lines = {(row.env, row.backbone, row.arm, row.policy) for row in self.rows if row.setting}
        lines |= {(env, backbone, BASELINE, None) for env, backbone, _, _ in lines}
        rows = [row for row in self.rows if (row.env, row.backbone, row.arm, row.policy) in lines]
        return sorted(
            rows, key=lambda row: (self.envs.index(row.env), self.backbones.index(row.backbone), bool(row.setting))
        )

    @cached_property
    def featured_rows(self) -> list[Row]:
        """The rows for a figure that gives each its own bar or panel."""
        if len(self.unswept_rows) <= _MOST_FEATURED_ROWS:
            return self.unswept_rows
        return [row for row in self.unswept_rows if row.arm_class.is_main]

    @cached_property
    def policy_rows(self) -> list[Row]:
        """The policies' rows at the recipe's own decoding that have a baseline."""
        return [row for row in self.unswept_rows if row.arm_class.is_policy and row.baseline]

    @cached_property
    def env_sweeps(self) -> dict[tuple[str, str], list[Row]]:
        """The rows of each swept env at the recipe's own decoding, by the env and the swept option."""
        by_sweep = defaultdict(list)
        for row in self.unswept_rows:
            if row.env_sweep:
                by_sweep[row.env_sweep.env, row.env_sweep.option].append(row)
        return dict(by_sweep)

    @cached_property
    def paired_rows(self) -> list[tuple[Pair, Row, Row]]:
        """Each pair of backbones, with the two rows that it tests."""
        rows = {(row.backbone, row.setting, row.env, row.arm, row.policy): row for row in self.rows}
        paired = []
        for pair in self.pairs:
            first = rows.get((pair.first, pair.first_setting, pair.env, pair.arm, pair.policy))
            second = rows.get((pair.second, pair.second_setting, pair.env, pair.arm, pair.policy))
            if first and second:
                paired.append((pair, first, second))
        return paired

    @cached_property
    def _unswept_by_name(self) -> dict[tuple[str | None, ...], Row]:
        return {(row.backbone, row.env, row.arm, row.policy): row for row in self.unswept_rows}

    def unswept_baseline(self, row: Row) -> Row | None:
        """Return the row of the same backbone and env with no anchor, at the recipe's own setting."""
        return self._unswept_by_name.get((row.backbone, row.env, BASELINE, None))

    def policy_row(self, control: Row) -> Row | None:
        """Return the row of a control's own policy, at the recipe's own setting."""
        return self._unswept_by_name.get((control.backbone, control.env, POLICY, control.policy))

    @cached_property
    def backbones(self) -> list[str]:
        return distinct(entry.backbone for part in (self.rows, self.probes, self.unjudged) for entry in part)

    @cached_property
    def envs(self) -> list[str]:
        return distinct(entry.env for part in (self.rows, self.probes, self.unjudged) for entry in part)

    @cached_property
    def main_envs(self) -> list[str]:
        """The envs, with each swept env only at its first value."""
        later = {row.env for rows in self.env_sweeps.values() for row in rows if row.env != rows[0].env}
        return [env for env in self.envs if env not in later]

    @cached_property
    def swept_keys(self) -> list[str]:
        return distinct(key for row in self.rows for key in row.sweep)

    @cached_property
    def measure_names(self) -> list[str]:
        return distinct(name for row in self.rows for name in row.measures)

    @cached_property
    def reward_names(self) -> list[str]:
        """The rewards that get a column: not one that repeats the success rate, nor a total that repeats one reward."""

        def mean(row: Row, name: str) -> float:
            value = row.rewards.get(name, RewardEstimate()).mean
            return math.nan if value is None else value

        names = distinct(name for row in self.rows for name in row.rewards if name != TOTAL)
        rows = [row for row in self.rows if TOTAL in row.rewards]
        total_repeats = len(names) == 1 and all(mean(row, names[0]) == mean(row, TOTAL) for row in rows)
        if all(math.isclose(mean(row, "success"), row.score) for row in rows):
            names = [name for name in names if name != "success"]
        return [*names, TOTAL] if rows and not total_repeats else names

    @cached_property
    def has_verdicts(self) -> bool:
        return not self.rows or any(row.has_verdict for row in self.rows)

    @cached_property
    def has_only_verdicts(self) -> bool:
        return all(row.has_verdict for row in self.rows)

    @cached_property
    def has_several_policies(self) -> bool:
        return len({(row.arm, row.policy) for row in self.rows}) > len({row.arm for row in self.rows})

    @cached_property
    def has_several_seeds(self) -> bool:
        """Whether a task has several rollouts, so that counts of tasks and of rollouts differ."""
        return any(row.seeds > 1 for row in self.rows)

    @cached_property
    def score_range(self) -> tuple[float, float]:
        """The range that a picture of the scores must span, which is at least 0 to 1."""
        bounds = [0, 1, *(bound for row in self.rows for bound in row.score_interval or ())]
        return min(bounds), max(bounds)

    def setting_text(self, rows: Sequence[Row]) -> str:
        """Name the decoding setting that these rows share. If nothing is swept, the name is empty."""
        setting = max((row.setting for row in rows), key=len)  # a row that stands in names only a part of it
        if setting or not self.swept_keys:
            return setting
        own = []
        for key in self.swept_keys:
            if values := distinct(str(row.decoding[key]) for row in rows if row.decoding.get(key) is not None):
                own.append(f"{key}={' or '.join(values)}")
        return f"the recipe's setting ({', '.join(own)})" if own else "the recipe's setting"

    def names(self, row: Row) -> dict[str, str]:
        """Return the names that tell a row from the others. A name that every row shares is left blank."""
        return {
            "env": row.env if len(self.envs) > 1 else "",
            "backbone": row.backbone if len(self.backbones) > 1 else "",
            "setting": row.setting,
            "arm": row.arm,
            "policy": row.policy if row.policy and self.has_several_policies else "",
        }

    def label(self, row: Row) -> str:
        return joined(self.names(row).values())


def starts_from_draft(record: dict[str, Any]) -> bool:
    return bool(record.get("revisions")) or record.get("proposal") == KEPT


def _draft_rows(path: Path) -> frozenset[RowKey]:
    """Find the rows that have a kept or a revised draft. Only the lines that may hold one are parsed."""
    keys = set()
    with path.open("rb") as lines:
        for line in lines:
            if b'"revisions"' in line or KEPT.encode() in line:
                with suppress(ValueError, AttributeError):  # the index of rollouts names a damaged line
                    if starts_from_draft(record := json.loads(line)):
                        keys.add(tuple(map(visible, row_key(record))))
    return frozenset(keys)


def _keeps_overlap(recipe: Path) -> bool:
    with suppress(OSError, ValueError, yaml.YAMLError, LookupError, TypeError):  # the report names a damaged recipe
        return bool(yaml.safe_load(recipe.read_bytes())["evaluation"]["overlap"] == "keep")
    return False


def _printable(value: Any) -> Any:
    """Escape the text in nested data, and replace NaN and infinity with None."""
    if isinstance(value, str):
        return visible(value)
    if isinstance(value, dict):
        return {_printable(key): _printable(each) for key, each in value.items()}
    if isinstance(value, Sequence):
        return list(map(_printable, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def env_title(row: Row) -> str:
    """Return a row's env, without the value of any swept option."""
    return row.env_sweep.env if row.env_sweep else row.env


def repeats_a_measure(row: Row, rate: float | None) -> bool:
    """Return whether one of the row's measures already gives this rate, under the benchmark's own name for it."""
    return rate is not None and any(math.isclose(measure.rate or 0, rate) for measure in row.measures.values())


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Map each path or hub id to its last part. Names that would then be alike stay whole."""

    def shorten(name: str) -> str:
        if len(name) <= _LONGEST_NAME and not _PATH.fullmatch(name):
            return name
        parts = name.rstrip("/").split("/")
        kept = 2 if parts[-1] in ("backbone", "policy", "warm_start") else 1  # every run has folders of these names
        return clip("/".join(parts[-kept:]), _LONGEST_NAME)

    short = {name: shorten(name) for name in names}
    taken = list(short.values())
    return {name: each if taken.count(each) == 1 else name for name, each in short.items()}


def significance_text(p_adjusted: float | None) -> str:
    """Return a sentence on what the corrected test of a difference found."""
    if p_adjusted is None:
        return "The difference was not tested."
    verdict = "significant" if is_significant(p_adjusted) else "not significant"
    return f"The difference is {verdict} after correction ({p_text(p_adjusted)})."

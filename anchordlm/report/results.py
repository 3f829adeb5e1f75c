"""The whole of a results.json, with all that follows from setting its rows side by side."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from anchordlm.evaluation.arms import ARMS
from anchordlm.evaluation.statistics import holm
from anchordlm.report.records import (
    Failure,
    Interval,
    Pair,
    Probe,
    Record,
    RewardChange,
    RewardEstimate,
    Round,
    Row,
    Unjudged,
    ValidationPoint,
    distinct,
    joined,
    row_key,
    showable,
)
from anchordlm.report.wording import one_line, short_names
from anchordlm.rewards.grader import TOTAL
from anchordlm.utils.errors import InputError

_FEATURED = 14  # more rows than this crowd a figure


class Results(Record, BaseModel):  # BaseModel is named so that ruff knows that each instance copies the defaults
    rows: list[Row] = []
    pairs: list[Pair] = []
    unjudged: list[Unjudged] = []
    failures: list[Failure] = []
    rounds: list[Round] = []
    validation: dict[str, Any] = {}
    reward_changes: list[RewardChange] = []
    probes: list[Probe] = []
    seed: int | None = None
    seeds: list[int] = []
    training_seeds: list[int] = []  # where the rows are pooled over several runs, in seed-N folders
    trained_with_rewards: list[str] = []  # where the rollouts were regraded with others
    overlap_unchecked: list[str] = []  # models that have no record of their training tasks
    statistics_version: int = 1
    date: str = ""
    version: str = ""  # AnchorDLM's
    split: str = ""
    isolation: str = ""
    processes: int | None = None
    decoding: dict[str, Any] = {}
    backbone_options: dict[str, Any] = {}
    revision: str = Field("", alias="backbone_revision")
    device: str = ""
    dtype: str = ""

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if not self.seeds and self.seed is not None:
            self.seeds = [self.seed]
        for row in self.rows:
            row.key, row.model = row_key(vars(row)), row.model or row.backbone
            row.description = row.description or (ARMS[row.arm].description if row.arm in ARMS else "")
            for shared in ("revision", "device", "dtype", "decoding") if row.kind == "diffusion" else ():
                setattr(row, shared, getattr(row, shared) or getattr(self, shared))
        self._pair_with_baselines()
        self._correct_tests()
        self._shorten_names()
        return self

    def _pair_with_baselines(self) -> None:
        plain = {(row.backbone, row.env, row.setting): row for row in self.rows if row.arm == "none"}
        for row in self.rows:
            baseline = plain.get((row.backbone, row.env, "" if row.arm == "none" else row.setting))
            if baseline is None or baseline is row:
                row.p_value = row.p_adjusted = None
            else:
                row.baseline = baseline

    def _correct_tests(self) -> None:
        """Holm's correction, for an earlier release's results, which have none."""
        tested: list[Row | Pair] = [*self.rows, *self.pairs]
        tests = [(test, test.p_value) for test in tested if test.p_value is not None]
        if all(test.p_adjusted is None for test, _ in tests):
            for (test, _), adjusted in zip(tests, holm([p for _, p in tests]), strict=True):
                test.p_adjusted = adjusted

    def _shorten_names(self) -> None:
        places = [
            *((entry, "backbone") for entry in (*self.rows, *self.probes, *self.unjudged)),
            *((pair, side) for pair in self.pairs for side in ("first", "second")),
            *((entry, "policy") for entry in (*self.rows, *self.pairs, *self.unjudged)),
        ]
        short = short_names(getattr(record, field) for record, field in places)
        for record, field in places:
            setattr(record, field, one_line(short[getattr(record, field)]))

    @cached_property
    def base(self) -> list[Row]:
        """The rows at the recipe's own decoding, env by env."""
        return sorted((row for row in self.rows if not row.setting), key=lambda row: self.envs.index(row.env))

    @cached_property
    def swept(self) -> list[Row]:
        """The rows of the sweeps of decoding, with those at the recipe's own setting, backbone by backbone."""
        lines = {(row.env, row.backbone, row.arm, row.policy) for row in self.rows if row.setting}
        lines |= {(env, backbone, "none", "") for env, backbone, _, _ in lines}
        rows = [row for row in self.rows if (row.env, row.backbone, row.arm, row.policy) in lines]
        return sorted(
            rows, key=lambda row: (self.envs.index(row.env), self.backbones.index(row.backbone), bool(row.setting))
        )

    def unswept_baseline(self, row: Row) -> Row | None:
        """The same backbone and env with no anchor, at the recipe's own setting."""
        wanted = (row.backbone, row.env, "none")
        return next((other for other in self.base if (other.backbone, other.env, other.arm) == wanted), None)

    @cached_property
    def featured(self) -> list[Row]:
        """The rows for a figure that gives each its own bar or panel."""
        return [row for row in self.base if len(self.base) <= _FEATURED or row.arm in ("none", "policy")]

    @cached_property
    def backbones(self) -> list[str]:
        return distinct(entry.backbone for part in (self.rows, self.probes, self.unjudged) for entry in part)

    @cached_property
    def envs(self) -> list[str]:
        return distinct(entry.env for part in (self.rows, self.probes, self.unjudged) for entry in part)

    @cached_property
    def measures(self) -> list[str]:
        return distinct(name for row in self.rows for name in row.measures)

    @cached_property
    def rewards(self) -> list[str]:
        """Those worth a column: not `success`, which has the main one, nor a total that only repeats one reward."""
        names = distinct(name for row in self.rows for name in row.rewards if name != TOTAL)
        totals = [row for row in self.rows if TOTAL in row.rewards]
        is_repeat = len(names) == 1 and all(
            row.rewards.get(names[0], RewardEstimate()).mean == row.rewards[TOTAL].mean for row in totals
        )
        is_success = all(
            "success" in row.rewards and math.isclose(row.rewards["success"].mean, row.score) for row in totals
        )
        shown = [name for name in names if not (name == "success" and is_success)]
        return [*shown, TOTAL] if totals and not is_repeat else shown

    @cached_property
    def has_verdicts(self) -> bool:
        return not self.rows or any(row.has_verdict for row in self.rows)

    @cached_property
    def has_only_verdicts(self) -> bool:
        return all(row.has_verdict for row in self.rows)

    @cached_property
    def scale(self) -> Interval:
        """What a picture of the scores must span: 0 to 1 at least."""
        bounds = [0, 1, *(bound for row in self.rows for bound in row.score_interval or ())]
        return min(bounds), max(bounds)

    @cached_property
    def env_sweeps(self) -> dict[tuple[str, str], list[Row]]:
        """By env and swept option, its rows at the recipe's own decoding."""
        by_sweep: dict[tuple[str, str], list[Row]] = {}
        for row in self.base:
            if row.env_sweep:
                by_sweep.setdefault((row.env_sweep.env, row.env_sweep.option), []).append(row)
        return by_sweep

    @cached_property
    def main_envs(self) -> list[str]:
        """Of a swept env, only its first value."""
        later = {row.env for rows in self.env_sweeps.values() for row in rows if row.env != rows[0].env}
        return [env for env in self.envs if env not in later]

    @cached_property
    def several_policies(self) -> bool:
        return len({(row.arm, row.policy) for row in self.rows}) > len({row.arm for row in self.rows})

    @property
    def leaves_out_faults(self) -> bool:
        """Whether a rollout on which the grader or a server failed has no value. Earlier results count it as failed."""
        return self.statistics_version >= 2

    @cached_property
    def validation_points(self) -> list[ValidationPoint]:
        return [ValidationPoint.model_validate(point) for point in self.validation.get("points") or ()]

    @cached_property
    def paired_rows(self) -> list[tuple[Pair, Row, Row]]:
        """Each pair of backbones, with the two rows that it tests."""
        rows = {(row.backbone, *row.place): row for row in self.rows}

        def find(pair: Pair, backbone: str, setting: str | None) -> Row | None:
            return rows.get((backbone, pair.env, pair.setting if setting is None else setting, pair.arm, pair.policy))

        found = (
            (pair, find(pair, pair.first, pair.first_setting), find(pair, pair.second, pair.second_setting))
            for pair in self.pairs
        )
        return [(pair, first, second) for pair, first, second in found if first and second]

    @cached_property
    def swept_keys(self) -> list[str]:
        return distinct(key for row in self.rows for key in row.sweep)

    @cached_property
    def has_several_seeds(self) -> bool:
        """Whether a task has several rollouts, so that counts of tasks and of rollouts differ."""
        return any(row.seeds > 1 for row in self.rows)

    def setting_in_words(self, rows: Sequence[Row]) -> str:
        """Name the setting that these rows share. Where no decoding key is swept, there is nothing to name."""
        setting = max((row.setting for row in rows), key=len)  # a row that stands in names only a part of it
        if setting or not self.swept_keys:
            return setting
        own = []
        for key in self.swept_keys:
            values = distinct(str(row.decoding[key]) for row in rows if row.decoding.get(key) is not None)
            if values:
                own.append(f"{key}={' or '.join(values)}")
        return f"the recipe's setting ({', '.join(own)})" if own else "the recipe's setting"

    def names(self, row: Row) -> dict[str, str]:
        """What tells a row from the others. A name that every row shares is left blank."""
        return {
            "env": row.env if len(self.envs) > 1 else "",
            "backbone": row.backbone if len(self.backbones) > 1 else "",
            "setting": row.setting,
            "arm": row.arm,
            "policy": row.policy if self.several_policies else "",
        }

    def label(self, row: Row) -> str:
        return joined(self.names(row).values())


def normalise(fields: dict[str, Any]) -> Results:
    try:
        return Results.model_validate(showable(fields))
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"The results are damaged at {'.'.join(map(str, first['loc']))} ({first['msg']}). "
            "Restore them from a copy, or run the command that wrote them again."
        ) from None

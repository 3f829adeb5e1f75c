"""results.json and probes.json of any release, as records with every field present and every string showable."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from anchordlm.evaluation.arms import ARMS
from anchordlm.evaluation.statistics import holm
from anchordlm.report.wording import ALPHA, counted, one_line, points, reward_text, short_names
from anchordlm.rewards.grader import TOTAL
from anchordlm.utils.errors import InputError
from anchordlm.utils.text import visible

Interval = tuple[float, float]
RowKey = tuple[str, ...]
Place = tuple[str, str, str, str]  # the env, setting, arm and policy, at which backbones are compared
_KEY = ("backbone", "env", "setting", "arm", "policy")
_FEATURED = 14  # more rows than this crowd a figure


class Record(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        return {key: value for key, value in fields.items() if value is not None} if type(fields) is dict else fields


class Estimate(Record):
    rate: float | None = None
    tasks: int | None = None  # that have a value in every row
    interval: Interval | None = None


class RewardEstimate(Record):
    mean: float = math.nan
    tasks: int | None = None  # that have a value in every row
    interval: Interval | None = None
    p_value: float | None = None
    p_adjusted: float | None = None


class Published(Record):
    rate: float
    source: str = ""


class EnvSweep(Record):
    """A row's place in a sweep of one of its env's options, and its test against the first value."""

    env: str
    option: str
    value: Any = None
    p_adjusted: float | None = None


class Row(Record):
    key: RowKey = ()  # the names as stored; `backbone` and `policy` are shortened
    baseline: "Row | None" = None  # the row that `p_value` tests this one against
    backbone: str
    arm: str
    description: str = ""  # of the arm
    chosen: dict[str, Any] = {}  # what a tuned arm changed in the decoding, on the first seed
    env: str = ""
    policy: str = ""
    setting: str = ""
    sweep: dict[str, Any] = {}
    env_sweep: EnvSweep | None = None
    decoding: dict[str, Any] = {}
    model: str = ""
    revision: str = ""
    device: str = ""
    dtype: str = ""
    kind: str = "diffusion"
    prompt_template: Any = ""
    tasks: int  # that were run
    scored_tasks: int  # behind the score, its interval and its tests: those that have a value in every row of the env
    unscored: int = 0  # this row's own rollouts that have no value
    problems: int | None = None  # that the tasks are cut from
    seeds: int = 1
    by_seed: dict[str, float | None] = {}  # the score of each training seed
    seed_sd: float | None = None  # their sample standard deviation
    success_rate: float | None = None  # None where the tasks have no verdict
    success_interval: Interval | None = None
    pass_rate: float | None = None
    constraint_rate: float | None = None
    syntax_rate: float | None = None
    intervals: dict[str, Interval | None] = {}
    pass_at_k: dict[int, Estimate] = {}
    measures: dict[str, Estimate] = {}
    rewards: dict[str, RewardEstimate] = {}
    p_value: float | None = None
    p_adjusted: float | None = None
    gained: list[str] | None = None
    lost: list[str] | None = None
    statuses: dict[str, int] = {}
    no_replies: dict[str, int] = {}  # by the cause that the server gave
    anchored_rate: float | None = None
    invalid_rate: float | None = None
    anchor_share: float | None = None
    anchor_answer_rate: float | None = None
    forward_passes: float | None = None
    against_policy: dict[str, float | None] = {}
    flops: float | None = None
    flops_per_token: float | None = None
    seconds: float | None = None
    peak_memory: float | None = None
    published: Published | None = None
    ar_ness: dict[str, dict[int, float | None] | None] = {}

    @model_validator(mode="before")
    @classmethod
    def _count_all_tasks_by_default(cls, fields: Any) -> Any:
        if type(fields) is dict and fields.get("scored_tasks") is None:
            return fields | {"scored_tasks": fields.get("tasks")}
        return fields

    @model_validator(mode="after")
    def _has_a_score(self) -> Self:
        if self.success_rate is None and TOTAL not in self.rewards:
            raise ValueError("a row needs a success_rate, or a total reward")
        return self

    @property
    def has_verdict(self) -> bool:
        return self.success_rate is not None

    @property
    def is_unanchored(self) -> bool:
        """Whether it is `none`, or one of the built-in arms that only decode otherwise."""
        return self.arm in ARMS and self.arm.startswith("none")

    @property
    def metric(self) -> str:
        """What `score` is."""
        return "success" if self.has_verdict else "reward"

    @property
    def metric_in_words(self) -> str:
        return "success" if self.has_verdict else "the reward"

    @property
    def place(self) -> Place:
        return self.env, self.setting, self.arm, self.policy

    @property
    def score(self) -> float:
        """The headline. It is NaN if no rollout got a reward."""
        return self.rewards[TOTAL].mean if self.success_rate is None else self.success_rate

    @property
    def score_interval(self) -> Interval | None:
        return self.success_interval if self.has_verdict else self.rewards[TOTAL].interval

    @property
    def change(self) -> float | None:
        change = self.score - self.baseline.score if self.baseline else math.nan
        return None if math.isnan(change) else change

    def cell(self, value: float | None, sign: str = "") -> str:
        """A value of its metric, for a table: success in points, or a reward as it is."""
        return points(value, f"{sign}.1f") if self.has_verdict else reward_text(value, sign)

    def difference(self, value: float | None, sign: str = "") -> str:
        """A difference in its metric, for a sentence."""
        return f"{self.cell(value, sign)} points" if self.has_verdict else self.cell(value, sign)

    def task_count(self, scored: int | None = None) -> str:
        """How many tasks a mean is over, such as "12", or "8 of 12" where some have no value."""
        scored = self.scored_tasks if scored is None else scored
        return str(scored) if scored == self.tasks else f"{scored} of {self.tasks}"

    def tasks_in_words(self) -> str:
        tasks = counted(self.tasks, "task")
        return tasks if self.scored_tasks == self.tasks else f"{self.scored_tasks:,} of {tasks}"

    def span(self) -> str:
        return " to ".join(map(self.cell, self.score_interval or ()))

    def in_words(self, value: float | None = None) -> str:
        """A value of its metric, for a sentence. By default that is its score."""
        value = self.score if value is None else value
        return f"{value:.1%}" if self.has_verdict else reward_text(value) or "no value"

    def is_measured(self, rate: float | None) -> bool:
        """Whether a measure gives that rate, by the benchmark's own name for it."""
        return rate is not None and any(math.isclose(measure.rate or 0, rate) for measure in self.measures.values())

    @property
    def verdict(self) -> str:
        """Better or worse than the baseline, where that is significant after correction. Otherwise empty."""
        if not self.change or self.p_adjusted is None or self.p_adjusted >= ALPHA:
            return ""
        return "better" if self.change > 0 else "worse"


class Pair(Record):
    env: str = ""
    setting: str = ""
    arm: str = "none"
    policy: str = ""
    first: str
    second: str
    # A backbone whose own decoding is the pair's setting has no swept row there, so another of its rows stands in.
    first_setting: str | None = None
    second_setting: str | None = None
    tasks: int | None = None
    only_first: int
    only_second: int
    p_value: float | None = None
    p_adjusted: float | None = None

    @property
    def place(self) -> Place:
        return self.env, self.setting, self.arm, self.policy


class Unjudged(Record):
    """A row that waits for SWE-bench's harness, and so has counts but no rate."""

    env: str = ""
    backbone: str
    setting: str = ""
    arm: str
    policy: str = ""
    resolved: int
    unresolved: int
    unjudged: int
    reason: str = ""
    predictions: list[str] = []


class Failure(Record):
    backbone: str
    error: str = ""


class Round(Record):
    round: int
    after: str
    none: float | None = None
    policy: float | None = None
    perplexity: float | None = None


class ValidationPoint(Record):
    step: int = 0
    round: int | None = None
    success_rate: float | None = None
    reward: float = math.nan
    tasks: int | None = None  # that have a value

    @property
    def score(self) -> float:
        return self.reward if self.success_rate is None else self.success_rate


class RewardChange(Record):
    """Code that a stage learns from was edited part of the way through. `step` is the last with the earlier code."""

    stage: str = "grpo"
    step: int
    names: list[str] = []
    round: int | None = None
    seed: int | None = None


class Sink(Record):
    confidence: list[float | None] = []
    entropy: list[float | None] = []


class Flow(Record):
    offsets: list[int] = []
    shift: list[float | None] = []
    source: str = ""


class RewardMap(Record):
    task_id: str = ""
    spans: list[str] = []
    positions: list[int] = []
    rewards: list[list[float | None]] = []
    baseline: float | None = None


class Probe(Record):
    backbone: str
    env: str = ""
    sink: Sink = Sink()
    flow: Flow = Flow()
    reward_map: RewardMap = RewardMap()


class Results(Record):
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
        return Results.model_validate(_showable(fields))
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"The results are damaged at {'.'.join(map(str, first['loc']))} ({first['msg']}). "
            "Restore them from a copy, or run the command that wrote them again."
        ) from None


def row_key(fields: dict[str, Any]) -> RowKey:
    """What names a row, in results.json and in rollouts.jsonl."""
    return tuple(visible(str(fields.get(name) or "")) for name in _KEY)


Item = TypeVar("Item")


def distinct(items: Iterable[Item]) -> list[Item]:
    return list(dict.fromkeys(items))


def joined(names: Iterable[str]) -> str:
    return " · ".join(filter(None, names))


def _showable(value: Any) -> Any:
    if isinstance(value, str):
        return visible(value)
    if isinstance(value, dict):
        return {_showable(key): _showable(each) for key, each in value.items()}
    if isinstance(value, Sequence):
        return list(map(_showable, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value

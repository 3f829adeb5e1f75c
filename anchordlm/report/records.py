"""The parts of results.json and probes.json of any release, as records with every field present."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, model_validator

from anchordlm.evaluation.arms import ARMS
from anchordlm.report.wording import ALPHA, counted, points, reward_text
from anchordlm.rewards.grader import TOTAL
from anchordlm.utils.text import visible

Interval = tuple[float, float]
RowKey = tuple[str, ...]
Place = tuple[str, str, str, str]  # the env, setting, arm and policy, at which backbones are compared
_KEY = ("backbone", "env", "setting", "arm", "policy")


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


def row_key(fields: dict[str, Any]) -> RowKey:
    """What names a row, in results.json and in rollouts.jsonl."""
    return tuple(visible(str(fields.get(name) or "")) for name in _KEY)


Item = TypeVar("Item")


def distinct(items: Iterable[Item]) -> list[Item]:
    return list(dict.fromkeys(items))


def joined(names: Iterable[str]) -> str:
    return " · ".join(filter(None, names))


def showable(value: Any) -> Any:
    if isinstance(value, str):
        return visible(value)
    if isinstance(value, dict):
        return {showable(key): showable(each) for key, each in value.items()}
    if isinstance(value, Sequence):
        return list(map(showable, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value

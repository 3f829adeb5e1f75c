"""`Results`, the typed contents of results.json. docs/metrics.md explains each field. Nothing here imports torch."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from anchordlm.core.task import Task
from anchordlm.evaluation.arm import BASELINE, Arm
from anchordlm.evaluation.arms import arm_named
from anchordlm.evaluation.statistics import holm
from anchordlm.migrations import add_gained_and_lost, upgrade_results, upgrade_rollout
from anchordlm.rewards import Status
from anchordlm.rewards.grader import TOTAL
from anchordlm.utils.errors import InputError
from anchordlm.utils.storage import RESULTS, ROLLOUTS, read_lines, read_versioned, write_versioned

if TYPE_CHECKING:
    import pandas

ALPHA = 0.05  # a difference is significant if its corrected p-value is below this
STATISTICS_VERSION = 2  # version 1 has bootstrap intervals, and counts a grader fault as a failure
NAMES = ("backbone", "env", "setting", "arm", "policy")  # the fields that identify a row, and its rollouts
_FIRST_COLUMNS = (*NAMES, "metric", "score", "score_low", "score_high", "change", "p_adjusted")
_RESTORE = "Restore them from a copy, or run the command that wrote them again."
Record = dict[str, Any]  # a line of rollouts.jsonl
RowKey = tuple[str, ...]
Interval = Annotated[list[float], Field(min_length=2, max_length=2)]


def row_key(fields: Mapping[str, Any]) -> RowKey:
    """Return what identifies a row, from its fields or from those of one of its rollouts."""
    return tuple(str(fields.get(name) or "") for name in NAMES)


def is_significant(p_adjusted: float | None) -> bool:
    return p_adjusted is not None and p_adjusted < ALPHA


class Stored(BaseModel):
    """A part of results.json. It is written back with the keys that it was given, unknown ones included."""

    model_config = ConfigDict(extra="allow", coerce_numbers_to_str=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _read_null_as_default(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        not_nullable = {name for name, field in cls.model_fields.items() if field.default is not None}
        return {name: value for name, value in given.items() if value is not None or name not in not_nullable}

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)


class PairedTest(Stored):
    p_value: float | None = None
    p_adjusted: float | None = None  # after Holm's correction


class RateEstimate(Stored):
    rate: float | None = None
    interval: Interval | None = None
    tasks: int | None = None  # those that have a value in every row


class RewardEstimate(PairedTest):
    mean: float | None = None
    interval: Interval | None = None
    tasks: int | None = None  # those that have a value in every row


class ConstraintRate(Stored):
    tasks: int | None = None
    success_rate: float | None = None


class PublishedScore(Stored):
    rate: float
    source: str = ""


class EnvSweep(PairedTest):
    """A row's value of its env's swept option, and its test against the row at the first value."""

    env: str
    option: str
    value: Any = None


class Named(Stored):
    backbone: str
    env: str = ""
    setting: str = ""  # what a sweep changed in the decoding
    arm: str
    policy: str | None = None

    @property
    def arm_class(self) -> type[Arm]:
        """The class that says how this arm is shown. For a user's own arm, it is the base class."""
        return arm_named(self.arm)


class Row(Named):
    """The figures of one arm, for one backbone, env, decoding setting and policy."""

    model: str = ""
    kind: str = "diffusion"
    backbone_options: dict[str, Any] = {}
    revision: str | None = None
    device: str | None = None
    dtype: str | None = None
    description: str = ""  # of the arm
    chosen: dict[str, Any] = {}  # what a tuned arm chose, on the first seed
    decoding_changes: dict[str, Any] = {}  # what the arm changed in `decoding`, on the first seed
    sweep: dict[str, Any] = {}
    env_sweep: EnvSweep | None = None
    decoding: dict[str, Any] = {}
    prompt_template: Any = ""
    published: PublishedScore | None = None
    samples: str | None = None
    predictions: list[str] = []

    tasks: int
    problems: int | None = None
    seeds: int = 1
    unscored: int = 0  # this row's rollouts that have no value
    statuses: dict[str, int] = {}
    no_replies: dict[str, int] = {}
    anchored_rate: float | None = None
    anchor_share: float | None = None
    anchor_answer_rate: float | None = None
    invalid_rate: float | None = None
    forward_passes: float | None = None
    tries: float | None = None  # runs of a task's examples; None in a row that made none
    flops: float | None = None
    flops_per_token: float | None = None
    seconds: float | None = None
    peak_memory: int | float | None = None
    ar_ness: dict[str, dict[str, float | None] | None] = {}

    scored_tasks: int  # the tasks behind the score: those that have a value in every row of the env
    pass_rate: float | None = None
    success_rate: float | None = None  # None where the tasks have no verdict
    constraint_rate: float | None = None
    syntax_rate: float | None = None
    success_interval: Interval | None = None
    intervals: dict[str, Interval | None] = {}
    pass_at_k: dict[str, RateEstimate] = {}
    by_constraint: dict[str, ConstraintRate] = {}
    rewards: dict[str, RewardEstimate] = {}
    mean_reward: float | None = None
    measures: dict[str, RateEstimate] = {}
    by_seed: dict[str, float | None] = {}
    seed_sd: float | None = None

    p_value: float | None = None
    p_adjusted: float | None = None
    gained: list[str] | None = None
    lost: list[str] | None = None
    against_policy: PairedTest = PairedTest()

    # `Results` sets these two, and they aren't stored.
    key: RowKey = Field((), exclude=True, repr=False)
    baseline: "Row | None" = Field(None, exclude=True, repr=False)  # the row that this one is tested against

    @model_validator(mode="after")
    def _check_has_score(self) -> Self:
        if self.success_rate is None and TOTAL not in self.rewards:
            raise ValueError("a row needs a success_rate, or a total reward")
        return self

    @property
    def has_verdict(self) -> bool:
        return self.success_rate is not None

    @property
    def metric(self) -> str:
        """What `score` measures."""
        return "success" if self.has_verdict else "reward"

    @property
    def score(self) -> float:
        """The success rate or, where tasks have no verdict, the total reward. It is NaN if no rollout has a value."""
        score = self.success_rate if self.has_verdict else self.rewards[TOTAL].mean
        return math.nan if score is None else score

    @property
    def score_interval(self) -> Interval | None:
        return self.success_interval if self.has_verdict else self.rewards[TOTAL].interval

    @property
    def change(self) -> float | None:
        """The score less the baseline's."""
        return self.lead_over(self.baseline) if self.baseline else None

    @property
    def significant_change(self) -> str:
        """The word "better" or "worse" if the change is significant after correction, and otherwise an empty string."""
        if not self.change or not is_significant(self.p_adjusted):
            return ""
        return "better" if self.change > 0 else "worse"

    @property
    def chosen_where(self) -> str:
        """What to say after `chosen`, since each seed makes its own choice."""
        return " on the first seed" if self.seeds > 1 else ""

    @property
    def failure_shares(self) -> dict[str, float]:
        """The share of the row's rollouts that fail for each cause."""
        rollouts = max(sum(self.statuses.values()), self.tasks * self.seeds)
        failed = {status: count for status, count in self.statuses.items() if count and status != Status.PASSED}
        shares = {status.replace("_", " "): count / rollouts for status, count in failed.items()}
        if self.statuses and self.pass_rate and self.pass_rate > self.score:
            shares["constraint broken"] = self.pass_rate - self.score
        return shares

    def lead_over(self, other: "Row") -> float | None:
        """Return this row's score less the other's, or None if either has no score."""
        lead = self.score - other.score
        return None if math.isnan(lead) else lead


class Pair(PairedTest):
    """The test of one backbone against another."""

    env: str = ""
    setting: str = ""
    arm: str
    policy: str | None = None
    first: str
    second: str
    # A backbone whose own decoding is the pair's setting has no swept row there, so another of its rows stands in.
    first_setting: str
    second_setting: str
    only_first: int
    only_second: int
    tasks: int | None = None


class UnjudgedRow(Named):
    """A row that waits for SWE-bench's harness, and so has counts but no rate."""

    resolved: int
    unresolved: int
    unjudged: int
    reason: str = ""
    predictions: list[str] = []


class Failure(Stored):
    backbone: str
    error: str = ""


class Round(Stored):
    """Success on validation tasks, with no anchor and with the policy, after one stage of an alternating run."""

    round: int
    after: str
    perplexity: float | None = None
    none: float | None = None
    policy: float | None = None


class ValidationPoint(Stored):
    step: int = 0
    success_rate: float | None = None
    reward: float | None = None
    tasks: int | None = None  # those that have a value
    round: int | None = None

    @property
    def score(self) -> float:
        score = self.reward if self.success_rate is None else self.success_rate
        return math.nan if score is None else score


class Validation(Stored):
    points: list[ValidationPoint] = []
    conclusion: str = ""


class RewardChange(Stored):
    """An edit to the rewards' code during training. `step` is the last step with the earlier code."""

    stage: str = "grpo"
    step: int
    names: list[str] = []
    round: int | None = None
    seed: int | None = None


class Results(Stored):
    """Every figure of a run, a seed group or a comparison. Its attributes are the keys of results.json."""

    seed: int | None = None
    backbone_revision: str | None = None
    device: str | None = None
    dtype: str | None = None
    backbone_options: dict[str, Any] = {}
    decoding: dict[str, Any] = {}
    unseen_constraints: list[str] = []
    validation: Validation = Validation()
    rounds: list[Round] = []
    date: str = ""
    version: str = ""  # AnchorDLM's
    seeds: list[int] = []
    training_seeds: list[int] = []  # of the runs that the rows are pooled over
    split: str = ""
    processes: int | None = None
    isolation: str | None = None
    statistics_version: int = STATISTICS_VERSION
    reward_weights: dict[str, float] = {}
    rows: list[Row] = []
    pairs: list[Pair] = []
    unjudged: list[UnjudgedRow] = []
    failures: list[Failure] = []
    rewards_digest: str | None = None
    graded_by: str | None = None
    trained_with_rewards: list[str] = []  # given only if the rollouts were regraded with other rewards
    reward_changes: list[RewardChange] = []
    overlap_unchecked: list[str] = []  # models that have no record of their training tasks

    @model_validator(mode="after")
    def _link_baselines(self) -> Self:
        """Link each row to the `none` row at its setting. A swept `none` row is linked to the unswept one."""
        for row in self.rows:
            row.key = row_key(vars(row))
        by_key = {row.key: row for row in self.rows}
        for row in self.rows:
            setting = "" if row.arm_class.is_baseline else row.setting
            baseline = by_key.get((row.backbone, row.env, setting, BASELINE, ""))
            row.baseline = None if baseline is row else baseline
        return self

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any], rollouts: Path | None = None) -> Self:
        """Read the contents of any release's results.json. The first release's need their rollouts.jsonl too."""
        fields = {name: value for name, value in stored.items() if name not in ("format_version", "kind")}
        try:
            fields = upgrade_results(fields, lambda arm: arm_named(arm).description, holm)
            if rollouts and rollouts.exists():
                add_gained_and_lost(fields, lambda: read_lines(rollouts))
        except (TypeError, AttributeError) as error:
            raise InputError(f"The results are damaged ({error!r}). {_RESTORE}") from None
        return cls._validated(fields)

    @classmethod
    def _validated(cls, fields: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, fault["loc"]))
            raise InputError(f"The results are damaged at {place} ({fault['msg']}). {_RESTORE}") from None

    def save(self, folder: Path) -> None:
        write_versioned(folder / RESULTS, "results", self.as_dict())

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a line for each row. Its names and headline come first, and then every other field.

        The headline is `metric`, `score`, its 95% interval from `score_low` to `score_high`, `change` and `p_adjusted`.
        Nested fields have columns such as `rewards.total.mean`. A value that is missing is NaN.
        """
        import pandas  # slow to import

        lines = []
        for row in self.rows:
            low, high = row.score_interval or (None, None)
            headline = row.metric, row.score, low, high, row.change, row.p_adjusted
            lines.append(row.as_dict() | dict(zip(_FIRST_COLUMNS, (*row.key, *headline), strict=True)))
        table = pandas.json_normalize(lines)
        table = table.reindex(columns=list(dict.fromkeys([*_FIRST_COLUMNS, *table])))
        counts = table.filter(regex=r"^(statuses|no_replies)\.").columns
        table[counts] = table[counts].fillna(0).astype(int)  # a row lists only the causes that it met
        return table.astype(dict.fromkeys(table.columns[table.isna().all()], float))

    @property
    def has_current_statistics(self) -> bool:
        return self.statistics_version >= STATISTICS_VERSION

    @property
    def grader_faults(self) -> int:
        """The number of rollouts on which the grader failed."""
        return sum(row.statuses.get(Status.GRADER_FAULT, 0) for row in self.rows)


def load_results(folder: str | Path) -> Results:
    """Load the results of a run, a seed group or a comparison. This doesn't import torch.

    Args:
        folder: The `--out` folder of `train` or `compare`, or the path of its results.json.

    Example:
        >>> results = load_results("runs/quickstart")
        >>> scores = {row.arm: row.score for row in results.rows}
        >>> table = results.to_pandas()
    """
    path = Path(folder).expanduser()
    if not path.is_file() and path.name != RESULTS:
        path /= RESULTS
    if not path.is_file():
        raise InputError(
            f"{path.parent} has no results.json. Name the --out folder of a finished train or compare; "
            "if the run was cut short, the same command resumes it."
        )
    return Results.from_dict(read_versioned(path, "results"), path.with_name("rollouts.jsonl"))


def read_rollouts(folder: Path, results: Results) -> list[Record]:
    """Return all the rollouts behind the results of one training run."""
    path = folder / ROLLOUTS
    records = read_lines(path) if path.exists() else []
    if len(records) != sum(row.tasks for row in results.rows):
        raise InputError(f"{path} is missing or cut short. Restore it, or delete results.json to evaluate again.")
    return [upgrade_rollout(record, results.seed) for record in records]


def with_problems(tasks: Sequence[Task], records: Iterable[Record]) -> list[Record]:
    """Add each record's problem. Saved records don't name it, since no rollout depends on it."""
    return [record | {"problem": task.problem or task.task_id} for task, record in zip(tasks, records, strict=True)]

"""A run or a comparison writes its figures to results.json, and its answers to rollouts.jsonl.

`load_results` reads the figures. Rates are fractions. A *row* holds one arm's figures. Its *score* is the success rate,
or the mean total reward if tasks have no pass or fail.

Each line of rollouts.jsonl is one arm's answer to one task:

| Keys | Meaning |
|---|---|
| `backbone`, `env`, `setting`, `arm`, `policy`, `task_id`, `problem`, `seed` | which rollout it is |
| `prompt`, `noise_seed` | what `denoise` was given |
| `proposal`, `invalid`, `guess` | the policy's proposal, why it was invalid, and its guess at the hole |
| `anchors`, `cut_off` | the anchors as pinned, and any that lie after the end token |
| `text`, `token_ids`, `kept`, `length` | the answer, its tokens, their count, and the canvas's size |
| `tokens`, `set_at` | each position's text, and the step that set it (0 for an anchor) |
| `revisions`, `tries` | a draft's edits, and how often the example tests were run |
| `score` | the answer's mean token log-probability, which is unrelated to a row's score |
| `status`, `passed`, `success`, `valid_syntax`, `constraints`, `constraints_met` | the verdicts and the constraints |
| `detail`, `no_reply` | the first failing test, or why there is no text |
| `rewards`, `reward`, `extras` | each reward, their weighted sum, and whatever they logged |
| `anchor_share`, `anchor_holds_answer`, `ar_ness`, `measures`, `revision`, `device`, `dtype` | see `Row` below |
| `forward_passes`, `flops`, `seconds`, `peak_memory` | its cost, of which `policy_*` keys give the policy's part |
"""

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
    """A two-sided paired test over tasks."""

    p_value: float | None = None
    """The uncorrected p-value."""
    p_adjusted: float | None = None
    """The p-value after Holm's correction."""


class RateEstimate(Stored):
    """A rate with its uncertainty."""

    rate: float | None = None
    """The mean."""
    interval: Interval | None = None
    """Its 95% interval."""
    tasks: int | None = None
    """How many tasks it covers."""


class RewardEstimate(PairedTest):
    """One reward's mean, tested against `none`."""

    mean: float | None = None
    """The mean."""
    interval: Interval | None = None
    """Its 95% interval."""
    tasks: int | None = None
    """How many tasks it covers."""


class ConstraintRate(Stored):
    """Success on tasks with one kind of constraint."""

    tasks: int | None = None
    """How many there are."""
    success_rate: float | None = None
    """The share that succeeded."""


class PublishedScore(Stored):
    """A paper's score, as the recipe gives it."""

    rate: float
    """The score."""
    source: str = ""
    """Where it was published."""


class EnvSweep(PairedTest):
    """One value of an env's swept option, tested against the first value."""

    env: str
    """The env."""
    option: str
    """The swept option."""
    value: Any = None
    """This row's value."""


class Named(Stored):
    """The names that identify a row."""

    backbone: str
    """The backbone's label."""
    env: str = ""
    """The env's label, in a comparison."""
    setting: str = ""
    """The swept decoding, such as `steps=8`."""
    arm: str
    """The arm."""
    policy: str | None = None
    """The policy's label, in a comparison."""

    @property
    def arm_class(self) -> type[Arm]:
        """The class that says how this arm is shown. For a user's own arm, it is the base class."""
        return arm_named(self.arm)


class Row(Named):
    """The figures of one arm, for one backbone, env, decoding setting and policy."""

    model: str = ""
    """The backbone's hub id or folder."""
    kind: str = "diffusion"
    """`diffusion`, `autoregressive` or `endpoint`."""
    backbone_options: dict[str, Any] = {}
    """How the backbone was loaded."""
    revision: str | None = None
    """Its commit on the hub."""
    device: str | None = None
    """Where it ran."""
    dtype: str | None = None
    """Its precision."""
    description: str = ""
    """The arm in plain words."""
    chosen: dict[str, Any] = {}
    """What tuning chose for this arm, such as its anchor, on the first seed."""
    decoding_changes: dict[str, Any] = {}
    """What the arm changed in `decoding`, with the first seed."""
    sweep: dict[str, Any] = {}
    """The decoding keys that a sweep set for this row, such as `{"steps": 8}`."""
    env_sweep: EnvSweep | None = None
    """The value of the env's swept option."""
    decoding: dict[str, Any] = {}
    """The decoding at this setting."""
    prompt_template: Any = ""
    """The template around each prompt."""
    published: PublishedScore | None = None
    """A paper's score for comparison."""
    samples: str | None = None
    """The file of answers for EvalPlus."""
    predictions: list[str] = []
    """The files for SWE-bench's harness."""

    tasks: int
    """How many tasks were run."""
    problems: int | None = None
    """How many independent problems they come from."""
    seeds: int = 1
    """How many rollouts each task has."""
    unscored: int = 0
    """How many rollouts couldn't be scored, as after a grader fault."""
    statuses: dict[str, int] = {}
    """A count of rollouts for each test status."""
    no_replies: dict[str, int] = {}
    """A count of missing replies for each cause."""
    anchored_rate: float | None = None
    """The share of rollouts with an anchor."""
    anchor_share: float | None = None
    """The share of the output's characters that anchors supplied, ignoring white space."""
    anchor_answer_rate: float | None = None
    """The share of rollouts whose anchor holds the right final answer. It is null for code."""
    invalid_rate: float | None = None
    """The share of proposals that couldn't be pinned, and so ran with no anchor."""
    forward_passes: float | None = None
    """The backbone's mean passes per rollout, including those that place or rank anchors."""
    tries: float | None = None
    """The mean runs of a task's example tests."""
    flops: float | None = None
    """FLOPs per rollout, including the policy's. They are counted from the model's shape, without padding."""
    flops_per_token: float | None = None
    """The same per token of the answer."""
    seconds: float | None = None
    """Seconds per rollout, with the policy and without grading. Compile time counts towards the first arm."""
    peak_memory: int | float | None = None
    """Peak bytes: torch's on a GPU, and the whole process's on a CPU."""
    ar_ness: dict[str, dict[str, float | None] | None] = {}
    """How close the order of denoising is to left-to-right, as DiffuCoder's `local` and `global` AR-ness@k."""

    scored_tasks: int
    """How many tasks the score covers."""
    pass_rate: float | None = None
    """The share of rollouts whose tests pass."""
    success_rate: float | None = None
    """The share whose tests pass and whose constraints all hold. It is null where only rewards judge the tasks."""
    constraint_rate: float | None = None
    """The share whose constraints all hold."""
    syntax_rate: float | None = None
    """The share with valid syntax."""
    success_interval: Interval | None = None
    """The 95% interval of `success_rate`."""
    intervals: dict[str, Interval | None] = {}
    """The 95% intervals of the other rates."""
    pass_at_k: dict[str, RateEstimate] = {}
    """pass@k for each k."""
    by_constraint: dict[str, ConstraintRate] = {}
    """Success for each kind of constraint."""
    rewards: dict[str, RewardEstimate] = {}
    """Each reward before weighting, and their weighted `total`."""
    mean_reward: float | None = None
    """The weighted total, without the penalty for invalid proposals."""
    measures: dict[str, RateEstimate] = {}
    """A benchmark's own measures, such as edit similarity."""
    by_seed: dict[str, float | None] = {}
    """Each training seed's score."""
    seed_sd: float | None = None
    """The sample standard deviation of those scores."""

    p_value: float | None = None
    """The paired test of the score against `none`."""
    p_adjusted: float | None = None
    """The same after Holm's correction."""
    gained: list[str] | None = None
    """The tasks on which this row beats `none`."""
    lost: list[str] | None = None
    """The tasks on which `none` beats it."""
    against_policy: PairedTest = PairedTest()
    """The paired test against the arm `policy`."""

    key: RowKey = Field((), exclude=True, repr=False)
    """The row's names as a tuple. It isn't stored."""
    baseline: "Row | None" = Field(None, exclude=True, repr=False)
    """The `none` row that this one is tested against. It isn't stored."""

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
    """The env."""
    setting: str = ""
    """The swept decoding."""
    arm: str
    """`none` or `policy`."""
    policy: str | None = None
    """The policy's label."""
    first: str
    """One backbone."""
    second: str
    """The other."""
    first_setting: str
    """The `setting` that identifies the first backbone's row. It is empty if that backbone uses the swept value anyway.
    """
    second_setting: str
    """The same for the second."""
    only_first: int
    """On how many tasks the first does better."""
    only_second: int
    """On how many the second does."""
    tasks: int | None = None
    """How many were compared."""


class UnjudgedRow(Named):
    """A row that waits for SWE-bench's harness, and so has counts but no rate."""

    resolved: int
    """Patches that passed."""
    unresolved: int
    """Patches that failed."""
    unjudged: int
    """Patches that still wait."""
    reason: str = ""
    """Why they wait."""
    predictions: list[str] = []
    """The files for the harness."""


class Failure(Stored):
    """A backbone that couldn't run some or all of its rows."""

    backbone: str
    """Its label."""
    error: str = ""
    """The error message."""


class Round(Stored):
    """Validation after one stage of a run with `alongside`."""

    round: int
    """The round's number."""
    after: str
    """The stage that had just ended."""
    perplexity: float | None = None
    """The backbone's perplexity bound."""
    none: float | None = None
    """Success with no anchor."""
    policy: float | None = None
    """Success with the policy."""


class ValidationPoint(Stored):
    """The policy on validation tasks, at one step of GRPO."""

    step: int = 0
    """The step. Step 0 is the warm start."""
    success_rate: float | None = None
    """The share that succeeded."""
    reward: float | None = None
    """The mean total reward."""
    tasks: int | None = None
    """How many tasks these figures cover. A task that went unscored at any step is left out at all steps."""
    round: int | None = None
    """The round, with `alongside`."""

    @property
    def score(self) -> float:
        score = self.reward if self.success_rate is None else self.success_rate
        return math.nan if score is None else score


class Validation(Stored):
    """The validation curve of GRPO."""

    points: list[ValidationPoint] = []
    """Its points."""
    conclusion: str = ""
    """What GRPO gained, and which step's policy was kept."""


class RewardChange(Stored):
    """An edit to the rewards' code during training."""

    stage: str = "grpo"
    """The stage that was running."""
    step: int
    """The last step with the earlier code."""
    names: list[str] = []
    """What was edited."""
    round: int | None = None
    """The round, with `alongside`."""
    seed: int | None = None
    """The training seed."""


class Results(Stored):
    """Every figure of a run, a group of seeds or a comparison. Its attributes are the keys of results.json."""

    seed: int | None = None
    """A single run's seed."""
    backbone_revision: str | None = None
    """The hub commit of the run's backbone."""
    device: str | None = None
    """The run's device."""
    dtype: str | None = None
    """Its backbone's precision."""
    backbone_options: dict[str, Any] = {}
    """How its backbone was loaded."""
    decoding: dict[str, Any] = {}
    """Its decoding."""
    unseen_constraints: list[str] = []
    """Kinds of constraint that no training task has."""
    validation: Validation = Validation()
    """GRPO's validation curve."""
    rounds: list[Round] = []
    """Validation after each stage, with `alongside`."""
    date: str = ""
    """When the results were written."""
    version: str = ""
    """AnchorDLM's version."""
    seeds: list[int] = []
    """The seeds of the rollouts."""
    training_seeds: list[int] = []
    """The seeds of the pooled runs."""
    split: str = ""
    """`test` or `validation`."""
    processes: int | None = None
    """How many processes ran."""
    isolation: str | None = None
    """How the sandbox confined code."""
    statistics_version: int = STATISTICS_VERSION
    """2, or 1 for older results, which have bootstrap intervals and count a grader fault as a failure."""
    reward_weights: dict[str, float] = {}
    """Each reward's weight in the total."""
    rows: list[Row] = []
    """The figures of each arm."""
    pairs: list[Pair] = []
    """Tests between backbones."""
    unjudged: list[UnjudgedRow] = []
    """Rows that wait for SWE-bench's harness."""
    failures: list[Failure] = []
    """Backbones that failed."""
    rewards_digest: str | None = None
    """A digest of the rewards' code."""
    graded_by: str | None = None
    """A digest of the tasks, rewards and graders. If it changes, a rerun grades the saved rollouts again."""
    trained_with_rewards: list[str] = []
    """The rewards used in training, if the evaluation used different ones."""
    reward_changes: list[RewardChange] = []
    """Edits to rewards during training."""
    overlap_unchecked: list[str] = []
    """Models whose training tasks are unknown, so they may have seen the held-out tasks."""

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
    def read(cls, path: Path) -> Self:
        """Read a results.json."""
        return cls.from_dict(read_versioned(path, "results"), path.with_name(ROLLOUTS))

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
        """Return the results as a table, with a line for each arm and a column for each field.

        The main columns are `metric`, `score`, its 95% interval (`score_low`, `score_high`), `change` and `p_adjusted`.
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
    """Load the results in a folder. The public function of this name also lets a notebook show them."""
    return Results.read(results_file(folder))


def results_file(folder: str | Path) -> Path:
    """Return the results.json that a folder holds, or that is named directly."""
    path = Path(folder).expanduser()
    if not path.is_file() and path.name != RESULTS:
        path /= RESULTS
    if not path.is_file():
        raise InputError(
            f"{path.parent} has no results.json. Name the --out folder of a finished train or compare; "
            "if the run was cut short, the same command resumes it."
        )
    return path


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

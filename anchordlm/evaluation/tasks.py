"""The tasks of an evaluation: which are used, what their grades depend on, and whether they fit a backbone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from pydantic import Field

from anchordlm.backbones.codec import Codec
from anchordlm.core.anchor_settings import Template, anchors_of
from anchordlm.core.decoding import LEFT_TO_RIGHT_KEYS, Decoding
from anchordlm.core.fingerprint import fingerprint
from anchordlm.core.task import Splits, Task, name_task_in_errors
from anchordlm.policy.proposals import canvas_length
from anchordlm.rewards.grader import Grader
from anchordlm.utils.digests import data_digest, derive_seed, digest, is_ours
from anchordlm.utils.errors import InputError
from anchordlm.utils.validation import Settings


class EvalSplit(Settings):
    """Which held-out tasks are evaluated, and how the baseline arms are tuned."""

    split: Literal["test", "validation"] = "test"
    """The split to report on. Use `validation` while you are tuning."""
    tasks: int | None = Field(default=None, gt=0)
    """Evaluate at most this many tasks, the same ones for every seed. By default all are evaluated."""
    fixed_candidates: int = Field(default=16, gt=0)
    """The number of anchors that the arm `fixed` tries."""
    fixed_tasks: int = Field(default=100, gt=0)
    """The number of validation tasks on which arms such as `fixed` and `none_tuned` are tuned."""
    overlap: Literal["refuse", "drop", "keep"] = "refuse"
    """What to do if a held-out task is also in the training data: `refuse` to run, `drop` the overlap, or `keep` it
    with a warning. Case and spacing are ignored, but paraphrases go unseen.

    This covers training tasks and `finetune.data`. A document overlaps if it contains a task's prompt, reference,
    description or starter code. Text under 40 characters usually doesn't count.

    A backbone that was trained here keeps digests of its data in `training_record.npy`, so later runs check it too.
    Its training can't be undone, so in that case `drop` removes the held-out tasks, not the training data. Other
    backbones' data can't be checked.
    """


@dataclass(frozen=True, eq=False)
class EnvSpec:
    """A loaded environment, with the settings that choose its tasks for an evaluation."""

    title: str
    splits: Splits
    settings: EvalSplit
    sweep: dict[str, Any] | None = None  # the env, option and value, if one of its options is swept
    left_out: frozenset[str] = frozenset()  # the ids of held-out tasks that a model has been trained on
    _grading_keys: dict[tuple[Any, ...], str] = field(default_factory=dict, init=False, repr=False)

    @property
    def whole_split(self) -> Sequence[Task]:
        return getattr(self.splits, self.settings.split)

    @cached_property
    def tasks(self) -> Sequence[Task]:
        """The held-out tasks that are evaluated."""
        return sample([task for task in self.whole_split if task.task_id not in self.left_out], self.settings.tasks)

    @cached_property
    def tuning_tasks(self) -> Sequence[Task]:
        """The validation tasks on which a tuned arm makes its choice."""
        return sample(self.splits.validation, self.settings.fixed_tasks)

    @cached_property
    def has_drafts(self) -> bool:
        return any(task.draft is not None for task in self.whole_split)

    @cached_property
    def has_examples(self) -> bool:
        return any(task.examples for task in self.whole_split)

    @property
    def left_to_right_keys(self) -> set[str]:
        """The keys of the decoding that a left-to-right model reads on these tasks."""
        return LEFT_TO_RIGHT_KEYS | {"tries"} if self.has_drafts else LEFT_TO_RIGHT_KEYS

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.whole_split)

    def graded_by(self, grader: Grader, split: str | None = None) -> str:
        """Return a digest of all that a split's grades depend on. The default is the held-out split."""
        split = split or self.settings.split
        key = split, grader.identity, grader.built_at
        if key not in self._grading_keys:
            tasks = getattr(self.splits, split)
            self._grading_keys[key] = digest([fingerprint(tasks), grader.identity, _user_data_digests(tasks, grader)])
        return self._grading_keys[key]


def _user_data_digests(tasks: Sequence[Task], grader: Grader) -> list[str]:
    """Digest the data files that the user's verifiers name, and the columns that the user's rewards may read."""
    verifiers = {}
    for task in tasks:
        if task.verifier and not is_ours(task.verifier):
            function = getattr(task.verifier, "func", task.verifier)  # partials and closures of one function count once
            verifiers[getattr(function, "__code__", type(task.verifier))] = task.verifier
    found = [data_digest(verifier, {}, grader.built_at) for verifier in verifiers.values()]
    if not all(is_ours(reward.source) for reward in grader.rewards):
        found.append(digest(dict(task.columns) for task in tasks))
    return found


def sample(tasks: Sequence[Task], count: int | None) -> Sequence[Task]:
    """Return at most `count` tasks, in their order. Every seed gets the same ones, and a larger count keeps them."""
    if count is None:
        return tasks
    chosen = set(sorted((task.task_id for task in tasks), key=derive_seed)[:count])
    return [task for task in tasks if task.task_id in chosen]


def check_task(task: Task, codec: Codec, decoding: Decoding) -> None:
    """Raise unless the task fits the backbone's context, and the decoding has enough steps for its canvas."""
    decoding.check_steps(codec.canvas(codec.prompt(task), decoding.length).length)


def check_tasks(tasks: Sequence[Task], codec: Codec, decoding: Decoding) -> None:
    """Run `check_task` on each task. An error names the task."""
    for task in tasks:
        with name_task_in_errors(task):
            check_task(task, codec, decoding)


def check_templates(templates: Mapping[str, Template], tasks: Sequence[Task], codec: Codec, decoding: Decoding) -> None:
    """Raise if a template doesn't fit even the longest of the tasks' canvases."""
    for name, template in templates.items():
        try:
            codec.pin(anchors_of(template), max(canvas_length(codec.prompt(task), decoding.length) for task in tasks))
        except InputError as error:
            raise InputError(f"templates.{name}: {error}") from None

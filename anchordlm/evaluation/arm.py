"""The `Arm` interface: what a row of the results table needs, what it costs and how it is shown.

Recipes and reports read arms' attributes, so this module, arms.py and tuned_arms.py don't import torch.
"""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from anchordlm.backbones.codec import Codec
from anchordlm.core.anchor_settings import AnchorLimits, Template
from anchordlm.core.canvas import Anchor, are_anchors
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import Splits, Task, with_hole_length
from anchordlm.evaluation.tasks import EnvSpec, check_tasks, check_templates
from anchordlm.policy.proposals import Proposal
from anchordlm.utils import digests
from anchordlm.utils.digests import derive_seed
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log

if TYPE_CHECKING:
    from anchordlm.evaluation.records import ArmRunner, PolicySpec
    from anchordlm.rollouts.record_files import Record

BASELINE = "none"  # the name of the arm that all others are tested against
POLICY = "policy"  # the name of the arm under study
Requirement = Callable[[EnvSpec], str | None]  # says what an env lacks for an arm to run, if anything


@dataclass(frozen=True)
class UnitCosts:
    """What a pilot has measured, from which arms estimate their time. The first five are seconds for one task."""

    rollout: float  # at a given length, with any anchors
    no_anchor: float  # which includes choosing a hole's length
    full_steps: float  # with one token a step
    matched: float  # with no anchor, and the policy's compute
    proposal: float
    decoding: Decoding
    other_decodings: int  # how many a search tries besides `decoding`
    menu_choices: float | None = None  # if the policy picks from a menu, the distinct picks of all arms for one task


class Arm:
    """One way to answer the held-out tasks, which is a row of the results table.

    Subclass it, override `anchors`, `decoding` or both, and list it among the arms as `file.py:Class`. It gets the same
    tasks and noise as the other arms, and paired tests against `none` and `policy`.

    Attributes:
        name: The row's name. The default is the class's name.
        description: The row's explanation in the report.
        borrows_anchors: Set it to get the policy's anchors in `self.policy_anchors[task.task_id]`. The row's cost then
            includes the policy's.
        is_tuned: Set it if the arm reads validation tasks. `compare` then runs it again if those tasks change.
        sees_all_tasks: Set it if one task's answer depends on the other held-out tasks. `compare` then runs the whole
            arm again if you add tasks.

    Examples:
        >>> class Opening(Arm):
        ...     description = "every answer opens with def"
        ...
        ...     def anchors(self, task, rng):
        ...         return [Anchor("def", 0)]
    """

    name: ClassVar[str] = ""
    description: ClassVar[str] = ""

    # What it needs. Most of these are part of the name under which a comparison saves its rollouts.
    requirements: ClassVar[Sequence[Requirement]] = ()
    needs_policy: ClassVar[bool] = False
    borrows_anchors: ClassVar[bool] = False
    is_tuned: ClassVar[bool] = False  # it chooses on validation tasks, and may use the policy if there is one
    sees_all_tasks: ClassVar[bool] = False
    is_random: ClassVar[bool] = True  # it depends on the seed, even where denoising doesn't
    depends_on_limits: ClassVar[bool] = True  # on the number and length of anchors
    pins_exactly: ClassVar[bool] = False  # it asks about the very position that it names, so its anchors don't snap
    uses_backbone: ClassVar[bool] = True
    reads_reference: ClassVar[bool] = False  # so it has the true length of a hole, and is no rival to the policy
    is_tuned_to_policy: ClassVar[bool] = False  # its search uses the policy's rollouts or menus, so it has its limits
    shares_menu_rollouts: ClassVar[bool] = False  # if the policy has a menu, that holds all its anchors
    ignores_drafts: ClassVar[bool] = (
        False  # it answers from the prompt alone, so it is left out where tasks have drafts
    )
    tests_anchors: ClassVar[bool] = False  # it asks about a policy's anchors, so it is left out beside a reviser
    revises: ClassVar[bool] = False  # it runs only where tasks have drafts, or beside a reviser

    # How a report shows it. Results hold only an arm's name and description, so these are read of built-in arms alone.
    in_brief: ClassVar[str] = ""  # what it is, in words that need no manual and fit the terminal's table
    question: ClassVar[str] = ""  # what a comparison with it answers
    note_if_below_policy: ClassVar[str] = ""
    only_changes_decoding: ClassVar[bool] = False
    spends_policy_compute: ClassVar[bool] = False  # so the reader is told if it falls short
    is_tuned_baseline: ClassVar[bool] = False  # its score is quoted beside the policy's
    is_warm_start: ClassVar[bool] = False  # it is the policy before GRPO

    # These follow from the rest.
    is_baseline: ClassVar[bool] = False
    is_policy: ClassVar[bool] = False
    is_main: ClassVar[bool] = False  # the baseline or the policy; all other arms are controls
    is_builtin: ClassVar[bool] = False
    depends_on_policy: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)
        cls.is_baseline, cls.is_policy = cls.name == BASELINE, cls.name == POLICY
        cls.is_main = cls.is_baseline or cls.is_policy
        cls.is_builtin = digests.is_ours(cls)
        cls.needs_policy = cls.needs_policy or cls.borrows_anchors
        cls.depends_on_policy = cls.needs_policy or cls.is_tuned
        cls.tests_anchors = cls.tests_anchors or cls.borrows_anchors
        cls.ignores_drafts = cls.ignores_drafts or cls.tests_anchors

    @classmethod
    def describe(cls, env: EnvSpec) -> str:
        """Return the arm in plain words, for a row on this env."""
        return cls.description

    @classmethod
    def skip_reason(cls, env: EnvSpec, policy: PolicySpec | None) -> str | None:
        """Return why the arm can't run, or None if it can. If `policy` is None, check only that the env suits it."""
        return next(filter(None, (requirement(env) for requirement in cls.requirements)), None)

    @classmethod
    def seconds(cls, env: EnvSpec, costs: UnitCosts) -> float:
        """Estimate how long the arm takes, with any search on validation tasks."""
        return len(env.tasks) * costs.rollout

    @classmethod
    def identity(cls, env: EnvSpec) -> list[Any]:
        """Return what saved rollouts depend on besides the attributes. A user's code may read any field of a task."""
        return [] if cls.is_builtin else [digests.code_digest(cls), env.fingerprint]

    def __init__(self, runner: ArmRunner) -> None:
        """In a run with several processes, each one builds the arm and answers its own share of the tasks."""
        self.runner = runner
        self.borrowed: dict[str, Record] = {}
        if self.borrows_anchors:
            self.borrowed = {record["task_id"]: record for record in runner.records_of(POLICY)}
        self.policy_anchors = {
            task_id: [Anchor(**anchor) for anchor in (*record["anchors"], *record.get("cut_off", ()))]
            for task_id, record in self.borrowed.items()
        }
        try:
            self.engine = runner.engine.with_decoding(**self.decoding())
        except InputError as error:
            raise InputError(f"The decoding of the arm '{self.name}': {error}") from None
        if self.policy_anchors:
            self.engine = replace(self.engine, limits=self._limits_that_fit_policy_anchors())

    def _limits_that_fit_policy_anchors(self) -> AnchorLimits:
        """A template on a policy's menu may exceed the policy's limits, and a control must be able to pin it too."""
        limits, pinned, encode = self.engine.limits, self.policy_anchors.values(), self.engine.backbone.codec.encode
        tokens = [len(encode(anchor.text)) for anchors in pinned for anchor in anchors]
        most = {
            "max_anchors": max(limits.max_anchors, *map(len, pinned)),
            "max_tokens": max([limits.max_tokens, *tokens]),
        }
        return limits.model_copy(update=most)

    def decoding(self) -> dict[str, Any]:
        """Return changes to the decoding, such as `{"steps": 8}`. The recipe's own is `self.runner.engine.decoding`."""
        return {"snap": 0} if self.pins_exactly else {}

    def anchors(self, task: Task, rng: random.Random) -> Sequence[Anchor]:
        """Return the anchors to pin, within the policy's limits. `rng` depends only on the seed and the task."""
        return ()

    def length(self, task: Task) -> int | None:
        """Return a length for a hole of unknown length, or None to let the sampler choose.

        With `borrows_anchors`, the default is the length that the policy chose.
        """
        return self.borrowed[task.task_id]["length"] if self.borrowed else None

    def propose(self, tasks: Sequence[Task]) -> list[Proposal]:
        """Return each task's length and anchors, checked against the limits as a policy's are."""
        proposals = []
        for task in tasks:
            length = self.length(task) if task.is_open else None
            sized = with_hole_length(task, length)
            anchors = self.anchors(sized, random.Random(derive_seed(self.runner.seed, "arm", task.task_id)))
            if not are_anchors(anchors):
                raise InputError(f"The arm '{self.name}' must return a list of Anchors, not {anchors!r:.80}.")
            proposals.append(replace(self.engine.checked_proposal(sized, anchors), length=length))
        return proposals

    def records(self, tasks: Sequence[Task]) -> list[Record]:
        """Answer the tasks, and return a record of rollouts.jsonl for each."""
        return self.runner.roll_out(self.engine, tasks, self.propose, self.borrowed)


def runnable_arms(
    arms: Sequence[type[Arm]], env: EnvSpec, policies: Sequence[PolicySpec], were_named: bool
) -> Iterator[tuple[type[Arm], PolicySpec | None]]:
    """Yield each arm that can run, once for each policy that it uses. Skipping one that the user named is a warning."""
    report = log.warning if were_named else log.info
    opening = f"On {env.title} the" if env.title else "The"
    for arm in arms:
        used: Sequence[PolicySpec | None] = policies if policies and arm.depends_on_policy else [None]
        for policy in used:
            beside = [policy] if policy else policies
            if mismatch := revising_mismatch(arm, env, bool(beside) and all(each.card.revises for each in beside)):
                reason: str | None = mismatch
            else:
                reason = "there is no policy" if arm.needs_policy and not policy else arm.skip_reason(env, policy)
            if not reason:
                yield arm, policy
            elif were_named or not (arm.revises and mismatch):
                report("%s %s arm is left out, because %s.", opening, arm.name, reason)


def revising_mismatch(arm: type[Arm], env: EnvSpec, policy_revises: bool) -> str | None:
    """Return why an arm doesn't suit an evaluation that revises drafts, or one that doesn't. None means it suits."""
    if arm.ignores_drafts and env.has_drafts:
        return "the tasks have drafts, which it would ignore"
    if arm.tests_anchors and policy_revises:
        return "the policy revises a draft, and proposes no anchors"
    return "no draft is revised" if arm.revises and not (env.has_drafts or policy_revises) else None


def check_arms(
    arms: Sequence[type[Arm]],
    templates: Mapping[str, Template],
    splits: Splits,
    split: str,
    codec: Codec,
    decoding: Decoding,
) -> None:
    """Raise, before any weights load, if a training run couldn't evaluate these arms on `split` at its end."""
    tuned = [arm.name for arm in arms if arm.is_tuned]
    if tuned and not splits.validation:
        raise InputError(
            f"The env has no validation tasks for the {tuned[-1]} arm to choose on. Add some, or loosen its options."
        )
    check_templates(templates, [*splits.train, *splits.validation, *splits.test], codec, decoding)
    if any(arm.reads_reference for arm in arms):
        holes = [task for task in getattr(splits, split) if task.is_open and task.reference]
        try:
            check_tasks([with_hole_length(task, len(codec.encode(task.reference))) for task in holes], codec, decoding)
        except InputError as error:
            raise InputError(f"The arms oracle and true_length give a hole its reference's length. {error}") from None


def estimate_seconds(arms: Sequence[type[Arm]], env: EnvSpec, costs: UnitCosts) -> float:
    """Estimate how long evaluating these arms takes. Arms that pick the same choice of a menu share its rollout."""
    arms = [arm for arm in arms if not arm.skip_reason(env, None)]
    if costs.menu_choices is None:
        return sum(arm.seconds(env, costs) for arm in arms)
    picks = min(sum(arm.shares_menu_rollouts for arm in arms), costs.menu_choices)
    others = sum(arm.seconds(env, costs) for arm in arms if not arm.shares_menu_rollouts)
    return len(env.tasks) * picks * costs.rollout + others

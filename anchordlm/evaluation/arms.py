"""An arm is one way to answer the held-out tasks. Each control arm rules out one reason for a policy to look good.

All arms share their tasks and denoising noise. Each costs one rollout for each task, unless its entry says otherwise.
An arm that can't run is left out, and the log says why.

A *tuned* arm first runs each of its candidates on validation tasks. It keeps the one with the most successes, and the
reward breaks ties.

Arms that revise drafts may run the example tests as often as a reviser may. They don't edit a draft that meets its
constraints and passes its examples. If there are no examples, the draft must instead compile and use no undefined name.
"""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from anchordlm.backbones.codec import Codec
from anchordlm.backbones.settings import SCRATCH
from anchordlm.core.anchor_settings import Template, anchors_of
from anchordlm.core.canvas import Anchor
from anchordlm.core.chat import append_line
from anchordlm.core.task import TEXT, Task
from anchordlm.evaluation.arm import BASELINE, POLICY, Arm, UnitCosts, revising_mismatch
from anchordlm.evaluation.tasks import EnvSpec
from anchordlm.evaluation.tuned_arms import (
    BestOfN,
    Fixed,
    FixedLength,
    Mutations,
    RandomSpans,
    Resample,
    TunedDecoding,
    Untrained,
    matched_steps,
    needs_open_holes,
)
from anchordlm.policy.proposals import Proposal, write_anchors
from anchordlm.utils.digests import Verbatim, derive_seed
from anchordlm.utils.errors import InputError
from anchordlm.utils.plugins import find_class

if TYPE_CHECKING:
    from anchordlm.evaluation.records import ArmRunner, PolicySpec
    from anchordlm.rollouts.record_files import Record

ONE_TOKEN_A_STEP = {"steps": None, "schedule": "even", "threshold": None, "remask": None}


def _needs_references(env: EnvSpec) -> str | None:
    return None if all(task.reference for task in env.tasks) else "not every held-out task has a reference"


# Arms with no anchor.


class NoAnchor(Arm):
    """Decodes with no anchor, or returns the task's draft if it has one. All other arms are compared with this one."""

    name, description = BASELINE, "no anchor"
    in_brief = "no anchors"
    question = "It is the baseline."
    is_random = depends_on_limits = False
    only_changes_decoding = shares_menu_rollouts = True

    @classmethod
    def seconds(cls, env: EnvSpec, costs: UnitCosts) -> float:
        return len(env.tasks) * costs.no_anchor

    @classmethod
    def describe(cls, env: EnvSpec) -> str:
        return "the draft as it is" if env.has_drafts else cls.description

    def records(self, tasks: Sequence[Task]) -> list[Record]:
        if not self.runner.env.has_drafts:
            return super().records(tasks)
        return self.runner.roll_out(self.engine, tasks, self.engine.drafts_as_they_are)


class FullSteps(Arm):
    """Decodes with no anchor and one token a step, to show what more steps would gain. It costs a pass for each token.

    DiffusionGemma instead takes its default number of steps.
    """

    name, description = "none_full", "no anchor, one token a step"
    in_brief = "no anchors, one token a step"
    question = "What do more steps buy?"
    is_random = depends_on_limits = False
    only_changes_decoding = ignores_drafts = True

    @classmethod
    def seconds(cls, env: EnvSpec, costs: UnitCosts) -> float:
        return len(env.tasks) * costs.full_steps

    def decoding(self) -> dict[str, Any]:
        return ONE_TOKEN_A_STEP


class MatchedCompute(Arm):
    """Decodes with no anchor, and with enough extra steps to match the policy's FLOPs.

    It shows whether the policy wins by compute alone. Steps are limited to one for each token, and the report says if
    that leaves it with fewer FLOPs.
    """

    name, description = "none_matched", "no anchor, with the policy's compute"
    in_brief = "no anchors, the policy's compute"
    question = "Is the anchor worth its cost?"
    is_random = False
    needs_policy = sees_all_tasks = only_changes_decoding = spends_policy_compute = ignores_drafts = True

    @classmethod
    def seconds(cls, env: EnvSpec, costs: UnitCosts) -> float:
        return len(env.tasks) * costs.matched

    def decoding(self) -> dict[str, Any]:
        return matched_steps(self.runner)


class TrueLength(Arm):
    """Gives each hole of unknown length its reference's length and no anchor, to show what the length is worth."""

    name, description = "true_length", "no anchor, and the reference's length"
    in_brief = "told the answer's length"
    question = "What is the right length worth?"
    is_random = depends_on_limits = False
    reads_reference = shares_menu_rollouts = ignores_drafts = True
    requirements = needs_open_holes, _needs_references

    def length(self, task: Task) -> int | None:
        return self.engine.true_length(task)


# The policy, and controls that change what it proposed.


class TrainedPolicy(Arm):
    """Runs the trained policy greedily. Its cost includes the policy's own FLOPs and passes."""

    name, description = POLICY, "the trained policy"
    in_brief = "the trained policy"
    question = "It is the method under study."
    is_random = False
    needs_policy = shares_menu_rollouts = True

    @classmethod
    def seconds(cls, env: EnvSpec, costs: UnitCosts) -> float:
        return len(env.tasks) * (costs.proposal + costs.rollout)

    def __init__(self, runner: ArmRunner) -> None:
        super().__init__(runner)
        self.proposer = runner.load_policy(before_grpo=self.is_warm_start).proposer(runner.engine.context, runner.tasks)

    def propose(self, tasks: Sequence[Task]) -> list[Proposal]:
        return self.proposer(tasks)


class WarmStartPolicy(TrainedPolicy):
    """Runs the policy as it was before GRPO, to show what reinforcement learning added."""

    name, description = "warm_start", "the policy before GRPO"
    in_brief = "the policy before RL"
    question = "Did reinforcement learning add anything?"
    is_warm_start = True

    @classmethod
    def skip_reason(cls, env: EnvSpec, policy: PolicySpec | None) -> str | None:
        return f"{policy.folder} has no warm_start beside it" if policy and not policy.warm_start.is_dir() else None


class Shuffled(Arm):
    """Gives each task another task's anchors from the policy, to show whether an anchor must suit its task."""

    name, description = "shuffled", "another task's anchor"
    in_brief = "another task's anchor"
    question = "Does the anchor's content matter?"
    borrows_anchors = sees_all_tasks = True

    @classmethod
    def skip_reason(cls, env: EnvSpec, policy: PolicySpec | None) -> str | None:
        return "there is no other task" if len(env.tasks) < 2 else None

    def __init__(self, runner: ArmRunner) -> None:
        """Each task takes the anchors of the next in a random ring, so the arm as a whole pins what the policy did."""
        super().__init__(runner)
        ring = random.Random(derive_seed(runner.seed, "shuffled")).sample(list(self.borrowed), len(self.borrowed))
        self.donors = dict(zip(ring, [*ring[1:], ring[0]], strict=True))

    def anchors(self, task: Task, rng: random.Random) -> Sequence[Anchor]:
        """Return the donor's anchors, moved left together as far as a shorter hole needs."""
        anchors, encode = self.policy_anchors[self.donors[task.task_id]], self.engine.backbone.codec.encode
        excess = max((each.position + len(encode(each.text)) for each in anchors), default=0) - self.engine.length(task)
        return [Anchor(old.text, old.position - excess) if 0 < excess <= old.position else old for old in anchors]


class RandomPosition(Arm):
    """Pins the policy's text at another, uniformly drawn position, to show whether the position matters."""

    name, description = "random_position", "the policy's span somewhere else"
    in_brief = "the policy's anchor, misplaced"
    question = "Does the anchor's position matter?"
    borrows_anchors = pins_exactly = True

    def anchors(self, task: Task, rng: random.Random) -> Sequence[Anchor]:
        codec = self.engine.backbone.codec
        return move_at_random(self.policy_anchors[task.task_id], codec, self.engine.length(task), rng)


def move_at_random(anchors: Sequence[Anchor], codec: Codec, length: int, rng: random.Random) -> list[Anchor]:
    """Move each anchor to another place, drawn uniformly from those where it fits. It stays if there is none."""
    moved = list(anchors)
    for index, anchor in enumerate(anchors):
        for position in rng.sample(range(length), length):
            trial = [*moved[:index], Anchor(anchor.text, position), *moved[index + 1 :]]
            if position != codec.start(anchor, length) and codec.fits(trial, length):
                moved = trial
                break
    return moved


class InPrompt(Arm):
    """Adds the policy's text to the prompt and pins nothing, to show whether a hint would do as well.

    For a hole, the hint is a comment on the first line. A tiny backbone that never saw such prompts fails on them.
    """

    name, description = "in_prompt", "the policy's span in the prompt"
    in_brief = "the anchor put in the prompt"
    question = "Must the words be pinned in the answer?"
    borrows_anchors, is_random = True, False

    def anchors(self, task: Task, rng: random.Random) -> Sequence[Anchor]:
        return self.policy_anchors[task.task_id]

    def records(self, tasks: Sequence[Task]) -> list[Record]:
        return self.runner.roll_out(self.engine, tasks, self.propose, self.borrowed, _with_hint)


def _with_hint(task: Task, anchors: Sequence[Anchor]) -> Task:
    """Add the anchors' text after the prompt. For a hole it goes on a first line, which in a program is a comment."""
    if not anchors:
        return task
    spans = " ... ".join(anchor.text for anchor in anchors)
    if task.hole is None:
        return replace(task, prompt=append_line(task.statement, f"Include this text: {spans}"), constraints=())
    marker = {"python": "# ", TEXT: ""}.get(task.language, "// ")
    comment = f"{marker}The missing part includes: {' '.join(spans.split())}\n"
    return replace(task, hole=replace(task.hole, prefix=comment + task.hole.prefix))


class PolicyAlone(Arm):
    """Has the policy's pretrained base model answer by itself, to show whether the backbone is needed."""

    name, description = "policy_alone", "the policy's base model alone"
    in_brief = "the policy's base model alone"
    question = "Is the backbone needed?"
    needs_policy = tests_anchors = True
    depends_on_limits = uses_backbone = False

    @classmethod
    def skip_reason(cls, env: EnvSpec, policy: PolicySpec | None) -> str | None:
        is_from_scratch = policy and policy.card.base_model == SCRATCH
        return "the policy was trained from scratch, and has no base model" if is_from_scratch else None

    def __init__(self, runner: ArmRunner) -> None:
        super().__init__(runner)
        self.answer = runner.load_base_model()

    def records(self, tasks: Sequence[Task]) -> list[Record]:
        return self.answer(tasks)


class GuessAlone(Arm):
    """Takes the policy's likeliest guess at a hole as the answer, to show what the backbone adds."""

    name, description = "guess_alone", "the policy's own guess as the whole answer"
    in_brief = "the policy's own guess alone"
    question = "Does the backbone add to what the policy knows?"
    borrows_anchors, is_random = True, False

    @classmethod
    def skip_reason(cls, env: EnvSpec, policy: PolicySpec | None) -> str | None:
        guesses = policy and policy.card.makes_guesses and all(task.hole for task in env.tasks)
        return None if guesses else "the policy makes no guesses here"

    def records(self, tasks: Sequence[Task]) -> list[Record]:
        return self.runner.grade_guesses(tasks, self.borrowed)


# Arms whose anchors come from no policy.


class Oracle(Arm):
    """Pins random spans of the reference at their true positions, to show what a correct hint is worth.

    A hole gets its true length too. This is no upper bound, since a policy can pick a more useful span.
    """

    name, description = "oracle", "a span of the reference at its true place"
    in_brief = "given a piece of the answer"
    question = "What is a random hint from a known right answer worth? It is no upper bound on the policy."
    note_if_below_policy = (
        "It is no upper bound: it pins a random span of one known right answer, whether or not that span helps the "
        "backbone."
    )
    reads_reference = pins_exactly = tests_anchors = True
    requirements = (_needs_references,)

    def length(self, task: Task) -> int | None:
        return self.engine.true_length(task)

    def anchors(self, task: Task, rng: random.Random) -> Sequence[Anchor]:
        return self.engine.spans(task, task.reference, rng)


class Templated(Arm):
    """Pins a recipe's template, whatever the limits on anchors are. A hole that it doesn't fit gets no anchor."""

    is_random = depends_on_limits = False
    pins_exactly = ignores_drafts = True
    template: ClassVar[tuple[Anchor, ...]]

    @classmethod
    def identity(cls, env: EnvSpec) -> list[Any]:
        return [tuple(Verbatim(f"Anchor(text={each.text!r}, position={each.position})") for each in cls.template)]

    def propose(self, tasks: Sequence[Task]) -> list[Proposal]:
        text, codec = write_anchors(self.template), self.engine.backbone.codec
        pinned, refused = Proposal(text, self.template), Proposal(text, invalid="out_of_range")
        return [pinned if codec.fits(self.template, self.engine.length(task)) else refused for task in tasks]


ARMS: dict[str, type[Arm]] = {  # in the order of a comparison's rows
    arm.name: arm
    for arm in (
        NoAnchor,
        FullSteps,
        MatchedCompute,
        TunedDecoding,
        BestOfN,
        Resample,
        RandomSpans,
        Mutations,
        FixedLength,
        TrueLength,
        Untrained,
        WarmStartPolicy,
        Fixed,
        Shuffled,
        RandomPosition,
        InPrompt,
        PolicyAlone,
        GuessAlone,
        TrainedPolicy,
        Oracle,
    )
}
TRAINING_ARMS = (NoAnchor, TunedDecoding, FullSteps, WarmStartPolicy, Fixed, RandomPosition, TrainedPolicy, Oracle)
_REVISING_ARMS = (TunedDecoding, BestOfN, Resample, RandomSpans, Mutations, Untrained, WarmStartPolicy, TrainedPolicy)


def reviser_arms(env: EnvSpec) -> list[str]:
    """Return the arms that a reviser's run has by default. Those that need validation tasks stay only if it has any."""
    arms = [arm for arm in _REVISING_ARMS if not (revising_mismatch(arm, env, True) or arm.skip_reason(env, None))]
    return [BASELINE, *(arm.name for arm in arms if arm is not Mutations or env.has_drafts)]


def arm_named(name: str) -> type[Arm]:
    """Return the built-in arm of a name in stored results. Any other name gets `Arm`, with its neutral defaults."""
    return ARMS.get(name, Arm)


def find_arms(names: Sequence[str], templates: Mapping[str, Template] | None = None) -> list[type[Arm]]:
    """Return the classes of a recipe's arms: the baseline, then those that it names, then one for each template."""
    arms = list(dict.fromkeys(find_class(name, ARMS, Arm, "arm") for name in [BASELINE, *names]))
    for name, template in (templates or {}).items():
        anchors = anchors_of(template)
        arms.append(type(name, (Templated,), {"template": anchors, "description": f"always {write_anchors(anchors)}"}))
    taken = dict(ARMS)
    for arm in arms:
        if taken.setdefault(arm.name, arm) is not arm or not arm.name.isidentifier():
            raise InputError(f"An arm can't be called '{arm.name}'. Give it a name of its own, as for a variable.")
    return arms

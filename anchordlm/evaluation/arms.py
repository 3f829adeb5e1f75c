"""The table of arms. Each rules out one wrong reason for a policy to look good. Nothing here imports torch."""

import random
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from anchordlm.backbones.settings import SCRATCH
from anchordlm.core.canvas import Anchor
from anchordlm.core.task import Task
from anchordlm.core.templates import Template, anchors_of
from anchordlm.evaluation import controls
from anchordlm.evaluation.arm import Arm
from anchordlm.evaluation.tuned_arms import (
    BestOfN,
    Fixed,
    FixedLength,
    MatchedCompute,
    TunedDecoding,
    Untrained,
    lengths_are_given,
)
from anchordlm.policy.format import Proposal, write_anchors
from anchordlm.utils.errors import InputError
from anchordlm.utils.plugins import find_class
from anchordlm.utils.seeds import derive_seed

if TYPE_CHECKING:
    from anchordlm.evaluation.runner import ArmRunner
    from anchordlm.evaluation.specs import EnvSpec, PolicySpec

ONE_TOKEN_A_STEP = {"steps": None, "schedule": "even", "threshold": None, "remask": None}


class NoAnchor(Arm):
    name, description = "none", "no anchor"
    is_random = pins_anchors = False


class FullSteps(NoAnchor):
    name, description = "none_full", "no anchor, one token a step"

    def decoding(self) -> dict[str, Any]:
        return ONE_TOKEN_A_STEP


class TrueLength(NoAnchor):
    name, description = "true_length", "no anchor, and the reference's length"

    @classmethod
    def obstacle(cls, env: "EnvSpec", policy: "PolicySpec | None") -> str | None:
        return lengths_are_given(env) or Oracle.obstacle(env, policy)

    def length(self, task: Task) -> int | None:
        return self.engine.true_length(task)


class TrainedPolicy(Arm):
    name, description = "policy", "the trained policy"
    needs_policy, is_random = True, False

    def __init__(self, runner: "ArmRunner") -> None:
        super().__init__(runner)
        self.proposer = runner.policy_proposer(runner.cell.runnable, before_grpo=self.name == "warm_start")

    def propose(self, tasks: Sequence[Task]) -> list[Proposal]:
        return self.proposer(tasks)


class WarmStartPolicy(TrainedPolicy):
    name, description = "warm_start", "the policy before GRPO"

    @classmethod
    def obstacle(cls, env: "EnvSpec", policy: "PolicySpec | None") -> str | None:
        return f"{policy.folder} has no warm_start beside it" if policy and not policy.warm_start.is_dir() else None


class Shuffled(Arm):
    name, description = "shuffled", "another task's anchor"
    borrows_anchors = sees_all_tasks = True

    def __init__(self, runner: "ArmRunner") -> None:
        super().__init__(runner)
        self.donors = controls.donors(list(self.borrowed), random.Random(derive_seed(runner.seed, "shuffled")))

    @classmethod
    def obstacle(cls, env: "EnvSpec", policy: "PolicySpec | None") -> str | None:
        return "there is no other task" if len(env.tasks) < 2 else None

    def anchors(self, task: Task, rng: random.Random) -> Sequence[Anchor]:
        theirs = self.policy_anchors[self.donors[task.task_id]]
        return controls.drawn_in(theirs, self.engine.backbone.codec, self.engine.length(task))


class RandomPosition(Arm):
    name, description = "random_position", "the policy's span somewhere else"
    borrows_anchors = True

    def decoding(self) -> dict[str, Any]:
        return {"snap": 0}  # its question is about the very place that it names

    def anchors(self, task: Task, rng: random.Random) -> Sequence[Anchor]:
        codec = self.engine.backbone.codec
        return controls.move_at_random(self.policy_anchors[task.task_id], codec, self.engine.length(task), rng)


class InPrompt(Arm):
    name, description = "in_prompt", "the policy's span in the prompt"
    borrows_anchors, is_random = True, False

    def anchors(self, task: Task, rng: random.Random) -> Sequence[Anchor]:
        return self.policy_anchors[task.task_id]

    def records(self, tasks: Sequence[Task]) -> list[dict[str, Any]]:
        return self.runner.roll_out(self.engine, tasks, self.propose, self.borrowed, controls.with_hint)


class PolicyAlone(Arm):
    name, description = "policy_alone", "the policy's base model alone"
    needs_policy, pins_anchors, uses_backbone = True, False, False

    def __init__(self, runner: "ArmRunner") -> None:
        super().__init__(runner)
        self.work = runner.base_model_work()

    @classmethod
    def obstacle(cls, env: "EnvSpec", policy: "PolicySpec | None") -> str | None:
        is_new = policy and policy.card.base_model == SCRATCH
        return "the policy was trained from scratch, and has no base model" if is_new else None

    def records(self, tasks: Sequence[Task]) -> list[dict[str, Any]]:
        return self.work(tasks)


class GuessAlone(Arm):
    name, description = "guess_alone", "the policy's own guess as the whole answer"
    borrows_anchors, is_random = True, False

    @classmethod
    def obstacle(cls, env: "EnvSpec", policy: "PolicySpec | None") -> str | None:
        guesses = policy and policy.card.guesses and all(task.hole for task in env.tasks)
        return None if guesses else "the policy makes no guesses here"

    def records(self, tasks: Sequence[Task]) -> list[dict[str, Any]]:
        return self.runner.grade_guesses(tasks, self.borrowed)


class Oracle(Arm):
    name, description = "oracle", "a span of the reference at its true place"

    @classmethod
    def obstacle(cls, env: "EnvSpec", policy: "PolicySpec | None") -> str | None:
        return None if all(task.reference for task in env.tasks) else "not every held-out task has a reference"

    def decoding(self) -> dict[str, Any]:
        return {"snap": 0}  # its question is about the very place that it names

    def length(self, task: Task) -> int | None:
        return self.engine.true_length(task)

    def anchors(self, task: Task, rng: random.Random) -> Sequence[Anchor]:
        return self.engine.spans(task, task.reference, rng)


class Templated(Arm):
    """A recipe's template, whatever the limits on a policy are. A hole that it doesn't fit gets no anchor."""

    is_random = pins_anchors = False
    template: ClassVar[tuple[Anchor, ...]]

    def decoding(self) -> dict[str, Any]:
        return {"snap": 0}

    def propose(self, tasks: Sequence[Task]) -> list[Proposal]:
        text, fits = write_anchors(self.template), partial(self.engine.backbone.codec.fits, self.template)
        pinned, refused = Proposal(text, self.template), Proposal(text, invalid="out_of_range")
        return [pinned if fits(self.engine.length(task)) else refused for task in tasks]


ARMS: dict[str, type[Arm]] = {
    arm.name: arm
    for arm in (
        NoAnchor,
        FullSteps,
        MatchedCompute,
        TunedDecoding,
        BestOfN,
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


def find_arms(names: Sequence[str], templates: Mapping[str, Template] | None = None) -> list[type[Arm]]:
    """`none` is always among them, and first, since the others are tested against it. Each template is one too."""
    arms = list(dict.fromkeys(find_class(name, ARMS, Arm, "arm") for name in ["none", *names]))
    for name, template in (templates or {}).items():
        anchors = anchors_of(template)
        arms.append(type(name, (Templated,), {"template": anchors, "description": f"always {write_anchors(anchors)}"}))
    taken = dict(ARMS)
    for arm in arms:
        if taken.setdefault(arm.name, arm) is not arm or not arm.name.isidentifier():
            raise InputError(f"An arm can't be called '{arm.name}'. Give it a name of its own, as for a variable.")
    return arms

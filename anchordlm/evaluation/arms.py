"""The built-in arms, and their lookup by name. Each control rules out one wrong reason for a policy to look good."""

from __future__ import annotations

import math
import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar

from anchordlm.backbones.codec import Codec
from anchordlm.backbones.settings import SCRATCH
from anchordlm.core.anchor_settings import Template, anchors_of
from anchordlm.core.canvas import Anchor, canvas_lengths
from anchordlm.core.chat import append_line
from anchordlm.core.task import TEXT, Task
from anchordlm.evaluation.arm import BASELINE, POLICY, Arm, Requirement, UnitCosts
from anchordlm.evaluation.tasks import EnvSpec
from anchordlm.policy.proposals import Proposal, write_anchors
from anchordlm.utils.digests import Verbatim, derive_seed
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log
from anchordlm.utils.plugins import find_class
from anchordlm.utils.validation import as_overrides

if TYPE_CHECKING:
    from anchordlm.evaluation.records import ArmRunner, PolicySpec
    from anchordlm.rollouts.engine import RolloutEngine
    from anchordlm.rollouts.record_files import Record

Choice = dict[str, Any]  # one candidate of a tuned arm

ONE_TOKEN_A_STEP = {"steps": None, "schedule": "even", "threshold": None, "remask": None}
_SPAN_DRAWS = 2000  # how many spans `fixed` draws to find common ones


def _needs_references(env: EnvSpec) -> str | None:
    return None if all(task.reference for task in env.tasks) else "not every held-out task has a reference"


def _needs_open_holes(env: EnvSpec) -> str | None:
    return None if any(task.is_open for task in env.tasks) else "no hole has an unknown length"


def _needs_validation(env: EnvSpec) -> str | None:
    return None if env.splits.validation else "there are no validation tasks to choose on"


# Arms with no anchor.


class NoAnchor(Arm):
    name, description = BASELINE, "no anchor"
    question = "It is the baseline."
    is_random = depends_on_limits = False
    only_changes_decoding = shares_menu_rollouts = True

    @classmethod
    def seconds(cls, env: EnvSpec, costs: UnitCosts) -> float:
        return len(env.tasks) * costs.no_anchor

    def records(self, tasks: Sequence[Task]) -> list[Record]:
        if any(task.draft is None for task in tasks):
            return super().records(tasks)
        return self.runner.roll_out(self.engine, tasks, self.engine.drafts_as_they_are)


class FullSteps(Arm):
    name, description = "none_full", "no anchor, one token a step"
    question = "What do more steps buy?"
    is_random = depends_on_limits = False
    only_changes_decoding = True

    @classmethod
    def seconds(cls, env: EnvSpec, costs: UnitCosts) -> float:
        return len(env.tasks) * costs.full_steps

    def decoding(self) -> dict[str, Any]:
        return ONE_TOKEN_A_STEP


class MatchedCompute(Arm):
    name, description = "none_matched", "no anchor, with the policy's compute"
    question = "Is the anchor worth its cost?"
    is_random = False
    needs_policy = sees_all_tasks = only_changes_decoding = spends_policy_compute = True

    @classmethod
    def seconds(cls, env: EnvSpec, costs: UnitCosts) -> float:
        return len(env.tasks) * costs.matched

    def decoding(self) -> dict[str, Any]:
        return _matched_steps(self.runner)


def _matched_steps(runner: ArmRunner) -> dict[str, Any]:
    """Return the change of steps that gives an unanchored rollout as many FLOPs as the policy's rollouts take."""
    steps = runner.engine.decoding.steps
    if not steps or not runner.policy:
        return {}
    choosing_lengths = sum(runner.engine.length_cost(task)[1] for task in runner.tasks)  # the same at any steps

    def flops(arm: str) -> float:
        return sum(record["flops"] or 0 for record in runner.records_of(arm)) - choosing_lengths

    steered, plain = flops(POLICY), flops(BASELINE)
    if plain <= 0:  # the backbone's noise process counts no FLOPs
        return {}
    return {"steps": max(steps, math.ceil(steps * steered / plain))}


class TrueLength(Arm):
    name, description = "true_length", "no anchor, and the reference's length"
    question = "What is the right length worth?"
    is_random = depends_on_limits = False
    reads_reference = shares_menu_rollouts = True
    requirements = _needs_open_holes, _needs_references

    def length(self, task: Task) -> int | None:
        return self.engine.true_length(task)


# The policy, and controls that change what it proposed.


class TrainedPolicy(Arm):
    name, description = POLICY, "the trained policy"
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
    name, description = "warm_start", "the policy before GRPO"
    question = "Did reinforcement learning add anything?"
    is_warm_start = True

    @classmethod
    def skip_reason(cls, env: EnvSpec, policy: PolicySpec | None) -> str | None:
        return f"{policy.folder} has no warm_start beside it" if policy and not policy.warm_start.is_dir() else None


class Shuffled(Arm):
    name, description = "shuffled", "another task's anchor"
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
    name, description = "random_position", "the policy's span somewhere else"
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
    name, description = "in_prompt", "the policy's span in the prompt"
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
    name, description = "policy_alone", "the policy's base model alone"
    question = "Is the backbone needed?"
    needs_policy = True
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
    name, description = "guess_alone", "the policy's own guess as the whole answer"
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
    name, description = "oracle", "a span of the reference at its true place"
    question = "What is a random hint from a known right answer worth? It is no upper bound on the policy."
    note_if_below_policy = (
        "It is no upper bound: it pins a random span of one known right answer, whether or not that span helps the "
        "backbone."
    )
    reads_reference = pins_exactly = True
    requirements = (_needs_references,)

    def length(self, task: Task) -> int | None:
        return self.engine.true_length(task)

    def anchors(self, task: Task, rng: random.Random) -> Sequence[Anchor]:
        return self.engine.spans(task, task.reference, rng)


class Templated(Arm):
    """Pins a recipe's template, whatever the limits on anchors are. A hole that it doesn't fit gets no anchor."""

    is_random = depends_on_limits = False
    pins_exactly = True
    template: ClassVar[tuple[Anchor, ...]]

    @classmethod
    def identity(cls, env: EnvSpec) -> list[Any]:
        return [tuple(Verbatim(f"Anchor(text={each.text!r}, position={each.position})") for each in cls.template)]

    def propose(self, tasks: Sequence[Task]) -> list[Proposal]:
        text, codec = write_anchors(self.template), self.engine.backbone.codec
        pinned, refused = Proposal(text, self.template), Proposal(text, invalid="out_of_range")
        return [pinned if codec.fits(self.template, self.engine.length(task)) else refused for task in tasks]


# Arms that choose on validation tasks, as the policy's training does.


class TunedArm(Arm, ABC):
    """Tries each of its candidates on validation tasks, and answers the held-out tasks with the best."""

    is_tuned, is_random = True, False
    searches: ClassVar[str]  # the key of a candidate in the saved search
    requirements: ClassVar[Sequence[Requirement]] = (_needs_validation,)

    def __init__(self, runner: ArmRunner) -> None:
        super().__init__(runner)
        self.chosen = runner.best_on_validation(self.name, self.searches, self.candidates(), self.roll_out) or {}
        log.info("%s chose %s.", self.name, as_overrides(self.chosen))

    @abstractmethod
    def candidates(self) -> list[Choice]:
        """List the choices to try. A stopped search resumes by their count, so new ones must go at the end."""

    @abstractmethod
    def roll_out(self, choice: Choice, tasks: Sequence[Task]) -> list[Record]:
        """Answer the tasks with one choice."""

    def records(self, tasks: Sequence[Task]) -> list[Record]:
        return [record | {"chosen": self.chosen} for record in self.roll_out(self.chosen, tasks)]


class TunedDecoding(TunedArm):
    name, description = "none_tuned", "no anchor, with the best decoding for the policy's compute"
    question = "Would better decoding do as well?"
    sees_all_tasks = is_tuned_to_policy = only_changes_decoding = is_tuned_baseline = True
    searches = "decoding"

    @classmethod
    def seconds(cls, env: EnvSpec, costs: UnitCosts) -> float:
        return (len(env.tasks) + len(env.tuning_tasks) * (1 + costs.other_decodings)) * costs.matched

    def decoding(self) -> dict[str, Any]:
        return _matched_steps(self.runner)

    def candidates(self) -> list[Choice]:
        budget: Choice = {"steps": self.engine.decoding.steps}
        return [budget, *(budget | changes for changes in self.runner.diffusion.decodings_to_try())]

    def roll_out(self, choice: Choice, tasks: Sequence[Task]) -> list[Record]:
        return self.runner.roll_out(with_choice(self.engine, choice), tasks)


def with_choice(engine: RolloutEngine, choice: Choice) -> RolloutEngine:
    """Return the engine with a choice's changes to the decoding, and its number of `samples`."""
    changes = {key: value for key, value in choice.items() if key != "samples"}
    if choice.get("schedule") == "adaptive":
        changes["remask"] = None
    return replace(engine.with_decoding(**changes), best_of=choice.get("samples", 1))


class BestOfN(TunedDecoding):
    name, description = "best_of_n", "no anchor, the likeliest of several samples that share the policy's compute"
    question = "Would sampling again do as well?"
    is_random = True
    only_changes_decoding = is_tuned_baseline = False

    def candidates(self) -> list[Choice]:
        """Split the steps among the samples. Each block needs a step, and two samples are tried even over budget."""
        decoding = self.engine.decoding
        longest = max(map(self.engine.length, [*self.runner.tasks, *self.runner.env.tuning_tasks]))
        budget, blocks = decoding.steps or longest, math.ceil(longest / (decoding.block or longest))
        choices = []
        for samples in (2, 4, 8):
            if samples > 2 and budget // samples < blocks:
                break
            shares = {"samples": samples, "steps": max(blocks, budget // samples)}
            edits = {"edit_steps": decoding.edit_steps // samples} if decoding.edits else {}
            choices += [shares | {"temperature": temperature} | edits for temperature in (0.2, 0.6, 1.0)]
        return choices


class FixedLength(TunedArm):
    name, description = "fixed_length", "no anchor, and the best single length for every hole"
    question = "Must the length be chosen?"
    depends_on_limits = False
    searches = "length"
    requirements = _needs_open_holes, _needs_validation

    @classmethod
    def seconds(cls, env: EnvSpec, costs: UnitCosts) -> float:
        lengths = fmean(len(canvas_lengths(task.shown, costs.decoding.length)) for task in env.tasks)
        return (len(env.tasks) + len(env.tuning_tasks) * lengths) * costs.rollout

    def candidates(self) -> list[Choice]:
        lengths = {length for task in self.runner.env.tuning_tasks for length in self._allowed(task)}
        return [{"length": length} for length in sorted(lengths)]

    def roll_out(self, choice: Choice, tasks: Sequence[Task]) -> list[Record]:
        """A hole that can't have the chosen length takes the nearest that it can."""
        lengths = (min(max(choice["length"], allowed[0]), allowed[-1]) for allowed in map(self._allowed, tasks))
        proposals = [Proposal("", length=length) for length in lengths]
        return self.runner.roll_out(self.engine, tasks, lambda _: proposals)

    def _allowed(self, task: Task) -> range:
        return canvas_lengths(task.shown, self.engine.decoding.length)


class Untrained(TunedArm):
    name, description = "untrained", "the best fixed rule over the scorer's menu"
    question = "Must the choice be learned?"
    needs_policy = is_tuned_to_policy = shares_menu_rollouts = True
    searches = "rule"

    @classmethod
    def skip_reason(cls, env: EnvSpec, policy: PolicySpec | None) -> str | None:
        return "the policy has no menu" if policy and not policy.card.has_menu else super().skip_reason(env, policy)

    @classmethod
    def seconds(cls, env: EnvSpec, costs: UnitCosts) -> float:
        return 0  # it runs only where there is a menu, and then shares the menu's rollouts

    def __init__(self, runner: ArmRunner) -> None:
        tasks = [*runner.env.tuning_tasks, *runner.tasks]
        self.rules = runner.load_policy().rule_proposers(runner.engine.context, tasks)
        super().__init__(runner)

    def candidates(self) -> list[Choice]:
        return [{"rule": rule} for rule in self.rules]

    def roll_out(self, choice: Choice, tasks: Sequence[Task]) -> list[Record]:
        return self.runner.roll_out(self.engine, tasks, self.rules[choice["rule"]])


class Fixed(TunedArm):
    name, description = "fixed", "the best single anchor"
    question = "Would one anchor for all tasks do as well?"
    is_random = True
    searches = "anchor"

    @classmethod
    def seconds(cls, env: EnvSpec, costs: UnitCosts) -> float:
        return (len(env.tasks) + len(env.tuning_tasks) * env.settings.fixed_candidates) * costs.rollout

    def candidates(self) -> list[Choice]:
        """Take half from the policy's commonest anchors, and the rest from common spans of references or of drafts."""
        runner, env = self.runner, self.runner.env
        tasks, count = env.tuning_tasks, env.settings.fixed_candidates
        proposals = []
        if runner.policy:
            proposals = runner.share_out(runner.load_policy().proposer(runner.engine.context, tasks), tasks)
        proposed = Counter(anchor for proposal in proposals for anchor in proposal.anchors)
        answers = [(task, task.reference) for task in env.splits.train or env.splits.validation]
        if not any(task.has_verdict or answer for task, answer in answers):
            drafts = runner.share_out(lambda chunk: runner.roll_out(self.engine, chunk), tasks)
            answers = [(task, draft["text"]) for task, draft in zip(tasks, drafts, strict=True)]
        rng = random.Random(derive_seed(runner.seed, "fixed"))
        drawn = rng.choices(answers, k=_SPAN_DRAWS)
        spans = Counter(span for task, answer in drawn for span in self.engine.spans(task, answer, rng))
        ranked = [*proposed.most_common(math.ceil(count / 2)), *spans.most_common(count)]
        return [asdict(anchor) for anchor in dict.fromkeys(anchor for anchor, _ in ranked)][:count]

    def roll_out(self, choice: Choice, tasks: Sequence[Task]) -> list[Record]:
        anchors = [Anchor(**choice)] if choice else []
        proposals = [self.engine.checked_proposal(task, anchors) for task in tasks]
        return self.runner.roll_out(self.engine, tasks, lambda _: proposals)

    def records(self, tasks: Sequence[Task]) -> list[Record]:
        return self.roll_out(self.chosen, tasks)  # a record's `proposal` already shows the choice


ARMS: dict[str, type[Arm]] = {  # in the order of a comparison's rows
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
TRAINING_ARMS = (NoAnchor, TunedDecoding, FullSteps, WarmStartPolicy, Fixed, RandomPosition, TrainedPolicy, Oracle)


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

"""The table of arms. Each rules out one wrong reason for a policy to look good. Nothing here imports torch."""

import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from anchordlm.backbones.settings import SCRATCH
from anchordlm.core.canvas import Anchor, canvas_lengths
from anchordlm.core.task import Task, with_length
from anchordlm.evaluation import controls
from anchordlm.policy.format import Proposal
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log
from anchordlm.utils.plugins import find_class
from anchordlm.utils.seeds import derive_seed
from anchordlm.utils.validation import as_overrides

if TYPE_CHECKING:
    from anchordlm.evaluation.runner import ArmRunner
    from anchordlm.evaluation.specs import EnvSpec, PolicySpec
    from anchordlm.rollouts.engine import RolloutEngine


class Arm:
    """One way to answer the held-out tasks: a row of the results table. All arms share their tasks and noise.

    Subclass it, and list the class among the arms as `file.py:Class`. Override `anchors`, `decoding` or both. With
    `borrows_anchors`, `self.policy_anchors[task.task_id]` holds what the policy pinned, and the row bears its cost.

    Example:
        >>> class Opening(Arm):
        ...     description = "every answer opens with def"
        ...
        ...     def anchors(self, task, rng):
        ...         return [Anchor("def", 0)]
    """

    name: ClassVar[str]  # by default the class's own
    description: ClassVar[str] = ""
    needs_policy: ClassVar[bool] = False
    borrows_anchors: ClassVar[bool] = False
    # What else its saved rollouts depend on.
    is_random: ClassVar[bool] = True  # on the seed, even where denoising doesn't
    pins_anchors: ClassVar[bool] = True  # on the limits of anchors
    uses_backbone: ClassVar[bool] = True
    sees_all_tasks: ClassVar[bool] = False  # on which other tasks are evaluated
    is_tuned: ClassVar[bool] = False  # on the validation tasks, and on the policy if there is one

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)
        cls.needs_policy = cls.needs_policy or cls.borrows_anchors

    def __init__(self, runner: "ArmRunner") -> None:
        """Every process builds the arm, and then gets its share of the tasks."""
        self.runner = runner
        self.borrowed = runner.by_task("policy") if self.borrows_anchors else {}
        self.policy_anchors = {
            name: [Anchor(**anchor) for anchor in record["anchors"]] for name, record in self.borrowed.items()
        }
        try:
            self.engine = runner.engine.with_decoding(**self.decoding())
        except InputError as error:
            raise InputError(f"The decoding of the arm '{self.name}': {error}") from None

    @classmethod
    def obstacle(cls, env: "EnvSpec", policy: "PolicySpec | None") -> str | None:
        """Why the arm can't run, if it can't."""
        return None

    def decoding(self) -> dict[str, Any]:
        """Changes to the decoding, which is `self.runner.engine.decoding`."""
        return {}

    def anchors(self, task: Task, rng: random.Random) -> Sequence[Anchor]:
        """What to pin for this task. `rng` depends only on the seed and the task."""
        return ()

    def length(self, task: Task) -> int | None:
        """For a hole of unknown length. None leaves it to the sampler, and borrowed anchors keep the policy's."""
        return self.borrowed[task.task_id]["length"] if self.borrowed else None

    def propose(self, tasks: Sequence[Task]) -> list[Proposal]:
        lengths = [self.length(task) if task.is_open else None for task in tasks]
        tasks = list(map(with_length, tasks, lengths))
        rngs = (random.Random(derive_seed(self.runner.seed, "arm", task.task_id)) for task in tasks)
        chosen = list(map(self.anchors, tasks, rngs))
        for anchors in chosen:
            if not (isinstance(anchors, Sequence) and all(isinstance(anchor, Anchor) for anchor in anchors)):
                raise InputError(f"The arm '{self.name}' must return a list of Anchors, not {anchors!r:.80}.")
        proposals = map(self.engine.proposal, tasks, chosen)
        return [replace(proposal, length=length) for proposal, length in zip(proposals, lengths, strict=True)]

    def records(self, tasks: Sequence[Task]) -> list[dict[str, Any]]:
        """A line of rollouts.jsonl for each task."""
        return self.runner.roll_out(self.engine, tasks, self.propose, self.borrowed)


class NoAnchor(Arm):
    name, description = "none", "no anchor"
    is_random = pins_anchors = False


class FullSteps(NoAnchor):
    name, description = "none_full", "no anchor, one token a step"

    def decoding(self) -> dict[str, Any]:
        return {"steps": None, "schedule": "even", "threshold": None, "remask": None}


class MatchedCompute(Arm):
    name, description = "none_matched", "no anchor, with the policy's compute"
    needs_policy, is_random, sees_all_tasks = True, False, True

    def decoding(self) -> dict[str, Any]:
        if not (steps := self.runner.engine.decoding.steps) or not self.runner.cell.policy:
            return {}
        theirs, ours = (sum(record["flops"] for record in self.runner.records(arm)) for arm in ("policy", "none"))
        return {"steps": max(steps, math.ceil(steps * theirs / ours))}


class TunedDecoding(MatchedCompute):
    name, description = "none_tuned", "no anchor, with the best decoding for the policy's compute"
    needs_policy, is_tuned = False, True

    def __init__(self, runner: "ArmRunner") -> None:
        super().__init__(runner)
        self.matched = self.engine
        chosen = runner.best_on_validation("decoding", self.candidates(), self._roll_out) or {}
        self.chosen = {"steps": self.matched.decoding.steps} | chosen
        log.info("%s decodes with %s.", self.name, as_overrides(self.chosen))

    @classmethod
    def obstacle(cls, env: "EnvSpec", policy: "PolicySpec | None") -> str | None:
        return Fixed.obstacle(env, policy)

    def candidates(self) -> list[dict[str, Any]]:
        """Changes to the decoding. The first changes nothing."""
        even = [{"schedule": "even", "order": order} for order in ("confidence", "anchors", "margin", "left_to_right")]
        adaptive = [
            {"schedule": "adaptive", "order": order, "threshold": threshold}
            for threshold in (0.95, 0.8)
            for order in ("confidence", "anchors")
        ]
        return [{}, *(changes | {"temperature": 0.0} for changes in even + adaptive)]

    def records(self, tasks: Sequence[Task]) -> list[dict[str, Any]]:
        return [record | {"chosen": self.chosen} for record in self._roll_out(self.chosen, tasks)]

    def _roll_out(self, changes: dict[str, Any], tasks: Sequence[Task]) -> list[dict[str, Any]]:
        return self.runner.roll_out(self._engine(changes), tasks, None, {})

    def _engine(self, changes: dict[str, Any]) -> "RolloutEngine":
        decoding = {key: value for key, value in changes.items() if key != "samples"}
        decoding |= {"remask": None} if changes.get("schedule") == "adaptive" else {}
        return replace(self.matched.with_decoding(**decoding), best_of=changes.get("samples", 1))


class BestOfN(TunedDecoding):
    name, description = "best_of_n", "no anchor, the likeliest of several samples that share the policy's compute"
    is_random = True

    def candidates(self) -> list[dict[str, Any]]:
        """Each block needs a step, so where even two samples don't fit the budget, they exceed it."""
        longest = max(map(self.matched.length, [*self.runner.cell.env.tasks, *self.runner.tuning_tasks]))
        budget, fewest = self.matched.decoding.steps or longest, -(-longest // (self.matched.decoding.block or longest))
        return [
            {"samples": samples, "steps": max(fewest, budget // samples), "temperature": temperature}
            for samples in (2, 4, 8)
            if samples == 2 or budget // samples >= fewest
            for temperature in (0.2, 0.6, 1.0)
        ]


class FixedLength(NoAnchor):
    name, description = "fixed_length", "no anchor, and the best single length for every hole"
    is_tuned = True

    def __init__(self, runner: "ArmRunner") -> None:
        super().__init__(runner)
        lengths = sorted({length for task in runner.tuning_tasks for length in self._allowed(task)})
        self.chosen = runner.best_on_validation("length", [{"length": length} for length in lengths], self._roll_out)
        log.info("%s fills holes with %s.", self.name, as_overrides(self.chosen or {}))

    @classmethod
    def obstacle(cls, env: "EnvSpec", policy: "PolicySpec | None") -> str | None:
        return _lengths_are_given(env) or Fixed.obstacle(env, policy)

    def records(self, tasks: Sequence[Task]) -> list[dict[str, Any]]:
        assert self.chosen is not None
        return [record | {"chosen": self.chosen} for record in self._roll_out(self.chosen, tasks)]

    def _allowed(self, task: Task) -> range:
        return canvas_lengths(task.shown, self.engine.decoding.length)

    def _roll_out(self, choice: dict[str, Any], tasks: Sequence[Task]) -> list[dict[str, Any]]:
        """A hole that can't have that length takes the nearest that it can."""
        lengths = (min(max(choice["length"], allowed[0]), allowed[-1]) for allowed in map(self._allowed, tasks))
        proposals = [Proposal("", length=length) for length in lengths]
        return self.runner.roll_out(self.engine, tasks, lambda _: proposals, {})


class TrueLength(NoAnchor):
    name, description = "true_length", "no anchor, and the reference's length"

    @classmethod
    def obstacle(cls, env: "EnvSpec", policy: "PolicySpec | None") -> str | None:
        return _lengths_are_given(env) or Oracle.obstacle(env, policy)

    def length(self, task: Task) -> int | None:
        return self.engine.true_length(task)


def _lengths_are_given(env: "EnvSpec") -> str | None:
    return None if any(task.is_open for task in env.tasks) else "no hole has an unknown length"


class TrainedPolicy(Arm):
    name, description = "policy", "the trained policy"
    needs_policy, is_random = True, False

    def __init__(self, runner: "ArmRunner") -> None:
        super().__init__(runner)
        self.proposer = runner.policy_proposer(before_grpo=self.name == "warm_start")

    def propose(self, tasks: Sequence[Task]) -> list[Proposal]:
        return self.proposer(tasks)


class WarmStartPolicy(TrainedPolicy):
    name, description = "warm_start", "the policy before GRPO"

    @classmethod
    def obstacle(cls, env: "EnvSpec", policy: "PolicySpec | None") -> str | None:
        return f"{policy.folder} has no warm_start beside it" if policy and not policy.warm_start.is_dir() else None


class Untrained(Arm):
    name, description = "untrained", "the best fixed rule over the scorer's menu"
    needs_policy, is_random, is_tuned = True, False, True

    def __init__(self, runner: "ArmRunner") -> None:
        super().__init__(runner)
        self.policy = runner.policy()
        assert self.policy.scorer is not None
        self.menus: dict[str, Any] = {}  # of the validation tasks, which every rule is tried on
        rules = [{"rule": rule} for rule in self.policy.scorer.rule_names]
        self.chosen = runner.best_on_validation("rule", rules, self._try) or {}
        log.info("%s chooses by %s.", self.name, as_overrides(self.chosen))

    @classmethod
    def obstacle(cls, env: "EnvSpec", policy: "PolicySpec | None") -> str | None:
        return Fixed.obstacle(env, policy) if policy and policy.card.scorer else "the policy is no scorer"

    def propose(self, tasks: Sequence[Task]) -> list[Proposal]:
        return [self.policy.choose(menu, self.chosen["rule"]) for menu in self._menus(tasks)]

    def records(self, tasks: Sequence[Task]) -> list[dict[str, Any]]:
        return [record | {"chosen": self.chosen} for record in super().records(tasks)]

    def _menus(self, tasks: Sequence[Task]) -> Iterable[Any]:
        return self.policy.menus(self.engine.backbone, tasks, self.engine.decoding, self.engine.limits)

    def _try(self, choice: dict[str, Any], tasks: Sequence[Task]) -> list[dict[str, Any]]:
        new = [task for task in tasks if task.task_id not in self.menus]
        self.menus |= zip((task.task_id for task in new), self._menus(new), strict=True)
        proposals = [self.policy.choose(self.menus[task.task_id], choice["rule"]) for task in tasks]
        return self.runner.roll_out(self.engine, tasks, lambda _: proposals, {})


class Fixed(Arm):
    name, description = "fixed", "the best single anchor"
    is_tuned = True

    def __init__(self, runner: "ArmRunner") -> None:
        super().__init__(runner)
        self.best = runner.best_fixed_anchor()

    @classmethod
    def obstacle(cls, env: "EnvSpec", policy: "PolicySpec | None") -> str | None:
        return None if env.splits.validation else "there are no validation tasks to choose on"

    def anchors(self, task: Task, rng: random.Random) -> Sequence[Anchor]:
        return self.best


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


def find_arms(names: Sequence[str]) -> list[type[Arm]]:
    """`none` is always among them, and first, since the others are tested against it."""
    arms = list(dict.fromkeys(find_class(name, ARMS, Arm, "arm") for name in ["none", *names]))
    taken = dict(ARMS)
    for arm in arms:
        if taken.setdefault(arm.name, arm) is not arm or not arm.name.isidentifier():
            raise InputError(f"An arm can't be called '{arm.name}'. Give it a name of its own, as for a variable.")
    return arms

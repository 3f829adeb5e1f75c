"""Arms that get what the policy gets: its compute, or a choice on validation tasks."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from anchordlm.core.canvas import Anchor, canvas_lengths
from anchordlm.core.task import Task
from anchordlm.evaluation.arm import Arm
from anchordlm.policy.format import Proposal
from anchordlm.utils.logging import log
from anchordlm.utils.validation import as_overrides

if TYPE_CHECKING:
    from anchordlm.core.decoding import Decoding
    from anchordlm.evaluation.runner import ArmRunner
    from anchordlm.evaluation.specs import EnvSpec, PolicySpec
    from anchordlm.rollouts.engine import RolloutEngine


Choice = dict[str, Any]


class TunedArm(Arm, ABC):
    """It tries each of its candidates on validation tasks, and answers the held-out tasks with the best."""

    is_tuned, is_random = True, False
    searches: ClassVar[str]  # what a candidate is, as its search's file names it

    def __init__(self, runner: "ArmRunner") -> None:
        super().__init__(runner)
        self.chosen = runner.best_on_validation(self.searches, self.candidates(), self.roll_out) or {}
        log.info("%s chose %s.", self.name, as_overrides(self.chosen))

    @classmethod
    def obstacle(cls, env: "EnvSpec", policy: "PolicySpec | None") -> str | None:
        return _no_validation(env)

    @abstractmethod
    def candidates(self) -> list[Choice]:
        """Every process calls this together, before any rollout."""

    @abstractmethod
    def roll_out(self, choice: Choice, tasks: Sequence[Task]) -> list[dict[str, Any]]: ...

    def records(self, tasks: Sequence[Task]) -> list[dict[str, Any]]:
        return [record | {"chosen": self.chosen} for record in self.roll_out(self.chosen, tasks)]


class MatchedCompute(Arm):
    name, description = "none_matched", "no anchor, with the policy's compute"
    needs_policy, is_random, sees_all_tasks = True, False, True

    def decoding(self) -> dict[str, Any]:
        if not (steps := self.runner.engine.decoding.steps) or not self.runner.cell.policy:
            return {}
        theirs, ours = (sum(record["flops"] for record in self.runner.records(arm)) for arm in ("policy", "none"))
        looks = sum(self.runner.engine.length_cost(task)[1] for task in self.runner.cell.runnable)  # at any steps
        return {"steps": max(steps, math.ceil(steps * (theirs - looks) / (ours - looks)))}


class TunedDecoding(TunedArm, MatchedCompute):
    name, description = "none_tuned", "no anchor, with the best decoding for the policy's compute"
    needs_policy, searches = False, "decoding"

    def candidates(self) -> list[Choice]:
        """Changes to the decoding. The first changes nothing."""
        budget: Choice = {"steps": self.engine.decoding.steps}
        others = other_decodings(self.engine.decoding, self.engine.backbone.codec.predicts_weights)
        return [budget, *(budget | changes for changes in others)]

    def roll_out(self, choice: Choice, tasks: Sequence[Task]) -> list[dict[str, Any]]:
        return self.runner.roll_out(with_choice(self.engine, choice), tasks, None, {})


class BestOfN(TunedDecoding):
    name, description = "best_of_n", "no anchor, the likeliest of several samples that share the policy's compute"
    is_random = True

    def candidates(self) -> list[Choice]:
        """Each block needs a step, so where even two samples don't fit the budget, they exceed it."""
        longest = max(map(self.engine.length, [*self.runner.cell.runnable, *self.runner.tuning_tasks]))
        budget, fewest = self.engine.decoding.steps or longest, -(-longest // (self.engine.decoding.block or longest))
        edits = {"edit_steps": self.engine.decoding.edit_steps} if self.engine.decoding.edits else {}
        return [
            {"samples": samples, "steps": max(fewest, budget // samples), "temperature": temperature}
            | {key: passes // samples for key, passes in edits.items()}
            for samples in (2, 4, 8)
            if samples == 2 or budget // samples >= fewest
            for temperature in (0.2, 0.6, 1.0)
        ]


class FixedLength(TunedArm):
    name, description = "fixed_length", "no anchor, and the best single length for every hole"
    pins_anchors, searches = False, "length"

    @classmethod
    def obstacle(cls, env: "EnvSpec", policy: "PolicySpec | None") -> str | None:
        return lengths_are_given(env) or _no_validation(env)

    def candidates(self) -> list[Choice]:
        lengths = {length for task in self.runner.tuning_tasks for length in self._allowed(task)}
        return [{"length": length} for length in sorted(lengths)]

    def roll_out(self, choice: Choice, tasks: Sequence[Task]) -> list[dict[str, Any]]:
        """A hole that can't have that length takes the nearest that it can."""
        lengths = (min(max(choice["length"], allowed[0]), allowed[-1]) for allowed in map(self._allowed, tasks))
        proposals = [Proposal("", length=length) for length in lengths]
        return self.runner.roll_out(self.engine, tasks, lambda _: proposals, {})

    def _allowed(self, task: Task) -> range:
        return canvas_lengths(task.shown, self.engine.decoding.length)


class Untrained(TunedArm):
    name, description = "untrained", "the best fixed rule over the scorer's menu"
    needs_policy, searches = True, "rule"

    def __init__(self, runner: "ArmRunner") -> None:
        self.policy = runner.policy()
        self.menus = runner.menus(self.policy, [*runner.tuning_tasks, *runner.cell.runnable])
        super().__init__(runner)

    @classmethod
    def obstacle(cls, env: "EnvSpec", policy: "PolicySpec | None") -> str | None:
        return _no_validation(env) if policy and policy.card.scorer else "the policy is no scorer"

    def candidates(self) -> list[Choice]:
        assert self.policy.scorer is not None
        return [{"rule": rule} for rule in self.policy.scorer.rule_names]

    def roll_out(self, choice: Choice, tasks: Sequence[Task]) -> list[dict[str, Any]]:
        proposals = [self.policy.choose(self.menus[task], choice["rule"]) for task in tasks]
        return self.runner.roll_out(self.engine, tasks, lambda _: proposals, {})


class Fixed(Arm):
    name, description = "fixed", "the best single anchor"
    is_tuned = True

    def __init__(self, runner: "ArmRunner") -> None:
        super().__init__(runner)
        self.best = runner.best_fixed_anchor()

    @classmethod
    def obstacle(cls, env: "EnvSpec", policy: "PolicySpec | None") -> str | None:
        return _no_validation(env)

    def anchors(self, task: Task, rng: random.Random) -> Sequence[Anchor]:
        return self.best


def other_decodings(decoding: "Decoding", predicts_weights: bool = False) -> list[Choice]:
    """Orders and schedules, or under uniform noise bounds and temperatures, that may do better at the same steps."""
    if decoding.entropy_bound:
        temperatures = ({"temperature": 0.0}, {"temperature": 0.3, "final_temperature": 0.1})
        return [{"entropy_bound": bound} | change for bound in (0.1, 0.5, 2.0, 8.0) for change in temperatures]
    orders = ["confidence", "anchors", *["anchor_weights"] * predicts_weights]
    even = [{"schedule": "even", "order": order} for order in (*orders, "margin", "left_to_right")]
    adaptive = [
        {"schedule": "adaptive", "order": order, "threshold": threshold}
        for threshold in (0.95, 0.8)
        for order in orders
    ]
    # A saved search goes on from its length, so the order of the candidates above must stay as it is.
    adaptive += [{"schedule": "adaptive", "order": "uncertain_anchors", "threshold": value} for value in (0.95, 0.8)]
    return [changes | {"temperature": 0.0} for changes in even + adaptive]


def with_choice(engine: "RolloutEngine", choice: Choice) -> "RolloutEngine":
    decoding = {key: value for key, value in choice.items() if key != "samples"}
    decoding |= {"remask": None} if choice.get("schedule") == "adaptive" else {}
    return replace(engine.with_decoding(**decoding), best_of=choice.get("samples", 1))


def lengths_are_given(env: "EnvSpec") -> str | None:
    return None if any(task.is_open for task in env.tasks) else "no hole has an unknown length"


def _no_validation(env: "EnvSpec") -> str | None:
    return None if env.splits.validation else "there are no validation tasks to choose on"

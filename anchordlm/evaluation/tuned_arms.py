"""The arms that choose on validation tasks, as a policy's training does, and the compute that they may spend."""

from __future__ import annotations

import math
import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from itertools import product
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar

from anchordlm.core.canvas import Anchor, canvas_lengths
from anchordlm.core.task import Task
from anchordlm.evaluation.arm import BASELINE, POLICY, Arm, Requirement, UnitCosts
from anchordlm.evaluation.tasks import EnvSpec, sample
from anchordlm.policy.proposals import Proposal, Proposer
from anchordlm.utils.digests import derive_seed
from anchordlm.utils.logging import log

if TYPE_CHECKING:
    from anchordlm.evaluation.records import ArmRunner, PolicySpec
    from anchordlm.rollouts.engine import RolloutEngine
    from anchordlm.rollouts.record_files import Record

Choice = dict[str, Any]  # one candidate of a tuned arm

_SPAN_DRAWS = 2000  # how many spans `fixed` draws to find common ones
_RATED_TASKS = 400  # the training tasks on which `mutations` counts each kind's repairs
_THRESHOLDS = (0.9, 0.95, 0.97, 0.98, 0.99, 0.995, 0.998, 0.999, 0.9999)
_NOT_DECODING = ("samples", "span", "later_temperature")  # the keys of a choice that its arm reads


def needs_open_holes(env: EnvSpec) -> str | None:
    return None if any(task.is_open for task in env.tasks) else "no hole has an unknown length"


def _needs_validation(env: EnvSpec) -> str | None:
    advice = " (name another env in its tune_on)" if env.title else ""  # only a comparison's envs have titles
    return None if env.splits.validation else f"there are no validation tasks to choose on{advice}"


def _needs_python(env: EnvSpec) -> str | None:
    return None if all(task.is_python for task in env.tasks) else "not every task is a Python program"


def matched_steps(runner: ArmRunner) -> dict[str, Any]:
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


def _policy_passes(runner: ArmRunner) -> float:
    """Return the policy's mean passes on the held-out tasks or, with no policy, the steps of one rollout."""
    if not runner.policy:
        return runner.engine.decoding.steps or runner.engine.decoding.length
    return fmean(record["forward_passes"] for record in runner.records_of(POLICY) if record["flops"] is not None)


def _spare_passes(runner: ArmRunner) -> float:
    """Return the passes for each faulty draft that bring an arm's mean to the policy's. A sound draft needs none."""
    from anchordlm.policy.reviser.baselines import draft_costs  # it imports torch

    passes, are_faulty = zip(*runner.share_out(partial(draft_costs, runner.engine.context), runner.tasks), strict=True)
    if not runner.policy:
        return _policy_passes(runner)
    return max(1, (_policy_passes(runner) * len(passes) - sum(passes)) / max(1, sum(are_faulty)))


class TunedArm(Arm, ABC):
    """Tries each of its candidates on validation tasks, and answers the held-out tasks with the best."""

    is_tuned, is_random = True, False
    searches: ClassVar[str]  # the key of a candidate in the saved search
    requirements: ClassVar[Sequence[Requirement]] = (_needs_validation,)

    def __init__(self, runner: ArmRunner) -> None:
        super().__init__(runner)
        self.chosen = runner.best_on_validation(self.name, self.searches, self.candidates(), self.roll_out) or {}
        choice = ", ".join(f"{key} {value!r}" for key, value in self.chosen.items())
        log.info("The arm %s chose %s on validation tasks.", self.name, choice)

    @abstractmethod
    def candidates(self) -> list[Choice]:
        """List the choices to try. A stopped search resumes by their count, so new ones must go at the end."""

    @abstractmethod
    def roll_out(self, choice: Choice, tasks: Sequence[Task]) -> list[Record]:
        """Answer the tasks with one choice."""

    def records(self, tasks: Sequence[Task]) -> list[Record]:
        return [record | {"chosen": self.chosen} for record in self.roll_out(self.chosen, tasks)]


class TunedDecoding(TunedArm):
    """Decodes with no anchor and tuned settings, to show whether better decoding would do as well.

    Like `none_matched`, it gets extra steps to match the policy's FLOPs. On validation tasks, it picks the best of the
    recipe's decoding and 13 others at temperature 0. Those vary the order, the schedule (`even` or `adaptive`) and the
    threshold (0.95 or 0.8). If the backbone supports `order: anchor_weights`, three more use that. DiffusionGemma tries
    entropy bounds and temperatures instead.

    If the policy is a reviser, steps and thresholds are raised until each decoding uses as many passes as the policy.
    """

    name, description = "none_tuned", "no anchor, with the best decoding for the policy's compute"
    in_brief = "no anchors, tuned decoding"
    question = "Would better decoding do as well?"
    sees_all_tasks = is_tuned_to_policy = only_changes_decoding = is_tuned_baseline = ignores_drafts = True
    searches = "decoding"

    @classmethod
    def seconds(cls, env: EnvSpec, costs: UnitCosts) -> float:
        return (len(env.tasks) + len(env.tuning_tasks) * (1 + costs.other_decodings)) * costs.matched

    def decoding(self) -> dict[str, Any]:
        return matched_steps(self.runner)

    def candidates(self) -> list[Choice]:
        if self.runner.is_revising:
            reset = {"threshold": None} if self.engine.decoding.threshold else {}
            others = (reset | changes for changes in self.runner.diffusion.decodings_to_try())
            choices = [self.at_policy_passes(changes) for changes in ({}, *others)]
            return [*choices, *filter(None, map(self.with_higher_threshold, choices))]
        budget: Choice = {"steps": self.engine.decoding.steps}
        return [budget, *(budget | changes for changes in self.runner.diffusion.decodings_to_try())]

    def roll_out(self, choice: Choice, tasks: Sequence[Task]) -> list[Record]:
        engine = with_choice(self.engine, choice)
        return self.runner.roll_out(engine, tasks, self.proposer(engine, choice))

    def proposer(self, engine: RolloutEngine, choice: Choice) -> Proposer | None:
        """Return what answers the tasks with a choice's engine. None leaves them to the sampler."""
        return None

    @cached_property
    def budget(self) -> float:
        return _policy_passes(self.runner)

    def sizes(self) -> tuple[int, int]:
        """Return the tokens of the longest canvas, and its blocks, each of which needs a step."""
        longest = max(map(self.engine.length, [*self.runner.tasks, *self.runner.env.tuning_tasks]))
        return longest, math.ceil(longest / (self.engine.decoding.block or longest))

    def mean_passes(self, choice: Choice) -> float:
        """Measure a choice on validation tasks. Steps are only a limit, since a rollout may finish in fewer passes."""
        engine = replace(with_choice(self.engine, choice), grader=None)

        def passes(tasks: Sequence[Task]) -> list[int]:
            batch = engine.run(tasks, list(map(engine.context.noise, tasks)), self.proposer(engine, choice))
            return [a.passes + b.forward_passes for a, b in zip(batch.proposals, batch.rollouts, strict=True)]

        return fmean(self.runner.share_out(passes, self.runner.env.tuning_tasks))

    def at_policy_passes(self, choice: Choice) -> Choice:
        """Raise a choice's steps until its mean passes reach the policy's, or it has one step for each token."""
        longest, blocks = self.sizes()
        steps = max(blocks, math.ceil(self.budget / choice.get("samples", 1)))
        while steps < longest and self.mean_passes(choice | {"steps": steps}) < self.budget:
            steps = max(steps + 1, int(1.3 * steps))
        return choice | {"steps": min(steps, longest)}

    def with_higher_threshold(self, choice: Choice) -> Choice | None:
        """Where a choice's threshold ends it short of the policy's passes, raise that until it reaches them."""
        threshold, raised = choice.get("threshold", self.engine.decoding.threshold), None
        for higher in (each for each in _THRESHOLDS if threshold and each > threshold):
            if self.mean_passes(raised or choice) >= self.budget:
                break
            raised = choice | {"threshold": higher}
        return raised


def with_choice(engine: RolloutEngine, choice: Choice) -> RolloutEngine:
    """Return the engine with a choice's changes to the decoding, and its number of `samples`."""
    changes = {key: value for key, value in choice.items() if key not in _NOT_DECODING}
    if choice.get("schedule") == "adaptive":
        changes["remask"] = None
    return replace(engine.with_decoding(**changes), best_of=choice.get("samples", 1))


class BestOfN(TunedDecoding):
    """Splits the policy's compute among several unanchored samples, to show whether sampling would do as well.

    It keeps the sample with the highest `Rollout.score`, or tests the samples in turn if the task has examples. Given a
    draft, it rewrites everything after the tested function's docstring. On validation tasks, it tunes the temperature
    (0.2, 0.6 or 1) and the number of samples (2, 4 or 8, if there are enough steps).
    """

    name, description = "best_of_n", "no anchor, the likeliest of several samples that share the policy's compute"
    in_brief = "the best of several samples"
    question = "Would sampling again do as well?"
    is_random = True
    only_changes_decoding = is_tuned_baseline = ignores_drafts = False

    @classmethod
    def describe(cls, env: EnvSpec) -> str:
        if env.has_drafts:
            return "the best of several samples of all that follows the draft's docstring"
        return "no anchor, the best of several samples by the task's examples" if env.has_examples else cls.description

    def __init__(self, runner: ArmRunner) -> None:
        self.passes = _spare_passes(runner) if runner.env.has_drafts else 0
        super().__init__(runner)

    def decoding(self) -> dict[str, Any]:
        return {} if self.runner.env.has_drafts else super().decoding()

    def proposer(self, engine: RolloutEngine, choice: Choice) -> Proposer | None:
        from anchordlm.policy.reviser import baselines  # it imports torch

        context, env = engine.context, self.runner.env
        if env.has_drafts:
            return partial(baselines.write_gaps, context, baselines.bodies, self.passes, engine.decoding)
        if not (env.has_examples and engine.decoding.tries):
            return None
        return lambda tasks: baselines.try_samples(
            context, tasks, engine.samples(tasks, [()] * len(tasks), list(map(context.noise, tasks)))
        )

    def candidates(self) -> list[Choice]:
        """Split the steps among the samples. Each block needs a step, and two samples are tried even over budget."""
        decoding, (longest, blocks), runner = self.engine.decoding, self.sizes(), self.runner
        budget = decoding.steps or longest
        if runner.is_revising:
            budget = math.ceil(self.passes or self.budget)
        choices = []
        for samples in (2, 4, 8):
            if samples > 2 and budget // samples < blocks:
                break
            shares = {"samples": samples, "steps": max(blocks, budget // samples)}
            edits = {"edit_steps": decoding.edit_steps // samples} if decoding.edits else {}
            choices += [shares | {"temperature": temperature} | edits for temperature in (0.2, 0.6, 1.0)]
        is_measured = runner.is_revising and not runner.env.has_drafts
        return list(map(self.at_policy_passes, choices)) if is_measured else choices


class Resample(TunedDecoding):
    """Samples new answers until one passes the reviser's checks, to show whether starting again would do as well.

    It runs only if the policy is a reviser and the tasks have no drafts. On validation tasks, it tunes the decoding and
    the temperature (0.1 to 0.8). It gets fewer tries if it would otherwise use more passes than the policy.
    """

    name, description = "resample", "no anchor, and sampling again until an answer passes the policy's free checks"
    in_brief = "resample until checks pass"
    question = "Would starting again do as well as revising?"
    is_random = needs_policy = revises = True
    only_changes_decoding = is_tuned_baseline = False

    def decoding(self) -> dict[str, Any]:
        return {}

    def candidates(self) -> list[Choice]:
        """Give each decoding and temperature the most tries that keep its mean passes within the policy's.

        The decodings are the recipe's, `none_tuned`'s choice, and any that finish with passes to spare.
        """
        (longest, blocks), decoding = self.sizes(), self.engine.decoding
        tuned = self.runner.records_of(TunedDecoding.name)
        decodings = [{"steps": decoding.steps or longest}, next(each["chosen"] for each in tuned if "chosen" in each)]
        decodings += [choice for choice in super().candidates() if choice["steps"] == longest]
        halves = dict.fromkeys(-(-decoding.tries // 2**power) for power in range(decoding.tries.bit_length() + 1))
        choices = []
        for changes, temperature in product({str(each): each for each in decodings}.values(), (0.1, 0.2, 0.4, 0.8)):
            limits = dict.fromkeys([changes["steps"], max(blocks, min(changes["steps"], int(self.budget / 2)))])
            trials = [
                changes | {"steps": steps, "tries": tries, "later_temperature": temperature}
                for steps, tries in product(limits, halves)
            ]
            choices.append(next((trial for trial in trials if self.mean_passes(trial) <= self.budget), trials[-1]))
        return choices

    def proposer(self, engine: RolloutEngine, choice: Choice) -> Proposer | None:
        from anchordlm.policy.reviser.baselines import resample  # it imports torch

        temperature = choice.get("later_temperature")
        return None if temperature is None else partial(resample, engine.context, temperature)


class RandomSpans(TunedArm):
    """Has the backbone rewrite random spans of a draft, to show whether the choice of span matters.

    It favours lines that ran in a failing example, and uses as many passes as the policy. Edits are tested in order of
    `Rollout.score`, less a penalty for lint errors. It tunes the span's size: up to 1, 2 or 4 words, a line, or
    the rest of the draft.
    """

    name, description = "random_spans", "random spans of the draft, written again by the backbone"
    in_brief = "rewrite random spans"
    question = "Must the spans be chosen?"
    is_random = sees_all_tasks = is_tuned_to_policy = revises = True
    searches = "span"

    def __init__(self, runner: ArmRunner) -> None:
        self.passes = _spare_passes(runner)
        super().__init__(runner)

    def candidates(self) -> list[Choice]:
        decoding = self.engine.decoding
        small = [{"span": span, "steps": steps} for span, steps in ((1, 1), (2, 1), (4, 2), ("line", 4))]
        return [*small, {"span": "tail", "steps": min(decoding.steps or decoding.length, math.ceil(self.passes))}]

    def roll_out(self, choice: Choice, tasks: Sequence[Task]) -> list[Record]:
        from anchordlm.policy.reviser.baselines import random_gaps, write_gaps  # they import torch

        decoding = with_choice(self.engine, choice).decoding  # for the gaps; own drafts have the recipe's
        gaps = random_gaps(choice["span"], decoding.length)
        write = partial(write_gaps, self.engine.context, gaps, self.passes, decoding)
        return self.runner.roll_out(self.engine, tasks, write)


class Mutations(TunedArm):
    """Tries small rule-based changes to a Python draft, to show whether a model is needed.

    The changes are those with which the env `repair` plants faults, and they cost no passes. It tunes the order in
    which they are tried. The order can be random, or can favour changes that lie on failing lines, that avoid lint
    errors, or that often repair training drafts.
    """

    name, description = "mutations", "a search over small changes to the draft, with no model"
    in_brief = "small edits, no model"
    question = "Is a model needed?"
    is_random = revises = True
    depends_on_limits = False
    searches = "order"
    requirements = _needs_python, _needs_validation

    def __init__(self, runner: ArmRunner) -> None:
        from anchordlm.policy.reviser.baselines import mutate, repair_rates  # they import torch

        self.rates = repair_rates(sample(runner.env.splits.train, _RATED_TASKS))
        self.mutate = partial(mutate, runner.engine.context)
        super().__init__(runner)

    def candidates(self) -> list[Choice]:
        orders = ["lint_try", "lint", "try"]
        by_kind = [*(f"kind_{order}" for order in orders), "kind"] if self.rates else []
        return [{"order": order} for order in (*by_kind, *orders, "random")]

    def roll_out(self, choice: Choice, tasks: Sequence[Task]) -> list[Record]:
        by = choice["order"].split("_")
        order = "try" in by, "lint" in by, self.rates if "kind" in by else {}
        return self.runner.roll_out(self.engine, tasks, partial(self.mutate, *order))


class FixedLength(TunedArm):
    """Gives all holes of unknown length the same tuned length and no anchor, to show whether one length is enough."""

    name, description = "fixed_length", "no anchor, and the best single length for every hole"
    in_brief = "no anchors, one hole length"
    question = "Must the length be chosen?"
    depends_on_limits, ignores_drafts = False, True
    searches = "length"
    requirements = needs_open_holes, _needs_validation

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
    """Chooses from the policy's menu by a fixed rule, to show whether the choice must be learned.

    On validation tasks, it picks the best rule of a scorer, composer or reviser. Its cost includes building the menu.
    """

    name, description = "untrained", "the best fixed rule over the policy's choices"
    in_brief = "an untrained fixed rule"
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
    """Pins the same tuned anchor for every task, to show whether a policy is needed.

    On validation tasks, it picks the best of the policy's commonest anchors and common spans of the training
    references. If tasks have no references, tests or answers, the spans come from the backbone's replies.
    """

    name, description = "fixed", "the best single anchor"
    in_brief = "the same anchor for every task"
    question = "Would one anchor for all tasks do as well?"
    is_random = tests_anchors = True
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

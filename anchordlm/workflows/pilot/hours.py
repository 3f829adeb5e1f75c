"""Estimate a whole run's time by stage: how much of each kind of work it does, times what the pilot measured."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, NamedTuple

from transformers import TrainerCallback

from anchordlm.denoising import diffusion_of
from anchordlm.evaluation.arm import UnitCosts, estimate_seconds
from anchordlm.evaluation.arms import find_arms
from anchordlm.evaluation.tasks import EnvSpec
from anchordlm.plan import Plan
from anchordlm.policy.loading import load_policy
from anchordlm.recipes.schema import with_changes
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.training.policy_trainer import FITTED_TASKS, policy_trainer
from anchordlm.training.stages import StageRun
from anchordlm.training.validation import Validation
from anchordlm.utils.storage import read_lines
from anchordlm.workflows.pilot.headroom import Headroom, unit_seconds

_MAX_TIMED_STEPS = 2000
_FEW_TASKS = 16


class PolicyTimes(NamedTuple):
    """What a policy's own training and proposals cost. Times are in seconds."""

    setup: float = 0.0
    warm_start_step: float = 0.0
    grpo_step: float = 0.0
    proposal: float = 0.0
    proposal_flops: float = 0.0
    invalid_share: float = 0.0  # of the proposals in the timed steps; a group's invalid ones share one rollout


class _Stopwatch(TrainerCallback):
    """Times a trainer's steps, stops it when its time is up, and keeps it from saving."""

    def __init__(self, seconds: float) -> None:
        self.deadline, self.marks = perf_counter() + seconds, list[float]()

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.marks.append(perf_counter())

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.marks.append(perf_counter())
        control.should_save = False
        control.should_training_stop |= self.marks[-1] > self.deadline or len(self.marks) > _MAX_TIMED_STEPS

    @property
    def step(self) -> float:
        return median(later - earlier for earlier, later in pairwise(self.marks)) if self.marks else 0.0

    @property
    def total(self) -> float:
        return self.marks[-1] - self.marks[0] if self.marks else 0.0


def time_policy(plan: Plan, engine: RolloutEngine, seconds: float, out: Path) -> PolicyTimes:
    """Time the warm start and GRPO by running the real trainers for about `seconds`, in a scratch folder of `out`.

    The searches before a warm start are left out, since they are rollouts, whose cost is known. So is the GRPO of a
    policy with a menu, which rolls out each choice only once.
    """
    settings, tasks = plan.recipe.policy, plan.splits.train
    assert settings is not None
    if settings.has_menu and not settings.lora:
        return PolicyTimes()
    if not any(task.solutions for task in tasks):  # each would need a draft
        tasks = tasks[:_FEW_TASKS]
    trainer, start = policy_trainer(settings), perf_counter()
    with TemporaryDirectory(dir=out) as name:
        folder, warming = Path(name), _Stopwatch(seconds / 2)
        if settings.start:
            policy = load_policy(settings.start, engine.backbone.device, trainable=True, backbone=engine.backbone)
        else:
            stage = _timed(plan.stage_run("warm_start", folder), warming, search_tasks=0, source="references")
            policy = trainer.new_policy(stage, engine, tasks, plan.recipe.anchortree.decay)
        if settings.has_menu:
            return PolicyTimes(perf_counter() - start - warming.total, warming.step)
        learning, valid = _Stopwatch(seconds / 2), [1.0]
        if plan.recipe.grpo.steps:
            stage = _timed(plan.stage_run("grpo", folder), learning, validate_every=0)
            trainer.run_grpo(stage, engine, policy, tasks, Validation(stage, engine, policy, []))
            valid = [line["anchors/valid"] for line in read_lines(folder / "metrics.jsonl") if "anchors/valid" in line]
        setup, start = perf_counter() - start - warming.total - learning.total, perf_counter()
        proposals = policy.proposals(engine.backbone, tasks[:_FEW_TASKS], engine.decoding)
        proposal, flops = (perf_counter() - start) / len(proposals), fmean(proposal.flops for proposal in proposals)
    return PolicyTimes(setup, warming.step, learning.step, proposal, flops, 1 - fmean(valid))


def _timed(stage: StageRun[Any], stopwatch: _Stopwatch, **changes: Any) -> StageRun[Any]:
    """Return a trial of the stage that reports to no tracker. GRPO logs each step's share of valid anchors."""
    logging = {"report_to": [], "every": 1} if stage.name == "grpo" else {"report_to": []}
    settings = with_changes(stage.settings, changes)
    return replace(stage, settings=settings, logging=with_changes(stage.logging, logging), callbacks=[stopwatch])


class Estimate:
    """The seconds that each stage of the plan's policy training and evaluation would take."""

    def __init__(self, plan: Plan, engine: RolloutEngine, headroom: Headroom, times: PolicyTimes) -> None:
        assert plan.recipe.policy is not None
        self.recipe, self.policy, self.splits = plan.recipe, plan.recipe.policy, plan.splits
        self.headroom, self.times, self.unit = headroom, times, unit_seconds(headroom.trials)
        self.other_decodings = len(diffusion_of(engine.backbone.codec).decodings_to_try())
        self.env, grpo = EnvSpec("", plan.splits, plan.recipe.evaluation), plan.recipe.grpo
        self.rounds = plan.recipe.alongside.rounds if plan.recipe.alongside else 1
        self.validation_tasks = self.validations = 0
        if grpo.steps and grpo.validate_every:
            self.validation_tasks = min(len(plan.splits.validation), grpo.validation_tasks)
            self.validations = 1 + -(-grpo.steps // grpo.validate_every)

    def seconds(self) -> dict[str, float]:
        return self._with_menus() if self.policy.has_menu else self._with_proposals()

    def _with_proposals(self) -> dict[str, float]:
        """Estimate a policy that makes a new proposal, and so needs a new rollout, for every sample."""
        grpo, times, rollout = self.recipe.grpo, self.times, self.unit["rollout"]
        step = times.grpo_step + times.invalid_share * grpo.batch_size * rollout
        validation = self.validation_tasks * self.validations * (times.proposal + rollout)
        return {
            "warm_start": times.setup + (0 if self.policy.start else self._warm_start()),
            "grpo": self.rounds * (grpo.steps * step + validation),
            "evaluation": self._evaluation(times.proposal_flops, menu_choices=None),
        }

    def _warm_start(self) -> float:
        warm, decoding, unit, tasks = self.recipe.warm_start, self.recipe.decoding, self.unit, len(self.splits.train)
        seconds = warm.steps * self.times.warm_start_step
        if warm.source == "rollouts":
            tasks, solved = min(tasks, warm.draft_tasks), fmean(bool(trial["spans"]) for trial in self.headroom.trials)
            passes = (warm.draft_steps or 0) / (decoding.steps or decoding.length)
            draft = min(max(1, passes) * unit["none"], max(unit["none"], unit["more_steps"]))
            seconds += tasks * draft * (1 + (warm.draft_samples - 1) * (1 - solved))
            tasks = round(tasks * solved)
        if self.times.warm_start_step and not self.policy.beam_width:  # it searches for the spans to learn
            seconds += min(tasks, warm.search_tasks) * (unit["none"] + warm.search_spans * unit["rollout"])
        return seconds

    def _with_menus(self) -> dict[str, float]:
        """Estimate a policy whose menus are built once. Unless decoding is random, so is each choice's rollout."""
        grpo, unit, rules, train = self.recipe.grpo, self.unit, self.headroom.choices_of_rules, len(self.splits.train)
        groups, fitted = grpo.steps * grpo.batch_size // grpo.group_size, min(train, FITTED_TASKS)
        drawn = min(train, groups)
        if self.recipe.decoding.is_random:
            rollouts = groups * self._distinct_choices(grpo.group_size) + self.validation_tasks * self.validations
        else:
            rollouts = drawn * self._distinct_choices(grpo.group_size * groups / max(1, drawn))
            rollouts -= drawn * fitted / train * min(rules, rollouts / max(1, drawn))  # the fixed rules made these
            rollouts += self.validation_tasks * min(self.validations, rules)
        menus, samples = drawn * (1 - fitted / train) + self.validation_tasks, grpo.steps * grpo.batch_size
        guesser = self.times.setup + self.recipe.warm_start.steps * self.times.warm_start_step
        menu_flops = fmean(trial["flops"]["menu"] for trial in self.headroom.trials)
        return {
            "warm_start": guesser + fitted * (unit["menu"] + rules * unit["rollout"]),
            "grpo": self.rounds * (menus * unit["menu"] + rollouts * unit["rollout"] + samples * unit["remembered"]),
            "evaluation": len(self.env.tasks) * unit["menu"] + self._evaluation(menu_flops, menu_choices=rules),
        }

    def _distinct_choices(self, draws: float) -> float:
        """Return the expected number of different choices among this many draws from one menu."""
        menus = self.headroom.chances_in_training(self.recipe.grpo)
        return fmean(sum(1 - (1 - min(1, chance)) ** draws for chance in chances) for chances in menus)

    def _evaluation(self, proposal_flops: float, menu_choices: float | None) -> float:
        unit, rollout = self.unit, self.unit["rollout"]
        rollout_flops = fmean(max(1, trial["flops"]["none"]) for trial in self.headroom.trials)
        slowest = max(rollout, unit["more_steps"] - max(0, unit["none"] - rollout))  # at one token a step
        costs = UnitCosts(
            rollout=rollout,
            no_anchor=unit["none"],
            full_steps=unit["more_steps"],
            matched=min(rollout * (1 + proposal_flops / rollout_flops), slowest),
            proposal=self.times.proposal,
            decoding=self.recipe.decoding,
            other_decodings=self.other_decodings,
            menu_choices=menu_choices,
        )
        return estimate_seconds(find_arms(self.recipe.evaluation.arms, self.recipe.templates), self.env, costs)

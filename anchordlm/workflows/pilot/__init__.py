"""Find out, for `anchordlm pilot`, whether a policy is worth training and what the run would cost."""

import math
import os
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, NamedTuple, cast

from transformers import TrainerCallback

from anchordlm.backbones.settings import SCRATCH
from anchordlm.core.fingerprint import fingerprint
from anchordlm.evaluation.records import Meter
from anchordlm.evaluation.statistics import FEWEST_PROBLEMS
from anchordlm.plan import Plan, plan_training
from anchordlm.plan.forecast import policy_seconds
from anchordlm.policy.candidates import source_identity
from anchordlm.policy.loading import load_policy, policy_class, untrained_scorer
from anchordlm.policy.scorer import menu_code
from anchordlm.policy.settings import COMPOSER, REVISER, SCORER, WRITER
from anchordlm.recipes.schema import Recipe, with_changes
from anchordlm.report.formatting import points, reward_text
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.store import Store
from anchordlm.training.grpo import GrpoRun
from anchordlm.training.loop import StageRun
from anchordlm.training.policy_trainer import PolicyTimes, Trials, policy_trainer
from anchordlm.training.validation import Validation
from anchordlm.utils import own_modules
from anchordlm.utils.digests import derive_seed, digest
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import model_digests
from anchordlm.utils.logging import log
from anchordlm.utils.storage import read_lines, write_versioned
from anchordlm.workflows.pilot.headroom import Headroom, MenuHeadroom, MenuRunner, Row
from anchordlm.workflows.pilot.sampled import SampledHeadroom, SampledRunner
from anchordlm.workflows.train import train_backbone

_TIMING_SHARE = 0.25  # of the budget, for timing the policy's trainers
_MAX_TIMED_STEPS = 2000
_FEW_TASKS = 16
_SOLVED = 0.9  # of the tasks; above this, little is left for a policy
_WORTHWHILE = 0.05  # the least gain that is worth a run, as a share of the scores' range
_WEAK_SIGNAL = 0.1
_ROUNDING = 1e-9  # a chance below this is 0
_SAMPLED = REVISER, COMPOSER  # these are tried as the recipe has them, and other kinds by a scorer's menu and by spans
_HOW_TO_TRAIN = {
    SCORER: "a scorer (policy.kind=scorer)",
    WRITER: "a writer (policy.kind=writer and a policy.model; with no references, warm_start.source=rollouts)",
    **{kind: f"the recipe's {kind}" for kind in _SAMPLED},
}


@own_modules.frozen()
def pilot(recipe: Recipe, out: Path, minutes: float) -> dict[str, Any]:
    """Try the recipe's validation tasks for about `minutes`. Write pilot.json, and return what it holds."""
    if not 0 < minutes < math.inf:
        raise InputError(f"--minutes must be above 0, not {minutes:g}.")
    if recipe.policy is None:
        raise InputError("The recipe has no policy section. Add policy.kind=scorer or a policy.model.")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("pilot runs in one process, and gives the hours on one device. Start it without torchrun.")
    start = perf_counter()
    plan = plan_training(recipe, skip_finetune=True)
    if not plan.splits.validation:
        raise InputError("The env has no validation tasks to try. Add some, or loosen its options.")
    plan.try_rewards()
    with Store(out, "pilot").open():
        planning = perf_counter() - start
        trained = _train_backbone(plan.recipe, out) if recipe.backbone.model == SCRATCH else None
        report = _measure(plan, trained, out, perf_counter() - planning, 60 * minutes)
        write_versioned(out / "pilot.json", "pilot", report)
    return report


def _train_backbone(recipe: Recipe, out: Path) -> Path:
    """Train a backbone from scratch, which is of no use untrained, as a run of its own. Return the model's folder."""
    log.info("The recipe's backbone must be trained first, which isn't part of the budget.")
    key = digest([recipe.model_dump(include={"seed", "env", "backbone", *recipe.tunings})])
    alone = with_changes(recipe, dict.fromkeys(["policy", "alongside", "seeds", "measures"]))
    return train_backbone(alone, out / f"backbone-{key[:8]}")


def _trials_folder(plan: Plan, trained: Path | None, out: Path) -> Path:
    """Return where the trials are saved. Its name depends on all that they do, so other GRPO settings reuse them."""
    recipe, backbone = plan.recipe, plan.backbone_settings(trained)
    assert recipe.policy is not None
    settings = recipe.model_dump(include={"seed", "backbone", "decoding", "templates", "policy", "warm_start"})
    if recipe.policy.kind in _SAMPLED:
        settings["temperature"] = recipe.grpo.temperature
    models = model_digests(backbone.model, backbone.adapter)
    code = [plan.grader.identity, menu_code(), *map(source_identity, recipe.policy.sources)]
    return out / f"trials-{digest([settings, models, fingerprint(plan.splits.validation), code])}"


def _measure(plan: Plan, trained: Path | None, out: Path, start: float, budget: float) -> dict[str, Any]:
    """Run the trials until `budget` seconds after `start`, on the recipe's backbone or the one in `trained`."""
    recipe, folder = plan.recipe, _trials_folder(plan, trained, out)
    assert recipe.policy is not None
    engine = plan.load_engine(trained, folder)
    meter, seconds = Meter(str(engine.backbone.device)), {"loading": perf_counter() - start}
    times = _time_policy(plan, replace(engine, cache=None), _TIMING_SHARE * budget, out)
    headroom = _try_tasks(plan, engine, start + budget, folder / "trials.jsonl")

    left_out = [name for name, stage in recipe.tunings.items() if stage.steps or recipe.alongside]
    if trained:
        metrics, left_out = read_lines(trained.parent / "metrics.jsonl"), []
        seconds["backbone"] = sum(line.get("train_runtime", 0) for line in metrics)
    rollout_flops = fmean(max(1, trial["flops"]["none"]) for trial in headroom.trials)
    seconds |= policy_seconds(plan, cast(Trials, headroom), times, rollout_flops)
    hours = {stage: value * len(recipe.seeds or [recipe.seed]) / 3600 for stage, value in seconds.items() if value}
    report = {
        "tasks": len(headroom.trials),
        "scored_tasks": len(headroom.shared),
        "problems": len({headroom.problems[index] for index in headroom.shared}),
        "validation_tasks": len(plan.splits.validation),
        "minutes": (perf_counter() - start) / 60,
        "metric": "success" if headroom.has_verdict else "reward",
        "rows": headroom.rows(),
        "tuned_decoding": headroom.tuned,
        "more_steps_cost": headroom.seconds["more_steps"] / headroom.seconds["none"],
        "group_size": recipe.grpo.group_size,
        "signal": headroom.signals(recipe.grpo.group_size, recipe.grpo.temperature),
        "device": str(engine.backbone.device),
        "hours": sum(hours.values()),
        "hours_by_stage": hours,
        "stages_left_out": left_out,
        "peak_memory": meter.peak(),
    }
    return report | {"advice": advise(report, headroom.score_range)._asdict()}


def _try_tasks(plan: Plan, engine: RolloutEngine, deadline: float, path: Path) -> Headroom:
    recipe, settings = plan.recipe, plan.recipe.policy
    assert settings is not None
    tasks = sorted(plan.splits.validation, key=lambda task: derive_seed(task.task_id))
    if settings.kind in _SAMPLED:
        policy: Any = policy_class(settings.kind).new(settings, engine.backbone, engine.decoding)
        has_drafts = all(task.draft is not None for task in tasks)
        trials = SampledRunner(engine, policy, recipe.grpo.temperature, has_drafts).run_until(deadline, tasks, path)
        return SampledHeadroom(tasks[: len(trials)], trials, settings.resolved_kind)
    scorer = untrained_scorer(settings, recipe.templates, engine.backbone, engine.decoding)
    trials = MenuRunner(engine, scorer, recipe.warm_start.search_spans).run_until(deadline, tasks, path)
    tasks = tasks[: len(trials)]
    menus = scorer.cached_menus(engine.context, tasks)
    return MenuHeadroom(tasks, trials, [menus[task] for task in tasks], scorer)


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


def _time_policy(plan: Plan, engine: RolloutEngine, seconds: float, out: Path) -> PolicyTimes:
    """Time the trainer's `timed_stages` by running them for about `seconds`, in a scratch folder of `out`.

    The searches before a warm start are left out, since they are rollouts, whose cost is known.
    """
    settings, tasks = plan.recipe.policy, plan.splits.train
    assert settings is not None
    trainer, start = policy_trainer(settings), perf_counter()
    if not trainer.timed_stages:
        return PolicyTimes()
    if not any(task.solutions for task in tasks):  # each would need a draft
        tasks = tasks[:_FEW_TASKS]
    with TemporaryDirectory(dir=out) as name:
        folder, warming = Path(name), _Stopwatch(seconds / 2)
        if settings.start:
            policy = load_policy(settings.start, engine.backbone.device, trainable=True, backbone=engine.backbone)
        else:
            stage = _timed(plan.stage_run("warm_start", folder), warming, search_tasks=0, source="references")
            policy = trainer.new_policy(stage, engine, tasks, plan.recipe.anchortree.decay)
        if "grpo" not in trainer.timed_stages:
            return PolicyTimes(perf_counter() - start - warming.total, warming.step)
        learning, valid = _Stopwatch(seconds / 2), [1.0]
        if plan.recipe.grpo.steps:
            # As in a run, GRPO starts from a saved policy, since TRL loads any reference model from the same folder.
            policy.save(folder / "start")
            policy = load_policy(folder / "start", engine.backbone.device, trainable=True, backbone=engine.backbone)
            stage = _timed(plan.stage_run("grpo", folder), learning, validate_every=0)
            trainer.run_grpo(GrpoRun(stage, engine, policy, tasks, Validation(stage, engine, policy, [])))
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


class Advice(NamedTuple):
    verdict: str  # train, tune_decoding, already_succeeds, anchors_wont_help or unclear
    kind: str | None  # of the policy to train
    sentences: list[str]


class _Figures:
    """A pilot's rows by name, with each mean rounded as the table shows it."""

    def __init__(self, report: dict[str, Any], score_range: float) -> None:
        self.report, self.score_range, self.is_success = report, score_range, report["metric"] == "success"
        self.rows: dict[str, Row] = {row["name"]: row for row in report["rows"]}
        self.has_drafts = "tuned" not in self.rows  # then no decoding is tried, and the drafts are the baseline
        self.rows.setdefault("tuned", self.rows["none"])
        self.means = {name: row["mean"] for name, row in self.rows.items()}
        self.shown = {name: f"{points(x)}%" if self.is_success else reward_text(x) for name, x in self.means.items()}
        settings = " ".join(f"decoding.{change}" for change in report["tuned_decoding"].split(", "))
        self.tuning = f"With no training, {settings} goes from {self.shown['none']} to {self.shown['tuned']}."
        self.tuning_helps = self.is_worthwhile(self.means["tuned"] - self.means["none"])

    def is_worthwhile(self, gain: float) -> bool:
        return gain > 0 and gain >= _WORTHWHILE * self.score_range

    def beats_tuning(self, name: str) -> bool:
        return name in self.rows and self.is_worthwhile(self.rows[name]["gain"]["mean"])

    def against_tuning(self, name: str) -> str:
        baseline = "no anchor" if self.means["tuned"] == self.means["none"] else "no anchor and the best decoding"
        baseline = "the drafts as they are" if self.has_drafts else baseline
        subject = self.rows[name]["description"].capitalize()
        return f"{subject} gives {self.shown[name]}, against {self.shown['tuned']} with {baseline}."

    def other_options(self) -> list[str]:
        """Return a sentence for each change of the decoding that is worthwhile."""
        sentences = [self.tuning] if self.tuning_helps else []
        if self.beats_tuning("more_steps"):
            cost = self.report["more_steps_cost"]
            sentences.append(f"One token a step reaches {self.shown['more_steps']}, at {cost:.1f} times the time.")
        return sentences


def advise(report: dict[str, Any], score_range: float) -> Advice:
    """Turn pilot.json's figures into advice. The first rule that holds gives the verdict. The thresholds are our own.

    1. With too few problems, it is `unclear`.
    2. If 90% of the tasks succeed with no anchor, it is `already_succeeds`, or `tune_decoding` if that takes tuning.
    3. If each task's best choice gains 5% of the scores' range over tuned decoding, and the gain's interval lies above
       0, it is `train`.
    4. If all tasks were tried and the scores are flat, it is `anchors_wont_help`, or `unclear` if rewards still differ.
    5. If the gain's interval reaches that 5%, it is `unclear`.
    6. Otherwise it is `anchors_wont_help`, or `tune_decoding` if tuning gains that much.
    """
    figures, has_untried = _Figures(report, score_range), report["tasks"] < report["validation_tasks"]
    add_tasks = "Run it again for more tasks, or give it more --minutes." if has_untried else "Add validation tasks."
    if report["problems"] < FEWEST_PROBLEMS:
        verdict = f"It is too early to tell, from fewer than {FEWEST_PROBLEMS} problems."
        return Advice("unclear", None, [verdict, add_tasks])
    if figures.is_success and figures.means["none"] >= _SOLVED:
        rate = figures.shown["none"]
        subject = "The draft" if figures.has_drafts else "The backbone"
        cause = f"{subject} already succeeds on {rate} of these tasks, so a policy has little to win."
        return Advice("already_succeeds", None, [f"Don't train. {cause}", "Try harder tasks, or fewer steps."])
    if figures.is_success and figures.means["tuned"] >= _SOLVED:
        verdict = "Don't train: tune the decoding, which leaves little to win."
        return Advice("tune_decoding", None, [verdict, figures.tuning])
    # A scorer is given its candidates, and a writer must learn to write them, so a writer needs a clear lead.
    best = "spans" if figures.is_worthwhile(figures.means.get("spans", -math.inf) - figures.means["menu"]) else "menu"
    low, high = figures.rows[best]["gain"]["interval"] or (-math.inf, math.inf)
    if figures.beats_tuning(best) and low > 0:
        return _advice_to_train(figures, best)
    is_flat = not any(figures.means.values()) if figures.is_success else not score_range
    if is_flat and not has_untried:
        return _advice_for_flat_scores(figures)
    gap, options = figures.against_tuning(best), figures.other_options()
    if figures.is_worthwhile(high):
        return Advice("unclear", None, [f"It is too early to tell. {gap}", add_tasks, *options])
    verdict = "tune_decoding" if figures.tuning_helps else "anchors_wont_help"
    return Advice(verdict, None, [f"Don't train: these anchors won't help. {gap}", *options])


def _advice_to_train(figures: _Figures, best: str) -> Advice:
    kind, gap = figures.rows[best]["kind"], f"{figures.against_tuning(best)} A trained policy wins a part of that gap."
    sentences = [f"Train {_HOW_TO_TRAIN[kind]}.", gap, *figures.other_options()]
    if best == "menu" and figures.beats_tuning("rule"):
        sentences.append(f"A fixed rule over the menu gets {figures.shown['rule']} with grpo.steps=0.")
    if figures.report["signal"][kind]["mean"] < _WEAK_SIGNAL:
        sentences.append("Few groups would carry a signal, so try a larger grpo.group_size, or a graded reward.")
    return Advice("train", kind, sentences)


def _advice_for_flat_scores(figures: _Figures) -> Advice:
    if any(signal["mean"] > _ROUNDING for signal in figures.report["signal"].values()):
        cause = "Nothing succeeded at all, but the rewards differ, so GRPO would learn from those alone."
        fix = "Try a stronger backbone or easier tasks."
        return Advice("unclear", None, [f"It is too early to tell. {cause}", fix])
    cause = "nothing succeeded at all" if figures.is_success else "every rollout had the same reward"
    fix = "Try a stronger backbone, easier tasks or a graded reward such as share_passed."
    return Advice("anchors_wont_help", None, [f"Don't train: {cause}, so GRPO would have no signal.", fix])

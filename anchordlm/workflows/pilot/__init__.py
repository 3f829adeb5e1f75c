"""The job behind `pilot`: is a policy worth training, and what would the run cost?"""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

from anchordlm.backbones.settings import SCRATCH
from anchordlm.core.fingerprint import fingerprint
from anchordlm.core.task import Splits, Task
from anchordlm.evaluation.records import Meter
from anchordlm.evaluation.tuned_arms import other_decodings
from anchordlm.policy.policy import Policy, load_base_model, new_policy
from anchordlm.policy.settings import SCORER, PolicySettings
from anchordlm.policy.sources import source_identity
from anchordlm.recipes.schema import Recipe
from anchordlm.recipes.templates import with_templates
from anchordlm.rewards.execution import require
from anchordlm.rewards.grader import Grader
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.rollouts.menus import menu_code, saved_menus
from anchordlm.utils import own_modules
from anchordlm.utils.digests import digest
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import model_digests
from anchordlm.utils.logging import bar, log
from anchordlm.utils.seeds import derive_seed
from anchordlm.utils.storage import read_lines, write_lines, write_versioned
from anchordlm.utils.validation import as_overrides, validate
from anchordlm.workflows.check import check_signal
from anchordlm.workflows.pilot.advice import advise
from anchordlm.workflows.pilot.headroom import Headroom, Trial, TrialRunner, ranked_decodings, unit_seconds
from anchordlm.workflows.pilot.hours import Estimate
from anchordlm.workflows.pilot.timing import PolicyTimes, time_policy
from anchordlm.workflows.preflight import prepare, read
from anchordlm.workflows.runs import open_pilot
from anchordlm.workflows.stages import open_engine
from anchordlm.workflows.train import train_backbone

_TIMING_SHARE = 0.25  # of the budget, for a causal LM's trainers
_LARGEST_CHUNK = 64
_NARROW_AFTER, _KEPT_DECODINGS = 20, 3  # after this many tasks, only the best few decodings are still tried


@own_modules.frozen()
def pilot(recipe: Recipe, out: Path, minutes: float) -> dict[str, Any]:
    """Returns what pilot.json holds."""
    if not 0 < minutes < math.inf:
        raise InputError(f"--minutes must be above 0, not {minutes:g}.")
    if recipe.policy is None:
        raise InputError("The recipe has no policy section. Add policy.kind=scorer or a policy.model.")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("pilot runs in one process, and gives the hours on one device. Start it without torchrun.")
    start = perf_counter()
    recipe, splits, grader = read(recipe)
    if not splits.validation:
        raise InputError("The env has no validation tasks to try. Add some, or loosen its options.")
    if recipe.finetune and recipe.backbone.model != SCRATCH:  # it is tried as it is, so it gains no weight head
        recipe = recipe.model_copy(update={"finetune": recipe.finetune.model_copy(update={"predict_weights": False})})
    prepared = prepare(recipe, splits, "policy")
    require(splits.all)
    check_signal(splits.train, grader, prepared.checkpoint.codec.encode)
    with open_pilot(out):
        preparing = perf_counter() - start
        recipe, backbone_seconds = _with_trained_backbone(prepared.recipe, out)
        found = _measure(recipe, splits, grader, out, perf_counter() - preparing, 60 * minutes, backbone_seconds)
        write_versioned(out / "pilot.json", "pilot", found)
    return found


def _with_trained_backbone(recipe: Recipe, out: Path) -> tuple[Recipe, float]:
    """With the seconds that training took. Only a backbone from scratch is trained, since it is of no use before."""
    if recipe.backbone.model != SCRATCH:
        return recipe, 0.0
    log.info("The recipe's backbone must be trained first, which isn't part of the budget.")
    alone = recipe.model_copy(update=dict.fromkeys(["policy", "alongside", "seeds", "measures"]))
    folder = out / f"backbone-{digest([alone.model_dump(include={'seed', 'env', 'backbone', *recipe.tunings})])[:8]}"
    trained = train_backbone(alone, folder)
    seconds = sum(line.get("train_runtime", 0) for line in read_lines(folder / "metrics.jsonl"))
    return recipe.with_backbone(trained).model_copy(update={"finetune": None, "reinforce": None}), seconds


def _measure(
    recipe: Recipe, splits: Splits, grader: Grader, out: Path, start: float, budget: float, backbone_seconds: float
) -> dict[str, Any]:
    assert recipe.policy is not None
    settings, backbone = recipe.policy, recipe.backbone
    models = model_digests(backbone.model, backbone.adapter)
    asked = recipe.model_dump(include={"seed", "backbone", "decoding", "templates", "policy", "warm_start"})
    code = [grader.identity, menu_code(), *map(source_identity, settings.scorer.menu)]
    saves = out / f"trials-{digest([asked, models, fingerprint(splits.validation), code])}"
    engine = open_engine(recipe, grader, saves)
    meter, loading, times = Meter(str(engine.backbone.device)), perf_counter() - start, PolicyTimes()
    if not settings.is_scorer or settings.lora:
        times = time_policy(recipe, replace(engine, memo=None), splits.train, _TIMING_SHARE * budget, out)
    scorer = _menu_maker(recipe, settings, engine)
    tasks = sorted(splits.validation, key=lambda task: derive_seed(task.task_id))
    trials = _try(
        TrialRunner(engine, scorer, recipe.seed, recipe.warm_start.search_spans), tasks, saves, start + budget
    )
    tasks = tasks[: len(trials)]
    menus = saved_menus(engine, scorer, tasks)
    assert scorer.card.scorer is not None
    headroom = Headroom(tasks, trials, [menus[task] for task in tasks], scorer.card.scorer)
    estimate = Estimate(recipe, splits, headroom, times, engine.backbone.codec.predicts_weights)
    seconds = {"loading": loading, "backbone": backbone_seconds} | estimate.seconds()
    hours = {stage: value * len(recipe.seeds or [recipe.seed]) / 3600 for stage, value in seconds.items() if value}
    unit = unit_seconds(trials)
    found = {
        "tasks": len(tasks),
        "scored_tasks": len(headroom.shared),
        "problems": len({headroom.problems[at] for at in headroom.shared}),
        "validation_tasks": len(splits.validation),
        "minutes": (perf_counter() - start) / 60,
        "metric": "success" if tasks[0].is_graded else "reward",
        "rows": headroom.rows(),
        "tuned_decoding": headroom.tuned,
        "more_steps_cost": unit["more_steps"] / unit["none"],
        "group_size": recipe.grpo.group_size,
        "signal": headroom.signals(recipe.grpo.group_size, recipe.grpo.temperature),
        "device": str(engine.backbone.device),
        "hours": sum(hours.values()),
        "hours_by_stage": hours,
        "stages_left_out": [name for name, stage in recipe.tunings.items() if stage.steps or recipe.alongside],
        "peak_memory": meter.peak(),
    }
    return found | {"advice": advise(found, headroom.score_range)._asdict()}


def _menu_maker(recipe: Recipe, settings: PolicySettings, engine: RolloutEngine) -> Policy:
    """The recipe's own scorer, untrained. For another kind, the default one, with its causal LM if that guesses."""
    if not settings.is_scorer:
        name = settings.model if settings.guesses else SCRATCH
        guesses = settings.guesses * (name != SCRATCH)
        default = validate(
            PolicySettings, {"kind": SCORER, "model": name, "guesses": guesses, **settings.limits.model_dump()}
        )
        settings = with_templates(default, recipe.templates)
    settings = settings.model_copy(update={"lora": None})
    model, tokenizer = (None, None) if settings.model == SCRATCH else load_base_model(settings, engine.backbone.device)
    return new_policy(model, tokenizer, settings, engine.backbone, engine.decoding)


def _try(trials: TrialRunner, tasks: Sequence[Task], folder: Path, deadline: float) -> list[Trial]:
    """As many tasks as there is time for, and one at least, after those that an earlier pilot saved."""
    path = folder / "trials.jsonl"
    done, size = read_lines(path) if path.exists() else [], 1
    with bar("pilot", len(tasks), len(done)) as progress:
        while size and (chunk := tasks[len(done) : len(done) + size]):
            kept = ranked_decodings(done)[:_KEPT_DECODINGS] if len(done) >= _NARROW_AFTER else None
            start = perf_counter()
            ways = other_decodings(trials.engine.decoding, trials.engine.backbone.codec.predicts_weights)
            done += trials.run(chunk, [way for way in ways if kept is None or as_overrides(way) in kept])
            write_lines(path, done)
            progress.update(len(chunk))
            affordable = (deadline - perf_counter()) / (perf_counter() - start) * len(chunk)
            size = max(0, min(2 * size, _LARGEST_CHUNK, int(affordable), max(1, int(affordable / 2))))
    return done

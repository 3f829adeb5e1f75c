"""Estimate a run's hours from its models' shapes and the hardware, with no weights and no timing.

The run is priced twice: with all that can't be known beforehand at its cheapest, and at its dearest.
"""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from anchordlm.backbones.cost import FULL_BATCH, Cost, without_weights
from anchordlm.backbones.settings import SCRATCH
from anchordlm.core.canvas import canvas_lengths
from anchordlm.core.decoding import Decoding
from anchordlm.denoising.batch import uses_kv_cache
from anchordlm.evaluation.tasks import sample
from anchordlm.plan import Plan
from anchordlm.plan.forecast import policy_seconds
from anchordlm.plan.hardware import Hardware, Speed
from anchordlm.plan.stages import FinetuneStage, MeasureBackbone, MeasureRound, ReinforceStage
from anchordlm.policy.base import LanguageModelPolicy
from anchordlm.policy.loading import policy_class
from anchordlm.policy.settings import GUESSER, REVISER, SCORER, PolicySettings
from anchordlm.training.estimators import find_estimator
from anchordlm.training.policy_trainer import PolicyTimes, causal_lm_config
from anchordlm.training.settings import Grpo, Reinforce, Tuning

_TASKS_MEASURED = 100  # for the mean size of a canvas
_TRAINING = 3  # a step of training takes this many times the FLOPs of a forward pass
# Norms and activations grow only with a model's width. At this width, they take as long as its matrix products.
_NARROW = {"cuda": 128, "cpu": 64}
_ROWS_AT_ONCE = 32  # in a batch of rollouts, unless the recipe or the canvases' size allows fewer


class Hours(NamedTuple):
    hardware: str
    by_stage: dict[str, tuple[float, float]]  # the least and the most

    @property
    def total(self) -> tuple[float, float]:
        ends = self.by_stage.values()
        return sum(least for least, _ in ends), sum(most for _, most in ends)


class _Unknowns(NamedTuple):
    """What only a run can tell."""

    passes_made: float  # the share of a response's steps that are made before its text ends
    adaptive_passes: float  # the share of the steps that a threshold leaves
    new_rollouts: float  # the share of rollouts that no earlier one stands in for
    solved: float  # the share of tasks that the backbone can solve
    failing_drafts: float
    grading: float  # seconds for one answer
    written_tokens: float  # in a policy's proposal or guess
    candidates: float  # on a scorer's menu, besides the lengths
    choices: float  # of those, how many GRPO ever picks
    edit_passes: float  # for a reviser's menu, of the backbone and of any causal LM
    gap_passes: float  # to write the chosen edit, which the menu may have written already
    small_update: float  # seconds that one sample adds to a small network's update
    start_up: float  # seconds for imports, loading and the report


_ENDS: dict[str, tuple[float, float]] = {  # the cheapest and the dearest
    "passes_made": (0.4, 1),
    "adaptive_passes": (0.25, 1),
    "new_rollouts": (0.5, 1),
    "solved": (0.3, 1),
    "failing_drafts": (0.2, 1),
    "grading": (0.001, 0.012),
    "written_tokens": (8, 24),
    "candidates": (3, 16),
    "choices": (2, 6),
    "edit_passes": (2, 16),
    "gap_passes": (0, 2),
    "small_update": (5e-5, 1e-3),
    "start_up": (10, 60),
}
_CHEAPEST, _DEAREST = (_Unknowns(**{key: ends[end] for key, ends in _ENDS.items()}) for end in (0, 1))


class _Model(NamedTuple):
    cost: Cost
    layers: int
    width: int


class _Rows(NamedTuple):
    """The mean shape of the tasks' canvases, in tokens."""

    context: float
    filled: float
    lengths: float  # how many a hole may have
    are_holes: bool
    have_drafts: bool


def estimate_hours(plan: Plan, hardware: Hardware) -> Hours:
    """Estimate the whole run in one process, with each of its seeds."""
    shapes = _backbone(plan), _causal_lm(plan), _rows(plan)
    least, most = (
        _Prices(plan, hardware.device, speed, unknowns, *shapes).seconds_by_stage()
        for speed, unknowns in ((hardware.best, _CHEAPEST), (hardware.worst, _DEAREST))
    )
    scale = len(plan.recipe.seeds or [0]) / 3600
    return Hours(hardware.name, {stage: (least[stage] * scale, end * scale) for stage, end in most.items() if end})


def _backbone(plan: Plan) -> _Model:
    spec, finetune = plan.backbone, plan.recipe.finetune
    config, architecture = spec.config.get_text_config(), spec.architecture
    cost = architecture.backbone_class.cost_of(without_weights(architecture.build, spec.config))
    added = spec.denoiser.shape["num_hidden_layers"] if spec.denoiser else finetune.denoiser_layers if finetune else 0
    layers, own = config.num_hidden_layers + added, config.num_hidden_layers
    cost = replace(cost, token=cost.token * layers // own, pair=cost.pair * layers // own)
    return _Model(cost, layers, config.hidden_size)


def _causal_lm(plan: Plan) -> _Model | None:
    """Return the policy's causal LM, if it has one."""
    settings = plan.recipe.policy
    if settings is None:
        return None
    if not _writes(settings) and (settings.model == SCRATCH or settings.kind not in (SCORER, REVISER)):
        return None
    config = causal_lm_config(settings, plan.backbone.codec)
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    model, text = without_weights(model_class, config), config.get_text_config()
    model.config = text
    return _Model(Cost.of(model), text.num_hidden_layers, text.hidden_size)


def _writes(settings: PolicySettings) -> bool:
    return policy_class(settings.kind) is LanguageModelPolicy


def _rows(plan: Plan) -> _Rows:
    codec, length = plan.backbone.codec, plan.recipe.decoding.length
    if not (tasks := sample(plan.splits.train, _TASKS_MEASURED)):
        return _Rows(0, length, 1, are_holes=False, have_drafts=False)
    prompts = list(map(codec.prompt, tasks))
    canvases = [codec.canvas(prompt, length) for prompt in prompts]
    lengths = [canvas_lengths(prompt, length) for prompt in prompts]
    context, filled = fmean(canvas.size - canvas.length for canvas in canvases), fmean(map(fmean, lengths))
    drafts = [len(codec.encode(task.draft)) for task in tasks if task.draft is not None]
    are_holes = all(task.hole for task in tasks)
    return _Rows(context, fmean(drafts) if drafts else filled, fmean(map(len, lengths)), are_holes, bool(drafts))


@dataclass
class _Trials:
    """What a pilot would measure by trying tasks, worked out instead."""

    seconds: dict[str, float]
    solved_share: float
    menu_flops: float
    choices_of_rules: float
    choices: float

    def distinct_choices(self, grpo: Grpo, draws: float) -> float:
        return min(draws, self.choices)


@dataclass(frozen=True)
class _Prices:
    """The seconds that each piece of a run's work takes, at one end of the range."""

    plan: Plan
    device: str
    speed: Speed
    unknown: _Unknowns
    backbone: _Model
    causal_lm: _Model | None
    rows: _Rows

    @property
    def size(self) -> float:
        return self.rows.context + self.rows.filled

    def seconds_by_stage(self) -> dict[str, float]:
        plan, recipe = self.plan, self.plan.recipe
        rollout, seconds = self.rollout(recipe.decoding), dict[str, float](loading=self.unknown.start_up)
        for stage in plan.stages:
            name, more = "measures", 0.0
            if isinstance(stage, FinetuneStage):
                name, more = stage.name, stage.settings.steps * self.backbone_step(stage.settings)
            elif isinstance(stage, ReinforceStage):
                name, more = stage.name, stage.settings.steps * self.reinforce_step(stage.settings)
            elif isinstance(stage, MeasureRound):
                more = 2 * min(stage.tasks, len(plan.splits.validation)) * rollout
            elif isinstance(stage, MeasureBackbone):
                more = self.measures()
            seconds[name] = seconds.get(name, 0) + more
        if recipe.policy:
            seconds |= policy_seconds(plan, self.trials(), self.policy_times(), rollout * self.speed.flops)
        seconds["measures"] = seconds.pop("measures", 0) + self.measures()
        return seconds

    def forward(self, model: _Model, fed: float, seen: float, predicted: float, rows: float | None = None) -> float:
        """Return one row's share of a pass over `rows` rows, which are by default a batch of rollouts."""
        most = self.plan.recipe.backbone.batch_size or _ROWS_AT_ONCE
        rows = rows or max(1, min(most, FULL_BATCH[self.device] / fed))
        flops = model.cost.forward(fed, seen, predicted) * (1 + _NARROW[self.device] / model.width)
        # A weight takes two FLOPs for each token, and two bytes in half precision.
        reading = (model.cost.token + model.cost.prediction) / self.speed.bandwidth
        return max(flops / self.speed.flops, reading / rows) + model.layers * self.speed.layer / rows

    def look(self) -> float:
        """Return the time of the backbone's pass over one whole canvas."""
        return self.forward(self.backbone, self.size, self.size, self.rows.filled)

    def rollout(self, decoding: Decoding) -> float:
        """Return the time to denoise and grade one canvas."""
        codec, filled = self.plan.backbone.codec, self.rows.filled
        block = min(filled, decoding.block or codec.block or codec.canvas_size or filled)
        passes = min(decoding.steps or filled, filled) * (1 if self.rows.are_holes else self.unknown.passes_made)
        if decoding.is_adaptive or codec.canvas_size:
            passes *= self.unknown.adaptive_passes
        if not (uses_kv_cache(codec, decoding) or codec.canvas_size):
            return max(1, passes) * self.forward(self.backbone, self.size, self.size, block / 2) + self.unknown.grading
        fed = (filled + block) / 2 if decoding.cache == "prefix" else block
        caching = self.look() * (filled / block if decoding.cache else 1)
        return caching + passes * self.forward(self.backbone, fed, self.size, block / 2) + self.unknown.grading

    def backbone_step(self, settings: Tuning) -> float:
        size = self.plan.longest_row if self.plan.recipe.data and not isinstance(settings, Reinforce) else self.size
        row = self.forward(self.backbone, size, size, self.rows.filled / 2, settings.batch_size / settings.accumulation)
        # LoRA needs no gradients of the frozen weights, and checkpointing runs the forward pass again.
        passes = _TRAINING - bool(settings.lora) + settings.activation_checkpointing
        stacks = 2 if self.plan.backbone.codec.canvas_size else 1  # an encoder and a decoder
        return settings.batch_size * row * passes * stacks

    def reinforce_step(self, settings: Reinforce) -> float:
        """Rollouts are scored in full, so none stops early. Each batch of them serves `iterations` steps."""
        whole = replace(self, unknown=self.unknown._replace(passes_made=1))
        rollout = whole.rollout(settings.sampling(self.plan.recipe.decoding))
        views, others = (
            find_estimator(settings.estimator).count_views(),
            bool(settings.beta) + (settings.iterations > 1),
        )
        drawing = settings.batch_size * (rollout + views * others * self.look())
        return drawing / settings.iterations + views * self.backbone_step(settings)

    def measures(self) -> float:
        if (measurer := self.plan.measurer) is None:
            return 0
        settings = measurer.settings
        rollouts = len(measurer.tasks) * settings.samples + settings.texts
        return len(measurer.rows) * settings.draws * self.look() + rollouts * self.rollout(self.plan.recipe.decoding)

    def reading(self, rows: float | None = None) -> float:
        """Return the time of the causal LM's pass over a prompt and a proposal."""
        written = self.unknown.written_tokens
        size = self.rows.context + written
        return self.forward(self.causal_lm, size, size, written, rows) if self.causal_lm else 0

    def writing(self, beams: int = 1) -> float:
        """Return the time for the causal LM to read a prompt, and write a proposal or search for guesses."""
        if self.causal_lm is None:
            return 0
        token = self.forward(self.causal_lm, beams, self.rows.context, beams, _ROWS_AT_ONCE / beams)
        return self.reading() + self.unknown.written_tokens * token

    def proposal(self) -> float:
        """Return the time of one proposal or menu. A kind of the user's own is priced as a writer or a scorer."""
        settings, look, unknown = self.plan.recipe.policy, self.look(), self.unknown
        assert settings is not None
        if _writes(settings) and settings.kind != GUESSER:
            return self.writing()
        if settings.kind == REVISER:
            whole = self.forward(self.causal_lm, self.size, self.size, self.rows.filled) if self.causal_lm else 0
            return unknown.edit_passes * (look + whole)
        guessing = self.writing(settings.beam_width) if settings.beam_width else 0
        if settings.kind == GUESSER:
            return guessing + look
        listed = settings.scorer.lengths  # about half of the other candidates bring a length of their own
        lengths = self.rows.lengths if listed is None else min(self.rows.lengths, len(listed) + unknown.candidates / 2)
        return guessing + (lengths + unknown.candidates) * look

    def policy_times(self) -> PolicyTimes:
        recipe, unknown = self.plan.recipe, self.unknown
        assert recipe.policy is not None
        warm, grpo, kind, proposal = recipe.warm_start, recipe.grpo, recipe.policy.kind, self.proposal()
        training = _TRAINING - bool(recipe.policy.lora)
        is_warmed = kind != SCORER or bool(recipe.policy.lora)
        warm_step = warm.batch_size * training * self.reading(warm.batch_size / warm.accumulation) * is_warmed
        update = (training + bool(grpo.beta)) * self.reading(grpo.batch_size / grpo.accumulation) + unknown.small_update
        one = self.writing() + update + unknown.new_rollouts * self.rollout(recipe.decoding)
        if kind in (SCORER, REVISER):  # their trainers price their own steps and proposals, from the trials
            return PolicyTimes(warm_start_step=warm_step)
        return PolicyTimes(0, warm_step, grpo.batch_size * one, proposal, proposal * self.speed.flops)

    def trials(self) -> _Trials:
        recipe, unknown = self.plan.recipe, self.unknown
        assert recipe.policy is not None
        rollout, menu = self.rollout(recipe.decoding), self.proposal()
        lengths = self.look() * self.rows.lengths if self.rows.lengths > 1 else 0
        seconds = {
            "rollout": rollout * unknown.new_rollouts,
            "none": rollout + lengths,
            "more_steps": self.rollout(recipe.decoding.model_copy(update={"steps": None, "threshold": None})) + lengths,
            "menu": menu,
            "cached": unknown.small_update,
        }
        if recipe.policy.kind == REVISER:
            seconds |= self._revising(rollout, menu)
        flops = seconds["menu"] * self.speed.flops
        return _Trials(seconds, unknown.solved, flops, max(1, unknown.choices / 2), unknown.choices)

    def _revising(self, rollout: float, menu: float) -> dict[str, float]:
        """A draft that passes its examples costs no more. A failed try of any other may need another menu."""
        unknown, tries, have_drafts = self.unknown, self.plan.recipe.decoding.tries, self.rows.have_drafts
        failing, draft = (1, 0.0) if have_drafts else (unknown.failing_drafts, rollout)
        edit = unknown.grading + unknown.gap_passes * self.look()
        rule = failing * (edit + max(0, tries - 1) * unknown.new_rollouts * (edit + menu / 2))
        as_it_is = {"none": unknown.grading, "more_steps": menu + rule} if have_drafts else {}
        return as_it_is | {
            "menu": draft + failing * menu,
            "rule": rule,
            "rules": 2 * rule,
            "rollout": rule,
            "early_sample": unknown.small_update + rule * unknown.new_rollouts / 8,
            "late_sample": unknown.small_update + rule * unknown.new_rollouts / 64,
        }

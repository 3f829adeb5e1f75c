"""A `Plan` holds everything that follows from a recipe and its tasks. It is made once, before any weights load.

Making it resolves what the recipe leaves open, and refuses a recipe that can't run, with all its faults at
once. After that nothing changes it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import lcm
from pathlib import Path
from typing import Any

from anchordlm.backbones import scratch
from anchordlm.backbones.loading import check_options
from anchordlm.backbones.settings import SCRATCH, BackboneSettings
from anchordlm.backbones.spec import BackboneSpec, describe, describe_scratch
from anchordlm.core.anchor_settings import AnchorLimits
from anchordlm.core.canvas import Hole
from anchordlm.core.chat import as_text
from anchordlm.core.task import Splits
from anchordlm.denoising.sampler import check_decoding
from anchordlm.envs.decontamination import load_splits
from anchordlm.evaluation.arms import reviser_arms
from anchordlm.evaluation.measures import Measurer
from anchordlm.evaluation.settings import Measures
from anchordlm.evaluation.tasks import EnvSpec, check_tasks
from anchordlm.plan import checks, held_out
from anchordlm.plan.identity import RunIdentity
from anchordlm.plan.reward_checks import check_signal
from anchordlm.plan.stages import BACKBONE, POLICY, Stage, backbone_stages, training_stages
from anchordlm.policy.loading import find_policy, resolve_settings, with_start
from anchordlm.policy.settings import REVISER
from anchordlm.recipes.schema import Recipe, with_changes
from anchordlm.rewards.grader import Grader
from anchordlm.rollouts.engine import RolloutEngine, load_engine
from anchordlm.training.documents import Corpus
from anchordlm.training.loop import StageRun
from anchordlm.training.policy_trainer import policy_trainer
from anchordlm.training.rows import TrainingRows
from anchordlm.training.settings import Finetune
from anchordlm.training.starting_model import default_objective, spec_after_finetune
from anchordlm.utils import distributed
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log
from anchordlm.utils.problems import Problems, gathering
from anchordlm.utils.validation import validate

_TOKENIZER_CHARACTERS = 100_000_000


@dataclass(frozen=True, kw_only=True)
class BasePlan:
    """What a run's folder needs to know of any run."""

    recipe: Recipe  # resolved, as the folder's recipe.yaml holds it
    splits: Splits
    grader: Grader
    stages: Sequence[Stage] = ()
    evaluates: bool = False  # whether the command trains the policy and evaluates it
    data_digest: str | None = None  # of `finetune.data`

    @cached_property
    def identity(self) -> RunIdentity:
        return RunIdentity.of(self.recipe, self.splits, self.data_digest)

    @property
    def product(self) -> Path:
        """The model that the whole recipe makes, in the run folder."""
        return POLICY if self.recipe.policy else BACKBONE

    @property
    def extendable(self) -> str | None:
        """The section whose steps may be raised on a stored run: the recipe's last stage, if the command runs that."""
        if self.recipe.policy:
            return "grpo" if self.evaluates and not self.recipe.alongside else None
        return next(reversed(self.recipe.tunings), None)

    def stage_run(self, name: str, folder: Path) -> StageRun[Any]:
        """Return what a trainer needs to run this section of the recipe in a folder."""
        recipe = self.recipe
        return StageRun(name, getattr(recipe, name), folder, recipe.seed, recipe.device, recipe.logging)


@dataclass(frozen=True, kw_only=True)
class Plan(BasePlan):
    """The plan of a run around a diffusion backbone."""

    backbone: BackboneSpec  # the one that the run starts from
    rows: TrainingRows  # what `finetune` trains on
    longest_row: int  # tokens in the longest of the first training rows, for the memory estimate
    measurer: Measurer | None

    @property
    def limits(self) -> AnchorLimits:
        return self.recipe.policy.limits if self.recipe.policy else AnchorLimits()

    def backbone_settings(self, trained: Path | None = None) -> BackboneSettings:
        """Return how to load the recipe's backbone or, given its folder, one that the run has trained."""
        if trained is None:
            return self.recipe.backbone
        changes = {"model": str(trained), "family": None, "adapter": None, "chat": None}  # its folder records these
        return with_changes(self.recipe.backbone, changes)

    def load_engine(self, trained: Path | None = None, cache: Path | None = None) -> RolloutEngine:
        """Load a backbone for rollouts, which are cached in the folder `cache` if there is one."""
        engine = load_engine(self.backbone_settings(trained), self.recipe.device, self.recipe.decoding, self.grader)
        engine = replace(engine, limits=self.limits, seed=self.recipe.seed)
        if cache:
            engine.keep_cache_in(cache)
        return engine

    def overlap_unchecked(self) -> dict[str, list[str]]:
        """Return the field of the results that names starting models with no record of what they were trained on."""
        start = self.recipe.policy.start if self.recipe.policy else None
        return held_out.unchecked([self.recipe.backbone], [find_policy(start)] if start else [])

    def memory(self) -> dict[str, int]:
        """Estimate the bytes that one process needs on its GPU, by part."""
        return checks.estimate_memory(self.recipe, self.splits.train, self.backbone, self.longest_row)

    def try_rewards(self) -> None:
        """Grade a few references, so that a broken reward shows before training."""
        check_signal(self.splits.train, self.grader, self.backbone.codec.encode)


def plan_training(recipe: Recipe, *, skip_finetune: bool = False) -> Plan:
    """Plan `train`: any training of the backbone, then the policy's, then the evaluation.

    With `skip_finetune`, a pretrained backbone will be tried as it is, as in a pilot.
    """
    if skip_finetune and recipe.finetune and recipe.backbone.model != SCRATCH:
        recipe = with_changes(recipe, {"finetune.predict_weights": False})
    problems = Problems()
    return plan_run(read_inputs(recipe, problems), problems, with_policy=True)


def plan_backbone_training(recipe: Recipe) -> Plan:
    problems = Problems()
    return plan_run(read_inputs(recipe, problems), problems, with_policy=False)


def plan_measures(recipe: Recipe) -> Plan:
    """Plan `measure`, which trains nothing."""
    with gathering() as problems:
        inputs = read_inputs(recipe, problems)
        problems.attempt(partial(checks.check_judgeable, inputs.splits), gives="env")
        return _resolve(inputs, inputs.recipe.measures or Measures(), problems, trains=False)


def read_inputs(recipe: Recipe, problems: Problems | None = None) -> BasePlan:
    """Begin a plan: read any saved policy that the recipe starts from, its rewards and its tasks.

    Given `problems`, faults are noted there and not raised. No tasks, or the default reward, then stand in.
    """
    found = problems or Problems()

    def read(action: Callable[[], Any], part: str, *needs: str) -> Any:
        return found.attempt(partial(distributed.on_each, action), part, *needs, gives=part)

    steps = recipe.reinforce.steps if recipe.reinforce and not recipe.policy else recipe.grpo.steps
    recipe = read(partial(_with_saved_policy, recipe), "policy") or recipe
    grader = read(partial(Grader, recipe.rewards, max(1, steps)), "rewards") or Grader(["success"])
    splits = read(partial(load_tasks, recipe), "env") or Splits([], [], [])
    splits = read(partial(held_out.without_learned, recipe, splits), "overlap", "env", "evaluation", "policy") or splits
    found.attempt(partial(checks.check_same_tasks, splits.all), "env", gives="env")
    if problems is None:
        found.raise_any()
    return BasePlan(recipe=recipe, splits=splits, grader=grader)


def _with_saved_policy(recipe: Recipe) -> Recipe:
    policy = recipe.policy and with_start(recipe.policy, recipe.backbone.model)
    if not policy or policy is recipe.policy:
        return recipe
    # It is validated again, since the saved policy's kind has its own defaults.
    return validate(Recipe, recipe.model_dump(exclude_unset=True) | {"policy": policy.model_dump(exclude_unset=True)})


def load_tasks(recipe: Recipe) -> Splits:
    if recipe.env is None:
        return Splits([], [], [])
    splits = load_splits(recipe.env, recipe.evaluation.env, recipe.evaluation.overlap, recipe.evaluation.split)
    log.info("Tasks: %d train, %d validation, %d test.", len(splits.train), len(splits.validation), len(splits.test))
    return splits


def plan_run(inputs: BasePlan, problems: Problems, *, with_policy: bool, ignore_devices: bool = False) -> Plan:
    """Complete the plan of a run that trains the backbone and, `with_policy`, the policy.

    It raises all its faults together, with the `problems` found before. With `ignore_devices`, the recipe may be meant
    for another machine.
    """
    trained = [*inputs.recipe.tunings, *(["warm_start", "grpo"] if with_policy else [])]
    recipe = problems.attempt(partial(with_shared_batches, inputs.recipe, trained)) or inputs.recipe
    inputs = replace(inputs, recipe=recipe, evaluates=with_policy)
    checks.check_inputs(recipe, inputs.splits, inputs.grader, with_policy, problems)
    plan = _resolve(inputs, recipe.measures, problems, trains=True, ignore_devices=ignore_devices)
    return replace(plan, stages=tuple(training_stages(plan.recipe) if with_policy else backbone_stages(plan.recipe)))


def _resolve(
    inputs: BasePlan, measures: Measures | None, problems: Problems, trains: bool, ignore_devices: bool = False
) -> Plan:
    """Read the backbone's small files, fill in what they and the tasks decide, and check the result."""
    recipe, splits, attempt = inputs.recipe, inputs.splits, problems.attempt
    finetunes = trains and recipe.finetune is not None
    corpus = attempt(partial(held_out.open_corpus, recipe, splits, finetunes), "finetune", gives="data")
    needs = ["env", "data"] if recipe.backbone.model == SCRATCH else []  # its tokenizer is trained on these
    backbone = attempt(partial(_starting_backbone, recipe, splits, corpus), "backbone", *needs, gives="backbone")
    if backbone and finetunes:
        backbone = spec_after_finetune(backbone, recipe.finetune, recipe.decoding)
    if backbone:
        recipe = attempt(partial(_with_defaults_of, backbone, recipe), "decoding", gives="decoding") or recipe
    if recipe.policy:
        recipe = _with_resolved_policy(replace(inputs, recipe=recipe), problems, ignore_devices)
    if backbone:
        _check_with_backbone(replace(inputs, recipe=recipe), backbone, corpus, problems, trains, ignore_devices)
    if inputs.evaluates and recipe.policy and not problems.are_sound("env", "backbone", "decoding"):
        attempt(partial(checks.check_policy_alone, recipe.policy), "policy")
    if backbone is None:
        raise problems.error

    decoding, finetune = recipe.decoding, recipe.finetune or Finetune()
    make_rows = partial(TrainingRows, finetune, recipe.anchortree.decay, backbone.codec, decoding.length)
    rows = attempt(partial(make_rows, splits.train, corpus), "env", "data", "decoding", "finetune")
    measurer = longest_row = None
    if rows is not None and measures:
        measurer = attempt(partial(Measurer, measures, recipe.evaluation, rows, splits, decoding, recipe.seed))
    if rows is not None and finetunes:
        longest_row = attempt(rows.check)
    if rows is None or problems.errors:
        raise problems.error
    return Plan(
        recipe=recipe,
        splits=splits,
        grader=inputs.grader,
        evaluates=inputs.evaluates,
        data_digest=corpus.identity if corpus else None,
        backbone=held_out.with_record(recipe, splits, corpus, backbone),
        rows=rows,
        measurer=measurer,
        longest_row=longest_row or 0,
    )


def _with_defaults_of(backbone: BackboneSpec, recipe: Recipe) -> Recipe:
    changes: dict[str, Any] = {"decoding": recipe.decoding.over(backbone.decoding)}
    if recipe.finetune and "objective" not in recipe.finetune.model_fields_set:
        changes["finetune.objective"] = default_objective(backbone)
    return with_changes(recipe, changes)


def _with_resolved_policy(inputs: BasePlan, problems: Problems, ignore_devices: bool) -> Recipe:
    """Settle the policy's kind, which may depend on the tasks, and check that its trainer can follow `grpo`."""
    recipe, splits = inputs.recipe, inputs.splits
    assert recipe.policy is not None
    if not problems.are_sound("env"):
        return recipe
    resolve = partial(resolve_settings, recipe.policy, splits.all, recipe.templates)
    if (policy := problems.attempt(resolve, "policy", gives="policy")) is None:
        return recipe
    changes: dict[str, Any] = {"policy": policy}
    if policy.kind == REVISER and "arms" not in recipe.evaluation.model_fields_set:
        changes["evaluation.arms"] = reviser_arms(EnvSpec("", splits, recipe.evaluation))
    if inputs.evaluates:
        problems.attempt(partial(policy_trainer(policy).check_grpo, inputs.stage_run("grpo", Path()), ignore_devices))
    return with_changes(recipe, changes)


def _check_with_backbone(
    inputs: BasePlan,
    backbone: BackboneSpec,
    corpus: Corpus | None,
    problems: Problems,
    trains: bool,
    ignore_devices: bool,
) -> None:
    """Check the resolved recipe against the backbone: its options, its training, the decoding and the policy."""
    recipe, splits, codec, attempt = inputs.recipe, inputs.splits, backbone.codec, problems.attempt
    options, decoding, finetune = recipe.backbone, recipe.decoding, recipe.finetune if trains else None
    attempt(partial(check_options, backbone, options.quantize, options.compile, options.cuda_graphs))
    if trains:
        training = partial(checks.check_backbone_training, recipe, splits, backbone, ignore_devices)
        attempt(training, "env", "decoding", "finetune", "reinforce", gives="finetune")
    gains_head = finetune is not None and finetune.trains_weight_head
    attempt(partial(check_decoding, decoding, codec, backbone.is_decoder, gains_head=gains_head), "decoding")
    attempt(partial(check_tasks, splits.all, codec, decoding), "decoding", gives="decoding")
    if corpus:
        attempt(lambda: decoding.check_steps(codec.canvas(Hole("", ""), decoding.length).length), "decoding")
        if finetune and finetune.group_by_length and corpus.streams:
            problems.add(InputError("finetune.group_by_length needs all rows at hand. Set finetune.data.stream=false."))
    if inputs.evaluates and recipe.policy:
        checks.check_policy_and_arms(recipe, splits, backbone, problems)


def _starting_backbone(recipe: Recipe, splits: Splits, corpus: Corpus | None) -> BackboneSpec:
    settings = recipe.backbone
    if settings.model != SCRATCH:
        return describe(settings.model, settings.family, settings.adapter, settings.chat)
    tokenizer = scratch.train_tokenizer(_tokenizer_texts(splits, corpus), settings.size)
    return describe_scratch(settings.family, settings.size, tokenizer, recipe.decoding.block or recipe.decoding.length)


def _tokenizer_texts(splits: Splits, corpus: Corpus | None) -> Iterator[str]:
    for task in splits.train:
        yield from (as_text(task.statement), task.hole.prefix + task.hole.suffix if task.hole else "", *task.solutions)
    if corpus is None:
        return
    characters = 0
    for document in corpus.documents("train"):
        yield from (as_text(document.asked), document.text)
        characters += len(document.text)
        if characters > _TOKENIZER_CHARACTERS:
            return


def with_shared_batches(recipe: Recipe, sections: Sequence[str]) -> Recipe:
    """Round each section's batch_size to the nearest that the processes can share, in whole groups."""
    processes, changes = distributed.size(), {}
    for name in sections:
        stage = getattr(recipe, name)
        if stage.batch_size % stage.accumulation:
            raise InputError(
                f"{name}.batch_size ({stage.batch_size}) is split into {stage.accumulation} parts. Make it a multiple "
                f"of {name}.accumulation."
            )
        unit = lcm(stage.accumulation * processes, getattr(stage, "group_size", 1))
        size = unit * max(1, round(stage.batch_size / unit))
        if size != stage.batch_size:
            message = "%s.batch_size is %d, not %d, so that %d processes can share it."
            log.warning(message, name, size, stage.batch_size, processes)
            changes[f"{name}.batch_size"] = size
    return with_changes(recipe, changes)

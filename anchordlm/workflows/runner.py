"""Carry out a plan's stages in a run's folder. Each trainer is handed its own settings, and never the recipe."""

import shutil
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from datasets import IterableDataset

from anchordlm import migrations
from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.spec import BackboneSpec, describe
from anchordlm.core.fingerprint import fingerprint
from anchordlm.core.task import Task
from anchordlm.denoising import diffusion_of
from anchordlm.denoising.diffusion import TrainingRow
from anchordlm.evaluation import arm
from anchordlm.evaluation.arms import arm_named, find_arms
from anchordlm.evaluation.evaluator import evaluate_policy
from anchordlm.evaluation.gathering import collect_results
from anchordlm.evaluation.measures import perplexity_bound
from anchordlm.evaluation.records import GRADED_BY
from anchordlm.evaluation.tasks import EnvSpec, sample
from anchordlm.plan import Plan
from anchordlm.plan.stages import (
    BACKBONE,
    POLICY,
    ROUNDS,
    CopyPolicy,
    FinetuneStage,
    GrpoStage,
    MeasureBackbone,
    MeasureRound,
    ReinforceStage,
    Stage,
    TrainingStage,
    WarmStartStage,
)
from anchordlm.recipes.schema import with_changes
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.rollouts.ranking import if_judged, known_mean
from anchordlm.rollouts.record_files import Record
from anchordlm.store import keep_earlier
from anchordlm.store.run import ROLLOUT_CACHE, RunStore
from anchordlm.training import validation
from anchordlm.training.backbone_grpo import reinforce
from anchordlm.training.backbone_sft import finetune
from anchordlm.training.loop import StageRun
from anchordlm.training.policy_trainer import PolicyTrainer, policy_trainer
from anchordlm.training.rows import solutions
from anchordlm.training.trl_grpo import one_vllm_engine
from anchordlm.utils import distributed
from anchordlm.utils.devices import dtype_name
from anchordlm.utils.digests import digest, packages_digest
from anchordlm.utils.logging import log
from anchordlm.utils.storage import EVALUATION, MEASURES, read_lines, read_versioned, write_lines, write_versioned

_SUCCESSES = "checkpoints/successes"  # a round's rollouts that the backbone goes on to learn from
_PROGRESS = ROUNDS / "progress.jsonl"
_DRAWS = 4  # masks for each held-out answer, in a round's perplexity bound


class StageRunner:
    """Runs the stages that a folder hasn't finished, with at most one backbone in memory."""

    def __init__(self, plan: Plan, store: RunStore) -> None:
        self.plan, self.store, self.folder = plan, store, store.folder.resolve()
        self._engines: dict[Path | None, RolloutEngine] = {}

    def run(self, stages: Iterable[Stage]) -> None:
        with one_vllm_engine():
            for stage in stages:
                if not self.store.is_done(stage):
                    self.run_stage(stage)

    def run_stage(self, stage: Stage) -> None:
        match stage:
            case FinetuneStage():
                self._finetune(stage)
            case ReinforceStage():
                self._reinforce(stage)
            case WarmStartStage():
                self._warm_start(stage)
            case GrpoStage():
                self._grpo(stage)
            case CopyPolicy():
                self._copy_policy(stage)
            case MeasureBackbone():
                self._measure(self.plan.load_engine(self._path(stage.backbone)), stage.output)
            case MeasureRound():
                self._measure_round(stage)

    def _path(self, backbone: Path | None) -> Path | None:
        return self.folder / backbone if backbone else None

    def _engine(self, backbone: Path | None) -> RolloutEngine:
        if backbone not in self._engines:
            self._engines.clear()
            cache = self.store.rollout_cache(self.plan, backbone)
            self._engines[backbone] = self.plan.load_engine(self._path(backbone), cache)
        return self._engines[backbone]

    def _spec(self, backbone: Path | None) -> BackboneSpec:
        return describe(str(self.folder / backbone)) if backbone else self.plan.backbone

    def _stage_run(self, stage: TrainingStage) -> StageRun[Any]:
        return replace(
            self.plan.stage_run(stage.name, self.folder / stage.folder), settings=stage.settings, seed=stage.seed
        )

    def _backbone_card(self, stage: TrainingStage, start: BackboneSpec) -> dict[str, Any]:
        """Return what the backbone that a stage trains records of itself."""
        decoding = start.decoding.model_dump(exclude_defaults=True) | {"length": self.plan.recipe.decoding.length}
        return {"started_from": self.plan.backbone_settings(self._path(stage.backbone)).model, "decoding": decoding}

    def _finetune(self, stage: FinetuneStage) -> None:
        self._engines.clear()  # makes room for the copy that is trained
        start, rows = self._spec(stage.backbone), self.plan.rows.dataset()
        if stage.round and isinstance(rows, IterableDataset):
            rows = rows.repeat(None).skip(stage.rows_seen)
        card, successes = self._backbone_card(stage, start), self._successes(stage) if stage.round else []
        finetune(self._stage_run(stage), rows, start, self.folder / stage.output, card, successes, stage.rollout_share)

    def _successes(self, stage: FinetuneStage) -> list[TrainingRow]:
        """Return the round's distinct rollouts that passed their tests and met their constraints."""
        tasks = {task.task_id: task for task in self.plan.splits.train}
        files = (self.folder / stage.folder / _SUCCESSES).glob("*.jsonl")
        answers = sorted({(line["task_id"], line["text"]) for path in files for line in read_lines(path)})
        rows = self._rows((tasks[name], text) for name, text in answers)
        log.info("This round has %d distinct successes for the backbone to learn from.", len(rows))
        return rows

    def _rows(self, answers: Iterable[tuple[Task, str]]) -> list[TrainingRow]:
        return [row for row in self.plan.rows.maker.from_tasks(answers) if row]

    def _reinforce(self, stage: ReinforceStage) -> None:
        plan, start = self.plan, self._spec(stage.backbone)

        def engine_around(backbone: Backbone) -> RolloutEngine:
            return RolloutEngine(
                backbone, plan.recipe.decoding, plan.grader, plan.recipe.backbone.batch_size, plan.limits
            )

        card = self._backbone_card(stage, start)
        reinforce(self._stage_run(stage), plan.splits.train, start, engine_around, self.folder / stage.output, card)

    @property
    def _trainer(self) -> PolicyTrainer:
        assert self.plan.recipe.policy is not None
        return policy_trainer(self.plan.recipe.policy)

    def _warm_start(self, stage: WarmStartStage) -> None:
        engine, decay = self._engine(stage.backbone), self.plan.recipe.anchortree.decay
        self._trainer.make_start(
            self._stage_run(stage), engine, self.plan.splits.train, decay, self.folder / stage.output
        )

    def _grpo(self, stage: GrpoStage) -> None:
        engine, splits = self._engine(stage.backbone), self.plan.splits
        validation_tasks = sample(splits.validation, stage.settings.validation_tasks)
        start, output = self.folder / stage.policy, self.folder / stage.output
        successes = self.folder / stage.folder / _SUCCESSES if stage.round else None
        self._trainer.train(self._stage_run(stage), engine, splits, validation_tasks, start, output, successes)

    def _copy_policy(self, stage: CopyPolicy) -> None:
        engine = self._engine(stage.backbone)
        self._trainer.copy(engine, self.plan.splits, self.folder / stage.policy, self.folder / stage.output)

    def _measure_round(self, stage: MeasureRound) -> None:
        progress = distributed.saved_lines(self.folder / _PROGRESS)
        point: dict[str, Any] = {"round": stage.round, "after": stage.after}
        if any(point.items() <= earlier.items() for earlier in progress):
            return
        recipe, engine = self.plan.recipe, self._engine(stage.backbone)
        env = EnvSpec(
            "", self.plan.splits, with_changes(recipe.evaluation, {"split": "validation", "tasks": stage.tasks})
        )
        if stage.has_new_backbone:
            rows = self._rows(solutions(env.tasks, first_only=True))
            has_bound = rows and diffusion_of(engine.backbone.codec).has_likelihood_bound
            point |= perplexity_bound(engine.backbone, rows, _DRAWS) if has_bound else {"perplexity": None}
            arms = [arm_named(arm.BASELINE), arm_named(arm.POLICY)]
        else:  # the backbone's own figures are those of the last point
            point, arms = progress[-1] | point, [arm_named(arm.POLICY)]
        saves = self.folder / "checkpoints" / "progress" / f"{stage.round}-{stage.after}"
        evaluation = evaluate_policy(engine, env, self.folder / stage.policy, arms, saves, recipe.seed)
        point |= {name: _success_rate(records) for name, records in evaluation.records.items()}
        rates = ("unknown" if point[name] is None else f"{point[name]:.1%}" for name in (arm.POLICY, arm.BASELINE))
        log.info("Round %d, %s: success is %s with the policy, %s without.", stage.round, stage.after, *rates)
        distributed.on_main(lambda: write_lines(self.folder / _PROGRESS, [*progress, point]))

    def evaluate(self, provenance: dict[str, Any]) -> None:
        """Measure the final backbone, run every arm, and write the results, with `provenance` at their top level."""
        plan, recipe, folder = self.plan, self.plan.recipe, self.folder
        final_backbone = plan.stages[-1].backbone
        engine, settings = self._engine(final_backbone), plan.backbone_settings(self._path(final_backbone))
        if plan.measurer:
            self._measure(engine, Path(MEASURES))
        env, arms = EnvSpec("", plan.splits, recipe.evaluation), find_arms(recipe.evaluation.arms, recipe.templates)
        were_named = "arms" in recipe.evaluation.model_fields_set
        evaluation = evaluate_policy(
            engine, env, folder / POLICY, arms, folder / EVALUATION, recipe.seed, were_named, self.store.stop_early
        )
        facts: dict[str, Any] = {
            "seed": recipe.seed,
            "backbone_revision": engine.backbone.revision,
            "device": str(engine.backbone.device),
            "dtype": dtype_name(engine.backbone.dtype),
            "backbone_options": settings.options,
            "decoding": engine.decoding.model_dump(),
            "unseen_constraints": sorted(_constraint_kinds(env.tasks) - _constraint_kinds(plan.splits.train)),
        }
        if (curve := validation.summary(folder))["points"]:
            facts["validation"] = curve
        if recipe.alongside:
            facts["rounds"] = distributed.saved_lines(folder / _PROGRESS)

        def write() -> None:
            comparison = evaluation.as_comparison(settings)
            collect_results(comparison, folder, facts | provenance, export_samples=False).save(folder)
            shutil.rmtree(folder / ROLLOUT_CACHE, ignore_errors=True)

        distributed.on_main(write)

    def update_measures(self) -> None:
        """Measure the run's final backbone, unless that was done with the present tasks and graders."""
        if not self.plan.measurer:
            return
        if self.store.has(MEASURES):
            path = self.folder / MEASURES
            stored = distributed.on_main(partial(read_versioned, path, "measures"), share=True)
            if stored.get(GRADED_BY) == self._measures_graded_by():
                return
            if migrations.has_unknown_graders(stored):
                log.warning(
                    "An earlier release's graders judged %s. Move it away and run again, to measure anew.", path
                )
                return
            distributed.on_main(partial(keep_earlier, path))
        self._measure(
            self.plan.load_engine(self.folder / BACKBONE if self.store.has(BACKBONE) else None), Path(MEASURES)
        )

    def _measure(self, engine: RolloutEngine, output: Path) -> None:
        assert self.plan.measurer is not None
        measures = self.plan.measurer.run(engine) | {GRADED_BY: self._measures_graded_by()}
        distributed.on_main(lambda: write_versioned(self.folder / output, "measures", measures))

    def _measures_graded_by(self) -> str | None:
        """Return the digest of all that the verdicts in the measures depend on, or None if they hold no verdict."""
        tasks = self.plan.measurer.tasks if self.plan.measurer else []
        return digest([fingerprint(tasks), packages_digest("anchordlm.rewards", "anchordlm.envs")]) if tasks else None


def _constraint_kinds(tasks: Iterable[Task]) -> set[str]:
    return {constraint.kind for task in tasks for constraint in task.constraints}


def _success_rate(records: list[Record]) -> float | None:
    """Return the share of the judged rollouts that succeeded. A grader fault is no failure."""
    return known_mean([if_judged(record["status"], record["success"]) for record in records])

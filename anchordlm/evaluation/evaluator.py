"""Cells, and the two loops that fill them: `evaluate_policy` for `train`, and `Evaluator` for `compare`.

A cell is one arm on one model, env and decoding. Its rollouts are made once and saved, and are graded again whenever
their grades may be out of date.
"""

import gc
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from anchordlm.backbones.settings import BackboneSettings
from anchordlm.causal_lm.baseline import LeftToRightModel
from anchordlm.causal_lm.endpoint import Remote
from anchordlm.causal_lm.local import Transformers, Vllm, causal_lm_dtype
from anchordlm.core.anchor_settings import AnchorLimits
from anchordlm.core.decoding import Decoding
from anchordlm.core.task import Task
from anchordlm.evaluation.anchor_probes import graded_map, run_probes
from anchordlm.evaluation.arm import Arm, runnable_arms
from anchordlm.evaluation.arms import ARMS
from anchordlm.evaluation.records import (
    GRADED_BY,
    TOO_LONG,
    ArmRunner,
    PolicySpec,
    best_trial,
    left_to_right_records,
    regrade,
    regrade_trial,
    search_file,
    too_long_record,
)
from anchordlm.evaluation.settings import ModelConfig, Probes
from anchordlm.evaluation.tasks import EnvSpec
from anchordlm.migrations import has_graded_map, regraded_search
from anchordlm.policy.card import read_policy_card
from anchordlm.rewards import Status
from anchordlm.rewards.grader import Grader
from anchordlm.rollouts.engine import RolloutEngine, load_engine
from anchordlm.rollouts.record_files import CHUNK, Record, Work, fill_records, saved_records
from anchordlm.utils import distributed
from anchordlm.utils.devices import float32_on_cpu, pick_device
from anchordlm.utils.digests import Verbatim, derive_seed
from anchordlm.utils.errors import InputError, RewardError, StorageError
from anchordlm.utils.logging import log
from anchordlm.utils.storage import read_lines, write_lines
from anchordlm.utils.validation import as_overrides

# Causes of an empty reply that asking again won't mend.
_LASTING_CAUSES = ("finish_reason: length", "finish_reason: content_filter", TOO_LONG)


@dataclass(frozen=True)
class Cell:
    """One row of the results table, with a file of records for each seed."""

    env: EnvSpec
    arm: type[Arm]
    policy: PolicySpec | None
    decoding: Decoding
    limits: AnchorLimits
    path: Callable[[Any, int], Path]  # names the file of a cell and a seed
    sweep: dict[str, Any] = field(default_factory=dict)  # its swept changes to the decoding
    too_long: frozenset[str] = frozenset()  # the ids of tasks that the model's context can't hold, which fail

    @property
    def runnable(self) -> list[Task]:
        return [task for task in self.env.tasks if task.task_id not in self.too_long]

    @property
    def names(self) -> tuple[str, str, str, str | None]:
        """The names of its env, setting, arm and policy."""
        return self.env.title, as_overrides(self.sweep), self.arm.name, self.policy.title if self.policy else None

    @property
    def title(self) -> str:
        return ", ".join(filter(None, self.names))

    @property
    def turn(self) -> int:
        """Its place in the order of running. Menus come first, as other arms reuse their passes over holes' lengths."""
        return 0 if self.policy and self.policy.card.has_menu else 1

    def file(self, seed: int) -> Path:
        return self.path(self, seed)

    def saved_records(self, seed: int) -> list[Record]:
        """Return a seed's records in the order of the tasks, or none unless all are saved. One process may call it."""
        path = self.file(seed)
        saved = {record["task_id"]: record for record in read_lines(path)} if path.exists() else {}
        if any(task.task_id not in saved for task in self.env.tasks):
            return []
        for record in saved.values():
            record.pop(GRADED_BY, None)
        return [saved[task.task_id] for task in self.env.tasks]

    def run_on_backbone(self, engine: RolloutEngine, seed: int) -> list[Record]:
        """Return a seed's records, making and saving those that are missing."""

        def records_of(arm: str) -> list[Record]:
            return replace(self, arm=ARMS[arm]).run_on_backbone(engine, seed)

        own_engine = replace(engine, decoding=self.decoding, limits=self.limits, seed=seed)
        runner = ArmRunner(own_engine, self.env, self.runnable, self.policy, seed, self.file(seed), records_of)
        return self._fill(seed, runner.grader, lambda: self.arm(runner).records, CHUNK)

    def run_on_left_to_right(self, baseline: LeftToRightModel, grader: Grader, seed: int) -> list[Record]:
        """Return a seed's records from a left-to-right model, making and saving those that are missing."""
        work = partial(left_to_right_records, baseline, grader, self.decoding, seed)
        return self._fill(seed, grader, lambda: work, baseline.chunk)

    def _fill(self, seed: int, grader: Grader, prepare: Callable[[], Work], chunk: int) -> list[Record]:
        stamp = {GRADED_BY: self.env.graded_by(grader)}

        def make(work: Work, tasks: Sequence[Task]) -> list[Record]:
            fitting = [task for task in tasks if task.task_id not in self.too_long]
            made = {record["task_id"]: record for record in work(fitting)} if fitting else {}
            return [(made.get(task.task_id) or too_long_record(task, grader, seed)) | stamp for task in tasks]

        return fill_records(self.file(seed), self.env.tasks, self.arm.name, lambda: partial(make, prepare()), chunk)

    def refresh(self, grader: Grader, seed: int) -> bool:
        """Bring a seed's saved records up to date without a model, and return whether none is missing.

        A record is graded again after a grader fault, or a change to the tasks, rewards or graders. What grading can't
        mend is dropped, to be made again: a reply that an endpoint failed to give, and every record of a tuned arm
        that would now choose otherwise.
        """
        path, key = self.file(seed), self.env.graded_by(grader)
        saved, tasks = saved_records(path), {task.task_id: task for task in self.env.tasks}
        records = {name: record for name, record in saved.items() if record.get("no_reply") in (None, *_LASTING_CAUSES)}
        present = [records[name] for name in tasks if name in records]
        stale = [
            record for record in present if record.get(GRADED_BY) != key or record["status"] == Status.GRADER_FAULT
        ]
        if stale:
            log.info("%s: grading %d saved rollouts again.", self.title, len(stale))
            for record in distributed.share_out(lambda share: regrade(share, tasks, grader), stale):
                records[record["task_id"]] = record | {GRADED_BY: key}
        old_search = distributed.saved_lines(search_file(path)) if self.arm.is_tuned else []
        search = regraded_search(old_search, partial(regrade_trial, self.env, grader), saved, records)
        if best_trial(search) != best_trial(old_search):
            records = {}
        if stale or len(records) < len(saved):
            distributed.on_main(lambda: write_lines(path, records.values()))
        if search != old_search:  # last, so that a kill can't leave a new choice beside the old choice's rollouts
            distributed.on_main(lambda: write_lines(search_file(path), search))
        return tasks.keys() <= records.keys()


@dataclass(frozen=True)
class ModelSpec:
    """A backbone or a baseline, with the cells to run on it and the errors that have cost it any others."""

    config: ModelConfig
    template: str = ""  # what surrounds a prompt, for the report
    cells: tuple[Cell, ...] = ()
    errors: tuple[Exception, ...] = ()
    longest: int = 0  # the most tokens of a prompt and response, for a baseline
    cache_folder: Path | None = None  # where its rollout cache is kept until its cells are done
    keeps_cache: bool = False  # the cache serves other commands too, so it stays


@dataclass(frozen=True)
class Evaluator:
    """Fills the missing cells of several models, with one model in memory at a time."""

    models: Sequence[ModelSpec]
    grader: Grader
    seeds: Sequence[int]
    device: str = "auto"
    probes: Probes | None = None
    probe_limits: AnchorLimits = field(default_factory=AnchorLimits)  # on the spans that are drawn from references
    stop_early: bool = True

    def run(self) -> Self:
        """Do all the work, and return a copy whose models hold any new errors. One failure doesn't stop the rest."""
        finished = []
        for spec in self.models:
            errors = list(spec.errors)
            with _recording_failure(spec, errors, ""), float32_on_cpu(spec.config.dtype == "float32"):
                self._run_model(spec, errors)
            finished.append(replace(spec, errors=tuple(errors)))
            gc.collect()
            torch.cuda.empty_cache()
        return replace(self, models=finished)

    def _run_model(self, spec: ModelSpec, errors: list[Exception]) -> None:
        # Where nothing is random, all seeds share one file, and the first seed fills it.
        jobs = {cell.file(seed): (cell, seed) for cell in spec.cells for seed in reversed(self.seeds)}
        missing = [(cell, seed) for cell, seed in jobs.values() if not cell.refresh(self.grader, seed)]
        probes = {path: cell for path, cell in self.probe_files(spec).items() if not distributed.exists(path)}
        log.info("%s: %d cells to run.", spec.config.title, len(missing) + len(probes))
        if not missing and not probes:
            return
        model = distributed.on_each(partial(self._load, spec))
        if isinstance(model, RolloutEngine):
            if spec.cache_folder:
                distributed.on_each(partial(model.keep_cache_in, spec.cache_folder))
            run_cell = partial(Cell.run_on_backbone, engine=replace(model, stop_early=self.stop_early))
        else:
            run_cell = partial(Cell.run_on_left_to_right, baseline=model, grader=self.grader)
        for cell, seed in sorted(missing, key=lambda job: job[0].turn):
            log.info("%s: %s, seed %d", spec.config.title, cell.title, seed)
            with _recording_failure(spec, errors, f"On {cell.title}: "):
                run_cell(cell, seed=seed)
        for path, cell in probes.items():
            with _recording_failure(spec, errors, f"In the probes on {cell.env.title}: "):
                self._probe(model, cell, path)
        if spec.cache_folder and not (errors or spec.keeps_cache):
            distributed.on_main(partial(shutil.rmtree, spec.cache_folder, ignore_errors=True))

    def _load(self, spec: ModelSpec) -> RolloutEngine | LeftToRightModel:
        config, device = spec.config, pick_device(self.device)
        if config.endpoint:
            return Remote(config.model, config.endpoint, config.chat)
        if config.is_diffusion:
            return load_engine(config, device, Decoding(), self.grader)  # each cell has its own decoding
        dtype = causal_lm_dtype(config.model, device, config.dtype)
        if config.engine == "vllm":
            return Vllm(config.model, config.chat, device, dtype, spec.longest)
        return Transformers(config.model, config.chat, device, dtype, config.batch_size)

    def probe_files(self, spec: ModelSpec) -> dict[Path, Cell]:
        """Map each env's file of probes to the cell that is probed: the first policy's, or else the baseline's."""
        if not self.probes or not spec.config.is_diffusion:
            return {}
        probed: dict[EnvSpec, Cell] = {}
        for cell in spec.cells:
            if cell.env.has_drafts or (cell.policy and cell.policy.card.revises):
                continue
            if cell.arm.is_main and not cell.sweep and (cell.env not in probed or probed[cell.env].arm.is_baseline):
                probed[cell.env] = cell
        sizes, limits = self.probes, self.probe_limits
        settings = (
            Verbatim(f"Probes(tasks={sizes.tasks}, spans={sizes.spans}, positions={sizes.positions})"),
            Verbatim(f"AnchorLimits(max_anchors={limits.max_anchors}, max_tokens={limits.max_tokens})"),
        )
        files = {}
        for cell in probed.values():
            file = cell.file(self.seeds[0])
            key = derive_seed(file.name, *settings, len(cell.env.tasks))
            files[file.with_name(f"probes-{key:012x}.jsonl")] = cell
        return files

    def _probe(self, engine: RolloutEngine, cell: Cell, path: Path) -> None:
        assert self.probes is not None
        records = cell.run_on_backbone(engine, self.seeds[0])
        engine = replace(engine, decoding=cell.decoding, limits=self.probe_limits)
        probes = run_probes(engine, cell.runnable, records, self.probes)
        distributed.on_main(lambda: write_lines(path, [probes]))

    def probe_results(self) -> list[dict[str, Any]]:
        """Return the entries of probes.json, with each reward map graded by the present rewards."""
        entries = []
        for spec in self.models:
            for path, cell in self.probe_files(spec).items():
                if not path.exists():
                    continue
                probes = read_lines(path)[0]
                if "reward_map" in probes and not has_graded_map(probes):
                    task = next(task for task in cell.env.tasks if task.task_id == probes["reward_map"]["task_id"])
                    probes["reward_map"] = graded_map(probes["reward_map"], task, self.grader)
                entries.append({"backbone": spec.config.title, "env": cell.env.title, **probes})
        return entries


@contextmanager
def _recording_failure(spec: ModelSpec, errors: list[Exception], where: str) -> Iterator[None]:
    """Log an exception and add it to `errors`, so that it costs only this block. A broken reward or disk stops all."""
    try:
        yield
    except (RewardError, StorageError):
        raise
    except Exception as error:
        cause = where + (str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}")
        log.error("%s failed. %s", spec.config.title, cause)
        if cause not in map(str, errors):
            errors.append(InputError(cause))  # with no traceback, which would keep the weights alive


@dataclass(frozen=True)
class PolicyEvaluation:
    """The finished evaluation of a training run's policy."""

    engine: RolloutEngine
    seed: int
    cells: tuple[Cell, ...]
    records: dict[str, list[Record]]  # by arm

    def as_comparison(self, settings: BackboneSettings) -> Evaluator:
        """Return it as a finished comparison of one backbone, from which results are gathered."""
        assert self.engine.grader is not None
        config = ModelConfig(**settings.model_dump(), label=self.engine.backbone.name)
        spec = ModelSpec(config, prompt_template(self.engine.backbone.tokenizer), self.cells)
        return Evaluator([spec], self.engine.grader, [self.seed])


def evaluate_policy(
    engine: RolloutEngine,
    env: EnvSpec,
    policy: Path,
    arms: Sequence[type[Arm]],
    saves: Path,
    seed: int,
    arms_were_named: bool = False,
    stop_early: bool = True,
) -> PolicyEvaluation:
    """Evaluate a run's saved policy, and those of the arms that can run. Unlike in a comparison, a failure is raised.

    Each arm's records are kept in the folder `saves` under its name alone, since a run has only one recipe.
    """
    spec, engine = PolicySpec(None, policy, read_policy_card(policy)), replace(engine, stop_early=stop_early)
    assert engine.grader is not None
    cells = tuple(
        Cell(env, arm, used, engine.decoding, spec.card.limits, lambda cell, _: saves / f"{cell.arm.name}.jsonl")
        for arm, used in runnable_arms(arms, env, [spec], arms_were_named)
    )
    records = {}
    for cell in sorted(cells, key=lambda cell: cell.turn):
        cell.refresh(engine.grader, seed)
        records[cell.arm.name] = cell.run_on_backbone(engine, seed)
    return PolicyEvaluation(engine, seed, cells, records)


def prompt_template(tokenizer: Any) -> str:
    """Return the text that a tokenizer's chat template puts around a prompt."""
    if not tokenizer.chat_template:
        return "<prompt>"
    turn = [{"role": "user", "content": "<prompt>"}]
    return tokenizer.apply_chat_template(turn, add_generation_prompt=True, enable_thinking=False, tokenize=False)

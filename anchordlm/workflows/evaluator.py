"""Fill a comparison's missing cells, with one backbone in memory at a time."""

import gc
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from anchordlm.causal_lm.baseline import Baseline
from anchordlm.causal_lm.endpoint import Remote
from anchordlm.causal_lm.local import Transformers, Vllm
from anchordlm.core.canvas import Anchor
from anchordlm.evaluation import cells
from anchordlm.evaluation.arms import Arms, sample
from anchordlm.evaluation.probes import flow
from anchordlm.rewards.grader import Grader
from anchordlm.rollouts import cache
from anchordlm.rollouts.engine import RolloutEngine, load_engine
from anchordlm.utils import distributed
from anchordlm.utils.devices import pick_dtype
from anchordlm.utils.errors import InputError, RewardError
from anchordlm.utils.logging import log
from anchordlm.utils.seeds import derive_seed
from anchordlm.utils.storage import write_lines
from anchordlm.workflows.comparison_plan import Cell, ModelSpec, Plan


@contextmanager
def _contained(spec: ModelSpec, where: str) -> Iterator[None]:
    """Whatever goes wrong with a model costs only the work in hand. A broken reward would cost all, so it stops."""
    try:
        yield
    except RewardError:
        raise
    except Exception as error:
        cause = where + (str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}")
        log.error("%s failed. %s", spec.entry.title, cause)
        if cause not in map(str, spec.errors):
            spec.errors.append(InputError(cause))  # with no traceback, which would keep the weights alive


class Runner:
    def __init__(self, plan: Plan, grader: Grader, folder: Path) -> None:
        self.plan, self.recipe, self.grader, self.folder = plan, plan.recipe, grader, folder

    def path(self, spec: ModelSpec, cell: Cell, seed: int) -> Path:
        return self.folder / "cells" / self.plan.file(spec, cell, seed)

    def probed(self, spec: ModelSpec) -> dict[Path, Cell]:
        """For each env, the cell whose anchors are probed: the first policy's if that is run, else the references'."""
        chosen: dict[object, Cell] = {}
        for cell in spec.cells if self.recipe.probes and spec.entry.engine == "diffusion" else ():
            if not cell.sweep and (cell.arm == "none" or (cell.arm == "policy" and chosen[cell.env].arm == "none")):
                chosen[cell.env] = cell
        paths = {}
        for cell in chosen.values():
            spans = self.plan.limits(spec, replace(cell, policy=None))
            key = derive_seed(
                self.plan.file(spec, cell, self.recipe.seeds[0]), self.recipe.probes, spans, len(cell.env.tasks)
            )
            paths[self.folder / "cells" / f"probes-{key:012x}.jsonl"] = cell
        return paths

    def run(self, spec: ModelSpec) -> None:
        with _contained(spec, ""):
            self._fill(spec)
        gc.collect()
        torch.cuda.empty_cache()

    def _fill(self, spec: ModelSpec) -> None:
        jobs = {self.path(spec, cell, seed): (cell, seed) for cell in spec.cells for seed in self.recipe.seeds[::-1]}
        jobs = {
            path: job
            for path, job in jobs.items()
            if {task.task_id for task in job[0].env.tasks} - cache.saved(path).keys()
        }
        probes = {path: cell for path, cell in self.probed(spec).items() if not distributed.exists(path)}
        log.info("%s: %d cells to run.", spec.entry.title, len(jobs) + len(probes))
        if not jobs and not probes:
            return
        model = distributed.on_each(partial(self._load, spec))
        for path, (cell, seed) in jobs.items():
            where = ", ".join(
                filter(None, [cell.env.title, cell.setting, cell.arm, cell.policy.title if cell.policy else ""])
            )
            log.info("%s: %s, seed %d", spec.entry.title, where, seed)
            with _contained(spec, f"On {where}: "):
                if isinstance(model, RolloutEngine):
                    self._arms(model, spec, cell, seed).records(cell.arm)
                else:
                    self._write(model, cell, seed, path)
        for path, cell in probes.items():
            with _contained(spec, f"In the probes on {cell.env.title}: "):
                self._probe(self._arms(model, spec, cell, self.recipe.seeds[0]), spec, cell, path)

    def _write(self, writer: Baseline, cell: Cell, seed: int, path: Path) -> None:
        work = partial(cells.written, writer, self.grader, cell.decoding, seed)
        cache.fill(path, cell.env.tasks, cell.arm, lambda: work, writer.chunk)

    def _load(self, spec: ModelSpec) -> RolloutEngine | Baseline:
        entry, device = spec.entry, self.plan.device
        if entry.endpoint:
            return Remote(entry.model, entry.endpoint, entry.chat)
        if entry.engine == "diffusion":
            return load_engine(entry, self.recipe.device, self.recipe.decoding, self.grader)
        if entry.engine == "vllm":
            return Vllm(entry.model, entry.chat, device, pick_dtype(device, entry.dtype), spec.longest)
        return Transformers(entry.model, entry.chat, device, pick_dtype(device, entry.dtype), entry.batch_size)

    def _arms(self, engine: RolloutEngine, spec: ModelSpec, cell: Cell, seed: int) -> Arms:
        return Arms(
            replace(engine, decoding=cell.decoding),
            cell.env.splits,
            self.recipe.evaluation,
            seed,
            self.plan.limits(spec, cell),
            cell.policy.folder if cell.policy else None,
            lambda arm: self.path(spec, replace(cell, arm=arm), seed),
        )

    def _probe(self, arms: Arms, spec: ModelSpec, cell: Cell, path: Path) -> None:
        settings, rng = self.recipe.probes, random.Random(0)
        assert settings is not None
        oracle = replace(arms, limits=self.plan.limits(spec, replace(cell, policy=None)))
        records = {record["task_id"]: record for record in arms.records(cell.arm)}
        # The map is of the first task, so one where the policy's anchor works goes first.
        works = {name for name, record in records.items() if record["anchors"] and record["success"]}
        tasks = sorted(sample(arms.tasks, settings.tasks), key=lambda task: task.task_id not in works)
        anchors, source = [[Anchor(**each) for each in records[task.task_id]["anchors"]] for task in tasks], "policy"
        if not any(anchors):
            anchors, source = [oracle.reference_spans(task, rng) for task in tasks], "oracle"
        found = flow.sink_and_flow(arms.engine, tasks, anchors)
        found["flow"]["source"] = source
        spans = [*anchors[0], *(span for _ in range(20) for span in oracle.reference_spans(tasks[0], rng))]
        if spans := sorted(list(dict.fromkeys(spans))[: settings.spans], key=lambda span: span.position):
            found["reward_map"] = flow.reward_map(
                arms.engine.with_decoding(snap=0), tasks[0], spans, settings.positions
            )
        distributed.on_main(lambda: write_lines(path, [found]))

"""The one evaluator, for `train` and `compare`. It fills missing cells, with one model in memory at a time."""

import gc
import random
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from anchordlm.causal_lm.baseline import Baseline
from anchordlm.causal_lm.endpoint import Remote
from anchordlm.causal_lm.loading import causal_lm_dtype
from anchordlm.causal_lm.local import Transformers, Vllm
from anchordlm.core.canvas import Anchor
from anchordlm.core.decoding import Decoding
from anchordlm.core.limits import AnchorLimits
from anchordlm.core.task import with_length
from anchordlm.evaluation import cells
from anchordlm.evaluation.probes import flow
from anchordlm.evaluation.records import baseline_records
from anchordlm.evaluation.runner import ArmRunner
from anchordlm.evaluation.settings import Probes
from anchordlm.evaluation.specs import Cell, EnvSpec, ModelSpec, sample
from anchordlm.rewards.grader import Grader
from anchordlm.rollouts.engine import RolloutEngine, load_engine
from anchordlm.utils import distributed
from anchordlm.utils.devices import float32_on_cpu, pick_device
from anchordlm.utils.errors import InputError, RewardError, StorageError
from anchordlm.utils.logging import log
from anchordlm.utils.seeds import derive_seed
from anchordlm.utils.storage import write_lines


@dataclass(frozen=True)
class Evaluator:
    models: Sequence[ModelSpec]
    grader: Grader
    seeds: Sequence[int]
    device: str = "auto"
    probes: Probes | None = None
    probe_limits: AnchorLimits = field(default_factory=AnchorLimits)  # of the references' spans
    stop_early: bool = True

    def fill(self, model: RolloutEngine | Baseline, cell: Cell, seed: int) -> None:
        """Make and save the rollouts that a cell lacks."""
        if isinstance(model, RolloutEngine):
            ArmRunner(replace(model, stop_early=self.stop_early), cell, seed).records()
        else:
            work = partial(baseline_records, model, self.grader, cell.decoding, seed)
            cells.fill(cell, seed, self.grader, lambda: work, model.chunk)

    def run(self) -> None:
        """Load each model that has work to do. A failure is recorded in its spec, and the rest go on."""
        for spec in self.models:
            with _contained(spec, ""), float32_on_cpu(spec.entry.dtype == "float32"):
                self._run(spec)
            gc.collect()
            torch.cuda.empty_cache()

    def probed(self, spec: ModelSpec) -> dict[Path, Cell]:
        """For each env, the cell whose anchors are probed: the first policy's if that is run, else the references'."""
        chosen: dict[EnvSpec, Cell] = {}
        for cell in spec.cells if self.probes and spec.entry.engine == "diffusion" else ():
            arm = cell.arm.name
            if not cell.sweep and (arm == "none" or (arm == "policy" and chosen[cell.env].arm.name == "none")):
                chosen[cell.env] = cell
        paths = {}
        for cell in chosen.values():
            file = cell.file(self.seeds[0])
            key = derive_seed(file.name, self.probes, self.probe_limits, len(cell.env.tasks))
            paths[file.with_name(f"probes-{key:012x}.jsonl")] = cell
        return paths

    def _run(self, spec: ModelSpec) -> None:
        jobs = {cell.file(seed): (cell, seed) for cell in spec.cells for seed in self.seeds[::-1]}
        missing = [(cell, seed) for cell, seed in jobs.values() if not cells.grade_again(cell, seed, self.grader)]
        probes = {path: cell for path, cell in self.probed(spec).items() if not distributed.exists(path)}
        log.info("%s: %d cells to run.", spec.entry.title, len(missing) + len(probes))
        if not missing and not probes:
            return
        model = distributed.on_each(partial(self._load, spec))
        if spec.journal and isinstance(model, RolloutEngine):
            distributed.on_each(partial(model.keep_memo_in, spec.journal))
        for cell, seed in sorted(missing, key=lambda job: job[0].turn):
            where = ", ".join(filter(None, cell.names))
            log.info("%s: %s, seed %d", spec.entry.title, where, seed)
            with _contained(spec, f"On {where}: "):
                self.fill(model, cell, seed)
        for path, cell in probes.items():
            with _contained(spec, f"In the probes on {cell.env.title}: "):
                self._probe(ArmRunner(model, cell, self.seeds[0]), path)
        if spec.journal and not spec.errors:
            distributed.on_main(partial(shutil.rmtree, spec.journal, ignore_errors=True))

    def _load(self, spec: ModelSpec) -> RolloutEngine | Baseline:
        entry, device = spec.entry, pick_device(self.device)
        if entry.endpoint:
            return Remote(entry.model, entry.endpoint, entry.chat)
        if entry.engine == "diffusion":
            return load_engine(entry, device, Decoding(), self.grader)  # each cell has its own decoding
        dtype = causal_lm_dtype(entry.model, device, entry.dtype)
        if entry.engine == "vllm":
            return Vllm(entry.model, entry.chat, device, dtype, spec.longest)
        return Transformers(entry.model, entry.chat, device, dtype, entry.batch_size)

    def _probe(self, runner: ArmRunner, path: Path) -> None:
        assert self.probes is not None
        engine, records, rng = replace(runner.engine, limits=self.probe_limits), runner.by_task(), random.Random(0)
        # The map is of the first task, so one where the policy's anchor works goes first.
        works = {name for name, record in records.items() if record["anchors"] and record["success"]}
        tasks = sorted(sample(runner.cell.runnable, self.probes.tasks), key=lambda task: task.task_id not in works)
        tasks = [with_length(task, records[task.task_id]["length"]) for task in tasks]
        anchors = [[Anchor(**anchor) for anchor in records[task.task_id]["anchors"]] for task in tasks]
        source = "policy" if any(anchors) else "oracle"
        if source == "oracle":
            anchors = [engine.spans(task, task.reference, rng) for task in tasks]
        probes = flow.sink_and_flow(engine, tasks, anchors)
        probes["flow"]["source"] = source
        spans = [*anchors[0], *(span for _ in range(20) for span in engine.spans(tasks[0], tasks[0].reference, rng))]
        spans = [Anchor(span.text, engine.backbone.codec.start(span, engine.length(tasks[0]))) for span in spans]
        if spans := sorted(list(dict.fromkeys(spans))[: self.probes.spans], key=lambda span: span.position):
            unsnapped = engine.with_decoding(snap=0)
            probes["reward_map"] = flow.map_rollouts(unsnapped, tasks[0], spans, self.probes.positions)
        distributed.on_main(lambda: write_lines(path, [probes]))


@contextmanager
def _contained(spec: ModelSpec, where: str) -> Iterator[None]:
    """Whatever goes wrong with a model costs only the work in hand. A broken reward or a full disk stops all."""
    try:
        yield
    except (RewardError, StorageError):
        raise
    except Exception as error:
        cause = where + (str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}")
        log.error("%s failed. %s", spec.entry.title, cause)
        if cause not in map(str, spec.errors):
            spec.errors.append(InputError(cause))  # with no traceback, which would keep the weights alive

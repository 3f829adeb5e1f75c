"""Time `denoise` beside the trunk's bare forward passes, and beside the makers' samplers.

    scripts/benchmark sampler smollm2 --llada CHECKOUT --fast-dllm CHECKOUT

The weights are random and the rows distinct, so nothing is downloaded and nothing is shared. The contenders take turns
after a short warm-up, and the median counts. The MiB are the last round's peak memory beyond the weights.
"""

import ctypes
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from peers.samplers import DreamSampler, FastDllmSampler, LladaSampler

from anchordlm import Backbone, Decoding, denoise
from anchordlm.backbones.loading import compile_layers
from benchmarks.common import add_rounds, print_times, take_turns
from benchmarks.random_backbone import Workload, add_shape, as_prompts, random_backbone, random_tokens, run_trunk

CASES = ("exact", "cached", "batched", "scaling", "compiled")  # `compiled` changes the model, so it runs last
BATCH, LONG, SMALL = Workload(8, 64, 64, 32, 8), Workload(1, 64, 256, 32, 256), Workload(2, 64, 64, 32, 2)
GRPO_STEP = Workload(32, 128, 256, 32, 16)  # only on a GPU
AS_DREAM = {"block": None, "order": "entropy", "schedule": "proportional", "tempered": True}
Job = Callable[[Workload], int | None]  # one that does only part of the work returns the factor for its time
Race = tuple[Workload, dict[str, Job | None]]  # a job is None where it can't run


def add_arguments(parser: ArgumentParser) -> None:
    add_shape(parser)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES[:-1], help="by default all but `compiled`")
    parser.add_argument("--llada", type=Path, help="a checkout of ML-GSAI/LLaDA")
    parser.add_argument("--fast-dllm", type=Path, help="a checkout of NVlabs/Fast-dLLM, which has Dream's sampler too")
    add_rounds(parser, 3)


def run(options: Namespace) -> None:
    backbone = random_backbone(options.shape, options.device)
    cases = Cases(backbone)
    if options.llada:
        cases.llada = LladaSampler(options.llada, backbone)
    if options.fast_dllm:
        cases.dream = DreamSampler(options.fast_dllm, backbone)
        cases.fast_dllm = FastDllmSampler(options.fast_dllm, backbone)
    for name in sorted(set(options.cases), key=CASES.index):
        for work, jobs in getattr(cases, name)():
            race(work, {name: job for name, job in jobs.items() if job}, backbone.device, options.rounds)


@dataclass
class Cases:
    """Has a method for each of CASES, which yields its races. A peer's sampler is None without its checkout."""

    backbone: Backbone
    llada: LladaSampler | None = None
    dream: DreamSampler | None = None
    fast_dllm: FastDllmSampler | None = None

    def exact(self) -> Iterator[Race]:
        jobs: dict[str, Job | None] = {"trunk": partial(run_trunk, self.backbone)}
        for temperature in (0.0, 1.0):
            jobs[f"ours, temperature {temperature:g}"] = self._ours(temperature=temperature)
            jobs[f"LLaDA, temperature {temperature:g}"] = self._peer(self.llada, temperature=temperature)
        jobs["ours as Dream, temperature 1"] = self._ours(temperature=1.0, **AS_DREAM)
        jobs["Dream, temperature 1"] = self._peer(self.dream, temperature=1.0)
        yield BATCH, jobs
        if self._on_gpu:
            yield GRPO_STEP, jobs

    def cached(self) -> Iterator[Race]:
        jobs = {
            "ours, dual cache": self._ours(cache="dual"),
            "Fast-dLLM, dual cache": self._peer(self.fast_dllm),
            "ours, dual cache, CUDA graphs": self._with_graphs(cache="dual"),
            "ours, exact": self._ours() if self._on_gpu else None,
            "ours, exact, CUDA graphs": self._with_graphs(),
            "LLaDA": self._peer(self.llada, temperature=0.0),
        }
        yield LONG, jobs

    def batched(self) -> Iterator[Race]:
        jobs = {
            "ours, dual cache": self._ours(cache="dual"),
            "ours, dual cache, CUDA graphs": self._with_graphs(cache="dual"),
        }
        if fast_dllm := self._peer(self.fast_dllm):
            jobs["Fast-dLLM, from one row"] = partial(_from_one_row, fast_dllm)
        if llada := self._peer(self.llada, temperature=0.0):
            jobs["LLaDA, from 16 steps"] = partial(_from_some_steps, llada)
        yield LONG._replace(rows=8), jobs

    def scaling(self) -> Iterator[Race]:
        work = BATCH if self._on_gpu else SMALL

        def tenfold(job: Job) -> Job:
            return lambda work: job(work._replace(rows=10 * work.rows))

        jobs: dict[str, Job | None] = {
            "ours": self._ours(),
            "10 times the batch": tenfold(self._ours()),
            "10 times the tasks": tenfold(self._ours(batch_size=work.rows)),
        }
        yield work, jobs

    def compiled(self) -> Iterator[Race]:
        compile_layers(self.backbone.model)
        yield GRPO_STEP if self._on_gpu else BATCH, {"ours, compiled, temperature 0": self._ours()}
        graphs = self._with_graphs(cache="dual")
        yield LONG, {"ours, compiled, dual cache": self._ours(cache="dual"), "and CUDA graphs": graphs}

    @property
    def _on_gpu(self) -> bool:
        return self.backbone.device.type == "cuda"

    def _ours(self, **settings: Any) -> Job:
        return partial(_denoise, self.backbone, **settings)

    def _with_graphs(self, **settings: Any) -> Job | None:
        return partial(_denoise, replace(self.backbone, cuda_graphs=True), **settings) if self._on_gpu else None

    def _peer(self, sampler: Callable[..., None] | None, **settings: Any) -> Job | None:
        if sampler is None:
            return None

        def job(work: Workload) -> None:
            prompts = random_tokens(self.backbone, work.rows, work.prompt).to(self.backbone.device)
            sampler(prompts, work.length, work.block, work.steps, **settings)

        return job


def _denoise(backbone: Backbone, work: Workload, batch_size: int | None = None, **settings: Any) -> None:
    prompts = as_prompts(random_tokens(backbone, work.rows, work.prompt))
    decoding = Decoding(**{"length": work.length, "block": work.block, "steps": work.steps, **settings})
    denoise(backbone, prompts, decoding, batch_size=batch_size or work.rows)


def _from_one_row(job: Job, work: Workload) -> int:
    """Extrapolate the time of a sampler that takes one row at a time."""
    job(work._replace(rows=1))
    return work.rows


def _from_some_steps(job: Job, work: Workload) -> int:
    """Extrapolate the time of a sampler whose steps all cost the same. Each block needs at least one."""
    job(work._replace(steps=max(work.steps // 16, work.blocks)))
    return 16


def race(work: Workload, jobs: dict[str, Job], device: torch.device, rounds: int) -> None:
    steps_per_block = 4 if device.type == "cuda" else 2
    warm_up = work._replace(steps=min(work.steps, work.blocks * steps_per_block))
    for job in jobs.values():
        job(warm_up)
    results = take_turns({name: partial(_measure, job, work, device) for name, job in jobs.items()}, rounds)
    times = {name: [seconds for seconds, _ in runs] for name, runs in results.items()}
    print_times(str(work), times, {name: f"{runs[-1][1]:.0f} MiB" for name, runs in results.items()})


def _measure(job: Job, work: Workload, device: torch.device) -> tuple[float, float]:
    """Return a job's seconds, and the MiB by which memory peaked above where it began. On a CPU this needs Linux."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    _, before = _memory(device)
    start = perf_counter()
    factor = job(work) or 1
    peak, _ = _memory(device)
    return factor * (perf_counter() - start), peak - before


def _memory(device: torch.device) -> tuple[float, float]:
    """Wait for the device, and return its peak and present MiB."""
    if device.type == "cuda":
        torch.cuda.synchronize()
        return torch.cuda.max_memory_allocated() / 2**20, torch.cuda.memory_allocated() / 2**20
    peak, present = re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", Path("/proc/self/status").read_text())
    return int(peak) / 1024, int(present) / 1024

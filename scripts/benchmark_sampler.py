"""Time `denoise` beside the trunk's bare forward passes, and beside the makers' samplers.

    python scripts/benchmark_sampler.py smollm2 --llada CHECKOUT --fast-dllm CHECKOUT

The weights are random and the rows distinct, so nothing is downloaded and nothing is shared. The contenders take turns
after a short warm-up, and the median counts.
"""

import argparse
import ctypes
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import torch
import transformers
from peer_samplers import Peers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from anchordlm import Backbone, Decoding, denoise
from anchordlm.backbones import attention
from anchordlm.backbones.codec import Codec
from anchordlm.backbones.speed import compile_layers
from anchordlm.utils.devices import pick_device, pick_dtype

FIELDS = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
SHAPES = {
    "llada-8b": ("llama", 32, 4096, 12288, 32, 32, 126464),
    "dream-7b": ("qwen2", 28, 3584, 18944, 28, 4, 152064),
    "smollm2": ("llama", 30, 576, 1536, 9, 3, 49152),
    "tiny": ("llama", 1, 32, 64, 2, 2, 256),
}
SUITES = ("exact", "cached", "batched", "scaling", "compiled")


class Work(NamedTuple):
    rows: int
    prompt: int
    length: int
    block: int
    steps: int

    def __str__(self) -> str:
        return "{} rows of {} + {} tokens, blocks of {}, {} steps".format(*self)


EXACT, LONG, SMALL = Work(8, 64, 64, 32, 8), Work(1, 64, 256, 32, 256), Work(2, 64, 64, 32, 2)
GROUPS = Work(32, 128, 256, 32, 16)  # as in a GRPO step; only on a GPU
Job = Callable[[Work], Any]


def dtype(device: torch.device) -> torch.dtype:
    """On a CPU always float32, so that figures from different processors can be compared."""
    return pick_dtype(device, "float32" if device.type == "cpu" else "auto")


def random_backbone(name: str, device: torch.device) -> Backbone:
    """Each token is its id, written as a word."""
    kind, *sizes = SHAPES[name]
    config = AutoConfig.for_model(
        kind, **dict(zip(FIELDS.split(), sizes, strict=True)), is_causal=False, use_cache=False
    )
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, attn_implementation=attention.NAME, dtype=dtype(device))
    core = Tokenizer(models.WordLevel({str(index): index for index in range(config.vocab_size)}))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    codec = Codec(PreTrainedTokenizerFast(tokenizer_object=core), 2048, mask_id=0, shift=name == "dream-7b")
    return Backbone(model, codec, Decoding(), name)


def tokens(backbone: Backbone, rows: int, count: int) -> torch.Tensor:
    return torch.randint(1, backbone.model.config.vocab_size, (rows, count), generator=torch.Generator().manual_seed(0))


@torch.inference_mode()
def trunk(backbone: Backbone, work: Work) -> None:
    """No vocabulary head, no mask and no sampling."""
    ids = tokens(backbone, work.rows, work.prompt + work.length).to(backbone.device)
    for _ in range(work.steps):
        backbone.model.base_model(input_ids=ids)


def ours(backbone: Backbone, work: Work, batch_size: int | None = None, **settings: Any) -> None:
    prompts = [" ".join(map(str, row)) for row in tokens(backbone, work.rows, work.prompt).tolist()]
    decoding = Decoding(**{"length": work.length, "block": work.block, "steps": work.steps, **settings})
    denoise(backbone, prompts, decoding, batch_size=batch_size or work.rows)


def in_part(job: Job, field: str, scale: int) -> Job:
    """For a peer whose rows or steps all cost the same: run a part of them, and have the time scaled up."""

    def run(work: Work) -> int:
        job(
            work._replace(
                **{field: max(getattr(work, field) // scale, 1 if field == "rows" else work.length // work.block)}
            )
        )
        return scale

    return run


def measure(job: Callable[[], Any], device: torch.device) -> tuple[float, float]:
    """Seconds, and the MiB by which memory peaked above where it began. On a CPU the second needs Linux."""

    def memory() -> list[float]:
        if device.type == "cuda":
            torch.cuda.synchronize()
            return [torch.cuda.max_memory_allocated() / 2**20, torch.cuda.memory_allocated() / 2**20]
        return [
            int(size) / 1024 for size in re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", Path("/proc/self/status").read_text())
        ]

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    (_, before), start = memory(), perf_counter()
    scale = job() or 1
    peak, _ = memory()
    return scale * (perf_counter() - start), peak - before


def race(work: Work, jobs: dict[str, Job], device: torch.device, repeats: int) -> None:
    """Each time is also given over the first job's."""
    for job in jobs.values():
        job(work._replace(steps=min(work.steps, work.length // work.block * (4 if device.type == "cuda" else 2))))
    rounds = [[measure(partial(job, work), device) for job in jobs.values()] for _ in range(repeats)]
    times = [median(seconds for seconds, _ in runs) for runs in zip(*rounds, strict=True)]
    print(f"\n{work}")
    for name, seconds, (_, peak) in zip(jobs, times, rounds[-1], strict=True):
        print(f"  {name:<34}{seconds:9.3f} s{seconds / times[0]:7.2f}x{peak:8.0f} MiB", flush=True)


def run_suites(backbone: Backbone, suites: list[str], peers: Peers, repeats: int) -> None:
    on_gpu, prompts = backbone.device.type == "cuda", lambda work: tokens(backbone, work.rows, work.prompt)
    run, us = partial(race, device=backbone.device, repeats=repeats), partial(ours, backbone)
    graphs = partial(ours, replace(backbone, cuda_graphs=True))

    def peer(name: str, sampler: Any, **settings: Any) -> dict[str, Job]:
        return {name: lambda work: sampler(backbone, prompts(work), *work[2:], **settings)} if sampler else {}

    for work in [EXACT, *[GROUPS] * on_gpu] if "exact" in suites else []:
        jobs: dict[str, Job] = {"trunk": partial(trunk, backbone)}
        for heat in (0.0, 1.0):
            jobs[f"ours, temperature {heat:g}"] = partial(us, temperature=heat)
            jobs |= peer(f"LLaDA, temperature {heat:g}", peers.llada, temperature=heat)
        as_dream = {"block": None, "order": "entropy", "schedule": "proportional", "tempered": True}
        jobs["ours as Dream, temperature 1"] = partial(us, temperature=1.0, **as_dream)
        run(work, jobs | peer("Dream, temperature 1", peers.dream, temperature=1.0))
    if "cached" in suites:
        jobs = {"ours, dual cache": partial(us, cache="dual")} | peer("Fast-dLLM, dual cache", peers.fast_dllm)
        if on_gpu:
            jobs |= {"ours, dual cache, CUDA graphs": partial(graphs, cache="dual"), "ours, exact": us}
            jobs["ours, exact, CUDA graphs"] = graphs
        run(LONG, jobs | peer("LLaDA", peers.llada, temperature=0.0))
    if "batched" in suites:
        jobs = {"ours, dual cache": partial(us, cache="dual")}
        jobs |= {"ours, dual cache, CUDA graphs": partial(graphs, cache="dual")} if on_gpu else {}
        jobs |= {
            name: in_part(job, "rows", 8) for name, job in peer("Fast-dLLM, from one row", peers.fast_dllm).items()
        }
        sampled = peer("LLaDA, from 16 steps", peers.llada, temperature=0.0)
        run(LONG._replace(rows=8), jobs | {name: in_part(job, "steps", 16) for name, job in sampled.items()})
    if "scaling" in suites:
        base = EXACT if on_gpu else SMALL
        tenfold = {"10 times the batch": 10, "10 times the tasks": 1}
        jobs = {
            name: lambda work, scale=scale: us(work._replace(rows=10 * work.rows), batch_size=scale * work.rows)
            for name, scale in tenfold.items()
        }
        run(base, {"ours": us, **jobs})
    if "compiled" in suites:
        compile_layers(backbone.model)
        run(GROUPS if on_gpu else EXACT, {"ours, compiled, temperature 0": us})
        run(
            LONG,
            {
                "ours, compiled, dual cache": partial(us, cache="dual"),
                **({"and CUDA graphs": partial(graphs, cache="dual")} if on_gpu else {}),
            },
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shapes", nargs="+", choices=SHAPES)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES[:4])
    parser.add_argument("--llada", type=Path, help="a checkout of ML-GSAI/LLaDA")
    parser.add_argument(
        "--fast-dllm", type=Path, help="a checkout of NVlabs/Fast-dLLM, which also holds Dream's sampler"
    )
    parser.add_argument("--device", default="auto")
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 100), metavar="N")
    options = parser.parse_args()
    device = pick_device(options.device)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{hardware}, {dtype(device)}, torch {torch.__version__}, transformers {transformers.__version__}")
    for name in options.shapes:
        print(f"\n== {name}")
        run_suites(
            random_backbone(name, device), options.suites, Peers(options.llada, options.fast_dllm), options.repeats
        )


if __name__ == "__main__":
    main()

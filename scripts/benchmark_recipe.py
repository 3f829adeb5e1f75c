"""Time a writer's GRPO steps at a recipe's full shapes, and compare the peak memory with `anchordlm check`'s estimate.

    python scripts/benchmark_recipe.py RECIPE [KEY=VALUE ...]

The weights are random, so only configs and tokenizers are downloaded. That makes it the costliest kind of step: no
proposal or reply ends early, and every proposal is read as an anchor of its own, so no rollout is shared.
"""

import json
import sys
from dataclasses import replace
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from anchordlm import Anchor, load_recipe
from anchordlm.policy.kind import Writer
from anchordlm.rewards.grader import Grader
from anchordlm.utils.hub import ModelFiles
from anchordlm.workflows.memory import estimate_memory
from anchordlm.workflows.preflight import load_tasks, prepare
from anchordlm.workflows.stages import open_engine, trained_policy, warmed_policy

SHORT = ["warm_start.source=references", "warm_start.search_tasks=0", "warm_start.steps=2", "grpo.steps=3"]
PARTS = ("propose", "denoise", "rewards", "update")


def with_random_weights(name: str, dtype: torch.dtype, device_map: torch.device, **options: Any) -> Any:
    """In place of `from_pretrained`."""
    config = options.get("config") or AutoConfig.from_pretrained(name, trust_remote_code=False)
    with torch.device(device_map):
        model = AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=options.get("attn_implementation")
        )
    model.name_or_path = name
    no_faults: dict[str, list[str]] = {f"{kind}_keys": [] for kind in ("missing", "unexpected", "mismatched")}
    return (model.eval(), no_faults) if options.get("output_loading_info") else model.eval()


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    recipe = load_recipe(sys.argv[1], [*SHORT, "logging.every=1", *sys.argv[2:]])
    splits = load_tasks(recipe)
    prepared = prepare(recipe, splits, "policy")
    recipe, positions = prepared.recipe, count()
    with (
        patch.object(AutoModelForCausalLM, "from_pretrained", with_random_weights),
        patch.object(ModelFiles, "fetch_weights", lambda _: None),
        patch.object(Writer, "parse", lambda *_: [Anchor("x", next(positions) % recipe.decoding.length)]),
        TemporaryDirectory() as out,
    ):
        engine = open_engine(recipe, Grader(recipe.rewards))
        start = warmed_policy(recipe, engine, splits.train, Path(out))
        trained_policy(recipe, engine, replace(splits, validation=[]), start, Path(out))
        logged = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]

    first, *later = [row for row in logged if "time/denoise" in row]
    print(f"\n== {sys.argv[1]}: {recipe.grpo.batch_size} rollouts a step, on {engine.backbone.device}")
    print(f"  the first step's denoising, with any compiling: {first['time/denoise']:.1f} s")
    seconds = {part: median(row[f"time/{part}"] for row in later) for part in PARTS}
    parts = ", ".join(f"{part} {each:.1f}" for part, each in seconds.items())
    print(f"  a later step: {sum(seconds.values()):.1f} s ({parts})")
    print(f"  estimated memory: {sum(estimate_memory(prepared, splits).values()) / 2**30:.1f} GiB")
    if engine.backbone.device.type == "cuda":
        used, held = torch.cuda.max_memory_allocated() / 2**30, torch.cuda.max_memory_reserved() / 2**30
        print(f"  peak on the {torch.cuda.get_device_name()}: {used:.1f} GiB in tensors, {held:.1f} GiB held by torch")


if __name__ == "__main__":
    main()

"""Time a writer's GRPO steps at a recipe's full shapes, and compare the peak memory with its estimate.

The weights are random, so only configs and tokenizers are downloaded. That makes it the costliest kind of step: no
proposal or reply ends early, and every proposal is read as an anchor of its own, so no rollout is shared.
"""

import json
from argparse import Namespace
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from anchordlm import Anchor, InputError, load_recipe
from anchordlm.plan import plan_training
from anchordlm.policy.kinds import Writer
from anchordlm.policy.settings import WRITER
from anchordlm.training.policy_trainer import policy_trainer
from anchordlm.utils.hub import ModelFiles
from benchmarks.common import add_recipe

SHORT = ["warm_start.source=references", "warm_start.search_tasks=0", "warm_start.steps=2", "grpo.steps=3"]
PARTS = ("propose", "denoise", "rewards", "update")

add_arguments = add_recipe


def with_random_weights(name: str, dtype: torch.dtype, device_map: torch.device, **options: Any) -> Any:
    """Stand in for `from_pretrained`."""
    config = options.get("config") or AutoConfig.from_pretrained(name, trust_remote_code=False)
    with torch.device(device_map):
        model = AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=options.get("attn_implementation")
        )
    model.name_or_path = name
    no_faults: dict[str, list[str]] = {f"{kind}_keys": [] for kind in ("missing", "unexpected", "mismatched")}
    return (model.eval(), no_faults) if options.get("output_loading_info") else model.eval()


def run(options: Namespace) -> None:
    plan = plan_training(load_recipe(options.recipe, [*SHORT, "logging.every=1", *options.overrides]))
    recipe, positions = plan.recipe, count()
    if recipe.policy is None or recipe.policy.kind != WRITER:
        raise InputError("The recipe needs a `policy` that writes its anchors, as llada15_writer has.")
    with (
        patch.object(AutoModelForCausalLM, "from_pretrained", with_random_weights),
        patch.object(ModelFiles, "fetch_weights", lambda _: None),
        patch.object(Writer, "parse", lambda *_: [Anchor("x", next(positions) % recipe.decoding.length)]),
        TemporaryDirectory() as out,
    ):
        folder, engine, trainer = Path(out), plan.load_engine(), policy_trainer(recipe.policy)
        start, decay = folder / "warm_start", recipe.anchortree.decay
        trainer.make_start(plan.stage_run("warm_start", folder), engine, plan.splits.train, decay, start)
        trainer.train(plan.stage_run("grpo", folder), engine, plan.splits, [], start, folder / "policy")
        logged = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]

    first, *later = [row for row in logged if "time/denoise" in row]
    print(f"\n== {options.recipe}: {recipe.grpo.batch_size} rollouts a step, on {engine.backbone.device}")
    print(f"  the first step's denoising, with any compiling: {first['time/denoise']:.1f} s")
    seconds = {part: median(row[f"time/{part}"] for row in later) for part in PARTS}
    parts = ", ".join(f"{part} {each:.1f}" for part, each in seconds.items())
    print(f"  a later step: {sum(seconds.values()):.1f} s ({parts})")
    print(f"  estimated memory: {sum(plan.memory().values()) / 2**30:.1f} GiB")
    if engine.backbone.device.type == "cuda":
        used, held = torch.cuda.max_memory_allocated() / 2**30, torch.cuda.max_memory_reserved() / 2**30
        print(f"  peak on the {torch.cuda.get_device_name()}: {used:.1f} GiB in tensors, {held:.1f} GiB held by torch")

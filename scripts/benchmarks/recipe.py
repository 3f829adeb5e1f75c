"""Train a GPU recipe's policy briefly at full shapes, and compare the peak memory with its estimate.

It is a whole run of `train`, from the warm start to the report, with a few steps on a few generated tasks. A reviser's
tasks come with faulty drafts. The weights are random, and the shipped GPU recipes' models need no download. Any other
model's config and tokenizer are fetched.

Random weights make the costliest kind of step: no proposal or reply ends early, and each of a writer's proposals is
read as an anchor of its own, so no rollout is shared. The prompts are shorter than those of real tasks.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any
from unittest.mock import patch

import torch

from anchordlm import Anchor, InputError, load_recipe, train
from anchordlm.plan import plan_training
from anchordlm.policy.kinds import Writer
from anchordlm.policy.settings import REVISER, WRITER
from anchordlm.recipes.schema import Recipe
from anchordlm.utils.storage import read_lines
from anchordlm.workflows.runner import StageRunner
from benchmarks.common import add_recipe
from benchmarks.stand_ins import random_weights, stand_in

SHORT = ["grpo.steps=3", "logging.every=1", "evaluation.arms=[none, policy]"]
SHORT_BY_KIND = {
    WRITER: ["warm_start.source=references", "warm_start.search_tasks=0", "warm_start.steps=2"],
    REVISER: ["grpo.batch_size=32"],  # each sample may take a rollout for every try
}
TINY = ["device=cpu", "decoding.length=64", "decoding.steps=2", "grpo.steps=2", "grpo.batch_size=16"]
PARTS = ("propose", "denoise", "rewards", "update")


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--tiny", action="store_true", help="take the same path on the CPU, at tiny shapes")


def shortened(options: Namespace, models: Path) -> Recipe:
    """Return the recipe with few steps, generated tasks and stand-ins for its models. The user's overrides win."""
    whole = load_recipe(options.recipe, options.overrides)
    policy = whole.policy
    if policy is None or (kind := policy.kind or WRITER) not in SHORT_BY_KIND:
        raise InputError("The recipe needs a `policy` that is a writer or a reviser, as in llada15_writer.")
    if kind == REVISER:
        tasks = "name: repair, source: generated, examples: 1, train: 4, faults_per_problem: 1"
    else:
        tasks = f"name: {'word_problems' if policy.bar_answer else 'generated'}, train: 16"
    changes = [
        *SHORT,
        *SHORT_BY_KIND[kind],
        f"env={{{tasks}, validation: 2, test: 2}}",
        *(TINY if options.tiny else ()),
    ]
    named = {"backbone": whole.backbone.model, "policy": policy.model}
    stand_ins = [f"{section}.model={stand_in(name, models, options.tiny)}" for section, name in named.items()]
    return load_recipe(options.recipe, [*changes, *options.overrides, *stand_ins])


def timed(method: Callable[..., None], title: Callable[[Any], str]) -> Callable[..., None]:
    """Have a method of the runner print its time as it ends, so that a run that is stopped leaves some figures."""

    def call(runner: StageRunner, argument: Any) -> None:
        start = perf_counter()
        method(runner, argument)
        print(f"  {title(argument)}: {perf_counter() - start:.1f} s", flush=True)

    return call


def run(options: Namespace) -> None:
    with TemporaryDirectory() as folder:
        recipe, out, positions = shortened(options, Path(folder, "models")), Path(folder, "run"), count()
        estimate = sum(plan_training(recipe).memory().values())
        print(f"{options.recipe}: {recipe.grpo.steps} steps of {recipe.grpo.batch_size} samples")
        print(f"  estimated memory: {estimate / 2**30:.1f} GiB", flush=True)
        with (
            random_weights(out),
            patch.object(Writer, "parse", lambda *_: [Anchor("x", next(positions) % recipe.decoding.length)]),
            patch.object(StageRunner, "run_stage", timed(StageRunner.run_stage, lambda stage: stage.name)),
            patch.object(StageRunner, "evaluate", timed(StageRunner.evaluate, lambda _: "evaluation")),
        ):
            results = train(recipe, out)
        print_steps([row for row in read_lines(out / "metrics.jsonl") if "time/denoise" in row])
    print(f"  trained and evaluated on {results['device']} in {results['dtype']}")
    if results["device"].startswith("cuda"):
        used, held = torch.cuda.max_memory_allocated() / 2**30, torch.cuda.max_memory_reserved() / 2**30
        print(f"  peak on the {torch.cuda.get_device_name()}: {used:.1f} GiB in tensors, {held:.1f} GiB held by torch")


def print_steps(rows: list[dict[str, Any]]) -> None:
    """Print the parts of GRPO's steps. Only a writer's trainer logs them."""
    if len(rows) < 2:
        return
    first, *later = rows
    print(f"  the first step's denoising, with any compiling: {first['time/denoise']:.1f} s")
    seconds = {part: median(row[f"time/{part}"] for row in later) for part in PARTS}
    parts = ", ".join(f"{part} {each:.1f}" for part, each in seconds.items())
    print(f"  a later step: {sum(seconds.values()):.1f} s ({parts})")

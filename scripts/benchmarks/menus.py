"""Profile a scorer's menus: how many rows share a pass, and how much of the time is in the backbone's matrix products.

    scripts/benchmark menus infill_rl_cpu env.data=mbpp.jsonl

The menus are those of a new scorer, for some of the recipe's training tasks. They are built on the CPU. Any guesses are
made first, and timed apart.
"""

from argparse import ArgumentParser, Namespace
from statistics import fmean
from time import perf_counter
from typing import Any
from unittest.mock import patch

from torch.profiler import ProfilerActivity, profile

from anchordlm import InputError, load_backbone, load_recipe
from anchordlm.evaluation.tasks import sample
from anchordlm.plan import plan_training
from anchordlm.policy.scorer import ScorerPolicy
from benchmarks.common import add_recipe, positive, print_table, seconds_of

PRODUCTS = {"linear layers": ("aten::mm", "aten::addmm"), "attention": ("aten::_scaled_dot_product",)}


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--tasks", type=positive, default=32, help="how many menus to build (default: 32)")


def run(options: Namespace) -> None:
    plan = plan_training(load_recipe(options.recipe, options.overrides))
    recipe, tasks = plan.recipe, sample(plan.splits.train, options.tasks)
    if not (recipe.policy and recipe.policy.has_menu):
        raise InputError("The recipe's policy must be a scorer, as in infill_rl_cpu.")
    backbone = load_backbone(recipe.backbone.model, "cpu", recipe.backbone.dtype, **recipe.backbone.options)
    policy = ScorerPolicy.new(recipe.policy, backbone, recipe.decoding.over(backbone.decoding))
    list(policy.menus(backbone, tasks[:1]))  # a warm-up
    began = perf_counter()
    guesses = policy._guesses(backbone, tasks, recipe.decoding.length)
    guessing, shapes = perf_counter() - began, list[Any]()
    with (
        patch.object(policy, "_guesses", return_value=guesses),
        backbone.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape)),
        profile(activities=[ProfilerActivity.CPU]) as profiler,
    ):
        seconds = seconds_of(lambda: list(policy.menus(backbone, tasks)))
    figures = {
        "menus": f"{len(tasks)}",
        "seconds of guesses": f"{guessing:.1f}",
        "seconds of the rest": f"{seconds:.1f}",
        "rows for a menu": f"{sum(rows for rows, _ in shapes) / len(tasks):.1f}",
        "rows in a pass": f"{fmean(rows for rows, _ in shapes):.1f}",
        "tokens in a pass": f"{fmean(shape.numel() for shape in shapes):.0f}",
    }
    events = profiler.key_averages()
    for part, names in PRODUCTS.items():
        inside = sum(event.self_cpu_time_total for event in events if event.key.startswith(names)) / 1e6
        figures[f"of the rest, {part}"] = f"{inside / seconds:.0%}"
    print_table(list(figures), [list(figures.values())])

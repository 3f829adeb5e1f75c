"""Measure what each approximate mode of decoding costs in success, and saves in time.

The recipe's test tasks are answered with no anchor. Its backbone must be trained, and its decoding is the baseline.
"""

from argparse import ArgumentParser, Namespace
from functools import partial
from operator import eq, sub
from statistics import fmean
from time import perf_counter
from typing import Any, get_args

from anchordlm import Decoding, denoise, load_backbone, load_recipe
from anchordlm.backbones.settings import Quantize
from anchordlm.evaluation.statistics import paired_test
from anchordlm.evaluation.tasks import sample
from anchordlm.plan import load_tasks
from anchordlm.rewards.grader import Grader
from benchmarks.common import add_recipe, print_table

MODES: dict[str, dict[str, Any]] = {
    "exact": {},
    "threshold=0.9": {"threshold": 0.9},
    "cache=prefix": {"cache": "prefix"},
    "cache=dual": {"cache": "dual"},
    "trim=true": {"trim": True},
    "window=8": {"window": 8},
    "window=16": {"window": 16},
    "dual, threshold and trim": {"cache": "dual", "threshold": 0.9, "trim": True},
}


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)
    parser.add_argument("--quantize", choices=get_args(Quantize), help="measure this, in place of the modes")


def run(options: Namespace) -> None:
    recipe = load_recipe(options.recipe, options.overrides)
    tasks, grader = sample(load_tasks(recipe).test, recipe.evaluation.tasks), Grader(recipe.rewards)
    problems = [task.problem or task.task_id for task in tasks]
    load = partial(
        load_backbone, recipe.backbone.model, recipe.device, recipe.backbone.dtype, **recipe.backbone.options
    )
    exact, modes = load(), {"exact": {}, options.quantize: {}} if options.quantize else MODES
    texts, successes, rows = {}, {}, []
    for name, changes in modes.items():
        backbone = load(quantize=name) if name == options.quantize else exact
        decoding = Decoding(**recipe.decoding.model_dump(exclude_unset=True) | changes)
        start = perf_counter()
        rollouts = denoise(backbone, tasks, decoding, seed=recipe.seed)
        seconds = perf_counter() - start
        texts[name] = [rollout.text for rollout in rollouts]
        successes[name] = [bool(grade.success) for grade in grader.grade(tasks, [[]] * len(tasks), texts[name])]
        p_value = paired_test(list(map(sub, successes[name], successes["exact"])), problems)
        same = fmean(map(eq, texts[name], texts["exact"]))
        passes = fmean(rollout.forward_passes for rollout in rollouts)
        success = fmean(successes[name])
        rows.append([name, f"{success:.1%}", f"{p_value:.2g}", f"{same:.0%}", f"{passes:.1f}", f"{seconds:.1f}"])
    print(f"{len(tasks)} tasks")
    print_table(["Mode", "Success", "p against exact", "Same text", "Passes", "Seconds"], rows)

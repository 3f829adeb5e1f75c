"""Time a comparison of the quickstart's policy, and the same on ten times the tasks and on ten times the samples.

    scripts/benchmark scaling runs/quickstart

Each comparison has a process of its own and a temperature of 1, so that no rollout or verdict is cached.
"""

import multiprocessing
from argparse import ArgumentParser, Namespace
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from anchordlm import compare, load_comparison
from benchmarks.common import add_rounds, positive, print_times, seconds_of, take_turns

# Ten times the test tasks include some that the quickstart trained on, which doesn't matter to a timing.
SETTINGS = ["sweeps={}", "probes=null", "arms=[policy]", "evaluation.tasks=null", "evaluation.overlap=keep"]
DECODING = "decoding={length: 44, steps: 22, temperature: 1.0}"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="the folder of a finished quickstart")
    parser.add_argument("--tasks", type=positive, default=280, help="in the smallest comparison (default: 280)")
    add_rounds(parser, 3)


def run(options: Namespace) -> None:
    tasks = options.tasks
    sizes = {f"{tasks} tasks": (tasks, 1), "10 times the tasks": (10 * tasks, 1), "10 times the samples": (tasks, 10)}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:

        def in_new_process(tasks: int, samples: int) -> float:
            return processes.submit(time_comparison, options.folder.resolve(), tasks, samples).result()

        times = take_turns({name: partial(in_new_process, *size) for name, size in sizes.items()}, options.rounds)
    print_times("anchordlm compare", times)


def time_comparison(folder: Path, tasks: int, samples: int) -> float:
    models = [f"backbones=[{folder / 'backbone'}]", f"policies=[{folder}]"]
    size = [f"envs=[{{name: generated, train: 1, validation: 1, test: {tasks}}}]", f"seeds={list(range(samples))}"]
    recipe = load_comparison("compare_cpu", [*SETTINGS, DECODING, *models, *size])
    with TemporaryDirectory() as out:
        return seconds_of(partial(compare, recipe, out))

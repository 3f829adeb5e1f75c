"""Time the quickstart alone, and beside one busy process.

The two take turns, with the seeds 0, 1 and so on, and the median counts.
"""

import subprocess
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count
from tempfile import TemporaryDirectory

from benchmarks.common import add_overrides, add_rounds, print_times, seconds_of, take_turns


def add_arguments(parser: ArgumentParser) -> None:
    add_overrides(parser)
    add_rounds(parser, 3)


def run(options: Namespace) -> None:
    jobs = {
        "alone": partial(time_quickstart, options.overrides, count()),
        "beside a busy process": partial(time_beside_busy_process, options.overrides, count()),
    }
    print_times("anchordlm quickstart", take_turns(jobs, options.rounds))


def time_quickstart(overrides: Sequence[str], seeds: Iterator[int]) -> float:
    with TemporaryDirectory() as out:
        command = [sys.executable, "-Pm", "anchordlm", "quickstart", f"seed={next(seeds)}", *overrides, "--out", out]
        try:
            return seconds_of(partial(subprocess.run, command, check=True, capture_output=True, text=True))
        except subprocess.CalledProcessError as error:
            sys.exit(error.stderr[-2000:])


def time_beside_busy_process(overrides: Sequence[str], seeds: Iterator[int]) -> float:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            return time_quickstart(overrides, seeds)
        finally:
            busy.kill()

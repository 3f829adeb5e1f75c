"""Measure the report's build time, peak memory, size and load time, on a made-up comparison.

The comparison has 41 rows, and the report is built in a process of its own.
"""

import math
import resource
import shutil
import subprocess
import sys
from argparse import ArgumentParser, Namespace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

from anchordlm import InputError
from benchmarks.common import positive, seconds_of
from benchmarks.made_up_run import BACKBONES, POLICIES, SWEEPS, chromium, make_folder, row_settings

SEEDS = 5
BUILD = "import pathlib, sys; from anchordlm.report.page import write_report; write_report(pathlib.Path(sys.argv[1]))"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--rollouts", type=positive, default=100_000, help="(default: 100000)")
    parser.add_argument("--out", type=Path, help="a new folder in which to keep the run and its report")


def run(options: Namespace) -> None:
    if options.out and options.out.exists():
        raise InputError(f"{options.out} exists, and its results would be overwritten. Name a new folder.")
    with TemporaryDirectory() as scratch:
        measure(options.out or Path(scratch), options.rollouts)


def measure(folder: Path, rollouts: int) -> None:
    rows = len(list(row_settings(BACKBONES, POLICIES, SWEEPS, 256)))
    tasks = math.ceil(rollouts / rows / SEEDS)
    make_folder(folder, tasks, SEEDS)
    megabytes = (folder / "rollouts.jsonl").stat().st_size / 1e6
    print(f"{rows * tasks * SEEDS:,} rollouts in {rows} rows, {megabytes:.0f} MB")
    seconds = seconds_of(partial(subprocess.run, [sys.executable, "-Pc", BUILD, folder], check=True))
    print(f"build        {seconds:.1f} s")
    print(f"peak memory  {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**10:.0f} MiB")
    print(f"report.html  {(folder / 'report.html').stat().st_size / 1e6:.1f} MB")
    if not shutil.which("chromium"):
        print("load         not measured: install chromium")
        return
    with chromium() as browser:
        page = browser.new_page()
        start = perf_counter()
        page.goto((folder / "report.html").resolve().as_uri())
        page.wait_for_selector(".pane")
        print(f"load         {perf_counter() - start:.2f} s")

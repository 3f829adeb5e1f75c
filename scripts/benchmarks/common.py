"""The options, timing and printing that the suites share. Nothing here imports torch."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from statistics import median
from time import perf_counter
from typing import TypeVar

Result = TypeVar("Result")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError(f"{text} is less than 1")
    return int(text)


def add_rounds(parser: ArgumentParser, default: int) -> None:
    parser.add_argument("--rounds", type=positive, default=default, help=f"timings of each job (default: {default})")


def add_recipe(parser: ArgumentParser) -> None:
    parser.add_argument("recipe", help="a shipped recipe's name, or a YAML file")
    add_overrides(parser)


def add_overrides(parser: ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", default=[], metavar="KEY=VALUE", help="changes to the recipe")


def seconds_of(job: Callable[[], object], clock: Callable[[], float] = perf_counter) -> float:
    """Return how long a job takes. A job on a GPU must wait for the device before it returns."""
    start = clock()
    job()
    return clock() - start


def take_turns(jobs: Mapping[str, Callable[[], Result]], rounds: int) -> dict[str, list[Result]]:
    """Run every job once in each round, so that a change in the machine's load affects them all alike."""
    results: dict[str, list[Result]] = {name: [] for name in jobs}
    for _ in range(rounds):
        for name, job in jobs.items():
            results[name].append(job())
    return results


def print_times(title: str, times: Mapping[str, Sequence[float]], notes: Mapping[str, str] | None = None) -> None:
    """Print each job's median seconds, their ratio to the first job's, their range, and any note."""
    first = median(next(iter(times.values())))
    print(f"\n{title}")
    for name, seconds in times.items():
        line = f"  {name:<34}{median(seconds):9.3f} s{median(seconds) / first:7.2f}x"
        if len(seconds) > 1:
            line += f"  ({min(seconds):.3f} to {max(seconds):.3f})"
        if notes:
            line += f"  {notes[name]}"
        print(line, flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a Markdown table, as the docs hold it. Each row is printed as soon as it is made."""
    print()
    for cells in chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(cells)} |", flush=True)

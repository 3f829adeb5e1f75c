"""What `pilot` prints."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from anchordlm.cli.text import plain
from anchordlm.report.wording import points, reward_text


def show_pilot(found: dict[str, Any], folder: Path) -> None:
    console = Console(highlight=False)
    console.print(
        f"{found['tasks']} of {found['validation_tasks']} validation tasks, in {found['minutes']:.1f} minutes:"
    )
    console.print(_table(found))
    if found["scored_tasks"] < found["tasks"]:
        console.print(f"The table is of the {found['scored_tasks']} tasks that have a value in every row.")
    console.print(
        "gain: over the best decoding. A row that takes the best for each task is a ceiling, and includes luck."
    )
    shares = (f"{_estimate(share, _percent)} for a {kind}" for kind, share in found["signal"].items())
    console.print(f"\nGroups of {found['group_size']} whose rewards would differ: {', '.join(shares)}.")
    stages = ", ".join(f"{stage} {_duration(hours)}" for stage, hours in found["hours_by_stage"].items())
    console.print(
        f"The recipe's whole run would take about {_duration(found['hours'])} on {found['device']} ({stages})."
    )
    if found["stages_left_out"]:
        console.print(f"That leaves out {' and '.join(found['stages_left_out'])}: the backbone was tried as it is now.")
    if found["peak_memory"]:
        console.print(f"It needs about {found['peak_memory'] / 2**30:.1f} GiB of memory, which was the pilot's peak.")
    console.print(plain(f"The figures are in {folder / 'pilot.json'}.\n"), soft_wrap=True)
    first, *rest = found["advice"]["sentences"]
    console.print(plain(first, "bold"), *map(plain, rest), sep="\n")


def _table(found: dict[str, Any]) -> Table:
    is_success = found["metric"] == "success"
    table = Table("", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("success % (95% CI)" if is_success else "reward (95% CI)", "gain (95% CI)"):
        table.add_column(heading, justify="right", no_wrap=True)
    for row in found["rows"]:
        show = points if is_success else reward_text
        gain = "" if row["name"] == "tuned" else _estimate(row["gain"], show)
        table.add_row(plain(row["description"]), _estimate(row, show), gain, style="bold" if row["kind"] else None)
    return table


def _estimate(estimate: dict[str, Any], show: Callable[[float], str]) -> str:
    bounds = f" ({' to '.join(map(show, estimate['interval']))})" if estimate["interval"] else ""
    return show(estimate["mean"]) + bounds


def _percent(share: float) -> str:
    return f"{share:.0%}"


def _duration(hours: float) -> str:
    return f"{hours:.1f} h" if hours >= 1.5 else f"{60 * hours:.1f} min" if hours >= 1 / 60 else f"{3600 * hours:.0f} s"

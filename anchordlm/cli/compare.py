"""What `compare` prints."""

from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from anchordlm.cli.display import show_rewards
from anchordlm.cli.output import plain
from anchordlm.report import tables
from anchordlm.report.results import normalise
from anchordlm.report.summary import earlier_releases, findings


def show_comparison(results: dict[str, Any], folder: Path) -> None:
    console, records = Console(highlight=False), normalise(results)
    wide = console if console.is_terminal else Console(highlight=False, width=200)
    for report_table in (tables.scores(records), tables.sweeps(records), tables.unjudged(records)):
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for heading, is_number in zip(report_table.headings, report_table.numeric, strict=True):
            table.add_column(plain(heading), justify="right" if is_number else "left", overflow="fold")
        for row in report_table.rows:
            table.add_row(*map(plain, row))
        if report_table.rows:
            wide.print(table)
    if any(row.setting for row in records.rows):
        wide.print("In a sweep, change is against no anchor at the recipe's own setting.")
    show_rewards(wide, records)
    failures = [f"{failure.backbone}: {failure.error}" for failure in records.failures]
    if records.unjudged:
        failures.append(
            f"Run the harness on each file in {folder / 'predictions'}. Then repeat this command with "
            "envs.N.results=FOLDER, for the folder that it ran in."
        )
    for line in (*findings(records), *earlier_releases(records), *failures, f"The report is {folder / 'report.html'}."):
        console.print(plain(line), soft_wrap=True)

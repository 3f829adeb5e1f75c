"""What `train`, `train-backbone`, `compare` and `measure` print."""

from collections.abc import Sequence
from pathlib import Path
from textwrap import fill
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from anchordlm.cli.output import plain
from anchordlm.evaluation.results import Results
from anchordlm.report.formatting import number
from anchordlm.report.overview import Overview, overview
from anchordlm.report.view import ResultsView
from anchordlm.utils.storage import REPORT, ROLLOUTS

_WIDTH = 80
_LONGEST_NAME = 24  # characters on one line of the first column


def show_results(results: Results, folder: Path) -> None:
    """Print the table and the sentence of a training run or of a seed group, and the report's path."""
    _show(ResultsView.of(results, rollouts=folder / ROLLOUTS), folder)


def show_comparison(results: Results, folder: Path) -> None:
    """Print the same for a comparison, with any errors and with what is left for the user to do."""
    view = ResultsView.of(results, rollouts=folder / ROLLOUTS)
    to_do = [f"{failure.backbone}: {failure.error}" for failure in view.failures]
    if view.unjudged:
        to_do.append(
            f"Run the harness on each file in {folder / 'predictions'}. Then repeat this command with "
            "envs.N.results=FOLDER, for the folder that it ran in."
        )
    _show(view, folder, to_do)


def _show(view: ResultsView, folder: Path, to_do: Sequence[str] = ()) -> None:
    """Lines with a path or an error aren't wrapped, so that they can be copied."""
    shown, console = overview(view), Console(highlight=False)
    console.width = min(console.width, _WIDTH)

    def say(text: str, style: str = "") -> None:
        console.print(plain(fill(text, console.width, break_on_hyphens=False), style), soft_wrap=True)

    console.print()
    if shown.table.rows:
        say(shown.caption)
        console.print("", _for_terminal(shown), "")
    for note in shown.notes:
        say(note)
    say(shown.sentence, "bold")
    for line in (*to_do, f"The report is {folder / REPORT}"):
        console.print(plain(line), soft_wrap=True)


def _for_terminal(shown: Overview) -> Table:
    """Only names and descriptions wrap, and a figure's heading has a line for each word."""
    source, table = shown.table, Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column, (heading, is_number) in enumerate(zip(source.headings, source.numeric, strict=True)):
        if is_number:
            table.add_column("\n".join(heading.rsplit(" ", 1)), justify="right", no_wrap=True)
        elif column:
            table.add_column(heading, overflow="fold")
        else:
            longest = max(map(len, [heading, *shown.headings, *(cells[0] for cells in source.rows)]))
            table.add_column(heading, overflow="fold", width=min(longest, _LONGEST_NAME))
    for heading, is_policy, cells in zip(shown.headings, shown.is_policy, source.rows, strict=True):
        if heading:
            table.add_section()
            table.add_row(plain(heading, "underline"))
        table.add_row(*map(plain, cells), style="bold" if is_policy else None)
    return table


def show_measures(measures: dict[str, Any], opening: str = "On") -> None:
    """Print the contents of measures.json."""
    lines = {"parameters": f"{measures['parameters']:,}"}
    if "perplexity" in measures:
        bound = number(measures["perplexity"], ".5g") or "no value"
        lines["perplexity bound"] = f"{bound} over {measures['tokens']:,} tokens"
    if measures.get("perplexity_interval"):
        lines["  its 95% interval"] = " to ".join(number(end, ".4g") for end in measures["perplexity_interval"])
    if "tasks" in measures:
        lines["valid syntax"] = f"{measures['syntax_rate']:.1%} over {measures['tasks']} tasks"
        lines |= {f"pass@{k}": f"{rate:.1%}" for k, rate in measures.get("pass_at_k", {}).items()}
    if "success_rate" in measures:
        lines["success"] = f"{measures['success_rate']:.1%}"
    if measures.get("ar_ness"):
        lines["AR-ness at 1"] = ", ".join(f"{kind} {by_k['1']:.2f}" for kind, by_k in measures["ar_ness"].items())
    for key in ("answer_entropy", "generative_perplexity", "entropy"):
        if measures.get(key) is not None and measures[f"real_{key}"] is not None:
            lines[key.replace("_", " ")] = f"{measures[key]:.4g}; held-out text has {measures[f'real_{key}']:.4g}"
    if measures.get("mauve") is not None:
        lines["MAUVE"] = f"{measures['mauve']:.3f}"
    print(f"{opening} held-out {measures['split']} data:")
    for name, value in lines.items():
        print(f"  {name:<23}{value}")

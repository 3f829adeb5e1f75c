"""Results that a notebook shows as the table and the sentence that end a command."""

from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from pydantic import PrivateAttr

from anchordlm.evaluation import results as stored
from anchordlm.evaluation.results import Results
from anchordlm.report.overview import Overview, overview
from anchordlm.report.view import ResultsView
from anchordlm.utils.html import as_text, output, paragraph
from anchordlm.utils.storage import REPORT, RESULTS, ROLLOUTS, read_versioned


@dataclass(frozen=True)
class _Source:
    folder: Path = field(compare=False)  # equal results are equal wherever they lie


class LoadedResults(Results):
    """`Results` that know their folder, and show as a table in a notebook."""

    _source: _Source = PrivateAttr()

    def _repr_html_(self) -> str:
        return _as_html(self, self._source.folder)


class ResultsDict(dict[str, Any]):
    """What a folder's results.json holds. It is an ordinary dict that shows as a table in a notebook."""

    _folder: Path

    @classmethod
    def read(cls, folder: Path) -> "ResultsDict":
        results = cls(read_versioned(folder / RESULTS, "results"))
        results._folder = folder.resolve()
        return results

    def _repr_html_(self) -> str:
        return _as_html(Results.from_dict(self), self._folder)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as an `OrderedDict`, which `torch.load` accepts. It refuses our own classes."""
        return OrderedDict, (), None, None, iter(self.items())


for _dumper in (yaml.Dumper, yaml.SafeDumper):
    _dumper.add_representer(ResultsDict, _dumper.represent_dict)


def load_results(folder: str | Path) -> Results:
    """Load the results of a run, a group of seeds or a comparison, from any release. This doesn't import torch.

    Args:
        folder: The `--out` folder of `train` or `compare`, or the path of its results.json.

    Returns:
        Every figure, with types. A notebook shows them as a short table.

    Examples:
        >>> results = load_results("runs/quickstart")
        >>> scores = {row.arm: row.score for row in results.rows}
        >>> table = results.to_pandas()
    """
    path = stored.results_file(folder)
    results = LoadedResults.read(path)
    results._source = _Source(path.resolve().parent)
    return results


def _as_html(results: Results, folder: Path) -> str:
    shown = overview(ResultsView.of(results, rollouts=folder / ROLLOUTS))
    ending = [f"The report is {folder / REPORT}"] if (folder / REPORT).exists() else []
    return output(
        paragraph(as_text(shown.caption)),
        _table(shown) if shown.table.rows else "",
        *(paragraph(as_text(note)) for note in shown.notes),
        paragraph(as_text(shown.sentence), "font-weight:bold"),
        *(paragraph(as_text(line), "font-size:.85em") for line in ending),
    )


def _table(shown: Overview) -> str:
    table = shown.table

    def line(tag: str, cells: list[str], style: str = "") -> str:
        figures = "right;white-space:nowrap" if tag == "td" else "right"
        sides = (figures if is_number else "left" for is_number in table.numeric)
        html = (
            f'<{tag} style="text-align:{side};padding:.25em .7em">{as_text(cell)}</{tag}>'
            for side, cell in zip(sides, cells, strict=True)
        )
        return f'<tr style="{style}">{"".join(html)}</tr>'

    lines = []
    for heading, is_policy, cells in zip(shown.headings, shown.is_policy, table.rows, strict=True):
        if heading:
            lines.append(f'<tr><th colspan="{len(cells)}" style="text-align:left">{as_text(heading)}</th></tr>')
        lines.append(line("td", cells, "font-weight:bold" if is_policy else ""))
    head = line("th", table.headings)
    return f'<table style="margin-left:0"><thead>{head}</thead><tbody>{"".join(lines)}</tbody></table>'

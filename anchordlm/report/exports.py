"""A table as Markdown, CSV or LaTeX, in which every cell stays the text that it is."""

import csv
import io
import re
from collections.abc import Callable
from typing import NamedTuple

from anchordlm.report.latex import as_latex
from anchordlm.report.tables import Table

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is no markup
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?(e[+-]?[0-9]+)?")


def as_markdown(table: Table) -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(_MARKDOWN.sub(r"\\\g<0>", cell) for cell in cells) + " |\n"

    rule = "|" + "|".join("--:" if numeric else "---" for numeric in table.numeric) + "|\n"
    return line(table.headings) + rule + "".join(map(line, table.rows))


def as_csv(table: Table) -> str:
    def inert(cell: str) -> str:
        is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(cell)
        return "'" + cell if is_formula else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(inert, row) for row in [table.headings, *table.rows])
    return text.getvalue()


class Format(NamedTuple):
    name: str
    suffix: str
    write: Callable[[Table], str]


FORMATS = [Format("Markdown", "md", as_markdown), Format("CSV", "csv", as_csv), Format("LaTeX", "tex", as_latex)]

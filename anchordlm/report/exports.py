"""A table as Markdown, CSV or LaTeX, in which every cell stays the text that it is."""

import csv
import io
import re
from collections.abc import Callable
from typing import NamedTuple

from anchordlm.report.tables import Table

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is no markup
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?(e[+-]?[0-9]+)?")
_LATEX = str.maketrans(
    {
        **{character: "\\" + character for character in "#$%&_{}"},
        **{character: "{" + character + "}" for character in "[*"},  # which the \\ before a row would read as its own
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "`": r"\textasciigrave{}",
        "…": r"\dots{}",
    }
)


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


def as_latex(table: Table) -> str:
    def line(cells: list[str]) -> str:
        return " & ".join(re.sub("-(?=-)", "-{}", cell.translate(_LATEX)) for cell in cells) + r" \\"

    columns = "".join("r" if numeric else "l" for numeric in table.numeric)
    lines = [r"\toprule", line(table.headings), r"\midrule", *map(line, table.rows), r"\bottomrule"]
    return "\n".join([r"% needs \usepackage{booktabs}", rf"\begin{{tabular}}{{{columns}}}", *lines, "\\end{tabular}\n"])


class Format(NamedTuple):
    name: str
    suffix: str
    write: Callable[[Table], str]


FORMATS = [Format("Markdown", "md", as_markdown), Format("CSV", "csv", as_csv), Format("LaTeX", "tex", as_latex)]

"""Write a table as Markdown, CSV or LaTeX. In no format is a cell's text read as markup or as a formula."""

import csv
import io
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anchordlm.report.tables import Table

_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")  # an underscore inside a word is no markup
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?(e[+-]?[0-9]+)?")
_POWER = re.compile(r"([+-]?[0-9.]+)e([+-][0-9]+)")
_LATEX_ESCAPES = str.maketrans(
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
# Widths of columns are in characters.
_LONGEST_TEXT, _LONGEST_HEADING, _GAP = 28, 16, 2
_NAMES_SHARE = 0.55  # of the width, for the names of a table that must be cut
_LATEX_WIDTH = 80  # an article's text holds this many characters in \scriptsize, with narrow gaps
_ROOMY_LATEX_WIDTH = 72  # and this many in \footnotesize
_LATEX_LINES = 38  # of one tabular, which can't break across pages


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
    """Return tabulars that fit the line: long text is wrapped, a wide or long table is cut, and LaTeX scales the rest.

    A longtable won't do, since it can't be scaled or be set in two columns.
    """
    parts = split_columns(table, _LATEX_WIDTH)
    is_wide = any(sum(width + _GAP for width in part.widths) > _ROOMY_LATEX_WIDTH for part in parts)
    size, gap = ("scriptsize", 0.28) if is_wide else ("footnotesize", 0.5)
    tabulars = [tabular for part in parts for tabular in _tabulars(part)]
    shrink = r"\noindent\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"
    body = "\\par\\medskip\n".join(f"{shrink}{{%\n{tabular}}}%\n" for tabular in tabulars)
    opening = (
        "% needs \\usepackage{booktabs}; with graphicx, a table that is too wide is scaled down\n"
        "\\begingroup\\providecommand{\\resizebox}[3]{#3}"
        f"\\{size}\\setlength{{\\tabcolsep}}{{{gap}em}}\n"
    )
    return f"{opening}{body}\\par\\endgroup\n"


FORMATS = [("Markdown", "md", as_markdown), ("CSV", "csv", as_csv), ("LaTeX", "tex", as_latex)]  # name, suffix, writer


class Part(NamedTuple):
    """Some of a table's columns, with the widths at which their text wraps."""

    table: Table
    widths: list[int]


def split_columns(table: Table, most: int) -> list[Part]:
    """Cut a table into parts that are about `most` characters wide at most. Each part repeats the rows' names."""
    widths = [_column_width(table, column) for column in range(len(table.headings))]
    names = list(range(table.name_columns))

    def width(columns: Sequence[int]) -> int:
        return sum(widths[column] + _GAP for column in columns)

    others = range(len(names), len(widths))
    while width(names) > max(most - width(others), _NAMES_SHARE * most):
        widths[max(names, key=widths.__getitem__)] -= 1
    groups = [names.copy()]
    for column in others:
        if groups[-1] != names and width([*groups[-1], column]) > most:
            groups.append(names.copy())
        groups[-1].append(column)
    return [Part(table.with_columns(group), [widths[column] for column in group]) for group in groups]


def _column_width(table: Table, column: int) -> int:
    cells = max((len(row[column]) for row in table.rows), default=0)
    heading = max(map(len, table.headings[column].split()), default=1)
    return max(cells if table.numeric[column] else min(cells, _LONGEST_TEXT), min(heading, _LONGEST_HEADING))


def _tabulars(part: Part) -> Iterator[str]:
    """Yield a tabular for each page's worth of rows."""
    alignment = "".join("r" if is_numeric else "l" for is_numeric in part.table.numeric)

    def line(cells: Sequence[str], is_heading: bool = False) -> tuple[str, int]:
        """Return a line's LaTeX, and how many lines of text it takes."""
        typeset, height = [], 1
        for cell, width, side in zip(cells, part.widths, alignment, strict=True):
            pieces = [_escaped(piece) for piece in textwrap.wrap(cell, width)]
            if side == "r" and not is_heading:
                typeset.append(_typeset_number(cell))
            elif len(pieces) <= 1:
                typeset.append(_escaped(cell))
            else:
                opening = rf"\begin{{tabular}}[{'b' if is_heading else 't'}]{{@{{}}{side}@{{}}}}"
                typeset.append(opening + r"\\".join(pieces) + r"\end{tabular}")
                height = max(height, len(pieces))
        return " & ".join(typeset) + r" \\", height

    heading, heading_height = line(part.table.headings, is_heading=True)
    pages: list[list[str]] = [[]]
    used = heading_height
    for row, height in map(line, part.table.rows):
        if pages[-1] and used + height > _LATEX_LINES:
            pages.append([])
            used = heading_height
        pages[-1].append(row)
        used += height
    opening = rf"\begin{{tabular}}{{@{{}}{alignment}@{{}}}}"
    for rows in pages:
        yield "\n".join([opening, r"\toprule", heading, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}"])


def _typeset_number(cell: str) -> str:
    def power(match: re.Match[str]) -> str:
        factor = "" if match[1] == "1" else match[1] + r"{\times}"
        return f"${factor}10^{{{int(match[2])}}}$"

    typeset = _POWER.sub(power, cell.replace("*", "{*}").replace("<", "${<}$"))
    typeset = re.sub(r"(?<![{$])-", "$-$", typeset)
    return typeset if "-" in cell else typeset.replace(" to ", "--")


def _escaped(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(_LATEX_ESCAPES))

"""A table as LaTeX that needs only booktabs, and fits the text of an article at 10, 11 or 12 points."""

import math
import re
from collections.abc import Iterator

from anchordlm.report.column_layout import Part, natural_width, parts, text_width
from anchordlm.report.tables import Table

_FOOTNOTE_WIDTH, _SCRIPT_WIDTH = 37.0, 41.8  # of that text, in ems of each size
_WIDEST_GAP = 1.4
_LINES = 42  # of one tabular, which can't break across pages
_FILLED = 0.65  # the least share of a ragged line that is expected to hold text
_POWER = re.compile(r"(<?)([+-]?[0-9.]+)e([+-][0-9]+)")
_ESCAPES = str.maketrans(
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


def as_latex(table: Table) -> str:
    is_small = natural_width(table) <= _FOOTNOTE_WIDTH
    size, room = ("footnotesize", _FOOTNOTE_WIDTH) if is_small else ("scriptsize", _SCRIPT_WIDTH)
    tabulars = [_tabular(part, rows, room) for part in parts(table, room) for rows in _pages(part)]
    body = "\\par\\medskip\n".join(tabulars)
    return f"% needs \\usepackage{{booktabs}}\n\\begingroup\\{size}\n{body}\\par\\endgroup\n"


def _pages(part: Part) -> Iterator[list[list[str]]]:
    page: list[list[str]] = []
    used = heading = _lines(part.table.headings, part.widths)
    for row in part.table.rows:
        lines = _lines(row, part.widths)
        if page and used + lines > _LINES:
            yield page
            page, used = [], heading
        page.append(row)
        used += lines
    yield page


def _lines(cells: list[str], widths: list[float]) -> int:
    shares = (text_width(cell) / width for cell, width in zip(cells, widths, strict=True))
    return max(1 if share <= 1 else math.ceil(share / _FILLED) for share in shares)


def _tabular(part: Part, rows: list[list[str]], room: float) -> str:
    columns = list(zip(part.widths, part.table.numeric, strict=True))
    headings = [
        _text(heading, width, "b", "raggedleft" if is_numeric else "raggedright")
        for heading, (width, is_numeric) in zip(part.table.headings, columns, strict=True)
    ]
    body = [
        [
            _number(cell) if is_numeric else _text(cell, width, "t", "raggedright")
            for cell, (width, is_numeric) in zip(row, columns, strict=True)
        ]
        for row in rows
    ]
    heading, *lines = (" & ".join(cells) + r" \\" for cells in (headings, *body))
    alignment = "".join("r" if is_numeric else "l" for _, is_numeric in columns)
    gap = min((room - sum(part.widths)) / max(len(columns) - 1, 1), _WIDEST_GAP)
    opening = rf"\setlength{{\tabcolsep}}{{{gap / 2:.3f}em}}\noindent\begin{{tabular}}{{@{{}}{alignment}@{{}}}}"
    return "\n".join([opening, r"\toprule", heading, r"\midrule", *lines, r"\bottomrule", "\\end{tabular}%\n"])


def _text(text: str, width: float, baseline: str, ragged: str) -> str:
    if text_width(text) <= width:
        return _escaped(text)
    words = (r"\allowbreak{}".join(map(_escaped, _pieces(word, width))) for word in text.split(" "))
    return rf"\parbox[{baseline}]{{{width + 0.05:.2f}em}}{{\{ragged}\strut {' '.join(words)}\strut}}"


def _pieces(word: str, width: float) -> list[str]:
    """A word that is wider than its column may break after punctuation or, failing that, anywhere."""
    if text_width(word) <= width:
        return [word]
    pieces = re.split(r"(?<=[/_=.,-])(?=.)", word)
    return [bit for piece in pieces for bit in ([piece] if text_width(piece) <= width else piece)]


def _number(cell: str) -> str:
    def power(match: re.Match[str]) -> str:
        factor = "" if match[2] == "1" else match[2] + r"{\times}"
        return f"${'{<}' * len(match[1])}{factor}10^{{{int(match[3])}}}$"

    typeset = _POWER.sub(power, cell.replace("*", "{*}"))
    typeset = re.sub(r"(?<![{$])-", "$-$", typeset)
    return typeset if "-" in cell else typeset.replace(" to ", "--")


def _escaped(text: str) -> str:
    return re.sub("-(?=-)", "-{}", text.translate(_ESCAPES))

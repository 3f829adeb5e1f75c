"""Fit a table to paper: wrap its long text, and cut its columns into parts that each repeat the rows' names."""

import string
from typing import NamedTuple

from anchordlm.report.tables import Table

_GAP = 0.7  # the least between columns; all widths are in ems
_LONGEST_TEXT, _LONGEST_HEADING = 14.0, 8.0
_NAMES_SHARE = 0.55  # of the width, for the names of a table that must be cut
_WIDTHS = {  # in Computer Modern
    character: width
    for width, characters in {
        0.29: "il.,:;!'[]|",
        0.34: " fj",
        0.4: "rst()",
        0.45: "cez_",
        0.5: string.digits + "ago$/*{}?\\^~`",
        0.56: 'bdhknpquvxy"',
        0.79: "ABCDEFGHIJKLNOPQRSTUVXYZw+-<>=&@",
        0.84: "m%#",
    }.items()
    for character in characters
}
_WIDEST = 1.05
_POWER = 1.05  # what typesetting as a power of ten adds to a number such as 1e-9


class Part(NamedTuple):
    table: Table
    widths: list[float]


def text_width(text: str) -> float:
    return sum(_WIDTHS.get(character, _WIDEST) for character in text)


def natural_width(table: Table) -> float:
    return _total(_column_widths(table))


def parts(table: Table, most: float) -> list[Part]:
    """Every column once, but for the names, in parts that are at most `most` wide."""
    widths, names, count = _column_widths(table), table.name_columns, len(table.headings)
    room = max(most - _total(widths[names:]) - _GAP * (names < count), _NAMES_SHARE * most)
    while _total(widths[:names]) > room:
        widths[widths.index(max(widths[:names]))] -= 0.1
    groups = [list(range(names))]
    for column in range(names, count):
        if _total([widths[index] for index in (*groups[-1], column)]) > most + 1e-6 and len(groups[-1]) > names:
            groups.append(list(range(names)))
        groups[-1].append(column)
    return [Part(table.with_columns(group), [widths[index] for index in group]) for group in groups]


def _column_widths(table: Table) -> list[float]:
    widths = []
    for index, (heading, is_numeric) in enumerate(zip(table.headings, table.numeric, strict=True)):
        cells = [row[index] for row in table.rows]
        if is_numeric:
            body = max((text_width(cell) + _POWER * cell.count("e") for cell in cells), default=0)
        else:
            body = min(max(map(text_width, cells), default=0), _LONGEST_TEXT)
        widths.append(max(body, min(max(map(text_width, heading.split()), default=0), _LONGEST_HEADING)))
    return widths


def _total(widths: list[float]) -> float:
    return sum(widths) + _GAP * (len(widths) - 1)

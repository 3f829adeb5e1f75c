"""The spans of a draft that are worth unpinning. They are found from words and brackets, so any language has them."""

import keyword
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Span = tuple[int, int]  # characters

_LEXEME = re.compile(
    r"""(?P<comment>(?<![^\n])[ \t]*[rR]?(?:"{3}(?s:.*?)"{3}|'{3}(?s:.*?)'{3})|\#.*)
    |(?P<string>[rbfRBF]{0,2}(?:"{3}(?s:.*?)"{3}|'{3}(?s:.*?)'{3}|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'))
    |(?P<number>\d[\w.]*)
    |(?P<name>\w+)
    |(?P<comparison>[=!]=|(?<![<>-])[<>]=?(?![<>]))
    |(?P<assignment>[-+*/%&|^<>]*=)
    |(?P<operator>\*\*|//|<<|>>|[-+*/%&|^~])
    |(?P<opening>[(\[{])
    |(?P<closing>[)\]}])
    |(?P<mark>\S)""",
    re.VERBOSE,
)
_PROSE = re.compile(r"(?P<number>\d+)|(?P<name>\w+)|(?P<mark>\S)")
_KINDS_OF_WORDS = {
    **dict.fromkeys(keyword.kwlist, "keyword"),
    **dict.fromkeys(("and", "or", "not"), "logic"),
    **dict.fromkeys(("True", "False", "None"), "constant"),
}
_VALUES = ("string", "number", "name", "constant")
KINDS = (*_VALUES, "function", "keyword", "logic", "comparison", "assignment", "operator", "opening", "closing", "mark")
_MOST_DELETED = 12  # lexemes of one line


class Lexeme(NamedTuple):
    """A word, number, string or sign."""

    kind: str
    text: str
    start: int
    end: int


def lexemes(text: str, is_code: bool = True) -> list[Lexeme]:
    """Split a text into lexemes. In code, a docstring or a comment is one, of the kind `comment`."""
    found = []
    for match in (_LEXEME if is_code else _PROSE).finditer(text):
        kind = str(match.lastgroup)
        if kind == "name":
            kind = _KINDS_OF_WORDS.get(match[0], "function" if text[match.end() : match.end() + 1] == "(" else kind)
        found.append(Lexeme(kind, match[0], *match.span()))
    return found


def operands(line: Sequence[Lexeme]) -> Iterator[tuple[int, int]]:
    """Yield the first and last index of each value in a line, with any calls, subscripts and attributes after it."""
    partners = _partners(line)
    for first, lexeme in enumerate(line):
        before = line[first - 1] if first else None
        is_trailer = before and (before.text == "." or (lexeme.kind == "opening" and _ends_value(before)))
        if is_trailer or not (lexeme.kind in (*_VALUES, "function") or first in partners):
            continue
        last = partners.get(first, first)
        while last + 1 < len(line):
            if last + 1 in partners:
                last = partners[last + 1]
            elif line[last + 1].text == "." and last + 2 < len(line):
                last += 2
            else:
                break
        yield first, last


def deletions(line: Sequence[Lexeme]) -> Iterator[tuple[Span, ...]]:
    """Yield what might be left out of a line: runs of lexemes whose brackets match, and a call around its argument."""
    partners = _partners(line)
    for first, lexeme in enumerate(line):
        depth = 0
        for last in range(first, min(first + _MOST_DELETED, len(line))):
            depth += (line[last].kind == "opening") - (line[last].kind == "closing")
            if depth < 0:
                break
            if not depth and (first or last + 1 < len(line)):
                yield (_with_one_space(line, first, last),)
        if first in partners:
            is_call = first and line[first - 1].kind == "function"
            closing = line[partners[first]]
            yield (line[first - 1].start if is_call else lexeme.start, lexeme.end), (closing.start, closing.end)


def _with_one_space(line: Sequence[Lexeme], first: int, last: int) -> Span:
    """Return the span of some lexemes, with the space on one side of them, so that no double space is left."""
    if last + 1 == len(line) or (first and _ends_value(line[first - 1])):
        return line[first - 1].end, line[last].end
    return line[first].start, line[last + 1].start


def _ends_value(lexeme: Lexeme) -> bool:
    return lexeme.kind in (*_VALUES, "function", "closing")


def _partners(line: Sequence[Lexeme]) -> dict[int, int]:
    """Map the index of each opening bracket to that of its closing one, if that is on the same line."""
    partners, opened = {}, []
    for index, lexeme in enumerate(line):
        if lexeme.kind == "opening":
            opened.append(index)
        elif lexeme.kind == "closing" and opened:
            partners[opened.pop()] = index
    return partners

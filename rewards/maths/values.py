"""Where a value begins and ends in prose: with its sign, fraction, power, function and scale."""

# ruff: noqa: RUF001
import re
from typing import NamedTuple

FUNCTIONS = r"sqrt|cbrt|(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|abs"
FORMULA = (
    r"\$\$(?s:.{1,1000}?)\$\$|\\\[(?s:.{1,1000}?)\\\]|\\\((?s:.{1,1000}?)\\\)|"
    r"(?<!\\)\$(?! )(?:\\\$|[^$\n]){1,1000}?(?<![ \\])\$(?!\d)"
)
FOREIGN_LETTER = r"[^\W\d_A-Za-zͰ-Ͽ]"  # Greek letters are maths
_NUMBER = (
    r"\d+ \d+/\d+|\d{1,3}(?: \d{3})+(?![\d-])(?:[.,]\d+)?|"
    r"(?:\d+(?:(?:[.,':]|\{,\}|\\,|,\\!)\d+)*|\.\d+)(?:[eE][-+]?\d+)?"
)
_COMMAND = r"\\(?!text|mbox|math[rb]|boxed|fbox|q?quad|begin|end|hline|approx)[a-zA-Z]+"
_TUPLE = r"[(\[](?:(?![A-Za-z]{3})[^()\[\]\n,]){1,60}(?:, (?:(?![A-Za-z]{3})[^()\[\]\n,]){1,60}){1,20}[)\]]"
_BEFORE = (
    rf"(?:[-+±√∛({{\[€£¥₹]|\\?\$(?=[-.\d])|(?:{FUNCTIONS})(?:_\{{?\d+\}}?)? ?|"
    rf"(?:floor|ceil|round|int|max|min)(?=\()|{_COMMAND} ?(?=[\d({{\[\\]))"
)
_ATOM = rf"(?:{FORMULA}|{_TUPLE}|{_NUMBER}|{_COMMAND}|(?:pi|[a-z])(?![A-Za-z'])|[A-Z](?= ?[+/^] ?\d)|[π∞])"
_AFTER = rf"(?:[)}}\]°]|\.\.\.(?=\d)| ?\\?%|!(?= ?[-+*/×).=])|(?<=[\d)}}])(?!pi|{FUNCTIONS}|x\d)[A-Za-z]+)"
_MEASURE = r"(?:years?|months?|weeks?|days?|hours?|h|minutes?|min|seconds?|feet|foot|ft|inch(?:es)?|dollars?|cents?)\b"
_OPERATOR = (
    rf" {_MEASURE}(?:,| and)? (?=\d+ {_MEASURE})|, (?=-?\(?\d[-+*/() \d.]{{0,40}}?(?:, | or | and |\.?\n|\. |\.?$))|"
    r" \*\* (?=\d)|\*\*/\*\*|(?<=\d) : (?=\d)| (?:choose|remainder|mod) (?=\d)|"
    r" ?(?:[-+/^×÷·=<>≤≥≠≈±]|[<>!]=|\\(?:times|cdot|div|approx|[gln]eq?)(?![a-z])) ?|"
    r"\*\*(?=[-\d(])| \* |\*|_| x |x(?=\d)|"
    r" (?:or|and|over|out of) (?=[-$.\d\\(]|[a-z] ?=)|(?<=%) of |"
    rf"(?=[({{√∛π]|pi|{FUNCTIONS}|{_COMMAND})| (?=[√∛π]|pi\b|sqrt|{_COMMAND})"
)
_TERM = rf"(?:{_BEFORE}{{0,20}}?{_ATOM}{_AFTER}{{0,20}}+)"
_SCALE = r"(?i:(?:\*\*)?[ -](?:hundred|thousand|myriad|lakh|crore|[mb]illion|trillion|dozen|factorial)s?\b)*"
# A unit's power is no value, and a unit that is written can be compared.
_UNIT = (
    r"(?: (?:[A-Za-z]{1,12}|\\text\{[^{}]{1,20}\})\^\{?[23]\}?| (?:square|cubic) [a-z]+|"
    r"(?:\*\*)? (?:[ckm]?m|k?g|ft|miles?|yards?|"
    r"(?:centi|kilo|milli)?met(?:er|re)s?|feet|inches|hours?|minutes?|seconds?)(?:/[a-z]+)?\b)?"
)
# A denial, or a name that it is joined to, belongs to the value.
_QUALIFIER = r"(?:\b(?:than|(?:not|cannot|[a-z]{2,6}n't)(?: be| equal to)?) |[A-Za-z|][\w|]{0,12} ?[/+^] ?)?"
_VALUE = re.compile(
    rf"(?:(?<![A-Za-z\d.^_\\])|(?<=[A-Za-z]\.)(?=\d)|(?=\\|\$|[(√π]))(?!(?<=[)%])-){_QUALIFIER}{_TERM}(?:(?:{_OPERATOR}){_TERM})*+{_SCALE}{_UNIT}"
)
_HAS_NUMBER = re.compile(r"\d|pi\b|[π∞]|\\infty")
_WORD = re.compile(rf"(?<![\\A-Za-z{{])(?!and\b|(?:{FUNCTIONS})(?![a-z]))[A-Za-z]{{3}}|{FOREIGN_LETTER}")


class Value(NamedTuple):
    text: str
    start: int
    end: int


def find_values(text: str) -> list[Value]:
    """Of respelled text. A formula with no number in it counts only if there is nothing else."""
    values = [_balanced(match) for match in _VALUE.finditer(text)]
    numeric = [value for value in values if _HAS_NUMBER.search(value.text)]
    return numeric or [value for value in values if re.match(FORMULA, value.text)]


def has_words(text: str) -> bool:
    return bool(_WORD.search(text))


def _balanced(match: re.Match[str]) -> Value:
    """Without the brackets of the prose around it, as in "(18 eggs)". An interval may mix round and square ones."""
    text, start = match[0], match.start()
    excess = sum(map(text.count, "([{")) - sum(map(text.count, ")]}"))
    opening, closing = len(text) - len(text.lstrip("([{")), len(text) - len(text.rstrip(")]}"))
    first, last = min(opening, max(excess, 0)), len(text) - min(closing, max(-excess, 0))
    return Value(text[first:last], start + first, start + last)

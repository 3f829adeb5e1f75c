"""Find the values in prose, each with its sign, fraction, power, function and scale, and choose among them."""

# ruff: noqa: RUF001
import re

from anchordlm.rewards.maths.parser import FUNCTIONS, MEASURE, SCALES

FORMULA = (
    r"\$\$(?s:.{1,1000}?)\$\$|\\\[(?s:.{1,1000}?)\\\]|\\\((?s:.{1,1000}?)\\\)|"
    r"(?<!\\)\$(?! )(?:\\\$|[^$\n]){1,1000}?(?<![ \\])\$(?!\d)"
)
_NUMBER = (
    r"\d+ \d+/\d+|\d{1,3}(?: \d{3})+(?![\d-])(?:[.,]\d+)?|"
    r"(?:\d+(?:(?:[.,':]|\{,\}|\\,|,\\!)\d+)*|\.\d+)(?:[eE][-+]?\d+)?"
)
_COMMAND = r"\\(?!text|mbox|math[rb]|boxed|fbox|q?quad|begin|end|hline|approx)[a-zA-Z]+"
_TUPLE = r"[(\[{](?=[^()\[\]{}\n]{1,60}?, )(?:(?![A-Za-z]{3})[^()\[\]{}\n]){3,200}+[)\]}]"
_BEFORE = (
    rf"(?:[-+±√∛({{\[€£¥₹]|\\?\$(?=[-.\d])|(?:{FUNCTIONS})(?:_\{{?\d+\}}?)? ?|"
    rf"(?:floor|ceil|round|int|max|min)(?=\()|{_COMMAND} ?(?=[\d({{\[\\]))"
)
_ATOM = rf"(?:{FORMULA}|{_TUPLE}|{_NUMBER}|{_COMMAND}|(?:pi|[a-z])(?![A-Za-z'])|[A-Z](?= ?[+/^] ?\d)|[π∞])"
_AFTER = rf"(?:[)}}\]°]|\.\.\.(?=\d)| ?\\?%|!(?= ?[-+*/×).=])|(?<=[\d)}}])(?!pi|{FUNCTIONS}|x\d)[A-Za-z]+)"
_OPERATOR = (
    rf" (?:{MEASURE}|h)(?:,| and)? (?=\d+ {MEASURE})|, (?=-?\(?\d[-+*/() \d.]{{0,40}}?(?:[,.] | or | and |\.?\n|\.?$))|"
    r" \*\* (?=\d)|\*\*/\*\*|(?<=\d) : (?=\d)| (?:choose|remainder|mod) (?=\d)|\*\*(?=[-\d(])| \* |\*|_| x |x(?=\d)|"
    r" ?(?:[-+/^×÷·=<>≤≥≠≈±∪]|[<>!]=|\\(?:times|cdot|div|approx|[gln]eq?)(?![a-z])) ?|"
    r" (?:or|and|over|out of) (?=[-$.\d\\(]|[a-z] ?[=<>≤≥])|(?<=%) of |"
    rf"(?=[({{√∛π]|pi|{FUNCTIONS}|{_COMMAND})| (?=[√∛π]|pi\b|sqrt|{_COMMAND})"
)
_TERM = rf"(?:{_BEFORE}{{0,20}}?{_ATOM}{_AFTER}{{0,20}}+)"
_SCALE = rf"(?i:(?:\*\*)?[ -](?:{'|'.join(SCALES)}|factorial)s?\b)*"
# A unit's power is no value, and a unit that is written can be compared.
_UNIT = (
    r"(?: (?:[A-Za-z]{1,12}|\\text\{[^{}]{1,20}\})\^\{?[23]\}?| (?:square|cubic) [a-z]+|"
    rf"(?:\*\*)? (?:(?:{MEASURE}|[mg]\b)(?:/[a-z]+(?:\^\{{?[23]\}}?)?)?|(?i:[ap]\.?m\b)))?"
)
# A denial, or a name that it is joined to, belongs to the value.
_QUALIFIER = r"(?:\b(?:than|(?:not|cannot|[a-z]{2,6}n't)(?: be| equal to)?) |[A-Za-z|][\w|]{0,12} ?[/+^] ?)?"
_START = r"(?:(?<![A-Za-z\d.^_\\])|(?<=[A-Za-z]\.)(?=\d)|(?=\\|\$|[(√π]))(?!(?<=[)%])-)"
_VALUE = re.compile(rf"{_START}{_QUALIFIER}{_TERM}(?:(?:{_OPERATOR}){_TERM})*+{_SCALE}{_UNIT}")
# An option's letter is no article, no part of a formula, and isn't called wrong. Letters in a row are one value.
_LETTER = r"(?:\([a-jA-J]\)|(?<![\w\\'°~+^/(-])(?!(?<!ion )[AI] (?!is|or|and|rather)[a-z])[A-J](?![\w'+^/-]| [+^/=]))"
_LETTERS = rf"{_LETTER}(?:(?:[^A-Za-z]|or|and|maybe|perhaps|option){{1,40}}?{_LETTER})*+"
find_choices = re.compile(rf"(?<!not ){_LETTERS}(?!\W* is (?:not|wrong|inc|too))|^[a-j]$").finditer
find_phrases = re.compile(r"(?m)^\w[^,.!\n]*").finditer
_NUMERAL = re.compile(r"\d+(?:[,./:]\d+)*")
# What comes before a value that is only a remark, and before one that may be, as in "64 tickets in 2 days".
_REMARK = re.compile(r"(?i)(?:\b(?:step|part|equation|question|every|rather|instead of|when) |[a-z] \()$")
_PREPOSITION = re.compile(r"\b(?:in|for|after|at|on|from|over|across|per|among|with|the|all|those|his|her|their) $")


def find_values(text: str) -> list[re.Match[str]]:
    """Find the values in respelled text. A formula with no number in it counts only if there is nothing else."""
    values = list(_VALUE.finditer(text))
    numeric = [value for value in values if re.search(r"\d|pi\b|[π∞]|\\infty", value[0])]
    return numeric or [value for value in values if re.match(FORMULA, value[0])]


def foremost(values: list[re.Match[str]], question: str) -> re.Match[str]:
    """Choose a sentence's answer: a value in bold, or else the last. Remarks and the question's numbers come last."""
    given = _NUMERAL.findall(question.replace(",", ""))

    def rank(value: re.Match[str]) -> tuple[bool, ...]:
        before, after = value.string[: value.start()][-20:], value.string[value.end() :][:2]
        is_remark = _REMARK.search(before) or value[0].startswith("not ")
        is_given = " ".join(_NUMERAL.findall(value[0].replace(",", ""))) in given and not before.endswith(" is ")
        is_circumstance = _PREPOSITION.search(before) and not re.search(r"[\d)] ?=", value[0])
        return "**" in (before[-2:], after), not is_remark, not is_given, not is_circumstance

    return max(reversed(values), key=rank)

"""Read an answer as a value and a unit, and plain numbers exactly."""

import re
from fractions import Fraction
from typing import NamedTuple

from anchordlm.rewards.maths.spelling import respelled
from anchordlm.rewards.maths.values import FOREIGN_LETTER, FUNCTIONS

_POWERS_OF_TEN = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_POWERS_OF_TEN |= {"myriad": 4, "lakh": 5, "crore": 7}
_SCALES = {"dozen": 12} | {name: 10**power for name, power in _POWERS_OF_TEN.items()}
_SAME_UNITS = {
    "%": "percent",
    "cm": "centimet(?:er|re)",
    "degree": "deg",
    "ft": "foot|feet",
    "g": "gram",
    "h": "hour|hr",
    "in": "inch|inche",
    "kg": "kilogram",
    "km": "kilomet(?:er|re)",
    "l": "lit(?:er|re)",
    "lb": "pound",
    "m": "met(?:er|re)",
    "min": "minute",
    "mi": "mile",
    "mm": "millimet(?:er|re)",
    "s": "second|sec",
}
_TIDYING = [
    (r"(?<=[\w)}])\*\*(?=[-\d(])", "^"),
    (r"\\[()\[\]]|\\?\$|[€£¥₹¢]|\*\*|\\displaystyle|\\!", ""),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\(?:mbox|mathrm|textrm|textbf|mathbf)\b", r"\\text"),
    (r"(?<=\d)(?:\{,\}|\\,|\\ |[ '])(?=\d{3}(?![\d/]))", ","),
    (r"(?<!\\)\\[,;: ]|~|\s+", " "),
    (r"^ *\\text\{([^{}]*)\} *$", r"\1"),
    (r" *(?:,? and |\\text\{ *and *\}) *", ", "),
    (r"\\%", "%"),
    (r"(?:\^ ?\{?\\circ\}?|°)(?: ?(?:[CF]|\\text\{ ?[CF]\}))?", " degree"),
    (r"(?<=\d)((?:[ckm]m|[km]g|ml|mph|ft|lbs?|oz|hrs?|min)\b.*)", r" \1"),
    (r"^(\d+)(?:st|nd|rd|th)$", r"\1"),
]
# From a calculator's notation to LaTeX. A group may hold two more levels of brackets.
_GROUP = r"\(((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+)\)"
_TO_LATEX = [
    (r"π|(?<![\\A-Za-z])pi(?![A-Za-z])", r"\\pi "),
    (r"∞", r"\\infty "),
    (r"(?:∛|cbrt) ?", r"\\sqrt[3]"),
    (r"√", r"\\sqrt"),
    (rf"(?<![\\A-Za-z])({FUNCTIONS})(?![A-Za-z])", r"\\\1"),
    *[(rf"(\\sqrt(?:\[3\])?|\^) ?{_GROUP}", r"\1{\2}")] * 3,
    (r"(\\sqrt(?:\[3\])?|\^) ?(-?\d+(?:\.\d+)?)", r"\1{\2}"),
    (r"\\sqrt([a-z])\b", r"\\sqrt{\1}"),
]
_AS_NUMBER = [
    (r"^\(([^(),]*)\)$|^\[([^][,]*)\]$", r"\1\2"),
    (r"^(-?[\d.,]+) \([\d., ]+(?:[-+*/×x][\d., ]+)+\)$", r"\1"),  # noqa: RUF001
    (r"^(-?[\d.,]+) ((?:an?|of) [a-z]{3}[a-z ]*|[kKMGTm][A-Z]|[JNVW])$", r"\1 \\text{\2}"),
    (r"^(\d\d?),(\d\d),(\d{3})$", r"\1\2\3"),  # as India groups digits
    (r"^(-?[\d.,]+) ?[kK]$", r"\1 thousand"),
    (r"^(-?[\d.,]+)(?:/([hdsm])| ?([mghLs]))$", r"\1 \\text{\2\3}"),
    (r"^(-?0|-?\d{4,}|-?\d+(?=,(?:\d\d?|\d{4,})(?!\d)))(?:,|\{,\})(\d+)(?![\d,.])", r"\1.\2"),
    (r"^(-?\d{1,3})[.,](\d{3}),(\d\d?)(?!\d)", r"\1\2.\3"),
]
_LETTERS = rf"(?:[A-Za-z ./,'-]|{FOREIGN_LETTER}|[\u0900-\u0e7f])"  # the range adds the vowel signs of Indic scripts
_UNIT = re.compile(
    rf"(?:(?<=[\d}})])|(?<=pi)|(?<=π))(?: ?\\text\{{(?P<set>(?:{_LETTERS}|%)+)\}}| ?(?P<sign>%)|"
    rf"(?P<words>(?:[-/](?=[a-z]{{3}})| ?(?=[a-z]?{FOREIGN_LETTER})|"
    rf" (?=[A-Za-z][A-Za-z-]{{2}}|(?:[ckm]?[mgl]|[hL]|ft|in|lb|oz|sq|hr)\b)){_LETTERS}+))"
    r"(?:\^\{?(?P<power>[23])\}?)?$"
)
_NOT_UNITS = re.compile(
    r"\b(?:or|pi|plus|minus|squared|cubed|factorial|sqrt|sin|cos|tan|half|third|quarter|(?:than|times) [a-z])(?![a-z-])"
)
_POWERS = {"square": "2", "sq": "2", "cubic": "3"}
_RECURRING = re.compile(r"(?<!\d)(\d*+)\.(\d*+)\\overline\{(\d+)\}")
_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+"
_PLAIN = re.compile(
    rf"(?P<sign>[-+]?) ?(?:(?P<decimal>(?:{_DECIMAL})(?:[eE][-+]?\d{{1,3}})?)|"
    r"(?:(?P<whole>\d+)(?: | ?(?=\\)))?(?:(?P<top>\d+) ?/ ?(?P<bottom>\d+)|"
    r"\\frac ?\{(?P<over>-?\d+)\}\{(?P<under>\d+)\}))"
)


class Quantity(NamedTuple):
    value: str  # LaTeX or plain text
    unit: tuple[str, ...] = ()  # its name, its power, and what it is per
    scale: int = 1  # from a word such as million

    @property
    def number(self) -> Fraction | None:
        """Without the scale. None unless it is a decimal, a fraction or a mixed number."""
        if not (match := _PLAIN.fullmatch(self.value)):
            return None
        if match["decimal"]:
            size = Fraction(match["decimal"].replace(",", ""))
        elif bottom := int(match["bottom"] or match["under"]):
            size = int(match["whole"] or 0) + Fraction(int(match["top"] or match["over"]), bottom)
        else:
            return None
        return -size if match["sign"] == "-" else size

    @property
    def is_fraction(self) -> bool:
        return "/" in self.value or "\\frac" in self.value


def read_quantity(answer: str, is_number: bool = False) -> Quantity:
    """Where a plain number is expected, `5m` has a unit and no variable, and `3,5` is a decimal and no list."""
    answer = _rewritten(respelled(answer), _TIDYING).strip().removesuffix(".").strip()
    answer = _RECURRING.sub(_as_fraction, _rewritten(answer, _AS_NUMBER) if is_number else answer)
    match = _UNIT.search(answer)
    written = (match["set"] or match["sign"] or match["words"]).lower().replace("per cent", "%") if match else ""
    words = re.findall(r"[^\W\d]+|%", written.replace("/", " per "))
    if not match or not words or _NOT_UNITS.search(written):
        return Quantity(_rewritten(answer, _TO_LATEX).strip())
    scale = 1
    while words and words[0].removesuffix("s") in _SCALES:
        scale *= _SCALES[words.pop(0).removesuffix("s")]
    power = match["power"] or next((_POWERS[word] for word in words if word in _POWERS), "")
    names = [_short(word) for word in words if word not in _POWERS and word.isascii()]  # we can't translate units
    per = names[names.index("per") + 1 :][:1] if "per" in names else []
    value = _rewritten(answer[: match.start()], _TO_LATEX).strip()
    return Quantity(value, (names[0], power, *per) if names else (), scale)


def _rewritten(text: str, rules: list[tuple[str, str]]) -> str:
    for pattern, replacement in rules:
        text = re.sub(pattern, replacement, text)
    return text


def _short(unit: str) -> str:
    unit = unit.removesuffix("s") if len(unit) > 2 else unit
    return next((short for short, others in _SAME_UNITS.items() if re.fullmatch(others, unit)), unit)


def _as_fraction(match: re.Match[str]) -> str:
    whole, fixed, repeating = match.groups()
    value = Fraction(f"{whole or 0}.{fixed}0") + Fraction(int(repeating), (10 ** len(repeating) - 1) * 10 ** len(fixed))
    return f"\\frac{{{value.numerator}}}{{{value.denominator}}}"

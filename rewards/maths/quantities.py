"""Read an answer as a value and a unit, and plain numbers exactly."""

import re
from fractions import Fraction
from typing import NamedTuple

_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SAME_UNITS = {
    "%": "percent|per cent",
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
    "mm": "millimet(?:er|re)",
    "s": "second|sec",
}
_TIDYING = [
    (r"[−–]", "-"),  # noqa: RUF001
    (r"\\[()\[\]]|\\?\$|[€£]|\*\*(?!\d)|^\*\*|\\displaystyle|\\!", ""),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\(?:mbox|mathrm|textrm|textbf|mathbf)\b", r"\\text"),
    (r"(?<=\d)(?:\{,\}|\\,|\\ |[\u00a0\u2009\u202f])(?=\d{3}(?!\d))", ","),
    (r"(?<!\\)\\[,;: ]|~|\s+", " "),
    (r"^ *\\text\{([^{}]*)\} *$", r"\1"),
    (r" *(?:,? and |\\text\{ *and *\}) *", ", "),
    (r"\\%", "%"),
    (r"\^ ?\{?\\circ\}?|°", " degree"),
]
_UNIT = re.compile(
    r"(?:(?<=[\d})])|(?<=pi)) ?(?:\\text\{ ?(?P<set>[A-Za-z%][A-Za-z ./]*)\}|(?P<sign>%)|"
    r" (?P<words>(?:[A-Za-z]{2,}|[mghlL]\b)[A-Za-z ./']*))(?:\^\{?[23]\}?|[²³])?$"
)
_NOT_UNITS = {"or", "not", "no", "pi", "plus", "minus", "squared", "cubed", "factorial", "sqrt", "sin", "cos", "tan"}
_DECIMAL = r"(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d*)?|\.\d+"
_PLAIN = re.compile(
    rf"(?P<sign>[-+]?) ?(?:(?P<decimal>(?:{_DECIMAL})(?:[eE][-+]?\d{{1,3}})?)|"
    r"(?:(?P<whole>\d+)(?: | ?(?=\\)))?(?:(?P<top>\d+) ?/ ?(?P<bottom>\d+)|"
    r"\\frac ?\{(?P<over>-?\d+)\}\{(?P<under>\d+)\}))"
)


class Quantity(NamedTuple):
    value: str  # LaTeX or plain text
    unit: str = ""
    scale: str = ""  # a word such as million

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
    def multiplier(self) -> int:
        return _SCALES.get(self.scale, 1)

    @property
    def is_fraction(self) -> bool:
        return "/" in self.value or "\\frac" in self.value


def read_quantity(answer: str) -> Quantity:
    for pattern, replacement in _TIDYING:
        answer = re.sub(pattern, replacement, answer)
    answer = answer.strip().removesuffix(".").strip()
    match = _UNIT.search(answer)
    words = re.findall(r"[a-z%]+", (match["set"] or match["sign"] or match["words"]).lower()) if match else []
    if not match or _NOT_UNITS & set(words):
        return Quantity(answer)
    scale = words.pop(0) if words[0] in _SCALES else ""
    unit = next((word for word in words if word not in ("square", "sq", "cubic")), "")
    unit = unit.removesuffix("s") if len(unit) > 2 else unit
    unit = next((short for short, others in _SAME_UNITS.items() if re.fullmatch(others, unit)), unit)
    return Quantity(answer[: match.start()].strip(), unit, scale)

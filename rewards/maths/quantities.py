"""Read an answer as a value and a unit, and plain numbers exactly."""

import re
from fractions import Fraction
from typing import NamedTuple

_SCALES = {"dozen": 12, "hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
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
    (r"²", "^2"),
    (r"³", "^3"),
    (r"√ ?(\d+|[a-z])", r"\\sqrt{\1}"),
    (r"π", r"\\pi "),
    (r"\^ ?\{?\\circ\}?|°", " degree"),
]
_UNIT = re.compile(
    r"(?:(?<=[\d})])|(?<=pi))(?: ?\\text\{(?P<set>[A-Za-z% ./,'-]+)\}| ?(?P<sign>%)|"
    r"(?P<words>(?:/(?=[a-z]{3})| (?=[A-Za-z][A-Za-z-]{2}|(?:[ckm]?[mgl]|[hL]|ft|in|lb|oz|sq|hr)\b))[A-Za-z ./'-]+))"
    r"(?:\^\{?(?P<power>[23])\}?)?$"
)
_NOT_UNITS = set(
    "or not no pi plus minus squared cubed factorial sqrt sin cos tan half third quarter more less".split()  # noqa: SIM905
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
    answer = _RECURRING.sub(_as_fraction, answer.strip().removesuffix(".").strip())
    match = _UNIT.search(answer)
    written = (match["set"] or match["sign"] or match["words"]).lower().replace("per cent", "%") if match else ""
    words = re.findall(r"[a-z%]+", written.replace("/", " per "))
    if not match or not words or _NOT_UNITS & set(words):
        return Quantity(answer)
    scale = words.pop(0).removesuffix("s") if words[0].removesuffix("s") in _SCALES else ""
    power = match["power"] or next((_POWERS[word] for word in words if word in _POWERS), "")
    names = [_short(word) for word in words if word not in _POWERS]
    per = names[names.index("per") + 1 :][:1] if "per" in names else []
    return Quantity(answer[: match.start()].strip(), (names[0], power, *per) if names else (), scale)


def _short(unit: str) -> str:
    unit = unit.removesuffix("s") if len(unit) > 2 else unit
    return next((short for short, others in _SAME_UNITS.items() if re.fullmatch(others, unit)), unit)


def _as_fraction(match: re.Match[str]) -> str:
    whole, fixed, repeating = match.groups()
    value = Fraction(f"{whole or 0}.{fixed}0") + Fraction(int(repeating), (10 ** len(repeating) - 1) * 10 ** len(fixed))
    return f"\\frac{{{value.numerator}}}{{{value.denominator}}}"

"""When a result is as good as the expected one."""

import cmath
import re
from decimal import Decimal
from typing import Any

_RELATIVE = 1e-7
_NUMBER = re.compile(r"[-+]?(\d{1,400}\.?\d{0,400}|\.\d{1,400})([eE][-+]?\d{1,3})?")


def close(result: Any, expected: Any, tolerance: float) -> bool:
    """Equal, except that each expected float, however deep, may be missed by `tolerance` or one part in ten million."""
    if result == expected:
        return True
    if isinstance(expected, float | complex) or (type(expected) is int and type(result) is float):
        if not isinstance(result, int | float | complex):
            return False
        if cmath.isnan(expected):
            return cmath.isnan(result)
        return cmath.isclose(result, expected, rel_tol=0 if type(expected) is int else _RELATIVE, abs_tol=tolerance)
    if isinstance(expected, dict):
        same_keys = isinstance(result, dict) and result.keys() == expected.keys()
        return same_keys and all(close(result[key], value, tolerance) for key, value in expected.items())
    if isinstance(expected, list | tuple) and type(result) is type(expected) and len(result) == len(expected):
        return all(close(part, wanted, tolerance) for part, wanted in zip(result, expected, strict=True))
    return False


def same_output(printed: str, expected: str, tolerance: float) -> bool:
    """Line by line and word by word, with neither side cut short. Spacing and blank lines at the ends are free."""
    ours, theirs = (text.strip().split("\n") for text in (printed, expected))
    return len(ours) == len(theirs) and all(
        line == wanted or _same_words(line.split(), wanted.split(), Decimal(tolerance))
        for line, wanted in zip(ours, theirs, strict=True)
    )


def _same_words(words: list[str], expected: list[str], tolerance: Decimal) -> bool:
    def same(word: str, wanted: str) -> bool:
        if "." not in word + wanted or not (_NUMBER.fullmatch(word) and _NUMBER.fullmatch(wanted)):
            return word == wanted
        # Contests allow an absolute or a relative error. A whole number gets only the first.
        scale = max(Decimal(1), abs(Decimal(wanted))) if "." in wanted else Decimal(1)
        return abs(Decimal(word) - Decimal(wanted)) <= tolerance * scale

    return len(words) == len(expected) and all(map(same, words, expected))

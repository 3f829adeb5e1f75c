"""Text and numbers as the report shows them."""

import math
import re
from collections.abc import Iterable

from anchordlm.utils.text import visible

ALPHA = 0.05  # a difference is significant if its corrected p-value is below this
MEASURES = {
    "BLEU": "of the answer with the described function",
    "nearest": "no other needle is as near by BLEU; a pass also needs the BLEU that its heading gives",
    "edit similarity": "of the first line of code with the true one",
}
_NAME = 32  # characters
_PATH = re.compile(r"[\w./~-]+")


def one_line(text: str) -> str:
    return visible(text).replace("\n", "\\n").replace("\t", "\\t")


def clip(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def short_names(names: Iterable[str]) -> dict[str, str]:
    """The end of each path or hub id. Names that would then be alike stay whole."""

    def shorten(name: str) -> str:
        parts = name.rstrip("/").split("/")
        if len(name) <= _NAME and not _PATH.fullmatch(name):
            return name
        return clip("/".join(parts[-2:]) if parts[-1] in ("backbone", "policy", "warm_start") else parts[-1], _NAME)

    short = {name: shorten(name) for name in names}
    taken = list(short.values())
    return {name: each if taken.count(each) == 1 else name for name, each in short.items()}


def number(value: float | None, form: str = ".3g") -> str:
    return "" if value is None else format(value, form)


def points(rate: float | None, form: str = ".1f") -> str:
    """A fraction as a percentage, without the sign that would stop a spreadsheet from reading it as a number."""
    return "" if rate is None or math.isnan(rate) else format(100 * rate, form)


def reward_text(value: float | None, sign: str = "") -> str:
    """Three decimals, or three digits where a reward is so small that those would hide it."""
    if value is None or math.isnan(value):
        return ""
    value = round(value, 12) + 0.0  # a difference of equal means may be a rounding error
    return format(value, sign + (".3g" if 0 < abs(value) < 0.001 else ".3f"))


def span(interval: tuple[float, float] | None) -> str:
    return " to ".join(map(points, interval or ()))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def p_text(p: float | None) -> str:
    return f"p = {p:.2g}" if p and p >= 0.001 else "p < 0.001"


def significance(p_adjusted: float | None) -> str:
    """A sentence on what the corrected test of a difference found."""
    if p_adjusted is None:
        return "The difference was not tested."
    verdict = "significant" if p_adjusted < ALPHA else "not significant"
    return f"The difference is {verdict} after correction ({p_text(p_adjusted)})."

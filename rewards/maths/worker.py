"""A process that compares two formulas with math-verify. A timer kills it if one takes too long."""

import logging
import os
import re
import signal
import sys
from dataclasses import replace
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify
from sympy.parsing import sympy_parser

from anchordlm.rewards.sandbox.confinement import limit_memory
from anchordlm.rewards.sandbox.jobs import Status
from anchordlm.rewards.sandbox.wire import Channel, dumps, loads

_MEMORY_MB = 4096
# Units were dealt with already. The library would drop any words after a number, even "and a half".
_READER = LatexExtractionConfig(normalization_config=replace(LatexExtractionConfig().normalization_config, units=False))
_evaluate = sympy_parser.parse_expr


def compare(gold: str, given: str, rounding: float) -> bool:
    # Only the LaTeX reader is used. The library's other one passes text to eval.
    wanted, stated = (
        parse(f"\\boxed{{{text}}}".replace("%", "\\%"), [_READER], parsing_timeout=None) for text in (gold, given)
    )
    if not verify(wanted, stated, timeout_seconds=None):
        return False
    return all(_near(*pair, rounding) for pair in zip(_parts(wanted[0]), _parts(stated[0]), strict=False))


def _parts(value: Any) -> list[Any]:
    return list(value) if isinstance(value, sympy.Tuple | sympy.MatrixBase) else [value]


def _near(wanted: Any, stated: Any, rounding: float) -> bool:
    """math-verify rounds to six decimal places, which makes all tiny numbers equal."""
    if not all(isinstance(value, sympy.Expr) and value.is_number and value.is_finite for value in (wanted, stated)):
        return True
    first, second = (value.doit().evalf(30) for value in (wanted, stated))
    return not first or bool(abs(first - second) <= rounding * abs(first))


def _numerals_only(text: str, *args: Any, **kwargs: Any) -> Any:
    """SymPy evaluates any string that it is handed in place of a formula. Let it do so for numerals alone."""
    if text.isidentifier():  # SymPy passes some names of its own
        return sympy.Symbol(text)
    if not re.fullmatch(r"[-+]?[\d.]+(?:[eE][-+]?\d+)?", text):
        raise sympy.SympifyError(text)
    return _evaluate(text, *args, **kwargs)


def main() -> None:
    trainer = Channel(0, os.dup(1))
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: PTH123, SIM115
    logging.disable()
    compare("x^2 + 2x + 1", "(x + \\sqrt{1})^2", 0)  # loads the parser and the simplifier, off any answer's clock
    sympy_parser.parse_expr = _numerals_only
    limit_memory(_MEMORY_MB)
    while True:
        try:
            gold, given, rounding, cpu_seconds = loads(trainer.receive())
        except EOFError:
            return
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            status = Status.PASSED if compare(gold, given, rounding) else Status.WRONG_ANSWER
        except MemoryError:
            status = Status.OUT_OF_MEMORY
        except (ArithmeticError, RecursionError, TypeError, ValueError):  # a formula with no value
            status = Status.WRONG_ANSWER
        signal.setitimer(signal.ITIMER_PROF, 0)
        trainer.send(dumps(status.value))

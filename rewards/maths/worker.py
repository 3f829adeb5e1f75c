"""A process that compares answers with math-verify and SymPy. A timer kills it if a comparison takes too long."""

import os
import re
import signal
import sys
from fractions import Fraction
from typing import Any

import sympy
from math_verify import verify
from math_verify.parser import NormalizationConfig, normalize_latex, parse_latex_cached
from sympy.parsing import sympy_parser

from anchordlm.rewards.maths.checking import ROUNDING, Comparison, same_number
from anchordlm.rewards.maths.parser import Answer
from anchordlm.rewards.sandbox.confinement import limit_memory
from anchordlm.rewards.sandbox.protocol import Channel, Status, dumps, loads

_MEMORY_MB = 4096
_REPAIRS = NormalizationConfig(malformed_operators=True)  # units were dealt with already
_evaluate = sympy_parser.parse_expr


class SymbolicComparison(Comparison):
    def symbolic(self, gold: Answer, given: Answer) -> bool:
        wanted, stated = _to_sympy(gold), _to_sympy(given)
        if gold.kind in ("interval", "pair"):
            return bool(wanted.evalf(20) == stated.evalf(20))
        if wanted.is_Rational and stated.is_Rational:
            return same_number(Fraction(wanted), Fraction(stated))
        if stated.is_number and wanted.is_number and wanted.is_finite:  # math-verify takes all tiny numbers for equal
            tolerance = ROUNDING if "." in gold.text + given.text else 1e-99
            return bool(abs((stated - wanted).evalf(30)) <= tolerance * abs(wanted.evalf(30)))
        return bool(verify(wanted, stated, timeout_seconds=None))


def _to_sympy(answer: Answer) -> Any:
    """Parse LaTeX, with decimals as fractions and intervals as sets.

    This avoids math-verify's other parser, which passes text to `eval`.
    """
    if answer.kind == "interval" and {"or", "and", "", r"\cup"} & set(answer.signs):
        parts = [_to_sympy(part._replace(kind="interval")) for part in answer.parts]
        common = sympy.Intersection(*parts)
        is_list = common.is_empty and not re.search(r"(?:[<>]|\\[lg]e).* and ", answer.text)  # as in x < 1, x > 3
        return sympy.Union(*parts) if {"or", r"\cup"} & set(answer.signs) or is_list else common
    formula = parse_latex_cached(normalize_latex(answer.text.replace("°", r"^\circ"), _REPAIRS))
    exact = {decimal: sympy.Rational(str(decimal)) for decimal in formula.atoms(sympy.Float)}
    exact |= {symbol: sympy.I for symbol in formula.free_symbols if symbol.name == "i"}
    formula = formula.xreplace(exact) if answer.kind == "relation" else formula.xreplace(exact).doit()
    return formula.as_set() if answer.kind == "interval" and not isinstance(formula, sympy.Set) else formula


def _numerals_only(text: str, *args: Any, **kwargs: Any) -> Any:
    """Stand in for SymPy's `parse_expr`, which evaluates any string that it is given, and accept only numerals."""
    if text.isidentifier():  # SymPy passes some names of its own
        return sympy.Symbol(text)
    if not re.fullmatch(r"[-+]?[\d.]+(?:[eE][-+]?\d+)?", text):
        raise sympy.SympifyError(text)
    return _evaluate(text, *args, **kwargs)


def main() -> None:
    main_process = Channel(0, os.dup(1))
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: PTH123, SIM115
    SymbolicComparison("").status("x^2 + 2x + 1", "(x + \\sqrt{1})^2")  # loads SymPy's parts, off any answer's clock
    sympy_parser.parse_expr = _numerals_only
    limit_memory(_MEMORY_MB)
    while True:
        question, gold, stated, cpu_seconds = loads(main_process.receive())  # its EOFError ends this process
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            status = SymbolicComparison(question).status(gold, stated)
        except MemoryError:
            status = Status.OUT_OF_MEMORY
        except Exception:  # the parser raises no narrower class
            status = Status.WRONG_ANSWER
        signal.setitimer(signal.ITIMER_PROF, 0)
        main_process.send(dumps(status.value))

"""Whether a reply's final answer is the task's. Plain numbers are compared here, and all else by math-verify."""

import re
import signal
import sys
from fractions import Fraction

from anchordlm import Task
from anchordlm.core.chat import as_text
from anchordlm.rewards.maths.extract_answer import final_answer, last_stated, sole_value
from anchordlm.rewards.maths.quantities import Quantity, read_quantity
from anchordlm.rewards.sandbox.jobs import Status, Verdict
from anchordlm.rewards.sandbox.pool import Pool, Worker, WorkerDied

ROUNDING = 5e-6  # the relative error of a decimal with six significant digits
_TRIES = 3
_UNWORKED = re.compile(r"[\d})!] ?(?:[-+*/×÷·]|\\times|\\cdot|\\div|x ) ?(?!10\^)[-\d(\\]")  # noqa: RUF001
_NUMERAL = re.compile(r"([\dA-Z]+)_\{?(\d+)\}?")  # in another base
_NOT_ALGEBRA = re.compile(r"[A-Za-z ]{3,}|[Nn]o|[A-Z]{2}|\d\d?:\d\d")  # it would multiply letters, and divide a time
_BOOT = """\
import sys
sys.path[:] = sys.argv[1:]
from anchordlm.rewards.maths.worker import main
main()  # anchordlm maths
"""
_WORKERS = Pool(lambda: Worker([sys.executable, "-P", "-B", "-c", _BOOT, *filter(None, sys.path)]))


def check_answer(task: Task, text: str) -> Verdict:
    """Safe from any thread."""
    gold = str(task.answer)
    wanted = read_quantity(final_answer(gold) or gold if "\\boxed" in gold else gold)
    if (last := last_stated(text, in_words=not re.search(r"[\d\\]", wanted.value))) is None:
        return Verdict(Status.WRONG_ANSWER, "no final answer was found")
    status = _compare(task, wanted, stated := last.answer)
    if status is Status.WRONG_ANSWER and (exact := _unrounded(stated)):
        status = _compare(task, wanted, exact)
    if status is Status.PASSED:
        return Verdict(status, share=1.0)
    return Verdict(status, f"expected {gold:.100}, got {stated:.100}")


def _compare(task: Task, gold: Quantity, stated: str) -> Status:
    wanted = gold.number
    given = read_quantity(stated) if wanted is None else read_quantity(_result(stated), is_number=True)
    if any(ours != theirs for ours, theirs in zip(gold.unit, given.unit, strict=False)):
        return Status.WRONG_ANSWER
    if wanted is not None and (number := given.number) is not None:
        asked_in = re.search(r"\b(?:in|many) (thousand|million|billion)s?\b", as_text(task.prompt).lower())
        scales = {
            given.scale,
            1 if asked_in and read_quantity(f"1 {asked_in[1]}").scale == given.scale else given.scale,
        }
        unworked = wanted.denominator == 1 and given.is_fraction and not gold.is_fraction
        right = not unworked and any(_same_number(wanted * gold.scale, number * scale) for scale in scales)
        return Status.PASSED if right else Status.WRONG_ANSWER
    if gold.scale != given.scale or (wanted is not None and _UNWORKED.search(given.value)):
        return Status.WRONG_ANSWER
    words = [re.sub(r"^\((\w)\)$", r"\1", answer.value).casefold() for answer in (gold, given)]
    if gold.value == given.value or (words[0] == words[1] and words[0].replace(" ", "").isalpha()):
        return Status.PASSED
    if numeral := _NUMERAL.fullmatch(gold.value):
        theirs = _NUMERAL.fullmatch(given.value)
        right = theirs.groups() == numeral.groups() if theirs else given.value == numeral[1]
        return Status.PASSED if right else Status.WRONG_ANSWER
    if _NOT_ALGEBRA.fullmatch(gold.value):
        return Status.WRONG_ANSWER
    formula = (
        f"\\frac{{{wanted.numerator}}}{{{wanted.denominator}}}" if wanted and "e" in gold.value.lower() else gold.value
    )
    is_list = wanted is None and ", " in formula
    return _ask(formula, given.value.replace(",", ", ") if is_list else given.value, task)


def _result(stated: str) -> str:
    """Each of "x = 7", "3 + 4 = 7" and "She has 7" states 7. "x = 5, y = 7" and "x >= 7" don't."""
    *sides, last = re.split(r"=|≈|\\approx", stated)
    is_equation = sides and not re.search(
        r",(?!\d{3})|[;<>]|!=|\b(?:or|and)\b", re.sub(r"\\text\{[^{}]*\}|\\,", "", "=".join([*sides, ""]))
    )
    return sole_value(last.strip() if is_equation and last.strip() else stated)


def _unrounded(stated: str) -> str | None:
    """The 1/3 of "1/3 ≈ 0.33"."""
    sides = [_result(side) for side in re.split(r"≈|\\approx", stated)]
    numbers = [read_quantity(side).number for side in sides]
    if len(sides) == 2 and numbers[0] and numbers[1] and abs(numbers[1] / numbers[0] - 1) < 0.05:
        return sides[0] if read_quantity(sides[0]).is_fraction else None
    return None


def _same_number(wanted: Fraction, given: Fraction) -> bool:
    """Exactly, unless one of them has no end as a decimal and the other has."""
    endless = [pow(10, fraction.denominator.bit_length(), fraction.denominator) != 0 for fraction in (wanted, given)]
    return abs(wanted - given) <= abs(wanted) * Fraction(ROUNDING if endless[0] != endless[1] else 0)


def _ask(gold: str, given: str, task: Task) -> Status:
    for _ in range(_TRIES):
        try:
            return Status(_WORKERS.ask((gold, given, ROUNDING, task.cpu_seconds)))
        except WorkerDied as death:
            if death.code == -signal.SIGPROF:
                return Status.TIMEOUT
        except OSError:
            continue
    return Status.GRADER_FAULT

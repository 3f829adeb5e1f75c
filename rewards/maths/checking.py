"""Compare a reply's final answer with the gold one, by the rule for the gold answer's type."""

import re
import signal
import sys
from collections.abc import Callable, Iterable
from fractions import Fraction
from typing import NamedTuple

from anchordlm.core.chat import as_text
from anchordlm.core.task import Task
from anchordlm.rewards.maths.extraction import (
    EVASION,
    AnswerSearch,
    final_answer,
    find_choices,
    find_phrases,
    find_values,
    last_stated_answer,
)
from anchordlm.rewards.maths.parser import (
    NAME,
    VARIABLE,
    Answer,
    apply_rules,
    parse,
    plain_latex,
    read_number,
    read_quantity,
)
from anchordlm.rewards.sandbox.pool import Pool, Worker, WorkerDied
from anchordlm.rewards.sandbox.protocol import Status, Verdict

ROUNDING = 5e-6  # the relative error of a decimal with six significant digits
_TRIES = 3
_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from anchordlm.rewards.maths.worker import main; main()"
_WORKERS = Pool(lambda: Worker([sys.executable, "-P", "-B", "-c", _BOOT, *filter(None, sys.path)]))
_CHOICE = re.compile(r"\(?[A-J]\)?(?:(?:, ?| and )\(?[A-J]\)?)*|\([a-e]\)|\(?[A-J][).] .+")
_LABEL = re.compile(r"^\(?[A-J][).:] (?=[^-+=]|-\d)")  # the (B) of "(B) 14"
_THOUSANDS = re.compile(r"(?<![\d,.(\[])(?<!\\\{)[1-9]\d{0,2}(?:(?:,\d\d)*,\d{3}|(?:,\d{3})+)(?![\d)\]]|,\d|\\\})")
_CLOCK = re.compile(r"(\d\d?)(?=:| [ap]m)(?::([0-5]\d))?(?::([0-5]\d))?(?: ([ap])m)?")
_UNWORKED = re.compile(r"[\d})!] ?(?:[-+*/÷·]|\\times|\\cdot|\\div|x ) ?(?!10\^)[-\d(\\]")
_NUMBER_RULES = [  # how a reply is read where the gold answer is a plain number
    (rf"(?i)^(?!\D*(?:{EVASION}|\bor\b))(?:[a-z]{{2}}|[^ -~])(?:[^\W\d]|[ :.,])*[ :](?=\W?\d|\\frac)", ""),  # It is 18
    (r"^(-?[\d.]+) \([\d. ]+(?:(?:[-+*/x]|\\times)[\d. ]+)+\)$", r"\1"),  # 18 (9 x 2)
    (r"^(-?[\d.]+)(?: ?k|K)$", r"\1 thousand"),
    (r"^-?[\d.]+(?=/ ?[hdsm]$|[mghLs]$|k[A-Z]$)|10\^\{-?\d+\}(?= [A-Z]$)", r"\g<0>~"),  # letters that are units
    (r"^(-?\d+)(?:\.(\d{3}))?,(\d+)(?![\d,.])", r"\1\2.\3"),  # a decimal comma
]
_ASKS_FOR_TUPLE = {  # what in a question makes a tuple of a gold answer of these types
    "pair": r"(?is)^(?!.*(?:interval|inequal|range|domain)).*(?:point|pair|coordinates|vertex|cent[er]{2}|\(\w, ?\w\))",
    "list": r"(?i)creasing order|scending order|in order(?! to| for)|\b\w+st to \w+st\b",
}
# For each type of gold answer, the other types whose parts may match its own.
_COMPATIBLE_KINDS = {"quantity": ["list", "set"], "list": ["set"], "set": ["list"], "tuple": ["list", "tuple", "pair"]}


def check_answer(task: Task, text: str) -> Verdict:
    """Grade a reply to a task that has an `answer`. Any thread may call this."""
    gold, question = str(task.answer), as_text(task.prompt)
    boxed = final_answer(gold) if "\\boxed" in gold else None
    latex = plain_latex(boxed or gold)
    stated = last_stated_answer(text, AnswerSearch(_finder_for(latex), question))
    if stated is None:
        return Verdict(Status.WRONG_ANSWER, "no final answer was found")
    try:
        status = Comparison(question).status(latex, plain_latex(stated.answer))
    except _NeedsSympy:
        status = _ask((question, latex, plain_latex(stated.answer), task.cpu_seconds))
    if status is Status.PASSED:
        return Verdict(status, share=1.0)
    return Verdict(status, f"expected {gold:.100}, got {stated.answer:.100}")


def _finder_for(gold: str) -> Callable[[str], Iterable[re.Match[str]]]:
    """Return the function that finds answers of the gold one's type in prose."""
    if _CHOICE.fullmatch(gold) and not _LABEL.match(gold):
        return find_choices
    return find_phrases if parse(gold).kind == "text" or gold == r"\{\}" else find_values


def _ask(job: tuple[str, str, str, float]) -> Status:
    """Have a worker process compare two answers. The job is the question, both answers and the CPU limit."""
    for _ in range(_TRIES):
        try:
            return Status(_WORKERS.ask(job))
        except (WorkerDied, OSError) as failure:
            if isinstance(failure, WorkerDied) and failure.code == -signal.SIGPROF:
                return Status.TIMEOUT
    return Status.GRADER_FAULT


class _NeedsSympy(Exception):
    """The comparison can't be decided without SymPy, which may never return and so runs only in a worker process."""


class Comparison(NamedTuple):
    """Compares a stated answer with the gold one."""

    question: str  # it settles what the notation leaves open

    def symbolic(self, gold: Answer, given: Answer) -> bool:
        """Compare two formulas. The worker process overrides this."""
        raise _NeedsSympy

    def status(self, gold: str, stated: str) -> Status:
        """Compare two answers, each as `plain_latex` returns it."""
        if _CHOICE.fullmatch(gold) and (chosen := _chosen_letters(stated)):
            is_right = chosen == _chosen_letters(gold) and (len(chosen) == 1 or " or " not in stated)
            return Status.PASSED if is_right else Status.WRONG_ANSWER
        to = ":" if ":" in gold or re.search(r"\bratio|odds", self.question) else " to "  # or else it makes a range
        gold, stated = (re.sub(r"(?<=\d)[~ ]+to (?=\d)", to, _LABEL.sub("", each)) for each in (gold, stated))
        wanted, given = (parse(_THOUSANDS.sub(lambda run: run[0].replace(",", ""), each)) for each in (gold, stated))
        readings = {given, parse(stated)} if wanted.parts else {given}  # 100,200 may be a list
        return Status.PASSED if any(self._same(wanted, each) for each in readings) else Status.WRONG_ANSWER

    def _same(self, gold: Answer, given: Answer) -> bool:
        if gold.text == given.text:
            return True
        if "relation" in (gold.kind, given.kind):
            return self._same_relation(gold, given) if gold.kind == "relation" else self._same_result(gold, given)
        kind = self._kind(gold, given)
        items = list(given.parts) if given.kind in (gold.kind, *_COMPATIBLE_KINDS.get(kind, [])) else [given]
        match kind:
            case "time":
                return _same_time(gold.text, given.text)
            case "text":
                return len({re.sub(r"^(?:an?|the) ", "", answer.text.casefold()) for answer in (gold, given)}) == 1
            case "quantity":  # 3,5 is one number, and "0.5 or 1/2" is one in two forms
                forms = (self._same_quantity(gold, item) for item in items)
                return self._same_quantity(gold, given) or (bool(given.parts) and all(forms))
            case "interval" | "pair":
                unknowns = set(VARIABLE.findall(f"{gold.text}, {given.text}"))
                return given.kind in ("interval", "pair") and len(unknowns) < 2 and self.symbolic(gold, given)
            case "tuple" | "ratio":
                is_whole = len(items) == len(gold.parts) and "or" not in given.signs
                return is_whole and all(map(self._same, gold.parts, items))
        return self._same_in_any_order(gold.parts, items)

    def _same_in_any_order(self, parts: tuple[Answer, ...], items: list[Answer]) -> bool:
        for item in parts:
            if not (matches := [other for other in items if self._same(item, other)]):
                return False
            items.remove(matches[0])
        return not items

    def _kind(self, gold: Answer, given: Answer) -> str:
        """Settle a type that the notation leaves open, as in 4:30, (2, 5), or a list whose order may count."""
        if _CLOCK.fullmatch(gold.text) and not re.search(r"\bratio", self.question):
            return "time"
        asks = _ASKS_FOR_TUPLE.get(gold.kind)
        is_tuple = asks and (given.kind == "tuple" or re.search(asks, self.question))
        is_bracketed_alike = gold.signs == given.signs and {"(", "["} & set(gold.signs)
        return "tuple" if is_tuple or is_bracketed_alike else gold.kind

    def _same_relation(self, gold: Answer, given: Answer) -> bool:
        """Compare with a gold equation. x = 5 accepts 5 or x = 5, but not y = 5, nor the unsolved 2x = 10."""
        shorter, longer = sorted((gold.name, given.name), key=len)  # x stands for x_1, and y for f(x)
        is_alike = shorter and (longer.startswith(shorter) or (shorter == "y" and longer[1:] in ("(x)", "^-1(x)")))
        if given.kind != "relation" or is_alike:
            return bool(gold.name) and self._same(gold.parts[-1], given)
        is_rearranged = VARIABLE.search(gold.parts[-1].text) and "'" not in longer  # SymPy's parser drops primes
        return bool(is_rearranged or not gold.name) and self.symbolic(gold, given)

    def _same_result(self, gold: Answer, given: Answer) -> bool:
        """Compare a gold value with the last side of a stated equation.

        That side counts as the answer if another side is a name, has no further unknowns, or is what the question asks
        for.
        """
        *sides, last = given.parts
        unknowns = set(VARIABLE.findall(last.text))
        is_result = any(NAME.fullmatch(side.text) or set(VARIABLE.findall(side.text)) <= unknowns for side in sides)
        if not set(given.signs) <= {"=", r"\approx"} or not (is_result or self._asks_for(sides[0].text)):
            return False
        is_rounded = given.signs[-1] != "=" and re.search(r"[\\/]", gold.text) and not NAME.fullmatch(sides[-1].text)
        return self._same(gold, sides[-1] if is_rounded else last)  # a gold 1/3 takes the 1/3 of "1/3 ≈ 0.33"

    def _asks_for(self, formula: str) -> bool:
        """Return whether the question asks for the value of this formula."""
        formula, question = (re.sub(r"[ (){}]", "", text) for text in (formula, plain_latex(self.question[-1000:])))
        return bool(re.search(rf"(?:(?<!of)(?<![-+=^*/\d])|valueof){re.escape(formula)}(?![-+=<>^*/\d])", question))

    def _implied_scales(self) -> set[int]:
        """Return the scales that go without saying. To a question that asks "in millions", 3 is 3 million."""
        return {1, *(read_quantity(f"1 {word}")[2] for word in re.findall(r"(?i)\b(?:in|many) (\w+)", self.question))}

    def _same_quantity(self, gold: Answer, given: Answer) -> bool:
        value, unit, scale = read_quantity(gold.text)
        number, text = read_number(value), given.parts[0].text if given.signs == (":",) else given.text
        stated, stated_unit, stated_scale = read_quantity(text if number is None else apply_rules(text, _NUMBER_RULES))
        if any(ours != theirs for ours, theirs in zip(unit, stated_unit, strict=False)):
            return False
        if number is not None and (other := read_number(stated)) is not None:
            if number.denominator == 1 and re.search("/|frac", stated) and not re.search("/|frac", value):
                return False  # the division is left undone
            if same_number(number * scale, other * stated_scale):
                return True
            return number == other and {scale, stated_scale} <= self._implied_scales()
        if scale != stated_scale or parse(stated).parts or (number is not None and _UNWORKED.search(stated)):
            return False
        is_prose = re.search(r"(?<!\\)\b[A-Za-z]{3,} [A-Za-z]{3}", stated)  # SymPy would multiply its letters
        return value == stated or (not is_prose and self.symbolic(Answer("quantity", value), parse(stated)))


def _chosen_letters(text: str) -> set[str]:
    return {letter for choice in find_choices(text) for letter in re.findall(r"\b[A-J]\b", choice[0].upper())}


def same_number(wanted: Fraction, given: Fraction) -> bool:
    """Compare two numbers, and allow for rounding if exactly one of them has an endless decimal expansion."""
    endless = {pow(10, number.denominator.bit_length(), number.denominator) != 0 for number in (wanted, given)}
    return abs(wanted - given) <= abs(wanted) * Fraction(ROUNDING if len(endless) == 2 else 0)


def _same_time(gold: str, given: str) -> bool:
    """Compare two times. 4:30 pm is 16:30, and 4:30 may be in either half of the day."""
    ours, theirs = _CLOCK.fullmatch(gold), _CLOCK.fullmatch(given)
    if not ours or not theirs or ours.groups("00")[1:3] != theirs.groups("00")[1:3]:
        return False
    hours = {int(time[1]) % 12 + 12 * (time[4] == "p") if time[4] else int(time[1]) for time in (ours, theirs)}
    return len(hours) == 1 or (int(ours[1]) == int(theirs[1]) and not (ours[4] and theirs[4]))

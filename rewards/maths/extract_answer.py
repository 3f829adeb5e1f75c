"""Find the last answer that a reply states."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from anchordlm.rewards.fences import without_end_tokens, without_thinking
from anchordlm.rewards.maths.parser import BRACED, FOREIGN_LETTER, FUNCTIONS
from anchordlm.rewards.maths.spelling import respelled
from anchordlm.rewards.maths.values import ASIDE, DENIAL, FORMULA, OR, find_choices, find_values, foremost

MAX_ANSWER = 1000  # characters; a longer one is not read as an answer
_TAIL = 20_000  # characters of a reply that are searched
_MOST_MARKS = 20  # of each kind, counted from the end
_BOX = re.compile(rf"\\(?:boxed|fbox)\s*(?:{BRACED}|\{{([^\n<>]+)(?=[\n<>])|(?<= )([^\s${{]+?)\.?(?![^\s$]))")
_TAG = re.compile(r"(?is)<answer>((?:(?!</?answer>).)*+)(?:</answer>|\Z)")
_TRANSLATIONS = r"\b(?:respuesta|resposta|risposta|réponse|antwort|ответ)|答案|答え|答|정답|답|الجواب|الإجابة|उत्तर"
_NOT_CHECKED = r"(?<!check \w{3} )(?<!verify \w{3} )(?<!confirm \w{3} )"  # "to check the answer: ..." is no mark
_ANSWER = rf"(?i:\b{_NOT_CHECKED}(?:answer|(?:correct|right) (?:option|choice))|{_TRANSLATIONS})"
_IS = r"(?P<is>(?: to [^.:\n]{1,60}?)?\W{0,3}(?:is|es|est|ist|é|è)\b|[是为為は은]) ?"
_STEP = r"\**\d+[.)] +\**[^\W\d]|(?![\\$]|\w ?=).*=.*\n.*="  # an item of a list, or the first of several equations
_HASHES = r"(?P<hashes>(?<!#)####(?!#)[ \t]*+(?!\**(?:Step|Part|Case) \d|\**\d+[.)] +\**[^\W\d]))"
_LEAD_IN = rf"{_ANSWER}(?:{_IS}:?| ?\**+ ?[:=])|^A:|^[#* ]{{0,9}}(?i:final answer)\**$"
_MARK = re.compile(rf"(?m){_HASHES}|(?:{_LEAD_IN})[\s*:]*+(?!(?<=\n)(?:{_STEP}))(?:(?<=\n)- )?")
_STOP = r"(?:[.!]|;(?! \d+(?:[;.]|$)))(?:[\s*]|$)|\n|$|</| ####| — "
_REASON = r",? (?:because|since|which|as)\b|, +(?:因|потому|так как|not |[a-z]+: )"
_BRACKETS = rf" ?\((?<=[ *]\()(?!{OR})[^()\\]{{0,99}}(?:[A-Za-z]{{3}}|i\.e)"  # with words in them
_CLAUSE = re.compile(rf"(?=\\\[|\$\$)(?:{FORMULA})|.*?(?={_STOP}|{_REASON}|{_BRACKETS})")
_FILLERS = re.compile(r"(?i)^(?:(?:about|equal to|just|option|choice|then|therefore|thus|[a-z]{3,}ly),? +|[≈~] ?)+")
_BETWEEN = re.compile(rf"(?![^a-z,]*\n[^a-z,]*$)(?:[\s$,;/{{}}*]|\\(?:\W|q?quad|text)|或者?|and|{OR})*+(?:\w *= *)?")
EVASION = rf"(?:\b(?:{DENIAL}|either|between|at least|at most|over|under|above|below|не)|^up to|不是)"
_VALUE_NEXT = r"[ *]*+[-$€£(\\√\d]"
_DENIED = rf"^(?!not \S+ but ){EVASION}{_VALUE_NEXT}|(?i:^\D*{EVASION}{_VALUE_NEXT}(?!.{{0,200}} \W{{0,3}}\d))"
_evades = re.compile(rf"{_DENIED}|(?i:{OR}){_VALUE_NEXT}|\d\S{{0,99}} or\b(?! [a-z] )").search
_WORD = re.compile(rf"(?<![\\A-Za-z{{])(?!and\b|(?:{FUNCTIONS})(?![a-z]))[A-Za-z]{{3}}|^[A-Z][a-z] |{FOREIGN_LETTER}")
_GOES_ON = re.compile(r"(?<! [a-z] )(?:=|^not |\b(?:so|thus|therefore|hence|gives|makes|is|no|wait|actually)\b)")


class Wanted(NamedTuple):
    find: Callable[[str], Iterable[re.Match[str]]] = find_values  # finds the candidates of the gold answer's type
    question: str = ""
    fits: Callable[[str], object] = bool  # what doesn't fit is passed over, except in tags


class Stated(NamedTuple):
    start: int  # in the `searched` text
    end: int
    answer: str
    format: str | None = None  # a key of FORMATS; None for a bare last value
    is_firm: bool = True  # unlike "the answer is unique", which counts only if nothing else does


def final_answer(text: str) -> str | None:
    """What a reply gives as its answer, in plain spelling. None if it gives none."""
    return stated.answer if (stated := last_stated(text)) else None


@lru_cache(maxsize=256)
def searched(text: str) -> str:
    """The part of a reply that may hold its answer, respelled."""
    return respelled(without_thinking(without_end_tokens(text))[-_TAIL:])


def last_stated(text: str, wanted: Wanted | None = None) -> Stated | None:
    """The last answer that is marked as one, or else the foremost value of the last sentence that has any."""
    last = _last_stated(searched(text), wanted or Wanted())
    return last if last and len(last.answer) <= MAX_ANSWER else None


def formats(text: str) -> set[str]:
    """How the final answer is marked. "The answer is \\boxed{3}" is marked in two ways."""
    marks = [last, *_marks(searched(text), Wanted())] if (last := last_stated(text)) and last.format else []
    return {str(mark.format) for mark in marks if mark.start <= marks[0].start < mark.end}


def _last_stated(text: str, wanted: Wanted) -> Stated | None:
    boxes = [box for box in _boxes(text) if wanted.fits(box.answer)]
    marks = [mark for mark in _marks(text, wanted) if not any(mark.start <= box.start < mark.end for box in boxes)]
    if firm := sorted(mark for mark in boxes + marks if mark.is_firm):
        return _with_alternatives(text, [mark for mark in firm if wanted.fits(mark.answer)] or firm)
    if marks and not re.search(r"\d", text[max(marks).end :]) and wanted.find is not find_choices:
        return max(marks)
    if re.fullmatch(".+", bare := _unwrapped(text)) and (bare.isalpha() or not _WORD.search(bare)):
        return Stated(0, len(text), bare)
    shift = max(0, len(text) - 2 * MAX_ANSWER)
    if not (values := [value for value in wanted.find(text[shift:]) if wanted.fits(value[0])]):
        return None
    sentence = max(text[shift:].rfind(end, 0, values[-1].start()) for end in (". ", "\n", "! ", "= "))
    last = foremost([value for value in values if value.end() > sentence], wanted.question)
    return Stated(shift + last.start(), shift + last.end(), _unwrapped(last[0], "([{", ")]}"))


def _with_alternatives(text: str, stated: list[Stated]) -> Stated:
    """Answers with only "or", "and" or a comma between them are one answer, so listing guesses earns nothing."""
    group = [stated.pop()]
    while stated and stated[-1].format == group[0].format and _BETWEEN.fullmatch(text, stated[-1].end, group[0].start):
        group.insert(0, stated.pop())
    answers = [mark.answer for mark in group]
    return group[-1]._replace(answer=", ".join(answers if len(set(answers)) > 1 else answers[:1]), start=group[0].start)


def _boxes(text: str) -> Iterator[Stated]:
    """Of nested boxes, the inner one counts. One that isn't closed ends with its line."""
    for opening in list(re.finditer(r"\\(?:boxed|fbox)", text))[-_MOST_MARKS:]:
        box = _BOX.match(text, opening.start(), opening.end() + 2 * MAX_ANSWER)
        if box and "\\boxed" not in (content := box[1] or box[2] or box[3] or "") and content.strip():
            answer = _gist(re.sub(r"\\text\{([^{}]*)\}?", r" \1 ", content), Wanted()) if box[2] else content
            yield Stated(box.start(), box.end(), answer.strip(), "boxed")


def _marks(text: str, wanted: Wanted) -> Iterator[Stated]:
    tags = list(_TAG.finditer(text))[-_MOST_MARKS:]
    for tag in tags:
        if re.search(r"\w", content := _unwrapped(tag[1])) and content != "and":  # as a prompt names the tags
            inner = _last_stated(content, wanted) if _WORD.search(content) and not _evades(content) else None
            yield Stated(tag.start(), tag.end(), inner.answer if inner else content, "tags")
    for mark in list(_MARK.finditer(text))[-_MOST_MARKS:]:
        clause = _CLAUSE.findall(rest := text[mark.end() : mark.end() + MAX_ANSWER + 1])[0]
        said = _FILLERS.sub("", _unwrapped(clause))
        is_direct = "final" in text[: mark.end()][-len(mark[0]) - 8 :].lower() or _starts_with_value(said, wanted)
        opens_working = re.search(r"=\W*\d|^.*\d", rest[len(clause) :]) and (mark["hashes"] or "**" not in clause)
        is_inside = any(tag.start() < mark.start() < tag.end() for tag in tags)
        answer = _gist(said, wanted, bool(mark["is"]))
        if (is_direct or mark["is"] or not opens_working) and not is_inside and wanted.fits(answer):
            is_firm = (is_direct or not mark["is"]) and (_starts_with_value(answer, wanted) or _evades(answer))
            name = "hashes" if mark["hashes"] else "sentence"
            yield Stated(mark.start(), mark.end() + len(clause), answer, name, bool(is_firm))


def _unwrapped(answer: str, opening: str = "{", closing: str = "}") -> str:
    """Remove emphasis, what is left of a damaged box or tag, and brackets that belong to the prose around."""
    answer = re.sub(r"</[^<>]{0,20}(?:>|$)|^\s*\\boxed(?=\{[^}]*$)", "", answer).strip(" \n*:").rstrip(">, \n")
    excess = sum(map(answer.count, opening)) - sum(map(answer.count, closing))
    stray = f"^[{re.escape(opening)}]" if excess > 0 else f"[{re.escape(closing)}](?=[^{{}}()]*$)"
    return re.sub(stray, "", answer, count=1) if excess else answer


def _gist(clause: str, wanted: Wanted, follows_is: bool = False) -> str:
    """Return the value that a clause states. One that evades is left whole, and matches nothing."""
    if _evades(clause) or not _WORD.search(clause):
        return clause
    values = list(wanted.find(clause))
    if not values or (len(values) == 1 and not values[0].start() and not re.search(FOREIGN_LETTER, clause)):
        return re.split(ASIDE, re.sub(r"(?<=\S)\*+(?=[ ,])", "", clause))[0]  # with its unit, or a word
    is_first = follows_is and not values[0].start() and not _GOES_ON.search(clause)  # "is 18 eggs in 2 days"
    return _unwrapped((values[0] if is_first else foremost(values, wanted.question))[0], "([{", ")]}")


def _starts_with_value(answer: str, wanted: Wanted) -> bool:
    starts = {value.start() for find in {find_values, wanted.find} for value in find(answer)}
    return 0 in starts or bool(re.match(rf"[-+$€£\\(\[{{∅]|[A-Za-z] ?[-+=^]|(?:\w+ )?{EVASION} \W?\d", answer))

"""Find the last answer that a reply states, whether it is marked as one or only stands in the prose."""

# ruff: noqa: RUF001
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from anchordlm.rewards.maths.parser import BRACED, FOREIGN_LETTER, FUNCTIONS, MEASURE, SCALES, normalize_spelling
from anchordlm.rewards.replies import without_end_tokens, without_thinking

# Values in prose, each with its sign, fraction, power, function and scale
_DISPLAYED = r"\$\$(?s:.{1,1000}?)\$\$|\\\[(?s:.{1,1000}?)\\\]|\\\((?s:.{1,1000}?)\\\)"
_FORMULA = rf"{_DISPLAYED}|(?<!\\)\$(?! )(?:\\\$|[^$\n]){{1,1000}}?(?<![ \\])\$(?!\d)"
_DECIMAL = r"(?:\d+(?:(?:[.,':]|\{,\}|\\,|,\\!)\d+)*|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = rf"(?<!from )(?<![Rr]ound )(?<![Rr]ounding )(?<!\$){_DECIMAL} (?:to|through) {_DECIMAL}"
_NUMBER = rf"\d+ \d+/\d+|{_RANGE}|\d{{1,3}}(?: \d{{3}})+(?![\d-])(?:[.,]\d+)?|{_DECIMAL}"
_COMMAND = r"\\(?!text|mbox|math[rb]|boxed|fbox|q?quad|begin|end|hline|approx)[a-zA-Z]+"
_TUPLE = r"[(\[{](?=[^()\[\]{}\n]{1,60}?, )(?:(?![A-Za-z]{3})[^()\[\]{}\n]){3,200}+[)\]}]"
_FUNCTION = rf"(?:{FUNCTIONS})(?:_\{{?\d+\}}?)? ?|(?:floor|ceil|round|int|max|min)(?=\()"
_BEFORE = rf"(?:[-+±√∛({{\[€£¥₹]|\\?\$(?=[-.\d])|{_FUNCTION})"
_ATOM = rf"(?:{_FORMULA}|{_TUPLE}|{_NUMBER}|{_COMMAND}|(?:pi|[a-z])(?![A-Za-z'])|[A-Z](?= ?[+/^] ?\d)|[π∞])"
_AFTER = rf"(?:[)}}\]°]|\.\.\.(?=\d)| ?\\?%|!(?= ?[-+*/×).=])|(?<=[\d)}}])(?!pi|{FUNCTIONS}|x\d)[A-Za-z]+)"
_SIGN = r" ?(?:[-+/^×÷·=<>≤≥≠≈±∪]|[<>!]=|\\(?:times|cdot|div|approx|[gln]eq?)(?![a-z])) ?|_|(?<=\d) : (?=\d)"
_STARS = r" \*\* (?=\d)|\*\*(?:/| or )\*\*|\*\*(?=[-\d(])| \* |\*"
_CONJUNCTION = r" (?:n?or|and|over|out of|choose|remainder|mod) (?=[-$.\d\\(]|[a-z] ?[=<>≤≥])|(?<=%) of "
_COMMA = r"[,;] (?=-?\(?\d[-+*/() \d.]{0,40}?(?:[,.;] | or | and |\.?\n|\.?$))"
_PRODUCT = rf" x |x(?=\d)|(?=[({{√∛π]|pi|{FUNCTIONS}|{_COMMAND})| (?=[√∛π]|pi\b|sqrt|{_COMMAND})"
_TWO_AMOUNTS = rf" (?:{MEASURE}|h)(?:,| and)? (?=\d+ {MEASURE})| (?:more|less) than (?=\d++(?! \w))"
_OPERATOR = f"{_TWO_AMOUNTS}|{_COMMA}|{_STARS}|{_SIGN}|{_CONJUNCTION}|{_PRODUCT}"  # what joins terms into one value
_TERM = rf"(?:{_BEFORE}{{0,20}}?{_ATOM}{_AFTER}{{0,20}}+)"
_SCALE = rf"(?i:(?:\*\*)?[ -](?:{'|'.join(SCALES)}|factorial)s?\b)*"
_AREA = r" (?:[A-Za-z]{1,12}|\\text\{[^{}]{1,20}\})\^\{?[23]\}?| (?:square|cubic) [a-z]+"  # its power isn't a value
_UNIT = rf"(?:{_AREA}|(?:\*\*)? (?:(?:{MEASURE}|[mg]\b)(?:/[a-z]+(?:\^\{{?[23]\}}?)?)?|(?i:[ap]\.?m\b)))?"
# A denial belongs to the value after it, as does a name that is joined to it.
_NOT = r"(?:not|cannot|\w{2,6}n't)(?: equal to| (?!is|are)[a-z]+)?"  # with any verb, as in "doesn't sell 64"
_DENIAL = rf"(?:{_NOT}|never|neither|except|anything but|rule out|than|twice|double|(?:half|third|square) of)"
_QUALIFIER = rf"\b{_DENIAL} |(?:before|after) (?=\d\d?:)|[A-Za-z|][\w|]{{0,12}} ?[/+^] ?"
_START = r"(?:(?<![A-Za-z\d.^_\\])|(?<=[A-Za-z]\.)(?=\d)|(?=\\|\$|[(√π]))(?!(?<=[)%])-)"
_VALUE = re.compile(rf"{_START}(?:{_QUALIFIER})?{_TERM}(?:(?:{_OPERATOR}){_TERM})*+{_SCALE}{_UNIT}")
_OR = r"\b(?:or|maybe|possibly|perhaps|или)\b"
# An option's letter isn't the article "A" or a part of a formula. Letters in a row are one value.
_LETTER = r"(?:\([a-jA-J]\)|(?<![\w\\'°~+^/(-])(?!(?<!ion )[AI] (?!is|or|and|rather)[a-z])[A-J](?![\w'+^/-]| [+^/=]))"
_LETTERS = rf"{_LETTER}(?:(?:[^A-Za-z]|{_OR}|and|then|option){{1,40}}?{_LETTER})*+(?!\W* is (?:not|wrong|inc|too))"
_LABEL = r"(?<![\w(])(?:\([a-j]\)|\(?[A-J][).:])[ ~]"
# The letters that choose nothing: the C of "(B) I and C", of "anything but C", and of "20 degrees C".
_OPTION = rf"(?P<label>{_LABEL})(?!and\b|{_OR})(?:(?!{_LABEL}|{_OR} (?:option )?[A-J]\b|[,.;] |\bis\b).)*+"
_NAME = r"(?:(?i:vitamin|degrees) |~ ?)[A-J]\b"
_NO_CHOICE = re.compile(rf"{_OPTION}|\b{_DENIAL} \W{{0,3}}[A-J]\b(?: nor [A-J])?|{_NAME}")
_ASIDE = r", (?!or |and )(?=[^\s,]+ (?!or |and )[^\W_A-Z])"  # "yes, 7 is prime", unlike "red, green or blue"
_COMMENT = r"(?:clear|correct|right|unique|helpful|obvious|[a-z]+ (?:with|on|by|in|to|above))\b"
find_phrases = re.compile(rf"(?m)^(?!(?:also |now |indeed )?{_COMMENT})\**\w(?:(?!{_ASIDE})[^.!\n])*").finditer
_NUMERAL = re.compile(r"\d+(?:[,./:]\d+)*")
# What comes before a value that is only a remark, and before one that may be, as in "64 tickets in 2 days".
_REMARK = re.compile(r"(?i)(?:\b(?:step|part|equation|question|every|rather|instead of|when) |[a-z] \()$")
_PREPOSITION = re.compile(r"\b(?:in|for|after|at|on|from|over|across|per|among|with|the|all|those|his|her|their) $")

# The marks of a final answer, and the clause that follows one
MAX_ANSWER = 1000  # characters; a longer one is not read as an answer
_SEARCHED_CHARACTERS = 20_000  # only this many of a reply's last characters are searched
_MAX_MARKS = 20  # only this many of the last marks of each kind are read
_BOX = re.compile(rf"\\(?:boxed|fbox)\s*(?:{BRACED}|\{{([^\n<>]+)(?=[\n<>])|(?<= )([^\s${{]+?)\.?(?![^\s$]))")
_TAG = re.compile(r"(?is)<answer>((?:(?!</?answer>).)*+)(?:</answer>|\Z)")
_TRANSLATIONS = r"\b(?:respuesta|resposta|risposta|réponse|antwort|ответ)|答案|答え|答|정답|답|الجواب|الإجابة|उत्तर"
_NOT_CHECKED = r"(?<!check \w{3} )(?<!verify \w{3} )(?<!confirm \w{3} )"  # "to check the answer: ..." isn't a mark
_ANSWER = rf"(?i:\b{_NOT_CHECKED}(?:answer|(?:correct|right) (?:option|choice))|{_TRANSLATIONS})"
_IS = r"(?P<is>(?: to [^.:\n]{1,60}?)?\W{0,3}(?:is|es|est|ist|é|è)\b|[是为為は은]) ?"
_STEP = r"\**\d+[.)] +\**[^\W\d]|(?![\\$]|\w ?=).*=.*\n.*="  # an item of a list, or the first of several equations
_HASHES = r"(?P<hashes>(?<!#)####(?!#)[ \t]*+(?!\**(?:Step|Part|Case) \d|\**\d+[.)] +\**[^\W\d]))"
_LEAD_IN = rf"{_ANSWER}(?:{_IS}:?| ?\**+ ?[:=])|^A:|^[#* ]{{0,9}}(?i:final answer)\**$"
_MARK = re.compile(rf"(?m){_HASHES}|(?:{_LEAD_IN})[\s*:]*+(?!(?<=\n)(?:{_STEP}))(?:(?<=\n)- )?")
_STOP = r"(?:[.!]|;(?! \d+(?:[;.]|$)))(?:[\s*]|$)|\n|$|</| ####| — "
_REASON = r",? (?:because|since|which|as)\b|, +(?:因|потому|так как|not |[a-z]+: )"
_BRACKETS = rf" ?\((?<=[ *]\()(?!{_OR})[^()\\]{{0,99}}(?:[A-Za-z]{{3}}|i\.e)"  # with words in them
_CLAUSE = re.compile(rf"(?=\\\[|\$\$)(?:{_FORMULA})|.*?(?={_STOP}|{_REASON}|{_BRACKETS})")
_FILLERS = re.compile(r"(?i)^(?:(?:about|equal to|just|option|choice|then|therefore|thus|[a-z]{3,}ly),? +|[≈~] ?)+")
_BETWEEN = re.compile(rf"(?![^a-z,]*\n[^a-z,]*$)(?:[\s$,;/{{}}*]|\\(?:\W|q?quad|text)|或者?|and|{_OR})*+(?:\w *= *)?")
EVASION = rf"(?:\b(?:{_DENIAL}|either|between|at least|at most|over|under|above|below|не)|^up to|不是)"
_VALUE_NEXT = r"[ *]*+[-$€£(\\√\d]"
_DENIED = rf"^(?!not \S+ but ){EVASION}{_VALUE_NEXT}|(?i:^\D*{EVASION}{_VALUE_NEXT}(?!.{{0,200}} \W{{0,3}}\d))"
_evades = re.compile(rf"{_DENIED}|(?i:{_OR}){_VALUE_NEXT}|\d\S{{0,99}} or\b(?! [a-z] )").search
_WORD = re.compile(rf"(?<![\\A-Za-z{{])(?!and\b|(?:{FUNCTIONS})(?![a-z]))[A-Za-z]{{3}}|^[A-Z][a-z] |{FOREIGN_LETTER}")
_GOES_ON = re.compile(r"(?<! [a-z] )(?:=|^not |\b(?:so|thus|therefore|hence|gives|makes|is|no|wait|actually)\b)")


def find_values(text: str) -> list[re.Match[str]]:
    """Find the values in normalized text. A formula with no number in it counts only if there is nothing else."""
    values = list(_VALUE.finditer(text))
    numeric = [value for value in values if re.search(r"\d|pi\b|[π∞]|\\infty", value[0])]
    return numeric or [value for value in values if re.match(_FORMULA, value[0])]


def find_choices(text: str) -> list[re.Match[str]]:
    """Find the letters of the options that a text chooses."""
    blanked = _NO_CHOICE.sub(lambda match: (match["label"] or "_").ljust(len(match[0])), text)
    return list(re.finditer(rf"{_LETTERS}|^[a-j](?=\)|$)", blanked))


def _likeliest_value(values: list[re.Match[str]], question: str) -> re.Match[str]:
    """Choose a sentence's answer: a value in bold, or else the last. Remarks and the question's numbers come last."""
    given = _NUMERAL.findall(question.replace(",", ""))

    def rank(value: re.Match[str]) -> tuple[bool, ...]:
        before, after = value.string[: value.start()][-20:], value.string[value.end() :][:2]
        is_remark = _REMARK.search(before) or re.match(r"(?:is)?n[o']t |\(\d+ [^(),]*\)$", value[0])
        is_given = " ".join(_NUMERAL.findall(value[0].replace(",", ""))) in given and not before.endswith(" is ")
        is_circumstance = _PREPOSITION.search(before) and not re.search(r"[\d)] ?=", value[0])
        return "**" in (before[-2:], after), not is_remark, not is_given, not is_circumstance

    return max(reversed(values), key=rank)


class AnswerSearch(NamedTuple):
    """What kind of answer to look for in a reply."""

    find: Callable[[str], Iterable[re.Match[str]]] = find_values  # finds the candidates of the gold answer's type
    question: str = ""
    fits: Callable[[str], object] = bool  # an answer that this refuses is passed over, except in tags


class StatedAnswer(NamedTuple):
    """An answer that a reply states, and where it does so."""

    start: int  # in the `searchable_text`
    end: int
    answer: str
    format: str | None = None  # a key of FORMATS; None for a bare last value
    is_firm: bool = True  # False for one like "the answer is unique", which counts only if nothing else does


def final_answer(text: str) -> str | None:
    """Return what a reply gives as its answer, in plain spelling, or None if it gives none."""
    return stated.answer if (stated := last_stated_answer(text)) else None


@lru_cache(maxsize=256)
def searchable_text(text: str) -> str:
    """Return the part of a reply that may hold its answer, with its spelling normalized."""
    return normalize_spelling(without_thinking(without_end_tokens(text))[-_SEARCHED_CHARACTERS:])


def last_stated_answer(text: str, search: AnswerSearch | None = None) -> StatedAnswer | None:
    """Return the last answer that is marked as one, or else the likeliest value of the last sentence with any."""
    last = _last_stated(searchable_text(text), search or AnswerSearch())
    return last if last and len(last.answer) <= MAX_ANSWER else None


def answer_formats(text: str) -> set[str]:
    """Return the ways in which the final answer is marked. "The answer is \\boxed{3}" is marked in two."""
    last = last_stated_answer(text)
    if not (last and last.format):
        return set()
    marks = [last, *_marks(searchable_text(text), AnswerSearch())]
    return {str(mark.format) for mark in marks if mark.start <= last.start < mark.end}


def _last_stated(text: str, search: AnswerSearch) -> StatedAnswer | None:
    boxes = [box for box in _boxes(text) if search.fits(box.answer)]
    marks = [mark for mark in _marks(text, search) if not any(mark.start <= box.start < mark.end for box in boxes)]
    if firm := sorted(mark for mark in boxes + marks if mark.is_firm):
        return _with_alternatives(text, [mark for mark in firm if search.fits(mark.answer)] or firm)
    if marks and not re.search(r"\d", text[max(marks).end :]) and search.find is not find_choices:
        return max(marks)
    if re.fullmatch(".+", bare := _without_wrapping(text)) and (bare.isalpha() or not _WORD.search(bare)):
        return StatedAnswer(0, len(text), bare)
    return _unmarked_answer(text, search)


def _unmarked_answer(text: str, search: AnswerSearch) -> StatedAnswer | None:
    """Return the likeliest value of the last sentence that has any."""
    shift = max(0, len(text) - 2 * MAX_ANSWER)
    if not (values := [value for value in search.find(text[shift:]) if search.fits(value[0])]):
        return None
    sentence = max(text[shift:].rfind(end, 0, values[-1].start()) for end in (". ", "\n", "! ", "= "))
    last = _likeliest_value([value for value in values if value.end() > sentence], search.question)
    return StatedAnswer(shift + last.start(), shift + last.end(), _without_wrapping(last[0], "([{", ")]}"))


def _with_alternatives(text: str, stated: list[StatedAnswer]) -> StatedAnswer:
    """Return the last answer, joined to any that only "or", "and" or a comma part from it.

    They count as one answer, so that listing guesses earns nothing.
    """
    group = [stated.pop()]
    while stated and stated[-1].format == group[0].format and _BETWEEN.fullmatch(text, stated[-1].end, group[0].start):
        group.insert(0, stated.pop())
    answers = [mark.answer for mark in group]
    return group[-1]._replace(answer=", ".join(answers if len(set(answers)) > 1 else answers[:1]), start=group[0].start)


def _boxes(text: str) -> Iterator[StatedAnswer]:
    """Yield the boxed answers. Of nested boxes the inner one counts, and one that isn't closed ends with its line."""
    for opening in list(re.finditer(r"\\(?:boxed|fbox)", text))[-_MAX_MARKS:]:
        box = _BOX.match(text, opening.start(), opening.end() + 2 * MAX_ANSWER)
        if box and "\\boxed" not in (content := box[1] or box[2] or box[3] or "") and content.strip():
            if box[2]:  # it isn't closed, so prose may follow the answer
                content = _value_of_clause(re.sub(r"\\text\{([^{}]*)\}?", r" \1 ", content), AnswerSearch())
            yield StatedAnswer(box.start(), box.end(), content.strip(), "boxed")


def _marks(text: str, search: AnswerSearch) -> Iterator[StatedAnswer]:
    """Yield the answers in <answer> tags, and those after a mark such as "####" or "The answer is"."""
    tags = list(_TAG.finditer(text))[-_MAX_MARKS:]
    for tag in tags:
        content = _without_wrapping(tag[1])
        if re.search(r"\w", content) and content != "and":  # a reply may repeat "between <answer> and </answer>"
            inner = _last_stated(content, search) if _WORD.search(content) and not _evades(content) else None
            yield StatedAnswer(tag.start(), tag.end(), inner.answer if inner else content, "tags")
    for mark in list(_MARK.finditer(text))[-_MAX_MARKS:]:
        is_in_tag = any(tag.start() < mark.start() < tag.end() for tag in tags)
        if not is_in_tag and (stated := _answer_after(mark, text, search)):
            yield stated


def _answer_after(mark: re.Match[str], text: str, search: AnswerSearch) -> StatedAnswer | None:
    """Return the answer in the clause after a mark, or None if the mark only opens the working."""
    rest = text[mark.end() : mark.end() + MAX_ANSWER + 1]
    clause = _CLAUSE.findall(rest)[0]
    said = _FILLERS.sub("", _without_wrapping(clause))
    is_direct = "final" in text[: mark.end()][-len(mark[0]) - 8 :].lower() or _starts_with_value(said, search)
    opens_working = re.search(r"=\W*\d|^.*\d", rest[len(clause) :]) and (mark["hashes"] or "**" not in clause)
    if opens_working and not (is_direct or mark["is"]):
        return None
    answer = _value_of_clause(said, search, bool(mark["is"]))
    if not search.fits(answer):
        return None
    is_firm = (is_direct or not mark["is"]) and (_starts_with_value(answer, search) or _evades(answer))
    name = "hashes" if mark["hashes"] else "sentence"
    return StatedAnswer(mark.start(), mark.end() + len(clause), answer, name, bool(is_firm))


def _without_wrapping(answer: str, opening: str = "{", closing: str = "}") -> str:
    """Remove emphasis, what is left of a damaged box or tag, and brackets that belong to the prose around."""
    answer = re.sub(r"</[^<>]{0,20}(?:>|$)|^\s*\\boxed(?=\{[^}]*$)", "", answer).strip(" \n*:").rstrip(">, \n")
    excess = sum(map(answer.count, opening)) - sum(map(answer.count, closing))
    stray = f"^[{re.escape(opening)}]" if excess > 0 else f"[{re.escape(closing)}](?=[^{{}}()]*$)"
    return re.sub(stray, "", answer, count=1) if excess else answer


def _value_of_clause(clause: str, search: AnswerSearch, follows_is: bool = False) -> str:
    """Return the value that a clause states. An evasive clause such as "not 5" stays whole, and matches nothing."""
    if _evades(clause) or not _WORD.search(clause):
        return clause
    values = list(search.find(clause))
    if not values or (len(values) == 1 and not values[0].start() and not re.search(FOREIGN_LETTER, clause)):
        return re.split(_ASIDE, re.sub(r"(?<=\S)\*+(?=[ ,])", "", clause))[0]  # with its unit, or a word
    is_first = follows_is and not values[0].start() and not _GOES_ON.search(clause)  # "is 18 eggs in 2 days"
    return _without_wrapping((values[0] if is_first else _likeliest_value(values, search.question))[0], "([{", ")]}")


def _starts_with_value(answer: str, search: AnswerSearch) -> bool:
    starts = {value.start() for find in {find_values, search.find} for value in find(answer)}
    return 0 in starts or bool(re.match(rf"[-+$€£\\(\[{{∅]|[A-Za-z] ?[-+=^]|(?:\w+ )?{EVASION} \W?\d", answer))

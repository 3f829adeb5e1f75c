"""Find the last answer that a reply states."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from anchordlm.rewards.fences import without_end_tokens, without_thinking
from anchordlm.rewards.maths.spelling import respelled
from anchordlm.rewards.maths.values import FOREIGN_LETTER, FORMULA, Value, find_values, has_words

MAX_ANSWER = 1000  # characters; a longer one is not read as an answer
_TAIL = 20_000  # characters of a reply that are searched
_MOST_MARKS = 20  # of each kind, counted from the end
_TEXT = r"\\text\{([^{}]*)\}"
_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|(?<= )([^\s$]+))")
_BETWEEN = re.compile(
    r"(?:[\s$,;/{}*]|\\[()\[\], ]|\\q?quad|\\text|或者?|\b(?:or|and|maybe|possibly|perhaps|или)\b)*+(?:\w *= *)?"
)
_TAG = re.compile(r"(?is)<answer>((?:(?!</?answer>).)*+)(?:</answer>|\Z)")
_ANSWER = (
    r"(?i:\b(?:answer|respuesta|resposta|risposta|réponse|antwort|ответ)|答案|答え|答|정답|답|الجواب|الإجابة|उत्तर)"
)
_IS = r"(?P<is>(?: to [^.:\n]{1,60}?)?\W{0,3}(?:is|es|est|ist|é|è)\b|[是为為は은]) ?"
_MARKERS = {
    "hashes": re.compile(r"(?<!#)####(?!#)[ \t]*+(?!\**(?:Step|Part|Case) \d)"),
    "sentence": re.compile(
        rf"(?:{_ANSWER}(?:{_IS}:?| ?\**+ ?[:=])|^A:|^[#* ]{{0,9}}(?i:final answer)\**$)[\s*:]*+(?:(?<=\n)- )?",
        re.MULTILINE,
    ),
}
_CLAUSE_END = re.compile(
    r"[.!;](?:[\s*]|$)|\n|</| ####|,? (?:because|since|which|as)\b|, +(?=因|потому|так как|not |[a-z]+: )| — "
    r"| ?\((?<=[ *]\()(?=[^()]{0,99}[A-Za-z]{3})"
)
_CHECKING = re.compile(r"(?i)\b(?:check|verify|confirm|test)\w* \w+ $")  # "To check our answer: ..."
_FILLERS = re.compile(
    r"(?i)^(?:(?:about|actually|approximately|equal to|exactly|just|option|simply|then|therefore|thus),? +|[≈~] ?)+"
)
_EVASIVE = re.compile(
    r"(?i)(?:\b(?:or|either|not|cannot|between|than|at (?:least|most)|over|under|не)\b|n't|不是)"
    r"(?: be| equal to)?[ *]*+[-$€£(\\√\d]|\d\S{0,99} or\b"
)
_NUMBERED = re.compile(r"\**\d+[.)] +\**[^\W\d]")  # an item of a list, or a heading
_LABEL = re.compile(r"(?i)\b(?:step|part|equation|question|every) $")
_GOES_ON = re.compile(r"=|\b(?:so|thus|therefore|hence|gives|makes|is|no|wait|actually)\b")


class Stated(NamedTuple):
    answer: str
    format: str | None  # a key of FORMATS; None for a bare last value
    start: int  # in the `searched` text
    end: int
    is_aside: bool = False  # as in "the answer is rounded to 2 places"


def final_answer(text: str) -> str | None:
    """What a reply gives as its answer, in plain spelling. None if it gives none."""
    return stated.answer if (stated := last_stated(text)) else None


@lru_cache(maxsize=256)
def searched(text: str) -> str:
    """The part of a reply that may hold its answer, respelled."""
    return respelled(without_thinking(without_end_tokens(text))[-_TAIL:])


def last_stated(text: str, in_words: bool = False, fits: Callable[[str], object] = bool) -> Stated | None:
    """The last answer that is marked as one, or else the last value.

    "The answer is unique" states nothing, unless the answer is expected `in_words` or there is nothing else.
    Only what `fits` can be the answer, except in tags where nothing marked does.
    """
    last = _last_stated(searched(text), in_words, fits)
    return last if last and len(last.answer) <= MAX_ANSWER else None


def formats(text: str) -> set[str]:
    """How the final answer is marked. "The answer is \\boxed{3}" is marked in two ways."""
    if (last := last_stated(text)) is None or last.format is None:
        return set()
    around = (mark for mark in _marked(searched(text)) if mark.start <= last.start < mark.end)
    return {last.format, *(str(mark.format) for mark in around)}


def sole_value(answer: str) -> str:
    """Of an answer that is a sentence with one value in it, that value. Any other answer is itself."""
    plain = re.sub(_TEXT, r" \1 ", answer).strip()
    is_sentence = re.match(rf"[A-Za-z]{{2,}}[ :]|{FOREIGN_LETTER}", plain) and not _EVASIVE.search(plain)
    return values[0].text if is_sentence and len(values := find_values(plain)) == 1 else answer


def _last_stated(text: str, in_words: bool, fits: Callable[[str], object]) -> Stated | None:
    boxes = [box for box in _boxes(text) if fits(box.answer)]
    starts = [box.start for box in boxes]
    marked = [
        mark
        for mark in _marked(text, fits)
        if bisect_left(starts, mark.start) == bisect_left(starts, mark.end)
        and (mark.format == "tags" or fits(mark.answer))
    ]
    firm = [mark for mark in marked if mark.format == "tags" or (_looks_like_maths(mark.answer) and not mark.is_aside)]
    if firm := boxes + firm:
        firm = [mark for mark in firm if fits(mark.answer)] or firm
        return _with_alternatives(text, sorted(firm, key=lambda mark: mark.start))
    wordy = max(marked, key=lambda mark: mark.start, default=None)
    return wordy if wordy and (in_words or not re.search(r"\d", text[wordy.start :])) else _unmarked(text, fits)


def _with_alternatives(text: str, stated: list[Stated]) -> Stated:
    """Answers with only "or", "and" or a comma between them are one answer, so listing guesses earns nothing."""
    group = [stated.pop()]
    while stated and stated[-1].end <= group[-1].start:
        between = text[stated[-1].end : group[-1].start]
        is_apart = "\n" in between and not re.search(r"or|and|,", between)
        if is_apart or stated[-1].format != group[-1].format or not _BETWEEN.fullmatch(between):
            break
        group.append(stated.pop())
    return group[0]._replace(
        answer=", ".join(dict.fromkeys(mark.answer for mark in group[::-1])), start=group[-1].start
    )


def _boxes(text: str) -> Iterator[Stated]:
    """Of nested boxes, the inner one. One that isn't closed ends with its line, unless the reply stops within it."""
    for match in _BOX.finditer(text):
        rest = text[match.end() : match.end() + MAX_ANSWER + 1].partition("\\boxed")[0]
        if match[1]:
            content, size = match[1].rstrip("."), 0
        elif size := _closing_brace(rest):
            content = rest[: size - 1]
        elif (line := re.match(r"([^\n<>]+)[\n<>]", rest)) and line[1].count("{") == line[1].count("}"):
            content, size = _gist(re.sub(_TEXT, r" \1 ", line[1]), False), line.end(1)
        else:
            continue
        if content.strip():
            yield Stated(content.strip(), "boxed", match.start(), match.end() + size)


def _closing_brace(text: str) -> int:
    """Where the brace that was opened before `text` ends. 0 if it doesn't."""
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text):
        if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
            return brace.end()
    return 0


def _marked(text: str, fits: Callable[[str], object] = bool) -> Iterator[Stated]:
    tags = list(_TAG.finditer(text))[-_MOST_MARKS:]
    for tag in tags:
        if re.search(r"\w", content := _unwrapped(tag[1])) and content != "and":  # as a prompt names the tags
            is_prose = has_words(content) and not _EVASIVE.search(content)
            inner = _last_stated(content, False, fits) if is_prose else None
            yield Stated(inner.answer if inner else content, "tags", tag.start(), tag.end())
    for name, marker in _MARKERS.items():
        for match in list(marker.finditer(text))[-_MOST_MARKS:]:
            is_inside = any(tag.start() < match.start() < tag.end() for tag in tags)
            if is_inside or _CHECKING.search(text, max(0, match.start() - 20), match.start()):
                continue
            rest = text[match.end() : match.end() + MAX_ANSWER + 1]
            formula = re.match(FORMULA, rest) if rest.startswith(("\\[", "$$")) else None
            clause = formula[0] if formula else _CLAUSE_END.split(rest, maxsplit=1)[0]
            said, follows_is = _FILLERS.sub("", _unwrapped(clause)), bool(match.groupdict().get("is"))
            is_final = "final" in text[max(0, match.start() - 8) : match.end()].lower()
            is_sentence = not (formula or is_final or _starts_with_value(said) or _EVASIVE.match(said))
            if not (follows_is or formula) and _heads_working(match[0], rest, clause, is_sentence):
                continue
            if answer := _gist(said, follows_is):
                yield Stated(answer, name, match.start(), match.end() + len(clause), follows_is and is_sentence)


def _heads_working(marker: str, rest: str, clause: str, is_sentence: bool) -> bool:
    """Whether "Answer:" or "####" only opens the steps that lead to one."""
    later = rest[len(clause) :]
    if _NUMBERED.match(rest) and ("\n" in marker or "#" in marker):
        return bool(re.search(r"\d", later))
    if "\n" in marker and "=" in clause:
        return bool(re.search(r"\d", later))
    is_stressed = re.search(r"\*\*\W?\d", clause) and "#" not in marker
    return is_sentence and not is_stressed and bool(re.search(r"=\W*\d", later) or re.match(r"[^\n]*\d", later))


def _unwrapped(answer: str) -> str:
    """Without emphasis, quotes, and what is left of a damaged box or tag."""
    answer = re.sub(r"</[^<>]{0,20}(?:>|$)", "", answer).strip(" \n*:").rstrip(">, \n")
    if answer.count("{") > answer.count("}"):
        return answer.removeprefix("\\boxed").removeprefix("{")
    return answer.removesuffix("}") if answer.count("{") < answer.count("}") else answer


def _gist(clause: str, follows_is: bool) -> str:
    """Of a sentence, its value in bold or else its last. One that evades is left whole, and matches nothing."""
    if _EVASIVE.search(clause) or not has_words(clause):
        return clause
    values = find_values(clause)
    if not values or (len(values) == 1 and not values[0].start):
        if values and re.match(rf"[ *]*{FOREIGN_LETTER}", clause[values[0].end :]):
            return values[0].text
        return re.split(r", (?=[^\W\dA-Z])", re.sub(r"(?<=\S)\*+(?= )", "", clause))[0]  # with its unit, or a word
    if follows_is and not values[0].start and not _GOES_ON.search(clause):
        return values[0].text  # "The answer is 18 eggs in 2 days"
    return _foremost(clause, values).text


def _foremost(sentence: str, values: list[Value]) -> Value:
    """The last in bold, or else the last that is no label or period, as in "step 2" and "every 2 days"."""
    values = [value for value in values if not _LABEL.search(sentence, max(0, value.start - 9), value.start)] or values
    bold = [value for value in values if "**" in (sentence[: value.start][-2:], sentence[value.end :][:2])]
    return (bold or values)[-1]


def _looks_like_maths(answer: str) -> bool:
    return _starts_with_value(answer) or bool(_EVASIVE.search(answer) and re.search(r"\d", answer))


def _starts_with_value(answer: str) -> bool:
    starts_so = re.match(r"[-+$€£\\(\[{]|[A-Za-z] ?[-+=^]", answer)
    return bool(starts_so) or any(not value.start for value in find_values(answer)[:1])


def _unmarked(text: str, fits: Callable[[str], object]) -> Stated | None:
    bare = _unwrapped(text)
    is_one_word = " " not in bare and not (has_words(bare) and re.search(r"\d", bare))
    has_prose = re.search(rf"(?<![\\A-Za-z{{])[A-Za-z]{{2}}|{FOREIGN_LETTER}", bare)
    if bare and "\n" not in bare and (is_one_word or not has_prose):
        return Stated(bare, None, 0, len(text))
    shift = max(0, len(text) - 2 * MAX_ANSWER)
    tail = text[shift:]
    if not (values := [value for value in find_values(tail) if fits(value.text)]):
        return None
    sentence_start = max(tail.rfind(end, 0, values[-1].start) for end in (". ", "\n", "! ", "= "))
    last = _foremost(tail, [value for value in values if value.end > sentence_start])
    return Stated(last.text, None, shift + last.start, shift + last.end)

"""Find the last answer that a reply states."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

from anchordlm.rewards.fences import without_thinking

MAX_ANSWER = 1000  # characters; a longer one is not read as an answer
_TAIL = 20_000  # characters of a reply that are searched
_MOST_MARKS = 20  # of each kind, counted from the end
_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|(?<= )([^\s$]+))")
_BETWEEN = re.compile(
    r"(?:[\s$,;/{}]|\\[()\[\], ]|\\q?quad|\\text|\b(?:or|and|maybe|possibly|perhaps)\b)*+(?:\w *= *)?"
)
_TAG = re.compile(r"(?is)<answer>((?:(?!</?answer>).)*+)(?:</answer>|\Z)")
_MARKERS = {
    "hashes": re.compile(r"(?<!#)####(?!#)[ \t]*+(?!\d+[.)] +[A-Za-z]|(?:Step|Part|Case) \d)"),  # but not a heading
    "sentence": re.compile(r"(?:\b(?i:answer)(?:\W{0,3}is\b:?|\**+ ?[:=])|^A:)[\s*:]*+", re.MULTILINE),
}
_MATHS = r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<!\\)\$(?! )((?:\\\$|[^$\n]){1,1000}?)(?<![ \\])\$(?!\d)"
_DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\}|\\,)\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_SCALE = r" ?%| (?:thousand|[mb]illion|dozen)s?\b"
_NUMBER = rf"(?:(?<![\w)])[-\u2212])?\$?(?<![\w.])(?:\d+ \d+/\d+|(?:{_DIGITS})(?:/\d+)?)(?:{_SCALE})?"
_CLAUSE_END = re.compile(r"[.!;](?:\s|$)|\n|</| ####|,? (?:because|since|which|as)\b| \((?=[^()]{0,99}[A-Za-z]{3})")
_CHECKING = re.compile(r"(?i)\b(?:check|verify|confirm|test)\w* \w+ $")  # "To check our answer: ..."
_FILLERS = re.compile(
    r"(?i)^(?:(?:about|actually|approximately|equal to|exactly|just|option|simply|then|therefore|thus),? +)+"
)
_EVASIVE = re.compile(r"(?i)\b(?:or|either|not|between|than|at (?:least|most)|over|under)\b|n't")
_WORD = re.compile(r"(?<![\\A-Za-z{])(?!and\b)[A-Za-z]{3}")


class Stated(NamedTuple):
    answer: str
    format: str | None  # a key of FORMATS; None for a bare last number
    start: int
    end: int


def final_answer(text: str) -> str | None:
    """What a reply gives as its answer, as written. None if it gives none."""
    return stated.answer if (stated := last_stated(text)) else None


def last_stated(text: str, in_words: bool = False) -> Stated | None:
    """The last answer that is marked as one, or else the last number or formula. Positions count in `text`.

    "The answer is unique" states nothing, unless the answer is expected `in_words` or there is nothing else.
    """
    tail = without_thinking(text)[-_TAIL:]
    boxes = list(_boxes(tail))
    starts = [box.start for box in boxes]
    marked = [mark for mark in _marked(tail) if bisect_left(starts, mark.start) == bisect_left(starts, mark.end)]
    firm = boxes + [mark for mark in marked if mark.format == "tags" or _looks_like_maths(mark.answer)]
    last = _with_alternatives(tail, sorted(firm, key=lambda each: each.start)) if firm else None
    if last is None:
        wordy = max(marked, key=lambda each: each.start, default=None)
        last = wordy if wordy and (in_words or not re.search(r"\d", tail[wordy.start :])) else _unmarked(tail)
    if last is None or len(last.answer) > MAX_ANSWER:
        return None
    shift = len(text) - len(tail)
    return last._replace(start=last.start + shift, end=last.end + shift)


def formats(text: str) -> set[str]:
    """How the final answer is marked. "The answer is \\boxed{3}" is marked in two ways."""
    if (last := last_stated(text)) is None or last.format is None:
        return set()
    shift = max(0, len(text) - _TAIL)
    around = (mark for mark in _marked(text[shift:]) if mark.start <= last.start - shift < mark.end)
    return {last.format, *(str(mark.format) for mark in around)}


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
    """Of nested boxes, the inner one."""
    for match in _BOX.finditer(text):
        end = match.end() if match[1] else _closing_brace(text, match.end())
        content = match[1].rstrip(".") if match[1] else text[match.end() : (end or 1) - 1].strip()
        if end and content:
            yield Stated(content, "boxed", match.start(), end)


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text[start : start + MAX_ANSWER + 1].partition("\\boxed")[0]):
        if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
            return start + brace.end()
    return None


def _marked(text: str) -> Iterator[Stated]:
    tags = list(_TAG.finditer(text))[-_MOST_MARKS:]
    for tag in tags:
        if content := tag[1].strip():
            inner = last_stated(content) if _WORD.search(content) and not _EVASIVE.search(content) else None
            yield Stated(inner.answer if inner else content, "tags", tag.start(), tag.end())
    for name, marker in _MARKERS.items():
        for match in list(marker.finditer(text))[-_MOST_MARKS:]:
            is_inside = any(tag.start() < match.start() < tag.end() for tag in tags)
            if is_inside or _CHECKING.search(text, max(0, match.start() - 20), match.start()):
                continue
            rest = text[match.end() : match.end() + MAX_ANSWER + 1]
            formula = re.match(_MATHS, rest, re.DOTALL) if rest.startswith(("\\[", "$$")) else None
            clause = formula[0] if formula else _CLAUSE_END.split(rest, maxsplit=1)[0]
            if "\n" in match[0] and not formula and "=" in clause and re.search(r"\d", rest[len(clause) :]):
                continue  # "Answer:" only heads the working
            if answer := _gist(_FILLERS.sub("", clause.strip(" *\r\t"))):
                yield Stated(answer, name, match.start(), match.end() + len(clause))


def _gist(clause: str) -> str:
    """Of a whole sentence, its number in bold or else its last. One that evades is left whole, and matches nothing."""
    if _EVASIVE.search(clause) or not _WORD.search(clause):
        return clause
    values = list(re.finditer(f"{_MATHS}|{_NUMBER}", clause))
    if not values or (len(values) == 1 and not values[0].start()):
        return re.split(r", (?=[a-z])", clause)[0]  # a number with its unit, or a word
    return next((value[0] for value in values if clause[: value.start()].endswith("**")), values[-1][0])


def _looks_like_maths(answer: str) -> bool:
    starts_so = re.match(r"[-\u2212+$€£√\\(\[{]|\.?\d|[A-Za-z] ?[-+=^]", answer)
    return bool(starts_so or (_EVASIVE.search(answer) and re.search(r"\d", answer)))


def _unmarked(text: str) -> Stated | None:
    bare = text.strip()
    if bare and "\n" not in bare and (" " not in bare or not re.search(r"(?<![\\A-Za-z{])[A-Za-z]{2}", bare)):
        return Stated(bare, None, 0, len(text))
    shift = max(0, len(text) - 2 * MAX_ANSWER)
    candidates = list(re.finditer(f"{_MATHS}|{_NUMBER}", text[shift:]))
    return (
        Stated(candidates[-1][0], None, shift + candidates[-1].start(), shift + candidates[-1].end())
        if candidates
        else None
    )

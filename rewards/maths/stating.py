"""Find the last answer that a reply states."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from anchordlm.rewards.fences import without_thinking

MAX_ANSWER = 1000  # characters; a longer one is not read as an answer
_TAIL = 20_000  # characters of a reply that are searched
_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|(?<= )([^\s$]+))")
_BETWEEN_BOXES = re.compile(
    r"(?:[\s$,;/]|\\[()\[\], ]|\\q?quad|\\text|[{}]|\b(?:or|and|maybe|possibly|perhaps)\b)*(?:\w *= *)?"
)
_MARKERS = {
    "hashes": re.compile(r"(?<!#)####(?!#)[ \t]*(.+)"),
    "tags": re.compile(r"<answer>\s*((?:(?!<answer>).){1,1000}?)\s*(?:</answer>|\Z)", re.DOTALL | re.IGNORECASE),
    "sentence": re.compile(r"(?:\b(?i:answer)(?:\W{0,3}is\b:?|\** ?[:=])|^A:)[\s*:]*(?=(.+))", re.MULTILINE),
}
_MATHS = r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|(?<!\\)\$(?! )((?:\\\$|[^$\n]){1,1000}?)(?<![ \\])\$(?!\d)"
_DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\}|\\,)\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = rf"(?:(?<![\w)])[-−])?\$?(?<![\w.])(?:\d+ \d+/\d+|(?:{_DIGITS})(?:/\d+)?)(?: ?%| (?:thousand|[mb]illion)\b)?"  # noqa: RUF001
_CLAUSE_END = re.compile(
    r"[.!;](?:\s|$)|, (?=[A-Za-z]{2})(?!or |and )| \((?=[A-Za-z]{2})| (?:because|since|which|as)\b"
)
_CHECKING = re.compile(r"(?i)\b(?:check|verify|confirm|test)\w* \w+ $")  # "To check our answer: ..."
_HEDGES = re.compile(r"(?i)(?:about|approximately|exactly|therefore|thus|then|equal to|simply|just),? +")


class Stated(NamedTuple):
    answer: str
    format: str | None  # a key of FORMATS; None for a bare last number
    start: int
    end: int


def final_answer(text: str) -> str | None:
    """What a reply gives as its answer, as written. None if it gives none."""
    return stated.answer if (stated := last_stated(text)) else None


def last_stated(text: str) -> Stated | None:
    """The last answer that is marked as one, or else the last number or formula. Positions count in `text`."""
    tail = without_thinking(text)[-_TAIL:]
    boxes = list(_boxes(tail))
    marked = [each for each in _marked(tail) if not any(each.start <= box.start < each.end for box in boxes)]
    # "The answer is unique" and a Markdown heading state nothing, if anything else does.
    firm = boxes + [each for each in marked if each.format == "tags" or _looks_like_maths(each.answer)]
    last = max(firm, key=lambda each: each.start, default=None) or _unmarked(tail, marked)
    if last is None or len(last.answer) > MAX_ANSWER:
        return None
    shift = len(text) - len(tail)
    return last._replace(start=last.start + shift, end=last.end + shift)


def formats(text: str) -> set[str]:
    """How the final answer is marked. "The answer is \\boxed{3}" is marked in two ways."""
    if (last := last_stated(text)) is None or last.format is None:
        return set()
    shift = max(0, len(text) - _TAIL)
    around = (each for each in _marked(text[shift:]) if each.start <= last.start - shift < each.end)
    return {last.format, *(str(each.format) for each in around)}


def _boxes(text: str) -> Iterator[Stated]:
    """Boxes with only "or", "and" or a comma between them are one answer, so listing guesses earns nothing."""
    group: list[Stated] = []
    position = 0
    while match := _BOX.search(text, position):
        end = match.end() if match[1] else _closing_brace(text, match.end())
        position = end or match.end()
        content = match[1].rstrip(".") if match[1] else text[match.end() : position - 1].strip()
        if not end or not content:
            continue
        if "\\boxed" in content:  # read the inner one
            position = match.end()
            continue
        if group and not _BETWEEN_BOXES.fullmatch(text[group[-1].end : match.start()][:100].replace("\n\n", "¶")):
            yield _merged(group)
            group = []
        group.append(Stated(content, "boxed", match.start(), end))
    if group:
        yield _merged(group)


def _merged(group: list[Stated]) -> Stated:
    return Stated(", ".join(dict.fromkeys(box.answer for box in group)), "boxed", group[0].start, group[-1].end)


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text[start : start + MAX_ANSWER + 1]):
        if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
            return start + brace.end()
    return None


def _marked(text: str) -> Iterator[Stated]:
    for name, marker in _MARKERS.items():
        for match in marker.finditer(text):
            if name == "sentence" and _CHECKING.search(text, max(0, match.start() - 20), match.start()):
                continue
            rest = text[match.start(1) : min(match.end(1), match.start(1) + MAX_ANSWER + 1)]
            clause = rest if name == "tags" else _CLAUSE_END.split(rest, maxsplit=1)[0]
            if name == "sentence" and clause.strip() in ("\\[", "$$"):  # a formula on lines of its own
                formula = re.match(_MATHS, text[match.start(1) :][: MAX_ANSWER + 1], re.DOTALL)
                clause = formula[0] if formula else clause
            if answer := _HEDGES.sub("", clause.strip(" *\r\t\n"), count=1):
                yield Stated(answer, name, match.start(), match.start(1) + len(clause))


def _looks_like_maths(answer: str) -> bool:
    return bool(re.match(r"[-−+$€£\\(\[{]|\.?\d(?!\d*\. )|[A-Za-z] ?[-+=^]", answer))  # noqa: RUF001


def _unmarked(text: str, wordy: list[Stated]) -> Stated | None:
    if wordy and not re.search(r"\d", (last := max(wordy, key=lambda each: each.start)).answer + text[last.end :]):
        return last
    bare = text.strip()
    if bare and "\n" not in bare and (" " not in bare or not re.search(r"(?<![\\A-Za-z{])[A-Za-z]{2}", bare)):
        return Stated(bare, None, 0, len(text))
    found = list(re.finditer(f"{_MATHS}|{_NUMBER}", text[-2 * MAX_ANSWER :]))
    shift = max(0, len(text) - 2 * MAX_ANSWER)
    return Stated(found[-1][0], None, shift + found[-1].start(), shift + found[-1].end()) if found else None

"""Tell code from the prose around it, in any human language, where a reply has no fences."""

import keyword
import re
from itertools import pairwise

from anchordlm.rewards.demos import is_stray
from anchordlm.rewards.fences import hide_literals, reveal_literals
from anchordlm.rewards.parsing import is_valid, parse

_DECLARATION = r"(?:async +)?def \w|class \w+ *[(:]|import [\w.]+(?: as \w+)?(?:,|\s*$)|from [\w.]+ import\b|@\w"
_ASSIGNMENT = r"[\w.]+(?:\[.{0,99}\])?(?:, *[\w.]+)*(?: *: *[\w.\[\], |]+)? *[-+*/]?=(?!=)"
_CALL = r"[\w.]+\((?!.*\) *(?:-|=>|[A-Za-z]))"
_OPENS_CODE = re.compile(rf"{_DECLARATION}|{_ASSIGNMENT}|{_CALL}|[)\]}}#]|[rbf]?(?:\"\"\"|\'\'\')")
_LEAD_IN = re.compile(r"\A[^\W\d][^\n=()]{0,200}?: +(?=def \w+\()")  # on the code's own line
_BULLET = re.compile(r"\s*(?:[-*+•]|\d+[.)]) +[^\d\s(]")
_SENTENCE = re.compile(r"(?:#+ |\d\. )?[*_`(]{0,3}[A-Z][\w'\u2019]*(?:[,:*_`]* +[`*(]*\w|[*_]*[:!.]?[*_]*\s*$)")
_OTHER_TALK = re.compile(r"(?:[-*] |\d+[.)] )[^\W\d]|[*_# ]{0,9}[^\x00-\x7f]|[a-z]+,?(?: [\w'`,()-]+){2,}[.:!]\s*$")


def is_talk(line: str) -> bool:
    """Whether a line reads as a sentence or a heading, and doesn't end as code in a language with braces does."""
    reads_so = _SENTENCE.match(line[:200]) or _OTHER_TALK.match(line[:500])
    return bool(reads_so) and " = " not in line[:40] and not line.rstrip().endswith(tuple(";{}(,"))


def bare_blocks(text: str) -> list[str]:
    """Return the runs of Python between lines of prose. Broken code is code, and stays as it is."""
    blocks: list[list[str]] = [[]]
    text, depth = _LEAD_IN.sub("", re.sub(r"\A (?=\S)", "", text), count=1), 0
    for hidden in hide_literals(text, "()[]{}#\n").split("\n"):  # so a string of several lines counts as one
        line, has_begun = reveal_literals(hidden), bool(blocks[-1])
        if not (depth or (has_begun and blocks[-1][-1].endswith("\\"))) and _is_prose(line, has_begun):
            blocks.append([])
        elif has_begun or line.strip():
            blocks[-1].append(line)
            code = hidden.partition("#")[0]
            depth = max(0, depth + sum(map(code.count, "([{")) - sum(map(code.count, ")]}")))
    return ["\n".join(lines) + "\n" for lines in blocks if any(line.strip()[:1] not in ("", "#") for line in lines)]


def _is_prose(line: str, follows_code: bool) -> bool:
    line = line[:500].partition("\n")[0].rstrip()
    if not line or line[0].isspace():
        return not follows_code and bool(_BULLET.match(line))
    words = re.sub(r"[,.:](?= |$)", " , ", re.sub(r"""".*?"|'.*?'|#.*""", " , ", line)).split()
    # As in "if the list is empty": Python never puts two names side by side.
    has_phrase = any(all(word.isalpha() and not keyword.iskeyword(word) for word in pair) for pair in pairwise(words))
    if _OPENS_CODE.match(line):  # but "Time = O(n), where n is the length." and "f(1) = 2" are no code
        is_sentence = has_phrase and re.fullmatch(r"\w+ = [^\"']*\.", line)
        return bool(is_sentence or re.fullmatch(r"\w+\([^=]*\) = [^=]+", line))
    if is_valid(line):
        return all(map(is_stray, parse(line).body))
    return has_phrase or not keyword.iskeyword(re.split(r"\W", line)[0])

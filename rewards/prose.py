"""Tell Python from the prose around it, in any human language, where a reply has no fences."""

import keyword
import re
from itertools import pairwise

from anchordlm.rewards.demos import is_stray
from anchordlm.rewards.parsing import is_valid, parse

_OPENS_CODE = re.compile(
    r"(?:async +)?def \w|class \w+ *[(:]|import [\w.]+(?: as \w+)?(?:,|\s*$)|from [\w.]+ import\b|@\w|"
    r"[\w.]+(?:\[.{0,99}\])?(?:, *[\w.]+)*(?: *: *[\w.\[\], |]+)? *[-+*/]?=(?!=)|[\w.]+\((?!.*\) *(?:-|=>|[A-Za-z]))|"
    r"[)\]}#]|[rbf]?(?:\"\"\"|''')"
)
_LEAD_IN = re.compile(r"\A[^\W\d][^\n=()]{0,200}?: +(?=def \w+\()")  # on the code's own line
_BULLET = re.compile(r"\s*(?:[-*+•]|\d+[.)]) +[^\d\s(]")
_QUOTED = re.compile(r"""\"\"\"|'''|"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+'|#.*|[()\[\]{}]|["'].*""")


def bare_blocks(text: str) -> list[str]:
    """The runs of code between lines of prose. Broken code is code, and stays as it is."""
    blocks: list[list[str]] = [[]]
    quote, depth = "", 0
    for line in _LEAD_IN.sub("", re.sub(r"\A (?=\S)", "", text), count=1).split("\n"):
        has_begun = bool(blocks[-1])
        if not (quote or depth or (has_begun and blocks[-1][-1].endswith("\\"))) and _is_prose(line, has_begun):
            blocks.append([])
        elif has_begun or line.strip():
            blocks[-1].append(line)
            quote, depth = _still_open(line, quote, depth)
    return ["\n".join(lines) + "\n" for lines in blocks if any(line.strip()[:1] not in ("", "#") for line in lines)]


def _is_prose(line: str, follows_code: bool) -> bool:
    line = line[:500].rstrip()
    if not line or line[0].isspace():
        return not follows_code and bool(_BULLET.match(line))
    words = re.sub(r"[,.:](?= |$)", " , ", re.sub(r"""".*?"|'.*?'|#.*""", " , ", line)).split()
    # As in "if the list is empty": Python never puts two names side by side.
    has_phrase = any(all(word.isalpha() and not keyword.iskeyword(word) for word in pair) for pair in pairwise(words))
    if _OPENS_CODE.match(line):  # but "Time = O(n), where n is the length." and "f(1) = 2" are no code
        return (has_phrase and bool(re.fullmatch(r"\w+ = [^\"']*\.", line))) or bool(
            re.fullmatch(r"\w+\([^=]*\) = [^=]+", line)
        )
    if is_valid(line):
        return all(map(is_stray, parse(line).body))
    return has_phrase or not keyword.iskeyword(re.split(r"\W", line)[0])


def _still_open(line: str, quote: str, depth: int) -> tuple[str, int]:
    """The long string and the number of brackets that are open after this line."""
    at = 0
    while True:
        if quote:
            if (at := line.find(quote, at) + 3) == 2:
                return quote, depth
            quote = ""
        if not (token := _QUOTED.search(line, at)):
            return quote, depth
        at, quote = token.end(), token[0] if token[0] in ('"""', "'''") else ""
        depth = max(0, depth + (token[0] in ("(", "[", "{")) - (token[0] in (")", "]", "}")))

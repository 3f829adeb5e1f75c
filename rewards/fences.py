"""Tell a reply's code from its talk, in any language."""

import re
import textwrap
from collections.abc import Callable, Collection
from itertools import takewhile

_FENCE = re.compile(r"(?P<before>.*?)(?:```+|^ {0,8}~~~+)(?P<after>.*)")
_WRAPPERS = re.compile(
    r"</?(?:answer|code)>|\[(?:BEGIN|DONE|/?PYTHON)\] ?"
)  # what some prompts teach in place of fences
_SENTENCE = re.compile(r"(?:#+ |\d\. )?[*_`(]{0,3}[A-Z][\w'\u2019]*(?:[,:*_`]* +[`*(]*\w|[*_]*[:!.]?[*_]*\s*$)")
_TAG = re.compile(r"[\w+#.-]*")


def without_thinking(text: str) -> str:
    return text.rpartition("</think>")[2]


def is_talk(line: str) -> bool:
    """A line that reads as a sentence or a heading, and doesn't end as code does."""
    return bool(_SENTENCE.match(line[:200])) and " = " not in line[:40] and not line.rstrip().endswith(tuple(";{}(,"))


def after_talk(text: str, is_talk: Callable[[str], bool] = is_talk) -> str:
    """Without the sentences at its start."""
    lines = text.split("\n")
    opening = list(takewhile(lambda line: not line.strip() or is_talk(line), lines))
    return "\n".join(lines[len(opening) :]) if "".join(opening).strip() else text


def code_blocks(text: str, tags: Collection[str], is_code: Callable[[str], bool]) -> list[str]:
    """The blocks with one of `tags` or none. The first fence may be missing, if `is_code` takes what precedes it."""
    blocks: list[tuple[str, list[str]]] = []
    lines: list[str] = []
    tag: str | None = None  # None outside a block
    first = True
    for line in (text if "```" in text else _WRAPPERS.sub("\n```\n", text)).split("\n"):
        fence = _FENCE.match(line) if "```" in line or "~~~" in line else None
        if tag is not None and fence and not fence["after"].strip() and not fence["before"].lstrip().startswith("#"):
            blocks.append((tag, [*lines, fence["before"]]))
            tag = None
        elif tag is not None or not fence:
            lines.append(line)
        elif first and not fence["after"].strip() and is_code("\n".join([*lines, fence["before"]])):
            blocks.append(("", [*lines, fence["before"]]))  # the prompt opened this block
        else:
            tag, lines = _open(fence["after"].strip(), tags)
            if lines and "```" in lines[0]:  # it closes on the same line
                blocks.append((tag, [lines[0].partition("```")[0]]))
                tag = None
        first = first and not fence
    if tag is not None:
        blocks.append((tag, lines))
    code = ["\n".join(lines).rstrip() + "\n" for tag, lines in blocks if tag in ("", *tags)]
    return [block for block in code if block.strip()]


def _open(rest: str, tags: Collection[str]) -> tuple[str, list[str]]:
    """The tag, and any code on the fence's own line. A first keyword is not taken for a tag."""
    word, _, more = rest.partition(" ")
    if word.lower() in tags:
        return word.lower(), [more] if more.strip() and not re.match(r"\w+=|\{", more) else []
    return (word.lower(), []) if _TAG.fullmatch(rest) else ("", [rest])


def unindent(block: str) -> str:
    """For a block that is indented as a whole, as in a list. Any other stays exactly as it is."""
    return textwrap.dedent(block) if block.lstrip("\n")[:1].isspace() else block

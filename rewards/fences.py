"""Find the code blocks in a reply."""

import re
import textwrap
from collections.abc import Callable, Collection

_FENCE = re.compile(r"(?P<before>.*?)(?P<fence>```+|^\s*~~~+)(?P<after>.*)")
_TAG = re.compile(r"[\w+#.-]*")


def without_thinking(text: str) -> str:
    return re.split(r"</think>(?=\s|$)", text)[-1]


def code_blocks(text: str, tags: Collection[str], is_code: Callable[[str], bool]) -> list[str]:
    """The blocks with one of `tags` or none. The first fence may be missing, if `is_code` takes what precedes it."""
    blocks: list[tuple[str, list[str]]] = []
    lines: list[str] = []
    tag: str | None = None  # None outside a block
    first = True
    for line in text.split("\n"):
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
    found = ["\n".join(lines).rstrip() + "\n" for tag, lines in blocks if tag in ("", *tags)]
    return [block for block in found if block.strip()]


def _open(rest: str, tags: Collection[str]) -> tuple[str, list[str]]:
    """The tag, and any code on the fence's own line. A first keyword is not taken for a tag."""
    word, _, more = rest.partition(" ")
    if word.lower() in tags:
        return word.lower(), [more] if more.strip() and not re.match(r"\w+=|\{", more) else []
    return (word.lower(), []) if _TAG.fullmatch(rest) else ("", [rest])


def unindent(block: str) -> str:
    """For a block that is indented as a whole, as in a list. Any other stays exactly as it is."""
    return textwrap.dedent(block) if block.lstrip("\n")[:1].isspace() else block

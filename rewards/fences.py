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
_OTHER_TALK = re.compile(r"(?:[-*] |\d+[.)] )[^\W\d]|[*_# ]{0,9}[^\x00-\x7f]|[a-z]+,?(?: [\w'`,()-]+){2,}[.:!]\s*$")
_END_TOKEN = re.compile(
    r"<(?:[|\uff5c](?:endoftext|end_of_text|end.of.sentence|eot_id|im_end|role_end|end|eos|EOT)[|\uff5c]|end_of_turn|eos)>"
    r"""(?!["'`])"""
)
_PADDING = ("</s>", "<pad>", "<|pad|>", "[PAD]", "[SEP]")  # these could be markup, so they count only at the end
_TAG = re.compile(r"[\w+#.-]*")


def without_thinking(text: str) -> str:
    return text.rpartition("</think>")[2]


def without_end_tokens(text: str) -> str:
    """Other tools save a reply with its end tokens. One that is quoted is text."""
    end = match.start() if (match := _END_TOKEN.search(text)) else len(text)
    while token := next(
        (token for token in _PADDING if text.endswith((token, f"{token} ", f"{token}\n"), 0, end)), None
    ):
        end = text.rindex(token, 0, end)
    return text[:end]


def is_talk(line: str) -> bool:
    """A line that reads as a sentence or a heading, and doesn't end as code does."""
    reads_so = _SENTENCE.match(line[:200]) or _OTHER_TALK.match(line[:500])
    return bool(reads_so) and " = " not in line[:40] and not line.rstrip().endswith(tuple(";{}(,"))


def after_talk(text: str) -> str:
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

"""Take a model's reply apart: its thinking, its end tokens, its prose, and its blocks of code in any language.

Markup that stands inside a string or a comment is part of the code, and ends nothing.
"""

import re
import textwrap
from collections.abc import Callable, Collection
from typing import NamedTuple

from markdown_it import MarkdownIt

_MARKDOWN = MarkdownIt("zero").enable(["fence", "blockquote"]).disable(["normalize", "inline", "text_join"])
# A quote ends at the first line without ">". Markdown lets it run on, which takes quadratic time to parse.
_MARKDOWN.block.ruler.push("end_of_quote", lambda *_: True, {"alt": ["blockquote"]})
_LITERAL = re.compile(
    r"""(?:^[ >\t]*+|(?<=[=(\[,:+])\ *+|(?<=return\ )|(?<=\ in\ ))[rbfRBF]{0,2}(?P<quotes>"{3}|'{3})  # a long string
        (?!(?:(?!(?P=quotes))[^`])*+^```\s(?s:(?!(?P=quotes)).)*?```\w)  # unless its block ends before it does
        (?>(?s:.*?)(?P=quotes))(?!\w)
    | (?<![\w\\])[rbfRBF]{0,2}(?:"(?:\\.|[^"\\\n])*+"|'(?:\\.|[^'\\\n])*+')(?![\w(])  # a short string
    | (?<!\S)\#(?!\#\#).{0,200}+(?=\n(?:>\ )*+[ \t])  # a comment within a function
    | (?:(?<!\S)\#\ |(?:^|(?<=[;{}]))[ >\t]*+//)[^\n#]{0,200}(?<![\w.)`>])(?:<[\w/|]|`|\[[A-Z/]).*  # or about markup
    | ^[ >\t]*+/\*(?s:.*?)(?:\*/|\Z)  # a long comment
    | ^@@.*\n(?:[-+ \\].*\n|\r?\n)*+  # the lines of a diff
    | (?<!`)(?P<ticks>``?)(?P<inline>(?:def|class|import)\ [^`]++|[^`\n]++)(?P=ticks)(?!`)  # inline code""",
    re.MULTILINE | re.VERBOSE,
)
_PLACEHOLDERS = {mark: chr(0xFDD0 + index) for index, mark in enumerate("`~<[](){}#\n")}  # Unicode's "noncharacters"
_CODE_TAG = re.compile(r'</?(?:answer|code(?: class="[\w -]*")?)>|\[(?:BEGIN|DONE|/?PYTHON)\] ?')  # in place of fences
_END_OF_THINKING = re.compile(r"</(?:seed:)?think(?:ing)?>|\[/THINK\]|final<\|message\|>|assistantfinal|<channel\|>")
_CHAT_END = r"<[|\uff5c](?:end_?of_?(?:text|turn)|end.of.sentence|eo[tm]_id|im_end|role_end|eos|eot|EOT|return|call)"
_FILE_END = r"<\|?(?:fim_(?:pad|prefix|suffix)|file_sep(?:arator)?|repo_name)\|?>|<(?:end_of_turn|eos|turn\|)>"
# Code Llama spells <EOT> with a space, which is no indent. gpt-oss ends its thinking with <|end|>, too.
_END_TOKEN = re.compile(rf"{_CHAT_END}[|\uff5c]>|{_FILE_END}|<EOT>| (?<=\n )<EOT>|<\|end\|>(?!\s*<\|start\|>assistant)")
_PADDING = ("</s>", "<pad>", "<|pad|>", "[PAD]", "[SEP]")  # these could be markup, so they count only at the end
_SENTENCE = re.compile(r"(?:#+ |\d\. )?[*_`(]{0,3}[A-Z][\w'\u2019]*(?:[,:*_`]* +[`*(]*\w|[*_]*[:!.]?[*_]*\s*$)")
_OTHER_PROSE = re.compile(r"(?:[-*] |\d+[.)] )[^\W\d]|[*_# ]{0,9}[^\x00-\x7f]|[a-z]+,?(?: [\w'`,()-]+){2,}[.:!]\s*$")


class Block(NamedTuple):
    code: str
    is_closed: bool


def hide_literals(text: str, marks: str = "`~<[") -> str:
    """Replace `marks` with placeholders in strings, comments, diffs and inline code, so that no search finds them."""
    table = {ord(mark): _PLACEHOLDERS[mark] for mark in marks}
    return _LITERAL.sub(lambda literal: literal[0].translate(table), text)


def reveal_literals(text: str) -> str:
    """Undo `hide_literals`."""
    return text if text.isascii() else text.translate({ord(stand_in): mark for mark, stand_in in _PLACEHOLDERS.items()})


def without_thinking(text: str) -> str:
    """Return the part of a reply that follows its thinking."""
    if not _END_OF_THINKING.search(text):
        return text
    ends = [match.end() for match in _END_OF_THINKING.finditer(hide_literals(text))]
    return text[max(ends, default=0) :]


def without_end_tokens(text: str, prefix: str = "") -> str:
    """Cut a reply at its first end token, which other tools leave in. `prefix` is the code that the reply continues."""
    if (match := _END_TOKEN.search(text)) and match.end() < len(text):  # then it may stand inside code
        match = _END_TOKEN.search(hide_literals(prefix + text)[len(prefix) :])
    end = match.start() if match else len(text)
    while tokens := [token for token in _PADDING if text.endswith((token, f"{token} ", f"{token}\n"), 0, end)]:
        end = text.rindex(tokens[0], 0, end)
    return text[:end]


def code_blocks(text: str, tags: Collection[str] = (), is_code: Callable[[str], bool] | None = None) -> list[Block]:
    """Return the fenced blocks that have one of `tags` or no tag, or all blocks if no tags are given.

    If `is_code` accepts the text before the first fence, that fence closes a block which the prompt opened.
    """
    hidden = hide_literals(text)
    if "```" not in hidden:
        hidden = _CODE_TAG.sub("\n```\n", hidden)
    before, fence, after = hidden.partition("```")
    if is_code and fence and not after.partition("\n")[0].strip() and is_code(reveal_literals(before)):
        hidden = f"```\n{hidden}"  # the prompt opened the first block
    lines = (_with_fences_apart(line, tags) if "```" in line else line for line in hidden.split("\n"))
    blocks = []
    for token in _MARKDOWN.parse("\n".join(lines).removesuffix("\n") + "\n"):
        if token.map and token.type == "fence" and (not tags or token.info.strip().lower() in ("", *tags)):
            is_closed = len(range(*token.map)) == token.content.count("\n") + 2
            blocks.append(Block(reveal_literals(token.content), is_closed))
    return [block for block in blocks if block.code.strip()]


def _with_fences_apart(line: str, tags: Collection[str]) -> str:
    """Give each fence its own line, as Markdown requires. Models also put one after prose or next to code."""
    quote = re.findall(r"^(?: *+>){0,9}", line)[0]
    before, *parts = re.split(r"(```+)", line.removeprefix(quote))
    lines = [before]
    for fence, after in zip(parts[::2], parts[1::2], strict=True):
        tag, _, code = after.strip().partition(" ")
        if re.fullmatch(r"""[\w+#.:/-]*(?: +(?:\w+=["'\d]|\{).*)?""", after.strip()):  # a tag, and any attributes
            lines.append(fence + tag)
        elif tag.lower() in tags:
            lines += [fence + tag, code]
        else:
            lines += [fence, after.strip()]
    return "\n".join(quote + line for line in lines if line.strip())


def inline_code(text: str) -> list[str]:
    """Return the code between single backticks. Its line ends stay, where Markdown would make spaces of them."""
    return [literal["inline"] + "\n" for literal in _LITERAL.finditer(text) if literal["inline"]]


def unindent(code: str) -> str:
    """Dedent a block that is indented as a whole, as in a list. Any other stays exactly as it is."""
    return textwrap.dedent(code) if code.lstrip("\n")[:1].isspace() else code


def reads_as_prose(line: str) -> bool:
    """Return whether a line reads as a sentence or a heading, and doesn't end as a line of C or Java does."""
    is_sentence = _SENTENCE.match(line[:200]) or _OTHER_PROSE.match(line[:500])
    return bool(is_sentence) and " = " not in line[:40] and not line.rstrip().endswith(tuple(";{}(,"))

"""AnchorTree: weigh a text's tokens by their place in its syntax tree, as AnCoder does (Xue et al., 2026).

`leaves` parses code in any of the six languages, and `token_weights` turns its leaves into a weight for each token.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from itertools import dropwhile
from time import thread_time
from typing import Literal, NamedTuple

from pydantic import Field
from tree_sitter import Language, Node, Parser

from anchordlm.core.task import LANGUAGES, Task
from anchordlm.utils.errors import InputError, suggest
from anchordlm.utils.logging import log
from anchordlm.utils.validation import Settings

MAX_CHARACTERS = 2_000_000
_MAX_INDENTS = 300  # the Python grammar overruns a buffer, and crashes, at about 500 levels
_ALWAYS_FAST = 8192  # bytes of code that no grammar is slow on
_CHUNK = 256  # bytes that a parser reads between two looks at the clock
_BASE_SECONDS, _SECONDS_PER_BYTE = 0.5, 4e-6  # of CPU time that a parse may take; valid code needs a twentieth of it
MARKDOWN = "markdown"  # in place of a language: only fenced blocks are code
SUFFIXES = {
    **dict.fromkeys([".py", ".pyi"], "python"),
    **dict.fromkeys([".js", ".mjs", ".cjs", ".jsx"], "javascript"),
    **dict.fromkeys([".cpp", ".cc", ".cxx", ".hpp", ".h"], "cpp"),
    **{".java": "java", ".go": "go", ".rs": "rust", ".md": MARKDOWN},
}
_TAGS = {
    **{suffix[1:]: language for suffix, language in SUFFIXES.items() if language != MARKDOWN},
    **{language: language for language in LANGUAGES},
    **{"python3": "python", "c++": "cpp", "golang": "go"},
}
# A fence stands on a line of its own or, if it names a language, at the end of a sentence.
_FENCE = re.compile(
    r"(?:^[ \t]*+|(?<!`)(?=```\w++\r?$))(?P<bar>```++|~~~++)[ \t]*+(?P<tag>[\w+#.-]*+)[^`\n]*+$", re.MULTILINE
)
_INDENT = re.compile(r"^(?:[ \t\f]|\\\r?\n)*", re.MULTILINE)
# The Python grammar takes quadratic time on a long run of comments, so such a run is parsed as one line.
_COMMENT_LINES = re.compile(r"(?:^[ \t]*+#.*+\n(?:[ \t\r]*+\n)*+){100,}", re.MULTILINE)
# Named nodes that hold plain text. Each counts as one leaf, since its children cover only a part of it.
_TEXT = re.compile(r"comment$|_content$|_fragment$|^char(acter)?_literal$|^rune_literal$|^regex$|^jsx_text$")
_KEYWORD_TYPES = {"primitive_type", "void_type", "boolean_type", "null_literal", "mutable_specifier"}
_WORD = re.compile(r"#?[^\W\d_]\w*")

Kind = Literal["keyword", "identifier", "text", "other"]  # text is a comment, or what a string holds
ANCHOR_KINDS = ("keyword", "identifier")


@dataclass(slots=True, eq=False, repr=False)
class Scope:
    """An inner node of the tree. `head` spans its first child that is a keyword or identifier, such as `for`."""

    outer: "Scope | None"
    head: tuple[int, int] | None = None


class Leaf(NamedTuple):
    start: int
    end: int
    kind: Kind
    depth: int  # a child of the root has 1
    parent: Scope

    @property
    def is_anchor(self) -> bool:
        return self.kind in ANCHOR_KINDS

    def ancestors(self) -> Iterator[tuple[int, int]]:
        """Yield the span of the head of each node above this leaf, nearest first."""
        scope: Scope | None = self.parent
        while scope:
            if scope.head and scope.head[0] != self.start:
                yield scope.head
            scope = scope.outer


def leaves(text: str, language: str) -> list[Leaf]:
    """Return a text's leaves in order, also where its code has syntax errors.

    If the text is a reply with fenced blocks, only the code in those blocks has leaves.
    """
    check_language(language)
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"The text has over {MAX_CHARACTERS:,} characters, too many to parse. Split it.")
    text = text.encode(errors="replace").decode()  # half a surrogate pair becomes one other character
    text = re.sub("\r(?!\n)", "\n", text)
    fences, all_leaves = list(_FENCE.finditer(text)), []
    if language != MARKDOWN:
        root = parse(text, language)
        fences = list(dropwhile(lambda fence: fence["bar"][0] == "~" and not fence["tag"], fences))  # underlines
        if not fences or _is_quoted(root, len(text[: fences[0].start("bar")].encode())):
            return _walk(root, text, 0)
        if not fences[0]["tag"]:  # it may close a block that the prompt opened
            all_leaves = _leaves_if_code(text[: fences[0].start()], language)
            if all_leaves:
                fences = fences[1:]
    for tag, start, end in _blocks(fences, len(text)):
        if inner := _TAGS.get(tag) if tag else language.replace(MARKDOWN, "python"):
            all_leaves += _walk(parse(text[start:end], inner), text[start:end], start)
    return all_leaves


def _leaves_if_code(text: str, language: str) -> list[Leaf]:
    """Return no leaves for text that has a syntax error, or only bare words, which are more likely prose."""
    root = parse(text, language)
    found = [] if root.has_error else _walk(root, text, 0)
    return found if any(leaf.kind == "other" for leaf in found) else []


def check_language(language: str) -> None:
    if language not in (*LANGUAGES, MARKDOWN):
        raise InputError(f"Unknown language '{language}'. {suggest(language, [*LANGUAGES, MARKDOWN])}")


def _blocks(fences: list[re.Match[str]], size: int) -> Iterator[tuple[str, int, int]]:
    """Yield each fenced block's tag, start and end. A block that is never closed runs to the end of the text."""
    opening = None
    for fence in fences:
        if opening is None:
            opening = fence
        elif not fence["tag"] and fence["bar"].startswith(opening["bar"]):
            yield opening["tag"].lower(), opening.end(), fence.start()
            opening = None
    if opening:
        yield opening["tag"].lower(), opening.end(), size


def _is_quoted(root: Node, byte: int) -> bool:
    """Whether a fence lies in a string or a comment, where it doesn't make a source file a reply."""
    node = root.descendant_for_byte_range(byte, byte + 3)
    if node is None or not _TEXT.search(node.type):
        return False
    return node.type.endswith("comment") or not (node.parent and node.parent.has_error)


def parse(code: str, language: str) -> Node:
    """Return the root of the code's tree. Code that would crash the parser, or keep it busy for long, is refused."""
    if language == "python":
        if len(set(_INDENT.findall(code))) > _MAX_INDENTS:
            raise InputError(f"The code is indented in over {_MAX_INDENTS} ways, which is too deep to parse.")
        code = _COMMENT_LINES.sub(lambda run: run[0][:-1].replace("\n", " ") + "\n", code)
    source, parser = code.encode(), Parser(_grammar(language))
    size = _ALWAYS_FAST
    while size < len(source):  # try ever longer prefixes, since a parser's work at the very end can't be interrupted
        size *= 2
        _refuse_if_slow(parser, source[:size])
    return parser.parse(source).root_node


def _refuse_if_slow(parser: Parser, source: bytes) -> None:
    """Parse against a deadline, since unclosed comments, strings or brackets can take quadratic time."""
    deadline = thread_time() + _BASE_SECONDS + _SECONDS_PER_BYTE * len(source)
    parser.parse(lambda start, _: source[start : start + _CHUNK] if thread_time() < deadline else b"")
    if thread_time() >= deadline:
        raise InputError("The code can't be parsed in time: it has too many unclosed comments, strings or brackets.")


@cache
def _grammar(language: str) -> Language:
    return Language(import_module(f"tree_sitter_{language}").language())


def _walk(root: Node, code: str, offset: int) -> list[Leaf]:
    """Collect a tree's leaves without recursion, since a tree may be deeper than Python's stack."""
    source, all_leaves, byte = code.encode(), [], 0
    stack: list[tuple[Node, int, Scope]] = [(root, 0, Scope(None))]
    while stack:
        node, depth, parent = stack.pop()
        is_text = node.is_named and bool(_TEXT.search(node.type))
        if node.child_count and not is_text:
            scope = Scope(parent)
            stack += [(child, depth + 1, scope) for child in reversed(node.children)]
        elif depth and (word := source[node.start_byte : node.end_byte].decode().removesuffix("\r")):
            offset += len(source[byte : node.start_byte].decode())
            byte = node.start_byte
            all_leaves.append(Leaf(offset, offset + len(word), "text" if is_text else _kind(node, word), depth, parent))
            if all_leaves[-1].is_anchor and not parent.head:
                parent.head = all_leaves[-1][:2]
    return all_leaves


def _kind(node: Node, word: str) -> Kind:
    if "identifier" in node.type or node.type == "label_name":
        return "identifier"
    spells_itself = not node.is_named or node.type == word.lower() or node.type in _KEYWORD_TYPES
    return "keyword" if spells_itself and _WORD.fullmatch(word) else "other"


# Weights

Offsets = Sequence[tuple[int, int]]  # the first character of each token, and the one after its last


class AnchorTree(Settings):
    """Weights for the tokens of code, by their place in its syntax tree, as in AnCoder (Xue et al., arXiv 2602.17688).

    `finetune.labels` and `warm_start.spans` can use them. A keyword or an identifier weighs `depth ** -decay`, where a
    top-level statement's own words have depth 1. All else weighs 0, comments and strings included. The paper only asks
    that weights never rise with depth, so this formula is ours. A token takes the greatest weight among its characters.

    The languages are Python, JavaScript, C++, Java, Go and Rust. In a reply with fences, only the fenced code counts.
    Code with syntax errors keeps the words that tree-sitter recovers.
    """

    decay: float = Field(default=0.5, ge=0, le=4)
    """How quickly the weight falls with depth, from 0 (not at all) to 4."""


def weight(leaf: Leaf, decay: float) -> float:
    """Return the paper's mu = omega * eta for a leaf. It is 1 for a top-level statement's own words.

    The paper asks only that eta never rises with depth, so the power law is ours. Unlike an exponential, it doesn't
    round to zero at any depth.
    """
    return max(1, leaf.depth - 1) ** -decay if leaf.is_anchor else 0.0


def token_weights(
    text: str, language: str, offsets: Offsets, decay: float, kinds: Collection[str] = ANCHOR_KINDS
) -> list[float]:
    """Give each token the greatest weight among its characters, so that every piece of a name has the name's weight."""
    by_character = _character_weights(text, language, decay, tuple(kinds))
    return [max(by_character[start:end], default=0.0) for start, end in offsets]


@lru_cache(maxsize=1)  # a long document is cut into rows, and each row asks for the same weights
def _character_weights(text: str, language: str, decay: float, kinds: tuple[str, ...]) -> list[float]:
    weights = [0.0] * len(text)
    try:
        text_leaves = leaves(text, language)
    except InputError as error:  # one such document mustn't stop a long run
        log.warning("The text that starts %.40r gets no anchor weights. %s", text[:40], error)
        return weights
    for leaf in text_leaves:
        if leaf.kind in kinds:
            weights[leaf.start : leaf.end] = [float(weight(leaf, decay))] * (leaf.end - leaf.start)
    return weights


def in_context(task: Task, answer: str, offsets: Offsets) -> tuple[str, str, list[tuple[int, int]]]:
    """Return the whole code that an answer is part of, its language, and the answer's offsets in that code.

    Parsed by itself, the filling of a hole or the continuation of a prompt would have the wrong depth.
    """
    before = after = ""
    if task.hole:
        before, after = task.hole.prefix, task.hole.suffix
    elif task.starter == task.prompt:
        before = task.starter
    language = task.language if task.is_code else MARKDOWN
    return before + answer + after, language, [(start + len(before), end + len(before)) for start, end in offsets]

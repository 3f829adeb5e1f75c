"""The examples in docstrings: they are a task's tests, and so must stay out of its prompt."""

import ast
import inspect
import io
import re
import tokenize
from collections.abc import Iterator

from anchordlm.rewards.parsing import parse

Documented = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
# From a prompt to the next blank line.
_EXAMPLES = re.compile(r"^[ \t]*>>>.*(?:\n(?![ \t]*$).*)*\n*", re.MULTILINE)
_MENTIONED = re.compile(f"{_EXAMPLES.pattern}|>>>.*", re.MULTILINE)  # also one that doctest would pass over
_QUOTED = re.compile(r"""([A-Za-z]*(\"{3}|'{3}|\"|'))(.*)\2""", re.DOTALL)


def examples(node: Documented) -> str:
    """Empty if its docstring has none."""
    text = ast.get_docstring(node) or ""
    blocks = (inspect.cleandoc(f"\n{block}") for block in _EXAMPLES.findall(text) if block.lstrip().startswith(">>> "))
    return "\n\n".join(blocks)


def without_examples(source: str) -> str:
    """Any string that stands alone counts as a docstring. One that has nothing else left goes, unless it is a body."""
    if ">>>" not in source:
        return source
    source = _without_commented_examples(source)
    lines = [line.encode() + b"\n" for line in source.split("\n")]  # the parser counts columns in bytes
    bodies = (getattr(node, "body", []) for node in statements(parse(source)))
    strings = [(node, len(body) == 1) for body in bodies for node in body if is_docstring(node)]
    for node, is_all in sorted(strings, key=lambda pair: (pair[0].lineno, pair[0].col_offset), reverse=True):
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        whole, tail = b"".join(lines[first : last + 1]), lines[last][node.end_col_offset :]
        head, literal = whole[: node.col_offset], whole[node.col_offset : len(whole) - len(tail)].decode()
        if ">>>" in literal:
            kept = _cleaned(literal, head.decode())
            if not kept and (is_all or head.strip() or tail.strip()):
                kept = '""'  # the code around it needs a statement here
            lines[first : last + 1] = [head + kept.encode() + tail if kept else b""]
    return b"".join(lines).decode()[:-1]


def statements(node: ast.AST) -> Iterator[ast.AST]:
    """A node and every statement in it. It is much quicker than `ast.walk`, since it enters no expression."""
    yield node
    for block in ("body", "orelse", "finalbody", "handlers", "cases"):
        for inner in getattr(node, block, ()):
            yield from statements(inner)


def _without_commented_examples(source: str) -> str:
    """A comment with a prompt goes, and so do the lines of comment right below it, which hold the output."""
    if not re.search(r"#.*>>>", source):  # tokenizing is slow
        return source
    lines, last_row = io.StringIO(source).readlines(), None
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type != tokenize.COMMENT:
            continue
        row, column = token.start
        code = lines[row - 1][:column].rstrip()
        if ">>>" in token.string or (last_row == row - 1 and not code and token.string.strip("# \t")):
            lines[row - 1], last_row = f"{code}\n" if code else "", row
    return "".join(lines)


def is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def _cleaned(literal: str, indent: str) -> str:
    if not (parts := _QUOTED.fullmatch(literal)) or len(parts[2]) < 3:
        return ""
    text = _MENTIONED.sub("", parts[3]).rstrip()
    text = re.sub(r"\n\s*(?:Examples?|Doctests?|Usage)\s*:*(?:\n\s*-+)?$", "", text, flags=re.IGNORECASE).rstrip()
    return f"{parts[1]}{text}\n{indent if indent.isspace() else ''}{parts[2]}" if text.strip() else ""

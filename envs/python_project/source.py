"""Cut up one Python file: take out its doctests, find its functions' bodies, and choose the code to show with each."""

import ast
import inspect
import io
import re
import tokenize
from collections import deque
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from anchordlm.envs.infill import code_lines
from anchordlm.rewards.parsing import FUNCTION_NODES, line_span, parse

Documented = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
_BLOCKS = ("body", "orelse", "finalbody", "handlers", "cases")  # the fields of a node that hold statements
# An example runs from >>> to the next blank line.
_EXAMPLES = re.compile(r"^[ \t]*>>>.*(?:\n(?![ \t]*$).*)*\n*", re.MULTILINE)
_MENTIONED = re.compile(f"{_EXAMPLES.pattern}|>>>.*", re.MULTILINE)  # also one that doctest would pass over
_QUOTED = re.compile(r"""([A-Za-z]*(\"{3}|'{3}|\"|'))(.*)\2""", re.DOTALL)


def examples(node: Documented) -> str:
    """Return the doctest examples in a node's docstring, or an empty string."""
    text = ast.get_docstring(node) or ""
    blocks = (inspect.cleandoc(f"\n{block}") for block in _EXAMPLES.findall(text) if block.lstrip().startswith(">>> "))
    return "\n\n".join(blocks)


def without_examples(source: str) -> str:
    """Remove the doctest examples from a file, since they are a task's tests and must stay out of its prompt.

    Any string that stands alone counts as a docstring. One that held only examples is removed, unless it is a body.
    """
    if ">>>" not in source:
        return source
    source = _without_commented_examples(source)
    lines = [line.encode() + b"\n" for line in source.split("\n")]  # the parser counts columns in bytes
    bodies = (getattr(node, "body", []) for node in statements(parse(source)))
    strings = [(node, len(body) == 1) for body in bodies for node in body if _is_docstring(node)]
    for node, is_whole_body in sorted(strings, key=lambda pair: (pair[0].lineno, pair[0].col_offset), reverse=True):
        first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
        whole, tail = b"".join(lines[first : last + 1]), lines[last][node.end_col_offset :]
        head, literal = whole[: node.col_offset], whole[node.col_offset : len(whole) - len(tail)].decode()
        if ">>>" in literal:
            kept = _docstring_without_examples(literal, head.decode())
            if not kept and (is_whole_body or head.strip() or tail.strip()):
                kept = '""'  # the code around it needs a statement here
            lines[first : last + 1] = [head + kept.encode() + tail if kept else b""]
    return b"".join(lines).decode()[:-1]


def statements(node: ast.AST, breadth_first: bool = False) -> Iterator[ast.AST]:
    """Yield a node and every statement in it. This is much quicker than `ast.walk`, since it enters no expression.

    The order decides which tasks an env gives, so changing it would keep stored runs from resuming.
    """
    waiting = deque([node])
    while waiting:
        node = waiting.popleft()
        yield node
        inner = [child for block in _BLOCKS for child in getattr(node, block, ())]
        if breadth_first:
            waiting.extend(inner)
        else:
            waiting.extendleft(reversed(inner))


def _without_commented_examples(source: str) -> str:
    """Remove each comment with >>> in it, and the lines of comment right below it, which hold the output."""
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


def _is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def _docstring_without_examples(literal: str, indent: str) -> str:
    """Rewrite a string literal without its examples and their heading. If nothing is left, return an empty string."""
    if not (parts := _QUOTED.fullmatch(literal)) or len(parts[2]) < 3:
        return ""
    text = _MENTIONED.sub("", parts[3]).rstrip()
    text = re.sub(r"\n\s*(?:Examples?|Doctests?|Usage)\s*:*(?:\n\s*-+)?$", "", text, flags=re.IGNORECASE).rstrip()
    return f"{parts[1]}{text}\n{indent if indent.isspace() else ''}{parts[2]}" if text.strip() else ""


class Function(NamedTuple):
    node: ast.FunctionDef | ast.AsyncFunctionDef
    owner: ast.ClassDef | None

    @property
    def name(self) -> str:
        return f"{self.owner.name}.{self.node.name}" if self.owner else self.node.name


def functions(tree: ast.Module) -> dict[str, Function]:
    """Find the top-level functions and the methods, by name. Of two with one name, such as overloads, the last wins."""
    every = (
        Function(node, top if isinstance(top, ast.ClassDef) else None)
        for top in tree.body
        for node in (top.body if isinstance(top, ast.ClassDef) else [top])
        if isinstance(node, FUNCTION_NODES)
    )
    return {function.name: function for function in every}


def _mentions(node: ast.AST) -> set[str]:
    """Return all the names, attributes and parameters within a node."""
    fields = {ast.Name: "id", ast.Attribute: "attr", ast.arg: "arg"}
    return {getattr(part, fields[type(part)]) for part in ast.walk(node) if type(part) in fields}


def _binds(node: ast.stmt) -> set[str]:
    """Return the names that a top-level statement defines or fills in."""
    if isinstance(node, (*FUNCTION_NODES, ast.ClassDef)):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
    if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        return {part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)}
    if isinstance(node, ast.If) and "__name__" in _mentions(node.test):
        return set()
    blocks = (getattr(node, "body", []), getattr(node, "orelse", []))
    return {name for block in blocks for part in block for name in _binds(part)}


class HoleCutter:
    """Cuts holes in the functions of one file. Lines are counted from 0, and a hole is a range of them."""

    def __init__(self, source: str) -> None:
        self.source, self.tree = source, parse(source)
        self.lines = re.findall(r".*\n|.+", source)
        self.functions = functions(self.tree)
        self._offsets = [0, *accumulate(map(len, self.lines))]
        self._code = set(code_lines(source))
        self._mentions = {node: _mentions(node) for top in self.tree.body for node in _members(top)}
        self._binds = {node: _binds(node) for node in self.tree.body}

    def holes(self, function: Function, unit: str) -> Iterator[range]:
        """Yield a function's body after its docstring, or each line of that. A body on the `def` line gives none."""
        body = [node for index, node in enumerate(function.node.body) if index or not _is_docstring(node)]
        if not body or self.lines[body[0].lineno - 1].encode()[: body[0].col_offset].strip():
            return
        start, stop = line_span(body[0]).start, line_span(body[-1]).stop
        while self.lines[start - 1].lstrip().startswith("#"):  # comments before the first line give the body away
            start -= 1
        if unit == "body":
            yield range(start, stop)
        else:
            yield from (range(line, line + 1) for line in range(start, stop) if line in self._code)

    def characters(self, hole: range) -> tuple[int, int]:
        """Return where a hole starts and ends in the source, without its last line break."""
        start = self._offsets[hole.start]
        return start, start + len(self.source[start : self._offsets[hole.stop]].rstrip())

    def around(self, function: Function, hole: range) -> tuple[str, str]:
        """Return a hole's prefix and suffix: the function, with the imports, constants and helpers that it uses."""
        shown = self._lines_to_show(function)
        before, after = (
            re.sub(r"\n{4,}", "\n\n\n", "".join(self.lines[line] for line in part if line in shown))
            for part in (range(hole.start), range(hole.stop, len(self.lines)))
        )
        return before.lstrip("\n"), f"\n{after}".rstrip() + "\n"

    def shown_with(self, function: Function) -> list[str]:
        """Return the names of the functions whose code is in a prompt for this one."""
        shown = self._lines_to_show(function)
        return [name for name, other in self.functions.items() if line_span(other.node)[-1] in shown]

    def _lines_to_show(self, function: Function) -> set[int]:
        """Return the lines of a function and of all that it uses. Another definition of it is never among them."""
        tops = [top for top in self.tree.body if not _defines_again(top, function.owner or function.node)]
        names, kept = self._used_by(function, tops)
        lines: set[int] = set()
        for top in (top for top in tops if self._binds[top] & names):
            members = [node for node in _members(top) if node in kept] or _members(top)[:1]
            heading = range(line_span(top).start, line_span(_members(top)[0]).start)
            for span in (heading or line_span(top), *map(line_span, members)):
                lines.update(span, self._blank_before(span.start))
        return lines

    def _used_by(self, function: Function, tops: list[ast.stmt]) -> tuple[set[str], set[ast.stmt]]:
        """Return the names that a function mentions and the statements that bind them, and so on from those.

        Of a class's methods, only those that are mentioned count.
        """
        siblings = function.owner.body if function.owner else []
        hidden = {node for node in siblings if _defines_again(node, function.node)}
        kept: set[ast.stmt] = {function.node}
        names = {"annotations", "*", "__init__", "__post_init__", *self._mentions[function.node]}
        names.add((function.owner or function.node).name)

        def is_new(node: ast.stmt, top: ast.stmt) -> bool:
            is_unused_method = node is not top and isinstance(node, FUNCTION_NODES) and node.name not in names
            return node not in kept and node not in hidden and not is_unused_method

        while new := [node for top in tops if self._binds[top] & names for node in _members(top) if is_new(node, top)]:
            kept.update(new)
            names.update(*(self._mentions[node] for node in new))
        return names, kept

    def _blank_before(self, line: int) -> Iterator[int]:
        while (line := line - 1) >= 0 and self.lines[line].isspace():
            yield line


def _defines_again(node: ast.stmt, own: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> bool:
    """Whether a statement is another definition of `own`. An overload isn't, nor is the property of a setter."""
    if node is own or own.name not in _binds(node) or any(own.name in _mentions(mark) for mark in own.decorator_list):
        return False
    is_overload = any("overload" in _mentions(mark) for mark in getattr(node, "decorator_list", ()))
    return not is_overload and any(
        isinstance(part, (*FUNCTION_NODES, ast.ClassDef, ast.Lambda)) for part in ast.walk(node)
    )


def _members(node: ast.stmt) -> list[ast.stmt]:
    return node.body if isinstance(node, ast.ClassDef) else [node]

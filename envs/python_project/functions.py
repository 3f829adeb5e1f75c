"""A file's functions: where their bodies lie, and what must be shown beside each."""

import ast
import re
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from anchordlm.envs.infill import code_lines
from anchordlm.envs.python_project.doctests import is_docstring
from anchordlm.rewards.assertions import FUNCTIONS
from anchordlm.rewards.parsing import line_span, parse


class Function(NamedTuple):
    node: ast.FunctionDef | ast.AsyncFunctionDef
    owner: ast.ClassDef | None

    @property
    def name(self) -> str:
        return f"{self.owner.name}.{self.node.name}" if self.owner else self.node.name


def functions(tree: ast.Module) -> dict[str, Function]:
    """Those at the top level, and methods. Of two with one name, as overloads have, the last counts."""
    every = (
        Function(node, top if isinstance(top, ast.ClassDef) else None)
        for top in tree.body
        for node in (top.body if isinstance(top, ast.ClassDef) else [top])
        if isinstance(node, FUNCTIONS)
    )
    return {function.name: function for function in every}


def mentions(node: ast.AST) -> set[str]:
    """Its names, attributes and parameters. A parameter of a test may name a fixture."""
    fields = {ast.Name: "id", ast.Attribute: "attr", ast.arg: "arg"}
    return {getattr(part, fields[type(part)]) for part in ast.walk(node) if type(part) in fields}


def binds(node: ast.stmt) -> set[str]:
    """The names that a top-level statement defines or fills in."""
    if isinstance(node, (*FUNCTIONS, ast.ClassDef)):
        return {node.name}
    if isinstance(node, ast.Import | ast.ImportFrom):
        return {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
    if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        return {part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)}
    if isinstance(node, ast.If) and "__name__" in mentions(node.test):
        return set()
    blocks = (getattr(node, "body", []), getattr(node, "orelse", []))
    return {name for block in blocks for part in block for name in binds(part)}


class Layout:
    """Lines are counted from 0, and spans of them are ranges."""

    def __init__(self, source: str) -> None:
        self.source, self.tree = source, parse(source)
        self.lines = re.findall(r".*\n|.+", source)
        self.functions = functions(self.tree)
        self._offsets = [0, *accumulate(map(len, self.lines))]
        self._code = set(code_lines(source))
        self._mentions = {node: mentions(node) for top in self.tree.body for node in _members(top)}
        self._binds = {node: binds(node) for node in self.tree.body}

    def holes(self, function: Function, unit: str) -> Iterator[range]:
        """Its whole body after the docstring, or each line of that. A body on the line of its `def` has none."""
        body = [node for index, node in enumerate(function.node.body) if index or not is_docstring(node)]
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
        """Where it starts and ends in the source, without its last line break."""
        start = self._offsets[hole.start]
        return start, start + len(self.source[start : self._offsets[hole.stop]].rstrip())

    def around(self, function: Function, hole: range) -> tuple[str, str]:
        """The text before and after it: the function, with the imports, constants and helpers that it uses."""
        shown = self._needed(function)
        before, after = (
            re.sub(r"\n{4,}", "\n\n\n", "".join(self.lines[line] for line in part if line in shown))
            for part in (range(hole.start), range(hole.stop, len(self.lines)))
        )
        return before.lstrip("\n"), f"\n{after}".rstrip() + "\n"

    def shown_with(self, function: Function) -> list[str]:
        """The names of the functions whose code is in a prompt for this one."""
        shown = self._needed(function)
        return [name for name, other in self.functions.items() if line_span(other.node)[-1] in shown]

    def _needed(self, function: Function) -> set[int]:
        """The lines to show: the function, each statement that binds a name which it mentions, and so on from those.

        Of a class's methods, only those that are mentioned are shown. Another definition of the function never is.
        """
        tops = [top for top in self.tree.body if not _defines_again(top, function.owner or function.node)]
        hidden = (
            {node for node in function.owner.body if _defines_again(node, function.node)} if function.owner else set()
        )
        kept: set[ast.stmt] = {function.node}
        names = {"annotations", "*", "__init__", "__post_init__", *self._mentions[function.node]}
        names.add((function.owner or function.node).name)
        while new := [
            node
            for top in tops
            if self._binds[top] & names
            for node in _members(top)
            if node not in kept
            and node not in hidden
            and (node is top or not isinstance(node, FUNCTIONS) or node.name in names)
        ]:
            kept.update(new)
            names.update(*map(self._mentions.__getitem__, new))
        lines: set[int] = set()
        for top in (top for top in tops if self._binds[top] & names):
            members = [node for node in _members(top) if node in kept] or _members(top)[:1]
            heading = range(line_span(top).start, line_span(_members(top)[0]).start)
            for span in (heading or line_span(top), *map(line_span, members)):
                lines.update(span, self._blank_before(span.start))
        return lines

    def _blank_before(self, line: int) -> Iterator[int]:
        while (line := line - 1) >= 0 and self.lines[line].isspace():
            yield line


def _defines_again(node: ast.stmt, own: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> bool:
    """Overloads don't, and nor does the property that a setter adds to."""
    if node is own or own.name not in binds(node) or any(own.name in mentions(mark) for mark in own.decorator_list):
        return False
    is_overload = any("overload" in mentions(mark) for mark in getattr(node, "decorator_list", ()))
    return not is_overload and any(isinstance(part, (*FUNCTIONS, ast.ClassDef, ast.Lambda)) for part in ast.walk(node))


def _members(node: ast.stmt) -> list[ast.stmt]:
    return node.body if isinstance(node, ast.ClassDef) else [node]

"""A Python program as text: where its nodes lie, how it is laid out, and which variables each node can see."""

import ast
import io
import re
import tokenize
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from anchordlm.rewards.parsing import FUNCTION_NODES, parse

Span = tuple[int, int]  # offsets in characters
NUMBER, SEQUENCE, STRING = "number", "sequence", "string"
DEFINITIONS = (*FUNCTION_NODES, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_NOT_CODE = {"annotation", "returns", "decorator_list", "type_params", "bases", "pattern", "ctx", "op", "ops"}
_OPERATOR = re.compile(r"(?:[\s)\\]|#.*)*+(not\s+in|is\s+not|[a-z]+|[-+*/%@&|^<>=!]+)")
_RESULT_TYPES = {
    **dict.fromkeys(["len", "sum", "int", "float", "abs", "round", "ord", "pow", "count", "index", "find"], NUMBER),
    **dict.fromkeys(["list", "tuple", "set", "dict", "sorted", "range", "split", "map", "filter", "zip"], SEQUENCE),
    **dict.fromkeys(["str", "chr", "join", "lower", "upper", "strip", "replace", "sub", "format"], STRING),
}
_STRING_METHODS = {name for name in dir(str) if not hasattr(list, name)}


class ProgramText:
    """A valid program. `nodes` lists its code, which leaves out docstrings, annotations, signatures and f-strings."""

    def __init__(self, source: str) -> None:
        self.source, self.tree = source, parse(source)
        self.lines = io.StringIO(source, newline="").readlines()
        self.line_starts = [0, *accumulate(map(len, self.lines))]
        self.parents: dict[ast.AST, Any] = {}
        self.nodes: list[Any] = list(self._walk())
        self._bound = self._first_bindings()
        self._types: dict[str, str] = {}
        for node in self.nodes:
            if isinstance(node, ast.Name) and (found := self._type_by_use(node)) in (NUMBER, SEQUENCE, STRING):
                self._types.setdefault(node.id, found)
        self.protected = list(self._protected())
        self._spacing = self._count_spacing()
        self.quote = '"' if len(re.findall(r'(?<!")"(?!")', source)) > source.count("'") else "'"
        self.comma = "," if len(re.findall(r",\S", source)) > source.count(", ") else ", "

    # Places

    def start(self, node: Any) -> int:
        return self._offset(node.lineno, node.col_offset)

    def end(self, node: Any) -> int:
        return self._offset(node.end_lineno, node.end_col_offset)

    def span(self, node: Any) -> Span:
        return self.start(node), self.end(node)

    def text(self, node: Any) -> str:
        return self.source[self.start(node) : self.end(node)]

    def whole_lines(self, first: Any, last: Any = None) -> Span:
        """Return the span of the lines from one statement to another, with the last line break."""
        return self.line_starts[first.lineno - 1], self.line_starts[(last or first).end_lineno]

    def operator_after(self, operand: ast.AST) -> Span:
        match = _OPERATOR.match(self.source, self.end(operand))
        assert match
        return match.span(1)

    def operand_spans(self, node: ast.AST, operands: Sequence[ast.AST]) -> list[Span]:
        """Return the span of each operand of an operation, with any parentheses around it."""
        edges = [self.start(node), *(at for each in operands[:-1] for at in self.operator_after(each)), self.end(node)]
        spans = []
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            text = self.source[start:end]
            spans.append((end - len(text.lstrip(" \t\r\n\\")), start + len(text.rstrip(" \t\r\n\\"))))
        return spans

    def _offset(self, line: int, column: int) -> int:
        text = self.lines[line - 1]
        return self.line_starts[line - 1] + (column if text.isascii() else len(text.encode()[:column].decode()))

    # Layout

    def indent(self, statement: Any) -> str | None:
        """Return a statement's indent, or None if it shares a line with another statement or a block's header."""
        before = self.source[self.line_starts[statement.lineno - 1] : self.start(statement)]
        after = self.source[self.end(statement) : self.line_starts[statement.end_lineno]]
        return None if before.strip() or after.strip()[:1] not in ("", "#") else before

    def line_break(self, statement: Any) -> str:
        """Return the line break after a statement, with any spaces before it."""
        line = self.lines[statement.end_lineno - 1]
        ending = line[len(line.rstrip()) :]
        return ending if ending.endswith(("\n", "\r")) else "\r\n" if "\r\n" in self.source else "\n"

    def spaced(self, operator: str) -> str:
        """Return an operator with spaces around it, unless the program mostly writes its like without."""
        votes = self._spacing[_operator_class(operator)] or sum(self._spacing.values())
        return operator if votes < 0 and not operator[0].isalpha() else f" {operator} "

    def _count_spacing(self) -> Counter[str]:
        votes = Counter[str]()
        for node in self.nodes:
            if isinstance(node, ast.BinOp | ast.Compare | ast.AugAssign | ast.Assign):
                start, end = self.operator_after(next(ast.iter_child_nodes(node)))
                if not self.source[start].isalpha():
                    votes[_operator_class(self.source[start:end])] += 1 if self.source[end].isspace() else -1
        return votes

    def _protected(self) -> Iterator[Span]:
        """Yield the spans of comments, docstrings, strings of several lines, annotations and signatures."""
        if "#" in self.source or "'''" in self.source or '"""' in self.source:
            lines = (line.rstrip("\r\n") + "\n" for line in self.lines)
            for kind, _, (row, column), (last_row, last_column), _ in tokenize.generate_tokens(lines.__next__):
                if kind == tokenize.COMMENT or (kind == tokenize.STRING and last_row > row):
                    yield self.line_starts[row - 1] + column, self.line_starts[last_row - 1] + last_column
        for node in self.nodes:
            if isinstance(node, DEFINITIONS):
                yield self.start(node), self.start(node.body[0]) - len(self.indent(node.body[0]) or "")
            elif isinstance(node, ast.AnnAssign):
                yield self.span(node.annotation)

    # Variables

    def ancestors(self, node: ast.AST) -> Iterator[Any]:
        while node := self.parents.get(node):  # type: ignore[assignment]
            yield node

    def variables(self, node: ast.AST) -> list[str]:
        """List the variables that are in scope at a node and were assigned before it."""
        at = self.start(node)
        scopes = (self._bound.get(scope, {}) for scope in self.ancestors(node))
        return list(dict.fromkeys(name for scope in scopes for name, first in scope.items() if first <= at))

    def may_be(self, value: ast.AST | str, *types: str) -> bool:
        """Whether an expression or a variable may have one of these types, going by how the program uses it."""
        return self.type_of(value) in (None, *types)

    def type_of(self, value: ast.AST | str) -> str | None:
        return self._types.get(value) if isinstance(value, str) else self._type(value)

    def _walk(self) -> Iterator[ast.AST]:
        pending: list[ast.AST] = [self.tree]
        while pending:
            yield (node := pending.pop())
            values = (value for name, value in ast.iter_fields(node) if name not in _NOT_CODE)
            children = [child for value in values for child in (value if isinstance(value, list) else [value])]
            for child in reversed(children):
                is_docstring = isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant)
                if isinstance(child, ast.AST) and not (
                    is_docstring or isinstance(child, ast.arguments | ast.JoinedStr)
                ):
                    self.parents[child] = node
                    pending.append(child)

    def _first_bindings(self) -> dict[ast.AST, dict[str, int]]:
        """Map each scope to its variables, and each of those to the offset from which it has a value."""
        bound: dict[ast.AST, dict[str, int]] = defaultdict(dict)
        scopes = (ast.Module, ast.Lambda, *DEFINITIONS, *_COMPREHENSIONS)
        for node in self.nodes:
            if isinstance(node, (ast.Lambda, *FUNCTION_NODES)):
                bound[node] |= {part.arg: 0 for part in ast.iter_child_nodes(node.args) if isinstance(part, ast.arg)}
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                owner = next(each for each in self.ancestors(node) if isinstance(each, (ast.stmt, *_COMPREHENSIONS)))
                scope = next(each for each in self.ancestors(node) if isinstance(each, scopes))
                last = owner if isinstance(owner, ast.Assign) else getattr(owner, "iter", node)
                bound[scope].setdefault(node.id, 0 if owner is scope else self.end(last))
        return bound

    def _type(self, node: ast.AST) -> str | None:
        match node:
            case ast.Name(id=name):
                return self._types.get(name)
            case ast.Constant(value=value):
                return {int: NUMBER, float: NUMBER, str: STRING}.get(type(value), "other")
            case ast.List() | ast.Tuple() | ast.Set() | ast.Dict() | ast.ListComp() | ast.GeneratorExp():
                return SEQUENCE
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
                return _RESULT_TYPES.get(name)
            case ast.BinOp(op=ast.Add() | ast.Mult(), left=left, right=right):
                return SEQUENCE if isinstance(left, ast.List) else self._type(right)
            case ast.BinOp() | ast.UnaryOp(op=ast.USub()):
                return NUMBER
            case ast.Compare() | ast.BoolOp() | ast.UnaryOp() | ast.Lambda() | ast.Starred() | ast.Slice():
                return "other"
        return None

    def _type_by_use(self, node: ast.Name) -> str | None:
        match self.parents[node]:
            case ast.Assign(value=value) if value is not node:
                return self._type(value)
            case ast.Attribute(attr=name):
                return STRING if name in _STRING_METHODS else SEQUENCE
            case ast.Subscript(value=value) | ast.For(iter=value) | ast.comprehension(iter=value) if value is node:
                return SEQUENCE
            case ast.Call(func=ast.Name(id="len" | "sorted" | "sum" | "set" | "list") as function):
                return None if function is node else SEQUENCE
            case ast.Call(func=ast.Name(id="range")) | ast.Slice():
                return NUMBER
            case ast.BinOp(op=ast.Add() | ast.Mult(), left=left, right=right):
                return self._type(right if left is node else left)
            case ast.BinOp() | ast.Compare(ops=[ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE()]):
                return NUMBER
            case ast.For(iter=ast.Call(func=ast.Name(id="range"))) | ast.Subscript():
                return NUMBER
        return None


def blocks(node: ast.AST) -> list[list[ast.stmt]]:
    """List the blocks of statements that lie directly in a node."""
    found = (getattr(node, name, None) for name in ("body", "orelse", "finalbody"))
    return [block for block in found if block and isinstance(block, list)]


def _operator_class(operator: str) -> str:
    return "comparison" if re.fullmatch("[<>]=?|[=!]=", operator) else "assignment" if "=" in operator else "arithmetic"

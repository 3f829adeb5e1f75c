"""Remove what a program's tests don't need: the lines that demonstrate it, and stray words that happen to be Python."""

import ast
import builtins
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from anchordlm.rewards.parsing import global_names, line_span, parse

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_ALIASES = (ast.Lambda, ast.Name, ast.Attribute)  # an assignment of one of these may define a function
_DEMO_WORDS = {"print", "pprint", "input", "exit", "quit", "unittest", "doctest", "pytest", "timeit", "stdin", "stdout"}
_DEMO_WORDS |= {"argv", "parse_args"}
_LIBRARIES = "bisect|collections|copy|functools|heapq|itertools|math|operator|re|string|typing"
_MAY_BE_A_DEMO = re.compile(rf"(?m)^(?![ \t\n#@)]|def |class |(?:import|from) (?:{_LIBRARIES})\b[^;\n]*$).")
_READING_METHODS = {"get", "items", "keys", "values", "copy", "count", "index", "format", "join"}


class _Statement(NamedTuple):
    """A top-level statement, and what it does with names."""

    node: ast.stmt
    binds: set[str]
    reads: set[str]
    changes: set[str]  # in place, or through `global`
    shows: bool  # it prints, asserts, reads input or runs tests


def is_stray(node: ast.stmt) -> bool:
    """Return whether a statement is prose that happens to be valid Python, such as `Done` or `Time: O(n)`."""
    if isinstance(node, ast.AnnAssign):
        return node.value is None
    return isinstance(node, ast.Expr) and not any(isinstance(part, ast.Call | ast.NamedExpr) for part in ast.walk(node))


def without_demos(source: str, tested: Collection[str] | None) -> str:
    """Blank out a program's demonstrations and stray words, so that its line numbers stay as they are.

    `tested` holds the names that the tests use. It is None for a script, which loses only its stray words.
    """
    if not _MAY_BE_A_DEMO.search(source):  # most programs have none, and so skip the slow analysis
        return source
    body = parse(source).body
    lines = re.split(r"\r\n|\r|\n", source)
    ends = [0, *(node.end_lineno for node in body)]
    statements = [_analyze(node, lines[ends[index] : node.end_lineno]) for index, node in enumerate(body)]
    bound = {name for statement in statements for name in statement.binds}
    dropped = {each.node for each in statements if is_stray(each.node) and not each.reads <= bound}
    if tested is not None:
        dropped |= _DemoFinder(statements, bound & set(tested)).find()
    return _blanked(lines, body, dropped) if dropped else source


def _blanked(lines: list[str], body: list[ast.stmt], dropped: set[ast.stmt]) -> str:
    kept = {line for node in body if node not in dropped for line in line_span(node)}
    for node in filter(dropped.__contains__, reversed(body)):
        if kept.isdisjoint(span := line_span(node)):
            lines[span.start : span.stop] = [""] * len(span)
        elif len(span) == 1:  # it shares a line with a statement that stays; columns count bytes
            line = lines[span.start].encode()
            lines[span.start] = (line[: node.col_offset] + b"pass" + line[node.end_col_offset :]).decode()
    return "\n".join(lines)


class _DemoFinder:
    """Finds the statements that show or try the tested functions, and those that depend on such statements.

    A statement that sets up data for the tested functions is never one of them.
    """

    def __init__(self, statements: list[_Statement], tested: set[str]) -> None:
        self.statements = statements
        defined = {each.node.name: each for each in statements if isinstance(each.node, _DEFINITIONS)}
        self.borrowed = tested & _builtins_used_as_demo_variables(statements)
        self.tested = tested - self.borrowed or set(defined)
        self.needed = reachable(self.tested, _dependencies(statements))
        self.data = self.needed - _imported(each.node for each in statements) - defined.keys()  # a call may set it up
        callers = defaultdict[str, set[str]](set)
        for name, definition in defined.items():
            for called in definition.reads:
                callers[called].add(name)
        # The functions that, themselves or through others, change that data, show results, or call what is tested.
        self.setting_up = reachable((name for name, each in defined.items() if each.changes & self.data), callers)
        self.showing = reachable({name for name, each in defined.items() if each.shows} - self.needed, callers)
        self.trying = reachable(self.tested & defined.keys(), callers)

    def find(self) -> set[ast.stmt]:
        demos: set[ast.stmt] = set()
        kept_definitions: set[str] = set()
        demo_names: set[str] = set()  # those that only a demo binds
        for statement in self.statements:
            if self.tested and self._is_demo(statement, kept_definitions, demo_names):
                demos.add(statement.node)
                demo_names |= statement.binds - self.needed
            elif isinstance(statement.node, _DEFINITIONS):
                kept_definitions.add(statement.node.name)
        return demos

    def _is_demo(self, statement: _Statement, kept_definitions: set[str], demo_names: set[str]) -> bool:
        node, binds, reads, changes, shows = statement
        if isinstance(node, ast.Import | ast.ImportFrom):
            is_standard = getattr(node, "module", None) in sys.stdlib_module_names
            imports_itself = not is_standard and binds <= kept_definitions & self.tested  # `from solution import f`
            return imports_itself or binds <= _DEMO_WORDS - self.needed
        if binds & self.needed:
            return False
        if binds & self.borrowed:
            return True
        if isinstance(node, _DEFINITIONS):
            return bool(reads & demo_names)
        if shows or reads & self.showing or reads & demo_names:
            return not (changes & self.data or reads & (self.setting_up - self.trying))
        return bool(reads & self.trying) and not (changes & self.needed or reads & self.setting_up)


def _builtins_used_as_demo_variables(statements: list[_Statement]) -> set[str]:
    """Find names such as `sum` or `list` that a demo assigns and shows, where the tests mean Python's own."""
    shown = {name for each in statements if each.shows for name in each.reads}
    variables: set[str] = set()
    for statement in statements:
        if isinstance(statement.node, ast.Assign) and not isinstance(statement.node.value, _ALIASES):
            variables |= statement.binds
    return shown & variables & vars(builtins).keys()


def _dependencies(statements: list[_Statement]) -> dict[str, set[str]]:
    """Map each name to the names that are read in order to bind it or to change it."""
    dependencies = defaultdict[str, set[str]](set)
    for node, binds, reads, changes, shows in statements:
        sets_up = not (shows or isinstance(node, _DEFINITIONS))
        for name in binds | changes if sets_up else binds:
            dependencies[name] |= reads
    return dependencies


def _analyze(node: ast.stmt, lines: list[str]) -> _Statement:
    """Find what a statement does with names. `lines` run from the end of the previous statement to the end of this."""
    parts = list(ast.walk(node))
    names = [part for part in parts if isinstance(part, ast.Name)]
    reads = {name.id for name in names if isinstance(name.ctx, ast.Load)}
    binds = {name.id for name in names if isinstance(name.ctx, ast.Store)} | _imported(parts)
    binds |= {part.name for part in parts if isinstance(part, _DEFINITIONS)}
    changes = _changed_in_place(parts)
    attributes = {part.attr for part in parts if isinstance(part, ast.Attribute)}
    shows = bool((reads | attributes) & _DEMO_WORDS) or any(isinstance(part, ast.Assert) for part in parts)
    if isinstance(node, _DEFINITIONS):  # the names that it binds inside are local
        binds, reads = {node.name}, global_names("\n".join([*lines, "\n"])).free
        changes &= reads
    changes |= {name for part in parts if isinstance(part, ast.Global) for name in part.names}
    return _Statement(node, binds, reads, changes, shows)


def _changed_in_place(nodes: list[ast.AST]) -> set[str]:
    changed: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            changed |= _root_name(node)
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", "get") not in _READING_METHODS:
            changed |= _root_name(node.func)
    return changed


def _root_name(node: ast.expr) -> set[str]:
    """Return the `a` of `a.b[0].c`, in a set that is empty if the expression starts with no name."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return {node.id} if isinstance(node, ast.Name) else set()


def _imported(nodes: Iterable[ast.AST]) -> set[str]:
    imports = (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom))
    return {(alias.asname or alias.name).partition(".")[0] for node in imports for alias in node.names}


def reachable(start: Iterable[Any], edges: Mapping[Any, set[Any]]) -> set[Any]:
    """Return the nodes of a graph that can be reached from `start`, including those."""
    found = set(start)
    pending = list(found)
    while pending:
        new = edges.get(pending.pop(), set()) - found
        pending += new
        found |= new
    return found

"""Drop what a program's tests don't need: the lines that try it out, and stray words that happen to be Python."""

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
_SHOWS = {"print", "pprint", "input", "exit", "quit", "unittest", "doctest", "pytest", "timeit", "stdin", "stdout"}
_SHOWS |= {"argv", "parse_args"}
_LIBRARIES = "bisect|collections|copy|functools|heapq|itertools|math|operator|re|string|typing"
_MAY_BE_A_DEMO = re.compile(rf"(?m)^(?![ \t\n#@)]|def |class |(?:import|from) (?:{_LIBRARIES})\b[^;\n]*$).")
_READING_METHODS = {"get", "items", "keys", "values", "copy", "count", "index", "format", "join"}


class _Uses(NamedTuple):
    """What a top-level statement does with names."""

    binds: set[str]
    reads: set[str]
    changes: set[str]  # in place, or through `global`
    shows: bool  # it prints, asserts, reads input or runs tests


def is_stray(node: ast.stmt) -> bool:
    """Prose that is valid Python, such as `Done`, `- simple` or `Time: O(n)`."""
    if isinstance(node, ast.AnnAssign):
        return node.value is None
    return isinstance(node, ast.Expr) and not any(isinstance(part, ast.Call | ast.NamedExpr) for part in ast.walk(node))


def without_demos(source: str, tested: Collection[str] | None) -> str:
    """`tested` holds the names that the tests use, and is None for a script. Line numbers stay as they are."""
    if not _MAY_BE_A_DEMO.search(source):  # most programs, which so save the costly reading below
        return source
    body = parse(source).body
    lines = re.split(r"\r\n|\r|\n", source)
    ends = [0, *(node.end_lineno for node in body)]
    uses = [_uses(node, lines[ends[index] : node.end_lineno]) for index, node in enumerate(body)]
    bound = {name for use in uses for name in use.binds}
    dropped = {index for index, node in enumerate(body) if is_stray(node) and not uses[index].reads <= bound}
    dropped |= set() if tested is None else _demos(body, uses, bound & set(tested))
    kept = {line for index, node in enumerate(body) if index not in dropped for line in line_span(node)}
    for node in (body[index] for index in sorted(dropped, reverse=True)):
        if kept.isdisjoint(span := line_span(node)):
            lines[span.start : span.stop] = [""] * len(span)
        elif len(span) == 1:  # it shares a line with a statement that stays; columns count bytes
            line = lines[span.start].encode()
            lines[span.start] = (line[: node.col_offset] + b"pass" + line[node.end_col_offset :]).decode()
    return "\n".join(lines) if dropped else source


def _demos(body: list[ast.stmt], uses: list[_Uses], tested: set[str]) -> set[int]:
    """Statements that show or try the tested functions, and those that rest on them. Any that sets them up stays."""
    defined = {node.name: use for node, use in zip(body, uses, strict=True) if isinstance(node, _DEFINITIONS)}
    # A demo may call its variable `sum` or `list`, where the tests mean Python's own.
    shown = {name for use in uses if use.shows for name in use.reads}
    assigned = ((node.value, use) for node, use in zip(body, uses, strict=True) if isinstance(node, ast.Assign))
    variables = {name for value, use in assigned if not isinstance(value, _ALIASES) for name in use.binds}
    borrowed = tested & shown & variables & vars(builtins).keys()
    tested = tested - borrowed or set(defined)
    needs, callers = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
    for node, use in zip(body, uses, strict=True):
        for name in use.binds | (set() if isinstance(node, _DEFINITIONS) or use.shows else use.changes):
            needs[name] |= use.reads
    for name, use in defined.items():
        for called in use.reads:
            callers[called].add(name)
    needed = reached(tested, needs)
    data = needed - _imported(body) - defined.keys()  # what a call may set up
    setting_up = reached((name for name, use in defined.items() if use.changes & data), callers)
    showing = reached((name for name, use in defined.items() if use.shows and name not in needed), callers)
    trying = reached(tested & defined.keys(), callers)

    demos: set[int] = set()
    known: set[str] = set()  # definitions so far
    gone: set[str] = set()  # names that only a demo binds
    for index, (node, use) in enumerate(zip(body, uses, strict=True)):
        if isinstance(node, ast.Import | ast.ImportFrom):  # the second is `from solution import f`, after f itself
            is_own = getattr(node, "module", None) not in sys.stdlib_module_names and use.binds <= known & tested
            is_demo = use.binds <= _SHOWS - needed or is_own
        elif use.binds & needed:
            is_demo = False
        elif use.binds & borrowed:
            is_demo = True
        elif isinstance(node, _DEFINITIONS):
            is_demo = bool(use.reads & gone)
        elif use.shows or use.reads & showing or use.reads & gone:
            is_demo = not (use.changes & data or use.reads & (setting_up - trying))
        else:
            is_demo = bool(use.reads & trying) and not (use.changes & needed or use.reads & setting_up)
        if is_demo and tested:
            demos.add(index)
            gone |= use.binds - needed
        elif isinstance(node, _DEFINITIONS):
            known.add(node.name)
    return demos


def _uses(node: ast.stmt, lines: list[str]) -> _Uses:
    """`lines` are those from the end of the statement before, to this one's end."""
    parts = list(ast.walk(node))
    names = [part for part in parts if isinstance(part, ast.Name)]
    reads = {name.id for name in names if isinstance(name.ctx, ast.Load)}
    binds = {name.id for name in names if isinstance(name.ctx, ast.Store)} | _imported(parts)
    binds |= {part.name for part in parts if isinstance(part, _DEFINITIONS)}
    changes: set[str] = set()
    for part in parts:
        if isinstance(part, ast.Attribute | ast.Subscript) and not isinstance(part.ctx, ast.Load):
            changes |= _owner(part)
        elif isinstance(part, ast.Call) and getattr(part.func, "attr", "get") not in _READING_METHODS:
            changes |= _owner(part.func)
    attributes = {part.attr for part in parts if isinstance(part, ast.Attribute)}
    shows = bool((reads | attributes) & _SHOWS) or any(isinstance(part, ast.Assert) for part in parts)
    if isinstance(node, _DEFINITIONS):  # what it binds within is its own
        binds, reads = {node.name}, global_names("\n".join([*lines, "\n"])).free
        changes &= reads
    changes |= {name for part in parts if isinstance(part, ast.Global) for name in part.names}
    return _Uses(binds, reads, changes, shows)


def _owner(node: ast.expr) -> set[str]:
    """The `a` of `a.b[0].c`, if there is one."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return {node.id} if isinstance(node, ast.Name) else set()


def _imported(nodes: Iterable[ast.AST]) -> set[str]:
    imports = (node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom))
    return {(alias.asname or alias.name).partition(".")[0] for node in imports for alias in node.names}


def reached(start: Iterable[Any], edges: Mapping[Any, set[Any]]) -> set[Any]:
    pending = list(found := set(start))
    while pending:
        pending += (new := edges.get(pending.pop(), set()) - found)
        found |= new
    return found

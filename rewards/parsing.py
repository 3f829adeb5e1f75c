"""Parse Python with its own compiler, from any thread and without warnings. Nothing is run."""

import ast
import re
import symtable
import threading
import warnings
from functools import lru_cache
from typing import NamedTuple

MAX_CHARACTERS = 200_000
_MAX_LAMBDAS = 500  # the compiler's time grows with the square of their nesting
FUNCTION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef)
_warning_filters = threading.Lock()  # all threads share the filters, so one at a time may change them


class GlobalNames(NamedTuple):
    bound: set[str]  # at the top level
    free: set[str]  # used, but left to the built-ins or to other code


def is_valid(source: str) -> bool:
    """Return whether the text compiles and has a statement. tree-sitter can't tell, as it accepts some broken code."""
    return syntax_error(source) is None


@lru_cache(maxsize=4096)
def syntax_error(source: str) -> str | None:
    """Return why a text isn't a valid program, or None if it is one."""
    if len(source) > MAX_CHARACTERS:
        return f"over {MAX_CHARACTERS:,} characters"
    if len(re.findall(r"\blambda\b", source)) > _MAX_LAMBDAS:
        return f"over {_MAX_LAMBDAS} lambdas"
    if not any(line.strip()[:1] not in ("", "#") for line in source.splitlines()):
        return "there is no code"
    try:
        with _warning_filters, warnings.catch_warnings(action="ignore"):
            compile(source, "<answer>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return str(error).replace("<answer>, ", "") or "nested too deeply"
    return None


def parse(source: str) -> ast.Module:
    with _warning_filters, warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def line_span(node: ast.stmt) -> range:
    """Return a statement's lines, counted from 0, including those of its decorators."""
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    return range(first - 1, node.end_lineno or node.lineno)


def global_names(source: str) -> GlobalNames:
    """Return the global names that valid code binds, and those that it uses without binding them."""
    with _warning_filters, warnings.catch_warnings(action="ignore"):
        top = symtable.symtable(source, "<answer>", "exec")
    bound = {symbol.get_name() for symbol in top.get_symbols() if symbol.is_assigned() or symbol.is_imported()}
    used, tables = set(), [top]
    for table in tables:
        tables += table.get_children()
        used |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return GlobalNames(bound, used - bound)

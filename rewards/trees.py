"""Check constraints on the tree-sitter tree, where a word in a comment or a string isn't code."""

import ast
from functools import lru_cache

import tree_sitter_python
from tree_sitter import Language, Node, Parser

from anchordlm import Constraint
from anchordlm.rewards.parsing import global_names, is_valid, parse

_PYTHON = Language(tree_sitter_python.language())
_CONSTRUCTS = {
    "class_definition": ["class"],
    "conditional_expression": ["if"],
    "for_in_clause": ["comprehension"],
    "for_statement": ["for", "loop"],
    "future_import_statement": ["import"],
    "if_clause": ["if"],
    "if_statement": ["if"],
    "import_from_statement": ["import"],
    "import_statement": ["import"],
    "lambda": ["lambda"],
    "try_statement": ["try"],
    "while_statement": ["while", "loop"],
    "with_statement": ["with"],
    "yield": ["yield"],
}


def holds(constraint: Constraint, source: str) -> bool:
    """Whether a program meets the constraint. Text that isn't valid Python meets none, not even by avoiding."""
    if not is_valid(source):
        return False
    is_used = (constraint.kind, constraint.value) in features(source)
    if constraint.kind == "call" and not is_used and constraint.value.rpartition(".")[2] in source:
        is_used = constraint.value in _indirect_calls(source)
    return is_used == (constraint.rule == "use")


@lru_cache(maxsize=4096)
def _indirect_calls(source: str) -> frozenset[str]:
    """Name what the program imports or takes from Python, and then calls by another name or hands to other code."""
    nodes = list(ast.walk(parse(source)))
    origins = {name: name for name in global_names(source).free}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            origins |= {alias.asname or alias.name: module + alias.name for alias in node.names}
    found = set()
    for value in (value for node in nodes for value in _handed_on(node)):
        parts: list[str] = []
        while isinstance(value, ast.Attribute):
            parts.insert(0, value.attr)
            value = value.value
        if isinstance(value, ast.Name) and value.id in origins:
            parts = [*origins[value.id].split("."), *parts]
            found |= {".".join(parts[start:]) for start in range(len(parts))}
    return frozenset(found)


def _handed_on(node: ast.AST) -> list[ast.expr | None]:
    """List the expressions that this node calls or gives another name.

    A type that `isinstance` tests for, or that `defaultdict` makes empty values of, is never called on any data.
    """
    match node:
        case ast.Call(ast.Name("isinstance" | "issubclass" | "defaultdict")):
            return []
        case ast.Call(function, arguments):
            return [function, *arguments]
        case ast.Assign(_, ast.Tuple(values) | ast.List(values) | ast.Dict(_, values)) | ast.arguments(defaults=values):
            return [*values]
        case ast.Assign() | ast.AnnAssign() | ast.NamedExpr() | ast.keyword():
            return [node.value]
    return []


@lru_cache(maxsize=4096)
def features(source: str) -> frozenset[tuple[str, str]]:
    """Each (kind, value) that the program uses."""
    collected: set[tuple[str, str]] = set()
    stack: list[tuple[Node, tuple[str, ...]]] = [(Parser(_PYTHON).parse(source.encode()).root_node, ())]
    while stack:
        node, enclosing = stack.pop()
        collected.update(("construct", construct) for construct in _CONSTRUCTS.get(node.type, []))
        if node.type == "identifier":
            collected.add(("name", _text(node)))
        elif node.type == "function_definition":
            enclosing = (*enclosing, *_own_names(node))
        elif node.type == "type_alias_statement" and _text(node.child_by_field_name("left")).startswith("("):
            collected.update([("call", "type"), ("name", "type")])  # how the grammar reads `type(x).a = 1`
        elif node.type == "call":
            names = _callee(node)
            collected.update(("call", name) for name in names)
            if names and names[-1] in enclosing:
                collected.add(("construct", "recursion"))
        stack += [(child, enclosing) for child in node.named_children]
    return frozenset(collected)


def _own_names(function: Node) -> list[str]:
    """The names by which a function or a method calls itself."""
    name, scope = _text(function.child_by_field_name("name")), function.parent
    while scope is not None and scope.type in ("block", "decorated_definition"):
        scope = scope.parent
    if scope is None or scope.type != "class_definition":
        return [name]
    return [f"{owner}.{name}" for owner in ("self", "cls", _text(scope.child_by_field_name("name")))]


def _callee(call: Node) -> list[str]:
    """The names that a call goes by: `os.path.join()` is join, path.join and os.path.join."""
    node, parts = call.child_by_field_name("function"), []
    while node is not None:
        if node.type == "attribute":
            parts.append(_text(node.child_by_field_name("attribute")))
            node = node.child_by_field_name("object")
        elif node.type in ("parenthesized_expression", "list_splat"):  # the grammar reads [*f(x)] as a call of *f
            node = next(child for child in node.named_children if child.type != "comment")
        else:
            parts.append(_text(node) if node.type == "identifier" else "()")
            break
    return [".".join(reversed(parts[:count])) for count in range(1, len(parts) + 1)]


def _text(node: Node | None) -> str:
    return node.text.decode() if node is not None and node.text else ""

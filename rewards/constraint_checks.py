"""A constraint has three parts. In `avoid call sorted`, the rule is `avoid`, the kind `call` and the value `sorted`.

Every arm's prompt states the constraints. The rule is `min` or `max` for a length, and otherwise `use` or `avoid`. An
empty answer or invalid Python meets no constraint.

| Example | Holds when |
|---|---|
| `use construct while` | The Python construct occurs. |
| `avoid call sorted` | No function or method of that name is called. A dotted name, such as `math.sqrt`, works too. |
| `use name total` | The Python identifier occurs. |
| `avoid phrase it is clear` | The phrase doesn't occur as whole words, in any case or spacing. |
| `use lemma catch` | The word or an English inflection occurs, such as "caught" but not "catcher". |
| `use json_keys city, country` | The reply is a JSON object with at least these keys, fenced or not. Only with `use`. |
| `use format boxed` | The final answer is marked that way: `boxed`, `hashes` (`####`), `tags` or `sentence`. |
| `max steps 4` | The reasoning has at most that many lines, not counting a marked final answer. |
| `max words 80`, `max characters 500` | The answer is at most that long. |
| `min lines 3` | At least that many lines aren't blank. |

The constructs are `class`, `comprehension`, `for`, `if`, `import`, `lambda`, `loop` (`for` or `while`), `recursion`
(direct), `try`, `while`, `with` and `yield`. `construct`, `call` and `name` are checked on the syntax tree, so comments
and strings don't count, but dead code does. Aliasing a function or passing it on, as in `map(sorted, rows)`, counts as
calling it.
"""

import ast
import json
import re
from collections.abc import Sequence
from functools import lru_cache

import tree_sitter_python
from tree_sitter import Language, Node, Parser

from anchordlm.core.task import PYTHON_KINDS, Constraint, Task
from anchordlm.rewards.inflections import inflections
from anchordlm.rewards.maths.extraction import answer_formats, last_stated_answer, searchable_text
from anchordlm.rewards.parsing import global_names, is_valid, parse
from anchordlm.rewards.replies import without_thinking

_LEAD_IN_WORDS = re.compile(r"(?i)\b(so|thus|therefore|hence|the|final|answer|is)\b")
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


def meets_constraint(task: Task, constraint: Constraint, source: str) -> bool:
    """Return whether an answer, as `program` gives it, meets a constraint.

    An empty answer or invalid Python meets none, not even one that says to avoid something.
    """
    must_parse = task.is_python and (task.has_verdict or constraint.kind in PYTHON_KINDS)
    if not source.strip() or (must_parse and not is_valid(source)):
        return False
    if constraint.kind in PYTHON_KINDS:
        return code_meets(constraint, source)
    if constraint.kind == "phrase":
        return has_phrase(source, constraint.value) == (constraint.rule == "use")
    if constraint.kind == "lemma":
        is_used = any(has_phrase(source, form) for form in inflections(constraint.value.lower()))
        return is_used == (constraint.rule == "use")
    if constraint.kind == "json_keys":
        return has_json_keys(source, constraint.keys)
    if constraint.kind == "format":
        return (constraint.value in answer_formats(source)) == (constraint.rule == "use")
    size, bound = length_in(constraint.kind, source), int(constraint.value)
    return size >= bound if constraint.rule == "min" else size <= bound


def has_phrase(text: str, phrase: str) -> bool:
    """Return whether a text has a phrase as whole words, in any case and with any spacing."""
    phrase, text = (each.casefold().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'") for each in (phrase.strip(), text))
    before = r"(?<!\w)" if re.match(r"\w", phrase[0]) else ""
    after = r"(?!\w)" if re.match(r"\w", phrase[-1]) else ""
    return bool(re.search(before + r"\s+".join(map(re.escape, phrase.split())) + after, text))


def has_json_keys(reply: str, keys: Sequence[str]) -> bool:
    """Return whether a reply, less any thinking and one fence around it, is a JSON object with these keys or more."""
    text = without_thinking(reply).strip()
    fenced = re.fullmatch(r"(?is)```(?:json)?(.*)```", text)
    try:
        value = json.loads(fenced[1] if fenced else text, parse_constant=int)  # int refuses NaN, which isn't JSON
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict) and value.keys() >= set(keys)


def length_in(unit: str, text: str) -> int:
    """Count a text's characters, words, lines or steps. A step is a line with more on it than the final answer."""
    if unit == "characters":
        return len(text.strip())
    if unit == "words":
        return len(text.split())
    if unit == "steps" and (stated := last_stated_answer(text)) and stated.format:
        text = searchable_text(text)
        earlier_lines, newline, lead_in = text[: stated.start].rpartition("\n")
        text = earlier_lines + newline + _LEAD_IN_WORDS.sub("", lead_in) + text[stated.end :]
    return sum(bool(re.search(r"\w" if unit == "steps" else r"\S", line)) for line in text.split("\n"))


def code_meets(constraint: Constraint, source: str) -> bool:
    """Return whether a program meets a constraint on its names, calls or constructs. Invalid Python meets none."""
    if not is_valid(source):
        return False
    is_used = (constraint.kind, constraint.value) in code_features(source)
    if constraint.kind == "call" and not is_used and constraint.value.rpartition(".")[2] in source:
        is_used = constraint.value in _indirect_calls(source)
    return is_used == (constraint.rule == "use")


@lru_cache(maxsize=4096)
def _indirect_calls(source: str) -> frozenset[str]:
    """Return the imports and built-ins that a program calls by another name, or passes to other code."""
    nodes = list(ast.walk(parse(source)))
    origins = {name: name for name in global_names(source).free}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            origins |= {alias.asname or alias.name: module + alias.name for alias in node.names}
    found = set()
    for value in (value for node in nodes for value in _called_or_passed(node)):
        parts: list[str] = []
        while isinstance(value, ast.Attribute):
            parts.insert(0, value.attr)
            value = value.value
        if isinstance(value, ast.Name) and value.id in origins:
            parts = [*origins[value.id].split("."), *parts]
            found |= {".".join(parts[start:]) for start in range(len(parts))}
    return frozenset(found)


def _called_or_passed(node: ast.AST) -> list[ast.expr | None]:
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
def code_features(source: str) -> frozenset[tuple[str, str]]:
    """Return each (kind, value) that a program uses, such as ("call", "sorted") or ("construct", "while")."""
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
            names = _callee_names(node)
            collected.update(("call", name) for name in names)
            if names and names[-1] in enclosing:
                collected.add(("construct", "recursion"))
        stack += [(child, enclosing) for child in node.named_children]
    return frozenset(collected)


def _own_names(function: Node) -> list[str]:
    """Return the names by which a function or a method would call itself."""
    name, scope = _text(function.child_by_field_name("name")), function.parent
    while scope is not None and scope.type in ("block", "decorated_definition"):
        scope = scope.parent
    if scope is None or scope.type != "class_definition":
        return [name]
    return [f"{owner}.{name}" for owner in ("self", "cls", _text(scope.child_by_field_name("name")))]


def _callee_names(call: Node) -> list[str]:
    """Return the names that a call goes by. For `os.path.join()` they are join, path.join and os.path.join."""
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

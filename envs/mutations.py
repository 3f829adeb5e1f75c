"""Small changes to a Python program, of the kinds that people and models make by mistake.

Each is an edit of the text in the program's own style, so everything else stays byte for byte. Most kinds hold their
own inverses or have a kind that does, so the same list serves to plant a fault and to search for its repair.
"""

import ast
import builtins
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from anchordlm.envs.program_text import DEFINITIONS, NUMBER, SEQUENCE, STRING, ProgramText, Span, blocks
from anchordlm.rewards.parsing import FUNCTION_NODES, global_names, is_valid
from anchordlm.utils.errors import InputError, suggest

_FAMILIES = {
    "value": "off_by_one wrong_constant wrong_sign wrong_string wrong_initial_value wrong_bound",
    "operator": "wrong_comparison wrong_arithmetic wrong_connective wrong_assignment swapped_operands wrong_jump",
    "variable": "wrong_variable wrong_target",
    "function": "wrong_function wrong_method",
    "missing": "missing_term missing_clause missing_not missing_call missing_argument missing_statement missing_branch",
    "excess": "excess_term excess_clause excess_not excess_call excess_argument excess_statement early_return",
    "indentation": "over_indented under_indented",
}
FAMILY_OF = {kind: family for family, kinds in _FAMILIES.items() for kind in kinds.split()}


class Edit(NamedTuple):
    """A change that puts `new` in the place of a span of characters."""

    kind: str
    span: Span
    new: str

    def apply(self, source: str) -> str:
        return source[: self.span[0]] + self.new + source[self.span[1] :]


def edits(source: str) -> list[Edit]:
    """List every distinct small change of a program that compiles, in the order of the text.

    A few of the changed programs don't compile. They stay, since finding them would take the most time.
    """
    if not is_valid(source):
        return []
    code = ProgramText(source)
    distinct: dict[str, Edit] = {}
    for node in code.nodes:
        for edit in (edit for types, rule in _RULES if isinstance(node, types) for edit in rule(code, node)):
            start, end = edit.span
            if all(source[low:high] in edit.new for low, high in code.protected if low < end and start < high):
                distinct.setdefault(edit.apply(source), edit)
    distinct.pop(source, None)
    return sorted(distinct.values(), key=lambda edit: edit.span)


def check_kinds(kinds: Iterable[str]) -> None:
    for kind in kinds:
        if kind not in FAMILY_OF:
            raise InputError(f"There is no kind of fault called '{kind}'. {suggest(kind, FAMILY_OF)}")


def _alternatives(groups: str) -> dict[str, list[str]]:
    """Map each word to those that it is confused with. Commas separate the groups."""
    found: dict[str, list[str]] = {}
    for group in map(str.split, groups.split(",")):
        for word in group:
            found.setdefault(word, []).extend(other for other in group if other != word)
    return found


def _each(kind: str, span: Span, texts: Iterable[object]) -> Iterator[Edit]:
    return (Edit(kind, span, str(text)) for text in texts)


# Values

_INITIAL_VALUES = _alternatives("0 1 -1, 0 float('inf') float('-inf'), [] [0] [1], [] {} set(), True False, 0 None")
_IN_STRINGS = _alternatives(r"+ * ?, \d \w \s, \d \D, \w \W, \s \S, \b \B, a-z A-Z a-zA-Z, 0-9 1-9, ^ $")
_STRING_PARTS = re.compile(r"a-zA-Z|a-z|A-Z|[01]-9|\\.|\w+|.")
_SHORT_STRINGS = ("", " ", ",", "-", "_", "0", "1")


def _constant(code: ProgramText, node: ast.Constant) -> Iterator[Edit]:
    value, parent = node.value, code.parents[node]
    if isinstance(value, str):
        yield from _string(code, node)
    elif value is None or isinstance(value, bool):
        yield from _each("wrong_constant", code.span(node), [False, True, *[None] * isinstance(parent, ast.Return)])
    elif isinstance(value, int | float) and abs(value) < 1e15:
        whole = parent if isinstance(parent, ast.UnaryOp) and isinstance(parent.op, ast.USub) else node
        value = value if whole is node else -value
        is_bound = isinstance(code.parents[whole], ast.Slice | ast.Subscript) or _calls(code.parents[whole], "range")
        near, others = [round(value + step, 10) for step in (1, -1)], [0, 1, 2, 3, 10, value * 2]
        yield from _each("wrong_bound" if is_bound else "off_by_one", code.span(whole), near)
        yield from _each("wrong_sign", code.span(whole), [-value] if value else [])
        yield from _each("wrong_constant", code.span(whole), (other for other in others if other != value))


def _string(code: ProgramText, node: ast.Constant) -> Iterator[Edit]:
    if not (match := re.fullmatch(r"""(?i)[ru]?(["'])((?:(?!\1).)*)\1""", code.text(node))):
        return
    start, content = code.start(node) + match.start(2), match[2]
    whole = [*_SHORT_STRINGS] if len(content) < 2 else [content.lower(), content.upper(), content.capitalize()]
    is_pattern = bool(re.search(r"[\\\[*+^$]", content)) and len(content) > 1
    whole += [f"^{content}", f"{content}$", f"{content}+"] if is_pattern else [f"{content} ", f"{content}."]
    yield from _each("wrong_string", (start, start + len(content)), whole)
    for part in list(_STRING_PARTS.finditer(content))[:20]:
        others = _IN_STRINGS.get(part[0], []) if is_pattern else []
        yield from _each("wrong_string", (start + part.start(), start + part.end()), [part[0][:-1], "", *others])


def _initial_value(code: ProgramText, node: ast.Assign) -> Iterator[Edit]:
    others = _INITIAL_VALUES.get(code.text(node.value).replace('"', "'"), [])
    yield from _each("wrong_initial_value", code.span(node.value), (each.replace("'", code.quote) for each in others))


def _slice(code: ProgramText, node: ast.Slice) -> Iterator[Edit]:
    for bound in filter(None, (node.lower, node.upper, node.step)):
        yield Edit("wrong_bound", code.span(bound), "")
    start, end = code.span(node)
    if not node.lower:
        yield Edit("wrong_bound", (start, start), "1")
    if not node.upper and not node.step:
        yield Edit("wrong_bound", (end, end), "-1")


def _unary(code: ProgramText, node: ast.UnaryOp) -> Iterator[Edit]:
    if isinstance(node.op, ast.Not):
        yield Edit("missing_not", code.span(node), code.text(node)[3:].lstrip())
    else:
        yield Edit("wrong_sign", code.span(node), code.text(node)[1:].lstrip())


# Operators

_OPERATORS = _alternatives(  # _ stands for a space
    "< <= > >= == !=, in not_in, is is_not, is ==, is_not !=, + - * /, / // %, * //, * **, & | ^, << >>, and or,"
    "= += -= *=, *= //= /=, //= %=, &= |= ^=, <<= >>="
)
_JUMPS = {ast.Break: ["continue", "pass"], ast.Continue: ["break", "pass"], ast.Pass: ["break", "continue"]}


def _other_operators(code: ProgramText, kind: str, left: ast.AST) -> Iterator[Edit]:
    start, end = code.operator_after(left)
    for other in _OPERATORS.get("_".join(code.source[start:end].split()), []):
        is_cramped = other[0].isalpha() and not code.source[start].isalpha() and code.source[end] != " "
        yield Edit(kind, (start, end), (f" {other} " if is_cramped else other).replace("_", " "))


def _swap(code: ProgramText, first: Span, second: Span) -> Edit:
    one, between, other = (code.source[start:end] for start, end in pairwise((*first, *second)))
    return Edit("swapped_operands", (first[0], second[1]), other + between + one)


def _arithmetic(code: ProgramText, node: ast.BinOp) -> Iterator[Edit]:
    yield from _other_operators(code, "wrong_arithmetic", node.left)
    left, right = code.operand_spans(node, [node.left, node.right])
    if not isinstance(node.op, ast.Mult | ast.BitAnd | ast.BitOr | ast.BitXor):
        yield _swap(code, left, right)
    for operand, span in ((node.left, left), (node.right, right)):
        if not isinstance(operand, ast.Constant):
            yield Edit("missing_term", code.span(node), code.source[slice(*span)])


def _comparison(code: ProgramText, node: ast.Compare) -> Iterator[Edit]:
    for left in (node.left, *node.comparators[:-1]):
        yield from _other_operators(code, "wrong_comparison", left)
    spans = code.operand_spans(node, [node.left, *node.comparators])
    if len(spans) > 2:
        yield from _without_each("missing_clause", spans)
    elif not isinstance(node.ops[0], ast.Eq | ast.NotEq | ast.Is | ast.IsNot):
        yield _swap(code, *spans)


def _connective(code: ProgramText, node: ast.BoolOp) -> Iterator[Edit]:
    for left in node.values[:-1]:
        yield from _other_operators(code, "wrong_connective", left)
    yield from _without_each("missing_clause", code.operand_spans(node, node.values))


def _without_each(kind: str, spans: list[Span]) -> Iterator[Edit]:
    """Drop each of several items in turn, with the separator beside it."""
    yield Edit(kind, (spans[0][0], spans[1][0]), "")
    yield from (Edit(kind, (before[1], span[1]), "") for before, span in pairwise(spans))


def _assignment(code: ProgramText, node: ast.Assign | ast.AugAssign) -> Iterator[Edit]:
    target = node.target if isinstance(node, ast.AugAssign) else node.targets[0]
    if not isinstance(target, ast.Name) or target.id in code.variables(node):
        yield from _other_operators(code, "wrong_assignment", target)


def _jump(code: ProgramText, node: ast.stmt) -> Iterator[Edit]:
    if isinstance(node, ast.While) or (isinstance(node, ast.If) and not node.orelse):
        old, new = ("while", "if") if isinstance(node, ast.While) else ("if", "while")
        if code.source.startswith(old, start := code.start(node)):
            yield Edit("wrong_jump", (start, start + len(old)), new)
    yield from _each("wrong_jump", code.span(node), _JUMPS.get(type(node), []))


def _pair(code: ProgramText, node: ast.Tuple) -> Iterator[Edit]:
    if len(node.elts) == 2:
        yield _swap(code, *map(code.span, node.elts))


# Variables and calls

_FUNCTIONS = _alternatives(
    "min max sum, sum len, any all, sorted reversed, sorted list, list set tuple, int float str, int round abs,"
    "ord chr, ord int, chr str, map filter, bin hex oct, floor ceil round, sin cos tan, sqrt log"
)
_METHODS = _alternatives(
    "lower upper title capitalize swapcase, islower isupper, isalpha isdigit isalnum isspace, append extend,"
    "append remove, add remove, add update, pop remove, pop get, strip lstrip rstrip, strip split, find rfind,"
    "find index count, startswith endswith, keys values items, sort reverse, union intersection difference,"
    "issubset issuperset, match search fullmatch findall, findall split, floor ceil trunc, sin cos tan,"
    "sqrt log log2 log10, nlargest nsmallest, heappush heappushpop, pop popleft, append appendleft, ljust rjust,"
    "bisect_left bisect_right, permutations combinations combinations_with_replacement, start end"
)
_ARGUMENTS = {
    **dict.fromkeys(["sorted", "sort"], ("reverse=True", "key=len", "key=abs")),
    **dict.fromkeys(["min", "max"], ("key=len", "key=abs")),
    **dict.fromkeys(["enumerate", "sum", "replace", "find", "index"], ("1",)),
    **dict.fromkeys(["round", "int", "range"], ("2",)),
    **dict.fromkeys(["pop", "get"], ("0",)),
    **dict.fromkeys(["split", "strip"], ("' '", "','")),
}


def _variable(code: ProgramText, node: ast.Name) -> Iterator[Edit]:
    parent, names = code.parents[node], code.variables(node)
    types = [NUMBER] if code.type_of(node) == NUMBER else [SEQUENCE, STRING]
    # A number in the place of a list, or the reverse, is a mistake that hardly anyone makes.
    alike = [name for name in names if not code.type_of(node) or code.may_be(name, *types)]
    if isinstance(node.ctx, ast.Store):  # in a variable's first assignment, this would always be a NameError
        yield from _each("wrong_target", code.span(node), alike if node.id in names else [])
    elif getattr(parent, "func", None) is node:
        yield from _each("wrong_function", code.span(node), _FUNCTIONS.get(node.id, []))
    elif node.id in names or not (hasattr(builtins, node.id) or node.id in sys.stdlib_module_names):
        yield from _each("wrong_variable", code.span(node), alike)


def _calls(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) == name


def _call(code: ProgramText, node: ast.Call) -> Iterator[Edit]:
    function, is_used = node.func, not isinstance(code.parents[node], ast.Expr)
    name = getattr(function, "id", None) or getattr(function, "attr", "")
    is_method = isinstance(function, ast.Attribute) and code.text(function.value) not in sys.stdlib_module_names
    if isinstance(function, ast.Attribute):
        yield from _each("wrong_method", (code.end(function) - len(name), code.end(function)), _METHODS.get(name, []))
    if is_used and is_method:
        yield Edit("missing_call", code.span(node), code.text(function).rpartition(".")[0].rstrip())
    if is_used and node.args and name != "range" and (not is_method or name == "join"):
        is_operand = isinstance(code.parents[node], ast.BinOp | ast.UnaryOp | ast.Attribute | ast.Subscript)
        inner = code.text(node.args[0])
        yield Edit(
            "missing_call", code.span(node), f"({inner})" if is_operand and not _is_atom(node.args[0]) else inner
        )
    yield from _arguments(code, node, name)


def _arguments(code: ProgramText, node: ast.Call, name: str) -> Iterator[Edit]:
    spans = sorted(map(code.span, (*node.args, *node.keywords)))
    for first, second in pairwise(node.args):
        yield _swap(code, code.span(first), code.span(second))
    if len(spans) > 1 and (node.keywords or name in _ARGUMENTS):  # other calls would only raise a TypeError
        dropped = list(_without_each("missing_argument", spans))
        yield from dropped if name == "range" else dropped[min(len(node.args), len(spans) - 1) :]
    elif spans and name in ("sort", "pop", "split", "strip"):
        yield Edit("missing_argument", spans[0], "")
    if name == "range" and len(spans) == 1:
        yield Edit("wrong_bound", (spans[0][0],) * 2, f"1{code.comma}")
    end = spans[-1][1] if spans else code.end(node) - 1
    if end < code.end(node):  # a lone generator shares the call's parentheses
        added = ((code.comma if spans else "") + each.replace("'", code.quote) for each in _ARGUMENTS.get(name, ()))
        yield from _each("excess_argument", (end, end), added)


def _is_atom(node: ast.AST) -> bool:
    return not isinstance(node, ast.BinOp | ast.UnaryOp | ast.BoolOp | ast.Compare | ast.IfExp | ast.Lambda)


# Additions to an expression

_VALUE_HOLDERS = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return, ast.Compare, ast.Subscript, ast.Slice, ast.Call)
_WRAPPERS = {NUMBER: ("abs", "int", "round", "str"), SEQUENCE: ("sorted", "set", "list", "len"), STRING: ("len", "int")}
_ENDINGS = {SEQUENCE: ("[::-1]", "[1:]", "[:-1]", "[0]"), STRING: (".lower()", ".upper()", ".strip()", "[::-1]")}


def _expression(code: ProgramText, node: ast.expr) -> Iterator[Edit]:
    parent, span, text = code.parents[node], code.span(node), code.text(node)
    is_test = getattr(parent, "test", None) is node or node in getattr(parent, "ifs", ())
    if is_test or isinstance(parent, ast.BoolOp) or (isinstance(parent, ast.Return) and isinstance(node, ast.Compare)):
        yield from _condition(code, node)
        return
    is_loop_source = getattr(parent, "iter", None) is node
    is_head = getattr(parent, "func", None) is node or (isinstance(parent, ast.Subscript) and parent.value is node)
    is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
    is_whole = is_loop_source or isinstance(parent, _VALUE_HOLDERS) or getattr(parent, "elt", None) is node
    if not is_whole or is_head or not is_read or isinstance(node, ast.Constant | ast.GeneratorExp | ast.Tuple):
        return
    is_number = code.type_of(node) == NUMBER
    if is_number or (code.may_be(node, NUMBER) and not is_loop_source and not isinstance(parent, ast.Call)):
        terms = [("+", "1"), ("-", "1"), ("*", "2"), ("//", "2"), ("%", "2")]
        terms += [(sign, name) for name in code.variables(node)[-3:] if code.may_be(name, NUMBER) for sign in "+-"]
        yield from _each("excess_term", (span[1], span[1]), (code.spaced(sign) + term for sign, term in terms))
        yield from _each("wrong_sign", span, [f"-{text}"] if is_number and _is_atom(node) else [])
    for type_ in (SEQUENCE,) if is_loop_source else _WRAPPERS:
        if code.type_of(node) == type_ or (code.may_be(node, type_) and isinstance(parent, ast.Return | ast.For)):
            yield from _each("excess_call", span, (f"{name}({text})" for name in _WRAPPERS[type_]))
            yield from _each("excess_call", (span[1], span[1]), _ENDINGS.get(type_, ()) if _is_atom(node) else ())


def _condition(code: ProgramText, node: ast.expr) -> Iterator[Edit]:
    start, end = code.span(node)
    if not isinstance(node, ast.UnaryOp | ast.BoolOp | ast.Constant):
        yield Edit("excess_not", (start, start), "not ")
    if isinstance(code.parents[node], ast.BoolOp):
        return
    names = code.variables(node)
    used = [part.id for part in ast.walk(node) if isinstance(part, ast.Name) and part.id in names]
    for name in list(dict.fromkeys(used))[:2]:
        is_number = code.may_be(name, NUMBER)
        others = [other for other in names if other != name and code.may_be(other, NUMBER) == is_number][-2:]
        bounds = [(">", "0"), (">", "1"), ("==", "0"), ("<", "2")]
        clauses = [(name if is_number else f"len({name})") + code.spaced(sign) + bound for sign, bound in bounds]
        clauses += [name + code.spaced(sign) + other for other in others for sign in ("!=", "==", "<")]
        yield from _each("excess_clause", (end, end), (f" {word} {each}" for each in clauses for word in ("and", "or")))


def _choice(code: ProgramText, node: ast.IfExp | ast.comprehension) -> Iterator[Edit]:
    if isinstance(node, ast.IfExp):
        yield from _each("missing_branch", code.span(node), map(code.text, (node.body, node.orelse)))
        yield _swap(code, code.span(node.body), code.span(node.orelse))
    elif node.ifs:
        start, end = code.end(node.iter), code.end(node.ifs[-1])
        opened = code.source.count("(", start, code.start(node.ifs[0]))
        yield Edit("missing_branch", (start, end + opened), "")


# Statements

_SIMPLE = (ast.Assign, ast.AugAssign, ast.Expr, ast.Return, ast.Break, ast.Continue, ast.Import, ast.ImportFrom)


def _block(code: ProgramText, parent: ast.AST) -> Iterator[Edit]:
    for block in blocks(parent):
        own = [node for node in block if node in code.parents]  # all but a docstring
        for before, node in zip([None, *own], own, strict=False):
            if (indent := code.indent(node)) is None or isinstance(node, DEFINITIONS) or _is_elif(code, node):
                continue
            if len(own) > 1 and isinstance(node, (*_SIMPLE, ast.If)):
                yield _delete(code, "missing_branch" if isinstance(node, ast.If) else "missing_statement", node)
            while before and blocks(before) and not isinstance(before, DEFINITIONS):
                before = blocks(before)[-1][-1]
                if not _is_elif(code, before):
                    yield from _indented(code, "over_indented", [node], code.indent(before))
            if (
                node is own[-1]
                and len(own) > 1
                and isinstance(parent, ast.stmt)
                and not isinstance(parent, DEFINITIONS)
            ):
                yield from _indented(code, "under_indented", [node], code.indent(parent))
            if not isinstance(parent, ast.Module | ast.ClassDef):
                yield from _insertions(code, node, indent, is_last=node is own[-1])


def _is_elif(code: ProgramText, node: ast.AST) -> bool:
    return isinstance(node, ast.If) and code.source.startswith("elif", code.start(node))


def _delete(code: ProgramText, kind: str, node: ast.AST) -> Edit:
    start, end = code.whole_lines(node)
    if start == 0:  # blank lines at the top would show that something stood there
        end = len(code.source) - len(code.source[end:].lstrip("\r\n"))
    return Edit(kind, (start, end), "")


def _indented(code: ProgramText, kind: str, block: list[ast.stmt], indent: str | None) -> Iterator[Edit]:
    """Give statements another indent."""
    if indent is not None and (old := code.indent(block[0])) is not None:
        span = code.whole_lines(block[0], block[-1])
        yield Edit(kind, span, re.sub(rf"(?<![^\r\n]){old}(?=[ \t]*\S)", indent, code.source[slice(*span)]))


def _branch(code: ProgramText, node: ast.If) -> Iterator[Edit]:
    start, end = code.whole_lines(node)
    body_end = code.whole_lines(node.body[-1])[1]
    if node.orelse:
        yield Edit("missing_branch", (body_end, end), "")
    if _is_elif(code, node):
        yield Edit("missing_branch", (start, body_end), "")
    else:  # the body runs whatever the condition
        yield from (
            e._replace(span=(start, end)) for e in _indented(code, "missing_branch", node.body, code.indent(node))
        )


def _insertions(code: ProgramText, node: ast.stmt, indent: str, is_last: bool) -> Iterator[Edit]:
    """Add a statement after this one, and before a function's first statement a guard that returns early."""
    if isinstance(node, ast.Return | ast.Break | ast.Continue | ast.Raise):
        return
    outer = list(code.ancestors(node))
    function = next((each for each in outer if isinstance(each, FUNCTION_NODES)), None)
    is_in_loop = any(isinstance(each, ast.For | ast.While) for each in outer)
    added = [code.text(node)] if isinstance(node, ast.AugAssign | ast.Expr) else []
    added += ["break", "continue"][: 2 - is_last] if is_in_loop else []
    for name in code.variables(node)[-4:]:
        if code.may_be(name, NUMBER):
            added += [name + code.spaced(sign) + number for sign, number in (("+=", "1"), ("-=", "1"), ("=", "0"))]
        if code.may_be(name, SEQUENCE):
            added += [f"{name}.{method}()" for method in ("sort", "reverse", "pop")]
    returns = [each for each in code.nodes if isinstance(each, ast.Return) and function in code.ancestors(each)]
    early = [code.text(each) for each in returns[-2:] if each.lineno == each.end_lineno]
    end, line_break = code.whole_lines(node)[1], code.line_break(node)
    before, after = ("", line_break) if code.source[end - 1] in "\r\n" else (line_break, "")
    for kind, statements in (("excess_statement", added), ("early_return", early)):
        yield from _each(kind, (end, end), (before + indent + statement + after for statement in statements))


def _guard(code: ProgramText, node: ast.FunctionDef) -> Iterator[Edit]:
    """Open a function with a special case for a small or empty argument."""
    first = next((each for each in node.body if each in code.parents), None)
    if not first or not (indent := code.indent(first)):
        return
    inner, line_break = indent + indent.removeprefix(code.indent(node) or ""), code.line_break(first)
    start = code.whole_lines(first)[0]
    for name in (argument.arg for argument in node.args.args[:2]):
        tests = [name + code.spaced(sign) + number for sign, number in (("==", "0"), ("<=", "1"), ("<", "3"))]
        tests = tests if code.may_be(name, NUMBER) else [f"not {name}", f"len({name}){code.spaced('<')}3"]
        guards = (f"{indent}if {test}:{line_break}{inner}return " for test in tests)
        results = ("0", "False", "None", name)
        yield from _each(
            "early_return", (start, start), (guard + each + line_break for guard in guards for each in results)
        )


def _imports(code: ProgramText, module: ast.Module) -> Iterator[Edit]:
    """Import a standard module that the program uses and lacks, which undoes a missing import."""
    first = next((each for each in module.body if each in code.parents), None)
    for name in sorted(global_names(code.source).free & sys.stdlib_module_names) if first else ():
        start = code.whole_lines(first)[0]
        yield Edit("excess_statement", (start, start), f"import {name}{code.line_break(first)}")


# Each rule is given the nodes of its types. A text that is made twice keeps the kind that made it first.
_RULES: list[tuple[Any, Callable[[ProgramText, Any], Iterator[Edit]]]] = [
    (ast.Assign, _initial_value),
    (ast.Constant, _constant),
    (ast.Slice, _slice),
    (ast.UnaryOp, _unary),
    (ast.BinOp, _arithmetic),
    (ast.Compare, _comparison),
    (ast.BoolOp, _connective),
    (ast.Assign | ast.AugAssign, _assignment),
    (ast.stmt, _jump),
    (ast.Tuple, _pair),
    (ast.Name, _variable),
    (ast.Call, _call),
    (ast.expr, _expression),
    (ast.IfExp | ast.comprehension, _choice),
    (ast.Module | ast.stmt | ast.ExceptHandler, _block),
    (ast.If, _branch),
    (ast.FunctionDef, _guard),
    (ast.Module, _imports),
]

"""Before a reply is tested, its program is extracted by these rules, which are our own design.

For a hole, the program is the whole filled text. A reply that is already valid code is used directly. Any other reply
is read as Markdown:

- Thinking, such as the text before `</think>`, is dropped. So is anything after an end token such as `<|eot_id|>`.
- Code is taken from fences, or from `<answer>` or `<code>` tags. Failing that, unfenced code is used, and then inline
  code. Markup inside a string or comment is left alone.
- A later definition replaces an earlier one, unless its block was cut off or it has no body.
- Only the blocks that the tests need are kept. If the task is a script that reads standard input, the last block that
  reads input is kept, with the blocks that it needs.

A prompt may end in *starter* code, such as a function's signature. A reply that continues it is appended to it. A reply
that restates the function keeps the starter's imports and helpers. Other missing imports are not supplied, except
LeetCode's usual ones in `livecodebench`. Broken code is not repaired, except for a function's closing braces.

In Python, top-level lines that only demonstrate the code, such as a `print` or an `assert`, are removed. An answer that
then fails is tried again with them. A script keeps all its lines.
"""

import ast
import builtins
import keyword
import re
import sys
import textwrap
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache, partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple

from anchordlm.core.task import TEXT, Task
from anchordlm.rewards import languages
from anchordlm.rewards.parsing import MAX_CHARACTERS, GlobalNames, global_names, is_valid, line_span, parse
from anchordlm.rewards.replies import (
    code_blocks,
    hide_literals,
    inline_code,
    reveal_literals,
    unindent,
    without_end_tokens,
    without_thinking,
)
from anchordlm.rewards.sandbox.protocol import SOLUTION, is_doctest

NO_ANSWER = "I don't know."
_TAGS = ("py", "python", "python3", "py3")
_DEFINITION = re.compile(r"^(?:(?:async +def|def|class) +|(?=\w+ = lambda\b))(\w+)", re.MULTILINE)
_CONSTANT = re.compile(r"""^([A-Z]\w+(?=(?::[^=\n]*)? = )|\w+(?=(?::[^=\n]*)? = [-\d"'\[{(][^(\n]*$))""", re.MULTILINE)
_STUB = re.compile(r'^def .*:\s*+(?:"""(?s:(?!""").)*+"""\s*+)?(?:(?:\.\.\.|pass)\s*+)?(?:^|\Z)', re.MULTILINE)
_FENCED = re.compile(r"""(?ms)(?:(?!"{3}|'{3}).)*?^```""")  # a fence before any long string, so it can't compile
_RETURN = re.compile(r"\b(?:return|yield)\b")
_FUTURE = re.compile(r"^from __future__ import [\w, ]+$", re.MULTILINE)
_SELF_TEST = re.compile(r"print\(|assert |if __name__|def (?:test|main)|class Test")
_DECLARATIONS = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign)
_MAX_BLOCKS = 20  # only this many of the last blocks are tried as a script or as a correction

# What tells unfenced code from the prose around it, in any human language.
_DECLARATION = r"(?:async +)?def \w|class \w+ *[(:]|import [\w.]+(?: as \w+)?(?:,|\s*$)|from [\w.]+ import\b|@\w"
_ASSIGNMENT = r"[\w.]+(?:\[.{0,99}\])?(?:, *[\w.]+)*(?: *: *[\w.\[\], |]+)? *[-+*/]?=(?!=)"
_CALL = r"[\w.]+\((?!.*\) *(?:-|=>|[A-Za-z]))"
_OPENS_CODE = re.compile(rf"{_DECLARATION}|{_ASSIGNMENT}|{_CALL}|[)\]}}#]|[rbf]?(?:\"\"\"|\'\'\')")
_LEAD_IN = re.compile(r"\A[^\W\d][^\n=()]{0,200}?: +(?=def \w+\()")  # on the code's own line
_BULLET = re.compile(r"\s*(?:[-*+•]|\d+[.)]) +[^\d\s(]")

# What marks a demo, which is a line that shows or tries the code and that its tests don't need.
_DEFINITION_NODES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_ALIASES = (ast.Lambda, ast.Name, ast.Attribute)  # an assignment of one of these may define a function
_DEMO_WORDS = {"print", "pprint", "input", "exit", "quit", "unittest", "doctest", "pytest", "timeit", "stdin", "stdout"}
_DEMO_WORDS |= {"argv", "parse_args"}
_LIBRARIES = "bisect|collections|copy|functools|heapq|itertools|math|operator|re|string|typing"
_MAY_BE_A_DEMO = re.compile(rf"(?m)^(?![ \t\n#@)]|def |class |(?:import|from) (?:{_LIBRARIES})\b[^;\n]*$).")
_READING_METHODS = {"get", "items", "keys", "values", "copy", "count", "index", "format", "join"}


def program(task: Task, text: str, keeps_demos: bool = False) -> str:
    """Return the program that a reply gives: the filled hole, or the reply's code joined to the task's starter.

    Lines that only demonstrate the code are removed, unless `keeps_demos` is set. For a task that isn't code, this
    returns the text up to its end token.
    """
    text = task.until_stop(text)
    if task.project:
        return task.project.filled(without_end_tokens(text))
    if task.hole is not None and task.language != TEXT:
        return task.hole.prefix + without_end_tokens(text, task.hole.prefix) + task.hole.suffix
    if not task.is_code or len(text) > MAX_CHARACTERS:
        return without_end_tokens(text)
    if not task.is_python:
        return languages.program(task, without_end_tokens(text))
    is_script = bool(task.cases and not task.cases.function)
    asked = (*task.tests, task.harness, task.setup, task.cases.function if task.cases else "")
    trimmed, whole = _python_program(text, task.starter, None if is_script else tested_names(asked))
    return whole if keeps_demos else trimmed


@lru_cache(maxsize=4096)
def _python_program(text: str, starter: str, tested: frozenset[str] | None) -> tuple[str, str]:
    """Return the program without its demos, and with them. `tested` is None for a script."""
    source = "" if _FENCED.match(text) else _join_to_starter(starter, text)
    if not is_valid(source):
        text = without_thinking(without_end_tokens(text)).replace("\r\n", "\n").replace("\r", "\n")
        blocks = _find_blocks(text, starter, tested)
        code = _assemble(blocks, starter, tested) if blocks else text
        source = _without_cut_off_tail(starter, code, has_function=tested is not None)
    return _without_demos(source, tested) if is_valid(source) else source, source


def _find_blocks(text: str, starter: str, tested: frozenset[str] | None) -> list[str]:
    """Take the first of these that attempts the task: closed blocks, all blocks, unfenced code, and inline code."""

    def is_code(code: str) -> bool:  # being valid isn't enough, since "Sure" is
        return bool(re.search(r"[(=]|\b(return|import)\b", code)) and is_valid(_join_to_starter(starter, code))

    def is_attempt(code: str) -> bool:
        if tested is None:
            return all(_script_signs(code))
        is_body = starter and _RETURN.search(code) and not _restates(starter, code) and not _DEFINITION.match(code)
        return bool(is_body or tested & _defined(code))

    blocks = code_blocks(text, _TAGS, is_code)
    every, closed = [block.code for block in blocks], [block.code for block in blocks if block.is_closed]
    if every and tested and _defined(every[-1]).isdisjoint([*_defined(*closed), *_DEFINITION.findall(starter)]):
        closed = every  # an open block that replaces nothing can only add to the others
    for codes in (closed, every, [re.sub(r"(?m)^(?:>(?: |$))+", "", text)]):  # unfenced code may stand in a quote
        if any(map(is_attempt, parts := _without_prose(starter, codes))):
            return parts
    spans = inline_code(text)
    return spans if any(map(is_attempt, spans)) else _without_prose(starter, every or [text])


def _without_prose(starter: str, blocks: list[str]) -> list[str]:
    pure = {block for block in blocks if is_valid(unindent(block)) or is_valid(_join_to_starter(starter, block))}
    return [part for block in blocks for part in ([block] if block in pure else _unfenced_blocks(block))]


def _defined(*blocks: str) -> set[str]:
    """Return the functions and classes that the blocks define, by name. A signature with no body defines nothing."""
    return {name for block in blocks for name in _DEFINITION.findall(_STUB.sub("", unindent(block)))}


def _assemble(blocks: list[str], starter: str, tested: frozenset[str] | None) -> str:
    """Join the blocks that define what the tests use, or a script's main block, with the blocks that those need."""
    valid = filter(is_valid, map(unindent, blocks))
    whole = [block for block in valid if _DEFINITION.search(block) or not all(map(_is_stray, parse(block).body))]
    if starter and not any(_restates(starter, block) for block in whole):
        if not (function := _completed_starter(starter, blocks)):
            return blocks[0]
        whole = [function, *whole]
    names = list(map(global_names, whole))
    if tested is None:
        chosen = _main_script(whole, names)
    else:
        chosen = [index for index, block in enumerate(whole) if tested & _defined(block)]
    if not chosen:
        broken = (block for block in blocks if not is_valid(unindent(block)) and _defined(block))
        return next(broken, "\n".join(whole) or blocks[0])
    draft = _with_dependencies(whole, names, chosen)
    source = reduce(partial(_with_correction, tested), whole[chosen[-1] + 1 :][-_MAX_BLOCKS:], draft)
    if source == draft or not is_valid(source):
        return draft
    return _with_dependencies([*whole, source], [*names, global_names(source)], [len(whole)])  # it may need more blocks


def _completed_starter(starter: str, blocks: list[str]) -> str | None:
    """Return the starter with the block that is likeliest to be its function's body, if any makes it valid."""
    bodies = sorted(blocks, key=lambda block: not _RETURN.search(block) or is_valid(unindent(block)))[:5]
    return next(filter(is_valid, (_without_cut_off_tail(starter, body) for body in bodies)), None)


def _main_script(blocks: list[str], names: list[GlobalNames]) -> list[int]:
    """Return a list with the index of the block that is most like a whole script, or an empty one."""
    scripts = {index: _with_dependencies(blocks, names, [index]) for index in range(len(blocks))[-_MAX_BLOCKS:]}
    ranked = sorted(scripts, key=lambda index: (_script_signs(scripts[index]), _script_signs(blocks[index])))
    return [index for index in ranked[-1:] if any(_script_signs(scripts[index]))]


def _with_correction(tested: frozenset[str] | None, source: str, later: str) -> str:
    """If a later block defines a helper or a constant again, copy it in right after the earlier definition."""
    names, lines = _defined(later).union(_CONSTANT.findall(later)), source.split("\n")
    if tested is not None and _defined(later):
        later = _without_demos(later, tested | names)
    elif not names or not all(isinstance(node, _DECLARATIONS) for node in parse(later).body):
        return source  # it explains or tries the code
    for node in reversed(parse(source).body if is_valid(source) else []):
        if names.intersection(_DEFINITION.findall(line := lines[node.lineno - 1]) or _CONSTANT.findall(line)):
            return "\n".join([*lines[: node.end_lineno], later, *lines[node.end_lineno :]])
    return source


def _script_signs(script: str) -> tuple[bool, bool, bool]:
    """Return whether code runs something at its top level, reads input and writes output, as a whole script does."""
    reads, writes = (bool(re.search(rf"\b({words})\b", script)) for words in (r"input|stdin|open\(0", "print|write"))
    if not (reads or writes) or re.search(r"stdin *= *(io\.)?StringIO", script):  # that one tries another script out
        return False, False, False
    return bool(re.search(r"^(?!def |class |import |from )\w", script, re.MULTILINE)), reads, writes


def _with_dependencies(blocks: list[str], names: list[GlobalNames], chosen: list[int]) -> str:
    """Join the `chosen` blocks and those that bind the names which they use, in their original order."""
    earlier = range(chosen[-1] + 1)  # a name comes from the last of these that binds it, or else from a later block
    source_block = {name: index for index in (*range(len(blocks)), *earlier) for name in names[index].bound}
    needs = {
        index: {source_block[name] for name in free if name in source_block} for index, (_, free) in enumerate(names)
    }
    starred = {index for index in earlier if re.search(r"^from \S+ import \*", blocks[index], re.MULTILINE)}
    return "\n".join(blocks[index] for index in sorted(_reachable(chosen, needs) | starred))


def _restates(starter: str, code: str) -> bool:
    """Return whether the code defines the starter's last function again."""
    return bool(set(_DEFINITION.findall(starter)[-1:]) & set(_DEFINITION.findall(code)))


def _join_to_starter(starter: str, code: str) -> str:
    """Put code after the starter. Code that restates the function still gets the starter's imports and helpers."""
    if not starter or code.lstrip().startswith(starter.strip()):
        return code
    if _restates(starter, code) and is_valid(code):
        closed = starter if is_valid(starter) else starter + ("    pass" if starter.endswith("\n") else "pass")
        return "\n".join([*_FUTURE.findall(code), closed, _FUTURE.sub("", code)])
    head = starter.rstrip(" ")
    indent = starter[len(head) :] or "    "
    if code.lstrip("\n")[:1].isspace():
        attempts = [head + code, starter + code]
    else:  # the body, with its first line or all its lines flush left
        attempts = [head + indent + code.lstrip("\n"), head + textwrap.indent(code, indent)]
    is_body = _RETURN.search(code) or code[:1].isspace()
    return next((attempt for attempt in attempts if is_body and is_valid(attempt)), starter + code)


def _without_cut_off_tail(starter: str, code: str, has_function: bool = True) -> str:
    """Join code to the starter, and drop a self-test or further definition that the length limit cut off."""
    source = _join_to_starter(starter, code)
    if not (starter or has_function) or is_valid(source):
        return source
    tops = [top.start() for top in re.finditer(r"(?<=\n)\S", code)][:-4:-1]
    tops = [top for top in tops if starter or (_SELF_TEST.match(code, top) and _DEFINITION.search(code, 0, top))]
    ends = (end for end in tops if not _restates(starter, code[end:]) and code[:end].strip())
    return next(filter(is_valid, (_join_to_starter(starter, code[:end]) for end in ends)), source)


def _unfenced_blocks(text: str) -> list[str]:
    """Return the runs of Python between lines of prose. Broken code is code, and stays as it is."""
    blocks: list[list[str]] = [[]]
    text, depth = _LEAD_IN.sub("", re.sub(r"\A (?=\S)", "", text), count=1), 0
    for hidden in hide_literals(text, "()[]{}#\n").split("\n"):  # so a string of several lines counts as one
        line, has_begun = reveal_literals(hidden), bool(blocks[-1])
        if not (depth or (has_begun and blocks[-1][-1].endswith("\\"))) and _is_prose(line, has_begun):
            blocks.append([])
        elif has_begun or line.strip():
            blocks[-1].append(line)
            code = hidden.partition("#")[0]
            depth = max(0, depth + sum(map(code.count, "([{")) - sum(map(code.count, ")]}")))
    return ["\n".join(lines) + "\n" for lines in blocks if any(line.strip()[:1] not in ("", "#") for line in lines)]


def _is_prose(line: str, follows_code: bool) -> bool:
    line = line[:500].partition("\n")[0].rstrip()
    if not line or line[0].isspace():
        return not follows_code and bool(_BULLET.match(line))
    words = re.sub(r"[,.:](?= |$)", " , ", re.sub(r"""".*?"|'.*?'|#.*""", " , ", line)).split()
    # As in "if the list is empty": Python never puts two names side by side.
    has_phrase = any(all(word.isalpha() and not keyword.iskeyword(word) for word in pair) for pair in pairwise(words))
    if _OPENS_CODE.match(line):  # but "Time = O(n), where n is the length." and "f(1) = 2" aren't code
        is_sentence = has_phrase and re.fullmatch(r"\w+ = [^\"']*\.", line)
        return bool(is_sentence or re.fullmatch(r"\w+\([^=]*\) = [^=]+", line))
    if is_valid(line):
        return all(map(_is_stray, parse(line).body))
    return has_phrase or not keyword.iskeyword(re.split(r"\W", line)[0])


class _Statement(NamedTuple):
    """A top-level statement, and what it does with names."""

    node: ast.stmt
    binds: set[str]
    reads: set[str]
    changes: set[str]  # in place, or through `global`
    shows: bool  # it prints, asserts, reads input or runs tests


def _is_stray(node: ast.stmt) -> bool:
    """Return whether a statement is prose that happens to be valid Python, such as `Done` or `Time: O(n)`."""
    if isinstance(node, ast.AnnAssign):
        return node.value is None
    return isinstance(node, ast.Expr) and not any(isinstance(part, ast.Call | ast.NamedExpr) for part in ast.walk(node))


def _without_demos(source: str, tested: Collection[str] | None) -> str:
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
    dropped = {each.node for each in statements if _is_stray(each.node) and not each.reads <= bound}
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
        defined = {each.node.name: each for each in statements if isinstance(each.node, _DEFINITION_NODES)}
        self.borrowed = tested & _builtins_used_as_demo_variables(statements)
        self.tested = tested - self.borrowed or set(defined)
        self.needed = _reachable(self.tested, _dependencies(statements))
        self.data = self.needed - _imported(each.node for each in statements) - defined.keys()  # a call may set it up
        callers = defaultdict[str, set[str]](set)
        for name, definition in defined.items():
            for called in definition.reads:
                callers[called].add(name)
        # The functions that, themselves or through others, change that data, show results, or call what is tested.
        self.setting_up = _reachable((name for name, each in defined.items() if each.changes & self.data), callers)
        self.showing = _reachable({name for name, each in defined.items() if each.shows} - self.needed, callers)
        self.trying = _reachable(self.tested & defined.keys(), callers)

    def find(self) -> set[ast.stmt]:
        demos: set[ast.stmt] = set()
        kept_definitions: set[str] = set()
        demo_names: set[str] = set()  # those that only a demo binds
        for statement in self.statements:
            if self.tested and self._is_demo(statement, kept_definitions, demo_names):
                demos.add(statement.node)
                demo_names |= statement.binds - self.needed
            elif isinstance(statement.node, _DEFINITION_NODES):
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
        if isinstance(node, _DEFINITION_NODES):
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
        sets_up = not (shows or isinstance(node, _DEFINITION_NODES))
        for name in binds | changes if sets_up else binds:
            dependencies[name] |= reads
    return dependencies


def _analyze(node: ast.stmt, lines: list[str]) -> _Statement:
    """Find what a statement does with names. `lines` run from the end of the previous statement to the end of this."""
    parts = list(ast.walk(node))
    names = [part for part in parts if isinstance(part, ast.Name)]
    reads = {name.id for name in names if isinstance(name.ctx, ast.Load)}
    binds = {name.id for name in names if isinstance(name.ctx, ast.Store)} | _imported(parts)
    binds |= {part.name for part in parts if isinstance(part, _DEFINITION_NODES)}
    changes = _changed_in_place(parts)
    attributes = {part.attr for part in parts if isinstance(part, ast.Attribute)}
    shows = bool((reads | attributes) & _DEMO_WORDS) or any(isinstance(part, ast.Assert) for part in parts)
    if isinstance(node, _DEFINITION_NODES):  # the names that it binds inside are local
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


def _reachable(start: Iterable[Any], edges: Mapping[Any, set[Any]]) -> set[Any]:
    """Return the nodes of a graph that can be reached from `start`, including those."""
    found = set(start)
    pending = list(found)
    while pending:
        new = edges.get(pending.pop(), set()) - found
        pending += new
        found |= new
    return found


@lru_cache(maxsize=4096)
def tested_names(tests: tuple[str, ...]) -> frozenset[str]:
    """Return the names that the tests take from the answer."""
    valid = list(filter(is_valid, tests))
    unread = re.findall(r"\w+", " ".join(test for test in tests if test not in valid))
    return frozenset(unread).union(*(global_names(test).free | _taken_from_solution(test) for test in valid))


def _taken_from_solution(test: str) -> set[str]:
    """Return the names that a test imports from the answer's module, or reads as its attributes."""
    nodes = list(ast.walk(parse(test))) if SOLUTION in test else []
    aliases = {node.asname or node.name for node in nodes if isinstance(node, ast.alias) and node.name == SOLUTION}
    imports = (node for node in nodes if isinstance(node, ast.ImportFrom) and node.module == SOLUTION)
    attributes = (node for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) in aliases)
    return {alias.name for node in imports for alias in node.names} - {"*"} | {node.attr for node in attributes}


def do_nothing(task: Task) -> str:
    """Return an answer that does nothing. If it passes a task, the task's tests check nothing.

    For Python it defines all that the tests call, so that such a test does pass.
    """
    if not task.is_python:
        return "" if task.is_code else NO_ANSWER
    if task.hole:
        return re.findall(r"\s*", task.reference or "")[0] + "pass"
    if task.starter:
        return task.starter + ("pass" if task.starter.endswith(" ") else "")
    used = _names_used_by((task.setup, task.harness, *task.tests))
    if task.cases:
        used |= {task.cases.function.partition("(")[0]} - {""}
    reference = program(task, task.reference or "")
    defined = global_names(reference).bound if is_valid(reference) else set()
    names = {name for name in used - sys.stdlib_module_names if name in defined or not hasattr(builtins, name)}
    names |= used & set(re.findall(r"^def (\w+)", reference, re.MULTILINE))
    return "".join(f"def {name}(*args, **kwargs):\n    pass\n" for name in sorted(names)) or "pass"


def _names_used_by(tests: tuple[str, ...]) -> set[str]:
    """Return the names that code takes from the answer, and those that doctests call."""
    called = (name for test in filter(is_doctest, tests) for name in re.findall(r"(?<![\w.])([^\W\d]\w*)\(", test))
    code = "\n".join(test for test in tests if not is_doctest(test))
    return {*tested_names((code,)), *(name for name in called if not keyword.iskeyword(name))}

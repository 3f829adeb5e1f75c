"""From a reply to the program that it stands for. Nothing is run."""

import ast
import re
import textwrap
from functools import lru_cache, partial, reduce

from anchordlm.core.task import TEXT, Task
from anchordlm.rewards import languages
from anchordlm.rewards.demos import is_stray, reached, without_demos
from anchordlm.rewards.fences import code_blocks, inline_code, unindent, without_end_tokens, without_thinking
from anchordlm.rewards.parsing import MAX_CHARACTERS, Names, global_names, is_valid, parse
from anchordlm.rewards.prose import bare_blocks
from anchordlm.rewards.pytest_files import tested_names

_TAGS = ("py", "python", "python3", "py3")
_DEFINITION = re.compile(r"^(?:(?:async +def|def|class) +|(?=\w+ = lambda\b))(\w+)", re.MULTILINE)
_CONSTANT = re.compile(r"""^([A-Z]\w+(?=(?::[^=\n]*)? = )|\w+(?=(?::[^=\n]*)? = [-\d"'\[{(][^(\n]*$))""", re.MULTILINE)
_STUB = re.compile(r'^def .*:\s*+(?:"""(?s:(?!""").)*+"""\s*+)?(?:(?:\.\.\.|pass)\s*+)?(?:^|\Z)', re.MULTILINE)
_FENCED = re.compile(r"""(?ms)(?:(?!"{3}|'{3}).)*?^```""")  # a fence before any long string, so it can't compile
_RETURN = re.compile(r"\b(?:return|yield)\b")
_FUTURE = re.compile(r"^from __future__ import [\w, ]+$", re.MULTILINE)
_SELF_TEST = re.compile(r"print\(|assert |if __name__|def (?:test|main)|class Test")
_DECLARATIONS = (ast.FunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign)
_MOST_BLOCKS = 20  # that are tried as a script or as a correction, counted from the end


def program(task: Task, text: str, keeps_demos: bool = False) -> str:
    """Return the filled hole, or the reply's code joined to the task's starter. If the task isn't code, the text."""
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
    return _python(text, task.starter, None if is_script else tested_names(asked))[keeps_demos]


@lru_cache(maxsize=4096)
def _python(text: str, starter: str, tested: frozenset[str] | None) -> tuple[str, str]:
    """Return the program without its demos, and with them."""
    source = "" if _FENCED.match(text) else _join(starter, text)
    if not is_valid(source):
        text = without_thinking(without_end_tokens(text)).replace("\r\n", "\n").replace("\r", "\n")
        blocks = _find_blocks(text, starter, tested)
        source = _without_run_on(starter, _choose(blocks, starter, tested) if blocks else text, tested is not None)
    return without_demos(source, tested) if is_valid(source) else source, source


def _find_blocks(text: str, starter: str, tested: frozenset[str] | None) -> list[str]:
    """Take the first of these that attempts the task: closed blocks, all blocks, unfenced code, and inline code."""

    def is_code(code: str) -> bool:  # not only valid, as "Sure" is
        return bool(re.search(r"[(=]|\b(return|import)\b", code)) and is_valid(_join(starter, code))

    def is_attempt(code: str) -> bool:
        is_body = starter and _RETURN.search(code) and not _restates(starter, code) and not _DEFINITION.match(code)
        return bool(all(_does_io(code)) if tested is None else is_body or tested & _defined(code))

    blocks = code_blocks(text, _TAGS, is_code)
    every, closed = [block.code for block in blocks], [block.code for block in blocks if block.is_closed]
    if every and tested and _defined(every[-1]).isdisjoint([*_defined(*closed), *_DEFINITION.findall(starter)]):
        closed = every  # an open block that replaces nothing can only add to the others
    for codes in (closed, every, [re.sub(r"(?m)^(?:>(?: |$))+", "", text)]):  # unfenced code may stand in a quote
        if any(map(is_attempt, parts := _without_prose(starter, codes))):
            return parts
    return spans if any(map(is_attempt, spans := inline_code(text))) else _without_prose(starter, every or [text])


def _without_prose(starter: str, blocks: list[str]) -> list[str]:
    pure = {block for block in blocks if is_valid(unindent(block)) or is_valid(_join(starter, block))}
    return [part for block in blocks for part in ([block] if block in pure else bare_blocks(block))]


def _defined(*blocks: str) -> set[str]:
    """Name the functions and classes that the blocks define. A signature with no body defines nothing."""
    return {name for block in blocks for name in _DEFINITION.findall(_STUB.sub("", unindent(block)))}


def _choose(blocks: list[str], starter: str, tested: frozenset[str] | None) -> str:
    """Take the blocks that define what the tests use, or a script's main block, with the blocks that those need."""
    valid = filter(is_valid, map(unindent, blocks))
    whole = [block for block in valid if _DEFINITION.search(block) or not all(map(is_stray, parse(block).body))]
    if starter and not any(_restates(starter, block) for block in whole):
        bodies = sorted(blocks, key=lambda block: not _RETURN.search(block) or is_valid(unindent(block)))[:5]
        if not (function := next(filter(is_valid, (_without_run_on(starter, body) for body in bodies)), "")):
            return blocks[0]
        whole = [function, *whole]
    names = list(map(global_names, whole))
    if tested is None:
        scripts = {index: _with_needs(whole, names, [index]) for index in range(len(whole))[-_MOST_BLOCKS:]}
        ranked = sorted(scripts, key=lambda index: (_does_io(scripts[index]), _does_io(whole[index])))
        chosen = [index for index in ranked[-1:] if any(_does_io(scripts[index]))]
    else:
        chosen = [index for index, block in enumerate(whole) if tested & _defined(block)]
    if not chosen:
        broken = (block for block in blocks if not is_valid(unindent(block)) and _defined(block))
        return next(broken, "\n".join(whole) or blocks[0])
    draft = _with_needs(whole, names, chosen)
    source = reduce(partial(_corrected, tested), whole[chosen[-1] + 1 :][-_MOST_BLOCKS:], draft)
    if source == draft or not is_valid(source):
        return draft
    return _with_needs([*whole, source], [*names, global_names(source)], [len(whole)])  # a correction has needs too


def _corrected(tested: frozenset[str] | None, source: str, later: str) -> str:
    """If a later block defines a helper or a constant again, copy it in right after the earlier definition."""
    names, lines = _defined(later).union(_CONSTANT.findall(later)), source.split("\n")
    if tested is not None and _defined(later):
        later = without_demos(later, tested | names)
    elif not names or not all(isinstance(node, _DECLARATIONS) for node in parse(later).body):
        return source  # it explains or tries the code
    for node in reversed(parse(source).body if is_valid(source) else []):
        if names.intersection(_DEFINITION.findall(line := lines[node.lineno - 1]) or _CONSTANT.findall(line)):
            return "\n".join([*lines[: node.end_lineno], later, *lines[node.end_lineno :]])
    return source


def _does_io(script: str) -> tuple[bool, bool, bool]:
    """Say whether a script runs something at its top level, reads input and writes output, as a whole one does."""
    reads, writes = (bool(re.search(rf"\b({words})\b", script)) for words in (r"input|stdin|open\(0", "print|write"))
    if not (reads or writes) or re.search(r"stdin *= *(io\.)?StringIO", script):  # that one tries another script out
        return False, False, False
    return bool(re.search(r"^(?!def |class |import |from )\w", script, re.MULTILINE)), reads, writes


def _with_needs(blocks: list[str], names: list[Names], chosen: list[int]) -> str:
    earlier = range(chosen[-1] + 1)  # a name comes from the last of these that binds it, or else from a later block
    home = {name: index for index in (*range(len(blocks)), *earlier) for name in names[index].bound}
    needs = {index: {home[name] for name in free if name in home} for index, (_, free) in enumerate(names)}
    starred = {index for index in earlier if re.search(r"^from \S+ import \*", blocks[index], re.MULTILINE)}
    return "\n".join(blocks[index] for index in sorted(reached(chosen, needs) | starred))


def _restates(starter: str, code: str) -> bool:
    return bool(set(_DEFINITION.findall(starter)[-1:]) & set(_DEFINITION.findall(code)))


def _join(starter: str, code: str) -> str:
    """A reply that restates the function still gets the starter's imports and helpers."""
    if not starter or code.lstrip().startswith(starter.strip()):
        return code
    if _restates(starter, code) and is_valid(code):
        closed = starter if is_valid(starter) else starter + "pass"
        return "\n".join([*_FUTURE.findall(code), closed, _FUTURE.sub("", code)])
    head = starter.rstrip(" ")
    indent = starter[len(head) :] or "    "
    if code.lstrip("\n")[:1].isspace():
        attempts = [head + code, starter + code]
    else:  # the body, with its first line or all its lines flush left
        attempts = [head + indent + code.lstrip("\n"), head + textwrap.indent(code, indent)]
    is_body = _RETURN.search(code) or code[:1].isspace()
    return next((attempt for attempt in attempts if is_body and is_valid(attempt)), starter + code)


def _without_run_on(starter: str, code: str, has_function: bool = True) -> str:
    """Joined to the starter, less the self-test or the starter's next definition that the length limit cut short."""
    source = _join(starter, code)
    if not (starter or has_function) or is_valid(source):
        return source
    tops = [top.start() for top in re.finditer(r"(?<=\n)\S", code)][:-4:-1]
    tops = [top for top in tops if starter or (_SELF_TEST.match(code, top) and _DEFINITION.search(code, 0, top))]
    ends = (end for end in tops if not _restates(starter, code[end:]) and code[:end].strip())
    return next(filter(is_valid, (_join(starter, code[:end]) for end in ends)), source)

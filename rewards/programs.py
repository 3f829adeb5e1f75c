"""From a reply to the program that it stands for. Nothing is run, and code that is valid is never rewritten."""

import ast
import keyword
import re
import textwrap
import threading
import warnings
from functools import lru_cache
from itertools import pairwise

from anchordlm.rewards import languages
from anchordlm.rewards.fences import code_blocks, unindent, without_thinking

from anchordlm import Task

MAX_CHARACTERS = 200_000
_TAGS = ("py", "python", "python3", "py3")
_DEFINITION = re.compile(r"^(?:async +def|def|class) +(\w+)", re.MULTILINE)
_CODE_START = re.compile(r"^(?:(?:async +)?def \w+ *\(|class \w+.*:|import \w|from [\w.]+ import |@\w)", re.MULTILINE)
_SENTENCE = re.compile(r"[*_`]*([A-Za-z]+)[,:*_`]* +[`*]*[A-Za-z][^ ]* |[A-Z*][A-Za-z* ]+[:!.]\**\s*$")
_FUTURE = re.compile(r"^from __future__ import [\w, ]+$", re.MULTILINE)
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_compiling = threading.Lock()  # warning filters are shared by all threads


def program(task: Task, text: str) -> str:
    """The filled hole, or the reply's code joined to the task's starter. For a task that isn't code, the text."""
    if task.hole is not None:
        return task.hole.prefix + text + task.hole.suffix
    if not task.is_code or len(text) > MAX_CHARACTERS:
        return text
    if not task.is_python:
        return languages.program(task, text)
    return _python(text, task.starter, is_script=bool(task.cases and not task.cases.function))


def is_valid(source: str) -> bool:
    """Python's own compiler decides, since tree-sitter accepts some broken code. There must be a statement."""
    return syntax_error(source) is None


@lru_cache(maxsize=4096)
def syntax_error(source: str) -> SyntaxError | None:
    if len(source) > MAX_CHARACTERS:
        return SyntaxError(f"over {MAX_CHARACTERS:,} characters")
    if not any(line.strip()[:1] not in ("", "#") for line in source.splitlines()):
        return SyntaxError("there is no code")
    try:
        with _compiling, warnings.catch_warnings(action="ignore"):
            compile(source, "<answer>", "exec", dont_inherit=True)
    except SyntaxError as error:
        return error.with_traceback(None)
    except (ValueError, RecursionError, MemoryError) as error:
        return SyntaxError(repr(error))
    return None


def parse(source: str) -> ast.Module:
    with _compiling, warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


@lru_cache(maxsize=4096)
def _python(text: str, starter: str, is_script: bool) -> str:
    source = _join(starter, text)
    if not is_valid(source):
        text = without_thinking(text).replace("\r\n", "\n")
        blocks = code_blocks(text, _TAGS, lambda code: _is_code(starter, code))
        code = _choose(blocks, starter, is_script) if blocks else text
        attempts = (_cut_prose(starter, each) for each in (code, _from_first_code(code)))
        source = next((attempt for attempt in attempts if is_valid(attempt)), _join(starter, code))
    return source if is_script else _without_demos(source)


def _is_code(starter: str, text: str) -> bool:
    """Not only valid, as "Sure" is."""
    return bool(re.search(r"[(=]|\b(return|import)\b", text)) and is_valid(_join(starter, text))


def _choose(blocks: list[str], starter: str, is_script: bool) -> str:
    """For a script the last block. For functions every block up to the last definition: later ones show it in use."""
    whole = [unindent(block) for block in blocks if is_valid(unindent(block))]
    if is_script:
        return next((block for block in reversed(whole) if re.search(r"print|write", block)), blocks[-1])
    defining = [index for index, block in enumerate(whole) if _DEFINITION.search(block)]
    if starter and not any(_restates(starter, whole[index]) for index in defining):
        return next((block for block in blocks if is_valid(_join(starter, block))), blocks[0])
    if not defining:
        broken = [block for block in blocks if _DEFINITION.search(unindent(block))]
        return broken[0] if broken else "\n".join(whole) or blocks[0]
    defined = {name for index in defining for name in _DEFINITION.findall(whole[index])}
    used = "\n".join(whole[index] for index in defining)
    return "\n".join(
        block
        for index, block in enumerate(whole)
        if index in defining or not _is_demo(block, defined, used if index > defining[-1] else None)
    )


def _is_demo(block: str, defined: set[str], code_before: str | None) -> bool:
    """A block with no definition. After the code it is kept only if it binds a name that the code uses."""
    if any(re.search(rf"\b{name}\(", block) for name in defined):
        return True
    if code_before is None:
        return False
    bound = re.findall(r"^(\w+) *=|^import (\w+)|^from .* import (\w+)", block, re.MULTILINE)
    return not any(re.search(rf"\b{name}\b", code_before) for name in set(map("".join, bound)) - defined)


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
    as_given = starter + code
    if code.lstrip("\n")[:1].isspace():
        attempts = [head + code, as_given]
    else:  # the body, with its first line or all its lines flush left
        attempts = [head + indent + code.lstrip("\n"), head + textwrap.indent(code, indent)]
    is_body = bool(re.search(r"\b(return|yield)\b", code)) or code[:1].isspace()
    return next((attempt for attempt in attempts if is_body and is_valid(attempt)), as_given)


def _from_first_code(text: str) -> str:
    start = _CODE_START.search(text)
    return text[start.start() :] if start and _is_prose(text.lstrip().partition("\n")[0]) else text


def _cut_prose(starter: str, code: str) -> str:
    """Drop what follows the code: sentences, or the unfinished next definition that a continuation runs on into."""
    source = _join(starter, code)
    if is_valid(source):
        return source
    tops = list(re.finditer(r"(?<=\n)\S.*", code))
    prose = [top.start() for top in tops if _is_prose(top[0])][:3]
    run_on = [top.start() for top in tops if starter and not _restates(starter, code[top.start() :])][-3:]
    attempts = (_join(starter, code[:end]) for end in (*prose, *reversed(run_on)) if code[:end].strip())
    return next(filter(is_valid, attempts), source)


def _is_prose(line: str) -> bool:
    sentence = _SENTENCE.match(line[:200])
    return bool(sentence) and not keyword.iskeyword(sentence[1] or "") and not is_valid(line)  # type: ignore[index]


def _without_demos(source: str) -> str:
    """Drop the prints and asserts that try out the program's functions, after the last of them is defined."""
    if not re.search(r"^(print|assert)\b", source, re.MULTILINE) or not is_valid(source):
        return source
    body, lines = parse(source).body, re.split(r"\r\n|\r|\n", source)
    defined = {node.name for node in body if isinstance(node, _DEFINITIONS)}
    for before, node in reversed(list(pairwise(body))):
        if isinstance(node, _DEFINITIONS):
            break
        names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        alone = node.lineno > (before.end_lineno or 0)
        if alone and re.match(r"(print|assert)\b", lines[node.lineno - 1]) and names & defined:
            del lines[node.lineno - 1 : node.end_lineno]
    return "\n".join(lines)

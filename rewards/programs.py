"""From a reply to the program that it stands for. Nothing is run."""

import ast
import re
import textwrap
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice

from anchordlm import Task
from anchordlm.core.task import TEXT
from anchordlm.rewards import languages
from anchordlm.rewards.fences import after_talk, code_blocks, is_talk, unindent, without_thinking
from anchordlm.rewards.parsing import MAX_CHARACTERS, global_names, is_valid, parse

_TAGS = ("py", "python", "python3", "py3")
_DEFINITION = re.compile(r"^(?:async +def|def|class) +(\w+)", re.MULTILINE)
_CODE_START = re.compile(r"^(?:(?:async +)?def \w+ *\(|class \w+.*:|import \w|from [\w.]+ import |@\w)", re.MULTILINE)
_FUTURE = re.compile(r"^from __future__ import [\w, ]+$", re.MULTILINE)
_STRAY = r"\[?[A-Z][A-Za-z]+\]?(?:: *\w+)? *$"  # "Done" is valid Python, but it is talk
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def program(task: Task, text: str) -> str:
    """The filled hole, or the reply's code joined to the task's starter. For a task that isn't code, the text."""
    if task.hole is not None and task.language != TEXT:
        return task.hole.prefix + text + task.hole.suffix
    if not task.is_code or len(text) > MAX_CHARACTERS:
        return text
    if not task.is_python:
        return languages.program(task, text)
    is_script = bool(task.cases and not task.cases.function)
    source = _join(task.starter, text)
    if not is_valid(source):
        asked = (*task.tests, task.harness, task.setup, task.cases.function if task.cases else "")
        source = _extract(text, task.starter, None if is_script else asked)
    return source if is_script else _without_demos(source)


@lru_cache(maxsize=4096)
def _extract(text: str, starter: str, tests: tuple[str, ...] | None) -> str:
    text = without_thinking(text).replace("\r\n", "\n")
    blocks = code_blocks(text, _TAGS, lambda code: _is_code(starter, code))
    code = _choose(blocks, starter, tests) if blocks else text
    attempts = [after_talk(code, _is_talk)]
    if attempts[0] != code and (start := _CODE_START.search(code)):
        attempts.append(code[start.start() :])
    return next(filter(is_valid, (_cut_tail(starter, attempt) for attempt in attempts)), _join(starter, code))


def _is_code(starter: str, text: str) -> bool:
    """Not only valid, as "Sure" is."""
    return bool(re.search(r"[(=]|\b(return|import)\b", text)) and is_valid(_join(starter, text))


def _choose(blocks: list[str], starter: str, tests: tuple[str, ...] | None) -> str:
    """The blocks that define what the tests use, or a script's main block, with the blocks that those need."""
    whole = [block for block in map(unindent, blocks) if is_valid(block)]
    if starter and not any(_restates(starter, block) for block in whole):
        return next((block for block in blocks[:5] if is_valid(_join(starter, block))), blocks[0])
    if tests is None:
        patterns = (r"\b(input|stdin|open\(0)\b", r"\b(print|write)\b")
        chosen = [
            index for pattern in patterns for index in reversed(range(len(whole))) if re.search(pattern, whole[index])
        ][:1]
    else:
        words = set(re.findall(r"\w+", " ".join(tests)))
        chosen = [index for index, block in enumerate(whole) if words.intersection(_DEFINITION.findall(block))]
    if not chosen:
        broken = (block for block in blocks if not is_valid(unindent(block)) and _DEFINITION.search(unindent(block)))
        return next(broken, "\n".join(whole) or blocks[0])
    return "\n".join(whole[index] for index in sorted(_with_needs(whole, chosen)))


def _with_needs(blocks: list[str], chosen: list[int]) -> Iterable[int]:
    names = [global_names(block) for block in blocks]
    home = {name: index for index in (*range(len(blocks)), *chosen) for name in names[index].bound}
    kept = {
        *chosen,
        *(index for index in range(chosen[-1]) if re.search(r"^from \S+ import \*", blocks[index], re.MULTILINE)),
    }
    pending = list(chosen)
    while pending:
        needed = {home[name] for name in names[pending.pop()].free if name in home} - kept
        kept |= needed
        pending += needed
    return kept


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


def _cut_tail(starter: str, code: str) -> str:
    """Drop what follows the code: sentences, or the unfinished next definition that a continuation runs on into."""
    source = _join(starter, code)
    if is_valid(source):
        return source
    tops = list(re.finditer(r"(?<=\n)\S.*", code))
    talk = islice((top.start() for top in tops if _is_talk(top[0])), 3)
    run_on = [top.start() for top in tops[:-4:-1] if starter and not _restates(starter, code[top.start() :])]
    attempts = (_join(starter, code[:end]) for end in (*talk, *run_on) if re.search(r"^ *\w", code[:end], re.MULTILINE))
    return next(filter(is_valid, attempts), source)


def _is_talk(line: str) -> bool:
    return is_talk(line) and (line.startswith("#") or bool(re.match(_STRAY, line)) or not is_valid(line))


@lru_cache(maxsize=4096)
def _without_demos(source: str) -> str:
    """After the last definition, drop the prints and asserts that try the program out, and stray words."""
    dropped = re.compile(rf"^(?:(?P<demo>print|assert)\b|{_STRAY})", re.MULTILINE)
    if not dropped.search(source) or not is_valid(source):
        return source
    body, lines = parse(source).body, re.split(r"\r\n|\r|\n", source)
    defined = {node.name for node in body if isinstance(node, _DEFINITIONS)}
    last = max((index for index, node in enumerate(body) if isinstance(node, _DEFINITIONS)), default=len(body))
    for before, node in zip(body[last:], body[last + 1 :], strict=False):
        names = {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}
        match = dropped.match(lines[node.lineno - 1]) if node.lineno > (before.end_lineno or 0) else None
        if match and (names & defined or not match["demo"]):
            end = node.end_lineno or node.lineno
            lines[node.lineno - 1 : end] = [""] * (end - node.lineno + 1)
        elif isinstance(node, ast.Assign) and names & defined:
            defined |= names
    return "\n".join(lines)

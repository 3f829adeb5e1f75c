"""From a reply to the program that it stands for. Nothing is run."""

import re
import textwrap
from functools import lru_cache

from anchordlm import Task
from anchordlm.core.task import TEXT
from anchordlm.rewards import languages
from anchordlm.rewards.demos import is_stray, without_demos
from anchordlm.rewards.fences import code_blocks, unindent, without_end_tokens, without_thinking
from anchordlm.rewards.parsing import MAX_CHARACTERS, Names, global_names, is_valid, parse
from anchordlm.rewards.prose import bare_blocks
from anchordlm.rewards.pytest_files import tested_names

_TAGS = ("py", "python", "python3", "py3")
_DEFINITION = re.compile(r"^(?:async +def|def|class) +(\w+)", re.MULTILINE)
_FUTURE = re.compile(r"^from __future__ import [\w, ]+$", re.MULTILINE)
_STUB = re.compile(r"def [^\n]*:\s+(?:\.\.\.|pass)")
_SELF_TEST = re.compile(r"print\(|assert |if __name__|def (?:test|main)|class Test")
_MOST_BLOCKS = 20  # that are tried as a script, counted from the end


def program(task: Task, text: str) -> str:
    """The filled hole, or the reply's code joined to the task's starter. For a task that isn't code, the text."""
    return _program(task, text, keeps_demos=False)


def program_with_demos(task: Task, text: str) -> str:
    return _program(task, text, keeps_demos=True)


def _program(task: Task, text: str, keeps_demos: bool) -> str:
    text = task.until_stop(text)
    if task.project:
        return task.project.filled(without_end_tokens(text))
    if task.hole is not None and task.language != TEXT:
        return task.hole.prefix + without_end_tokens(text) + task.hole.suffix
    if not task.is_code or len(text) > MAX_CHARACTERS:
        return without_end_tokens(text)
    if not task.is_python:
        return languages.program(task, without_end_tokens(text))
    is_script = bool(task.cases and not task.cases.function)
    asked = (*task.tests, task.harness, task.setup, task.cases.function if task.cases else "")
    return _python(text, task.starter, None if is_script else tested_names(asked))[keeps_demos]


@lru_cache(maxsize=4096)
def _python(text: str, starter: str, tested: frozenset[str] | None) -> tuple[str, str]:
    """Without its demos, and with them."""
    source = _join(starter, text)
    if not is_valid(source):
        text = without_thinking(without_end_tokens(text)).replace("\r\n", "\n")
        fenced = code_blocks(text, _TAGS, lambda code: _is_code(starter, code))
        blocks = [part for block in fenced or [text] for part in _parts(starter, block)]
        source = _without_run_on(starter, _choose(blocks, starter, tested) if blocks else text, tested is not None)
    return without_demos(source, tested) if is_valid(source) else source, source


def _parts(starter: str, block: str) -> list[str]:
    return [block] if is_valid(unindent(block)) or is_valid(_join(starter, block)) else bare_blocks(block)


def _is_code(starter: str, text: str) -> bool:
    """Not only valid, as "Sure" is."""
    return bool(re.search(r"[(=]|\b(return|import)\b", text)) and is_valid(_join(starter, text))


def _choose(blocks: list[str], starter: str, tested: frozenset[str] | None) -> str:
    """The blocks that define what the tests use, or a script's main block, with the blocks that those need."""
    whole = [block for block in map(unindent, blocks) if is_valid(block) and not all(map(is_stray, parse(block).body))]
    if starter and not any(_restates(starter, block) for block in whole):
        return next((block for block in blocks[:5] if is_valid(_without_run_on(starter, block))), blocks[0])
    names = list(map(global_names, whole))
    if tested is None:
        scripts = {index: _with_needs(whole, names, [index]) for index in range(len(whole))[: -_MOST_BLOCKS - 1 : -1]}
        best = max(scripts, key=lambda index: (_does_io(scripts[index]), _does_io(whole[index])), default=0)
        chosen = scripts[best] if scripts and _does_io(scripts[best]) else ""
    else:
        defining = [index for index, block in enumerate(whole) if tested.intersection(_DEFINITION.findall(block))]
        defining = [index for index in defining if not _STUB.fullmatch(whole[index].strip())] or defining
        chosen = _with_needs(whole, names, defining) if defining else ""
    broken = (block for block in blocks if not is_valid(unindent(block)) and _DEFINITION.search(unindent(block)))
    return chosen or next(broken, "\n".join(whole) or blocks[0])


def _does_io(script: str) -> int:
    """A whole script runs something at its top level, and both reads and writes. A part of one counts for less."""
    if re.search(r"stdin *= *(io\.)?StringIO", script):  # it tries another script out
        return 0
    reads, writes = (
        bool(re.search(pattern, script)) for pattern in (r"\b(input|stdin|open\(0)\b", r"\b(print|write)\b")
    )
    return (2 * reads + writes) * (1 + 3 * bool(re.search(r"^(?!def |class |import |from )\w", script, re.MULTILINE)))


def _with_needs(blocks: list[str], names: list[Names], chosen: list[int]) -> str:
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
    return "\n".join(blocks[index] for index in sorted(kept))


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


def _without_run_on(starter: str, code: str, has_function: bool = True) -> str:
    """Joined to the starter, less the self-test or the starter's next definition that the length limit cut short."""
    source = _join(starter, code)
    if not (starter or has_function) or is_valid(source):
        return source
    tops = [top.start() for top in re.finditer(r"(?<=\n)\S", code)][:-4:-1]
    tops = [top for top in tops if starter or (_SELF_TEST.match(code, top) and _DEFINITION.search(code, 0, top))]
    ends = (end for end in tops if not _restates(starter, code[end:]) and code[:end].strip())
    return next(filter(is_valid, (_join(starter, code[:end]) for end in ends)), source)

"""Find the program in a reply, in JavaScript, C++, Java, Go or Rust."""

import re
import threading
from functools import cache
from itertools import dropwhile

from anchordlm.core.task import Task
from anchordlm.rewards.languages.toolchains import Cpp, Go, Java, JavaScript, Language, Rust, Toolchain
from anchordlm.rewards.replies import code_blocks, inline_code, reads_as_prose, unindent, without_thinking
from anchordlm.rewards.sandbox.protocol import Commands

_LANGUAGES: dict[str, Language] = {"cpp": Cpp(), "go": Go(), "java": Java(), "javascript": JavaScript(), "rust": Rust()}
_toolchain_lock = threading.Lock()


def toolchain(language: str) -> Toolchain:
    """Return a language's toolchain, or raise an `InputError` that names what is missing."""
    with _toolchain_lock:
        return _toolchain(language)


@cache
def _toolchain(language: str) -> Toolchain:
    return _LANGUAGES[language].find_toolchain()


def commands(task: Task, source: str) -> Commands:
    """Return the files and the commands that test a program."""
    return _LANGUAGES[task.language].commands(task, source, toolchain(task.language))


def program(task: Task, text: str) -> str:
    """Return the reply's code, after as much of the starter as it doesn't restate."""
    language, starter = _LANGUAGES[task.language], task.starter
    plain = language.blanked
    given = list(language.DEFINITION.finditer(plain(starter)))
    entry = given[-1]["name"] if given else ""
    blocks = _find_blocks(language, without_thinking(text).replace("\r\n", "\n"), entry)
    whole = [re.sub(r"^(?:export (?:default )?|#!\[.*\])", "", unindent(block), flags=re.MULTILINE) for block in blocks]
    if any(entry in _definitions(language, block) for block in whole):
        code = _with_helpers(language, whole, entry)
        has_helpers = _definitions(language, code).keys() >= {match["name"] for match in given}
        source = language.join_restated(starter[: given[0 if has_helpers else -1].start()], code)
    else:
        source = starter + blocks[0]
    source = _with_starter_helpers(language, task, source, entry)
    body = next((match.end() for match in language.DEFINITION.finditer(plain(source)) if match["name"] == entry), 0)
    return _with_clean_end(source, plain(source), body, plain(starter).count("{") - plain(starter).count("}"))


def _find_blocks(language: Language, text: str, entry: str) -> list[str]:
    """Take the fenced blocks, or else the code after any prose. An open block can't replace a closed one's function."""
    blocks = code_blocks(text, language.TAGS, lambda code: code.rstrip().endswith(("}", ";")))
    closed = [block.code for block in blocks if block.is_closed]
    defined = {name for code in closed for name in _definitions(language, unindent(code))}
    if entry in defined and not defined.isdisjoint(_definitions(language, unindent(blocks[-1].code))):
        return closed
    rest = "\n".join(dropwhile(lambda line: not line.strip() or reads_as_prose(line), text.split("\n")))
    if blocks or entry in _definitions(language, rest):
        return [block.code for block in blocks] or [rest]
    return [code for code in inline_code(text) if entry in _definitions(language, code)] or [rest]


def _with_helpers(language: Language, blocks: list[str], entry: str) -> str:
    """Take the last block that defines `entry`, with the latest definition of each helper that it calls."""
    defined = [_definitions(language, block) for block in blocks]
    main = max(index for index, names in enumerate(defined) if entry in names)
    source_block = {
        name: index for index, names in enumerate(defined) if index >= main or entry not in names for name in names
    }
    code = blocks[main]
    for name, span in sorted(defined[main].items(), key=lambda item: -item[1].start):
        if (later := source_block[name]) > main:
            code = code[: span.start] + blocks[later][defined[later][name]] + code[span.stop :]
    called = set(re.findall(r"\w+", language.blanked(code))) - defined[main].keys()
    needed = {source_block[name] for name in called if name in source_block}
    return "".join(blocks[index] for index in sorted(needed)) + code


def _with_starter_helpers(language: Language, task: Task, source: str, entry: str) -> str:
    """Put back each of the starter's helpers that the tests call, so that an answer can't pass by changing it."""
    changeable = {entry, *_definitions(language, task.reference or task.starter)}
    called = set(re.findall(r"\w+", " ".join((task.harness, *task.tests)))) - changeable
    for name, span in _definitions(language, task.starter).items():
        helper = task.starter[span]
        if name in called and helper.endswith("}") and (restated := _definitions(language, source).get(name)):
            source = source[: restated.start] + helper + source[restated.stop :]
    return source


def _definitions(language: Language, code: str) -> dict[str, slice]:
    """Find where each function stands in the code: up to its closing brace, or its line's end if it has no braces."""
    plain = language.blanked(code)
    closing, opened = {}, []
    for brace in re.finditer(r"[{}]", plain):
        if brace[0] == "{":
            opened.append(brace.start())
        elif opened:
            closing[opened.pop()] = brace.end()
    spans = {}
    for match in language.DEFINITION.finditer(plain):
        end = match.end() - 1 + len(re.split(r"[{\n]", plain[match.end() - 1 : match.end() + 500])[0])
        spans[match["name"]] = slice(match.start(), closing.get(end, end))
    return spans


def _with_clean_end(source: str, plain: str, body: int, opened: int) -> str:
    """Cut prose or an unfinished definition from the end, or supply the braces that a stop string took.

    `plain` is the source with its comments and strings blanked. The function that was asked for starts at `body`, and
    the starter leaves `opened` braces open.
    """
    depth, end = 0, 0
    for brace in re.finditer(r"[{}]", plain):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            end = brace.end()
    if end > body and (depth > 0 or any(map(reads_as_prose, plain[end:].split("\n")))):
        return source[:end] + "\n"
    return source + "\n}" * depth if 0 < depth <= opened else source

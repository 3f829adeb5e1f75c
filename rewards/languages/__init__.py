"""JavaScript, C++, Java, Go and Rust. Each module says how to find definitions and tools, and how to build a test.

Here an answer shares a process with its tests. It passes only if their last line prints a secret, and its results
are made plain before they are compared.
"""

import re
import threading
from functools import cache, partial
from types import ModuleType

from anchordlm import Task
from anchordlm.rewards.fences import after_talk, code_blocks, is_talk, unindent, without_thinking
from anchordlm.rewards.languages import cpp, go, java, javascript, rust
from anchordlm.rewards.languages.common import Toolchain, bare
from anchordlm.rewards.sandbox.jobs import Commands

_MODULES: dict[str, ModuleType] = {"cpp": cpp, "go": go, "java": java, "javascript": javascript, "rust": rust}
_searching = threading.Lock()


def toolchain(language: str) -> Toolchain:
    """Raises an InputError that names what is missing."""
    with _searching:
        return _toolchain(language)


@cache
def _toolchain(language: str) -> Toolchain:
    return _MODULES[language].toolchain()


def commands(task: Task, source: str) -> Commands:
    return _MODULES[task.language].commands(task, source, toolchain(task.language))


def program(task: Task, text: str) -> str:
    """The reply's code, after as much of the starter as it doesn't restate."""
    language, starter = _MODULES[task.language], task.starter
    plain = partial(bare, long_quotes=language is javascript)
    given = list(language.DEFINITION.finditer(plain(starter)))

    def defines(code: str) -> set[str]:
        return {match["name"] for match in language.DEFINITION.finditer(plain(code))}

    text = without_thinking(text).replace("\r\n", "\n")
    blocks = code_blocks(text, language.TAGS, lambda code: code.rstrip().endswith(("}", ";"))) or [after_talk(text)]
    whole = [re.sub(r"^(?:export (?:default )?|#!\[.*\])", "", unindent(block), flags=re.MULTILINE) for block in blocks]
    restating = [block for block in whole if given and given[-1]["name"] in defines(block)]
    if not restating:
        source = starter + blocks[0]
    else:
        code = restating[-1]
        needed = set(re.findall(r"\w+", plain(code))) - defines(code)
        code = "".join(block for block in whole if _helps(defines(block), needed, given[-1]["name"])) + code
        has_helpers = defines(code) >= {match["name"] for match in given}
        source = language.restate(starter[: given[0 if has_helpers else -1].start()], code)
    body = next(
        (
            match.end()
            for match in language.DEFINITION.finditer(plain(source))
            if given and match["name"] == given[-1]["name"]
        ),
        0,
    )
    return _closed(source, plain(source), body, plain(starter).count("{") - plain(starter).count("}"))


def _helps(defined: set[str], needed: set[str], entry: str) -> bool:
    return entry not in defined and bool(defined & needed)


def _closed(source: str, plain: str, body: int, opened: int) -> str:
    """Cut talk or an unfinished definition after the last whole one, or supply the braces that a stop string took.

    The function that was asked for starts at `body`, and the starter leaves `opened` braces open.
    """
    depth, end = 0, 0
    for brace in re.finditer(r"[{}]", plain):
        depth += 1 if brace[0] == "{" else -1
        end = end if depth else brace.end()
    if end > body and (depth > 0 or any(map(is_talk, plain[end:].split("\n")))):
        return source[:end] + "\n"
    return source + "\n}" * depth if 0 < depth <= opened else source

"""JavaScript, C++, Java, Go and Rust. Each module says how to find definitions and tools, and how to build a test.

Here an answer shares a process with its tests. It passes only if their last line prints a secret, and its results
are made plain before they are compared.
"""

import threading
from functools import cache
from types import ModuleType

from anchordlm.rewards.fences import code_blocks, without_thinking
from anchordlm.rewards.languages import cpp, go, java, javascript, rust
from anchordlm.rewards.languages.common import Toolchain, bare
from anchordlm.rewards.sandbox.jobs import Commands

from anchordlm import Task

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
    given = list(language.DEFINITION.finditer(bare(starter)))

    def defines(code: str) -> set[str]:
        return {match["name"] for match in language.DEFINITION.finditer(bare(code))}

    text = without_thinking(text).replace("\r\n", "\n")
    blocks = code_blocks(text, language.TAGS, lambda code: code.rstrip().endswith(("}", ";"))) or [text]
    restating = [block for block in blocks if given and given[-1]["name"] in defines(block)]
    if not restating:
        source = starter + blocks[0]
    else:
        code, head = restating[-1], starter[: given[-1].start()]
        has_helpers = defines(code) >= {match["name"] for match in given}
        source = language.restate(starter[: given[0].start()] if has_helpers else head, code)
    unclosed = bare(source).count("{") - bare(source).count("}")
    # A stop string often takes the function's last brace with it.
    return source + "\n}" * unclosed if 0 < unclosed <= bare(starter).count("{") - bare(starter).count("}") else source

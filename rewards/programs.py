"""From denoised text to a program, and whether it is valid Python."""

import ast
import re
import textwrap
import warnings
from functools import lru_cache

from anchordlm import Task

MAX_CHARACTERS = 200_000
_FENCED = re.compile(r"^ *```([^\n`]*)\n(.*?)(?:^ *```[ \t\r]*$|\Z)", re.MULTILINE | re.DOTALL)


def program(task: Task, text: str) -> str:
    """The program that an answer stands for: the filled hole, the text itself, or its fenced Python blocks."""
    if task.hole is not None:
        return task.hole.prefix + text + task.hole.suffix
    if "```" not in text or is_valid(text):
        return text
    blocks = [body for tag, body in _FENCED.findall(text) if tag.strip().lower() in ("", "py", "python", "python3")]
    return "\n".join(map(textwrap.dedent, blocks)) or text


@lru_cache(maxsize=4096)
def is_valid(source: str) -> bool:
    """Python's own compiler decides, since tree-sitter accepts some broken code. Nothing is run."""
    if len(source) > MAX_CHARACTERS:
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(source, "<answer>", "exec", dont_inherit=True)
            return bool(ast.parse(source).body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return False

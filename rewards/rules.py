"""Whether an answer meets a constraint."""

import re

from anchordlm import Constraint, Task
from anchordlm.core.constraints import PYTHON_KINDS
from anchordlm.rewards import trees
from anchordlm.rewards.maths.extract_answer import formats, last_stated, searched
from anchordlm.rewards.parsing import is_valid


def meets(task: Task, constraint: Constraint, source: str) -> bool:
    """`source` is what `program` gives. An empty answer or invalid Python meets none, not even by avoiding."""
    must_parse = task.is_python and (task.is_graded or constraint.kind in PYTHON_KINDS)
    if not source.strip() or (must_parse and not is_valid(source)):
        return False
    if constraint.kind in PYTHON_KINDS:
        return trees.holds(constraint, source)
    if constraint.kind == "phrase":
        return has_phrase(source, constraint.value) == (constraint.rule == "use")
    if constraint.kind == "format":
        return (constraint.value in formats(source)) == (constraint.rule == "use")
    size, bound = count(constraint.kind, source), int(constraint.value)
    return size >= bound if constraint.rule == "min" else size <= bound


def has_phrase(text: str, phrase: str) -> bool:
    """As whole words, in any case and with any spacing."""
    phrase, text = (
        string.casefold().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'") for string in (phrase.strip(), text)
    )
    before, after = (
        edge if re.match(r"\w", end) else "" for edge, end in ((r"(?<!\w)", phrase[0]), (r"(?!\w)", phrase[-1]))
    )
    return bool(re.search(before + r"\s+".join(map(re.escape, phrase.split())) + after, text))


def count(kind: str, text: str) -> int:
    """A step is a line with something on it besides the final answer."""
    if kind == "characters":
        return len(text.strip())
    if kind == "words":
        return len(text.split())
    if kind == "steps" and (stated := last_stated(text)) and stated.format:
        text = searched(text)
        before = re.sub(
            r"(?i)\b(so|thus|therefore|hence|the|final|answer|is)\b", "", text[: stated.start].rpartition("\n")[2]
        )
        text = text[: text.rfind("\n", 0, stated.start) + 1] + before + text[stated.end :]
    return sum(bool(re.search(r"\w" if kind == "steps" else r"\S", line)) for line in text.split("\n"))

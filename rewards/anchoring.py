"""How much of an answer the anchors wrote themselves."""

import re
from collections.abc import Sequence

from anchordlm import Anchor, Task
from anchordlm.core.canvas import in_order
from anchordlm.rewards.maths.extract_answer import final_answer
from anchordlm.rewards.maths.parser import plain_latex, read_number, read_quantity


def anchor_share(anchors: Sequence[Anchor], text: str) -> float:
    """The share of the text's characters, white space aside, that anchors supplied. One past its end supplied none."""
    rest = whole = _squeeze(text)
    for anchor in anchors:
        rest = rest.replace(_squeeze(anchor.text), "", 1)
    return 1 - len(rest) / len(whole) if whole else 0.0


def holds_answer(task: Task, anchors: Sequence[Anchor], text: str, passed: bool) -> bool | None:
    """Whether the anchors contain the right final answer. None for code, which has none."""
    if task.is_code:
        return None
    answer = task.answer if task.answer is not None else final_answer(text) if passed else None
    if not answer or not anchors:
        return False
    gold, pieces = _value(answer), [anchor.text for anchor in in_order(anchors)]
    if (number := read_number(gold)) is None or not re.fullmatch(r"[-+\d.]+", gold) or task.verifier:
        return _squeeze(gold) in _squeeze(_value("".join(pieces)))
    numerals = re.findall(r"(?:(?<![\w)])-)?\d+(?:\.\d+)?", " ".join(map(_value, pieces)))
    return number in map(read_number, numerals)


def _value(text: str) -> str:
    latex = re.sub(r"(?<=\d),(?=\d{3}\b)", "", plain_latex(text))
    return read_quantity(latex)[0]


def _squeeze(text: str) -> str:
    return "".join(text.split())

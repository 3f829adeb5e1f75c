"""How much of an answer the anchors wrote themselves."""

import re
from collections.abc import Sequence

from anchordlm import Anchor, Task
from anchordlm.core.canvas import in_order
from anchordlm.rewards.maths.extract_answer import final_answer
from anchordlm.rewards.maths.quantities import Quantity, read_quantity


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
    gold, pieces = read_quantity(answer), [anchor.text for anchor in in_order(anchors)]
    if gold.number is None or gold.is_fraction or task.verifier:
        return _squeeze(gold.value) in _squeeze(read_quantity("".join(pieces)).value)
    numerals = re.findall(
        r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?", " ".join(read_quantity(piece).value for piece in pieces)
    )
    return any(Quantity(numeral).number == gold.number for numeral in numerals)


def _squeeze(text: str) -> str:
    return "".join(text.split())

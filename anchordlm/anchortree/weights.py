"""AnCoder's weight mu = omega * eta (Xue et al., 2026), for leaves and for any tokenizer's tokens."""

from collections.abc import Collection, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from anchordlm.anchortree.syntax import MARKDOWN, Leaf, leaves
from anchordlm.core.task import Task
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log

ANCHORS = ("keyword", "identifier")


def weight(leaf: Leaf, decay: float) -> float:
    """The paper asks only that eta never rises with depth, so this form is ours.

    It is 1 on a top-level statement's own words. Unlike an exponential it stays positive at any depth.
    """
    return max(1, leaf.depth - 1) ** -decay if leaf.is_anchor else 0.0


def token_weights(
    text: str, language: str, offsets: Sequence[tuple[int, int]], decay: float, kinds: Collection[str] = ANCHORS
) -> list[float]:
    """A token takes the greatest weight among its characters, so every piece of a name has the name's."""
    by_character = _character_weights(text, language, decay, tuple(kinds))
    return [float(by_character[start:end].max(initial=0)) for start, end in offsets]


@lru_cache(maxsize=1)  # a long document is asked about row by row
def _character_weights(text: str, language: str, decay: float, kinds: tuple[str, ...]) -> NDArray[np.float64]:
    weights = np.zeros(len(text))
    try:
        text_leaves = leaves(text, language)
    except InputError as error:  # one such document mustn't stop a long run
        log.warning("The text that starts %.40r gets no anchor weights. %s", text[:40], error)
        return weights
    for leaf in text_leaves:
        if leaf.kind in kinds:
            weights[leaf.start : leaf.end] = weight(leaf, decay)
    return weights


def in_context(task: Task, answer: str, offsets: Sequence[tuple[int, int]]) -> tuple[str, str, list[tuple[int, int]]]:
    """The code that an answer is part of, its language, and the offsets there. A line alone has the wrong depth."""
    before, after = (
        (task.hole.prefix, task.hole.suffix) if task.hole else (task.starter * (task.starter == task.prompt), "")
    )
    language = task.language if task.is_code else MARKDOWN
    return before + answer + after, language, [(start + len(before), end + len(before)) for start, end in offsets]

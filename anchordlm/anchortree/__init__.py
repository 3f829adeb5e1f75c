"""AnchorTree: weigh a text's tokens by their place in its syntax tree, as AnCoder does (Xue et al., 2026)."""

from collections.abc import Collection, Sequence
from functools import lru_cache

from pydantic import Field

from anchordlm.anchortree.syntax import ANCHOR_KINDS, MARKDOWN, Leaf, leaves
from anchordlm.core.task import Task
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log
from anchordlm.utils.validation import Settings

Offsets = Sequence[tuple[int, int]]  # the first character of each token, and the one after its last


class AnchorTree(Settings):
    """`decay` says how quickly a keyword's or an identifier's weight falls with its depth in the tree."""

    decay: float = Field(default=0.5, ge=0, le=4)


def weight(leaf: Leaf, decay: float) -> float:
    """Return the paper's mu = omega * eta for a leaf. It is 1 for a top-level statement's own words.

    The paper asks only that eta never rises with depth, so the power law is ours. Unlike an exponential, it doesn't
    round to zero at any depth.
    """
    return max(1, leaf.depth - 1) ** -decay if leaf.is_anchor else 0.0


def token_weights(
    text: str, language: str, offsets: Offsets, decay: float, kinds: Collection[str] = ANCHOR_KINDS
) -> list[float]:
    """Give each token the greatest weight among its characters, so that every piece of a name has the name's weight."""
    by_character = _character_weights(text, language, decay, tuple(kinds))
    return [max(by_character[start:end], default=0.0) for start, end in offsets]


@lru_cache(maxsize=1)  # a long document is cut into rows, and each row asks for the same weights
def _character_weights(text: str, language: str, decay: float, kinds: tuple[str, ...]) -> list[float]:
    weights = [0.0] * len(text)
    try:
        text_leaves = leaves(text, language)
    except InputError as error:  # one such document mustn't stop a long run
        log.warning("The text that starts %.40r gets no anchor weights. %s", text[:40], error)
        return weights
    for leaf in text_leaves:
        if leaf.kind in kinds:
            weights[leaf.start : leaf.end] = [float(weight(leaf, decay))] * (leaf.end - leaf.start)
    return weights


def in_context(task: Task, answer: str, offsets: Offsets) -> tuple[str, str, list[tuple[int, int]]]:
    """Return the whole code that an answer is part of, its language, and the answer's offsets in that code.

    Parsed by itself, the filling of a hole or the continuation of a prompt would have the wrong depth.
    """
    before = after = ""
    if task.hole:
        before, after = task.hole.prefix, task.hole.suffix
    elif task.starter == task.prompt:
        before = task.starter
    language = task.language if task.is_code else MARKDOWN
    return before + answer + after, language, [(start + len(before), end + len(before)) for start, end in offsets]

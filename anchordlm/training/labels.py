"""Anchor labels: how much each token of a text matters. A labeller is a plain function of a `Passage`."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Real
from typing import NamedTuple

import numpy as np

from anchordlm.anchortree.weights import ANCHORS, token_weights
from anchordlm.training.settings import Finetune
from anchordlm.utils.errors import InputError, suggest
from anchordlm.utils.plugins import find

BY_SYNTAX = {"anchortree": ANCHORS, "keywords": ("keyword",), "identifiers": ("identifier",)}


class Passage(NamedTuple):
    """Tokens to label, with all that surrounds them."""

    ids: Sequence[int]
    offsets: Sequence[tuple[int, int]]  # each token's characters in `text`
    text: str  # the whole document, or the answer within its program
    language: str  # markdown for prose, whose code is in fences
    row: Sequence[int]  # every token of the training row that they are in


Labeller = Callable[[Passage], Sequence[float]]


def find_labeller(settings: Finetune, decay: float) -> Labeller:
    name = settings.labels_in_use
    if name == "none":
        return unlabelled
    if name == "rare":
        return partial(rare, most=settings.rare_count)
    if name in BY_SYNTAX:
        return partial(by_syntax, decay=decay, kinds=BY_SYNTAX[name])
    if ":" not in name:
        known = suggest(name, [*BY_SYNTAX, "rare", "none"])
        raise InputError(f"Unknown finetune.labels '{name}'. {known} For your own, write file.py:function.")
    return partial(_checked, name, find("labeller", name))


def unlabelled(passage: Passage) -> list[float]:
    return [0.0] * len(passage.ids)


def rare(passage: Passage, most: int) -> list[float]:
    """As in ADLM's code: 1 on a token that its own row holds at most `most` times."""
    counts = Counter(passage.row)
    return [float(counts[token] <= most) for token in passage.ids]


def by_syntax(passage: Passage, decay: float, kinds: Sequence[str]) -> list[float]:
    return token_weights(passage.text, passage.language, passage.offsets, decay, kinds)


def _checked(name: str, labeller: Labeller, passage: Passage) -> list[float]:
    try:
        weights = list(labeller(passage))
    except Exception as error:
        raise InputError(f"The labeller {name} raised {error!r} on {passage.text!r:.80}.") from error
    valid = all(isinstance(weight, Real | np.bool_) and 0 <= float(weight) < math.inf for weight in weights)
    if not valid or len(weights) != len(passage.ids):
        raise InputError(
            f"The labeller {name} returned {weights!r:.80} for {len(passage.ids)} tokens. Return a finite weight of 0 "
            "or more for each of passage.ids."
        )
    return list(map(float, weights))

"""Spans of a right answer, at their true places."""

import random
from collections.abc import Sequence

from anchordlm.backbones.codec import Codec
from anchordlm.core.canvas import Anchor
from anchordlm.core.limits import AnchorLimits
from anchordlm.core.task import Task
from anchordlm.policy.format import is_barred

_TRIES = 20


def draw_spans(
    task: Task,
    answer: str,
    codec: Codec,
    length: int,
    limits: AnchorLimits,
    rng: random.Random,
    weights: Sequence[float] = (),
) -> list[Anchor]:
    """From one to `max_anchors` spans that don't overlap, each `max_tokens` long or as long as the answer allows.

    A span is used only if its text tokenizes back to the same tokens, which rules out half a character. With
    `weights`, one for each token, a span's chance is in proportion to their sum over it.
    """
    ids = codec.encode(answer)[:length]
    wanted = rng.randint(1, limits.max_anchors)
    size = min(limits.max_tokens, max(1, len(ids) // wanted))
    spans: list[Anchor] = []
    chances = [sum(weights[start : start + size]) for start in range(len(ids) - size + 1)] if weights else []
    for _ in range(_TRIES * wanted if ids else 0):
        start = rng.choices(range(len(chances)), chances)[0] if any(chances) else rng.randint(0, len(ids) - size)
        text = codec.continuation(ids[start : start + size])
        is_apart = all(abs(start - span.position) >= size for span in spans)
        is_whole = codec.encode(text) == ids[start : start + size]
        if is_apart and is_whole and not is_barred(task, [*spans, Anchor(text, start)], limits):
            spans.append(Anchor(text, start))
            if len(spans) == wanted:
                break
    return sorted(spans, key=lambda span: span.position)

"""What the control arms make of a policy's anchors."""

import random
from collections.abc import Sequence
from dataclasses import replace

from anchordlm.backbones.codec import Codec
from anchordlm.core.canvas import Anchor
from anchordlm.core.chat import with_line
from anchordlm.core.task import TEXT, Task


def move_at_random(anchors: Sequence[Anchor], codec: Codec, length: int, rng: random.Random) -> list[Anchor]:
    """Move each anchor to another place, drawn uniformly from those where it fits. It stays if there is none."""
    moved = list(anchors)
    for index, anchor in enumerate(anchors):
        for position in rng.sample(range(length), length):
            trial = [*moved[:index], Anchor(anchor.text, position), *moved[index + 1 :]]
            if position != codec.start(anchor, length) and codec.fits(trial, length):
                moved = trial
                break
    return moved


def donors(names: Sequence[str], rng: random.Random) -> dict[str, str]:
    """For each task, another. Each gives once, so the same anchors are used as a whole."""
    ring = rng.sample(names, len(names))
    return dict(zip(ring, [*ring[1:], ring[0]], strict=True))


def drawn_in(anchors: Sequence[Anchor], codec: Codec, length: int) -> list[Anchor]:
    """Another task's anchors, moved left together as far as a shorter hole needs."""
    excess = max((anchor.position + len(codec.encode(anchor.text)) - length for anchor in anchors), default=0)
    return [Anchor(old.text, old.position - excess) if 0 < excess <= old.position else old for old in anchors]


def with_hint(task: Task, anchors: Sequence[Anchor]) -> Task:
    """The spans follow the prompt. At a hole they go on a line at the top, which in a program is a comment."""
    if not anchors:
        return task
    spans = " ... ".join(anchor.text for anchor in anchors)
    if task.hole is None:
        return replace(task, prompt=with_line(task.statement, f"Include this text: {spans}"), constraints=())
    marker = {"python": "# ", TEXT: ""}.get(task.language, "// ")
    comment = f"{marker}The missing part includes: {' '.join(spans.split())}\n"
    return replace(task, hole=replace(task.hole, prefix=comment + task.hole.prefix))

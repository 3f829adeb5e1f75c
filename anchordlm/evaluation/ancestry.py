"""AnCoder's ancestry probe: how well a token is predicted, under heavy noise, as its ancestors are revealed.

The paper gives the set-up, and two choices are ours. The measure is the log-probability of the target's first token. An
ancestor is the first keyword or identifier among an enclosing node's own leaves, such as `return` or `def`.
"""

import random
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure

from anchordlm.anchortree import in_context, leaves
from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.codec import Codec
from anchordlm.core.canvas import Hole
from anchordlm.core.task import Task
from anchordlm.denoising.batch import Batch
from anchordlm.denoising.scheduler import in_batches
from anchordlm.evaluation.statistics import estimate_limits, interval
from anchordlm.utils.digests import derive_seed
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import bar

NOISES = (0.85, 0.95)
ORDERS = {"nearest": "ancestors, nearest first", "outermost": "ancestors, outermost first", "random": "random tokens"}
_LONG_TEXT = 40  # characters; longer comments and strings are docstrings, and are cut to this


class Target(NamedTuple):
    """A word of a program to predict, with the words of its ancestors in the syntax tree."""

    task_id: str
    ids: list[int]  # the whole program
    own: range  # its token positions; the first is predicted
    ancestors: list[range]  # nearest first


def find_targets(tasks: Sequence[Task], codec: Codec, count: int, depth: int, seed: int) -> list[Target]:
    """Draw keywords and identifiers that have at least `depth` ancestors, spread evenly over the tasks."""
    rng = random.Random(derive_seed(seed, "ancestry"))
    ranked = []
    for task in tasks:
        task_targets = list(_targets(task, codec, depth)) if task.reference and task.is_code else []
        drawn = rng.sample(task_targets, min(count, len(task_targets)))
        ranked += [(rank, rng.random(), target) for rank, target in enumerate(drawn)]
    if len(ranked) < 2:
        raise InputError(
            f"Fewer than two words of the references have {depth} ancestors. Lower --ancestors, or use code."
        )
    return [target for *_, target in sorted(ranked, key=lambda each: each[:2])[:count]]


def _targets(task: Task, codec: Codec, depth: int) -> Iterator[Target]:
    text, language, _ = in_context(task, task.reference or "", [])
    for leaf in reversed(leaves(text, language)):
        if leaf.kind == "text" and leaf.end - leaf.start > _LONG_TEXT and not text.startswith("/*", leaf.start):
            text = text[: leaf.start] + text[leaf.start : leaf.start + _LONG_TEXT].rstrip("\\") + text[leaf.end :]
    ids, offsets = codec.encode_with_offsets(text)
    if codec.canvas(Hole("", ""), 1).size - 1 + len(ids) > codec.context:
        return
    starts, ends = [start for start, _ in offsets], [end for _, end in offsets]

    def tokens(start: int, end: int) -> range:
        return range(bisect_right(ends, start), bisect_left(starts, end))

    for leaf in leaves(text, language):
        chain = [tokens(*head) for head in leaf.ancestors()] if leaf.is_anchor else None
        if chain is not None and len(chain) >= depth:
            leaf_tokens = tokens(leaf.start, leaf.end)
            positions = [position for span in (leaf_tokens, *chain) for position in span]
            if leaf_tokens and len(set(positions)) == len(positions):  # no token is shared by two of the words
                yield Target(task.task_id, ids, leaf_tokens, chain)


def revealed(target: Target, noise: float, depth: int, seed: int) -> dict[tuple[str, int], frozenset[int]]:
    """Return the unmasked positions for each order and number of ancestors. All start from one draw of the noise.

    The random order reveals as many tokens as the nearest ancestors have, and none of the ancestors' own.
    """
    rng = random.Random(derive_seed(seed, target.task_id, target.own.start, noise))
    family = {position for span in (target.own, *target.ancestors) for position in span}
    others = [position for position in range(len(target.ids)) if position not in family]
    visible = frozenset(position for position in others if rng.random() >= noise)
    spare = [position for position in rng.sample(others, len(others)) if position not in visible]
    shown = {}
    for count in range(depth + 1):
        nearest = [position for span in target.ancestors[:count] for position in span]
        outermost = [position for span in target.ancestors[::-1][:count] for position in span]
        for order, positions in zip(ORDERS, (nearest, outermost, spare[: len(nearest)]), strict=True):
            shown[order, count] = visible.union(positions)
    return shown


@torch.inference_mode()
def probe(backbone: Backbone, targets: Sequence[Target], depth: int, seed: int) -> list[dict[str, Any]]:
    """Return a point for each noise, order and count. Its `gain` is over the same targets with nothing revealed."""
    scores = np.zeros((len(NOISES), len(ORDERS), depth + 1, len(targets)))
    with bar("ancestry", len(targets)) as progress:
        for index, target in enumerate(targets):
            shown = [
                views[order, count]
                for views in (revealed(target, noise, depth, seed) for noise in NOISES)
                for order, count in product(ORDERS, range(depth + 1))
            ]
            known = _log_probabilities(backbone, target, list(dict.fromkeys(shown)))
            scores[..., index] = np.reshape([known[view] for view in shown], scores.shape[:3])
            progress.update()
    gains, tasks = scores - scores[:, :, :1], [target.task_id for target in targets]
    return [
        {
            "noise": noise,
            "order": order,
            "revealed": count,
            "log_probability": scores[i, j, count].mean(),
            "probability": np.exp(scores[i, j, count]).mean(),
            "gain": gains[i, j, count].mean(),
            "gain_interval": interval(gains[i, j, count], tasks, estimate_limits(gains[i, j, count], tasks)),
        }
        for (i, noise), (j, order), count in product(enumerate(NOISES), enumerate(ORDERS), range(depth + 1))
    ]


def _log_probabilities(backbone: Backbone, target: Target, shown: list[frozenset[int]]) -> dict[frozenset[int], float]:
    """Return the log-probability of the target's first token under each set of unmasked positions."""
    canvases = [backbone.codec.canvas(Hole("", ""), len(target.ids))] * len(shown)

    def score(indices: list[int]) -> dict[frozenset[int], float]:
        pins = [[token if at in shown[index] else None for at, token in enumerate(target.ids)] for index in indices]
        batch = Batch(backbone, canvases[: len(indices)], pins)
        rows = torch.arange(len(indices), device=backbone.device)
        logits = torch.cat(list(batch.predict(batch.whole(), rows, torch.full_like(rows, target.own.start))))
        values = logits.log_softmax(-1)[:, target.ids[target.own.start]].tolist()
        return {shown[index]: value for index, value in zip(indices, values, strict=True)}

    return {key: value for _, part in in_batches(backbone, canvases, score, None) for key, value in part.items()}


def plot(points: Sequence[dict[str, Any]], path: Path) -> None:
    """Save a picture of `probe`'s points, with a panel for each level of noise."""
    figure = Figure((9, 3.6), layout="constrained")
    for axes, noise in zip(figure.subplots(1, len(NOISES), sharey=True), NOISES, strict=True):
        for order, label in ORDERS.items():
            line = [point for point in points if (point["noise"], point["order"]) == (noise, order)]
            x, y = ([point[key] for point in line] for key in ("revealed", "log_probability"))
            bounds = np.array([point["gain_interval"] or (np.nan, np.nan) for point in line]).T
            error = abs(bounds - [point["gain"] for point in line])
            axes.errorbar(x, y, error, label=label, marker="o", capsize=3, linestyle="--" if order == "random" else "-")
        axes.set(title=f"noise {noise}", xlabel="words revealed", xticks=x)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("log-probability of the target")
    figure.axes[0].legend(frameon=False)
    figure.savefig(path, dpi=150)

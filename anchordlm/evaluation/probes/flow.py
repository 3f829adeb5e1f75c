"""The first step's predictions: their entropy sink (DiffuCoder), and what an anchor does to them and to the reward."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import product
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anchordlm.backbones.backbone import Backbone
from anchordlm.core.canvas import Anchor
from anchordlm.core.task import Task
from anchordlm.denoising.first_passes import first_states
from anchordlm.evaluation.records import grade_saved
from anchordlm.rewards.grader import Grader
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.utils.seeds import derive_seed


@torch.inference_mode()
def first_step(backbone: Backbone, task: Task, length: int, anchors: Sequence[Anchor]) -> Tensor:
    """[position, vocabulary]: the probabilities that denoising starts from."""
    canvas = backbone.codec.canvas(backbone.codec.prompt(task), length)
    (states,) = first_states(backbone, [(canvas, backbone.codec.pin(anchors, canvas.length))], None)
    in_hole = torch.full((len(states),), canvas.is_hole, device=states.device)
    return torch.cat([part.softmax(-1) for part in backbone.predictions(states, in_hole)])


def sink_and_flow(engine: RolloutEngine, tasks: Sequence[Task], anchors: Sequence[Sequence[Anchor]]) -> dict[str, Any]:
    """At a mask, the flow's initial velocity is the predicted distribution, so its change is their total variation."""
    backbone, length = engine.backbone, engine.decoding.length
    confidence, entropy, shifts = (defaultdict[int, list[float]](list) for _ in range(3))
    for task, task_anchors in zip(tasks, anchors, strict=True):
        plain = first_step(backbone, task, length, [])
        for table, values in ((confidence, plain.amax(-1)), (entropy, torch.special.entr(plain).sum(-1))):
            for position, value in enumerate(values.tolist()):
                table[position].append(value)
        pinned = [at for at, token in enumerate(backbone.codec.pin(task_anchors, len(plain))) if token is not None]
        moved = (first_step(backbone, task, length, task_anchors) - plain).abs().sum(-1) / 2 if pinned else plain[:0, 0]
        for position, value in enumerate(moved.tolist()):
            if offset := min((position - at for at in pinned), key=abs):
                shifts[offset].append(value)
    return {
        "sink": {"confidence": _means(confidence), "entropy": _means(entropy)},
        "flow": {
            "offsets": sorted(shifts),
            "shift": _means(shifts),
            "counts": [len(shifts[at]) for at in sorted(shifts)],
        },
    }


def _means(table: Mapping[int, list[float]]) -> list[float]:
    return [fmean(table[key]) for key in sorted(table)]


def map_rollouts(engine: RolloutEngine, task: Task, spans: Sequence[Anchor], most_positions: int) -> dict[str, Any]:
    """Each span at its own place and at others spread over the canvas, with the same noise. `engine` mustn't snap."""
    codec = engine.backbone.codec
    length = codec.canvas(codec.prompt(task), engine.decoding.length).length
    spread = np.linspace(0, length - 1, min(length, most_positions)).round().astype(int).tolist()
    positions, texts = (
        sorted({*spread, *(span.position for span in spans)}),
        list(dict.fromkeys(span.text for span in spans)),
    )
    tried = [Anchor(text, at) for text, at in product(texts, positions) if at + len(codec.encode(text)) <= length]
    tasks = [task] * (len(tried) + 1)
    rollouts = engine.denoise(
        tasks, [[], *([anchor] for anchor in tried)], [derive_seed("map", task.task_id)] * len(tasks)
    )
    saved = [
        {
            "anchors": list(map(asdict, rollout.anchors)),
            "text": rollout.text,
            "token_ids": codec.written(rollout.token_ids),
        }
        for rollout in rollouts
    ]
    places = [[texts.index(anchor.text), positions.index(anchor.position)] for anchor in tried]
    return {"task_id": task.task_id, "spans": texts, "positions": positions, "places": places, "rollouts": saved}


def graded_map(saved: dict[str, Any], task: Task, grader: Grader) -> dict[str, Any]:
    """The rewards of the rollouts that `map_rollouts` gave, by span and position."""
    baseline, *rewards = (
        grade.reward for grade in grade_saved(grader, [task] * len(saved["rollouts"]), saved["rollouts"])
    )
    table: list[list[float | None]] = [[None] * len(saved["positions"]) for _ in saved["spans"]]
    for (span, position), reward in zip(saved["places"], rewards, strict=True):
        table[span][position] = reward
    return {key: saved[key] for key in ("task_id", "spans", "positions")} | {"rewards": table, "baseline": baseline}

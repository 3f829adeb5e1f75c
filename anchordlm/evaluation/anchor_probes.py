"""The probes of a comparison: the first step's entropy sink (DiffuCoder), and the effects of an anchor.

The two probes of anchors are our own design. The flow is how far an anchor shifts the first step's predictions, by
distance. The reward map is one task's reward with each of a few spans at several positions.
"""

import random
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
from anchordlm.core.task import Task, with_hole_length
from anchordlm.denoising.first_passes import first_states
from anchordlm.evaluation.records import regrade
from anchordlm.evaluation.settings import Probes
from anchordlm.evaluation.tasks import sample
from anchordlm.rewards.grader import Grader
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.rollouts.record_files import Record
from anchordlm.utils.digests import derive_seed

_SPAN_DRAWS = 20  # of the reference, from which the reward map's spans are taken


def run_probes(
    engine: RolloutEngine, tasks: Sequence[Task], records: Sequence[Record], settings: Probes
) -> dict[str, Any]:
    """Probe a sample of the tasks with the anchors in an arm's records or, if it pinned none, with reference spans."""
    by_task, rng = {record["task_id"]: record for record in records}, random.Random(0)
    # The reward map is of the first task, so one on which the policy's anchor succeeds goes first.
    succeeded = {record["task_id"] for record in records if record["anchors"] and record["success"]}
    tasks = sorted(sample(tasks, settings.tasks), key=lambda task: task.task_id not in succeeded)
    tasks = [with_hole_length(task, by_task[task.task_id]["length"]) for task in tasks]
    anchors = [[Anchor(**anchor) for anchor in by_task[task.task_id]["anchors"]] for task in tasks]
    source = "policy"
    if not any(anchors):
        source, anchors = "oracle", [engine.spans(task, task.reference, rng) for task in tasks]
    probes = sink_and_flow(engine, tasks, anchors)
    probes["flow"]["source"] = source

    task, codec = tasks[0], engine.backbone.codec
    drawn = [*anchors[0], *(span for _ in range(_SPAN_DRAWS) for span in engine.spans(task, task.reference, rng))]
    distinct = list(dict.fromkeys(Anchor(span.text, codec.start(span, engine.length(task))) for span in drawn))
    if spans := sorted(distinct[: settings.spans], key=lambda span: span.position):
        probes["reward_map"] = map_rollouts(engine.with_decoding(snap=0), task, spans, settings.positions)
    return probes


@torch.inference_mode()
def _first_step(backbone: Backbone, task: Task, length: int, anchors: Sequence[Anchor]) -> Tensor:
    """Return the probabilities that denoising starts from, as [position, vocabulary]."""
    canvas = backbone.codec.canvas(backbone.codec.prompt(task), length)
    (states,) = first_states(backbone, [(canvas, backbone.codec.pin(anchors, canvas.length))], None)
    in_hole = torch.full((len(states),), canvas.is_hole, device=states.device)
    return torch.cat([part.softmax(-1) for part in backbone.predictions(states, in_hole)])


def sink_and_flow(engine: RolloutEngine, tasks: Sequence[Task], anchors: Sequence[Sequence[Anchor]]) -> dict[str, Any]:
    """Measure the first step's confidence and entropy by position, and its shift by distance from an anchor.

    At a mask, the flow's initial velocity is the predicted distribution. So the shift is the total variation between
    the predictions with and without the anchor.
    """
    backbone, length = engine.backbone, engine.decoding.length
    confidence, entropy, shifts = (defaultdict[int, list[float]](list) for _ in range(3))
    for task, task_anchors in zip(tasks, anchors, strict=True):
        plain = _first_step(backbone, task, length, [])
        for table, values in ((confidence, plain.amax(-1)), (entropy, torch.special.entr(plain).sum(-1))):
            for position, value in enumerate(values.tolist()):
                table[position].append(value)
        pinned = [at for at, token in enumerate(backbone.codec.pin(task_anchors, len(plain))) if token is not None]
        if not pinned:
            continue
        variation = (_first_step(backbone, task, length, task_anchors) - plain).abs().sum(-1) / 2
        for position, value in enumerate(variation.tolist()):
            if offset := min((position - at for at in pinned), key=abs):
                shifts[offset].append(value)
    offsets = sorted(shifts)
    return {
        "sink": {"confidence": _means(confidence), "entropy": _means(entropy)},
        "flow": {"offsets": offsets, "shift": _means(shifts), "counts": [len(shifts[at]) for at in offsets]},
    }


def _means(table: Mapping[int, list[float]]) -> list[float]:
    return [fmean(table[key]) for key in sorted(table)]


def map_rollouts(engine: RolloutEngine, task: Task, spans: Sequence[Anchor], most_positions: int) -> dict[str, Any]:
    """Roll out each span at its own place and at others across the canvas, all with the same noise.

    The first rollout has no anchor. The engine must not snap anchors.
    """
    codec = engine.backbone.codec
    length = codec.canvas(codec.prompt(task), engine.decoding.length).length
    spread = np.linspace(0, length - 1, min(length, most_positions)).round().astype(int).tolist()
    positions = sorted({*spread, *(span.position for span in spans)})
    texts = list(dict.fromkeys(span.text for span in spans))
    tried = [Anchor(text, at) for text, at in product(texts, positions) if at + len(codec.encode(text)) <= length]
    rows = [[], *([anchor] for anchor in tried)]
    saved = [
        {"anchors": list(map(asdict, each.anchors)), "text": each.text, "token_ids": codec.written(each.token_ids)}
        for each in engine.denoise([task] * len(rows), rows, [derive_seed("map", task.task_id)] * len(rows))
    ]
    places = [[texts.index(anchor.text), positions.index(anchor.position)] for anchor in tried]
    return {"task_id": task.task_id, "spans": texts, "positions": positions, "places": places, "rollouts": saved}


def graded_map(saved: dict[str, Any], task: Task, grader: Grader) -> dict[str, Any]:
    """Grade what `map_rollouts` returned, and return the rewards by span and position."""
    rollouts = [rollout | {"task_id": task.task_id} for rollout in saved["rollouts"]]
    baseline, *rewards = (record["reward"] for record in regrade(rollouts, {task.task_id: task}, grader))
    table: list[list[float | None]] = [[None] * len(saved["positions"]) for _ in saved["spans"]]
    for (span, position), reward in zip(saved["places"], rewards, strict=True):
        table[span][position] = reward
    return {key: saved[key] for key in ("task_id", "spans", "positions")} | {"rewards": table, "baseline": baseline}

"""The menus of a run's tasks. The backbone is frozen, so each is made once, and saved until the run is finished."""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from safetensors.torch import load, save

from anchordlm.causal_lm.baseline import Completion
from anchordlm.core.canvas import Anchor
from anchordlm.core.task import Task
from anchordlm.policy.format import Proposal
from anchordlm.policy.menu import Menu
from anchordlm.policy.policy import Policy
from anchordlm.rollouts import cache
from anchordlm.rollouts.engine import RolloutEngine

_CHUNK = 16  # menus between two saves


def saved_menus(engine: RolloutEngine, policy: Policy, tasks: Sequence[Task], folder: Path) -> dict[str, Menu]:
    """By task id. `folder` is the run's, or the round's."""

    def make(chunk: Sequence[Task]) -> list[cache.Record]:
        menus = policy.menus(engine.backbone, chunk, engine.decoding)
        return [_write(task, menu) for task, menu in zip(chunk, menus, strict=True)]

    records = cache.fill(folder / "checkpoints" / "memo" / "menus.jsonl", tasks, "menus", lambda: make, _CHUNK)
    return {record["task_id"]: _read(record) for record in records}


def _write(task: Task, menu: Menu) -> cache.Record:
    return {
        "task_id": task.task_id,
        "flops": menu.choices[0].flops,
        "choices": list(map(asdict, menu.choices)),
        "tensors": b64encode(save({"features": menu.features, "states": menu.states})).decode(),
    }


def _read(record: cache.Record) -> Menu:
    def proposal(anchors: list[cache.Record], guess: list | None, **fields: object) -> Proposal:
        pinned = tuple(Anchor(**anchor) for anchor in anchors)
        return Proposal(anchors=pinned, guess=Completion(*guess) if guess else None, **fields)  # type: ignore[arg-type]

    return Menu([proposal(**choice) for choice in record["choices"]], **load(b64decode(record["tensors"])))

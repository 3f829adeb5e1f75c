"""A scorer's menus for many tasks. The backbone is frozen, so each is made once, and kept beside the memo."""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from dataclasses import asdict, replace
from time import perf_counter

from safetensors.torch import load, save

from anchordlm.causal_lm.baseline import Completion
from anchordlm.core.canvas import Anchor
from anchordlm.core.task import Task
from anchordlm.denoising.memo import sampler_code
from anchordlm.policy.format import Proposal
from anchordlm.policy.menu import Menu
from anchordlm.policy.policy import Policy
from anchordlm.rollouts import cache
from anchordlm.rollouts.engine import Proposer, RolloutEngine
from anchordlm.utils import distributed
from anchordlm.utils.digests import digest, of_packages

_CHUNK = 32  # menus between two saves


def menu_code() -> str:
    """The digest of all of our code that a menu and its features depend on."""
    layers = ("anchortree", "rewards", "causal_lm", "policy", "rollouts")
    return digest([sampler_code(), of_packages(*(f"anchordlm.{layer}" for layer in layers))])


def saved_menus(engine: RolloutEngine, policy: Policy, tasks: Sequence[Task]) -> dict[Task, Menu]:
    """Every process must call it. Policies that differ only in their scorers' weights share their menus."""

    def make(chunk: Sequence[Task]) -> list[cache.Record]:
        start = perf_counter()
        menus = list(policy.menus(engine.backbone, chunk, engine.decoding, engine.limits, engine.memo))
        seconds = (perf_counter() - start) / len(chunk)
        return [_write(task, menu, seconds) for task, menu in zip(chunk, menus, strict=True)]

    # Two envs may use one id, so a task goes by what its menu depends on.
    keys = {
        task: digest([engine.backbone.codec.prompt(task), task.constraints, task.answer])
        for task in dict.fromkeys(tasks)
    }
    distinct = list({key: replace(task, task_id=key) for task, key in keys.items()}.values())
    if folder := engine.memo_folder:
        settings = engine.decoding.model_dump(), engine.limits.model_dump()
        name = digest([engine.identity, settings, policy.menu_identity, menu_code()])
        records = cache.fill(folder / f"menus-{name}.jsonl", distinct, "menus", lambda: make, _CHUNK)
    else:
        records = distributed.share_out(make, distinct)
    menus = {record["task_id"]: _read(record) for record in records}
    return {task: menus[key] for task, key in keys.items()}


def proposer_for(engine: RolloutEngine, policy: Policy, tasks: Sequence[Task]) -> Proposer:
    """Every process must call it, and may then ask about any of these tasks, as often as it likes."""
    if not policy.scorer:
        return engine.policy_proposer(policy)
    menus = saved_menus(engine, policy, tasks)
    return lambda chunk: [policy.choose(menus[task]) for task in chunk]


def _write(task: Task, menu: Menu, seconds: float) -> cache.Record:
    return {
        "task_id": task.task_id,
        "flops": menu.choices[0].flops,
        "choices": [asdict(choice) | {"seconds": seconds} for choice in menu.choices],
        "tensors": b64encode(save({"features": menu.features, "states": menu.states})).decode(),
    }


def _read(record: cache.Record) -> Menu:
    def proposal(anchors: list[cache.Record], guess: list | None, **fields: object) -> Proposal:
        pinned = tuple(Anchor(**anchor) for anchor in anchors)
        return Proposal(anchors=pinned, guess=Completion(*guess) if guess else None, **fields)  # type: ignore[arg-type]

    return Menu([proposal(**choice) for choice in record["choices"]], **load(b64decode(record["tensors"])))

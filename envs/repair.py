"""Tasks that start from a wrong program: planted faults, HumanEvalFix, models' saved replies, or a user's own file."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from anchordlm.core.task import Splits, Task
from anchordlm.envs.loading import load_env
from anchordlm.envs.planting import planted_faults
from anchordlm.envs.saved_drafts import holds_replies, humanevalfix, replies_to_source, saved_replies
from anchordlm.utils.errors import InputError


def repair(
    source: str | None = None, cpu_seconds: Annotated[float, Field(gt=0, le=3600)] | None = None, **options: Any
) -> Splits:
    """Load tasks with drafts. `source`, or else the columns of `data`, choose the loader that takes the options.

    A loader runs the drafts to choose among them, so it is given `cpu_seconds` too.
    """
    options |= {"cpu_seconds": cpu_seconds} if cpu_seconds else {}
    if source == "humanevalfix":
        return _load(humanevalfix, options)
    if source:
        return _load(replies_to_source if "replies" in options else planted_faults, {"source": source, **options})
    if not options.get("data"):
        raise InputError("The env repair needs env.source, such as mbpp or humanevalfix, or a file in env.data.")
    if holds_replies(options["data"]):
        return _load(saved_replies, options)
    fields = options.pop("fields", None) or {}
    splits = load_env("code", fields={"draft": "draft"} | fields if isinstance(fields, dict) else fields, **options)
    return Splits(*(list(map(_with_line_break, tasks)) for tasks in vars(splits).values()))


def _load(loader: Callable[..., Splits], options: dict[str, Any]) -> Splits:
    """Call a loader as an env, which checks the options against its signature."""
    return load_env(f"{loader.__module__}:{loader.__name__}", **options)


def _with_line_break(task: Task) -> Task:
    """End a plain prompt with a line break, since a backbone with no chat template reads the draft right after it."""
    return replace(task, prompt=task.prompt.rstrip() + "\n") if isinstance(task.prompt, str) else task

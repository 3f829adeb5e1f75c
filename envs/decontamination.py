"""An env's tasks, with no held-out problem among those that are learned from."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from anchordlm.core.chat import as_text
from anchordlm.core.task import Splits, Task
from anchordlm.envs.loading import EnvSettings, load_env
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log

_TELLING = 40  # characters; a shorter description or reference may be shared by chance


def load_splits(env: EnvSettings, other: EnvSettings | None = None, overlap: str = "refuse") -> Splits:
    """The env `other`, if there is one, supplies the test split. `overlap` is refuse, drop or keep."""
    splits = load_env(**env.model_dump())
    try:
        test = load_env(**other.model_dump()).test if other else splits.test
    except InputError as error:
        raise InputError(f"evaluation.env: {error}") from None
    leaks = {name: overlapping(getattr(splits, name), test, bool(other)) for name in ("train", "validation")}
    if causes := [_describe(name, leaked) for name, leaked in leaks.items() if leaked]:
        report_overlap(overlap, "Test tasks would be learned from", "; ".join(causes))
    parts = {
        name: [task for task in getattr(splits, name) if overlap == "keep" or task.task_id not in leaked]
        for name, leaked in leaks.items()
    }
    if not other:
        return replace(splits, **parts)
    taken = {task.task_id for task in test}  # two sets may number their tasks alike
    train, validation = (
        [replace(task, task_id=f"{name}/{task.task_id}") if task.task_id in taken else task for task in tasks]
        for name, tasks in parts.items()
    )
    return Splits(train, validation, test)


def report_overlap(overlap: str, fault: str, cause: str) -> None:
    """Raise or warn, as `evaluation.overlap` says."""
    if overlap == "refuse":
        raise InputError(f"{fault}: {cause}. Set evaluation.overlap=drop to leave those out.")
    log.warning("%s: %s.", "Left out" if overlap == "drop" else "Kept", cause)


def overlapping(tasks: Sequence[Task], held_out: Sequence[Task], across_sets: bool) -> dict[str, tuple[str, str]]:
    """By task id: what a task shares with a held-out one, and that one's id."""
    known = {mark: task.task_id for task in held_out for mark in marks(task, across_sets)}
    matches = ((task, next((mark for mark in marks(task, across_sets) if mark in known), None)) for task in tasks)
    return {task.task_id: (mark[0], known[mark]) for task, mark in matches if mark}


def marks(task: Task, across_sets: bool) -> Iterator[tuple[str, str]]:
    """Two sets word their prompts differently, so between them a description or a reference is enough."""
    if "problem" in task.metadata:
        yield "problem", str(task.metadata["problem"])
    yield "wording", _plain(task.hole.prefix + task.hole.suffix if task.hole else as_text(task.prompt))
    if across_sets:
        for name, text in (("wording", task.metadata.get("description")), ("reference", task.hole or task.reference)):
            if isinstance(text, str) and len(_plain(text)) >= _TELLING:
                yield name, _plain(text)


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _describe(split: str, leaked: dict[str, tuple[str, str]]) -> str:
    shared = [what for what, _ in leaked.values()]
    counts = " and ".join(
        f"{shared.count(what)} {split} tasks have a test task's {what}" for what in dict.fromkeys(shared)
    )
    first, (_, twin) = next(iter(leaked.items()))
    return f"{counts} ({first} is {twin})".replace("have a test task's problem", "are test problems")

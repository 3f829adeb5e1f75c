"""An env's tasks, with no held-out problem among those that are learned from."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from anchordlm.core.chat import as_text
from anchordlm.core.task import Splits, Task
from anchordlm.envs.loading import EnvSettings, load_env
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log

Mark = tuple[str, str]  # what two tasks may share, and its text
TELLING = 40  # characters; a shorter description or reference may be shared by chance


def load_splits(
    env: EnvSettings, other: EnvSettings | None = None, overlap: str = "refuse", reported: str = "test"
) -> Splits:
    """Load an env's tasks. The env `other`, if there is one, supplies the test split.

    `overlap` is refuse, drop or keep. It also applies to the validation split, if that is the one `reported` on.
    """
    splits = load_env(**env.model_dump())
    try:
        test = load_env(**other.model_dump()).test if other else splits.test
    except InputError as error:
        raise InputError(f"evaluation.env: {error}") from None
    leaks = {name: overlapping(getattr(splits, name), test, bool(other)) for name in ("train", "validation")}
    if causes := [_describe(name, leaked) for name, leaked in leaks.items() if leaked]:
        report_overlap(overlap, "Test tasks would be learned from", "; ".join(causes))
    if reported == "validation" and (leaked := overlapping(splits.train, splits.validation, across_sets=False)):
        report_overlap(overlap, "Validation tasks would be learned from", _describe("train", leaked, reported))
        leaks["train"] |= leaked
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


def marks(task: Task, across_sets: bool) -> Iterator[Mark]:
    """Yield what a task has in common with any other that is the same problem.

    One prompt with other constraints is another task, unless it has the same reference or final answer. Two sets word
    their prompts differently, so between them a description or a reference is enough.
    """
    if "problem" in task.metadata:
        yield "problem", str(task.metadata["problem"])
    prompt = bare_prompt(task)
    # A hole in code states its constraints in its own text.
    rules = set() if task.hole and task.is_code else {constraint.sentence for constraint in task.constraints}
    yield wording(" ".join([prompt, *sorted(rules)]))
    for answer in filter(None, (task.reference, task.answer)):
        yield "prompt and answer", _plain(f"{prompt} {answer}")
    if across_sets and not rules:
        yield "prompt", _plain(prompt)
    if across_sets:
        for name, text in (("wording", task.metadata.get("description")), ("reference", task.hole or task.reference)):
            if isinstance(text, str) and len(_plain(text)) >= TELLING:
                yield name, _plain(text)


def bare_prompt(task: Task) -> str:
    """Return a task's prompt, or the text around its hole, without its constraints."""
    return task.hole.prefix + task.hole.suffix if task.hole else as_text(task.prompt)


def wording(text: str) -> Mark:
    return "wording", _plain(text)


def marks_to_store(tasks: Iterable[Task]) -> Iterator[Mark]:
    """Yield the marks that a trained model keeps. A bare number is left out, since any other set may have it too.

    A prompt is also kept without its constraints, since another set may ask it with none.
    """
    for task in tasks:
        found = [*marks(task, across_sets=True), ("prompt", _plain(bare_prompt(task)))]
        yield from (mark for mark in found if not mark[1].isdecimal())


def seen_before(splits: Splits, held_out: str, is_known: Callable[[Task, bool], bool]) -> list[Task]:
    """Return the tasks of a split that a model has learned from. `is_known` is given a task and `across_sets`."""
    is_its_own_set = sum(is_known(task, False) for task in splits.train) > len(splits.train) / 2
    return [task for task in getattr(splits, held_out) if is_known(task, not is_its_own_set)]


def report_learned(tasks: Sequence[Task], held_out: str, overlap: str, model: str, env: str) -> set[str]:
    """Raise or warn of held-out tasks that a model has learned from. Return their ids if `overlap` drops them."""
    if tasks:
        cause = f"{model} has learned from {len(tasks)} {held_out} tasks of {env}, such as {tasks[0].task_id}"
        report_overlap(overlap, "Held-out tasks are no longer unseen", cause)
    return {task.task_id for task in tasks if overlap == "drop"}


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _describe(split: str, leaked: dict[str, tuple[str, str]], held_out: str = "test") -> str:
    shared = [what for what, _ in leaked.values()]
    counts = " and ".join(
        f"{shared.count(what)} {split} tasks have a {held_out} task's {what}" for what in dict.fromkeys(shared)
    )
    first, (_, twin) = next(iter(leaked.items()))
    return f"{counts} ({first} is {twin})".replace(f"have a {held_out} task's problem", f"are {held_out} problems")

"""Tasks and their splits."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from anchordlm.core.canvas import HOLE, Hole, Prompt, read_hole
from anchordlm.core.cases import Cases
from anchordlm.core.chat import Chat, Messages, with_line
from anchordlm.core.constraints import PYTHON_KINDS, Constraint
from anchordlm.core.project import Project
from anchordlm.utils.errors import InputError, suggest
from anchordlm.utils.seeds import derive_seed

LANGUAGES = ("python", "javascript", "cpp", "java", "go", "rust")
TEXT = "text"  # in place of a language, for an answer that is no program
_NOT_TASKS = "tasks must be a list of Tasks, strings, chats, Holes or rows with a 'prompt'. For one, pass [task]."


@dataclass(frozen=True)
class Task:
    """One problem to answer. With a `hole`, the answer is the text that fills it.

    Code is graded by `tests` or `cases`. Other text is graded by its final `answer`, or by a `verifier`. A task with
    none of these has no verdict, and the rewards are its whole judgement. For prose, set `language="text"`.

    `prompt` is a string, or chat messages: a list of `{"role": ..., "content": ...}`.
    """

    task_id: str
    prompt: str | Messages
    tests: tuple[str, ...] = ()  # statements that raise when the answer is wrong, doctests, or whole test files
    reference: str | None = None
    setup: str = ""  # runs after the answer and before the tests
    constraints: tuple[Constraint, ...] = ()
    alternatives: tuple[str, ...] = ()  # right answers besides the reference
    hole: Hole | None = None
    cpu_seconds: float = 5.0  # at least; more where the reference is slow
    memory_mb: int = 1024
    metadata: Mapping[str, Any] = field(default_factory=dict, hash=False)
    language: str = "python"
    starter: str = ""  # code that the prompt shows, up to an open function; a reply may continue or restate it
    harness: str = ""  # runs before the tests, out of the answer's reach
    cases: Cases | None = None
    answer: str | None = None
    # It is given the whole text, and returns a bool or a Verdict.
    verifier: Callable[["Task", str], Any] | None = field(default=None, hash=False)
    problem: str = ""  # shared by tasks that are cut from one problem; the statistics resample them together
    stop: tuple[str, ...] = ()  # a reply is judged up to the first of these
    project: Project | None = None  # the files that a hole's answer runs among
    # The row that a built-in env read it from, as the file has it, for rewards that were written for TRL or verl.
    columns: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    def __post_init__(self) -> None:
        """Lists become tuples, a lone string stands for a tuple of one, and written constraints are read."""
        for name in ("tests", "constraints", "alternatives", "stop"):
            value = getattr(self, name)
            items = (value,) if isinstance(value, str | Constraint) else tuple(value)
            if name == "constraints":
                items = tuple(Constraint.parse(item) if isinstance(item, str) else item for item in items)
            object.__setattr__(self, name, items)
        if isinstance(self.prompt, list | tuple):
            object.__setattr__(self, "prompt", Chat(self.prompt))
        if self.answer is not None:
            object.__setattr__(self, "answer", str(self.answer))
        if fault := self._fault():
            raise InputError(f"Task {self.task_id} {fault}")

    def _fault(self) -> str | None:
        if self.language not in (*LANGUAGES, TEXT):
            return f"has an unknown language '{self.language}'. {suggest(self.language, (*LANGUAGES, TEXT))}"
        if not all(isinstance(stop, str) and stop for stop in self.stop):
            return f"has the stop strings {self.stop!r:.80}. Each must be text that isn't empty."
        if self.language == TEXT and self.tests:
            return "has tests, which need a programming language. Leave `language` out for Python."
        if sum(map(bool, (self.tests, self.cases, self.answer is not None, self.verifier))) > 1:
            return "has more than one of tests, cases, answer and verifier. Keep one."
        if self.cases and (not self.is_python or (self.cases.outputs is None and not self.reference)):
            return "has cases, which need Python, and either outputs or a reference."
        if not self.is_python and (
            needy := [constraint for constraint in self.constraints if constraint.kind in PYTHON_KINDS]
        ):
            return f"isn't Python, which the constraint '{needy[0]}' needs. Try a phrase."
        return None

    def until_stop(self, text: str) -> str:
        return text[: min((at for stop in self.stop if (at := text.find(stop)) >= 0), default=None)]

    @property
    def is_code(self) -> bool:
        return self.answer is None and self.verifier is None and self.language != TEXT

    @property
    def is_python(self) -> bool:
        return self.is_code and self.language == "python"

    @property
    def is_graded(self) -> bool:
        """Whether an answer gets a verdict of right or wrong."""
        return bool(self.tests or self.cases) or self.answer is not None or self.verifier is not None

    @property
    def is_open(self) -> bool:
        """Whether it has a hole whose length is still to be chosen."""
        return self.hole is not None and self.hole.is_open

    @property
    def statement(self) -> str | Messages:
        """The prompt with its constraints stated."""
        return with_line(self.prompt, self._rules) if self.constraints else self.prompt

    @property
    def shown(self) -> Prompt:
        """What a model is given. Text states its constraints above its hole; code does so in a comment of its own."""
        if self.hole and self.constraints and self.language == TEXT:
            return replace(self.hole, prefix=f"{self._rules}\n{self.hole.prefix}")
        return self.hole or self.statement

    @property
    def _rules(self) -> str:
        return " ".join(constraint.sentence for constraint in self.constraints)

    @property
    def solutions(self) -> tuple[str, ...]:
        """Every known right answer."""
        return (self.reference, *self.alternatives) if self.reference else self.alternatives


@dataclass(frozen=True)
class Splits:
    """What an environment returns: tasks to learn from, to choose on, and to report on."""

    train: Sequence[Task]
    validation: Sequence[Task]
    test: Sequence[Task]
    spare: Sequence[Task] = ()  # in no split, such as few-shot examples; `check` and `score` know them

    def __post_init__(self) -> None:
        seen: dict[str, str] = {}
        for split, tasks in vars(self).items():
            for task in tasks:
                if task.task_id in seen:
                    raise InputError(
                        f"Task id '{task.task_id}' is used twice (in {seen[task.task_id]} and in {split}). "
                        "Give every task its own id."
                    )
                seen[task.task_id] = split

    @property
    def all(self) -> list[Task]:
        return [*self.train, *self.validation, *self.test, *self.spare]

    def without(self, split: str, task_ids: Collection[str]) -> "Splits":
        """Return these splits with some tasks of one of them left out."""
        return replace(self, **{split: [task for task in getattr(self, split) if task.task_id not in task_ids]})


def as_tasks(items: Sequence[Prompt | Task | Mapping[str, Any]]) -> list[Task]:
    """A bare prompt, or a data set's row with a `prompt`, becomes a task with no verdict.

    Its id is a digest of it, so it is the same in any list. A row's other columns are its metadata.
    """
    if isinstance(items, Splits | Iterator):
        raise InputError("tasks must be a list, such as splits.train or list(tasks).")
    if isinstance(items, str | Hole | Task | Mapping):
        raise InputError(_NOT_TASKS)
    return list(map(_as_task, items))


def _as_task(item: Any) -> Task:
    if isinstance(item, Task):
        return item
    row = dict(item) if isinstance(item, Mapping) else {"prompt": item}
    prompt = row.pop("prompt", None)
    if isinstance(prompt, str):
        prompt = read_hole(prompt)
    if not isinstance(prompt, str | list | Hole):
        raise InputError(_NOT_TASKS)
    name = f"{derive_seed(prompt, *sorted(row.items())):012x}"
    if isinstance(prompt, Hole):
        return Task(name, prompt.prefix + HOLE + prompt.suffix, hole=prompt, language=TEXT, metadata=row)
    return Task(name, prompt, language=TEXT, metadata=row)


def with_length(item: Any, length: int | None) -> Any:
    """A task or a prompt with this length for its hole, if that is open. Otherwise, or with None, it is as it was."""
    if isinstance(item, Task):
        return replace(item, hole=with_length(item.hole, length)) if item.is_open and length else item
    return replace(item, length=length) if isinstance(item, Hole) and item.is_open and length else item


@contextmanager
def naming(task: Task) -> Iterator[None]:
    """Say which task an InputError is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"Task {task.task_id}: {error}") from None

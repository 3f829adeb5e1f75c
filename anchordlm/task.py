"""Tasks, their constraints and their splits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from anchordlm.canvas import Hole
from anchordlm.errors import InputError, suggest

CONSTRUCTS = {
    "class": "a class",
    "comprehension": "a comprehension",
    "for": "a for loop",
    "if": "an if",
    "import": "an import",
    "lambda": "a lambda",
    "loop": "a loop",
    "recursion": "recursion",
    "try": "a try statement",
    "while": "a while loop",
    "with": "a with statement",
    "yield": "yield",
}


@dataclass(frozen=True)
class Constraint:
    """Something the answer must use or avoid, such as `Constraint("avoid", "call", "sorted")`."""

    rule: str  # use or avoid
    kind: str  # construct, call or name
    value: str

    def __post_init__(self) -> None:
        checks = [("rule", self.rule, ["use", "avoid"]), ("kind", self.kind, ["construct", "call", "name"])]
        if self.kind == "construct":
            checks.append(("construct", self.value, list(CONSTRUCTS)))
        for what, word, known in checks:
            if word not in known:
                raise InputError(f"Constraint '{self}' has an unknown {what} '{word}'. {suggest(word, known)}")
        parts = self.value.split(".") if self.kind == "call" else [self.value]
        if not all(part.isidentifier() for part in parts):
            raise InputError(f"Constraint '{self}' must end in a plain Python name, such as sorted.")

    def __str__(self) -> str:
        return f"{self.rule} {self.kind} {self.value}"

    @classmethod
    def parse(cls, text: str) -> "Constraint":
        """Read the written form, such as "use construct while"."""
        if len(words := text.split()) != 3:
            raise InputError(
                f"Constraint {text!r} must be three words, as in 'use construct while', 'avoid call sorted' "
                "or 'use name total'."
            )
        rule, kind, value = words[0].lower(), words[1].lower(), words[2]
        return cls(rule, kind, value.lower() if kind == "construct" else value)

    @property
    def sentence(self) -> str:
        """The constraint as a prompt states it."""
        if self.kind == "call":
            return f"{'Call' if self.rule == 'use' else 'Do not call'} {self.value}."
        thing = CONSTRUCTS[self.value] if self.kind == "construct" else f"the name {self.value}"
        return f"{'Use' if self.rule == 'use' else 'Do not use'} {thing}."


@dataclass(frozen=True)
class Task:
    """One problem to answer. With a `hole`, the answer is the text that fills it."""

    task_id: str
    prompt: str
    tests: tuple[str, ...] = ()  # statements that raise when the answer is wrong
    reference: str | None = None
    setup: str = ""  # runs after the answer and before the tests
    constraints: tuple[Constraint, ...] = ()
    alternatives: tuple[str, ...] = ()  # right answers besides the reference
    hole: Hole | None = None
    cpu_seconds: float = 5.0
    memory_mb: int = 1024
    metadata: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        """Lists become tuples, a lone string stands for a tuple of one, and written constraints are read."""
        for name in ("tests", "constraints", "alternatives"):
            value = getattr(self, name)
            items = (value,) if isinstance(value, str | Constraint) else tuple(value)
            if name == "constraints":
                items = tuple(Constraint.parse(item) if isinstance(item, str) else item for item in items)
            object.__setattr__(self, name, items)

    @property
    def statement(self) -> str:
        """The prompt with its constraints stated."""
        sentences = " ".join(constraint.sentence for constraint in self.constraints)
        return f"{self.prompt}\n{sentences}" if sentences else self.prompt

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
        return [*self.train, *self.validation, *self.test]

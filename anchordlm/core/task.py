"""A task, its parts (constraints, test cases, a project's files), and an env's splits."""

import csv
import json
import pickle
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Self

from anchordlm.core.canvas import Hole, Prompt, read_hole
from anchordlm.core.chat import Chat, Messages, append_line
from anchordlm.utils.digests import derive_seed
from anchordlm.utils.errors import InputError, errors_at, suggest
from anchordlm.utils.files import HOLE

LANGUAGES = ("python", "javascript", "cpp", "java", "go", "rust")
TEXT = "text"  # in place of a language, for an answer that is no program
_NOT_TASKS = "tasks must be a list of Tasks, strings, chats, Holes or rows with a 'prompt'. For one, pass [task]."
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
FORMATS = {
    "boxed": "in \\boxed{}",
    "hashes": "after ####",
    "sentence": 'after the words "The answer is"',
    "tags": "between <answer> and </answer>",
}
PYTHON_KINDS = ("construct", "call", "name")
COUNTED_KINDS = ("steps", "words", "lines", "characters")
KINDS = (*PYTHON_KINDS, "phrase", "lemma", "json_keys", "format", *COUNTED_KINDS)
Module = tuple[str, str, str]  # the name that it is imported by, its path in the project, and its source


@dataclass(frozen=True)
class Constraint:
    """A requirement on an answer, such as `Constraint("avoid", "call", "sorted")`.

    Attributes:
        rule: `use` or `avoid`. For a length, `min` or `max`.
        kind: `construct`, `call`, `name`, `phrase`, `lemma`, `json_keys`, `format`, or one of the lengths `steps`,
            `words`, `lines` and `characters`.
        value: What to use or avoid, or the bound on the length.
    """

    _stored_name = "Constraint"  # in fingerprints, which must survive a renaming

    rule: str
    kind: str
    value: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "value", str(self.value))
        rules = ("min", "max") if self.kind in COUNTED_KINDS else ("use", "avoid")
        if self.kind == "json_keys" and self.rule != "use":
            raise InputError(f"Constraint '{self}' must begin with use, as in 'use json_keys name, age'.")
        values = {"construct": CONSTRUCTS, "format": FORMATS}.get(self.kind, [self.value])
        checks = [("kind", self.kind, KINDS), ("rule", self.rule, rules), (self.kind, self.value, values)]
        for what, word, known in checks:
            if word not in known:
                raise InputError(f"Constraint '{self}' has an unknown {what} '{word}'. {suggest(word, known)}")
        parts = self.value.split(".") if self.kind == "call" else [self.value]
        if self.kind in PYTHON_KINDS and not all(part.isidentifier() for part in parts):
            raise InputError(f"Constraint '{self}' must end in a plain Python name, such as sorted.")
        if self.kind in COUNTED_KINDS and not (self.value.isdecimal() and len(self.value) < 10):
            raise InputError(f"Constraint '{self}' must end in a whole number.")
        if not self.value.strip():
            raise InputError(f"Constraint '{self}' needs a phrase.")
        if self.kind == "lemma" and not re.fullmatch(r"\w+(?:['-]\w+)*", self.value):
            raise InputError(f"Constraint '{self}' must end in one word. For several, write 'use phrase ...'.")
        if self.kind == "json_keys" and not (all(self.keys) and len(set(self.keys)) == len(self.keys)):
            raise InputError(f"Constraint '{self}' must name each key once, as in 'use json_keys name, age'.")

    def __str__(self) -> str:
        return f"{self.rule} {self.kind} {self.value}"

    @classmethod
    def parse(cls, text: str) -> "Constraint":
        """Read a constraint such as "use construct while". A phrase may be several words, in quotes or not."""
        if len(words := text.strip().split(maxsplit=2)) != 3:
            raise InputError(
                f"Constraint {text!r} must be three words, as in 'use construct while', 'avoid call sorted', "
                "'use phrase therefore' or 'max steps 4'."
            )
        rule, kind, value = words[0].lower(), words[1].lower(), words[2]
        if kind in ("phrase", "lemma"):
            value = _unquoted(value)
        return cls(rule, kind, value.lower() if kind in ("construct", "format") else value)

    @property
    def keys(self) -> list[str]:
        """The keys that `json_keys` asks for. Commas separate them, and quotes and a list's brackets are optional."""
        listed = " ".join(re.sub(r"^\[(.*)\]$", r"\1", self.value.strip()).split())
        (keys,) = csv.reader([listed or " "], skipinitialspace=True)
        return [_unquoted(key.strip()) for key in keys]

    @property
    def sentence(self) -> str:
        """The sentence that states this constraint in a prompt."""
        wanted = self.rule == "use"
        if self.kind in COUNTED_KINDS:
            unit = self.kind.removesuffix("s") if int(self.value) == 1 else self.kind
            layout = ", each on a line of its own" if self.kind == "steps" else ""
            return f"Write at {'least' if self.rule == 'min' else 'most'} {self.value} {unit}{layout}."
        if self.kind == "call":
            return f"{'Call' if wanted else 'Do not call'} {self.value}."
        if self.kind == "format":
            return f"{'Give' if wanted else 'Do not give'} the final answer {FORMATS[self.value]}."
        if self.kind == "json_keys":
            keys = ", ".join(json.dumps(key, ensure_ascii=False) for key in self.keys)
            return f"Reply with a JSON object that has the key{'s' if len(self.keys) > 1 else ''} {keys}."
        if self.kind == "lemma":
            return f"{'Use' if wanted else 'Do not use'} the word {self.value}."
        things = {"name": f"the name {self.value}", "phrase": f'the phrase "{self.value}"'}
        return f"{'Use' if wanted else 'Do not use'} {things.get(self.kind) or CONSTRUCTS[self.value]}."


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] + text[-1] in ('""', "''", "“”") else text


@dataclass(frozen=True)
class Cases:
    """Tests given as the inputs and outputs of a function or script. Build them with `Cases.of`.

    Attributes:
        count: The number of cases.
        inputs: The compressed inputs.
        outputs: The compressed outputs, or `None` to use the reference's.
        function: The function to call. It is empty for a script.
        tolerance: How far floats may differ.
        rule: An optional expression that replaces the usual comparison.
    """

    _stored_name = "Cases"  # in fingerprints, which must survive a renaming

    count: int
    inputs: bytes = field(repr=False)
    outputs: bytes | None = field(repr=False)
    function: str
    tolerance: float
    rule: str

    @classmethod
    def of(
        cls,
        inputs: Iterable[Any],
        outputs: Iterable[Any] | None = None,
        function: str = "",
        tolerance: float = 1e-6,
        rule: str = "",
    ) -> Self:
        """Check test cases and store them compressed.

        With a `function`, such as "f" or "Solution().f", each input is its arguments. Without one, it is a script's
        standard input. If `outputs` is left out, the task's reference is run to get them. `rule` replaces the usual
        comparison: it is a Python expression of `args`, `result` and `expected`, and may use `close`, `math`, `json`.
        """
        given, wanted = list(inputs), None if outputs is None else list(outputs)
        if not given or (wanted is not None and len(wanted) != len(given)):
            raise InputError(f"Cases need at least one input, and an output for each. There are {len(given)} inputs.")
        if function and not all(isinstance(value, list | tuple) for value in given):
            raise InputError(f"Each input of {function} must be a list or tuple of its arguments.")
        if not function and not all(isinstance(value, str) for value in [*given, *(wanted or [])]):
            raise InputError("A script's inputs and outputs must be text. To test a function, name it in `function`.")
        return cls(len(given), _pack(given), None if wanted is None else _pack(wanted), function, tolerance, rule)

    def pickles(self) -> list[bytes]:
        """Return the pickle of each input, and then of each output."""
        parts = filter(None, (self.inputs, self.outputs))
        return [value for packed in parts for value in pickle.loads(zlib.decompress(packed))]


def _pack(values: list[Any]) -> bytes:
    return zlib.compress(pickle.dumps([pickle.dumps(value) for value in values]), 1)


@dataclass(frozen=True)
class Project:
    """The files of a Python project around a hole.

    An answer replaces the characters `start` to `end` of the file at `path`, and the tests import that file.
    """

    _stored_name = "Project"  # in fingerprints, which must survive a renaming

    path: str
    start: int
    end: int
    modules: tuple[Module, ...] = field(repr=False)  # they run in the answer's process; the edited file is first
    test_modules: tuple[Module, ...] = field(repr=False)  # they run in the judge, where the answer can't read them

    def filled(self, text: str) -> str:
        """Return the source of the edited file, with `text` in its hole."""
        source = self.modules[0][2]
        return source[: self.start] + text + source[self.end :]


@dataclass(frozen=True)
class Task:
    """One problem to answer.

    A task is graded by at most one of `tests`, `cases`, `answer` and `verifier`. With none, only the rewards judge it.

    Attributes:
        task_id: A name that is unique across the splits.
        prompt: A string, or a list of chat messages.
        tests: Python statements that raise on a wrong answer, doctests, or whole test files. In another language, a
            test program in HumanEval-X's layout.
        reference: A right answer.
        setup: Code that runs after the answer, in its process, before the tests.
        constraints: `Constraint`s, or strings such as `"max words 80"`.
        alternatives: Other right answers.
        hole: A gap to fill. The answer is then the gap's text.
        cpu_seconds: The CPU limit. An answer always gets at least five times as long as a passing reference takes.
        memory_mb: The memory limit.
        metadata: Any other data, for your rewards.
        language: `python`, `javascript`, `cpp`, `java`, `go`, `rust`, or `text` for prose.
        starter: Code in the prompt that ends in an unfinished function. A reply may continue or restate it.
        harness: Helper code for the tests. It runs before them in their process, so the answer can't change it.
        cases: Tests given as inputs and outputs.
        answer: The right final answer.
        verifier: A function `(task, text)` that returns a bool or a `Verdict`. It runs outside the sandbox.
        problem: A name shared by tasks made from one problem. The statistics resample them together.
        stop: A reply is graded up to the first of these strings.
        project: The files around a hole, set by `python_project`.
        columns: The original data row, for TRL and verl rewards.
        row_number: The number of the data row, if that row had no `task_id`.
        draft: An answer for a reviser to start from.
        examples: Tests that a policy may run, in the form of `tests`. It never sees `tests` themselves.
    """

    task_id: str
    prompt: str | Messages
    tests: tuple[str, ...] = ()
    reference: str | None = None
    setup: str = ""
    constraints: tuple[Constraint, ...] = ()
    alternatives: tuple[str, ...] = ()
    hole: Hole | None = None
    cpu_seconds: float = 5.0
    memory_mb: int = 1024
    metadata: Mapping[str, Any] = field(default_factory=dict, hash=False)
    language: str = "python"
    starter: str = ""
    harness: str = ""
    cases: Cases | None = None
    answer: str | None = None
    verifier: Callable[["Task", str], Any] | None = field(default=None, hash=False)
    problem: str = ""
    stop: tuple[str, ...] = ()
    project: Project | None = None
    columns: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    row_number: int | None = field(default=None, repr=False, compare=False)
    draft: str | None = None
    examples: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        """Turn lists and lone strings into tuples, parse written constraints, and check the fields."""
        for name in ("tests", "examples", "constraints", "alternatives", "stop"):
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
        if not isinstance(self.draft, str | None):
            return f"has the draft {self.draft!r:.80}, which must be text."
        if self.language == TEXT and (self.tests or self.examples):
            return "has tests, which need a programming language. Leave `language` out for Python."
        if sum(map(bool, (self.tests, self.cases, self.answer is not None, self.verifier))) > 1:
            return "has more than one of tests, cases, answer and verifier. Keep one."
        if self.cases and (not self.is_python or (self.cases.outputs is None and not self.reference)):
            return "has cases, which need Python, and either outputs or a reference."
        for constraint in self.constraints:
            if constraint.kind in PYTHON_KINDS and not self.is_python:
                return f"isn't Python, which the constraint '{constraint}' needs. Try a phrase."
            if constraint.kind == "json_keys" and (self.tests or self.cases):
                return f"has tests for a program, so its answer can't meet '{constraint}'. Keep one of the two."
        return None

    def until_stop(self, text: str) -> str:
        """Cut a reply at the first of the task's stop strings."""
        return text[: min((at for stop in self.stop if (at := text.find(stop)) >= 0), default=None)]

    @property
    def is_named_by_row(self) -> bool:
        """Whether its id is the number of its row, because the data gave it none."""
        return self.row_number is not None and self.task_id == str(self.row_number)

    @property
    def is_code(self) -> bool:
        return self.answer is None and self.verifier is None and self.language != TEXT

    @property
    def is_python(self) -> bool:
        return self.is_code and self.language == "python"

    @property
    def has_verdict(self) -> bool:
        """Whether an answer gets a verdict of right or wrong."""
        return bool(self.tests or self.cases) or self.answer is not None or self.verifier is not None

    @property
    def is_open(self) -> bool:
        """Whether it has a hole whose length is still to be chosen."""
        return self.hole is not None and self.hole.is_open

    @property
    def statement(self) -> str | Messages:
        """The prompt with its constraints stated."""
        return append_line(self.prompt, self._constraint_sentences) if self.constraints else self.prompt

    @property
    def shown(self) -> Prompt:
        """The prompt or hole that a model is given, with the constraints stated.

        A hole in text gets them on a line above it. A hole in code already has them, in a comment.
        """
        if self.hole and self.constraints and self.language == TEXT:
            return replace(self.hole, prefix=f"{self._constraint_sentences}\n{self.hole.prefix}")
        return self.hole or self.statement

    @property
    def _constraint_sentences(self) -> str:
        """State each constraint in a sentence. Several words that must be used share one, which comes first."""
        words = [each for each in self.constraints if (each.rule, each.kind) == ("use", "lemma")]
        if len(words) < 2:
            return " ".join(constraint.sentence for constraint in self.constraints)
        others = [constraint.sentence for constraint in self.constraints if constraint not in words]
        return " ".join([f"Use the words {', '.join(word.value for word in words)}.", *others])

    @property
    def solutions(self) -> tuple[str, ...]:
        """Every known right answer."""
        return (self.reference, *self.alternatives) if self.reference else self.alternatives


@dataclass(frozen=True)
class Splits:
    """The tasks that an environment returns.

    Attributes:
        train: Tasks to learn from.
        validation: Tasks for choosing checkpoints and settings.
        test: Tasks to report results on.
        spare: Tasks in no split, such as few-shot examples. `check` and `score` still accept them.
    """

    train: Sequence[Task]
    validation: Sequence[Task]
    test: Sequence[Task]
    spare: Sequence[Task] = ()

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
    """Turn each bare prompt, or data set's row with a `prompt`, into a task with no verdict.

    The task's id is a hash of the item, so it is the same in any list. A row's other columns become its metadata.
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


def with_hole_length(item: Any, length: int | None) -> Any:
    """Fix the length of a task's or a prompt's hole, if it is still to be chosen. Anything else is returned as is."""
    if not (length and isinstance(item, Task | Hole) and item.is_open):
        return item
    if isinstance(item, Task):
        return replace(item, hole=with_hole_length(item.hole, length))
    return replace(item, length=length)


def noise_seed(seed: int, task: Task) -> int:
    """Return the seed of a task's denoising noise, which all arms share."""
    return derive_seed(seed, "evaluation", task.task_id)


def name_task_in_errors(task: Task) -> AbstractContextManager[None]:
    """Put the task's id before the message of any InputError that is raised in the block."""
    return errors_at(f"Task {task.task_id}")

"""What an evaluation runs: models, each with its cells. A training run's evaluation has one model and one policy."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from anchordlm.core.decoding import Decoding
from anchordlm.core.fingerprint import fingerprint
from anchordlm.core.limits import AnchorLimits
from anchordlm.core.task import Splits, Task
from anchordlm.evaluation.arm import Arm
from anchordlm.evaluation.settings import Entry, EvalSplit
from anchordlm.policy.card import PolicyCard
from anchordlm.utils.logging import log
from anchordlm.utils.seeds import derive_seed
from anchordlm.utils.validation import as_overrides


@dataclass(frozen=True, eq=False)
class EnvSpec:
    title: str
    splits: Splits
    settings: EvalSplit
    sweep: dict[str, Any] | None = None  # its place in a sweep of one of its options
    left_out: frozenset[str] = frozenset()  # the ids of held-out tasks that a policy has learned from

    @property
    def whole_split(self) -> Sequence[Task]:
        return getattr(self.splits, self.settings.split)

    @cached_property
    def tasks(self) -> Sequence[Task]:
        return sample([task for task in self.whole_split if task.task_id not in self.left_out], self.settings.tasks)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.whole_split)

    @cached_property
    def validation_fingerprint(self) -> str:
        return fingerprint(self.splits.validation)


@dataclass(frozen=True, eq=False)
class PolicySpec:
    title: str | None
    folder: Path
    card: PolicyCard

    @property
    def warm_start(self) -> Path:
        return self.folder.with_name("warm_start")


@dataclass(frozen=True)
class Cell:
    """A row of the table."""

    env: EnvSpec
    arm: type[Arm]
    policy: PolicySpec | None
    decoding: Decoding
    limits: AnchorLimits
    path: Callable[["Cell", int], Path]  # where a cell's rollouts with a seed are saved
    sweep: dict[str, Any] = field(default_factory=dict)  # what its setting changes in the decoding
    too_long: frozenset[str] = frozenset()  # the ids of tasks that the model's context can't hold, which fail

    @property
    def runnable(self) -> list[Task]:
        return [task for task in self.env.tasks if task.task_id not in self.too_long]

    @property
    def setting(self) -> str:
        return as_overrides(self.sweep)

    @property
    def names(self) -> tuple[str, str, str, str | None]:
        """Its env, setting, arm and policy."""
        return self.env.title, self.setting, self.arm.name, self.policy.title if self.policy else None

    @property
    def turn(self) -> int:
        """A scorer's cells run first, since its looks at each length of a hole then serve `none` too."""
        return 0 if self.policy and self.policy.card.scorer else 1

    def file(self, seed: int) -> Path:
        return self.path(self, seed)

    def search_file(self, seed: int) -> Path:
        """Where a tuned arm keeps each candidate's score on validation tasks."""
        return self.file(seed).with_stem(f"{self.file(seed).stem}_search")


@dataclass
class ModelSpec:
    """A backbone or a baseline, with its cells, and why any others can't be run."""

    entry: Entry
    template: str = ""
    longest: int = 0  # prompt and response, in a baseline's tokens
    cells: list[Cell] = field(default_factory=list)
    errors: list[Exception] = field(default_factory=list)
    journal: Path | None = None  # where its remembered rollouts are kept until its cells are done


def runnable_arms(
    arms: Sequence[type[Arm]], env: EnvSpec, policies: Sequence[PolicySpec], were_named: bool
) -> Iterator[tuple[type[Arm], PolicySpec | None]]:
    """Each arm, once for each policy that it uses. One that can't run is left out, and warned of if it was named."""
    for arm in arms:
        for policy in policies if policies and (arm.needs_policy or arm.is_tuned) else [None]:
            if reason := "there is no policy" if arm.needs_policy and not policy else arm.obstacle(env, policy):
                opening = f"On {env.title} the" if env.title else "The"
                (log.warning if were_named else log.info)(
                    "%s %s arm is left out, because %s.", opening, arm.name, reason
                )
            else:
                yield arm, policy


def prompt_template(tokenizer: Any) -> str:
    """What surrounds a prompt, for the report."""
    if not tokenizer.chat_template:
        return "<prompt>"
    turn = [{"role": "user", "content": "<prompt>"}]
    return tokenizer.apply_chat_template(turn, add_generation_prompt=True, enable_thinking=False, tokenize=False)


def sample(tasks: Sequence[Task], count: int | None) -> Sequence[Task]:
    """At most `count` tasks, in their order. They are the same for every seed, and a larger count keeps them."""
    if count is None:
        return tasks
    chosen = set(sorted((task.task_id for task in tasks), key=derive_seed)[:count])
    return [task for task in tasks if task.task_id in chosen]

"""Give any tasks constraints that their references satisfy."""

import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, Self

from pydantic import Field, model_validator

from anchordlm.core.chat import as_text
from anchordlm.core.task import COUNTED_KINDS, PYTHON_KINDS, Constraint, Splits, Task
from anchordlm.rewards.constraint_checks import code_features, has_phrase, length_in, meets_constraint
from anchordlm.rewards.maths.extraction import answer_formats
from anchordlm.rewards.parsing import is_valid
from anchordlm.rewards.programs import program
from anchordlm.utils.digests import derive_seed
from anchordlm.utils.errors import InputError
from anchordlm.utils.logging import log
from anchordlm.utils.validation import Settings

Kind = Literal["construct", "call", "name", "phrase", "format", "steps", "words", "lines", "characters"]
Feature = tuple[str, str]  # a kind and a value, such as ("call", "sorted")
_COMMON = 30  # of each kind, the commonest features are those worth banning
_ROOM = 1.25  # a bound on length is this many times the reference's length


class ConstraintSettings(Settings):
    """Which constraints to derive from the references.

    `kinds` defaults to all that suit the tasks. The kinds in `held_out` go only to test tasks, and to half of them.
    """

    kinds: list[Kind] | None = None
    held_out: list[Kind] = Field(default_factory=list)
    per_task: int = Field(default=1, gt=0, le=9)
    seed: int = 0

    @model_validator(mode="after")
    def _some_to_train_on(self) -> Self:
        if self.kinds is not None and not set(self.kinds) - set(self.held_out):
            raise ValueError("Every kind is held out, so training would see none. Add one to `kinds`.")
        return self


def derive_constraints(splits: Splits, settings: ConstraintSettings, of_holes: bool = False) -> Splits:
    """Add constraints to each task that its reference meets. A task with no reference, or none to offer, gets none.

    With `of_holes`, a constraint asks only for something that the hole's own text must supply.
    """
    options = _hole_options if of_holes else _options
    task_features = {task.task_id: _features(task) for task in splits.all if task.reference}
    if not task_features:
        raise InputError("env.constraints are drawn from references, and these tasks have none.")
    training = splits.train or splits.all
    tally = Counter(feature for task in training for feature in sorted(task_features.get(task.task_id, ())))
    common: dict[str, list[str]] = {}
    for (kind, value), _ in tally.most_common():
        common.setdefault(kind, []).append(value)

    def constrain(task: Task, is_test: bool) -> Task:
        rng = random.Random(derive_seed(settings.seed, "constraints", task.task_id))
        seen = [kind for kind in settings.kinds or _usual_kinds(task) if kind not in settings.held_out]
        unseen = is_test and bool(settings.held_out) and rng.random() < 0.5
        kinds = settings.held_out if unseen else seen
        drawn = []
        if task.reference:
            for kind in rng.sample(kinds, len(kinds)):
                if groups := list(filter(None, options(task, kind, task_features[task.task_id], common.get(kind, [])))):
                    drawn.append(rng.choice(rng.choice(groups)))
        task = replace(task, constraints=(*task.constraints, *drawn[: settings.per_task]))
        meeting = (
            text
            for text in task.alternatives
            if all(meets_constraint(task, rule, program(task, text)) for rule in drawn)
        )
        return replace(task, alternatives=tuple(meeting))

    result = Splits(*([constrain(task, name == "test") for task in tasks] for name, tasks in vars(splits).items()))
    given = {constraint.kind for task in result.all for constraint in task.constraints}
    if unused := [kind for kind in (*(settings.kinds or ()), *settings.held_out) if kind not in given]:
        raise InputError(
            f"No task could be given a constraint of the kind '{unused[0]}'. Drop it from env.constraints."
        )
    if not of_holes and (bare := sum(not task.constraints for task in result.all)):
        log.warning("%d tasks got no constraint, because their references offer none of the wanted kinds.", bare)
    return result


def _usual_kinds(task: Task) -> Sequence[Kind]:
    if task.is_code:
        return ("construct", "call", "name", "lines") if task.is_python else ("phrase", "lines")
    return ("phrase", "format", "steps", "words")


def _features(task: Task) -> set[Feature]:
    """Return all that a task's reference uses and that a constraint could name."""
    source = program(task, task.reference or "")
    phrases = {("phrase", word) for word in re.findall(r"(?<![\\\w])[a-z]{3,}\b", source.lower())}
    if task.is_python and is_valid(source):
        return phrases | {feature for feature in code_features(source) if "(" not in feature[1]}
    return phrases if task.is_code else phrases | {("format", name) for name in answer_formats(source)}


def _options(task: Task, kind: str, present: set[Feature], common: list[str]) -> list[list[Constraint]]:
    """List the constraints of a kind that the reference meets and the prompt doesn't settle, grouped by rule."""
    source = program(task, task.reference or "")
    if kind in PYTHON_KINDS and not task.is_python:
        return []
    if kind in COUNTED_KINDS:
        size = length_in(kind, source)
        bounds = {"max": size, "min": size} if kind == "steps" else {"max": int(_ROOM * size) + 1}
        lowest = {"max": 1, "min": 2}  # any less would ask for an empty answer, or for nothing
        return [[Constraint(rule, kind, str(bound))] for rule, bound in bounds.items() if bound >= lowest[rule]]
    used = _not_in_prompt(task, kind, sorted(value for each, value in present if each == kind))
    unused = [] if kind in ("format", "name") else [value for value in common[:_COMMON] if (kind, value) not in present]
    groups = [Constraint("use", kind, value) for value in used], [Constraint("avoid", kind, value) for value in unused]
    return [[rule for rule in group if meets_constraint(task, rule, source)] for group in groups]


def _not_in_prompt(task: Task, kind: str, values: list[str]) -> list[str]:
    """Drop the values that the prompt or the starter code already shows, since asking for them would add nothing."""
    if kind == "format":
        return values
    if kind == "construct":
        given = code_features(task.starter) if task.starter and is_valid(task.starter) else frozenset()
        return [value for value in values if (kind, value) not in given]
    shown = as_text(task.prompt) + task.starter
    return [value for value in values if not has_phrase(shown, value)]


def _hole_options(task: Task, kind: str, present: set[Feature], common: list[str]) -> list[list[Constraint]]:
    """List the constraints to use a construct, call or name whose word is in the hole and in no code around it."""
    assert task.hole and task.reference
    around = re.sub(r"(?m)^#.*", "", task.hole.prefix + task.hole.suffix)
    words = set(re.findall(r"\w+", task.reference)) - set(re.findall(r"\w+", around))
    values = [value for each, value in sorted(present) if each == kind and value.rpartition(".")[2] in words]
    return [[Constraint("use", kind, value) for value in values if kind in PYTHON_KINDS]]

"""Reward functions written for TRL or verl work unchanged. Their parameter names decide how they are called.

**TRL.** A function with `completions`, `prompts` or `completion_ids` can take those three, `trainer_state`,
`log_metric`, `log_extra`, and any column of the task file.

- A completion is normally a string. It is instead a list with one message if the prompt is a chat, or if `completions`
  is annotated as messages.
- Columns are passed unchanged, so values from a CSV file are strings. A task's `metadata`, `task_id`, `answer`,
  `reference` and `tests` are columns too.
- `completion_ids` include the end token. A model that is called over an API gives no token ids, so a reward that
  requires them is refused there.
- `None` or NaN adds nothing to the total. The rollout is left out if no reward has a value.
- In evaluations, `trainer_state.global_step` is the run's last step, or 1 in `compare`.
- Logged values are saved in the rollout's `extras`.

**verl.** A function with `solution_str` can also take `data_source`, `ground_truth` and `extra_info`. With
`solution_strs`, the names are plural and the values are lists. `ground_truth` is the first that exists of
`reward_model.ground_truth`, `ground_truth`, `answer`, `reference` and `solution`.
"""

import inspect
import os
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

from anchordlm.core.canvas import Anchor
from anchordlm.core.chat import as_messages
from anchordlm.core.task import Task
from anchordlm.utils.errors import RewardError, suggest

CONVENTIONS = (
    "(task, anchors, text), or (tasks, anchors, texts) for a batch; TRL's (completions, **kwargs); or verl's "
    "(data_source, solution_str, ground_truth, extra_info), or its plurals for a batch. The parameters' names say which"
)


class RewardInput(NamedTuple):
    """One text to be rewarded, with what it came from."""

    task: Task
    anchors: list[Anchor]
    text: str
    token_ids: Sequence[int] | None = None  # up to and including the first end token
    extras: dict[str, Any] | None = None  # where a reward's `log_extra` and `log_metric` write


def finished_state(steps: int) -> Any:
    """Return TRL's `trainer_state` for use outside training. It is the last step's, so all evaluations are alike."""
    return SimpleNamespace(
        global_step=steps,
        max_steps=steps,
        epoch=1.0,
        num_train_epochs=1,
        log_history=[],
        is_world_process_zero=int(os.environ.get("RANK", "0")) == 0,
        is_local_process_zero=int(os.environ.get("LOCAL_RANK", "0")) == 0,
    )


@dataclass(frozen=True)
class Convention:
    """anchordlm's own convention, and the base of the others. The function is called with (task, anchors, text)."""

    signature: inspect.Signature  # without the parameters that options fill
    is_batched: bool
    # Whether a result of None or NaN adds nothing to the total. Otherwise None leaves the rollout unscored.
    may_abstain: ClassVar[bool] = False
    positional_count: ClassVar[int] = 3  # the arguments that it passes by position; the others pass only keywords

    @property
    def needs_token_ids(self) -> bool:
        return False

    def check(self, task: Task) -> None:
        """Raise if the function needs something that this task lacks."""

    def call(self, function: Callable[..., Any], responses: Sequence[RewardInput], state: Any) -> Any:
        """Call the function on a batch or, if it isn't batched, on the only response."""
        rows = [(response.task, response.anchors, response.text) for response in responses]
        if self.is_batched:
            return function(*map(list, zip(*rows, strict=True)))
        return function(*rows[0])

    def _call_by_keyword(self, function: Callable[..., Any], given: dict[str, Any]) -> Any:
        """Pass the keywords that the function takes. Its options win over columns of the same names, as in verl."""
        accepted = {name: value for name, value in given.items() if self._accepts(name)}
        return function(**accepted | getattr(function, "keywords", {}))

    def _accepts(self, name: str) -> bool:
        parameters = self.signature.parameters
        return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())

    def _required(self) -> list[str]:
        return [
            name
            for name, each in self.signature.parameters.items()
            if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]


class TrlConvention(Convention):
    """The convention of `GRPOTrainer`: keywords, each of which holds a list with an item for each completion."""

    may_abstain = True
    positional_count = 0
    _KEYWORDS = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")

    @property
    def needs_token_ids(self) -> bool:
        return "completion_ids" in self._required()

    def check(self, task: Task) -> None:
        known = task_columns(task)
        for name in self._required():
            if name not in self._KEYWORDS and name not in known:
                raise RewardError(
                    f"takes '{name}', which is neither an option nor a column of task {task.task_id}. "
                    f"{suggest(name, known)}"
                )

    def call(self, function: Callable[..., Any], responses: Sequence[RewardInput], state: Any) -> Any:
        rows = [task_columns(response.task) for response in responses]
        names = dict.fromkeys(name for row in rows for name in row if self._accepts(name))
        given: dict[str, Any] = {name: [deepcopy(row.get(name)) for row in rows] for name in names}
        for name in ("prompt", "completion", "completion_ids"):  # TRL keeps these columns back
            given.pop(name, None)

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for response, value in zip(responses, values, strict=True):
                if response.extras is not None:
                    response.extras[column] = value

        prompts, completions = zip(*map(self._prompt_and_completion, responses), strict=True)
        given["prompts"], given["completions"] = list(prompts), list(completions)
        given["trainer_state"], given["log_extra"] = state, log_extra
        given["log_metric"] = lambda name, value: log_extra(name, [value] * len(responses))
        if all(response.token_ids is not None for response in responses):
            given["completion_ids"] = [list(response.token_ids or ()) for response in responses]
        return self._call_by_keyword(function, given)

    def _prompt_and_completion(self, response: RewardInput) -> tuple[Any, Any]:
        """Return both as text, or as messages if the task is a chat or the function's types ask for those."""
        declared = self.signature.parameters.get("completions")
        wants_messages = declared is not None and "dict" in str(declared.annotation).lower()
        if isinstance(response.task.prompt, str) and not wants_messages:
            return response.task.prompt, response.text
        return deepcopy(as_messages(response.task.prompt)), [{"role": "assistant", "content": response.text}]


class VerlConvention(Convention):
    """The convention of verl's `compute_score`: four keywords, which are in the plural for a batch."""

    positional_count = 0
    _KEYWORDS = ("data_source", "solution_str", "ground_truth", "extra_info")

    def check(self, task: Task) -> None:
        given = [self._keyword(name) for name in self._KEYWORDS]
        for name in self._required():
            if name not in given:
                raise RewardError(f"takes '{name}', but verl passes {', '.join(given)}. Give it in `options`.")

    def call(self, function: Callable[..., Any], responses: Sequence[RewardInput], state: Any) -> Any:
        given = {}
        for name, values in zip(self._KEYWORDS, zip(*map(self._row, responses), strict=True), strict=True):
            given[self._keyword(name)] = list(values) if self.is_batched else values[0]
        return self._call_by_keyword(function, given)

    def _keyword(self, name: str) -> str:
        return f"{name}s" if self.is_batched else name

    @staticmethod
    def _row(response: RewardInput) -> tuple[Any, ...]:
        row, truth = task_columns(response.task), ground_truth(response.task)
        return row.get("data_source"), response.text, deepcopy(truth), deepcopy(row.get("extra_info") or {})


def ground_truth(task: Task) -> Any:
    """Return a task's right answer from wherever verl, TRL or anchordlm keeps it, or None if it has none."""
    row = task_columns(task)
    model = row.get("reward_model")
    truths = (
        model.get("ground_truth") if isinstance(model, Mapping) else None,
        row.get("ground_truth"),
        task.answer,
        row.get("answer"),
        task.reference,
        row.get("solution"),
    )
    return next((each for each in truths if each is not None), None)


def task_columns(task: Task) -> Mapping[str, Any]:
    """Return a task as a row of a data set: its file's own columns, then its metadata, then its fields."""
    fields = {"task_id": task.task_id, "answer": task.answer, "reference": task.reference, "tests": list(task.tests)}
    given = {name: value for name, value in fields.items() if value not in (None, [])}
    return ChainMap(task.columns, task.metadata, given)  # type: ignore[arg-type]


def find_convention(signature: inspect.Signature) -> Convention | None:
    """Return the convention that a function with these parameters follows, or None if it fits none."""
    names = signature.parameters.keys()
    ours = _own_convention(signature)
    if ours and ("anchors" in names or list(names)[:1] == ["tasks"]):
        return ours
    if names & {"solution_str", "solution_strs"}:
        return VerlConvention(signature, is_batched="solution_strs" in names)
    takes_only_keywords = [each.kind for each in signature.parameters.values()] == [inspect.Parameter.VAR_KEYWORD]
    if names & {"prompts", "completions", "completion_ids"} or takes_only_keywords:
        return TrlConvention(signature, is_batched=True)
    return ours


def _own_convention(signature: inspect.Signature) -> Convention | None:
    """Return anchordlm's convention, if the function takes three arguments whose names could stand for ours.

    Short forms such as (t, a, x) and (_, _anchors, text) can. A function of (prompt, completion, answer) is refused,
    since it would run on the wrong things.
    """
    try:
        names = list(signature.bind_partial(None, None, None).arguments)
    except TypeError:
        return None
    if len(names) == 3:
        task, anchors, text = map(_stands_for, names, ("task", "anchor", "text"))
        if not (anchors or (task and text)):
            return None
    return Convention(signature, is_batched=names[0] == "tasks")


def _stands_for(name: str, word: str) -> bool:
    return word in name or word.startswith(name.strip("_"))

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
    """Repair a wrong Python program. A task has a `draft`, `examples` that a policy may run, and hidden `tests`.

    The drafts come from one of five places:

    - **Your own file**, in `data`. It has the fields and options of `code`, plus `draft` and optional `examples`.
    - **Planted faults**, with a `source` such as `mbpp`. Our own mutations change a value, operator, variable, function
      or indent, or add or remove code. A draft is kept if it fails both its examples and its tests. Each problem keeps
      its split.
    - **HumanEvalFix** (Muennighoff et al., 2023), with `source: humanevalfix`. People wrote the faults in its 164 test
      tasks. `data` defaults to `bigcode/humanevalpack`.
    - **A model's replies** to the tasks of the env `source`. The option `replies` names files with `task_id` and `text`
      or `completion`, such as a run's `rollouts.jsonl`.
    - **Solutions to HumanEval-style problems**, in `data`. All become test tasks. Each record has HumanEval's fields,
      the examples in `given_tests`, and the draft in `solution`. `data` may be a list or a glob pattern.

    For the last two, `drafts` selects the `wrong` ones (the default), the `right` ones or `all`, by running the tests.
    References from HumanEvalFix or HumanEval-style records are checked. A reference that fails the tests is removed. If
    it fails only an example, the example is removed. In both cases the task is kept, and `metadata["flaws"]` says what
    was wrong.

    Where possible, the problem's description becomes the draft's docstring. Drafts from your own file are left
    unchanged. Drafts of one problem count once in the statistics. Planted faults take these options:

    - `faults_per_problem` (4) is the number of drafts for each training problem.
    - `validation` and `test` are the numbers of tasks in those splits. The default is one for each problem.
    - `validation_kinds` lists the kinds of fault used only in validation. The defaults are `wrong_initial_value`,
      `wrong_assignment`, `wrong_target`, `wrong_method`, `missing_clause`, `excess_clause` and `over_indented`. With
      `[]`, every split has every kind. A task's kind is in `metadata["kind"]`.
    - `two_faults` (0) is the share of drafts with two faults.
    - `max_program_chars` (2000) leaves out longer references.

    Args:
        source: An env of whole Python programs with tests, or `humanevalfix`.
        cpu_seconds: The default is 5 for your own file, 0.1 for planted faults, and otherwise 1.
        **options: The options above. Any others go to `source`.
    """
    # A loader runs the drafts to choose among them, so it needs the limit too.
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

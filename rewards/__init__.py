"""A reward is a function that scores a rollout. Training uses the weighted sum of the recipe's rewards.

Each reward is also reported separately, under its `label` if it has one. With `weight: 0` it is only measured. To catch
errors early, each reward is run on up to 20 tasks before the backbone loads. Name your own as `file.py:function`, as
`module:function`, or by an entry point in the group `anchordlm.rewards`.

**Arguments.** A reward takes `(task, anchors, text)`: the `Task`, the list of `Anchor`s as they were pinned, and the
response or the hole's text, anchors included. If the first parameter is called `tasks`, it takes three lists and
returns a list. It may be `async`.

**Results.** Return a number, or `None` to leave the rollout out of the update. In a dict, `score` is the reward, and
other numbers are reported as `NAME/KEY`. If a reward raises or returns NaN, the run stops at a checkpoint. Repeat the
command to resume it. Keep rewards free of state, or a resumed run will differ from an unbroken one.

**Options.** A reward's `options` are passed as keywords. If your reward needs a model, name a class or a factory
function that loads it. Each process calls that once with the options, and uses the result as the reward. An option that
starts with `./` or `../` is a path from the recipe's folder.

**Running code.** Rewards run outside the sandbox. Run model-written code only through `run_tests`, `run_all` or
`verdicts` from `anchordlm.rewards`. For tests of your own, pass them `dataclasses.replace(task, tests=[...])`.

**Tasks with no verdict.** A task without tests, an answer or a verifier has no verdict of right or wrong. The results
then report the total reward instead of a success rate. `tests`, `share_passed`, `success` and the `score` command
refuse such tasks.
"""

from collections.abc import Sequence

from anchordlm.core.canvas import Anchor
from anchordlm.core.task import Task
from anchordlm.rewards.constraint_checks import meets_constraint
from anchordlm.rewards.execution import Verifier, run_all, run_tests, verdicts
from anchordlm.rewards.maths.extraction import final_answer, last_stated_answer
from anchordlm.rewards.parsing import is_valid
from anchordlm.rewards.programs import program
from anchordlm.rewards.sandbox.isolation import isolation
from anchordlm.rewards.sandbox.protocol import Status, Verdict

__all__ = [
    "Status",
    "Verdict",
    "constraints",
    "final_answer",
    "isolation",
    "program",
    "run_all",
    "run_tests",
    "share_passed",
    "success",
    "syntax",
    "tests",
    "verdicts",
]


def tests(task: Task, anchors: Sequence[Anchor], text: str) -> float | None:
    """Return 1 if every test passes or the final answer is right, and otherwise 0.

    The result is `None` if the answer couldn't be judged, as after a fault in the grader.
    """
    status = run_tests(task, text)
    return float(status is Status.PASSED) if status.is_judged else None


def share_passed(
    tasks: Sequence[Task], anchors: Sequence[Sequence[Anchor]], texts: Sequence[str]
) -> list[float | None]:
    """Return the share of each task's tests that pass.

    After three timeouts or crashes, the remaining tests count as failed. In the env `repobench`, a wrong answer scores
    its edit similarity. In `repoqa`, it scores its BLEU if it is closest to the right function. In
    `reasoning_gym`, it is the library's score, with any partial credit.
    """
    results = verdicts(tasks, texts)
    failed = [row for row, verdict in enumerate(results) if verdict.status is not Status.PASSED]
    again = verdicts([tasks[row] for row in failed], [texts[row] for row in failed], every=True)
    for row, verdict in zip(failed, again, strict=True):
        results[row] = verdict
    return [verdict.share if verdict.status.is_judged else None for verdict in results]


def syntax(task: Task, anchors: Sequence[Anchor], text: str) -> float | None:
    """Return 1 if the program compiles, and otherwise 0.

    In maths and puzzles, a reply gets 1 if it marks its final answer, as with `####`. In `repobench`, `repoqa` and
    `swebench`, it gets 1 if it contains an answer, right or wrong.
    """
    source = program(task, text)
    if task.is_python:
        return float(is_valid(source))
    if isinstance(task.verifier, Verifier):
        return float(bool(task.verifier.answer(source).strip()))
    if not task.is_code:
        stated = last_stated_answer(source)
        return float(bool(stated and stated.format))
    status = run_tests(task, text)
    return None if status is Status.GRADER_FAULT else float(status is not Status.SYNTAX_ERROR)


def constraints(task: Task, anchors: Sequence[Anchor], text: str) -> float:
    """Return the share of the task's constraints that hold, or 1 if it has none."""
    if not task.constraints:
        return 1.0
    source = program(task, text)
    return sum(meets_constraint(task, constraint, source) for constraint in task.constraints) / len(task.constraints)


def success(task: Task, anchors: Sequence[Anchor], text: str) -> float | None:
    """Return 1 if the tests pass and every constraint holds, and otherwise 0.

    Prefer this to the sum of `tests` and `constraints`, since an anchor can meet a constraint just by pasting it.
    """
    passed = tests(task, anchors, text)
    return passed and float(constraints(task, anchors, text) == 1)

"""Grade replies with reasoning-gym's own scorers, which run in the sandbox."""

import math
from dataclasses import dataclass, field
from typing import Any

from anchordlm.core.task import Task
from anchordlm.rewards.execution import SandboxedVerifier, call_in_sandbox
from anchordlm.rewards.replies import without_thinking
from anchordlm.rewards.sandbox.protocol import Status, Verdict

_CLOSING_TAG = "</answer>"


@dataclass(frozen=True)
class GymScorer(SandboxedVerifier):
    """The verifier of one reasoning-gym item. A reply passes with a score of 1, and its `share` is the score."""

    _stored_name = "GymScorer"  # in fingerprints, which must survive a renaming
    module = "gym"

    kind: str
    config: Any = field(hash=False)  # the library's dataclass, since some scorers read it
    version: str  # the library's, so that saved grades aren't reused after an upgrade
    entry: bytes = field(repr=False)  # the item's pickle, which only the sandbox loads

    def __call__(self, task: Task, text: str) -> Verdict:
        answer = stated_answer(text)
        arguments = (self.kind, self.config, self.entry, answer)
        verdict, score = call_in_sandbox(self.module, "score", arguments, task.cpu_seconds, task.memory_mb)
        if verdict.status is Status.GRADER_FAULT:
            return verdict
        status: Status
        if verdict.status is not Status.PASSED:
            status, detail, score = verdict.status, f"the scorer failed: {verdict.detail}", 0.0
        elif not (isinstance(score, float) and math.isfinite(score)):
            status, detail, score = Status.EXCEPTION, f"the scorer returned {score!r:.100}", 0.0
        elif self.kind == "complex_arithmetic" and "nan" in answer.lower():  # its scorer gives NaN full marks
            status, detail, score = Status.WRONG_ANSWER, f"{answer!r:.100} is not a number", 0.0
        elif score == 1:
            status, detail = Status.PASSED, ""
        else:
            status, detail = Status.WRONG_ANSWER, f"{answer!r:.100} scores {score:.3g}"
        return Verdict(status, detail, score, verdict.cpu_seconds, measures={"score": score})


def stated_answer(text: str) -> str:
    """Return what the last answer tags hold, as the library finds it, or else the whole reply after any thinking."""
    from reasoning_gym.utils import extract_answer  # an optional dependency

    # The library's search takes quadratic time on opening tags that are never closed, so those are cut off.
    closed = "".join(text.rpartition(_CLOSING_TAG)[:2])
    tagged: str | None = extract_answer(closed)
    return without_thinking(text).strip() if tagged is None else tagged

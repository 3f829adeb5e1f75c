"""The engine that denoises and grades rollouts."""

import threading

from anchordlm import Decoding, Task
from anchordlm.rewards.grader import Grader
from anchordlm.rewards.reward import RewardSettings
from anchordlm.rollouts.engine import RolloutEngine


def test_a_batch_is_graded_while_the_next_is_denoised(conformance, monkeypatch):
    backbone, graded, overlapped = conformance("llada"), threading.Event(), []
    tasks = [Task(str(n), f"prompt {n}", verifier=lambda task, text: graded.set()) for n in range(2)]
    monkeypatch.setattr(RolloutEngine, "overlaps", True)
    engine = RolloutEngine(backbone, Decoding(length=4, steps=1), Grader([RewardSettings(name="tests")]), batch_size=1)
    with backbone.model.model.norm.register_forward_hook(
        lambda *_: overlapped.append(bool(overlapped) and graded.wait(10))
    ):
        rollouts = engine.denoise(tasks, [[], []], [0, 1])
    assert overlapped == [False, True]
    assert [grade.reward for grade in engine.grade(tasks, rollouts)] == [0, 0]

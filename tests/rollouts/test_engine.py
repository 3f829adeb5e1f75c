"""The engine that denoises and grades rollouts."""

import threading

from anchordlm import Decoding, Hole, Task, denoise
from anchordlm.policy.proposals import Proposal
from anchordlm.rewards.grader import Grader
from anchordlm.rewards.reward import RewardSettings
from anchordlm.rollouts.engine import RolloutEngine


def test_a_batch_is_graded_while_the_next_is_denoised(conformance):
    backbone, graded, overlapped = conformance("llada"), threading.Event(), []
    tasks = [Task(str(n), f"prompt {n}", verifier=lambda task, text: graded.set()) for n in range(2)]
    engine = RolloutEngine(backbone, Decoding(length=4, steps=1), Grader([RewardSettings(name="tests")]), batch_size=1)
    with backbone.model.model.norm.register_forward_hook(
        lambda *_: overlapped.append(bool(overlapped) and graded.wait(10))
    ):
        rollouts = engine.denoise(tasks, [[], []], [0, 1], tasks)
    assert overlapped == [False, True]
    assert [grade.reward for grade in engine.grade(tasks, rollouts)] == [0, 0]


def test_an_answer_that_is_cut_at_a_stop_string_is_graded_once(conformance):
    backbone, decoding, seen = conformance("llada"), Decoding(length=8, steps=1), []
    prompts = [f"prompt {n}" for n in range(3)]
    texts = [rollout.text for rollout in denoise(backbone, prompts, decoding)]
    tasks = [
        Task(prompt, prompt, verifier=lambda task, text: seen.append(text), stop=(text[-1],))
        for prompt, text in zip(prompts, texts, strict=True)
    ]
    RolloutEngine(backbone, decoding, Grader([RewardSettings(name="tests")]), batch_size=1).run(tasks, 0)
    assert sorted(seen) == sorted(text[: text.index(text[-1])] for text in texts)


def test_a_hole_whose_length_a_policy_chose_is_graded_once(conformance):
    seen, grader = [], Grader([RewardSettings(name="tests")])
    holes = [Hole(f"x{n} = ", "\n", (1, 4)) for n in range(4)]
    tasks = [Task(hole.prefix, "", hole=hole, verifier=lambda task, text: seen.append(text)) for hole in holes]
    engine = RolloutEngine(conformance("llada"), Decoding(), grader, batch_size=1)
    engine.run(tasks, 0, lambda tasks: [Proposal("", length=2)] * len(tasks))
    assert len(seen) == 4

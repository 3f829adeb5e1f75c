import pytest
import torch

from anchordlm import Anchor, Decoding, Task, denoise
from anchordlm.evaluation.anchor_probes import graded_map, map_rollouts, sink_and_flow
from anchordlm.rewards.grader import Grader
from anchordlm.rewards.reward import RewardSettings
from anchordlm.rollouts.engine import RolloutEngine

TASK = Task("t", "a + b", verifier=lambda task, text: text.startswith("z"))


@pytest.fixture
def engine(backbone):
    return RolloutEngine(backbone, Decoding(length=5, steps=2), Grader([RewardSettings(name="tests")]), None)


def test_the_sink_and_the_shift_agree_with_full_logits(engine, backbone):
    canvas, (z,) = backbone.codec.canvas("a + b", 5), backbone.codec.encode("z")

    def predicted(pinned):
        row = [z if at in pinned else backbone.codec.mask_id for at in range(5)]
        logits = backbone.logits(torch.tensor([[*canvas.before, *row, *canvas.after]]))[0, len(canvas.before) :][:5]
        return backbone.writable(logits, torch.zeros(5)).softmax(-1)

    found, plain = sink_and_flow(engine, [TASK, TASK], [[Anchor("z", 1)], []]), predicted([])
    assert found["sink"]["confidence"] == pytest.approx(plain.max(-1).values.tolist(), abs=1e-4)
    assert found["sink"]["entropy"] == pytest.approx(
        torch.distributions.Categorical(plain).entropy().tolist(), abs=1e-3
    )
    assert (found["flow"]["offsets"], found["flow"]["counts"]) == ([-1, 1, 2, 3], [1] * 4)
    gained = (predicted([1]) - plain).clamp(min=0).sum(-1)
    assert found["flow"]["shift"] == pytest.approx(gained[[0, 2, 3, 4]].tolist(), abs=1e-4)


def test_the_map_holds_each_rollouts_reward(engine, backbone):
    found = graded_map(map_rollouts(engine, TASK, [Anchor("zq", 1)], 3), TASK, engine.grader)
    assert found["positions"] == [0, 1, 2, 4]
    texts = [denoise(backbone, [TASK], engine.decoding, [[Anchor("zq", at)]])[0].text for at in range(3)]
    assert found["rewards"] == [[*(text.startswith("z") for text in texts), None]] and found["rewards"][0][0] == 1

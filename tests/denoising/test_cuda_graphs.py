"""CUDA graphs, on the CPU: a stand-in records a pass's operators, and replays them without running its Python."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from anchordlm import Anchor, Decoding, denoise, load_backbone
from anchordlm.backbones.backbone import add_denoiser, add_weight_head, denoiser_shape

NOT_RECORDABLE = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "equal", "lift_fresh"}  # they use the host


class FakeGraph(TorchDispatchMode):
    """As in a real graph, a replay reads and writes the very tensors that were recorded."""

    def __init__(self):
        super().__init__()
        self.calls, self.replays = [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.overloadpacket.__name__ not in NOT_RECORDABLE
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, result))
        return result

    def replay(self):
        self.replays += 1
        for operator, args, kwargs, result in self.calls:
            for recorded, fresh in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if torch.is_tensor(recorded) and recorded.data_ptr() != fresh.data_ptr():
                    recorded.copy_(fresh)


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that the test has recorded."""
    recorded = []

    @contextmanager
    def record(graph, **_):
        recorded.append(graph)
        with monkeypatch.context() as patch, graph:
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            yield

    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeGraph)
    monkeypatch.setattr(torch.cuda, "graph", record)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    return recorded


def assert_replays_change_nothing(backbone, graphs, **settings):
    decoding = Decoding(length=16, temperature=1.0, **settings)
    for job in ((["a prompt", "a prompt!"], decoding, [[Anchor("if", 3)], []]), (["alone"], decoding)):
        graphs.clear()
        assert denoise(replace(backbone, cuda_graphs=True), *job) == denoise(backbone, *job)
        assert max(graph.replays for graph in graphs) > 1


@pytest.mark.parametrize(
    ("family", "cache"), [("llada", None), ("llada", "dual"), ("dream", "prefix"), ("nemotron", None)]
)
def test_replays_change_no_rollout(conformance, graphs, family, cache):
    assert_replays_change_nothing(conformance(family), graphs, block=8, cache=cache, schedule="even")


def test_a_replay_gives_a_denoisers_states_and_fresh_anchor_weights(conformance, graphs):
    backbone = load_backbone(conformance("dream").name, "cpu")
    model, backbone.codec.predicts_weights = backbone.model, True
    torch.manual_seed(0)
    for part in (add_denoiser(model, denoiser_shape(model.config, 1)), add_weight_head(model)):
        for weight in part.parameters():
            torch.nn.init.normal_(weight, std=0.3)
    assert_replays_change_nothing(backbone, graphs, order="anchor_weights")

import runpy
from pathlib import Path

import torch

SCRIPT = str(Path(__file__).parents[1] / "scripts/benchmark_sampler.py")


def test_the_tiny_shape_prints_a_full_row(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [SCRIPT, "tiny", "--device", "cpu", "--repeats", "1"])
    runpy.run_path(SCRIPT, run_name="__main__")
    header, _, row = capsys.readouterr().out.splitlines()[2:]
    assert row.startswith("| tiny |")
    assert row.count("|") == header.count("|")


def test_the_trunk_and_the_sampler_make_the_same_bidirectional_passes():
    script = runpy.run_path(SCRIPT)
    backbone, (setting,) = script["random_backbone"]("tiny", torch.device("cpu")), script["TINY_SETTINGS"]
    first, second = backbone.logits(torch.tensor([[1, 2], [1, 3]]))[:, 0]
    assert not torch.allclose(first, second, atol=1e-5)

    shapes = []
    backbone.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    script["compare"](backbone, setting, repeats=1)
    jobs, rounds = 3, 2
    assert shapes == [(setting.batch, setting.prompt + setting.length)] * setting.steps * jobs * rounds

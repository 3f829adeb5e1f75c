import inspect
import re

import torch

from anchordlm import Decoding, Hole, denoise
from anchordlm.evaluation.measures import estimate_nats


def test_each_chosen_row_is_timed_at_two_sizes(benchmark, script, python, model_folder, finished_run, monkeypatch):
    interfaces, ran = script("benchmarks.interfaces"), []

    def forked(arguments, folder):
        job = python(*arguments, cwd=folder).wait()
        assert job.returncode == 0, job.stderr
        ran.append(job.stdout)

    names = ["denoise", "score", "generate-writer"]
    monkeypatch.setattr(interfaces, "python", forked)
    monkeypatch.setitem(interfaces.MODELS, "bert", model_folder("modernbert"))
    for name in names:
        monkeypatch.setitem(interfaces.ROWS, name, interfaces.ROWS[name]._replace(small=2))
    header, _, *lines = benchmark("interfaces", *names, "--tiny", finished_run).strip().splitlines()
    rows = [dict(zip(header.split(" | "), line.split(" | "), strict=True)) for line in lines]
    assert [row["| Feature"] for row in rows] == [f"| `{name}`" for name in names]
    assert all(re.fullmatch(r"[\d.]+, [\d.]+", row["Seconds"]) for row in rows)
    assert rows[1]["Backbone"] == "0%" and "100.0%" in ran[3]
    assert [len(replies.splitlines()) for replies in ran[-2:]] == [2, 20]


def test_an_unknown_row_is_one_line(script, capsys):
    assert script("dispatch").main("benchmark", ["interfaces", "nothing"]) == 2
    assert capsys.readouterr().err.startswith("Error: There is no row nothing.")


def test_the_backbones_passes_are_told_from_those_of_other_models(script, backbone):
    activity, seen = script("benchmarks.timed").activity, []
    with backbone.model.base_model.register_forward_hook(lambda *_: seen.append(activity(inspect.currentframe()))):
        denoise(backbone, [Hole("a", "b")], Decoding(length=1))
        estimate_nats(backbone, [{"ids": [3, 50, 1], "start": 1, "tokens": 1, "weights": [0.0]}], 1)
        backbone.model(torch.tensor([[3, 50, 1]]))
    assert [*seen, activity(inspect.currentframe())] == ["backbone", "backbone", "models", "rest"]

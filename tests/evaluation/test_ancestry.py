import json

import pytest
import torch
from typer.testing import CliRunner

from anchordlm import InputError, Task
from anchordlm.cli import app
from anchordlm.evaluation import ancestry

CODE = "def add(xs):\n    for x in xs:\n        if x:\n            return z\n"


def last_target(codec):
    targets = ancestry.find_targets([Task("t", "p", reference=CODE)], codec, 99, 3, 0)
    return max(targets, key=lambda target: target.own.start)


def test_ancestors_are_the_heads_of_the_enclosing_nodes_and_are_revealed_in_order(backbone):
    target = last_target(backbone.codec)

    def words(positions):
        return backbone.codec.decode([target.ids[at] for at in sorted(positions)]).replace(" ", "")

    assert [words(span) for span in (target.own, *target.ancestors)] == ["z", "return", "if", "for", "def"]
    shown = ancestry.revealed(target, 0.85, 3, 0)
    added = {key: positions - shown["random", 0] for key, positions in shown.items()}
    assert [words(added[order, 2]) for order in ("nearest", "outermost")] == ["ifreturn", "deffor"]
    assert len(added["random", 3]) == len(added["nearest", 3]) and added["random", 2] < added["random", 3]
    assert not shown["random", 3] & {at for span in (target.own, *target.ancestors) for at in span}


@pytest.mark.parametrize("name", ["masked LM", "dream"])
def test_the_points_agree_with_full_logits(backbone, conformance, name):
    subject = conformance(name) if name == "dream" else backbone
    target = ancestry.Target("t", list(range(20, 32)), range(9, 11), [range(7, 8), range(4, 6), range(1)])
    canvas = subject.codec.canvas(ancestry.Hole("", ""), 12)
    for point in ancestry.probe(subject, [target] * 2, 2, 0):
        visible = ancestry.revealed(target, point["noise"], 2, 0)[point["order"], point["revealed"]]
        row = [token if at in visible else subject.codec.mask_id for at, token in enumerate(target.ids)]
        logits = subject.logits(torch.tensor([[*canvas.before, *row, *canvas.after]]))[0, len(canvas.before) + 9]
        expected = subject.writable(logits[None], torch.tensor([True]))[0].log_softmax(0)[29]
        assert point["log_probability"] == pytest.approx(expected.item(), abs=1e-3)


def test_the_targets_of_one_task_count_once_in_the_interval(backbone):
    def interval(tasks):
        spans = range(9, 11), [range(7, 8)]
        targets = [ancestry.Target(str(n % tasks), list(range(20 + n, 32 + n)), *spans) for n in range(10)]
        return ancestry.probe(backbone, targets, 1, 0)[1]["gain_interval"]

    low, high = interval(10)
    assert low < high and interval(2) is None


def test_the_command(model_folder, tmp_path):
    command = ["probe", "ancestry", "--backbone", model_folder("bert"), "--env", "generated", "test=3", "train=1"]
    command += ["--targets", "3", "--out", str(tmp_path)]
    assert "outermost" in CliRunner().invoke(app, command, catch_exceptions=False).stdout
    assert (tmp_path / "ancestry.png").read_bytes().startswith(b"\x89PNG")
    assert len(json.loads((tmp_path / "ancestry.json").read_text())["points"]) == 2 * 3 * 4
    with pytest.raises(InputError, match="already holds"):
        CliRunner().invoke(app, command, catch_exceptions=False)

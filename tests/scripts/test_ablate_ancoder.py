import runpy
from pathlib import Path

import pytest
from scipy.stats import ttest_rel

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "scripts/ablate_ancoder.py"))


def test_a_gain_has_the_paired_t_interval():
    ours, theirs = [81.0, 77.5, 90.2, 84.0], [70.0, 79.0, 80.4, 83.0]
    low, high = ttest_rel(ours, theirs).confidence_interval()
    mean, margin = map(float, SCRIPT["gain"](ours, theirs).split(" ± "))
    assert (mean - margin, mean + margin) == pytest.approx((low, high), abs=0.11)


def test_the_best_order_is_chosen_on_validation_tasks():
    run = {order: {"validation": [50, 50], "rate": 99} for order in SCRIPT["ORDERS"]}
    assert SCRIPT["best"](run | {"anchors": {"validation": [10, 60], "rate": 1}}, SCRIPT["ORDERS"]) == 1


def test_rows_have_equal_parameters_and_are_tabled(tmp_path, monkeypatch, capsys):
    small = ["finetune.steps=2", "env={name: generated, train: 2, validation: 2, test: 2}", "decoding.steps=2"]
    options = ["--out", str(tmp_path), "--seeds", "0", "--rows", "plain", "ancoder", "--orders", "anchor_weights"]
    monkeypatch.setattr("sys.argv", ["ablate_ancoder.py", "ancoder_cpu", "device=cpu", *small, *options])
    SCRIPT["main"]()
    cells = {line.split(" | ")[0]: line.split(" | ") for line in capsys.readouterr().out.splitlines()[:3]}
    assert cells["| plain"][1] == cells["| ancoder"][1]
    assert cells["| Row"][3:5] == ["anchor_weights", "best"]
    monkeypatch.setattr("sys.argv", ["ablate_ancoder.py", "ancoder_cpu", "device=cpu", *small, *options[:-2]])
    SCRIPT["main"]()  # every order, in the same folder
    assert "| Row | anchor_weights less confidence | anchor_weights less left_to_right |" in capsys.readouterr().out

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


def test_the_temperature_is_chosen_on_validation_tasks_with_the_draws_of_the_seed(tmp_path, monkeypatch, capsys):
    def answers(self, engine):
        is_cool, on_validation = engine.decoding.temperature == 0.5, self.split == "validation"
        share = (0.4 if is_cool == on_validation else 0.2) + self.seed / 100
        return {"syntax_rate": share, "answer_entropy": 2.0, "real_answer_entropy": 3.0}

    monkeypatch.setattr(SCRIPT["Measurer"], "answers", answers)
    small = ["finetune.steps=2", "env={name: generated, train: 2, validation: 2, test: 2}", "--out", str(tmp_path)]
    options = ["--seeds", "3", "--rows", "plain", "--orders", "confidence", "--temperatures", "1"]
    for more, temperature, rate in ([], "1", "43.0"), (["0.5"], "0.5", "23.0"):
        monkeypatch.setattr("sys.argv", ["ablate_ancoder.py", "ancoder_cpu", "device=cpu", *small, *options, *more])
        SCRIPT["main"]()
        lines = capsys.readouterr().out.splitlines()
        assert lines[1].endswith(f"| {rate} |") and lines[-1] == f"| plain | confidence | {temperature} | 2.00 | 3.00 |"

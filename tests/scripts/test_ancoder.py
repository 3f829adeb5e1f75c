import pytest
from scipy.stats import ttest_rel

from anchordlm.evaluation.measures import Measurer

TINY = ["ancoder_cpu", "device=cpu", "env={name: generated, train: 2, validation: 2, test: 2}", "decoding.steps=2"]
TINY += ["finetune.steps=2", "finetune.batch_size=2", "backbone.size.width=32", "backbone.size.heads=2"]


@pytest.fixture
def ancoder(script):
    return script("benchmarks.ancoder")


def test_a_gain_has_the_paired_t_interval(ancoder):
    ours, theirs = [81.0, 77.5, 90.2, 84.0], [70.0, 79.0, 80.4, 83.0]
    low, high = ttest_rel(ours, theirs).confidence_interval()
    mean, margin = map(float, ancoder.gain(ours, theirs).split(" ± "))
    assert (mean - margin, mean + margin) == pytest.approx((low, high), abs=0.11)


def test_the_best_order_is_chosen_on_validation_tasks(ancoder):
    run = {order: {"validation": [50, 50], "rate": 99} for order in ancoder.ORDERS}
    assert ancoder.best(run | {"anchors": {"validation": [10, 60], "rate": 1}}, ancoder.ORDERS) == 1


def test_rows_have_equal_parameters_and_are_tabled(benchmark, tmp_path):
    command = ["ancoder", *TINY, "--out", tmp_path, "--seeds", 0, "--rows", "plain", "ancoder"]
    means = benchmark(*command, "--orders", "anchor_weights").strip().splitlines()[:4]
    cells = {line.split(" | ")[0]: line.split(" | ") for line in means}
    assert cells["| plain"][1] == cells["| ancoder"][1]
    assert cells["| Row"][3:5] == ["anchor_weights", "best"]
    with_every_order = benchmark(*command)  # in the same folder
    assert "| Row | anchor_weights minus confidence | anchor_weights minus left_to_right |" in with_every_order


def test_the_temperature_is_chosen_on_validation_tasks_with_the_draws_of_the_seed(benchmark, tmp_path, monkeypatch):
    def answers(self, engine):
        is_cool, on_validation = engine.decoding.temperature == 0.5, self.split == "validation"
        share = (0.4 if is_cool == on_validation else 0.2) + self.seed / 100
        return {"syntax_rate": share, "answer_entropy": 2.0, "real_answer_entropy": 3.0}

    monkeypatch.setattr(Measurer, "answers", answers)
    options = ["--out", tmp_path, "--seeds", 3, "--rows", "plain", "--orders", "confidence", "--temperatures", 1]
    for more, temperature, rate in ([], "1", "43.0"), (["0.5"], "0.5", "23.0"):
        lines = benchmark("ancoder", *TINY, *options, *more).strip().splitlines()
        assert lines[2].endswith(f"| {rate} |") and lines[-1] == f"| plain | confidence | {temperature} | 2.00 | 3.00 |"

import json

import pytest
from statsmodels.stats.multitest import multipletests

from anchordlm.report.results import normalise
from anchordlm.report.summary import answer


@pytest.mark.parametrize(
    ("rate", "adjusted", "expected"),
    [
        (0.7, 1e-9, "The policy raises success from 50.0% to 70.0% on 100 tasks (+20.0 points, p < 0.001)."),
        (0.3, 0.02, "The policy hurts: it lowers success from 50.0% to 30.0% on 100 tasks (-20.0 points, p = 0.02)."),
        (0.6, 0.08, "against 50.0% with no anchor. The difference is not significant after correction (p = 0.08)."),
        (0.5, 1.0, "The policy ties: success is 50.0% on 100 tasks, as it is with no anchor."),
    ],
)
def test_the_answer_follows_the_corrected_test(row, rate, adjusted, expected):
    (sentence,) = answer({"rows": [row("none", 0.5), row("policy", rate, p_value=adjusted / 4, p_adjusted=adjusted)]})
    assert sentence.endswith(expected)


def test_uncorrected_results_get_holms_correction(row):
    raw = {"policy": 0.03, "fixed": 0.011, "oracle": 0.6, "warm_start": 0.012}
    results = {"rows": [row("none", 0.5, p_value=1.0), *(row(arm, 0.6, p_value=p) for arm, p in raw.items())]}
    baseline, *tested = normalise(results).rows
    assert baseline.p_adjusted is None
    assert [each.p_adjusted for each in tested] == pytest.approx(multipletests(list(raw.values()), method="holm")[1])
    assert "not significant" in answer(results)[0]


def test_a_control_that_matches_the_policy_is_named(row):
    rows = [
        row("none", 0.1),
        row("policy", 0.7, p_value=1e-9, forward_passes=4, policy="trained"),
        row("none_full", 0.9, forward_passes=44),
        row("warm_start", 0.7, policy="untrained"),
        row("fixed", 0.2),
    ]
    _, full, warm = answer({"rows": rows})
    assert full.endswith("at least as high as the policy: 90.0%, with 44 forward passes against 4.")
    assert "warm_start" in warm


def test_many_comparisons_are_counted_and_their_extremes_named(row):
    scores = {"a": (0.9, 1e-6), "b": (0.7, 0.01), "c": (0.55, 0.9), "d": (0.2, 1e-4)}
    rows = [row("none", 0.5, backbone=name) for name in scores]
    rows += [row("policy", rate, backbone=name, p_adjusted=p, p_value=p) for name, (rate, p) in scores.items()]
    count, gain, loss, standing, _ = answer({"rows": rows})
    assert "raise success in 2 and lower it in 1; in 1 the difference is not significant" in count
    assert gain.startswith("The largest gain: on a,") and loss.startswith("The largest loss: on d,")
    assert "tie" in standing
    unsure = answer({"rows": [each | {"p_adjusted": 0.06} for each in rows]})[0]
    assert unsure == "In 4 comparisons, anchor policies make no difference that is significant after correction."


def test_backbones_sweeps_faults_and_failures(row):
    results = {
        "rows": [
            row("none", 0.5, statuses={"grader_fault": 2}),
            row("none", 0.3, setting="order=random", sweep={"order": "random"}, p_value=0.001, p_adjusted=0.002),
            row("none", 0.55, backbone="c", kind="endpoint"),
        ],
        "pairs": [{"first": "b", "second": "c", "only_first": 1, "only_second": 6, "p_value": 0.1, "p_adjusted": 0.1}],
        "failures": [{"backbone": "gone\x1b", "error": None}],
    }
    standing, sweep, faults, failed = answer(results)
    assert "c scores highest" in standing and "not significant" in standing
    assert sweep.startswith("On b, decoding with order=random hurts")
    assert "2 rollouts" in faults
    assert failed == "Failures cost gone\\x1b some or all rows."


def test_the_tuned_baseline_stands_beside_the_policy(row):
    tuned = row("none_tuned", 0.62, p_value=1e-6, against_policy={"p_value": 0.01, "p_adjusted": 0.02})
    headline = answer({"rows": [row("none", 0.1), tuned, row("policy", 0.8, p_value=1e-9)]})[0]
    assert "from 10.0% to 80.0%" in headline
    assert headline.endswith("tuned within the policy's compute, it is 62.0% (p = 0.02 against the policy).")


def test_backbones_are_ranked_under_the_policy_too(sweep_results):
    plain, untested, _, steered, *_ = (sentence for sentence in answer(sweep_results) if "scores highest" in sentence)
    own = "the recipe's setting (steps=4, order=confidence)"
    assert plain.startswith(f"With no anchor at {own}, c scores highest") and plain.endswith("(p = 0.5).")
    assert untested.startswith("With no anchor at steps=16, c") and untested.endswith("was not tested.")
    assert steered == (
        f"With the policy at {own}, b scores highest of 2 backbones: 60.0% on 100 tasks. Next is c, at 40.0%. "
        "The difference is significant after correction (p = 0.03)."
    )


def test_seeds_grpos_own_gain_and_regrading_are_said(seeds_run):
    _, seeds, gain, _, caution = answer(json.loads((seeds_run / "results.json").read_text()))
    assert "3 training seeds, which score 50.0% to 100.0%, with a standard deviation of 25.0 points." in seeds
    assert "+25.0 points: success is 50.0% after the warm start, and 75.0% after GRPO." in gain and "p = 0.01" in gain
    assert caution.startswith("Caution: the policy was trained with other rewards (old)")

import json

import pytest

pytest.importorskip("statsmodels")

from statsmodels.stats.multitest import multipletests

from anchordlm.evaluation.results import Results
from anchordlm.report.summary import findings
from anchordlm.report.view import ResultsView


def answer(fields):
    return findings(ResultsView.of(Results.from_dict(fields)))


def said(sentences, words):
    (sentence,) = (text for text in sentences if words in text)
    return sentence


@pytest.fixture
def summary(results_of):
    return lambda cells, **facts: findings(ResultsView.of(results_of(cells, **facts)))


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
    baseline, *tested = Results.from_dict(results).rows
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
    assert failed == "Some or all rows are missing for gone\\x1b, because of errors."


def test_the_tuned_baseline_stands_beside_the_policy(row):
    tuned = row("none_tuned", 0.62, p_value=1e-6, against_policy={"p_value": 0.01, "p_adjusted": 0.02})
    headline = answer({"rows": [row("none", 0.1), tuned, row("policy", 0.8, p_value=1e-9)]})[0]
    assert "from 10.0% to 80.0%" in headline
    assert headline.endswith("tuned with about the policy's compute, it is 62.0% (p = 0.02 against the policy).")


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


def test_a_backbone_whose_own_setting_is_the_swept_one_is_compared_there(summary, cell):
    sentences = summary(
        [cell("none", 33, "big", own_steps=12), cell("none", 4, "small"), cell("none", 12, "small", 12)]
    )
    assert "Next is small, at 20.0%. The difference is significant" in said(
        sentences, "With no anchor at steps=12, big"
    )
    assert "Next is small, at 6.7%" in said(sentences, "With no anchor at the recipe's setting (steps=12 or 5), big")


def test_many_settings_are_counted_and_each_backbones_widest_lead_is_named(summary, cell):
    solved = {None: (10, 9), 2: (0, 20), 8: (30, 10), 16: (50, 10), 32: (50, 50)}
    cells = [cell("none", pair[n], name, steps) for n, name in enumerate("ab") for steps, pair in solved.items()]
    count, first, second, own, *_ = summary(cells)
    assert "at 5 settings: a has a significant lead at 2; b has a significant lead at 1; at 2 the" in count
    assert "at steps=16, a scores" in first and "at steps=2, b scores" in second and "(steps=5), a scores" in own


def test_a_policy_that_helps_only_at_another_setting_is_said_to(summary, cell):
    cells = [cell("none", 10), cell("policy", 11), cell("none", 10, steps=12), cell("policy", 40, steps=12)]
    own, swept, *_ = summary(cells)
    assert own.startswith("At the recipe's setting (steps=5), the policy scores 18.3%") and "not significant" in own
    assert swept.startswith("At steps=12, the policy raises success from 16.7% to 66.7%")


def test_backbones_are_compared_at_each_value_of_a_swept_env(summary, cell):
    cells = [
        cell("none", solved, name, env=f"e context={size}", env_sweep={"env": "e", "option": "context", "value": size})
        for name, size, solved in (("a", 32, 10), ("a", 128, 40), ("b", 32, 9), ("b", 128, 9))
    ]
    assert summary(cells)[0].startswith("With no anchor on e context=128, a scores highest")


@pytest.mark.parametrize(
    ("after", "opening"),
    [
        (24, "Reinforcement learning hurts, by 40.0 points: success is 80.0% after the warm start, and 40.0% after"),
        (45, "The score is 5.0 points lower after reinforcement learning"),
        (48, "Reinforcement learning adds nothing: success is 80.0%"),
    ],
)
def test_the_summary_says_when_grpo_does_not_help(summary, cell, after, opening):
    sentences = summary([cell("none", 6), cell("warm_start", 48), cell("policy", after)])
    assert sentences[1].startswith(opening)


def test_a_loss_by_grpo_is_named_among_many_gains(summary, cell):
    solved = {"a": 58, "b": 58, "c": 58, "d": 10}
    arms = [(arm, n, name) for name in solved for arm, n in (("none", 2), ("warm_start", 30), ("policy", solved[name]))]
    sentences = summary([cell(*arm) for arm in arms])
    assert said(sentences, "with the warm start").endswith("raises the score in 3 and lowers it in 1.")
    assert said(sentences, "hurts for d · policy, by 33.3 points")


def test_the_summary_gives_the_anchors_share_and_explains_a_low_oracle(summary, cell):
    cells = [cell("none", 2), cell("policy", 54, anchor_share=0.4)]
    sentences = summary([*cells, cell("oracle", 30)])
    assert said(sentences, "anchors supply 40% of the answers' text")
    assert "no upper bound: it pins a random span" in said(sentences, "oracle scores 50.0%, below the policy")
    assert "oracle" not in " ".join(summary([*cells, cell("oracle", 58)]))

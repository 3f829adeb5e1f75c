"""What the page concludes, in Chromium, from results that the evaluation's own table made."""

import json
import re
import shutil
from pathlib import Path

import pytest

from anchordlm import load_recipe
from anchordlm.report.page import write_report
from anchordlm.utils.storage import write_lines, write_versioned
from anchordlm.workflows.stages import stage_run

STORED = Path(__file__).parents[1] / "stored"


def summary(page):
    return [text.replace("\u00a0", " ") for text in page.locator("#answer :is(h1, li)").all_inner_texts()]


def said(page, words):
    (sentence,) = (text for text in summary(page) if words in text)
    return sentence


def lines(page, name):
    """A table's lines, each by its headings."""
    headings = page.locator(f"#table-{name} thead th:not(.bar)").all_text_contents()
    rows = page.locator(f"#table-{name} tbody tr").all()
    return [dict(zip(headings, row.locator("td:not(.bar)").all_text_contents(), strict=True)) for row in rows]


def test_backbones_are_compared_at_each_setting(visit, steps_run):
    page = visit(steps_run)
    headline = summary(page)[0]
    assert headline.startswith("With no anchor at steps=12, big scores highest of 2 backbones: 55.0% on 60 tasks")
    assert "Next is small, at 20.0%. The difference is significant" in headline
    assert "is not significant" in said(page, "With no anchor at the recipe's setting (steps=5), big scores highest")
    own, swept = lines(page, "pairs")
    assert (own["setting"], own["difference"]) == ("recipe's setting (steps=5)", "+3.3")
    assert (swept["setting"], swept["first %"], swept["second %"]) == ("steps=12", "55.0", "20.0")
    assert swept["tasks first wins"] == "21"
    assert float(swept["p (Holm)"]) == pytest.approx(3 * 2 * 0.5**21, rel=0.02)  # the second smallest of four
    assert page.is_visible("#table-pairs") and "at the recipe's setting (steps=5)" in page.inner_text("#results")


def test_a_backbone_whose_own_setting_is_the_swept_one_is_compared_there(visit, evaluate, cell):
    page = visit(
        evaluate([cell("none", 33, "big", own_steps=12), cell("none", 4, "small"), cell("none", 12, "small", 12)])
    )
    assert "Next is small, at 20.0%. The difference is significant" in said(page, "With no anchor at steps=12, big")
    assert "Next is small, at 6.7%" in said(page, "With no anchor at the recipe's setting (steps=12 or 5), big")


def test_many_settings_are_counted_and_each_backbones_widest_lead_is_named(visit, evaluate, cell):
    solved = {None: (10, 9), 2: (0, 20), 8: (30, 10), 16: (50, 10), 32: (50, 50)}
    cells = [cell("none", pair[n], name, steps) for n, name in enumerate("ab") for steps, pair in solved.items()]
    count, first, second, own, *_ = summary(visit(evaluate(cells)))
    assert "at 5 settings: a has a significant lead at 2; b has a significant lead at 1; at 2 the" in count
    assert "at steps=16, a scores" in first and "at steps=2, b scores" in second and "(steps=5), a scores" in own


def test_a_policy_that_helps_only_at_another_setting_is_said_to(visit, evaluate, cell):
    cells = [cell("none", 10), cell("policy", 11), cell("none", 10, steps=12), cell("policy", 40, steps=12)]
    own, swept, *_ = summary(visit(evaluate(cells)))
    assert own.startswith("At the recipe's setting (steps=5), the policy scores 18.3%") and "not significant" in own
    assert swept.startswith("At steps=12, the policy raises success from 16.7% to 66.7%")


def test_backbones_are_compared_at_each_value_of_a_swept_env(visit, evaluate, cell):
    cells = [
        cell("none", solved, name, env=f"e context={size}", env_sweep={"env": "e", "option": "context", "value": size})
        for name, size, solved in (("a", 32, 10), ("a", 128, 40), ("b", 32, 9), ("b", 128, 9))
    ]
    assert summary(visit(evaluate(cells)))[0].startswith("With no anchor on e context=128, a scores highest")


@pytest.mark.parametrize(
    ("after", "opening"),
    [
        (24, "Reinforcement learning hurts, by 40.0 points: success is 80.0% after the warm start, and 40.0% after"),
        (45, "The score is 5.0 points lower after reinforcement learning"),
        (48, "Reinforcement learning adds nothing: success is 80.0%"),
    ],
)
def test_the_summary_says_when_grpo_does_not_help(visit, evaluate, cell, after, opening):
    page = visit(evaluate([cell("none", 6), cell("warm_start", 48), cell("policy", after)]))
    assert summary(page)[1].startswith(opening)


def test_a_loss_by_grpo_is_named_among_many_gains(visit, evaluate, cell):
    solved = {"a": 58, "b": 58, "c": 58, "d": 10}
    arms = [(arm, n, name) for name in solved for arm, n in (("none", 2), ("warm_start", 30), ("policy", solved[name]))]
    page = visit(evaluate([cell(*arm) for arm in arms]))
    assert said(page, "with the warm start").endswith("raises the score in 3 and lowers it in 1.")
    assert said(page, "hurts for d · policy, by 33.3 points")


def test_a_fall_on_validation_tasks_is_said_for_a_run_a_round_and_a_seed(visit, evaluate, cell):
    points = [{"step": step, "success_rate": rate} for step, rate in ((0, 0.6), (10, 0.5), (20, 0.25))]
    rounds = [{"round": 0, "after": "start", "policy": 0.5}, {"round": 1, "after": "policy", "policy": 0.3}]
    fields = {"validation": {"points": points, "conclusion": "The policy is that of step 0."}, "rounds": rounds}
    cells = [cell("none", 6), cell("policy", 36)]
    fall = (
        "GRPO lowered the validation success, from 60.0% at step 0 to 25.0% at step 20. The policy is that of step 0."
    )
    page = visit(evaluate(cells, **fields))
    assert said(page, fall).endswith(
        "In round 1, GRPO lowered the policy's success on validation tasks from 50.0% to 30.0%."
    )
    group = evaluate(cells, training_seeds=[3, 4])
    write_versioned(group / "seed-4/results.json", "results", fields)
    assert said(visit(write_report(group).parent), fall).startswith("Seed 4: ")


def test_a_change_of_rewards_is_in_the_summary_and_on_the_curves(visit, evaluate, cell):
    name = "<b>letters</b>"
    folder = evaluate([cell("none", 6)], reward_changes=[{"stage": "grpo", "step": 4, "names": [name]}])
    logged = [{"stage": "grpo", "step": step, "reward": step} for step in range(9)]
    write_lines(folder / "metrics.jsonl", [*logged, {"stage": "warm_start", "step": 4, "loss": 1}])
    page = visit(write_report(folder).parent)
    assert said(page, f"the code of {name} was changed after step 4 of GRPO")
    grpo, warm_start = (plot.locator("text").all_text_contents() for plot in page.locator("#training .plot").all())
    assert "rewards changed, step 4" in grpo and "rewards changed, step 4" not in warm_start
    mark = page.locator("#training .plot").first.locator("path[clip-path][style*=dasharray]").bounding_box()
    tick = (
        page.locator("#training .plot").first.locator("text[style*=middle]", has_text=re.compile("^4$")).bounding_box()
    )
    assert mark["x"] + mark["width"] / 2 == pytest.approx(tick["x"] + tick["width"] / 2, abs=2)


def test_with_two_seeds_every_count_names_its_unit(visit, evaluate, cell):
    page = visit(evaluate([cell("none", 5, seeds=2), cell("policy", 50, seeds=2)]))
    assert page.inner_text("[data-filter=gained]") == "Gained 90 rollouts"
    assert "this row does better on 45 tasks and worse on 0" in page.inner_text("#counting")
    assert lines(page, "overlap")[0]["tasks gained"] == "45"
    assert "tasks gained: this row solves it with more seeds" in page.locator("#overlap .legend li").all_inner_texts()
    assert "test over tasks, not rollouts" in page.inner_text("#results") and said(page, "Each task has 2 rollouts")


def test_the_summary_gives_the_anchors_share_and_explains_a_low_oracle(visit, evaluate, cell):
    cells = [cell("none", 2), cell("policy", 54, anchor_share=0.4)]
    page = visit(evaluate([*cells, cell("oracle", 30)]))
    assert said(page, "anchors supply 40% of the answers' text")
    assert "no upper bound: it pins a random span" in said(page, "oracle scores 50.0%, below the policy")
    assert "oracle" not in " ".join(summary(visit(evaluate([*cells, cell("oracle", 58)]))))


def test_the_quickstarts_curves_have_enough_points(tmp_path):
    recipe = load_recipe("quickstart")
    assert recipe.grpo.steps // stage_run(recipe, "grpo", tmp_path).arguments(None)["logging_steps"] >= 12
    assert recipe.grpo.steps // recipe.grpo.validate_every >= 5


def test_a_flat_share_has_an_axis_within_0_and_100_percent(visit, evaluate, cell):
    folder = evaluate([cell("none", 6)])
    logged = [{"stage": "grpo", "step": step, "success_rate": 0, "anchors/valid": 1} for step in (1, 2)]
    write_lines(folder / "metrics.jsonl", logged)
    plots = visit(write_report(folder).parent).locator("#training .plot").all()
    low, high = ([text for text in plot.locator("text").all_text_contents() if "%" in text] for plot in plots)
    assert (low[0], low[-1], high[0], high[-1]) == ("0%", "10%", "90%", "100%")


def test_rewards_with_no_value_give_the_count_of_tasks_compared(visit, unjudged_run):
    page = visit(unjudged_run)
    assert "on 8 of 12 tasks" in summary(page)[0]
    assert said(page, "no value (4 in policy)").endswith("compared on the same 8 of 12 tasks.")
    assert [line["tasks"] for line in lines(page, "results")] == ["8 of 12"] * 2
    assert [line["judge/style: tasks"] for line in lines(page, "rewards")] == ["6 of 12"] * 2
    assert "REWARD/KEY" in page.inner_text("#results") and not re.search(r"\b(nan|None)\b", page.inner_text("main"))
    assert page.locator("#filters button:visible").all_inner_texts()[1:] == [
        "Better 8",
        "Worse 0",
        "Same 0",
        "No value 4",
    ]


def test_a_grader_fault_is_no_failure_in_the_summary_or_the_viewer(visit, evaluate, cell):
    cells = [cell("none", 12, tasks=12), cell("policy", 11, tasks=12), cell("fixed", 0, tasks=12)]
    for record in (cells[1][1][-1], *cells[2][1]):
        record |= {"status": "grader_fault", "reward": None}
    page = visit(evaluate(cells))
    assert summary(page)[0].startswith("The policy ties: success is 100.0% on 11 of 12 tasks")
    assert said(page, "failed on 13 rollouts, left out") and said(page, "No rollout has a value in fixed")
    assert (
        page.inner_text("[data-filter=lost]") == "Lost 0"
        and page.inner_text("[data-filter='no value']") == "No value 1"
    )
    assert not re.search(r"\bnan\b", page.inner_text("main"))


def test_a_missing_interval_is_explained(visit, tmp_path, row):
    rows = [row(arm, None, tasks=1, rewards={"total": {"mean": 3.0, "interval": None}}) for arm in ("none", "policy")]
    write_versioned(tmp_path / "results.json", "results", {"rows": rows})
    page = visit(write_report(tmp_path).parent)
    assert "A row has no interval where" in page.inner_text("#results") and page.locator(".interval").count() == 0


@pytest.mark.parametrize("name", sorted(str(path.parent.relative_to(STORED)) for path in STORED.rglob("results.json")))
def test_every_stored_run_opens_with_its_scores_and_rollouts(visit, tmp_path, name):
    folder = shutil.copytree(STORED / name, tmp_path / "run")
    page = visit(write_report(folder).parent, width=390)
    stored = [f"{100 * row['success_rate']:.1f}" for row in json.loads((folder / "results.json").read_text())["rows"]]
    assert page.locator("#table-results td.score").all_text_contents() == stored
    assert page.locator(".pane").count() == 2 and page.evaluate("document.documentElement.scrollWidth") == 390

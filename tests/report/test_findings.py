"""What the page shows, in Chromium, for results that `ResultsBuilder` computed or that a release stored."""

import json
import re
import shutil
from pathlib import Path

import pytest

from anchordlm import load_recipe
from anchordlm.training.loop import StageRun
from anchordlm.utils.storage import write_lines, write_versioned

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


def test_backbones_are_compared_at_each_setting(visit, evaluate, cell):
    solved = [("big", None, 6), ("big", 12, 33), ("small", None, 4), ("small", 12, 12)]
    page = visit(evaluate([cell("none", count, backbone, steps) for backbone, steps, count in solved]))
    headline = summary(page)[0]
    assert headline.startswith("With no anchor at steps=12, big scores highest of 2 backbones: 55.0% on 60 tasks")
    assert "Next is small, at 20.0%. The difference is significant" in headline
    assert "is not significant" in said(page, "With no anchor at the recipe's setting (steps=5), big scores highest")
    own, swept = lines(page, "pairs")
    assert (own["setting"], own["difference"]) == ("recipe's setting (steps=5)", "+3.3")
    assert (swept["setting"], swept["first %"], swept["second %"]) == ("steps=12", "55.0", "20.0")
    assert swept["tasks first wins"] == "21"
    assert swept["p (Holm)"] == "<0.001"
    assert page.is_visible("#table-pairs") and "at the recipe's setting (steps=5)" in page.inner_text("#results")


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
    group = evaluate([cell("none", 6, seeds=2), cell("policy", 36, seeds=2)], training_seeds=[3, 4])
    write_versioned(group / "seed-4/results.json", "results", fields)
    assert said(visit(group), fall).startswith("Seed 4: ")


def test_a_change_of_rewards_is_in_the_summary_and_on_the_curves(visit, evaluate, cell):
    name = "<b>letters</b>"
    folder = evaluate([cell("none", 6)], reward_changes=[{"stage": "grpo", "step": 4, "names": [name]}])
    logged = [{"stage": "grpo", "step": step, "reward": step} for step in range(9)]
    write_lines(folder / "metrics.jsonl", [*logged, {"stage": "warm_start", "step": 4, "loss": 1}])
    page = visit(folder)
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


def test_the_quickstarts_curves_have_enough_points(tmp_path):
    recipe = load_recipe("quickstart")
    stage = StageRun("grpo", recipe.grpo, tmp_path, logging=recipe.logging)
    assert recipe.grpo.steps // stage.arguments(None)["logging_steps"] >= 12
    assert recipe.grpo.steps // recipe.grpo.validate_every >= 5


def test_a_flat_share_has_an_axis_within_0_and_100_percent(visit, evaluate, cell):
    folder = evaluate([cell("none", 6)])
    logged = [{"stage": "grpo", "step": step, "success_rate": 0, "frac_reward_zero_std": 1} for step in (1, 2)]
    write_lines(folder / "metrics.jsonl", logged)
    plots = visit(folder).locator("#training .plot").all()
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
    page = visit(tmp_path)
    assert "A row has no interval where" in page.inner_text("#results") and page.locator(".interval").count() == 0


@pytest.mark.parametrize("name", sorted(str(path.parent.relative_to(STORED)) for path in STORED.rglob("results.json")))
def test_every_stored_run_opens_with_its_scores_and_rollouts(visit, tmp_path, name):
    folder = shutil.copytree(STORED / name, tmp_path / "run")
    (folder / "report.html").unlink(missing_ok=True)
    page = visit(folder, width=390)
    rows = json.loads((folder / "results.json").read_text())["rows"]
    stored = [f"{100 * row['success_rate']:.1f}" for row in rows]
    assert page.locator("#table-results td.score").all_text_contents() == stored
    assert page.locator(".pane").count() == (2 if any(row["arm"] != "none" for row in rows) else 1)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    if name in ("v1", "v2/comparison", "v3", "v4", "v5"):
        facts = dict(zip(*(page.locator(f"#setup {tag}").all_text_contents() for tag in ("dt", "dd")), strict=True))
        assert (facts["Date"], facts["AnchorDLM version"]) == ("not recorded", "0.1.0")
        assert ("Policy" in facts and "GRPO" in facts) == ("comparison" not in name)

"""The table and the sentence that end a command, in the terminal and in a notebook."""

import json
import re

import pytest
import torch
import yaml

from anchordlm.cli.display import show_comparison, show_results
from anchordlm.evaluation.arms import ARMS
from anchordlm.evaluation.results import Results
from anchordlm.report.notebook import ResultsDict, load_results
from anchordlm.report.overview import overview
from anchordlm.report.page import write_report
from anchordlm.report.view import ResultsView


@pytest.fixture
def sentence(results_of):
    return lambda *cells: overview(ResultsView.of(results_of(cells))).sentence


@pytest.fixture
def printed(capsys, monkeypatch):
    def show(folder, function=show_results):
        monkeypatch.setenv("COLUMNS", "200")
        function(load_results(folder), folder)
        *lines, path = capsys.readouterr().out.splitlines()
        assert path == f"The report is {folder / 'report.html'}"
        return lines

    return show


@pytest.mark.parametrize(
    ("policy", "control", "expected"),
    [
        (54, 30, "(90.0%) beat the no-anchor baseline (20.0%), and beat the strongest control, fixed (50.0%)."),
        (30, 54, "(50.0%) beat the no-anchor baseline (20.0%), but lost to the strongest control, fixed (90.0%)."),
        (30, 29, "(20.0%), but did not differ significantly from the strongest control, fixed (48.3%)."),
        (30, 30, "(20.0%), but tied with the strongest control, fixed (50.0%)."),
        (14, 40, "(23.3%) did not differ significantly from the no-anchor baseline (20.0%), and lost to the"),
        (0, 40, "(0.0%) lost to the no-anchor baseline (20.0%), and lost to the"),
    ],
)
def test_the_sentence_claims_only_significant_wins(sentence, cell, policy, control, expected):
    arms = {"none": 12, "shuffled": 3, "fixed": control, "policy": policy, "oracle": 60}
    assert expected in sentence(*(cell(*each) for each in arms.items()))


def test_the_sentence_gives_a_controls_other_cost_and_says_when_there_is_none(sentence, cell):
    cells = [cell("none", 2), cell("policy", 30), cell("none_full", 55)]
    for (_, records), passes in zip(cells, (5, 4.998, 44), strict=True):
        for record in records:
            record["forward_passes"] = passes
    assert sentence(*cells).endswith("none_full (91.7%), which takes 44.0 forward passes to the policy's 5.0.")
    assert "; no control was run" in sentence(*cells[:2], cell("oracle", 1))


def test_a_costly_control_hides_no_loss_at_the_policys_own_cost(sentence, cell):
    cells = [cell("none", 2), cell("policy", 25), cell("none_tuned", 50), cell("none_full", 58)]
    for (_, records), flops in zip(cells, (10, 11, 15, 90), strict=True):
        for record in records:
            record["flops"] = flops
    assert sentence(*cells).endswith("but lost to the strongest control of similar or lower cost, none_tuned (83.3%).")


def test_too_few_problems_are_named_as_the_cause_of_an_unclear_result(results_of, cell):
    cells = [cell("none", 0), cell("policy", 60)]
    assert overview(ResultsView.of(results_of(cells))).notes == []
    for _, records in cells:
        for task, record in enumerate(records):
            record["problem"] = str(task % 3)
    assert "With only 3 independent problems" in overview(ResultsView.of(results_of(cells))).notes[-1]


def test_an_untested_comparison_is_not_counted_as_a_failure_to_win(sentence, cell):
    policies = cell("policy", 40, policy="p"), cell("policy", 30, policy="q")
    assert sentence(cell("none", 2), cell("none_full", 58), *policies).endswith("strongest control, it was not tested.")


def test_a_comparison_gets_one_sentence_too(sentence, cell):
    b, c = cell("none", 10), cell("none", 40, "c")
    assert sentence(b) == "With no anchor, b scored 16.7%."
    assert sentence(b, c) == "With no anchor, c (66.7%) beat b (16.7%)."
    assert sentence(b, cell("fixed", 40)).endswith("fixed (66.7%), beat the no-anchor baseline (16.7%).")
    swept = cell("none", 60, steps=9), cell("none", 59, "c", steps=9)
    assert sentence(b, c, *swept) == "In 2 comparisons of backbones, c has a significant lead in 1."
    steered = [cell("policy", 40, policy="p"), cell("policy", 10, "c", policy="p"), cell("none_full", 41)]
    assert sentence(b, c, *steered) == (
        "Against no anchors, a policy was significantly better in 1 of 2 comparisons and worse in 1; against the "
        "strongest control, it was significantly better in 0 of 1 comparison."
    )


def test_every_arm_is_explained_in_one_table_of_80_columns(evaluate, cell, printed):
    lines = printed(evaluate([cell(arm, 2 * place) for place, arm in enumerate(ARMS)], split="test"))
    assert max(map(len, lines)) <= 80 and sum(line.startswith("──") for line in lines) == 1
    for arm in ARMS:
        assert any(re.match(rf"{arm} +[a-z][a-z ,'RL]+ +\d+\.\d% +\d+\.\d to \d+\.\d", line) for line in lines), arm


def test_a_large_comparison_stays_short(wide_run, hostile_run, printed):
    lines = printed(wide_run, show_comparison)
    assert "The report has 12 more rows." in lines and max(map(len, lines)) <= 80
    text = "\n".join(printed(hostile_run, show_comparison))
    assert "</script><b>x" in text and "gone: <img src=x" in text and "\x1b" not in text


def test_caveats_reach_the_terminal_the_notebook_and_the_report(evaluate, cell, printed):
    facts = {"split": "validation", "trained_with_rewards": ["old"], "overlap_unchecked": ["m"]}
    folder = evaluate([cell("none", 3), cell("policy", 30)], **facts, reward_changes=[{"step": 7, "names": ["r"]}])
    (folder / "recipe.yaml").write_text("evaluation: {overlap: keep}")
    terminal, page = " ".join(printed(folder)), write_report(folder).read_text()
    caveats = [
        "are validation tasks",
        "other rewards (old)",
        "no record of the data",
        "after step 7",
        "seen in training",
    ]
    for text in (terminal, load_results(folder)._repr_html_(), page):
        assert [caveat for caveat in caveats if caveat not in text] == []
    assert "held-out" not in terminal


def test_several_seeds_show_their_spread(seeds_run, printed):
    text = " ".join(" ".join(printed(seeds_run)).split())
    assert "mean of 3 training seeds" in text and "75.0% 5.0 to 95.0 25.0" in text
    assert "not another training run" in text and "__proto__ every answer ends alike" in text


def test_no_page_or_table_shows_a_tiny_p_value(seeds_run):
    assert "1.8e-132" in (seeds_run / "results.json").read_text()
    for path in [seeds_run / "report.html", *(seeds_run / "tables").iterdir()]:
        assert not re.search(r"\de-13\d|10\^", path.read_text()), path
    assert ",<0.001," in (seeds_run / "tables/results.csv").read_text()


def test_the_report_has_success_by_constraint_and_anchors_that_hold_the_answer(evaluate, cell):
    cells = [cell("none", 6), cell("fixed", 30)]
    for origin, records in cells:
        for task, record in enumerate(records):
            record["constraints"] = ["use call pop" if task < 12 else "use name out"]
            if origin["arm"] == "fixed":
                record |= {"anchors": [{"text": "4", "position": 0}], "anchor_holds_answer": task < 15}
    page = write_report(folder := evaluate(cells, unseen_constraints=["call"])).read_text()
    assert "call % (12 tasks, unseen in training)" in page and "Holds answer" in page
    assert (folder / "tables/constraints.csv").read_text().splitlines()[1:] == ["none,50.0,0.0", "fixed,100.0,37.5"]
    assert ",25.0," in (folder / "tables/anchors.csv").read_text()


def test_a_notebook_shows_names_as_text(hostile_run, shared_page):
    shared_page.goto("about:blank")
    shared_page.set_content(load_results(hostile_run)._repr_html_())
    assert shared_page.locator("table").count() == 1 and shared_page.locator("img, script, b").count() == 0
    assert {"</script><b>x", "$x_1$ & 50%"} <= set(shared_page.locator("th").all_inner_texts())


def test_what_a_notebook_shows_is_still_a_dict_or_results(seeds_run, tmp_path):
    stored, loaded = ResultsDict.read(seeds_run), load_results(seeds_run / "results.json")
    assert json.loads(json.dumps(stored)) == stored == json.loads((seeds_run / "results.json").read_text())
    assert isinstance(loaded, Results) and len(loaded.to_pandas()) == 4
    assert stored._repr_html_() == loaded._repr_html_()
    torch.save(stored, tmp_path / "results.pt")
    assert torch.load(tmp_path / "results.pt") == stored == yaml.safe_load(yaml.safe_dump(stored))
    assert "the trained policy" in loaded._repr_html_()

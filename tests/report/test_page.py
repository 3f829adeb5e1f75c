import json
import re
import subprocess
import sys

import pytest

from anchordlm import InputError
from anchordlm.evaluation.results import load_results
from anchordlm.report import result_plots, rollouts, tables, training_plots
from anchordlm.report.page import write_report
from anchordlm.report.result_plots import slices_of_grid
from anchordlm.report.rollouts import index_rollouts
from anchordlm.report.run_setup import Setup, arm_entries, facts, training_runs
from anchordlm.report.view import ResultsView
from anchordlm.utils.storage import write_lines, write_versioned


def sections(path):
    return re.findall(r'<section id="(\w+)"', path.read_text())


def sampled(folder):
    results = ResultsView.of(load_results(folder))
    return rollouts.sample_rollouts(
        folder / "rollouts.jsonl", results, index_rollouts(folder / "rollouts.jsonl", results)
    )


def test_a_choice_is_said_to_be_the_first_seeds_where_there_are_several(tmp_path):
    row = {"backbone": "b", "arm": "none_tuned", "tasks": 1, "success_rate": 0, "chosen": {"steps": 3}}
    for seeds, ending in ((1, "(it chose steps=3)"), (3, "(it chose steps=3 on the first seed)")):
        write_versioned(tmp_path / "results.json", "results", {"rows": [row | {"seeds": seeds}]})
        ((_, description, _),) = arm_entries(ResultsView.of(load_results(tmp_path)))
        assert description.endswith(ending)


def test_a_stored_run_builds_without_torch_or_pyplot(stored_run):
    (stored_run / "tables").mkdir()
    for name in ("sweeps.csv", "mine.csv"):
        (stored_run / "tables" / name).write_text("from before")
    program = (
        "import pathlib, sys; from anchordlm.report.page import write_report; write_report(pathlib.Path.cwd());"
        "assert not {'torch', 'matplotlib.pyplot'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", program], check=True, cwd=stored_run)
    found = sections(stored_run / "report.html")
    assert found == ["results", "terms", "compute", "overlap", "failures", "anchors", "rollouts", "setup"]
    kept = {path.name for path in (stored_run / "tables").iterdir()}
    assert {"results.md", "results.csv", "results.tex", "mine.csv"} <= kept and "sweeps.csv" not in kept


def test_a_run_with_no_validation_takes_the_warm_starts_level_from_its_row(tmp_path, row, view_of):
    write_lines(tmp_path / "metrics.jsonl", [{"stage": "grpo", "step": 50, "success_rate": 0.9}])
    results = view_of(rows=[row("warm_start", 0.1)])
    ((_, chart),) = training_plots.curves(training_runs(tmp_path, results), results)
    assert {"warm start, on held-out tasks", "0", "20%"} <= set(re.findall(r">([^<]+)</text>", chart.plots[0].svg))


def test_seeds_with_rounds_get_a_figure_each_and_one_table(tmp_path, view_of):
    for seed in (0, 1):
        rounds = [{"round": 1, "after": "policy", "policy": seed / 2}]
        write_versioned(tmp_path / f"seed-{seed}/results.json", "results", {"rounds": rounds})
        for number in (1, 2):
            folder = tmp_path / f"seed-{seed}/rounds/{number}"
            write_lines(folder / "metrics.jsonl", [])
            write_lines(folder / "validation.jsonl", [{"step": step, "reward": number + step} for step in (0, 9)])
    results = view_of(training_seeds=[0, 1, 2])
    runs = training_runs(tmp_path, results)
    charts = dict(training_plots.curves(runs, results))
    assert list(charts) == ["Seed 0", "Seed 1"]
    assert [key.label for key in charts["Seed 1"].legend] == ["round 1", "round 2"]
    assert len(re.findall(r"clip-path=[^>]*dasharray", charts["Seed 1"].plots[0].svg)) == 1
    assert tables.rounds(runs).rows == [["0", "1", "policy", "0.0"], ["1", "1", "policy", "50.0"]]


@pytest.mark.parametrize(
    ("saved", "first"),
    [
        ({"tokens": ["a", "b", " c", " d", "."], "set_at": [1, 0, 0, 0, 2]}, 2),  # another anchor adjoins it
        ({"tokens": ["a", "b", " c", " d", "."], "set_at": [1, 1, 0, 0, 2]}, 2),
        ({}, 3),
    ],
)
def test_an_anchor_counted_from_the_end_lands_on_the_canvas(tmp_path, row, saved, first, view_of):
    line = row("policy", 0, task_id="t", length=5, anchors=[{"text": " c d", "position": -2}], **saved)
    write_lines(tmp_path / "rollouts.jsonl", [line])
    results = view_of(rows=[row("policy", 0, tasks=1)])
    index = index_rollouts(tmp_path / "rollouts.jsonl", results)
    assert index[results.rows[0].key].landings == {(first, False): 1}
    assert tables.anchors(results, index).rows[0][-1] == '@-2 " c d" (100%)'


def test_a_page_of_rewards_alone_speaks_of_no_verdict_and_no_nan(tmp_path, row):
    rows = [
        row(arm, None, tasks=1, rewards={"total": {"mean": mean}}, setting=setting, sweep=sweep)
        for arm, mean in (("none", None), ("warm_start", 0.2), ("policy", 0.5))
        for setting, sweep in (("", {}), ("steps=2", {"steps": 2}))
    ]
    write_versioned(tmp_path / "results.json", "results", {"rows": rows, "split": "test"})
    write_lines(tmp_path / "rollouts.jsonl", [each | {"task_id": "t", "reward": 0, "rewards": {}} for each in rows])
    write_lines(tmp_path / "validation.jsonl", [{"step": 0, "success_rate": None, "reward": 0.1}])
    (tmp_path / "recipe.yaml").write_text("env: {name: text}\npolicy: {model: scratch}")
    text = re.sub(r"(?s)<(script|style).*?</\1>|<[^>]*>", " ", write_report(tmp_path).read_text())
    assert "0.300 higher after reinforcement learning: the reward is 0.200 after the warm start" in text
    assert "Validation: reward" in text
    assert not re.findall(r"(?i)\btests\b|\bnan\b|syntax|succe|solve", text)


def test_the_measures_of_a_swept_env_share_a_scale(row, view_of):
    rows = [
        row("none", rate, env=f"e context={size}", env_sweep={"env": "e", "option": "context", "value": size})
        | {"measures": {"edit similarity": {"rate": 0.8 + rate}}}
        for size, rate in ((32, 0.05), (128, 0.1))
    ]
    ((_, chart),) = result_plots.env_sweeps(view_of(rows=rows))
    success, similarity = (re.findall(r">([^<]+)</text>", plot.svg) for plot in chart.plots)
    assert success[:-1] == similarity[:-1] and success[:3] == ["32", "128", "context"]


def test_a_policy_that_started_from_a_saved_one_had_no_warm_start(view_of):
    recipe = {"policy": {"model": "runs/a", "start": "runs/a", "size": {"layers": 2}}, "warm_start": {"steps": 9}}
    training = dict(
        facts(view_of(), Setup(recipe, {}, {"base_model": "scratch", "policy_kind": "writer"}))[
            "The policy and its training"
        ]
    )
    assert training == {"Policy": 'kind="writer", model="scratch", start="runs/a"', "Warm start": "not run"}


def test_a_full_run_has_every_section_and_no_control_character(hostile_run):
    assert len(sections(hostile_run / "report.html")) == 13
    for path in [hostile_run / "report.html", *(hostile_run / "tables").iterdir()]:
        assert not re.search(r"[\x00-\x08\x0b-\x1f]", path.read_text()), path


def test_a_run_whose_backbones_all_failed_says_so(tmp_path):
    write_versioned(
        tmp_path / "results.json", "results", {"rows": [], "failures": [{"backbone": "b", "error": "gone"}]}
    )
    page = write_report(tmp_path)
    assert sections(page) == ["setup"] and "Some or all rows are missing for b" in page.read_text()


def test_probes_alone_make_a_report_that_is_the_same_each_time(tmp_path):
    flat = {"spans": ["a"], "positions": [0, 1], "rewards": [[0, None]], "baseline": 0}
    write_versioned(
        tmp_path / "probes.json", "results", {"probes": [{"backbone": "b", "flow": None, "reward_map": flat}]}
    )
    first = write_report(tmp_path).read_bytes()
    assert write_report(tmp_path).read_bytes() == first
    assert sections(tmp_path / "report.html") == ["terms", "probes", "setup"]


def test_missing_and_damaged_files_name_the_fix(stored_run):
    with pytest.raises(InputError, match=r"has no results\.json\. Name the --out folder"):
        write_report(stored_run / "elsewhere")
    (stored_run / "recipe.yaml").write_text("a: [")
    with pytest.raises(InputError, match=r"recipe\.yaml is damaged"):
        write_report(stored_run)
    (stored_run / "recipe.yaml").unlink()
    path = stored_run / "rollouts.jsonl"
    path.write_text("[]\n" + path.read_text())
    with pytest.raises(InputError, match="line 1, is damaged"):
        write_report(stored_run)
    write_versioned(stored_run / "results.json", "results", {"rows": [{"arm": "none"}]})
    with pytest.raises(InputError, match=r"damaged at rows\.0\.backbone"):
        write_report(stored_run)


def test_a_folder_of_the_users_own_is_left_alone(tmp_path):
    files = {"results.json": '{"accuracy": 1}', "metrics.jsonl": "{}", "report.html": "mine", "tables/sweeps.csv": "a"}
    (tmp_path / "tables").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=r"results\.json"):
        write_report(tmp_path)
    assert {name: (tmp_path / name).read_text() for name in files} == files


def test_anchors_that_begin_alike_are_counted_apart(tmp_path, row, view_of):
    lines = [row("policy", 0, task_id=n, anchors=[{"text": "x" * 50 + str(n), "position": 0}]) for n in range(3)]
    write_lines(tmp_path / "rollouts.jsonl", lines)
    with (tmp_path / "rollouts.jsonl").open("a") as file:
        file.write('{"cut short')
    results = view_of(rows=[row("policy", 0.6, tasks=3)])
    table = tables.anchors(results, index_rollouts(tmp_path / "rollouts.jsonl", results))
    assert table.rows[0][table.headings.index("distinct")] == "3"


def test_a_grid_is_cut_into_lines_that_vary_one_key(row, view_of):
    grid = [{}, {"steps": 8}, {"order": "random"}, {"steps": 8, "order": "random"}, {"length": 9}]
    rows = view_of(rows=[row("none", 0.5, sweep=each, setting=str(each or "")) for each in grid]).rows
    found = {rest: [each.sweep for each in line] for rest, line in slices_of_grid(rows, "steps").items()}
    assert found == {"": grid[:2], "order=random": grid[2:4]}


def test_the_sample_fits_its_budget_and_reaches_every_row_and_outcome(hostile_run, monkeypatch):
    monkeypatch.setattr(rollouts, "SAMPLE_BYTES", 150_000)
    sample = sampled(hostile_run)
    assert sample == sampled(hostile_run)
    data = json.loads(sample.json)
    assert (
        sample.held < sample.total and len(json.dumps([data["rollouts"], data["prompts"]], separators=",:")) < 160_000
    )
    for view in data["rows"]:
        lines = [line for first, last in view["lineRanges"] for line in range(first, last + 1)]
        outcomes = dict(zip(lines, view["outcomeIndexes"], strict=True))
        assert len(outcomes) == 60
        assert {outcome for line, outcome in outcomes.items() if str(line) in data["rollouts"]} == set(
            outcomes.values()
        )


def test_huge_rollouts_are_clipped(tmp_path, row):
    huge = "<" * 1_000_000
    fields = dict.fromkeys(["task_id", "text", "detail", "status", "invalid"], huge)
    fields |= {"prompt": {"prefix": huge, "suffix": huge}, "tokens": [huge], "set_at": [1]}
    write_lines(tmp_path / "rollouts.jsonl", [row("none", 0, anchors=[{"text": huge, "position": 0}], **fields)])
    write_versioned(tmp_path / "results.json", "results", {"rows": [row("none", 0, tasks=1)]})
    assert write_report(tmp_path).stat().st_size < 300_000

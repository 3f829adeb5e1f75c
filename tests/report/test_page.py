import json
import re
import subprocess
import sys

import pytest

from anchordlm import InputError
from anchordlm.report import tables, viewer
from anchordlm.report.page import write_report
from anchordlm.report.records import normalise
from anchordlm.report.rollouts import fill_overlap, tally
from anchordlm.report.sweeping import slices
from anchordlm.utils.storage import write_lines, write_versioned


def sections(path):
    return re.findall(r'<section id="(\w+)"', path.read_text())


def sampled(folder):
    results = normalise(json.loads((folder / "results.json").read_text()))
    return viewer.sample(folder / "rollouts.jsonl", results, tally(folder / "rollouts.jsonl", results))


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
    assert found == ["results", "compute", "overlap", "failures", "anchors", "rollouts", "setup"]
    kept = {path.name for path in (stored_run / "tables").iterdir()}
    assert {"results.md", "results.csv", "results.tex", "mine.csv"} <= kept and "sweeps.csv" not in kept


def test_a_full_run_has_every_section_and_no_control_character(hostile_run):
    assert len(sections(hostile_run / "report.html")) == 11
    for path in [hostile_run / "report.html", *(hostile_run / "tables").iterdir()]:
        assert not re.search(r"[\x00-\x08\x0b-\x1f]", path.read_text()), path


def test_a_run_whose_backbones_all_failed_says_so(tmp_path):
    write_versioned(
        tmp_path / "results.json", "results", {"rows": [], "failures": [{"backbone": "b", "error": "gone"}]}
    )
    page = write_report(tmp_path)
    assert sections(page) == ["setup"] and "Failures cost b some or all rows" in page.read_text()


def test_probes_alone_make_a_report_that_is_the_same_each_time(tmp_path):
    flat = {"spans": ["a"], "positions": [0, 1], "rewards": [[0, None]], "baseline": 0}
    write_versioned(
        tmp_path / "probes.json", "results", {"probes": [{"backbone": "b", "flow": None, "reward_map": flat}]}
    )
    first = write_report(tmp_path).read_bytes()
    assert write_report(tmp_path).read_bytes() == first
    assert sections(tmp_path / "report.html") == ["probes"]


def test_missing_and_damaged_files_name_the_fix(stored_run):
    with pytest.raises(InputError, match=r"has no results\.json\. Name the --out folder"):
        write_report(stored_run / "elsewhere")
    rollouts = stored_run / "rollouts.jsonl"
    rollouts.write_text("[]\n" + rollouts.read_text())
    with pytest.raises(InputError, match="line 1, is damaged"):
        write_report(stored_run)
    write_versioned(stored_run / "results.json", "results", {"rows": [{"arm": "none"}]})
    with pytest.raises(InputError, match=r"damaged at rows\.0\.backbone"):
        write_report(stored_run)


def test_overlap_comes_from_the_rollouts_where_results_lack_it(tmp_path, row):
    solved = {"none": "ab", "policy": "bcd"}
    lines = [row(arm, 0, task_id=task, success=task in solved[arm]) for arm in solved for task in "abcde"]
    path = tmp_path / "rollouts.jsonl"
    write_lines(path, lines)
    path.write_text(path.read_text() + '{"cut short')
    results = normalise({"rows": [row("none", 0.4, tasks=5), row("policy", 0.6, tasks=5)]})
    fill_overlap(results, tally(path, results))
    assert (results.rows[1].gained, results.rows[1].lost) == (["c", "d"], ["a"])


def test_anchors_that_begin_alike_are_counted_apart(tmp_path, row):
    lines = [row("policy", 0, task_id=n, anchors=[{"text": "x" * 50 + str(n), "position": 0}]) for n in range(3)]
    write_lines(tmp_path / "rollouts.jsonl", lines)
    results = normalise({"rows": [row("policy", 0.6, tasks=3)]})
    table = tables.anchors(results, tally(tmp_path / "rollouts.jsonl", results))
    assert table.rows[0][table.headings.index("distinct")] == "3"


def test_a_grid_is_cut_into_lines_that_vary_one_key(row):
    grid = [{}, {"steps": 8}, {"order": "random"}, {"steps": 8, "order": "random"}, {"length": 9}]
    rows = normalise({"rows": [row("none", 0.5, sweep=each, setting=str(each or "")) for each in grid]}).rows
    found = {rest: [each.sweep for each in line] for rest, line in slices(rows, "steps").items()}
    assert found == {"": grid[:2], "order=random": grid[2:4]}


def test_the_sample_fits_its_budget_and_reaches_every_row_and_outcome(hostile_run, monkeypatch):
    monkeypatch.setattr(viewer, "BUDGET", 150_000)
    sample = sampled(hostile_run)
    assert sample == sampled(hostile_run)
    assert sample.held < sample.total and len(sample.json) < 160_000
    for view in json.loads(sample.json)["rows"]:
        assert sum(view["totals"].values()) == 60
        assert {case["outcome"] for case in view["cases"]} == {name for name, n in view["totals"].items() if n}


def test_huge_rollouts_are_clipped(tmp_path, row):
    huge = "<" * 1_000_000
    fields = dict.fromkeys(["task_id", "text", "detail", "status", "invalid"], huge)
    fields |= {"prompt": {"prefix": huge, "suffix": huge}, "tokens": [huge], "set_at": [1]}
    write_lines(tmp_path / "rollouts.jsonl", [row("none", 0, anchors=[{"text": huge, "position": 0}], **fields)])
    write_versioned(tmp_path / "results.json", "results", {"rows": [row("none", 0, tasks=1)]})
    assert write_report(tmp_path).stat().st_size < 300_000

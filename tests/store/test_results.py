"""A finished run's rollouts are graded again, and the figures that this replaces are kept."""

import json
import shutil
from pathlib import Path

import pytest

from anchordlm import InputError, compare, load_recipe, train
from anchordlm.cli.display import show_results
from anchordlm.evaluation.results import load_results
from anchordlm.report.page import write_report
from anchordlm.report.summary import earlier_releases
from anchordlm.report.view import ResultsView
from anchordlm.store import keep_earlier

STORED = Path(__file__).parents[1] / "stored"


def rewards(results):
    return [row["mean_reward"] for row in results["rows"]]


def stored(path):
    return json.loads(Path(path).read_text())


def test_other_rewards_grade_a_finished_run_again(finished_run, debug_recipe, tmp_path, no_weights, jsonl):
    run = shutil.copytree(finished_run, tmp_path / "run")
    before = train(load_recipe(debug_recipe), run)
    shutil.rmtree(run / "checkpoints")
    after = train(load_recipe(debug_recipe, ["rewards.1.weight=2"]), run)
    assert after["trained_with_rewards"] == ["success", "letters"]
    for old, new in zip(before["rows"], after["rows"], strict=True):
        parts = {name: reward["mean"] for name, reward in old["rewards"].items()}
        assert new["mean_reward"] == pytest.approx(parts["success"] + 2 * parts["letters"])
    assert all(line["reward"] >= 2 * line["rewards"]["letters"] for line in jsonl(run / "rollouts.jsonl"))
    assert train(load_recipe(debug_recipe), run) == before
    (run / "results.json").unlink()
    with pytest.raises(InputError, match="another run: rewards"):
        train(load_recipe(debug_recipe, ["rewards.1.weight=2"]), run)


@pytest.mark.parametrize("name", ["v1", "v3", "v5"])
def test_an_older_run_is_graded_again_too(tmp_path, no_weights, name):
    folder = shutil.copytree(STORED / name, tmp_path / "run")
    rows = train(load_recipe(folder / "recipe.yaml", ["rewards=[syntax]"]), folder)["rows"]
    assert all(row["mean_reward"] == row["syntax_rate"] for row in rows)


def test_an_earlier_releases_wrong_verdict_is_mended_and_its_results_are_kept(tmp_path, no_weights, jsonl, caplog):
    run = shutil.copytree(STORED / "v6", tmp_path / "run")
    recipe, before = load_recipe(run / "recipe.yaml"), stored(run / "results.json")
    assert train(recipe, run) == before and "intervals and tests are that release's" in caplog.text
    assert rewards(stored(run / "results-restated.json")) == pytest.approx(rewards(before))
    (run / "results-restated.json").unlink()
    first, *rest = jsonl(run / "rollouts.jsonl")
    lines = [first | {"passed": not first["passed"]}, *rest]
    (run / "rollouts.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert "graded_by" in train(recipe, run) and jsonl(run / "rollouts.jsonl")[0]["passed"] == first["passed"]
    assert (stored(run / "results-earlier.json"), jsonl(run / "rollouts-earlier.jsonl")) == (before, lines)


@pytest.mark.parametrize("version", ["v1", "v6"])
def test_the_terminal_and_the_page_show_an_earlier_releases_figures_alike(tmp_path, no_weights, capsys, version):
    run = shutil.copytree(STORED / version, tmp_path / "run")
    (run / "report.html").unlink(missing_ok=True)
    train(load_recipe(run / "recipe.yaml"), run)
    show_results(load_results(run), run)
    terminal, page = " ".join(capsys.readouterr().out.split()), (run / "report.html").read_text()
    low, high = (
        f"{100 * bound:.1f}" for bound in stored(STORED / version / "results.json")["rows"][0]["success_interval"]
    )
    assert f"{low} to {high}" in terminal and f"{low} to {high}" in page
    assert all("an earlier release made this table" in text for text in (terminal, page))


def test_an_earlier_releases_comparison_keeps_a_copy_of_its_figures(tmp_path, no_weights, monkeypatch):
    monkeypatch.setattr("anchordlm.workflows.compare.write_report", lambda folder: None)
    out = shutil.copytree(STORED / "v2/comparison", tmp_path / "out")
    for _ in range(2):
        compare(STORED / "v2/compare.yaml", out)
    assert [stored(path) for path in out.glob("results-*")] == [stored(STORED / "v2/comparison/results.json")]
    (caution,) = earlier_releases(ResultsView.of(load_results(out)))
    assert "kept no record of the data" in caution


def test_rollouts_that_are_cut_in_half_make_no_report(finished_run, tmp_path):
    folder = shutil.copytree(finished_run, tmp_path / "run")
    data = (folder / "rollouts.jsonl").read_bytes()
    (folder / "rollouts.jsonl").write_bytes(data[: len(data) // 2])
    with pytest.raises(InputError, match=r"rollouts\.jsonl lacks \d+ of the rollouts"):
        write_report(folder)


def test_an_earlier_copy_is_kept_when_only_one_of_the_names_is_taken(tmp_path):
    for name, text in {"results.json": "new", "report.html": "new", "results-earlier.json": "first"}.items():
        (tmp_path / name).write_text(text)
    keep_earlier(tmp_path / "results.json", tmp_path / "report.html")
    assert (tmp_path / "results-earlier.json").read_text() == "first"
    assert (
        (tmp_path / "results-earlier-2.json").read_text() == (tmp_path / "report-earlier-2.html").read_text() == "new"
    )

"""Sweeps of an env and the round trip through SWE-bench's harness, with a baseline whose replies are scripted."""

import gzip
import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from anchordlm import InputError, compare, load_comparison, load_env, load_recipe, rewards, train
from anchordlm.causal_lm.baseline import Completion
from anchordlm.causal_lm.endpoint import Remote
from anchordlm.cli import app
from anchordlm.evaluation.results import load_results
from anchordlm.report.summary import findings
from anchordlm.report.view import ResultsView
from anchordlm.rewards.verifiers import extract_patch

PATCH = "diff --git a/a.md b/a.md\n--- a/a.md\n+++ b/a.md\n@@ -1,3 +1,3 @@\n ```\n-a\n+b\n ```\n"
IDS = [f"Org__repo-{n}" for n in range(4)]
SCRIPTED = {"model": "m", "engine": "endpoint", "endpoint": {"url": "http://127.0.0.1/v1"}}


def write(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(value if isinstance(value, str) else json.dumps(value, indent=4))
    return str(path)


def comparison(folder, env, backbone=SCRIPTED, **keys):
    return load_comparison(write(folder / "recipe.yaml", {"envs": [env], "backbones": [backbone], **keys}))


@pytest.fixture
def script(monkeypatch):
    """script(reply) makes the baseline answer by `reply`, with no request, and returns the prompts that it gets."""

    def install(reply):
        asked = []
        monkeypatch.setattr(
            Remote, "write", lambda _, prompts, *rest: asked.extend(prompts) or [Completion(reply(p)) for p in prompts]
        )
        return asked

    return install


@pytest.fixture
def issues(tmp_path):
    records = [{"instance_id": name, "repo": "Org/repo", "problem_statement": name, "patch": PATCH} for name in IDS]
    return write(tmp_path / "issues.json", records)


def log(folder, model, instance, patch=PATCH, notes="", **report):
    """An instance's logs, as the harness lays them out."""
    folder = folder / "logs/run_evaluation/run" / model / instance
    write(folder / "patch.diff", patch)
    write(folder / "run_instance.log", notes)
    if report:
        write(folder / "report.json", {instance: {"patch_exists": True, **report}})


def test_a_sweep_of_context_is_tested_on_the_same_tasks_and_plotted(tmp_path, script, real_plots):
    context = [{"path": "b.py", "snippet": "# far away\n" * 20 + "LIMIT = 3"}]
    line = {"file_path": "a.py", "context": context, "import_statement": "", "cropped_code": "", "next_line": "x = 3"}
    env = {"name": "repobench", "data": write(tmp_path / "d.json", [line] * 20), "sweeps": {"context": [32, 128]}}
    script(lambda prompt: "x = 3" if "LIMIT" in prompt else "x = 0")
    results = compare(comparison(tmp_path, env, evaluation={"tasks": 8}), tmp_path / "out")
    short, long = results["rows"]
    assert [row["measures"]["edit similarity"]["rate"] for row in (short, long)] == pytest.approx([0.8, 1])
    assert short["env_sweep"] == {"env": "repobench", "option": "context", "value": 32}
    assert long["env_sweep"]["p_adjusted"] == pytest.approx(2 / 2**8)
    finding = findings(ResultsView.of(load_results(tmp_path / "out")))[1]
    assert "scores 0.0% with context 32, and 100.0% with 128. The difference is significant" in finding
    assert "edit similarity %" in (tmp_path / "out/tables/results.csv").read_text()
    figure = re.search(r'id="env_sweeps".*?</section>', (tmp_path / "out/report.html").read_text(), re.S)[0]
    assert {"32", "128", "context", "edit similarity"} <= set(re.findall(r">([^<]+)</text>", figure))


def test_a_backbone_that_holds_only_the_shortest_context_is_plotted(tmp_path, real_plots):
    line = {"file_path": "a.py", "context": "b = 1\n" * 99, "import_statement": "", "code": "", "next_line": "x = 3"}
    env = {"name": "repobench", "data": write(tmp_path / "d.json", line), "instruct": False}
    backbone = str(Path(__file__).parents[1] / "conformance" / "llada")  # of 128 tokens
    keys = {"arms": ["none"], "decoding": {"length": 4, "steps": 1}, "probes": None, "device": "cpu"}
    recipe = comparison(tmp_path, env | {"sweeps": {"context": [16, 512]}}, backbone, **keys)
    assert [row["env"] for row in compare(recipe, tmp_path / "out")["rows"]] == ["repobench context=16"]
    section = re.search(r'id="env_sweeps".*?</section>', (tmp_path / "out/report.html").read_text(), re.S)[0]
    assert {"16", "edit similarity"} <= set(re.findall(r">([^<]+)</text>", section))


def test_another_threshold_judges_the_saved_rollouts_again(tmp_path, script, monkeypatch):
    monkeypatch.setattr("anchordlm.workflows.compare.write_report", lambda folder: None)
    needle = {"name": "add", "path": "a.py", "start_line": 0, "end_line": 3, "description": "Adds."}
    content = {"a.py": "def add(a, b):\n    total = a + b\n    return total\n"}
    data = write(
        tmp_path / "d.json", {"python": [{"repo": "r", "content": content, "dependency": {}, "needles": [needle]}]}
    )
    asked = script(lambda prompt: "def add(a, b): return a + b")  # its BLEU is 0.22
    for threshold, rate in ((0.8, 0), (0.2, 1)):
        results = compare(
            comparison(tmp_path, {"name": "repoqa", "data": data, "threshold": threshold}), tmp_path / "out"
        )
        (row,) = results["rows"]
        assert row["success_rate"] == row["measures"][f"pass at {threshold}"]["rate"] == rate
    assert len(asked) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("envs.0.context=64", "both set and swept"),
        ("envs.0.sweeps.context=[64, 64]", "each of them once"),
        ("envs.0.sweeps.threshold=[0.5]", "one of the env's options"),
        ("sweeps.context=[64]", "context is an env's option"),
    ],
)
def test_a_bad_sweep_is_refused(change, message):
    assert len(load_comparison("compare_repositories").all_envs) == 11
    with pytest.raises(InputError, match=message):
        load_comparison("compare_repositories", [change])


def test_a_row_has_no_score_until_the_harness_has_judged_all_of_it(tmp_path, issues, script, jsonl):
    asked, out = script(lambda prompt: "No." if IDS[3] in prompt else f"Here:\n```diff\n{PATCH}```"), tmp_path / "out"

    def run(**options):
        return compare(comparison(tmp_path, {"name": "swebench", "data": issues, **options}, seeds=[0, 1]), out)

    results = run()
    (file,) = results["unjudged"][0]["predictions"]
    model = Path(file).stem
    assert jsonl(out / file) == [
        {"instance_id": name, "model_name_or_path": model, "model_patch": PATCH * (name != IDS[3])} for name in IDS
    ]
    assert not results["rows"] and "yet to judge 8 predictions" in (out / "report.html").read_text()
    assert {(each["passed"], each["success"], each["reward"]) for each in jsonl(out / "rollouts.jsonl")} == {
        (None,) * 3
    }

    summary = {"resolved_ids": IDS[:1], "unresolved_ids": IDS[1:2], "error_ids": IDS[2:3], "empty_patch_ids": IDS[3:]}
    write(tmp_path / "harness/other.run.json", {"resolved_ids": IDS})
    write(tmp_path / f"harness/{model}.run.json", summary)
    results = run(results="harness")
    assert [results["unjudged"][0][key] for key in ("resolved", "unresolved", "unjudged")] == [2, 4, 2]
    assert not results["rows"]

    log(tmp_path / "harness", model, IDS[2], notes="INFO - >>>>> Patch Apply Failed:\n")
    results = run(results="harness")
    (row,) = results["rows"]
    assert "unjudged" not in results and len(asked) == 4 and row["predictions"] == [file]
    assert (row["success_rate"], row["statuses"]) == (0.25, {"passed": 2, "wrong_answer": 2, "syntax_error": 4})


def test_a_backbones_patches_wait_too(tmp_path, issues, model_folder):
    keys = {"decoding": {"length": 80, "steps": 1}, "probes": {"tasks": 1, "spans": 1, "positions": 2}, "device": "cpu"}
    recipe = comparison(tmp_path, {"name": "swebench", "data": issues}, model_folder("bert"), arms=["oracle"], **keys)
    results = compare(recipe, tmp_path / "out")
    assert [(row["arm"], row["unjudged"]) for row in results["unjudged"]] == [("none", 4), ("oracle", 4)]
    assert not results["failures"] and not results["rows"]


def test_score_takes_only_verdicts_on_the_same_patch(tmp_path, issues):
    lines = {name: {"instance_id": name, "model_name_or_path": "org/m", "model_patch": PATCH} for name in IDS}
    command = ["score", write(tmp_path / "preds.json", lines), "--env", "swebench", "--data", issues]
    command.append(f"results={tmp_path}")
    write(tmp_path / "org__m.run.json", {"resolved_ids": IDS[:2], "error_ids": IDS[2:]})
    log(tmp_path, "org__m", IDS[1], patch=PATCH + "+older\n", resolved=True)
    log(tmp_path, "org__m", IDS[2], resolved=False, infra_failure=True)
    log(tmp_path, "org__m", IDS[3], notes="Test timed out after 1800 seconds.")

    def scored(*more):
        return CliRunner().invoke(app, [*command, *more]).stdout

    found = [(each["passed"], each["status"]) for each in map(json.loads, scored("--json").splitlines())]
    assert found == [(True, "passed"), (None, "unjudged"), (None, "unjudged"), (False, "timeout")]
    assert "%" not in scored() and "no pass@k until" in scored()
    log(tmp_path, "org__m", IDS[1], resolved=True)
    assert "pass@1 50.0%" in " ".join(scored("errors_fail=true").split())


def test_check_claims_nothing_and_train_refuses(tmp_path, issues, debug_recipe, no_weights):
    comparison(tmp_path, env := {"name": "swebench", "data": issues})
    result = CliRunner().invoke(app, ["check", str(tmp_path / "recipe.yaml")])
    assert result.exit_code == 0 and "4 references are NOT CHECKED" in result.output and "pass" not in result.output
    with pytest.raises(InputError, match="use this in `compare`"):
        train(load_recipe(debug_recipe, [f"evaluation.env={json.dumps(env)}"]), tmp_path / "out")
    for results, message in ((tmp_path / "absent", "There is no"), (issues, "isn't a run's summary")):
        with pytest.raises(InputError, match=message):
            load_env(**env, results=str(results))


@pytest.mark.parametrize(
    "form", ["{}", "Fix:\n{}", "<patch>\n{}\n</patch>", "```py\nx\n```\n```diff\n{}```\nDone.", "```\n{}"]
)
def test_a_patch_is_taken_from_a_reply_whole(form):
    assert extract_patch(form.format(PATCH)).rstrip("\n") + "\n" == PATCH


def test_real_records_load_with_their_patches_unchanged(public_data):
    path = public_data / "swebench_verified/sample5.jsonl.gz"
    records = list(map(json.loads, gzip.decompress(path.read_bytes()).splitlines()))
    tasks = load_env("swebench", data=str(path)).test
    assert [(task.task_id, task.reference) for task in tasks] == [(r["instance_id"], r["patch"]) for r in records]
    assert [rewards.success(task, [], task.reference) for task in tasks] == [None] * 5

import gc
import json
import shutil
import weakref
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from anchordlm import InputError, compare, load_comparison, load_recipe, train
from anchordlm.cli import app
from anchordlm.evaluation import evaluator
from anchordlm.evaluation.arms import ARMS
from anchordlm.evaluation.records import ArmRunner
from anchordlm.plan.comparison import plan_comparison
from anchordlm.rewards.grader import Grader
from anchordlm.rollouts import record_files

CONFORMANCE = Path(__file__).parents[1] / "conformance"


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, finished_run, model_folder):
    path = tmp_path_factory.mktemp("comparison") / "recipe.yaml"
    settings = {
        "device": "cpu",
        "seeds": [0, 1],
        "envs": [{"name": "generated", "train": 3, "validation": 2, "test": 6}],
        "backbones": [
            {"model": str(finished_run / "backbone"), "published": [{"source": "x", "scores": {"generated": 50}}]},
            {"model": model_folder("bert")},
            {"model": model_folder("llama"), "engine": "transformers"},
        ],
        "policies": [{"folder": str(finished_run)}],
        "decoding": {"length": 44, "steps": 2},
        "sweeps": {"steps": [2, 3], "temperature": [1.0]},
        "evaluation": {"fixed_candidates": 2},
        "probes": {"tasks": 2, "spans": 2, "positions": 3},
    }
    path.write_text(yaml.safe_dump(settings))
    return path


@pytest.fixture(scope="module")
def finished(recipe):
    compare(load_comparison(recipe), recipe.parent / "out")
    return recipe.parent / "out"


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    """Drawing a report takes longer than most of these comparisons do."""
    monkeypatch.setattr("anchordlm.workflows.compare.write_report", lambda folder: None)


@pytest.fixture
def made(monkeypatch):
    """The file and task of every record that is made."""
    seen, real = [], record_files._append
    monkeypatch.setattr(
        record_files,
        "_append",
        lambda path, new: real(path, new) or seen.extend((path.name, each["task_id"]) for each in new),
    )
    return seen


def by_row(jsonl, folder):
    rows = defaultdict(list)
    for record in jsonl(folder / "rollouts.jsonl"):
        rows[record["backbone"], record["setting"], record["arm"]].append(record)
    return rows


def test_the_table_has_every_row_and_says_where_each_came_from(finished, jsonl):
    results, records = json.loads((finished / "results.json").read_text()), by_row(jsonl, finished)
    rows = {(row["backbone"], row["setting"], row["arm"]): row for row in results["rows"]}
    assert list(rows) == list(records) and not results["failures"]
    assert (
        len(rows) == 2 * (12 + 2 * 2) + 2
    )  # no policy_alone from scratch; steps=2 is the base; a baseline has no steps
    assert {(row["tasks"], row["seeds"], row["device"], row["dtype"]) for row in rows.values()} == {
        (6, 2, "cpu", "float32")
    }
    assert all(row["flops_per_token"] and row["seconds"] and row["peak_memory"] for row in rows.values())
    assert rows["run", "", "none"]["prompt_template"] == "<prompt><answer>"
    assert [key for key, row in rows.items() if row["published"]] == [("run", "", "none")]
    assert (
        rows["bert", "steps=3", "none"]["forward_passes"] == 3 and rows["llama", "", "none"]["kind"] == "autoregressive"
    )
    assert {arm for (_, _, arm), row in rows.items() if "against_policy" not in row} == {"none", "policy"}
    settings = [pair["setting"] for pair in results["pairs"]]
    assert settings.count("") == 3 + 1 and set(settings) == {setting for _, setting, _ in rows}
    for setting, differ in (("", False), ("temperature=1.0", True)):
        texts = [record["text"] for record in records["bert", setting, "none"]]
        assert (texts[:6] != texts[6:]) == differ
    assert len(json.loads((finished / "probes.json").read_text())["probes"]) == 2
    page = (finished / "report.html").read_text()
    assert all(f'<section id="{name}">' in page for name in ("compute", "sweeps", "transfer", "probes", "rollouts"))


@pytest.mark.parametrize("name", ["run", "bert"])
def test_each_control_runs_what_it_says(finished, jsonl, name):
    arms = {
        arm: own[:6]
        for (backbone, setting, arm), own in by_row(jsonl, finished).items()
        if (backbone, setting) == (name, "")
    }

    def spans(arm):
        return [[anchor["text"] for anchor in record["anchors"]] for record in arms[arm]]

    def flops(arm):
        return sum(record["flops"] for record in arms[arm])

    assert any(spans("policy")) and sorted(spans("shuffled")) == sorted(spans("policy"))
    assert not any(spans("in_prompt") + spans("none_matched"))
    for hinted, plain, own in zip(arms["in_prompt"], arms["none"], spans("policy"), strict=True):
        assert hinted["prompt"] == plain["prompt"] + "".join(f"\nInclude this text: {span}" for span in own)
    assert flops("none_matched") >= 0.98 * flops("policy") > flops("none")
    assert [each["policy_flops"] for each in arms["shuffled"]] == [each["policy_flops"] for each in arms["policy"]]


def test_it_gives_what_training_gave(recipe, finished_run, tmp_path, jsonl):
    changes = [
        f"backbones=[{{model: {finished_run}/backbone}}]",
        "decoding.temperature=1",
        "decoding.snap=1",
        "seeds=[0]",
    ]
    compare(load_comparison(recipe, [*changes, "sweeps={}", "arms=[policy, oracle]", "probes=null"]), tmp_path)
    ours, theirs = (
        {(each["arm"], each["task_id"], each["text"]) for each in jsonl(run / "rollouts.jsonl")}
        for run in (tmp_path, finished_run)
    )
    assert len(ours) == 18 and ours < theirs


def test_only_new_cells_are_computed(recipe, finished, tmp_path, made, monkeypatch):
    folder = shutil.copytree(finished, tmp_path / "out")
    (theirs := folder / "samples/run_eval_results.json").write_text("{}")
    with monkeypatch.context() as patch:
        patch.setattr(evaluator.Evaluator, "_load", lambda *_: pytest.fail("a model was loaded"))
        assert compare(load_comparison(recipe), folder) == json.loads((finished / "results.json").read_text())
        assert not compare(
            load_comparison(recipe, ["arms=[oracle]", "backbones.1.label=renamed", "probes=null"]), folder
        )["failures"]
    results = compare(load_comparison(recipe, ["sweep_arms=[policy, oracle]", "backbones.2.decoding.length=9"]), folder)
    assert len(made) == len(set(made)) == 6 * (2 * 2 * 2 + 3)
    assert len(results["rows"]) == 34 + 4 == len(list(theirs.parent.glob("*.jsonl"))) and theirs.exists()


def test_a_killed_run_keeps_what_it_saved(recipe, finished, tmp_path, made, monkeypatch, jsonl):
    changes, real = ["arms=[none]", "sweeps={}", "probes=null"], ArmRunner.roll_out
    monkeypatch.setattr(evaluator, "CHUNK", 2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            ArmRunner,
            "roll_out",
            lambda *args: real(*args) if len(made) < 8 else (_ for _ in ()).throw(KeyboardInterrupt),
        )
        compare(load_comparison(recipe, changes), tmp_path)
    with (tmp_path / "cells" / made[-1][0]).open("a") as lines:
        lines.write('{"task_id": ')
    compare(load_comparison(recipe, changes), tmp_path)
    assert len(made) == len(set(made)) == 18
    for key, records in by_row(jsonl, tmp_path).items():
        assert [each["text"] for each in records] == [each["text"] for each in by_row(jsonl, finished)[key]]


def test_a_broken_backbone_costs_only_its_cells_and_none_outlives_its_turn(recipe, model_folder, tmp_path, monkeypatch):
    shutil.copytree(model_folder("bert"), tmp_path / "damaged")
    (tmp_path / "damaged/model.safetensors").write_bytes(b"half")
    models = [
        model_folder("bert"),
        tmp_path / "damaged",
        tmp_path / "absent",
        CONFORMANCE / "llada",
        model_folder("roberta"),
    ]
    alive, real = [], evaluator.load_engine

    def load(*args):
        gc.collect()
        assert not any(each() for each in alive)
        alive.append(weakref.ref((engine := real(*args)).backbone.model))
        return engine

    monkeypatch.setattr(evaluator, "load_engine", load)
    changes = [f"backbones={json.dumps([{'model': str(each)} for each in models])}", "arms=[none]", "decoding.length=8"]
    changes += ["sweeps={cache: [dual]}", "seeds=[0]"]
    shown = CliRunner().invoke(
        app, ["compare", str(recipe), *changes, "--out", str(tmp_path / "out")], catch_exceptions=False
    )
    results = json.loads((tmp_path / "out/results.json").read_text())
    assert [row["backbone"] for row in results["rows"]] == ["bert", "llada", "llada", "roberta"]
    assert shown.exit_code == 1 and "damaged: Can't load the weights" in shown.stdout and "has no cache" in shown.stdout


def test_a_broken_policy_costs_only_its_own_rows(recipe, finished, finished_run, tmp_path):
    shutil.copytree(finished_run / "policy", tmp_path / "bad")
    (tmp_path / "bad/model.safetensors").write_bytes(b"half")
    changes = [
        f"policies=[{tmp_path}/bad, {finished_run}]",
        f"backbones=[{finished_run}/backbone]",
        "arms=[policy, oracle]",
    ]
    results = compare(
        load_comparison(recipe, [*changes, "sweeps={}", "probes=null"]), shutil.copytree(finished, tmp_path / "out")
    )
    assert [(row["arm"], row["policy"]) for row in results["rows"]] == [
        ("none", None),
        ("policy", "run"),
        ("oracle", None),
    ]
    assert [each["error"][:26] for each in results["failures"]] == ["On generated, policy, bad:"]


def test_a_cell_is_not_reused_once_what_it_depends_on_has_changed(recipe, model_folder, tmp_path):
    model = shutil.copytree(model_folder("bert"), tmp_path / "model")
    env = tmp_path / "env.py"
    source = "from anchordlm import *\ndef env():\n    return Splits([], [], [Task('a', 'p', {})])\n"

    def name(grading="verifier=lambda task, text: True", *changes):
        env.write_text(source.format(grading))
        settings = load_comparison(recipe, [f"envs=['{env}:env']", f"backbones=[{model}]", *changes])
        plan = plan_comparison(settings, Grader(settings.rewards))
        return plan.models[0].cells[0].file(0)

    names = [
        name(),
        name("verifier=lambda task, text: False"),
        *(name(f"cases=Cases.of([[1]], [{n}], 'f')") for n in (1, 2)),
    ]
    assert name() == names[0]
    (model / "config.json").write_text((model / "config.json").read_text().replace('"gelu"', '"relu"'))
    assert len({*names, name()}) == 5


def test_arms_that_match_a_policys_compute_read_the_cell_that_is_reported(recipe):
    settings = load_comparison(recipe, ["arms=[policy, none_matched, none_tuned, best_of_n]", "sweeps={}"])
    cells = plan_comparison(settings, Grader(settings.rewards)).models[1].cells[1:]  # not on the policy's own backbone
    assert len(cells) == 4 and len({replace(cell, arm=ARMS["policy"]).file(0) for cell in cells}) == 1


def test_the_policys_base_model_writes_alone(debug_recipe, recipe, finished_run, model_folder, tmp_path, jsonl):
    changes = [f"backbone.model={finished_run}/backbone", "finetune=null", f"policy.model={model_folder('llama')}"]
    changes += ["warm_start.steps=0", "grpo.steps=0", "evaluation.arms=[policy_alone]", "decoding.temperature=0"]
    train(load_recipe(debug_recipe, changes), tmp_path / "run")
    more = [f"policies.0.folder={tmp_path}/run/policy", "arms=[policy_alone]", "sweeps={}", "probes=null", "seeds=[0]"]
    compare(load_comparison(recipe, more), tmp_path / "out")
    rows = by_row(jsonl, tmp_path / "out")
    alone = [jsonl(tmp_path / "run/rollouts.jsonl")[6:], rows["bert", "", "policy_alone"], rows["llama", "", "none"]]
    assert len({tuple(each["text"] for each in own) for own in alone}) == 1


def test_exported_samples_score_as_they_did(finished, jsonl):
    row = json.loads((finished / "results.json").read_text())["rows"][0]
    assert {*jsonl(finished / row["samples"])[0]} == {"task_id", "solution"}
    command = ["score", str(finished / row["samples"]), "--env", "generated", "test=6", "--json"]
    statuses = [json.loads(line)["status"] for line in CliRunner().invoke(app, command).stdout.splitlines()]
    assert statuses == [each["status"] for each in by_row(jsonl, finished)["run", "", "none"]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("sweeps={stpes: [1]}", "Did you mean 'steps'"),
        ("sweeps={order: [sideways]}", "sweeps.order"),
        ("seeds=[1, 1]", "twice"),
        ("backbones=[{model: a/x}, {model: b/x}]", "Give one of them a label"),
        ("backbones=[{model: /no/such}]", "No backbone can be run"),
        ("backbones.2.quantize=4bit", "not for the engine"),
        ("policies.0.folder=/no/such", "holds no policy"),
        (
            "backbones=[{model: m, engine: endpoint, endpoint: {url: 'http://127.0.0.1:1', key_variable: sk-1}}]",
            "not the key",
        ),
        ("envs.0.tset=1", "Did you mean 'test'"),
    ],
)
def test_bad_input_stops_before_weights_load(recipe, tmp_path, no_weights, change, message):
    with pytest.raises(InputError, match=message):
        compare(load_comparison(recipe, [change]), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_training_run_and_a_comparison_are_not_mixed_up(recipe, finished_run, no_weights):
    for wrong in (
        lambda: load_recipe(recipe),
        lambda: load_comparison("quickstart"),
        lambda: compare(load_comparison(recipe), finished_run),
    ):
        with pytest.raises(InputError, match="comparison"):
            wrong()


def test_the_published_comparison_passes_check(public_data, model_folder):
    """With tiny models in place of the published ones, and a few tasks."""
    entries, files = (
        load_comparison("compare_published").backbones,
        ["humaneval/HumanEval.jsonl.gz", "humanevalplus/HumanEvalPlus-Mini.jsonl.gz"],
    )
    files += ["mbpp/mbpp.jsonl", "mbppplus/MbppPlus-OriginFmt.jsonl.gz"]
    changes = [f"envs.{index}.data={public_data / name}" for index, name in enumerate(files)]
    for index, entry in enumerate(entries):
        assert {env for each in entry.published for env in each.scores} >= {"humaneval", "mbpp"}
        model = model_folder("llama") if entry.engine == "transformers" else model_folder("bert")
        changes += [f"backbones.{index}={{model: {model}, label: {entry.title}, engine: {entry.engine}}}"]
    command = ["check", "compare_published", *changes, "evaluation.tasks=1", "decoding.length=4"]
    shown = CliRunner().invoke(app, command, catch_exceptions=False)
    assert shown.exit_code == 0 and shown.stdout.count(": 4 rows.") == 10, shown.stdout


@pytest.mark.cuda
def test_a_comparison_on_a_gpu(recipe, tmp_path):
    results = compare(load_comparison(recipe, ["device=cuda"]), tmp_path)
    assert not results["failures"] and all(row["device"].startswith("cuda") for row in results["rows"])

"""What a release stored opens in every later one. Never write these folders again.

v1 is a tiny quickstart run. v2 has a two-stage backbone with its measures, and a comparison of it.
v3 is a version 2 run, whose version 2 policy guesses at holes.
v4 is a version 3 run, whose version 3 policy is a writer at holes.
v5 is a version 3 run, whose version 3 policy is a scorer at holes of unknown length.
v6 is the same recipe as a version 4 run, whose policy lists the tasks that it learned from.
v7 is that recipe as a seed group, with its version 4 policy exported, and a pilot.
v8 is a version 3 backbone, whose denoiser reads logits and which predicts anchor weights.
v9 has unfinished runs of each stage, which test_unfinished.py describes.
v10 has an ancestry probe, a finished ACoT run with its comparison, and a run whose backbone and policy are LoRA
adapters of hub models. Commit d7e4cdb wrote them, from made-up tasks. test_unfinished.py and test_fingerprints.py
describe the rest of it.

Only public names, commands and files are used here, so that these tests outlast any change to the inside.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from anchordlm import (
    Anchor,
    Hole,
    InputError,
    compare,
    denoise,
    load_backbone,
    load_comparison,
    load_env,
    load_policy,
    load_recipe,
    train,
    train_backbone,
)
from anchordlm.cli import app

HERE = Path(__file__).parent
V1, V2, V3, V4, V5, V6, V7, V8, V9, V10 = (HERE / f"v{number}" for number in range(1, 11))


def run_command(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output


def held_out_tasks(run):
    return load_env(**yaml.safe_load((run / "recipe.yaml").read_text())["env"]).test


def test_a_version_1_backbone_and_policy_behave_as_they_did(jsonl):
    policy = load_policy(V1 / "policy", device="cpu")
    backbone = load_backbone(policy.backbone, device="cpu")
    assert backbone.logits([[5, 2, 300]])[0, 1, :3].tolist() == pytest.approx([-0.4744, 1.0816, 1.5233], abs=1e-3)
    records = [record for record in jsonl(V1 / "rollouts.jsonl") if record["arm"] == "policy"]
    proposed = policy.propose(backbone, [record["prompt"] for record in records])
    assert proposed == [[Anchor(**anchor) for anchor in record["anchors"]] for record in records]


def test_a_version_1_run_opens_and_resumes(tmp_path):
    folder = shutil.copytree(V1, tmp_path / "run")
    recipe, stored = load_recipe(folder / "recipe.yaml"), json.loads((V1 / "results.json").read_text())
    assert train(recipe, folder) == stored
    (folder / "results.json").unlink()
    assert [row["arm"] for row in train(recipe, folder)["rows"]] == [row["arm"] for row in stored["rows"]]


def test_a_version_1_run_goes_on_by_the_methods_that_it_began_with(tmp_path):
    folder = shutil.copytree(V1, tmp_path / "run")
    for name in ("policy", "warm_start"):
        shutil.rmtree(folder / name)
    (folder / "results.json").unlink()
    with pytest.raises(InputError, match="search_tasks is 0 there"):
        train(load_recipe(folder / "recipe.yaml", ["warm_start.search_tasks=5"]), folder)
    train(load_recipe(folder / "recipe.yaml"), folder)
    ours, theirs = (load_file(each / "warm_start/model.safetensors") for each in (folder, V1))
    torch.testing.assert_close(ours, theirs, atol=0.02, rtol=0)


@pytest.mark.parametrize("stored", [V3, V4, V5, V6], ids=["guesser", "writer", "scorer", "run_4"])
def test_a_policy_for_holes_proposes_as_it_did_and_its_run_opens(tmp_path, jsonl, stored):
    folder = shutil.copytree(stored, tmp_path / "run")
    assert train(load_recipe(folder / "recipe.yaml"), folder) == json.loads((stored / "results.json").read_text())
    policy = load_policy(folder / "policy", device="cpu")
    records = [record for record in jsonl(stored / "rollouts.jsonl") if record["arm"] == "policy"]
    proposed = policy.propose(load_backbone(policy.backbone, "cpu"), held_out_tasks(stored))
    assert any(proposed) and proposed == [[Anchor(**anchor) for anchor in record["anchors"]] for record in records]


def test_a_version_2_backbone_behaves_as_it_did(tmp_path):
    folder = shutil.copytree(V2 / "run", tmp_path / "run")
    backbone = load_backbone(train_backbone(load_recipe(folder / "recipe.yaml"), folder), device="cpu")
    assert backbone.logits([[5, 2, 200]])[0, 1, :3].tolist() == pytest.approx([-1.3838, 1.7087, -0.4299], abs=1e-3)
    assert (folder / "measures.json").read_bytes() == (V2 / "run/measures.json").read_bytes()


def test_a_version_3_backbone_behaves_as_it_did():
    backbone = load_backbone(V8 / "backbone", device="cpu")
    assert backbone.logits([[5, 2, 200]])[0, 1, :3].tolist() == pytest.approx([-0.1721, 2.7777, 0.8188], abs=1e-3)
    assert denoise(backbone, [Hole("def f(", "):", 4)])[0].set_at == [1, 4, 3, 2]


def test_a_stored_comparison_keeps_its_cells(tmp_path, no_weights):
    folder = shutil.copytree(V2 / "comparison", tmp_path / "comparison")
    results = compare(load_comparison(V2 / "compare.yaml"), folder)
    stored = json.loads((V2 / "comparison/results.json").read_text())
    assert [row["seconds"] for row in results["rows"]] == [row["seconds"] for row in stored["rows"]]


def test_an_older_folder_is_evaluated_on_whole_canvases_as_its_saved_arms_were(tmp_path, jsonl):
    run = shutil.copytree(V1, tmp_path / "run")
    weights = load_file(V1 / "backbone/model.safetensors")
    weights["decoder.bias"][json.loads((V1 / "backbone/config.json").read_text())["eos_token_id"]] = 1000
    save_file(weights, run / "backbone/model.safetensors")  # it ends each reply at once, so a row could stop early

    def passes(folder):
        return {record["forward_passes"] for record in jsonl(folder / "rollouts.jsonl") if record["arm"] == "none"}

    old = shutil.copytree(V2 / "comparison", tmp_path / "old")
    for folder, steps, expected in [(tmp_path / "new", 3, 1), (old, 3, 3), (old, 5, 5)]:
        changes = [f"backbones=[{run / 'backbone'}]", f"decoding.steps={steps}", "arms=[none]", "probes=null"]
        compare(load_comparison(V2 / "compare.yaml", changes), folder)
        assert passes(folder) == {expected}
    (run / "results.json").unlink()
    train(load_recipe(run / "recipe.yaml"), run)
    assert passes(run) == {4}


def test_a_seed_group_an_exported_policy_and_a_pilot_open(tmp_path, jsonl):
    folder = shutil.copytree(V7, tmp_path / "v7")
    recipe, policy = load_recipe(folder / "seeds/recipe.yaml"), load_policy(folder / "exported", device="cpu")
    stored = json.loads((V7 / "seeds/results.json").read_text())
    assert [row["by_seed"] for row in train(recipe, folder / "seeds")["rows"]] == [
        row["by_seed"] for row in stored["rows"]
    ]
    records = [record for record in jsonl(V7 / "seeds/rollouts.jsonl") if record["arm"] == "policy"]
    proposed = policy.propose(load_backbone(policy.backbone, "cpu"), held_out_tasks(V7 / "seeds"))
    assert proposed == [[Anchor(**anchor) for anchor in record["anchors"]] for record in records]
    frozen = [f"backbone.model={policy.backbone}", "finetune=null"]
    run_command("pilot", folder / "seeds/recipe.yaml", *frozen, "--out", folder / "pilot", "--minutes", 5)
    again, stored_pilot = (json.loads((each / "pilot/pilot.json").read_text()) for each in (folder, V7))
    assert [row["mean"] for row in again["rows"]] == [row["mean"] for row in stored_pilot["rows"]]


@pytest.mark.parametrize("name", ["v1", "v2/comparison", "v3", "v6", "v7/seeds", "v10/reasoner/comparison"])
def test_stored_results_give_a_report_with_each_arm(tmp_path, name, monkeypatch):
    if name == "v2/comparison":  # it has the most kinds of plot, so these are really drawn
        monkeypatch.undo()
    folder = shutil.copytree(HERE / name, tmp_path / "run")
    run_command("report", folder)
    page = (folder / "report.html").read_text()
    assert all(row["arm"] in page for row in json.loads((folder / "results.json").read_text())["rows"])


def test_a_finished_reasoner_is_kept_and_answers_as_it_did(stored_copy, jsonl):
    run, stored = stored_copy / "v10/reasoner", V10 / "reasoner"
    weights = train_backbone(load_recipe(run / "recipe.yaml"), run) / "model.safetensors"
    assert weights.read_bytes() == (stored / "acot/model/model.safetensors").read_bytes()
    compare(load_comparison(run / "comparison/recipe.yaml"), stored_copy / "afresh")
    texts = [record["text"] for record in jsonl(stored / "comparison/rollouts.jsonl")]
    for folder in (run / "comparison", stored_copy / "afresh"):
        assert [record["text"] for record in jsonl(folder / "rollouts.jsonl")] == texts


def test_an_ancestry_probe_is_not_overwritten_and_gives_the_same_gains_again(tmp_path):
    command = ["probe", "ancestry", "--backbone", V9 / "backbone", "--data", V10 / "data/HumanEval.jsonl"]
    command += ["--targets", 4, "--ancestors", 2, "--out"]
    with pytest.raises(InputError):
        run_command(*command, shutil.copytree(V10 / "probe", tmp_path / "old"))
    assert (tmp_path / "old/ancestry.json").read_bytes() == (V10 / "probe/ancestry.json").read_bytes()
    run_command(*command, tmp_path / "new")
    ours, theirs = (json.loads((each / "ancestry.json").read_text()) for each in (tmp_path / "new", V10 / "probe"))
    assert ours.keys() >= theirs.keys()
    for point, stored in zip(ours["points"], theirs["points"], strict=True):
        del stored["gain_error"]  # CHANGELOG.md has the upgrade step
        assert {key: point[key] for key in stored} == pytest.approx(stored, abs=0.02)


def test_adapters_of_hub_models_behave_as_they_did_and_their_run_opens(stored_copy, hub, jsonl):
    hub("tiny/backbone", V9 / "backbone")
    (hub("tiny/policy", V9 / "writer/warm_start") / "anchordlm.json").unlink()  # which leaves a plain causal LM
    run, stored = stored_copy / "v10/lora", jsonl(V10 / "lora/rollouts.jsonl")
    policy = load_policy(run, device="cpu")
    backbone = load_backbone(policy.backbone, "cpu", "float32")  # the release's docs gave it no backbone_options
    assert backbone.logits([[5, 2, 200]])[0, 1, :3].tolist() == pytest.approx([-6.2429, 7.0475, -0.9598], abs=1e-3)
    assert policy.propose(backbone, ["Spell one.", "Spell five."]) == [[Anchor("en", 1)], []]  # as in rollouts.jsonl
    train(load_recipe(run / "recipe.yaml"), run)
    assert [record["seconds"] for record in jsonl(run / "rollouts.jsonl")] == [record["seconds"] for record in stored]


def test_a_run_from_before_validation_goes_on_without_it(tmp_path):
    run = shutil.copytree(V1, tmp_path / "run")
    train(load_recipe(run / "recipe.yaml"), run)
    assert json.loads((run / "anchordlm.json").read_text())["recipe"]["grpo"]["validate_every"] == 0

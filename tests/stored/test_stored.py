"""What a release stored opens in every later one. Never write these folders again.

v1 is a tiny quickstart run. v2 has a two-stage backbone with its measures, and a comparison of it.
v3 is a version 2 run, whose version 2 policy guesses at holes.
v4 is a version 3 run, whose version 3 policy is a writer at holes.
v5 is a version 3 run, whose version 3 policy is a scorer at holes of unknown length.
v6 is the same recipe as a version 4 run, whose policy lists the tasks that it learned from.
v7 is that recipe as a seed group, with its version 4 policy exported, and a pilot.
v8 is a version 3 backbone, whose denoiser reads logits and which predicts anchor weights.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from anchordlm import (
    Anchor,
    Decoding,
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
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.workflows.pilot import pilot

V1, V2, V3, V4, V5, V6, V7, V8 = (Path(__file__).parent / f"v{number}" for number in range(1, 9))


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
    tasks = load_env(**load_recipe(folder / "recipe.yaml").env.model_dump()).test
    proposed = policy.propose(load_backbone(policy.backbone, "cpu"), tasks)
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


def test_an_older_folder_is_evaluated_on_whole_canvases_as_its_saved_arms_were(tmp_path, monkeypatch):
    stops, real = [], RolloutEngine.stream
    monkeypatch.setattr(RolloutEngine, "stream", lambda self, *rest: stops.append(self.stop_early) or real(self, *rest))
    recipe = load_comparison(V2 / "compare.yaml", ["decoding.steps=3", "probes=null"])
    old = shutil.copytree(V2 / "comparison", tmp_path / "old")
    run = shutil.copytree(V1, tmp_path / "run")
    (run / "results.json").unlink()
    for job, expected in [
        (lambda: compare(recipe, tmp_path / "new"), True),
        (lambda: compare(recipe, old), False),
        (lambda: compare(recipe.model_copy(update={"decoding": Decoding(length=44, steps=5)}), old), False),
        (lambda: train(load_recipe(run / "recipe.yaml"), run), False),
    ]:
        stops.clear()
        job()
        assert set(stops) == {expected}


def test_a_seed_group_an_exported_policy_and_a_pilot_open(tmp_path, jsonl):
    folder = shutil.copytree(V7, tmp_path / "v7")
    recipe, policy = load_recipe(folder / "seeds/recipe.yaml"), load_policy(folder / "exported", device="cpu")
    stored = json.loads((V7 / "seeds/results.json").read_text())
    assert [row["by_seed"] for row in train(recipe, folder / "seeds")["rows"]] == [
        row["by_seed"] for row in stored["rows"]
    ]
    records = [record for record in jsonl(V7 / "seeds/rollouts.jsonl") if record["arm"] == "policy"]
    proposed = policy.propose(load_backbone(policy.backbone, "cpu"), load_env(**recipe.env.model_dump()).test)
    assert proposed == [[Anchor(**anchor) for anchor in record["anchors"]] for record in records]
    again = pilot(load_recipe(recipe, [f"backbone.model={policy.backbone}", "finetune=null"]), folder / "pilot", 5)
    stored_pilot = json.loads((V7 / "pilot/pilot.json").read_text())
    assert [row["mean"] for row in again["rows"]] == [row["mean"] for row in stored_pilot["rows"]]

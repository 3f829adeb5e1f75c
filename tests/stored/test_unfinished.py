"""Work that a release left unfinished goes on in every later one. Never write the folder v9 again.

Commit d7e4cdb stopped each run in v9 at the checkpoint of step 2, of 4, and the comparison after its first arm.
`unbroken` holds what that commit made of the same recipes without stopping.
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from anchordlm import compare, load_comparison, load_recipe, train, train_backbone
from anchordlm.training import stages

V9 = Path(__file__).parent / "v9"


@pytest.fixture
def project(tmp_path):
    """A copy of the folder, with the paths in its recipes changed as a user would after moving it."""
    folder = shutil.copytree(V9, tmp_path / "project")
    for recipe in folder.glob("*/recipe.yaml"):
        recipe.write_text(recipe.read_text().replace("/tmp/stored/v9", str(folder)))
    return folder


@pytest.mark.parametrize(
    ("name", "command", "weights"),
    [
        ("finetune", train_backbone, "backbone/model.safetensors"),
        ("reinforce", train_backbone, "backbone/model.safetensors"),
        ("reasoner", train_backbone, "acot/model/model.safetensors"),
        ("warm_start", train, "policy/model.safetensors"),
        ("writer", train, "policy/model.safetensors"),
        ("scorer", train, "policy/scorer.safetensors"),
    ],
)
def test_a_run_goes_on_from_its_checkpoint_to_the_same_weights(project, name, command, weights, monkeypatch):
    saved_steps, mark_complete = [], stages.mark_complete
    monkeypatch.setattr(stages, "mark_complete", lambda at, step: saved_steps.append(step) or mark_complete(at, step))
    command(load_recipe(project / name / "recipe.yaml"), project / name)
    assert saved_steps == [4]
    unbroken = load_file(V9 / f"unbroken/{name}.safetensors")
    torch.testing.assert_close(load_file(project / name / weights), unbroken, atol=1e-3, rtol=0)


def test_a_comparison_keeps_its_finished_arm_and_ends_with_the_same_rollouts(project, jsonl):
    (cell,) = (V9 / "comparison/cells").glob("none-*.jsonl")
    compare(load_comparison(project / "comparison/recipe.yaml"), project / "comparison")
    ours, unbroken = jsonl(project / "comparison/rollouts.jsonl"), jsonl(V9 / "unbroken/comparison.jsonl")
    for key in ("arm", "task_id", "anchors", "text", "reward"):
        assert [record[key] for record in ours] == [record[key] for record in unbroken]
    kept = [record["seconds"] for record in ours if record["arm"] == "none"]
    assert kept == [record["seconds"] for record in jsonl(cell)]

"""What a release stored opens in every later one. The folder v1 is a tiny quickstart run; never write it again."""

import json
import shutil
from pathlib import Path

import pytest

from anchordlm import Anchor, load_backbone, load_policy, load_recipe, train

V1 = Path(__file__).parent / "v1"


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

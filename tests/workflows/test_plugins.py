"""A kind of policy, an arm and an estimator of one's own, as docs/extending.md writes them."""

import json
import re
from pathlib import Path

import pytest

from anchordlm import (
    InputError,
    compare,
    load_backbone,
    load_comparison,
    load_policy,
    load_recipe,
    train,
    train_backbone,
)

PAGE = Path(__file__).parents[2] / "docs/extending.md"


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, code in re.findall(r"(?s)```python\n# (\w+\.py)\n(.*?)```", PAGE.read_text()):
        (tmp_path / name).write_text(code)
    (tmp_path / "wrong.py").write_text("from anchordlm import Arm\nclass Short(Arm):\n    def anchors(self, task): ...")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def recipe(debug_recipe, finished_run, project):
    start = [f"backbone.model={finished_run}/backbone", "finetune=null", "grpo.steps=2", "decoding.snap=0"]
    return lambda *changes: load_recipe(debug_recipe, [*start, *changes])


def test_a_kind_and_arms_of_ones_own_train_and_compare(recipe, project, finished_run, jsonl, monkeypatch):
    arms = "[policy, my_arms.py:OpenWithDef, my_arms.py:Doubled]"
    rows = train(recipe("policy.kind=my_kind.py:Opening", f"evaluation.arms={arms}"), "run")["rows"]
    assert [row["arm"] for row in rows] == ["none", "policy", "OpenWithDef", "Doubled"]
    assert rows[1]["anchored_rate"] and "against_policy" in rows[2] and 2 < rows[3]["forward_passes"] <= 4
    records = jsonl(project / "run/rollouts.jsonl")
    for policy, opening, doubled in zip(records[6:12], records[12:18], records[18:], strict=True):
        assert policy["anchors"] in ([], [{"text": policy["proposal"], "position": 0}])
        assert opening["anchors"] == [{"text": "def", "position": 0}] and doubled["anchors"] == policy["anchors"]
    assert "every answer opens with def" in (project / "run/report.html").read_text()

    envs = [{"name": "generated", "train": 3, "validation": 4, "test": 6}]
    settings = {"envs": envs, "backbones": [finished_run / "backbone"], "policies": ["run"], "probes": None}
    comparison = load_comparison(settings | {"decoding": recipe().decoding}, [f"arms={arms}"])
    compare(comparison, "out")
    assert [record["text"] for record in jsonl(project / "out/rollouts.jsonl")] == [
        record["text"] for record in records
    ]
    (project / "my_arms.py").write_text((project / "my_arms.py").read_text().replace('"def"', '"for"'))
    compare(comparison, "out")
    assert jsonl(project / "out/rollouts.jsonl")[12]["anchors"] == [{"text": "for", "position": 0}]

    monkeypatch.chdir(finished_run)
    policy, first = load_policy(project / "run/policy"), records[6]
    (proposal,) = policy.proposals(load_backbone(policy.backbone), [first["prompt"]])
    assert proposal.text == first["proposal"]


def test_an_estimator_of_ones_own_trains_the_backbone(recipe, project, jsonl):
    folder = train_backbone(recipe("reinforce={steps: 2, batch_size: 8, estimator: my_estimator.py:halves}"), "run")
    assert json.loads((folder / "anchordlm.json").read_text())["objective"] == "grpo/my_estimator.py:halves"
    assert jsonl(project / "run/metrics.jsonl")[0]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("policy.kind=my_arms.py:Doubled", "must be a subclass of anchordlm.PolicyKind"),
        ("policy.kind=my_kind.py:PolicyKind", "must define parse and write"),
        ("policy.kind=guesser", "not every task is a hole"),
        ("evaluation.arms=[my_kind.py:Opening]", "must be a subclass of anchordlm.Arm"),
        ("evaluation.arms=[wrong.py:Short]", r"must define anchors as anchors\(self, task, rng\)"),
        ("policy.kind=__main__:Gone", "defined in the script or notebook"),
        ("grpo={optimizer: muon, weight_decay: 0.1}", "muon has no setting weight_decay"),
        ("evaluation.arms=[shufled]", "Did you mean 'shuffled'"),
        ("reinforce.estimator=cuopled", "Did you mean 'coupled'"),
        ("reinforce.estimator=my_kind.py:Opening", r"must take \(given, written, noise, rng\)"),
    ],
)
def test_a_wrong_plugin_stops_before_weights_load(recipe, no_weights, change, message):
    with pytest.raises(InputError, match=message):
        train(recipe(change), "run")

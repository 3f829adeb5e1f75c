"""A composer in the commands that take a policy. It needs constraints, which a bare prompt doesn't have."""

import json
import re

import pytest

from anchordlm import Decoding, InputError, load_recipe, train, train_backbone
from anchordlm.policy.composer import RULES, ComposerPolicy
from anchordlm.policy.settings import PolicySettings
from anchordlm.workflows.export import export
from anchordlm.workflows.generate import Generator, Request, outputs, read_rows
from anchordlm.workflows.pilot import pilot

ROWS = [{"prompt": f"Say {number}.", "constraints": ["use phrase n", "use phrase x"]} for number in range(20)]


@pytest.fixture(scope="module")
def composer(backbone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("composer")
    ComposerPolicy.new(PolicySettings(kind="composer"), backbone, Decoding(length=30, steps=2)).save(folder)
    return str(folder)


@pytest.fixture
def recipe(backbone, tmp_path):
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    settings = {
        "env": {"name": "text", "data": tmp_path / "tasks.jsonl"},
        "backbone": {"model": backbone.name},
        "decoding": {"length": 10, "steps": 1},
        "rewards": ["constraints"],
    }
    return lambda *changes: load_recipe(settings, changes)


def test_generate_pins_what_each_row_requires(composer, tmp_path):
    rows = [ROWS[0], {"prompt": "An object.", "constraints": ["use json_keys a"]}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    generator = Generator(Request(Decoding(), policy=composer))
    words, keys = outputs(generator, read_rows(generator, str(tmp_path / "in.jsonl")), 2)
    assert {anchor["text"].strip()[0].lower() for anchor in words["anchors"]} == {"n", "x"}
    assert '"a"' in keys["anchors"][0]["text"]
    with pytest.raises(InputError, match="this prompt has none"):
        generator.row("Say something.")


def test_the_harness_has_no_constraints_to_give(composer, no_weights):
    pytest.importorskip("lm_eval")
    from anchordlm.harness.model import HarnessModel

    with pytest.raises(InputError, match="anchordlm generate --policy"):
        HarnessModel(policy=composer)


def test_an_exported_composer_runs_its_cards_example(composer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    card, names = (export(composer, tmp_path / "mine") / "README.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names)
    assert "dog" in names["rollout"].text.lower()


def test_a_pilot_tries_the_composers_own_rules(recipe, tmp_path):
    found = pilot(recipe("policy.kind=composer", "grpo.batch_size=8"), tmp_path / "out", 1e-9)
    rows = {row["name"]: row for row in found["rows"]}
    assert {name[5:] for name in rows if name.startswith("rule/")} == set(RULES)
    assert (rows["menu"]["kind"], list(found["signal"])) == ("composer", ["composer"])
    assert rows["menu"]["mean"] >= rows["rule"]["mean"] > rows["none"]["mean"] and found["hours_by_stage"]["grpo"] > 0


def test_it_anchors_the_backbones_own_rollouts(recipe, composer, tmp_path, jsonl):
    changes = [f"reinforce={{anchors: {composer}, anchored_share: 1, steps: 1, batch_size: 8}}"]
    changes.append(f"rewards=[{__file__}:pinned]")
    train_backbone(recipe(*changes), tmp_path / "run")
    assert [line["reward"] for line in jsonl(tmp_path / "run/metrics.jsonl") if "reward" in line] == [2]
    (tmp_path / "tasks.jsonl").write_text("\n".join(json.dumps({"prompt": row["prompt"]}) for row in ROWS))
    with pytest.raises(InputError, match="no training task has any"):
        train_backbone(recipe(*changes), tmp_path / "other")


def pinned(task, anchors, text):
    return len(anchors)


def test_a_seed_group_trains_a_composer_for_each_seed(recipe, tmp_path):
    changes = ["policy.kind=composer", "grpo={steps: 1, batch_size: 8}", "evaluation.arms=[policy]", "seeds=[0, 1]"]
    assert train(recipe(*changes), tmp_path / "run")["rows"][-1]["arm"] == "policy"
    assert len(list(tmp_path.glob("run/seed-*/policy/composer.safetensors"))) == 2

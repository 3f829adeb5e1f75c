"""An exported policy works alone, anywhere, and its card is true."""

import json
import re
import shutil

import pytest
from huggingface_hub import ModelCard

from anchordlm import InputError, load_backbone, load_policy, load_recipe, train
from anchordlm.workflows.export import export

PROMPTS = ["f: sum of numbers above 3", "def add(a, b):"]
SOURCE = """
from anchordlm import Anchor, Candidate
def words(view, file, folders, separator):
    text = open(file).read() + open(folders[0] + separator + "more.txt").read()
    return [Candidate([Anchor(word, 0)]) for word in text.split()]
"""
MENU = "[{{name: '{0}/mine.py:words', options: {{file: {0}/words.txt, folders: [{0}/lists], separator: /}}}}]"


def proposals(name, **options):
    policy = load_policy(name, **options)
    return [
        proposal.text
        for proposal in policy.proposals(load_backbone(policy.backbone, **policy.backbone_options), PROMPTS)
    ]


def assert_names_no_path(folder, root):
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        assert str(root).encode() not in path.read_bytes(), path


@pytest.mark.parametrize(
    "changes",
    [
        [
            "policy={{model: {0}/base, lora: {{rank: 2}}}}",
            "finetune={{steps: 1, lora: {{rank: 2}}}}",
            "decoding.length=150",
        ],
        [
            "policy={{kind: scorer}}",
            "policy.scorer.menu=" + MENU,
            "finetune=null",
        ],
    ],
    ids=["adapters", "own source"],
)
def test_it_brings_along_all_that_is_local(debug_recipe, model_folder, tmp_path, tmp_path_factory, changes, hub):
    home = tmp_path / "home"
    for name, kind in (("base", "llama"), ("bert", "bert")):
        shutil.copytree(model_folder(kind), home / name)
    (home / "mine.py").write_text(SOURCE)
    (home / "words.txt").write_text("def for")
    (home / "lists").mkdir()
    (home / "lists/more.txt").write_text(" if")
    brief = ["warm_start.steps=2", "warm_start.optimizer=adamw", "grpo.steps=1", "evaluation.arms=[policy]"]
    changes = [f"backbone={{model: {home}/bert}}", *brief, *(change.format(home) for change in changes)]
    train(load_recipe(debug_recipe, changes), home / "run")
    wanted, logits = proposals(home / "run"), load_backbone(load_policy(home / "run").backbone).logits([[5, 2, 9]])
    export(home / "run", tmp_path / "exported")
    shutil.rmtree(home)
    moved = (tmp_path / "exported").rename(tmp_path / "moved")
    assert_names_no_path(moved, tmp_path_factory.getbasetemp())
    policy = load_policy(moved)
    assert proposals(moved) == wanted
    assert load_backbone(policy.backbone, **policy.backbone_options).logits([[5, 2, 9]]).equal(logits)
    hub("org/policy", moved)
    if policy.card.has_menu:
        narrow = shutil.copytree(model_folder("bert"), tmp_path / "narrow")
        config = json.loads((narrow / "config.json").read_text())
        (narrow / "config.json").write_text(json.dumps(config | {"hidden_size": 8}))
        with pytest.raises(InputError, match="this one is 8 wide"):
            export(moved, tmp_path / "other", str(narrow))
        with pytest.raises(InputError, match=r"runs code of its own \(mine.py:words\)"):
            load_policy("org/policy")
    assert proposals("org/policy", trust_remote_code=policy.card.has_menu) == wanted


def test_the_card_gives_the_runs_results_and_a_snippet_that_works(finished_run, tmp_path, monkeypatch, capsys):
    card = ModelCard.load(export(finished_run, tmp_path / "mine") / "README.md")
    assert_names_no_path(tmp_path, finished_run.parents[1])
    assert card.data.library_name == "anchordlm"
    assert all(fact in card.text for fact in ("`length=44`, `steps=2`", "`name=generated`", "`mine.py:letters` x 0.5"))
    for row in json.loads((finished_run / "results.json").read_text())["rows"]:
        assert re.search(rf"\| `{row['arm']}` \| [^|]+ \| {row['success_rate']:.1%} \|", card.text)
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], names := {})
    assert capsys.readouterr().out == names["rollout"].text + "\n"
    with pytest.raises(InputError, match="isn't an empty folder"):
        export(finished_run, tmp_path / "mine")


def test_a_name_stays_text_in_the_card(finished_run, tmp_path):
    card = ModelCard.load(export(finished_run, tmp_path / "{{ 6*7 }}`<b>|\n---") / "README.md")
    assert card.data.library_name == "anchordlm" and card.text.startswith("\n# `{{ 6*7 }} <b>  ---`\n")


def test_only_the_final_policy_claims_the_results(finished_run, tmp_path):
    folder = export(finished_run / "checkpoints/grpo/checkpoint-12", tmp_path / "early")
    assert "no tasks or results are recorded" in (folder / "README.md").read_text()
    assert not list(folder.glob("*.pt")) and load_policy(folder).backbone == str(folder / "backbone")


def test_a_backbone_that_has_moved_is_named_anew(finished_run, tmp_path, hub):
    policy = shutil.copytree(finished_run / "policy", tmp_path / "policy")
    card = json.loads((policy / "anchordlm.json").read_text())
    (policy / "anchordlm.json").write_text(json.dumps(card | {"backbone": "/gone/backbone"}))
    assert proposals(policy, backbone=finished_run / "backbone") == proposals(finished_run)
    with pytest.raises(InputError, match=r"no longer in /gone/backbone\. Name it with --backbone"):
        export(policy, tmp_path / "out")
    hub("org/tiny", finished_run / "backbone")
    exported = load_policy(export(policy, tmp_path / "out", "org/tiny")).card
    assert (exported.backbone, exported.backbone_revision) == ("org/tiny", "c" * 40)
    assert not (tmp_path / "out/backbone").exists()
    with pytest.raises(InputError, match="the hub gives no policy"):
        load_policy("org/missing")

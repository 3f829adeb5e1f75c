"""`verify` on a tiny trained checkpoint, as it was saved and with one setting made wrong."""

import json
import re
import shutil

import pytest
from typer.testing import CliRunner

from anchordlm import Decoding, InputError, load_recipe, train_backbone
from anchordlm.cli import app
from anchordlm.workflows import verify as workflow
from anchordlm.workflows.verify import GENERAL, Sample

REPLIES = ["a b a c a d a e a f a g", "b a c a b a d a b a e a", "c c d d c e c f d d e c", "f e d c b a a b c d e f"]


@pytest.fixture(autouse=True)
def fewer_hidden_tokens(monkeypatch):
    monkeypatch.setattr(workflow, "_MIN_HIDDEN_TOKENS", 60)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    def train(family, steps, learning_rate):
        folder = tmp_path_factory.mktemp(family)
        rows = [{"prompt": f"say {n}", "reference": text, "split": "train"} for n, text in enumerate(REPLIES)]
        (folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
        recipe = {
            "device": "cpu",
            "env": {"name": "text", "data": str(folder / "tasks.jsonl")},
            "backbone": {"model": "scratch", "family": family, "size": {"layers": 2, "width": 32, "heads": 2}},
            "finetune": {"steps": steps, "batch_size": 16, "optimizer": "muon", "learning_rate": learning_rate},
            "decoding": {"length": 16},
        }
        return train_backbone(load_recipe(recipe), folder / "run"), folder / "tasks.jsonl"

    return train


@pytest.fixture(scope="module")
def dream(trained):
    return trained("dream", 100, 0.03)


def verify(model, tasks, *more):
    words = ["verify", str(model), *more, *(["--env", "text", "--data", str(tasks)] if tasks else [])]
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    verdicts = {
        name: verdict for verdict, name in re.findall(r"(?m)^(ok|FAULT|unclear) +(\w+(?: \w+)?)  ", result.stdout)
    }
    assert result.exit_code == ("FAULT" in verdicts.values())
    return verdicts, result.stdout


def test_a_sound_checkpoint_passes_and_each_fault_would_have_shown(dream):
    verdicts, printed = verify(*dream)
    assert set(verdicts.values()) <= {"ok", "unclear"} and len(verdicts) == 8, printed
    assert {verdicts[name] for name in ("shift", "rotary base", "mask token")} == {"ok"}, printed
    assert all(text in printed for text in ("shift=True", "cache=dual", repr(REPLIES[0]), "No fault was found."))


@pytest.mark.parametrize(
    ("setting", "file", "right", "wrong"),
    [
        ("shift", "anchordlm.json", '"shift": true', '"shift": false'),
        ("mask token", "tokenizer_config.json", '"mask_token": "<mask>"', '"mask_token": "<pad>"'),
        ("rotary base", "config.json", r'"rope_theta": [\d.]+', '"rope_theta": 1000000.0'),
    ],
)
def test_a_wrong_setting_is_caught_and_named(dream, tmp_path, setting, file, right, wrong):
    folder = shutil.copytree(dream[0], tmp_path / "backbone")
    text, changes = re.subn(right, wrong, (folder / file).read_text())
    (folder / file).write_text(text)
    verdicts, printed = verify(folder, dream[1])
    assert changes and verdicts[setting] == "FAULT", printed


def test_a_narrow_backbone_fails_on_general_text_and_is_told_of_env(dream):
    verdicts, printed = verify(dream[0], None)
    assert verdicts["recovery"] == "FAULT" and "--env" in printed


def test_diffusion_gemma_has_no_shift_or_mask_to_check(trained):
    verdicts, printed = verify(*trained("diffusion_gemma", 300, 0.01), "steps=4")
    assert "FAULT" not in verdicts.values() and not {"shift", "mask token"} & verdicts.keys(), printed
    assert verdicts["recovery"] == "ok"


@pytest.mark.parametrize("name", ["llada2", "sdar", "nemotron", "dreamon", "stable_diffcoder"])
def test_random_weights_fail_to_recover_and_pass_the_samplers_checks(conformance, name):
    findings = workflow.verify(conformance(name), [Sample("a", GENERAL[4].reply[:80])] * 2, Decoding(length=8))
    verdicts = {check.name: check.verdict for check in findings.checks}
    assert (verdicts["recovery"], verdicts["batching"], verdicts["anchors"]) == ("FAULT", "ok", "ok")


def test_bad_input_is_refused_first(finished_run, no_weights):
    with pytest.raises(InputError, match="has no cache"):
        verify(finished_run / "backbone", None, "cache=dual")

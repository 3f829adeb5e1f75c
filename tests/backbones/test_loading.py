import json
import shutil

import pytest
import torch
from transformers import AutoModel

from anchordlm import Anchor, Decoding, Hole, InputError, denoise, load_backbone, load_recipe, train_backbone
from anchordlm.backbones.backbone import logits_at


@pytest.mark.parametrize("kind", ["modernbert", "bert", "roberta", "distilbert", "electra", "albert"])
def test_logits_at_some_positions_equal_the_full_logits(model_folder, kind):
    backbone = load_backbone(model_folder(kind), device="cpu")
    ids = torch.randint(4, 200, (3, 9), generator=torch.Generator().manual_seed(0))
    rows, columns = torch.tensor([0, 0, 2]), torch.tensor([1, 8, 4])
    full = backbone.logits(ids)
    assert full.shape == (3, 9, len(backbone.tokenizer))
    torch.testing.assert_close(logits_at(backbone.model, ids, torch.ones_like(ids), rows, columns), full[rows, columns])
    assert torch.equal(backbone.logits(ids), full)


def test_a_backbone_loads_frozen_and_in_float32_on_a_cpu(backbone):
    assert not backbone.model.training
    assert not any(parameter.requires_grad for parameter in backbone.model.parameters())
    assert backbone.dtype == torch.float32


def test_the_dtype_can_be_named(model_folder):
    backbone = load_backbone(model_folder("bert"), dtype="bfloat16")
    assert backbone.dtype == torch.bfloat16
    assert len(denoise(backbone, ["x"], Decoding(length=4))[0].token_ids) == 4
    with pytest.raises(InputError, match="Did you mean 'bfloat16'"):
        load_backbone(model_folder("bert"), dtype="bfloat")


@pytest.fixture(scope="module")
def finished_run(debug_recipe, tmp_path_factory):
    """A run that trains only a backbone, which is all that these tests need."""
    return train_backbone(load_recipe(debug_recipe, ["finetune.steps=1"]), tmp_path_factory.mktemp("run")).parent


def test_our_own_checkpoint_recommends_its_length_and_uses_its_template(finished_run):
    backbone = load_backbone(finished_run / "backbone")
    assert len(denoise(backbone, ["hello"], Decoding(steps=1))[0].token_ids) == 44
    assert backbone.tokenizer.decode(backbone.codec.canvas("hello", 4).before) == "hello<answer>"


def test_a_masked_lm_gets_its_frame_of_special_tokens(backbone):
    canvas = backbone.codec.canvas(Hole("a", "b", 3), 64)
    assert [backbone.tokenizer.decode(part) for part in (canvas.before, canvas.after)] == ["<answer>a", "b<end>"]
    assert canvas.length == 3


def test_what_is_not_a_backbone_is_refused_before_weights_load(model_folder, finished_run, tmp_path, no_weights):
    for folder, message in [(tmp_path, "no config.json"), (finished_run, "holds a run, not a backbone. Try")]:
        with pytest.raises(InputError, match=message):
            load_backbone(folder)


def test_a_causal_model_is_refused(model_folder):
    with pytest.raises(InputError, match="not a masked LM"):
        load_backbone(model_folder("llama"))


def test_a_checkpoint_without_its_head_is_refused(model_folder, tmp_path):
    shutil.copytree(model_folder("bert"), tmp_path, dirs_exist_ok=True)
    AutoModel.from_pretrained(model_folder("bert")).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="masked-LM head"):
        load_backbone(tmp_path)


def test_a_newer_format_is_refused(finished_run, tmp_path):
    shutil.copytree(finished_run / "backbone", tmp_path, dirs_exist_ok=True)
    (tmp_path / "anchordlm.json").write_text(json.dumps({"format_version": 99, "kind": "backbone"}))
    with pytest.raises(InputError, match="Upgrade anchordlm"):
        load_backbone(tmp_path)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["answerdotai/ModernBERT-base", "FacebookAI/roberta-base"])
def test_real_weights_fill_a_hole_around_an_anchor(name):
    backbone = load_backbone(name)
    holes = [Hole("The capital of France is", ".", 1), Hole("She lives in", ", in the United States.", 2)]
    plain, steered = denoise(backbone, holes, anchors=[[], [Anchor(" Angeles", 1)]])
    assert (plain.text, steered.text) == (" Paris", " Los Angeles")
    assert len(backbone.revision) == 40


@pytest.mark.cuda
def test_a_gpu_is_chosen_and_agrees_with_the_cpu(model_folder, backbone):
    assert load_backbone(model_folder("modernbert")).device.type == "cuda"
    job = (
        ["def add(", Hole("a", "b", 5)],
        Decoding(length=8, steps=3, temperature=1.0, snap=1),
        [[Anchor("x", 2)], []],
    )
    assert denoise(load_backbone(model_folder("modernbert"), dtype="float32"), *job) == denoise(backbone, *job)

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from anchordlm import Decoding, Family, Hole, InputError, denoise, load_backbone, load_recipe, train_backbone
from anchordlm.backbones import attention
from anchordlm.backbones.families import LLADA
from anchordlm.backbones.loading import save_backbone
from anchordlm.backbones.settings import Size
from anchordlm.backbones.spec import describe, describe_scratch
from anchordlm.utils.devices import pick_device

ROOT = Path(__file__).parents[1] / "conformance"
IDS = torch.arange(40, 60)[None]


def variant(tmp_path, family, name="model", tensors=None, **config):
    """A copy of a conformance checkpoint, with changes."""
    folder = Path(shutil.copytree(ROOT / family, tmp_path / name))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    if tensors:
        save_file(tensors(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


def rename_token(folder, old, new):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_text((folder / name).read_text().replace(old, new))


def test_a_sharded_checkpoint_loads_the_same(conformance, tmp_path):
    folder = variant(tmp_path, "llada2")
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    homes = {key: f"model-{index % 3}.safetensors" for index, key in enumerate(tensors)}
    for home in set(homes.values()):
        save_file({key: tensors[key] for key in tensors if homes[key] == home}, folder / home)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    assert torch.equal(load_backbone(folder, "cpu").logits(IDS), conformance("llada2").logits(IDS))


@pytest.mark.parametrize(
    ("source", "name", "config", "family", "shift", "block"),
    [
        ("dream", "open-dcoder-0.5B", {"model_type": "qwen2"}, "open_dcoder", True, None),
        ("dream", "Dream-v0-Instruct-7B", {}, "dream_v0", True, None),
        ("dream", "coder-mdlm", {"model_type": "a2d-qwen2"}, "a2d_qwen2", False, None),
        ("a2d_qwen3", "Qwen3-0.6B-diffusion-bd3lm-v0.1", {}, "a2d_qwen3_block", False, 32),
        ("a2d_qwen3", "SDAR", {"model_type": "sdar", "attn_implementation": "flex_attention"}, "sdar", False, 4),
        ("sdar", "TraDo-8B-Instruct", {}, "sdar", False, 4),
        ("sdar", "SDAR-8B-Chat-b16", {}, "sdar_b16", False, 16),
        ("sdar_moe", "SDAR-30B-A3B-Chat-b8", {"block_size": 8}, "sdar_moe_b8", False, 8),
        ("stable_diffcoder", "renamed", {}, "stable_diffcoder", False, 4),
        ("stable_diffcoder", "Stable-DiffCoder-8B", {"architectures": ["Llama"]}, "stable_diffcoder", False, 4),
    ],
)
def test_families_that_share_a_layout_are_told_apart(tmp_path, caplog, source, name, config, family, shift, block):
    folder = variant(tmp_path, source, name, **config)
    backbone = load_backbone(folder, "cpu")
    assert (describe(str(folder)).family.name, backbone.codec.shift, backbone.codec.block) == (family, shift, block)
    assert ("can't steer the blocks before" in caplog.text) == bool(block)
    assert (backbone.codec.context == 2048) == (family == "dream_v0")
    changed = (backbone.logits(IDS) != backbone.logits(IDS.index_fill(1, torch.tensor(19), 3))).any(-1)[0]
    assert changed.tolist() == [block is None or column // block == 19 // block for column in range(20)]


def test_illada_is_a_llama_with_a_tied_head_and_a_mask_that_nothing_declares(model_folder, tmp_path):
    stock = AutoModelForCausalLM.from_pretrained(model_folder("llama"), attn_implementation="eager")
    stock.config.tie_word_embeddings, stock.lm_head.weight = True, stock.model.embed_tokens.weight
    folder = shutil.copytree(model_folder("llama"), tmp_path / "model")
    stock.save_pretrained(folder)
    config, tokenizer = (json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer_config.json"))
    config |= {"model_type": "illada", "architectures": ["ILLaDAForCausalLM"], "layer_norm_eps": None}
    config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "resid_pdrop": 0.0}
    config["rope_scaling"] = {"rope_type": "default", "factor": 1.0}
    del tokenizer["mask_token"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer))

    backbone = load_backbone(folder, "cpu")
    assert (backbone.codec.mask_id, backbone.decoding.block) == (5, 32)
    torch.testing.assert_close(backbone.logits(IDS), stock(IDS, attention_mask=torch.zeros(1, 1, 20, 20)).logits)
    (folder / "config.json").write_text(json.dumps(config | {"layer_norm_eps": 1e-5}))
    with pytest.raises(InputError, match="has layer_norm_eps=1e-05"):
        describe(str(folder))


def test_only_llada_2_1_edits_by_default(tmp_path):
    names = {"LLaDA2.0-mini": None, "LLaDA2.1-mini": 0.5}
    assert {name: describe(str(variant(tmp_path, "llada2", name))).decoding.edit_threshold for name in names} == names


@pytest.mark.parametrize(
    ("source", "name", "config", "message"),
    [
        ("llada2", "LLaDA2.2-flash", {}, "LLaDA2.2 isn't supported.*Use LLaDA2.1"),
        ("llada2", "renamed", {"expert_capacity": 48, "block_size": 32}, "LLaDA2.2 isn't supported"),
        ("sdar", "renamed", {"block_size": 16}, "block_size=16.*backbone.family"),
        ("nemotron", "renamed", {"dlm_paradigm": "autoregressive"}, "needs 'bidirectional'"),
        ("dream", "DreamOn-v0-7B", {}, r"has no <\|expand\|>"),
        ("stable_diffcoder", "Seed-Coder-8B", {"architectures": ["LlamaForCausalLM"]}, "not a masked LM or a diff"),
    ],
)
def test_a_checkpoint_that_would_run_wrongly_is_refused(tmp_path, source, name, config, message):
    with pytest.raises(InputError, match=message):
        describe(str(variant(tmp_path, source, name, **config)))


@pytest.mark.parametrize("family", ["dreamon", "nemotron"])
def test_a_familys_rules_survive_saving_in_the_stock_layout(conformance, tmp_path, family):
    backbone, job = conformance(family), ([Hole("a = [", "]", (1, 9))], Decoding(order="entropy", tempered=True))
    card = {"decoding": backbone.decoding.model_dump(exclude_defaults=True)}
    save_backbone(backbone.model, backbone.model.state_dict(), describe(backbone.name), tmp_path / "saved", card)
    assert denoise(load_backbone(tmp_path / "saved", "cpu"), *job) == denoise(backbone, *job)


def test_rules_that_cannot_hold_are_refused(conformance):
    with pytest.raises(InputError, match="give it a block and no shift"):
        Family("m", "llama", causal_context=True)
    with pytest.raises(InputError, match="doesn't teach the rules of dreamon"):
        describe_scratch("dreamon", Size(), conformance("dream").tokenizer)


def test_diffucoders_template_filler_and_tokenizer_files(tmp_path):
    folder = variant(tmp_path, "dream", "DiffuCoder-7B-cpGRPO", mask_token_id=100)
    (folder / "tokenizer.json").unlink()
    letters = [*map(chr, range(33, 127)), "Ġ", "Ċ"]
    added = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|dlm_pad|>", "<|mask|>"]
    (folder / "vocab.json").write_text(json.dumps({letter: index for index, letter in enumerate(letters)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    settings = {"tokenizer_class": "DreamTokenizer", "auto_map": {"AutoTokenizer": ["absent.DreamTokenizer", None]}}
    settings["added_tokens_decoder"] = {96 + at: {"content": each, "special": True} for at, each in enumerate(added)}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    codec = load_backbone(folder, "cpu").codec
    shown = codec.tokenizer.decode(codec.canvas("Hi", 4).before)
    assert shown.endswith("<|im_start|>user\nHi\n<|im_end|>\n<|im_start|>assistant\n")
    assert (codec.mask_id, codec.decode([*codec.encode("ok"), 99, *codec.encode("no")])) == (100, "ok")
    assert codec.end_id == 99
    assert describe(str(folder), chat=False).codec.canvas("Hi", 4).before == tuple(codec.encode("Hi"))


def test_a_family_of_ones_own(conformance, tmp_path):
    folder = variant(tmp_path, "dream", model_type="mine", tensors=lambda old: {f"x.{key}": old[key] for key in old})
    with pytest.raises(InputError, match=r"name its family in backbone\.family"):
        load_backbone(folder)
    (tmp_path / "mine.py").write_text(
        "from anchordlm import Family\nMINE = Family('m', 'qwen2', keys={r'^x\\.': ''}, shift=True)"
    )
    for family in (Family("m", "qwen2", keys={r"^x\.": ""}, shift=True), f"{tmp_path}/mine.py:MINE"):
        assert torch.equal(load_backbone(folder, "cpu", family=family).logits(IDS), conformance("dream").logits(IDS))
    with pytest.raises(InputError, match="doesn't fit the family dream: it lacks 'hidden_size'"):
        describe(str(ROOT / "llada"), "dream")
    with pytest.raises(InputError, match="scales or caps"):
        load_backbone(
            variant(tmp_path, "llada", "g"),
            family=replace(LLADA, stock_type="granite", config=lambda c: {**LLADA.config(c), "logits_scaling": 4}),
        )
    with pytest.raises(InputError, match="Did you mean 'dream'"):
        load_backbone(folder, family="draem")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"tensors": lambda old: {key: old[key] for key in old if "ln_f" not in key}},
            "lacks 1 tensors, such as model.norm",
        ),
        ({"tensors": lambda old: {**old, "extra.bias": torch.ones(1)}}, "doesn't use, such as extra.bias"),
        ({"mlp_hidden_size": 32}, "6 tensors of another shape"),
        ({"alibi": True}, "alibi=True, and the family llada needs False"),
        ({"mask_token_id": None}, "mask token of .* is unknown"),
    ],
)
def test_a_checkpoint_that_would_predict_noise_is_refused(tmp_path, changes, message):
    folder = variant(tmp_path, "llada", **changes)
    rename_token(folder, "<|mdm_mask|>", "<other>")
    with pytest.raises(InputError, match=message):
        load_backbone(folder)


@pytest.mark.parametrize("file", ["tokenizer.json", "model.safetensors"])
def test_a_damaged_file_is_bad_input(tmp_path, file):
    (variant(tmp_path, "dream") / file).write_text("{}")
    with pytest.raises(InputError, match="Can't load the"):
        load_backbone(tmp_path / "model")


def test_only_a_checkpoints_own_name_tells_its_family(tmp_path):
    names = {"bd3lm/checkpoint-final": 32, "bd3lm_or_not/mdlm": None}
    assert {name: describe(str(variant(tmp_path, "a2d_qwen3", name))).codec.block for name in names} == names


def test_no_kernel_comes_from_the_hub_and_each_process_names_its_own_gpu(conformance, monkeypatch):
    assert not conformance("llada").model.use_kernels
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert [str(pick_device(name)) for name in (None, "cuda", "cuda:1")] == ["cuda:3", "cuda:3", "cuda:1"]


def test_attention_that_turns_out_causal_is_refused(monkeypatch):
    def causal(*arguments, **options):
        return sdpa_attention_forward(*arguments, **options | {"is_causal": True})

    monkeypatch.setitem(AttentionInterface._global_mapping, attention.NAME, causal)
    with pytest.raises(InputError, match="is causal"):
        load_backbone(ROOT / "llada")


def test_a_prompt_past_the_context_is_refused(conformance):
    with pytest.raises(InputError, match="context of 128"):
        denoise(conformance("llada"), ["x" * 100], Decoding(length=32))


@pytest.mark.parametrize("makers_names", [False, True])
def test_a_lora_adapter(tmp_path, makers_names):
    torch.manual_seed(0)
    config = LoraConfig(
        r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, alpha_pattern={"down_proj": 32}
    )
    tuned = get_peft_model(load_backbone(ROOT / "llada", "cpu").model, config)
    tuned.save_pretrained(tmp_path)
    if makers_names:
        path, swaps = (
            tmp_path / "adapter_model.safetensors",
            {"layers": "transformer.blocks", "self_attn.": "", "mlp.down_proj": "ff_out"},
        )
        tensors = load_file(path)
        for old, new in swaps.items():
            tensors = {key.replace(old, new): tensor for key, tensor in tensors.items()}
        save_file(tensors, path)
        settings = tmp_path / "adapter_config.json"
        settings.write_text(settings.read_text().replace("down_proj", "ff_out"))
    for backbone in (load_backbone(tmp_path, "cpu"), load_backbone(ROOT / "llada", "cpu", adapter=tmp_path)):
        torch.testing.assert_close(backbone.logits(IDS), tuned(IDS).logits)
    with pytest.raises(InputError, match="adapter"):
        load_backbone(ROOT / "a2d_qwen3", adapter=tmp_path)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("quantize", "agreement"), [("4bit", 0.7), ("8bit", 0.98)])
def test_quantized_loading(conformance, tmp_path, quantize, agreement, device):
    pytest.importorskip("bitsandbytes")
    backbone = load_backbone(ROOT / "llada", device, quantize=quantize)
    assert backbone.model.model.layers[0].mlp.up_proj.weight.element_size() == 1
    logits = torch.stack([each.logits(IDS).flatten().float().cpu() for each in (backbone, conformance("llada"))])
    assert agreement < torch.corrcoef(logits)[0, 1] < 1
    assert len(denoise(backbone, ["x"], Decoding(length=4, cache="dual"))[0].token_ids) == 4


def test_4_bits_run_where_bitsandbytes_would_pack_layers_that_its_kernel_cannot_take(monkeypatch):
    layers = pytest.importorskip("bitsandbytes.nn.modules")
    logits = []
    for has_instructions in (False, True):
        monkeypatch.setattr(layers, "has_avx512bf16", lambda answer=has_instructions: answer)
        logits.append(load_backbone(ROOT / "llada", "cpu", "float32", quantize="4bit").logits(IDS))
    assert torch.equal(*logits)


@pytest.mark.parametrize("family", ["llada", "dream"])
def test_a_finetuned_family_learns_and_loads_in_the_stock_layout(debug_recipe, tmp_path, family):
    (tmp_path / "t.jsonl").write_text(
        json.dumps({"prompt": "p", "tests": "assert x", "reference": "x = 12", "split": "train"})
    )
    overrides = [
        f"env={{name: code, data: {tmp_path}/t.jsonl}}",
        f"backbone.model={ROOT / family}",
        "decoding={length: 8}",
    ]
    folder = train_backbone(
        load_recipe(debug_recipe, [*overrides, "finetune.steps=60", "finetune.save_every=99"]), tmp_path / "run"
    )
    assert denoise(load_backbone(folder, "cpu"), ["p"])[0].text == "x = 12"
    assert AutoModelForCausalLM.from_pretrained(folder).config.is_causal is False


@pytest.mark.cuda
def test_compiled_layers_give_the_same(conformance):
    job = ["a prompt", "a prompt!"], Decoding(length=16, block=8, cache="dual")
    compiled = load_backbone(ROOT / "dream", "cuda", "float32", compile=True, cuda_graphs=True)
    assert denoise(compiled, *job) == denoise(conformance("dream"), *job)


def test_logits_that_are_scaled_a_little_are_refused(tmp_path):
    family = replace(LLADA, stock_type="granite", config=lambda config: {**LLADA.config(config), "logits_scaling": 1.2})
    with pytest.raises(InputError, match="scales or caps"):
        load_backbone(
            shutil.copytree(Path(__file__).parents[1] / "conformance/llada", tmp_path / "model"), "cpu", family=family
        )

"""The families against the configs, weight indexes and tokenizer files of published checkpoints."""

import json
import re
import tarfile
from functools import cache

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM

from anchordlm.backbones.spec import describe

CHATML = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
LLADA2 = "<role>SYSTEM</role>detailed thinking off<|role_end|><role>HUMAN</role>Hi<|role_end|><role>ASSISTANT</role>"
# The family, the mask, the end tokens with the filler first, the context, and how "Hi" is shown.
EXPECTED = {
    "Dream-v0-Instruct-7B": (
        *("dream_v0", 151666, (151643, 151645), 2048),
        "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n" + CHATML,
    ),
    "LLaDA-8B-Instruct": (
        *("llada", 126336, (126081, 126348), 4096),
        "<|startoftext|><|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>"
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
    ),
    "LLaDA2.0-mini": ("llada2", 156895, (156892, 156900), 32768, LLADA2),
    "LLaDA2.1-mini": ("llada2_1", 156895, (156892, 156900), 32768, LLADA2),
    "SDAR-8B-Chat": ("sdar", 151669, (151643, 151645), 32768, CHATML),
    "SDAR-30B-A3B-Chat": ("sdar_moe", 151669, (151643, 151645), 32768, CHATML),
}
# LLaDA2's files give its special tokens no ids. The first two are its makers' sampler's, and the last is made up.
LLADA2_IDS = {"<|endoftext|>": 156892, "<|mask|>": 156895, "<|role_end|>": 156900}


def stand_in_for_the_vocabulary(folder):
    """The LLaDAs come without tokenizer.json. This one has the bytes, and their special tokens in their places."""
    declared = json.loads((folder / "tokenizer_config.json").read_text()).get("added_tokens_decoder", {})
    special = {token["content"]: int(index) for index, token in declared.items()} or LLADA2_IDS
    names = dict(enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))) | {at: name for name, at in special.items()}
    tokenizer = Tokenizer(models.BPE({names.get(at, f"unused{at}"): at for at in range(max(names) + 1)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def published(public_data, tmp_path_factory):
    @cache
    def read(name):
        folder = tmp_path_factory.mktemp("published") / name
        with tarfile.open(public_data / "checkpoints" / f"{name}.tar.gz") as archive:
            archive.extractall(folder, filter="data")
        if name.startswith("LLaDA"):
            stand_in_for_the_vocabulary(folder)
        return describe(str(folder)), json.loads((folder / "model.safetensors.index.json").read_text())

    return read


def stock_names(family, key):
    """transformers keeps a layer's experts in two tensors."""
    key = re.sub(r"experts\.\d+\.(gate|up)_proj\.weight", "experts.gate_up_proj", family.rename(key))
    key = re.sub(r"experts\.\d+\.down_proj\.weight", "experts.down_proj", key)
    if family.fused_qkv and key.endswith(family.fused_qkv):
        return [key.replace(family.fused_qkv, f"self_attn.{part}_proj.weight") for part in "qkv"]
    return [key]


@pytest.mark.parametrize("name", EXPECTED)
def test_the_stock_model_has_the_published_tensors_and_their_size(published, name):
    checkpoint, index = published(name)
    with torch.device("meta"):
        tensors = AutoModelForCausalLM.from_config(checkpoint.config).state_dict()
    assert {stock for key in index["weight_map"] for stock in stock_names(checkpoint.family, key)} == set(tensors)
    # All are in bfloat16, but for the biases of LLaDA2.1's routers.
    wide = sum(each.numel() for key, each in tensors.items() if "correction_bias" in key and "2.1" in name)
    assert 2 * (sum(each.numel() for each in tensors.values()) + wide) == index["metadata"]["total_size"]


@pytest.mark.parametrize("name", EXPECTED)
def test_tokens_and_templates(published, name):
    checkpoint, _ = published(name)
    codec, (family, mask, ends, context, shown) = checkpoint.codec, EXPECTED[name]
    assert (checkpoint.family.name, codec.mask_id, codec.context) == (family, mask, context)
    assert (codec.end_id, codec.end_ids) == (ends[0], set(ends))
    before = codec.canvas("Hi", 8).before
    assert codec.tokenizer.decode(before) == shown
    assert ends[1] in before
    assert codec.decode([*codec.encode("x = 1"), ends[1], *codec.encode("more")]) == "x = 1"

"""Backbones with random weights at real models' shapes, for the suites that time the sampler."""

from argparse import ArgumentParser
from typing import Any, NamedTuple

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from anchordlm import Backbone, Decoding
from anchordlm.backbones import attention
from anchordlm.backbones.codec import Codec
from anchordlm.utils.devices import pick_device, pick_dtype

_FIELDS = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size"
SHAPES = {
    "llada-8b": ("llama", 32, 4096, 12288, 32, 32, 126464),
    "dream-7b": ("qwen2", 28, 3584, 18944, 28, 4, 152064),
    "qwen-0.5b": ("qwen2", 24, 896, 4864, 14, 2, 151936),
    "smollm2": ("llama", 30, 576, 1536, 9, 3, 49152),
    "tiny": ("llama", 1, 32, 64, 2, 2, 256),
}


class Workload(NamedTuple):
    rows: int
    prompt: int  # tokens
    length: int  # tokens of the response
    block: int
    steps: int

    def __str__(self) -> str:
        return "{} rows of {} + {} tokens, blocks of {}, {} steps".format(*self)

    @property
    def blocks(self) -> int:
        return self.length // self.block


def shape_fields(shape: str) -> dict[str, Any]:
    return dict(zip(_FIELDS.split(), SHAPES[shape][1:], strict=True))


def add_shape(parser: ArgumentParser) -> None:
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--device", default="auto")


def random_backbone(shape: str, where: str) -> Backbone:
    """Build a backbone whose tokens are their own ids, written as words, and print what it runs on.

    On a CPU it is always in float32, so that figures from different processors can be compared.
    """
    device = pick_device(where)
    dtype = pick_dtype(device, "float32" if device.type == "cpu" else "auto")
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} CPU threads"
    print(f"{shape} on {hardware}, {dtype}, torch {torch.__version__}, transformers {transformers.__version__}")
    config = AutoConfig.for_model(SHAPES[shape][0], **shape_fields(shape), is_causal=False, use_cache=False)
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, attn_implementation=attention.NAME, dtype=dtype)
    core = Tokenizer(models.WordLevel({str(index): index for index in range(config.vocab_size)}))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    codec = Codec(PreTrainedTokenizerFast(tokenizer_object=core), 2048, mask_id=0, shift=shape == "dream-7b")
    return Backbone(model, codec, Decoding(), shape)


def random_tokens(backbone: Backbone, rows: int, count: int) -> Tensor:
    """Return the same ids for every job that asks for this size. None is the mask's."""
    return torch.randint(1, backbone.model.config.vocab_size, (rows, count), generator=torch.Generator().manual_seed(0))


def as_prompts(ids: Tensor) -> list[str]:
    return [" ".join(map(str, row)) for row in ids.tolist()]


@torch.inference_mode()
def run_trunk(backbone: Backbone, work: Workload) -> None:
    """Make a workload's bare forward passes, with no vocabulary head, attention mask or sampling."""
    ids = random_tokens(backbone, work.rows, work.prompt + work.length).to(backbone.device)
    for _ in range(work.steps):
        backbone.model.base_model(input_ids=ids)
    if backbone.device.type == "cuda":
        torch.cuda.synchronize()

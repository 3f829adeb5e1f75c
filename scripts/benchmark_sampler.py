"""Time `denoise` beside the bare forward passes of the same trunk. The weights are random, so nothing is downloaded."""

import argparse
import random
from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from anchordlm import Backbone, Decoding, denoise
from anchordlm.backbones.codec import Codec
from anchordlm.devices import pick_device, pick_dtype


class Shape(NamedTuple):
    model_type: str
    layers: int
    width: int
    mlp_width: int
    heads: int
    key_value_heads: int
    vocabulary: int


class Setting(NamedTuple):
    batch: int
    prompt: int
    length: int
    block: int
    steps: int


SHAPES = {
    "llada-8b": Shape("llama", 32, 4096, 12288, 32, 32, 126464),
    "dream-7b": Shape("qwen2", 28, 3584, 18944, 28, 4, 152064),
    "tiny": Shape("llama", 2, 32, 64, 2, 2, 256),
}
SETTINGS = [
    Setting(batch=1, prompt=128, length=256, block=32, steps=32),
    Setting(batch=8, prompt=128, length=256, block=32, steps=32),
    Setting(batch=32, prompt=128, length=128, block=128, steps=8),
]
TINY_SETTINGS = [Setting(batch=4, prompt=8, length=16, block=8, steps=4)]


def random_backbone(name: str, device: torch.device) -> Backbone:
    """A stock causal class, run bidirectionally. Each token is its id, written as a word."""
    shape = SHAPES[name]
    config = AutoConfig.for_model(
        shape.model_type,
        num_hidden_layers=shape.layers,
        hidden_size=shape.width,
        intermediate_size=shape.mlp_width,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_value_heads,
        vocab_size=shape.vocabulary,
        is_causal=False,
        use_cache=False,
    )
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=pick_dtype(device))
    if name == "dream-7b":  # Dream's output i - 1 predicts token i
        model.model.norm.register_forward_hook(lambda _, __, hidden: torch.cat([hidden[:, :1], hidden[:, :-1]], 1))
    words = ["<mask>", *map(str, range(1, shape.vocabulary))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, mask_token="<mask>")
    return Backbone(model, Codec(tokenizer, config.max_position_embeddings), Decoding(), name)


@torch.inference_mode()
def run_trunk(backbone: Backbone, input_ids: torch.Tensor, steps: int) -> None:
    """No vocabulary head, no attention mask and no sampling."""
    for _ in range(steps):
        backbone.model.base_model(input_ids=input_ids)


def measure(job: Callable[[], Any], device: torch.device) -> tuple[float, float | None]:
    """Seconds, and on a GPU the peak of allocated memory in GiB."""
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.synchronize(device)
        torch.cuda.reset_peak_memory_stats(device)
    start = perf_counter()
    job()
    if on_gpu:
        torch.cuda.synchronize(device)
    return perf_counter() - start, torch.cuda.max_memory_allocated(device) / 2**30 if on_gpu else None


def compare(backbone: Backbone, setting: Setting, repeats: int) -> list[str]:
    """A table row's cells: for the trunk and for each temperature, seconds, then the peaks of memory."""
    rng = random.Random(0)
    rows = [rng.choices(range(1, len(backbone.tokenizer)), k=setting.prompt) for _ in range(setting.batch)]
    prompts = [" ".join(map(str, row)) for row in rows]
    # Varied tokens, as on a filled canvas: a GPU can run faster on equal values.
    input_ids = torch.randint(len(backbone.tokenizer), (setting.batch, setting.prompt + setting.length))
    jobs: list[Callable[[], Any]] = [partial(run_trunk, backbone, input_ids.to(backbone.device), setting.steps)]
    for temperature in (0.0, 1.0):
        decoding = Decoding(length=setting.length, block=setting.block, steps=setting.steps, temperature=temperature)
        jobs.append(partial(denoise, backbone, prompts, decoding, batch_size=setting.batch))

    # The jobs take turns, so that a drift in speed touches all alike. The first round only warms up.
    rounds = [[measure(job, backbone.device) for job in jobs] for _ in range(1 + repeats)][1:]
    trunk, *sampler = (median(seconds for seconds, _ in runs) for runs in zip(*rounds, strict=True))
    times = [f"{seconds:.3f} ({seconds / trunk:.2f}x)" for seconds in sampler]
    peaks = " / ".join("-" if peak is None else f"{peak:.1f}" for _, peak in rounds[-1])
    return [backbone.name, *map(str, setting), f"{trunk:.3f}", *times, peaks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="+", choices=SHAPES, help="tiny runs on a CPU in seconds")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs, of which the median is shown")
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")

    device = pick_device(arguments.device)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{hardware}, {pick_dtype(device)}, torch {torch.__version__}, transformers {transformers.__version__}\n")
    columns = ["Shape", *map(str.capitalize, Setting._fields), "Trunk, s", "T = 0, s", "T = 1, s", "Peak GiB"]
    print("|", " | ".join(columns), "|")
    print("|---" * len(columns) + "|")
    for name in arguments.shapes:
        backbone = random_backbone(name, device)
        for setting in TINY_SETTINGS if name == "tiny" else SETTINGS:
            print("|", " | ".join(compare(backbone, setting, arguments.repeats)), "|", flush=True)
        del backbone  # or two models would be held at once


if __name__ == "__main__":
    main()

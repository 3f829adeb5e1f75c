"""Time `denoise` beside transformers' own `generate`, on a small DiffusionGemma with random weights.

Neither stops a canvas or a reply early, so both make the same passes. They take turns, and the median counts.
"""

import random
from argparse import ArgumentParser, Namespace
from functools import partial
from tempfile import TemporaryDirectory

import torch
from transformers import DiffusionGemmaForBlockDiffusion, DiffusionGemmaGenerationConfig

from anchordlm import Anchor, Backbone, Decoding, denoise, load_backbone
from anchordlm.backbones import scratch
from anchordlm.backbones.gemma import new_config
from anchordlm.backbones.settings import Size
from benchmarks.common import add_rounds, print_times, seconds_of, take_turns

SIZE = Size(layers=4, width=128, heads=4)
PROMPT, CANVAS, CANVASES, STEPS = 64, 64, 2, 8


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--device", default="auto")
    add_rounds(parser, 5)


def run(options: Namespace) -> None:
    tokenizer = scratch.train_tokenizer(["a"], SIZE)  # a token for each character
    torch.manual_seed(0)
    model = DiffusionGemmaForBlockDiffusion(new_config(SIZE, tokenizer, CANVAS))
    model.generation_config = DiffusionGemmaGenerationConfig(max_denoising_steps=STEPS, confidence_threshold=1e-9)
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        gemma = load_backbone(folder, options.device)
    rng = random.Random(0)
    for rows in (1, 16):
        race(gemma, ["".join(rng.choices("bcdefgh", k=PROMPT)) for _ in range(rows)], options.rounds)


def race(gemma: Backbone, prompts: list[str], rounds: int) -> None:
    length = CANVAS * CANVASES
    ids = torch.tensor([gemma.codec.canvas(prompt, length).before for prompt in prompts], device=gemma.device)
    closing = [[Anchor("x", -1)]] * len(prompts)  # so that no reply of ours ends before its last canvas

    def ours() -> None:
        rollouts = denoise(gemma, prompts, Decoding(length=length), closing)
        assert {rollout.forward_passes for rollout in rollouts} == {STEPS * CANVASES}

    def generate() -> None:
        written = gemma.model.generate(ids, max_new_tokens=length, return_dict_in_generate=True).sequences.cpu()
        assert written.shape[1] == ids.shape[1] + length

    jobs = {"ours": partial(seconds_of, ours), "generate": partial(seconds_of, generate)}
    take_turns(jobs, 1)  # a warm-up
    print_times(f"{len(prompts)} rows on {gemma.device}", take_turns(jobs, rounds))

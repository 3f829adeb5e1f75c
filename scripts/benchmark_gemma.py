"""Time `denoise` beside transformers' own `generate`, on a small DiffusionGemma with random weights.

    python scripts/benchmark_gemma.py [--repeats 5]

Neither stops a canvas or a reply early, so both make the same passes. They take turns, and the median counts.
"""

import argparse
import random
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import torch
from transformers import DiffusionGemmaForBlockDiffusion, DiffusionGemmaGenerationConfig

from anchordlm import Anchor, Decoding, denoise, load_backbone
from anchordlm.backbones import gemma_files, scratch
from anchordlm.backbones.settings import Size

SIZE, CANVAS, CANVASES, STEPS, PROMPT = Size(layers=4, width=128, heads=4), 64, 2, 8, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=5)
    repeats, rng = parser.parse_args().repeats, random.Random(0)
    tokenizer = scratch.train_tokenizer(["a"], SIZE)  # a token for each character
    torch.manual_seed(0)
    model = DiffusionGemmaForBlockDiffusion(gemma_files.new_config(SIZE, tokenizer, CANVAS))
    model.generation_config = DiffusionGemmaGenerationConfig(max_denoising_steps=STEPS, confidence_threshold=1e-9)
    with TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        gemma = load_backbone(folder)
    length = CANVAS * CANVASES
    for rows in (1, 16):
        prompts = ["".join(rng.choices("bcdefgh", k=PROMPT)) for _ in range(rows)]
        ids = torch.tensor([gemma.codec.canvas(prompt, length).before for prompt in prompts], device=gemma.device)
        closing = [[Anchor("x", -1)]] * rows  # so that no reply of ours ends before its last canvas
        ours, theirs = [], []
        for _ in range(1 + repeats):
            start = perf_counter()
            rollouts = denoise(gemma, prompts, Decoding(length=length), closing)
            ours.append(perf_counter() - start)
            start = perf_counter()
            written = gemma.model.generate(ids, max_new_tokens=length, return_dict_in_generate=True).sequences.cpu()
            theirs.append(perf_counter() - start)
        assert written.shape[1] == ids.shape[1] + length
        assert {rollout.forward_passes for rollout in rollouts} == {STEPS * CANVASES}
        print(f"{rows} rows on {gemma.device}: ours {median(ours[1:]):.3f} s, generate {median(theirs[1:]):.3f} s")


if __name__ == "__main__":
    main()

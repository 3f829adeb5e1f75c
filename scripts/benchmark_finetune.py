"""What the anchor term adds to a single-stage training step, against a loss that knows nothing of anchors.

    python scripts/benchmark_finetune.py RECIPE [KEY=VALUE ...]

The two take turns on the same batches. The optimizer's update, which they share, is left out.
"""

import random
import sys
from itertools import islice
from statistics import median
from time import perf_counter, process_time
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from anchordlm import load_recipe
from anchordlm.backbones.backbone import logits_at
from anchordlm.core.task import Splits
from anchordlm.training.masked_diffusion import collate, corrupt, terms
from anchordlm.training.starting_model import starting_model
from anchordlm.utils.devices import pick_dtype
from anchordlm.workflows.preflight import load_tasks, prepare

BATCHES = 12


def plain(model: Any, batch: dict[str, Tensor]) -> Tensor:
    rows, columns = batch["masked"].nonzero(as_tuple=True)
    logits = logits_at(model, batch["input_ids"], batch["attention_mask"], rows, columns)
    losses = cross_entropy(logits.float(), batch["targets"][rows, columns], reduction="none")
    return (losses / batch["masked"].sum(1)[rows]).sum() / len(batch["masked"])


def anchored(model: Any, batch: dict[str, Tensor]) -> Tensor:
    bound, anchor, _ = terms(model, **batch)
    return (bound + 0.1 * anchor).mean()


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    recipe = load_recipe(sys.argv[1], ["finetune.objective=anchored", "finetune.denoiser_layers=0", *sys.argv[2:]])
    assert recipe.finetune is not None
    prepared = prepare(recipe, load_tasks(recipe) if recipe.env else Splits([], [], []), "backbone")
    model, codec = (
        starting_model(recipe.device, recipe.finetune, prepared.checkpoint)[0].train(),
        prepared.checkpoint.codec,
    )
    rows, rng, on_gpu = list(islice(prepared.rows, 1000)), random.Random(0), model.device.type == "cuda"
    clock = perf_counter if on_gpu else process_time
    seconds: dict[Any, list[float]] = {plain: [], anchored: []}
    for index in range(BATCHES + 1):
        drawn = rng.choices(rows, k=recipe.finetune.batch_size // recipe.finetune.accumulation)
        batch = collate([corrupt(row, codec, rng) for row in drawn], codec.pad_id)
        batch = {name: each.to(model.device) for name, each in batch.items()}
        for loss in (plain, anchored)[:: (-1) ** index]:
            model.zero_grad()
            start = clock()
            with torch.autocast(model.device.type, pick_dtype(model.device), enabled=on_gpu):
                value = loss(model, batch)
            value.backward()
            value.item()  # waits for the device
            seconds[loss] += [clock() - start] * bool(index)  # the first batch warms up
    ratios = [ours / theirs for ours, theirs in zip(seconds[anchored], seconds[plain], strict=True)]
    print(f"plain {median(seconds[plain]):.3f} s, anchored {median(seconds[anchored]):.3f} s a batch")
    print(
        f"anchored / plain: {median(ratios):.2f} (from {min(ratios):.2f} to {max(ratios):.2f} over {BATCHES} batches)"
    )


if __name__ == "__main__":
    main()

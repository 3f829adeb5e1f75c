"""Time a single-stage training step with the anchor loss, beside one with a plain loss.

The two take turns on the same batches. The optimizer's update, which they share, is left out.
"""

import random
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from itertools import islice
from statistics import median
from time import perf_counter, process_time
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from anchordlm import load_recipe
from anchordlm.backbones.backbone import logits_at
from anchordlm.denoising import diffusion_of
from anchordlm.denoising.masked import loss_terms
from anchordlm.plan import plan_backbone_training
from anchordlm.training.starting_model import starting_model
from anchordlm.utils.devices import pick_dtype
from benchmarks.common import add_recipe, print_times, seconds_of

BATCHES = 12
SINGLE_STAGE = ["finetune.objective=anchored", "finetune.denoiser_layers=0"]

add_arguments = add_recipe


def plain(model: Any, batch: dict[str, Tensor]) -> Tensor:
    rows, columns = batch["masked"].nonzero(as_tuple=True)
    logits = logits_at(model, batch["input_ids"], batch["attention_mask"], rows, columns)
    losses = cross_entropy(logits.float(), batch["targets"][rows, columns], reduction="none")
    return (losses / batch["masked"].sum(1)[rows]).sum() / len(batch["masked"])


def anchored(model: Any, batch: dict[str, Tensor]) -> Tensor:
    nelbo, anchor, _ = loss_terms(model, **batch)
    return (nelbo + 0.1 * anchor).mean()


def forward_and_backward(loss: Callable[..., Tensor], model: Any, batch: dict[str, Tensor]) -> None:
    with torch.autocast(model.device.type, pick_dtype(model.device), enabled=model.device.type == "cuda"):
        value = loss(model, batch)
    value.backward()
    value.item()  # waits for the device


def run(options: Namespace) -> None:
    plan = plan_backbone_training(load_recipe(options.recipe, [*SINGLE_STAGE, *options.overrides]))
    settings, diffusion = plan.recipe.finetune, diffusion_of(plan.backbone.codec)
    assert settings is not None
    model, _ = starting_model(plan.recipe.device, settings, plan.backbone)
    model.train()
    rows, rng = list(islice(plan.rows, 1000)), random.Random(0)
    clock = perf_counter if model.device.type == "cuda" else process_time
    losses = [plain, anchored]
    times: dict[str, list[float]] = {loss.__name__: [] for loss in losses}
    for index in range(1 + BATCHES):
        drawn = rng.choices(rows, k=settings.batch_size // settings.accumulation)
        batch = diffusion.collate([diffusion.corrupt(row, rng) for row in drawn])
        batch = {name: each.to(model.device) for name, each in batch.items()}
        for loss in losses:
            model.zero_grad()
            seconds = seconds_of(partial(forward_and_backward, loss, model, batch), clock)
            if index > 0:  # the first batch is a warm-up
                times[loss.__name__].append(seconds)
        losses.reverse()  # so that neither always goes first
    print_times(f"{BATCHES} batches", times)
    ratios = [ours / theirs for ours, theirs in zip(times["anchored"], times["plain"], strict=True)]
    print(f"anchored / plain, batch by batch: {median(ratios):.2f} (from {min(ratios):.2f} to {max(ratios):.2f})")

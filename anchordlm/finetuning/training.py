"""Train a backbone on the tasks' solutions."""

import random
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainingArguments, set_seed

from anchordlm import parallel
from anchordlm.backbones.codec import Codec
from anchordlm.backbones.describing import Description
from anchordlm.backbones.loading import load_model, save_backbone
from anchordlm.canvas import Canvas
from anchordlm.devices import pick_device
from anchordlm.errors import InputError
from anchordlm.finetuning import masked_diffusion
from anchordlm.progress import log
from anchordlm.recipes.schema import Recipe
from anchordlm.seeds import derive_seed
from anchordlm.stages import Examples, StageRun
from anchordlm.task import Task

Pair = tuple[Canvas, list[list[int]]]  # a canvas, and the responses that fill it rightly


def training_pairs(tasks: Sequence[Task], codec: Codec, length: int) -> list[Pair]:
    """The tasks with a solution that fits their canvas. End tokens fill the rest of a response."""
    pairs, dropped = [], 0
    for task in tasks:
        canvas, responses = codec.canvas(codec.prompt(task), length), []
        for ids in map(codec.encode, task.solutions):
            room = canvas.length - len(ids)
            if room == 0:
                responses.append(ids)
            elif room > 0 and not canvas.is_hole and codec.end_id is not None:
                responses.append(ids + [codec.end_id] * room)
            else:
                dropped += 1
        if responses:
            pairs.append((canvas, responses))
    if not pairs:
        fix = "Raise decoding.length." if dropped else "Give the tasks a reference."
        raise InputError(f"No training task has a reference of at most {length} tokens to train the backbone on. {fix}")
    if dropped:
        log.warning("%d solutions don't fit a canvas of %d tokens, and aren't trained on.", dropped, length)
    return pairs


def finetune(recipe: Recipe, pairs: Sequence[Pair], found: Description, folder: Path, destination: Path) -> None:
    assert recipe.finetune is not None
    set_seed(recipe.seed)
    codec, model = found.codec, load_model(found, pick_device(recipe.device), torch.float32)

    def example(index: int) -> dict[str, Any]:
        rng = random.Random(derive_seed(recipe.seed, "finetune", index))
        canvas, responses = rng.choice(pairs)
        row = masked_diffusion.corrupt(canvas, rng.choice(responses), codec.mask_id, rng)
        return {**row, "labels": row["labels"].roll(-1)} if codec.shift else row

    stage = StageRun("finetune", recipe, folder)
    trainer = _DiffusionTrainer(
        model,
        TrainingArguments(**stage.arguments()),
        optimizers=stage.optimizers(model),
        data_collator=partial(masked_diffusion.collate, pad_id=codec.pad_id),
        train_dataset=Examples(example, recipe.finetune),
    )
    trainer.model_accepts_loss_kwargs = False  # the loss is a mean over rows, so Trainer must average the parts
    stage.run(trainer)
    card = {
        "started_from": recipe.backbone.model,
        "objective": recipe.finetune.objective,
        "decoding": {
            **found.decoding.model_dump(exclude_defaults=True),
            "length": recipe.decoding.length,
        },
        **found.traits,
    }
    trained = trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    parallel.on_main(lambda: save_backbone(trained, codec, destination, card))


class _DiffusionTrainer(Trainer):
    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        return masked_diffusion.loss(model, **inputs)

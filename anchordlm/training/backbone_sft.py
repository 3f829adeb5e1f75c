"""Train a backbone."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset, IterableDataset
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from transformers import Trainer, TrainingArguments, set_seed

from anchordlm.backbones.attention import annealed
from anchordlm.backbones.description import Description
from anchordlm.backbones.families import CAUSAL
from anchordlm.backbones.saving import save_backbone
from anchordlm.training import masked_diffusion, uniform_diffusion
from anchordlm.training.grouping import grouped_by_length
from anchordlm.training.rows import TrainingRow
from anchordlm.training.settings import Finetune, Tuning
from anchordlm.training.stages import Examples, StageRun, on_one_device, task_order
from anchordlm.training.starting_model import starting_model
from anchordlm.utils import distributed
from anchordlm.utils.devices import pick_device, pick_dtype
from anchordlm.utils.seeds import derive_seed

SHUFFLED_ROWS = 10_000  # rows of a stream that are held, to draw from


def finetune(
    stage: StageRun[Finetune],
    rows: Dataset | IterableDataset,
    checkpoint: Description,
    destination: Path,
    card: Mapping[str, Any],
    rollouts: Sequence[TrainingRow] = (),
    rollout_share: float = 0.0,
) -> None:
    """Train on `rows`, with `rollouts` making up their share of the examples. `card` is saved with the backbone."""
    settings, codec = stage.settings, checkpoint.codec
    set_seed(stage.seed)
    model, checkpoint = starting_model(stage.device, settings, checkpoint)
    share = rollout_share if rollouts else 0

    def example(index: int, row: TrainingRow) -> dict[str, Any]:
        rng = random.Random(derive_seed(stage.seed, "finetune", index))
        row = rng.choice(rollouts) if rng.random() < share else row
        if codec.uniform_canvas:
            return {"example": uniform_diffusion.corrupt(row, codec, checkpoint.config.text_config.vocab_size, rng)}
        return masked_diffusion.corrupt(row, codec, rng)

    examples: Any
    if isinstance(rows, IterableDataset):
        examples = _Stream(rows.shuffle(stage.seed, buffer_size=SHUFFLED_ROWS), example)
    else:  # every row comes once before any comes twice, as far as the count goes
        order = np.random.default_rng(stage.seed).permutation(len(rows))
        if settings.group_by_length:
            lengths = [len(ids) for batch in rows.select_columns("ids").iter(1000) for ids in batch["ids"]]
            shuffled = task_order(len(rows), settings.steps * settings.batch_size, stage.seed)
            order = np.array(grouped_by_length(shuffled, lengths.__getitem__, settings.batch_size, stage.seed))
        examples = Examples(lambda index: example(index, rows[int(order[index % len(order)])]), settings)
    trainer = (_UniformTrainer if codec.uniform_canvas else _DiffusionTrainer)(
        model,
        backbone_arguments(stage, model),
        optimizers=stage.optimizers(model),
        data_collator=_listed if codec.uniform_canvas else partial(masked_diffusion.collate, pad_id=codec.pad_id),
        train_dataset=examples,
    )
    trainer.settings = settings
    if checkpoint.family and checkpoint.family.name == CAUSAL and not checkpoint.adapter:
        trainer.anneal_steps = round(settings.anneal_share * settings.steps)
    if settings.steps:
        stage.run(trainer)
    save_trained(
        trainer,
        checkpoint,
        destination,
        {**card, "objective": settings.objective, "labels": Path(settings.labels_in_use).name},
    )


def save_trained(trainer: Trainer, checkpoint: Description, destination: Path, card: dict[str, Any]) -> None:
    model = trainer.model
    assert model is not None
    whole = StateDictOptions(full_state_dict=True, cpu_offload=True)
    weights: Any = get_model_state_dict(model, options=whole) if trainer.is_fsdp_enabled else model.state_dict()
    trained = trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    distributed.on_main(lambda: save_backbone(trained, weights, checkpoint, destination, card))


def backbone_arguments(stage: StageRun[Tuning], model: Any) -> TrainingArguments:
    settings = stage.settings
    precision = pick_dtype(pick_device(stage.device), settings.precision, model.config, training=True)
    sharded = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}
    backbone_only: dict[str, Any] = {
        "bf16": precision == torch.bfloat16,
        "fp16": precision == torch.float16,
        "activation_checkpointing": settings.activation_checkpointing,
        "accelerator_config": {"dispatch_batches": False},  # each process reads a stream for itself
        # The encoder's last layer gives the decoder only its keys and values, and an expert may get no token.
        "ddp_find_unused_parameters": model.config.model_type == "diffusion_gemma",
        **(sharded if getattr(settings, "fsdp", False) else {}),
        **({"train_sampling_strategy": "sequential"} if getattr(settings, "group_by_length", False) else {}),
    }
    return on_one_device(TrainingArguments(**stage.arguments(model) | backbone_only))


class _Stream(torch.utils.data.IterableDataset):
    """Pass after pass. A resumed run reads up to where it was, and so sees the same examples."""

    def __init__(self, rows: IterableDataset, example: Callable[[int, TrainingRow], dict[str, Tensor]]) -> None:
        self.rows, self.example = rows, example

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        indices = count()
        for epoch in count():
            self.rows.set_epoch(epoch)
            yield from (self.example(next(indices), row) for row in self.rows)


class BackboneTrainer(Trainer):
    """For a loss that is a mean, so that Trainer must average the parts of a batch."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.model_accepts_loss_kwargs = False
        self._noted: dict[str, list[Tensor]] = defaultdict(list)

    def note(self, **values: Tensor | float) -> None:
        """The next line of the log gets the mean of each."""
        for name, value in values.items():
            self._noted[name].append(torch.as_tensor(value, dtype=torch.float32, device=self.args.device).detach())

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            means = torch.stack([torch.stack(values).mean() for values in self._noted.values()])
            logs = logs | dict(zip(self._noted, self.accelerator.reduce(means, "mean").tolist(), strict=True))
            self._noted.clear()
        super().log(logs, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A checkpoint holds what is trained, under the names that it has in memory. FSDP saves its own shards."""
        if output_dir and self.args.should_save:
            Path(output_dir).mkdir(parents=True, exist_ok=True)
            if not self.is_fsdp_enabled and self.model:
                trained = {
                    name: each.contiguous() for name, each in self.model.named_parameters() if each.requires_grad
                }
                save_file(trained, Path(output_dir, "model.safetensors"))


class _DiffusionTrainer(BackboneTrainer):
    settings: Finetune
    anneal_steps = 0

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        if self.state.global_step < self.anneal_steps:
            mask = annealed(inputs["attention_mask"], self.state.global_step / self.anneal_steps)
            inputs = {**inputs, "attention_mask": mask}
        bound, anchor, weight_error = (term.mean() for term in masked_diffusion.terms(model, **inputs))
        self.note(bound=bound, anchor_loss=anchor)
        loss = bound + self.settings.anchor_weight_at(self.state.global_step) * anchor
        if not self.settings.trains_weight_head:
            return loss
        self.note(weight_loss=weight_error)
        return loss + weight_error


class _UniformTrainer(_DiffusionTrainer):
    def __init__(self, model: Any, *args: Any, **kwargs: Any) -> None:
        """The objective takes the place of `forward`, so that a parallel wrapper and autocast see all of it."""
        model.forward = lambda examples: uniform_diffusion.losses(model, examples)
        super().__init__(model, *args, **kwargs)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        denoising, next_token = model(inputs["examples"].items)
        self.note(denoising_loss=denoising, encoder_loss=next_token)
        return denoising + next_token


@dataclass
class _Untouched:
    """Loaders and wrappers would walk through a list, looking for tensors."""

    items: list[uniform_diffusion.Example]


def _listed(rows: Sequence[dict[str, Any]]) -> dict[str, _Untouched]:
    return {"examples": _Untouched([row["example"] for row in rows])}

"""Fine-tune a backbone on its noise process's loss. RL on a backbone shares the trainer and the saving."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset, IterableDataset
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from transformers import TrainingArguments, set_seed

from anchordlm.backbones.attention import annealed
from anchordlm.backbones.loading import save_backbone
from anchordlm.backbones.spec import BackboneSpec
from anchordlm.denoising import diffusion_of
from anchordlm.denoising.diffusion import TrainingRow
from anchordlm.training.loop import Examples, MetricsTrainer, StageRun, on_one_device, task_order
from anchordlm.training.settings import Finetune, Tuning
from anchordlm.training.starting_model import starting_model
from anchordlm.utils import distributed
from anchordlm.utils.devices import pick_device, pick_dtype
from anchordlm.utils.digests import derive_seed

SHUFFLED_ROWS = 10_000  # the size of a stream's shuffle buffer
_BATCHES_GROUPED_AT_ONCE = 16


def finetune(
    stage: StageRun[Finetune],
    rows: Dataset | IterableDataset,
    spec: BackboneSpec,
    destination: Path,
    card: Mapping[str, Any],
    rollouts: Sequence[TrainingRow] = (),
    rollout_share: float = 0.0,
) -> None:
    """Train on `rows`, with `rollouts` making up their share of the examples. `card` is saved with the backbone."""
    settings, diffusion = stage.settings, diffusion_of(spec.codec)
    set_seed(stage.seed)
    model, spec = starting_model(stage.device, settings, spec)
    share = rollout_share if rollouts else 0

    def example(index: int, row: TrainingRow) -> Any:
        rng = random.Random(derive_seed(stage.seed, "finetune", index))
        return diffusion.corrupt(rng.choice(rollouts) if rng.random() < share else row, rng)

    trainer = _FinetuneTrainer(stage, model, spec, _examples(stage, rows, example))
    if settings.steps:
        stage.run(trainer)
    method = {"objective": settings.objective, "labels": Path(settings.labels_in_use).name}
    trainer.save_backbone(destination, {**card, **method})


def _examples(
    stage: StageRun[Finetune], rows: Dataset | IterableDataset, example: Callable[[int, TrainingRow], Any]
) -> torch.utils.data.Dataset:
    """Return the stage's examples in their order, in which every row comes once before any comes twice."""
    settings = stage.settings
    if isinstance(rows, IterableDataset):
        return _Stream(rows.shuffle(stage.seed, buffer_size=SHUFFLED_ROWS), example)
    order = np.random.default_rng(stage.seed).permutation(len(rows))
    if settings.group_by_length:
        lengths = [len(ids) for batch in rows.select_columns("ids").iter(1000) for ids in batch["ids"]]
        shuffled = task_order(len(rows), settings.steps * settings.batch_size, stage.seed)
        order = np.array(grouped_by_length(shuffled, lengths.__getitem__, settings.batch_size, stage.seed))
    return Examples(lambda index: example(index, rows[int(order[index % len(order)])]), settings)


def grouped_by_length(order: Sequence[int], length: Callable[[int], int], batch_size: int, seed: int) -> list[int]:
    """Reorder examples within a few batches, to save padding. Trainer's own grouping wouldn't resume exactly."""
    rng, window, grouped = random.Random(derive_seed(seed, "grouping")), _BATCHES_GROUPED_AT_ONCE * batch_size, []
    for start in range(0, len(order), window):
        ranked = sorted(order[start : start + window], key=length)
        batches = [ranked[first : first + batch_size] for first in range(0, len(ranked), batch_size)]
        grouped += [index for batch in rng.sample(batches, len(batches)) for index in batch]
    return grouped


class _Stream(torch.utils.data.IterableDataset):
    """Examples from a stream, epoch after epoch. A resumed run reads up to where it was, and sees the same ones."""

    def __init__(self, rows: IterableDataset, example: Callable[[int, TrainingRow], Any]) -> None:
        self.rows, self.example = rows, example

    def __iter__(self) -> Iterator[Any]:
        indices = count()
        for epoch in count():
            self.rows.set_epoch(epoch)
            yield from (self.example(next(indices), row) for row in self.rows)


class BackboneTrainer(MetricsTrainer):
    """The base of the trainers of a backbone."""

    def __init__(self, stage: StageRun[Tuning], model: Any, spec: BackboneSpec, **options: Any) -> None:
        super().__init__(model, _arguments(stage, model, spec), optimizers=stage.optimizers(model), **options)
        self.spec = spec
        self.model_accepts_loss_kwargs = False  # the loss is a mean, so Trainer must average the parts of a batch

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Write a checkpoint of only the trained weights, under their names in memory. FSDP saves its own shards."""
        if output_dir and self.args.should_save:
            Path(output_dir).mkdir(parents=True, exist_ok=True)
            if not self.is_fsdp_enabled and self.model:
                trained = {
                    name: each.contiguous() for name, each in self.model.named_parameters() if each.requires_grad
                }
                save_file(trained, Path(output_dir, "model.safetensors"))

    def save_backbone(self, destination: Path, card: dict[str, Any]) -> None:
        model = self.model
        assert model is not None
        whole = StateDictOptions(full_state_dict=True, cpu_offload=True)
        weights: Any = get_model_state_dict(model, options=whole) if self.is_fsdp_enabled else model.state_dict()
        trained = self.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        distributed.on_main(lambda: save_backbone(trained, weights, self.spec, destination, card))


def _arguments(stage: StageRun[Tuning], model: Any, spec: BackboneSpec) -> TrainingArguments:
    settings = stage.settings
    precision = pick_dtype(pick_device(stage.device), settings.precision, model.config, training=True)
    arguments: dict[str, Any] = stage.arguments(model) | {
        "bf16": precision == torch.bfloat16,
        "fp16": precision == torch.float16,
        "activation_checkpointing": settings.activation_checkpointing,
        "accelerator_config": {"dispatch_batches": False},  # each process reads a stream for itself
        "ddp_find_unused_parameters": spec.architecture.has_unused_parameters,
    }
    if isinstance(settings, Finetune) and settings.fsdp:
        arguments |= {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}
    if isinstance(settings, Finetune) and settings.group_by_length:
        arguments["train_sampling_strategy"] = "sequential"
    return on_one_device(TrainingArguments(**arguments))


class _FinetuneTrainer(BackboneTrainer):
    def __init__(self, stage: StageRun[Finetune], model: Any, spec: BackboneSpec, examples: Any) -> None:
        self.settings, self.diffusion = stage.settings, diffusion_of(spec.codec)
        self.diffusion.prepare(model)
        super().__init__(stage, model, spec, data_collator=self.diffusion.collate, train_dataset=examples)
        # A causal LM that is being converted starts with the causal attention that it knows.
        is_converted = spec.is_causal_lm and not spec.adapter
        self.anneal_steps = round(self.settings.anneal_share * self.settings.steps) if is_converted else 0

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        step = self.state.global_step
        if step < self.anneal_steps:
            inputs = {**inputs, "attention_mask": annealed(inputs["attention_mask"], step / self.anneal_steps)}
        terms = self.diffusion.loss(model, inputs)
        weights = self.diffusion.loss_weights(self.settings.anchor_weight_at(step), self.settings.trains_weight_head)
        terms = {name: term for name, term in terms.items() if weights.get(name, 1) is not None}
        self.note(**terms)
        return sum(weights.get(name, 1) * term for name, term in terms.items())

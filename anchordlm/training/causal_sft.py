"""Next-token training of a causal LM, for a policy's warm start and for chains of thought."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import Trainer, TrainingArguments

from anchordlm.causal_lm.loading import takes
from anchordlm.denoising.batch import pad
from anchordlm.training.settings import Stage
from anchordlm.training.stages import Examples, StageRun, on_one_device

IGNORED = -100  # in place of a label
Example = dict[str, list[int]]  # input_ids and labels, of one length; a label is predicted from the place before it


def continuation(prompt: list[int], answer: list[int]) -> Example:
    return {"input_ids": prompt + answer, "labels": [IGNORED] * len(prompt) + answer}


def supervise(stage: StageRun[Stage], model: Any, example: Callable[[int], Example], **arguments: Any) -> None:
    """Rows are padded on the right. The vocabulary head runs only from the batch's first label on."""
    narrows = takes(model, "logits_to_keep")

    def collate(examples: Sequence[Example]) -> dict[str, Any]:
        ids, labels = ([example[key] for example in examples] for key in ("input_ids", "labels"))
        tables = {
            "input_ids": pad(ids, 0),
            "attention_mask": pad([[1] * len(row) for row in ids], 0),
            "labels": pad(labels, IGNORED),
        }
        batch: dict[str, Any] = {key: torch.from_numpy(table) for key, table in tables.items()}
        if narrows:
            first = max(0, int((tables["labels"] != IGNORED).any(0).argmax()) - 1)
            batch |= {"labels": batch["labels"][:, first:], "logits_to_keep": batch["labels"].shape[1] - first}
        return batch

    trainer = Trainer(
        model,
        on_one_device(TrainingArguments(**stage.arguments(model), **arguments)),
        optimizers=stage.optimizers(model),
        data_collator=collate,
        train_dataset=Examples(example, stage.settings),
    )
    stage.run(trainer)

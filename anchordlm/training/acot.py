"""Anchored chain of thought (ACoT; Rout et al., 2025), for a causal LM, with plain and no chain of thought to compare.

    question, <BoA>, a row of <ANT> slots, <EoA>, reasoning, answer

Slot j is taught to predict the reasoning's j-th important token. Slots are never decoded, so they go in the saved
model's chat template, and any tool then prompts it correctly.

The paper leaves three things open, which we settle as follows. A slot's input is a learned embedding. Its loss weighs
as much as any token's. Its label is a word's first token.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, set_seed

from anchordlm.backbones import scratch
from anchordlm.backbones.settings import SCRATCH, Size
from anchordlm.backbones.training_record import make_record, save_record
from anchordlm.causal_lm.local import CausalCodec, describe_causal_lm, load_causal_lm
from anchordlm.core.chat import as_messages, as_text
from anchordlm.core.task import Task, name_task_in_errors
from anchordlm.training.loop import Example, StageRun, continuation, supervise, task_order
from anchordlm.training.settings import Acot
from anchordlm.utils import distributed
from anchordlm.utils.devices import pick_device
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import ModelFiles
from anchordlm.utils.storage import CARD, atomic, write_versioned

OPEN, SLOT, CLOSE = "<BoA>", "<ANT>", "<EoA>"
_TOKENIZER_TASKS = 2000


class ChainDataset:
    """The training examples of one method: acot, cot or no_cot. Building it checks the tasks, and loads no weights."""

    def __init__(
        self, settings: Acot, model: str, method: str, tasks: Sequence[Task], seed: int, size: Size | None = None
    ) -> None:
        self.settings, self.model, self.method = settings, model, method
        self.size = size or Size()  # of a model from scratch
        if model == SCRATCH:
            sampled = tasks[:: 1 + len(tasks) // _TOKENIZER_TASKS]
            texts = (f"{as_text(task.statement)}\n{task.reference or ''}" for task in sampled)
            self.tokenizer: Any = scratch.train_tokenizer(texts, self.size)
            context = self.tokenizer.model_max_length
        else:
            self.tokenizer, context = describe_causal_lm(model, "backbone")
        self.slots = settings.slots if method == "acot" else 0
        if self.slots:
            self.tokenizer.add_tokens([OPEN, SLOT, CLOSE], special_tokens=True)
        self.tokenizer.chat_template = "{{ messages[-1].content }}{{ '\\n' }}" + _slot_row(self.slots)
        self.tasks = [task for task in tasks if task.reference and not task.is_code]
        self._check_tasks(context)
        self.order = task_order(len(self.tasks), settings.steps * settings.batch_size, seed)
        if settings.short_first_share:
            self.order = self._short_first(round(settings.short_first_share * len(self.order)))

    def _check_tasks(self, context: int) -> None:
        if not any(_reasoning_steps(task) for task in self.tasks):
            raise InputError(
                "acot needs training tasks whose reference has reasoning, and then the final answer on a line of its "
                "own. Use an env such as gsm8k, prontoqa or prosqa."
            )
        for task in self.tasks:
            if len(as_messages(task.prompt)) > 1:
                raise InputError(f"acot takes one question, and task {task.task_id} has several messages. Join them.")
            if 2 * len(f"{task.statement}{task.reference}".encode()) + self.slots + 4 < context:
                continue  # it fits however it is tokenized
            count = len(self.example(task, 0)["input_ids"]) + self.slots + 2
            if count > context:
                raise InputError(f"Task {task.task_id} takes {count} tokens, and the model's context is {context}.")

    def _short_first(self, count: int) -> list[int]:
        """Move the `count` shortest questions to the front, epoch by epoch, so that a task's repeats stay apart."""
        draws = sorted(range(len(self.order)), key=lambda at: len(as_text(self.tasks[self.order[at]].statement)))
        short = sorted(draws[:count], key=lambda at: at // len(self.tasks))
        return [self.order[at] for at in short + sorted(draws[count:])]

    def __getitem__(self, index: int) -> Example:
        """Return an example. Training begins with no slots, and adds them at even intervals."""
        done = index // self.settings.batch_size / self.settings.steps
        growing = done < self.settings.growth_share
        slots = int(self.slots * done / self.settings.growth_share) if growing else self.slots
        return self.example(self.tasks[self.order[index]], slots)

    def example(self, task: Task, slots: int) -> Example:
        steps = [] if self.method == "no_cot" else _reasoning_steps(task)
        if self.settings.drop_steps:
            steps = steps[slots:]
        reply = "\n".join([*steps, (task.reference or "").strip().rpartition("\n")[2]])
        question = self._encode(f"{as_text(task.statement)}\n")
        row = self.tokenizer.encode(_slot_row(slots), add_special_tokens=False)
        example = continuation(question + row, [*self._encode(reply), self.tokenizer.eos_token_id])
        for slot, word in enumerate(important(task)[:slots]):  # a slot's label stands after it, as any label does
            tokens = self._encode(f" {word}")
            example["labels"][len(question) + slot + 2] = next(
                token for token in tokens if self.tokenizer.decode(token).strip()
            )
        return example

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)

    def train(self, stage: StageRun[Acot]) -> Path:
        """Train the model, unless that is done, and return its folder, which holds a plain causal LM and a card."""
        destination = stage.folder / "model"
        if not distributed.exists(destination):
            set_seed(stage.seed)
            if self.model == SCRATCH:
                model = AutoModelForCausalLM.from_config(scratch.reasoner_config(self.size, self.tokenizer))
            else:
                model = load_causal_lm(self.model, pick_device(stage.device), torch.float32)
            if len(self.tokenizer) > model.get_input_embeddings().num_embeddings:
                model.resize_token_embeddings(len(self.tokenizer))
            supervise(stage, model, self.__getitem__, train_sampling_strategy="sequential")
            distributed.on_main(lambda: self._save(model, destination))
        return destination

    def _save(self, model: Any, destination: Path) -> None:
        with atomic(destination) as partial:
            model.save_pretrained(partial)
            self.tokenizer.save_pretrained(partial)
            card = {"started_from": self.model, "method": self.method, "slots": self.slots}
            start = [] if self.model == SCRATCH else [ModelFiles.open(self.model)]
            card |= save_record(partial, make_record(self.tasks), start)
            write_versioned(partial / CARD, "reasoner", card)


def chain_datasets(
    settings: Acot, model: str, size: Size, train: Sequence[Task], held_out: Sequence[Task], length: int, seed: int
) -> list[ChainDataset]:
    """Build each method's data set, and check that the held-out tasks leave room for a reply of `length` tokens."""
    datasets = [ChainDataset(settings, model, method, train, seed, size) for method in dict.fromkeys(settings.methods)]
    if model != SCRATCH:
        codec = CausalCodec(model, chat=False)
        for task in held_out:
            with name_task_in_errors(task):
                codec.encode(task.statement, length + settings.slots + 3)
    return datasets


def important(task: Task) -> Sequence[str]:
    """Return the words that the slots predict: those that the env names, or else the numbers in the reasoning."""
    return task.metadata.get("important") or re.findall(r"\d+(?:[.,]\d+)*", "\n".join(_reasoning_steps(task)))


def _reasoning_steps(task: Task) -> list[str]:
    return (task.reference or "").strip().split("\n")[:-1]


def _slot_row(slots: int) -> str:
    return f"{OPEN}{SLOT * slots}{CLOSE}" if slots else ""

"""Anchored chain of thought (ACoT; Rout et al., 2025), beside a plain chain and none, for a causal LM.

    question, <BoA>, a row of <ANT> slots, <EoA>, reasoning, answer

Slot j is taught to predict the reasoning's j-th important token. Slots are never decoded, so they go in the saved
model's chat template, and any tool then prompts it rightly.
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
from anchordlm.causal_lm.loading import describe_causal_lm, load_causal_lm
from anchordlm.core.chat import as_messages, as_text
from anchordlm.core.task import Task
from anchordlm.training.causal_sft import Example, continuation, supervise
from anchordlm.training.settings import Acot
from anchordlm.training.stages import StageRun, task_order
from anchordlm.utils import distributed
from anchordlm.utils.devices import pick_device
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import ModelFiles
from anchordlm.utils.storage import CARD, atomic, write_versioned

OPEN, SLOT, CLOSE = "<BoA>", "<ANT>", "<EoA>"
_TOKENIZER_TASKS = 2000


class ChainDataset:
    """One method's examples. Building it checks the tasks, and loads no weights."""

    def __init__(
        self, settings: Acot, model: str, method: str, tasks: Sequence[Task], seed: int, size: Size | None = None
    ) -> None:
        """`size` is for `model: scratch`."""
        self.settings, self.model, self.method, self.size = settings, model, method, size or Size()
        if model == SCRATCH:
            sampled = tasks[:: 1 + len(tasks) // _TOKENIZER_TASKS]
            texts = (f"{as_text(task.statement)}\n{task.reference or ''}" for task in sampled)
            self.tokenizer: Any = scratch.train_tokenizer(texts, self.size)
            context = self.tokenizer.model_max_length
        else:
            self.tokenizer, context = describe_causal_lm(model, "backbone")
        self.slots = self.settings.slots * (method == "acot")
        self.tokenizer.add_tokens([OPEN, SLOT, CLOSE] * bool(self.slots), special_tokens=True)
        self.tokenizer.chat_template = "{{ messages[-1].content }}{{ '\\n' }}" + _row(self.slots)
        self.tasks = [task for task in tasks if task.reference and not task.is_code]
        if not any(_steps(task) for task in self.tasks):
            raise InputError(
                "acot needs training tasks whose reference has reasoning, and then the final answer on a line of its "
                "own. Use an env such as gsm8k, prontoqa or prosqa."
            )
        for task in self.tasks:
            if len(as_messages(task.prompt)) > 1:
                raise InputError(f"acot takes one question, and task {task.task_id} has several messages. Join them.")
            if 2 * len(f"{task.statement}{task.reference}".encode()) + self.slots + 4 < context:
                continue  # it fits however it is tokenized
            if (count := len(self.example(task, 0)["input_ids"]) + self.slots + 2) > context:
                raise InputError(f"Task {task.task_id} takes {count} tokens, and the model's context is {context}.")
        self.order = task_order(len(self.tasks), self.settings.steps * self.settings.batch_size, seed)
        if settings.short_first_share:
            self.order = self._short_first(round(settings.short_first_share * len(self.order)))

    def _short_first(self, count: int) -> list[int]:
        """The shortest draws move to the front. Each pass is sorted by itself, so that a task's repeats stay apart."""
        draws = sorted(range(len(self.order)), key=lambda at: len(as_text(self.tasks[self.order[at]].statement)))
        short = sorted(draws[:count], key=lambda at: at // len(self.tasks))
        return [self.order[at] for at in short + sorted(draws[count:])]

    def __getitem__(self, index: int) -> Example:
        """Training begins with no slot, and gains them at even intervals."""
        done = index // self.settings.batch_size / self.settings.steps
        growing = done < self.settings.growth_share
        slots = int(self.slots * done / self.settings.growth_share) if growing else self.slots
        return self.example(self.tasks[self.order[index]], slots)

    def example(self, task: Task, slots: int) -> Example:
        steps = [] if self.method == "no_cot" else _steps(task)[slots * self.settings.drop_steps :]
        reply = "\n".join([*steps, (task.reference or "").strip().rpartition("\n")[2]])
        question, row = (
            self._encode(f"{as_text(task.statement)}\n"),
            self.tokenizer.encode(_row(slots), add_special_tokens=False),
        )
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
        """Returns the model's folder: a stock causal LM, with a card."""
        if not distributed.exists(destination := stage.folder / "model"):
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


def important(task: Task) -> Sequence[str]:
    """The words that the env names, or else the reasoning's numbers, in order."""
    return task.metadata.get("important") or re.findall(r"\d+(?:[.,]\d+)*", "\n".join(_steps(task)))


def _steps(task: Task) -> list[str]:
    return (task.reference or "").strip().split("\n")[:-1]


def _row(slots: int) -> str:
    return f"{OPEN}{SLOT * slots}{CLOSE}" if slots else ""

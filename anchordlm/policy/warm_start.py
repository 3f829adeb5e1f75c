"""Teach a new policy the format, on spans of right answers."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, DataCollatorForSeq2Seq, Trainer, TrainingArguments, set_seed

from anchordlm import rewards, scratch
from anchordlm.anchortree.weights import in_context, token_weights
from anchordlm.hub import hub_revision
from anchordlm.policy.format import canvas_length, write_anchors, write_prompt
from anchordlm.policy.policy import Policy, PolicyCard, describe_causal_lm, load_causal_lm
from anchordlm.policy.spans import draw_spans
from anchordlm.progress import log
from anchordlm.recipes.schema import SCRATCH, Recipe
from anchordlm.rollouts import Road
from anchordlm.seeds import derive_seed
from anchordlm.stages import Examples, StageRun
from anchordlm.task import Task

_DRAFTS = 256  # tasks that the backbone drafts answers to, where none has a reference
_TOKENIZER_EXAMPLES = 5000


class Lessons:
    """The warm start's examples: a task's prompt, and spans of one of its answers."""

    def __init__(self, recipe: Recipe, road: Road, tasks: Sequence[Task]) -> None:
        assert recipe.policy is not None
        self.recipe, self.road, self.limits = recipe, road, recipe.policy.limits
        # Spans of an answer that breaks the task's constraints would teach the policy to ignore them.
        self.answers = [
            (task, answers)
            for task in tasks
            if (answers := [text for text in task.solutions if rewards.constraints(task, [], text) == 1])
        ]
        if not self.answers:
            log.info("No training task has a reference that meets its constraints. Using the backbone's own drafts.")
            tasks = tasks[:_DRAFTS]
            seeds = [derive_seed(recipe.seed, "draft", task.task_id) for task in tasks]
            drafts = road.denoise(tasks, [[]] * len(tasks), seeds)
            self.answers = [(task, [draft.text]) for task, draft in zip(tasks, drafts, strict=True)]

    def __getitem__(self, index: int) -> tuple[str, str]:
        rng = random.Random(derive_seed(self.recipe.seed, "warm_start", index))
        task, answers = rng.choice(self.answers)
        codec, length = self.road.backbone.codec, self.road.decoding.length
        prompt = codec.prompt(task)
        anchors = []
        if rng.random() >= self.recipe.warm_start.no_anchor_share:
            answer = rng.choice(answers)
            anchors = draw_spans(
                answer, codec, canvas_length(prompt, length), self.limits, rng, self._weights(task, answer)
            )
        return write_prompt(prompt, length), write_anchors(anchors)

    def _weights(self, task: Task, answer: str) -> list[float]:
        if self.recipe.warm_start.spans == "uniform":
            return []
        text, language, offsets = in_context(task, answer, self.road.backbone.codec.encode_with_offsets(answer)[1])
        return token_weights(text, language, offsets, self.recipe.anchortree.decay)


def warm_start(recipe: Recipe, road: Road, tasks: Sequence[Task], folder: Path) -> Policy:
    lessons = Lessons(recipe, road, tasks)
    policy = _new_policy(recipe, road, lessons)
    tokenizer = policy.tokenizer

    def example(index: int) -> dict[str, Any]:
        prompt, anchors = lessons[index]
        question = tokenizer(prompt)["input_ids"]
        answer = [*tokenizer.encode(anchors, add_special_tokens=False), tokenizer.eos_token_id]
        return {"input_ids": question + answer, "labels": [-100] * len(question) + answer}

    if recipe.warm_start.steps:
        stage = StageRun("warm_start", recipe, folder)
        tokenizer.padding_side = "right"  # training passes no position ids, so left padding would shift them
        trainer = Trainer(
            policy.model,
            TrainingArguments(**stage.arguments()),
            optimizers=stage.optimizers(policy.model),
            data_collator=DataCollatorForSeq2Seq(tokenizer),
            train_dataset=Examples(example, recipe.warm_start),
        )
        stage.run(trainer)
    tokenizer.padding_side = "left"
    return policy


def _new_policy(recipe: Recipe, road: Road, lessons: Lessons) -> Policy:
    settings, backbone = recipe.policy, road.backbone
    assert settings is not None
    set_seed(recipe.seed)
    model: Any
    if settings.model == SCRATCH:
        texts = (text for index in range(_TOKENIZER_EXAMPLES) for text in lessons[index])
        tokenizer, revision = scratch.train_tokenizer(texts, settings.size), None
        model = AutoModelForCausalLM.from_config(scratch.decoder_config("llama", settings.size, tokenizer))
    else:
        tokenizer, revision = describe_causal_lm(settings.model)[0], hub_revision(settings.model)
        model = load_causal_lm(settings.model, backbone.device, lora=settings.lora is not None)
    if lora := settings.lora:
        config = LoraConfig(task_type="CAUSAL_LM", r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear")
        model = get_peft_model(model, config)
    card = PolicyCard(
        base_model=settings.model,
        base_revision=revision,
        lora=settings.lora is not None,
        backbone=backbone.name,
        backbone_revision=backbone.revision,
        decoding=road.decoding,
        limits=settings.limits,
        backbone_options=recipe.backbone.options,
    )
    return Policy(model, tokenizer, card)

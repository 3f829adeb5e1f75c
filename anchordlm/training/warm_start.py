"""Supervised training of a new policy, before GRPO."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, set_seed

from anchordlm.backbones import scratch
from anchordlm.backbones.settings import SCRATCH
from anchordlm.causal_lm.loading import describe_causal_lm, load_causal_lm
from anchordlm.core.task import Task
from anchordlm.policy.policy import Policy, PolicyCard
from anchordlm.recipes.schema import Recipe
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.training.causal_sft import Example, continuation, supervise
from anchordlm.training.stages import StageRun
from anchordlm.training.warm_start_dataset import WarmStartDataset
from anchordlm.utils.hub import hub_revision

_TOKENIZER_EXAMPLES = 5000


def warm_start(recipe: Recipe, engine: RolloutEngine, tasks: Sequence[Task], folder: Path) -> Policy:
    dataset = WarmStartDataset(recipe, engine, tasks, folder)
    policy = _new_policy(recipe, engine, dataset)
    tokenizer = policy.tokenizer

    def example(index: int) -> Example:
        prompt, answer = dataset[index]
        written = tokenizer.encode(answer, add_special_tokens=False)
        return continuation(tokenizer(prompt)["input_ids"], [*written, tokenizer.eos_token_id])

    if recipe.warm_start.steps:
        supervise(StageRun("warm_start", recipe, folder), policy.model, example)
    tokenizer.padding_side = "left"
    return policy


def _new_policy(recipe: Recipe, engine: RolloutEngine, dataset: WarmStartDataset) -> Policy:
    settings, backbone = recipe.policy, engine.backbone
    assert settings is not None
    set_seed(recipe.seed)
    model: Any
    if settings.model == SCRATCH:
        texts = (text for index in range(_TOKENIZER_EXAMPLES) for text in dataset[index])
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
        decoding=engine.decoding,
        limits=settings.limits,
        backbone_options=recipe.backbone.options,
        guesses=settings.guesses,
    )
    return Policy(model, tokenizer, card)

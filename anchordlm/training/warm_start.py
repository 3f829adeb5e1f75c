"""Supervised training of a new policy, before GRPO."""

from collections.abc import Sequence

from transformers import AutoModelForCausalLM, set_seed

from anchordlm.backbones import scratch
from anchordlm.backbones.settings import SCRATCH
from anchordlm.core.task import Task
from anchordlm.policy.card import load_kind
from anchordlm.policy.policy import Policy, load_base_model, new_policy
from anchordlm.policy.settings import PolicySettings
from anchordlm.rollouts.engine import RolloutEngine
from anchordlm.training.causal_sft import Example, continuation, supervise
from anchordlm.training.settings import WarmStart
from anchordlm.training.stages import StageRun
from anchordlm.training.warm_start_dataset import WarmStartDataset

_TOKENIZER_EXAMPLES = 5000


def warm_start(
    stage: StageRun[WarmStart], settings: PolicySettings, engine: RolloutEngine, tasks: Sequence[Task], decay: float
) -> Policy:
    """`decay` is AnchorTree's, for `spans: anchortree`. A scorer's causal LM is trained only if it has an adapter."""
    if settings.is_scorer and not settings.lora:
        device = engine.backbone.device
        model, tokenizer = (None, None) if settings.model == SCRATCH else load_base_model(settings, device)
        return new_policy(model, tokenizer, settings, engine.backbone, engine.decoding)
    search_file = stage.folder / "checkpoints" / "search.jsonl"
    dataset = WarmStartDataset(stage.settings, load_kind(settings), engine, tasks, stage.seed, search_file, decay)
    set_seed(stage.seed)
    if settings.model == SCRATCH:
        texts = (text for index in range(_TOKENIZER_EXAMPLES) for text in dataset[index])
        tokenizer = scratch.train_tokenizer(texts, settings.size)
        model = AutoModelForCausalLM.from_config(scratch.decoder_config("llama", settings.size, tokenizer))
    else:
        model, tokenizer = load_base_model(settings, engine.backbone.device)
    policy = new_policy(model, tokenizer, settings, engine.backbone, engine.decoding)

    def example(index: int) -> Example:
        prompt, target = dataset[index]
        written = tokenizer.encode(target, add_special_tokens=False)
        return continuation(tokenizer(prompt)["input_ids"], [*written, tokenizer.eos_token_id])

    if stage.settings.steps:
        supervise(stage, policy.model, example)
    return policy

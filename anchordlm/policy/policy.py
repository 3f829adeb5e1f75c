"""A causal LM that proposes anchors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from pydantic import Field
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.flops import Cost
from anchordlm.canvas import Anchor, Prompt
from anchordlm.denoising.decoding import Decoding
from anchordlm.devices import pick_device, pick_dtype
from anchordlm.errors import InputError
from anchordlm.hub import NO_REMOTE_CODE, context_limit, read_model_files, reading
from anchordlm.policy.format import Proposal, canvas_length, read_proposal, token_budget, write_prompt
from anchordlm.recipes.schema import AnchorLimits
from anchordlm.storage import CARD, atomic, read_versioned, write_versioned
from anchordlm.task import Task
from anchordlm.validation import Settings, validate


class PolicyCard(Settings):
    """What a policy was trained from, and for."""

    base_model: str
    base_revision: str | None
    lora: bool
    backbone: str
    backbone_revision: str | None
    decoding: Decoding
    limits: AnchorLimits
    backbone_options: dict[str, str | bool] = Field(default_factory=dict)  # keywords for load_backbone


@dataclass(repr=False, eq=False)
class Policy:
    model: Any  # a causal LM, or a PeftModel around one
    tokenizer: Any
    card: PolicyCard

    def __repr__(self) -> str:
        return f"Policy({self.card!r})"

    @property
    def backbone(self) -> str:
        """The hub id or folder of the backbone that it was trained for."""
        return self.card.backbone

    @property
    def decoding(self) -> Decoding:
        """The settings that it was trained for."""
        return self.card.decoding

    def propose(
        self, backbone: Backbone, prompts: Sequence[Prompt | Task], decoding: Decoding | None = None
    ) -> list[list[Anchor]]:
        """Anchors for `denoise`, a list for each prompt. An invalid proposal gives no anchor."""
        return [list(proposal.anchors) for proposal in self.proposals(backbone, prompts, decoding)]

    @torch.no_grad()
    def proposals(
        self,
        backbone: Backbone,
        prompts: Sequence[Prompt | Task],
        decoding: Decoding | None = None,
        batch_size: int = 16,
        limits: AnchorLimits | None = None,
    ) -> list[Proposal]:
        """What the policy writes for each prompt, decoded greedily, and how that reads within `limits` or its own."""
        shown = backbone.codec.prompts(prompts)
        length = (decoding or self.decoding).over(self.decoding).length
        greedy = GenerationConfig(
            max_new_tokens=token_budget(self.card.limits),
            do_sample=False,
            eos_token_id=self.tokenizer.eos_token_id,
            pad_token_id=self.tokenizer.pad_token_id,
        )
        context = context_limit(self.model.config, self.tokenizer)
        rows = [encode_prompt(self.tokenizer, write_prompt(each, length), context, self.card.limits) for each in shown]
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
        texts: dict[int, str] = {}
        flops: dict[int, int] = {}
        cost = Cost.of(self.model)
        self.model.eval()
        for start in range(0, len(order), batch_size):
            chunk = order[start : start + batch_size]
            inputs = self.tokenizer.pad({"input_ids": [rows[index] for index in chunk]}, return_tensors="pt")
            written = self.model.generate(**inputs.to(self.model.device), generation_config=greedy)
            written = written[:, inputs["input_ids"].shape[1] :]
            texts.update(zip(chunk, self.tokenizer.batch_decode(written, skip_special_tokens=True), strict=True))
            sizes = ((written == self.tokenizer.eos_token_id).cumsum(1) == 0).sum(1).add(1).clamp(max=written.shape[1])
            flops |= {
                row: cost.generation(len(rows[row]), size) for row, size in zip(chunk, sizes.tolist(), strict=True)
            }
        limits = limits or self.card.limits
        return [
            replace(
                read_proposal(texts[index], backbone.codec, canvas_length(prompt, length), limits), flops=flops[index]
            )
            for index, prompt in enumerate(shown)
        ]

    def save(self, folder: str | Path) -> None:
        """Write to a new folder. With LoRA only the adapter is stored."""
        if Path(folder).exists() and any(Path(folder).iterdir()):
            raise InputError(f"{folder} isn't empty. Save the policy to a new folder.")
        with atomic(Path(folder)) as partial:
            self.model.save_pretrained(partial, **({"selected_adapters": ["default"]} if self.card.lora else {}))
            self.tokenizer.save_pretrained(partial)
            write_versioned(partial / CARD, "policy", self.card.model_dump())


def load_policy(folder: str | Path, device: str | torch.device | None = None, *, trainable: bool = False) -> Policy:
    """Load a saved policy. With LoRA, its base model is loaded too, at the revision that it was trained from."""
    folder, device = Path(folder), pick_device(device)
    card = read_policy_card(folder)
    model: Any
    if card.lora:
        base = load_causal_lm(card.base_model, device, lora=True, revision=card.base_revision)
        model = PeftModel.from_pretrained(base, folder, is_trainable=trainable, torch_device=str(device))
    else:
        model = load_causal_lm(str(folder), device, lora=False)
    return Policy(model, AutoTokenizer.from_pretrained(folder, padding_side="left"), card)


def read_policy_card(folder: Path) -> PolicyCard:
    """A run's own backbone is looked for beside the policy first, so a run folder can be moved or copied."""
    if not (folder / CARD).exists():
        raise InputError(f"{folder} holds no policy. A finished run keeps its policy in DIR/policy.")
    fields = read_versioned(folder / CARD, "policy")
    card = validate(PolicyCard, {key: fields[key] for key in PolicyCard.model_fields if key in fields})
    own = folder.resolve().parent / "backbone"
    if Path(card.backbone).name == own.name and (own / CARD).exists() and (own.parent / CARD).exists():
        return card.model_copy(update={"backbone": str(own)})
    return card


def load_causal_lm(name: str, device: torch.device, lora: bool, revision: str | None = None) -> Any:
    """Weights that are trained stay in float32. Under LoRA the frozen ones take the device's dtype."""
    dtype = pick_dtype(device) if lora else torch.float32
    with reading(f"the policy's model '{name}'"):
        model = AutoModelForCausalLM.from_pretrained(
            name, revision=revision, dtype=dtype, device_map=device, **NO_REMOTE_CODE
        )
    # A publisher's own sampling settings, such as a repetition penalty, would bend the policy's distribution.
    tokens = {name: getattr(model.generation_config, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    model.generation_config = GenerationConfig(**tokens)
    return model


def describe_causal_lm(name: str, role: str = "policy") -> tuple[Any, int]:
    """Its tokenizer and context limit, without its weights."""
    config, tokenizer = read_model_files(name)
    is_masked_lm = any(architecture.endswith("MaskedLM") for architecture in config.architectures or [])
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or is_masked_lm or tokenizer.eos_token is None:
        raise InputError(f"The {role} '{name}' isn't a causal LM. Use one such as HuggingFaceTB/SmolLM2-135M-Instruct.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer, context_limit(config, tokenizer)


def encode_prompt(tokenizer: Any, text: str, context: int, limits: AnchorLimits) -> list[int]:
    """Tokenize as TRL does, so that the warm start, GRPO and evaluation all show the policy the same tokens."""
    ids = tokenizer(text, verbose=False)["input_ids"]
    if len(ids) + token_budget(limits) > context:
        raise InputError(
            f"The prompt ({len(ids)} tokens) and the anchors (up to {token_budget(limits)}) exceed the policy's "
            f"context of {context} tokens. Shorten the prompt, or use another policy model."
        )
    return ids

"""A causal LM that proposes anchors."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from pydantic import Field
from transformers import AutoTokenizer, GenerationConfig

from anchordlm import rewards
from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.flops import Cost
from anchordlm.causal_lm.baseline import Completion
from anchordlm.causal_lm.loading import load_causal_lm
from anchordlm.core.canvas import Anchor, Prompt
from anchordlm.core.decoding import Decoding
from anchordlm.core.limits import AnchorLimits
from anchordlm.core.task import Task
from anchordlm.policy.beam_search import guess
from anchordlm.policy.format import Proposal, canvas_length, guessed_hole, read_proposal, token_budget, write_prompt
from anchordlm.policy.rerank import choose
from anchordlm.utils.devices import pick_device
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import context_limit
from anchordlm.utils.storage import CARD, atomic, read_versioned, write_versioned
from anchordlm.utils.validation import Settings, validate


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
    guesses: int = 0  # at a hole; with 0 it writes positions there too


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
        """What the policy writes for each prompt, and how that reads within `limits` or its own. Nothing is sampled."""
        shown, card, limits = backbone.codec.prompts(prompts), self.card, limits or self.card.limits
        length = (decoding or self.decoding).over(self.decoding).length
        context = context_limit(self.model.config, self.tokenizer)
        rows = [encode_prompt(self.tokenizer, context, each, length, card.limits, card.guesses) for each in shown]
        holes = {row: hole for row, each in enumerate(shown) if (hole := guessed_hole(each, length, card.guesses))}
        found: dict[int, Proposal] = {}
        self.model.eval()

        def chunks(some: Iterable[int]) -> Iterator[list[int]]:
            order = sorted(some, key=lambda row: len(rows[row]))
            return (order[start : start + batch_size] for start in range(0, len(order), batch_size))

        for chunk in chunks(row for row in range(len(rows)) if row not in holes):
            written = self._write([rows[row] for row in chunk], token_budget("", length, card.limits, 0))
            for row, (text, flops) in zip(chunk, written, strict=True):
                proposal = read_proposal(text, backbone.codec, canvas_length(shown[row], length), limits)
                found[row] = replace(proposal, flops=flops)
        for chunk in chunks(holes):
            some = [holes[row] for row in chunk]
            guesses = guess(
                self.model, self.tokenizer, backbone.codec, some, [rows[row] for row in chunk], card.guesses
            )
            allowed = [_allowed(prompts[row], each.scores) for row, each in zip(chunk, guesses, strict=True)]
            chosen = choose(backbone, some, allowed, limits)
            for row, each, scores, proposal in zip(chunk, guesses, allowed, chosen, strict=True):
                own = Completion(max(scores, key=scores.__getitem__, default=""), holes[row].length, each.flops)
                found[row] = replace(proposal, flops=proposal.flops + each.flops, guess=own)
        return [found[row] for row in range(len(rows))]

    def _write(self, rows: Sequence[list[int]], budget: int) -> list[tuple[str, int]]:
        """Each row's greedy text, and the FLOPs that it took."""
        end, cost = self.tokenizer.eos_token_id, Cost.of(self.model)
        greedy = GenerationConfig(
            max_new_tokens=budget, do_sample=False, eos_token_id=end, pad_token_id=self.tokenizer.pad_token_id
        )
        inputs = self.tokenizer.pad({"input_ids": rows}, return_tensors="pt").to(self.model.device)
        written = self.model.generate(**inputs, generation_config=greedy)[:, inputs["input_ids"].shape[1] :]
        sizes = ((written == end).cumsum(1) == 0).sum(1).add(1).clamp(max=written.shape[1]).tolist()
        texts = self.tokenizer.batch_decode(written, skip_special_tokens=True)
        return [(text, cost.generation(len(row), size)) for text, row, size in zip(texts, rows, sizes, strict=True)]

    def save(self, folder: str | Path) -> None:
        """Write to a new folder. With LoRA only the adapter is stored."""
        if Path(folder).exists() and any(Path(folder).iterdir()):
            raise InputError(f"{folder} isn't empty. Save the policy to a new folder.")
        with atomic(Path(folder)) as partial:
            self.model.save_pretrained(partial, **({"selected_adapters": ["default"]} if self.card.lora else {}))
            self.tokenizer.save_pretrained(partial)
            write_versioned(partial / CARD, "policy", self.card.model_dump())


def _allowed(prompt: Prompt | Task, scores: dict[str, float]) -> dict[str, float]:
    """The guesses that meet the constraints that a task states, if any does. No test is run."""
    if not isinstance(prompt, Task):
        return scores
    return {text: score for text, score in scores.items() if rewards.constraints(prompt, [], text) == 1} or scores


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


def encode_prompt(
    tokenizer: Any, context: int, prompt: Prompt, length: int, limits: AnchorLimits, guesses: int
) -> list[int]:
    """Tokenize as TRL does, so that the warm start, GRPO and evaluation all show the policy the same tokens."""
    ids = tokenizer(write_prompt(prompt, length, guesses), verbose=False)["input_ids"]
    if len(ids) + (budget := token_budget(prompt, length, limits, guesses)) > context:
        raise InputError(
            f"The prompt ({len(ids)} tokens) and the anchors (up to {budget}) exceed the policy's "
            f"context of {context} tokens. Shorten the prompt, or use another policy model."
        )
    return ids

"""The interface of a kind of policy."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.flops import Cost
from anchordlm.causal_lm.generation import generate
from anchordlm.core.canvas import Anchor, Hole, Prompt
from anchordlm.core.chat import as_text
from anchordlm.core.limits import AnchorLimits
from anchordlm.core.task import Task
from anchordlm.policy.format import Proposal, canvas_length, parse_anchors, read_proposal, write_anchors
from anchordlm.policy.settings import KindSettings
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import context_limit


class PolicyKind(ABC):
    """What a policy reads, and how the text that it writes becomes anchors. A kind holds no weights.

    Subclass it, and name the class in `policy.kind` as `file.py:Class`. Only `write` and `parse` are required. The
    warm start, GRPO, the arms and `generate` all go through these methods.

    Example:
        >>> class Opening(PolicyKind):
        ...     def write(self, anchors):
        ...         return "".join(anchor.text for anchor in anchors)
        ...
        ...     def parse(self, text):
        ...         return [Anchor(text, 0)] if text else []
    """

    learns_answers: ClassVar[bool] = False  # its warm start teaches `write_answer`'s text, and not spans

    def __init__(self, settings: KindSettings) -> None:
        self.settings, self.limits = settings, settings.limits

    @abstractmethod
    def write(self, anchors: Sequence[Anchor]) -> str:
        """The text by which the warm start teaches these anchors. There may be none."""

    @abstractmethod
    def parse(self, text: str) -> Sequence[Anchor]:
        """The anchors that the policy's text stands for. Raise a ValueError if it is malformed."""

    def write_answer(self, task: Task, answer: str) -> str:
        """With `learns_answers`, the text by which the warm start teaches a whole answer."""
        return answer

    def prompt(self, prompt: Prompt, length: int) -> str:
        """What the policy reads, where the backbone is shown `prompt` and a response has `length` tokens."""
        if isinstance(prompt, Hole):
            size = f"{'up to ' * prompt.is_open}{canvas_length(prompt, length)}"
            prompt = f"{prompt.prefix}<hole of {size} tokens>{prompt.suffix}"
        return f"{as_text(prompt)}\nAnchors:\n"

    def token_budget(self, prompt: Prompt, length: int) -> int:
        """How many of its own tokens the policy may write. Escapes and another tokenizer can triple a span."""
        return self.limits.max_anchors * (3 * self.limits.max_tokens + 8) + 1

    def encode(self, tokenizer: Any, context: int, prompt: Prompt, length: int) -> list[int]:
        """Tokenize as TRL does, so that the warm start, GRPO and evaluation all show the policy the same tokens."""
        ids = tokenizer(self.prompt(prompt, length), verbose=False)["input_ids"]
        if len(ids) + (budget := self.token_budget(prompt, length)) > context:
            raise InputError(
                f"The prompt ({len(ids)} tokens) and the anchors (up to {budget}) exceed the policy's "
                f"context of {context} tokens. Shorten the prompt, or use another policy model."
            )
        return ids

    def read(
        self, backbone: Backbone, prompts: Sequence[Prompt], texts: Sequence[str], length: int, limits: AnchorLimits
    ) -> list[Proposal]:
        """The proposal that each text makes for its prompt. GRPO calls this on the policy's samples."""
        return [
            read_proposal(text, backbone.codec, canvas_length(prompt, length), limits, self.parse)
            for prompt, text in zip(prompts, texts, strict=True)
        ]

    def propose(
        self,
        model: Any,
        tokenizer: Any,
        backbone: Backbone,
        prompts: Sequence[Prompt | Task],
        length: int,
        limits: AnchorLimits,
        batch_size: int,
    ) -> list[Proposal]:
        """The policy's best proposal for each prompt, with its cost. Nothing is sampled."""
        shown, cost = backbone.codec.prompts(prompts), Cost.of(model)
        context = context_limit(model.config, tokenizer)
        inputs = [self.encode(tokenizer, context, prompt, length) for prompt in shown]
        budget = max((self.token_budget(prompt, length) for prompt in shown), default=1)
        outputs = generate(model, tokenizer, inputs, budget, [tokenizer.eos_token_id], batch_size)
        texts = [tokenizer.decode(ids, skip_special_tokens=True) for ids in outputs]
        return [
            replace(proposal, flops=proposal.flops + cost.generation(len(given), len(written)))
            for proposal, given, written in zip(
                self.read(backbone, shown, texts, length, limits), inputs, outputs, strict=True
            )
        ]


class Writer(PolicyKind):
    """Writes each anchor with its position, as in `@12 "while"`."""

    def write(self, anchors: Sequence[Anchor]) -> str:
        return write_anchors(anchors)

    def parse(self, text: str) -> Sequence[Anchor]:
        return parse_anchors(text)

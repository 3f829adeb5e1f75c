"""The kinds of policy that write: what the causal LM reads, and how its text becomes anchors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from anchordlm import rewards
from anchordlm.backbones.backbone import Backbone
from anchordlm.backbones.cost import Cost
from anchordlm.causal_lm.baseline import Completion, left_side
from anchordlm.causal_lm.local import batches_by_length, generate
from anchordlm.core.anchor_settings import AnchorLimits
from anchordlm.core.canvas import Anchor, Hole, Prompt
from anchordlm.core.chat import as_text
from anchordlm.core.task import Task
from anchordlm.policy.guesses import Guesses, beam_search, guess_budget, pin_best_guesses, read_guess, write_guess
from anchordlm.policy.proposals import Proposal, canvas_length, parse_anchors, read_proposal, write_anchors
from anchordlm.policy.settings import DEFAULT_GUESSES, GUESSER, SCORER, WRITER
from anchordlm.utils.errors import InputError
from anchordlm.utils.hub import context_limit
from anchordlm.utils.plugins import find_class


class PolicyKind(ABC):
    """Defines what a policy's causal LM reads, and how the text that it writes becomes anchors.

    Subclass it, define `write` and `parse`, and name the class in `policy.kind` as `file.py:Class`. The limits on
    anchors are checked for you. A saved policy imports that file by its absolute path. Leave the file in place, or run
    `anchordlm export` to bundle it with the policy.

    Attributes:
        learns_answers: Set it to have the warm start teach whole answers, through `write_answer`, instead of spans.

    Examples:
        >>> class Opening(PolicyKind):
        ...     def write(self, anchors):
        ...         return "".join(anchor.text for anchor in anchors)
        ...
        ...     def parse(self, text):
        ...         return [Anchor(text, 0)] if text else []
    """

    learns_answers: ClassVar[bool] = False

    def __init__(self, limits: AnchorLimits) -> None:
        self.limits = limits

    @abstractmethod
    def write(self, anchors: Sequence[Anchor]) -> str:
        """Return the text that the warm start teaches for these anchors. The list may be empty."""

    @abstractmethod
    def parse(self, text: str) -> Sequence[Anchor]:
        """Return the anchors that the policy's text stands for. Raise a ValueError if it is malformed."""

    def write_answer(self, task: Task, answer: str) -> str:
        """Return the text that the warm start teaches for a whole answer, if `learns_answers` is set."""
        return answer

    def prompt(self, prompt: Prompt, length: int) -> str:
        """Return the text that the policy reads for a string, chat or `Hole`. `length` is the response's length."""
        if isinstance(prompt, Hole):
            longest = canvas_length(prompt, length)
            size = f"up to {longest}" if prompt.is_open else longest
            prompt = f"{prompt.prefix}<hole of {size} tokens>{prompt.suffix}"
        return f"{as_text(prompt)}\nAnchors:\n"

    def token_budget(self, prompt: Prompt, length: int) -> int:
        """Return the most tokens that the policy may write.

        The default allows three of the policy's tokens for each token of an anchor, and a few more for its position.
        """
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
        """Return the proposal that each text makes for its prompt. GRPO calls this on the policy's samples."""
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
        """Return the policy's best proposal for each prompt, with its cost. Nothing is sampled."""
        shown, cost = backbone.codec.prompts(prompts), Cost.of(model)
        context = context_limit(model.config, tokenizer)
        inputs = [self.encode(tokenizer, context, prompt, length) for prompt in shown]
        budget = max((self.token_budget(prompt, length) for prompt in shown), default=1)
        outputs = generate(model, tokenizer, inputs, budget, [tokenizer.eos_token_id], batch_size)
        texts = [tokenizer.decode(ids, skip_special_tokens=True) for ids in outputs]
        proposals = self.read(backbone, shown, texts, length, limits)
        return [
            replace(proposal, flops=proposal.flops + cost.generation(len(given), len(written)))
            for proposal, given, written in zip(proposals, inputs, outputs, strict=True)
        ]


class Writer(PolicyKind):
    """A causal LM that writes each anchor with its position. Choose it when a model should compose the anchor's text.

    It reads the prompt, with no chat template, and then the line `Anchors:`. It writes `no anchor`, or anchors such as
    `@12 "while"`. Other text is invalid, and is rolled out with no anchor. If you set `policy.model`, the default kind
    is a writer, except in the case described under `guesser`.

    In the warm start, the backbone answers each training task several times: with no anchor, and with random spans of
    the reference pinned. The writer is fine-tuned on the choices with the highest reward. Without references, the spans
    come from the backbone's own answers. TRL's `GRPOTrainer` then trains it.

    A writer must choose positions, counted in the backbone's tokens, without seeing the answer. The format and the warm
    start are our own design.
    """

    def write(self, anchors: Sequence[Anchor]) -> str:
        return write_anchors(anchors)

    def parse(self, text: str) -> Sequence[Anchor]:
        return parse_anchors(text)


class Guesser(Writer):
    """A causal LM that guesses the text of a hole. Choose it for holes that a pretrained model can often fill.

    1. It reads the text after the hole and then the text before it. A beam search finds the likeliest fillings.
    2. Guesses of the wrong length are dropped. A hole of unknown length takes the length of the likeliest guess.
       Guesses that meet the task's constraints are preferred. No test is run.
    3. One pass of the backbone helps to rank the guesses.
    4. From the best guess, it pins the span that the backbone finds least likely. If the backbone would have written
       the same text, nothing is pinned.

    It is the default if you set `policy.model`, leave `policy.grid` at 1, and have only holes, with tests or
    references. The warm start teaches each hole's reference text. GRPO has little to learn from, since most sampled
    guesses have the wrong length and are invalid. Leave `decoding.snap` off, since it would move anchors that are
    already in place. Its model must have no sliding-window, recurrent or ALiBi layers. The method is our own design.
    """

    learns_answers = True

    def __init__(self, limits: AnchorLimits, beam_width: int = DEFAULT_GUESSES) -> None:
        super().__init__(limits)
        self.beam_width = beam_width

    def write_answer(self, task: Task, answer: str) -> str:
        assert task.hole is not None
        return write_guess(task.hole, answer)

    def prompt(self, prompt: Prompt, length: int) -> str:
        if isinstance(prompt, Hole):
            return f"# After the gap:{prompt.suffix}# Before it:\n{left_side(prompt)}"
        return super().prompt(prompt, length)

    def token_budget(self, prompt: Prompt, length: int) -> int:
        holes = _holes([prompt], length)
        return guess_budget(holes[0]) if holes else super().token_budget(prompt, length)

    def read(
        self, backbone: Backbone, prompts: Sequence[Prompt], texts: Sequence[str], length: int, limits: AnchorLimits
    ) -> list[Proposal]:
        """Treat each sampled text as the only guess for its hole, and turn it into anchors as `propose` would."""
        holes = _holes(prompts, length)
        guesses = [{read_guess(hole, texts[row]) or "": 0.0} for row, hole in holes.items()]
        chosen = dict(zip(holes, pin_best_guesses(backbone, list(holes.values()), guesses, limits), strict=True))
        written = super().read(backbone, prompts, texts, length, limits)
        return [chosen.get(row, proposal) for row, proposal in enumerate(written)]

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
        beams = self.search(model, tokenizer, backbone, prompts, length, batch_size)
        others = [row for row in range(len(prompts)) if row not in beams]
        written = super().propose(
            model, tokenizer, backbone, [prompts[row] for row in others], length, limits, batch_size
        )
        proposals = dict(zip(others, written, strict=True))
        holes, scores = [beam.hole for beam in beams.values()], [beam.scores for beam in beams.values()]
        guessed = pin_best_guesses(backbone, holes, scores, limits)
        for (row, beam), proposal in zip(beams.items(), guessed, strict=True):
            best = Completion(beam.likeliest, proposal.length or beam.hole.lengths(0)[-1], beam.flops)
            proposals[row] = replace(proposal, flops=proposal.flops + beam.flops, guess=best)
        return [proposals[row] for row in range(len(prompts))]

    def search(
        self,
        model: Any,
        tokenizer: Any,
        backbone: Backbone,
        prompts: Sequence[Prompt | Task],
        length: int,
        batch_size: int,
    ) -> dict[int, Guesses]:
        """Return the guesses for each prompt that is a hole, by the prompt's index."""
        by_row, context = _holes(backbone.codec.prompts(prompts), length), context_limit(model.config, tokenizer)
        rows, inputs = list(by_row), [self.encode(tokenizer, context, hole, length) for hole in by_row.values()]
        beams: dict[int, Guesses] = {}
        for batch in batches_by_length(inputs, batch_size):
            holes = [by_row[rows[at]] for at in batch]
            made = beam_search(model, tokenizer, backbone.codec, holes, [inputs[at] for at in batch], self.beam_width)
            beams |= zip((rows[at] for at in batch), made, strict=True)
        return {row: replace(beam, scores=_allowed(prompts[row], beam.scores)) for row, beam in beams.items()}


def _holes(prompts: Sequence[Prompt], length: int) -> dict[int, Hole]:
    """Return the prompts that are holes, by index, each with its length or its range of lengths spelled out."""
    holes = {}
    for row, prompt in enumerate(prompts):
        if isinstance(prompt, Hole):
            allowed = prompt.lengths(length)
            holes[row] = replace(prompt, length=(allowed[0], allowed[-1]) if prompt.is_open else allowed[0])
    return holes


def _allowed(prompt: Prompt | Task, scores: dict[str, float]) -> dict[str, float]:
    """Keep the guesses that meet a task's constraints, or all of them if none does. No test is run."""
    if not isinstance(prompt, Task):
        return scores
    return {text: score for text, score in scores.items() if rewards.constraints(prompt, [], text) == 1} or scores


def load_kind(name: str, limits: AnchorLimits, beam_width: int) -> PolicyKind:
    """Return the built-in or user's kind that `policy.kind` names. A scorer's causal LM is a guesser."""
    built_in: dict[str, type[PolicyKind]] = {WRITER: Writer, GUESSER: Guesser, SCORER: Guesser}
    kind = find_class(name, built_in, PolicyKind, "policy.kind")  # type: ignore[type-abstract]
    return Guesser(limits, beam_width) if kind is Guesser else kind(limits)

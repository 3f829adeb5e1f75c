"""A policy that guesses at holes. It reads what follows a hole, and goes on from what precedes it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from anchordlm import rewards
from anchordlm.backbones.backbone import Backbone
from anchordlm.causal_lm.baseline import Completion, left_side
from anchordlm.causal_lm.generation import batches_by_length
from anchordlm.core.canvas import Hole, Prompt
from anchordlm.core.limits import AnchorLimits
from anchordlm.core.task import Task
from anchordlm.policy.beam_search import Guesses, guess, guess_budget, read_guess, write_guess
from anchordlm.policy.format import Proposal
from anchordlm.policy.kind import Writer
from anchordlm.policy.rerank import choose
from anchordlm.utils.hub import context_limit


class Guesser(Writer):
    """For a prompt that is no hole, it is a writer."""

    learns_answers = True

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
        """A sampled guess is the only one for its rollout, and becomes anchors as a chosen one does."""
        holes = _holes(prompts, length)
        guesses = [{read_guess(hole, texts[row]) or "": 0.0} for row, hole in holes.items()]
        chosen = dict(zip(holes, choose(backbone, list(holes.values()), guesses, limits), strict=True))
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
        for (row, beam), proposal in zip(beams.items(), choose(backbone, holes, scores, limits), strict=True):
            text = max(beam.scores, key=beam.scores.__getitem__, default="")
            best = Completion(text, proposal.length or beam.hole.lengths(0)[-1], beam.flops)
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
        """By row, the guesses at each prompt that is a hole."""
        by_row, context = _holes(backbone.codec.prompts(prompts), length), context_limit(model.config, tokenizer)
        rows, inputs = list(by_row), [self.encode(tokenizer, context, hole, length) for hole in by_row.values()]
        beams: dict[int, Guesses] = {}
        for batch in batches_by_length(inputs, batch_size):
            holes = [by_row[rows[at]] for at in batch]
            made = guess(model, tokenizer, backbone.codec, holes, [inputs[at] for at in batch], self.settings.guesses)
            beams |= zip((rows[at] for at in batch), made, strict=True)
        return {row: replace(beam, scores=_allowed(prompts[row], beam.scores)) for row, beam in beams.items()}


def _holes(prompts: Sequence[Prompt], length: int) -> dict[int, Hole]:
    """By row, each with its length, or with the shortest and longest."""
    lengths = {row: (prompt, prompt.lengths(length)) for row, prompt in enumerate(prompts) if isinstance(prompt, Hole)}
    return {
        row: replace(hole, length=(allowed[0], allowed[-1]) if hole.is_open else allowed[0])
        for row, (hole, allowed) in lengths.items()
    }


def _allowed(prompt: Prompt | Task, scores: dict[str, float]) -> dict[str, float]:
    """The guesses that meet the constraints that a task states, if any does. No test is run."""
    if not isinstance(prompt, Task):
        return scores
    return {text: score for text, score in scores.items() if rewards.constraints(prompt, [], text) == 1} or scores

"""A prompt's valid candidates, with what the frozen backbone computed about each."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from anchordlm.causal_lm.baseline import Completion
from anchordlm.core.canvas import Anchor, Hole, are_anchors, in_order
from anchordlm.policy.features import FEATURES, describe
from anchordlm.policy.format import Proposal, read_proposal, write_anchors
from anchordlm.policy.sources import Source
from anchordlm.policy.view import Candidate, PromptView, TemplateCandidate
from anchordlm.utils.errors import InputError

MOST_ANCHORED = 256  # choices, besides one for each length


@dataclass(frozen=True)
class Menu:
    choices: list[Proposal]  # each bears the cost of the whole menu
    features: Tensor  # [choice, feature]: FEATURES, then for each source whether it offered the choice
    states: Tensor  # [choice, 2 * width]: the mean hidden state of the canvas, and that of its last position


def build_menu(view: PromptView, sources: Sequence[Source], is_barred: Callable[[Sequence[Anchor]], bool]) -> Menu:
    """The first choice is always no anchor, at the length that the sampler would choose."""
    offered: dict[Candidate, set[int]] = {Candidate(length=view.length): set()}
    log_probs: dict[Candidate, float] = {}
    for index, source in enumerate(sources):
        if not isinstance(candidates := source(view), Iterable):
            raise InputError(f"A source must give a list of Candidates, not {candidates!r:.80}.")
        for given in candidates:
            if (candidate := _valid(view, given)) and not is_barred(candidate.anchors):
                offered.setdefault(candidate, set()).add(index)
                if given.log_prob is not None:
                    log_probs[candidate] = max(given.log_prob, log_probs.get(candidate, given.log_prob))
            if len(offered) > MOST_ANCHORED + len(view.lengths):
                raise InputError(f"A menu has over {MOST_ANCHORED} spans, and each costs a pass. Offer fewer.")
    rows = [
        [*(features.get(name, 0) for name in FEATURES), *(index in offered_by for index in range(len(sources)))]
        for features, offered_by in zip(describe(view, list(offered), log_probs), offered.values(), strict=True)
    ]
    glances = view.glances(list(offered))
    states = torch.stack([torch.cat([glance.states.mean(0), glance.states[-1]]) for glance in glances])
    return Menu(_choices(view, list(offered)), torch.tensor(rows, dtype=torch.float32), states.bfloat16())


def _valid(view: PromptView, given: object) -> Candidate | None:
    """With its length stated and its anchors in order, so that equal choices are one."""
    if not (isinstance(given, Candidate) and are_anchors(given.anchors)):
        raise InputError(f"A source must give Candidates that hold lists of Anchors, not {given!r:.80}.")
    if given.log_prob is not None and not math.isfinite(given.log_prob):
        raise InputError(f"A candidate's log_prob must be finite, not {given.log_prob}. Give None for no opinion.")
    if (length := given.length or view.length) not in view.lengths:
        return None
    anchors = in_order(given.anchors)
    if isinstance(given, TemplateCandidate):
        return Candidate(tuple(anchors), length) if view.codec.fits(anchors, length) else None
    proposal = read_proposal(write_anchors(anchors), view.codec, length, view.limits)
    return None if proposal.invalid else Candidate(proposal.anchors, length)


def _choices(view: PromptView, candidates: Sequence[Candidate]) -> list[Proposal]:
    guess = None
    if guesses := view.guesses:
        text = max(guesses.scores, key=guesses.scores.__getitem__, default="")
        guess = Completion(text, len(view.codec.encode(text)), guesses.flops)
    choices = [
        Proposal(write_anchors(choice.anchors), tuple(choice.anchors), None, view.flops, view.passes, guess)
        for choice in candidates
    ]
    if not (isinstance(view.prompt, Hole) and view.prompt.is_open):
        return choices
    return [
        replace(choice, text=f"{candidate.length} tokens, {choice.text}", length=candidate.length)
        for choice, candidate in zip(choices, candidates, strict=True)
    ]

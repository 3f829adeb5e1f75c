"""A prompt's valid candidates, with what the frozen backbone computed about each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import log

import torch
from torch import Tensor

from anchordlm.causal_lm.baseline import Completion
from anchordlm.core.canvas import Anchor, Hole
from anchordlm.denoising.lengths import above_trend
from anchordlm.policy.format import Proposal, read_proposal, write_anchors
from anchordlm.policy.sources import Source
from anchordlm.policy.view import Candidate, Glance, PromptView
from anchordlm.utils.errors import InputError

MOST_CANDIDATES = 256
LENGTHS = 32  # each length up to this has a feature of its own, and longer ones share the last
# docs/policy.md explains each. A saved scorer depends on their order.
FEATURES = (
    "empty_confidence",
    "above_trend",
    "confidence",
    "mean_log_prob",
    "least_confidence",
    "first_confidence",
    "last_confidence",
    "entropy",
    "anchored",
    "pinned_share",
    "place",
    "span_log_prob",
    "draft_log_prob",
    "surprise",
    "source_log_prob",
    "has_source_log_prob",
    *(f"length_{length}" for length in range(1, LENGTHS + 1)),
)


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
        for given in source(view):
            if (candidate := _valid(view, given)) and not is_barred(candidate.anchors):
                offered.setdefault(candidate, set()).add(index)
                if given.log_prob is not None:
                    log_probs[candidate] = max(given.log_prob, log_probs.get(candidate, given.log_prob))
            if len(offered) > MOST_CANDIDATES:
                raise InputError(f"A menu has over {MOST_CANDIDATES} candidates, and each costs a pass. Offer fewer.")
    glances, trend = view.glances(list(offered)), above_trend(view.confidences)
    unrated = min(log_probs.values(), default=1.0) - 1  # just below all that a source has rated
    rows = []
    for (candidate, offered_by), glance in zip(offered.items(), glances, strict=True):
        values = _describe(view, candidate, glance) | {
            "above_trend": trend[len(glance.tokens)],
            "source_log_prob": log_probs.get(candidate, unrated),
            "has_source_log_prob": candidate in log_probs,
        }
        rows.append([*(values.get(name, 0) for name in FEATURES), *(at in offered_by for at in range(len(sources)))])
    states = torch.stack([torch.cat([glance.states.mean(0), glance.states[-1]]) for glance in glances])
    return Menu(_choices(view, list(offered)), torch.tensor(rows, dtype=torch.float32), states.bfloat16())


def _valid(view: PromptView, given: object) -> Candidate | None:
    """With its length stated and its anchors in order, so that equal choices are one."""
    if not (isinstance(given, Candidate) and all(isinstance(anchor, Anchor) for anchor in given.anchors)):
        raise InputError(f"A source must give Candidates that hold lists of Anchors, not {given!r:.80}.")
    if (length := given.length or view.length) not in view.lengths:
        return None
    anchors = sorted(given.anchors, key=lambda anchor: anchor.position)
    proposal = read_proposal(write_anchors(anchors), view.codec, length, view.limits)
    return None if proposal.invalid else Candidate(proposal.anchors, length)


def _describe(view: PromptView, candidate: Candidate, glance: Glance) -> dict[str, float]:
    length = len(glance.tokens)
    pinned = view.codec.pin(candidate.anchors, length)
    places = [place for place, token in enumerate(pinned) if token is not None]
    top, entropy = glance.probabilities[:, 0].clone(), glance.entropy.clone()
    top[places], entropy[places] = 1, 0
    (empty,) = view.glances([Candidate(length=length)])
    surprise = span_log_prob = 0.0
    if span := [token for token in pinned if token is not None]:
        look = view.look([span], length)
        chances = look.of(span)[places].diagonal().clamp(min=-30)
        span_log_prob, surprise = chances.sum().item(), (look.best[places] - chances).sum().item()
    return {
        "empty_confidence": log(view.confidences[length]),
        "confidence": top.mean().item(),
        "mean_log_prob": top.log().mean().item(),
        "least_confidence": top.min().item(),
        "first_confidence": top[0].item(),
        "last_confidence": top[-1].item(),
        "entropy": entropy.mean().item(),
        "anchored": bool(places),
        "pinned_share": len(places) / length,
        "place": places[0] / length if places else 0,
        "span_log_prob": span_log_prob,
        "draft_log_prob": empty.probabilities[:, 0].log().sum().item() - surprise,
        "surprise": surprise,
        f"length_{min(length, LENGTHS)}": 1,
    }


def _choices(view: PromptView, candidates: Sequence[Candidate]) -> list[Proposal]:
    guess = None
    if guesses := vars(view).get("guesses"):  # only if a source asked for them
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

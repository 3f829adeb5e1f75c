"""A scorer's menu: a prompt's valid candidates, with the features of each.

A candidate's *draft* is its anchors with the backbone's first choices around them, from one pass. The features say how
confident the backbone is on the empty canvas and with the anchors pinned, what the candidate is, how likely its source
finds it, and what is wrong with its draft. `surprise` is how far the span's log-probability lies below that of the
backbone's first choices. `votes` counts the candidates with the same draft.
"""

import ast
import builtins
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from math import log
from typing import NamedTuple

import torch
from torch import Tensor

from anchordlm.causal_lm.baseline import Completion
from anchordlm.core.canvas import Anchor, Hole, are_anchors
from anchordlm.denoising.first_passes import above_trend
from anchordlm.policy.candidates import PromptView, Source
from anchordlm.policy.proposals import Candidate, Proposal, read_candidate, write_anchors
from anchordlm.policy.shared_passes import ForwardStats
from anchordlm.rewards.parsing import global_names, is_valid, parse
from anchordlm.utils.errors import InputError

MOST_ANCHORED = 256  # the most choices on a menu, besides one for each length
FAULTS = ("syntax_error", "undefined_name", "unused_name", "idle_statement", "missing_return")
Features = dict[str, float]
LENGTHS = 32  # each length up to this has a feature of its own, and longer ones share the last
# A saved scorer's weights are in this order, so it must not change.
FEATURES = (
    *("empty_confidence", "above_trend", "rise", "log_length"),
    *("confidence", "log_prob", "mean_log_prob", "least_confidence", "first_confidence", "last_confidence", "entropy"),
    *("anchored", "pinned_share", "place", "span_log_prob", "surprise"),
    *("source_log_prob", "has_source_log_prob", "guess_log_prob"),
    *("repeats", "line_break", "blank", "copied_line", "votes"),
    *FAULTS,
    *(f"length_{length}" for length in range(1, LENGTHS + 1)),
)
_ACTIONS = ast.Call | ast.Await | ast.Yield | ast.YieldFrom
_EXITS = ast.Return | ast.Raise | ast.Break | ast.Continue


@dataclass(frozen=True)
class Menu:
    choices: list[Proposal]  # each bears the cost of the whole menu
    features: Tensor  # [choice, feature]: FEATURES, then for each source whether it offered the choice
    states: Tensor  # [choice, 2 * width]: the mean hidden state of the canvas, and that of its last position


class Offers(NamedTuple):
    """The valid candidates for one prompt."""

    offered_by: dict[Candidate, list[bool]]  # for each source, whether it offered the candidate
    log_probs: dict[Candidate, float]  # those that the sources gave


def gather_offers(view: PromptView, sources: Sequence[Source], is_barred: Callable[[Sequence[Anchor]], bool]) -> Offers:
    """Gather the sources' candidates. The first is always no anchor, at the sampler's length."""
    offered: dict[Candidate, set[int]] = {Candidate(length=view.length): set()}
    log_probs: dict[Candidate, float] = {}
    for index, source in enumerate(sources):
        candidates = source(view)
        if not isinstance(candidates, Iterable):
            raise InputError(f"A source must give a list of Candidates, not {candidates!r:.80}.")
        for given in candidates:
            candidate = _normalised(view, given)
            if candidate and not is_barred(candidate.anchors):
                offered.setdefault(candidate, set()).add(index)
                if given.log_prob is not None:
                    log_probs[candidate] = max(given.log_prob, log_probs.get(candidate, given.log_prob))
            if len(offered) > MOST_ANCHORED + len(view.lengths):
                raise InputError(f"A menu has over {MOST_ANCHORED} spans, and each costs a pass. Offer fewer.")
    return Offers({each: [index in by for index in range(len(sources))] for each, by in offered.items()}, log_probs)


def build_menu(view: PromptView, offers: Offers) -> Menu:
    """Describe each candidate, from a pass with its anchors pinned."""
    offered, log_probs = offers
    rows = [
        [*(features.get(name, 0) for name in FEATURES), *offered_by]
        for features, offered_by in zip(_features(view, list(offered), log_probs), offered.values(), strict=True)
    ]
    passes = view.forward_stats(list(offered))
    states = torch.stack([torch.cat([stats.states.mean(0), stats.states[-1]]) for stats in passes])
    return Menu(_as_proposals(view, list(offered)), torch.tensor(rows, dtype=torch.float32), states.bfloat16())


def _normalised(view: PromptView, given: object) -> Candidate | None:
    """Return a candidate with its length stated and its anchors in order, so equal ones merge; or None if invalid."""
    if not (isinstance(given, Candidate) and are_anchors(given.anchors)):
        raise InputError(f"A source must give Candidates that hold lists of Anchors, not {given!r:.80}.")
    if given.log_prob is not None and not math.isfinite(given.log_prob):
        raise InputError(f"A candidate's log_prob must be finite, not {given.log_prob}. Give None for no opinion.")
    length = given.length or view.length
    if length not in view.lengths:
        return None
    proposal = read_candidate(given, view.codec, length, view.limits)
    return None if proposal.invalid else Candidate(proposal.anchors, length)


def _as_proposals(view: PromptView, candidates: Sequence[Candidate]) -> list[Proposal]:
    guess = None
    if guesses := view.guesses:
        guess = Completion(guesses.likeliest, len(view.codec.encode(guesses.likeliest)), guesses.flops)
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


def _features(
    view: PromptView, candidates: Sequence[Candidate], log_probs: Mapping[Candidate, float]
) -> list[Features]:
    """Return each candidate's features. `log_probs` holds those that the sources gave. A missing feature is 0."""
    passes, trend = view.forward_stats(candidates), above_trend(view.confidences)
    drafts = [_draft(view, *pair) for pair in zip(candidates, passes, strict=True)]
    texts = list(map(view.codec.decode, drafts))
    votes = Counter("".join(text.split()) for text in texts)
    guessed = view.guesses.scores if view.guesses else {}
    unrated = min(log_probs.values(), default=1.0) - 1  # just below all that a source has rated
    return [
        _length_features(view, len(draft), trend)
        | _pass_features(view, candidate, stats)
        | text_features
        | {
            "source_log_prob": log_probs.get(candidate, unrated),
            "has_source_log_prob": candidate in log_probs,
            "guess_log_prob": max(guessed.get(text, unrated), unrated),
            "repeats": sum(left == right for left, right in pairwise(draft)) / len(draft),
            "votes": log(votes["".join(text.split())]),
        }
        for candidate, stats, draft, text, text_features in zip(
            candidates, passes, drafts, texts, _text_features(view, texts), strict=True
        )
    ]


def _draft(view: PromptView, candidate: Candidate, stats: ForwardStats) -> list[int]:
    """Return the anchors' tokens, with the backbone's first choices around them."""
    pinned = view.codec.pin(candidate.anchors, len(stats.tokens))
    return [first if token is None else token for first, token in zip(stats.tokens[:, 0].tolist(), pinned, strict=True)]


def _length_features(view: PromptView, length: int, trend: Mapping[int, float]) -> Features:
    confidence = view.confidences[length]
    return {
        "empty_confidence": log(confidence),
        "above_trend": trend[length],
        "rise": log(confidence / view.confidences.get(length - 1, confidence)),
        "log_length": log(length),
        f"length_{min(length, LENGTHS)}": 1,
    }


def _pass_features(view: PromptView, candidate: Candidate, stats: ForwardStats) -> Features:
    """Return the features of the pass with the anchors pinned, in which a pinned token counts as certain."""
    length = len(stats.tokens)
    pinned = {
        place: token for place, token in enumerate(view.codec.pin(candidate.anchors, length)) if token is not None
    }
    places, span = list(pinned), list(pinned.values())
    top, entropy = stats.probabilities[:, 0].clone(), stats.entropy.clone()
    top[places], entropy[places] = 1, 0
    features = {
        "confidence": top.mean().item(),
        "log_prob": top.log().sum().item(),
        "mean_log_prob": top.log().mean().item(),
        "least_confidence": top.min().item(),
        "first_confidence": top[0].item(),
        "last_confidence": top[-1].item(),
        "entropy": entropy.mean().item(),
    }
    if not pinned:
        return features
    on_empty = view.token_log_probs(span, length)
    log_probs = on_empty.of(span)[places].diagonal().clamp(min=-30)
    return features | {
        "anchored": 1,
        "pinned_share": len(places) / length,
        "place": places[0] / length,
        "span_log_prob": log_probs.sum().item(),
        "surprise": (on_empty.best[places] - log_probs).sum().item(),
    }


def _text_features(view: PromptView, texts: Sequence[str]) -> list[Features]:
    """Return the features of each draft's text, which only a hole has.

    A fault counts only if another draft has fewer of its kind. So a fault of the surrounding text doesn't count, and
    no fault counts in text that isn't Python.
    """
    hole = view.prompt
    if not isinstance(hole, Hole):
        return [{} for _ in texts]
    counts = [faults(hole.prefix + text + hole.suffix) for text in texts]
    fewest = {fault: min((row[fault] for row in counts if fault in row), default=0) for fault in FAULTS}
    lines = {line.strip() for line in (hole.prefix + hole.suffix).split("\n")}
    return [
        {fault: count > fewest[fault] for fault, count in row.items()}
        | {"line_break": "\n" in text, "blank": text.strip()[:1] in ("", "#"), "copied_line": text.strip() in lines}
        for text, row in zip(texts, counts, strict=True)
    ]


def faults(source: str) -> dict[str, int]:
    """Count each of `FAULTS` in a Python program without running it. After a syntax error, nothing else is counted."""
    if not is_valid(source):
        return {"syntax_error": 1}
    nodes = list(ast.walk(parse(source)))
    blocks = [block for node in nodes for _, block in ast.iter_fields(node) if isinstance(block, list)]
    unreachable = sum(isinstance(first, _EXITS) for block in blocks for first, _ in pairwise(block))
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    return {
        "syntax_error": 0,
        "undefined_name": len(global_names(source).free - vars(builtins).keys()),
        "unused_name": len(_unused_names(nodes)),
        "idle_statement": unreachable + sum(map(_is_idle, nodes)),
        "missing_return": sum(not _returns(function) for function in functions),
    }


def _unused_names(nodes: Sequence[ast.AST]) -> set[str]:
    names = [node for node in nodes if isinstance(node, ast.Name)]
    bound = {node.id for node in names if isinstance(node.ctx, ast.Store)}
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    bound |= {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
    return bound - {node.id for node in names if isinstance(node.ctx, ast.Load)}


def _is_idle(node: ast.AST) -> bool:
    match node:
        case ast.Expr(value=value):
            return not isinstance(value, _ACTIONS)
        case ast.Assign(targets=[ast.Name(id=target)], value=ast.Name(id=value)):
            return target == value
    return isinstance(node, ast.Pass)


def _returns(function: ast.AST) -> bool:
    return any(isinstance(node, ast.Return | ast.Yield) and node.value for node in ast.walk(function))

"""What a scorer reads about each choice on a menu. docs/policy.md explains every feature."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import log

from anchordlm.core.canvas import Hole
from anchordlm.denoising.lengths import above_trend
from anchordlm.policy.lint import FAULTS, faults
from anchordlm.policy.view import Candidate, Glance, PromptView

Features = dict[str, float]
LENGTHS = 32  # each length up to this has a feature of its own, and longer ones share the last
# A saved scorer depends on their order.
FEATURES = (
    *("empty_confidence", "above_trend", "rise", "log_length"),
    *("confidence", "log_prob", "mean_log_prob", "least_confidence", "first_confidence", "last_confidence", "entropy"),
    *("anchored", "pinned_share", "place", "span_log_prob", "surprise"),
    *("source_log_prob", "has_source_log_prob", "guess_log_prob"),
    *("repeats", "line_break", "blank", "copied_line", "votes"),
    *FAULTS,
    *(f"length_{length}" for length in range(1, LENGTHS + 1)),
)


def describe(view: PromptView, candidates: Sequence[Candidate], log_probs: Mapping[Candidate, float]) -> list[Features]:
    """`log_probs` holds the sources' own opinions. A feature that is left out is 0."""
    glances, trend = view.glances(candidates), above_trend(view.confidences)
    drafts = [_draft(view, *pair) for pair in zip(candidates, glances, strict=True)]
    texts = list(map(view.codec.decode, drafts))
    votes, guessed = Counter("".join(text.split()) for text in texts), view.guesses.scores if view.guesses else {}
    unrated = min(log_probs.values(), default=1.0) - 1  # just below all that a source has rated
    return [
        _of_length(view, len(draft), trend)
        | _of_pass(view, candidate, glance)
        | of_text
        | {
            "source_log_prob": log_probs.get(candidate, unrated),
            "has_source_log_prob": candidate in log_probs,
            "guess_log_prob": max(guessed.get(text, unrated), unrated),
            "repeats": sum(left == right for left, right in pairwise(draft)) / len(draft),
            "votes": log(votes["".join(text.split())]),
        }
        for candidate, glance, draft, text, of_text in zip(
            candidates, glances, drafts, texts, _of_texts(view, texts), strict=True
        )
    ]


def _draft(view: PromptView, candidate: Candidate, glance: Glance) -> list[int]:
    """The anchors, with the backbone's first choices around them."""
    pinned = view.codec.pin(candidate.anchors, len(glance.tokens))
    return [
        first if token is None else token for first, token in zip(glance.tokens[:, 0].tolist(), pinned, strict=True)
    ]


def _of_length(view: PromptView, length: int, trend: Mapping[int, float]) -> Features:
    confidence = view.confidences[length]
    return {
        "empty_confidence": log(confidence),
        "above_trend": trend[length],
        "rise": log(confidence / view.confidences.get(length - 1, confidence)),
        "log_length": log(length),
        f"length_{min(length, LENGTHS)}": 1,
    }


def _of_pass(view: PromptView, candidate: Candidate, glance: Glance) -> Features:
    """A pinned token counts as certain."""
    length = len(glance.tokens)
    pinned = {
        place: token for place, token in enumerate(view.codec.pin(candidate.anchors, length)) if token is not None
    }
    places, span = list(pinned), list(pinned.values())
    top, entropy = glance.probabilities[:, 0].clone(), glance.entropy.clone()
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
    look = view.look(span, length)
    chances = look.of(span)[places].diagonal().clamp(min=-30)
    return features | {
        "anchored": 1,
        "pinned_share": len(places) / length,
        "place": places[0] / length,
        "span_log_prob": chances.sum().item(),
        "surprise": (look.best[places] - chances).sum().item(),
    }


def _of_texts(view: PromptView, texts: Sequence[str]) -> list[Features]:
    """Of the drafts of a hole. A fault counts only where another draft has fewer of its kind.

    So one that the given text has anyway doesn't count, and in text that isn't Python none does.
    """
    if not isinstance(hole := view.prompt, Hole):
        return [{} for _ in texts]
    counts = [faults(hole.prefix + text + hole.suffix) for text in texts]
    fewest = {fault: min((row[fault] for row in counts if fault in row), default=0) for fault in FAULTS}
    lines = {line.strip() for line in (hole.prefix + hole.suffix).split("\n")}
    return [
        {fault: count > fewest[fault] for fault, count in row.items()}
        | {"line_break": "\n" in text, "blank": text.strip()[:1] in ("", "#"), "copied_line": text.strip() in lines}
        for text, row in zip(texts, counts, strict=True)
    ]

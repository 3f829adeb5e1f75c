"""What a reviser's network reads of each edit. `FEATURES` lists the inputs in groups. None is a hidden state.

A masked LM must fill every mask, so it can hardly say that some words should go. A causal LM can, which is why its
`gain` in log-probability is a feature.
"""

import ast
import builtins
import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from math import log, log1p
from typing import Any

from anchordlm import rewards
from anchordlm.causal_lm.variants import Change
from anchordlm.core.chat import as_text
from anchordlm.policy.menu import FAULTS, faults
from anchordlm.policy.reviser.sources import SORTS, Offer
from anchordlm.policy.reviser.spans import KINDS, lexemes
from anchordlm.policy.reviser.view import DraftLines, DraftView
from anchordlm.rewards.parsing import global_names, parse
from anchordlm.rewards.sandbox.protocol import Status

Features = dict[str, float]
_ERRORS = ("NameError", "UnboundLocalError", "TypeError", "AttributeError", "IndexError", "ValueError")
_STATEMENTS = ("return", "if", "elif", "for", "while")
_CLIP = 15.0  # nats
# A saved reviser's weights are in this order, so it must not change.
FEATURES: tuple[str, ...] = (
    *("keeps_sound", "keeps_faulty", *SORTS),
    # The backbone.
    *("log_prob", "sureness", "rank", "entropy", "old_log_prob", "old_sureness", "old_entropy", "margin"),
    *("most_doubt", "least_doubt", "doubt_share", "doubt_before", "doubt_after", "skip_log_prob", "votes"),
    # The causal LM.
    *("first_token_gain", "gain", "gain_below_best", "added_tokens", "reader_doubt"),
    # The words.
    *(f"{side}_{kind}" for side in ("removes", "adds") for kind in KINDS),
    *("removed", "added", "same_kinds", "reorders", "new_word", "adds_described", "removes_described", "step_of_one"),
    *(*(f"in_{word}" for word in _STATEMENTS), "indent", "begins_line", "ends_line", "place", "gap_length"),
    *(*FAULTS, "unmet_constraints"),
    # The try.
    *("suspicion", "at_error", "at_last_line", "named_by_error", "adds_expected", "removes_got"),
    *("timeout", "crash", *_ERRORS, "passing_share", "got_none", "other_type", "too_high", "too_low", "off_by_one"),
    *("too_long", "too_short", "other_order"),
    # Where the draft is known to go wrong, and when the sampler wrote each part of it.
    *(*(f"has_{fault}" for fault in FAULTS), "covers_fault", "before_fault", "lines_before_fault"),
    *(f"after_{kind}" for kind in KINDS),
    *("step", "kept_late", "last_kept_step", "kept_lines"),
)


class DraftFacts:
    """What is known of a draft as a whole, from which each of its edits gets its features."""

    def __init__(self, lines: DraftLines) -> None:
        self.lines, self.task, self.text = lines, lines.task, lines.text
        self.faults = self.faults_of(self.text)
        self.lexemes = lexemes(self.text, self.task.is_code)
        comments = (each.text for each in self.lexemes if each.kind == "comment")
        self.described = set(re.findall(r"\w+", " ".join([as_text(self.task.statement), *comments]).lower()))
        self.used = {each.text for each in self.lexemes}
        self.failure = next(iter(lines.failures), None)

    def faults_of(self, text: str) -> dict[str, float]:
        """Count what is wrong with a text, as far as can be told without running it."""
        counts: dict[str, float] = {**faults(self.lines.program(text))} if self.task.is_python else {}
        return counts | {"unmet_constraints": 1 - rewards.constraints(self.task, (), text)}

    def of_keeping(self) -> Features:
        # A person's function may rightly return nothing. In the backbone's own draft, that is one left unfinished.
        fatal = "syntax_error", "undefined_name", *(["missing_return"] if self.task.draft is None else [])
        is_faulty = self.failure or any(map(self.faults.get, fatal))
        return self.common | {"keeps_faulty" if is_faulty or self.faults["unmet_constraints"] else "keeps_sound": 1}

    @cached_property
    def common(self) -> Features:
        """The features that all edits of this draft share."""
        features: Features = {f"has_{fault}": min(1, self.faults.get(fault, 0)) for fault in FAULTS}
        if not (failure := self.failure):
            return features
        features |= {"timeout": failure.status is Status.TIMEOUT, "crash": failure.status is Status.EXCEPTION}
        features |= {failure.error: 1, "passing_share": self.lines.version.tried.share}
        return features | (_mismatch(failure.got, failure.expected) if failure.got and failure.expected else {})

    def of_place(self, view: DraftView, offer: Offer) -> Features:
        """Return the features of where an edit's gaps lie."""
        lines, gaps = self.lines, offer.edit.gaps
        start, end = gaps[0].start, gaps[-1].end
        numbers = range(lines.number(start), lines.number(max(start, end - 1)) + 1)
        line, earlier = lines.editable.get(numbers[0]), bisect_right(self.lexemes, start, key=lambda each: each.end)
        fault = self._first_fault
        return {
            offer.sort: 1,
            f"in_{line[0].text if line else ''}": 1,
            f"after_{self.lexemes[earlier - 1].kind if earlier else ''}": 1,
            "indent": log1p(lines.indent(numbers[0])),
            "begins_line": not line or start <= line[0].start,
            "ends_line": not line or end >= line[-1].end,
            "place": bisect_left(view.words, start, key=lambda word: word.start) / max(1, len(view.words)),
            "gap_length": log1p(sum(gap.length for gap in gaps)),
            "kept_lines": log(numbers[0]),
            "suspicion": max(map(lines.suspicion, numbers)),
            "at_error": any(each.error_line in numbers for each in lines.failures),
            "at_last_line": any(each.last_line in numbers for each in lines.failures),
            "covers_fault": fault is not None and start <= fault <= end,
            "before_fault": log1p(len(view.words_in(start, fault or 0))),
            "lines_before_fault": 0 if fault is None else max(-1, min(3, lines.number(fault) - numbers[0])),
        } | self._of_steps(view, start)

    def of_words(self, offer: Offer) -> Features:
        """Return the features of the words that a written edit removes and adds."""
        gaps, fillings = offer.edit
        old = lexemes(" ".join(self.text[gap.start : gap.end] for gap in gaps), self.task.is_code)
        new = lexemes(" ".join(fillings or ()), self.task.is_code)
        old_texts, new_texts = [each.text for each in old], [each.text for each in new]
        removed = [each for each in old if each.text not in new_texts]
        added = [each for each in new if each.text not in old_texts]
        gone, come = (set(re.findall(r"\w+", " ".join(each.text for each in side))) for side in (removed, added))
        numbers = [int(each.text) for each in (*removed, *added) if re.fullmatch(r"[0-9]{1,9}", each.text)]
        features: Features = {f"removes_{each.kind}": 1 for each in removed} | {
            f"adds_{each.kind}": 1 for each in added
        }
        features |= {
            "removed": log1p(len(removed)),
            "added": log1p(len(added)),
            "same_kinds": [each.kind for each in removed] == [each.kind for each in added],
            "reorders": sorted(old_texts) == sorted(new_texts),
            "new_word": any(each.text not in self.used for each in added),
            "adds_described": any(len(word) > 1 and word.lower() in self.described for word in come),
            "removes_described": any(len(word) > 1 and word.lower() in self.described for word in gone),
            "step_of_one": len(numbers) == 2 and abs(numbers[0] - numbers[1]) == 1,
        }
        if failure := self.failure:
            got, expected = (set(re.findall(r"\w+", text or "")) for text in (failure.got, failure.expected))
            named = (
                re.findall(r"'(\w+)'|(\w+)\(\)", failure.detail.rpartition(failure.error)[2]) if failure.error else []
            )
            features["named_by_error"] = any(word in gone | come for pair in named for word in pair)
            features |= {"adds_expected": bool(come & (expected - got)), "removes_got": bool(gone & (got - expected))}
        return features

    @cached_property
    def _first_fault(self) -> int | None:
        """The character at which the draft is first known to go wrong, by a syntax error, a name or an exception."""
        if not self.task.is_python:
            return None
        source = self.lines.program(self.text)
        try:
            parse(source)
            undefined = global_names(source).free - vars(builtins).keys()
        except SyntaxError as error:
            row = (error.text or "").rstrip("\n")
            at = self.text.find(row) if row.strip() else -1
            return len(self.text) if at < 0 else at + min(len(row), max(0, (error.offset or 1) - 1))
        except (ValueError, RecursionError, MemoryError):
            return None
        if name := next((each for each in self.lexemes if each.text in undefined), None):
            return name.start
        line = self.lines.editable.get(self.failure.error_line or 0) if self.failure else None
        return line[0].start if line else None

    def _of_steps(self, view: DraftView, start: int) -> Features:
        """A token that the sampler set late, and among many others, is the likeliest to be wrong."""
        rollout = self.lines.version.rollout
        if not (last := max(rollout.set_at, default=0)):
            return {}
        if "_ends" not in vars(self):
            self._ends = list(accumulate(len(piece or "") for piece in view.backbone.codec.pieces(rollout.token_ids)))
        kept = bisect_right(self._ends, start)
        return {
            "step": sum(rollout.set_at[kept : kept + 1]) / last,
            "kept_late": log1p(sum(step == last for step in rollout.set_at[:kept])),
            "last_kept_step": max(rollout.set_at[:kept], default=0) / last,
        }


def fault_features(before: Mapping[str, float], after: Mapping[str, float]) -> Features:
    """Return how an edit changes each count of faults."""
    return {fault: max(-2, min(2, count - before.get(fault, count))) for fault, count in after.items()}


def backbone_features(view: DraftView, offer: Offer) -> Features:
    """Return what the backbone thinks of an edit's fillings, of the words that they replace, and of those around."""
    gaps, doubts = offer.edit.gaps, view.doubts
    covered = [word for gap in gaps for word in view.words_in(gap.start, gap.end) if gap.start < gap.end]
    before = view.words_in(view.span[0], gaps[0].start)[-1:]
    after = view.words_in(gaps[-1].end, view.span[1])[:1]
    old, own = sum(view.log_probs[word] for word in covered), [min(doubts[word], _CLIP) for word in covered] or [0]
    features = {
        "log_prob": offer.log_prob,
        "sureness": -log(1e-3 - min(0, offer.log_prob)) if any(gap.length for gap in gaps) else 0,
        "rank": log1p(offer.rank),
        "entropy": offer.entropy,
        "old_log_prob": max(old, -_CLIP),
        "old_sureness": -log(1e-3 - min(0, old)) if covered else 0,
        "old_entropy": sum(view.predictions[word].entropy.mean().item() for word in covered) / max(1, len(covered)),
        "margin": offer.log_prob + max(own),
        "most_doubt": max(own),
        "least_doubt": min(own),
        "doubt_share": max(own) / max(1e-3, min(max(doubts.values(), default=0), _CLIP)),
        "doubt_before": min(sum(doubts[word] for word in before), _CLIP),
        "doubt_after": min(sum(doubts[word] for word in after), _CLIP),
        "skip_log_prob": -_CLIP,
    }
    if covered and after:  # how likely the word after the gaps is in the place of the first word in them
        following = view.draft.tokens(after[0].start, after[0].end)[:1]
        features["skip_log_prob"] = max(view.predictions[covered[0]].log_prob(following), -_CLIP)
    return features


def reader_features(view: DraftView, offer: Offer, change: Change) -> Features:
    """Return what the causal LM's one reading of the draft says of an edit."""
    reader, gap = view.reader, offer.edit.gaps[0]
    assert reader is not None
    return {
        "first_token_gain": reader.first_token_gain(change),
        "added_tokens": max(-8, min(8, change.added)),
        "reader_doubt": reader.doubt(gap.start, gap.end),
    }


def _mismatch(got_text: str, expected_text: str) -> Features:
    """Say how a result differs from the expected one, given the reprs of both."""
    values: list[Any] = []
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        values = [ast.literal_eval(parse(text).body[0].value) for text in (got_text, expected_text)]  # type: ignore[attr-defined]
    if not values:
        return {}
    got, expected = values
    features: Features = {"got_none": got is None, "other_type": type(got) is not type(expected)}
    if type(got) is type(expected) and type(got) in (int, float):
        features |= {"too_high": got > expected, "too_low": got < expected, "off_by_one": abs(got - expected) == 1}
    elif hasattr(got, "__len__") and hasattr(expected, "__len__"):
        features |= {"too_long": len(got) > len(expected), "too_short": len(got) < len(expected)}
        features["other_order"] = sorted(map(repr, got)) == sorted(map(repr, expected))
    return features

"""The sources of a reviser's menu. Each offers edits of one sort.

`words`, `deletions` and `lengths` make small edits, and are the default where tasks have drafts. The reviser sees the
new text of each such edit before it chooses. `lines` and `tails` make large edits, and are the default otherwise. They
cost nothing to offer, and the sampler writes only the one that is chosen.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple

from anchordlm.core.canvas import Gap
from anchordlm.core.decoding import Decoding
from anchordlm.denoising.drafts import GapPrediction
from anchordlm.policy.reviser.attempts import Edit
from anchordlm.policy.reviser.spans import deletions, operands
from anchordlm.policy.reviser.view import DraftView, predict, read_words

UNWRITTEN = frozenset({"lines", "tails"})  # the sources whose edits the sampler writes
RESIZING_PASSES = 8
_APART = 6  # tokens between two gaps of other lengths that share a pass
_FILLINGS = 8  # that are offered for a gap, at most
_LEAST_LOG_PROB = -10.0  # of a filling that is offered
_MOST_UNWRITTEN = 48  # edits from each source that the sampler writes


class Offer(NamedTuple):
    """An edit, with how it was made and what the backbone thought as it wrote it."""

    edit: Edit
    sort: str  # one of SORTS
    log_prob: float = 0.0
    rank: int = 0  # among the fillings of the same gaps
    entropy: float = 0.0


SORTS = (
    "word",
    "deletion",
    "line_deletion",
    "unnesting",
    "dedenting",
    "resizing",
    "insertion",
    "wrapping",
    "line",
    "tail",
)


def words(view: DraftView, decoding: Decoding) -> Iterator[Offer]:
    """Offer replacements for each word: the backbone's own choices, and likely words from elsewhere in the draft.

    Reading the draft costs 5 passes, each with every fifth word masked. `deletions` and `lengths` share those passes.
    """
    spellings = dict.fromkeys(tuple(view.draft.tokens(word.start, word.end)) for word in view.words if word.length > 1)
    for word, prediction in view.predictions.items():
        others = [(ids, prediction.log_prob(ids)) for ids in spellings if len(ids) == word.length]
        yield from _written(view, "word", [word], [prediction], others)


def deleted(view: DraftView, decoding: Decoding) -> Iterator[Offer]:
    """Offer deletions.

    It can delete part of a line, a line with its block, a block's first line or an indent. It can also turn `f(x)` into
    `x`.
    """

    def offer(sort: str, spans: Sequence[tuple[int, int]]) -> Offer:
        return Offer(Edit(tuple(Gap(*span, 0) for span in spans), ("",) * len(spans)), sort)

    def indents(numbers: Sequence[int], step: int) -> list[tuple[int, int]]:
        return [(starts[number - 1], starts[number - 1] + step) for number in numbers]

    lines, starts, last = view.lines, view.lines.starts, view.lines.number(view.span[1] - 1)
    levels = [0]  # the indents of the blocks that are open
    for number, line in view.editable.items():
        yield from (offer("deletion", spans) for spans in deletions(line))
        indent = lines.indent(number)
        block = lines.block(number, indent, last)
        yield offer("line_deletion", [(starts[number - 1], starts[max([number, *block])])])
        if block:
            step = min(map(lines.indent, block)) - indent
            yield offer("unnesting", [(starts[number - 1], starts[number]), *indents(block, step)])
        while len(levels) > 1 and levels[-1] >= indent:
            levels.pop()
        if len(levels) > 1:
            yield offer("dedenting", indents([number, *lines.block(number, indent - 1, last)], indent - levels[-1]))
        levels.append(indent)


def lengths(views: Sequence[DraftView], decoding: Decoding) -> list[list[Offer]]:
    """Offer longer or shorter replacements for the draft's least likely words. This costs up to 8 more passes.

    It also offers to wrap a value in a call, and to add an import after a `NameError`.
    """
    wished = {view: _wished(view) for view in views}
    predicted = predict({view: view.draft.pack(sorts, _APART, RESIZING_PASSES) for view, sorts in wished.items()})
    return [
        [
            offer
            for predictions in predicted[view]
            for gaps, sort in sorts.items()
            if all(gap in predictions for gap in gaps)
            for offer in _written(view, sort, gaps, [predictions[gap] for gap in gaps])
        ]
        for view, sorts in wished.items()
    ]


def _wished(view: DraftView) -> dict[tuple[Gap, ...], str]:
    """Return the gaps that `lengths` would like to have written, with their sorts. The most wanted come first."""
    sorts: dict[tuple[Gap, ...], str] = {}
    for _, sort, gaps in sorted([*_resizings(view), *_insertions(view)], key=lambda wish: -wish[0]):
        sorts.setdefault(gaps, sort)
    return sorts


Wish = tuple[float, str, tuple[Gap, ...]]  # gaps, with their priority and their sort


def _resizings(view: DraftView) -> Iterator[Wish]:
    """Wish for each word at other lengths, and for each run of two or three words at its own length and at one."""
    doubts = [view.doubt(word.start, word.end) for word in view.words]
    for index, (start, end, length) in enumerate(view.words):
        if not (text := view.text[start:end].strip()):
            continue
        if re.search(r"\w", text) or text in "+-*<>":
            handicaps = {length + 3: 4.0, length + 2: 2.0, length + 1: 0.0, 1: 0.0, length - 1: -0.5}
            for other in handicaps.keys() - {0, length}:
                yield doubts[index] - handicaps[other], "resizing", (Gap(start, end, other),)
        for last in range(index + 1, min(index + 3, len(view.words))):
            run = view.words[index : last + 1]
            if all(left.end == right.start for left, right in pairwise(run)):
                doubt = (doubts[index] + doubts[last]) / 2
                yield doubt - 1, "resizing", (Gap(start, run[-1].end, sum(word.length for word in run)),)
                yield doubt - 2, "resizing", (Gap(start, run[-1].end, 1),)


def _insertions(view: DraftView) -> Iterator[Wish]:
    """Wish for tokens after each value, for a call around it, and for a line of import if a name was undefined."""
    text, draft = view.text, view.draft
    for line in view.editable.values():
        for first, last in operands(line):
            start, end = line[first].start, line[last].end
            for length, handicap in {2: -1.5, 3: 1.5, 4: 1.0}.items():
                yield view.doubt(end, end + 1) - handicap, "insertion", (Gap(end, end, length),)
            # A tokenizer joins a space to the word after it, and closing signs to each other.
            opening = Gap(start - (first > 0 and text[start - 1] == " "), start, 2)
            joins = end < view.span[1] and text[end] in ")]:,"
            closing = Gap(end, draft.bounds[draft.place(end) + 1] if joins else end, 1)
            yield view.doubt(start, start + 1) - 0.5, "wrapping", (opening, closing)
    if not view.span[0] and any(failure.error == "NameError" for failure in view.lines.failures):
        numbers = (number for number in view.lines.code if "__future__" not in view.lines.rows[number - 1])
        at = view.lines.starts[next(numbers, 1) - 1]  # below any shebang and docstring
        yield from ((99, "insertion", (Gap(at, at, length),)) for length in (3, 5) if at < view.span[1])


def _written(
    view: DraftView,
    sort: str,
    gaps: Sequence[Gap],
    predictions: Sequence[GapPrediction],
    others: Sequence[tuple[tuple[int, ...], float]] = (),
) -> Iterator[Offer]:
    """Offer the likeliest fillings of some gaps after one pass, in which each position is predicted by itself."""
    beams: list[tuple[tuple[int, ...], float]] = [((), 0.0)]
    for each in predictions:
        for tokens, log_probs in zip(each.tokens.tolist(), each.log_probs.tolist(), strict=True):
            options = list(zip(tokens, log_probs, strict=True))
            grown = (((*ids, token), total + log_prob) for ids, total in beams for token, log_prob in options)
            beams = sorted(grown, key=lambda beam: -beam[1])[:_FILLINGS]
    entropy = sum(each.entropy.sum().item() for each in predictions) / sum(gap.length for gap in gaps)
    for rank, (ids, log_prob) in enumerate([*beams, *others]):
        if log_prob > _LEAST_LOG_PROB:
            rest = iter(ids)
            fillings = tuple(view.backbone.codec.continuation(list(islice(rest, gap.length))) for gap in gaps)
            yield Offer(Edit(tuple(gaps), fillings), sort, log_prob, min(rank, _FILLINGS), entropy)


def lines(view: DraftView, decoding: Decoding) -> Iterator[Offer]:
    """Offer to rewrite any of the 12 most suspect lines, at its own length or with 2 fewer, 2 more or 6 more tokens."""
    suspicious = sorted(view.editable, key=lambda number: -view.lines.suspicion(number))
    for number in sorted(suspicious[: _MOST_UNWRITTEN // 4]):
        start, end = view.editable[number][0].start, view.editable[number][-1].end
        length = len(view.draft.tokens(start, end))
        for change in (-2, 0, 2, 6):
            if length + change > 0:
                yield Offer(Edit((Gap(start, end, length + change),)), "line")


def tails(view: DraftView, decoding: Decoding) -> Iterator[Offer]:
    """Offer to keep the start of the draft and rewrite all the rest. Only the chosen edit is denoised."""
    cuts = [word.start for word in view.words] or [view.span[0]]
    if len(cuts) > _MOST_UNWRITTEN and len(view.editable) > _MOST_UNWRITTEN // 4:
        cuts = [view.lines.starts[number - 1] for number in view.editable]
    whole = len(view.backbone.codec.encode(view.text))
    before = len(view.backbone.codec.encode(view.text[: view.span[0]]))
    room = whole if view.draft.frame.is_hole else max(decoding.length, whole)
    for cut in cuts[:: -(-len(cuts) // _MOST_UNWRITTEN)]:
        yield Offer(Edit((Gap(cut, len(view.text), max(1, room - before - view.draft.place(cut))),)), "tail")


Source = Callable[[Sequence[DraftView], Decoding], list[list[Offer]]]  # gives the offers for each view


def _one_by_one(source: Callable[[DraftView, Decoding], Iterator[Offer]]) -> Source:
    """A source that makes no passes of its own needs to see only one view at a time."""
    return lambda views, decoding: [list(source(view, decoding)) for view in views]


SOURCES: dict[str, Source] = {
    "deletions": _one_by_one(deleted),
    "words": _one_by_one(words),
    "lengths": lengths,
    "lines": _one_by_one(lines),
    "tails": _one_by_one(tails),
}


def gather_offers(views: Sequence[DraftView], names: Sequence[str], decoding: Decoding) -> dict[DraftView, list[Offer]]:
    """Return what the named sources offer for each view. The views' passes share batches."""
    if not UNWRITTEN.issuperset(names):
        read_words(views)
    by_source = [source(views, decoding) for name, source in SOURCES.items() if name in names]
    return {view: [offer for offers in by_source for offer in offers[row]] for row, view in enumerate(views)}
